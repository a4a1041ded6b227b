"""The server of `examples/` and `docs/server.md`."""

import re
import runpy
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from harness.pools import free_port, rank_environment

from epmoe import reference

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "decode_server.py"
REQUESTS = (0, 1, 3, 6)  # of each rank: idle, the smallest graph, padded, and more than a batch


def decoded(example, state, steps):
    x = state[None].double()
    for _ in range(steps):
        for router, gate_up, down in map(example["load_weights"], range(2)):
            normal = F.rms_norm(x, x.shape[1:])
            weights, ids = reference.route(normal @ router.double().T, example["CONFIG"].top_k)
            x = x + reference.layer(normal, ids, weights, gate_up, down)
    return x[0].float()


def serve_with_a_stall(rank, timeout):
    example = runpy.run_path(str(EXAMPLE))

    class Stalling(example["Scheduler"]):
        calls = 0

        def next_batch(self):
            self.calls += 1
            if rank.index == 2 and self.calls == 3:
                time.sleep(timeout + 1)
            return super().next_batch()

    generator = torch.Generator().manual_seed(rank.index)
    states = torch.randn(REQUESTS[rank.index], example["CONFIG"].hidden, generator=generator)
    requests = [(state, 3 + number) for number, state in enumerate(states)]
    scheduler = Stalling(requests)
    restarts = example["serve"](scheduler, rank.device, timeout, attempts=5)

    assert restarts >= 1 and len(scheduler.finished) == len(requests)
    for request in requests:  # they may finish in any order
        expected = decoded(example, *request)
        assert min((state - expected).abs().max() for state, _ in scheduler.finished) < 1e-4


def test_requests_survive_a_stalled_rank(ranks, device):
    # Fresh ranks, because the failed exchange may be the one that NVSHMEM serves.
    ranks.run(serve_with_a_stall, 2.0, device=device, fresh=True)


# Rank 1 is killed in its first step. Stale keys break only some restarts, so one is looked for.
MORTAL = f"""
import os, runpy, signal, torch, epmoe

def check(exchange, original=epmoe.Exchange.check):
    store = torch.distributed.group.WORLD.get_group_store()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
        assert not store.check(["stale"])
    elif exchange.rank == 1:
        store.add("stale", 1)
        os.kill(os.getpid(), signal.SIGKILL)
    original(exchange)

epmoe.Exchange.check = check
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


def test_the_example_restarts_under_torchrun(tmp_path):
    (script := tmp_path / "mortal.py").write_text(MORTAL)
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--max-restarts=1",
    ]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", str(script)]
    environment = rank_environment() | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "exitcode: -9" in done.stderr, done.stderr
    assert sorted(done.stdout.splitlines()[-2:]) == [
        "rank 0: 0 requests, 0 restarts",
        "rank 1: 2 requests, 0 restarts",
    ]


def test_the_docs_quote_the_example():
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "server.md").read_text(), re.DOTALL
    )
    assert blocks and all(block in EXAMPLE.read_text() for block in blocks)
