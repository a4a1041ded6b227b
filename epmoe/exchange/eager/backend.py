"""The arithmetic of an exchange in PyTorch operations, for the host and collective transports."""

import functools
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from epmoe.config import MoEConfig, pairs_per_token, payload_dtype
from epmoe.errors import InputError
from epmoe.exchange.backend import Backend, ExpertBuffers, RankBuffers
from epmoe.exchange.eager.handshake import Faults
from epmoe.exchange.faults import Fault, bad_id_error, peer_error
from epmoe.exchange.stamp import with_router
from epmoe.exchange.table import Table, for_eager
from epmoe.exchange.window.team import Team
from epmoe.placement import map_experts, most_slots
from epmoe.quantization import quantize


@contextmanager
def own_modes() -> Iterator[None]:
    """No gradients, and no autocast, which refuses even to copy rows of the other 16-bit dtype."""
    with torch.inference_mode(), torch._C._DisableAutocast():
        yield


@dataclass(frozen=True)
class Plan:
    """Where this rank's pairs go. The first four are [T, pairs]."""

    experts: Tensor
    ranks: Tensor  # -1 for a pair that no rank serves
    weights: Tensor
    positions: Tensor  # among this rank's pairs for the same replica
    counts: Tensor  # [W, most local experts]
    needed: Tensor  # [W, T]: whether the rank serves any pair of the token
    live: Tensor  # [T]: false where `active` turns the token off

    def pairs_for(self, rank: int | Tensor, tokens: slice | Tensor) -> dict[str, Tensor]:
        """What `rank` is told about the pairs of some tokens, by region of its inbox."""
        served = self.ranks[tokens] == rank
        return {
            "ids": torch.where(served, self.experts[tokens], -1).int(),
            "weights": torch.where(served, self.weights[tokens], 0.0),
            "positions": self.positions[tokens].int(),
        }


@dataclass(frozen=True)
class Arrivals:
    """The pairs served here, in the order (source, token, k)."""

    slots: Tensor  # source * max_tokens + token
    ks: Tensor
    rows: Tensor  # in expand_x


