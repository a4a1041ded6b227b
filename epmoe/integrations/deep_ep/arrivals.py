"""`ElasticBuffer`'s two layouts, made from an exchange's rank layout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe.exchange import Dispatched, Exchange
from epmoe.integrations.deep_ep import rows
from epmoe.integrations.deep_ep.calls import Rows
from epmoe.routing import group_by_expert

_TMA_SCALES = 4  # TMA needs each column to start on a 16-byte boundary


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


class Arrivals:
    """Where the first `bound` tokens of each source go, among `length` rows.

    Only `fit` waits for the device. Place -1 means none: in a scatter it names a spare last row.
    """

    def __init__(
        self, got: Dispatched, exchange: Exchange, bound: int, alignment: int, expand: bool
    ) -> None:
        self._got, self._world, self._expand = got, exchange.world_size, expand
        self._bound, self._alignment = bound, alignment
        mine, top_k = exchange.local_experts, exchange.config.top_k
        # int32 [W, bound, K]: local ids, and -1 for a pair not served here.
        self._ids = (self._by_source(got.ids)[:, :bound] - mine[0]).clamp_(min=-1)
        self.counts, offsets, pairs = group_by_expert(self._ids.flatten(0, 1), len(mine))
        aligned = self.counts if alignment == 1 else self.counts + -self.counts % alignment
        self.expert_ends = aligned.cumsum(0, dtype=torch.int32)
        here = self._ids.amax(2) >= 0
        numbers = here.flatten().cumsum(0, dtype=torch.int32).view(here.shape)
        self.rank_ends = numbers[:, -1].clone(memory_format=torch.contiguous_format)
        self.length = self._world * bound
        if expand:
            starts = self.expert_ends - aligned
            self.expert_ends = starts + self.counts
            padding = (starts - offsets[:-1])[self._ids.flatten()[pairs]]
            order = torch.arange(len(pairs), dtype=torch.int32, device=pairs.device)
            places = pairs.new_full((len(pairs) + 1,), -1).index_put_((pairs,), order + padding)
            self._places = places[:-1].view(self._ids.shape)
            most = self.length * min(top_k, len(mine)) + len(mine) * (alignment - 1)
            self.length = _round_up(most, alignment)
        else:
            self._places = (numbers * here).sub_(1)[..., None]

    def _by_source(self, field: Tensor) -> Tensor:
        return field.unflatten(0, (self._world, -1))

    def highest_stray_id(self) -> Tensor:
        """-1, unless a source has sent a token beyond the bound."""
        return self._by_source(self._got.ids)[:, self._bound :].amax()

    def fit(self) -> list[int]:
        """Cut the rows down to those in use. Returns each expert's aligned count."""
        *counts, tokens = torch.cat([self.counts, self.rank_ends[-1:]]).tolist()
        counts = [_round_up(count, self._alignment) for count in counts]
        self.length = sum(counts) if self._expand else tokens
        return counts

    def rows(self, sent_scales: Tensor | None, column_major: bool, zeroed: bool) -> Rows:
        """With scales of the type and width of those that were sent."""
        got, new = self._got, torch.zeros if zeroed else torch.empty
        x = new((self.length, got.x.shape[1]), dtype=got.x.dtype, device=got.x.device)
        if sent_scales is None or got.scales is None:
            rows.spread(self._by_source(got.x), x, None, None, self._places)
            return x
        columns, kind = sent_scales.shape[1], sent_scales.dtype
        if column_major:
            shape = (columns, _round_up(self.length, _TMA_SCALES))
            scales = new(shape, dtype=kind, device=x.device).T[: self.length]
        else:
            scales = new((self.length, columns), dtype=kind, device=x.device)
        rows.spread(self._by_source(got.x), x, self._by_source(got.scales), scales, self._places)
        return x, scales

    def ids(self, dtype: torch.dtype) -> Tensor:
        return self._scatter(self._ids.to(dtype), -1)

    def weights(self) -> Tensor | None:
        if self._got.weights is None:
            return None
        return self._scatter(self._by_source(self._got.weights)[:, : self._bound], 0)

    @property
    def weights_shape(self) -> tuple[int, ...]:
        return (self.length,) if self._expand else (self.length, self._ids.shape[2])

    def _index(self) -> Tensor:
        return self._places if self._expand else self._places[..., 0]

    def _scatter(self, by_pair: Tensor, unused: int) -> Tensor:
        placed = by_pair.new_full((self.length + 1, *self.weights_shape[1:]), unused)
        return placed.index_put_((self._index(),), by_pair)[:-1]

    def by_pair(self, weights: Tensor) -> Tensor:
        """The inverse of `weights`: [W, bound, K], with 0 for a pair not served here."""
        padded = F.pad(weights.detach(), (0, 1) if self._expand else (0, 0, 0, 1))
        return torch.where(self._ids >= 0, padded[self._index()], 0)

    def put_back(self, y: Tensor) -> None:
        rows.collect(self._by_source(self._got.y), y, self._places)
