"""Real vLLM engines with and without the plugin, all started side by side on one GPU.

They need about 80 GB of its memory. They avoid any MPS daemon: its clients can keep each other off
the SMs, and cannot safely be killed. Logs and reports stay in pytest's folder `vllm-engines`.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from harness import NO_GPU
from harness.pools import rank_environment

from integrations.servers import checkpoints, needs

pytestmark = [pytest.mark.gpu, NO_GPU, needs("vllm")]

SECONDS = int(os.environ.get("EPMOE_TEST_ENGINE_SECONDS", 400))
TP = {"tensor_parallel_size": 2}
EP = {"enable_expert_parallel": True}
DP_EP = EP | {"data_parallel_size": 2, "all2all_backend": "allgather_reducescatter"}
TRITON_KERNELS = {"moe_backend": "triton"}  # they come with vLLM, and compile quickly
IN_STEP = {"async_scheduling": False}  # or Gloo finds a dead peer first, in the next step
BALANCING = {"num_redundant_experts": 4, "window_size": 8, "step_interval": 16, "use_async": False}
EPLB = {"enable_eplb": True, "eplb_config": BALANCING | {"communicator": "torch_gloo"}}


class Engine(NamedTuple):
    model: str
    options: dict = {}
    compiled: bool = False
    like: str | None = None  # for an engine with the plugin, the stock one to compare it with
    routing: str = "epmoe's gate and top-k"
    dies: bool = False
    nodes: bool = False  # whether each rank poses as a node of its own

    @property
    def ranks(self):
        return 2 if {"tensor_parallel_size", "data_parallel_size"} & set(self.options) else 1


# Each model has two stock engines, on one rank and on two. Their difference is the limit.
ENGINES = {
    "stock-one": Engine("qwen", compiled=True),
    "stock-tp": Engine("qwen", TP),
    "one": Engine("qwen", compiled=True, like="stock-one"),
    "tp": Engine("qwen", TP, like="stock-tp"),
    "tp-ep": Engine("qwen", TP | EP, like="stock-tp"),
    "dp-ep": Engine("qwen", DP_EP, compiled=True, like="stock-one"),
    "nodes": Engine("qwen", DP_EP | IN_STEP, like="stock-one", dies=True, nodes=True),
    "stock-fp8": Engine("fp8"),
    "stock-fp8-tp": Engine("fp8", TP),
    "fp8-one": Engine("fp8", like="stock-fp8"),
    "fp8-dp-ep": Engine("fp8", DP_EP | IN_STEP, like="stock-fp8", dies=True),
    "stock-glm": Engine("glm"),
    "stock-glm-tp": Engine("glm", TP),
    "glm-one": Engine("glm", like="stock-glm", routing="vLLM's gate, epmoe's top-k"),
    "glm-eplb": Engine("glm", DP_EP | EPLB, like="stock-glm", routing="vLLM's gate and top-k"),
    "stock-gpt_oss": Engine("gpt_oss", TRITON_KERNELS),
    "stock-gpt_oss-tp": Engine("gpt_oss", TRITON_KERNELS | TP),
    "gpt_oss-one": Engine("gpt_oss", like="stock-gpt_oss"),
}
OURS = [name for name, engine in ENGINES.items() if engine.like]
SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1", "MASTER_ADDR": "127.0.0.1", "LOCAL_RANK": "0",
    "LOCAL_WORLD_SIZE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1", "PYTHONUNBUFFERED": "1",
    # These take minutes to compile, or need a GPU for each rank.
    "VLLM_USE_DEEP_GEMM": "0", "VLLM_DEEP_GEMM_WARMUP": "skip", "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}  # fmt: skip


def stock_pair(name):
    model = ENGINES[name].model
    return [other for other, engine in ENGINES.items() if engine.model == model and not engine.like]


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]


def launch(name, port, scratch, folder):
    engine = ENGINES[name]
    job = engine._asdict() | {"name": name, "ranks": engine.ranks, "plugin": bool(engine.like)}
    job |= {"model": str(scratch / engine.model), "reports": str(folder), "seconds": SECONDS}
    shared = rank_environment() | SETTINGS | {"EPMOE_VLLM": str(int(job["plugin"]))}
    shared |= {"MASTER_PORT": str(port), "WORLD_SIZE": str(engine.ranks)}
    shared |= {"VLLM_CACHE_ROOT": str(scratch / name), "CUDA_MPS_PIPE_DIRECTORY": str(scratch)}
    shared.pop("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", None)
    if gpus := os.environ.get("EPMOE_TEST_GPUS_WITHOUT_MPS"):
        shared["CUDA_VISIBLE_DEVICES"] = gpus
    command = [sys.executable, "-m", "integrations.servers.vllm_engine", json.dumps(job)]
    for rank in range(engine.ranks):
        own = {"RANK": str(rank), "NCCL_HOSTID": f"rank-{rank}"}  # NCCL refuses a shared GPU
        own |= {"GROUP_RANK": str(rank)} if engine.nodes else {}
        with (folder / f"{name}.{rank}.log").open("w") as log:
            yield subprocess.Popen(command, env=shared | own, stdout=log, stderr=log)


def supervise(running):
    """Until all have ended, or the time is up. A rank that fails takes its peer with it."""
    deadline = time.monotonic() + SECONDS + 30
    while time.monotonic() < deadline:
        if all(rank.poll() is not None for ranks in running for rank in ranks):
            return
        failed = [ranks for ranks in running if any(rank.poll() for rank in ranks)]
        time.sleep(1)
        for rank in (rank for ranks in failed for rank in ranks):
            rank.kill()


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    """Runs the engines that the selected tests need."""
    folder, running = tmp_path_factory.mktemp("vllm-engines", numbered=False), []
    tests = [item for item in request.session.items if item.module is request.module]
    ours = {test.callspec.params["name"] for test in tests}
    wanted = ours.union(*map(stock_pair, ours))
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for model in {ENGINES[name].model for name in wanted}:
                checkpoints.write(Path(scratch, model), checkpoints.MODELS[model])
            for name, port in zip(sorted(wanted), free_ports(len(wanted)), strict=True):
                running.append(list(launch(name, port, Path(scratch), folder)))
            supervise(running)
        finally:
            for rank in (rank for ranks in running for rank in ranks):
                rank.kill()
                rank.wait(60)
    return folder


def reported(folder, name, part, ranks=None):
    """That part of each rank's report."""
    paths = [folder / f"{name}.{rank}.json" for rank in range(ranks or ENGINES[name].ranks)]
    reports = [json.loads(path.read_text()) if path.exists() else {} for path in paths]
    if not all(part in report for report in reports):
        logs = sorted(folder.glob(f"{name}.*.log"))
        tails = [f"--- {log}\n{log.read_text(errors='replace')[-2500:]}" for log in logs]
        pytest.fail("\n".join([f"{name} did not report its {part}", *tails]), pytrace=False)
    return [report[part] for report in reports]


