"""Turns measured load into a balanced placement.

A fresh plan replicates the hottest experts, packs the replicas heaviest first, and then relieves
the busiest rank step by step. A plan from `current` takes such steps from there, until it is
nearly as good as the fresh one. Every rank plans for itself, so loads become integers and ties go
to the lowest index: no choice depends on the order of a floating-point sum.
"""

import heapq
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epmoe.checks import whole_number
from epmoe.config import MAX_EXPERTS
from epmoe.errors import ConfigError, InputError
from epmoe.slot_table import Change, Ints, SlotTable

Mask = NDArray[np.bool_]

_MAX_RANKS = 1 << 16
_TOTAL_BITS = 30  # loads sum to less than 2**30, far from overflow when `_repair` weights them
_TOLERANCE = 1.0199  # 2% over a fresh plan's busiest rank, less a margin for rounding
_EVEN = 100_000  # a fresh plan is finished within one part in this many of the mean
_CLOSE = 1.005  # this near to its lower bound, a plan is not worth a restart
_RESTARTS = 512  # at most; an eighth of them once greedy packing is matched
_RESTART_WORK = 1 << 20  # at most, as restarts times the square of the number of slots
_PUSHES = 32  # times that a repair may be stuck


def plan_placement(
    load: Tensor | Sequence[float],
    ranks: int,
    *,
    spare_slots: int = 0,
    current: Sequence[Sequence[int]] | None = None,
) -> list[list[int]]:
    """The experts of each rank, for `MoEConfig(placement=...)`.

    `load` [E] is the demand for each expert: `exchange.expert_load` summed over the ranks.
    `ranks` counts those that hold routed experts. Hot experts get `spare_slots` replicas in all,
    and the ranks' numbers of experts differ by at most one. The same arguments give the same plan.

    With `current`, the placement in force, the plan moves few experts: only enough to bring its
    busiest rank within 2% of a fresh plan's. An expert that stays on its rank keeps its slot.
    """
    demand = _whole_load(load)
    ranks = whole_number("ranks", ranks, 1, _MAX_RANKS)
    spare_slots = whole_number("spare_slots", spare_slots, 0, len(demand) * (ranks - 1))
    if current is None:
        demand = demand if any(demand) else [1 << 16] * len(demand)  # no load counts as even load
        plan = _fresh(demand, ranks, spare_slots).placement()
        return sorted(map(sorted, plan), key=len, reverse=True)
    held = _checked_current(current, len(demand), ranks, spare_slots)
    return _replan(demand, held, spare_slots)


def _whole_load(load: Tensor | Sequence[float]) -> list[int]:
    try:
        values = torch.as_tensor(load, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"load must hold a number for each expert: {error}") from None
    if values.dim() != 1 or not 1 <= len(values) <= MAX_EXPERTS:
        raise InputError(
            f"load must have the shape [E], with E from 1 to {MAX_EXPERTS}, "
            f"got {list(values.shape)}"
        )
    if (bad := ~values.isfinite() | (values < 0)).any():
        expert = int(bad.nonzero()[0])
        raise InputError(f"load[{expert}] must be finite and at least 0, got {values[expert]:g}")
    # Scaling by powers of two keeps counts exact; the first of the two keeps the sum finite.
    exponent = math.frexp(float(values.max()))[1]
    scaled = [math.ldexp(value, -exponent) for value in values.tolist()]
    exponent = _TOTAL_BITS - math.frexp(math.fsum(scaled))[1]
    return [round(math.ldexp(value, exponent)) for value in scaled]