class EagerBackend(Backend):
    """Everything but the moving of bytes. `regions` is this rank's inbox, laid out as a window."""

    _plan: Plan
    _arrivals: Arrivals

    def __init__(
        self,
        config: MoEConfig,
        team: Team,
        timeout: float,
        regions: dict[str, Tensor],
        expert_load: Tensor,
    ) -> None:
        self.regions = regions
        self.rank_buffers = RankBuffers.of_window(regions)
        self._config, self._timeout = config, timeout
        self._rank, self._world = team.rank, team.size
        self._live = list(range(team.size))  # the ranks that are not excluded
        self._pairs = pairs_per_token(config)
        self._device = regions["ids"].device
        self._faults: Faults = {}
        self._bad_id: InputError | None = None

        self._most_local = most_slots(config, team.size)
        self.encode = functools.partial(for_eager, team.rank, self._most_local)
        placed = map_experts(config, team.size)
        self.table = self.default_table = Table(self.encode, placed, placed.sizes, self._device)
        self._expert_load = expert_load

    def _range(self, length: int) -> Tensor:
        return torch.arange(length, device=self._device)

    def _plan_dispatch(self, ids: Tensor, weights: Tensor | None, active: Tensor | None) -> Plan:
        config, (tokens, top_k) = self._config, ids.shape
        if active is None:
            active = torch.ones(tokens, dtype=torch.bool, device=self._device)
        if active.dim() == 1:
            active = active[:, None].expand(-1, top_k)
        live = active.any(1)
        experts = torch.where(active & (ids >= 0) & (ids < config.num_experts), ids.long(), -1)
        shared = config.num_experts + self._range(self._pairs - top_k)
        experts = torch.cat([experts, torch.where(live[:, None], shared, -1)], 1)

        # Replicas take a source's tokens in turn; a shared rank takes all of a source's tokens.
        turn = self._rank + self._range(tokens)[:, None] * (self._range(self._pairs) < top_k)
        table = self.table.arrays
        first, copies = table["first_copy"][experts], table["copies"][experts]
        ranks, local = table["homes"][first + turn % copies.clamp(min=1)].unbind(2)
        lost = (experts >= 0) & (copies == 0)  # with an excluded rank
        ranks = ranks.masked_fill((experts < 0) | lost, -1)
        # Repeated ids could overflow expand_x, which has room for min(K, L) pairs of a token.
        nth_on_rank = (ranks[:, :, None] == ranks[:, None, :]).tril().sum(2)
        ranks = ranks.masked_fill(nth_on_rank > table["room"][ranks], -1)
        served = ranks >= 0
        self._note_bad_ids(ids, active & (ids != -1) & ~(served | lost)[:, :top_k])
        # No shape here follows the data: a CUDA graph captures this for the collective transport.
        routed = experts[:, :top_k].clamp(min=0).flatten()
        for load in self._expert_load, self.table.load:
            if load is not None:
                load.index_add_(0, routed, served[:, :top_k].flatten().long())

        nowhere = self._world * self._most_local
        replica = (ranks * self._most_local + local).masked_fill(~served, nowhere)
        replica, order = replica.flatten().sort(stable=True)
        bounds = torch.searchsorted(replica, self._range(nowhere + 1))
        places = torch.empty_like(order).scatter_(
            0, order, self._range(len(order)) - bounds[replica]
        )
        positions, counts = places.view_as(ranks) * served, bounds.diff()
        needed = (ranks == self._range(self._world)[:, None, None]).any(2)
        if weights is None:
            weights = torch.ones_like(ids, dtype=torch.float32)
        counts = counts.view(self._world, -1)
        return Plan(experts, ranks, self._per_pair(weights), positions, counts, needed, live)

    def _per_pair(self, weights: Tensor) -> Tensor:
        """A copy of [T, K] weights, with a 1 for each shared pair."""
        weights = weights.float()  # first, as autocast refuses to join the other 16-bit dtype
        ones = weights.new_ones((len(weights), self._pairs - self._config.top_k))
        return torch.cat([weights, ones], 1)

    def _note_bad_ids(self, ids: Tensor, bad: Tensor) -> None:
        if self._bad_id is None and bad.any():
            token, k = bad.nonzero()[0].tolist()
            self._bad_id = bad_id_error(int(ids[token, k]), token, k, self._config.num_experts)

    def _payload(self, x: Tensor, scales: Tensor | None) -> dict[str, Tensor]:
        """What travels with each token, by region."""
        if not self._config.quantize:
            return {"rows": x}
        if scales is None:
            x, scales = quantize(x, payload_dtype(self._config))
        return {"rows": x, "scales": scales}

    def _find_pairs(self) -> tuple[Tensor, Tensor, Tensor]:
        """The slot, k and local expert of each pair in the inbox."""
        ids = self.rank_buffers.ids
        slots, ks = (ids >= 0).nonzero().unbind(1)
        return slots, ks, self.table.arrays["local_index"][ids[slots, ks]]

    def _prefix_sum(self, buffers: ExpertBuffers) -> Tensor:
        """The first row of expand_x for each [local expert, source rank]."""
        counts = self.regions["counts"][:, : len(buffers.expert_token_nums)].t()
        buffers.expert_token_nums.copy_(counts.sum(1))
        buffers.recv_count.copy_(counts.sum())
        return counts.flatten().cumsum(0).view(counts.shape) - counts

    def _expand(self, buffers: ExpertBuffers, starts: Tensor) -> None:
        slots, ks, local = self._find_pairs()
        sources, tokens = slots // self._config.max_tokens, slots % self._config.max_tokens
        rows = starts[local, sources] + self.regions["positions"][sources, tokens, ks]
        self._arrivals = Arrivals(slots, ks, rows)
        buffers.assist_info[rows] = torch.stack([sources, tokens, ks], 1).int()
        slot_of_row = torch.empty_like(slots).index_copy_(0, rows, slots)
        inbox, expand_x = as_bytes(self.rank_buffers.x), as_bytes(buffers.expand_x)
        torch.index_select(inbox, 0, slot_of_row, out=expand_x[: len(rows)])
        if self._config.quantize:
            buffers.scales[: len(rows)] = self.rank_buffers.scales[slot_of_row]

    def _returns_pairs(self, buffers: ExpertBuffers | None) -> bool:
        """Whether combine returns a row for each pair, rather than for each (rank, token)."""
        return buffers is not None and self._config.combine == "exact"

    def _reduce(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The slots in use, ascending, and the weighted sum of each one's pairs."""
        pairs = self._arrivals
        slots, targets = pairs.slots.unique_consecutive(return_inverse=True)
        weights = self.rank_buffers.weights[pairs.slots, pairs.ks, None]
        columns = ((pairs.ks == k).nonzero()[:, 0] for k in range(self._pairs))
        terms = ((targets[at], y[pairs.rows[at]].float() * weights[at]) for at in columns)
        return slots, self._sum_in_order(len(slots), terms)

    @abstractmethod
    def _pair_rows(self, k: int, tokens: Tensor) -> Tensor:
        """The rows returned for pair k of some of this rank's tokens."""

    @abstractmethod
    def _rank_rows(self, rank: int, tokens: Tensor) -> Tensor:
        """The sums that `rank` returned for some of this rank's tokens."""

    def _sum_returns(
        self, weights: Tensor | None, shared: Tensor | None, buffers: ExpertBuffers | None
    ) -> Tensor:
        plan = self._plan
        factors = plan.weights if weights is None else self._per_pair(weights)

        def terms() -> Iterator[tuple[Tensor, Tensor]]:
            if self._returns_pairs(buffers):
                for k in range(self._pairs):
                    tokens = (plan.ranks[:, k] >= 0).nonzero()[:, 0]
                    yield tokens, self._pair_rows(k, tokens).float() * factors[tokens, k, None]
            else:
                for rank in self._ranks_in_order():
                    tokens = plan.needed[rank].nonzero()[:, 0]
                    yield tokens, self._rank_rows(rank, tokens)
            for rows in () if shared is None else shared:
                yield plan.live.nonzero()[:, 0], rows[plan.live]

        return self._sum_in_order(len(plan.live), terms())

    def _ranks_in_order(self) -> list[int]:
        """Of a sum over ranks: the routed ones, and then the shared ones."""
        return sorted(self._live, key=lambda rank: rank < self._config.shared_ranks)

    def _sum_in_order(self, length: int, terms: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
        """Adds each term's rows at its distinct indices, in fp32, and rounds once."""
        total = torch.zeros(length, self._config.hidden, dtype=torch.float32, device=self._device)
        for indices, rows in terms:
            total[indices] += rows  # not index_add_: a GPU's atomics flush subnormals
        return total.to(self._config.dtype)

    @abstractmethod
    def _tell_peers(self, faults: Faults) -> None:
        """Leave a notice that this rank has stopped, and because of whom."""

    def _read_stamp(self) -> int:
        return with_router(self.stamp, self.router)

    def _record_failure(self, faults: Faults) -> None:
        self._faults = faults
        self._tell_peers(faults)

    def fail(self, faults: Faults) -> NoReturn:
        self._record_failure(faults)
        raise peer_error(faults, self._timeout)

    def _abandon(self) -> None:
        """An exception has ended a wait. To go on would overwrite slots that peers still read."""
        self._record_failure({self._rank: Fault.RAISED})

    def abandon(self) -> None:
        if not self._faults:
            self._abandon()

    def stop(self, faults: Faults) -> None:
        if not self._faults:
            self._record_failure(faults)

    def resume(self) -> None:
        self._faults = {}

    def raise_if_failed(self) -> None:
        if self._faults:
            raise peer_error(self._faults, self._timeout)

    def check(self) -> None:
        self.raise_if_failed()
        error, self._bad_id = self._bad_id, None
        if error is not None:
            raise error

    def close(self, by_exception: bool) -> None:
        if not self._faults:
            self._tell_peers({self._rank: Fault.RAISED if by_exception else Fault.CLOSED})
        del self.regions, self.rank_buffers


def as_bytes(rows: Tensor) -> Tensor:
    """A matrix as uint8, which every indexing operation and process group can move."""
    if not rows.numel():  # its strides may be anything
        return rows.new_empty((len(rows), rows.shape[1] * rows.itemsize), dtype=torch.uint8)
    return rows.flatten().view(torch.uint8).view(len(rows), -1)
