"""Giving a layer a placement: the ranks agree on it, and then experts move from rank to rank."""

import functools
import hashlib
import struct
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from epmoe.errors import ConfigError, exhaustion
from epmoe.exchange import Exchange
from epmoe.exchange.port import (
    Courier,
    Parcel,
    Table,
    between_rounds,
    clashes,
    excluded_ranks,
    new_table,
)
from epmoe.layer.parts import Experts
from epmoe.placement import ExpertMap, map_experts, map_placement, most_slots

Placement = Sequence[Sequence[int]]


class _Vote(NamedTuple):
    """What a rank tells the others before anything changes."""

    able: bool = False
    placement: bytes = b""  # digests: of the new placement,
    start: bytes = b""  # of the one in force,
    form: bytes = b""  # and of the experts' dtypes and shapes
    stamp: int = 0  # of the layer
    expert_bytes: int = 0


_WIRE = struct.Struct("<?12s12s12sIQ")


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()[:12]


def default_map(exchange: Exchange) -> ExpertMap:
    placed = map_experts(exchange.config, exchange.world_size)
    if exchange.world_size > 1:
        return placed.without(excluded_ranks(exchange))
    held = tuple(exchange.local_experts)  # only some, on a SoloExchange
    homes = {expert: ((0, local),) for local, expert in enumerate(held)}
    return ExpertMap((held,), tuple(homes.get(e, ()) for e in range(len(placed.replicas))))


def checked_map(exchange: Exchange, placement: Placement) -> ExpertMap:
    config = exchange.config
    if exchange.world_size == 1 and len(exchange.local_experts) < config.num_experts:
        raise ConfigError(
            f"this exchange serves only the experts {exchange.local_experts}: it has no placement"
        )
    placed = map_placement(config, exchange.world_size, placement)
    excluded = excluded_ranks(exchange)
    for rank in excluded:
        if rank >= config.shared_ranks and (experts := placed.experts_of_rank[rank]):
            raise ConfigError(f"placement gives {list(experts)} to rank {rank}, which is excluded")
    return placed.without(excluded)


def first_room(exchange: Exchange, reserves: bool) -> tuple[int, ...]:
    """Each rank's slots. Unless the layer `reserves` them all, its weights stay where they are."""
    config, world, sizes = exchange.config, exchange.world_size, default_map(exchange).sizes
    if world == 1 or not (reserves or config.spare_slots):
        return sizes
    first = config.shared_ranks
    return sizes[:first] + (most_slots(config, world),) * (world - first)


def table_for(
    exchange: Exchange,
    placed: ExpertMap,
    room: Sequence[int],
    reserves: bool,
    load: Tensor | None = None,
) -> Table:
    table, config = new_table(exchange, placed, room, load), exchange.config
    in_order = placed.experts_of_rank == (tuple(range(config.num_experts)),)
    table.bypassed = in_order and not (reserves or config.spare_slots)
    return table


def _poll(
    exchange: Exchange, courier: Courier, prepare: Callable[[], _Vote]
) -> tuple[dict[int, _Vote], Exception | None]:
    """Every rank's vote, and the error to raise. If one rank has an error, all have."""
    try:
        own, error = prepare(), None
    except Exception as cause:
        own, error = _Vote(), exhaustion(cause) or cause
    messages = courier.gather(_WIRE.pack(*own))
    votes = {rank: _Vote(*_WIRE.unpack(message)) for rank, message in messages.items()}
    if error is None and (objection := _objection(votes, exchange.config.shared_ranks)):
        error = ConfigError(f"{objection}; nothing has changed")
    return votes, error


def _objection(votes: Mapping[int, _Vote], shared_ranks: int) -> str | None:
    if unable := [rank for rank, vote in votes.items() if not vote.able]:
        return f"rank {unable[0]} has refused the placement, and its error says why"
    stamps = {rank: vote.stamp for rank, vote in votes.items()}
    for rank in votes:
        if others := clashes(stamps, rank):
            return f"ranks {rank} and {min(others)} rebalance different layers"
    for field, lowest, subject in (
        ("placement", 0, "the placement"),
        ("start", 0, "the placement in force"),
        ("form", shared_ranks, "the experts' format or sizes"),
    ):
        first = min(rank for rank in votes if rank >= lowest)
        for rank in (rank for rank in votes if rank > first):
            if getattr(votes[rank], field) != getattr(votes[first], field):
                return f"ranks {first} and {rank} disagree on {subject}"
    return None


def agree_on(exchange: Exchange, placement: Placement) -> ExpertMap:
    """For a new layer, by all ranks."""
    placed = functools.cache(lambda: checked_map(exchange, placement))
    with between_rounds(exchange) as courier:
        _, error = _poll(exchange, courier, lambda: _Vote(True, _digest(placed().experts_of_rank)))
    if error is not None:
        raise error
    return placed()


def _slot_bytes(stacks: dict[str, Tensor], slot: int) -> list[Tensor]:
    """Every format keeps an expert in one contiguous run of each tensor."""
    return [stack.detach()[slot].view(-1).view(torch.uint8) for stack in stacks.values()]


