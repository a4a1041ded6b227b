"""A placement in device memory, in the form that each kind of exchange reads."""

import ctypes
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from epmoe.config import MAX_RANKS
from epmoe.placement import ExpertMap

# From a placement and each rank's room to arrays whose shapes depend on neither.
Encoder = Callable[[ExpertMap, Sequence[int]], dict[str, Tensor]]


class Table:
    """Where a dispatch sends each expert's pairs. Its addresses never change, so graphs follow it.

    `room` has the slots of each rank, which bound the pairs that one token may send there.
    `load` counts the pairs sent through a layer's table.
    """

    # In a world of one with all experts in order, kernels can take the ids as they are.
    bypassed = False

    def __init__(
        self,
        encode: Encoder,
        placed: ExpertMap,
        room: Sequence[int],
        device: torch.device,
        load: Tensor | None = None,
    ) -> None:
        self._encode, self.placed, self.room, self.load = encode, placed, tuple(room), load
        with torch.inference_mode(False):
            self.arrays = {name: array.to(device) for name, array in encode(placed, room).items()}

    def write(self, placed: ExpertMap, room: Sequence[int]) -> None:
        """While no kernel runs: they read the table before they wait for earlier work."""
        with torch.inference_mode():  # in which any tensor may be written
            for name, array in self._encode(placed, room).items():
                self.arrays[name].copy_(array)
        self.bypassed &= placed == self.placed
        self.placed, self.room = placed, tuple(room)


def _ints(values: Sequence[object], dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")


def _first_replicas(replicas: Sequence[Sequence[object]]) -> list[int]:
    return [0, *itertools.accumulate(map(len, replicas))]


def for_eager(rank: int, slots: int, placed: ExpertMap, room: Sequence[int]) -> dict[str, Tensor]:
    homes = [home for replicas in placed.replicas for home in replicas]
    local = {expert: index for index, expert in enumerate(placed.experts_of_rank[rank])}
    return {
        "room": _ints(room),
        "copies": _ints([len(replicas) for replicas in placed.replicas]),
        "first_copy": _ints(_first_replicas(placed.replicas)[:-1]),
        "homes": _ints(homes + [(-1, 0)] * (len(room) * slots - len(homes))),
        "local_index": _ints([local.get(expert, -1) for expert in range(len(placed.replicas))]),
    }


def for_kernels(
    struct: type[ctypes.Structure], placed: ExpertMap, room: Sequence[int]
) -> dict[str, Tensor]:
    """`struct` is `Placement`, of cuda/context.cuh."""
    table = struct()
    homes = [local * MAX_RANKS + rank for replicas in placed.replicas for rank, local in replicas]
    table.room[: len(room)] = list(room)
    table.first[: len(placed.replicas) + 1] = _first_replicas(placed.replicas)
    table.homes[: len(homes)] = homes
    return {"struct": torch.frombuffer(bytearray(table), dtype=torch.uint8).clone()}


def for_one_rank(experts: int, placed: ExpertMap, room: Sequence[int]) -> dict[str, Tensor]:
    """`LocalPairs::local_of`, of local/port.cuh."""
    local = {expert: index for index, expert in enumerate(placed.experts_of_rank[0])}
    return {"local_of": _ints([local.get(expert, -1) for expert in range(experts)], torch.int32)}
