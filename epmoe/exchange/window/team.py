"""The ranks of an exchange, for the steps of set-up that they take together."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from epmoe.errors import ConfigError

Result = TypeVar("Result")


class Team:
    """A process group, or a world of one that needs none."""

    def __init__(
        self, group: dist.ProcessGroup | None, device: torch.device, alone: bool = False
    ) -> None:
        """`alone` makes a world of one even of a rank that belongs to a larger job."""
        self.device = device
        if group is None and dist.is_initialized() and not alone:
            group = dist.group.WORLD
        if group is None and os.environ.get("WORLD_SIZE", "1") != "1" and not alone:
            raise ConfigError(
                "this process is a rank of a torchrun job but has no process group: "
                "call torch.distributed.init_process_group() first"
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ConfigError(f"group must be a process group that holds this rank, got {group!r}")
        self.group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. Also a barrier."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        # NCCL stages objects on the current device.
        on_gpu = self.device.type == "cuda"
        with torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext():
            dist.all_gather_object(values, value, group=self.group)
        return values

    def together(self, action: Callable[[], Result]) -> Result:
        """Run a step on every rank. If it fails on one, all raise, so that none is left waiting."""
        try:
            result = action()
        except Exception as error:
            cause = str(error) or type(error).__name__
            self.gather(cause)
            raise ConfigError(cause) from error
        for rank, cause in enumerate(self.gather(None)):
            if cause is not None:
                raise ConfigError(f"on rank {rank}: {cause}")
        return result
