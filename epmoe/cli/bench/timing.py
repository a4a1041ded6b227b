"""Time a call by CUDA-graph replay on inputs that are not in the cache."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from epmoe.cli.bench.team import Team

Call = Callable[[int], Any]  # takes the number of an input set, and returns its outputs
SAMPLES = 15
_WARM_UP_SAMPLES = 2
_BYTES_PER_SAMPLE = 2e9  # enough work to hide the launch of the graph


@dataclass(frozen=True)
class Timing:
    """Microseconds per call: the median, and the 10th and 90th percentiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        deciles = statistics.quantiles(samples, n=10, method="inclusive")
        return cls(statistics.median(samples), deciles[0], deciles[-1])

    @classmethod
    def of_slowest_rank(cls, samples: Sequence[float], team: Team) -> "Timing":
        return max(team.gather(cls.of(samples)), key=lambda timing: timing.median)


def _cache_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).L2_cache_size)


@dataclass(frozen=True)
class Rotation:
    """One sample makes `calls` calls, which take `sets` input sets in turn."""

    sets: int
    calls: int

    @classmethod
    def plan(cls, input_bytes: float, team: Team, most_calls: int = 256) -> "Rotation":
        """For a call that reads `input_bytes` on each rank.

        A set comes round again only after four caches' worth of others. Where that would take
        more than `most_calls`, each call has its own, and the flush before a sample evicts them.
        """
        if not team.on_gpu:
            return cls(2, 2)
        on_device = input_bytes * team.ranks_per_device
        calls = min(max(2, math.ceil(_BYTES_PER_SAMPLE / on_device)), most_calls)
        sets = min(math.ceil(4 * _cache_bytes(team.device) / on_device), most_calls)
        return cls(sets, max(1, calls // sets) * sets)


class Replay:
    """The calls of one sample, captured in a graph on a GPU. Warm the call up first.

    Every call's outputs are kept, so outputs rotate too. The last call takes set 0.
    """

    def __init__(self, call: Call, rotation: Rotation, team: Team) -> None:
        self.calls = rotation.calls
        self._order = [(turn + 1) % rotation.sets for turn in range(rotation.calls)]
        self._call = call
        self._graph = torch.cuda.CUDAGraph() if team.on_gpu else None
        self.outputs: list[Any] = []
        if self._graph is not None:
            # NCCL's watchdog thread may call CUDA during the capture.
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self.outputs = [call(number) for number in self._order]

    def __call__(self) -> None:
        if self._graph is None:
            self.outputs = [self._call(number) for number in self._order]
        else:
            self._graph.replay()


def time_replays(replays: Sequence[Replay], team: Team, samples: int = SAMPLES) -> list[Timing]:
    """The replays take turns in shuffled order, so that a GPU's power limit slows all alike."""
    shuffle = random.Random(0).sample  # the same on every rank
    turns = [r for _ in range(_WARM_UP_SAMPLES + samples) for r in shuffle(replays, len(replays))]
    times = (_gpu_times if team.on_gpu else _cpu_times)(turns, team)
    per_call: dict[Replay, list[float]] = {replay: [] for replay in replays}
    for replay, elapsed in zip(turns, times, strict=True):
        per_call[replay].append(elapsed / replay.calls)
    return [Timing.of_slowest_rank(own[_WARM_UP_SAMPLES:], team) for own in per_call.values()]


def time_call(call: Call, rotation: Rotation, team: Team, samples: int = SAMPLES) -> Timing:
    team.barrier()
    call(0)
    team.barrier()
    return time_replays([Replay(call, rotation, team)], team, samples)[0]


def _gpu_times(turns: Sequence[Replay], team: Team) -> list[float]:
    values = 2 * _cache_bytes(team.device) // 4 // team.ranks_per_device
    ballast = torch.ones(values, device=team.device)
    ballast.sum()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in turns]
    team.barrier()
    for replay, (start, end) in zip(turns, events, strict=True):
        ballast.sum()  # reading evicts the inputs and leaves no dirty line to write back
        start.record()
        replay()
        end.record()
    team.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in events]


def _cpu_times(turns: Sequence[Replay], team: Team) -> list[float]:
    team.barrier()
    times = []
    for replay in turns:
        start = time.perf_counter()
        replay()
        times.append(1e6 * (time.perf_counter() - start))
    return times
