"""What a piece of work asks of PyTorch's allocator. On the CPU that is not known."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from epmoe.cli.bench.team import Team


@dataclass
class Usage:
    peak: int = 0  # the most bytes at one time
    kept: int = 0  # those still held at the end


@contextmanager
def allocations(team: Team) -> Iterator[Usage]:
    usage = Usage()
    if not team.on_gpu:
        yield usage
        return
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
    yield usage
    after = torch.cuda.memory_stats()
    usage.peak = after["requested_bytes.all.peak"] - before
    usage.kept = after["requested_bytes.all.current"] - before
