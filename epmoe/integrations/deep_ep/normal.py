"""`Buffer`'s normal mode, whose callers name no largest batch.

An exchange of another size would need new kernels, so a larger batch goes in several rounds.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from epmoe.config import payload_dtype, scales_per_row
from epmoe.exchange import Dispatched, Exchange
from epmoe.integrations.deep_ep.calls import Tokens
from epmoe.integrations.deep_ep.layouts import as_words


@dataclass
class Arrived:
    """One row for each (source rank, token) with an expert here, in that order."""

    x: Tensor
    ids: Tensor  # global
    weights: Tensor | None
    scales: Tensor | None


class Rounds:
    """One batch's way there and back. `most` is the largest T of any rank."""

    def __init__(self, exchange: Exchange, most: int) -> None:
        self._exchange = exchange
        self._room = room = exchange.config.max_tokens
        self._parts = [slice(start, start + room) for start in range(0, max(most, 1), room)]
        self._slots: list[Tensor] = []  # for each round, the window's rows that are in use
        self._places: list[Tensor] = []  # and, with several rounds, the caller's row for each

    @property
    def rows(self) -> int:
        return sum(map(len, self._slots))

    def dispatch(self, tokens: Tokens) -> Arrived:
        scales, pieces = tokens.carried_scales(), []
        for part in self._parts:
            self._got = got = self._exchange.dispatch(
                tokens.values[part],
                tokens.ids[part],
                None if tokens.weights is None else tokens.weights[part],
                scales=None if scales is None else scales[part],
                layout="rank",
            )
            self._slots.append(slots := (got.ids >= 0).any(1).nonzero()[:, 0])
            fields = as_words(got.x), got.ids, got.weights, got.scales
            pieces.append(
                [None if each is None else each.index_select(0, slots) for each in fields]
            )
        self._ids, joined = tokens.ids, pieces[0]
        if len(pieces) > 1:
            self._ids = tokens.ids.clone()  # the caller may reuse its own before the combine
            order = (torch.cat(self._slots) // self._room).argsort(stable=True)
            self._places = list(order.argsort().split([len(slots) for slots in self._slots]))
            joined = [self._join(field) for field in zip(*pieces, strict=True)]
        x, ids, weights, scales = joined
        assert x is not None and ids is not None
        return Arrived(x.view(tokens.values.dtype), ids, weights, scales)

    def _join(self, pieces: tuple[Tensor, ...]) -> Tensor | None:
        if pieces[0] is None:
            return None
        whole = pieces[0].new_empty((self.rows, pieces[0].shape[1]))
        for places, piece in zip(self._places, pieces, strict=True):
            whole.index_copy_(0, places, piece)
        return whole

    def combine(self, y: Tensor) -> Tensor:
        out = y.new_empty((len(self._ids), y.shape[1]))
        last = len(self._parts) - 1
        for index in range(last, -1, -1):  # the exchange still holds the last round
            part = self._parts[index]
            got = self._got if index == last else self._repeat(self._ids[part])
            rows = y.index_select(0, self._places[index]) if last else y
            got.y.index_copy_(0, self._slots[index], rows)
            self._exchange.combine(got.y, got, out=out[part])
        return out

    def _repeat(self, ids: Tensor) -> Dispatched:
        """An exchange combines only its latest dispatch. The rows of this one are not used."""
        config, scales = self._exchange.config, None
        x = ids.new_empty((len(ids), config.hidden), dtype=payload_dtype(config))
        if config.quantize:
            scales = ids.new_empty((len(ids), scales_per_row(config)), dtype=torch.float32)
        return self._exchange.dispatch(x, ids, scales=scales, layout="rank")
