"""Makes vLLM's `MoERunner`, and its subclasses, hand their steps to epmoe's whole layer.

A step runs inside vLLM's own custom operator, so torch.compile sees none of it.
"""

from typing import Any

from torch import Tensor
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from epmoe.errors import ConfigError
from epmoe.integrations.vllm.methods import EpmoeMethod
from epmoe.integrations.vllm.report import path_of
from epmoe.integrations.vllm.whole_layer import WholeLayer

_log = init_logger("vllm.epmoe")
_stock_after_loading = MoERunner.process_weights_after_loading
_stock_step = MoERunner._forward_impl
_stock_is_reduced = MoERunner._fused_output_is_reduced.fget


def take_over_runners() -> None:
    MoERunner.process_weights_after_loading = _after_loading
    MoERunner._forward_impl = _step
    MoERunner._fused_output_is_reduced = property(_is_reduced)


def _after_loading(runner: MoERunner) -> None:
    """vLLM calls this before it measures free memory, and again after each reload."""
    _stock_after_loading(runner)
    method = runner.routed_experts.quant_method
    # Captured graphs hold on to a layer's counters, so a reload in place must keep it.
    if isinstance(method, EpmoeMethod) and not (method.whole and method.whole.is_current()):
        method.whole = WholeLayer(runner)
    if path := path_of(runner.routed_experts):
        _log.info("epmoe serves %s: %s", runner.layer_name, path)


def _step(
    runner: MoERunner,
    hidden_states: Tensor,
    router_logits: Tensor,
    shared_experts_input: Tensor | None,
    input_ids: Tensor | None = None,
) -> Any:
    method = runner.routed_experts.quant_method
    if not isinstance(method, EpmoeMethod):
        return _stock_step(runner, hidden_states, router_logits, shared_experts_input, input_ids)
    if method.whole is None:
        raise ConfigError(f"{runner.layer_name} was called before vLLM had finished loading it")
    return method.whole.step(hidden_states, router_logits, shared_experts_input, input_ids)


def _is_reduced(runner: MoERunner) -> bool:
    """An exchange returns whole sums. Otherwise vLLM's all-reduce adds up the ranks' parts."""
    if isinstance(runner.routed_experts.quant_method, EpmoeMethod):
        return runner.moe_config.moe_parallel_config.use_all2all_kernels
    return _stock_is_reduced(runner)
