"""The stage `ffn_w4`: its cells, floor and check, and its place in a report."""

import json
from dataclasses import replace

import pytest
import torch

from epmoe import ConfigError
from epmoe.cli.bench.cells import Cell
from epmoe.cli.bench.command import chosen_cells
from epmoe.cli.bench.contest import Contender, Contest
from epmoe.cli.bench.ffn_w4 import W4FfnProblem
from epmoe.cli.bench.records import make_record
from epmoe.cli.bench.settings import BenchSettings
from epmoe.cli.bench.team import Team
from epmoe.cli.compose import compose
from epmoe.cli.report.results import read_results
from epmoe.cli.settings import Model

MODEL = Model(name="small", num_experts=8, top_k=2, hidden=256, intermediate=128)
CLAMPED = replace(MODEL, activation={"name": "clamped_swiglu", "limit": 1}, expert_bias=True)


def cells_of(*overrides):
    return chosen_cells(compose("bench", BenchSettings, ["device=cpu", *overrides]))


def test_weights_and_shapes_select_cells():
    cells = cells_of("stages=ffn_w4", "weights=int4")
    assert [(cell.model.name, cell.variant) for cell in cells] == [("kimi_k2", "int4")] * 3
    odd = "model=olmoe", "model.hidden=96"
    assert {"ffn", "ffn_w4"} & {cell.stage for cell in cells_of(*odd)} == {"ffn"}
    with pytest.raises(ConfigError, match=r"model\.hidden must be a multiple of 64, got 96"):
        cells_of("stages=ffn_w4", *odd)


@pytest.mark.parametrize(("kind", "model"), [("mxfp4", CLAMPED), ("int4", MODEL)])
def test_installed_peers_are_right_and_wrong_ones_are_recorded(device, kind, model):
    contest = Contest(Team(device), samples=3)
    problem = W4FfnProblem(model, 16, 2, contest.team, kind)
    stored = sum(matrix.codes.nbytes + matrix.scales.nbytes for matrix in problem.published[0])
    assert problem.counts.all() and problem.work["read"] == stored + 2 * problem.rows * 2 * 256

    def with_other_scales():
        arguments = problem.packed[0]
        arguments["down_scales"] = arguments["down_scales"].roll(1, 0)
        return problem.ours()

    contest.race(problem.contenders(), problem.rotation)
    assert "epmoe" in contest.outcome.timings
    assert all(
        p.startswith(("not installed", "needs a")) for p in contest.outcome.problems.values()
    )
    faulty = [("wrong", with_other_scales), ("broken", lambda: torch.zeros(2).view(3))]
    contest.race([Contender(*parts, problem.verify) for parts in faulty], problem.rotation)
    record = make_record(Cell("ffn_w4", model, 16, 2, kind), contest.outcome, {}, None, False)
    assert record["problems"]["wrong"].startswith("wrong result")
    assert list(record["tracebacks"]) == ["broken"] and "view(3)" in record["tracebacks"]["broken"]


def test_the_report_has_the_stage_and_a_server_in_mxfp4(tmp_path):
    pytest.importorskip("matplotlib")
    from epmoe.cli.report import bench_figures, tables

    cell = {"format": 1, "variant": "mxfp4", "model": "small", "experts": 8, "top_k": 2, "ranks": 1}
    cell |= {"tokens": 8, "shared_gpu": False, "epmoe_us": 100, "spread_us": {}, "problems": {}}
    ffn = {"stage": "ffn_w4", "peers_us": {"humming": 150, "triton_kernels": 200}, "settings": {}}
    serve = {"stage": "serve", "peers_us": {"vllm": 120}, "settings": {"vllm": "HummingExperts"}}
    (tmp_path / "results.jsonl").write_text("\n".join(json.dumps(cell | c) for c in (ffn, serve)))
    ffn, serve = read_results([str(tmp_path)]).benches[0].records
    table = tables.raced_cells([ffn])
    assert table.header[4:6] == ["Humming", "triton_kernels"] and table.rows[0][0] == "small mxfp4"
    assert tables.served_cells([serve]).rows[0][::5] == ["small mxfp4", "1.20"]
    notes = {t.get_text() for a in bench_figures.speed_figure([ffn, serve]).axes for t in a.texts}
    assert {"1.50× Humming", "1.20× vLLM"} <= notes
