"""`epmoe doctor`."""

import importlib.util
import os
import signal
import subprocess
import sys

import pytest
import torch
from harness import NO_GPU
from harness.pools import rank_environment
from jit.test_kernels_compile import hoarding_source

from cli.test_command import ranks_of
from epmoe import Error, Exchange
from epmoe.cli import main as cli
from epmoe.cli import mps
from epmoe.cli.doctor import DoctorSettings, machine, trial
from epmoe.cli.launch import launch


def doctor(folder, *arguments, **variables):
    done = subprocess.run(
        [sys.executable, "-m", "epmoe", "doctor", *arguments],
        cwd=folder,
        env=rank_environment() | variables,
        capture_output=True,
        text=True,
        timeout=400,
    )
    print(done.stdout, done.stderr)
    lines = done.stdout.splitlines()
    assert "Traceback" not in done.stderr and not any(folder.iterdir())
    return done.returncode, {line[6:22].strip(): (line[:6].strip(), line[22:]) for line in lines}


def on_cpu(timeout=60):
    return DoctorSettings(device="cpu", ranks=2, mps=None, timeout=timeout).for_ranks("cpu")


def test_a_machine_without_the_gpu_that_was_asked_for(tmp_path):
    status, found = doctor(tmp_path, "device=cuda", CUDA_VISIBLE_DEVICES="")
    assert status == 1
    expected = {"driver": "FAIL", "nvshmem": "skip", "collective": "ok", "host": "ok"}
    assert {subject: found[subject][0] for subject in expected} == expected


@pytest.mark.gpu
@NO_GPU
def test_a_machine_with_gpus(tmp_path):
    status, found = doctor(tmp_path)
    assert status == 0
    working = ["driver", "GPUs", "NVRTC", "collective", "host"]
    if found["peer access"][0] != "warn":
        working += ["symm_mem", "nvshmem"] if importlib.util.find_spec("nvshmem") else ["symm_mem"]
    assert [subject for subject in working if found[subject][0] != "ok"] == []
    assert torch.cuda.get_device_name(0) in found["GPUs"][1]
    if torch.cuda.device_count() == 1 and mps.is_installed():
        assert "sharing a GPU under MPS" in found["symm_mem"][1]


def test_a_failed_transport_is_named_and_the_rest_are_tried():
    broken, working = trial.try_transports(["symm_mem", "host"], on_cpu(), 2)
    assert (broken.status, broken.subject) == ("FAIL", "symm_mem")
    assert "it needs a CUDA device" in broken.detail and "To mend" in broken.text()
    assert (working.status, working.subject) == ("ok", "host")


def greet(rank):
    return 0


def hang(*arguments):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as in a library call that never returns
    signal.pause()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ranks_that_hang_are_stopped(monkeypatch):
    assert launch(greet, settings=on_cpu(), ranks=1) == 0  # so that the deadline finds ranks up
    before = set(ranks_of(os.getpid()))
    monkeypatch.setattr(trial, "_try_on_rank", hang)
    monkeypatch.setattr(trial, "_START_SECONDS", 0)
    ranks, host = trial.try_transports(["host"], on_cpu(timeout=3), 2)
    assert ranks.status == "FAIL" and "stopped after 3 s" in ranks.detail
    assert host.status == "skip"
    assert set(ranks_of(os.getpid())) <= before


@pytest.mark.parametrize("field", ["expand_x", "assist_info", "combine"])
def test_one_wrong_value_fails_the_trial(field):
    class Faulty(Exchange):
        def dispatch(self, *arguments):
            got = super().dispatch(*arguments)
            if field != "combine":
                getattr(got, field)[0, 2] += 1
            return got

        def combine(self, y, got, out):
            super().combine(y, got, out=out)
            out[3, 5] += field == "combine"
            return out

    with Faulty(trial._CONFIG, device="cpu") as exchange, pytest.raises(Error, match=field):
        trial._play(exchange, seed=0)


@pytest.mark.parametrize(
    ("answer", "torch_cuda", "status", "words"),
    [
        ((13000, 0), "12.8", "ok", "serves CUDA 13.0"),
        ((12020, 0), "12.8", "ok", "serves CUDA 12.2"),
        ((12080, 0), "13.0", "FAIL", "update the driver"),
        ((13000, 0), None, "FAIL", "CPU build"),
        ((13000, 802), "13.0", "FAIL", "error 802"),
        ((13000, 100), "13.0", "warn", "CUDA_VISIBLE_DEVICES='9'"),
        (None, None, "warn", "no NVIDIA driver"),
    ],
)
def test_the_driver(monkeypatch, answer, torch_cuda, status, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "9")
    finding = machine.check_driver(answer, torch_cuda, required=False)
    assert finding.status == status and words in finding.detail + finding.remedy


def test_peer_access_names_the_pairs_that_lack_it():
    assert machine.check_peer_access(4, []).status == "ok"
    assert "GPUs 0-2, 1-3" in machine.check_peer_access(4, [(0, 2), (1, 3)]).detail


def test_the_compilers(monkeypatch):
    pytest.importorskip("cuda.bindings")
    pytest.importorskip("triton")
    assert machine.check_nvrtc("sm_90a").status == "ok"
    assert machine.check_nvrtc("sm_999").status == "FAIL"
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "no-such-compiler" in machine.check_triton().detail


def test_a_compiler_that_spills(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("EPMOE_CACHE_DIR", str(tmp_path))
    sources = [hoarding_source(tmp_path, 200)]
    monkeypatch.setattr(machine.experts, "example_sources", lambda arch: sources)
    finding = machine.check_nvrtc("sm_90a")
    assert finding.status == "FAIL" and "spill" in finding.detail and "12.8" in finding.remedy


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for name, status in (("folder", "ok"), ("file/folder", "warn")):
        monkeypatch.setenv("EPMOE_CACHE_DIR", str(tmp_path / name))
        assert machine.check_cache().status == status


def test_mps_is_missed_only_by_ranks_that_share_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(mps.PIPES, str(tmp_path))
    assert [machine.check_mps(share).status for share in (True, False)] == ["warn", "skip"]


@pytest.mark.parametrize(
    ("argument", "words"),
    [("rank=2", "'ranks'"), ("ranks=9", "got 9"), ("device=tpu", "'tpu'"), ("timeout=0", "got 0")],
)
def test_bad_settings(capsys, argument, words):
    assert cli.main(["doctor", argument]) == 2
    printed = capsys.readouterr()
    assert words in printed.err and not printed.out
