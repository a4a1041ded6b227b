"""Seeded draws of everything at once, against the reference."""

import random

import pytest
import torch
from harness.decorator import marks_for
from harness.rounds import Round, draw_batches, poison_window

from epmoe import MoEConfig

# A draw costs a GPU a compilation, so it gets fewer.
DRAWS = {"host": range(40), "gloo": range(40, 55), "symm_mem": range(8)}


def draw_config(draw, world):
    shared_experts, shared_ranks = draw.choice([(0, 0), (0, 0), (1, 1), (1, 2), (2, 2)])
    if shared_ranks >= world:
        shared_ranks = 0
    experts = draw.choice([1, 3, 8, 13, 33, 70])
    placement = None
    if draw.random() < 0.4:
        placement = [[] for _ in range(world - shared_ranks)]
        for expert in draw.sample(range(experts), experts):
            for held in draw.sample(placement, min(len(placement), draw.choice([1, 1, 2, 3]))):
                held.append(expert)
    quantize = draw.choice([None, None, None, "fp8", "int8"])
    return MoEConfig(
        num_experts=experts,
        top_k=draw.randint(1, min(experts, 12)),
        hidden=draw.randint(1, 40) * (16 if quantize else 8),
        max_tokens=draw.choice([1, 2, 7, 33, 70]),
        dtype=draw.choice([torch.bfloat16, torch.float16, torch.float32]),
        combine=draw.choice(["exact", "reduced"]),
        shared_experts=shared_experts,
        shared_ranks=shared_ranks,
        quantize=quantize,
        placement=placement,
    )


def play_draw(rank, config, seed):
    draw = random.Random(seed)
    with rank.exchange(config) as exchange:
        poison_window(rank, exchange)
        for _ in range(4):
            top = config.max_tokens
            batches = draw_batches(
                config,
                [draw.choice([0, top, draw.randint(0, top)]) for _ in range(rank.size)],
                draw.getrandbits(32),
                skew=draw.choice([0.0, 1.0, 4.0]),
                masked=draw.choice([0.0, 0.3, 0.9]),
                active=draw.choice([None, "token", "pair"]),
            )
            played = Round(rank, config, batches, draw.choice(["expert", "expert", "rank"]))
            if draw.random() < 0.25:
                played.experts(played.dispatch(exchange))
                played.verify_dispatch()
            else:
                played.play(exchange)
        exchange.check()


@pytest.mark.parametrize(
    ("transport", "seed"),
    [pytest.param(name, seed, marks=marks_for(name)) for name in DRAWS for seed in DRAWS[name]],
)
def test_drawn_exchange_matches_the_reference(ranks, transport, seed):
    draw, world = random.Random(seed), seed % 8 + 1
    config = draw_config(draw, world)
    print(f"{world} ranks, {config}")
    ranks.run(play_draw, config, seed, world=world, transport=transport)
