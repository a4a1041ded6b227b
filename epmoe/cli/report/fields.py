"""The fields of stored results that the report reads, and what each must hold."""

import json
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from epmoe import ConfigError
from epmoe.cli.folder import FORMAT
from epmoe.cli.run.study import TITLES

Record = dict[str, Any]
LAYER_STAGES = ("route", "dispatch", "experts", "combine")
WHOLE_LAYER = "whole layer"
_HUGE = 1e18


@dataclass(frozen=True)
class Kind:
    description: str
    accepts: Callable[[Any], bool]


def _optional(kind: Kind) -> Kind:
    return Kind(kind.description, lambda value: value is None or kind.accepts(value))


def _list_of(kind: Kind, length: int | None = None) -> Kind:
    return Kind(
        f"a list{f' of {length}' if length else ''}, each {kind.description}",
        lambda value: (
            isinstance(value, list)
            and length in (None, len(value))
            and all(map(kind.accepts, value))
        ),
    )


def _named(kind: Kind) -> Kind:
    return Kind(
        f"an object whose values are each {kind.description}",
        lambda value: isinstance(value, dict) and all(map(kind.accepts, value.values())),
    )


_TEXT = Kind("text", lambda value: isinstance(value, str))
_FLAG = Kind("true or false", lambda value: isinstance(value, bool))
_OBJECT = Kind("an object", lambda value: isinstance(value, dict))
_INDEX = Kind("a whole number from 0", lambda value: type(value) is int and 0 <= value < _HUGE)
_COUNT = Kind("a whole number from 1", lambda value: _INDEX.accepts(value) and value > 0)
_AMOUNT = Kind("a number from 0", lambda value: type(value) in (int, float) and 0 <= value < _HUGE)
_TIME = Kind("a positive number", lambda value: _AMOUNT.accepts(value) and value > 1 / _HUGE)

_BOTH = {"model": _TEXT, "ranks": _COUNT, "tokens": _COUNT, "shared_gpu": _FLAG}
_BENCH = {
    "stage": _TEXT,
    "variant": _optional(_TEXT),
    "experts": _COUNT,
    "top_k": _COUNT,
    "hidden": _optional(_COUNT),
    "intermediate": _optional(_COUNT),
    "epmoe_us": _optional(_TIME),
    "epmoe_exact_us": _optional(_TIME),
    "epmoe_staged_us": _optional(_TIME),
    "peers_us": _named(_TIME),
    "epmoe_busy_us": _optional(_TIME),
    "peers_busy_us": _optional(_named(_TIME)),
    "floor_us": _optional(_AMOUNT),
    "target": _optional(_AMOUNT),
    "verdict": _optional(_TEXT),
    "spread_us": _named(_list_of(_AMOUNT, 2)),
    "settings": _named(_TEXT),
    "problems": _named(_TEXT),
    "gpu": _optional(_TEXT),
    "time_growth": _optional(_AMOUNT),
    "memory_growth": _optional(_AMOUNT),
    "memory_bytes": _optional(_AMOUNT),
    "peers_memory_bytes": _optional(_named(_AMOUNT)),
    "error": _optional(_AMOUNT),
    "peers_error": _optional(_named(_AMOUNT)),
}


def _check(record: Record, kinds: Mapping[str, Kind], where: str) -> Record:
    """The fields in `kinds`, with None for an optional one that is absent."""
    for name, kind in kinds.items():
        if kind.accepts(record.get(name)):
            continue
        if name not in record:
            raise ConfigError(f"{where}: the field {name!r} is missing")
        value = textwrap.shorten(json.dumps(record[name]), 60)
        raise ConfigError(f"{where}: {name!r} must be {kind.description}, got {value}")
    return {name: record.get(name) for name in kinds}


def _check_format(record: Record, where: str) -> None:
    if (version := _check(record, {"format": _COUNT}, where)["format"]) > FORMAT:
        raise ConfigError(
            f"{where}: format {version} is newer than this epmoe, which reads format {FORMAT}; "
            "upgrade epmoe"
        )


def _whole_model(study: Record, per_rank: Kind, where: str) -> Record:
    # A trace may give its layers any int32 numbers.
    numbers = _list_of(Kind("a whole number", lambda n: type(n) is int and abs(n) < _HUGE))
    some = Kind("a list of layer numbers", lambda value: numbers.accepts(value) and bool(value))
    counts = dict.fromkeys(("planned_tokens", "measured_tokens"), _COUNT)
    result = _check(study, {"layers": some, **counts}, where)
    each_layer = dict.fromkeys(TITLES, _list_of(_OBJECT, len(result["layers"])))
    kinds = {"rows_per_rank": per_rank, "step_imbalance": _AMOUNT, "layer_us": _TIME}
    for name, layers in _check(study, each_layer, where).items():
        result[name] = [_check(own, kinds, f"{where}.{name}[{n}]") for n, own in enumerate(layers)]
    return result


def _run_result(record: Record, where: str) -> Record:
    per_rank = _list_of(_AMOUNT, record["ranks"])
    matrix = _optional(_list_of(per_rank, record["ranks"]))
    kinds = {
        "hardware": _TEXT,
        "intermediate": _COUNT,
        "transport": _TEXT,
        "expert_kernel": _TEXT,
        "passed": _FLAG,
        "checks": _named(_OBJECT),
        "rows_per_rank": per_rank,
        "rows_per_rank_linear": _optional(per_rank),
        "rows_per_rank_planned": _optional(per_rank),
        "rows_per_expert": _optional(_list_of(_AMOUNT)),
        "traffic_tokens": matrix,
        "traffic_pairs": matrix,
        "wait_us": matrix,
        "whole_model": _optional(_OBJECT),
        "straggler": _optional(_INDEX),
        "stages_us": _OBJECT if record.get("passed") else _optional(_OBJECT),
        **dict.fromkeys(("row_bytes", "spare_slots"), _optional(_INDEX)),
        **dict.fromkeys(("workload", "workload_detail", "placement", "weights"), _optional(_TEXT)),
    }
    result = _check(record, kinds, where)
    if result["stages_us"] is not None:
        times = dict.fromkeys(LAYER_STAGES, _AMOUNT) | {WHOLE_LAYER: _TIME}
        result["stages_us"] = _check(result["stages_us"], times, f"{where}, stages_us")
    if result["whole_model"] is not None:
        result["whole_model"] = _whole_model(
            result["whole_model"], per_rank, f"{where}, whole_model"
        )
    return result


def result(record: Any, where: str) -> Record:
    """A line of results.jsonl. Those of `epmoe bench` have a `stage`."""
    if not isinstance(record, dict):
        raise ConfigError(f"{where}: a result must be a JSON object, got {type(record).__name__}")
    _check_format(record, where)
    shape = _check(record, _BOTH, where)
    if "stage" in record or "peers_us" in record:
        return shape | _check(record, _BENCH, where)
    return shape | _run_result(record, where)


def about(record: Record, where: str) -> Record:
    """run.json."""
    _check_format(record, where)
    kinds = {"command": _optional(_TEXT), "started": _TEXT, "versions": _named(_TEXT)}
    return _check(record, kinds, where)


def sweep_cells(record: Record, where: str) -> list[Record]:
    """sweep.json."""
    _check_format(record, where)
    cells = _check(record, {"cells": _list_of(_OBJECT)}, where)["cells"]
    kinds = {
        "folder": _TEXT,
        "overrides": _list_of(_TEXT),
        "status": _TEXT,
        "error": _optional(_TEXT),
    }
    return [_check(cell, kinds, f"{where}, cell {index}") for index, cell in enumerate(cells)]
