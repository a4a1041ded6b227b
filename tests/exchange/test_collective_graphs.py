"""The collective transport at a fixed capacity: CUDA graphs over NCCL, recordings over Gloo."""

import logging.handlers
import os
import random
from dataclasses import replace

import pytest
import torch
from harness import on_ranks
from harness.decorator import marks_for
from harness.replay import as_if_captured, capture
from harness.rounds import MODES, SMALL, Round, assert_same_bits, draw_batches, in_mode, poison
from layer.test_layer import CASES, Model, make_config, tokens

from epmoe import ConfigError, InputError, PeerError
from epmoe.exchange.eager import header
from epmoe.exchange.eager.handshake import Call
from epmoe.exchange.stamp import clashes, with_router

BOTH = ("gloo", "nccl")
T = 5
CONFIG = replace(SMALL, hidden=144, max_tokens=8)
FEATURES = {
    "plain": {},
    "fp8_shared_ranks": {"quantize": "fp8", "shared_experts": 2, "shared_ranks": 2},
    "int8_replicas": {"quantize": "int8", "num_experts": 4, "top_k": 3, "dtype": torch.float32}
    | {"placement": [[3, 0], [0, 1], [2], [0, 2]]},
    "ranks_without_experts": {"num_experts": 3, "top_k": 2, "dtype": torch.float16},
}


def draw(rank, config, seed, layout="expert", sizes=None, **options):
    return Round.draw(rank, config, seed, layout, sizes or [T] * rank.size, **options)


class Graph:
    """A captured round, to be replayed on another's inputs."""

    def __init__(self, exchange, first):
        self.first, self.graph = first, capture(exchange, lambda: first.queue(exchange))

    def replay(self, fresh):
        for name, value in vars(fresh.mine).items():
            if value is not None:
                getattr(self.first.mine, name).copy_(value)
        poison(self.first.out)
        self.graph.replay()
        fresh.seen, fresh.out = self.first.seen, self.first.out
        return fresh

    def play(self, exchange, fresh):
        self.replay(fresh)
        exchange.check()
        fresh.verify()


@on_ranks(4, transports=BOTH)
@pytest.mark.parametrize("features", FEATURES)
def test_a_replay_on_new_routing_has_the_reference_bits(rank, features):
    for mode, active in zip(MODES, ("pair", "token", None), strict=True):
        config, layout = in_mode(replace(CONFIG, **FEATURES[features]), mode)
        with rank.exchange(config) as exchange:
            draw(rank, config, 0, layout, [8] * 4).play(exchange)  # leaves pairs past the capacity
            graph = Graph(exchange, draw(rank, config, 1, layout, active=active))
            graph.play(exchange, draw(rank, config, 2, layout, active=active, masked=0.3))
            # Nearly all pairs go to one rank, whose blocks are then full.
            graph.play(exchange, draw(rank, config, 3, layout, active=active, skew=8.0))


@on_ranks(1, 4, transports=BOTH)
def test_graphs_of_several_sizes_take_turns_with_eager_rounds(rank):
    for mode in MODES:
        config, layout = in_mode(CONFIG, mode)
        with rank.exchange(config) as exchange:
            Round.draw(rank, config, 0, layout).play(exchange)
            batches = [[size] * rank.size for size in (8, 1, 0)]
            graphs = [Graph(exchange, draw(rank, config, 0, layout, sizes)) for sizes in batches]
            for seed, (graph, sizes) in enumerate(zip(graphs, batches, strict=True), 1):
                graph.play(exchange, draw(rank, config, seed, layout, sizes))
                Round.draw(rank, config, seed, layout).play(exchange)


@on_ranks(4, transports=BOTH)
def test_eager_ranks_beside_ranks_that_replay(rank):
    """Ranks 0 and 1 never capture."""
    sizes = [0, T - 2, T, T]
    for mode in MODES:
        config, layout = in_mode(replace(CONFIG, quantize="fp8"), mode)
        with rank.exchange(config) as exchange:
            draw(rank, config, 0, layout).play(exchange)
            first = draw(rank, config, 0, layout, sizes)
            if rank.index >= 2:
                graph = Graph(exchange, first)
            elif rank.device.type == "cpu":  # a recording runs too
                first.play(exchange)
            for seed in (1, 2):
                fresh = draw(rank, config, seed, layout, sizes, masked=0.2)
                graph.play(exchange, fresh) if rank.index >= 2 else fresh.play(exchange)


