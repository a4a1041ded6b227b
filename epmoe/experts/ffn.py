"""`expert_ffn`: check a call and hand it to the kernel that serves it."""

import torch
from torch import Tensor

from epmoe import jit
from epmoe.config import FP8
from epmoe.errors import InputError
from epmoe.experts import cpu
from epmoe.experts.problem import (
    Problem,
    Scales,
    check_inputs,
    check_options,
    check_out,
    check_scales,
    result_dtype,
)
from epmoe.experts.sm90 import launch as hopper
from epmoe.labels import labelled


def kernel_name(device: torch.device, dtype: torch.dtype) -> str:
    """What serves `expert_ffn` for weights of this dtype. Shapes play no part."""
    if device.type == "cpu":
        return "cpu"
    family = (
        "hopper" if dtype != torch.float32 and jit.architecture(device) == "sm_90a" else "triton"
    )
    return f"{family}_fp8" if dtype == FP8 else family


@labelled
def expert_ffn(
    x: Tensor,
    counts: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str = "swiglu",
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
        down: `[L, H, I]`.
        activation: "swiglu", "geglu", "relu2" or "clamped_swiglu".
        out: `[A, H]`, which may be `x` unless that is FP8. Only the experts' rows are written.
        gate_up_bias: `[L, 2I]`, or `[L, I]` for "relu2".
        down_bias: `[L, H]`.
        scales: `[A, ceil(H/128)]` fp32, if `x` is FP8, as dispatch gives them. The result then has
            the dtype of `out`, or else bf16. Other rows are quantised for FP8 weights.
        gate_up_scales: `[L, 2*ceil(I/128), ceil(H/128)]` fp32, if the weights are FP8: one factor
            for each block of 128 by 128, the gate's blocks first. Half as many for "relu2".
        down_scales: `[L, ceil(H/128), ceil(I/128)]` fp32, likewise.
        batch_invariant: make a row's bits independent of the other rows, of A and of L.
        tile_order: "row_major", "column_major" or "grouped": the order of an expert's tiles on a
            GPU. It never changes the result.
        split_k: the parts into which a GPU cuts each sum. They are added in a fixed order.
            By default a rule picks both.

    Returns:
        `out`, or a new `[A, H]` tensor whose rows after the last expert's hold anything.
    """
    check_options(activation, tile_order, split_k)
    dtype = result_dtype(x, out)
    check_inputs(x, counts, gate_up, down, activation, gate_up_bias, down_bias, dtype)
    all_scales = Scales(scales, gate_up_scales, down_scales)
    if down.dtype == FP8 or any(given is not None for given in all_scales):
        check_scales(x, down, activation, all_scales)
        if split_k not in (None, 1):
            raise InputError(f"with FP8 weights split_k must be 1 or None, got {split_k}")
    if not x.is_contiguous() or (x.is_cuda and x.data_ptr() % 16):
        x = x.clone(memory_format=torch.contiguous_format)
    counts = counts.contiguous()
    if out is None:
        out = torch.empty_like(x, dtype=dtype)
    else:
        check_out(
            out,
            x,
            dtype,
            counts=counts,
            gate_up=gate_up,
            down=down,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            scales=scales,
            gate_up_scales=gate_up_scales,
            down_scales=down_scales,
        )
    if not x.shape[0] or not counts.shape[0]:
        return out
    if counts.dtype == torch.int64:
        counts = counts.clamp(0, x.shape[0]).int()
    problem = Problem(
        x,
        counts,
        gate_up,
        down,
        out,
        activation,
        gate_up_bias,
        down_bias,
        bool(batch_invariant),
        tile_order,
        split_k,
        all_scales,
    )
    kernel = kernel_name(x.device, down.dtype)
    if kernel == "cpu":
        cpu.run(problem)
    elif kernel in ("hopper", "hopper_fp8"):
        hopper.run(problem)
    elif kernel == "triton":
        from epmoe.experts.triton import gemm  # imports Triton

        gemm.run(problem)
    else:
        from epmoe.experts.triton import gemm_fp8

        gemm_fp8.run(problem)
    return out
