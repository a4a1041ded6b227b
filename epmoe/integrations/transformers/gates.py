"""Which activation an experts module of transformers computes."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import torch

from epmoe.activations import ACTIVATIONS, Activation, activate
from epmoe.errors import ConfigError
from epmoe.layer.checkpoint.arithmetic import clamped_after_silu


def refusal(module: Any, cause: str) -> ConfigError:
    return ConfigError(
        f"experts_implementation='epmoe' cannot serve {type(module).__name__}: {cause}. "
        "Choose another experts implementation; ep_implementation='epmoe' works with any"
    )


def _constants(module: Any, pattern: str) -> list[float]:
    """The numbers that the module and its children keep under such names."""
    fields = (field for part in module.modules() for field in vars(part).items())
    return [v for key, v in fields if type(v) in (int, float) and re.search(pattern, key)]


def _candidates(module: Any) -> Iterator[str | Activation]:
    yield from (name for name, kind in ACTIVATIONS.items() if kind.gated == module.has_gate)
    if not module.has_gate:
        return
    limits, caps = _constants(module, "limit"), _constants(module, "softcap|situ")
    alphas, betas = [1, *_constants(module, "alpha")], [0, 1, *_constants(module, "beta")]
    choices: dict[str, dict[str, list[Any]]] = {
        "clamped_swiglu": {"alpha": alphas, "beta": betas, "limit": limits},
        "situ": {"limit": caps, "up_limit": [None, *caps]},
    }
    for name, options in choices.items():
        for values in product(*options.values()):
            with suppress(ConfigError):  # a constant out of range is no candidate
                yield Activation(name, **dict(zip(options, values, strict=True)))
    for limit in limits:
        with suppress(ConfigError):
            yield clamped_after_silu(limit)


def activation_of(module: Any) -> str | Activation:
    """Found by running it: models override the gate, and its name says nothing of clamps."""
    if getattr(module, "has_post_expert_norm", False):
        raise refusal(module, "it normalises each expert's output")
    described = f"its activation ({_describe(module)})"
    if any(True for child in module.children() for _ in child.parameters()):
        raise refusal(module, f"{described} or another part of it has weights of its own")
    sizes = torch.tensor([0.1, 0.5, 1, 2, 3, 5, 8, 30, 1e3, 1e7], dtype=torch.float32, device="cpu")
    values = torch.cat([-sizes, sizes])
    gate, up = torch.meshgrid(values, values, indexing="ij")
    if module.has_gate:
        function, ours = module._apply_gate, torch.cat([gate, up], 1)
        theirs = torch.stack([gate, up], 1 if module.is_concatenated else 2).flatten(1)
    else:
        function, ours, theirs = module.act_fn, gate, gate.clone()
    floor = 1e-6 * up.abs()  # two ways to write one function differ by this much in its tail
    with torch.autocast("cpu", enabled=False):
        found = function(theirs).float()
        for candidate in _candidates(module):
            expected = activate(ours, candidate)
            if ((found - expected).abs() <= floor + 1e-5 * expected.abs()).all():
                return candidate
    raise refusal(module, f"{described} is none of {', '.join(ACTIVATIONS)}")


def _describe(module: Any) -> str:
    """Its class, and the constants that the module has taken from the model's config."""
    function = getattr(module, "act_fn", None)
    name = "a gate of its own" if function is None else type(function).__name__
    constants = (f"{key}={value}" for key, value in vars(module).items() if type(value) is float)
    return ", ".join([name, *constants])
