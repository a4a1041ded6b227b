"""`expert_ffn`: check a call and hand it to the kernel that serves it."""

import importlib

import torch
from torch import Tensor

from epmoe import jit
from epmoe.activations import Activation
from epmoe.checks import ID_DTYPES, check_computable, check_dense, check_tensor, count_argument
from epmoe.config import FLOAT_DTYPES, FP8, MAX_EXPERTS, fp8_groups
from epmoe.errors import InputError
from epmoe.experts import cpu
from epmoe.experts.problem import (
    MAX_ROWS,
    MAX_SPLIT_K,
    TILE_ORDERS,
    Problem,
    Weights,
    check_weights,
)
from epmoe.experts.sm90 import launch as sm90
from epmoe.formats import PLAIN, WeightFormat
from epmoe.labels import labelled


def kernel_family(device: torch.device, dtype: torch.dtype, format: WeightFormat) -> str:
    """What serves a model of this dtype. Shapes play no part."""
    if device.type == "cpu":
        return "cpu"
    on_tensor_cores = format.operand_dtype(dtype) != torch.float32
    return "hopper" if on_tensor_cores and jit.architecture(device) == "sm_90a" else "triton"


def kernel_name(device: torch.device, dtype: torch.dtype, format: WeightFormat = PLAIN) -> str:
    """The family and, on a GPU, the weight format."""
    family = kernel_family(device, dtype, format)
    return family if family == "cpu" else family + format.suffix


@labelled
def expert_ffn(
    x: Tensor,
    counts: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str | Activation = "swiglu",
    out: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    scales: Tensor | None = None,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    batch_invariant: bool = False,
    tile_order: str | None = None,
    split_k: int | None = None,
) -> Tensor:
    """Run each expert on its rows of `x`. Nothing waits for the host, and no gradient is kept.

    Args:
        x: `[A, H]`, the rows of expert 0, then those of expert 1, and so on with no padding.
            The rows after the last expert's may hold anything.
        counts: `[L]` rows per expert, on the device of `x`. A negative count is taken as 0, and
            rows past A are dropped.
        gate_up: `[L, 2I, H]`, gate first; `[L, I, H]` for "relu2", which has no gate.
        down: `[L, H, I]`. Both may instead be 4-bit weights from `pack_4bit`, with its scales.
        activation: "swiglu", "geglu", "relu2", "clamped_swiglu", "situ", or an `Activation`.
        out: `[A, H]`, which may be `x` unless that is FP8. Only the experts' rows are written.
        gate_up_bias: `[L, 2I]`, or `[L, I]` for "relu2".
        down_bias: `[L, H]`.
        scales: `[A, ceil(H/128)]` fp32, if `x` is FP8, as dispatch gives them. The result then has
            the dtype of `out`, or else bf16. Other rows are quantised for FP8 weights in blocks.
        gate_up_scales: `[L, 2*ceil(I/128), ceil(H/128)]` fp32, if the weights are FP8: one factor
            for each block of 128 by 128, the gate's blocks first. Half as many for "relu2".
            Or `[L, 2I, 1]`, with a factor for each row.
        down_scales: `[L, ceil(H/128), ceil(I/128)]` or `[L, H, 1]` fp32, likewise.
        batch_invariant: make a row's bits independent of the other rows, of A and of L.
        tile_order: "row_major", "column_major" or "grouped": the order of an expert's tiles on a
            GPU. It never changes the result.
        split_k: the parts into which a GPU cuts each sum. They are added in a fixed order.
            By default a rule picks both.

    Returns:
        `out`, or a new `[A, H]` tensor whose rows after the last expert's hold anything.
    """
    weights = Weights(gate_up, down, gate_up_bias, down_bias, gate_up_scales, down_scales)
    dtype = _result_dtype(x, out)
    check_weights(weights, activation, (dtype,), InputError)
    _check_rows(x, counts, scales, weights)
    if tile_order is not None and tile_order not in tuple(TILE_ORDERS):
        raise InputError(f"tile_order must be one of {tuple(TILE_ORDERS)}, got {tile_order!r}")
    format = weights.format.for_rows(None if scales is None else "fp8")
    if split_k is not None:
        split_k = count_argument("split_k", split_k, MAX_SPLIT_K)
        if split_k > 1 and not format.mainloop.splits_k:
            raise InputError(f"with {format.name} weights split_k must be 1 or None, got {split_k}")
    if not x.is_contiguous() or (x.is_cuda and x.data_ptr() % 16):
        x = x.clone(memory_format=torch.contiguous_format)
    counts = counts.contiguous()
    inputs = {n: t for n, t in (*weights._asdict().items(), ("scales", scales)) if t is not None}
    check_placed(inputs, x.device)
    if out is None:
        out = torch.empty_like(x, dtype=dtype)
    else:
        _check_out(out, x, dtype, inputs | {"counts": counts})
    if counts.dtype == torch.int64:
        counts = counts.clamp(0, x.shape[0]).int()
    options = scales, bool(batch_invariant), tile_order, split_k
    return solve(Problem(x, counts, weights, out, activation, *options))


