"""Find and read the folders of runs, benchmarks and sweeps."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from epmoe import ConfigError
from epmoe.cli.files import read_json, read_saved_config, read_text, user_path
from epmoe.cli.report import fields
from epmoe.cli.report.fields import Record

RESULTS, ABOUT, SWEEP = "results.jsonl", "run.json", "sweep.json"


@dataclass
class Source:
    """One results file. Its `number` stands for it in tables and figures."""

    number: int
    name: str
    records: list[Record]
    about: Record | None
    settings: dict[str, str]  # with dotted keys
    sweep: Path | None
    overrides: list[str]  # what sets it apart from the others

    @property
    def label(self) -> str:
        return f"{self.number}: {' '.join(self.overrides) or self.name}"

    @property
    def is_bench(self) -> bool:
        return "stage" in self.records[0]

    @property
    def run(self) -> Record:
        return self.records[0]

    @property
    def hardware(self) -> str:
        return ", ".join(dict.fromkeys(map(hardware_of, self.records)))


@dataclass
class Results:
    runs: list[Source] = field(default_factory=list)
    benches: list[Source] = field(default_factory=list)
    unfinished: list[tuple[str, str]] = field(default_factory=list)  # name, cause
    left_out: list[tuple[str, str]] = field(default_factory=list)

    @property
    def sources(self) -> list[Source]:
        return sorted(self.runs + self.benches, key=lambda source: source.number)


def hardware_of(record: Record) -> str:
    return str(record.get("hardware") or record.get("gpu") or "CPU")


def _in_order(name: str) -> list[Any]:
    """Cell 2 comes before cell 10."""
    parts = re.split("([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _refuse(error: OSError) -> None:
    raise ConfigError(f"cannot read {error.filename}: {error.strerror}")


def _folders(top: Path) -> Iterator[tuple[Path, list[str]]]:
    for folder, children, files in os.walk(top, onerror=_refuse):
        children.sort(key=_in_order)
        yield Path(folder), files


def _read_records(path: Path) -> list[Record]:
    records = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "a value is too large").removesuffix(" at")
            raise ConfigError(f"{where}: not valid JSON: {cause}") from None
        records.append(fields.result(record, where))
        if len(records) > 1 and not ("stage" in records[0] and "stage" in records[-1]):
            raise ConfigError(f"{where}: the result of a run must be alone in its file")
    return records


def _flat(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif key != "output":
            name = f"{prefix}{key}".removesuffix(".name")
            yield name, value if isinstance(value, str) else json.dumps(value, default=str)


def differing_keys(sources: Sequence[Source]) -> list[str]:
    """The settings in which they differ. A group's fields are left out where its name differs."""
    known = [source.settings for source in sources if source.settings]
    keys = dict.fromkeys(key for settings in known for key in settings)
    # A key that an earlier release lacked had the meaning that null has now.
    differing = [key for key in keys if len({own.get(key, "null") for own in known}) > 1]
    groups = tuple(f"{key}." for key in differing)
    return [key for key in differing if not key.startswith(groups)]


class _Reader:
    def __init__(self) -> None:
        self.results = Results()
        self._seen: set[Path] = set()

    def read(self, argument: str) -> None:
        top = user_path(argument)
        if os.path.isfile(top):
            self._read_results(top, str(top), top.parent if top.name == RESULTS else None)
            return
        found = False
        for folder, files in _folders(top):
            found |= bool({RESULTS, ABOUT, SWEEP} & set(files))
            if SWEEP in files and self._is_new(folder / SWEEP):
                for cell in self._cells(folder):
                    if cell["status"] != "passed":
                        name = " ".join([str(folder / cell["folder"]), *cell["overrides"]])
                        cause = ": ".join(filter(None, (cell["status"], cell["error"])))
                        self.results.unfinished.append((name, cause))
            if RESULTS in files or ABOUT in files:
                self._read_results(folder / RESULTS, str(folder), folder)
        if not found:
            raise ConfigError(
                f"{top} holds no {RESULTS}; name a folder that `epmoe run` or `epmoe bench` wrote"
            )

    def _is_new(self, path: Path) -> bool:
        count = len(self._seen)
        self._seen.add(Path(os.path.realpath(path)))
        return len(self._seen) > count

    def _cells(self, folder: Path) -> list[Record]:
        path = folder / SWEEP
        return fields.sweep_cells(read_json(path), str(path)) if os.path.isfile(path) else []

    def _read_results(self, path: Path, name: str, folder: Path | None) -> None:
        if not self._is_new(path):
            return
        about, settings, sweep, cell = None, {}, None, None
        if folder is not None:
            if (folder / ABOUT).exists():
                about = fields.about(read_json(folder / ABOUT), str(folder / ABOUT))
                if about["command"] == "generate":
                    self.results.left_out.append((name, "a report does not show generated text"))
                    return
            if (folder / "config.yaml").exists():
                settings = dict(_flat(read_saved_config(folder / "config.yaml")))
            sweep, own = folder.resolve().parent, folder.resolve().name
            cell = next((cell for cell in self._cells(sweep) if cell["folder"] == own), None)
        records = _read_records(path) if os.path.lexists(path) else []
        if not records:
            if cell is None or cell["status"] == "passed":
                self.results.unfinished.append((name, f"{path.name} is missing or empty"))
            return
        number = len(self.results.runs) + len(self.results.benches) + 1
        place = (sweep, cell["overrides"]) if cell else (None, [])
        source = Source(number, name, records, about, settings, *place)
        (self.results.benches if source.is_bench else self.results.runs).append(source)


def read_results(arguments: Sequence[str]) -> Results:
    reader = _Reader()
    for argument in arguments:
        reader.read(argument)
    results = reader.results
    if not results.sources:
        name, cause = [*results.unfinished, *results.left_out, (arguments[0], "no cells")][0]
        raise ConfigError(f"there are no results to show; {name}: {cause}")
    for sources in (results.runs, results.benches):
        if len({source.sweep for source in sources}) > 1 or not all(s.sweep for s in sources):
            keys = differing_keys(sources)
            for source in sources:
                own = source.settings
                source.overrides = [f"{key}={own[key]}" for key in keys if key in own]
    return results
