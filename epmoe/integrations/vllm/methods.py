"""vLLM's methods for the experts' weights, less their kernels.

They create and load the weights as vLLM's do. Those that epmoe's kernels cannot read in the
checkpoint's order are then repacked in place.
"""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.fp8 import pad_tp_shard_to_weight_blocks
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)

from epmoe.integrations.layouts import Layout, gpt_oss_slice, repack
from epmoe.integrations.vllm.weights import layout_of
from epmoe.integrations.vllm.whole_layer import WholeLayer


class EpmoeMethod:
    whole: WholeLayer | None = None  # made once the gate's weights are loaded too
    layout: Layout
    experts_cls: object
    is_monolithic = False
    supports_internal_mk = True  # or the runner would gather the tokens of all ranks

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """None, so that no warm-up takes the layer for one of its kernel's."""

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        """In place of vLLM's, which would repack the weights for its own kernel."""
        if self.layout.interleaved:
            repack(layer, self.layout, layer.intermediate_size_per_partition, layer.layer_name)

    def apply(
        self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        assert self.whole is not None
        return self.whole.serve(x, topk_weights, topk_ids, None)


class EpmoeUnquantizedMethod(EpmoeMethod, UnquantizedFusedMoEMethod):
    def create_weights(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        _clear_padding(layer)


class EpmoeFp8Method(EpmoeMethod, Fp8MoEMethod):
    def create_weights(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        _clear_padding(layer)


class EpmoeDecodedMethod(EpmoeMethod, FusedMoEMethodBase):
    """For 4-bit and per-channel FP8 weights. `stock` only creates them."""

    supports_eplb = True

    def __init__(self, stock: Any) -> None:
        super().__init__(stock.moe)
        self._stock = stock
        self.weight_dtype = getattr(stock, "weight_dtype", "")  # gpt-oss's loader asks

    def maybe_roundup_sizes(self, hidden: int, intermediate: int, *_: Any) -> tuple[int, int]:
        return hidden, self.layout.padded(intermediate)

    def create_weights(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        self._stock.create_weights(layer, *args, **kwargs)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        moe = layer.moe_config
        loaded = moe.intermediate_size_per_partition_unpadded
        if self.layout.interleaved:
            loaded = gpt_oss_slice(moe.intermediate_size, moe.tp_size, moe.tp_rank)
        repack(layer, self.layout, loaded, layer.layer_name)


def _clear_padding(layer: RoutedExperts) -> None:
    """The loaders write only what the checkpoint holds."""
    moe = layer.moe_config
    if moe.intermediate_size_per_partition != moe.intermediate_size_per_partition_unpadded:
        layer.w13_weight.data.zero_()
        layer.w2_weight.data.zero_()


def method_in_place_of(stock: Any, layer: RoutedExperts) -> EpmoeMethod:
    method: EpmoeMethod
    layout = layout_of(layer, stock)
    assert layout is not None
    with skip_checkpoint_backend_selection():
        if isinstance(stock, Fp8MoEMethod):
            # vLLM would otherwise cut the blocks that a slice splits into smaller ones.
            pad_tp_shard_to_weight_blocks(layer.moe_config, stock.weight_block_size)
            method = EpmoeFp8Method(stock.quant_config, layer)
        elif layout.format.is_plain:
            method = EpmoeUnquantizedMethod(layer.moe_config)
        else:
            method = EpmoeDecodedMethod(stock)
    method.experts_cls, method.layout = None, layout
    return method
