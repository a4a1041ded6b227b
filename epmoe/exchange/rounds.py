"""How ranks agree on the number of rounds that the largest of their batches needs.

Each rank posts its need as it sends the first round, and reads the others' after that round. Every
call has one, so the wait is hidden behind its launches, and the exchange finds a peer that is dead,
has failed or takes no part. Only the hosts take part, so the GPUs may be any number of layers
behind. Two sets of needs take turns, as no rank can post two calls ahead of one that still reads.
"""

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping

from epmoe.errors import ConfigError
from epmoe.exchange.backend import Backend
from epmoe.exchange.eager.handshake import polls
from epmoe.exchange.faults import Fault
from epmoe.exchange.polls import FileLog, Log, StoreLog
from epmoe.exchange.window.host import fence, share_file
from epmoe.exchange.window.store import StoreLost
from epmoe.exchange.window.team import Team

_SPIN_SECONDS = 1e-3  # a sleep lasts at least 50 us, as long as a whole layer call
_GRACE = 1.0  # seconds, so that a kernel's verdict on a silent rank comes first
_CALL_MASK = (1 << 31) - 1


class RoundAgreement(ABC):
    """A rank's need is one word: (call << 32) | rounds."""

    log: Log  # for exclusions, through the same memory or store

    def __init__(self, team: Team, timeout: float) -> None:
        self._rank, self._live, self._timeout = team.rank, set(range(team.size)), timeout
        self.call = 0

    @abstractmethod
    def _write(self, word: int) -> None: ...

    @abstractmethod
    def _read(self, deadline: float) -> list[int]:
        """Every rank's word in this call's set."""

    @abstractmethod
    def close(self) -> None: ...

    def resume(self, calls: Mapping[int, int]) -> None:
        """Among the survivors, which had reached these calls. No word that they left matches."""
        self._live, self.call = set(calls), max(calls.values()) + 1 & _CALL_MASK

    def post(self, rounds: int) -> None:
        self.call = self.call + 1 & _CALL_MASK
        self._write(self.call << 32 | rounds)

    def largest(self, backend: Backend) -> int:
        """Call this once the first round is queued."""
        start = time.monotonic()
        while len(needs := self._needs(start)) < len(self._live):
            if time.monotonic() - start > _SPIN_SECONDS:
                needs = self._wait(backend, start)
                break
        return max(needs.values())

    def _needs(self, start: float) -> dict[int, int]:
        """Of each rank that has posted for this call."""
        call, words = self.call, self._read(start + self._timeout)
        return {rank: words[rank] & 0xFFFFFFFF for rank in self._live if words[rank] >> 32 == call}

    def _wait(self, backend: Backend, start: float) -> dict[int, int]:
        for _ in polls(start + self._timeout + _GRACE - time.monotonic()):
            if len(needs := self._needs(start)) == len(self._live):
                return needs
            backend.raise_if_failed()
        absent = self._live - set(needs) - {self._rank}
        backend.fail(dict.fromkeys(absent, Fault.SILENT))


class WindowAgreement(RoundAgreement):
    """Through a small window in host memory."""

    def __init__(self, team: Team, timeout: float) -> None:
        super().__init__(team, timeout)
        self._file, memory = share_file(team, 16 * team.size)
        words, self.log = memory.cast("q"), FileLog(self._file, len(memory))
        self._sets = words[: team.size], words[team.size :]

    def _write(self, word: int) -> None:
        self._sets[self.call & 1][self._rank] = word
        fence()

    def _read(self, deadline: float) -> list[int]:
        return self._sets[self.call & 1].tolist()

    def close(self) -> None:
        del self._sets
        self._file.close()


class StoreAgreement(RoundAgreement):
    """Through the process group's store, for ranks that share no memory."""

    def __init__(self, team: Team, timeout: float) -> None:
        super().__init__(team, timeout)
        self._sets = [[f"{turn}/{rank}" for rank in range(team.size)] for turn in (0, 1)]
        self._board = team.open_board("rounds", [*self._sets[0], *self._sets[1], StoreLog.KEY])
        self.log = StoreLog(self._board, timeout)

    def _write(self, word: int) -> None:
        self._board.tell("set", self._sets[self.call & 1][self._rank], str(word))

    def _read(self, deadline: float) -> list[int]:
        words = self._board.ask(deadline, "multi_get", self._sets[self.call & 1])
        return [int(word or 0) for word in words]

    def largest(self, backend: Backend) -> int:
        try:
            return super().largest(backend)
        except StoreLost:
            backend.fail(dict.fromkeys(self._live - {self._rank}, Fault.SILENT))

    def close(self) -> None:
        self._board.close()


def open_agreement(team: Team, transport: str, timeout: float) -> RoundAgreement:
    """By all ranks together."""
    if transport != "collective":
        try:
            return WindowAgreement(team, timeout)
        except ConfigError as error:  # on every rank
            warnings.warn(
                "a layer that is not given rounds= will agree on them through the process "
                f"group's store, which takes milliseconds: {error}",
                stacklevel=4,
            )
    return StoreAgreement(team, timeout)
