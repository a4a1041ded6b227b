"""The exchange between CPU processes: the protocol of the CUDA kernels, over shared memory."""

import time
import weakref

import torch
from torch import Tensor

from epmoe.config import MoEConfig
from epmoe.exchange.backend import ExpertBuffers, RankBuffers
from epmoe.exchange.eager.backend import EagerBackend, as_bytes, own_modes
from epmoe.exchange.eager.handshake import Attendance, Call, Faults, wait_for_peers
from epmoe.exchange.faults import Fault, notice
from epmoe.exchange.stamp import NO_STAMP, clashes
from epmoe.exchange.survivors import Survivors
from epmoe.exchange.window.host import fence, map_new_windows, map_windows
from epmoe.exchange.window.layout import FIRST_EPOCH, WindowLayout
from epmoe.exchange.window.team import Team

# A signal holds the epoch in its low bits, then the call, then a combine's stamp.
_EPOCH_BITS, _STAMP_SHIFT = 32, 35
_EPOCH_MASK = (1 << _EPOCH_BITS) - 1

_open_backends: "weakref.WeakSet[HostBackend]" = weakref.WeakSet()


class _Flags:
    """The words of one window through which ranks synchronise, each indexed by its writer."""

    def __init__(self, layout: WindowLayout, window: memoryview) -> None:
        def words(name: str) -> memoryview:
            region = layout.regions[name]
            return window[region.offset : region.offset + region.size].cast("q")

        signals = words("signals")
        self.signals = signals[: len(signals) // 2], signals[len(signals) // 2 :]
        self.releases = words("releases")
        self.notices = words("notices")


class HostBackend(EagerBackend):
    def __init__(self, config: MoEConfig, team: Team, timeout: float, expert_load: Tensor) -> None:
        self._layout = WindowLayout(config, team.size)
        self._begin_on(dict(enumerate(map_windows(team, self._layout.size))))
        super().__init__(config, team, timeout, self._peers[team.rank], expert_load)
        self._waited, self._group = [0.0] * team.size, team.group
        _open_backends.add(self)

    def _begin_on(self, windows: dict[int, memoryview]) -> None:
        self._flags = {rank: _Flags(self._layout, window) for rank, window in windows.items()}
        self._peers = {
            rank: self._layout.views(torch.frombuffer(window, dtype=torch.uint8))
            for rank, window in windows.items()
        }
        self._epoch, self._call = FIRST_EPOCH - 1, Call.COMBINE_EXPERT

    def regroup(self, survivors: Survivors) -> None:
        self._begin_on(map_new_windows(survivors, self._layout.size))
        self._live, self.regions = survivors.ranks, self._peers[self._rank]
        self.rank_buffers = RankBuffers.of_window(self.regions)

    @own_modes()
    def send_dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        active: Tensor | None,
        scales: Tensor | None,
        buffers: ExpertBuffers | None,
    ) -> None:
        self._plan = plan = self._plan_dispatch(ids, weights, active)
        payload = self._payload(x, scales)
        uncombined = self._call in (Call.DISPATCH_EXPERT, Call.DISPATCH_RANK)
        if uncombined:
            payload = {name: rows.clone() for name, rows in payload.items()}  # x may be a slot
        self._begin(Call.DISPATCH_RANK if buffers is None else Call.DISPATCH_EXPERT)
        if uncombined:  # no combine has told us that the peers are done with their slots
            self._release()
        for rank in self._live:
            self._put(rank, payload)
        for rank, inbox in self._peers.items():
            inbox["counts"][self._rank] = plan.counts[rank]
        self._signal()

    def _put(self, rank: int, payload: dict[str, Tensor]) -> None:
        inbox, plan = self._peers[rank], self._plan
        tokens = plan.needed[rank].nonzero()[:, 0]
        for name, rows in payload.items():
            as_bytes(inbox[name][self._rank]).index_copy_(0, tokens, as_bytes(rows)[tokens])
        for name, values in plan.pairs_for(rank, slice(None)).items():
            inbox[name][self._rank, : len(values)] = values
        inbox["ids"][self._rank, len(plan.live) :] = -1
        inbox["weights"][self._rank, len(plan.live) :] = 0.0

    @own_modes()
    def receive_dispatch(self, buffers: ExpertBuffers | None) -> None:
        if faults := self._wait():
            self.fail(faults)
        for rank in set(range(self._world)).difference(self._live):  # the caller may write here
            self.regions["ids"][rank], self.regions["weights"][rank] = -1, 0.0
        if buffers is not None:
            self._expand(buffers, self._prefix_sum(buffers))

    @own_modes()
    def send_combine(self, y: Tensor, buffers: ExpertBuffers | None) -> None:
        self._begin(Call.COMBINE_RANK if buffers is None else Call.COMBINE_EXPERT)
        if self._returns_pairs(buffers):
            for rank in self._live:
                self._push(rank, y)
        elif buffers is not None:
            self.rank_buffers.y.index_copy_(0, *self._reduce(y))
        elif y.data_ptr() != self.rank_buffers.y.data_ptr():
            self.rank_buffers.y.copy_(y)
        self._signal(self._read_stamp())

    def _push(self, rank: int, y: Tensor) -> None:
        pairs, max_tokens = self._arrivals, self._config.max_tokens
        owned = (pairs.slots // max_tokens == rank).nonzero()[:, 0]
        targets = pairs.slots[owned] % max_tokens * self._pairs + pairs.ks[owned]
        self._peers[rank]["returns"].index_copy_(0, targets, y[pairs.rows[owned]])

    @own_modes()
    def receive_combine(
        self,
        out: Tensor,
        weights: Tensor | None,
        shared: Tensor | None,
        buffers: ExpertBuffers | None,
    ) -> None:
        faults = self._wait() or clashes(self._stamps(), self._rank)
        if not faults:
            out.copy_(self._sum_returns(weights, shared, buffers))
            if buffers is None:  # a peer that has failed may have written over its `got.y`
                faults = self._failures_reported()
        if faults:
            out.fill_(torch.nan)
            self.fail(faults)

    def _stamps(self) -> dict[int, int]:
        signals = self._flags[self._rank].signals[self._epoch & 1]
        return {rank: signals[rank] >> _STAMP_SHIFT for rank in self._live}

    def _failures_reported(self) -> Faults:
        fence()
        return {
            culprit: fault
            for rank, faults in self._look(for_release=False).notices.items()
            for culprit, fault in faults.items()
            if (culprit, fault) != (rank, Fault.CLOSED)
        }

    def _pair_rows(self, k: int, tokens: Tensor) -> Tensor:
        return self.regions["returns"][tokens * self._pairs + k]

    def _rank_rows(self, rank: int, tokens: Tensor) -> Tensor:
        return self._peers[rank]["returns"][self._rank * self._config.max_tokens + tokens]

    def _begin(self, call: Call) -> None:
        self._epoch += 1
        self._call = call

    def _release(self) -> None:
        fence()
        for flags in self._flags.values():
            # The whole count: this word is rarely written, so a wrapped one could look fresh.
            flags.releases[self._rank] = self._epoch
        if faults := self._wait(for_release=True):
            self.fail(faults)

    def _signal(self, stamp: int = NO_STAMP) -> None:
        fence()
        word = stamp << _STAMP_SHIFT | self._call << _EPOCH_BITS | self._epoch & _EPOCH_MASK
        for flags in self._flags.values():
            flags.signals[self._epoch & 1][self._rank] = word

    def _wait(self, for_release: bool = False) -> Faults:
        start, last_missed = time.monotonic(), {}

        def look() -> Attendance:
            seen = self._look(for_release)
            last_missed.update(dict.fromkeys(seen.missing, time.monotonic()))
            return seen

        try:
            faults = wait_for_peers(look, self._timeout)
        except BaseException:
            self._abandon()
            raise
        fence()
        for rank, moment in last_missed.items():
            self._waited[rank] += moment - start
        return faults and self._culprits(faults)

    def _culprits(self, faults: Faults) -> Faults:
        """A rank that left between two signals, on any exchange, is why others are silent."""
        if set(faults.values()) != {Fault.SILENT}:
            return faults
        backends = [backend for backend in _open_backends if backend._group is self._group]
        cut_off = [rank for rank in faults if any(b._has_signalled_some(rank) for b in backends)]
        return {rank: faults[rank] for rank in cut_off} or faults

    def _has_signalled_some(self, rank: int) -> bool:
        words = {(*(s[rank] for s in f.signals), f.releases[rank]) for f in self._flags.values()}
        return len(words) > 1

    def wait_seconds(self) -> list[float]:
        return list(self._waited)

    def _look(self, for_release: bool) -> Attendance:
        flags, seen = self._flags[self._rank], Attendance()
        combining = self._call in (Call.COMBINE_EXPERT, Call.COMBINE_RANK)
        # A rank writes its release, its signal and its notice in that order; read them backwards.
        notices = flags.notices.tolist()
        fence()
        signals = flags.signals[self._epoch & 1][: self._world].tolist()
        fence()
        for rank in self._live:
            word = signals[rank]
            signalled = word & _EPOCH_MASK == self._epoch & _EPOCH_MASK
            released = flags.releases[rank] == self._epoch
            if for_release:
                arrived, elsewhere = released, signalled
            else:
                arrived = signalled and word >> _EPOCH_BITS & 7 == self._call
                elsewhere = signalled or (released and combining)
            if not arrived:
                (seen.out_of_step if elsewhere else seen.missing).add(rank)
            if notices[rank]:
                fault, mask = divmod(notices[rank], 1 << 32)
                seen.notices[rank] = {r: Fault(fault) for r in range(self._world) if mask >> r & 1}
        return seen

    def _tell_peers(self, faults: Faults) -> None:
        fault = min(faults.values())  # a notice has room for one kind
        word = notice(fault, sum(1 << rank for rank in faults if faults[rank] == fault))
        fence()
        for flags in self._flags.values():
            flags.notices[self._rank] = word
        fence()  # the caller may write over `got.y` next

    def close(self, by_exception: bool) -> None:
        _open_backends.discard(self)
        super().close(by_exception)
        del self._peers, self._flags
