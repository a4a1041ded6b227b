"""What SGLang's `FusedMoE` calls in place of its expert kernels and its dispatcher."""

from typing import Any

import torch
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.token_dispatcher.base import BaseDispatcher
from sglang.srt.layers.moe.token_dispatcher.standard import (
    StandardCombineInput,
    StandardDispatchOutput,
)
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from torch import Tensor

from epmoe.errors import ConfigError
from epmoe.integrations.sglang import limits
from epmoe.layer import MoELayer

_NAMES = {
    "gate_up": "w13_weight",
    "down": "w2_weight",
    "gate_up_scales": "w13_weight_scale_inv",
    "down_scales": "w2_weight_scale_inv",
}


def weights_of(layer: Any) -> dict[str, Tensor]:
    """SGLang's tensors, by the names that `Experts` gives them."""
    return {ours: getattr(layer, name) for ours, name in _NAMES.items() if hasattr(layer, name)}


class PassThrough(BaseDispatcher):
    """The layer moves tokens itself, and takes global ids."""

    def dispatch(self, hidden_states: Tensor, topk_output: Any) -> StandardDispatchOutput:
        return StandardDispatchOutput(hidden_states, None, topk_output)

    def combine(self, combine_input: StandardCombineInput) -> Tensor:
        return combine_input.hidden_states


class EpmoeMethod(FusedMoEMethodBase):
    """Has SGLang's own method allocate the weights, but never lets it repack them.

    It is no module, so the `MoELayer` stays out of SGLang's lists of parameters.
    """

    def __init__(self) -> None:
        self.a2a_backend: str = get_moe_a2a_backend().value  # a draft model has its own
        self.moe: MoELayer | None = None
        self.routes = False
        self.scale = 1.0
        self.positions: Tensor | None = None

    @property
    def exchanges(self) -> bool:
        """Whether each rank has tokens of its own."""
        return self.a2a_backend != "none"

    def create_weights(self, layer: Any, **options: Any) -> None:
        config = layer.quant_config
        stock = config.get_quant_method(layer, layer.layer_name) if config else None
        stock = stock or UnquantizedFusedMoEMethod()
        limits.require_supported_experts(layer, stock)
        stock.create_weights(layer=layer, **options)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """With no runner, SGLang's top-k gives plain ids and weights."""

    def process_weights_after_loading(self, layer: Any) -> None:
        """SGLang calls this again after it updates the weights."""
        if self.moe is None:
            return
        for name, tensor in weights_of(layer).items():
            if getattr(self.moe.experts, name).data_ptr() != tensor.data_ptr():
                raise ConfigError(
                    f"epmoe shares SGLang's weights, so {layer.layer_name}.{_NAMES[name]} must "
                    "be contiguous and aligned, and may change only in place"
                )

    def apply(self, layer: Any, dispatch_output: StandardDispatchOutput) -> StandardCombineInput:
        x, chosen = dispatch_output.hidden_states, dispatch_output.topk_output
        ids, weights = chosen.topk_ids, chosen.topk_weights
        if not len(x):  # SGLang's empty routing lacks the columns of fused shared experts
            ids, weights = ids.new_empty((0, layer.top_k)), weights.new_empty((0, layer.top_k))
        if self.scale != 1:
            weights = weights * self.scale
        return StandardCombineInput(self._run(x, ids=ids, weights=weights))

    def route_and_apply(self, x: Tensor, real_tokens: Tensor | None) -> Tensor:
        """`real_tokens` counts, on the device, the rows that come before a graph's padding."""
        if real_tokens is None:
            return self._run(x)
        if self.positions is not None and len(x) <= len(self.positions):
            return self._run(x, active=self.positions[: len(x)] < real_tokens)
        return self._run(x, active=torch.arange(len(x), device=x.device) < real_tokens)

    def _run(self, x: Tensor, **routing: Any) -> Tensor:
        if self.moe is None:
            raise ConfigError("epmoe serves only the models that SGLang's ModelRunner loads")
        # Ranks cannot agree on more rounds, as one may replay a graph while another does not.
        return self.moe(x, rounds=1 if self.exchanges else None, **routing)
