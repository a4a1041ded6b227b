"""Faults that exchanges are known for: idle and slow ranks, stale slots, odd and huge sizes."""

import random
import time
from dataclasses import replace

import pytest
import torch
from harness import EVERY, on_ranks
from harness.rounds import (
    LARGE,
    MODES,
    SMALL,
    Round,
    assert_same_bits,
    draw_batches,
    in_mode,
    play_rounds,
    poison,
    poison_window,
)

import epmoe
from epmoe.exchange.window.host import available_memory


def dawdle(rank, seconds):
    if rank.device.type == "cuda":
        torch.cuda._sleep(int(seconds * 1e9))
    else:
        time.sleep(seconds)


@on_ranks(4, transports=EVERY)
@pytest.mark.parametrize("mode", MODES)
def test_idle_ranks(rank, mode):
    config, layout = in_mode(SMALL, mode)
    with rank.exchange(config) as exchange:
        for seed, tokens in enumerate([[0, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0], [16, 0, 0, 0]]):
            Round.draw(rank, config, seed, layout, tokens).play(exchange)


@on_ranks(4)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("slow", [0, 3], ids=["the_receiver", "a_sender"])
def test_ranks_that_receive_nothing_run_ahead(rank, mode, slow):
    config, layout = in_mode(SMALL, mode)
    rounds = []
    for seed in range(12):
        batches = draw_batches(config, [16] * rank.size, seed)
        for batch in batches:
            batch.ids[:] = torch.tensor([0, -1, -1, -1])
        rounds.append(Round(rank, config, batches, layout))
    with rank.exchange(config) as exchange:
        for played in rounds:
            dawdle(rank, 0.005 * (rank.index == slow))
            played.queue(exchange)
        exchange.check()
    for played in rounds:
        played.verify()


@on_ranks(4, transports=("host", "nvshmem", "gloo"))
@pytest.mark.parametrize("mode", MODES)
def test_slow_reader_sees_every_round_whole(rank, mode):
    """It is slow before each read. Some dispatches are never combined, up to three in a row."""
    config, layout = in_mode(SMALL, mode)
    combined = [mark == "c" for mark in "cc-c--c---cc"]
    rounds = [Round.draw(rank, config, seed, layout) for seed in range(len(combined))]
    delay = 0.01 * (rank.index == 1)
    with rank.exchange(config) as exchange:
        for played, combines in zip(rounds, combined, strict=True):
            pending = played.start_dispatch(exchange)
            dawdle(rank, delay)
            got = pending.wait()
            dawdle(rank, delay)
            y = played.experts(got)
            if combines:
                pending = exchange.start_combine(y, got, out=played.out)
                dawdle(rank, delay)
                pending.wait()
        exchange.check()
    for played, combines in zip(rounds, combined, strict=True):
        played.verify() if combines else played.verify_dispatch()


@on_ranks(4)
def test_random_delays_and_layouts_change_no_bit(rank):
    delays, layouts = random.Random(rank.index), random.Random(0)
    rounds = [
        Round.draw(rank, SMALL, n % 2, layouts.choice(["expert", "rank"]), skew=1.0)
        for n in range(16)
    ]
    with rank.exchange(SMALL) as exchange:
        for played in rounds:
            dawdle(rank, delays.choice([0, 0, 0.001, 0.005]))
            got = played.dispatch(exchange)
            dawdle(rank, delays.choice([0, 0, 0.001, 0.005]))
            played.combine(exchange, got)
        exchange.check()
    for played in rounds:
        played.verify()


@on_ranks(4, transports=EVERY)
@pytest.mark.parametrize("combine", ["exact", "reduced"])
def test_masked_pair_never_reads_the_last_expert(rank, combine):
    config = replace(SMALL, combine=combine)
    x = draw_batches(config, [2], rank.index)[0].x.to(rank.device)
    ids = torch.tensor([[-1, 0, -1, -1], [-1] * 4], dtype=torch.int32, device=rank.device)
    weights = torch.where(ids < 0, torch.nan, 1.0)
    with rank.exchange(config) as exchange:
        poison_window(rank, exchange)
        got = exchange.dispatch(x, ids, weights)
        y = got.expand_x if rank.index == 0 else poison(got.expand_x)
        out = exchange.combine(y, got, out=poison(torch.empty_like(x)))
        exchange.check()
    assert_same_bits("the result", out, torch.stack([x[0], torch.zeros_like(x[1])]))


