"""A dispatch and its combine: the inputs, what every contender offers, and the check."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from epmoe import MoEConfig
from epmoe.cli.bench.checking import (
    CHUNK_ROWS,
    poison,
    poisoned_allocations,
    require_close_rows,
)
from epmoe.cli.bench.routing import uniform_ids
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.timing import SAMPLES, Rotation, Timing, time_call
from epmoe.cli.settings import Model
from epmoe.placement import map_experts

_TOLERANCE = 0.012  # a sum of eight rows in bf16 gives about 0.005; a lost pair, about 0.1


@dataclass(frozen=True, eq=False)
class Batch:
    x: Tensor
    ids: Tensor
    weights: Tensor


@dataclass(frozen=True)
class ByRank:
    """One row for each token that came. Ids of other ranks' experts may be among the ids."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    y: Tensor


@dataclass(frozen=True)
class ByExpert:
    """One row for each pair that came. The experts write over x."""

    x: Tensor
    counts: Callable[[], Tensor]
    staging: tuple[Tensor, ...] = ()


class RoundTrip(ABC):
    """One contender on one rank. All ranks make, use and close theirs together."""

    @abstractmethod
    def dispatch(self, batch: Batch) -> ByRank | ByExpert: ...

    @abstractmethod
    def combine(self) -> Tensor: ...

    def check(self) -> None:  # noqa: B027
        """Raise what went wrong on the device."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:  # noqa: B027
        """Free the buffers."""


def config_for(model: Model, tokens: int, combine: str = "exact") -> MoEConfig:
    return MoEConfig(
        num_experts=model.num_experts,
        top_k=model.top_k,
        hidden=model.hidden,
        max_tokens=tokens,
        dtype=torch.bfloat16,
        combine=combine,
    )


class ExchangeProblem:
    """Contenders size their exchanges for `capacity` tokens on a rank, by default `tokens`."""

    def __init__(
        self, model: Model, tokens: int, team: Team, seed: int = 0, capacity: int | None = None
    ) -> None:
        self.model, self.tokens, self.team = model, tokens, team
        self.capacity = capacity or tokens
        placed = map_experts(config_for(model, tokens), team.size)
        self.local_experts = placed.experts_of_rank[team.index]
        self.owners = torch.tensor([homes[0][0] for homes in placed.replicas], device=team.device)
        self.rotation = Rotation.plan(2 * tokens * model.hidden, team, most_calls=48)
        generator = team.generator(seed)
        options: dict[str, Any] = {"generator": generator, "device": team.device}
        self.batches = [
            Batch(
                torch.randn(tokens, model.hidden, dtype=torch.bfloat16, **options),
                uniform_ids(model, tokens, generator),
                (0.5 + torch.rand(tokens, model.top_k, **options)) / model.top_k,
            )
            for _ in range(max(2, self.rotation.sets))
        ]
        # The check's stand-in for expert e multiplies a row by gains[e].
        gains = 0.5 + torch.rand(model.num_experts, generator=torch.Generator().manual_seed(seed))
        self._gains = gains.to(team.device)

    def destinations(self, batch: Batch) -> Tensor:
        """[W, T]: whether a rank needs a token."""
        ranks = torch.arange(self.team.size, device=self.team.device)
        return (self.owners[batch.ids] == ranks[:, None, None]).any(-1)

    def traffic(self, layout: str, combine: str = "reduced") -> tuple[dict[str, float], int]:
        """The least work of the busiest device, and the row bytes that cross between all ranks."""
        team, batch, row_bytes = self.team, self.batches[0], 2 * self.model.hidden
        tokens = self.destinations(batch).sum(1)
        pairs = self.owners[batch.ids].flatten().bincount(minlength=team.size)
        # [source, destination]
        tokens, pairs = (torch.tensor(team.gather(rows.tolist())) for rows in (tokens, pairs))
        gpus = torch.cuda.device_count() if team.on_gpu else 1
        seats = torch.eye(gpus, dtype=torch.int64)[torch.arange(team.size) % gpus]
        # Each input is read once and each output written once, by dispatch and then by combine.
        arriving = (tokens if layout == "rank" else pairs).sum(0)
        copied = 2 * (self.tokens + arriving) @ seats
        between_gpus = (seats.T @ tokens @ seats).fill_diagonal_(0)
        linked = between_gpus.sum(0) + between_gpus.sum(1)
        crossing = (tokens + (pairs if combine == "exact" else tokens)).fill_diagonal_(0)
        work = {
            "copied": row_bytes * float(copied.max()),
            "linked": row_bytes * float(linked.max()),
        }
        return work, row_bytes * int(crossing.sum())

    def verify(self, trip: RoundTrip) -> None:
        """A round on other input shows where the buffers are; the next finds them full of NaN."""
        team, batch = self.team, self.batches[0]
        team.barrier()
        arrived = trip.dispatch(self.batches[1])
        team.barrier()
        trip.combine()
        team.barrier()
        poison(
            (arrived.x, arrived.y) if isinstance(arrived, ByRank) else (arrived.x, *arrived.staging)
        )
        team.barrier()
        with poisoned_allocations():
            self._run_experts(trip.dispatch(batch))
            team.barrier()
            out = trip.combine()
        team.barrier()
        trip.check()
        gain = (batch.weights * self._gains[batch.ids]).sum(1, keepdim=True)
        require_close_rows(out, batch.x * gain, _TOLERANCE)

    def _run_experts(self, arrived: ByRank | ByExpert) -> None:
        if isinstance(arrived, ByRank):
            ids = arrived.ids.clamp(0, len(self._gains) - 1)  # an unused row may hold anything
            served = (ids == arrived.ids) & (self.owners[ids] == self.team.index)
            gain, y = torch.where(served, arrived.weights * self._gains[ids], 0).sum(1), arrived.y
        else:
            gain = self._gains[list(self.local_experts)].repeat_interleave(arrived.counts())
            y = arrived.x
        for start in range(0, len(gain), CHUNK_ROWS):
            rows = slice(start, min(start + CHUNK_ROWS, len(gain)))
            y[rows] = arrived.x[rows] * gain[rows, None]

    def round(self, trip: RoundTrip, number: int) -> Tensor:
        trip.dispatch(self.batches[number])
        return trip.combine()

    def time(self, trip: RoundTrip, samples: int = SAMPLES) -> Timing:
        timing = time_call(lambda n: self.round(trip, n), self.rotation, self.team, samples)
        trip.check()  # an exchange that has timed out returns at once, and would look fast
        return timing