class Movable(Protocol):
    """What a rebalance asks of its layer."""

    experts: Experts

    def _make_room(self, placed: ExpertMap, slots: int) -> int:
        """Readies the layer or raises. Returns its stamp, which tells the ranks which it is."""

    def _read_experts(self, ids: Sequence[int]) -> Experts:
        """Lost ones, from its checkpoint."""

    def _moved(self) -> None: ...


class Move:
    """One rank's part in a rebalance. Until `_commit`, the old placement is whole."""

    def __init__(self, exchange: Exchange, table: Table, layer: Movable) -> None:
        self._exchange, self._table, self._layer = exchange, table, layer
        self._old, self._experts = table.placed, layer.experts
        self._incoming: dict[int, list[Tensor]] = {}  # for each slot that changes its expert
        self._lost: dict[int, int] = {}  # for each slot whose new expert no rank holds

    def _prepare(self, placement: Placement) -> _Vote:
        exchange, experts = self._exchange, self._experts
        self._new = new = checked_map(exchange, placement)
        slots = most_slots(exchange.config, exchange.world_size)
        needs = zip(new.sizes, self._table.room, strict=True)
        self._room = [room if size <= room else slots for size, room in needs]
        stamp = self._layer._make_room(new, self._room[exchange.rank])
        stacks, before = experts._stacks(), self._old.experts_of_rank[exchange.rank]
        for slot, expert in enumerate(new.experts_of_rank[exchange.rank]):
            if not self._old.replicas[expert]:
                self._lost[slot] = expert
            elif before[slot : slot + 1] != (expert,):
                self._incoming[slot] = [torch.empty_like(t) for t in _slot_bytes(stacks, slot)]
        size = sum(stack.shape[1:].numel() * stack.itemsize for stack in stacks.values())
        digests = map(_digest, (new.experts_of_rank, self._old.experts_of_rank, _form(stacks)))
        return _Vote(True, next(digests), next(digests), next(digests), stamp, size)

    def _read_lost(self) -> dict[int, list[Tensor]]:
        """By slot. It reads a held expert too, to compare."""
        if not (lost := self._lost):
            return {}
        held = self._old.experts_of_rank[self._exchange.rank][:1]
        stacks = self._experts._stacks()
        read = self._layer._read_experts([*lost.values(), *held])._stacks()
        if _form(read) != _form(stacks) or (
            held and not all(map(torch.equal, _slot_bytes(read, -1), _slot_bytes(stacks, 0)))
        ):
            raise ConfigError(
                f"cannot restore experts {list(lost.values())}: the layer's weights are no longer "
                "those of its checkpoint"
            )
        return {slot: _slot_bytes(read, index) for index, slot in enumerate(lost)}

    def _restore(self, courier: Courier) -> Exception | None:
        """A checkpoint may take much longer to read than the peers would wait."""
        reading = courier.outlast(self._read_lost)

        def prepare() -> _Vote:
            if not reading.done():
                raise ConfigError(f"reading experts {list(self._lost.values())} takes too long")
            self._incoming |= reading.result()
            return _Vote(able=True)

        return _poll(self._exchange, courier, prepare)[1]

    def _fetch(self, courier: Courier, expert_bytes: int) -> None:
        """An expert that is new to its rank comes from the holder that has sent the fewest."""
        own, stacks = self._exchange.rank, self._experts._stacks()
        parcels, sent = [], Counter[int]()
        for rank, experts in enumerate(self._new.experts_of_rank):
            for slot, expert in enumerate(experts):
                holders = dict(self._old.replicas[expert])
                if rank in holders:
                    if rank == own and slot in self._incoming:
                        _copy(self._incoming[slot], _slot_bytes(stacks, holders[own]))
                elif holders:
                    source = min(holders, key=sent.__getitem__)
                    sent[source] += 1
                    pieces = self._incoming[slot] if rank == own else []
                    if source == own:
                        pieces = _slot_bytes(stacks, holders[own])
                    parcels.append(Parcel(source, rank, expert_bytes, pieces))
        courier.deliver(parcels)

    def _commit(self) -> None:
        stacks = self._experts._stacks()
        with torch.inference_mode():  # in which any tensor may be written
            for slot, pieces in self._incoming.items():
                _copy(_slot_bytes(stacks, slot), pieces)
        self._table.write(self._new, self._room)
        self._experts._hold(self._new.experts_of_rank[self._exchange.rank])
        self._layer._moved()

    def run(self, placement: Placement) -> None:
        exchange = self._exchange
        with between_rounds(exchange) as courier:
            votes, error = _poll(exchange, courier, lambda: self._prepare(placement))
            if error is None and self._old.lost:
                error = self._restore(courier)
            if error is None:
                self._fetch(courier, votes[max(votes)].expert_bytes)
                courier.commit(self._commit)
        if error is not None:
            self._incoming.clear()  # the traceback would keep them
            raise error


def _form(stacks: dict[str, Tensor]) -> list[object]:
    return [(name, stack.dtype, tuple(stack.shape[1:])) for name, stack in stacks.items()]


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
