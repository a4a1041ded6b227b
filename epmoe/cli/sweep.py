"""Run a command once, or once for each cell of a sweep."""

import dataclasses
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epmoe import ConfigError, Error
from epmoe.cli.compose import Composer, argument_parser, config_files
from epmoe.cli.failure import Ending
from epmoe.cli.files import user_path
from epmoe.cli.folder import FORMAT, RunFolder, new_folder, writing
from epmoe.cli.grid import Grid, make_grid
from epmoe.cli.progress import progress_bar, say
from epmoe.cli.torchrun import torchrun_world_size

# Does the work. Its second argument is the cell's label in a sweep, and otherwise None.
Job = Callable[[RunFolder, str | None], Ending]
# Checks settings without starting anything, and gives them with nothing left to choose.
Prepare = Callable[[Any], tuple[Any, Job]]


@dataclass
class _Cell:
    """An entry of sweep.json."""

    folder: str
    overrides: list[str]
    status: str = "pending"
    exit_status: int | None = None
    error: str | None = None

    @property
    def label(self) -> str:
        return " ".join([f"[{self.folder}]", *self.overrides])

    def end(self, ending: Ending) -> None:
        self.status = "failed" if ending.status else "passed"
        self.exit_status, self.error = ending


def run_command(command: str, schema: type, arguments: Sequence[str], prepare: Prepare) -> int:
    parser = argument_parser(command)
    shipped = ", ".join(config_files("experiment"))
    parser.epilog = f"{parser.epilog}\nexperiment=NAME sets keys from a file; for run: {shipped}"
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="sweep over lists, as in tokens=8,128"
    )
    parser.add_argument(
        "-cd", "--config-dir", metavar="DIR", help="a folder with your own model/ and experiment/"
    )
    options = parser.parse_intermixed_args(arguments)
    composer: Composer[Any] = Composer(command, schema, _config_folder(options.config_dir))
    grid = make_grid(composer, options.overrides, options.multirun)
    if grid.is_sweep:
        return _sweep(composer, grid, prepare)
    (overrides,) = grid.cells()
    settings = composer.settings(overrides)
    with composer.naming_files(overrides):
        settings, job = prepare(settings)
    return job(RunFolder.create(command, settings), None).status


def _config_folder(name: str | None) -> Path | None:
    if name is None:
        return None
    folder = user_path(name)
    if not any(os.path.isdir(folder / group) for group in ("model", "experiment")):
        raise ConfigError(f"--config-dir {name} must be a folder that holds model/ or experiment/")
    return folder


def _sweep(composer: Composer[Any], grid: Grid, prepare: Prepare) -> int:
    """A mistyped key or a bad file stops the sweep before it starts; an impossible cell fails."""
    if torchrun_world_size():
        raise ConfigError("a sweep starts its own ranks: run it without torchrun, and set ranks=")
    began = time.monotonic()
    cells, ready = [], []
    for number, overrides in enumerate(grid.cells()):
        cells.append(cell := _Cell(str(number), grid.label(overrides)))
        settings = composer.settings(overrides)
        try:
            with composer.naming_files(overrides):
                ready.append((cell, *prepare(settings)))
        except ConfigError as error:
            cell.end(Ending(2, str(error)))
    if not ready:
        raise ConfigError(cells[0].error)
    for cell in cells:
        if cell.error:
            say(f"epmoe: {cell.label} cannot run: {cell.error}", error=True)

    with writing():
        root = new_folder(composer.command, settings.output)
    about = {"format": FORMAT, "command": composer.command, "experiment": grid.experiment}
    try:
        with progress_bar(len(ready), "cell") as bar:
            for cell, settings, job in ready:
                cell.status = "interrupted"  # which stays if this process is killed
                _save(root, about, cells)
                bar.set_description_str(cell.label)
                settings = dataclasses.replace(settings, output=str(root / cell.folder))
                cell.end(_attempt(composer.command, settings, job, cell.label))
                if cell.status == "failed":
                    say(f"{cell.label} FAILED: {cell.error}")
                bar.update()
    finally:
        _save(root, about, cells)
        counts = Counter(cell.status for cell in cells)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        say(f"\nSweep: {tally}, in {time.monotonic() - began:.0f} s: {root}")
    return 1 if counts["failed"] else 0


def _attempt(command: str, settings: Any, job: Job, label: str) -> Ending:
    try:
        return job(RunFolder.create(command, settings), label)
    except Error as error:
        return Ending(2 if isinstance(error, ConfigError) else 1, str(error))


def _save(root: Path, about: dict[str, Any], cells: list[_Cell]) -> None:
    content = about | {"cells": [dataclasses.asdict(cell) for cell in cells]}
    with writing():
        draft = root / "sweep.json.partial"
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        draft.replace(root / "sweep.json")
