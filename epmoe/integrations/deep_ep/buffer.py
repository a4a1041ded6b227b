"""`Buffer`. Its arguments keep DeepEP's names and order, as callers use both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epmoe.checks import check_tensor, dense_input
from epmoe.config import FLOAT_DTYPES, payload_dtype, scales_per_row
from epmoe.errors import ConfigError, InputError
from epmoe.exchange import Dispatched
from epmoe.integrations.deep_ep import calls, layouts, rows
from epmoe.integrations.deep_ep.calls import Rows
from epmoe.integrations.deep_ep.events import EventOverlap, event_now, wait_for
from epmoe.integrations.deep_ep.lanes import Handle, Lanes
from epmoe.integrations.deep_ep.normal import Rounds
from epmoe.integrations.repeats import Repeats, repeats_can_overflow

Hook = Callable[[], None]
_TIMEOUT = 300.0  # a server's ranks drift apart by minutes while they compile


@dataclass
class Config:
    """Tuning for DeepEP's own kernels, which callers build and pass on. It has no effect."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0  # a Buffer takes what its calls need

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0


@dataclass(eq=False)
class _NormalHandle(Handle):
    rounds: Rounds


@dataclass(eq=False)
class _LowLatencyHandle(Handle):
    repeats: Repeats | None  # if they were merged
    dispatched: Dispatched | None = None  # until it has been received


