"""`epmoe run trace_layer=all`, and its section of the report."""

import json

import pytest
import torch
from harness import EVERY, on_ranks

import epmoe
from cli.test_run_checks import NARROW, flip_a_bit, run_job
from epmoe.cli.compose import compose
from epmoe.cli.report import fields
from epmoe.cli.run import RunSettings, make_plan
from epmoe.cli.trace_file import Trace
from epmoe.layer import parts

SHAPE = ["model.num_experts=8", "model.top_k=2", *NARROW, "tokens=3", "trace_layer=all"]
PLACEMENTS = ("linear", "one_plan", "per_layer")
# Each layer has its own hot experts. The halves have 14 and 15 tokens, and differ.
_ODDS = torch.tensor([[9.0, 9, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 9, 1, 1, 9]])
IDS = torch.stack(
    [
        odds.expand(29, -1).multinomial(2, generator=torch.Generator().manual_seed(0))
        for odds in _ODDS
    ]
)


def workload(folder, ids=IDS):
    folder.mkdir(exist_ok=True)
    path = folder / "trace.safetensors"
    path.write_bytes(Trace("", 8, [1, 3], ids, [ids.shape[1]]).to_bytes())
    return f"workload={path}"


def study_on(rank, folder, *options):
    return run_job(rank, folder, [*SHAPE, workload(folder / str(rank.index)), *options])


def load_of(ids):
    return ids.flatten().bincount(minlength=8)


@on_ranks(4, transports=EVERY)
def test_every_layer_is_planned_on_one_half_and_measured_on_the_other(rank, tmp_path):
    status, record = study_on(rank, tmp_path)
    assert status == 0, record["checks"]
    assert ("graph replay" in record["checks"]) == record["graph"]
    study = record["whole_model"]
    counts = [study[name] for name in ("layers", "planned_tokens", "measured_tokens", "steps")]
    assert counts == [[1, 3], 14, 15, 2]
    for index, ids in enumerate(IDS):
        expected = {
            "linear": None,
            "one_plan": epmoe.plan_placement(load_of(IDS[:, :14]), 4),
            "per_layer": epmoe.plan_placement(load_of(ids[:14]), 4),
        }
        assert expected["one_plan"] != expected["per_layer"]
        for name, placement in expected.items():
            result, held = study[name][index], torch.tensor(placement or range(8)).view(4, 2)
            assert result["placement"] == placement and result["layer_us"] > 0
            assert result["rows_per_rank"] == load_of(ids[14:])[held].sum(1).tolist()
            steps = ids[14:].repeat(2, 1)[:24].split(12)
            busiest = sum(int(load_of(step)[held].sum(1).max()) for step in steps)
            assert result["step_imbalance"] == pytest.approx(busiest / (2 * 6))


@on_ranks(4)
def test_a_study_with_replicas_and_a_shared_rank(rank, tmp_path):
    options = "spare_slots=2 model.shared_experts=1 shared_ranks=1 combine=reduced"
    status, record = study_on(rank, tmp_path, *options.split(), "placement=planned")
    assert status == 0, record["checks"]
    for name, slots in zip(PLACEMENTS, (0, 10, 10), strict=True):
        for result in record["whole_model"][name]:
            shared, *routed = result["rows_per_rank"]
            assert (shared, sum(routed)) == (15, 30)
            assert sum(map(len, result["placement"] or [])) == slots


@on_ranks(4, transports=("host",))
@pytest.mark.parametrize("check", ["layer", "combine"])
def test_a_fault_in_the_last_step_of_the_last_layer_fails_the_run(rank, tmp_path, check):
    owner, name, damage, before = {
        # Calls ahead of that step: the run's first layer, five placed layers, and one step.
        "layer": (parts, "expert_ffn", torch.Tensor.zero_, 2 + 5 * 4 + 1),
        "combine": (epmoe.Exchange, "combine", flip_a_bit, 4 + 5 * 6 + 2),
    }[check]
    sound, calls = getattr(owner, name), []

    def faulty(*arguments, **options):
        calls.append(result := sound(*arguments, **options))
        if len(calls) == before + 1:
            damage(result)
        return result

    with pytest.MonkeyPatch.context() as patch:
        if rank.index == 1:
            patch.setattr(owner, name, faulty)
        status, record = study_on(rank, tmp_path)
    assert status == 1 and record["checks"][check]["failed_ranks"]
    assert record["mismatch_in"] == {"layer": 3, "placement": "per_layer"}
    assert not {"stages_us", "whole_model"} & set(record)


@pytest.mark.parametrize(
    ("option", "tokens", "message"),
    [
        ("workload=zipf", 2, "needs a trace, but workload=zipf"),
        ("trace_layer=every", 2, "number, all or null; got 'every'"),
        ("trace_layer=2", 2, "one of 1, 3; got 2"),
        ("seed=0", 1, "at least 2 tokens; this trace has 1"),
    ],
)
def test_a_study_that_cannot_run_is_refused(tmp_path, option, tokens, message):
    keys = [*SHAPE, "device=cpu", workload(tmp_path, IDS[:, :tokens]), option]
    with pytest.raises(epmoe.ConfigError, match=message):
        make_plan(compose("run", RunSettings, keys))


@on_ranks(4, transports=("host",))
def store_a_study(rank, tmp_path):
    assert study_on(rank, tmp_path)[0] == 0


def test_the_report_shows_a_studys_numbers(ranks, tmp_path):
    pytest.importorskip("matplotlib")
    from cli.test_report import report, store
    from epmoe.cli.report import whole_model

    store_a_study(ranks, 4, "host", tmp_path=tmp_path)
    record = json.loads((tmp_path / "results.jsonl").read_text()) | {"shared_gpu": True}
    study = record["whole_model"]
    loads, means, times, steps = whole_model.figure(fields.result(record, "")).axes
    page = report(tmp_path / "page", store(tmp_path / "run", record))
    assert (tmp_path / "page/run-1-layers.png").exists()
    assert f"measured on {record['hardware']}; * ranks shared one GPU" in page.text
    for index, name in enumerate(PLACEMENTS):
        imbalances = [max(layer["rows_per_rank"]) / 7.5 for layer in study[name]]
        us = [layer["layer_us"] for layer in study[name]]
        assert list(loads.lines[index].get_xdata()) == [1, 3]
        assert list(loads.lines[index].get_ydata()) == pytest.approx(imbalances)
        assert list(1e3 * times.lines[index].get_ydata()) == pytest.approx(us)
        assert 1 + means.patches[index].get_height() == pytest.approx(sum(imbalances) / 2)
        assert steps.patches[index].get_height() == pytest.approx(sum(us) / 1e3)
        (row,) = (row for row in page.rows if row[0] == loads.lines[index].get_label())
        assert row[1:3] == [f"{sum(imbalances) / 2:.2f}", f"{max(imbalances):.2f}"]
        assert row[4][-1] == "*"
        assert float(row[4][:-1].replace(",", "")) == pytest.approx(sum(us), rel=0.01)

    for damage, message in (
        ({"layers": []}, "'layers' must be a list of layer numbers"),
        ({"one_plan": study["one_plan"][:1]}, "'one_plan' must be a list of 2"),
        ({"linear": [study["linear"][0], {}]}, r"linear\[1\]: the field 'rows_per_rank'"),
    ):
        with pytest.raises(epmoe.ConfigError, match=message):
            fields.result(record | {"whole_model": study | damage}, "")
