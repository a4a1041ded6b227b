"""Launches the exchange's kernels, and keeps the device memory that they work with."""

import ctypes
import functools
import os
import struct
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass

import torch
from torch import Tensor

from epmoe.config import MAX_RANKS, MoEConfig, pairs_per_token
from epmoe.errors import Error
from epmoe.exchange.backend import Backend, ExpertBuffers, RankBuffers
from epmoe.exchange.cuda.plan import (
    BAD_ID,
    LINK_FORMAT,
    PROGRESS,
    STATE_WORDS,
    WAITED,
    Launch,
    LayoutPlan,
    make_plan,
)
from epmoe.exchange.faults import Fault, bad_id_error, notice, peer_error
from epmoe.exchange.window.device import DeviceWindow
from epmoe.exchange.window.layout import FIRST_STEP, MAX_SIGNALS, WindowLayout
from epmoe.exchange.window.team import Team
from epmoe.jit import architecture, compile_cubin, load_kernels, sm_count
from epmoe.jit.launcher import Launcher, checked, driver, under_mps
from epmoe.placement import ExpertMap, map_experts

# `Call` and `Halves` in step.cuh.
_RELEASE, _DISPATCH, _COMBINE = 0, 2, 4
_SENDING, _RECEIVING, _BOTH, _OPEN = 1, 2, 3, 4
_UNUSED = torch.empty(0, device="cpu")  # for an argument that a half does not read
_NO_BUFFERS = ExpertBuffers(*[_UNUSED] * 5)  # the expert layout, where no row is expanded
_MPS_SHARE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
_GRACE = 1.0  # seconds for queued kernels to end, once their waits are over

_leaked: list["CudaBackend"] = []  # closed, but queued kernels may still use their memory
_open_backends: "weakref.WeakSet[CudaBackend]" = weakref.WeakSet()


@dataclass(frozen=True, slots=True)
class _Kernels:
    """One layout's kernels, each bound to its grid."""

    dispatch: Launcher
    dispatch_quantized: Launcher
    combine: Launcher


def _placement_table(placed: ExpertMap) -> list[int]:
    """`Placement` in pairs.cuh: experts per rank, then each expert's replicas."""
    table = [len(experts) for experts in placed.experts_of_rank]
    for replicas in placed.replicas:
        homes = [local * MAX_RANKS + rank for rank, local in replicas]
        table += [len(homes), *homes, *[0] * (len(placed.experts_of_rank) - len(homes))]
    return table


def _sharers(team: Team) -> int:
    """The ranks that run on this rank's GPU at the same time."""
    gpu = str(torch.cuda.get_device_properties(team.device).uuid)
    sharers = team.gather(gpu).count(gpu)
    return sharers if sharers > 1 and under_mps(team.device) else 1


