"""The layouts in which vLLM's methods create the weights that epmoe's layer can read."""

from dataclasses import replace
from typing import Any

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)

from epmoe.formats import BLOCK_FP8, CHANNEL_FP8, INT4, MXFP4, PLAIN
from epmoe.integrations.layouts import Layout
from epmoe.integrations.schemes import Scheme
from epmoe.integrations.vllm.activations import is_interleaved

GPT_OSS_METHOD = "GptOssMxfp4MoEMethod"
# By the method's exact class: a subclass may add steps of its own.
_LAYOUTS = {
    "UnquantizedFusedMoEMethod": Layout(PLAIN),
    "Fp8MoEMethod": Layout(BLOCK_FP8, scales="weight_scale_inv"),
    GPT_OSS_METHOD: Layout(MXFP4),
    "Mxfp4MoEMethod": Layout(MXFP4),
    "MarlinMxfp4MoEMethod": Layout(MXFP4),
    "CompressedTensorsW4A4Mxfp4MoEMethod": Layout(MXFP4, "weight_packed"),
    "CompressedTensorsW4A8Mxfp4MoEMethod": Layout(MXFP4, "weight_packed"),
    "CompressedTensorsWNA16MoEMethod": Layout(INT4, "weight_packed"),
    "CompressedTensorsW8A8Fp8MoEMethod": Layout(CHANNEL_FP8),
}


def scheme_of(layer: RoutedExperts) -> Scheme | None:
    """Of a compressed-tensors checkpoint. Where the projections differ, vLLM will refuse it."""
    config = layer.quant_config
    if not isinstance(config, CompressedTensorsConfig):
        return None
    config._add_fused_moe_to_target_scheme_map()
    parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
    first, *others = (
        config.get_scheme_dict(layer, f"{layer.layer_name}.0.{part}") for part in parts if part
    )
    return Scheme.of(first) if all(other == first for other in others) else None


def layout_of(layer: RoutedExperts, method: Any) -> Layout | None:
    """`method` is vLLM's own choice for these weights."""
    name = type(method).__name__
    if (layout := _LAYOUTS.get(name)) is None:
        return None
    if name.startswith("CompressedTensors"):
        if (scheme := scheme_of(layer)) is None:
            return None
        layout = replace(layout, format=scheme.format)
    return replace(layout, interleaved=is_interleaved(layer))


def weight_only_fp8_method(layer: RoutedExperts, scheme: Scheme) -> Any:
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8 import (  # noqa: E501
        CompressedTensorsW8A8Fp8MoEMethod,
    )

    return CompressedTensorsW8A8Fp8MoEMethod(*scheme.with_fp8_inputs(), layer.moe_config)
