"""Dispatch and combine equal the reference to the bit, over shapes, dtypes and world sizes."""

from dataclasses import replace

import pytest
import torch
from harness import EVERY, WINDOWS, on_ranks
from harness.rounds import (
    MODES,
    SMALL,
    Round,
    assert_same_bits,
    draw_batches,
    in_mode,
    play_rounds,
)

from epmoe import MoEConfig

DEFAULT = MoEConfig(num_experts=160, top_k=8, hidden=5120, max_tokens=8, dtype=torch.bfloat16)
DEEPSEEK = MoEConfig(num_experts=256, top_k=8, hidden=7168, max_tokens=128, dtype=torch.bfloat16)


@on_ranks(4, transports=(*EVERY, "symm_mem", "nvshmem_from_nccl"))
@pytest.mark.parametrize("mode", MODES)
def test_every_transport_gives_the_same_bits(rank, mode):
    play_rounds(rank, *in_mode(SMALL, mode), rounds=5, masked=0.2)


@on_ranks(4, 8)
@pytest.mark.parametrize("mode", MODES)
def test_default_shape(rank, mode):
    play_rounds(rank, *in_mode(DEFAULT, mode), rounds=2)


@on_ranks(4, 8)
def test_deepseek_shape(rank):
    with rank.exchange(DEEPSEEK) as exchange:
        played = Round.draw(rank, DEEPSEEK, tokens=[128] * rank.size)
        got = played.dispatch(exchange)
        played.experts_in_place(got)
        exchange.combine(got.expand_x, got, out=played.out)
        exchange.check()
        played.verify()


@on_ranks(1, 2, 3, 5, 6, 7, transports=("host", "symm_mem", "gloo"))
def test_any_world_size(rank):
    """Sixteen experts do not divide among most of these, and the ranks are a subgroup."""
    with rank.exchange(SMALL) as exchange:
        for seed, layout in enumerate(["expert", "rank", "expert", "expert"]):
            Round.draw(rank, SMALL, seed, layout, masked=0.1).play(exchange)


@on_ranks(4)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_dtypes(rank, dtype, mode):
    play_rounds(rank, *in_mode(replace(SMALL, dtype=dtype), mode), rounds=2)


@on_ranks(4, transports=(*WINDOWS, "gloo"))
@pytest.mark.parametrize("mode", MODES)
def test_ranks_without_experts(rank, mode):
    config = replace(SMALL, num_experts=2, top_k=2, hidden=8)
    play_rounds(rank, *in_mode(config, mode), rounds=2)


@on_ranks(4)
def test_int64_ids_and_strided_inputs(rank):
    with rank.exchange(SMALL) as exchange:
        played = Round.draw(rank, SMALL, masked=0.2)
        mine = played.mine
        mine.x = torch.cat([mine.x[:, :1], mine.x], 1)[:, 1:]  # neither contiguous nor aligned
        mine.ids = mine.ids.long().t().contiguous().t()
        mine.weights = mine.weights.t().contiguous().t()
        played.play(exchange)


@on_ranks(4, transports=EVERY)
@pytest.mark.parametrize("also_at_dispatch", [False, True])
def test_weights_given_to_combine(rank, also_at_dispatch):
    with rank.exchange(SMALL) as exchange:
        played = Round.draw(rank, SMALL)
        mine = played.mine
        got = exchange.dispatch(mine.x, mine.ids, mine.weights + 1 if also_at_dispatch else None)
        played.out = exchange.combine(played.experts(got), got, mine.weights)
        exchange.check()
        played.verify()


@on_ranks(4, transports=EVERY)
@pytest.mark.parametrize("mode", MODES)
def test_inputs_may_be_reused_once_dispatch_has_returned(rank, mode):
    config, layout = in_mode(SMALL, mode)
    with rank.exchange(config) as exchange:
        batches = draw_batches(config, [16] * rank.size, active="pair")
        played = Round(rank, config, batches, layout)
        x, ids, weights, active = (tensor.clone() for tensor in vars(played.mine).values())
        got = exchange.dispatch(x, ids, weights, active=active, layout=layout)
        for tensor in (x, ids, weights, active):
            tensor.zero_()
        played.combine(exchange, got)
        exchange.check()
        played.verify()


@on_ranks(4, transports=EVERY)
def test_results_belong_to_the_caller(rank):
    with rank.exchange(SMALL) as exchange:
        rounds = [Round.draw(rank, SMALL, seed, tokens=[16] * rank.size) for seed in range(3)]
        for played in rounds:
            got = played.dispatch(exchange)
            played.out = exchange.combine(played.experts(got), got)
        exchange.check()
    for played in rounds:
        played.verify()


@on_ranks(4, transports=EVERY)
def test_rank_layout_takes_rows_written_into_the_window(rank):
    with rank.exchange(SMALL) as exchange:
        for seed in range(3):
            played = Round.draw(rank, SMALL, seed, "rank")
            got = played.dispatch(exchange)
            got.y.copy_(played.experts(got))
            exchange.combine(got.y, got, out=played.out)
            exchange.check()
            played.verify()


@on_ranks(4, transports=EVERY)
@pytest.mark.parametrize("mode", MODES)
def test_repeated_ids_are_served_as_separate_pairs(rank, mode):
    config, layout = in_mode(SMALL, mode)
    batches = draw_batches(config, [16] * rank.size)
    for batch in batches:
        batch.ids[::2, 2] = batch.ids[::2, 0]
        batch.ids[1::4] = 5
    with rank.exchange(config) as exchange:
        Round(rank, config, batches, layout).play(exchange)


@on_ranks(4)
def test_exact_sum_keeps_its_order_and_subnormals(rank):
    """Any other order of the terms, a fused multiply-add or a flush to zero changes these bits."""
    config = replace(SMALL, dtype=torch.float32)
    batches = draw_batches(config, [16] * rank.size)
    for batch in batches:
        batch.weights *= torch.tensor([1e4, 1.0, -1e4, 1e-3])
        batch.x[0] *= 1e-42
        batch.x[1] = -0.0
    with rank.exchange(config) as exchange:
        out = Round(rank, config, batches).play(exchange).out.cpu()
    assert 0 < out[0].abs().median() < torch.finfo(torch.float32).tiny
    assert_same_bits("a sum of negative zeros", out[1], torch.zeros(config.hidden))


@on_ranks(4, transports=("host", "gloo", "nvshmem"))
def test_works_in_any_autograd_mode(rank):
    with torch.inference_mode():
        exchange = rank.exchange(SMALL)
        Round.draw(rank, SMALL).play(exchange)
    with exchange:
        played = Round.draw(rank, SMALL, 1)
        x, weights = (t.clone().requires_grad_() for t in (played.mine.x, played.mine.weights))
        got = exchange.dispatch(x, played.mine.ids, weights)
        played.out = exchange.combine(got.expand_x, got)
        assert not got.expand_x.requires_grad and not played.out.requires_grad
        exchange.check()


@on_ranks(4, transports=EVERY)
@pytest.mark.parametrize("mode", MODES)
def test_ignores_the_default_device_and_dtype(rank, mode):
    config, layout = in_mode(SMALL, mode)
    played = Round.draw(rank, config, 0, layout, active="pair")
    torch.set_default_device("cuda" if rank.device.type == "cuda" else "meta")
    torch.set_default_dtype(torch.float16)
    try:
        with rank.exchange(config) as exchange:
            got = played.dispatch(exchange)
            played.out = exchange.combine(played.experts(got), got)
            exchange.check()
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)
    played.verify()