@on_ranks(4, transports=BOTH)
def test_halves_with_late_weights_shared_rows_and_rows_that_come_quantised(rank):
    config = replace(CONFIG, quantize="fp8", shared_experts=2)
    batches = draw_batches(config, [T] * 4, active="token")
    played = Round(rank, config, batches, prequantized=True)
    shared = torch.randn(2, T, config.hidden).to(config.dtype)
    mine, on_device = played.mine, shared.to(rank.device, copy=True)
    with rank.exchange(config) as exchange:

        def step():
            got = exchange.start_dispatch(mine.x, mine.ids, **played.options).wait()
            y = played.experts(got)
            exchange.start_combine(y, got, mine.weights, out=played.out, shared=on_device).wait()

        step()
        graph = capture(exchange, step)
        poison(played.out)
        graph.replay()
        exchange.check()
        played.verify_dispatch()
        shared[:, ~batches[rank.index].active] = 0
        assert_same_bits("out", played.out, played.expected_out(shared))


@on_ranks(4, transports=BOTH)
def test_a_replay_counts_its_load_and_check_reports_its_first_bad_id_once(rank):
    with rank.exchange(CONFIG) as exchange:
        graph = Graph(exchange, draw(rank, CONFIG, 0).play(exchange))
        exchange.expert_load.zero_()
        for places in ([(3, 1), (4, 0)], [(0, 0)]):
            played = draw(rank, CONFIG, 1)
            played.mine.ids = played.mine.ids.clone()
            for place in places:
                played.batches[2].ids[place] = -1
                if rank.index == 2:
                    played.mine.ids[place] = 99
            graph.replay(played)
        if rank.index == 2:
            with pytest.raises(InputError, match=r"ids\[3, 1\] = 99 is outside \[-1, 16\)"):
                exchange.check()
        exchange.check()
        played.verify()
        assert exchange.expert_load.sum() == 2 * T * CONFIG.top_k - 3 * (rank.index == 2)


@on_ranks(4, transports=BOTH)
@pytest.mark.parametrize("case", ["two_shared", "reduced", "fp8_bf16"])
def test_a_layer_has_its_eager_bits(rank, case):
    config = make_config(**CASES[case][0])
    model, x = Model(config, rank.device), tokens(rank, config, T)
    with rank.exchange(config, timeout=120) as exchange:
        layer, outs = model.layer(exchange), []
        expected = layer(fresh := tokens(rank, config, T, seed=1))
        if x.is_cuda:
            graph = capture(exchange, lambda: outs.append(layer(x)))
            x.copy_(fresh)
            graph.replay()
        else:  # the CPU's experts read their counts, so no recording can hold them
            with as_if_captured(exchange):
                outs.append(layer(fresh, rounds=1))
        exchange.check()
        assert_same_bits("the layer's output", outs[0], expected)
        model.assert_matches(outs[0], fresh)


@on_ranks(4, transports=["gloo"])
def test_what_crosses_follows_the_batch_and_the_log_says_so(rank):
    log, lines = logging.getLogger("epmoe.collective"), logging.handlers.BufferingHandler(9)
    log.addHandler(lines)
    log.setLevel(logging.INFO)
    for mode, returned in (("exact", CONFIG.top_k), ("reduced", 1)):
        config = in_mode(replace(CONFIG, max_tokens=256), mode)[0]
        with rank.exchange(config) as exchange:
            sent = Graph(exchange, draw(rank, config, 0)).graph.bytes_sent()
        row, pairs, headers = 2 * config.hidden, 8 + 12 * config.top_k, 2 * 40
        assert sent == rank.size * (headers + T * (row + pairs + returned * row))
    log.removeHandler(lines)
    assert [line.getMessage()[-20:] for line in lines.buffer] == ["capacity of 5 tokens"] * 2


@on_ranks(4, transports=["gloo"])
def test_an_eager_round_can_be_neither_recorded_nor_ended_by_a_graph(rank):
    with rank.exchange(CONFIG) as exchange:
        played = draw(rank, CONFIG, 0)
        got = played.dispatch(exchange)
        with pytest.raises(ConfigError, match="capture the dispatch too"):
            capture(exchange, lambda: played.combine(exchange, got))

        def eager():
            exchange._backend.always_fixed = False
            played.dispatch(exchange)

        with pytest.raises(AssertionError, match="a graph cannot capture"):
            capture(exchange, eager)


@on_ranks(4, transports=["gloo"])
@pytest.mark.parametrize(
    ("sizes", "fixed", "named"),
    [
        ([T, T, T, 2], [0, 1, 2, 3], [[3], [3], [3], [0, 1, 2]]),
        ([T, T, 1, T + 1], [0, 1], [[3], [3], [3], [0, 1]]),
    ],
    ids=["a_smaller_graph", "a_larger_eager_batch"],
)
def test_sizes_that_do_not_fit_are_found_before_any_row_moves(rank, sizes, fixed, named):
    with rank.exchange(CONFIG) as exchange:
        with as_if_captured(exchange):
            draw(rank, CONFIG, 0).play(exchange)
        exchange._backend.always_fixed = rank.index in fixed
        with pytest.raises(PeerError, match="out of step") as caught:
            draw(rank, CONFIG, 1, sizes=sizes).dispatch(exchange)
        assert caught.value.ranks == named[rank.index]


