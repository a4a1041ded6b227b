"""What lies where in a rank's window: the one definition for host and device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from epmoe.config import (
    MAX_RANKS,
    MoEConfig,
    pairs_per_token,
    payload_dtype,
    scales_per_row,
    whole_number,
)
from epmoe.placement import most_slots

MAX_SIGNALS = 512  # blocks of a sending kernel, each of which signals for itself
# Signals carry the low 32 bits of an epoch. Starting here, every run crosses their wrap-around.
FIRST_EPOCH = 2**32 - 4
_ALIGNMENT = 1024


@dataclass(frozen=True)
class Region:
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, window: Tensor) -> Tensor:
        """This region of a uint8 window."""
        return window[self.offset : self.offset + self.size].view(self.dtype).view(self.shape)


class WindowLayout:
    """The regions of a window, by name. A leading axis of `world_size` is the writing rank."""

    def __init__(self, config: MoEConfig, world_size: int) -> None:
        world = whole_number("the world size of a window transport", world_size, 1, MAX_RANKS)
        tokens, pairs, hidden = config.max_tokens, pairs_per_token(config), config.hidden
        most_local = most_slots(config, world)
        # Exact combine needs a row for each (token, pair), the others one for each (rank, token).
        returned_rows = tokens * (max(world, pairs) if config.combine == "exact" else world)
        shapes: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
            # Two sets, used in turn: a rank that is one epoch ahead must not erase an unread one.
            "signals": ((2, MAX_SIGNALS, world), torch.int64),
            "releases": ((world,), torch.int64),
            "notices": ((world,), torch.int64),
            "counts": ((world, most_local), torch.int32),
            # On a GPU, where an expert's pairs start in `sorted`.
            "starts": ((world, most_local), torch.int32),
            "ids": ((world, tokens, pairs), torch.int32),
            "weights": ((world, tokens, pairs), torch.float32),
            # A pair's place among its source's pairs for the same expert; on a GPU, in `sorted`.
            "positions": ((world, tokens, pairs), torch.int32),
            # On a GPU, the source's pairs for this rank by expert, each as token * pairs + k.
            "sorted": ((world, tokens * pairs), torch.int32),
            "scales": ((world, tokens, scales_per_row(config)), torch.float32),
            "rows": ((world, tokens, hidden), payload_dtype(config)),
            "returns": ((returned_rows, hidden), config.dtype),
        }
        self.regions: dict[str, Region] = {}
        self.size = 0
        for name, (shape, dtype) in shapes.items():
            self.regions[name] = region = Region(self.size, shape, dtype)
            self.size += -(-region.size // _ALIGNMENT) * _ALIGNMENT

    def views(self, window: Tensor) -> dict[str, Tensor]:
        return {name: region.view(window) for name, region in self.regions.items()}


def window_bytes(config: MoEConfig, world_size: int) -> int:
    """The size of the window that each rank of an `Exchange` allocates."""
    return WindowLayout(config, world_size).size
