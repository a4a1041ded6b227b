"""An all-to-all that cannot hang, and that names the ranks at fault.

A process group can do neither: mismatched calls corrupt it, and a timeout does not say who was
missing. So ranks first meet in the group's key-value store, with the signals and notices of the
window transports, and enter the collective only when all are there and in step.
"""

import json
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epmoe.errors import ConfigError
from epmoe.exchange.eager.handshake import Attendance, Call, Faults, polls, wait_for_peers
from epmoe.exchange.faults import Fault
from epmoe.exchange.window.team import Team

_NOTICE_INTERVAL = 0.1  # seconds between looks at the store during a transfer
_ROLL_CALL = 1.0  # seconds that live ranks get to answer when a transfer has broken
_LEAST_STORE_TIMEOUT = 1.0


class Broken(Exception):
    def __init__(self, faults: Faults) -> None:
        self.faults = faults


class Link:
    """One rank's connection to a team of two or more."""

    _store: Any  # a dist.Store, whose stubs lack some of its methods

    def __init__(self, team: Team, device: torch.device, timeout: float) -> None:
        assert team.group is not None
        self._group, self._rank, self._world = team.group, team.rank, team.size
        self._timeout = timeout
        self._epoch = 0
        self._wire = _wire_device(team.group, device)
        name = team.gather(uuid.uuid4().hex)[0]

        def connect() -> None:
            # A connection of our own, so that its timeout is ours to set.
            store = self._group.get_group_store().clone()  # type: ignore[attr-defined]
            store.set_timeout(timedelta(seconds=max(timeout, _LEAST_STORE_TIMEOUT)))
            self._store = dist.PrefixStore(f"epmoe/{name}", store)
            for key in (f"signal/0/{team.rank}", f"signal/1/{team.rank}", "notices", "stuck"):
                self._store.set(key, "")  # reading a key that does not exist would block

        team.together(connect)
        # NCCL connects on first use and blocks while it does: get that done while all are here.
        probe = torch.zeros(team.size, dtype=torch.uint8, device=self._wire)
        dist.all_to_all_single(torch.empty_like(probe), probe, group=self._group)

    def all_to_all(self, call: Call, rows: Tensor, counts: list[int]) -> Tensor:
        """Send `counts[r]` of the uint8 rows to each rank r; return the rows received, by rank."""
        self._epoch += 1
        incoming = self._meet(call, counts)
        sent = rows.to(self._wire)
        received = sent.new_empty((sum(incoming), rows.shape[1]))
        try:
            work = dist.all_to_all_single(
                received, sent, incoming, counts, group=self._group, async_op=True
            )
            finished = self._finish(work)
        except RuntimeError as error:
            raise Broken(self._abandon_transfer()) from error
        if not finished:
            raise Broken(self._abandon_transfer())
        return received.to(rows.device)

    def _meet(self, call: Call, counts: list[int]) -> list[int]:
        """Wait for all ranks; return how many rows each has for this one."""
        seen = Attendance(missing=set(range(self._world)) - {self._rank})
        incoming = counts.copy()

        def look() -> Attendance:
            ranks = sorted(seen.missing)
            keys = [self._signal_key(self._epoch, rank) for rank in ranks]
            notices, *signals = self._store.multi_get(["notices", *keys])
            for rank, signal in zip(ranks, signals, strict=True):
                epoch, their_call, their_counts = json.loads(signal or b"[0, 0, []]")
                if epoch == self._epoch:
                    seen.missing.remove(rank)
                    incoming[rank] = their_counts[self._rank]
                    if their_call != call:
                        seen.out_of_step.add(rank)
            for rank, faults in map(json.loads, notices.splitlines()):
                seen.notices[rank] = {culprit: Fault(fault) for culprit, fault in faults}
            return seen

        try:
            signal = json.dumps([self._epoch, call, counts])
            self._store.set(self._signal_key(self._epoch, self._rank), signal)
            faults = wait_for_peers(look, self._timeout)
        except RuntimeError as error:  # the store went down with the rank or node that hosted it
            raise Broken(dict.fromkeys(seen.missing, Fault.SILENT)) from error
        if faults:
            raise Broken(faults)
        return incoming

    @staticmethod
    def _signal_key(epoch: int, rank: int) -> str:
        return f"signal/{epoch & 1}/{rank}"

    def _finish(self, work: dist.Work) -> bool:
        """False if the transfer outlasts the timeout, or another rank has given it up."""
        next_look = time.monotonic() + _NOTICE_INTERVAL
        for _ in polls(self._timeout):
            if work.is_completed():
                work.wait()
                return True
            if time.monotonic() > next_look:
                if self._store.get("stuck"):
                    break
                next_look = time.monotonic() + _NOTICE_INTERVAL
        return False

    def _abandon_transfer(self) -> Faults:
        """Blame the ranks that neither report the transfer as stuck nor have got past it."""
        peers = set(range(self._world)) - {self._rank}
        silent = peers.copy()
        with suppress(RuntimeError):
            self._store.append("stuck", f"{self._rank} ")
            keys = [self._signal_key(self._epoch + 1, rank) for rank in range(self._world)]
            for _ in polls(_ROLL_CALL):
                stuck, *signals = self._store.multi_get(["stuck", *keys])
                silent -= set(map(int, stuck.split()))
                silent -= {r for r, s in enumerate(signals) if s and json.loads(s)[0] > self._epoch}
        if self._wire.type == "cuda":  # or its kernel would wait for ever
            self._group.abort()
        return dict.fromkeys(silent or peers, Fault.SILENT)

    def leave_notice(self, faults: Faults) -> None:
        with suppress(RuntimeError):  # with the store gone there is nobody to tell
            self._store.append("notices", json.dumps([self._rank, list(faults.items())]) + "\n")


def _wire_device(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """Where rows must lie for the group to move them."""
    config = dist.get_backend_config(group)
    backends = dict(entry.split(":") for entry in config.split(","))
    if backends.get(device.type) == "nccl":
        return device
    if "cpu" in backends:
        return torch.device("cpu")
    raise ConfigError(f"the process group ({config}) cannot move tensors of device {device}")
