"""All that a layer may know of the exchange, beside its public calls.

Its kernels see cuda/port.cuh among several ranks, and local/port.cuh in a world of one.
"""

import torch

from epmoe import jit
from epmoe.config import MoEConfig
from epmoe.errors import InputError
from epmoe.exchange.cuda import CudaBackend
from epmoe.exchange.cuda.plan import CommContext, Routing, window_constants
from epmoe.exchange.cuda.port import ExpertPort
from epmoe.exchange.exchange import Exchange
from epmoe.exchange.local.cpu import CpuPort
from epmoe.exchange.local.cuda import CudaPort, LocalPairs
from epmoe.exchange.local.port import LocalPort

__all__ = ["CommContext", "CpuPort", "CudaPort", "ExpertPort", "LocalPairs", "LocalPort", "Routing"]

_ABANDONED = "an exception ended a fused layer in mid-round: close this exchange"


def post_need(exchange: Exchange, rounds: int) -> None:
    """Before the first round of a call whose ranks agree on the number of rounds."""
    backend = exchange._ready_backend()
    assert exchange._agreement is not None
    exchange._agreement.post(backend, rounds)


def largest_need(exchange: Exchange) -> int:
    """After that round."""
    assert exchange._agreement is not None
    return exchange._agreement.largest(exchange._backend)


def local_port(exchange: Exchange) -> LocalPort:
    """Of a world of one."""
    exchange._require_open()
    if exchange._local is None:
        kind = CudaPort if exchange.device.type == "cuda" else CpuPort
        with torch.inference_mode(False):
            exchange._local = kind(exchange.config, exchange._local_experts, exchange._load)
    return exchange._local


def begin_local_round(exchange: Exchange) -> LocalPort:
    """Like any round, it makes the last dispatch stale and is refused while one is pending."""
    port = local_port(exchange)
    if exchange._half_done:
        raise InputError(exchange._half_done)
    exchange._round = None
    return port


def begin_round(exchange: Exchange) -> ExpertPort:
    """Of a fused layer among several ranks. Every other call is refused until `end_round`."""
    backend = exchange._ready_backend()
    if exchange._port is None:
        assert isinstance(backend, CudaBackend)
        exchange._port = ExpertPort(backend)
    exchange._round, exchange._half_done = None, _ABANDONED
    return exchange._port


def skip_experts(exchange: Exchange) -> None:
    """In place of the experts' kernel, on a rank that holds no expert."""
    exchange._backend.receive_dispatch(exchange._buffers("expert"))


def end_round(exchange: Exchange) -> None:
    exchange._half_done = None


def is_profiled(exchange: Exchange) -> bool:
    return exchange._profile


def port_constants(config: MoEConfig, world: int, threads: int, profile: bool) -> jit.Constants:
    """Of a kernel that includes cuda/port.cuh."""
    return window_constants(config, world, threads, profile)
