import itertools
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from harness import on_ranks
from harness.rounds import SMALL, draw_batches
from safetensors.torch import load_file

from epmoe import ConfigError, InputError
from epmoe.planner import plan_placement


def rank_loads(load, placement):
    copies = Counter(expert for held in placement for expert in held)
    return [sum(load[e] / copies[e] for e in held) for held in placement]


def peak(load, placement):
    return max(rank_loads(load, placement))


def zipf(experts, skew, seed):
    load = [(place + 1) ** -skew for place in range(experts)]
    random.Random(seed).shuffle(load)
    return load


def noisy(load, sigma, seed):
    draw = random.Random(seed)
    return [value * draw.lognormvariate(0, sigma) for value in load]


def trace_loads():
    ids = load_file(Path(__file__).parents[1] / "configs/trace/granite.safetensors")["ids"]
    return [layer.flatten().bincount(minlength=32).tolist() for layer in ids]


def moves(old, new):
    return sum(len(set(after) - set(before)) for before, after in zip(old, new, strict=True))


def replan(load, current, spare):
    """The plan from `current`, checked for all that every such plan promises."""
    ranks, given = len(current), [list(held) for held in current]
    plan = plan_placement(load, ranks, spare_slots=spare, current=given)
    assert given == [list(held) for held in current]
    replace(SMALL, num_experts=len(load), top_k=1, placement=plan)  # each expert, none twice
    sizes = [len(held) for held in plan]
    assert (len(sizes), sum(sizes)) == (ranks, len(load) + spare) and max(sizes) - min(sizes) <= 1
    assert peak(load, plan) <= 1.02 * peak(load, plan_placement(load, ranks, spare_slots=spare))
    for before, after in zip(current, plan, strict=True):
        assert all(after[slot] == e for slot, e in enumerate(before[: len(after)]) if e in after)
    return plan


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
    few = plan_placement(load[:64], 32, spare_slots=32)  # few slots on a rank: it takes restarts
    plans = [placement, few, plan_placement(load.flip(0), 8, spare_slots=32, current=placement)]
    assert all(theirs == plans for theirs in rank.gather(plans))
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


