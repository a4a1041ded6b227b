"""`Buffer`. Its arguments keep DeepEP's names and order, as callers use both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epmoe.checks import check_tensor, dense_input
from epmoe.config import MoEConfig, payload_dtype, scales_per_row
from epmoe.errors import ConfigError, InputError
from epmoe.exchange import Dispatched
from epmoe.integrations.deep_ep import layouts
from epmoe.integrations.deep_ep.events import EventOverlap, event_now, wait_for
from epmoe.integrations.deep_ep.lanes import LANES, Handle, Lanes

Rows = Tensor | tuple[Tensor, Tensor]  # values, or FP8 values and their scales
Hook = Callable[[], None]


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


def _refuse(call: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None and (isinstance(value, Tensor) or value):
            raise InputError(f"epmoe's Buffer.{call} does not support {name}")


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
        if not isinstance(group, dist.ProcessGroup):
            raise ConfigError(f"group must be a process group that holds this rank, got {group!r}")
        if enable_shrink:
            raise ConfigError("epmoe's Buffer does not support enable_shrink: it needs every rank")
        self.group, self.rank, self.group_size = group, group.rank(), group.size()
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self._lanes = Lanes(group)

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
        for lane in self._lanes:
            lane.exchange.check()
            most, room = int(lane.fullest.max()), lane.exchange.config.max_tokens * self.group_size
            lane.fullest.zero_()
            if most > room:
                raise InputError(
                    f"an expert was sent {most} rows and has room for {room}, so results were "
                    "wrong: in low-latency mode a token must not name an expert twice"
                )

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
        local = self._local_experts(num_experts)
        wait_for(previous_event)
        pairs = layouts.count_pairs(topk_idx, num_experts)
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
        _refuse("dispatch", handle=handle, num_worst_tokens=num_worst_tokens, **options)
        if topk_idx is None or num_tokens_per_expert is None:
            raise InputError("dispatch needs topk_idx, and get_dispatch_layout's counts")
        if expert_alignment < 1:
            raise InputError(f"expert_alignment must be at least 1, got {expert_alignment}")
        values, scales = x if isinstance(x, tuple) else (x, None)
        experts = len(num_tokens_per_expert)
        shape = self._config(values, topk_idx, experts, 1, fp8=scales is not None)
        # Checked first: once the ranks have agreed on a size, a refused call cannot be made again.
        check_tensor(
            "x", values, "T, H", tuple(values.shape), (payload_dtype(shape),), topk_idx.device
        )
        if topk_weights is not None:
            check_tensor(
                "topk_weights",
                topk_weights,
                "T, K",
                topk_idx.shape,
                (torch.float32,),
                values.device,
            )
        wait_for(previous_event)
        carried = None if scales is None else layouts.scales_to_carry(scales, shape.hidden)

        lane = self._lanes.for_normal(shape, values.device, len(values))
        got = lane.exchange.dispatch(values, topk_idx, topk_weights, scales=carried, layout="rank")
        rows = (got.ids >= 0).any(1).nonzero()[:, 0]
        lane.live = Handle(lane, len(values), False, got, rows)

        local = self._local_experts(experts)
        ids = got.ids[rows].to(topk_idx.dtype)
        ids = torch.where(ids >= 0, ids - self.rank * local, -1)
        counts = layouts.count_pairs(ids, local).sum(0).tolist()
        counts = [count + -count % expert_alignment for count in counts]
        arrived = layouts.as_words(got.x).index_select(0, rows).view(values.dtype)
        weights = None if got.weights is None else got.weights[rows]
        result: Rows = arrived
        if scales is not None and got.scales is not None:
            result = arrived, got.scales.view(scales.dtype)[rows, : scales.shape[1]]
        return result, ids, weights, counts, lane.live, event_now(async_finish, values.device)

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        **options: Any,
    ) -> tuple[Tensor, None, EventOverlap]:
        """Sum each token's rows over the ranks, without weighting."""
        _refuse("combine", topk_weights=topk_weights, bias=bias, **options)
        got, exchange = self._dispatched(handle, low_latency=False), handle.lane.exchange
        check_tensor(
            "x", x, "rows, H", (len(handle.rows), got.y.shape[1]), (got.y.dtype,), exchange.device
        )
        wait_for(previous_event)
        got.y.index_copy_(0, handle.rows, x.detach())
        out = exchange.combine(got.y, got)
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
        _refuse("low_latency_dispatch", **options)
        if use_fp8 and use_ue8m0 and not round_scale:
            raise InputError("use_ue8m0 needs round_scale=True")
        config = self._config(x, topk_idx, num_experts, num_max_dispatch_tokens_per_rank, use_fp8)
        local, totals = self._local_experts(num_experts), cumulative_local_expert_recv_stats
        if totals is not None:
            kinds = (torch.int32, torch.int64)
            check_tensor(
                "cumulative_local_expert_recv_stats", totals, "L", (local,), kinds, x.device
            )
        scale_format = (scales_per_row(config), torch.float32) if use_fp8 else None
        carried = None
        if use_fp8 and round_scale:
            x, scales = layouts.quantize_by_powers_of_two(x, packed=use_ue8m0)
            scale_format = scales.shape[1], scales.dtype
            carried = layouts.scales_to_carry(scales, config.hidden)

        lane = self._lanes.for_low_latency(config, x.device)
        shape = (local, config.max_tokens * self.group_size, config.hidden)
        batches = layouts.ExpertBatches(shape, payload_dtype(config), scale_format, x.device)
        handle = Handle(lane, len(x), True)

        def unpack(got: Dispatched) -> None:
            handle.dispatched, handle.rows = got, batches.fill(got)
            torch.maximum(lane.fullest, got.expert_token_nums, out=lane.fullest)
            if totals is not None:
                totals.add_(batches.counts)

        def hook() -> None:
            if handle.dispatched is None:
                unpack(pending.wait())

        if return_recv_hook:
            pending = lane.exchange.start_dispatch(x, topk_idx, scales=carried)
        else:
            unpack(lane.exchange.dispatch(x, topk_idx, scales=carried))
        lane.live = handle
        result = batches.x if batches.scales is None else (batches.x, batches.scales)
        event = event_now(async_finish, x.device)
        return result, batches.counts, handle, event, hook if return_recv_hook else None

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Sum each token's rows with its weights. The host does not wait."""
        _refuse("low_latency_combine", use_logfmt=use_logfmt, zero_copy=zero_copy, **options)
        got, lane = self._dispatched(handle, low_latency=True), handle.lane
        exchange, config = lane.exchange, lane.exchange.config
        shape = (len(lane.fullest), config.max_tokens * self.group_size, config.hidden)
        x = dense_input("x", x, "L, rows, H", shape, (config.dtype,), exchange.device)
        y = layouts.as_words(x.flatten(0, 1)).index_select(0, handle.rows).view(config.dtype)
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

    def _local_experts(self, experts: int) -> int:
        if experts < 1 or experts % self.group_size:
            raise InputError(
                f"num_experts={experts} must be a positive multiple of the {self.group_size} ranks"
            )
        return experts // self.group_size

    def _config(self, x: Tensor, ids: Tensor, experts: int, room: int, fp8: bool) -> MoEConfig:
        tokens = check_tensor("x", x, "T, H")[0]
        check_tensor("topk_idx", ids, "T, K")
        check_tensor(
            "topk_idx", ids, "T, K", (tokens, ids.shape[1]), (torch.int64, torch.int32), x.device
        )
        self._local_experts(experts)
        return MoEConfig(
            num_experts=experts,
            top_k=ids.shape[1],
            hidden=x.shape[1],
            max_tokens=room,
            dtype=torch.bfloat16 if fp8 and x.itemsize == 1 else x.dtype,
            quantize="fp8" if fp8 else None,
        )

    def _dispatched(self, handle: Handle, low_latency: bool) -> Dispatched:
        if not isinstance(handle, Handle) or handle.low_latency != low_latency:
            call = "low_latency_dispatch" if low_latency else "dispatch"
            raise InputError(f"handle must come from this Buffer's {call}")
        if handle.lane.live is not handle:
            raise InputError(
                f"handle is stale: it serves one combine, and {LANES} may be live at once"
            )
        if handle.dispatched is None:
            raise InputError("the dispatch has not been received: call its hook first")
        return handle.dispatched
