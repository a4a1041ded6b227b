"""The exchanges of a vLLM worker, and the check that no step's results outlive a failed one."""

import functools
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from vllm import envs
from vllm.config import CUDAGraphMode, get_current_vllm_config
from vllm.distributed import get_ep_group, get_pp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from epmoe.config import MoEConfig
from epmoe.errors import InputError
from epmoe.exchange import Exchange, SoloExchange

_TIMEOUT = 300.0  # a server's ranks drift apart by minutes while they compile
_LONG_STEP = 5.0  # seconds after which a step is left to `check`, which has the deadline

_log = init_logger("vllm.epmoe")  # vLLM prints only the loggers under its own
_with_peers: list[Exchange] = []
_in_nccl_graphs: list[Exchange] = []


def config_of(moe: FusedMoEConfig, dtype: torch.dtype, quantize: str | None = None) -> MoEConfig:
    """One round holds the largest step that vLLM schedules."""
    return MoEConfig(
        num_experts=moe.num_experts,
        top_k=moe.experts_per_token,
        hidden=moe.hidden_dim,
        max_tokens=-(-moe.max_num_tokens // moe.sp_size),
        dtype=dtype,
        quantize=quantize,
    )


@functools.cache
def solo_exchange(
    config: MoEConfig, device: torch.device, held: tuple[int, ...] | None
) -> Exchange:
    return SoloExchange(config, device=device, local_experts=held)


def group_exchange(config: MoEConfig, device: torch.device) -> Exchange:
    """One for all layers of a shape, open for as long as the process lives."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return _open(config, get_ep_group().cpu_group, device)


@functools.cache
def _open(
    config: MoEConfig, group: torch.distributed.ProcessGroup, device: torch.device
) -> Exchange:
    exchange = Exchange(config, group=group, device=device, timeout=_TIMEOUT)
    mode = ""
    if exchange.transport == "collective" and _captures_graphs():
        exchange.close()
        exchange, mode = _open_for_graphs(config, device), ", at a fixed capacity in CUDA graphs"
    _log.info(
        "epmoe exchanges tokens on its %s transport%s: %s",
        exchange.transport,
        mode,
        exchange.config,
    )
    if not _with_peers:
        _guard_outputs()
        if not get_pp_group().is_last_rank:
            _guard_stage(device)
    _with_peers.append(exchange)
    return exchange


def _captures_graphs() -> bool:
    return get_current_vllm_config().compilation_config.cudagraph_mode != CUDAGraphMode.NONE


def _open_for_graphs(config: MoEConfig, device: torch.device) -> Exchange:
    """A graph can hold NCCL's transfers, but not Gloo's."""
    if not envs.VLLM_BATCH_INVARIANT:  # at a fixed capacity, exact returns up to K times the rows
        config = replace(config, combine="reduced")
    group = get_ep_group().device_group
    exchange = Exchange(
        config, group=group, device=device, transport="collective", timeout=_TIMEOUT
    )
    _in_nccl_graphs.append(exchange)
    return exchange


def _raise_if_failed() -> None:
    for exchange in _with_peers:
        exchange.raise_if_failed()


def _watch(step_ended: Any) -> None:
    """Before a wait for that event. NCCL's kernels, unlike a window's, have no deadline."""
    start = time.monotonic()
    while _in_nccl_graphs and not step_ended.query():
        _raise_if_failed()
        if time.monotonic() - start > _LONG_STEP:
            for exchange in _in_nccl_graphs:
                with suppress(InputError):  # a bad id ends no shorter step either
                    exchange.check()
        time.sleep(2e-5)


def _guard_outputs() -> None:
    """A replayed graph runs no layer code. `get_output` is where the host waits for a step."""
    from vllm.v1.worker.gpu.async_utils import AsyncOutput, AsyncPoolingOutput

    def guarded(original: Any) -> Any:
        @functools.wraps(original)
        def get_output(step: Any) -> Any:
            try:
                if _in_nccl_graphs:
                    _watch(step.copy_event)
                return original(step)
            finally:
                _raise_if_failed()

        return get_output

    for kind in (AsyncOutput, AsyncPoolingOutput):
        kind.get_output = guarded(kind.get_output)


def _guard_stage(device: torch.device) -> None:
    """The last pipeline stage cannot see an earlier one's failure, so that one must wait."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    original = GPUModelRunner.execute_model

    @functools.wraps(original)
    def execute_model(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if device.type == "cuda":
            step_ended = torch.cuda.current_stream(device).record_event()
            _watch(step_ended)
            step_ended.synchronize()
        _raise_if_failed()
        return result

    GPUModelRunner.execute_model = execute_model