def _checked_current(
    current: Sequence[Sequence[int]], experts: int, ranks: int, spare_slots: int
) -> list[list[int]]:
    name = f"with a load of {experts} experts, an expert in current"
    try:
        held = [[whole_number(name, e, 0, experts - 1) for e in row] for row in current]
    except TypeError:
        raise ConfigError(
            f"current must hold a list of expert ids for each rank, got {current!r}"
        ) from None
    if len(held) != ranks:
        raise ConfigError(f"current lists {len(held)} ranks, but ranks={ranks}")
    for rank, row in enumerate(held):
        if len(set(row)) != len(row):
            raise ConfigError(f"current[{rank}] lists an expert twice: {row}")
    if missing := sorted(set(range(experts)).difference(*held)):
        raise ConfigError(f"current gives no rank to experts {missing} of the load's {experts}")
    if (replicas := sum(map(len, held)) - experts) > spare_slots:
        raise ConfigError(f"current fills {replicas} spare slots, but spare_slots={spare_slots}")
    width = -(-(experts + spare_slots) // ranks)
    for rank, row in enumerate(held):
        if len(row) > width:
            raise ConfigError(
                f"current[{rank}] lists {len(row)} experts, but a rank has {width} slots with "
                f"{experts} experts, spare_slots={spare_slots} and ranks={ranks}"
            )
    return held


def _fresh(demand: list[int], ranks: int, spare_slots: int) -> SlotTable:
    slots = len(demand) + spare_slots
    size, mean = slots // ranks, sum(demand) // ranks
    greedy = _greedy_peak(demand, ranks, spare_slots) + size + 1  # shares are rounded down
    enough = min(greedy, mean + mean // _EVEN)
    starts = []
    for copies in _replica_counts(demand, ranks, spare_slots):
        starts.append(_pack(demand, copies, ranks))
        if starts[-1].peak <= mean * _TOLERANCE:
            break
    for table in sorted(starts, key=lambda table: table.peak):
        _level(table, enough)
        if table.peak <= min(greedy, mean * _CLOSE):
            break
    best = min(starts, key=lambda table: table.peak)

    # With few slots on a rank, single steps get stuck early. Small tables can afford restarts.
    shares = np.sort(best.shares[:-1].repeat(best.copies[:-1]))
    floor = max(mean, int(shares[-1] + shares[: max(size - 1, 0)].sum()))
    restarts = min(_RESTARTS, _RESTART_WORK // slots**2) if size > 1 or spare_slots else 0
    draw, table = random.Random(0), best
    for restart in range(restarts):
        if best.peak <= greedy and (best.peak <= floor * _CLOSE or restart >= restarts // 8):
            break
        trial = _shaken(table, draw)
        _level(trial, enough)
        if trial.peak <= best.peak * _TOLERANCE:
            table = trial
        if trial.peak < best.peak:
            best = trial
    return best


def _replica_counts(demand: list[int], ranks: int, spare_slots: int) -> Iterator[list[int]]:
    """Ways to spend the spare slots, as the copies of each expert.

    The first makes the largest share smallest. That can leave a few more large shares than ranks,
    so that some ranks get two. The others cut the hottest experts into shares that nearly fill a
    rank, and spend the slots saved on the next hottest.
    """
    seen = [_replicate(demand, [1] * len(demand), ranks, spare_slots)]
    yield seen[0]
    hottest = sorted(range(len(demand)), key=lambda expert: -demand[expert])
    mates = sorted(demand)[: max((len(demand) + spare_slots) // ranks - 1, 0)]
    room = max(sum(demand) // ranks - 2 * sum(mates), 1)  # not every rank gets the lightest mates
    for count in (4, 2, 8, 1, 16):
        copies, rest = [1] * len(demand), list(demand)
        for expert in hottest[:count]:
            copies[expert], rest[expert] = min(seen[0][expert], demand[expert] // room + 1), 0
        copies = _replicate(rest, copies, ranks, len(demand) + spare_slots - sum(copies))
        if copies not in seen:
            seen.append(copies)
            yield copies


def _greedy_peak(demand: list[int], ranks: int, spare_slots: int) -> int:
    """The mark to beat: plain greedy packing, which may put two replicas on one rank."""
    slots = len(demand) + spare_slots
    copies = _replicate(demand, [1] * len(demand), slots, spare_slots)
    shares = [total // n for total, n in zip(demand, copies, strict=True) for _ in range(n)]
    idlest, peak = [(0, *entry) for entry in enumerate(_sizes(slots, ranks)) if entry[1]], 0
    for share in sorted(shares, reverse=True):
        load, rank, room = heapq.heappop(idlest)
        peak = max(peak, load + share)
        if room > 1:
            heapq.heappush(idlest, (load + share, rank, room - 1))
    return peak


def _shaken(table: SlotTable, draw: random.Random) -> SlotTable:
    """A table near this one: a replica goes to another expert, or a few experts change ranks."""

    def pick(options: Ints) -> int:
        # Of Python's generator, only random() is promised to stay the same in every release.
        return int(options[int(draw.random() ** 2 * len(options))])

    demand, copies, ranks = table.demand[:-1], table.copies[:-1].copy(), len(table.loads)
    hottest = (-demand).argsort(kind="stable")
    donors, takers = hottest[copies[hottest] > 1], hottest[copies[hottest] < ranks]
    if len(donors) and len(takers) and draw.random() < 0.5:
        copies[pick(donors[::-1])] -= 1
        copies[pick(takers)] += 1
        return _pack(demand.tolist(), copies.tolist(), ranks)
    shaken = SlotTable(demand.tolist(), table.placement())
    for _ in range(3):
        order = (-shaken.loads).argsort(kind="stable")
        rank = pick(order)
        if len(legal := np.flatnonzero(shaken.swaps(rank, order))):
            shaken.apply(shaken.swap(rank, order, int(legal[int(draw.random() * len(legal))])))
    return shaken


def _replicate(demand: list[int], copies: list[int], ranks: int, spare_slots: int) -> list[int]:
    """Gives each spare slot to the expert whose copies carry the most."""
    copies = list(copies)
    hottest = [(-(demand[e] // count), e) for e, count in enumerate(copies) if count < ranks]
    heapq.heapify(hottest)
    for _ in range(spare_slots):
        _, expert = heapq.heappop(hottest)
        copies[expert] += 1
        if copies[expert] < ranks:
            heapq.heappush(hottest, (-(demand[expert] // copies[expert]), expert))
    return copies


def _sizes(slots: int, ranks: int) -> list[int]:
    """Short ranks come first, so that packing gives them the hottest experts."""
    size, extra = divmod(slots, ranks)
    return [size] * (ranks - extra) + [size + 1] * extra


def _pack(demand: list[int], copies: list[int], ranks: int) -> SlotTable:
    return _fill(demand, copies, [[] for _ in range(ranks)], _sizes(sum(copies), ranks))


def _fill(
    demand: list[int], copies: list[int], rows: list[list[int]], sizes: list[int]
) -> SlotTable:
    """Adds the copies that `rows` lack, heaviest first, each to the idlest rank with room."""
    shares = [total // count for total, count in zip(demand, copies, strict=True)]
    lacking = list(copies)
    for row in rows:
        for expert in row:
            lacking[expert] -= 1

    def open_ranks() -> list[tuple[int, int]]:
        rooms = (rank for rank, row in enumerate(rows) if len(row) < sizes[rank])
        return sorted((sum(shares[e] for e in rows[rank]), rank) for rank in rooms)

    idlest = open_ranks()
    for expert in sorted(range(len(demand)), key=lambda e: -shares[e]):
        if not lacking[expert]:
            continue
        passed = []
        while lacking[expert] and idlest:
            load, rank = heapq.heappop(idlest)
            if expert not in rows[rank]:
                rows[rank].append(expert)
                lacking[expert] -= 1
                load += shares[expert]
            if len(rows[rank]) < sizes[rank]:
                passed.append((load, rank))
        for entry in passed:
            heapq.heappush(idlest, entry)
        for _ in range(lacking[expert]):
            _squeeze_in(expert, rows, rows[idlest[0][1]], shares)
            idlest = open_ranks()
    return SlotTable(demand, rows)


def _squeeze_in(expert: int, rows: list[list[int]], room: list[int], shares: list[int]) -> None:
    """Every rank with room has `expert`, so a full rank takes it and passes another to `room`."""
    taken = set(room)
    _, rank, slot = min(
        (abs(shares[other] - shares[expert]), rank, slot)
        for rank, row in enumerate(rows)
        if expert not in row
        for slot, other in enumerate(row)
        if other not in taken
    )
    room.append(rows[rank][slot])
    rows[rank][slot] = expert


def _level(table: SlotTable, enough: int) -> None:
    """Relieves the busiest rank for as long as that makes no other rank as busy."""
    while table.peak > enough and (change := _levelling_step(table)):
        table.apply(change)


def _levelling_step(table: SlotTable) -> Change:
    rank, peak = int(table.loads.argmax()), table.peak
    for others in table.partners():
        shed = table.swaps(rank, others)
        gain = np.minimum(shed, (peak - table.loads[others])[:, None, None] - shed)
        if gain.flat[best := int(gain.argmax())] > 0:
            return table.swap(rank, others, best)
    changes, after = table.handovers(rank)
    worst = np.where(after != table.loads, after, 0).max(1)
    worst = np.maximum(worst, after[:, rank])
    if len(worst) and worst.min() < peak:
        return (tuple(changes[worst.argmin()]),)
    return ()


def _replan(demand: list[int], current: list[list[int]], spare_slots: int) -> list[list[int]]:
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
    copies = [max(counts[expert], 1) for expert in range(len(demand))]
    copies = _replicate(demand, copies, ranks, sum(sizes) - sum(copies))
    table = _fill(demand, copies, kept, sizes)
    # No plan beats the mean, so a table that is near it needs no fresh plan to compare with.
    if table.peak > sum(demand) // ranks * _TOLERANCE:
        fresh = _fresh(demand, ranks, spare_slots)
        limit = int(fresh.peak * _TOLERANCE)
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
