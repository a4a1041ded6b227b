"""Moves bytes from rank to rank between rounds, as the rows of dispatches in the rank layout.

So they take the exchange's own transport, with its deadlines and notices, and need neither the
process group nor its store.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from epmoe.config import pairs_per_token, payload_dtype, scales_per_row
from epmoe.errors import InputError
from epmoe.exchange.exchange import Exchange
from epmoe.exchange.table import Table
from epmoe.exchange.window.meeting import LONGEST_STEP
from epmoe.exchange.window.store import on_thread
from epmoe.placement import ExpertMap

Result = TypeVar("Result")

_MOST_BYTES = 32 << 20  # that a rank sends in one dispatch
_TORN = "an exception ended a rebalance midway: close this exchange, and build the layer again"


class Parcel(NamedTuple):
    source: int
    target: int
    size: int  # in bytes
    # Flat uint8 tensors of that size in all: read on the source, written on the target.
    pieces: Sequence[Tensor] = ()


def _spans(pieces: Sequence[Tensor], start: int, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The matching parts of the pieces, from byte `start` on, and of the flat `rows`."""
    offset = -start
    for piece in pieces:
        low, high = max(offset, 0), min(offset + len(piece), len(rows))
        if low < high:
            yield piece[low - offset : high - offset], rows[low:high]
        offset += len(piece)


def excluded_ranks(exchange: Exchange) -> list[int]:
    return [] if exchange._members is None else exchange._members.excluded


class Courier:
    """All ranks make the same calls, with parcels that differ only in their pieces."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, config = exchange, exchange.config
        self._row_bytes = config.hidden * payload_dtype(config).itemsize
        self._most_rows = min(config.max_tokens, max(1, _MOST_BYTES // self._row_bytes))
        self._tables: dict[int, Table] = {}

    def gather(self, message: bytes) -> dict[int, bytes]:
        """The message of each rank that is not excluded. All have the same length."""
        exchange = self._exchange
        rank, world = exchange.rank, exchange.world_size
        messages = torch.tensor([list(message)] * world, dtype=torch.uint8, device=exchange.device)
        live = sorted(set(range(world)).difference(excluded_ranks(exchange)))
        routes = [(r, other) for i, r in enumerate(live) for other in live[i + 1 :] + live[:i]]
        self.deliver(
            [Parcel(*r, len(message), [messages[r[0]]] if rank in r else ()) for r in routes]
        )
        return {rank: bytes(messages[rank].tolist()) for rank in live}

    def outlast(self, action: Callable[[], Result]) -> Future[Result]:
        """Runs each rank's action on a thread, while the ranks show each other that they live.

        Returns once all have ended, or have had as long as a step of construction may take.
        """
        future, _ = on_thread("epmoe-slow", action)
        timeout = self._exchange._timeout
        deadline, busy = time.monotonic() + max(LONGEST_STEP, timeout), True
        while busy:
            wait([future], timeout / 4)
            working = not future.done() and time.monotonic() < deadline
            busy = any(map(any, self.gather(bytes([working])).values()))
        return future

    def commit(self, action: Callable[[], None]) -> None:
        """Once all ranks are here. See `Members.commit`."""
        if (members := self._exchange._members) is None:
            return action()
        # One dispatch of no consequence, in which each rank waits for all.
        rank = self._exchange.rank
        members.commit(lambda: self.deliver([Parcel(rank, rank, 1)]), action)

    def deliver(self, parcels: Sequence[Parcel]) -> None:
        """Returns once this rank's have arrived. Each source sends its own one after another."""
        if not parcels:
            return
        exchange, step = self._exchange, self._most_rows * self._row_bytes
        config, rank, device = exchange.config, exchange.rank, exchange.device
        queues: list[list[tuple[Parcel, int]]] = [[] for _ in range(exchange.world_size)]
        for parcel in parcels:
            queues[parcel.source] += [(parcel, start) for start in range(0, parcel.size, step)]
        most = min(self._most_rows, -(-max(parcel.size for parcel in parcels) // self._row_bytes))
        outgoing = torch.zeros(most, self._row_bytes, dtype=torch.uint8, device=device)
        x = outgoing.view(payload_dtype(config))
        ids = torch.full((most, config.top_k), -1, dtype=torch.int32, device=device)
        ids[:, 0] = 0
        # Rows that come with their scales travel as they are.
        scales = torch.ones(most, scales_per_row(config), dtype=torch.float32, device=device)
        for turn in range(max(map(len, queues))):
            due = [queue[turn] for queue in queues if turn < len(queue)]
            count, target = 0, rank
            for parcel, start in due:
                if parcel.source == rank:
                    count = min(most, -(-(parcel.size - start) // self._row_bytes))
                    target = parcel.target
                    for piece, rows in _spans(parcel.pieces, start, outgoing.view(-1)):
                        rows.copy_(piece)
            its_scales = scales[:count] if config.quantize else None
            exchange._lent = self._table_to(target), 0
            got = exchange.dispatch(x[:count], ids[:count], scales=its_scales, layout="rank")
            for parcel, start in due:
                if parcel.target == rank:
                    arrived = got.x[parcel.source * config.max_tokens :][:most]
                    for piece, rows in _spans(
                        parcel.pieces, start, arrived.view(torch.uint8).view(-1)
                    ):
                        piece.copy_(rows)
        exchange._round = None  # a dispatch needs no combine
        _wait_for_gpu(exchange)

    def _table_to(self, target: int) -> Table:
        """It sends every routed expert's pairs to that rank."""
        if target not in self._tables:
            exchange, config = self._exchange, self._exchange.config
            placed, routed = exchange._backend.default_table.placed, config.num_experts
            replicas = (((target, 0),),) * routed + placed.replicas[routed:]
            self._tables[target] = Table(
                exchange._backend.encode,
                ExpertMap(placed.experts_of_rank, replicas),
                [pairs_per_token(config)] * exchange.world_size,
                exchange.device,
            )
        return self._tables[target]


def _wait_for_gpu(exchange: Exchange) -> None:
    """Unlike `check`, it leaves a bad id of an earlier round for the caller to find."""
    if exchange._open is not None:
        exchange._open.wait_for_replays()
    if exchange.device.type == "cuda":
        torch.cuda.synchronize(exchange.device)
    exchange.raise_if_failed()


@contextmanager
def between_rounds(exchange: Exchange) -> Iterator[Courier]:
    """No round runs in here, not even a queued replay, and none sees what is left half done.

    An exception leaves the exchange unusable, as the peers may have gone on without this rank.
    """
    if exchange.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise InputError("a CUDA graph cannot capture a change of placement")
    with exchange._turn, torch.inference_mode(False), torch.no_grad():
        exchange._require_open()
        if exchange._half_done:
            raise InputError(exchange._half_done)
        exchange._drop_round()
        _wait_for_gpu(exchange)
        load = exchange._load.clone()  # parcels are no load
        try:
            yield Courier(exchange)
            exchange._load.copy_(load)
            _wait_for_gpu(exchange)
        except BaseException:
            exchange._lent = exchange._round = None
            if exchange.world_size == 1:
                exchange._half_done = _TORN
            else:
                exchange._backend.abandon()
            exchange._load.copy_(load)
            raise
