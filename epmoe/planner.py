"""Turns measured load into a balanced placement."""

import heapq
from collections.abc import Sequence

import torch
from torch import Tensor

from epmoe.checks import whole_number
from epmoe.config import MAX_EXPERTS
from epmoe.errors import InputError

_MAX_RANKS = 1 << 16
_RESOLUTION = 1 << 40  # loads become integers, so that every machine makes the same choices


def plan_placement(
    load: Tensor | Sequence[float], ranks: int, *, spare_slots: int = 0
) -> list[list[int]]:
    """The experts of each rank, for `MoEConfig(placement=...)`.

    `load` [E] is the demand for each expert: `exchange.expert_load` summed over the ranks.
    `ranks` counts those that hold routed experts. Hot experts get `spare_slots` replicas in all,
    and the ranks' numbers of experts differ by at most one. The same load gives the same plan.
    """
    demand = _whole_load(load)
    ranks = whole_number("ranks", ranks, 1, _MAX_RANKS)
    spare_slots = whole_number("spare_slots", spare_slots, 0, len(demand) * (ranks - 1))
    copies = _replicate(demand, ranks, spare_slots)
    shares = [total // count for total, count in zip(demand, copies, strict=True)]
    # Dealt like cards, heaviest first: an expert's copies are adjacent, so their ranks differ.
    heaviest_first = sorted(range(len(demand)), key=lambda expert: -shares[expert])
    experts = torch.tensor([e for e in heaviest_first for _ in range(copies[e])], device="cpu")
    homes = torch.arange(len(experts), device="cpu") % ranks
    _balance(experts, homes, experts.new_tensor(shares)[experts], ranks)
    return [sorted(experts[homes == rank].tolist()) for rank in range(ranks)]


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
    peak = float(values.max()) or 1.0
    # An expert that was never chosen still counts a little, so that these spread out too.
    return [round(value / peak * _RESOLUTION) + _MAX_RANKS for value in values.tolist()]


def _replicate(demand: list[int], ranks: int, spare_slots: int) -> list[int]:
    """Gives each spare slot to the expert whose copies carry the most."""
    copies = [1] * len(demand)
    hottest = [(-total, expert) for expert, total in enumerate(demand)]
    heapq.heapify(hottest)
    for _ in range(spare_slots):
        _, expert = heapq.heappop(hottest)
        copies[expert] += 1
        if copies[expert] < ranks:
            heapq.heappush(hottest, (-(demand[expert] // copies[expert]), expert))
    return copies


def _balance(experts: Tensor, homes: Tensor, shares: Tensor, ranks: int) -> None:
    """Swaps `homes` between the busiest rank and another, for as long as that relieves it."""
    while True:
        totals = shares.new_zeros(ranks).index_add_(0, homes, shares)
        busiest = int(totals.argmax())
        given = (homes == busiest).nonzero()[:, 0]
        holds = torch.zeros(int(experts.max()) + 1, ranks, dtype=torch.bool, device="cpu")
        holds[experts, homes] = True
        # For each (slot given, slot taken), the greater of the two ranks' loads after the swap.
        moved = shares[given, None] - shares
        after = torch.maximum(totals[busiest] - moved, totals[homes] + moved)
        doubled = holds[experts[given, None], homes] | holds[experts, busiest]
        after = after.masked_fill(doubled, totals[busiest])
        if after.min() >= totals[busiest]:
            return
        row, taken = divmod(int(after.argmin()), len(experts))
        homes[given[row]] = homes[taken]
        homes[taken] = busiest
