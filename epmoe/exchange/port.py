"""All that a layer may know of the exchange, beside its public calls.

Its kernels see cuda/port.cuh among several ranks, and local/port.cuh in a world of one.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from epmoe import jit
from epmoe.config import MoEConfig
from epmoe.errors import InputError
from epmoe.exchange.courier import Courier, Parcel, between_rounds, excluded_ranks
from epmoe.exchange.cuda import CudaBackend
from epmoe.exchange.cuda.plan import CommContext, Routing, window_constants
from epmoe.exchange.cuda.port import ExpertPort
from epmoe.exchange.exchange import Exchange
from epmoe.exchange.local.cpu import CpuPort
from epmoe.exchange.local.cuda import LOCAL_STRUCTS, CudaPort, LocalPairs, local_constants
from epmoe.exchange.local.port import LocalPort
from epmoe.exchange.stamp import AGREEING, LAST, LATER, ROUND, clashes, layer_bits, with_router
from epmoe.exchange.table import Table, for_one_rank
from epmoe.placement import ExpertMap

__all__ = [
    "LOCAL_STRUCTS",
    "local_constants",
    "CommContext",
    "CpuPort",
    "CudaPort",
    "ExpertPort",
    "LocalPairs",
    "LocalPort",
    "Routing",
    "Courier",
    "Parcel",
    "Table",
    "between_rounds",
    "clashes",
    "excluded_ranks",
    "with_router",
]

_ABANDONED = "an exception ended a layer in mid-round: close this exchange"


def new_layer_number(exchange: Exchange) -> int:
    """For `serve_rounds`."""
    exchange._layers += 1
    return layer_bits(exchange._layers)


def new_table(
    exchange: Exchange, placed: ExpertMap, room: Sequence[int], load: Tensor | None = None
) -> Table:
    """For a layer, whose rounds then count into `load`, or from zero."""
    alone = functools.partial(for_one_rank, exchange.config.num_experts)
    encode = alone if exchange.world_size == 1 else exchange._backend.encode
    with torch.inference_mode(False), jit.outside_capture(exchange.device):
        # Copied from the host, so that it is there whichever stream the first round takes.
        zeros = torch.zeros(exchange.config.num_experts, dtype=torch.int64, device="cpu")
        load = (zeros if load is None else load).to(exchange.device)
        table = Table(encode, placed, room, exchange.device, load)
    follow_exclusions(exchange, table)
    return table


def follow_exclusions(exchange: Exchange, table: Table) -> None:
    """A copy of a table needs this too."""
    if exchange._members is not None:
        exchange._members.follow(table)


def lend_table(exchange: Exchange, table: Table, slots: int) -> None:
    """For the dispatch that comes next, whose results are then sized for so many experts."""
    exchange._lent = table, slots


def serve_rounds(
    exchange: Exchange,
    number: int,
    router: Tensor | None,
    run_round: Callable[[int], None],
    rounds: int,
    agree: bool,
) -> None:
    """One call of a layer, in one turn. Its `number` and its `router`'s weight tell which it is."""
    with exchange._turn:
        if (agreement := exchange._agreement) is None:
            for index in range(rounds):
                run_round(index)
            return
        backend, last_dispatch = exchange._ready_backend(), exchange._round
        outer = backend.stamp, backend.router, exchange._need  # a router's hook may call a layer
        try:
            backend.stamp = number + (AGREEING if agree else ROUND + LAST * (rounds == 1))
            backend.router, exchange._need = router, rounds if agree else 0
            run_round(0)
            if agree:
                rounds = agreement.largest(backend)
            for index in range(1, rounds):
                backend.stamp = number + ROUND + LATER + LAST * (index == rounds - 1)
                run_round(index)
        except BaseException:
            exchange._lent = None
            # Nobody can end what the layer has left open.
            if exchange._round is not last_dispatch:
                exchange._round = None
            if exchange._half_done:
                exchange._half_done = _ABANDONED
            raise
        finally:
            backend.stamp, backend.router, exchange._need = outer


def local_port(exchange: Exchange) -> LocalPort:
    """Of a world of one."""
    exchange._require_open()
    if exchange._local is None:
        kind = CudaPort if exchange.device.type == "cuda" else CpuPort
        with torch.inference_mode(False):
            exchange._local = kind(exchange.config, exchange._load)
    return exchange._local


def begin_local_round(exchange: Exchange, table: Table) -> LocalPort:
    """Like any round, it makes the last dispatch stale and is refused while one is pending."""
    port = local_port(exchange)
    if exchange._half_done:
        raise InputError(exchange._half_done)
    if exchange._round is not None:
        exchange._drop_round()
    port.table = table
    return port


def begin_round(exchange: Exchange) -> ExpertPort:
    """Of a fused layer among several ranks. Every other call is refused until `end_round`."""
    backend = exchange._ready_backend()
    if exchange._port is None:
        assert isinstance(backend, CudaBackend)
        exchange._port = ExpertPort(backend)
    if exchange._round is not None:
        exchange._drop_round()
    exchange._half_done = _ABANDONED
    if exchange._need:
        exchange._post_need()
    return exchange._port


def skip_experts(exchange: Exchange) -> None:
    """In place of the experts' kernel, on a rank that has no slot."""
    exchange._backend.receive_dispatch(exchange._buffers("expert", 0))


def end_round(exchange: Exchange) -> None:
    exchange._half_done = None


def is_profiled(exchange: Exchange) -> bool:
    return exchange._profile


def timeout_of(exchange: Exchange) -> float:
    return exchange._timeout


def port_constants(config: MoEConfig, world: int, threads: int, profile: bool) -> jit.Constants:
    """Of a kernel that includes cuda/port.cuh."""
    return window_constants(config, world, threads, profile)
