"""Which of vLLM's MoE layers epmoe's whole layer can serve. All ranks give the same answers."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod

from epmoe.config import FP8_GROUP, MAX_EXPERTS, MAX_RANKS, MAX_TOP_K
from epmoe.formats import PLAIN

# By vLLM's name, limit, alpha and beta.
_ACTIVATIONS = {
    ("silu", None, None, None): "swiglu",
    ("gelu_tanh", None, None, None): "geglu",
    ("relu2_no_mul", None, None, None): "relu2",
    ("swigluoai_uninterleave", 7.0, 1.702, 1.0): "clamped_swiglu",
}
# Other subclasses add steps of their own around vLLM's kernels.
_PLAIN_CLASSES = ("RoutedExperts", "TransformersRoutedExperts", "GptOssRoutedExperts")


def _activation_key(layer: RoutedExperts) -> Any:
    return layer.activation.value, layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta


def activation_of(layer: RoutedExperts) -> str:
    return _ACTIVATIONS[_activation_key(layer)]


def obstacle(layer: RoutedExperts, method: object) -> str | None:
    """What the whole layer cannot serve here. `method` is vLLM's own choice for these weights."""
    return _in_options(layer) or _in_model(layer) or _in_weights(layer, method)


def _in_options(layer: RoutedExperts) -> str | None:
    moe, config = layer.moe_config, get_current_vllm_config()
    offload = config.offload_config
    if moe.moe_backend != "auto":
        return f"--moe-backend={moe.moe_backend}"
    if config.kernel_config.monokernel:
        return "--monokernel"
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "weights offloaded to the CPU"
    if moe.pcp_size > 1:
        return "prefill context parallelism"
    if moe.moe_parallel_config.use_all2all_kernels and moe.ep_size > MAX_RANKS:
        return f"an exchange among {moe.ep_size} ranks, above {MAX_RANKS}"
    return None


def _in_model(layer: RoutedExperts) -> str | None:
    moe = layer.moe_config
    if type(layer).__name__ not in _PLAIN_CLASSES:
        return f"experts of the class {type(layer).__name__}"
    if (key := _activation_key(layer)) not in _ACTIVATIONS:
        return "the activation {} with limit={}, alpha={} and beta={}".format(*key)
    if moe.qat_activation_key is not None:
        return "experts that were trained for quantised activations"
    if layer.expert_map_manager.num_fused_shared_experts:
        return "shared experts fused into the routed ones"
    if layer.apply_router_weight_on_input and layer.top_k != 1:
        return f"apply_router_weight_on_input with top_k={layer.top_k}"
    if moe.num_experts > MAX_EXPERTS or layer.top_k > MAX_TOP_K:
        return f"{layer.top_k} of {moe.num_experts} experts, above {MAX_TOP_K} of {MAX_EXPERTS}"
    return None


def _in_weights(layer: RoutedExperts, method: Any) -> str | None:
    moe = layer.moe_config
    inner, multiple = moe.intermediate_size_per_partition, PLAIN.size_multiple
    if type(method) is Fp8MoEMethod:
        if list(method.weight_block_size or ()) != [FP8_GROUP, FP8_GROUP]:
            return f"FP8 weights with weight_block_size={method.weight_block_size}"
        if moe.has_bias and inner % FP8_GROUP:
            return f"FP8 experts with biases in slices of {inner}, not a multiple of {FP8_GROUP}"
        inner, multiple = moe.intermediate_size, FP8_GROUP  # slices are padded to whole blocks
    elif type(method) is not UnquantizedFusedMoEMethod:
        return f"the weights of {type(method).__name__}"
    elif layer.params_dtype != moe.in_dtype:
        return f"{layer.params_dtype} weights in a {moe.in_dtype} model"
    for name, size in (("hidden", moe.hidden_dim), ("intermediate", inner)):
        if size % multiple:
            return f"the {name} size {size}, which is not a multiple of {multiple}"
    return None
