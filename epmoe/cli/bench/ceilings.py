"""The machine's measured rates, and the floor that they set under a piece of work."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from epmoe.cli.bench.team import Team


def measure_ceilings(team: Team) -> dict[str, float]:
    """Bytes, or operations, per second: the best of several tries, as a floor must be low."""
    values, side = (1 << 29, 8192) if team.on_gpu else (1 << 23, 256)
    source = torch.rand(values, device=team.device)
    target = torch.empty_like(source)
    left, right = torch.randn(2, side, side, device=team.device, dtype=torch.bfloat16)
    rates = {
        "copied": 2 * source.nbytes / _least_seconds(lambda: target.copy_(source), team),
        "read": source.nbytes / _least_seconds(source.sum, team),
        "operations": 2 * side**3 / _least_seconds(lambda: left @ right.T, team),
    }
    rates["read"] = max(rates["read"], rates["copied"])  # a sum may not keep up with memory
    if team.on_gpu and torch.cuda.get_device_capability(team.device) >= (8, 9):
        # Not measured: the factor is that of the data sheets.
        rates["fp8_operations"] = 2 * rates["operations"]
    if team.on_gpu and (gpus := torch.cuda.device_count()) > 1:
        remote = torch.empty_like(source, device=f"cuda:{(team.device.index + 1) % gpus}")
        rates["linked"] = source.nbytes / _least_seconds(lambda: remote.copy_(source), team)
    return rates


def _least_seconds(action: Callable[[], Any], team: Team, tries: int = 8) -> float:
    action()
    if not team.on_gpu:
        marks = [time.perf_counter()]
        for _ in range(tries):
            action()
            marks.append(time.perf_counter())
        return min(marks[i + 1] - marks[i] for i in range(tries))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(tries + 1)]
    events[0].record()
    for event in events[1:]:
        action()
        event.record()
    team.synchronize()
    return min(events[i].elapsed_time(events[i + 1]) for i in range(tries)) / 1e3


def floor_us(work: Mapping[str, float], rates: Mapping[str, float]) -> float | None:
    return max(
        (1e6 * amount / rates[kind] for kind, amount in work.items() if kind in rates), default=None
    )
