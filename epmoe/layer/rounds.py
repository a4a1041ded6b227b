"""A batch of any size, as rounds of `max_tokens`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from epmoe.checks import ID_DTYPES, dense_input
from epmoe.config import FLOAT_DTYPES
from epmoe.exchange import Exchange
from epmoe.exchange.port import Table, new_layer_number, serve_rounds

# A layer's "experts" and, if it has them, its "router" and "shared".
Parts = dict[str, Any]
Given = tuple[Tensor, Tensor] | None  # the caller's ids and weights


class Round(ABC):
    """One way in which a layer serves up to `max_tokens` tokens."""

    table: Table  # the layer's placement

    def __init__(self, exchange: Exchange, parts: Parts, batch_invariant: bool) -> None:
        self._config, self._device = exchange.config, exchange.device
        self._invariant, self.number = batch_invariant, new_layer_number(exchange)

    @abstractmethod
    def run(
        self,
        exchange: Exchange,
        parts: Parts,
        x: Tensor,
        given: Given,
        active: Tensor | None,
        out: Tensor,
    ) -> None:
        """`x` [T, H], `active` and `out` are dense and checked."""

    def _routing(self, parts: Parts, x: Tensor, given: Given) -> tuple[Tensor, Tensor]:
        """Dense ids and weights: the caller's, or else the router's."""
        top_k, device = self._config.top_k, self._device
        ids, weights = given or parts["router"](x, top_k, batch_invariant=self._invariant)[::-1]
        pairs = x.shape[0], top_k
        return (
            dense_input("ids", ids, "T, K", pairs, ID_DTYPES, device),
            dense_input("weights", weights, "T, K", pairs, FLOAT_DTYPES, device),
        )


def stamped_weight(exchange: Exchange, parts: Parts) -> Tensor | None:
    """The router's, whose first four bytes tell the peers which layer this is."""
    router = parts.get("router")
    weight = None if router is None else router._parameters.get("weight")
    # A kernel reads them, even where supplied routing leaves the router unchecked.
    if weight is not None and (weight.device != exchange.device or weight.data_ptr() % 4):
        return None
    return weight


def run_rounds(
    exchange: Exchange, caller: object, run_round: Callable[[int], None], rounds: int, agree: bool
) -> None:
    """Run `rounds` rounds of the layer `caller` or, if all ranks `agree`, as many as any needs."""
    number, weight = 0, None
    if exchange.world_size > 1 and (path := caller.__dict__.get("_path")) is not None:
        number, weight = path.number, stamped_weight(exchange, caller.__dict__["_modules"])
    serve_rounds(exchange, number, weight, run_round, rounds, agree)
