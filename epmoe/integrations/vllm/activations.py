"""vLLM's activations in epmoe's terms."""

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from epmoe.activations import Activation

_WITHOUT_PARAMETERS = {"silu": "swiglu", "gelu_tanh": "geglu", "relu2_no_mul": "relu2"}


def is_interleaved(layer: RoutedExperts) -> bool:
    return bool(layer.activation.value == "swigluoai")


def activation_of(layer: RoutedExperts) -> Activation | None:
    """None also for parameters that some of vLLM's kernels apply and others ignore."""
    moe = layer.moe_config
    match layer.activation.value, layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta:
        case name, None, None, None if name in _WITHOUT_PARAMETERS:
            return Activation(_WITHOUT_PARAMETERS[name])
        case "swigluoai", None | 7.0, None | 1.702, None | 1.0:
            return Activation("clamped_swiglu")
        case "silu", limit, None | 1.0, None | 0.0 if limit is not None:
            return Activation("clamped_swiglu", alpha=1.0, beta=0.0, limit=limit)
        case "swigluoai_uninterleave", limit, alpha, beta if limit is not None:
            alpha = 1.0 if alpha is None else alpha
            return Activation("clamped_swiglu", alpha=alpha, beta=beta or 0.0, limit=limit)
        case "situ", None, None, None if moe.activation_situ_beta is not None:
            up_limit = max(moe.activation_situ_linear_beta or 0, 0) or None
            return Activation("situ", limit=moe.activation_situ_beta, up_limit=up_limit)
    return None
