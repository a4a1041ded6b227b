"""Refuses `experts_implementation="epmoe"` for a model that would never call epmoe.

transformers accepts a registered name for any model, and offers no hook to object. So this wraps
the three places where a model's experts, or the choice of their implementation, are settled.
"""

import functools
import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer

from epmoe.errors import ConfigError

_EXPERTS_CLASS = re.compile(r"(Experts|MoE|Moe)$")


def _require_interface(model: nn.Module, implementation: str | None) -> None:
    """A model with no experts passes, as it may be the dense part of a larger one."""
    if implementation != "epmoe":
        return
    bypassing = None
    for name, module in model.named_modules():
        if hasattr(module, "is_concatenated"):  # which the interface gives to all that use it
            return
        if name.endswith(".experts") or _EXPERTS_CLASS.search(type(module).__name__):
            bypassing = module
    if bypassing is not None:
        raise ConfigError(
            f"experts_implementation='epmoe' cannot serve {type(model).__name__}: its "
            f"{type(bypassing).__name__} bypasses transformers' experts interface, so epmoe would "
            "never run. Leave the option out"
        )


def refuse_bypassing_models() -> None:
    models: Any = PreTrainedModel
    quantizers: Any = HfQuantizer
    finish_building, switch = models.post_init, models.set_experts_implementation
    finish_quantizing = quantizers.postprocess_model

    @functools.wraps(finish_building)
    def post_init(model: Any) -> None:
        _require_interface(model, model.config._experts_implementation)
        finish_building(model)

    @functools.wraps(switch)
    def set_experts_implementation(model: Any, experts_implementation: Any) -> None:
        asked = experts_implementation
        for each in asked.values() if isinstance(asked, dict) else [asked]:
            _require_interface(model, each)
        switch(model, asked)

    @functools.wraps(finish_quantizing)
    def postprocess_model(quantizer: Any, model: Any, **options: Any) -> Any:
        _require_interface(model, model.config._experts_implementation)
        return finish_quantizing(quantizer, model, **options)

    models.post_init, models.set_experts_implementation = post_init, set_experts_implementation
    quantizers.postprocess_model = postprocess_model
