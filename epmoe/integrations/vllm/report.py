"""Which path each MoE layer of a vLLM model takes. This imports no part of vLLM."""

from torch import nn


def layer_paths(model: nn.Module) -> list[str]:
    """Each starts with "fused", "staged" or "prepare/finalize". Empty if the plugin is off."""
    return [path for module in model.modules() if (path := path_of(module))]


def path_of(experts: nn.Module) -> str | None:
    method = getattr(experts, "quant_method", None)
    if whole := getattr(method, "whole", None):
        return whole.path
    kernel = getattr(method, "moe_kernel", None)
    if not hasattr(getattr(kernel, "prepare_finalize", None), "exchange"):
        return None
    reason = getattr(experts, "epmoe_obstacle", f"experts of the class {type(experts).__name__}")
    return f"prepare/finalize, as the whole layer cannot serve {reason}"
