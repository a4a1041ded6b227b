"""The benchmark's cells, verdicts and checks. No test here depends on how long anything takes."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from epmoe.cli.bench import cells as cell_table
from epmoe.cli.bench.checking import WrongResult
from epmoe.cli.bench.contest import Contender, Contest, Outcome, import_peer
from epmoe.cli.bench.exchange import Ours
from epmoe.cli.bench.ffn import FfnProblem
from epmoe.cli.bench.records import make_record, table_row
from epmoe.cli.bench.round_trip import Batch, ExchangeProblem
from epmoe.cli.bench.routing import GroupProblem, RouteProblem
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.timing import Replay, Rotation, Timing
from epmoe.cli.compose import load_model
from epmoe.cli.settings import Model

DEFAULT, DEEPSEEK, QWEN = map(load_model, ("default", "deepseek_v3", "qwen3_30b"))
STANDARD = cell_table.standard_cells(DEFAULT, DEEPSEEK, QWEN)
SMALL = Model(name="small", num_experts=16, top_k=8, hidden=128, intermediate=64)


@pytest.fixture
def team(device):
    return Team(torch.empty(0, device=device).device)


def test_the_standard_cells_have_targets_but_for_fp8_layers_among_ranks():
    assert Counter(cell.stage for cell in STANDARD) == {
        **{"route": 9, "group": 7, "exchange_rank": 6, "exchange_expert": 6, "ffn": 9},
        **{"ffn_fp8": 9, "layer": 27, "host": 2, "host_layer": 4, "compile": 2, "growth": 3},
        **{"layer_link": 8, "serve": 10},
    }
    untargeted = [c for c in STANDARD if (c.stage, c.variant) == ("layer", "fp8") and c.ranks > 1]
    assert [cell for cell in STANDARD if not cell.target] == untargeted
    assert cell_table.select(STANDARD, cell_table.STAGES) == STANDARD


def test_selection_keeps_standard_cells_and_makes_others_without_a_target():
    def chosen(*arguments):
        cells = cell_table.select(STANDARD, *arguments)
        return [(cell.model.name, cell.tokens, cell.ranks, cell.target) for cell in cells]

    assert chosen(["exchange_expert"], None, [128], [8]) == [("deepseek_v3", 128, 8, 1.6)]
    assert chosen(["ffn"], QWEN, [8, 50]) == [("qwen3_30b", 8, 8, 1.15), ("qwen3_30b", 50, 8, None)]
    assert chosen(["exchange_rank"], QWEN, [8], [2]) == [("qwen3_30b", 8, 2, None)]
    assert chosen(["route"], replace(DEFAULT, top_k=4), [8]) == [("default", 8, 1, None)]
    assert chosen(["exchange_rank", "layer"], None, [8], [1]) == [
        ("qwen3_30b", 8, 1, 1.2),
        ("qwen3_30b", 8, 1, 1.0),
    ]
    assert chosen(["compile", "growth"], None, [8]) == []


@pytest.mark.parametrize(
    "times, problems, floor, verdict",
    [
        ({"epmoe": 10, "a": 15, "b": 30}, [], 1, "pass"),
        ({"epmoe": 10, "a": 14.999999, "b": 30}, [], 1, "miss"),
        ({"epmoe": 10, "a": 11}, [], 9.35, "pass"),
        ({"epmoe": 10, "a": 11}, [], 9.34, "miss"),
        ({"epmoe": 10, "a": 30}, ["b"], 1, "unknown"),
        ({"epmoe": 10, "a": 11}, ["b"], 1, "miss"),
        ({"epmoe": 10, "a": 30}, ["a block=16"], 1, "pass"),
        ({"epmoe": 10}, [], 1, "unknown"),
        ({"epmoe": 10, "epmoe_exact": 5, "a": 30}, [], 1, "pass"),
        ({"epmoe": 10, "a": 30}, ["epmoe_exact"], 1, "error"),
        ({"epmoe": 10, "a": 30}, ["epmoe_staged"], 1, "error"),
        ({"a": 30}, ["epmoe"], 1, "error"),
    ],
)
def test_a_pass_needs_the_ratio_to_every_peer_or_the_floor(times, problems, floor, verdict):
    outcome = Outcome(
        {name: Timing(time, time, time) for name, time in times.items()},
        problems=dict.fromkeys(problems, "failed"),
        work={"copied": floor, "operations": 0.5},
    )
    cell = cell_table.Cell("exchange_expert", DEFAULT, 8, 4, target=1.5)
    record = make_record(cell, outcome, {"copied": 1e6, "operations": 1e6}, "a GPU", True)
    assert (record["verdict"], record["floor_us"]) == (verdict, floor)


@pytest.mark.parametrize(
    "stage, time, facts, verdict",
    [
        ("host", 10, {}, "pass"),
        ("host", 10.1, {}, "miss"),
        ("host_layer", 10, {}, "pass"),
        ("host_layer", 10.1, {}, "miss"),
        ("growth", 99, {"time_growth": 9, "memory_growth": 10}, "pass"),
        ("growth", 1, {"time_growth": 9, "memory_growth": 11}, "miss"),
        ("growth", 1, {"time_growth": 11, "memory_growth": 9}, "miss"),
    ],
)
def test_a_cost_is_held_to_its_limit(stage, time, facts, verdict):
    outcome = Outcome({"epmoe": Timing(time, time, time)}, facts=facts)
    cell = cell_table.Cell(stage, DEFAULT, 8, target=10)
    assert make_record(cell, outcome, {}, "a GPU", False)["verdict"] == verdict


def test_a_replay_takes_every_set_in_turn_and_keeps_each_output(team):
    inputs = torch.arange(3, device=team.device)
    inputs[0] * 2  # noqa: B018
    replay = Replay(lambda number: inputs[number] * 2, Rotation(sets=3, calls=6), team)
    replay()
    assert [int(output) for output in replay.outputs] == [2, 4, 0, 2, 4, 0]


def test_the_table_does_not_flatter():
    def row(peer, floor):
        times = {"epmoe": Timing(10, 10, 10), "a": Timing(peer, peer, peer)}
        cell = cell_table.Cell("ffn", DEFAULT, 8, target=1.25)
        outcome = Outcome(times, work={"read": floor})
        return table_row(make_record(cell, outcome, {"read": 1e6}, "a GPU", False)).split()[8:]

    assert row(12.49, 1) == ["1.24", "1.25", "miss"]
    assert row(12.49, 10) == ["1.24", "1.25", "pass", "(by", "the", "floor)"]
    assert row(15, 10) == ["1.50", "1.25", "pass"]


def race(problem, **spoilers):
    """epmoe, the same with its outputs spoilt in some ways, and the stage's plain PyTorch peer."""

    def spoilt(name, spoil):
        call = problem.ours()
        return Contender(name, lambda: lambda number: spoil(call(number)), problem.verify)

    sound = [c for c in problem.contenders() if c.name in ("epmoe", "torch")]
    contest = Contest(problem.team, samples=3)
    contest.race([*(spoilt(*item) for item in spoilers.items()), *sound], Rotation(1, 2))
    assert set(contest.outcome.timings) == {"epmoe", "torch"}
    assert set(contest.outcome.problems) == set(spoilers)
    return contest.outcome.problems


