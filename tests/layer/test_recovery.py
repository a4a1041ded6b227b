"""Layers serve on after an exclusion, and a rebalance brings their lost experts back."""

import copy
import os
import signal
import time
from contextlib import suppress

import pytest
import torch
from harness import NO_GPU, on_ranks
from harness.rounds import assert_same_bits
from harness.victims import TIMEOUT, Fate, serve_past_a_failure, strike, strike_at

import epmoe
from epmoe import ConfigError, MoELayer, PeerError
from epmoe.layer.checkpoint import pretrained
from layer.test_fused import Form
from layer.test_layer import make_config, tokens
from layer.test_pretrained import FAMILIES, LAYER, saved, small_config  # noqa: F401
from layer.test_rebalance import BOTH_PATHS, assert_placed, build, paths

# Without rank 2, every expert still has a replica.
COVERED = [[0, 1, 2, 3, 7], [4, 5, 6, 8], [7, 8, 9, 0], [10, 11, 12, 9]]
MOVED = [[12, 11, 10, 9, 8], [7, 6, 5, 4], [12, 7, 3], [3, 2, 1, 0]]
EMPTY = [0, 1, 2, 3, 4], [5, 6, 7, 8], [], [9, 10, 11, 12]


def without(placement, rank):
    return [[] if index == rank else row for index, row in enumerate(placement)]


def serve_layers(rank, how, point):
    config = make_config(spare_slots=7, shared_experts=1, max_tokens=64)
    model, fate = Form(config, rank.device, inner=24), Fate(rank, 2)
    x = tokens(rank, config, [70, 0, 5, 9][rank.index])  # the ranks agree on two rounds
    with rank.exchange(config) as exchange:  # compiles, under a long timeout
        expected = [build(model, exchange, fused=fused)(x) for fused in paths(rank)][0]
        model.assert_matches(expected, x)
    with fate, rank.exchange(config, timeout=TIMEOUT) as exchange:
        layers = [build(model, exchange, COVERED, fused=fused) for fused in paths(rank)]
        with torch.inference_mode():
            layers.append(copy.deepcopy(layers[0]))
        moves = [MOVED] * ("_fetch" in point)

        def step():
            if moves:
                layers[0].rebalance(moves.pop())
            outs = [layer(x) for layer in layers]
            exchange.check()
            for out in outs:
                assert_same_bits("out", out, expected)

        if fate.is_victim:
            strike_at(rank, how, *point) if point else strike(rank, how)
            with pytest.raises(PeerError):
                step()
            return None
        assert serve_past_a_failure(exchange, step) == [2]
        if how == "stop":
            fate.wake()
        step()
        placement = layers[0].placement
        assert_placed(layers[0], model, placement)
        assert_placed(layers[-1], model, without(COVERED, 2))
        layers[0].rebalance(EMPTY)
        step()
        return placement


def placements_after(ranks, how, point, **options):
    dying = [2] * (how == "kill")
    found = ranks.run(serve_layers, how, point, fresh=True, dying=dying, **options)
    return found[:2] + found[3:]


def test_layers_give_the_same_bits_after_an_exclusion(ranks, device):
    assert placements_after(ranks, "stop", (), device=device) == [without(COVERED, 2)] * 3


@pytest.mark.parametrize(
    ("transport", "point", "placement"),
    [
        ("host", ("largest", 2), COVERED),
        ("gloo", ("_fetch",), COVERED),
    ],
    ids=["agreeing_on_rounds", "moving_experts"],
)
def test_a_rank_may_die_in_any_call_of_a_layer(ranks, transport, point, placement):
    found = placements_after(ranks, "kill", point, transport=transport)
    assert found == [without(placement, 2)] * 3


def die_between_signals(rank):
    """In a rebalance's last handshake, so that only rank 0 passes it."""
    config = make_config(spare_slots=7, max_tokens=64)
    model, x = Form(config, rank.device, inner=24), tokens(rank, config, 6)
    with rank.exchange(config, timeout=TIMEOUT) as exchange:
        layer = build(model, exchange, COVERED)
        expected, backend, members = layer(x), exchange._backend, exchange._members
        if rank.index == 2:
            signal = backend._signal

            def signal_rank_0():
                if members._prepared:
                    backend._flags = {0: backend._flags[0]}
                signal()
                if members._prepared:
                    strike(rank, "kill")

            backend._signal = signal_rank_0
        with pytest.raises(PeerError) as caught:
            layer.rebalance(MOVED)
            layer(x)
        assert layer.placement == (MOVED if rank.index == 0 else COVERED)
        assert exchange.exclude(caught.value.ranks) == [2]
        assert_placed(layer, model, without(MOVED, 2))
        assert_same_bits("out", layer(x), expected)


def test_survivors_complete_a_rebalance_that_one_of_them_has(ranks):
    ranks.run(die_between_signals, dying=[2])


@on_ranks(4, transports=("host", "gloo", "symm_mem"))
def test_lost_experts_are_masked_until_a_layer_brings_them(rank):
    config = make_config(spare_slots=7, max_tokens=64)
    model, x = Form(config, rank.device, inner=24), tokens(rank, config, 20)
    weights, ids = epmoe.Router(model.router)(x, config.top_k)
    kept = (ids < 7) | (ids > 9)
    with rank.exchange(config) as exchange:
        layers = [build(model, exchange, fused=fused) for fused in paths(rank)]
        whole, masked = layers[0](x), layers[0](x, active=kept)
        exchange.check()
        rank.barrier()
        if rank.index != 2:
            exchange.exclude([2])
            for layer in *layers, build(model, exchange):
                layer.expert_load.zero_()
                assert_same_bits("out", layer(x), masked)
                assert layer.expert_load.equal(ids[kept].bincount(minlength=13)) and not kept.all()
            with pytest.raises(ConfigError, match=r"gives \[7, 8, 9, 0\] to rank 2, which is excl"):
                layer.rebalance(COVERED)
            with pytest.raises(ConfigError, match=r"\[7, 8, 9\] were lost|rank 1 has refused"):
                layer.rebalance(EMPTY)
            assert_same_bits("out", layer(x), masked)
            assert_same_bits("out", build(model, exchange, EMPTY)(x), whole)
            exchange.check()
        rank.barrier()


