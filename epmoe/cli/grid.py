"""From the command line and an experiment's file to the overrides of each cell of a sweep."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from epmoe import ConfigError
from epmoe.cli.compose import (
    MODEL_FIELDS,
    Composer,
    Override,
    config_files,
    find_config,
    hydra_errors,
    quoted,
)
from epmoe.cli.files import read_yaml

MAX_CELLS = 1000
_SWEPT = "hydra.sweeper.params."
_SWEEP_FUNCTIONS = ("choice(", "glob(", "range(", "sort(", "shuffle(", "'", '"')


@dataclass(frozen=True)
class Grid:
    experiment: str | None
    is_sweep: bool
    axes: list[list[Override]]  # the values of each key

    def cells(self) -> Iterator[tuple[Override, ...]]:
        return itertools.product(*self.axes)

    def label(self, cell: Sequence[Override]) -> list[str]:
        """The overrides that set a cell apart from the others."""
        return [f"{o.key}={o.text}" for o, axis in zip(cell, self.axes, strict=True) if axis[1:]]


def make_grid(composer: Composer[Any], arguments: Sequence[str], multirun: bool) -> Grid:
    """The command line replaces what the experiment sets, be it a value or a sweep."""
    typed = {override.key: override for override in map(Override.parse, arguments)}
    axes: dict[str, list[Override]] = {}
    experiment = None
    if (chosen := typed.pop("experiment", None)) and chosen.value != "null":
        path = find_config("experiment", chosen.text, composer.folder)
        experiment = path.stem
        for override in _read_experiment(path):
            if override.key.startswith(_SWEPT):
                multirun, swept = True, replace(override, key=override.key.removeprefix(_SWEPT))
                axes[swept.key] = _values(composer, swept)
            else:
                axes.setdefault(override.key, [override])
    for key, override in typed.items():
        axes[key] = _values(composer, override) if multirun else [override]
        if not multirun and "," in override.value and _values(composer, override)[1:]:
            if key not in composer.text_keys or not any(c in override.value for c in "./"):
                raise ConfigError(f"{override} lists several values; add -m to sweep over them")
    if (count := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise ConfigError(f"a sweep has at most {MAX_CELLS} cells, and this one has {count}")
    return Grid(experiment, multirun, list(axes.values()))


def _values(composer: Composer[Any], override: Override) -> list[Override]:
    key, value = override.key, override.value
    if key == "output" or override.is_quoted:
        return [override]
    if key in composer.text_keys and not value.startswith(_SWEEP_FUNCTIONS):
        return [replace(override, value=part.strip()) for part in value.split(",")]
    with hydra_errors(override.file):
        (parsed,) = OverridesParser.create().parse_overrides([str(override)])
        if not parsed.is_sweep_override():
            return [override]
        if not parsed.is_discrete_sweep():
            raise ConfigError(f"{override}: a sweep must list its values, or be a range()")
        if key == "model" and value.startswith("glob("):
            values = parsed.value().filter(list(config_files("model", composer.folder)))  # type: ignore[union-attr]
        else:
            values = list(itertools.islice(parsed.sweep_string_iterator(), MAX_CELLS + 1))
        if not values:
            raise ConfigError(f"{override} selects nothing")
    return [replace(override, value=text) for text in values]


def _read_experiment(path: Path) -> Iterator[Override]:
    content = read_yaml(path)
    defaults = content.pop("defaults", None) or []
    model = content.get("model")
    is_whole = isinstance(model, dict) and set(model) == set(MODEL_FIELDS)
    if is_whole and not defaults and path.suffix != ".json":
        # As a run saves it. Taken field by field, it would undo the command line's model=.
        content["model"] = str(path)
    for entry in defaults if isinstance(defaults, list) else [defaults]:
        if isinstance(entry, dict) and list(entry) == ["override /model"]:
            yield Override("model", quoted(str(entry["override /model"])), path)
        elif entry != "_self_":
            raise ConfigError(f"{path}: defaults may hold only `override /model`, got {entry!r}")
    for key, value in _leaves(content):
        if key.startswith(_SWEPT):
            if isinstance(value, list):
                value = ",".join(map(_spelt, value))
            yield Override(key, value if isinstance(value, str) else _spelt(value), path)
        elif (key, value) != ("hydra.mode", "MULTIRUN"):
            yield Override(key, _spelt(value), path)


def _leaves(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _spelt(value: Any) -> str:
    """A YAML value in the grammar of overrides."""
    if isinstance(value, list):
        return f"[{','.join(map(_spelt, value))}]"
    if isinstance(value, str):
        return quoted(value)
    return "null" if value is None else str(value).lower()
