"""How ranks meet, step by step, while they construct an exchange.

They use the process group's store and none of its collectives, which have no deadline of ours and
would spoil the group if a rank never came. Rank 0 names each meeting afresh, so a failed one does
not disturb the next, and it removes the keys.

A step is one key, to which ranks append lines: heartbeats while they work, then their answer.
"""

import itertools
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NoReturn

import torch.distributed as dist

from epmoe.errors import PeerError
from epmoe.exchange.window.store import StoreLost, TimedStore

_HEARTBEAT = 0.2  # seconds
_SLACK = 1.0  # seconds beyond the timeout, for heartbeats that come late
LONGEST_STEP = 600.0  # seconds for ranks that are alive, such as one that compiles


class Meeting:
    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self._rank, self._size, self._timeout = group.rank(), group.size(), timeout
        self.store = TimedStore(group.get_group_store(), "epmoe")
        self.name = ""
        self.answers: dict[int, Any] = {}  # to the current step, by rank
        self._step, self._lines = 0, set[bytes]()
        self._working = False  # whether this rank owes the current step an answer
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._heart = threading.Thread(target=self._beat, name="epmoe-heartbeat", daemon=True)
        self._heart.start()

    def join(self) -> None:
        """Wait until all ranks are here."""
        if self._rank == 0:
            self.name = uuid.uuid4().hex
            self.store.tell("set", "meeting", self.name)
            self._answer(None)

        def all_here() -> bool:
            # Until they are, the name may be that of a meeting which rank 0 has left.
            if self._rank and len(self.answers) < self._size:
                name = self.store.peek(self.deadline(), "meeting").decode()
                if name and name != self.name:
                    self.name, self.answers, self._lines = name, {}, set()
                    self._answer(None)
            return len(self.answers) == self._size

        try:
            self.wait_until(all_here)
        finally:
            self._remove("meeting")
        self._advance()

    def gather(self, value: Any) -> list[Any]:
        """End the current step with every rank's value."""
        self._answer(value)
        self.wait_until(lambda: len(self.answers) == self._size)
        values = [self.answers[rank] for rank in range(self._size)]
        self._advance()
        return values

    def wait_until(self, done: Callable[[], bool]) -> None:
        """Meanwhile `answers` fills, and a rank that gives no sign of life is a PeerError."""
        start = time.monotonic()
        heard = dict.fromkeys(set(range(self._size)) - {self._rank}, start)
        try:
            while not done():
                now = time.monotonic()
                heard.update(dict.fromkeys(self._read(), now))
                owing = set(heard) - set(self.answers) - {self._rank} if self.name else {0}
                if silent := {r for r in owing if now - heard[r] > self._timeout + _SLACK}:
                    self._fail(silent, f"gave no sign of life for {self._timeout:g} s")
                if now - start > (limit := max(LONGEST_STEP, self._timeout + _SLACK)):
                    self._fail(owing or {self._rank}, f"spent over {limit:g} s in one step")
                time.sleep(min((now - start) / 8, 0.02))
        except StoreLost as error:
            unheard = set(range(self._size)) - set(self.answers) - {self._rank}
            self._fail(unheard, f"cannot be heard, as the process group's store is lost ({error})")

    def deadline(self) -> float:
        """Of a request to the store that starts now."""
        return time.monotonic() + self._timeout

    def leave(self, in_order: bool) -> None:
        """`in_order` where all ranks leave after the same step."""
        self._ended.set()
        self._heart.join()
        if in_order:  # rank 0 stays until nobody reads its keys, or the store that it may host
            self._answer(None)
            if self._rank == 0:
                with suppress(PeerError):  # the exchange's first call finds that rank
                    self.wait_until(lambda: len(self.answers) == self._size)
        self._remove(self._key(self._step - 1), self._key(self._step))
        self.store.close()

    def _key(self, step: int) -> str:
        return f"{self.name}/{step}"

    def _append(self, text: str) -> None:
        self.store.tell("append", self._key(self._step), f"{self._rank} {text}\n")

    def _beat(self) -> None:
        beats = itertools.count()
        while not self._ended.wait(_HEARTBEAT):
            with self._lock:
                if self._working:
                    self._append(f"beat {next(beats)}")

    def _answer(self, value: Any) -> None:
        with self._lock:
            self._append(f"answer {pickle.dumps(value).hex()}")
            self._working = False

    def _read(self) -> Iterable[int]:
        """The ranks that have added a line."""
        if not self.name:
            return
        lines = self.store.peek(self.deadline(), self._key(self._step)).splitlines()
        for line in set(lines) - self._lines:
            self._lines.add(line)
            rank, kind, payload = line.decode().split()
            if kind == "answer":
                self.answers[int(rank)] = pickle.loads(bytes.fromhex(payload))
            yield int(rank)

    def _advance(self) -> None:
        if self._step:  # every rank has answered this step, so it has read the one before
            self._remove(self._key(self._step - 1))
        with self._lock:
            self._step, self._working = self._step + 1, True
        self.answers, self._lines = {}, set()

    def _remove(self, *keys: str) -> None:
        for key in keys if self._rank == 0 else ():
            self.store.tell("delete_key", key)

    def _fail(self, ranks: set[int], cause: str) -> NoReturn:
        names = ", ".join(f"rank {rank}" for rank in sorted(ranks)) or "a rank"
        raise PeerError(
            f"while the exchange was constructed, {names} {cause}. All ranks must construct it "
            "together, within the timeout",
            ranks,
        )
