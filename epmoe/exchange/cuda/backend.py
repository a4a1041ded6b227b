"""Launches the exchange's kernels, and keeps the device memory that they work with."""

import ctypes
import functools
import struct
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from epmoe.config import MAX_RANKS, MoEConfig, pairs_per_token
from epmoe.exchange.backend import Backend, ExpertBuffers, RankBuffers
from epmoe.exchange.cuda.plan import LINK_FORMAT, Launch, LayoutPlan, make_plan
from epmoe.exchange.faults import Fault, bad_id_error, notice, peer_error
from epmoe.jit import architecture, compile_cubin, load_kernels, sm_count
from epmoe.jit.launcher import checked, driver
from epmoe.placement import ExpertMap, map_experts
from epmoe.window.device import DeviceWindow
from epmoe.window.layout import FIRST_STEP, MAX_SIGNALS, WindowLayout
from epmoe.window.team import Team

# `State` in link.cuh, as int64 words.
_BAD_ID = slice(1, 5)
_PROGRESS = 16
# `Call` in step.cuh, for the gate.
_RELEASE, _DISPATCH, _COMBINE = 0, 2, 4

_open_backends: "weakref.WeakSet[CudaBackend]" = weakref.WeakSet()

Launcher = Callable[..., None]


@dataclass(frozen=True, slots=True)
class _Kernels:
    """One layout's kernels, each bound to its grid and to the link."""

    dispatch_send: Launcher
    dispatch_send_quantized: Launcher
    dispatch_receive: Launcher
    combine_send: Launcher
    combine_receive: Launcher


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _placement_table(placed: ExpertMap) -> list[int]:
    """`Placement` in pairs.cuh: experts per rank, then each expert's replicas."""
    table = [len(experts) for experts in placed.experts_of_rank]
    for replicas in placed.replicas:
        homes = [local * MAX_RANKS + rank for rank, local in replicas]
        table += [len(homes), *homes, *[0] * (len(placed.experts_of_rank) - len(homes))]
    return table


