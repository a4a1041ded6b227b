"""DeepEP v2's `ElasticBuffer`, in the call sequences of vLLM and SGLang. Needs neither of them."""

import contextlib
import dataclasses
import itertools

import pytest
import torch
from harness import on_ranks

from epmoe import ConfigError, InputError, reference
from epmoe.integrations.deep_ep import ElasticBuffer
from integrations.test_deep_ep import (
    EXPERTS,
    ROOM,
    Batch,
    expert_outputs,
    same_bits,
    watch_compilers,
)

CAPACITY = 40
VLLM = {"num_max_tokens_per_rank": ROOM, "do_cpu_sync": False}
DECODE = {"do_expand": True, "do_cpu_sync": False, "expert_alignment": 128}
CALLS = [
    VLLM,
    DECODE,
    {"do_expand": True, "expert_alignment": 16, "use_tma_aligned_col_major_sf": True},
    {"expert_alignment": 128, "use_tma_aligned_col_major_sf": True},
    {"do_expand": True, "expert_alignment": 3, "do_zero_padding": True} | VLLM,
]


@contextlib.contextmanager
def open_buffer(rank, **options):
    group = rank.group or torch.distributed.group.WORLD
    buffer = ElasticBuffer(group, num_max_tokens_per_rank=CAPACITY, **options)
    try:
        yield buffer
        buffer.check()
        rank.barrier()
    finally:
        buffer.destroy()


def round_up(count, multiple):
    return (count + multiple - 1) // multiple * multiple


class ElasticBatch(Batch):
    """`dispatch` and `combine` never wait for the device; `verify` checks both afterwards."""

    def __init__(self, rank, *arguments, **options):
        super().__init__(rank, *arguments, **options)
        self.given = tuple(part.to(rank.device) for part in self.sent[rank.index])

    def dispatch(self, buffer, **options):
        self.call = options
        self.rows, self.local_ids, self.local_weights, self.handle, event = buffer.dispatch(
            self.given[0] if self.kind == "bf16" else self.given,
            topk_idx=self.ids, topk_weights=self.weights, num_experts=EXPERTS, **options,
        )  # fmt: skip
        event.current_stream_wait()

    def combine(self, buffer, **options):
        """Rows that are not in use hold NaN."""
        rows, handle = self.widen(self.rows), self.handle
        row = torch.arange(len(rows), device=rows.device)[:, None]
        if self.call.get("do_expand"):
            ends = handle.psum_num_recv_tokens_per_expert
            starts = round_up(ends, self.call.get("expert_alignment", 1)).roll(1)
            starts[:1].zero_()
            inside = (row >= starts) & (row < ends)
            y = expert_outputs(rows, (inside * self.mine).sum(1))
            used = inside.any(1, keepdim=True)
        else:
            y = torch.zeros_like(rows, dtype=torch.float32)
            for ids, weights in zip(self.local_ids.T, self.local_weights.T, strict=True):
                y += expert_outputs(rows, ids + self.mine[0]).float() * weights[:, None]
            used = row < handle.psum_num_recv_tokens_per_scaleup_rank[-1]
        self.out, self.returned, event = buffer.combine(
            y.bfloat16().masked_fill(~used, torch.nan), handle, **options
        )
        event.current_stream_wait()

    def verify(self):
        me, handle, alignment = self.rank.index, self.handle, self.call.get("expert_alignment", 1)
        exact, expand = self.call.get("do_cpu_sync", True), self.call.get("do_expand")
        _, info, counts, _ = reference.dispatch(self.config, me, self.xs, self.all_ids)
        aligned = round_up(counts, alignment)
        assert handle.num_recv_tokens_per_expert_list == (aligned.tolist() if exact else [])
        ids, weights = torch.cat(self.all_ids), torch.cat(self.all_weights)
        served = ids // self.local == me
        sizes = torch.tensor([len(x) for x in self.xs])
        per_rank = torch.stack([part.sum() for part in served.any(1).split(sizes.tolist())])
        same_bits(handle.psum_num_recv_tokens_per_scaleup_rank, per_rank.cumsum(0).int())
        ends = aligned.cumsum(0)
        length = self.rank.size * self.call.get("num_max_tokens_per_rank", CAPACITY)
        if expand:
            source, token, k = info.long().T
            tokens = (sizes.cumsum(0) - sizes)[source] + token
            starts = ends - aligned
            ends = starts + counts
            used = torch.cat([torch.arange(*run) for run in zip(starts, ends, strict=True)])
            most = length * min(ids.shape[1], self.local) + self.local * (alignment - 1)
            length = int(aligned.sum()) if exact else round_up(most, alignment)
            assert self.local_ids is None
            fields = [(self.local_weights, weights[tokens, k], 0)]
        else:
            tokens = served.any(1).nonzero()[:, 0]
            used = torch.arange(len(tokens))
            length = len(tokens) if exact else length
            local_ids = torch.where(served, ids % self.local, -1)[tokens]
            fields = [(self.local_ids, local_ids, -1)]
            fields += [(self.local_weights, (weights * served)[tokens], 0)]
        same_bits(handle.psum_num_recv_tokens_per_expert, ends.int())
        for got, wanted, unused in fields:
            whole = wanted.new_full((length, *wanted.shape[1:]), unused)
            same_bits(got, whole.index_copy_(0, used, wanted))
        for index, part in enumerate(self.parts(self.rows)):
            sent = torch.cat([sent[index] for sent in self.sent])
            assert (part.dtype, part.shape) == (sent.dtype, (length, sent.shape[1]))
            if index and self.call.get("use_tma_aligned_col_major_sf"):
                assert length == 0 or part.stride() == (1, round_up(length, 4))
            else:
                assert part.is_contiguous()
            words = part.view(torch.int32).cpu()
            same_bits(words[used], sent.view(torch.int32)[tokens])
            if self.call.get("do_zero_padding"):
                assert not words.index_fill(0, used, 0).any()

        config = dataclasses.replace(self.config, combine="reduced")
        experts, homes = reference.destinations(config, self.rank.size, me, self.all_ids[me])
        rows = expert_outputs(self.values[me][:, None], experts)
        factors = torch.ones_like(self.all_weights[me]) if expand else self.all_weights[me]
        same_bits(self.out, reference.combine(config, rows, factors, homes))

    def run(self, buffer, **options):
        self.dispatch(buffer, **options)
        self.combine(buffer)
        self.verify()