class Buffer:
    """DeepEP's dispatch and combine, in normal and in low-latency mode."""

    num_sms = 20

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        *,
        use_fabric: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
    ) -> None:
        self._lanes = Lanes(group, "Buffer", _TIMEOUT)
        if enable_shrink:
            raise ConfigError("epmoe's Buffer does not support enable_shrink: it needs every rank")
        self.group, self.rank, self.group_size = group, group.rank(), group.size()
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = low_latency_mode

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = new_num_sms

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return 0

    @staticmethod
    def capture() -> EventOverlap:
        """An event at the present end of the current stream."""
        return event_now(torch.cuda.is_initialized(), torch.device("cuda"))

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """The two modes share no memory, so a change of mode leaves nothing to clean."""

    def check(self) -> None:
        """Not in DeepEP: wait for queued work, and raise what went wrong in it."""
        self._lanes.check()

    def destroy(self) -> None:
        self._lanes.close()

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """Tokens for each rank, None, pairs for each expert, [T, W] flags, and an event."""
        tokens = check_tensor("topk_idx", topk_idx, "T, K")[0]
        local = calls.local_experts(num_experts, self.group_size)
        wait_for(previous_event)
        pairs = layouts.count_pairs(topk_idx, local * self.group_size)
        in_rank = (pairs > 0).reshape(tokens, self.group_size, local).any(2)
        per_rank, per_expert = (each.sum(0, dtype=torch.int32) for each in (in_rank, pairs))
        return per_rank, None, per_expert, in_rank, event_now(async_finish, topk_idx.device)

    def dispatch(
        self,
        x: Rows,
        handle: None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        **options: Any,
    ) -> tuple[Rows, Tensor, Tensor | None, list[int], Handle, EventOverlap]:
        """One row for each (source rank, token) with an expert here. The host waits for it."""
        calls.refuse("Buffer.dispatch", handle=handle, num_worst_tokens=num_worst_tokens, **options)
        if topk_idx is None or num_tokens_per_expert is None:
            raise InputError("dispatch needs topk_idx, and get_dispatch_layout's counts")
        alignment = calls.alignment(expert_alignment)
        experts = len(num_tokens_per_expert)
        local = calls.local_experts(experts, self.group_size)
        tokens = calls.Tokens(x, topk_idx, topk_weights, experts, room=1, ranks=self.group_size)
        wait_for(previous_event)

        lane, most = self._lanes.for_normal(tokens.config, tokens.device, len(topk_idx))
        rounds = Rounds(lane.exchange, most)
        arrived = rounds.dispatch(tokens)
        lane.live = _NormalHandle(lane, len(topk_idx), rounds)

        ids = (arrived.ids.to(topk_idx.dtype) - self.rank * local).clamp_(min=-1)
        counts = layouts.count_pairs(ids, local).sum(0).tolist()
        counts = [count + -count % alignment for count in counts]
        result: Rows = arrived.x
        if (sent := tokens.scales) is not None and arrived.scales is not None:
            result = arrived.x, arrived.scales.view(sent.dtype)[:, : sent.shape[1]].contiguous()
        event = event_now(async_finish, tokens.device)
        return result, ids, arrived.weights, counts, lane.live, event

    def combine(
        self,
        x: Tensor,
        handle: _NormalHandle,
        topk_weights: Tensor | None = None,
        bias: None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        **options: Any,
    ) -> tuple[Tensor, None, EventOverlap]:
        """Sum each token's rows over the ranks, without weighting."""
        calls.refuse("Buffer.combine", topk_weights=topk_weights, bias=bias, **options)
        exchange = self._lanes.live(handle, _NormalHandle, "dispatch").exchange
        shape = (handle.rounds.rows, exchange.config.hidden)
        check_tensor("x", x, "rows, H", shape, (exchange.config.dtype,), exchange.device)
        wait_for(previous_event)
        out = handle.rounds.combine(x.detach())
        handle.lane.live = None
        return out, None, event_now(async_finish, x.device)

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **options: Any,
    ) -> tuple[Rows, Tensor, Handle, EventOverlap, Hook | None]:
        """[L, max_tokens * W, H] rows and a count for each expert. The host does not wait."""
        options["dispatch_wait_recv_cost_stats"] = dispatch_wait_recv_cost_stats
        calls.refuse("Buffer.low_latency_dispatch", **options)
        if use_fp8 and use_ue8m0 and not round_scale:
            raise InputError("use_ue8m0 needs round_scale=True")
        local = calls.local_experts(num_experts, self.group_size)
        room, totals = num_max_dispatch_tokens_per_rank, cumulative_local_expert_recv_stats
        config = calls.config_of(x, topk_idx, num_experts, room, use_fp8, "exact")
        check_tensor("x", x, "T, H", None, FLOAT_DTYPES)  # before it can open an exchange
        calls.check_totals(totals, local, x.device)
        repeats = Repeats(topk_idx) if repeats_can_overflow(config, self.group_size) else None
        ids = topk_idx if repeats is None else repeats.ids
        columns, scale_dtype, carried = scales_per_row(config), torch.float32, None
        if use_fp8 and round_scale:
            x, sent = layouts.quantize_by_powers_of_two(x, packed=use_ue8m0)
            columns, scale_dtype = sent.shape[1], sent.dtype
            carried = layouts.scales_to_carry(sent, config.hidden)

        lane = self._lanes.pick(config, x.device)
        room = config.max_tokens * self.group_size
        batches = x.new_empty((local, room, config.hidden), dtype=payload_dtype(config))
        scales = x.new_empty((local, columns, room), dtype=scale_dtype).mT if use_fp8 else None
        counts = x.new_empty(local, dtype=torch.int32)
        handle = _LowLatencyHandle(lane, len(x), repeats)

        def unpack(got: Dispatched) -> None:
            handle.dispatched = got
            rows.to_batches(got.expand_x, batches, got.scales, scales, got.expert_token_nums)
            torch.clamp(got.expert_token_nums, max=room, out=counts)
            torch.maximum(lane.fullest, got.expert_token_nums, out=lane.fullest)
            if totals is not None:
                totals.add_(counts)

        def hook() -> None:
            if handle.dispatched is None:
                unpack(pending.wait())

        if return_recv_hook:
            pending = lane.exchange.start_dispatch(x, ids, scales=carried)
        else:
            unpack(lane.exchange.dispatch(x, ids, scales=carried))
        lane.live = handle
        result = batches if scales is None else (batches, scales)
        event = event_now(async_finish, x.device)
        return result, counts, handle, event, hook if return_recv_hook else None

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: _LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Sum each token's rows with its weights. The host does not wait."""
        calls.refuse(
            "Buffer.low_latency_combine", use_logfmt=use_logfmt, zero_copy=zero_copy, **options
        )
        lane = self._lanes.live(handle, _LowLatencyHandle, "low_latency_dispatch")
        if (got := handle.dispatched) is None:
            raise InputError("the dispatch has not been received: call its hook first")
        exchange, config = lane.exchange, lane.exchange.config
        shape = (len(lane.fullest), config.max_tokens * self.group_size, config.hidden)
        x = dense_input("x", x, "L, rows, H", shape, (config.dtype,), exchange.device)
        if handle.repeats is not None:
            pairs = handle.repeats.ids.shape
            check_tensor("topk_weights", topk_weights, "T, K", pairs, (torch.float32,), x.device)
            topk_weights = handle.repeats.weights(topk_weights)
        y = x.new_empty(got.expand_x.shape)
        rows.from_batches(y, x, got.expert_token_nums)
        if out is None:
            out = x.new_empty((handle.tokens, config.hidden))

        def hook() -> None:
            pending.wait()
            if lane.live is handle:
                lane.live = None

        if return_recv_hook:
            pending = exchange.start_combine(y, got, topk_weights, out=out)
        else:
            exchange.combine(y, got, topk_weights, out=out)
            lane.live = None
        return out, event_now(async_finish, x.device), hook if return_recv_hook else None
