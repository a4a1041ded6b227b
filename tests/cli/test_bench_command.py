"""`epmoe bench` as users run it."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from epmoe import ConfigError
from epmoe.cli import bench

COMMAND = [sys.executable, "-m", "epmoe", "bench", "samples=3"]
FIELDS = {
    *("format", "stage", "model", "experts", "ranks", "tokens", "epmoe_us", "peers_us", "floor_us"),
    *("gpu", "shared_gpu", "ratio", "target", "verdict", "spread_us", "settings", "problems"),
}
RACED = ["route", "group", "ffn", "ffn_fp8", "exchange_rank", "exchange_expert", "layer", "layer"]
SMALL = ["model=granite_1b", "ranks=2", "tokens=8"]


def read_records(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def run_bench(folder, *arguments, status=0, **variables):
    done = subprocess.run(
        [*COMMAND, f"output={folder}", *arguments],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert (folder / "results.jsonl").exists(), done.stderr
    assert "c10d_logger" not in done.stderr  # a deprecated collective, on every rank
    return read_records(folder), done.stdout


def test_every_stage_is_timed_beside_its_peers_and_its_floor(tmp_path, device):
    records, output = run_bench(tmp_path, f"device={device}", *SMALL)
    assert [records.pop(4)["variant"] for _ in range(2)] == ["mxfp4", "int4"]
    assert [record["stage"] for record in records] == RACED
    for record in records:
        assert FIELDS <= set(record) and record["format"] == 1
        assert (record["gpu"] is None) == (device.type == "cpu")
        assert record["verdict"] is None and record["floor_us"] > 0
        low, high = record["spread_us"]["epmoe"]
        assert 0 < low <= record["epmoe_us"] <= high
        if peers := record["peers_us"].values():
            assert record["ratio"] == pytest.approx(min(peers) / record["epmoe_us"], rel=1e-3)
        for name, problem in record["problems"].items():
            assert problem.startswith(("not installed", "needs a GPU"))
            assert f"{name}: {problem}" in output
    named = [{*record["peers_us"], *record["problems"]} for record in records]
    assert named[:2] == [{"vllm", "torch"}] * 2
    assert named[2] == {"torch", "vllm_triton", "deep_gemm", "cute_dsl"}
    assert all("flashinfer" in names for names in named[4:6])
    assert named[3] == {"deep_gemm", "cutlass_moe"} and 0.01 < records[3]["error"] < 0.04
    assert named[6] >= {"vllm_triton", "deep_gemm"} and named[7] == {"mega_moe"}
    by_rank, by_expert, layer, fp8_layer = records[4:]
    assert (layer["variant"], fp8_layer["variant"]) == (None, "fp8")
    assert layer["epmoe_staged_us"] > 0 and layer["settings"]["epmoe_staged"].startswith("staged, ")
    assert layer["crossing_bytes"] > fp8_layer["crossing_bytes"] > by_rank["crossing_bytes"]
    assert by_expert["epmoe_exact_us"] > 0
    # With top-8 of 32 experts, all these tokens go to the other rank, and one row comes back.
    assert by_rank["crossing_bytes"] == 2 * 8 * 2 * (2 * by_rank["hidden"])
    assert by_expert["exact_crossing_bytes"] > by_expert["crossing_bytes"]
    if device.type == "cpu":
        assert set(layer["peers_us"]) == {"torch"}
        for record in (by_rank, by_expert):
            assert set(record["peers_us"]) == {"gloo_all_to_all", "gloo_all_gather"}


def test_the_costs_are_measured(tmp_path):
    records, _ = run_bench(tmp_path, "device=cpu", "stages=[host,host_layer,compile,growth]")
    assert sorted((r["stage"], r["variant"] or "", r["ranks"]) for r in records) == [
        *(("compile", "cold", 1), ("compile", "warm", 1)),
        *(("growth", "exchange", 2), ("growth", "group", 1), ("growth", "route", 1)),
        *(("host", "", 4), ("host", "", 8)),
        *(
            ("host_layer", variant, ranks)
            for variant in ("no_rounds", "rounds")
            for ranks in (1, 8)
        ),
    ]
    for record in records:
        assert record["epmoe_us"] > 0 and not record["problems"]
        if record["stage"] == "growth":
            assert record["tokens"] == 10 * record["base_tokens"]
            growth = record["epmoe_us"] / record["base_us"]
            assert record["time_growth"] == pytest.approx(growth, rel=1e-3)


BROKEN_LIBRARIES = """
import os, torch

def dying(function):
    return lambda *a, **k: os._exit(7) if os.environ.get("RANK") == "1" else function(*a, **k)

torch.nn.functional.embedding_bag = dying(torch.nn.functional.embedding_bag)

import epmoe
sound = epmoe.route
epmoe.route = lambda logits, *a, **k: sound(-logits, *a, **k)
"""


def test_a_wrong_result_and_a_peer_that_kills_a_rank_cost_only_their_own_figures(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_LIBRARIES)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    stages = "stages=[route,exchange_rank,exchange_expert]"
    (route, *exchanges), output = run_bench(
        tmp_path / "out", "device=cpu", stages, *SMALL, status=1, PYTHONPATH=path
    )
    assert (route["epmoe_us"], route["verdict"]) == (None, "error") and route["peers_us"]["torch"]
    assert "epmoe: wrong result" in output
    assert len(exchanges) == 2
    for record in exchanges:
        assert record["problems"]["gloo_all_to_all"].startswith("failed: ")
        assert record["epmoe_us"] and set(record["peers_us"]) == {"gloo_all_gather"}


def test_ctrl_c_keeps_the_finished_cells_and_leaves_no_process(tmp_path):
    arguments = [f"output={tmp_path}", "device=cpu", "stages=[group,exchange_rank]", "ranks=2"]
    with subprocess.Popen(
        [*COMMAND[:-1], "samples=1000", "tokens=8", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as job:
        assert any(line.startswith("group") and "default" in line for line in job.stdout)
        time.sleep(1)
        os.killpg(job.pid, signal.SIGINT)
        # Every process of the job holds these pipes, so their end is the end of all of them.
        _, errors = job.communicate(timeout=60)
    assert job.returncode == 128 + signal.SIGINT and "Traceback" not in errors
    assert [record["stage"] for record in read_records(tmp_path)][:2] == ["group", "group"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("stages=[route,rout]", "stages must be one of .* got 'rout'"),
        ("stages=[]", "selects nothing"),
        ("ranks=9", "from 1 to 8, got 9"),
        ("stages=exchange_rank ranks=1", "match none"),
        ("weights=fp4", "weights must be one of"),
        ("tokens=[8,0]", "tokens must be an integer from 1"),
        ("samples=1", "samples must be an integer from 3"),
        ("stage=route", "did you mean 'stages'"),
        ("stages=compile tokens=8", "the cells of compile are fixed"),
        ("stages=serve tokens=9", "the cells of serve are fixed"),
        ("stages=[route,serve] device=cpu", "the stage serve needs a GPU"),
        ("model=default model.scoring=SIGMOID", "model: scoring must be"),
        ("model=default model.top_k=200", "top_k must be"),
        ("model=default model.intermediate=12", "intermediate must be a multiple of 8, got 12"),
    ],
)
def test_bad_settings_are_refused_before_anything_starts(tmp_path, arguments, message):
    with pytest.raises(ConfigError, match=message):
        bench.main([f"output={tmp_path / 'out'}", *arguments.split()])
    assert not (tmp_path / "out").exists()
