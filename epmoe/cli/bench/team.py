"""The ranks that measure one cell together."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from epmoe.cli.ranks import Rank

Value = TypeVar("Value")


class AnotherRankFailed(Exception):
    """Raised on the ranks that were waiting for the one that failed."""


@dataclass(frozen=True)
class Team:
    """`Team(device)` is one process alone.

    Every meeting is the same collective, so a rank that fails can tell the others at whichever
    meeting they reach next, and all of them leave the contender together.
    """

    device: torch.device
    index: int = 0
    size: int = 1
    control: Any = None  # a Gloo group

    @classmethod
    def of(cls, rank: Rank) -> "Team":
        return cls(rank.device, rank.index, rank.world_size, rank.control)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def ranks_per_device(self) -> int:
        return -(-self.size // torch.cuda.device_count()) if self.on_gpu else self.size

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's picklable value, once every rank's device is idle."""
        values, failure = self._meet(value, None)
        if failure is not None:
            raise AnotherRankFailed(failure)
        return values

    def barrier(self) -> None:
        self.gather(None)

    def share_failure(self, failure: str) -> str:
        """Tell the others. Returns the failure that all ranks report."""
        return self._meet(None, failure)[1] or failure

    def _meet(self, value: Any, failure: str | None) -> tuple[list[Any], str | None]:
        self.synchronize()
        reports = [(value, failure)] * self.size
        if self.size > 1:
            dist.all_gather_object(reports, (value, failure), self.control)
        failures = (failure for _, failure in reports if failure is not None)
        return [value for value, _ in reports], next(failures, None)

    def generator(self, seed: int) -> torch.Generator:
        """Random numbers that differ from rank to rank."""
        return torch.Generator(self.device).manual_seed(seed + 1_000_003 * self.index)
