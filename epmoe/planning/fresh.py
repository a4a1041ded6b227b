"""A plan from nothing: replicate the hottest experts, pack the replicas heaviest first, and then
relieve the busiest rank step by step."""

import heapq
import random
from collections.abc import Iterator

import numpy as np

from epmoe.planning.slot_table import Change, Ints, SlotTable

TOLERANCE = 1.0199  # 2% over a fresh plan's busiest rank, less a margin for rounding
_EVEN = 100_000  # a fresh plan is finished within one part in this many of the mean
_CLOSE = 1.005  # this near to its lower bound, a plan is not worth a restart
_RESTARTS = 512  # at most; an eighth of them once greedy packing is matched
_RESTART_WORK = 1 << 20  # at most, as restarts times the square of the number of slots


def fresh_plan(demand: list[int], ranks: int, spare_slots: int) -> SlotTable:
    slots = len(demand) + spare_slots
    size, mean = slots // ranks, sum(demand) // ranks
    greedy = _greedy_peak(demand, ranks, spare_slots) + size + 1  # shares are rounded down
    enough = min(greedy, mean + mean // _EVEN)
    starts = []
    for copies in _replica_counts(demand, ranks, spare_slots):
        starts.append(_pack(demand, copies, ranks))
        if starts[-1].peak <= mean * TOLERANCE:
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
        if trial.peak <= best.peak * TOLERANCE:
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
    seen = [replicate(demand, [1] * len(demand), ranks, spare_slots)]
    yield seen[0]
    hottest = sorted(range(len(demand)), key=lambda expert: -demand[expert])
    mates = sorted(demand)[: max((len(demand) + spare_slots) // ranks - 1, 0)]
    room = max(sum(demand) // ranks - 2 * sum(mates), 1)  # not every rank gets the lightest mates
    for count in (4, 2, 8, 1, 16):
        copies, rest = [1] * len(demand), list(demand)
        for expert in hottest[:count]:
            copies[expert], rest[expert] = min(seen[0][expert], demand[expert] // room + 1), 0
        copies = replicate(rest, copies, ranks, len(demand) + spare_slots - sum(copies))
        if copies not in seen:
            seen.append(copies)
            yield copies


def _greedy_peak(demand: list[int], ranks: int, spare_slots: int) -> int:
    """The mark to beat: plain greedy packing, which may put two replicas on one rank."""
    slots = len(demand) + spare_slots
    copies = replicate(demand, [1] * len(demand), slots, spare_slots)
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


def replicate(demand: list[int], copies: list[int], ranks: int, spare_slots: int) -> list[int]:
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
    return fill(demand, copies, [[] for _ in range(ranks)], _sizes(sum(copies), ranks))


def fill(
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