def _own_sms(device: torch.device, sharers: int) -> int:
    """The SMs that this rank may fill with waiting blocks."""
    if sharers > 1 and _MPS_SHARE not in os.environ:
        # Nothing keeps one rank's blocks, and those of its next kernel, off the others' SMs.
        return max(1, sm_count(device) // (2 * sharers))
    return sm_count(device)


class CudaBackend(Backend):
    def __init__(
        self,
        config: MoEConfig,
        team: Team,
        open_window: Callable[[Team, int], DeviceWindow],
        timeout: float,
        max_sms: int | None,
        profile: bool,
    ) -> None:
        self._config, self._team, self._timeout = config, team, timeout
        device = team.device
        self._layout = WindowLayout(config, team.size)
        sharers = _sharers(team)
        sms = min(team.gather(min(_own_sms(device, sharers), max_sms or MAX_SIGNALS)))
        self._capped = sms < sm_count(device)
        self.profile = profile
        plan = make_plan(config, team.size, sms, profile)

        # Everything is loaded now: compiling in mid-round would look like silence to the peers.
        sources = [launch.source for launch in plan.launches()]
        if team.size > 1:
            share = sources[team.rank :: team.size]
            team.together(lambda: [compile_cubin(s, architecture(device)) for s in share])
        team.together(lambda: load_kernels(sources, device))

        self._window = open_window(team, self._layout.size)
        self.regions = self._layout.views(self._window.memory)
        self.rank_buffers = RankBuffers.of_window(self.regions)
        most_shares = max(launch.blocks for launch in plan.launches())
        self.link = team.together(lambda: self._make_link(most_shares))

        def bind(launch: Launch) -> Launcher:
            (kernel,) = load_kernels([launch.source], device)
            return kernel.bind(launch.blocks, launch.threads)

        def bind_layout(launches: LayoutPlan) -> _Kernels:
            return _Kernels(*map(bind, vars(launches).values()))

        self._by_expert, self._by_rank = bind_layout(plan.expert), bind_layout(plan.rank)
        self._gate = bind(plan.gate)
        # Waiting blocks that fill the GPU could keep another exchange's sends off it. So beside
        # another exchange, one small block does the waiting ahead of each kernel.
        self._gated = False
        _open_backends.add(self)
        self._update_gating()

    def _make_link(self, most_shares: int) -> bytes:
        config, team = self._config, self._team
        placed = map_experts(config, team.size)
        pairs = config.max_tokens * pairs_per_token(config)
        zeros = functools.partial(torch.zeros, device=team.device)
        self._state = zeros(STATE_WORDS, dtype=torch.int64)
        self._state[PROGRESS] = FIRST_STEP << 1
        self.expert_load = zeros(config.num_experts, dtype=torch.int64)
        # Kernels report a failure into pinned memory, so that calls see it without synchronising.
        self._pinned = torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=True)
        self._failure = ctypes.c_uint64.from_address(self._pinned.data_ptr())
        self._linked = (
            self._state,
            self._pinned,
            zeros(2 * config.max_tokens + pairs, dtype=torch.int32),  # `Sent`
            zeros(team.size * pairs, dtype=torch.int32),
            torch.tensor(_placement_table(placed), dtype=torch.int32, device=team.device),
            self.expert_load,
        )
        for name in ("signals", "releases", "notices"):
            self.regions[name].zero_()
        self._side_stream = torch.cuda.Stream(team.device)
        torch.cuda.current_stream(team.device).synchronize()
        return struct.pack(
            LINK_FORMAT,
            *self._window.addresses,
            *[0] * (MAX_RANKS - team.size),
            *(tensor.data_ptr() for tensor in self._linked),
            int(self._timeout * 1e9),
            team.rank,
            len(placed.experts_of_rank[team.rank]),
            most_shares,
            0,
        )

    def _update_gating(self) -> None:
        neighbours = [other for other in _open_backends if other._team.device == self._team.device]
        for backend in neighbours:
            backend._gated = len(neighbours) > 1

    def dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        active: Tensor | None,
        scales: Tensor | None,
        buffers: ExpertBuffers | None,
        halves: int = _BOTH,
        keep_own: bool = False,
    ) -> None:
        if self._gated and halves == _BOTH:
            return super().dispatch(x, ids, weights, active, scales, buffers)
        kernels = self._by_rank if buffers is None else self._by_expert
        (kernels.dispatch if scales is None else kernels.dispatch_quantized)(
            True,
            self.link,
            halves,
            x.data_ptr(),
            ids.data_ptr(),
            0 if weights is None else weights.data_ptr(),
            0 if active is None else active.data_ptr(),
            0 if scales is None else scales.data_ptr(),
            x.shape[0],
            ids.dtype is torch.int64,
            active is not None and active.dim() == 2,
            keep_own,
            b"" if buffers is None else buffers.packed,
        )

    def combine(
        self,
        y: Tensor,
        out: Tensor,
        weights: Tensor | None,
        shared: Tensor | None,
        buffers: ExpertBuffers | None,
        halves: int = _BOTH,
        gates: Tensor | None = None,
    ) -> None:
        if self._gated and halves == _BOTH:
            return super().combine(y, out, weights, shared, buffers)
        (self._by_rank if buffers is None else self._by_expert).combine(
            True,
            self.link,
            halves,
            y.data_ptr(),
            out.data_ptr(),
            0 if weights is None else weights.data_ptr(),
            0 if shared is None else shared.data_ptr(),
            0 if gates is None else gates.data_ptr(),
            out.shape[0],
            0 if shared is None else shared.shape[0],
        )

    def _pass_gate(self, call: int) -> None:
        if self._gated:
            self._gate(True, self.link, call)

    def send_dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        active: Tensor | None,
        scales: Tensor | None,
        buffers: ExpertBuffers | None,
    ) -> None:
        self._pass_gate(_RELEASE)
        self.dispatch(x, ids, weights, active, scales, buffers, _SENDING)

    def receive_dispatch(self, buffers: ExpertBuffers | None) -> None:
        self._pass_gate(_DISPATCH + (buffers is not None))
        self.dispatch(_UNUSED, _UNUSED, None, None, None, buffers, _RECEIVING)

    def send_combine(self, y: Tensor, buffers: ExpertBuffers | None) -> None:
        self.combine(y, _UNUSED, None, None, buffers, _SENDING)

    def receive_combine(
        self,
        out: Tensor,
        weights: Tensor | None,
        shared: Tensor | None,
        buffers: ExpertBuffers | None,
    ) -> None:
        self._pass_gate(_COMBINE + (buffers is not None))
        self.combine(_UNUSED, out, weights, shared, buffers, _RECEIVING)

    def send_to_experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, active: Tensor | None, keep_own: bool
    ) -> None:
        """The sending half of a dispatch whose receiving half is the experts' own kernel."""
        self._pass_gate(_RELEASE)
        halves = _SENDING if self._capped or self._gated else _SENDING | _OPEN
        self.dispatch(x, ids, weights, active, None, _NO_BUFFERS, halves, keep_own)

    def admit_experts(self) -> None:
        """Ahead of a kernel that takes every SM and then waits for a dispatch."""
        if self._capped or self._gated:
            self._gate(True, self.link, _DISPATCH + 1)

    def sum_from_experts(self, out: Tensor, shared: Tensor | None, gates: Tensor | None) -> None:
        """A combine whose rows the experts have put. `gates` [S, T] scale `shared`."""
        halves = _BOTH
        if self._team.size == 1:
            halves = _RECEIVING
        elif self._gated:
            self.send_combine(_UNUSED, _NO_BUFFERS)
            self._pass_gate(_COMBINE + 1)
            halves = _RECEIVING
        self.combine(_UNUSED, out, None, shared, _NO_BUFFERS, halves, gates)

    def raise_if_failed(self) -> None:
        if word := self._failure.value:
            culprits = [rank for rank in range(self._team.size) if word >> rank & 1]
            raise peer_error(dict.fromkeys(culprits, Fault(word >> 32)), self._timeout)

    def wait_seconds(self) -> list[float]:
        return [waited / 1e9 for waited in self._state[WAITED][: self._team.size].tolist()]

    def _drain(self, give_up: Callable[[], bool]) -> bool:
        """Whether the device ran out of work before `give_up()`.

        A plain synchronise would never return behind a collective that waits for a dead rank.
        """
        drained: Future[None] = Future()

        def synchronize() -> None:
            try:
                torch.cuda.synchronize(self._team.device)
                drained.set_result(None)
            except RuntimeError as error:
                drained.set_exception(error)

        threading.Thread(target=synchronize, daemon=True).start()
        while not wait([drained], timeout=0.05).done:
            if give_up():
                return False
        drained.result()
        return True

    def check(self) -> None:
        self._drain(give_up=lambda: bool(self._failure.value))
        self.raise_if_failed()
        found, value, token, k = self._state[BAD_ID].tolist()
        if found:
            self._state[BAD_ID] = 0
            raise bad_id_error(value, token, k, self._config.num_experts)

    def close(self, by_exception: bool) -> None:
        start = time.monotonic()

        def overdue() -> bool:
            failing = by_exception or self._failure.value
            return time.monotonic() - start > _GRACE + (0 if failing else self._timeout)

        drained = False
        try:
            with torch.cuda.device(self._team.device):
                if by_exception:
                    self._tell_peers(Fault.RAISED)  # which also ends this rank's own waits
                drained = self._drain(overdue)
                if drained and not by_exception:
                    self._tell_peers(Fault.CLOSED)
        except (RuntimeError, Error):
            if not by_exception:  # otherwise the error on its way out is the one to show
                raise
        finally:
            _open_backends.discard(self)
            self._update_gating()
            if drained:
                self._window.release()
            else:
                _leaked.append(self)

    def _tell_peers(self, fault: Fault) -> None:
        if self._failure.value:
            return  # a kernel has already told them whose fault it was
        rank = self._team.rank
        self._pinned[1] = notice(fault, 1 << rank)
        offset = self._layout.regions["notices"].offset + 8 * rank
        # By the copy engine on a stream of its own: kernels may be waiting on every SM.
        for address in self._window.addresses:
            checked(
                driver().cuMemcpyHtoDAsync(
                    address + offset, self._pinned[1:].data_ptr(), 8, self._side_stream.cuda_stream
                ),
                "tell a peer that this rank has left",
            )
        self._side_stream.synchronize()
