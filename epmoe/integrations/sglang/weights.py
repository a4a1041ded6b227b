"""The layouts in which SGLang's methods create the weights that epmoe's layer can read."""

from dataclasses import replace
from typing import Any

from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors, schemes
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

from epmoe.activations import Activation
from epmoe.formats import BLOCK_FP8, CHANNEL_FP8, INT4, MXFP4, PLAIN
from epmoe.integrations.layouts import Layout
from epmoe.integrations.schemes import Scheme

_INT4 = Layout(INT4, transposed=True)
# By the exact class of the method, or of its scheme: a subclass may add steps of its own.
_LAYOUTS = {
    "UnquantizedFusedMoEMethod": Layout(PLAIN),
    "Fp8MoEMethod": Layout(BLOCK_FP8, scales="weight_scale_inv"),
    "Mxfp4MoEMethod": Layout(MXFP4),
    "CompressedTensorsWNA16MoE": _INT4,
    "CompressedTensorsWNA16TritonMoE": _INT4,
    "CompressedTensorsW8A8Fp8MoE": Layout(CHANNEL_FP8),
}


def scheme_of(layer: Any) -> Scheme | None:
    """Of a compressed-tensors checkpoint."""
    if not isinstance(layer.quant_config, compressed_tensors.CompressedTensorsConfig):
        return None
    return Scheme.of(layer.quant_config._get_moe_scheme_dict(layer, layer.layer_name))


def stock_method(layer: Any, scheme: Scheme | None) -> Any:
    """That which creates the layer's weights."""
    config = layer.quant_config
    if scheme and scheme.format is CHANNEL_FP8:
        layer.scheme = schemes.CompressedTensorsW8A8Fp8MoE(*scheme.with_fp8_inputs())
        return compressed_tensors.CompressedTensorsFusedMoEMethod(config)
    stock = config.get_quant_method(layer, layer.layer_name) if config else None
    return stock or UnquantizedFusedMoEMethod()


def name_of(layer: Any, stock: Any) -> str:
    return type(layer.scheme or stock).__name__


def layout_of(layer: Any, stock: Any, scheme: Scheme | None) -> Layout | None:
    if (layout := _LAYOUTS.get(name_of(layer, stock))) is None:
        return None
    if getattr(stock, "is_fp4_expert", False):  # DeepSeek-V4's, in a checkpoint that is FP8
        layout = replace(layout, format=MXFP4)
    if scheme:
        values = "weight_packed" if scheme.format.packed > 1 else "weight"
        layout = replace(layout, format=scheme.format, values=values)
    run = layer.moe_runner_config
    return replace(
        layout,
        bias="weight_bias" if layer.with_bias else None,
        interleaved=run.gemm1_alpha is not None and run.gate_up_interleaved,
    )


def activation_of(run: Any) -> Activation | None:
    """Of a `MoeRunnerConfig` whose activation is "silu"."""
    match run.gemm1_alpha, run.gemm1_clamp_limit, run.swiglu_limit:
        case None, None, None:
            return Activation("swiglu")
        case None, None, limit:
            return Activation("clamped_swiglu", alpha=1.0, beta=0.0, limit=limit)
        case alpha, limit, None if None not in (alpha, limit):
            return Activation("clamped_swiglu", alpha=alpha, limit=limit)
    return None
