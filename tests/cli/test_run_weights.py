"""`epmoe run` with each format of weights, and with an activation that has parameters."""

import dataclasses
import json

import pytest
import torch
import yaml
from harness import on_ranks

from epmoe import Activation, ConfigError, reference
from epmoe.cli import ranks as job_ranks
from epmoe.cli.compose import compose
from epmoe.cli.folder import RunFolder
from epmoe.cli.report import tables
from epmoe.cli.report.results import read_results
from epmoe.cli.run import RunSettings, checks, make_plan, run_rank
from epmoe.cli.run.workload import Workload
from epmoe.formats import format_of

SMALL = (
    "model.num_experts=6 model.top_k=3 model.hidden=192 model.intermediate=64 tokens=4 repeats=1"
)
FORMATS = {"fp8": "FP8", "fp8_channel": "per-channel FP8", "mxfp4": "MXFP4", "int4": "INT4"}


def plan_of(overrides):
    return make_plan(compose("run", RunSettings, overrides.split()))


@on_ranks(4)
@pytest.mark.parametrize(
    "options",
    [
        "weights=fp8 model=glm4_5 quantize=fp8",
        "weights=fp8 quantize=int8 model.activation=relu2 dtype=float16",
        "weights=fp8_channel model=deepseek_v4 shared_ranks=1",
        "weights=fp8_channel model=qwen3_5_35b quantize=fp8 tile_order=row_major",
        "weights=mxfp4 model=gpt_oss_20b quantize=fp8",
        "weights=int4 model=kimi_k2_5 model.num_experts=3 model.activation={name:situ,limit:2}",
    ],
)
def test_every_format_passes_and_is_named_in_the_report(rank, tmp_path, options):
    place = f"device={rank.device.type} transport={rank.transport} ranks={rank.size}"
    plan = plan_of(f"{place} {SMALL} {options}")
    seat = job_ranks.Rank(rank.device, False, "gloo", rank.index, rank.size, rank.control)
    assert run_rank(seat, plan, RunFolder(tmp_path), quiet=True) == 0
    rank.barrier()
    (source,) = read_results([str(tmp_path)]).runs
    assert f"and {plan.settings.weights} weights" in tables.describe_run(source.run)
    assert source.run["expert_kernel"].endswith(
        "cpu" if rank.device.type == "cpu" else plan.format.for_rows(plan.config.quantize).suffix
    )


@pytest.mark.parametrize("weights", FORMATS)
def test_the_check_sees_an_expert_with_anothers_scales(weights):
    work = Workload(plan_of(f"device=cpu {SMALL} weights={weights}"), torch.device("cpu"))
    x, own = work.tokens[0], work.expert(0)
    assert format_of(own["down"], own["down_scales"]).name == FORMATS[weights]
    ids, shares = torch.zeros(len(x), 1, dtype=torch.int32), torch.ones(len(x), 1)
    right = reference.expert(x, **own).to(x.dtype)
    wrong = reference.expert(x, **own | {"down_scales": work.expert(1)["down_scales"]}).to(x.dtype)
    assert 0.1 < right.float().std() < 3
    assert checks.check_layer(work, x, ids, shares, right).passed
    assert not checks.check_layer(work, x, ids, shares, wrong).passed


def test_shrunk_experts_fit_their_format():
    assert plan_of("device=cpu tokens=1 weights=mxfp4").model.intermediate == 64  # from 80


def test_a_mapping_replaces_the_models_activation_and_is_saved(tmp_path):
    settings = compose("run", RunSettings, ["model=deepseek_v4", "model.activation={name:situ}"])
    assert settings.model.expert_activation() == Activation("situ")
    settings = compose("run", RunSettings, ["model=deepseek_v4", "model.activation.limit=3"])
    (saved := tmp_path / "saved.yaml").write_text(yaml.safe_dump(dataclasses.asdict(settings)))
    again = compose("run", RunSettings, [f"model={saved}"]).model.expert_activation()
    assert again == Activation("clamped_swiglu", alpha=1, beta=0, limit=3)


def test_run_json_keeps_its_format_when_the_kernel_is_added(tmp_path):
    folder = RunFolder.create("run", compose("run", RunSettings, [f"output={tmp_path}"]))
    before = json.loads((tmp_path / "run.json").read_text())
    folder.describe(facts := {"weights": "int4", "expert_kernel": "cpu"})
    assert json.loads((tmp_path / "run.json").read_text()) == before | facts | {"format": 1}
    assert {path.name for path in tmp_path.iterdir()} == {"run.json", "config.yaml"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "weights=nvfp4",
            "weights must be one of null, fp8, fp8_channel, mxfp4, int4; got 'nvfp4'",
        ),
        ("weights=mxfp4 model.hidden=96", "MXFP4 weights, model.hidden .* of 64, got 96"),
        ("weights=fp8 model.intermediate=24", "FP8 weights, model.intermediate .* of 16, got 24"),
        ("model.activation={limit:2}", "model.activation must be one of swiglu, .*; got None"),
        ("model.activation={name:situ,cap:2}", "of name, alpha, beta, limit, up_limit; got 'cap'"),
        ("model.activation={name:swiglu,limit:2}", "model.activation: .*'swiglu' has no limit"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        plan_of(f"device=cpu {overrides}")
