import random
from dataclasses import replace

import pytest
import torch
from harness import on_ranks
from harness.rounds import SMALL, draw_batches

from epmoe import ConfigError, InputError
from epmoe.planner import plan_placement


def rank_loads(load, placement):
    copies = [sum(expert in held for held in placement) for expert in range(len(load))]
    return [sum(load[e] / copies[e] for e in held) for held in placement]


@on_ranks(8)
def test_zipf_load_is_balanced_through_a_real_dispatch(rank):
    config = replace(SMALL, num_experts=256, top_k=8, hidden=8, max_tokens=4096)

    def busiest_over_mean(exchange, seed):
        batch = draw_batches(config, [4096], 8 * seed + rank.index, skew=1.0)[0].to(rank.device)
        got = exchange.dispatch(batch.x, batch.ids)
        counts = rank.gather(int(got.recv_count))
        assert sum(counts) == 8 * 4096 * 8
        return max(counts) / (sum(counts) / 8)

    with rank.exchange(config) as exchange:
        assert busiest_over_mean(exchange, 0) > 3
        load = sum(rank.gather(exchange.expert_load.cpu())).to(rank.device)
    placement = plan_placement(load, 8, spare_slots=32)
    assert [len(held) for held in placement] == [36] * 8
    with rank.exchange(replace(config, placement=placement)) as exchange:
        ratio = busiest_over_mean(exchange, 1)
    assert ratio <= 1.05, ratio
    if rank.index == 0:
        print(f"busiest rank over the mean: {ratio:.4f}")


@pytest.mark.parametrize("seed", range(30))
def test_any_load_gives_a_valid_placement(seed):
    draw = random.Random(seed)
    experts, ranks = draw.choice([1, 2, 7, 60, 160]), draw.randint(1, 12)
    spare = draw.choice([0, 1, experts // 2, experts * ranks]) if ranks > 1 else 0
    spare = min(spare, experts * (ranks - 1))
    load = [draw.choice([0, 1, draw.paretovariate(0.5)]) * (seed % 5) for _ in range(experts)]
    placement = plan_placement(load, ranks, spare_slots=spare)
    replace(SMALL, num_experts=experts, top_k=1, placement=placement)  # each expert, none twice
    sizes = [len(held) for held in placement]
    assert (len(sizes), sum(sizes)) == (ranks, experts + spare) and max(sizes) - min(sizes) <= 1
    assert placement == plan_placement(
        torch.tensor(load, dtype=torch.float64), ranks, spare_slots=spare
    )


def test_finds_an_even_split():
    load = [9, 8, 7, 6, 5, 4, 3, 2]
    assert rank_loads(load, plan_placement(load, 2)) == [22, 22]


def test_one_hot_expert_gets_a_copy_on_every_rank():
    assert all(5 in held for held in plan_placement([1] * 5 + [1000, 1, 1], 4, spare_slots=4))


@pytest.mark.parametrize(
    ("load", "message"),
    [
        ([], r"shape \[E\]"),
        ([[1, 2]], r"\[1, 2\]"),
        ([1, -3], r"load\[1\].*-3"),
        ([float("nan")], r"load\[0\].*nan"),
        (["many"], "a number for each expert"),
    ],
)
def test_bad_load_is_refused(load, message):
    with pytest.raises(InputError, match=message):
        plan_placement(load, 2)


def test_bad_sizes_are_refused():
    with pytest.raises(ConfigError, match="ranks.*got 0"):
        plan_placement([1, 2], 0)
    with pytest.raises(ConfigError, match="spare_slots.*0 to 2, got 3"):
        plan_placement([1, 2], 2, spare_slots=3)
