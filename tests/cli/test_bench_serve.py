"""The stage `serve`: its plan, its verdicts, and what becomes of an engine that fails."""

import importlib.util

import pytest
from harness import NO_GPU

from cli.test_bench_command import run_bench
from epmoe.cli.bench.cells import gpt_oss_cells, standard_cells
from epmoe.cli.bench.command import chosen_cells
from epmoe.cli.bench.records import make_record
from epmoe.cli.bench.schedule import Machine
from epmoe.cli.bench.serve import engine, plan
from epmoe.cli.bench.serve.stage import Serving
from epmoe.cli.bench.serve.tally import Answers, Tally
from epmoe.cli.bench.settings import BenchSettings
from epmoe.cli.compose import load_model

STANDARD = standard_cells(*map(load_model, ("default", "deepseek_v3", "qwen3_30b")))
CELLS = [cell for cell in STANDARD if cell.stage == "serve"]
SETUPS = plan.setups_for(CELLS, has_flashinfer=False)
GPT_OSS = gpt_oss_cells(load_model("gpt_oss_20b"))
HAS_VLLM = importlib.util.find_spec("vllm") is not None
SETTINGS = BenchSettings(
    **dict.fromkeys(("stages", "tokens", "ranks", "mps", "output")),
    **{"device": "cpu", "backend": "auto", "transport": "auto"},
    **{"timeout": 60, "seed": 0, "samples": 3},
)
GIB = 2**30


def test_the_stage_has_its_targets_and_is_not_run_by_default():
    assert [(cell.tokens, cell.target) for cell in CELLS if not cell.is_fp8] == [
        *((1, 1.18), (8, 1.10), (32, 1.06), (128, 1.06), (4096, 1.10))
    ]
    assert [cell.target for cell in CELLS if cell.is_fp8] == [1.25, 1.12, 1.09, 1.09, 1.10]
    stages = {cell.stage for cell in chosen_cells(SETTINGS)}
    assert "host_layer" in stages and "serve" not in stages


def test_engines_start_together_as_far_as_memory_allows():
    def names(free):
        return [[setup.name for setup in wave] for wave in plan.waves(SETUPS, free * GIB)]

    fp8 = ["fp8 epmoe", "fp8 vllm", "fp8 vllm deep_gemm"]
    assert names(138) == [["bf16 epmoe", "bf16 vllm"], fp8]
    assert names(78) == [["bf16 epmoe"], ["bf16 vllm"], fp8[:2], fp8[2:]]
    ahead = plan.rehearsals(plan.waves(SETUPS, 138 * GIB), 138 * GIB)
    assert [setup.name for setup in ahead] == [f"{fp8[2]} rehearsal", f"{fp8[0]} rehearsal"]
    assert plan.rehearsals(plan.waves(SETUPS, 126 * GIB), 126 * GIB) == []


def test_gpt_oss_races_both_back_ends_at_once_after_the_other_cells():
    assert [(c.variant, c.tokens, c.target) for c in GPT_OSS] == [
        ("mxfp4", tokens, 1.1) for tokens in (1, 8, 32)
    ]
    *others, last = plan.waves(plan.setups_for(GPT_OSS + CELLS, has_flashinfer=False), 78 * GIB)
    assert others == plan.waves(SETUPS, 78 * GIB)
    assert [s.name for s in last] == ["mxfp4 epmoe", "mxfp4 vllm humming", "mxfp4 vllm triton"]
    assert {setup.layers for setup in last} == {24} and 13.5e9 < last[0].weight_bytes < 14e9
    ahead = plan.rehearsals([last], 78 * GIB)
    assert [setup.name for setup in ahead] == [f"{setup.name} rehearsal" for setup in last[1:]]
    ours, *stock = (engine.engine_arguments(setup, 78 * GIB) for setup in last)
    assert stock == [ours | {"moe_backend": name} for name in ("humming", "triton")]


def test_both_sides_get_the_same_settings():
    for ours, stock in (SETUPS[:2], SETUPS[2:4]):
        assert (ours.side, stock.side) == ("epmoe", "vllm")
        assert engine.engine_arguments(ours, 139 * GIB) == engine.engine_arguments(stock, 139 * GIB)