@on_ranks(4, transports=["nccl"])
def test_a_group_that_moves_rows_through_the_host_refuses_capture(rank):
    with rank.exchange(CONFIG, group=rank.control) as exchange:
        played = draw(rank, CONFIG, 0).play(exchange)
        with pytest.raises(ConfigError, match="give the exchange an NCCL group"):
            capture(exchange, lambda: (played.out.zero_(), played.dispatch(exchange)))
        draw(rank, CONFIG, 1).play(exchange)


def replay_out_of_step(rank, difference):
    with rank.exchange(CONFIG) as exchange:
        draw(rank, CONFIG, 0).play(exchange)
        usual = Graph(exchange, draw(rank, CONFIG, 0))
        if difference == "size":
            other = Graph(exchange, draw(rank, CONFIG, 0, sizes=[2] * rank.size))
        else:  # with blocks of the same size
            other = Graph(exchange, draw(rank, CONFIG, 0, "rank"))
        mine = other if rank.index else usual
        if difference == "layout":  # only up to the combine, whose blocks differ
            steps = mine.graph.steps
            transfers = [i for i, step in enumerate(steps) if step[0].namespace == "c10d"]
            del steps[transfers[3]]
        mine.graph.replay()
        with pytest.raises(PeerError, match="out of step") as caught:
            exchange.check()
        assert caught.value.ranks == [1 - rank.index]
        rank.synchronize()
        assert mine.first.out.isnan().all()
        rank.barrier()


def test_a_replay_that_is_out_of_step_gives_nan(ranks):
    ranks.run(replay_out_of_step, "layout", world=2, transport="gloo")


@on_ranks(4, transports=["gloo"])
def test_a_rank_that_has_failed_spoils_every_replay_that_it_joins(rank):
    with rank.exchange(CONFIG) as exchange:
        graph = Graph(exchange, draw(rank, CONFIG, 0))
        if rank.index == 1:
            exchange._backend._abandon()
        assert graph.replay(draw(rank, CONFIG, 1)).out.isnan().all()
        with pytest.raises(PeerError) as caught:
            exchange.check()
        assert caught.value.ranks == [1]


def lose_a_peer(rank):
    config = replace(CONFIG, num_experts=12)
    with rank.exchange(config, timeout=6) as exchange:
        played = draw(rank, config, 0).play(exchange)
        graph = Graph(exchange, played)
        graph.play(exchange, draw(rank, config, 1))
        rank.barrier()
        if rank.index == 2:
            os._exit(0)
        with pytest.raises(PeerError, match="silent") as caught:
            graph.replay(played) if rank.device.type == "cuda" else played.queue(exchange)
            exchange.check()
        assert caught.value.ranks == [2]
        rank.synchronize()


@pytest.mark.parametrize("transport", [pytest.param(t, marks=marks_for(t)) for t in BOTH])
def test_failure_of_a_peer_after_a_capture_is_named(ranks, transport):
    ranks.run(lose_a_peer, world=3, transport=transport, dying=[2], timeout=60)


@pytest.mark.parametrize("transport", [pytest.param("nccl", marks=marks_for("nccl"))])
def test_failure_by_graphs_of_different_sizes_is_named(ranks, transport):
    ranks.run(replay_out_of_step, "size", world=2, transport=transport, fresh=True, timeout=60)


def test_stamps_are_made_and_compared_as_on_the_host(device):
    choose = random.Random(0).choice
    routers = [None, *torch.randn(3, 2, 8).to(device), torch.randn(2, 8).to(device, torch.bfloat16)]
    counts, found = torch.zeros(1, dtype=torch.int64, device=device), set()
    for _ in range(60):
        given = [(choose(range(6)) + choose((8, 16)), choose(routers)) for _ in range(6)]
        stamps = [header.stamp_on_device(*its) for its in given]
        received = torch.cat(
            [header.headers(Call.COMBINE_RANK, s, T, True, counts) for s in stamps]
        )
        expected = [with_router(*its) for its in given]
        assert received[:, header.STAMP].tolist() == expected
        culprits = header.out_of_step(received, 2).nonzero()[:, 0].tolist()
        assert culprits == list(clashes(dict(enumerate(expected)), 2))
        found.add(len(culprits))
    assert len(found) > 3
