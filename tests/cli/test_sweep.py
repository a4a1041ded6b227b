"""Sweeps, experiments and the user's own config files."""

import dataclasses
import json
import os
import pty
import signal
import subprocess
import termios
import time
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from harness import NO_GPU

from cli.test_command import EPMOE, LINUX, SMALL, finish, ranks_of, record_in, start
from epmoe.cli import main as cli
from epmoe.cli.bench.settings import BenchSettings
from epmoe.cli.compose import Composer, compose, config_files, load_model
from epmoe.cli.folder import RunFolder
from epmoe.cli.grid import make_grid
from epmoe.cli.run import RunSettings, make_plan

MODEL = "# größer\nname: 专家\n\nnum_experts: 16\ntop_k: 2\nhidden: 64\nintermediate: 32\n"
EXPERIMENT = """\
# @package _global_
defaults:
  - override /model: mine

timeout: 1e2
model:
  top_k: 4
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      tokens: range(1,3)
      quantize: [null, fp8]
"""
DEEPSEEK = {
    **{"model_type": "deepseek_v3", "hidden_size": 7168, "hidden_act": "silu"},
    **{"intermediate_size": 18432, "moe_intermediate_size": 2048, "num_experts_per_tok": 8},
    **{"n_routed_experts": 256, "n_shared_experts": 1, "n_group": 8, "topk_group": 4},
    **{"norm_topk_prob": True, "routed_scaling_factor": 2.5},
    "quantization_config": {"quant_method": "fp8"},
}


def cells_of(*arguments, command="run", folder=None):
    composer = Composer(command, RunSettings if command == "run" else BenchSettings, folder)
    return [composer.settings(cell) for cell in make_grid(composer, arguments, True).cells()]


def write(path, text, encoding="utf-8", newline="\n"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding=encoding, newline=newline)


def cells_in(folder):
    return json.loads((folder / "sweep.json").read_text())["cells"]


def ranks_of_cell(process, folder, count):
    """Their process ids, once the cell has started them."""
    deadline = time.monotonic() + 400
    while process.poll() is None and time.monotonic() < deadline:
        if folder.exists():
            with suppress(OSError):  # a child that has already ended
                if len(ranks := ranks_of(process.pid)) == count:
                    return ranks
        time.sleep(0.05)
    pytest.fail(finish(process, process.poll()))


@LINUX
def test_a_sweep_outlives_failed_cells_and_ctrl_c_keeps_the_finished(tmp_path):
    sweep = ["-m", "ranks=1,0,2,3", "repeats=1,100000", "device=cpu", *SMALL]
    process, out = start([*EPMOE, "run", *sweep], tmp_path, TMPDIR=str(tmp_path)), tmp_path / "out"
    os.kill(*ranks_of_cell(process, out / "1", 1), signal.SIGKILL)
    ranks = ranks_of_cell(process, out / "5", 2)
    os.killpg(process.pid, signal.SIGINT)
    output = finish(process, status=130)
    assert "Traceback" not in output and "2 passed, 3 failed, 1 interrupted, 2 pending" in output
    assert not [rank for rank in ranks if Path(f"/proc/{rank}").exists()]
    assert not list(tmp_path.glob("epmoe-*"))
    cells = cells_in(out)
    assert [cell["status"] for cell in cells] == [
        *("passed", "failed", "failed", "failed", "passed", "interrupted", "pending", "pending")
    ]
    assert cells[1]["error"] == "rank 0 was killed by SIGKILL"
    assert cells[2]["overrides"] == ["ranks=0", "repeats=1"] and "ranks must" in cells[2]["error"]
    for folder, ranks in (("0", 1), ("4", 2)):
        assert record_in(out / folder)["ranks"] == ranks and record_in(out / folder)["passed"]
        assert yaml.safe_load((out / folder / "config.yaml").read_text())["ranks"] == ranks


@pytest.mark.gpu
@NO_GPU
def test_a_sweep_across_rank_counts_on_gpus(tmp_path):
    finish(start([*EPMOE, "run", "-m", "ranks=2,4", "workload=hot", *SMALL], tmp_path))
    assert [record_in(tmp_path / "out" / cell)["ranks"] for cell in "01"] == [2, 4]