def solve(problem: Problem) -> Tensor:
    """`expert_ffn` after its checks. The counts are int32."""
    x, format = problem.x, problem.format
    if not x.shape[0] or not problem.counts.shape[0]:
        return problem.out
    family = kernel_family(x.device, problem.out.dtype, format)
    if family == "cpu":
        cpu.run(problem)
    elif family == "hopper":
        sm90.run(problem)
    else:
        importlib.import_module(f"epmoe.experts.triton.{format.triton}").run(problem)
    return problem.out


def _result_dtype(x: Tensor, out: Tensor | None) -> torch.dtype:
    """That of `x`. FP8 rows give that of `out`, or else bf16."""
    check_tensor("x", x, "A, H", None, (*FLOAT_DTYPES, FP8))
    check_computable("x", x)
    if x.dtype != FP8:
        return x.dtype
    if out is None:
        return torch.bfloat16
    check_tensor("out", out, "A, H", None, FLOAT_DTYPES)
    return out.dtype


def _check_rows(x: Tensor, counts: Tensor, scales: Tensor | None, weights: Weights) -> None:
    experts, hidden, _ = weights.sizes
    rows, _ = check_tensor("x", x, "A, H", (None, hidden))
    if rows > MAX_ROWS:
        raise InputError(f"x may have at most {MAX_ROWS} rows, got {rows}")
    if experts > MAX_EXPERTS:
        raise InputError(f"down may hold at most {MAX_EXPERTS} experts, got {experts}")
    check_tensor("counts", counts, "L", (experts,), ID_DTYPES, x.device)
    if x.dtype != FP8:
        if scales is not None:
            raise InputError(f"scales were given, but x is {x.dtype}, not {FP8}")
    elif (format := weights.format).for_rows("fp8").quantize != "fp8":
        kind = weights.down.dtype if format.is_plain else format.name
        raise InputError(f"x is {FP8}, which {kind} weights cannot multiply")
    elif scales is None:
        raise InputError(f"x is {FP8}, so scales must be given")
    else:
        shape = rows, fp8_groups(hidden)
        check_tensor("scales", scales, "A, ceil(H/128)", shape, (torch.float32,))


def check_placed(tensors: dict[str, Tensor], device: torch.device) -> None:
    """For those that the kernels read or write where they lie."""
    for name, tensor in tensors.items():
        check_tensor(name, tensor, "...", None, None, device)
        one_at_a_time = name.endswith("scales") and tensor.dtype == torch.float32
        check_dense(name, tensor, 1 if tensor.is_cpu else 4 if one_at_a_time else 16)


def _overlap(first: Tensor, second: Tensor) -> bool:
    a, b = first.data_ptr(), second.data_ptr()
    return max(a, b) < min(a + first.nbytes, b + second.nbytes)


def _check_out(out: Tensor, x: Tensor, dtype: torch.dtype, others: dict[str, Tensor]) -> None:
    """`x` and the `others` are contiguous."""
    check_tensor("out", out, "A, H", x.shape, (dtype,))
    check_placed({"out": out}, x.device)
    if (out.data_ptr() != x.data_ptr() or dtype != x.dtype) and _overlap(out, x):
        raise InputError("out overlaps a part of x; it must be x itself or lie apart from it")
    for name, tensor in others.items():
        if _overlap(out, tensor):
            raise InputError(f"out overlaps {name}")
