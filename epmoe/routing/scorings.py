"""The scorings: how a token's logits become its experts' scores."""

from collections.abc import Callable

import torch
from torch import Tensor

FLOAT32_MAX = torch.finfo(torch.float32).max
_SOFTPLUS_TAIL = 20.0  # beyond it softplus(x) is x, or exp(x) on the left, in fp32

# MKL sets itself up in its first call. If that call has several threads, one may compute with four
# digits only, so make it now with one.
torch.ones(1, device="cpu").exp()


def shares(terms: Tensor) -> Tensor:
    total = terms.sum(1, keepdim=True)
    return terms / total.masked_fill(total == 0, 1.0)


def _softmax(logits: Tensor) -> Tensor:
    peak = logits.amax(1, keepdim=True).clamp(min=-FLOAT32_MAX)
    return shares((logits - peak).masked_fill(logits == peak, 0.0).exp())


def _sigmoid(logits: Tensor) -> Tensor:
    # The last bit of torch.sigmoid depends on a value's place in the batch.
    return (1 + (-logits).exp()).reciprocal()


def _sqrt_softplus(logits: Tensor) -> Tensor:
    """+inf counts as the largest fp32 number."""
    softplus = logits.clamp(max=FLOAT32_MAX).where(logits > _SOFTPLUS_TAIL, logits.exp().log1p())
    # On the left, softplus underflows long before its root does.
    return softplus.sqrt().where(logits > -_SOFTPLUS_TAIL, (logits / 2).exp())


# Each maps fp32 logits [T, E] without NaN to finite scores of their order, on the CPU.
# `Scoring` in selection.cuh has the same names in capitals.
SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": _softmax,
    "sigmoid": _sigmoid,
    "sqrt_softplus": _sqrt_softplus,
}
