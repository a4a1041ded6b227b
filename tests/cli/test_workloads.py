"""The workloads of `epmoe run`, the load that it stores, and its straggler."""

import time

import pytest
import torch
from harness import on_ranks

from cli.test_run_checks import NARROW, run_job
from epmoe.cli.compose import compose
from epmoe.cli.run import RunSettings, make_plan
from epmoe.cli.run.routes import shipped_traces
from epmoe.cli.run.timing import straggler
from epmoe.cli.trace_file import read_trace
from epmoe.layer import parts

GRANITE = ["model=granite_1b", *NARROW, "tokens=32"]


def routes_of(*overrides):
    return make_plan(compose("run", RunSettings, ["device=cpu", *GRANITE, *overrides])).routes


@on_ranks(4)
@pytest.mark.parametrize(
    "options",
    [
        "workload=zipf tile_order=column_major",
        "workload=uneven profile=true",
        "workload=hot placement=planned spare_slots=4",
        "workload=granite profile=true",
    ],
)
def test_every_workload_passes_and_its_load_adds_up(rank, tmp_path, options):
    status, record = run_job(rank, tmp_path, [*GRANITE, *options.split()])
    assert status == 0, record["checks"]
    counts = torch.tensor(record["tokens_per_rank"])
    pairs, tokens = torch.tensor(record["traffic_pairs"]), torch.tensor(record["traffic_tokens"])
    assert counts.tolist() == ([32, 0, 16, 0] if "uneven" in options else [32] * 4)
    assert pairs.sum(1).tolist() == (8 * counts).tolist()
    assert pairs.sum(0).tolist() == record["rows_per_rank"]
    assert record["rows_per_rank"] == record[f"rows_per_rank_{record['placement']}"]
    assert (tokens <= pairs.minimum(counts[:, None])).all() and (pairs <= 8 * tokens).all()
    per_expert = torch.tensor(record["rows_per_expert"])
    assert per_expert.view(4, 8).sum(1).tolist() == record["rows_per_rank_linear"]
    if "hot" in options:
        hot = int(per_expert.argmax())
        assert per_expert[hot] == 128 and record["workload_detail"] == f"expert {hot}"
        assert sum(hot in experts for experts in record["experts_of_rank"]) > 1
        assert max(record["rows_per_rank"]) < max(record["rows_per_rank_linear"])
    if "workload=granite" in options:
        replayed = read_trace(shipped_traces()["granite"]).ids[12, :128]
        assert per_expert.tolist() == replayed.flatten().bincount(minlength=32).tolist()
    if "profile" in options:
        waits = torch.tensor(record["wait_us"])
        assert waits.shape == (4, 4) and (waits >= 0).all() and waits.sum() > 0


@on_ranks(4, transports=("host",))
@pytest.mark.parametrize(
    "options",
    [
        "model=deepseek_v3 workload=uneven quantize=fp8",
        "model=qwen3_5_35b workload=uneven combine=reduced",
        "model=deepseek_v2 workload=zipf shared_ranks=2 placement=planned spare_slots=3",
    ],
)
def test_workloads_go_with_the_other_options(rank, tmp_path, options):
    status, record = run_job(rank, tmp_path, [*NARROW, *options.split()])
    assert status == 0
    assert record["rows_per_rank"] == record[f"rows_per_rank_{record['placement']}"]


@on_ranks(4, transports=("host",))
def test_a_slow_rank_is_named(rank, tmp_path):
    sound = parts.expert_ffn
    with pytest.MonkeyPatch.context() as patch:
        if rank.index == 2:
            patch.setattr(parts, "expert_ffn", lambda *a, **k: time.sleep(1) or sound(*a, **k))
        _, record = run_job(rank, tmp_path, [*GRANITE, "profile=true"])
    assert record["straggler"] == 2


@pytest.mark.parametrize(
    ("waits", "expected"),
    [
        ([[0, 5, 50], [5, 0, 50], [5, 5, 0]], 2),
        ([[0, 45, 50], [45, 0, 50], [45, 45, 0]], None),
        ([[0, 0, 2], [0, 0, 2], [0, 0, 0]], None),
        ([[99, 1], [1, 0]], None),
        ([[50]], None),
    ],
)
def test_a_straggler_must_stand_out_and_matter(waits, expected):
    assert straggler(waits, round_us=100) == expected


@pytest.mark.parametrize("exponent", [0, 1, 2])
def test_zipf_follows_its_law(exponent):
    ids = routes_of("workload=zipf", f"zipf_exponent={exponent}", "tokens=20000").ids(0)
    law = torch.arange(1.0, 33) ** -exponent
    shares = ids[:, 0].bincount(minlength=32).sort(descending=True).values / len(ids)
    assert (shares - law / law.sum()).abs().max() < 0.01
    assert (ids.sort().values.diff() > 0).all()


def test_draws_follow_the_seed_and_differ_between_ranks():
    first, again, other = (routes_of("workload=zipf", f"seed={seed}") for seed in (1, 1, 2))
    assert first.ids(3).equal(again.ids(3))
    assert not first.ids(3).equal(other.ids(3)) and not first.ids(3).equal(first.ids(2))


def test_a_short_trace_is_replayed_in_a_circle():
    recorded = read_trace(shipped_traces()["granite"]).ids[3]
    routes = routes_of("workload=granite", "trace_layer=3", "tokens=1000")
    assert torch.cat([routes.ids(rank) for rank in range(4)]).equal(recorded.repeat(9, 1)[:4000])
