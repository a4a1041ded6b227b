"""What epmoe's router and `route` can take over from a vLLM layer's gate and top-k."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from epmoe.layer import Router, ServerRouter

_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}


def route_options(router: Any) -> dict[str, Any] | None:
    """Those with which `route` does all that this router does, if there are any."""
    kind = type(router)  # a subclass may route differently
    if kind not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        return None
    if router.eplb_state is not None or router.scoring_func not in _SCORINGS:
        return None
    options = {"scoring": _SCORINGS[router.scoring_func], "renormalize": bool(router.renormalize)}
    if kind is FusedTopKRouter:
        return options
    # This is 1 where the runner scales the layer's output instead.
    options |= {"scale": float(router.routed_scaling_factor)}
    options |= {"bias": router.e_score_correction_bias}
    if kind is FusedTopKBiasRouter:
        return options if router._hash_indices_table is None and router.bias_vl is None else None
    groups, top_groups = router.num_expert_group, router.topk_group
    size, rest = divmod(router.global_num_experts, groups)
    if rest or size < 2 or top_groups > groups or size * top_groups < router.top_k:
        return None
    return options | {"groups": groups, "top_groups": top_groups}


def gate_router(runner: MoERunner, options: dict[str, Any]) -> Router | None:
    """For a gate that the runner holds, and whose GEMM needs no cast and no further launch."""
    gate, moe = runner.gate, runner.moe_config
    if type(gate) not in (GateLinear, ReplicatedLinear):
        return None
    if type(gate.quant_method) is not UnquantizedLinearMethod or gate.skip_bias_add:
        return None
    if (gate.weight.dtype, gate.weight.shape) != (moe.in_dtype, (moe.num_experts, moe.hidden_dim)):
        return None
    kinds = {moe.in_dtype: ServerRouter, torch.float32: Router}
    kind = kinds.get(getattr(gate, "out_dtype", None) or moe.in_dtype)
    bias = None if gate.bias is None else gate.bias.data
    return kind(gate.weight.data, logit_bias=bias, **options) if kind else None


def is_watched(router: Any) -> bool:
    """Whether vLLM records this router's choices. It asks for that after the model is loaded."""
    return router.capture_fn is not None or router._routing_replay_out is not None


def real_tokens(count: int) -> Tensor | None:
    """Which tokens are not padding. All layers of a step share the one launch."""
    context = get_forward_context()
    source, mask = context.additional_kwargs.get("epmoe_real_tokens", (None, None))
    if source is not context.is_padding or mask is None or mask.shape[0] != count:
        padding = get_moe_padding_mask(count)
        mask = None if padding is None else ~padding
        context.additional_kwargs["epmoe_real_tokens"] = context.is_padding, mask
    return mask
