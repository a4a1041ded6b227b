"""The experts on a CPU, one after another.

Most CPUs multiply 8-bit and 16-bit floats slowly or not at all, so weights are widened a slice at a
time, small enough to be multiplied while it is still in the cache.

The arithmetic is float64. PyTorch's fp32 products obey a precision setting that all threads share,
and their last bits depend on the number of threads.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe.activations import activate
from epmoe.config import QUANTIZED_DTYPES
from epmoe.experts.problem import Problem
from epmoe.formats import WeightFormat
from epmoe.quantization import dequantize, quantize

_SLICE_VALUES = 1 << 17
_ROWS_AT_ONCE = 1024  # bounds the temporaries
# A BLAS picks its order of summation by shape, so batch invariance gives it one shape only.
_INVARIANT_ROWS = 16


def _linear(
    rows: Tensor, format: WeightFormat, weight: Tensor, bias: Tensor | None, scales: Tensor | None
) -> Tensor:
    """In the dtype of `rows`. `scales` has a row for each row of weights."""
    step = max(64, _SLICE_VALUES // rows.shape[1] // format.strip * format.strip)
    widened = rows.new_empty((min(step, len(weight)), rows.shape[1]))
    result = rows.new_empty((len(rows), len(weight)))
    for top in range(0, len(weight), step):
        part, wide = slice(top, top + step), widened[: len(weight) - top]
        values = format.decode(weight[part])
        if scales is None or format.block is None:
            wide.copy_(values)
        else:
            dequantize(values, format.decode_scales(scales[part]), wide, format.block[1])
            if format.scales_have_model_dtype:
                wide.copy_(wide.to(scales.dtype))
        torch.mm(rows, wide.T, out=result[:, part])
    return result if bias is None else result.add_(bias)


def _as_operand(rows: Tensor, format: WeightFormat) -> Tensor:
    """Rounded as the format's kernels round the rows that they multiply."""
    if not format.quantize:
        return rows
    return dequantize(*quantize(rows, QUANTIZED_DTYPES[format.quantize]), torch.empty_like(rows))


def _scales_by_row(format: WeightFormat, blocks: Tensor | None, height: int) -> Tensor | None:
    """For weights that are made of matrices of `height` rows, each with blocks of its own."""
    if blocks is None or format.block is None:
        return None
    matrices = blocks.unflatten(0, (-1, format.scale_grid(height, 1)[0]))
    return matrices.repeat_interleave(format.block[0], 1)[:, :height].flatten(0, 1)


def _expert(problem: Problem, expert: int, rows: Tensor) -> Tensor:
    format, (_, hidden, intermediate) = problem.format, problem.weights.sizes
    w = problem.weights.of_expert(expert)
    scales = _scales_by_row(format, w.gate_up_scales, intermediate)
    activated = activate(
        _linear(rows, format, w.gate_up, w.gate_up_bias, scales), problem.activation
    )
    scales = _scales_by_row(format, w.down_scales, hidden)
    return _linear(_as_operand(activated, format), format, w.down, w.down_bias, scales)


def _widened_rows(problem: Problem, part: slice) -> Tensor:
    rows, scales = problem.x[part], problem.x_scales
    if scales is not None:
        return dequantize(rows, scales[part], torch.empty_like(rows, dtype=torch.float64))
    return _as_operand(rows.double(), problem.format)


def run(problem: Problem) -> None:
    step = _INVARIANT_ROWS if problem.batch_invariant else _ROWS_AT_ONCE
    end = 0
    with torch.no_grad():
        for expert, count in enumerate(problem.counts.tolist()):
            start, end = end, min(end + max(count, 0), len(problem.x))
            for first in range(start, end, step):
                size = min(step, end - first)
                rows = _widened_rows(problem, slice(first, first + size))
                if problem.batch_invariant:
                    rows = F.pad(rows, (0, 0, 0, step - size))
                problem.out[first : first + size] = _expert(problem, expert, rows)[:size]
