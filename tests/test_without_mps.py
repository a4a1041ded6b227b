"""The grids and tilings of a real node, with real peers: each rank sees its whole GPU.

Ranks that share a GPU take turns here, and a handshake lasts milliseconds, so rounds are few.
"""

import pytest
import torch
from harness import on_ranks
from harness.rounds import (
    LARGE,
    MODES,
    SMALL,
    assert_same_bits,
    in_mode,
    play_rounds,
    poison,
    poison_window,
)
from layer.test_fused import CASES, NEEDS_HOPPER, Form, launches
from layer.test_layer import make_config, tokens

from epmoe.jit.launcher import sm_count, under_mps

WITHOUT_MPS = on_ranks(4, 8, transports=["symm_mem"], mps=False)


@pytest.fixture
def all_sms():
    """As pytest's own process sees them, which has no share set."""
    return min(sm_count(torch.device("cuda", i)) for i in range(torch.cuda.device_count()))


def assert_has_whole_gpu(rank, all_sms):
    assert not under_mps(rank.device), "this rank has reached an MPS daemon"
    assert sm_count(rank.device) >= all_sms, f"{sm_count(rank.device)} of {all_sms} SMs"


@WITHOUT_MPS
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("config", [SMALL, LARGE], ids=["decode", "every_sm"])
def test_round_trips(rank, all_sms, config, mode):
    assert_has_whole_gpu(rank, all_sms)
    play_rounds(rank, *in_mode(config, mode), rounds=2)


@NEEDS_HOPPER
@WITHOUT_MPS
@pytest.mark.parametrize("case", ["decode", "prefill", "fp8_decode", "fp8_prefill"])
def test_the_fused_layer_eagerly_and_in_a_graph(rank, all_sms, case):
    assert_has_whole_gpu(rank, all_sms)
    changes, options = CASES[case]
    config = make_config(**changes)
    model, most = Form(config, rank.device, **options), config.max_tokens
    sizes = most, (most // 3, 0, most, 1)[rank.index % 4]
    batches = [tokens(rank, config, size, step) for step, size in enumerate(sizes)]
    with rank.exchange(config) as exchange:
        fused, staged = (model.layer(exchange, fused=f) for f in (True, False))
        expected = [staged(x) for x in batches]
        poison_window(rank, exchange)
        eager = [fused(x) for x in batches]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = [fused(x) for x in batches]
        poison_window(rank, exchange)
        for _ in range(2):
            for out in replayed:
                poison(out)
            graph.replay()
        exchange.check()
    # Only now, as every step would wait its turn behind the peers' spinning kernels.
    for x, out, of_eager, of_graph in zip(batches, expected, eager, replayed, strict=True):
        assert_same_bits("the eager result", of_eager, out)
        assert_same_bits("the graph's result", of_graph, out)
        model.assert_matches(of_eager, x)


@NEEDS_HOPPER
@WITHOUT_MPS
def test_a_decode_step_has_no_gate_kernel(rank, all_sms):
    assert_has_whole_gpu(rank, all_sms)
    config = make_config()
    x = tokens(rank, config, 8)
    with rank.exchange(config) as exchange:
        layer = Form(config, rank.device).layer(exchange)
        assert launches(lambda: layer(x)) == 4
        exchange.check()
