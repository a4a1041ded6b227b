"""The stage `layer_link`: its checks and its verdict."""

import pytest
import torch
from experts.test_ffn import NEEDS_GPU
from layer.test_fused import NEEDS_HOPPER

from epmoe.cli.bench import link
from epmoe.cli.bench.cells import Cell
from epmoe.cli.bench.contest import Contest, Outcome
from epmoe.cli.bench.records import make_record, table_row
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.timing import Timing
from epmoe.cli.settings import Model
from epmoe.exchange import StandInExchange

MODEL = Model(name="small", num_experts=32, top_k=4, hidden=1024, intermediate=1024)


@pytest.mark.gpu
@NEEDS_GPU
@NEEDS_HOPPER
def test_the_rig_measures_a_layer_and_sees_rows_that_miss_the_far_window(monkeypatch):
    def measure():
        contest = Contest(Team(torch.device("cuda", 0)), samples=3)
        link.measure_link(Cell("layer_link", MODEL, 600, 4), contest, seed=0)
        return contest.outcome

    outcome = measure()
    assert not outcome.problems and "epmoe" in outcome.timings
    # A token reaches a given rank with a chance of 0.70, and a quarter of the pairs return to it.
    assert outcome.facts["link_bytes"] == pytest.approx(600 * (0.70 + 1) * 2048, rel=0.1)

    class Misdirected(StandInExchange):
        def _connect(self, transport):
            seen, self._windows = self._windows, [window.cuda() for window in self._windows]
            self.copies = self._windows
            super()._connect(transport)
            self._windows = seen

    monkeypatch.setattr(link, "StandInExchange", Misdirected)
    assert measure().problems == {"epmoe": "wrong result: the far peer's rows are wrong"}


@pytest.mark.parametrize(("time", "verdict"), [(124.0, "pass"), (126.0, "miss")])
def test_the_target_is_in_floors(time, verdict):
    outcome = Outcome({"epmoe": Timing(time, time, time)}, facts={"floor_us": 100.0})
    record = make_record(Cell("layer_link", MODEL, 128, 8, None, 1.25), outcome, {}, "H200", False)
    assert record["verdict"] == verdict
    assert f"{time / 100:.2f} floors, on a stand-in link" in table_row(record)


@pytest.mark.parametrize(("gpu", "verdict"), [("NVIDIA H200", "miss"), ("NVIDIA H100", "pass")])
def test_one_token_has_a_time_limit_on_an_h200(gpu, verdict):
    timings = {"epmoe": Timing(21, 21, 21), "mega_moe": Timing(40, 40, 40)}
    record = make_record(Cell("layer", MODEL, 1, 1, "fp8", 1.0), Outcome(timings), {}, gpu, False)
    assert record["verdict"] == verdict
