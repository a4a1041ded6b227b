"""Turns measured load into a balanced placement.

Every rank plans for itself, so loads become integers and ties go to the lowest index: no choice
depends on the order of a floating-point sum.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from epmoe.checks import whole_number
from epmoe.config import MAX_EXPERTS
from epmoe.errors import ConfigError, InputError
from epmoe.planning.fresh import fresh_plan
from epmoe.planning.replan import replan

_MAX_RANKS = 1 << 16
_TOTAL_BITS = 30  # loads sum to less than 2**30, far from overflow when a repair weights them


def plan_placement(
    load: Tensor | Sequence[float],
    ranks: int,
    *,
    spare_slots: int = 0,
    current: Sequence[Sequence[int]] | None = None,
    excluded: Iterable[int] = (),
) -> list[list[int]]:
    """The experts of each rank, for `MoEConfig(placement=...)`.

    `load` [E] is the demand for each expert: `exchange.expert_load` summed over the ranks.
    `ranks` counts those that hold routed experts. Hot experts get `spare_slots` replicas in all,
    and the ranks' numbers of experts differ by at most one. The same arguments give the same plan.

    With `current`, the placement in force, the plan moves few experts: only enough to bring its
    busiest rank within 2% of a fresh plan's. An expert that stays on its rank keeps its slot.

    The ranks in `excluded` get nothing, and the others no more slots than they had before.
    """
    demand = _whole_load(load)
    ranks = whole_number("ranks", ranks, 1, _MAX_RANKS)
    spare_slots = whole_number("spare_slots", spare_slots, 0, len(demand) * (ranks - 1))
    live = _live_ranks(ranks, excluded)
    room = _spare_slots_left(len(demand), ranks, spare_slots, len(live))
    if current is None:
        demand = demand if any(demand) else [1 << 16] * len(demand)  # no load counts as even load
        plan = fresh_plan(demand, len(live), room).placement()
        plan = sorted(map(sorted, plan), key=len, reverse=True)
    else:
        held = _checked_current(current, len(demand), ranks, spare_slots, len(live) == ranks)
        plan = replan(demand, [held[rank] for rank in live], room)
    rows = dict(zip(live, plan, strict=True))
    return [rows.get(rank, []) for rank in range(ranks)]


def _live_ranks(ranks: int, excluded: Iterable[int]) -> list[int]:
    if not isinstance(excluded, Iterable):
        raise ConfigError(f"excluded must list ranks, got {excluded!r}")
    gone = {whole_number("an excluded rank", rank, 0, ranks - 1) for rank in excluded}
    return [rank for rank in range(ranks) if rank not in gone]


def _spare_slots_left(experts: int, ranks: int, spare_slots: int, live: int) -> int:
    width = -(-(experts + spare_slots) // ranks)
    if live * width < experts:
        raise ConfigError(
            f"the {live} ranks that are not excluded have {live * width} slots for {experts} "
            f"experts, with spare_slots={spare_slots} and ranks={ranks}"
        )
    return min(spare_slots, live * width - experts)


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
    current: Sequence[Sequence[int]], experts: int, ranks: int, spare_slots: int, whole: bool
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
    missing = sorted(set(range(experts)).difference(*held))
    if missing and whole:
        raise ConfigError(f"current gives no rank to experts {missing} of the load's {experts}")
    if (replicas := sum(map(len, held)) + len(missing) - experts) > spare_slots:
        raise ConfigError(f"current fills {replicas} spare slots, but spare_slots={spare_slots}")
    width = -(-(experts + spare_slots) // ranks)
    for rank, row in enumerate(held):
        if len(row) > width:
            raise ConfigError(
                f"current[{rank}] lists {len(row)} experts, but a rank has {width} slots with "
                f"{experts} experts, spare_slots={spare_slots} and ranks={ranks}"
            )
    return held
