"""Configs, the placement that follows from them, and what is decided before any rank starts."""

from dataclasses import FrozenInstanceError, replace

import pytest
import torch
from harness.rounds import SMALL

import epmoe
from epmoe import ConfigError
from epmoe.exchange.transports import Seat, shares_needlessly
from epmoe.placement import map_experts


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_experts": 1025}, "num_experts.*1024.*1025"),
        ({"num_experts": 16.0}, "num_experts.*integer.*16.0"),
        ({"top_k": 0}, "top_k.*got 0"),
        ({"top_k": True}, "top_k.*True"),
        ({"top_k": 17}, "top_k=17.*num_experts=16"),
        ({"top_k": 33, "num_experts": 64}, "top_k.*32.*33"),
        ({"hidden": 260}, "hidden.*multiple of 8.*260"),
        ({"hidden": 2**17 + 8}, "hidden.*131072"),
        ({"hidden": "64"}, "hidden.*'64'"),
        ({"max_tokens": 0}, "max_tokens.*got 0"),
        ({"max_tokens": 2**20 + 1}, "max_tokens.*1048576"),
        ({"dtype": torch.float64}, "dtype.*float64"),
        ({"dtype": "bfloat16"}, "dtype.*'bfloat16'"),
        ({"combine": "fast"}, "combine.*'fast'"),
        ({"quantize": "fp4"}, "quantize.*'fp4'"),
        ({"quantize": "fp8"}, "hidden.*multiple of 16.*264"),
        ({"shared_experts": 9}, "shared_experts.*8.*9"),
        ({"shared_ranks": 1}, "shared_ranks=1.*shared_experts=0"),
        ({"shared_ranks": 3, "shared_experts": 2}, "shared_ranks=3.*multiple"),
        ({"num_experts": 64, "top_k": 32, "shared_experts": 1, "shared_ranks": 1}, r"32 \+ 1"),
        ({"placement": list(range(16))}, "placement.*for each rank"),
        ({"placement": [range(15)]}, r"no rank to experts \[15\]"),
        ({"placement": [range(17)]}, "placement.*15.*16"),
        ({"placement": [range(16), [3, 3]]}, r"placement\[1\].*twice"),
    ],
)
def test_config_past_a_limit_is_refused_with_the_numbers(change, message):
    with pytest.raises(ConfigError, match=message):
        replace(SMALL, **change)


def test_config_cannot_change_after_its_checks():
    placement = [list(range(16))]
    config = replace(SMALL, placement=placement)
    placement[0].pop()
    assert config.placement == (tuple(range(16)),)
    with pytest.raises(FrozenInstanceError):
        config.top_k = 99


@pytest.mark.parametrize(
    ("error", "builtin"),
    [(ConfigError, ValueError), (epmoe.InputError, ValueError), (epmoe.PeerError, RuntimeError)],
)
def test_errors_are_also_the_usual_builtins(error, builtin):
    assert issubclass(error, epmoe.Error) and issubclass(error, builtin)


def test_first_ranks_hold_one_more_expert():
    placed = map_experts(replace(SMALL, num_experts=7), 3)
    assert placed.experts_of_rank == ((0, 1, 2), (3, 4), (5, 6))


def test_shared_ranks_come_first():
    placed = map_experts(replace(SMALL, num_experts=4, shared_experts=2, shared_ranks=4), 6)
    assert placed.experts_of_rank == ((4,), (4,), (5,), (5,), (0, 1), (2, 3))


def test_deepseek_window_takes_at_most_32_mib():
    config = replace(SMALL, num_experts=256, top_k=8, hidden=7168, max_tokens=128)
    assert 128 * 16 * 7168 * 2 <= epmoe.window_bytes(config, 8) <= 32 * 2**20


@pytest.mark.parametrize("world", [0, 9])
def test_windows_serve_one_to_eight_ranks(world):
    with pytest.raises(ConfigError, match=f"1 to 8, got {world}"):
        epmoe.window_bytes(SMALL, world)


@pytest.mark.parametrize(
    ("seats", "gpus", "warned"),
    [
        ("a0 a0 a0 a0", 4, [0, 1, 2, 3]),  # set_device was forgotten
        ("a0 a1 a2 a3", 8, []),
        ("a0 a0 a0 a0", 1, []),
        ("a0 a1 a0 a1", 2, []),
        ("a0 a1 a1", 4, [1, 2]),
        ("a0 a1 b0 b0", 2, [2, 3]),
    ],
)
def test_warning_is_for_ranks_that_share_a_gpu_beside_a_free_one(seats, gpus, warned):
    seats = [Seat((seat[0], ""), seat) for seat in seats.split()]
    assert [r for r in range(len(seats)) if shares_needlessly(seats, r, gpus)] == warned