@on_ranks(4)
@pytest.mark.parametrize("kind", ["bf16", "fp8", "ue8m0"])
def test_both_layouts(rank, kind):
    cases = [{}, {"experts": 5, "tokens": (8, 8, 8, 8)}, {"tokens": (0, 0, 0, 0)}]
    with open_buffer(rank) as buffer:
        for seed, (call, case) in enumerate(itertools.product(CALLS, cases)):
            ElasticBatch(rank, seed, kind, **case).run(buffer, **call)


@on_ranks(4)
@pytest.mark.parametrize("expand", [False, True])
def test_two_handles_with_events_totals_and_returned_weights(rank, expand):
    totals = torch.zeros(3, dtype=torch.int32, device=rank.device)
    with open_buffer(rank) as buffer:
        batches, wanted = [ElasticBatch(rank, seed) for seed in (0, 1)], 0
        for batch in batches:
            batch.dispatch(
                buffer, do_expand=expand, expert_alignment=4, async_with_compute_stream=True,
                previous_event=buffer.capture(), cumulative_local_expert_recv_stats=totals,
            )  # fmt: skip
            wanted += reference.dispatch(batch.config, rank.index, batch.xs, batch.all_ids)[2]
        for batch in batches:
            doubled = batch.local_weights * 2
            batch.combine(buffer, topk_weights=doubled, async_with_compute_stream=True)
            batch.verify()
            same_bits(batch.returned, (2 * batch.weights * (batch.ids >= 0)).cpu())
        same_bits(totals, wanted)


@on_ranks(4)
def test_nothing_compiles_after_the_first_batch(rank, tmp_path):
    with watch_compilers(rank, tmp_path) as made, open_buffer(rank) as buffer:
        ElasticBatch(rank, 0, "fp8", 1024, tokens=(0, 0, 0, 0)).run(buffer)
        shapes, kernels = warm = made()
        compilers = {kernel.relative_to(tmp_path).parts[0] for kernel in kernels}
        assert len(shapes) == 1
        assert compilers == ({"nvrtc", "triton"} if rank.device.type == "cuda" else set())
        for most, call in itertools.product((1, 3, 16, CAPACITY), CALLS):
            kind = "fp8" if most % 2 else "ue8m0"
            batch = ElasticBatch(rank, most, kind, 1024, tokens=(most, 1, 0, most))
            batch.ids = batch.ids.int() if call.get("do_expand") else batch.ids
            batch.run(buffer, **call | {"num_max_tokens_per_rank": most})
        assert made() == warm


