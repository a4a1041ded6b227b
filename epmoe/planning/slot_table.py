"""The planner's working copy of a placement, and the small changes that it can weigh."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Change = tuple[tuple[int, int, int], ...]  # (rank, slot, its new expert) for each slot

# These bound the changes that are weighed at once, and so the cost of a step.
_SWAPS = 4096
_DONORS = 32  # replicas that may give up their slot
_TAKERS = 8  # experts that may get it


class SlotTable:
    """The expert in each slot of each rank, and the loads that follow.

    A rank with one expert fewer holds `hole`, an extra expert with no load. No rank holds an
    expert twice, so the ranks' sizes differ by at most one whatever is swapped.
    """

    def __init__(self, demand: list[int], rows: list[list[int]]) -> None:
        self.hole = len(demand)
        self.demand = np.array([*demand, 0], dtype=np.int64)
        width = max(map(len, rows))
        self.slots = np.array([row + [self.hole] * (width - len(row)) for row in rows], np.int64)
        self.holds = np.zeros((len(rows), self.hole + 1), dtype=bool)
        np.put_along_axis(self.holds, self.slots, True, axis=1)
        self.copies = self.holds.sum(0)
        self._weigh()

    def _weigh(self) -> None:
        self.shares = self.demand // np.maximum(self.copies, 1)
        self.loads = self.shares[self.slots].sum(1)

    @property
    def peak(self) -> int:
        return int(self.loads.max())

    def placement(self) -> list[list[int]]:
        return [[e for e in row if e != self.hole] for row in self.slots.tolist()]

    def apply(self, change: Change) -> None:
        for rank, slot, new in change:
            old, self.slots[rank, slot] = self.slots[rank, slot], new
            self.holds[rank, old], self.holds[rank, new] = False, True
            self.copies[old] -= 1
            self.copies[new] += 1
        self._weigh()

    def partners(self) -> Iterator[Ints]:
        """The ranks, idlest first, in groups that offer one rank about `_SWAPS` swaps."""
        order = self.loads.argsort(kind="stable")
        size = max(1, _SWAPS // self.slots.shape[1] ** 2)
        return (order[start : start + size] for start in range(0, len(order), size))

    def can_swap(self, rank: int, others: Ints) -> NDArray[np.bool_]:
        """For each swap [other, its slot, slot of `rank`]: no rank would get an expert twice."""
        doubled_here = self.holds[rank][self.slots[others]][:, :, None]
        return ~(doubled_here | self.holds[others[:, None, None], self.slots[rank]])

    def swaps(self, rank: int, others: Ints) -> Ints:
        """The load that `rank` sheds in each swap, or 0 unless it `can_swap`."""
        shed = self.shares[self.slots[rank]] - self.shares[self.slots[others]][:, :, None]
        return shed * self.can_swap(rank, others)

    def swap(self, rank: int, others: Ints, index: int) -> Change:
        """The change at a flat index of `swaps`."""
        width = self.slots.shape[1]
        other, theirs, mine = int(others[index // width**2]), index // width % width, index % width
        return (rank, mine, self.slots[other, theirs]), (other, theirs, self.slots[rank, mine])

    def handovers(self, rank: int) -> tuple[Ints, Ints]:
        """Ways to relieve `rank` by giving a replica's slot to another expert.

        Returns [n, 3] as (rank, slot, new expert), and the loads [n, W] after each.
        """
        homes, slots = np.nonzero((self.copies[self.slots] > 1) & (self.slots != self.hole))
        if not len(homes):
            return np.empty((0, 3), np.int64), np.empty((0, len(self.loads)), np.int64)
        fewer = self.demand // np.maximum(self.copies - 1, 1)
        more = self.demand // (self.copies + 1)
        rise, fall = fewer - self.shares, self.shares - more
        # Either one of the rank's experts gets a replica elsewhere, or the rank drops a replica.
        mine = self.slots[rank][self.slots[rank] != self.hole]
        hot = mine[(-fall[mine]).argsort(kind="stable")[:_TAKERS]]
        absent = np.flatnonzero(~self.holds[rank, : self.hole])
        cold = absent[more[absent].argsort(kind="stable")[:_TAKERS]]
        given = self.slots[homes, slots]
        order = (self.loads[homes] - self.shares[given] + rise[given]).argsort(kind="stable")
        far, near = (order[(homes[order] == rank) == here][:_DONORS] for here in (False, True))
        donor = np.concatenate([far.repeat(len(hot)), near.repeat(len(cold))])
        new = np.concatenate([np.tile(hot, len(far)), np.tile(cold, len(near))])
        legal = ~self.holds[homes[donor], new]
        donor, new = donor[legal], new[legal]
        home, old = homes[donor], given[donor]
        after = self.loads + self.holds.T[old] * rise[old, None]
        after -= self.holds.T[new] * fall[new, None]
        after[np.arange(len(new)), home] += more[new] - fewer[old]
        return np.stack([home, slots[donor], new], axis=1), after
