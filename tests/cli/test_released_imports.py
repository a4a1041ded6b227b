"""A program that released docs showed keeps working."""

from dataclasses import replace

import torch

from epmoe.experiments.bench import ffn, team, timing
from epmoe.experiments.compose import load_model


def test_timing_the_tile_orders_with_the_parts_of_the_benchmark():
    alone = team.Team(torch.device("cpu"))
    model = replace(load_model("qwen3_30b"), hidden=64, intermediate=32)
    problem = ffn.FfnProblem(model, 128, 8, alone)
    replays = []
    for options in (
        {},
        {"tile_order": "row_major"},
        {"tile_order": "column_major"},
        {"split_k": 2},
    ):
        call = problem.ours(**options)
        problem.verify(call(0))
        replays.append(timing.Replay(call, problem.rotation, alone))
    timings = timing.time_replays(replays, alone)
    assert len(timings) == 4 and all(0 < t.low <= t.median <= t.high for t in timings)