@on_ranks(4, transports=["nvshmem"])
@pytest.mark.parametrize(("kind", "call"), [("bf16", VLLM), ("fp8", VLLM), ("fp8", DECODE)])
def test_a_graph_replays_with_new_counts(rank, kind, call):
    """Capture fails if any call waits for the device."""
    with open_buffer(rank) as buffer:
        old = ElasticBatch(rank, 0, kind)
        old.run(buffer, **call)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            with pytest.raises(InputError, match="only with do_cpu_sync=False"):
                old.dispatch(buffer)
            old.dispatch(buffer, **call)
            old.combine(buffer)
        for seed, experts in ((1, EXPERTS), (2, 6)):
            new = ElasticBatch(rank, seed, kind, experts=experts)
            inputs = ((*batch.given, batch.ids, batch.weights) for batch in (old, new))
            for target, source in zip(*inputs, strict=True):
                target.copy_(source)
            for name in ("call", "rows", "local_ids", "local_weights", "handle", "out"):
                setattr(new, name, getattr(old, name))
            graph.replay()
            new.verify()


@on_ranks(4, transports=["host"])
def test_refusals_leave_the_buffer_usable(rank):
    for options, message in [
        ({}, "num_max_tokens_per_rank must be an integer from 1"),
        ({"num_cpu_bytes": 1 << 21}, "does not support num_cpu_bytes"),
        ({"novelty": True}, "does not support novelty"),
    ]:
        with pytest.raises(ConfigError, match=message):
            ElasticBuffer(rank.control, **options)
    with open_buffer(rank, allow_multiple_reduction=False) as buffer, open_buffer(rank) as other:
        batch = ElasticBatch(rank, 0, tokens=(8, 8, 8, 8))
        for options, message in [
            ({"handle": object()}, "does not support handle"),
            ({"num_sms": 24}, "does not support num_sms"),
            ({"novelty": 1}, "does not support novelty"),
            ({"do_expand": True}, "do_expand with allow_multiple_reduction=False"),
            ({"do_zero_padding": True}, "needs do_expand"),
            ({"expert_alignment": 0}, "expert_alignment must be .* got 0"),
            ({"num_max_tokens_per_rank": 41}, "from 1 to 40, got 41"),
            ({"num_max_tokens_per_rank": 7}, "8 tokens, above num_max_tokens_per_rank=7"),
        ]:
            with pytest.raises(InputError, match=message):
                batch.dispatch(buffer, **options)
        fp8 = batch.x.to(torch.float8_e4m3fn)
        with pytest.raises(InputError, match="16 scales, above 4"):
            buffer.dispatch((fp8, torch.ones(8, 16)), batch.ids, num_experts=EXPERTS)
        with pytest.raises(InputError, match="does not support engram_write"):
            buffer.engram_write(batch.x)
        assert not hasattr(buffer, "pp_send")
        batch.dispatch(buffer, **VLLM)
        with pytest.raises(InputError, match="does not support bias"):
            batch.combine(buffer, bias=batch.x)
        with pytest.raises(InputError, match=r"shape \[rows, H\] = \[32, 512\], got \[8, 512\]"):
            buffer.combine(batch.x, batch.handle)
        with pytest.raises(InputError, match="must come from this ElasticBuffer's dispatch"):
            batch.combine(other)
        batch.combine(buffer)
        batch.verify()
        with pytest.raises(InputError, match="stale"):
            batch.combine(buffer)
    with pytest.raises(InputError, match="destroyed"):
        batch.dispatch(buffer)


@on_ranks(4, transports=["host"])
def test_check_reports_ranks_that_disagree_on_the_bound(rank):
    with open_buffer(rank) as buffer:
        batch = ElasticBatch(rank, 0, tokens=(2, 8, 8, 8))
        batch.dispatch(buffer, num_max_tokens_per_rank=len(batch.x))
        batch.combine(buffer)
        if rank.index == 0:
            with pytest.raises(InputError, match="beyond this rank's num_max_tokens_per_rank"):
                buffer.check()
