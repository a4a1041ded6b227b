"""Masks, shared ranks, placements, quantised dispatch and overlap."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from harness import EVERY, WINDOWS, on_ranks
from harness.rounds import (
    MODES,
    SMALL,
    Round,
    assert_same_bits,
    draw_batches,
    in_mode,
    play_rounds,
    uneven,
)

WITH_GLOO = (*WINDOWS, "gloo")
# Ranks of unequal size, one of them empty; expert 0 has three replicas and expert 9 has two.
PLACED = replace(
    SMALL, placement=[[9, 0, 3, 15, 4], [], [0, 1, 2, 5, 6, 7, 8, 9], [14, 13, 12, 11, 10, 0]]
)


@on_ranks(4, transports=EVERY)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("active", ["token", "pair"])
def test_padding_that_active_turns_off_may_hold_anything(rank, mode, active):
    config, layout = in_mode(SMALL, mode)
    batches = draw_batches(config, uneven(config, rank.size), active=active)
    for batch in batches:
        batch.weights[~batch.active] = torch.nan
        batch.ids[~batch.active] = 9999
        batch.x[1::5] = torch.nan
    with rank.exchange(config) as exchange:
        out = Round(rank, config, batches, layout).play(exchange).out
    assert not out[1::5].any()


@pytest.mark.parametrize("mode", MODES)
@on_ranks(8, transports=WITH_GLOO)
def test_shared_experts_on_their_own_ranks(rank, mode):
    config, layout = in_mode(replace(SMALL, shared_experts=2, shared_ranks=4), mode)
    with rank.exchange(config) as exchange:
        if rank.index < 4:
            assert list(exchange.local_experts) == [16 + rank.index // 2]
        for seed, active in enumerate([None, "token", "pair"]):
            # Half the ids are -1, so some tokens go to the shared ranks alone.
            Round.draw(rank, config, seed, layout, masked=0.5, active=active).play(exchange)


@on_ranks(4, transports=WITH_GLOO)
@pytest.mark.parametrize("mode", MODES)
def test_placement_with_replicas(rank, mode):
    play_rounds(rank, *in_mode(PLACED, mode), skew=1.0)


@on_ranks(4)
def test_exact_combine_does_not_depend_on_the_placement(rank):
    outs = []
    for config in (SMALL, PLACED):
        with rank.exchange(config) as exchange:
            outs.append(Round.draw(rank, config, skew=1.0).play(exchange).out)
    assert_same_bits("the result", *outs)


@on_ranks(4, transports=EVERY)
def test_expert_load_counts_the_pairs_sent(rank):
    with rank.exchange(PLACED) as exchange:
        for _ in range(2):
            expected = torch.zeros(16, dtype=torch.int64)
            for seed, layout in enumerate(["expert", "rank", "expert"]):
                played = Round.draw(rank, PLACED, seed, layout, masked=0.2, active="pair")
                experts, _ = played.play(exchange).destinations(rank.index)
                expected += experts[experts >= 0].bincount(minlength=16)
            assert exchange.expert_load.device == rank.device
            assert_same_bits("expert_load", exchange.expert_load, expected)
            exchange.expert_load.zero_()


@on_ranks(4, transports=EVERY)
@pytest.mark.parametrize("kind", ["fp8", "int8"])
@pytest.mark.parametrize("mode", ["exact", "rank"])
@pytest.mark.parametrize("prequantized", [False, True], ids=["fused", "passed_through"])
def test_quantised_dispatch(rank, kind, mode, prequantized):
    config = replace(SMALL, hidden=2880, quantize=kind)  # the last FP8 group is half full
    with rank.exchange(config) as exchange:
        for seed in range(2):
            batches = draw_batches(config, uneven(config, rank.size, seed), seed, masked=0.1)
            for batch in batches:
                batch.x[1:2] = 0.0
                batch.x[2:3, :128] = 0.0
                batch.x[3:4] *= 1e-20
                batch.x[4:5, ::97] *= 1e4
            played = Round(rank, config, batches, MODES[mode][1], prequantized=prequantized)
            assert played.play(exchange).out.isfinite().all()


@on_ranks(4, transports=EVERY)
@pytest.mark.parametrize("mode", MODES)
def test_sends_finish_before_any_peer_has_called(rank, mode):
    """Ranks take turns: each finishes its send while those after it have not begun theirs."""

    def in_turn(start):
        for turn in range(rank.size):
            if turn == rank.index:
                pending = start()
                rank.synchronize()
            rank.barrier()
        return pending

    config, layout = in_mode(SMALL, mode)
    with rank.exchange(config) as exchange:
        played = Round.draw(rank, config, 0, layout)
        pending = in_turn(lambda: played.start_dispatch(exchange))
        got = pending.wait()
        assert pending.wait() is got
        y = played.experts(got)
        played.out = in_turn(lambda: exchange.start_combine(y, got)).wait()
        exchange.check()
        played.verify()


@on_ranks(4, transports=EVERY)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("max_sms", [None, 3])
def test_two_exchanges_in_flight_on_two_streams(rank, mode, max_sms):
    config, layout = in_mode(SMALL, mode)
    on_gpu = rank.device.type == "cuda"
    streams = [torch.cuda.Stream() if on_gpu else None for _ in range(2)]

    def on_both(step, *arguments):
        results = []
        for stream, *values in zip(streams, *arguments, strict=True):
            with torch.cuda.stream(stream) if on_gpu else nullcontext():
                results.append(step(*values))
        return results

    def send_back(exchange, played, pending):
        got = pending.wait()
        return exchange.start_combine(played.experts(got), got, out=played.out)

    first, second = (rank.exchange(config, max_sms=max_sms) for _ in range(2))
    with first, second:
        pairs = [[Round.draw(rank, config, 2 * n + i, layout) for i in range(2)] for n in range(4)]
        rank.synchronize()
        for pair in pairs:
            pending = on_both(Round.start_dispatch, pair, (first, second))
            pending = on_both(send_back, (first, second), pair, pending)
            on_both(lambda call: call.wait(), pending)
        on_both(lambda exchange: exchange.check(), (first, second))
    for pair in pairs:
        for played in pair:
            played.verify()


@on_ranks(4)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("max_sms", [1, 3])
def test_any_limit_on_sms(rank, mode, max_sms):
    config, layout = in_mode(SMALL, mode)
    with rank.exchange(config, max_sms=max_sms) as exchange:
        for seed in range(3):
            Round.draw(rank, config, seed, layout).play(exchange)


@on_ranks(8, transports=("host", "symm_mem", "gloo"))
def test_two_groups_of_four_in_a_world_of_eight(rank):
    members = [[0, 2, 4, 6], [1, 3, 5, 7]]
    group, _ = dist.new_subgroups_by_enumeration(members)
    control, _ = dist.new_subgroups_by_enumeration(members, backend="gloo")
    member = replace(rank, index=rank.index // 2, size=4, group=group, control=control)
    with member.exchange(SMALL) as exchange:
        for seed in range(3 + rank.index % 2):  # the groups need not keep step
            Round.draw(member, SMALL, 10 * (rank.index % 2) + seed).play(exchange)


@on_ranks(4, transports=WITH_GLOO)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("active", [None, "token", "pair"])
def test_local_shared_experts_join_the_sum(rank, mode, active):
    config, layout = in_mode(SMALL, mode)
    played = Round.draw(rank, config, 0, layout, masked=0.7, active=active)
    shared = torch.randn(2, *played.out.shape).to(config.dtype)
    off = torch.zeros(len(played.out), dtype=torch.bool)
    if active:
        mask = played.batches[rank.index].active
        off = ~(mask if active == "token" else mask.any(1))
    given = shared.masked_fill(off[:, None], torch.nan).to(rank.device)
    with rank.exchange(config) as exchange:
        got = played.dispatch(exchange)
        exchange.combine(played.experts(got), got, out=played.out, shared=given)
        exchange.check()
    expected = played.expected_out(shared=shared.masked_fill(off[:, None], 0.0))
    assert_same_bits("the result", played.out, expected)