def test_an_ffn_that_skips_a_tile_is_not_timed(team):
    def skip_a_tile(y):
        out = torch.empty_like(y)  # the allocator may well hand back a correct result
        out[1:], out[0, 16:] = y[1:], y[0, 16:]
        return out

    problems = race(
        FfnProblem(SMALL, 20, 2, team), skips=skip_a_tile, shifted=lambda y: y.roll(1, 0)
    )
    assert problems["skips"].startswith("wrong result: a row's relative error is nan")


@pytest.mark.parametrize("model", [DEFAULT, DEEPSEEK], ids=lambda model: model.name)
def test_a_wrong_router_is_not_timed(team, model):
    problem = RouteProblem(model, 16, team)
    scores = problem._scores(0)

    def other_experts(outputs):
        ids = (outputs[1].long() + 1) % model.num_experts
        return problem._weights(scores, ids), ids

    problems = race(
        problem,
        weights=lambda outputs: (outputs[0] * 1.01, outputs[1]),
        unwritten=lambda outputs: (outputs[0], torch.empty_like(outputs[1])),
        other=other_experts,
    )
    assert "did not get their best experts" in problems["other"]


def test_a_peer_that_is_missing_or_raises_is_reported_and_the_rest_are_timed(team):
    problems = race(
        GroupProblem(SMALL, 16, team),
        missing=lambda outputs: import_peer("no_such_peer.kernels", team),
        raises=lambda outputs: outputs[3],
        unsorted=lambda outputs: (*outputs[:2], outputs[2].flip(0)),
    )
    assert problems == {
        "missing": "not installed: no_such_peer",
        "raises": "failed: IndexError: tuple index out of range",
        "unsorted": "wrong result: the slots are wrong",
    }


def test_the_fastest_setting_of_a_peer_counts():
    contest = Contest(Team(torch.device("cpu")))
    for setting, time in (("a", 5), ("b", 3), ("c", 4)):
        contest.enter("peer", Timing(time, time, time), setting)
    assert (contest.outcome.timings["peer"].median, contest.outcome.settings) == (3, {"peer": "b"})


class LosesAPair(Ours):
    def dispatch(self, batch):
        ids = batch.ids.clone()
        ids[-1, -1] = -1
        return super().dispatch(Batch(batch.x, ids, batch.weights))


class SendsOnce(Ours):
    def dispatch(self, batch):
        self.first = getattr(self, "first", batch)
        return super().dispatch(self.first)


@pytest.mark.parametrize("layout", ["rank", "expert"])
@pytest.mark.parametrize("faulty", [LosesAPair, SendsOnce])
def test_an_exchange_that_loses_or_repeats_data_fails_its_check(team, layout, faulty):
    problem = ExchangeProblem(SMALL, 12, team, capacity=40)
    with Ours(problem, layout, "reduced") as trip:
        assert trip.exchange.config.max_tokens == 40
        problem.verify(trip)
    with faulty(problem, layout, "reduced") as trip, pytest.raises(WrongResult):
        problem.verify(trip)
