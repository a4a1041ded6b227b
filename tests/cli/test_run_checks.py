"""What the ranks of `epmoe run` do: it passes on every model, and fails on each kind of fault."""

import json

import pytest
import torch
from harness import on_ranks

import epmoe
from epmoe.cli import ranks as job_ranks
from epmoe.cli.compose import compose, model_names
from epmoe.cli.folder import RunFolder
from epmoe.cli.run import RunSettings, job, make_plan, run_rank, staged
from epmoe.layer import parts

NARROW = ["model.hidden=64", "model.intermediate=16"]


def run_job(rank, folder, overrides):
    """The exit status and the record."""
    place = [f"device={rank.device.type}", f"transport={rank.transport}", f"ranks={rank.size}"]
    plan = make_plan(compose("run", RunSettings, [*place, "repeats=1", *overrides]))
    seat = job_ranks.Rank(rank.device, False, "gloo", rank.index, rank.size, rank.control)
    status = run_rank(seat, plan, RunFolder(folder))
    rank.barrier()
    return status, json.loads((folder / "results.jsonl").read_text())


@on_ranks(4)
@pytest.mark.parametrize("model", model_names())
def test_every_model_passes(rank, tmp_path, model):
    status, record = run_job(rank, tmp_path, [f"model={model}", *NARROW])
    assert status == 0 and record["passed"] and record["model"] == model


@on_ranks(4)
@pytest.mark.parametrize(
    "options",
    [
        "combine=reduced dtype=float16",
        "quantize=fp8 model.hidden=144",
        "quantize=int8 dtype=float32 model=glm4_5",
        "model=deepseek_v2 shared_ranks=2",
        "model=qwen3_5_35b tile_order=row_major quantize=fp8 workload=uneven",
        "model=deepseek_v2 tile_order=grouped model.expert_bias=true",
        "model.num_experts=3 model.top_k=2 model.activation=relu2",
    ],
)
def test_every_option_passes(rank, tmp_path, options):
    assert run_job(rank, tmp_path, [*NARROW, *options.split()])[0] == 0


@on_ranks(4, 8, transports=("nvshmem", "nvshmem_from_nccl"), timeout=300)
@pytest.mark.parametrize("shape", ["model=default tokens=8", "model=deepseek_v3 tokens=128"])
def test_full_size_models_pass(rank, tmp_path, shape):
    status, record = run_job(rank, tmp_path, shape.split())
    assert status == 0 and record["checks"]["graph replay"]["error"] == 0


@on_ranks(4, transports=("host",))
def test_the_tile_order_reaches_the_experts(rank, tmp_path):
    orders = []

    def noting(*arguments, **options):
        orders.append(options["tile_order"])
        return epmoe.expert_ffn(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staged, "expert_ffn", noting)
        status, record = run_job(rank, tmp_path, [*NARROW, "tile_order=column_major"])
    assert status == 0 and not record["fused"]
    assert orders == ["column_major"] * 3  # the check, the stage and the whole layer


def flip_a_bit(tensor):
    tensor.view(torch.uint8).view(-1)[0] ^= 1


FAULTS = {
    "router logits": (job, "project", lambda logits: logits[0, 0].sub_(0.01)),
    "route ids": (parts, "route", lambda routed: routed[1][0].copy_(routed[1][0].roll(1))),
    "route weights": (parts, "route", lambda routed: routed[0][0].mul_(1.001)),
    "expand_x": (epmoe.Exchange, "dispatch", lambda got: flip_a_bit(got.expand_x)),
    "recv_count": (epmoe.Exchange, "dispatch", lambda got: got.recv_count.sub_(1)),
    "combine": (epmoe.Exchange, "combine", flip_a_bit),
    "layer": (parts, "expert_ffn", lambda y: y[0].zero_()),  # one pair of one token
}


@on_ranks(4, transports=("host",))
@pytest.mark.parametrize("check", FAULTS)
def test_a_fault_on_one_rank_fails_the_run(rank, tmp_path, check):
    owner, name, damage = FAULTS[check]
    sound = getattr(owner, name)

    def faulty(*arguments, **options):
        damage(result := sound(*arguments, **options))
        return result

    with pytest.MonkeyPatch.context() as patch:
        if rank.index == 2:
            patch.setattr(owner, name, faulty)
        status, record = run_job(rank, tmp_path, ["model=kimi_k2", *NARROW])
    assert status == 1 and not record["passed"] and "stages_us" not in record
    assert record["checks"][check]["failed_ranks"]
