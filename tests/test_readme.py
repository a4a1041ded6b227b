"""The README's program runs as it stands, under torchrun, and gives the reference's result."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import NO_GPU
from harness.bounds import assert_rows_within_rounding
from harness.pools import free_port, rank_environment

from epmoe import reference

README = Path(__file__).parents[1] / "README.md"
ON_GPU = [pytest.mark.gpu, NO_GPU]
TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
# Runs the program unchanged, then saves the tensors that it has left behind.
KEEP_TENSORS = """
import os, runpy, torch

left = runpy.run_path("moe.py", run_name="__main__")
tensors = {name: left[name].cpu() for name in ("x", "router", "gate_up", "down", "out")}
torch.save(tensors, f"rank{os.environ['RANK']}.pt")
"""


def first_gpus(count):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join(visible.split(",")[:count] if visible else map(str, range(count)))


@pytest.mark.parametrize(
    ("gpus", "devices"),
    [
        pytest.param(0, ["cpu", "cpu"], id="no_gpu"),
        pytest.param(1, ["cuda:0"], id="one_rank", marks=ON_GPU),
        pytest.param(1, ["cuda:0", "cuda:0"], id="shared_gpu", marks=ON_GPU),
        pytest.param(2, ["cuda:0", "cuda:1"], id="own_gpus", marks=[*ON_GPU, TWO_GPUS]),
    ],
)
def test_the_program_runs_under_torchrun(tmp_path, gpus, devices):
    (program,) = re.findall(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "moe.py").write_text(program, encoding="utf-8")
    (tmp_path / "keep.py").write_text(KEEP_TENSORS)
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={len(devices)}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "keep.py"]
    environment = rank_environment() | {"CUDA_VISIBLE_DEVICES": first_gpus(gpus)}
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr

    ranks = [torch.load(tmp_path / f"rank{index}.pt") for index in range(len(devices))]
    router, gate_up, down = (ranks[0][name] for name in ("router", "gate_up", "down"))
    for index, (left, device) in enumerate(zip(ranks, devices, strict=True)):
        assert f"rank {index}: [8, 256] on {device}" in done.stdout
        x = left["x"]
        assert index == 0 or not torch.equal(x, ranks[0]["x"])
        weights, ids = reference.route(x.double() @ router.double().T, 4)
        expected = reference.layer(x, ids, weights, gate_up, down)
        assert_rows_within_rounding(left["out"], expected, fp8=False)
