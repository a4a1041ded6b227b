"""The all-to-all of ranks that may replay CUDA graphs.

A replay cannot meet in the store. So a rank's first capture posts SWITCH as its next signal, and
from then on each transfer of every rank opens with an all-to-all of headers. A captured transfer
gives each peer a block of fixed size. A rank that runs eagerly reads the headers, and pads its rows
to that size if any peer replays.
"""

import ctypes
import time
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import Tensor

from epmoe import jit
from epmoe.errors import ConfigError
from epmoe.exchange.eager.collective_link import (
    NOTICE_INTERVAL,
    SWITCH,
    Broken,
    Link,
    parse_notices,
)
from epmoe.exchange.eager.groups import is_aborted, keep_for_good
from epmoe.exchange.eager.handshake import Call, Faults, polls
from epmoe.exchange.eager.header import (
    CALL,
    FAILED,
    FIXED,
    ROWS,
    STAMP,
    TOKENS,
    headers,
    out_of_step,
)
from epmoe.exchange.faults import Fault
from epmoe.exchange.stamp import NO_STAMP
from epmoe.exchange.window.team import Team

_GRACE = 1.0  # seconds that work under way gets to end, once a peer has stopped


class GraphLink(Link):
    def __init__(self, team: Team, wire: torch.device, timeout: float) -> None:
        super().__init__(team, wire, timeout)
        self._device = device = team.device
        self._switched = self._captured = False
        # Of fixed transfers: 1 for each rank at fault in the first failure, and then their number.
        self._status = torch.zeros(team.size + 1, dtype=torch.int64, device=device)
        on_gpu = self._wire.type == "cuda"
        self._mirror = torch.zeros(
            team.size + 1, dtype=torch.int64, device="cpu", pin_memory=on_gpu
        )
        self._seen = (ctypes.c_int64 * len(self._mirror)).from_address(self._mirror.data_ptr())

    def all_to_all(
        self, call: Call, stamp: int, rows: Tensor, counts: list[int], tokens: int, depth: int
    ) -> Tensor:
        """Send `counts[r]` of the uint8 rows to each rank r; return the rows received, by rank.

        This rank's round has `tokens`, and each token needs at most `depth` rows of a block.
        """
        if not self._switched:
            if (incoming := self._meet(call, stamp, counts)) is not None:
                received = self._move(rows, incoming, counts)
                self._note_done()
                return received
            self._switched = True
        sent = headers(call, stamp, tokens, False, torch.tensor(counts, device="cpu"))
        received = self._move(sent.to(self._wire), finish=self._finish_headers).cpu()
        capacity = self._judge(received)
        incoming, self.stamps = received[:, ROWS].tolist(), received[:, STAMP].tolist()
        if capacity is None:
            return self._move(rows, incoming, counts)
        if not capacity:
            return rows
        blocks = rows.new_zeros((self._world, capacity * depth, rows.shape[1]))
        for block, part in zip(blocks, rows.split(counts), strict=True):
            block[: len(part)] = part
        blocks = self._move(blocks.flatten(0, 1)).view_as(blocks)
        return torch.cat([block[:count] for block, count in zip(blocks, incoming, strict=True)])

    def _judge(self, received: Tensor) -> int | None:
        """The tokens of the peers' graphs, or None if no peer replays one."""
        tokens, fixed = received[:, TOKENS], received[:, FIXED] > 0
        culprits = out_of_step(received, self._rank)
        capacity = int(tokens[fixed].min()) if fixed.any() else None
        if capacity is not None and not culprits.any():  # two peers may not fit each other
            culprits = tokens > capacity
        if culprits.any():
            raise Broken(dict.fromkeys(culprits.nonzero()[:, 0].tolist(), Fault.OUT_OF_STEP))
        return capacity

    def begin_capture(self) -> None:
        if self._wire != self._device:
            raise ConfigError(
                "a CUDA graph cannot capture the collective transport on this process group, "
                "which moves rows through the host: give the exchange an NCCL group"
            )
        if not self._switched:
            self._signal(SWITCH, NO_STAMP, [])
        self._switched = self._captured = True

    def fixed_all_to_all(
        self, call: Call, stamp: int | Tensor, blocks: Tensor, counts: Tensor, tokens: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Send block r of uint8 [W, rows, bytes], of which `counts[r]` rows are in use, to rank r.

        Returns the blocks received, their counts, and whether this link has failed. The counts are
        then 0. The host waits for nothing.
        """
        sent = headers(call, stamp, tokens, True, counts)
        had_failed = self._status[:-1].any()
        sent[:, CALL].masked_fill_(had_failed, FAILED)  # or peers would use this rank's rows
        received = torch.full_like(sent, FAILED)  # which an aborted transfer leaves there
        dist.all_to_all_single(received, sent, group=self._group)
        culprits = self._status[:-1].bitwise_or_(out_of_step(received, self._rank) & ~had_failed)
        self._status[-1:].add_(1)
        # Ahead of the rows: a transfer whose sizes differ between ranks may never end.
        self._mirror.copy_(self._status, non_blocking=True)
        if self._wire.type == "cpu":  # Gloo would end the process
            self.raise_if_failed()
        arrived = torch.empty_like(blocks)
        if tokens:
            dist.all_to_all_single(arrived.flatten(0, 1), blocks.flatten(0, 1), group=self._group)
        failed = culprits.any()
        return arrived, received[:, ROWS].masked_fill(failed, 0), failed

    def raise_if_failed(self) -> None:
        """Raise what replays have found so far."""
        if self._captured and (faults := self._found()):
            self._abort()
            raise Broken(faults)

    def settle(self) -> None:
        """Wait for the replays that are queued, which have no deadline of their own."""
        if self._captured and self._wire.type == "cuda":
            if is_aborted(self._group):
                deadline = time.monotonic() + _GRACE
                jit.wait_for_device(self._wire, lambda: time.monotonic() > deadline)
            # A peer closes only after its own replays, so that says nothing against this rank's.
            elif not jit.wait_for_device(self._wire, self._impatience(ignored=Fault.CLOSED)):
                raise Broken(self._abandon_transfer())
        self.raise_if_failed()

    def leave_notice(self, faults: Faults) -> None:
        super().leave_notice(faults)
        if self._captured:
            with suppress(RuntimeError):  # a CUDA error may be why this rank stops
                self._status[self._rank].fill_(1)  # later replays fail, here and on the peers

    def retire(self) -> None:
        """After an exclusion. Its graphs then fail, and wait for nobody."""
        if self._captured:
            self._status[self._rank].fill_(1)
            self._abort()
        self._transfers = self._seen[-1]
        keep_for_good(self._group)
        self.close()

    def was_replayed(self) -> bool:
        """Since it was retired, or last asked."""
        before, self._transfers = self._transfers, self._seen[-1]
        return before != self._transfers

    def _found(self) -> Faults:
        return {rank: Fault.OUT_OF_STEP for rank, flag in enumerate(self._seen[:-1]) if flag}

    def _finish_headers(self, work: dist.Work) -> bool:
        give_up = self._impatience()
        for _ in polls(self._timeout):
            if work.is_completed():
                return self._has_succeeded(work)
            if give_up():
                break
        return False

    def _impatience(self, ignored: Fault | None = None) -> Callable[[], bool]:
        """Says to give up `timeout` after the latest transfer, or soon after a sign of failure."""
        progress, now = self._seen[-1], time.monotonic()
        deadline, next_look, alarmed = now + self._timeout, now + NOTICE_INTERVAL, False

        def give_up() -> bool:
            nonlocal progress, deadline, next_look, alarmed
            if not alarmed and (now := time.monotonic()) > next_look:
                next_look = now + NOTICE_INTERVAL
                if self._found() or set(self._reported().values()) - {ignored}:
                    alarmed, deadline = True, min(deadline, now + _GRACE)
                elif progress != self._seen[-1]:
                    progress, deadline = self._seen[-1], now + self._timeout
            return time.monotonic() > deadline

        return give_up

    def _reported(self) -> Faults:
        """Whom the ranks that have stopped hold at fault."""
        notices = {}
        with suppress(RuntimeError):  # replays need no store
            notices = parse_notices(self._board.ask(0, "get", "notices"))
        return {
            rank if culprit == self._rank else culprit: fault
            for rank, faults in notices.items()
            for culprit, fault in faults.items()
        }

    def _abandon_transfer(self) -> Faults:
        if self._switched and (faults := self._found() or self._reported()):
            self._abort()
            return faults
        return super()._abandon_transfer()

    def _abort(self) -> None:
        if self._captured:  # NCCL returns only when no graph is left
            self._begin_abort()
        else:
            super()._abort()
