"""All that a layer may know of the exchange, beside its public calls.

Its kernels see cuda/port.cuh among several ranks, and local/port.cuh in a world of one.
"""

import torch
from torch import Tensor

from epmoe import jit
from epmoe.config import MoEConfig
from epmoe.errors import InputError
from epmoe.exchange.cuda import CudaBackend
from epmoe.exchange.cuda.plan import CommContext, window_constants
from epmoe.exchange.exchange import Exchange
from epmoe.exchange.local.cpu import CpuPort
from epmoe.exchange.local.cuda import CudaPort, LocalPairs
from epmoe.exchange.local.port import LocalPort

__all__ = ["CommContext", "CpuPort", "CudaPort", "ExpertPort", "LocalPairs", "LocalPort"]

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


def port_constants(config: MoEConfig, world: int, threads: int, profile: bool) -> jit.Constants:
    """Of a kernel that includes port.cuh."""
    return window_constants(config, world, threads, profile)


class ExpertPort:
    """A round in which an experts' kernel is dispatch's receiving half and combine's put.

    The calls are `send`, then that kernel after `admit_experts` (or else `skip_experts`), then
    `sum`. Tensors are dense and checked.
    """

    def __init__(self, exchange: Exchange) -> None:
        backend = exchange._backend
        assert isinstance(backend, CudaBackend)
        self._exchange, self._backend = exchange, backend
        self.profile = exchange._profile
        self.comm = backend.comm  # a packed `CommContext`

    def send(
        self, x: Tensor, ids: Tensor, weights: Tensor, active: Tensor | None, keep_own: bool
    ) -> None:
        """With `keep_own`, every row also goes where `own_rows` finds it."""
        exchange = self._exchange
        exchange._ready_backend()
        exchange._round, exchange._half_done = None, _ABANDONED
        self._backend.send_to_experts(x, ids, weights, active, keep_own)

    def own_rows(self) -> tuple[int, int]:
        """The addresses of this rank's tokens as dispatch quantised them, and of their scales."""
        regions, rank = self._backend.regions, self._exchange.rank
        return regions["rows"][rank].data_ptr(), regions["scales"][rank].data_ptr()

    def admit_experts(self) -> None:
        self._backend.admit_experts()

    def skip_experts(self) -> None:
        """On a rank that holds no expert."""
        self._backend.receive_dispatch(self._exchange._buffers("expert"))

    def sum(self, out: Tensor, shared: Tensor | None, gates: Tensor | None) -> None:
        """Combine. `shared` [S, T, H] is added last, scaled by `gates` [S, T]."""
        self._backend.sum_from_experts(out, shared, gates)
        self._exchange._half_done = None
