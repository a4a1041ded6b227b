"""The exchange out of `torch.distributed` collectives: NCCL on GPUs, Gloo on the CPU."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from epmoe.cli.bench.round_trip import Batch, ByRank, ExchangeProblem, RoundTrip


def _buffers(problem: ExchangeProblem) -> ByRank:
    batch, rows = problem.batches[0], problem.team.size * problem.tokens
    likes = (batch.x, batch.ids, batch.weights, batch.x)
    return ByRank(*(like.new_empty(rows, like.shape[1]) for like in likes))


# torch 2.13 warns of the older names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class AllGather(RoundTrip):
    """Every rank gets every token, and a reduce-scatter sums the results."""

    def __init__(self, problem: ExchangeProblem) -> None:
        self._got = _buffers(problem)

    def dispatch(self, batch: Batch) -> ByRank:
        self._batch, got = batch, self._got
        with dist._coalescing_manager():  # one launch for the three, moved as bytes
            for whole, own in (
                (got.x, batch.x),
                (got.ids, batch.ids),
                (got.weights, batch.weights),
            ):
                _all_gather(whole.view(torch.uint8), own.view(torch.uint8))
        return got

    def combine(self) -> Tensor:
        out = torch.empty_like(self._batch.x)
        _reduce_scatter(out, self._got.y)
        return out


@dataclass(frozen=True)
class _Route:
    tokens: Tensor  # of each row that is sent, ranks ascending
    ids_and_weights: Tensor  # of those rows
    sent: list[int]
    received: list[int]
    rows_by_token: Tensor
    token_starts: Tensor


class AllToAll(RoundTrip):
    """A token goes once to each rank that needs it.

    The splits and the order of rows are worked out beforehand: a real caller would pay a further
    collective and a wait on the host for them.
    """

    def __init__(self, problem: ExchangeProblem) -> None:
        self._got, team = _buffers(problem), problem.team
        needs = [problem.destinations(batch) for batch in problem.batches]
        splits = team.gather([needed.sum(1).tolist() for needed in needs])
        self._routes = {}
        for number, (batch, needed) in enumerate(zip(problem.batches, needs, strict=True)):
            tokens, copies = needed.nonzero()[:, 1].contiguous(), needed.sum(0)
            self._routes[batch] = _Route(
                tokens,
                torch.cat([batch.ids, batch.weights.view(torch.int32)], 1)[tokens],
                splits[team.index][number],
                [theirs[number][team.index] for theirs in splits],
                tokens.argsort(stable=True),
                copies.cumsum(0) - copies,
            )

    def dispatch(self, batch: Batch) -> ByRank:
        self._route = route = self._routes[batch]
        rows, splits = sum(route.received), (route.received, route.sent)
        x, both = self._got.x[:rows], batch.ids.new_empty(rows, 2, batch.ids.shape[1])
        dist.all_to_all_single(x, batch.x.index_select(0, route.tokens), *splits)
        dist.all_to_all_single(both.flatten(1), route.ids_and_weights, *splits)
        ids, weights = both.transpose(0, 1).contiguous()
        return ByRank(x, ids, weights.view(torch.float32), self._got.y[:rows])

    def combine(self) -> Tensor:
        route, y = self._route, self._got.y
        returned = y.new_empty(len(route.tokens), y.shape[1])
        dist.all_to_all_single(returned, y[: sum(route.received)], route.sent, route.received)
        return F.embedding_bag(route.rows_by_token, returned, route.token_starts, mode="sum")
