"""`epmoe report`."""

import base64
import copy
import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from harness.pools import rank_environment

from epmoe.cli import main as cli
from epmoe.cli.compose import compose
from epmoe.cli.folder import RunFolder
from epmoe.cli.generate import GenerateSettings
from epmoe.cli.report import fields
from epmoe.cli.report.results import read_results
from epmoe.cli.run import RunSettings
from epmoe.errors import ConfigError

pytest.importorskip("matplotlib")
from epmoe.cli.report import bench_figures, drawing, run_figures  # noqa: E402

CELL = {
    "format": 1,
    "stage": "exchange_rank",
    "variant": None,
    "model": "default",
    "experts": 160,
    "top_k": 8,
    "hidden": 5120,
    "intermediate": 1536,
    "ranks": 4,
    "tokens": 8,
    "epmoe_us": 10.0,
    "peers_us": {"torch": 50.0, "flashinfer": 12.499},
    "floor_us": 2.0,
    "target": 1.25,
    "spread_us": {"epmoe": [9.0, 11.0]},
    "settings": {"epmoe": "nvshmem"},
    "problems": {},
    "gpu": "A GPU",
    "shared_gpu": True,
    "verdict": "miss",
}
MARKUP = '<script>alert(1)</script>"><img src=x> $\\frac{$ {{ 7*7 }} 模型 &amp;'


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self.rows, self.text = set(), [], [], ""
        self.feed((folder / "index.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        self._start = len(self.text)

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self.rows[-1].append(self.text[self._start :])

    def handle_data(self, data):
        self.text += data


def store(folder, *records):
    folder.mkdir(exist_ok=True)
    (folder / "results.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(folder)


def report(output, *folders):
    assert cli.main(["report", *map(str, folders), f"output={output}"]) == 0
    return Page(output)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """A real sweep, of which two cells cannot run, and a real benchmark."""
    folder = tmp_path_factory.mktemp("outputs")
    run = "run -m model=granite_1b model.hidden=64 model.intermediate=16 ranks=2,99 tokens=4,16"
    for command, status in (
        (f"{run} workload=zipf spare_slots=2 profile=true output=sweep", 1),
        ("bench stages=group model=granite_1b tokens=8 samples=3 output=bench", 0),
    ):
        done = subprocess.run(
            [sys.executable, "-m", "epmoe", *command.split(), "device=cpu"],
            cwd=folder,
            env=rank_environment(),
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == status, done.stdout + done.stderr
    return folder


@pytest.fixture
def run(outputs):
    return json.loads((outputs / "sweep/1/results.jsonl").read_text())


def test_the_page_of_real_results(outputs, run, tmp_path):
    page = report(tmp_path, outputs)
    figures = {path.stem: path.read_bytes() for path in tmp_path.glob("*.png")}
    each_run = {f"run-{number}-{name}" for number in (2, 3) for name in ("load", "waits")}
    assert set(figures) == {"stages", "latency", "bench-1-speed", "bench-1-group", *each_run}
    embedded = [
        link.removeprefix("data:image/png;base64,") for link in page.links if link[0] != "#"
    ]
    assert sorted(map(base64.b64decode, embedded)) == sorted(figures.values())

    (row,) = (row for row in page.rows if row[0] == "3: ranks=2 tokens=16")
    shown = [float(text.replace(",", "")) for text in row[1:6]]
    assert shown == pytest.approx(list(run["stages_us"].values()), rel=0.01)
    assert ["tokens", "4", "16"] in page.rows
    failed = [row for row in page.rows if "ranks=99" in row[0]]
    assert len(failed) == 2 and all(cause.startswith("failed: ") for _, cause in failed)
    assert "shared one GPU" not in page.text


def test_the_figures_of_a_run_hold_its_numbers(outputs, run):
    runs = read_results([str(outputs / "sweep")]).runs
    traffic, pairs, experts, ranks = run_figures.load_figure(runs[1].run).axes
    assert traffic.images[0].get_array().tolist() == run["traffic_tokens"]
    assert pairs.images[0].get_array().tolist() == run["traffic_pairs"]
    assert experts.patches[0].get_data().values.tolist() == run["rows_per_expert"]
    before, after = (bars.datavalues.tolist() for bars in ranks.containers)
    assert (before, after) == (run["rows_per_rank_linear"], run["rows_per_rank_planned"])
    assert run_figures.wait_figure(runs[1]).axes[0].images[0].get_array().tolist() == run["wait_us"]
    (line,) = run_figures.latency_figure(runs).axes[0].lines
    assert line.get_xydata().tolist()[1] == [16, run["stages_us"]["whole layer"]]
    stacked = [bars[1].get_width() for bars in run_figures.stage_figure(runs).axes[0].containers]
    assert stacked == pytest.approx([run["stages_us"][stage] for stage in fields.LAYER_STAGES])


def test_the_figures_of_a_benchmark_hold_its_numbers():
    larger = {"tokens": 128, "epmoe_us": 20, "peers_us": {"torch": 60}, "verdict": "pass"}
    cells = [fields.result(cell, "") for cell in (CELL | larger, CELL)]
    (panel,) = bench_figures.latency_figure(cells).axes
    lines = {line.get_label(): line.get_xydata().tolist() for line in panel.lines}
    assert lines["epmoe"] == [[8, 10], [128, 20]] and lines["floor"] == [[8, 2], [128, 2]]
    assert lines["torch"] == [[8, 50], [128, 60]] and lines["FlashInfer"] == [[8, 12.499]]
    assert "shared one GPU" in panel.get_title("center") + panel.get_title("left")

    (bars,) = bench_figures.speed_figure(cells).axes
    assert [bar.get_width() for bar in bars.patches] == [1.24, 3]
    notes = {drawing.SHARED, "1.24× FlashInfer, a miss", "3.00× torch"}
    assert notes <= {text.get_text() for text in bars.texts}


def test_two_benchmarks_side_by_side(tmp_path):
    before = store(tmp_path / "before", CELL, CELL | {"tokens": 16, "epmoe_us": None})
    after = store(tmp_path / "after", CELL | {"epmoe_us": 8, "shared_gpu": False})
    page = report(tmp_path / "page", before, after, before)
    assert ["exchange_rank, default W=4 T=8", "10.0*", "8.00", "-20.0%"] in page.rows
    assert "nothing about NVLink" in page.text and "Benchmark 3" not in page.text


def test_names_stay_text(run, tmp_path):
    folder = tmp_path / "<b>a=$x$ & 'é'"
    odd = {"model": MARKUP + "\ud800", "peers_us": {MARKUP: 3}, "problems": {"vllm": MARKUP}}
    store(folder, CELL | odd | {"gpu": MARKUP})
    store(folder / "$\\b$", run | {"workload_detail": MARKUP, "hardware": MARKUP})
    page = report(tmp_path / "page", folder)
    assert not page.tags & {"script", "b"}
    assert all(link.startswith(("#", "data:image/png")) for link in page.links)
    assert str(folder) in page.text and f"({MARKUP})" in page.text
    assert any(row[1:] == ["vllm", MARKUP] for row in page.rows)


def test_a_run_that_failed_its_checks_and_has_only_the_first_fields(run, tmp_path):
    first = "format model intermediate ranks tokens hardware shared_gpu transport expert_kernel"
    record = {name: run[name] for name in first.split()}
    record |= {"rows_per_rank": [3, 1], "passed": False, "checks": {"layer": {"failed_ranks": [1]}}}
    page = report(tmp_path / "page", store(tmp_path / "run", record))
    assert page.rows[-1][1:] == [*"–––––", "1.50", "FAILED layer"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(outputs, tmp_path, encoding):
    clean = read_results([str(shutil.copytree(outputs, tmp_path / "all"))])
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        text = "\n" + path.read_text().replace("\n", "\n\n")
        path.write_text(text, encoding=encoding, newline="\r\n")
    assert read_results([str(tmp_path / "all")]) == clean


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("results.jsonl", f"{json.dumps(CELL)}\n{json.dumps(CELL)[:70]}", "line 2: not valid JSON"),
        ("results.jsonl", '{"format": 2, "new": 1}', "format 2 is newer"),
        ("results.jsonl", "{}", "'format' is missing"),
        ("results.jsonl", "[1]", "must be a JSON object"),
        ("results.jsonl", "\0\0\0", "not text"),
        ("results.jsonl", json.dumps(CELL | {"epmoe_us": float("nan")}), "number, got NaN"),
        ("run.json", '{"format": 2}', "format 2 is newer"),
        ("sweep.json", '{"format": 2}', "format 2 is newer"),
        ("sweep.json", '{"format": 1, "cells": [{}]}', "cell 0: the field 'folder' is missing"),
        ("config.yaml", "a: [", "not valid YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_file_is_named_in_one_line(tmp_path, capsys, file, content, cause):
    folder = store(tmp_path / "results", CELL)
    (tmp_path / "results" / file).write_text(content)
    assert cli.main(["report", folder, f"output={tmp_path}/page"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{folder}/{file}" in line and cause in line
    assert not (tmp_path / "page").exists()


def test_saved_settings_are_shown_as_they_were_typed(run, tmp_path):
    names = ["1e3", "${"]
    for name in names:
        settings = compose("run", RunSettings, [f"model.name={name}", f"output={tmp_path / name}"])
        RunFolder.create("run", settings).record(run)
    sources = read_results([str(tmp_path / name) for name in names]).runs
    assert [source.overrides for source in sources] == [[f"model={name}"] for name in names]


def test_generated_text_beside_the_results_is_left_out(tmp_path, capsys):
    keys = ["checkpoint=a", "prompt=b", f"output={tmp_path}/text"]
    RunFolder.create("generate", compose("generate", GenerateSettings, keys)).record({"text": "b"})
    store(tmp_path / "bench", CELL)
    assert "A GPU" in report(tmp_path / "page", tmp_path).text
    assert f"{tmp_path}/text: a report does not show" in capsys.readouterr().err


def test_every_field_that_is_read_refuses_a_value_of_another_kind(run):
    for record in (CELL, run):
        for name in fields.result(record, "here"):
            with pytest.raises(ConfigError, match=f"here: '{name}' must be"):
                fields.result(record | {name: [[-1]]}, "here")
    ragged = copy.deepcopy(run)
    ragged["traffic_tokens"][1].pop()
    with pytest.raises(ConfigError, match="'traffic_tokens' must be a list of 2, each a list of 2"):
        fields.result(ragged, "here")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent"], "cannot read absent"),
        (["good", "empty"], "empty holds no results.jsonl"),
        (["blank"], "results.jsonl is missing or empty"),
        (["good", "outptu=page"], "no key 'outptu'"),
        (["output=page"], "name a folder"),
        (["good", "output=good"], "is not empty"),
        (["good", "output=good/results.jsonl"], "cannot write good/results.jsonl"),
    ],
)
def test_bad_arguments_change_nothing(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    store(tmp_path / "good", CELL | {"stage": "host"})
    store(tmp_path / "blank")
    (tmp_path / "empty").mkdir()
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    assert cli.main(["report", *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_layers_and_fp8_show_their_memory_and_error(tmp_path):
    layer = CELL | {"stage": "layer", "epmoe_staged_us": 30.0, "memory_bytes": 2e6}
    layer |= {"peers_us": {"deep_gemm": 20.0, "vllm_triton": 40.0}}
    layer |= {"peers_memory_bytes": {"deep_gemm": 7e6, "vllm_triton": 5e6}}
    fp8_layer = layer | {"variant": "fp8", "peers_us": {}, "peers_memory_bytes": None}
    ffn = CELL | {"stage": "ffn_fp8", "peers_us": {"deep_gemm": 20.0}}
    ffn |= {"error": 0.03, "peers_error": {"deep_gemm": 0.04}}
    page = report(tmp_path / "out", store(tmp_path / "in", layer, fp8_layer, ffn))
    figures = {path.stem for path in (tmp_path / "out").glob("*.png")}
    assert figures == {"bench-1-speed", "bench-1-ffn_fp8", "bench-1-layer"}
    ffn_header, ffn_row, header, row, fp8_row = page.rows[-5:]
    assert (ffn_header[-4], [*map(float, ffn_row[-4:-2])]) == ("error, %", [3, 4])
    assert (header[-4], [*map(float, row[-4:-2])]) == ("memory, MB", [2, 7])
    assert header[4:6] == ["staged", "DeepGEMM chain"] and row[4].startswith("30")
    assert fp8_row[0] == "default fp8"


def test_a_layer_on_a_stand_in_link_says_so(tmp_path):
    cell = CELL | {"stage": "layer_link", "peers_us": {}, "shared_gpu": False}
    page = report(tmp_path / "out", store(tmp_path / "in", cell))
    assert page.rows[-2][3:5] == ["epmoe", "floor"] and float(page.rows[-1][4]) == 2
    assert "stand-in link" in (tmp_path / "out/index.html").read_text()


def test_an_engine_shows_wall_and_busy_time_and_a_layer_call_its_limit(tmp_path):
    alone = CELL | {"ranks": 1, "shared_gpu": False, "floor_us": None}
    decode = alone | {"stage": "serve", "epmoe_us": 4000, "peers_us": {"vllm": 5000}, "target": 1.1}
    decode |= {"settings": {"epmoe": "fused", "vllm": "TritonExperts"}, "verdict": "pass"}
    prefill = decode | {"tokens": 4096, "variant": "fp8", "verdict": "miss"}
    prefill |= {"epmoe_busy_us": 3000, "peers_busy_us": {"vllm": 3299}}
    call = alone | {"stage": "host_layer", "variant": "no_rounds", "peers_us": {}, "target": 160}
    page = report(tmp_path / "out", store(tmp_path / "in", decode, prefill, call))
    assert (tmp_path / "out/bench-1-serve.png").exists()
    decode_row, wall_row, busy_row, _, call_row = page.rows[-5:]
    assert decode_row[2:] == [
        *("wall", "4,000", "5,000", "1.25", "1.10", "pass", "fused", "TritonExperts")
    ]
    assert (wall_row[0], wall_row[7]) == ("default fp8", "miss")
    assert busy_row[2:6] == ["GPU busy", "3,000", "3,299", "1.09"]
    assert call_row[:3] == ["host_layer no_rounds, default W=1 T=8", "10.0", "160.0"]
