"""Every place where the plugin enters SGLang."""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.eplb.expert_distribution import _SelectExpertsSinglePassGatherer
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec
from torch import Tensor, nn

from epmoe.integrations.sglang import binding, limits
from epmoe.integrations.sglang.method import EpmoeMethod, PassThrough


def _build_experts(original: Callable[..., None], layer: nn.Module, *args: Any, **kw: Any) -> None:
    limits.require_plain_class(layer, kw.pop("quant_method", None))
    original(layer, *args, quant_method=EpmoeMethod(), **kw)


def _load_model(original: Callable[..., None], runner: Any) -> None:
    limits.require_supported_options()
    original(runner)
    # Before SGLang measures the free memory for its KV cache.
    binding.bind(runner.model, is_draft=runner.is_draft_worker)


def _run_block(
    original: Callable[..., Tensor], block: Any, hidden_states: Tensor, *args: Any, **kw: Any
) -> Tensor:
    method = block.experts.quant_method
    if not method.routes:
        return original(block, hidden_states, *args, **kw)
    return method.route_and_apply(hidden_states, real_tokens=block.topk.routing_inputs()[0])


def _count_load(original: Callable[..., Any], expert_location_metadata: Any, rank: int) -> Any:
    """EPLB would ask DeepEP's dispatcher for the load, so have it count the chosen ids."""
    if get_exec().moe.expert_distribution_recorder_mode == "stat":
        return _SelectExpertsSinglePassGatherer(expert_location_metadata, rank)
    return original(expert_location_metadata, rank)


def _check_step(scheduler: Any, batch: Any, result: Any) -> None:
    """A replayed graph runs no Python, so look for a dead peer before its tokens are used."""
    if not (exchanges := binding.exchanges_with_peers()):
        return
    if (copied := getattr(result, "copy_done", None)) is not None:
        copied.synchronize()  # SGLang's next move too; it leaves the following step running
    elif exchanges[0].device.type == "cuda":
        torch.cuda.synchronize(exchanges[0].device)
    for exchange in exchanges:
        exchange.raise_if_failed()


_HOOKS: list[tuple[str, HookType, Callable[..., Any]]] = [
    ("layers.moe.fused_moe_triton.layer.FusedMoE.__init__", HookType.AROUND, _build_experts),
    (
        "layers.moe.fused_moe_triton.layer.create_moe_dispatcher",
        HookType.REPLACE,
        lambda *_, **__: PassThrough(),
    ),
    # DeepEP's subclass would break out of CUDA graphs, and insist on DeepGEMM.
    ("layers.moe.ep_moe.layer.get_moe_impl_class", HookType.REPLACE, lambda *_, **__: FusedMoE),
    # Graph runners switch the mode of a DeepEP buffer, and there is none.
    (
        "layers.moe.token_dispatcher.deepep.DeepEPBuffer.set_dispatch_mode",
        HookType.REPLACE,
        lambda *_, **__: None,
    ),
    ("model_executor.model_runner.ModelRunner.load_model", HookType.AROUND, _load_model),
    ("models.qwen3_moe.Qwen3MoeSparseMoeBlock.forward", HookType.AROUND, _run_block),
    ("models.gpt_oss.GptOssSparseMoeBlock.forward", HookType.AROUND, _run_block),
    ("eplb.expert_distribution._SinglePassGatherer.init_new", HookType.AROUND, _count_load),
    ("managers.scheduler.Scheduler.process_batch_result", HookType.BEFORE, _check_step),
]


def install() -> None:
    for target, _, _ in _HOOKS:
        pkgutil.resolve_name(f"sglang.srt.{target}")  # SGLang would only log a missing one
    for target, kind, hook in _HOOKS:
        HookRegistry.register(f"sglang.srt.{target}", hook, kind)
