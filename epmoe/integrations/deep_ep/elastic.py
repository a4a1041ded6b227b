"""`ElasticBuffer`, of DeepEP v2. Its arguments keep DeepEP's names and order."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from epmoe.checks import check_tensor, count_argument, dense_input, whole_number
from epmoe.config import MAX_TOKENS
from epmoe.errors import ConfigError, InputError
from epmoe.exchange import Dispatched
from epmoe.exchange.options import checked_timeout
from epmoe.integrations.deep_ep import calls
from epmoe.integrations.deep_ep.arrivals import Arrivals
from epmoe.integrations.deep_ep.calls import Rows
from epmoe.integrations.deep_ep.events import EventOverlap, check_event, event_now, wait_for
from epmoe.integrations.deep_ep.lanes import Handle, Lanes, capturing


@dataclass(eq=False)
class EPHandle(Handle):
    """What a combine needs of its dispatch, and the counts that expert kernels need."""

    psum_num_recv_tokens_per_scaleup_rank: Tensor
    psum_num_recv_tokens_per_expert: Tensor
    num_recv_tokens_per_expert_list: list[int]
    _dispatched: Dispatched
    _arrivals: Arrivals


class _Absent(InputError, AttributeError):
    """An AttributeError too, so that `hasattr` tells the truth."""


class ElasticBuffer:
    """DeepEP v2's dispatch and combine, for prefill and decode alike."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
        **options: Any,
    ) -> None:
        self._lanes = Lanes(group, "ElasticBuffer", checked_timeout(num_gpu_timeout_secs))
        try:
            calls.refuse("ElasticBuffer", num_cpu_bytes=num_cpu_bytes, **options)
        except InputError as error:
            raise ConfigError(str(error)) from None
        self.group, self.rank_idx, self.num_ranks = group, group.rank(), group.size()
        self.num_bytes = num_bytes or 0
        self.num_max_tokens_per_rank = whole_number(
            "num_max_tokens_per_rank", num_max_tokens_per_rank, 1, MAX_TOKENS
        )
        self._may_round_twice = allow_multiple_reduction

    def __getattr__(self, name: str) -> NoReturn:
        raise _Absent(f"epmoe's ElasticBuffer does not support {name}")

    @staticmethod
    def capture() -> EventOverlap:
        """An event at the present end of the current stream."""
        return event_now(torch.cuda.is_initialized(), torch.device("cuda"))

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int) -> int:
        """0: no kernel runs beside the caller's, so no SM need be kept free."""
        return 0

    def check(self) -> None:
        """Not in DeepEP: wait for queued work, and raise what went wrong in it."""
        self._lanes.check()

    def destroy(self) -> None:
        self._lanes.close()

    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventOverlap | None = None,
        previous_event_before_epilogue: EventOverlap | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        **options: Any,
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """A row for each (source rank, token) with an expert here, or if expanded for each pair."""
        call = "ElasticBuffer.dispatch"
        calls.refuse(call, handle=handle, num_sms=num_sms, num_qps=num_qps, **options)
        if topk_idx is None or num_experts is None:
            raise InputError("dispatch needs topk_idx and num_experts")
        if do_expand and not self._may_round_twice:
            raise InputError(
                f"epmoe's {call} does not support do_expand with allow_multiple_reduction=False"
            )
        if do_zero_padding and not do_expand:
            raise InputError("do_zero_padding needs do_expand=True")
        local = calls.local_experts(num_experts, self.num_ranks)
        alignment = 1 if expert_alignment is None else calls.alignment(expert_alignment)
        room = self.num_max_tokens_per_rank
        tokens = calls.Tokens(x, topk_idx, topk_weights, num_experts, room, self.num_ranks)
        bound = self._bound(num_max_tokens_per_rank, len(topk_idx))
        totals, device = cumulative_local_expert_recv_stats, tokens.device
        calls.check_totals(totals, local, device)
        exact = do_cpu_sync is None or do_cpu_sync
        if exact and capturing(device):
            raise InputError("a CUDA graph can capture a dispatch only with do_cpu_sync=False")
        check_event("previous_event_before_epilogue", previous_event_before_epilogue)
        wait_for(previous_event)

        lane = self._lanes.pick(tokens.config, device)
        got = lane.exchange.dispatch(
            tokens.values, tokens.ids, tokens.weights, scales=tokens.carried_scales(), layout="rank"
        )
        wait_for(previous_event_before_epilogue)
        arrivals = Arrivals(got, lane.exchange, bound, alignment, do_expand)
        if bound < room:
            torch.maximum(lane.stray, arrivals.highest_stray_id(), out=lane.stray)
        if totals is not None:
            totals.add_(arrivals.counts)
        counts = arrivals.fit() if exact else []
        received = arrivals.rows(tokens.scales, use_tma_aligned_col_major_sf, do_zero_padding)
        ids = None if do_expand else arrivals.ids(topk_idx.dtype)
        lane.live = EPHandle(
            lane, len(topk_idx), arrivals.rank_ends, arrivals.expert_ends, counts, got, arrivals
        )
        event = event_now(async_with_compute_stream, device)
        return received, ids, arrivals.weights(), lane.live, event

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventOverlap | None = None,
        previous_event_before_epilogue: EventOverlap | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Sum each token's rows without weighting. `topk_weights` return to their pairs."""
        calls.refuse(
            "ElasticBuffer.combine", bias=bias, num_sms=num_sms, num_qps=num_qps, **options
        )
        exchange = self._lanes.live(handle, EPHandle, "dispatch").exchange
        got, arrivals, device = handle._dispatched, handle._arrivals, exchange.device
        config = exchange.config
        x = dense_input(
            "x", x, "rows, H", (arrivals.length, config.hidden), (config.dtype,), device
        )
        if topk_weights is not None:
            check_tensor(
                "topk_weights",
                topk_weights,
                "T, K",
                arrivals.weights_shape,
                (torch.float32,),
                device,
            )
            if capturing(device):
                raise InputError("a CUDA graph can capture a combine only without topk_weights")
        wait_for(previous_event)
        wait_for(previous_event_before_epilogue)

        arrivals.put_back(x)
        out = exchange.combine(got.y, got)
        handle.lane.live, weights = None, None
        if topk_weights is not None:
            # The exchange returns only rows. A pair has one home, so this sum is exact.
            weights = self._lanes.all_reduce(arrivals.by_pair(topk_weights), dist.ReduceOp.SUM)
            weights = weights[self.rank_idx, : handle.tokens].to(device)
        return out, weights, event_now(async_with_compute_stream, device)

    def _bound(self, given: int | None, tokens: int) -> int:
        room = self.num_max_tokens_per_rank
        bound = room if given is None else count_argument("num_max_tokens_per_rank", given, room)
        if tokens > bound:
            raise InputError(f"x has {tokens} tokens, above num_max_tokens_per_rank={bound}")
        return bound