class CudaBackend(Backend):
    def __init__(
        self,
        config: MoEConfig,
        team: Team,
        open_window: Callable[[Team, int], DeviceWindow],
        timeout: float,
        max_sms: int | None,
    ) -> None:
        self._config, self._team, self._timeout = config, team, timeout
        device = team.device
        self._layout = WindowLayout(config, team.size)
        sms = min(team.gather(min(sm_count(device), max_sms or MAX_SIGNALS)))
        plan = make_plan(config, team.size, sms)

        # Everything is loaded now: compiling in mid-round would look like silence to the peers.
        sources = [launch.source for launch in plan.launches()]
        if team.size > 1:
            share = sources[team.rank :: team.size]
            team.together(lambda: [compile_cubin(s, architecture(device)) for s in share])
        team.together(lambda: load_kernels(sources, device))

        self._window = open_window(team, self._layout.size)
        self.regions = self._layout.views(self._window.memory)
        self.rank_buffers = RankBuffers.of_window(self.regions)
        self._own_y = self.rank_buffers.y.data_ptr()
        link = team.together(lambda: self._make_link(plan.signals))

        def bind(launch: Launch, blocks: int | None = None) -> Launcher:
            (kernel,) = load_kernels([launch.source], device)
            return functools.partial(kernel.launch, blocks or launch.blocks, launch.threads, link)

        def bind_layout(launches: LayoutPlan) -> _Kernels:
            return _Kernels(
                bind(launches.dispatch_send, max(2, launches.dispatch_send.blocks)),
                bind(
                    launches.dispatch_send_quantized,
                    max(2, launches.dispatch_send_quantized.blocks),
                ),
                bind(launches.dispatch_receive),
                bind(launches.combine_send),
                bind(launches.combine_receive),
            )

        self._by_expert, self._by_rank = bind_layout(plan.expert), bind_layout(plan.rank)
        self._gate = bind(plan.gate)
        flags = plan.signals * team.size
        self._signal_only = bind(plan.rank.combine_send, -(-flags // plan.gate.threads))
        # Waiting blocks that fill the GPU could keep another exchange's sends off it. So beside
        # another exchange, one small block does the waiting ahead of each kernel.
        self._gated = False
        _open_backends.add(self)
        self._update_gating()

    def _make_link(self, signals: int) -> bytes:
        config, team = self._config, self._team
        placed = map_experts(config, team.size)
        pairs = config.max_tokens * pairs_per_token(config)
        zeros = functools.partial(torch.zeros, device=team.device)
        self._state = zeros(_PROGRESS + MAX_SIGNALS, dtype=torch.int64)
        self._state[_PROGRESS:] = FIRST_STEP << 1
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
            signals,
            0,
        )

    def _update_gating(self) -> None:
        neighbours = [other for other in _open_backends if other._team.device == self._team.device]
        for backend in neighbours:
            backend._gated = len(neighbours) > 1

    def send_dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        active: Tensor | None,
        scales: Tensor | None,
        buffers: ExpertBuffers | None,
    ) -> None:
        kernels = self._by_rank if buffers is None else self._by_expert
        if self._gated:
            self._gate(_RELEASE, overlap=True)
        (kernels.dispatch_send if scales is None else kernels.dispatch_send_quantized)(
            x.data_ptr(),
            ids.data_ptr(),
            _address(weights),
            _address(active),
            _address(scales),
            x.shape[0],
            ids.dtype == torch.int64,
            active is not None and active.dim() == 2,
            overlap=True,
        )

    def _pass_gate(self, call: int, buffers: ExpertBuffers | None, adjacent: bool) -> bool:
        """Whether the receiving kernel may overlap the one before it."""
        if self._gated:
            self._gate(call + (buffers is not None), overlap=adjacent)
        return self._gated or adjacent

    def receive_dispatch(self, buffers: ExpertBuffers | None, adjacent: bool) -> None:
        overlap = self._pass_gate(_DISPATCH, buffers, adjacent)
        if buffers is None:
            self._by_rank.dispatch_receive(0, 0, 0, 0, 0, 0, overlap=overlap)
            return
        self._by_expert.dispatch_receive(
            buffers.expand_x.data_ptr(),
            buffers.scales.data_ptr(),
            buffers.assist_info.data_ptr(),
            buffers.expert_token_nums.data_ptr(),
            buffers.recv_count.data_ptr(),
            buffers.expand_x.shape[0],
            overlap=overlap,
        )

    def send_combine(self, y: Tensor, buffers: ExpertBuffers | None) -> None:
        address = y.data_ptr()
        if buffers is not None:
            self._by_expert.combine_send(address, True, overlap=True)
        elif address == self._own_y:
            self._signal_only(address, False, overlap=True)
        else:
            self._by_rank.combine_send(address, True, overlap=True)

    def receive_combine(
        self,
        out: Tensor,
        weights: Tensor | None,
        shared: Tensor | None,
        buffers: ExpertBuffers | None,
        adjacent: bool,
    ) -> None:
        overlap = self._pass_gate(_COMBINE, buffers, adjacent)
        (self._by_rank if buffers is None else self._by_expert).combine_receive(
            out.data_ptr(),
            _address(weights),
            _address(shared),
            out.shape[0],
            0 if shared is None else shared.shape[0],
            overlap=overlap,
        )

    def raise_if_failed(self) -> None:
        if word := self._failure.value:
            culprits = [rank for rank in range(self._team.size) if word >> rank & 1]
            raise peer_error(dict.fromkeys(culprits, Fault(word >> 32)), self._timeout)

    def check(self) -> None:
        torch.cuda.synchronize(self._team.device)
        self.raise_if_failed()
        found, value, token, k = self._state[_BAD_ID].tolist()
        if found:
            self._state[_BAD_ID] = 0
            raise bad_id_error(value, token, k, self._config.num_experts)

    def close(self, by_exception: bool) -> None:
        try:
            with torch.cuda.device(self._team.device):
                if by_exception:
                    self._tell_peers(Fault.RAISED)  # which also ends this rank's own waits
                torch.cuda.synchronize()
                if not by_exception:
                    self._tell_peers(Fault.CLOSED)
        except RuntimeError:
            if not by_exception:  # otherwise the error on its way out is the one to show
                raise
        finally:
            _open_backends.discard(self)
            self._update_gating()
            self._window.release()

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