def test_a_bench_sweep_shows_its_progress_on_a_terminal(tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    sweep = ["-m", "tokens=2,3", "stages=group", "model=granite_1b", "device=cpu", "samples=3"]
    command, shown = [*EPMOE, "bench", *sweep, "output=out"], b""
    with subprocess.Popen(command, cwd=tmp_path, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        with suppress(OSError), open(screen, "rb", buffering=0) as file:  # Linux ends it with EIO
            while part := file.read(4096):
                shown += part
    assert process.returncode == 0 and b"| 1/2 [" in shown, shown.decode()
    assert [record_in(tmp_path / "out" / cell)["tokens"] for cell in "01"] == [2, 3]


def test_a_sweep_is_the_product_of_its_lists():
    sweep = ("ranks=4,8", "model=glob(qwen3_*,exclude=*5*)", "tokens=[8,128]")
    cells = cells_of(*sweep, "output=a,b", command="bench")
    assert [(cell.ranks, cell.model.name) for cell in cells] == [(4, "qwen3_30b"), (8, "qwen3_30b")]
    assert all(cell.tokens == [8, 128] and cell.output == "a,b" for cell in cells)


@pytest.mark.parametrize("name", config_files("experiment"))
def test_every_cell_of_a_ready_experiment_can_run(name):
    cells = cells_of(f"experiment={name}", "device=cpu", "model.hidden=64")
    assert len(cells) >= 5 and all(make_plan(cell) for cell in cells)


def test_the_command_line_replaces_an_experiments_values():
    cells = cells_of("experiment=decode", "ranks=2", "tokens=3,4", "model=olmoe")
    assert [(c.ranks, c.tokens, c.model.name) for c in cells] == [(2, 3, "olmoe"), (2, 4, "olmoe")]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_users_files_as_people_save_them(tmp_path, encoding, newline):
    write(tmp_path / "model/mine.yml", MODEL, encoding, newline)
    write(tmp_path / "experiment/数.yaml", EXPERIMENT, encoding, newline)
    cells = cells_of("experiment=数", folder=tmp_path)
    assert [(c.tokens, c.quantize) for c in cells] == [(1, None), (1, "fp8"), (2, None), (2, "fp8")]
    assert {(c.model.name, c.model.top_k, c.timeout) for c in cells} == {("专家", 4, 100)}

    write(tmp_path / "V3 (copy)/config.json", json.dumps(DEEPSEEK, indent=2), encoding, newline)
    expected = dataclasses.replace(load_model("deepseek_v3"), name="V3 (copy)")
    for location in ("V3 (copy)", "V3 (copy)/config.json"):
        assert compose("run", RunSettings, [f"model={tmp_path / location}"]).model == expected


@pytest.mark.parametrize("name", ["1e3", "it's ${好} \\${"])
@pytest.mark.parametrize(("command", "schema"), [("run", RunSettings), ("bench", BenchSettings)])
def test_a_saved_config_repeats_its_run(tmp_path, name, command, schema):
    write(shape := tmp_path / f"{name}.yaml", MODEL.replace("name: 专家", "scale: 1e-5"))
    first = compose(command, schema, [f"model={shape}", "seed=3", f"output={tmp_path / name}"])
    saved = RunFolder.create(command, first).path / "config.yaml"
    assert first.model.name == name
    again = cells_of(f"experiment={saved}", command=command)
    assert again == [dataclasses.replace(first, output=None)]
    (other,) = cells_of(f"experiment={saved}", "model=olmoe", command=command)
    assert (other.seed, other.model) == (3, load_model("olmoe"))


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ("tokens=1,2", "", "add -m to sweep"),
        ("model=olmoe,default", "", "add -m to sweep"),
        ("-m token=1,2", "", "there is no key 'token'"),
        ("-m tokens=1,many", "", "tokens=many"),
        ("-m tokens=0,-1", "", "tokens must be an integer"),
        ("-m tokens=range(1,50) seed=range(50)", "", "at most 1000 cells"),
        ("-m tokens=interval(1,2)", "", "must list its values"),
        ("experiment=decod", "", "experiment must be one of decode,"),
        ("--config-dir absent", "", "absent must be a folder that holds"),
        ("workload=zipff", "", "workload must be one of uniform,"),
        ("workload=granite", "", "add model.num_experts=32 model.top_k=8"),
        ("workload=granite model=granite_1b trace_layer=24", "", "23; got 24"),
        ("workload=x.safetensors", "text", "x.safetensors is damaged"),
        ("zipf_exponent=-1", "", "zipf_exponent must be from 0"),
        ("spare_slots=-1", "", "spare_slots must be an integer"),
        ("profile=true transport=collective", "", "needs a window transport"),
        ("experiment=x.yaml", "token: 3", "x.yaml: there is no key 'token'; did you mean"),
        ("experiment=x.yaml", "tokens: many", "x.yaml: tokens="),
        ("experiment=x.yaml", "tokens: 0", "x.yaml: tokens must be an integer"),
        ("experiment=x.yaml", "model: llama", "x.yaml: model must be one of"),
        ("experiment=x.yaml", "seed: 1\n\ttokens: 2", "x.yaml, line 2: not valid YAML"),
        ("experiment=x.yaml", "seed: 1\nseed: 2", "x.yaml, line 2: not valid YAML"),
        ("experiment=x.yaml", "", "x.yaml must hold lines"),
        ("experiment=x.yaml", "seed: !!bool x", "x.yaml: not valid YAML"),
        ("experiment=x.yaml", "seed: &a [*a]", "x.yaml: not valid YAML"),
        ("experiment=x.yaml", 'output: "a\\0b"', "a path cannot hold a NUL"),
        pytest.param("model=x.yaml", f"{MODEL}scale: {10**400}", "x.yaml: int too", id="huge"),
        pytest.param("model=x.json", "[" * 100_000, "x.json: not valid JSON", id="deep"),
        ("model=x.yaml", MODEL.replace("top_k", "topk"), "x.yaml: there is no key 'topk'"),
        ("model=x.yaml", MODEL.replace("64", "100"), "x.yaml: hidden must be a multiple of 8"),
        ("model=x.yaml", MODEL.replace("top_k: 2", ""), "x.yaml: top_k"),
        ("model=x.json", '{\n"a": 1,}', "x.json, line 2: not valid JSON"),
        ("model=x.json", '{"model_type": "llama"}', "x.json: model_type='llama' is not supported"),
        ("model=x.json", '{"model_type": "mixtral"}', "x.json: config.json has no num_experts_per"),
        ("model=x.json", json.dumps(DEEPSEEK | {"hidden_size": None}), "x.json: hidden"),
        ("model=~no-such-user/x.yaml", "", "cannot read ~no-such-user/x.yaml"),
        ("model=absent.json", "", "cannot read absent.json"),
    ],
)
def test_bad_input_gets_one_line(arguments, content, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for suffix in ("yaml", "json", "safetensors"):
        write(f"x.{suffix}", content)
    assert cli.main(["run", "device=cpu", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("outputs").exists()
