"""The stages `layer` and `ffn_fp8`: their checks, floors and verdicts."""

from dataclasses import replace

import pytest
import torch

from epmoe import Exchange, reference
from epmoe.cli.bench.cells import Cell
from epmoe.cli.bench.checking import WrongResult
from epmoe.cli.bench.contest import Contest, Outcome
from epmoe.cli.bench.entrant import Entrant, check_and_time
from epmoe.cli.bench.ffn import FfnProblem
from epmoe.cli.bench.ffn_fp8 import Fp8FfnProblem
from epmoe.cli.bench.flashinfer_layers import moe_ep_weights, with_gates_scales
from epmoe.cli.bench.layer import measure_layer
from epmoe.cli.bench.layer_problem import LayerProblem
from epmoe.cli.bench.near_ties import clearly_routed
from epmoe.cli.bench.records import make_record
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.timing import Timing
from epmoe.cli.compose import load_model
from epmoe.cli.settings import Model

SMALL = Model(name="small", num_experts=32, top_k=8, hidden=256, intermediate=128)


@pytest.fixture
def team(device):
    return Team(torch.empty(0, device=device).device)


@pytest.mark.parametrize("fp8", [False, True])
def test_the_check_sees_one_wrong_row_of_a_layer(team, fp8):
    problem = LayerProblem(SMALL, 40, team, fp8=fp8)
    with Exchange(problem.config, device=team.device) as exchange:
        (layer, *_), x = problem.layers(exchange), problem.x[0]
        out = layer(x)
        problem.verify(out)
        active = torch.ones(40, 8, dtype=torch.bool, device=team.device)
        active[17, 3] = False
        lost_pair, stale, unwritten = layer(x, active=active), out.clone(), out.clone()
        stale[39, :32], unwritten[5, 200] = layer(problem.x[1])[39, :32], torch.nan
    for wrong in (lost_pair, stale, unwritten):
        with pytest.raises(WrongResult):
            problem.verify(wrong)


def test_a_layer_that_keeps_an_old_result_is_not_timed(team):
    problem = LayerProblem(SMALL, 8, team)
    assert problem.config.max_tokens == (8192 if team.on_gpu else 8)
    with Exchange(problem.config, device=team.device) as exchange:
        call = problem.ours(exchange)
        assert check_and_time(Entrant(call, 1000), problem, 3)[1] >= 1000
        kept = call(0)
    with pytest.raises(WrongResult):
        check_and_time(Entrant(lambda number: kept, 0, lambda: [kept]), problem, 3)


@pytest.mark.parametrize("name", ["qwen3_30b", "deepseek_v3", "deepseek_v2"])
def test_a_clear_token_keeps_its_experts_when_its_logits_are_rounded(name):
    model = load_model(name)
    logits = torch.randn(2000, model.num_experts, generator=torch.Generator().manual_seed(0))
    bias = torch.linspace(0, 0.01, model.num_experts) if model.selection_bias else None
    exact, rounded = (
        reference.route(values, model.top_k, bias=bias, **model.route_options())[1].sort().values
        for values in (logits, logits.bfloat16())
    )
    changed, clear = (exact != rounded).any(1), clearly_routed(logits, model, bias)
    assert changed.any() and not (changed & clear).any() and clear.sum() > 200


def test_the_floor_counts_only_the_experts_that_get_a_token(team):
    problem = LayerProblem(replace(SMALL, top_k=2), 1, team)
    expert, router = 3 * 256 * 128, 32 * 256
    assert problem.work == {
        "read": 2 * (2 * expert + router + 2 * 256),
        "operations": 2 * (2 * expert + router),
        "linked": 0,
    }


def test_the_error_of_fp8_is_that_of_rounding_the_activation(team):
    problem = Fp8FfnProblem(SMALL, 20, 2, team)
    y = problem.ours()(0)
    problem.verify(y)
    assert 0.02 < problem.errors["epmoe"] < 0.03
    problem.scales[0][3, 1] *= 1.5
    with pytest.raises(WrongResult):
        problem.verify(problem.ours()(0))


@pytest.mark.parametrize("variant, peer", [(None, "cute_dsl"), ("fp8", "cutlass_moe")])
def test_flashinfer_s_layers_are_timed_on_one_rank_or_said_to_be_missing(team, variant, peer):
    contest = Contest(team, samples=3)
    measure_layer(Cell("layer", replace(SMALL, hidden=512), 8, 1, variant), contest, seed=0)
    timings, problems = contest.outcome.timings, contest.outcome.problems
    assert "epmoe" in timings
    for name in (peer, "moe_ep"):
        assert name in timings or problems[name].startswith(("not installed", "needs a GPU"))


def test_moe_ep_gets_weights_whose_values_its_own_reference_has(team):
    problem = LayerProblem(replace(SMALL, num_experts=8, intermediate=256), 4, team, fp8=True)
    tied = problem.with_weights([with_gates_scales(weights) for weights in problem.weight_sets])
    (values, scales, *_), _ = moe_ep_weights(tied.weights(0))
    interleaved = reference.dequantize(values[3].mT, scales[3], rows_per_scale=128)
    gate, up = (half.flatten(0, 1) for half in interleaved.unflatten(0, (-1, 2, 8)).unbind(1))
    assert torch.equal(torch.cat([gate, up]), tied.weights(0).of_expert(3, torch.float64)[0])
    with Exchange(tied.config, device=team.device) as exchange:
        out = tied.ours(exchange)(0)
    tied.verify(out)
    with pytest.raises(WrongResult):
        problem.verify(out)


def test_a_tile_table_lists_every_row_under_its_expert(team):
    problem = FfnProblem(SMALL, 9, 2, team)
    experts, ends, rows, used = problem.tile_table(4)
    tiles = [rows[4 * tile : end] for tile, end in enumerate(ends.tolist())]
    assert torch.cat(tiles).tolist() == list(range(problem.rows)) and len(tiles) == used
    of_rows = experts.repeat_interleave(ends.new_tensor([len(tile) for tile in tiles]))
    assert of_rows.tolist() == torch.repeat_interleave(problem.counts).tolist()


MEMORY = {"peers_memory_bytes": {"fast": 100, "slow": 1000}}


@pytest.mark.parametrize(
    "stage, tokens, facts, verdict",
    [
        ("layer", 4096, {"memory_bytes": 50, **MEMORY}, "pass"),
        ("layer", 4096, {"memory_bytes": 51, **MEMORY}, "miss"),
        ("layer", 128, {"memory_bytes": 51, **MEMORY}, "pass"),
        ("layer", 4096, {"memory_bytes": 50}, "unknown"),
        ("ffn_fp8", 8, {"error": 0.0219, "peers_error": {"fast": 0.02}}, "pass"),
        ("ffn_fp8", 8, {"error": 0.0221, "peers_error": {"fast": 0.02}}, "miss"),
    ],
)
def test_memory_and_error_count_even_at_the_floor(stage, tokens, facts, verdict):
    times = {"epmoe": 10, "epmoe_staged": 5, "fast": 20, "slow": 30}
    timings = {name: Timing(time, time, time) for name, time in times.items()}
    outcome = Outcome(timings, work={"read": 10}, facts=facts)
    record = make_record(Cell(stage, SMALL, tokens, target=1.2), outcome, {"read": 1e6}, "G", False)
    assert (record["verdict"], record["ratio"]) == (verdict, 2)
