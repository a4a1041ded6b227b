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
from torch import Tensor

from epmoe.config import FP8_GROUP
from epmoe.errors import ConfigError
from epmoe.formats import BLOCK_FP8
from epmoe.integrations import layouts
from epmoe.integrations.sglang import limits
from epmoe.integrations.sglang.weights import layout_of, scheme_of, stock_method
from epmoe.layer import MoELayer


class PassThrough(BaseDispatcher):
    """The layer moves tokens itself, and takes global ids."""

    def dispatch(self, hidden_states: Tensor, topk_output: Any) -> StandardDispatchOutput:
        return StandardDispatchOutput(hidden_states, None, topk_output)

    def combine(self, combine_input: StandardCombineInput) -> Tensor:
        return combine_input.hidden_states


class EpmoeMethod(FusedMoEMethodBase):
    """Has SGLang's own method allocate the weights, but not repack them for its kernels.

    It is no module, so the `MoELayer` stays out of SGLang's lists of parameters.
    """

    layout: layouts.Layout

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
        limits.require_supported_experts(layer)
        if (scheme := scheme_of(layer)) and scheme.obstacle:
            limits.refuse({scheme.obstacle: True}, f" in layer {layer.layer_id}")
        stock = stock_method(layer, scheme)
        layout = layout_of(layer, stock, scheme)
        limits.require_supported_weights(layer, stock, layout)
        assert layout is not None
        self.layout, size = layout, layer.intermediate_size_per_partition
        self._loaded = size
        if layout.interleaved:
            total = size * layer.moe_tp_size
            self._loaded = layouts.gpt_oss_slice(total, layer.moe_tp_size, layer.moe_tp_rank)
        if not (layout.format.is_plain or layout.format is BLOCK_FP8):
            size = layout.padded(size)
            layer.use_padded_loading = False  # or a slice would start at a multiple of `size`
        if getattr(stock, "is_fp4_expert", False):  # its method checks for FP8's whole blocks
            size += -size % FP8_GROUP
            options["fp4_scale_dtype"] = torch.float8_e8m0fnu
        stock.create_weights(layer=layer, **options | {"intermediate_size_per_partition": size})
        for name in [name for name, _ in layer.named_parameters() if "g_idx" in name]:
            delattr(layer, name)  # they serve only actorder=group
        for name in layout.names()[:2]:
            if not hasattr(layer, name):  # the loaders would skip compressed-tensors' MXFP4
                layer.register_parameter(name, layer._parameters.pop(name.removesuffix("_packed")))
        self._dtypes = {name: tensor.dtype for name, tensor in layer.named_parameters()}

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """With no runner, SGLang's top-k gives plain ids and weights."""

    def restore_weights_before_loading(self, layer: Any) -> None:
        layouts.restore(layer, self.layout, self._dtypes)

    def process_weights_after_loading(self, layer: Any) -> None:
        """SGLang calls this again after it updates the weights."""
        layouts.repack(layer, self.layout, self._loaded, layer.layer_name)
        if self.moe is None:
            return
        theirs = self.layout.weights(layer)
        for name, *both in zip(self.layout.names(), self.moe.experts._weights, theirs, strict=True):
            if len({tensor.data_ptr() for tensor in both if tensor is not None}) > 1:
                raise ConfigError(
                    f"epmoe shares SGLang's weights, so {layer.layer_name}.{name} must "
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