@on_ranks(4, transports=EVERY)
@pytest.mark.parametrize("mode", MODES)
def test_stale_slots_leave_no_trace(rank, mode):
    config, layout = in_mode(SMALL, mode)
    with rank.exchange(config) as exchange:
        for seed, count in enumerate([1, 16, 1, 16, 1]):
            if seed in (0, 4):
                poison_window(rank, exchange)
            played = Round.draw(rank, config, seed, layout, [count] * rank.size, masked=0.3)
            assert played.play(exchange).out.isfinite().all()


@on_ranks(4)
@pytest.mark.parametrize("mode", MODES)
def test_batches_that_grow_and_shrink(rank, mode):
    """The number of blocks that send and signal follows T, so old flags lie beside new ones."""
    config, layout = in_mode(LARGE, mode)
    counts = [512, 1, 0, 300, 37]
    rounds = [
        Round.draw(rank, config, n, layout, [counts[(n + r) % 5] for r in range(rank.size)])
        for n in range(5)
    ]
    with rank.exchange(config) as exchange:
        for n, played in enumerate(rounds):
            dawdle(rank, 0.002 * (n % rank.size == rank.index))
            played.queue(exchange)
        exchange.check()
    for played in rounds:
        played.verify()


@on_ranks(4)
@pytest.mark.parametrize(
    ("hidden", "top_k", "experts", "mode"),
    [
        (1024, 1, 8, "exact"),
        (2880, 6, 60, "rank"),
        (3584, 16, 160, "reduced"),
        (1024, 22, 384, "exact"),
        (2880, 22, 512, "reduced"),
        (8, 32, 1024, "exact"),
    ],
)
def test_odd_sizes(rank, hidden, top_k, experts, mode):
    config = replace(SMALL, hidden=hidden, top_k=top_k, num_experts=experts, max_tokens=5)
    play_rounds(rank, *in_mode(config, mode), rounds=2)


@on_ranks(4)
def test_one_way_traffic_for_thousands_of_rounds(rank):
    """A missing fence shows here: one busy sender, and receivers with nothing else to do."""
    config = replace(SMALL, num_experts=4, top_k=2, hidden=32, max_tokens=1024)
    base = draw_batches(config, [1024])[0].x.to(rank.device)
    ids = torch.tensor([0, 1] if rank.index == 0 else [-1, -1], dtype=torch.int32)
    ids = ids.repeat(1024, 1).to(rank.device)
    weights = torch.full((1024, 2), 0.5, device=rank.device)
    wrong = torch.zeros((), dtype=torch.int64, device=rank.device)
    with rank.exchange(config) as exchange:
        for number in range(2000):
            x = base + number % 61
            got = exchange.dispatch(x, ids, weights)
            if rank.index < 2:
                wrong += (got.expand_x[:1024] != x).sum()
            out = exchange.combine(got.expand_x, got)
            wrong += (out != (x if rank.index == 0 else 0)).sum()
        exchange.check()
    assert int(wrong) == 0


def move_rows_beyond_32_bits(rank):
    config = replace(SMALL, num_experts=32, top_k=32, hidden=8192, max_tokens=8200)
    tokens, device = config.max_tokens, rank.device
    assert tokens * config.top_k * config.hidden > 2**31
    x = torch.randn(tokens, config.hidden, dtype=config.dtype, device=device)
    ids = torch.arange(32, dtype=torch.int32, device=device).repeat(tokens, 1)
    weights = torch.full(ids.shape, 1 / 32, device=device)
    # A CPU combines the last tokens only: their slots are the ones that lie beyond.
    first = 0 if device.type == "cuda" else tokens - 16
    with rank.exchange(config) as exchange:
        got = exchange.dispatch(x, ids, weights)
        assert got.assist_info[-1].tolist() == [0, tokens - 1, 31]
        assert torch.equal(got.expand_x[-tokens:], x)
        got = exchange.dispatch(x, ids, weights, active=torch.arange(tokens).to(device) >= first)
        got.expand_x[int(got.recv_count) - 1] *= -32  # the last token: (31 - 32) / 32 of it
        out = exchange.combine(got.expand_x, got)
        exchange.check()
    assert torch.equal(out[first:-1], x[first:-1]) and torch.equal(out[-1], -x[-1] / 32)


def test_offsets_beyond_32_bits(ranks, device):
    if device.type == "cpu" and available_memory() < 11 * 2**30:
        pytest.skip("needs 11 GiB of memory")
    ranks.run(move_rows_beyond_32_bits, world=1, device=device, timeout=300)


@on_ranks(4, transports=("host", "nvshmem", "symm_mem"))
def test_window_size_is_as_predicted(rank):
    predicted = epmoe.window_bytes(SMALL, rank.size)
    with rank.exchange(SMALL) as exchange:
        regions = exchange._backend.regions.values()
        assert {region.untyped_storage().nbytes() for region in regions} == {predicted}
