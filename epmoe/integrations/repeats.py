"""Routing in which a token names an expert more than once.

Servers do that for LongCat's zero-cost experts, and hash routing may. An exchange takes no more
of a token's pairs to a rank than that rank has experts, and reports the rest only in `check()`,
which no server calls.
"""

import torch
from torch import Tensor

from epmoe.config import MoEConfig


def repeats_can_overflow(config: MoEConfig, ranks: int) -> bool:
    """Otherwise the exchange serves any ids as they are, and no launch need be spent on them."""
    return config.num_experts // ranks < config.top_k


class Repeats:
    """Makes one pair of all that a token has with an expert. The host does not wait."""

    def __init__(self, ids: Tensor) -> None:
        self._same = ids[:, :, None] == ids[:, None, :]
        self.ids = ids.masked_fill(self._same.tril(-1).any(2), -1)

    def weights(self, weights: Tensor) -> Tensor:
        """In fp32. That of an id which is not repeated keeps its value."""
        return torch.where(self._same, weights[:, None, :], 0).sum(2, dtype=torch.float32)


def merge_repeats(ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    repeats = Repeats(ids)
    return repeats.ids, repeats.weights(weights)
