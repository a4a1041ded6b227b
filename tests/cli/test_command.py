"""The `epmoe` command, as a user starts it."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import torch
from harness import NO_GPU
from harness.pools import rank_environment

from epmoe.cli import main as cli
from epmoe.cli import mps
from epmoe.cli.compose import compose, model_names
from epmoe.cli.launch import launch_job
from epmoe.cli.ranks import choose_seat
from epmoe.cli.run import RunSettings, make_plan
from epmoe.errors import ConfigError, Error

ROOT = Path(__file__).parents[2]
EPMOE = [sys.executable, "-m", "epmoe"]
SMALL = ["model.hidden=64", "model.intermediate=16", "output=out"]
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def start(command, folder, **variables):
    return subprocess.Popen(
        command,
        cwd=folder,
        env=rank_environment() | {"PYTHON": sys.executable} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=400)
    finally:
        process.terminate()
    assert process.returncode == status, output
    return output


def record_in(folder):
    return json.loads((folder / "results.jsonl").read_text())


def test_the_default_run_on_a_cpu(tmp_path):
    output = finish(start([*EPMOE, "run"], tmp_path, CUDA_VISIBLE_DEVICES=""))
    for line in ("H=5120", "shrunk from I=1536", "host, window", "rows per rank", "PASSED"):
        assert output.count(line) == 1, output
    (folder,) = (tmp_path / "outputs").iterdir()
    record = record_in(folder)
    assert record["format"] == 1 and record["passed"] and sum(record["rows_per_rank"]) == 4 * 8 * 8
    assert "seed: 0" in (folder / "config.yaml").read_text()


@pytest.mark.gpu
@NO_GPU
@pytest.mark.parametrize("script", ["4gpu.sh", "8gpu.sh"])
def test_deepseek_prefill_on_gpus(tmp_path, script):
    memory = torch.cuda.get_device_properties(0).total_memory * torch.cuda.device_count()
    if memory < (100 if script == "8gpu.sh" else 70) * 2**30:
        pytest.skip("needs more GPU memory")
    options = ["model=deepseek_v3", "tokens=4096", "transport=nvshmem", "repeats=2", "output=out"]
    finish(start([ROOT / "launch" / script, *options], tmp_path))
    record = record_in(tmp_path / "out")
    assert record["passed"]
    assert record["mps"] or not (record["shared_gpu"] and mps.is_installed())


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def ranks_of(pid):
    """A command's ranks are the children of its fork server."""
    return [rank for helper in children(pid) for rank in children(helper)]


def is_alive(pid):
    """An orphan that has ended stays in /proc, with no command line, until init collects it."""
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_text())
    except OSError:
        return False


def assert_they_end(pids, seconds=8):
    deadline = time.monotonic() + seconds
    while (left := list(filter(is_alive, pids))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left


def start_endless_run(folder):
    """The command, once its ranks are at work, and their process ids."""
    command = [*EPMOE, "run", "device=cpu", "ranks=2", "repeats=100000", *SMALL]
    process = start(command, folder, TMPDIR=str(folder))
    assert any(line.startswith("transport") for line in process.stdout)
    ranks = ranks_of(process.pid)
    assert len(ranks) == 2
    return process, ranks


@LINUX
def test_ctrl_c_leaves_nothing_behind(tmp_path):
    process, ranks = start_endless_run(tmp_path)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in finish(process, status=130)
    assert not [rank for rank in ranks if Path(f"/proc/{rank}").exists()]
    assert not list(tmp_path.glob("epmoe-*"))


@LINUX
def test_a_killed_rank_fails_the_run(tmp_path):
    process, ranks = start_endless_run(tmp_path)
    os.kill(ranks[1], signal.SIGKILL)
    assert "was killed by SIGKILL" in finish(process, status=1)
    assert not Path(f"/proc/{ranks[0]}").exists()


@LINUX
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_sigterm_stops_the_ranks_before_the_command_ends(tmp_path, send):
    process, ranks = start_endless_run(tmp_path)
    send(process.pid, signal.SIGTERM)
    process.wait(timeout=60)
    assert not [rank for rank in ranks if Path(f"/proc/{rank}").exists()]
    assert "Traceback" not in finish(process, status=143)


@LINUX
def test_ranks_do_not_outlive_a_killed_command(tmp_path):
    process, ranks = start_endless_run(tmp_path)
    family = [*children(process.pid), *ranks]
    os.kill(ranks[1], signal.SIGSTOP)  # so that rank 0 waits in a library, deaf to SIGTERM
    time.sleep(0.3)
    process.kill()
    assert_they_end(ranks[:1])
    os.kill(ranks[1], signal.SIGCONT)
    assert_they_end(family)
    finish(process, status=-signal.SIGKILL)


@LINUX
def test_ctrl_c_while_torch_loads_for_the_ranks(tmp_path):
    process = start([*EPMOE, "run", "device=cpu", *SMALL], tmp_path)
    while process.poll() is None and not any(
        "forkserver" in Path(f"/proc/{child}/cmdline").read_text()
        for child in children(process.pid)
    ):
        time.sleep(0.05)
    time.sleep(0.3)
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process, status=130) == ""