def greedy_peak(load, ranks, spare):
    """The published method of EPLB, which may put two replicas of an expert on one rank."""
    copies = [1] * len(load)
    for _ in range(spare):
        copies[max(range(len(load)), key=lambda e: load[e] / copies[e])] += 1
    bins = [[] for _ in range(ranks)]
    shares = [load[e] / n for e, n in enumerate(copies) for _ in range(n)]
    for share in sorted(shares, reverse=True):
        min((b for b in bins if len(b) < len(shares) // ranks), key=sum).append(share)
    return max(map(sum, bins))


@pytest.mark.parametrize(
    ("experts", "ranks", "spare"),
    [(16, 4, 8), (32, 8, 0), (32, 8, 8), (32, 8, 16), (64, 8, 8), (256, 8, 32), (256, 64, 64)],
)
def test_no_worse_than_greedy_packing(experts, ranks, spare):
    loads = [noisy(zipf(experts, skew, 0), 0.02, 0) for skew in (0.5, 0.8, 1, 1.2, 1.5)]
    for load in loads + (trace_loads() if experts == 32 else []):
        plan = plan_placement(load, ranks, spare_slots=spare)
        assert peak(load, plan) <= greedy_peak(load, ranks, spare) * (1 + 1e-6)


@pytest.mark.parametrize(
    ("experts", "ranks", "spare"), [(32, 8, 8), (256, 8, 0), (256, 8, 32), (1024, 64, 64)]
)
def test_noise_moves_few_experts(experts, ranks, spare):
    loads = trace_loads() if experts == 32 else [zipf(experts, s, 0) for s in (0.5, 1, 1.2)]
    for seed, load in enumerate(loads):
        current = plan_placement(load, ranks, spare_slots=spare)
        assert replan(load, current, spare) == current
        plan = replan(noisy(load, 0.01, seed), current, spare)
        assert moves(current, plan) <= 0.05 * (experts + spare)


@pytest.mark.parametrize("seed", range(3))
def test_an_unrelated_load_moves_under_a_tenth_of_the_slots(seed):
    current = plan_placement(zipf(256, 1, seed), 8, spare_slots=32)
    assert 0 < moves(current, replan(zipf(256, 1, seed + 10), current, 32)) < 288 / 10


def test_one_swap_is_made_where_one_is_enough():
    current = [[0, 1, 2], [5, 4, 3], [8, 6, 7]]
    assert moves(current, replan([9, 5, 1, 3, 5, 1, 6, 5, 1], current, 0)) == 2


def test_a_replica_passes_to_the_expert_that_became_hot():
    assert replan([1, 2, 8, 2, 1], [[1, 0, 2], [3, 0, 4]], 1) == [[1, 0, 2], [3, 2, 4]]


def test_empty_spare_slots_are_filled_in_place():
    assert replan([8, 1, 1, 8], [[1, 0], [2, 3]], 2) == [[1, 0, 3], [2, 3, 0]]


def test_no_load_moves_nothing():
    current = [[3, 0], [3, 1], [3, 2]]
    assert replan([0] * 4, current, 2) == current


@pytest.mark.parametrize("seed", range(150))
def test_any_current_that_fits_gives_a_valid_plan(seed):
    draw = random.Random(seed)
    experts, ranks = draw.choice([1, 2, 7, 12, 60]), draw.randint(1, 9)
    spare = min(draw.choice([0, 1, ranks, experts, experts * ranks]), experts * (ranks - 1))
    width = -(-(experts + spare) // ranks)
    current = [[] for _ in range(ranks)]
    replicas = draw.choices(range(experts), k=draw.choice([0, spare // 2, spare]))
    for expert in itertools.chain(range(experts), replicas):
        if rooms := [held for held in current if len(held) < width and expert not in held]:
            draw.choice(rooms).append(expert)
    replan([draw.choice([0, 1, draw.paretovariate(1)]) for _ in range(experts)], current, spare)


@pytest.mark.parametrize(("experts", "ranks"), [(256, 32), (256, 64), (1024, 64)])
def test_a_steep_load_is_cut_into_shares_that_pack(experts, ranks):
    load = zipf(experts, 1.5, 0)
    assert peak(load, plan_placement(load, ranks, spare_slots=ranks)) <= 1.01 * sum(load) / ranks


@pytest.mark.parametrize(
    ("current", "spare", "message"),
    [
        (3, 0, "a list of expert ids for each rank, got 3"),
        ([0, 1, 2, 3], 0, "a list of expert ids for each rank"),
        ([[0, 1], [2, 4]], 0, "load of 4 experts.*from 0 to 3, got 4"),
        ([[0, 1], [2, 3.0]], 0, "got 3.0"),
        ([[0, 1], [2], [3]], 0, "lists 3 ranks, but ranks=2"),
        ([[0, 1, 1], [2, 3]], 2, r"current\[0\] lists an expert twice"),
        ([[0, 1], [2]], 0, r"no rank to experts \[3\]"),
        ([[0, 1, 2], [2, 3, 0]], 1, "fills 2 spare slots, but spare_slots=1"),
        ([[0], [1, 2, 3]], 0, r"current\[1\] lists 3 experts, but a rank has 2 slots"),
    ],
)
def test_a_current_that_does_not_fit_is_refused(current, spare, message):
    with pytest.raises(ConfigError, match=message):
        plan_placement([1, 2, 3, 4], 2, spare_slots=spare, current=current)


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_without_some_ranks_fits_the_slots_of_the_others(seed):
    draw = random.Random(seed)
    ranks, experts = draw.randint(2, 8), draw.randint(8, 40)
    excluded = draw.sample(range(ranks), draw.randint(1, ranks - 1))
    live = ranks - len(excluded)
    spare = min(ranks * -(-experts // live) - experts + draw.randint(0, 9), experts * (ranks - 1))
    load = [draw.paretovariate(1.5) for _ in range(experts)]
    before = plan_placement(load, ranks, spare_slots=spare)
    left = [[] if rank in excluded else row for rank, row in enumerate(before)]
    width, peaks = -(-(experts + spare) // ranks), []
    for current in None, before, left:
        plan = plan_placement(load, ranks, spare_slots=spare, current=current, excluded=excluded)
        assert [len(row) for row in plan] == [len(set(row)) for row in plan]
        assert not any(plan[rank] for rank in excluded) and max(map(len, plan)) <= width
        copies = Counter(itertools.chain(*plan))
        assert sorted(copies) == list(range(experts)) and copies.total() <= experts + spare
        peaks.append(max(sum(load[e] / copies[e] for e in row) for row in plan))
    assert peaks[1] == peaks[2] <= 1.02 * peaks[0]


def test_lost_experts_take_the_slots_of_the_coldest_replicas():
    left = [[0, 1, 2, 5], [], [5, 0, 3, 1]]
    plan = plan_placement([10, 9, 4, 3, 2, 1], 3, spare_slots=6, current=left, excluded=[1])
    assert plan in ([[0, 1, 2, 4], [], left[2]], [left[0], [], [4, 0, 3, 1]])


@pytest.mark.parametrize(
    ("excluded", "message"),
    [([1, 2], "2 ranks .* have 6 slots for 8 experts"), ([4], "0 to 3, got 4"), (1, "got 1")],
)
def test_excluded_ranks_that_cannot_be_planned_for_are_refused(excluded, message):
    with pytest.raises(ConfigError, match=message):
        plan_placement([1] * 8, 4, spare_slots=4, excluded=excluded)
