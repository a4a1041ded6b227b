"""Find the tokens whose experts do not depend on how a router rounds its logits."""

import math

import torch
from torch import Tensor

from epmoe.cli.settings import Model
from epmoe.routing import SCORINGS

_ROUNDING = 0.02  # of a logit: bf16 moves one below 4 by at most 0.008


def _separated(low: Tensor, high: Tensor, chosen: int) -> Tensor:
    """Whether the best of each row are the same for all values between the two bounds."""
    if chosen >= low.shape[1]:
        return torch.ones_like(low[:, 0], dtype=torch.bool)
    return low.topk(chosen).values[:, -1] > high.topk(chosen + 1).values[:, -1]


def clearly_routed(logits: Tensor, model: Model, bias: Tensor | None) -> Tensor:
    """A bool for each token."""
    low, high = (
        logits.softmax(1) * math.exp(error)
        if model.scoring == "softmax"
        else SCORINGS[model.scoring](logits + error)
        for error in (-_ROUNDING, _ROUNDING)
    )
    if bias is not None:
        low, high = low + bias, high + bias
    if not (model.groups and model.top_groups):
        return _separated(low, high, model.top_k)
    low, high = (keys.unflatten(1, (model.groups, -1)) for keys in (low, high))
    leaders = min(1 if bias is None else 2, low.shape[2])
    least, most = (keys.topk(leaders).values.sum(2) for keys in (low, high))
    barred = (least < least.topk(model.top_groups).values[:, -1:])[..., None]
    low, high = (keys.masked_fill(barred, -torch.inf).flatten(1) for keys in (low, high))
    return _separated(least, most, model.top_groups) & _separated(low, high, model.top_k)