def test_no_two_sequences_decode_the_same_token():
    batch = engine.prompts(128, seed=3)
    assert len({prompt[-1] + step for prompt in batch for step in range(40)}) == 128 * 40
    assert [len(prompt) for prompt in engine.prompts(4096, seed=3)] == [4096]


def test_busy_time_counts_overlapping_kernels_once_and_no_gap():
    assert engine.covered([(10, 14), (0, 5), (1, 2), (4, 7)]) == 11


def answers(name, wall, busy, check=(-9.0, -9.1), **more):
    return Answers(name, list(check), wall_times=[wall] * 3, busy_times=[busy], **more)


def prefill_record(ours, rival=None):
    """Against Triton, which takes 120 of wall time and 66 of busy time."""
    tally, control = Tally(), [-8.6, -8.7]
    tally.of[SETUPS[2]] = ours
    tally.of[SETUPS[3]] = answers("Triton", 120, 66, control=control)
    tally.of[SETUPS[4]] = rival or answers("DeepGEMM", 130, 70, control=control)
    tally.compare()
    return make_record(CELLS[-1], tally.outcome(), {}, "a GPU", False)


@pytest.mark.parametrize(
    "ours, rival, verdict",
    [
        (answers("fused", 100, 59), None, "pass"),
        (answers("fused", 110, 59), None, "miss"),
        (answers("fused", 100, 61), None, "miss"),
        (answers("fused", 100, 59), answers("DeepGEMM", 109, 70), "miss"),
        (answers("fused", 100, 59), answers("DeepGEMM", 130, 64), "miss"),
        (answers("fused", 100, 59), Answers(problem="failed"), "unknown"),
        (answers("fused", 100, 59, busy_problem="failed"), None, "unknown"),
        (answers("fused", 100, 59, check=(-9.04, -9.05)), None, "pass"),
        (answers("fused", 100, 59, check=(-8.7, -8.9)), None, "error"),
        (answers("fused", 100, 59, check=(-9.0, float("nan"))), None, "error"),
    ],
)
def test_a_prefill_must_be_right_and_beat_every_back_end_in_both_times(ours, rival, verdict):
    assert prefill_record(ours, rival)["verdict"] == verdict


def test_the_record_names_the_fastest_back_end():
    record = prefill_record(answers("fused", 100, 59), answers("DeepGEMM", 115, 70))
    assert record["settings"] == {"epmoe": "fused", "vllm": "DeepGEMM"}
    assert record["backends_us"] == {"Triton": 120, "DeepGEMM": 115}
    assert (record["peers_us"], record["peers_busy_us"]) == ({"vllm": 115}, {"vllm": 66})


@pytest.mark.skipif(HAS_VLLM, reason="the engines must fail to import vLLM")
def test_an_engine_that_fails_is_reported_with_its_log_and_the_next_ones_start(tmp_path, capsys):
    cells, outcomes = [cell for cell in CELLS if cell.tokens <= 8], {}

    def deliver(cell, outcome, machine):
        outcomes[cell] = outcome

    Serving(SETTINGS, tmp_path, deliver).run(cells, Machine(), 138 * GIB)
    assert list(outcomes) == cells
    for cell, outcome in outcomes.items():
        assert set(outcome.problems) == {"epmoe", "vllm", *["vllm deep_gemm"] * cell.is_fp8}
        assert all("No module named 'vllm'" in text for text in outcome.problems.values())
        assert outcome.problems["vllm"].startswith("absent")
        assert not outcome.timings
    output = capsys.readouterr().out
    assert f"The end of {tmp_path}/serve-fp8-epmoe.log" in output and "    Traceback" in output


@pytest.mark.gpu
@NO_GPU
@pytest.mark.skipif(not HAS_VLLM, reason="needs vLLM")
def test_real_engines_are_checked_and_timed(tmp_path):
    records, _ = run_bench(tmp_path, "stages=serve", "weights=fp8", "tokens=[8,4096]")
    assert [(r["variant"], r["tokens"]) for r in records] == [("fp8", 8), ("fp8", 4096)]
    for record in records:
        assert record["epmoe_us"] and record["peers_us"]["vllm"]
        assert record["logprob_difference"] < record["control_difference"]
    assert records[1]["epmoe_busy_us"] and records[1]["peers_busy_us"]["vllm"]
