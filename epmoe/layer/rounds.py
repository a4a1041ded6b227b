"""How ranks agree on the number of rounds that the largest of their batches needs.

Each rank posts its need in the process group's store before the first round, and reads the
others' after it. Every call has a first round, so the wait is hidden behind it, and a dead or
failed peer is found by the exchange. The GPU takes no part.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from epmoe.errors import PeerError
from epmoe.exchange import Exchange

_agreements_of_group: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class RoundAgreement:
    """One for each exchange of several ranks, made in the same order on every rank."""

    def __init__(self, exchange: Exchange) -> None:
        group: Any = exchange.group or dist.group.WORLD
        _agreements_of_group[group] = number = _agreements_of_group.get(group, 0) + 1
        self._store: Any = dist.PrefixStore(f"epmoe/rounds/{number}", group.get_group_store())
        self._call = 0
        self._failure: PeerError | None = None

    def post(self, exchange: Exchange, rounds: int) -> None:
        if self._failure:
            raise self._failure
        self._call += 1
        with self._store_errors(exchange):
            self._store.append(str(self._call), f"{exchange.rank}:{rounds} ")

    def largest(self, exchange: Exchange) -> int:
        """Call this once the first round is queued."""
        with self._store_errors(exchange):
            needs = self._read()
            if len(needs) < exchange.world_size:
                exchange.check()  # a rank that has taken part in the round has posted before it
                needs = self._read()
            if absent := sorted(set(range(exchange.world_size)) - set(needs)):
                self._failure = PeerError(
                    f"ranks {absent} are out of step: they replay a graph or pass rounds= to the "
                    "layer, so this rank must pass the same rounds=",
                    absent,
                )
                raise self._failure
            if exchange.rank == 0:
                self._store.delete_key(str(self._call - 1))
        return max(needs.values())

    def _read(self) -> dict[int, int]:
        entries = (entry.split(b":") for entry in self._store.get(str(self._call)).split())
        return {int(rank): int(rounds) for rank, rounds in entries}

    @contextmanager
    def _store_errors(self, exchange: Exchange) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            exchange.check()
            cause = str(error).partition("\n")[0]
            self._failure = PeerError(f"the store of the process group is gone: {cause}")
            raise self._failure from error


def run_rounds(
    exchange: Exchange,
    run_round: Callable[[int], None],
    rounds: int,
    agreement: RoundAgreement | None,
) -> None:
    """Run `rounds` rounds or, with an agreement, as many as any rank needs."""
    if agreement:
        agreement.post(exchange, rounds)
    run_round(0)
    for index in range(1, agreement.largest(exchange) if agreement else rounds):
        run_round(index)