def distance(folder, name, other, phase, part="scores"):
    """The mean absolute difference between two engines' log-probabilities."""
    ours, theirs = (
        {key: value for scores in reported(folder, *which) for key, value in scores[phase].items()}
        for which in ((name, part), (other, "scores"))
    )
    assert part == "control" or ours.keys() == theirs.keys()
    gaps = torch.cat([torch.tensor(ours[key]) - torch.tensor(theirs[key]) for key in ours])
    return float(gaps.abs().mean())


@pytest.mark.parametrize("name", OURS)
def test_log_probabilities_are_as_near_to_stock_as_its_own(folder, name):
    like, found = ENGINES[name].like, []
    for phase in ("prefill", "decode"):
        ours, limit = (
            distance(folder, name, like, phase),
            distance(folder, *stock_pair(name), phase),
        )
        control = distance(folder, name, like, phase, "control")
        print(f"{name}, {phase}: {ours:.5f}; stock's own {limit:.5f}; control {control:.5f}")
        found.append((ours, limit, control))
    assert all(ours <= limit < control for ours, limit, control in found), found


@pytest.mark.parametrize("name", OURS)
def test_layers_are_fused_and_replayed_and_nothing_compiles_late(folder, name):
    engine = ENGINES[name]
    fused = torch.cuda.get_device_capability() == (9, 0) and not engine.nodes
    path = "fused" if fused else "staged"
    for paths in reported(folder, name, "paths"):
        assert paths == [f"{path}, with {engine.routing}"] * checkpoints.LAYERS
    assert min(reported(folder, name, "kernels")) > 0
    assert min(reported(folder, name, "replays")) >= 60  # of 69 decode steps
    assert not any(reported(folder, name, "late_kernels"))
    assert all(reported(folder, name, "experts_moved")) == ("enable_eplb" in engine.options)
    assert not any(reported(folder, engine.like, "paths"))


@pytest.mark.parametrize("name", [name for name in OURS if ENGINES[name].dies])
def test_a_peer_that_dies_under_a_replay_is_an_error(folder, name):
    assert reported(folder, name, "death", ranks=1)[0].startswith("PeerError")
