"""The folder in which a run keeps its settings and results."""

import dataclasses
import itertools
import json
import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from epmoe import ConfigError
from epmoe.cli.files import read_json, read_text, user_path
from epmoe.cli.settings import Common
from epmoe.cli.torchrun import may_restart

FORMAT = 1


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("epmoe", "torch", "triton", "cuda-bindings", "nvshmem4py-cu12", "nvshmem4py-cu13"):
        for package in metadata.distributions(name=name):
            versions.setdefault(name, package.version)
    return versions


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"cannot write {error.filename or 'the results'}: {error.strerror}; "
            "set output= to another folder"
        ) from None


def new_folder(command: str, output: str | None) -> Path:
    if output is not None:
        path = user_path(output)
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            raise ConfigError(f"output={output} is not empty; name a new or empty folder")
        return path
    stem = f"outputs/{command}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path("outputs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        path = Path(stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir()
            break
        except FileExistsError:
            continue
    return path


def _is_unfinished(output: str, config: str) -> bool:
    """Whether a start with these settings made the folder, and stored no result."""
    folder = user_path(output)
    names = {path.name for path in folder.glob("*")}
    return names == {"run.json", "config.yaml"} and read_text(folder / "config.yaml") == config


@dataclass(frozen=True)
class RunFolder:
    """`path` is None on a process that torchrun started, unless it is rank 0."""

    path: Path | None

    @classmethod
    def create(cls, command: str, settings: Common) -> "RunFolder":
        if os.environ.get("RANK", "0") != "0":
            return cls(None)
        about = {
            "format": FORMAT,
            "command": command,
            "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "platform": platform.platform(),
            "versions": _versions(),
        }
        config = yaml.safe_dump(dataclasses.asdict(settings), sort_keys=False)
        with writing():
            if may_restart() and settings.output and _is_unfinished(settings.output, config):
                return cls(user_path(settings.output))
            path = new_folder(command, settings.output)
            # "x", in case another command has found the same folder empty.
            with (path / "run.json").open("x", encoding="utf-8") as file:
                file.write(json.dumps(about, indent=2) + "\n")
            (path / "config.yaml").write_text(config, encoding="utf-8")
        return cls(path)

    def record(self, result: dict[str, Any]) -> None:
        """Append one line to results.jsonl. Call it on one rank only."""
        assert self.path is not None
        with writing(), (self.path / "results.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"format": FORMAT, **result}) + "\n")

    def describe(self, facts: dict[str, Any]) -> None:
        """Add to run.json what only the ranks could find out."""
        assert self.path is not None
        path, draft = self.path / "run.json", self.path / ".run.json"
        with writing():
            draft.write_text(json.dumps(read_json(path) | facts, indent=2) + "\n", encoding="utf-8")
            draft.replace(path)

    def records(self) -> list[dict[str, Any]]:
        assert self.path is not None
        path = self.path / "results.jsonl"
        lines = path.read_bytes().split(b"\n") if path.exists() else []
        return list(map(json.loads, lines[:-1]))  # a full disk leaves the last one unfinished