@on_ranks(4, transports=("host", "symm_mem"))
def test_a_shared_expert_goes_to_its_live_rank(rank):
    config = make_config(shared_experts=1, shared_ranks=2, max_tokens=64)
    model, x = Form(config, rank.device, inner=24), tokens(rank, config, 6)
    with rank.exchange(config) as exchange:
        layer = build(model, exchange)
        expected = layer(x)
        exchange.check()
        rank.barrier()
        if rank.index != 0:
            exchange.exclude([0])
            layer.rebalance([[*range(12, 5, -1)], [*range(6)]])
            assert_same_bits("out", layer(x), expected)
            exchange.check()
        rank.barrier()


def restore(rank, folder, shared):
    config = small_config(spare_slots=4, shared_experts=shared)
    x = tokens(rank, config, 8)
    with rank.exchange(config) as exchange:  # compiles, under a long timeout
        MoELayer.from_pretrained(folder, LAYER, exchange)(x)

    def read_slowly(*arguments, read=pretrained.load_experts):
        time.sleep(TIMEOUT + 1)
        return read(*arguments)

    with rank.exchange(config, timeout=TIMEOUT) as exchange, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder.parent)
        layer, changed = (MoELayer.from_pretrained(folder.name, LAYER, exchange) for _ in range(2))
        os.chdir("/")
        expected, load = layer(x), sum(map(torch.tensor, rank.gather(layer.expert_load.tolist())))
        changed.experts.down.mul_(2)
        exchange.check()
        rank.barrier()
        with suppress(PeerError if rank.index == 1 else ()):
            options = {"spare_slots": 4, "excluded": exchange.exclude([1])}
            assert not layer(x).equal(expected)
            placement = epmoe.plan_placement(load, 4, current=layer.placement, **options)
            with pytest.raises(ConfigError, match="no longer those of its checkpoint|has refused"):
                changed.rebalance(placement)
            if shared and rank.index == next(r for r, row in enumerate(placement) if 2 in row):
                patch.setattr(pretrained, "load_experts", read_slowly)
            layer.rebalance(placement)
            assert_same_bits("out", layer(x), expected)
            exchange.check()


@pytest.mark.parametrize("case", ["gpt_oss", "deepseek_v3"])
def test_a_rebalance_reads_lost_experts_from_the_checkpoint(ranks, device, saved, case):  # noqa: F811
    transport = "host" if device.type == "cpu" else "symm_mem"
    ranks.run(restore, saved(case), FAMILIES[case][1], transport=transport)


@on_ranks(4, transports=("symm_mem", "nvshmem"), fresh=True)
@pytest.mark.parametrize("count", [8, 2100], ids=["decode", "waves"])
def test_a_graph_that_has_failed_is_replayed_after_an_exclusion(rank, count):
    config = make_config(spare_slots=7, max_tokens=count)
    model, x = Form(config, rank.device, inner=24), tokens(rank, config, count)
    with rank.exchange(config) as exchange:
        expected = [build(model, exchange, fused=fused)(x) for fused in paths(rank)][0]
    with rank.exchange(config, timeout=TIMEOUT) as exchange:
        layers = [build(model, exchange, COVERED, fused=fused) for fused in paths(rank)]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outs = [layer(x) for layer in layers]

        def step():
            graph.replay()
            exchange.check()
            for out in outs:
                assert_same_bits("out", out, expected)

        rank.barrier()
        step()
        if rank.index != 2:
            assert serve_past_a_failure(exchange, step) == [2]
        rank.barrier()


def die_amid_kernels(rank, fused, count):
    config = make_config(spare_slots=7, max_tokens=count)
    model, x = Form(config, rank.device, inner=24), tokens(rank, config, count)
    with rank.exchange(config) as exchange:
        expected = build(model, exchange, fused=fused)(x)
    with rank.exchange(config, timeout=TIMEOUT) as exchange:
        layer = build(model, exchange, COVERED, fused=fused)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = layer(x)

        def step():
            out.fill_(torch.nan)
            graph.replay()
            exchange.check()
            assert_same_bits("out", out, expected)

        rank.barrier()
        step()
        if rank.index == 2:
            for _ in range(100):
                graph.replay()
            time.sleep(0.03)
            os.kill(os.getpid(), signal.SIGKILL)
        assert serve_past_a_failure(exchange, step, steps=101) == [2]
        layer.rebalance(EMPTY)
        step()


@pytest.mark.gpu
@NO_GPU
@pytest.mark.parametrize("fused", BOTH_PATHS, ids=["default", "staged"])
@pytest.mark.parametrize(("transport", "count"), [("nvshmem", 8), ("symm_mem", 2100)])
def test_a_rank_may_be_killed_with_kernels_in_flight(ranks, transport, count, fused):
    """Away from MPS, whose server would not survive that."""
    ranks.run(die_amid_kernels, fused, count, transport=transport, dying=[2], mps=False)
