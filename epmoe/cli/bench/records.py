"""A cell's line of `results.jsonl`, its verdict, and its row of the table."""

import math
from collections.abc import Mapping
from typing import Any

from epmoe.cli.bench.ceilings import floor_us
from epmoe.cli.bench.cells import (
    COST_STAGES,
    ERROR_MARGIN,
    FLOOR_MARGIN,
    MEMORY_SHARE,
    MEMORY_TOKENS,
    ONE_TOKEN_US,
    PREFILL_TOKENS,
    Cell,
)
from epmoe.cli.bench.contest import OURS, Outcome
from epmoe.cli.bench.exchange import OURS_EXACT
from epmoe.cli.bench.layer import OURS_STAGED

Record = dict[str, Any]
_ROW = "{:<21}{:<13}{:>2}{:>6}{:>10}  {:<17}{:>9}{:>9}{:>7}{:>9}  {}"
HEADER = _ROW.format(
    *("stage", "model", "W", "T", "epmoe us", "best peer", "us", "floor", "ratio", "target", "")
)


def make_record(
    cell: Cell, outcome: Outcome, rates: Mapping[str, float], gpu: str | None, shared_gpu: bool
) -> Record:
    peers = {name: timing.median for name, timing in outcome.timings.items()}
    ours, exact, staged = (peers.pop(name, None) for name in (OURS, OURS_EXACT, OURS_STAGED))
    record: Record = {
        "stage": cell.stage,
        "variant": cell.variant,
        "model": cell.model.name,
        "experts": cell.model.num_experts,
        "top_k": cell.model.top_k,
        "hidden": cell.model.hidden or None,
        "intermediate": cell.model.intermediate or None,
        "ranks": cell.ranks,
        "tokens": cell.tokens,
        "epmoe_us": ours,
        **({"epmoe_exact_us": exact} if cell.stage == "exchange_expert" else {}),
        **({"epmoe_staged_us": staged} if cell.stage == "layer" else {}),
        "peers_us": peers,
        "floor_us": floor_us(outcome.work, rates),
        "ratio": min(peers.values()) / ours if peers and ours else None,
        "target": cell.target,
        "spread_us": {name: [time.low, time.high] for name, time in outcome.timings.items()},
        "settings": outcome.settings,
        "problems": outcome.problems,
        **({"tracebacks": outcome.tracebacks} if outcome.tracebacks else {}),
        **outcome.facts,
        "gpu": gpu,
        "shared_gpu": shared_gpu,
        "rates": dict(rates),
    }
    return _rounded(record | {"verdict": verdict(record)})


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def _memory_share(record: Record) -> float | None:
    """epmoe's working memory over the fastest peer's."""
    peers, memory = record["peers_us"], record.get("peers_memory_bytes")
    if not (memory and record.get("memory_bytes")):
        return None
    return float(record["memory_bytes"] / memory[min(peers, key=peers.get)])


def _error_ratio(record: Record) -> float | None:
    ours, peers = record.get("error"), record.get("peers_error")
    return float(ours / min(peers.values())) if ours and peers else None


def _busy_ratio(record: Record) -> float | None:
    ours, peers = record.get("epmoe_busy_us"), record.get("peers_busy_us")
    return float(min(peers.values()) / ours) if ours and peers else None


def _limits(record: Record) -> list[tuple[float | None, float]]:
    """What a cell must keep to besides its time: each figure, and the most that it may be."""
    if record["stage"] == "ffn_fp8":
        return [(_error_ratio(record), ERROR_MARGIN)]
    if record["stage"] == "layer" and not record["variant"] and record["tokens"] >= MEMORY_TOKENS:
        return [(_memory_share(record), MEMORY_SHARE)]
    if record["stage"] == "layer" and record["tokens"] == 1 and "H200" in (record["gpu"] or ""):
        return [(record["epmoe_us"], ONE_TOKEN_US[record["variant"]])]
    return []


def verdict(record: Record) -> str | None:
    """None where there is no target; "unknown" where a peer that might be the best has no time."""
    ours, target, problems = record["epmoe_us"], record["target"], record["problems"]
    if ours is None or OURS_EXACT in problems or OURS_STAGED in problems:
        return "error"
    if target is None:
        return None
    if record["stage"] == "growth":
        return "pass" if max(record["time_growth"], record["memory_growth"]) <= target else "miss"
    if record["stage"] in COST_STAGES:
        return "pass" if ours <= target else "miss"
    if record["stage"] == "layer_link":
        return "pass" if ours <= target * record["floor_us"] else "miss"
    limits = _limits(record)
    if any(figure is not None and figure > most for figure, most in limits):
        return "miss"
    if record["floor_us"] and ours <= FLOOR_MARGIN * record["floor_us"]:
        return "unknown" if any(figure is None for figure, _ in limits) else "pass"
    if record["ratio"] is not None and record["ratio"] < target:
        return "miss"
    if record["stage"] == "serve":
        if (busy := _busy_ratio(record)) is not None and busy < target:
            return "miss"
        if problems or (busy is None and record["tokens"] == PREFILL_TOKENS):
            return "unknown"  # a back end that failed might have been stock's fastest
    untimed = {name.partition(" ")[0] for name in problems} - set(record["peers_us"])
    return "unknown" if untimed or record["ratio"] is None else "pass"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.{2 if value < 20 else 1 if value < 1000 else 0}f}"


def table_row(record: Record) -> str:
    peers, ratio, target = record["peers_us"], record["ratio"], _number(record["target"])
    best = min(peers, key=peers.get, default="-")
    notes = [record["verdict"] or ""]
    by_ratio = record["stage"] != "layer_link"
    if by_ratio and record["verdict"] == "pass" and verdict(record | {"floor_us": None}) != "pass":
        notes.append("(by the floor)")
    if record["stage"] == "compile" and record["epmoe_us"]:
        notes.append(f"{record['epmoe_us'] / 1e6:.2f} s")
    if record["stage"] == "layer_link" and record["epmoe_us"]:
        floors = math.ceil(100 * record["epmoe_us"] / record["floor_us"]) / 100
        notes.append(f"{floors:.2f} floors, on a stand-in link")
    if record.get("epmoe_exact_us"):
        notes.append(f"exact {_number(record['epmoe_exact_us'])}")
    if record.get("epmoe_staged_us"):
        notes.append(f"staged {_number(record['epmoe_staged_us'])}")
    if busy := _busy_ratio(record):
        notes.append(f"busy x{math.floor(100 * busy) / 100:.2f}")
    for name, share in (("memory", _memory_share(record)), ("error", _error_ratio(record))):
        if share:  # rounded up, so that a miss never reads as its limit
            notes.append(f"{name} x{math.ceil(100 * share - 1e-9) / 100:.2f}")
    for figure in ("time", "memory"):
        if growth := record.get(f"{figure}_growth"):
            notes.append(f"{figure} x{growth:.2f}")
    return _ROW.format(
        " ".join(filter(None, (record["stage"], record["variant"]))),
        record["model"],
        f"{record['ranks']}",
        record["tokens"],
        _number(record["epmoe_us"]) + "* "[not record["shared_gpu"]],
        best,
        _number(peers.get(best)),
        _number(record["floor_us"]),
        _number(ratio and math.floor(100 * ratio) / 100),  # a miss never rounds up to its target
        target,
        " ".join(filter(None, notes)),
    ).rstrip()
