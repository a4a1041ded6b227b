"""The experts on a CPU, one after another.

Most CPUs multiply 16-bit floats slowly or not at all, so weights are widened a slice at a time,
small enough to be multiplied while it is still in the cache.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe.experts.problem import Problem

_SLICE_VALUES = 1 << 18
_ROWS_AT_ONCE = 2048  # bounds the temporaries
# A BLAS picks its order of summation by shape, so batch invariance gives it one shape only.
_INVARIANT_ROWS = 16


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In the dtype of `rows`."""
    if weight.dtype == rows.dtype:
        return F.linear(rows, weight, bias)
    step = max(64, _SLICE_VALUES // weight.shape[1])
    widened = rows.new_empty((min(step, len(weight)), weight.shape[1]))
    transposed = rows.new_empty((len(weight), len(rows)))
    for part, target in zip(weight.split(step), transposed.split(step), strict=True):
        torch.mm(widened[: len(part)].copy_(part), rows.T, out=target)
    result = transposed.T.contiguous()
    return result if bias is None else result.add_(bias)


def _activate(projected: Tensor, activation: str) -> Tensor:
    if activation == "relu2":
        return projected.relu_().square_()
    gate, up = projected.tensor_split(2, dim=1)
    if activation == "swiglu":
        return F.silu(gate).mul_(up)
    if activation == "geglu":
        return F.gelu(gate, approximate="tanh").mul_(up)
    gate.clamp_(max=7.0)
    return (gate * 1.702).sigmoid_().mul_(gate).mul_(up.clamp_(-7.0, 7.0).add_(1.0))


def _expert(problem: Problem, expert: int, rows: Tensor) -> Tensor:
    first_bias, second_bias = (
        None if bias is None else bias[expert] for bias in (problem.gate_up_bias, problem.down_bias)
    )
    inner = _activate(_linear(rows, problem.gate_up[expert], first_bias), problem.activation)
    return _linear(inner, problem.down[expert], second_bias)


def run(problem: Problem) -> None:
    step = _INVARIANT_ROWS if problem.batch_invariant else _ROWS_AT_ONCE
    end = 0
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for expert, count in enumerate(problem.counts.tolist()):
            start, end = end, min(end + max(count, 0), len(problem.x))
            for first in range(start, end, step):
                size = min(step, end - first)
                rows = problem.x[first : first + size]
                if problem.batch_invariant:
                    # In float64, what the thread count may still change is rounded away.
                    rows = F.pad(rows.double(), (0, 0, 0, step - size))
                else:
                    rows = rows.float()
                problem.out[first : first + size] = _expert(problem, expert, rows)[:size]