def test_a_temporary_folder_too_long_for_a_socket(tmp_path):
    (folder := tmp_path / ("long" * 30)).mkdir()
    command = [*EPMOE, "run", "device=cpu", "ranks=1", *SMALL]
    assert "PASSED" in finish(start(command, tmp_path, TMPDIR=str(folder)))


def refuse_on_last_rank(rank):
    if rank.index == rank.world_size - 1:
        raise Error("the last rank refuses")
    signal.pause()


def test_a_rank_that_fails_gives_the_cause_and_ends_the_others():
    settings = compose("run", RunSettings, ["device=cpu"])
    ending = launch_job(refuse_on_last_rank, settings=settings, ranks=2)
    assert ending == (1, "rank 1: the last rank refuses")
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("token=8", "there is no key 'token'; did you mean 'tokens'?"),
        ("+model.topk=2", "there is no key 'model.topk'"),
        ("tokens", "arguments are key=value"),
        ("tokens=many", "tokens=many: Value 'many'"),
        ("tokens=[", "tokens=["),
        ("tokens=0", "tokens must be an integer from 1"),
        ("model=llama", "model must be one of deepseek_v2,"),
        ("model.hidden=100", "hidden must be a multiple of 8, got 100"),
        ("model.intermediate=100", "model.intermediate must be a multiple of 8"),
        ("model.groups=7 model.top_groups=2", "groups=7 must divide"),
        ("dtype=int8", "dtype must be one of bfloat16, float16, float32"),
        ("combine=fast", "combine must be one of"),
        ("ranks=0", "ranks must be an integer from 1"),
        ("ranks=9 transport=host", "from 1 to 8, got 9"),
        ("model=glm4_5 shared_ranks=4", "must be below the world size"),
        ("model=qwen3_5_35b shared_ranks=1", "gates its shared expert"),
        ("transport=nvshmem", "transport=nvshmem needs a GPU"),
        ("mps=true", "mps=true needs a GPU"),
        ("timeout=0", "timeout must be a positive number"),
        ("tokens=1000000 model=kimi_k2 ranks=64", "GiB for tokens"),
        ("output=.", "output=. is not empty"),
        ("output=kept/below", "cannot write kept/below"),
    ],
)
def test_bad_settings_get_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("kept").touch()
    assert cli.main(["run", "device=cpu", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert os.listdir() == ["kept"]


@pytest.mark.parametrize("name", ["résultats/run (1), it's=好", "007", "true", "a\\${b},c"])
def test_any_folder_name_is_taken_as_typed(name):
    assert compose("run", RunSettings, [f"output={name}"]).output == name


def test_help_lists_commands_keys_and_models(capsys):
    assert cli.main([]) == 0
    assert cli.main(["walk"]) == 2
    with pytest.raises(SystemExit):
        cli.main(["run", "--help"])
    output = capsys.readouterr().out
    assert all(f" {key}: " in output for key in RunSettings.__dataclass_fields__)
    assert all(name in output for name in (*cli.COMMANDS, *model_names()))


@pytest.mark.parametrize("model", model_names())
def test_on_a_cpu_only_the_experts_shrink(model):
    settings = compose("run", RunSettings, ["device=cpu", f"model={model}"])
    plan = make_plan(settings)
    assert plan.config.hidden == settings.model.hidden
    assert plan.config.num_experts == settings.model.num_experts
    assert 6 * plan.model.intermediate * plan.config.hidden * plan.config.num_experts < 2**29


@pytest.mark.parametrize(
    ("ranks", "gpus", "devices", "backend", "shared"),
    [
        (8, 8, [0, 1, 2, 3, 4, 5, 6, 7], "nccl", False),
        (4, 8, [0, 1, 2, 3], "nccl", False),
        (8, 3, [0, 1, 2, 0, 1, 2, 0, 1], "gloo", True),
        (4, 1, [0, 0, 0, 0], "gloo", True),
        (2, 0, [None, None], "gloo", False),
    ],
)
def test_ranks_are_spread_over_the_gpus(ranks, gpus, devices, backend, shared):
    seats = [choose_seat(rank, ranks, gpus) for rank in range(ranks)]
    assert [seat.device.index for seat in seats] == devices
    assert {(seat.backend, seat.shared_gpu) for seat in seats} == {(backend, shared)}
    assert {seat.device.type for seat in seats} == {"cuda" if gpus else "cpu"}


@pytest.mark.parametrize(("status", "error"), [(0, KeyboardInterrupt), (1, ConfigError)])
def test_the_mps_daemon_is_private_and_always_told_to_quit(status, error, tmp_path, monkeypatch):
    log, control = tmp_path / "log", tmp_path / mps.CONTROL
    control.write_text(f'#!/bin/sh\necho ${mps.PIPES} $1 $(cat) >> "{log}"\nexit {status}\n')
    control.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    with pytest.raises(error), mps.private_daemon() as variables:
        assert os.stat(variables[mps.PIPES]).st_mode & 0o077 == 0
        assert variables["CUDA_VISIBLE_DEVICES"] == "0,1"
        raise KeyboardInterrupt
    folder, *rest = log.read_text().split()
    assert rest == ["-d", folder, "quit"] and not Path(folder).exists()


def keep_a_daemon(path, pipe):
    os.environ["PATH"] = path
    with mps.private_daemon() as variables:
        pipe.send(variables[mps.PIPES])
        signal.pause()


@LINUX
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_mps_daemon_does_not_outlive_a_killed_command(tmp_path):
    log, control = tmp_path / "log", tmp_path / mps.CONTROL
    control.write_text(f'#!/bin/sh\necho $1 $(cat) >> "{log}"\n')
    control.chmod(0o755)
    ours, theirs = multiprocessing.Pipe()
    arguments = f"{tmp_path}:{os.environ['PATH']}", theirs
    command = multiprocessing.get_context("fork").Process(target=keep_a_daemon, args=arguments)
    command.start()
    assert ours.poll(30)
    keepers = children(command.pid)
    command.kill()
    command.join()
    assert_they_end(keepers)
    assert log.read_text().split() == ["-d", "quit"] and not Path(ours.recv()).exists()


@pytest.mark.parametrize(
    ("wanted", "ranks_per_gpu", "share"),
    [(None, 0, None), (None, 1, None), (None, 8, "12"), (True, 1, "100"), (False, 8, None)],
)
def test_which_ranks_get_mps(wanted, ranks_per_gpu, share, tmp_path, monkeypatch):
    (control := tmp_path / mps.CONTROL).write_text("#!/bin/sh\n")
    control.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(mps.PIPES, str(tmp_path))
    monkeypatch.delenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", raising=False)
    with mps.clients(wanted, ranks_per_gpu) as variables:
        assert variables.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") == share
        assert (mps.PIPES in variables) == (share is not None)


def test_the_wheel_is_pure_complete_and_light_to_import(tmp_path):
    pytest.importorskip("hatchling")
    finish(start([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], ROOT))
    (wheel,) = tmp_path.glob("epmoe-*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    for path in (*ROOT.glob("epmoe/**/*.cu*"), *ROOT.glob("configs/**/*.yaml")):
        assert (site / "epmoe" / path.relative_to(ROOT).as_posix().removeprefix("epmoe/")).exists()
    script = """
import sys, torch
before = set(sys.modules)
import epmoe
loaded = {name.split(".")[0] for name in set(sys.modules) - before}
assert not loaded & {"hydra", "omegaconf", "transformers", "triton", "cuda", "nvshmem"}, loaded
from epmoe.cli import compose
print(compose.CONFIGS, compose.load_model("olmoe").num_experts)
"""
    output = finish(start([sys.executable, "-c", script], tmp_path, PYTHONPATH=str(site)))
    assert f"{site}/epmoe/configs 64" in output
