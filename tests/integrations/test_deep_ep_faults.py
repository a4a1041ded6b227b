"""DeepEP's API with ids that repeat, NumPy's numbers, and a peer that stops calling."""

import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness import on_ranks

from epmoe import ConfigError, InputError, PeerError, reference
from epmoe.integrations.deep_ep import Buffer, ElasticBuffer, buffer
from integrations import test_deep_ep_elastic as elastic
from integrations.test_deep_ep import EXPERTS, ROOM, Batch, open_buffer


def repeating(batch):
    """Five pairs of each token on rank 0, which has three experts. Returns the merged routing."""
    ids, merged = torch.tensor([0, 0, 2, 0, 1]), torch.tensor([0, -1, 2, -1, 1])
    batch.ids = ids.repeat(len(batch.x), 1).to(batch.x.device)
    batch.weights = (torch.arange(1, 6) / 8).repeat(len(batch.x), 1).to(batch.x.device)
    batch.all_ids = [merged.repeat(len(x), 1) for x in batch.xs]
    sums = torch.tensor([1 + 2 + 4, 0, 3, 0, 5]) / 8
    batch.all_weights = [sums.repeat(len(x), 1) for x in batch.xs]
    return batch


@on_ranks(4)
def test_repeated_ids_lose_no_pair(rank):
    with open_buffer(rank) as ours:
        batch = repeating(Batch(rank, 0))
        batch.rows, batch.local_ids, batch.local_weights, _, batch.handle, _ = ours.dispatch(
            batch.x,
            topk_idx=batch.ids,
            topk_weights=batch.weights,
            num_tokens_per_expert=ours.get_dispatch_layout(batch.ids, EXPERTS)[2],
        )
        batch.combine(ours)
        for step in (batch.send, batch.send_back):
            step(ours)
            batch.wait()
        batch.verify_low_latency()
    with elastic.open_buffer(rank) as ours:
        for call in (elastic.VLLM, elastic.DECODE):
            repeating(elastic.ElasticBatch(rank, 0)).run(ours, **call)


@on_ranks(4)
def test_the_tokens_that_overfill_an_expert_are_nan(rank):
    with open_buffer(rank) as ours:
        batch = Batch(rank, 0, top_k=2, tokens=(8, 8, 8, 8))
        batch.ids.zero_()
        for step in (batch.send, batch.send_back):
            step(ours)
            batch.wait()
        if rank.index < 2:  # their rows come first, and fit
            batch.all_ids[rank.index].zero_()
            batch.verify_out("exact")
        else:
            assert batch.out.isnan().all()
        if rank.index == 0:
            assert batch.counts.tolist() == [32, 0, 0]
            with pytest.raises(InputError, match="64 rows and has room for 32"):
                ours.check()


@on_ranks(4, transports=["host"])
def test_numpy_integers_serve_as_counts(rank):
    """Four times a room of 100 overflows an int8."""
    experts, room, alignment = np.int8(EXPERTS), np.int8(100), np.int8(100)
    batch = Batch(rank, 0)
    wanted = reference.dispatch(batch.config, rank.index, batch.xs, batch.all_ids)[2].tolist()
    aligned = [elastic.round_up(count, 100) for count in wanted]
    x, routing = batch.x, {"topk_idx": batch.ids, "topk_weights": batch.weights}
    with open_buffer(rank) as ours:
        rows, counts, *_ = ours.low_latency_dispatch(x, batch.ids, room, experts, use_fp8=False)
        assert rows.shape[:2] == (3, 400) and counts.tolist() == wanted
        layout = {"num_tokens_per_expert": ours.get_dispatch_layout(batch.ids, experts)[2]}
        assert ours.dispatch(x, **routing, **layout, expert_alignment=alignment)[3] == aligned
    ours = ElasticBuffer(rank.control, num_max_tokens_per_rank=room, num_gpu_timeout_secs=room)
    sizes = {"num_experts": experts, "num_max_tokens_per_rank": room, "expert_alignment": alignment}
    handle = ours.dispatch(x, **routing, **sizes, do_expand=True)[3]
    assert handle.num_recv_tokens_per_expert_list == aligned
    rank.barrier()
    ours.destroy()
    with pytest.raises(ConfigError, match="timeout must be .* got 0"):
        ElasticBuffer(rank.control, num_max_tokens_per_rank=room, num_gpu_timeout_secs=0)


@on_ranks(4, transports=["host"])
def test_a_call_that_one_rank_gets_wrong_can_be_made_again(rank):
    batch = elastic.ElasticBatch(rank, 0)
    x, ids, weights = batch.x, batch.ids, batch.weights

    def refused(message, call, *arguments, **options):
        if rank.index == 0:
            with pytest.raises(InputError, match=message):
                call(*arguments, **options)

    with open_buffer(rank) as ours:
        refused("topk_idx must have shape", ours.low_latency_dispatch, x, ids[:1], ROOM, EXPERTS)
        refused("x must be", ours.low_latency_dispatch, x.char(), ids, ROOM, EXPERTS, use_fp8=True)
        batch.send(ours, hooked=False)
        for wrong in (weights[:1], weights.double(), None):
            refused("weights", ours.low_latency_combine, batch.rows, ids, wrong, batch.handle)
        batch.send_back(ours, hooked=False)
        batch.verify_low_latency()
    with elastic.open_buffer(rank) as ours:
        routing = {"topk_idx": ids, "topk_weights": weights, "num_experts": EXPERTS}
        refused("x must be a tensor", ours.dispatch, (x,), **routing)
        refused("must be an event", ours.dispatch, x, **routing, previous_event_before_epilogue=1)
        batch.run(ours)


@on_ranks(2, transports=["host"], fresh=True)
def test_waits_on_the_group_have_a_deadline(rank):
    """Rank 1 lives on, but skips a normal dispatch, and the weights of an elastic combine."""
    x, ids = torch.ones(1, 16), torch.zeros(1, 1, dtype=torch.int64)
    routing = {"topk_idx": ids, "topk_weights": torch.ones(1, 1)}
    buffer._TIMEOUT = 0.5
    normal = Buffer(dist.new_group())
    v2 = ElasticBuffer(dist.new_group(), num_max_tokens_per_rank=1, num_gpu_timeout_secs=1)
    rank.barrier()
    rows, _, weights, handle, _ = v2.dispatch(x, **routing, num_experts=2)
    if rank.index == 1:
        v2.combine(rows, handle)
    else:
        for call, ours in (
            (lambda: v2.combine(rows, handle, weights), v2),
            (lambda: normal.dispatch(x, **routing, num_tokens_per_expert=torch.ones(2)), normal),
        ):
            start = time.monotonic()
            for failing in (call, ours.check):
                with pytest.raises(PeerError, match="all-reduce"):
                    failing()
            assert time.monotonic() - start < 3
    rank.barrier()
