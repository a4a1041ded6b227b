"""The server of `examples/` and `docs/server.md`."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness.pools import free_port, rank_environment
from harness.victims import TIMEOUT, Fate, strike_at

from epmoe import PeerError, reference

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "decode_server.py"
# Of each rank: idle, the smallest graph, the victim, and more than a batch.
REQUESTS = 0, 1, 3, 11


def decoded(example, state, steps):
    x = state[None].double()
    for _ in range(steps):
        for router, gate_up, down in map(example["load_weights"], range(2)):
            normal = F.rms_norm(x, x.shape[1:])
            weights, ids = reference.route(normal @ router.double().T, example["TOP_K"])
            x = x + reference.layer(normal, ids, weights, gate_up, down)
    return x[0].float()


def serve_through_a_loss(rank, folder, how, point):
    example, fate = runpy.run_path(str(EXAMPLE)), Fate(rank, 2)
    if rank.index == 0:
        example["save_checkpoint"](folder)
    rank.barrier()
    generator = torch.Generator().manual_seed(rank.index)
    states = torch.randn(REQUESTS[rank.index], example["HIDDEN"], generator=generator)
    requests = [(state, 7 + number) for number, state in enumerate(states)]
    scheduler, config = example["Scheduler"](requests), example["make_config"](rank.size)
    with rank.exchange(config) as exchange:  # compiles, under a long timeout
        example["Decoder"](exchange, folder).step(states[:1])

    with fate, rank.exchange(config, timeout=TIMEOUT) as exchange:
        decoder = example["Decoder"](exchange, folder)
        if fate.is_victim:
            strike_at(rank, how, *point)
            with pytest.raises(PeerError, match="rank 2 is excluded"):
                example["serve"](decoder, scheduler)
            return
        assert example["serve"](decoder, scheduler) == [2]
        if how == "stop":
            fate.wake()

    for layer in decoder.layers:
        assert not layer.placement[2] and len(set().union(*layer.placement)) == config.num_experts
    assert len(scheduler.finished) == len(requests)
    for request in requests:  # they may finish in any order
        expected = decoded(example, *request)
        assert min((state - expected).abs().max() for state, _ in scheduler.finished) < 1e-4


@pytest.mark.parametrize(
    ("how", "point"), [("stop", ("check", 7)), ("kill", ("_fetch", 3))], ids=["step", "rebalance"]
)
def test_no_request_of_a_live_rank_is_lost(ranks, device, tmp_path, how, point):
    options = {"device": device, "fresh": True, "dying": [2] * (how == "kill")}
    ranks.run(serve_through_a_loss, tmp_path, how, point, **options)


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


def test_under_torchrun_the_example_restarts_and_then_outlives_a_rank(tmp_path):
    (script := tmp_path / "mortal.py").write_text(MORTAL)
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=3",
        "--max-restarts=1",
    ]
    command += [
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        str(script),
        "--lose=1",
        "--timeout=5",
    ]
    environment = rank_environment() | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "exitcode: -9" in done.stderr, done.stderr
    assert sorted(done.stdout.splitlines()[-2:]) == [
        "rank 0: 0 of 0 requests, lost [1]",
        "rank 2: 8 of 8 requests, lost [1]",
    ]


def test_the_docs_quote_the_example():
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "server.md").read_text(), re.DOTALL
    )
    assert blocks and all(block in EXAMPLE.read_text() for block in blocks)
