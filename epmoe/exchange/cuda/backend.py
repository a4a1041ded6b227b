"""Launches the exchange's kernels, and keeps the device memory that they work with."""

import ctypes
import functools
import os
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch import Tensor

from epmoe import jit
from epmoe.config import MoEConfig, pairs_per_token
from epmoe.errors import ConfigError, Error
from epmoe.exchange.backend import Backend, ExpertBuffers, RankBuffers
from epmoe.exchange.cuda.plan import (
    MAX_WAVES,
    BadId,
    Call,
    CommContext,
    DispatchOutput,
    Halves,
    Launch,
    State,
    make_plan,
    sized_structs,
)
from epmoe.exchange.faults import Fault, bad_id_error, notice, peer_error
from epmoe.exchange.survivors import Survivors
from epmoe.exchange.table import Table, for_kernels
from epmoe.exchange.window.device import DeviceWindow
from epmoe.exchange.window.layout import FIRST_EPOCH, MAX_SIGNALS, WindowLayout
from epmoe.exchange.window.remap import renew_windows, share_a_mapping
from epmoe.exchange.window.team import Team
from epmoe.jit import address, architecture, compile_cubin, load_kernels, sm_count, wait_for_device
from epmoe.jit.launcher import checked, driver, under_mps
from epmoe.jit.structs import Struct
from epmoe.placement import map_experts

_UNUSED = torch.empty(0, device="cpu")  # for an argument that a half does not read
_MPS_SHARE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
_GRACE = 1.0  # seconds for queued kernels to end, once their waits are over

_leaked: list["CudaBackend"] = []  # closed, but queued kernels may still use their memory
_open_backends: "weakref.WeakSet[CudaBackend]" = weakref.WeakSet()


@dataclass(slots=True)
class _Kernels:
    """One layout's launches, for one size."""

    dispatch: jit.Launch
    dispatch_quantized: jit.Launch
    combine: jit.Launch
    buffers: ExpertBuffers | None = field(default=None, kw_only=True)  # that the launches have


def _dispatch_output(buffers: ExpertBuffers) -> Struct:
    addresses = {name: tensor.data_ptr() for name, tensor in vars(buffers).items()}
    sizes = {"capacity": len(buffers.expand_x), "slots": len(buffers.expert_token_nums)}
    return DispatchOutput(**addresses, **sizes)


def _first_state(**fields: object) -> Tensor:
    state = State(progress=(FIRST_EPOCH << 1,) * MAX_SIGNALS, **fields)
    return torch.frombuffer(state, dtype=torch.uint8)


def _notice_of(faults: Mapping[int, Fault]) -> int:
    return notice(min(faults.values()), sum(1 << rank for rank in faults))


def raise_bad_id(record: Tensor, num_experts: int) -> None:
    """Once, if kernels have noted one in `record`, the bytes of a `BadId`."""
    bad = BadId.from_buffer_copy(record.cpu().numpy())
    if bad.found:
        record.zero_()
        raise bad_id_error(bad.id, bad.token, bad.k, num_experts)


def _sharers(team: Team) -> int:
    """The ranks that run on this rank's GPU at the same time."""
    gpu = str(torch.cuda.get_device_properties(team.device).uuid)
    sharers = team.gather(gpu).count(gpu)
    return sharers if sharers > 1 and under_mps(team.device) else 1


