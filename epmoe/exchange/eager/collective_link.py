"""An all-to-all that cannot hang, and that names the ranks at fault.

A process group can do neither: mismatched calls corrupt it, and a timeout does not say who was
missing. So ranks first meet in the group's key-value store, with the signals and notices of the
window transports, and enter the collective only when all are there and in step.
"""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from epmoe.errors import ConfigError
from epmoe.exchange.eager.groups import is_aborted, nccl_group, note_abort
from epmoe.exchange.eager.handshake import Attendance, Call, Faults, polls, wait_for_peers
from epmoe.exchange.faults import Fault
from epmoe.exchange.stamp import NO_STAMP
from epmoe.exchange.window.store import on_thread
from epmoe.exchange.window.team import Team

NOTICE_INTERVAL = 0.1  # seconds between looks at the store during a transfer
_ROLL_CALL = 1.0  # seconds that live ranks get to answer when a transfer has broken
SWITCH = 0  # a signal's call, from a rank that will meet in the store no more: see graph_link.py


class Broken(Exception):
    def __init__(self, faults: Faults) -> None:
        self.faults = faults


class Link:
    """One rank's connection to a team of two or more."""

    def __init__(self, team: Team, wire: torch.device, timeout: float) -> None:
        assert team.group is not None
        self._group = nccl_group(team, wire) if wire.type == "cuda" else team.group
        self._rank, self._world = team.rank, team.size
        self._timeout = timeout
        self._epoch = 0
        self._wire = wire
        self._aborting: threading.Thread | None = None
        self.stamps = [NO_STAMP] * team.size  # of each rank, at the latest epoch
        signals = [self._signal_key(epoch, rank) for epoch in (0, 1) for rank in range(team.size)]
        self._done_keys = [f"done/{rank}" for rank in range(team.size)]
        self._board = team.open_board("link", [*signals, *self._done_keys, "notices", "stuck"])

    def _move(
        self,
        rows: Tensor,
        incoming: list[int] | None = None,
        counts: list[int] | None = None,
        finish: Callable[[dist.Work], bool] | None = None,
    ) -> Tensor:
        """Send `counts[r]` rows to each rank r, or else equal parts; return the rows received."""
        if is_aborted(self._group):  # a call would wait for the abort to end
            raise Broken(self._abandon_transfer())
        sent = rows.to(self._wire)
        length = len(rows) if incoming is None else sum(incoming)
        received = sent.new_empty((length, rows.shape[1]))
        try:
            # Kept after a failure, as it holds the buffers of a kernel that may still be running.
            self._work = work = dist.all_to_all_single(
                received, sent, incoming, counts, group=self._group, async_op=True
            )
            assert work is not None  # as it is asynchronous
            finished = (finish or self._finish)(work)
        except RuntimeError as error:
            raise Broken(self._abandon_transfer()) from error
        except BaseException:
            self._abort()
            raise
        if not finished:
            raise Broken(self._abandon_transfer())
        self._work = None
        return received.to(rows.device)

    def _note_done(self) -> None:
        """So that ranks which are stuck in this transfer do not blame this one while it works."""
        self._board.tell("set", self._done_keys[self._rank], str(self._epoch))

    def _meet(self, call: Call, stamp: int, counts: list[int]) -> list[int] | None:
        """Wait for all ranks; return how many rows each has for this one, or None on a SWITCH."""
        switched = set()
        seen = Attendance(missing=set(range(self._world)) - {self._rank})
        incoming, deadline = counts.copy(), time.monotonic() + self._timeout
        self.stamps[self._rank] = stamp

        def look() -> Attendance:
            ranks = sorted(seen.missing)
            keys = [self._signal_key(self._epoch, rank) for rank in ranks]
            notices, *signals = self._board.ask(deadline, "multi_get", ["notices", *keys])
            for rank, signal in zip(ranks, signals, strict=True):
                epoch, their_call, their_stamp, their_counts = json.loads(signal or b"[0,0,0,0]")
                if epoch == self._epoch and their_call == SWITCH:
                    seen.missing.remove(rank)
                    switched.add(rank)
                elif epoch == self._epoch:
                    seen.missing.remove(rank)
                    incoming[rank], self.stamps[rank] = their_counts[self._rank], their_stamp
                    if their_call != call:
                        seen.out_of_step.add(rank)
            seen.notices = parse_notices(notices)
            # A rank that has stopped since its signal would never enter the transfer.
            return replace(seen, missing=seen.missing | set(seen.notices) - seen.out_of_step)

        try:
            self._signal(call, stamp, counts)
            faults = wait_for_peers(look, self._timeout)
        except RuntimeError as error:  # the store has stopped with the rank or node that hosted it
            raise Broken(dict.fromkeys(seen.missing, Fault.SILENT)) from error
        if faults:
            with suppress(RuntimeError):
                # A rank that reports the last transfer as stuck is alive, and waits for another.
                stuck = set(map(int, self._board.ask(0, "get", "stuck").split()))
                faults = {rank: faults[rank] for rank in faults if rank not in stuck} or faults
            raise Broken(faults)
        return None if switched else incoming

    def _signal(self, call: int, stamp: int, counts: list[int]) -> None:
        """Begins the next epoch."""
        self._epoch += 1
        signal = json.dumps([self._epoch, call, stamp, counts])
        self._board.tell("set", self._signal_key(self._epoch, self._rank), signal)

    @staticmethod
    def _signal_key(epoch: int, rank: int) -> str:
        return f"signal/{epoch & 1}/{rank}"

    def _finish(self, work: dist.Work) -> bool:
        """False if the transfer outlasts the timeout, or another rank has given it up."""
        next_look = time.monotonic() + NOTICE_INTERVAL
        deadline = time.monotonic() + self._timeout
        for _ in polls(self._timeout):
            if work.is_completed():
                return self._has_succeeded(work)
            if time.monotonic() > next_look:
                if self._board.ask(deadline, "get", "stuck"):
                    break
                next_look = time.monotonic() + NOTICE_INTERVAL
        return False

    def _has_succeeded(self, completed: dist.Work) -> bool:
        if self._wire.type != "cuda":
            return completed.wait()
        # After an error NCCL's wait() would abort the group, and so wait for its graphs to go.
        error = completed.get_future_result()  # type: ignore[attr-defined]
        return not (error.done() and error.value())

    def _abandon_transfer(self) -> Faults:
        """Blame the ranks that neither report the transfer as stuck nor have got past it.

        If all do, blame the last of them, as it has held up the others.
        """
        silent, last = set(range(self._world)) - {self._rank}, {self._rank}
        with suppress(RuntimeError):
            self._board.tell("append", "stuck", f"{self._rank} ")
            self._begin_abort()
            keys = [self._signal_key(self._epoch + 1, rank) for rank in range(self._world)]
            for _ in polls(_ROLL_CALL):
                stuck, *signals = self._board.ask(0, "multi_get", ["stuck", *keys])
                silent -= set(map(int, stuck.split()))
                silent -= {r for r, s in enumerate(signals) if s and json.loads(s)[0] > self._epoch}
                last = silent.copy() or last
            marks = self._board.ask(0, "multi_get", self._done_keys)
            silent = {rank for rank in silent if int(marks[rank] or 0) != self._epoch}
        self._abort()
        return dict.fromkeys(silent or last, Fault.SILENT)

    def _begin_abort(self) -> None:
        """Or NCCL's kernel would wait for ever. It ends at once; the call takes half a second."""
        if self._wire.type == "cuda" and not is_aborted(self._group):
            note_abort(self._group)
            _, self._aborting = on_thread("epmoe-abort", self._group.abort)

    def _abort(self) -> None:
        self._begin_abort()
        if self._aborting is not None:
            self._aborting.join(_ROLL_CALL)  # it lasts as long as any exchange's graph of the group

    def leave_notice(self, faults: Faults) -> None:
        line = json.dumps([self._rank, list(faults.items())]) + "\n"
        with suppress(RuntimeError):  # with the store gone there is nobody to tell
            self._board.ask(0, "append", "notices", line)

    def close(self) -> None:
        self._board.close()


def parse_notices(lines: bytes) -> dict[int, Faults]:
    """For each rank that has stopped, the ranks that it holds at fault."""
    return {
        rank: {culprit: Fault(fault) for culprit, fault in faults}
        for rank, faults in map(json.loads, lines.splitlines())
    }


def wire_device(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """Where rows must lie for the group to move them."""
    config = dist.get_backend_config(group)
    backends = dict(entry.split(":") for entry in config.split(","))
    if backends.get(device.type) == "nccl":
        return device
    if "cpu" in backends:
        return torch.device("cpu")
    raise ConfigError(f"the process group ({config}) cannot move tensors of device {device}")
