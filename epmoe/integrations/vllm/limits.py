"""Which of vLLM's MoE layers epmoe's whole layer can serve. All ranks give the same answers."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from epmoe.config import FP8_GROUP, MAX_EXPERTS, MAX_RANKS, MAX_TOP_K
from epmoe.formats import BLOCK_FP8
from epmoe.integrations.vllm.activations import activation_of
from epmoe.integrations.vllm.weights import GPT_OSS_METHOD, layout_of
from epmoe.packing import GROUP

# Other subclasses add steps of their own around vLLM's kernels.
_PLAIN_CLASSES = ("RoutedExperts", "TransformersRoutedExperts", "GptOssRoutedExperts")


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
    if activation_of(layer) is None:
        return (
            f"the activation {layer.activation.value} with limit={layer.swiglu_limit}, "
            f"alpha={layer.swiglu_alpha} and beta={layer.swiglu_beta}"
        )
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
    moe, name = layer.moe_config, type(method).__name__
    if (layout := layout_of(layer, method)) is None:
        return f"the weights of {name}"
    format, inner = layout.format, moe.intermediate_size_per_partition
    if layer.params_dtype != moe.in_dtype and format is not BLOCK_FP8:
        return f"{layer.params_dtype} weights in a {moe.in_dtype} model"
    if not format.is_plain and layout.interleaved != (name == GPT_OSS_METHOD):
        return f"the activation {layer.activation.value} on the weights of {name}"
    sizes = {"hidden": (moe.hidden_dim, format.size_multiple)}
    if format is BLOCK_FP8:
        if list(method.weight_block_size or ()) != [FP8_GROUP, FP8_GROUP]:
            return f"FP8 weights with weight_block_size={method.weight_block_size}"
        if moe.has_bias and inner % FP8_GROUP:
            return f"FP8 experts with biases in slices of {inner}, not a multiple of {FP8_GROUP}"
        # Slices are padded to whole blocks.
        sizes = {"hidden": (moe.hidden_dim, FP8_GROUP)}
        sizes["intermediate"] = moe.intermediate_size, FP8_GROUP
    elif format.is_plain:
        sizes["intermediate"] = inner, format.size_multiple
    elif format.packed > 1:  # only gpt-oss's loader keeps groups whole where a slice would not
        sizes["intermediate"] = moe.intermediate_size if layout.interleaved else inner, GROUP
    for axis, (size, multiple) in sizes.items():
        if size % multiple:
            return f"the {axis} size {size}, which is not a multiple of {multiple}"
    return None
