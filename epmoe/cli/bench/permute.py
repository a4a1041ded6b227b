"""Turn a peer's rank layout into the expert layout, and sum its rows back."""

from typing import Any, Self

import torch
from torch import Tensor

from epmoe.cli.bench.round_trip import Batch, ByExpert, ByRank, ExchangeProblem, RoundTrip
from epmoe.cli.bench.routing import vllm_operators


class _Permuted(RoundTrip):
    def __init__(self, problem: ExchangeProblem, inner: RoundTrip) -> None:
        model, device = problem.model, problem.team.device
        self._inner, self._local = inner, len(problem.local_experts)
        self._pairs = problem.team.size * problem.tokens * model.top_k
        self._x = torch.empty(self._pairs, model.hidden, dtype=torch.bfloat16, device=device)
        local_ids = torch.full((model.num_experts,), -1, dtype=torch.int32)
        local_ids[list(problem.local_experts)] = torch.arange(self._local, dtype=torch.int32)
        self._local_ids = local_ids.to(device)

    def __enter__(self) -> Self:
        self._inner.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._inner.__exit__(*error)

    def _receive(self, batch: Batch) -> ByRank:
        arrived = self._inner.dispatch(batch)
        assert isinstance(arrived, ByRank)
        self._arrived = arrived
        return arrived


class VllmPermuted(_Permuted):
    """vLLM's `moe_permute`, with its scratch made beforehand, and `moe_unpermute`."""

    def __init__(self, problem: ExchangeProblem, inner: RoundTrip) -> None:
        self._operators = vllm_operators(problem.team)
        super().__init__(problem, inner)
        ids = self._local_ids
        self._pair_numbers = torch.arange(self._pairs, dtype=torch.int32, device=ids.device)
        self._offsets = ids.new_empty(self._local + 1, dtype=torch.int64)
        self._tables = [ids.new_empty(self._pairs) for _ in range(5)]
        sorter_bytes = self._operators.moe_permute_sort_workspace_size(self._pairs, len(ids))
        self._sorter = ids.new_empty(sorter_bytes, dtype=torch.int8)

    def dispatch(self, batch: Batch) -> ByExpert:
        got = self._receive(batch)
        pairs, top_k = got.ids.numel(), got.ids.shape[1]
        numbers, self._row_of_pair, pair_of_row, *scratch = (
            table[:pairs].view(-1, top_k) for table in (self._pair_numbers, *self._tables)
        )
        self._rows = self._x[:pairs]
        self._operators.moe_permute_with_scratch(
            *(got.x, got.ids, numbers, self._local_ids, len(self._local_ids), self._local, top_k),
            *(self._rows, self._offsets, self._row_of_pair, pair_of_row.flatten()),
            *(self._sorter, *scratch),
        )
        return ByExpert(self._x, self._offsets.diff, (got.x, got.y))

    def combine(self) -> Tensor:
        got = self._arrived
        self._operators.moe_unpermute(
            self._rows, got.weights, self._row_of_pair, self._offsets, got.ids.shape[1], got.y
        )
        return self._inner.combine()


class TorchPermuted(_Permuted):
    """The same in plain PyTorch, for the CPU."""

    def dispatch(self, batch: Batch) -> ByExpert:
        got = self._receive(batch)
        experts = self._local_ids[got.ids].flatten()
        served = (experts >= 0).nonzero()[:, 0]
        self._served = served[experts[served].argsort(stable=True)]
        self._tokens = self._served // got.ids.shape[1]
        torch.index_select(got.x, 0, self._tokens, out=self._x[: len(served)])
        counts = experts[served].bincount(minlength=self._local)
        return ByExpert(self._x, lambda: counts, (got.x, got.y))

    def combine(self) -> Tensor:
        got = self._arrived
        weighted = self._x[: len(self._served)] * got.weights.flatten()[self._served, None]
        got.y.copy_(weighted.new_zeros(got.y.shape).index_add_(0, self._tokens, weighted))
        return self._inner.combine()
