"""All that a fused layer may know of the exchange. cuda/port.cuh is its device side."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from epmoe import jit
from epmoe.config import MoEConfig
from epmoe.exchange.cuda import CudaBackend
from epmoe.exchange.cuda.plan import CommContext, window_constants
from epmoe.exchange.exchange import Exchange

__all__ = ["CommContext", "ExpertPort", "port_constants"]

_ABANDONED = "an exception ended a fused layer in mid-round: close this exchange"


def port_constants(config: MoEConfig, world: int, threads: int, profile: bool) -> jit.Constants:
    """Of a kernel that includes port.cuh."""
    return window_constants(config, world, threads, profile)


class ExpertPort:
    """A round in which an experts' kernel is dispatch's receiving half and combine's put.

    Within `round()` come `send`, then that kernel after `admit_experts` (or else `skip_experts`),
    then `sum`. Tensors are dense and checked.
    """

    @staticmethod
    def obstacle(exchange: Exchange) -> str | None:
        """What a port needs and this exchange lacks."""
        if not isinstance(exchange._backend, CudaBackend):
            return f"the transport 'nvshmem' or 'symm_mem', got {exchange.transport!r}"
        if exchange.config.combine != "exact":
            return f"combine='exact', got {exchange.config.combine!r}"
        return None

    def __init__(self, exchange: Exchange) -> None:
        backend = exchange._backend
        assert isinstance(backend, CudaBackend)
        self._exchange, self._backend = exchange, backend
        self.profile = exchange._profile
        self.comm = backend.comm  # a packed `CommContext`
        self.rows, self.results = backend.rank_buffers.x, backend.rank_buffers.y

    @contextmanager
    def round(self) -> Iterator[None]:
        exchange = self._exchange
        exchange._ready_backend()
        exchange._round, exchange._half_done = None, _ABANDONED
        yield
        exchange._half_done = None

    def send(
        self, x: Tensor, ids: Tensor, weights: Tensor, active: Tensor | None, keep_own: bool
    ) -> None:
        """With `keep_own`, every row also goes where `own_rows` finds it."""
        self._backend.send_to_experts(x, ids, weights, active, keep_own)

    def own_rows(self, tokens: int) -> tuple[Tensor, Tensor]:
        """This rank's tokens as dispatch quantised them, and their scales."""
        regions, rank = self._backend.regions, self._exchange.rank
        return regions["rows"][rank, :tokens], regions["scales"][rank, :tokens]

    def admit_experts(self) -> None:
        self._backend.admit_experts()

    def skip_experts(self) -> None:
        """On a rank that holds no expert."""
        self._backend.receive_dispatch(self._exchange._buffers("expert"))

    def sum(self, out: Tensor, shared: Tensor | None, gates: Tensor | None) -> None:
        """Combine. `shared` [S, T, H] is added last, scaled by `gates` [S, T]."""
        self._backend.sum_from_experts(out, shared, gates)