def _own_sms(device: torch.device, sharers: int) -> int:
    """The SMs that this rank may fill with waiting CTAs."""
    if sharers > 1 and _MPS_SHARE not in os.environ:
        # Nothing keeps one rank's CTAs, and those of its next kernel, off the others' SMs.
        return max(1, sm_count(device) // (2 * sharers))
    return sm_count(device)


class CudaBackend(Backend):
    _loopback = False  # see context.cuh

    def __init__(
        self,
        config: MoEConfig,
        team: Team,
        open_window: Callable[[Team, int], DeviceWindow],
        timeout: float,
        max_sms: int | None,
        profile: bool,
        expert_load: Tensor,
    ) -> None:
        self._expert_load = expert_load
        self._excluded = 0  # a bit for each such rank
        self._suspended: list[CudaBackend] = []  # see `regroup`
        self._config, self._team, self._timeout = config, team, timeout
        device = team.device
        self._layout = WindowLayout(config, team.size)
        sharers = _sharers(team)
        sms = min(team.gather(min(_own_sms(device, sharers), max_sms or MAX_SIGNALS)))
        self.capped = sms < sm_count(device)
        self.plan = plan = make_plan(config, team.size, sms, profile)

        # Everything is loaded now: in mid-round, compiling would count against the peers' timeout.
        sources = list({(s := launch.source).text(): s for launch in plan.launches()}.values())
        if team.size > 1:
            share = sources[team.rank :: team.size]
            team.together(lambda: [compile_cubin(s, architecture(device)) for s in share])
        team.together(lambda: load_kernels(sources, device))

        self._window = open_window(team, self._layout.size)
        try:
            self.regions = self._layout.views(self._window.memory)
            self.rank_buffers = RankBuffers.of_window(self.regions)
            max_chunks = max(launch.ctas for launch in plan.launches())
            max_chunks = max(max_chunks, 1 + MAX_WAVES if plan.waves else 0)
            self.comm = team.together(lambda: self._make_context(max_chunks))
        except BaseException:
            self._window.release()
            raise
        self._sizes = [
            [_Kernels(*map(self.prepare, vars(of).values())) for of in (size.expert, size.rank)]
            for size in plan.sizes
        ]
        self._by_expert, self._by_rank = self._sizes[-1]  # of the latest dispatch's size
        self._most_small = plan.sizes[-2].tokens if len(plan.sizes) > 1 else -1
        self._gate = self.prepare(plan.gate)
        # Waiting CTAs that fill the GPU could keep another exchange's sends off it. So beside
        # another exchange, one small CTA does the waiting ahead of each kernel.
        self.gated = False
        _open_backends.add(self)
        self._update_gating()

    def prepare(self, planned: Launch) -> jit.Launch:
        (kernel,) = load_kernels([planned.source], self._team.device)
        launch = jit.Launch(kernel, planned.ctas, planned.threads)
        launch.args.comm = self.comm
        return launch

    def _make_context(self, max_chunks: int) -> Struct:
        config, team = self._config, self._team
        placed = map_experts(config, team.size)
        zeros = functools.partial(torch.zeros, device=team.device)

        sent, placement = sized_structs(config, team.size)
        self.encode = functools.partial(for_kernels, placement)
        self.table = self.default_table = Table(self.encode, placed, placed.sizes, team.device)
        self._state = _first_state().to(team.device)
        # Kernels report a failure into pinned memory, so that calls see it without synchronising.
        self._pinned = torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=True)
        self._failure = ctypes.c_uint64.from_address(self._pinned.data_ptr())
        pairs = team.size * config.max_tokens * pairs_per_token(config)
        self._private = {
            "state": self._state,
            "failure_on_host": self._pinned,
            "sent": zeros(ctypes.sizeof(sent), dtype=torch.uint8),
            "pair_rows": zeros(pairs, dtype=torch.int32),
            "expert_load": self._expert_load,
        }
        self._clear_flags()
        self._side_stream = torch.cuda.Stream(team.device)
        torch.cuda.current_stream(team.device).synchronize()
        return CommContext(
            windows=self._window.addresses,
            loopback=self._loopback,
            **{name: tensor.data_ptr() for name, tensor in self._private.items()},
            timeout_ns=int(self._timeout * 1e9),
            rank=team.rank,
            max_chunks=max_chunks,
        )

    def _clear_flags(self) -> None:
        for name in ("signals", "releases", "notices"):
            self.regions[name].zero_()

    def _neighbours(self) -> set["CudaBackend"]:
        return {other for other in _open_backends if other._team.device == self._team.device}

    def _update_gating(self) -> None:
        neighbours = self._neighbours()
        for backend in neighbours:
            backend.gated = len(neighbours) > 1

    def dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        active: Tensor | None,
        scales: Tensor | None,
        buffers: ExpertBuffers | None,
        halves: int = Halves.BOTH,
    ) -> None:
        if self.gated and halves == Halves.BOTH:
            return super().dispatch(x, ids, weights, active, scales, buffers)
        if halves & Halves.SENDING:
            # Servers replay graphs of one size on all ranks. An eager round may meet a prefill.
            small = x.shape[0] <= self._most_small and torch.cuda.is_current_stream_capturing()
            size = self.plan.size_for(x.shape[0]) if small else -1
            self._by_expert, self._by_rank = self._sizes[size]
        kernels = self._by_rank if buffers is None else self._by_expert
        if buffers is not None and buffers is not kernels.buffers:
            kernels.buffers, output = buffers, _dispatch_output(buffers)
            kernels.dispatch.args.out = kernels.dispatch_quantized.args.out = output
        launch = kernels.dispatch if scales is None else kernels.dispatch_quantized
        launch.args.halves, given = halves, launch.args.input
        given.x, given.tokens, given.scales = x.data_ptr(), x.shape[0], address(scales)
        given.ids, given.ids_are_wide = ids.data_ptr(), ids.dtype is torch.int64
        given.weights = address(weights)
        given.weight_type = 0 if weights is None else jit.FLOAT_TYPES[weights.dtype]
        given.active = address(active)
        given.active_per_pair = active is not None and active.dim() == 2
        given.placement = self.table.arrays["struct"].data_ptr()
        given.layer_load = address(self.table.load)
        launch()

    def combine(
        self,
        y: Tensor,
        out: Tensor,
        weights: Tensor | None,
        shared: Tensor | None,
        buffers: ExpertBuffers | None,
        halves: int = Halves.BOTH,
    ) -> None:
        if self.gated and halves == Halves.BOTH:
            return super().combine(y, out, weights, shared, buffers)
        launch = (self._by_rank if buffers is None else self._by_expert).combine
        launch.args.halves, call = halves, launch.args.call
        call.y, call.out, call.tokens = y.data_ptr(), out.data_ptr(), out.shape[0]
        call.weights, call.shared = address(weights), address(shared)
        call.shared_experts = 0 if shared is None else shared.shape[0]
        call.stamp, call.router = self.stamp, address(self.router)
        if buffers is None:
            call.ids_written = self.rank_buffers.were_written()
        launch()

    def gate(self, call: int) -> None:
        self._gate.args.call = call
        self._gate()

    def _pass_gate(self, call: int) -> None:
        if self.gated:
            self.gate(call)

    def send_dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        active: Tensor | None,
        scales: Tensor | None,
        buffers: ExpertBuffers | None,
    ) -> None:
        self._pass_gate(Call.RELEASE)
        self.dispatch(x, ids, weights, active, scales, buffers, Halves.SENDING)

    def receive_dispatch(self, buffers: ExpertBuffers | None) -> None:
        self._pass_gate(Call.DISPATCH + (buffers is not None))
        self.dispatch(_UNUSED, _UNUSED, None, None, None, buffers, Halves.RECEIVING)

    def send_combine(self, y: Tensor, buffers: ExpertBuffers | None) -> None:
        self.combine(y, _UNUSED, None, None, buffers, Halves.SENDING)

    def receive_combine(
        self,
        out: Tensor,
        weights: Tensor | None,
        shared: Tensor | None,
        buffers: ExpertBuffers | None,
    ) -> None:
        self._pass_gate(Call.COMBINE + (buffers is not None))
        self.combine(_UNUSED, out, weights, shared, buffers, Halves.RECEIVING)

    def raise_if_failed(self) -> None:
        if word := self._failure.value:
            culprits = [rank for rank in range(self._team.size) if word >> rank & 1]
            raise peer_error(dict.fromkeys(culprits, Fault(word >> 32)), self._timeout)

    def wait_seconds(self) -> list[float]:
        state = State.from_buffer_copy(self._state.cpu().numpy())
        return [waited / 1e9 for waited in state.waited_ns[: self._team.size]]

    def fail(self, faults: Mapping[int, Fault]) -> NoReturn:
        self.raise_if_failed()
        self._failure.value = _notice_of(faults)
        raise peer_error(faults, self._timeout)

    def abandon(self) -> None:
        if not self._failure.value:
            self._fail_kernels(_notice_of({self._team.rank: Fault.RAISED}))

    def _fail_kernels(self, word: int) -> None:
        """The notice ends the waits of those that are queued, here and on the peers."""
        with torch.cuda.device(self._team.device):
            self._send_notice(word)
        self._set_failure(word)

    def _set_failure(self, word: int) -> None:
        self._failure.value = word
        self._state[State.failure.offset :][: State.failure.size].view(torch.int64).fill_(word)

    def stop(self, faults: Mapping[int, Fault]) -> None:
        # Also after a failure: if the host found it, neither the kernels nor the peers know.
        self._fail_kernels(self._failure.value or _notice_of(faults))
        deadline = time.monotonic() + self._timeout + _GRACE
        if not wait_for_device(self._team.device, lambda: time.monotonic() > deadline):
            raise ConfigError(
                f"{self._team.device} is still busy after {self._timeout:g} s: abort any "
                "collective that waits for the excluded ranks before calling exclude"
            )

    def regroup(self, survivors: Survivors) -> None:
        self._excluded = sum(1 << rank for rank in survivors.excluded)
        device, word = self._team.device, notice(Fault.EXCLUDED, self._excluded)
        # A window that shares a mapping with this one moves in part, so its ranks must be the same.
        # Even then it cannot serve until they have all moved.
        for other in self._neighbours() - {self}:
            if other._failure.value or not share_a_mapping([self._window, other._window], device):
                continue
            if other._excluded == self._excluded:
                other._set_failure(word)
                self._suspended.append(other)
            else:
                other._fail_kernels(word)
        torch.cuda.synchronize(device)

        def clear() -> None:
            self._clear_flags()
            for name in ("counts", "starts"):  # those of the excluded ranks stay so
                self.regions[name].zero_()

        with torch.cuda.device(device):
            renew_windows(self._window, device, survivors, clear)

    def resume(self) -> None:
        old = State.from_buffer_copy(self._state.cpu().numpy())
        kept = {"bad_id": old.bad_id, "waited_ns": old.waited_ns}
        self._state.copy_(_first_state(excluded=self._excluded, **kept))
        self._failure.value = 0
        while self._suspended:
            if (other := self._suspended.pop())._excluded == self._excluded:
                other._set_failure(0)
        torch.cuda.synchronize(self._team.device)  # the next call may come on any stream

    def check(self) -> None:
        wait_for_device(self._team.device, give_up=lambda: bool(self._failure.value))
        self.raise_if_failed()
        raise_bad_id(
            self._state[State.bad_id.offset :][: State.bad_id.size], self._config.num_experts
        )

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
                drained = wait_for_device(self._team.device, overdue)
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
        if not self._failure.value:  # or a kernel has already told them whose fault it was
            self._send_notice(notice(fault, 1 << self._team.rank))

    def _send_notice(self, word: int) -> None:
        self._pinned[1] = word
        offset = self._layout.regions["notices"].offset + 8 * self._team.rank
        # By DMA, on a stream of its own: kernels may be waiting on every SM.
        for window in self._window.addresses:
            checked(
                driver().cuMemcpyHtoDAsync(
                    window + offset, self._pinned[1:].data_ptr(), 8, self._side_stream.cuda_stream
                ),
                "tell a peer that this rank has left",
            )
        self._side_stream.synchronize()
