"""How ranks agree on the number of rounds that the largest of their batches needs.

Each rank posts its need before the first round, and reads the others' after it. Every call has a
first round, so the wait is hidden behind its launches, and a dead or failed peer is found by the
exchange. Only the hosts take part, so the GPUs may be any number of layers behind.
"""

import time
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from epmoe.errors import ConfigError, InputError, PeerError
from epmoe.exchange.backend import Backend
from epmoe.exchange.eager.handshake import polls
from epmoe.exchange.faults import Fault, peer_error
from epmoe.exchange.window.host import fence, map_windows
from epmoe.exchange.window.team import Team

_SPIN_SECONDS = 1e-3  # a sleep lasts at least 50 us, as long as a whole layer call
_GRACE = 1.0  # seconds, so that a kernel's verdict on a silent rank comes first
_CALL_MASK = (1 << 31) - 1

_stores_of_group: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class RoundAgreement(ABC):
    def __init__(self, team: Team, timeout: float) -> None:
        self._rank, self._world, self._timeout = team.rank, team.size, timeout
        self._call = 0
        self._unread = 0  # the need of a call that was posted, and then refused
        self._failure: PeerError | None = None

    @abstractmethod
    def _write(self, backend: Backend, rounds: int) -> None: ...

    @abstractmethod
    def _read(self, backend: Backend) -> dict[int, int]:
        """The need of each rank that has posted for this call."""

    def post(self, backend: Backend, rounds: int) -> None:
        if self._failure:
            raise self._failure
        if not self._unread:
            self._call, self._unread = self._call + 1, rounds
            self._write(backend, rounds)
        elif rounds > self._unread:  # peers may have read it already
            raise InputError(
                f"this call needs {rounds} rounds, but takes the place of a refused one for which "
                f"the ranks have agreed on {self._unread}: pass fewer tokens"
            )

    def largest(self, backend: Backend) -> int:
        """Call this once the first round is queued."""
        start, self._unread = time.perf_counter(), 0
        while len(needs := self._read(backend)) < self._world:
            if time.perf_counter() - start > _SPIN_SECONDS:
                needs = self._wait(backend)
                break
        return max(needs.values())

    def _wait(self, backend: Backend) -> dict[int, int]:
        round_has_ended = backend.watch_queue()
        for _ in polls(self._timeout + _GRACE):
            ended = round_has_ended()  # a rank that took part in the round posted before it
            if len(needs := self._read(backend)) == self._world:
                return needs
            backend.raise_if_failed()
            if ended:
                break
        absent = sorted(set(range(self._world)) - set(needs))
        self._failure = peer_error(dict.fromkeys(absent, Fault.SILENT), self._timeout)
        if ended:
            self._failure = PeerError(
                f"ranks {absent} are out of step: they replay a graph or pass rounds= to the "
                "layer, so this rank must pass the same rounds=",
                absent,
            )
        raise self._failure


class WindowAgreement(RoundAgreement):
    """Through a small window in host memory, with a word for each rank: (call << 32) | rounds.

    Two sets of words take turns. No rank can post two calls ahead of one that is still reading.
    """

    def __init__(self, team: Team, timeout: float) -> None:
        super().__init__(team, timeout)
        words = map_windows(team, 16 * team.size)[0].cast("q")
        self._sets = words[: team.size], words[team.size :]

    def _write(self, backend: Backend, rounds: int) -> None:
        self._sets[self._call & 1][self._rank] = (self._call & _CALL_MASK) << 32 | rounds
        fence()

    def _read(self, backend: Backend) -> dict[int, int]:
        call, words = self._call & _CALL_MASK, self._sets[self._call & 1].tolist()
        return {rank: word & 0xFFFFFFFF for rank, word in enumerate(words) if word >> 32 == call}


class StoreAgreement(RoundAgreement):
    """Through the process group's store, for ranks that share no memory."""

    def __init__(self, team: Team, timeout: float) -> None:
        super().__init__(team, timeout)
        group: Any = team.group
        _stores_of_group[group] = number = _stores_of_group.get(group, 0) + 1
        self._store: Any = dist.PrefixStore(f"epmoe/rounds/{number}", group.get_group_store())

    def _write(self, backend: Backend, rounds: int) -> None:
        with self._store_errors(backend):
            self._store.append(str(self._call), f"{self._rank}:{rounds} ")

    def _read(self, backend: Backend) -> dict[int, int]:
        with self._store_errors(backend):
            entries = [entry.split(b":") for entry in self._store.get(str(self._call)).split()]
            if self._rank == 0 and len(entries) == self._world:
                self._store.delete_key(str(self._call - 1))
        return {int(rank): int(rounds) for rank, rounds in entries}

    @contextmanager
    def _store_errors(self, backend: Backend) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            backend.check()
            cause = str(error).partition("\n")[0]
            self._failure = PeerError(f"the store of the process group is gone: {cause}")
            raise self._failure from error


def open_agreement(team: Team, transport: str, timeout: float) -> RoundAgreement:
    """By all ranks together."""
    if transport != "collective":
        try:
            return WindowAgreement(team, timeout)
        except ConfigError as error:  # on every rank
            warnings.warn(
                "a layer that is not given rounds= will agree on them through the process "
                f"group's store, which takes milliseconds: {error}",
                stacklevel=3,
            )
    return StoreAgreement(team, timeout)
