"""How ranks agree while any of them may stop or die: by polls in a log that all append to.

Each member answers a poll. Any member may then post a verdict, which says whose answers count, and
the first verdict in the log holds for all. The others are members no longer. So a rank that wakes
up, at whatever point, reads what was decided without it.
"""

import json
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from io import FileIO
from typing import Any

from epmoe.exchange.eager.handshake import polls
from epmoe.exchange.window.store import Board

Answers = dict[int, Any]  # by rank
# The ranks to keep, or None to wait on; from the answers so far and the seconds waited.
Judge = Callable[[Answers, float], Collection[int] | None]


class Log(ABC):
    """All ranks read its appends in one order, and none waits for another to make one."""

    @abstractmethod
    def append(self, text: bytes) -> None: ...

    @abstractmethod
    def read(self) -> bytes: ...


class FileLog(Log):
    """A file in shared memory that is open for appending, from byte `start` on."""

    def __init__(self, file: FileIO, start: int) -> None:
        self._file, self._start = file, start

    def append(self, text: bytes) -> None:
        self._file.write(text)

    def read(self) -> bytes:
        descriptor = self._file.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, self._start)


class StoreLog(Log):
    KEY = "polls"

    def __init__(self, board: Board, timeout: float) -> None:
        self._board, self._timeout = board, timeout

    def append(self, text: bytes) -> None:
        self._board.ask(time.monotonic() + self._timeout, "append", self.KEY, text)

    def read(self) -> bytes:
        return self._board.ask(time.monotonic() + self._timeout, "get", self.KEY)


class Polls:
    def __init__(self, log: Log, rank: int, world_size: int) -> None:
        self._log, self._rank, self._number = log, rank, 0
        self.members = list(range(world_size))

    def run(self, answer: Any, judge: Judge, timeout: float) -> Answers:
        """The answers of those that remain members. `judge` must decide once `timeout` is over."""
        self._number += 1
        self._post("answer", answer)
        start = time.monotonic()
        for _ in polls(timeout):
            waited = time.monotonic() - start  # first, as this rank may be stopped after the read
            answers, verdict = self._read()
            if verdict is not None or (kept := judge(answers, waited)) is not None:
                break
        if verdict is None:
            assert kept is not None
            self._post("verdict", sorted(kept))
            answers, verdict = self._read()
        assert verdict is not None
        self.members = verdict
        return {rank: answers[rank] for rank in verdict}

    def leave(self, answer: Any) -> None:
        """Answer the next poll, and take no further part."""
        self._number += 1
        self.members = [rank for rank in self.members if rank != self._rank]
        self._post("answer", answer)

    def _post(self, kind: str, value: Any) -> None:
        # A rank that is killed in mid-write leaves half a line, which the first newline ends.
        self._log.append(f"\n{json.dumps([self._number, self._rank, kind, value])}\n".encode())

    def _read(self) -> tuple[Answers, list[int] | None]:
        answers: Answers = {}
        for line in self._log.read().splitlines():
            with suppress(ValueError):
                number, rank, kind, value = json.loads(line)
                if number == self._number and kind == "verdict":
                    return answers, value
                if number == self._number:
                    answers[rank] = value
        return answers, None
