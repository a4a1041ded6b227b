"""A plan from the placement in force: few steps, until it is nearly as good as a fresh one."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from epmoe.planning.fresh import TOLERANCE, fill, fresh_plan, replicate
from epmoe.planning.slot_table import Change, Ints, SlotTable

Mask = NDArray[np.bool_]

_PUSHES = 32  # times that a repair may be stuck


def replan(demand: list[int], current: list[list[int]], spare_slots: int) -> list[list[int]]:
    ranks = len(current)
    size, extra = divmod(len(demand) + spare_slots, ranks)
    sizes = [size] * ranks
    for rank in sorted(range(ranks), key=lambda rank: -len(current[rank]))[:extra]:
        sizes[rank] += 1
    was = np.zeros((ranks, len(demand) + 1), dtype=bool)  # as `SlotTable.holds`, for `current`
    for rank, row in enumerate(current):
        was[rank, row] = True

    # Spare slots that `current` leaves empty get their replicas first.
    kept = [row[:size] for row, size in zip(current, sizes, strict=True)]
    counts = Counter(expert for row in kept for expert in row)
    for _ in range(counts.total() - len(counts) - spare_slots):  # room for lost experts
        coldest = min((e for e in counts if counts[e] > 1), key=lambda e: demand[e] // counts[e])
        max((row for row in kept if coldest in row), key=len).remove(coldest)
        counts[coldest] -= 1
    copies = [max(counts[expert], 1) for expert in range(len(demand))]
    copies = replicate(demand, copies, ranks, sum(sizes) - sum(copies))
    table = fill(demand, copies, kept, sizes)
    # No plan beats the mean, so a table that is near it needs no fresh plan to compare with.
    if table.peak > sum(demand) // ranks * TOLERANCE:
        fresh = fresh_plan(demand, ranks, spare_slots)
        limit = int(fresh.peak * TOLERANCE)
        if not _repair(table, was, limit):
            table = SlotTable(demand, _matched(fresh, was, sizes))
        _take_back(table, was, limit)
    return list(map(_in_old_slots, table.placement(), current))


def _repair(table: SlotTable, was: Mask, limit: int) -> bool:
    """Brings every rank down to `limit` in few moves, or says that it found no way."""
    weights = np.ones_like(table.loads)
    for _ in range(_PUSHES):
        while change := _repairing_step(table, was, limit, weights):
            table.apply(change)
        if table.peak <= limit:
            return True
        # A stuck rank's excess now counts for more, so it passes to a rank that may have a way.
        stuck = table.loads > limit
        weights[stuck] = np.minimum(4 * weights[stuck], 1 << 16)
    return False


def _repairing_step(table: SlotTable, was: Mask, limit: int, weights: Ints) -> Change:
    """The change that removes the most excess over `limit` for each expert that it moves,
    among those of the first rank, by weighted excess, that has one."""

    def excess(loads: Ints) -> Ints:
        return np.maximum(loads - limit, 0)

    before = excess(table.loads) * weights
    for rank in (-before).argsort(kind="stable")[: np.count_nonzero(before)].tolist():
        changes, after = table.handovers(rank)
        homes, slots, new = changes.T
        moves = was[homes, table.slots[homes, slots]].astype(np.int64) - was[homes, new]
        # A change that moves no further expert counts as half a move.
        worth = (before.sum() - excess(after) @ weights) // np.maximum(2 * moves, 1)
        best = worth.max(initial=0)
        change: Change = (tuple(changes[worth.argmax()]),) if best else ()
        if change and 4 * best >= before[rank]:  # no swap that moves two experts is worth more
            return change
        for others in table.partners():
            shed = np.maximum(table.swaps(rank, others), 0)
            shed[table.slots[others] == table.hole] = 0  # ranks keep their sizes
            gain = before[rank] - excess(table.loads[rank] - shed) * weights[rank]
            theirs = others[:, None, None]
            gain += before[theirs] - excess(table.loads[theirs] + shed) * weights[theirs]
            worth = gain // np.maximum(2 * _moves(table, was, rank, others), 1)
            if worth.max() > best:
                return table.swap(rank, others, int(worth.argmax()))
            if change:
                break
        if change:
            return change
    return ()


def _moves(table: SlotTable, was: Mask, rank: int, others: Ints) -> Ints:
    """What each of `table.swaps` adds to the number of moved experts: from -2 to 2."""
    mine, theirs = table.slots[rank], table.slots[others]
    out = was[rank, mine].astype(np.int64) - was[others[:, None], mine]
    back = was[others[:, None], theirs].astype(np.int64) - was[rank, theirs]
    return out[:, None, :] + back[:, :, None]


def _matched(fresh: SlotTable, was: Mask, sizes: list[int]) -> list[list[int]]:
    """The fresh plan's rows, each on a rank of its size that has much of it already."""
    rows = fresh.placement()
    free = np.array(sizes)
    matched: list[list[int]] = [[] for _ in rows]
    for row in sorted(rows, key=lambda row: -int(was[:, row].sum(1).max())):
        rank = int(np.where(free == len(row), was[:, row].sum(1), -1).argmax())
        matched[rank], free[rank] = row, -1
    return matched


def _take_back(table: SlotTable, was: Mask, limit: int) -> None:
    """Swaps moved experts back to their old ranks wherever `limit` allows."""
    changed = True
    while changed:
        changed = False
        for rank in range(len(was)):
            mine = table.slots[rank]
            others = np.flatnonzero(was[:, mine[~was[rank, mine]]].any(1))
            if not len(others):
                continue
            shed = table.swaps(rank, others)
            fits = table.can_swap(rank, others) & (table.loads[rank] - shed <= limit)
            fits &= table.loads[others, None, None] + shed <= limit
            fits &= (table.slots[others] != table.hole)[:, :, None] & (mine != table.hole)
            moves = _moves(table, was, rank, others) * fits
            if moves.min() < 0:
                table.apply(table.swap(rank, others, int(moves.argmin())))
                changed = True


def _in_old_slots(new: list[int], old: list[int]) -> list[int]:
    """Orders a rank's experts so that those that stay keep their slots."""
    staying = set(new).intersection(old[: len(new)])
    arriving = iter(sorted(set(new) - staying))
    slots = (old + [-1] * len(new))[: len(new)]
    return [expert if expert in staying else next(arriving) for expert in slots]
