"""`route`: the best experts of each token, and their weights."""

import functools
import math
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from epmoe.checks import check_computable, check_flag, check_tensor, count_argument, real_number
from epmoe.config import FLOAT_DTYPES, MAX_EXPERTS, MAX_TOP_K
from epmoe.errors import InputError
from epmoe.jit import (
    Constants,
    Kernel,
    KernelSource,
    dtype_name,
    load_kernels,
    sm_count,
)
from epmoe.labels import labelled
from epmoe.routing.scorings import FLOAT32_MAX, SCORINGS, shares

MAX_PAIRS = (1 << 31) - 1  # results number the (token, k) pairs in int32
_MIN_WARPS = 4  # one for each of an SM's schedulers


class _Rule(NamedTuple):
    """The checked options that shape the kernel. No groups is one group, which is chosen."""

    experts: int
    top_k: int
    scoring: str
    renormalize: bool
    groups: int
    top_groups: int


@overload
def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = ...,
    renormalize: bool = ...,
    bias: Tensor | None = ...,
    groups: int | None = ...,
    top_groups: int | None = ...,
    scale: float = ...,
    return_source_rows: Literal[False] = ...,
) -> tuple[Tensor, Tensor]: ...


@overload
def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = ...,
    renormalize: bool = ...,
    bias: Tensor | None = ...,
    groups: int | None = ...,
    top_groups: int | None = ...,
    scale: float = ...,
    return_source_rows: Literal[True],
) -> tuple[Tensor, Tensor, Tensor]: ...


@labelled
def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
    return_source_rows: bool = False,
) -> tuple[Tensor, ...]:
    """Weights (fp32) and ids (int32), both [T, top_k], from router logits [T, E].

    Ids come best first, and the lower id wins a tie. `scoring` is "softmax", "sigmoid" or
    "sqrt_softplus". `bias` [E] shifts the selection and never the weights. With `groups`, only the
    `top_groups` best groups are eligible: a group's score is the sum of its two best biased scores
    or, without a bias, its best score. `scale` multiplies the weights after renormalising.

    Whatever the logits hold, a row's ids are distinct and in range and its weights are finite:
    a NaN logit ranks last and weighs 0. No gradient flows through the weights.

    `return_source_rows` adds a third result, `source_rows[t, k] = k * T + t`.
    """
    tokens, experts = check_tensor("logits", logits, "T, E", None, FLOAT_DTYPES)
    check_computable("logits", logits)
    rule = _checked_rule(experts, top_k, scoring, renormalize, groups, top_groups)
    check_pairs(tokens, rule.top_k)
    if bias is not None:
        check_tensor("bias", bias, "E", (experts,), FLOAT_DTYPES, logits.device)
        check_computable("bias", bias)
    factor = scale if type(scale) is float else real_number(scale)
    if not abs(factor) <= FLOAT32_MAX:
        raise InputError(f"scale must be a number that is finite in fp32, got {scale!r}")
    check_flag("return_source_rows", return_source_rows)
    run = _route_on_gpu if logits.is_cuda else _route_on_cpu
    return run(logits, bias, rule, factor, return_source_rows)


def check_pairs(tokens: int, top_k: int) -> None:
    if tokens * top_k > MAX_PAIRS:
        raise InputError(f"tokens * top_k must be at most {MAX_PAIRS}, got {tokens} * {top_k}")


def _checked_rule(
    experts: int,
    top_k: int,
    scoring: str,
    renormalize: bool,
    groups: int | None,
    top_groups: int | None,
) -> _Rule:
    if not 1 <= experts <= MAX_EXPERTS:
        raise InputError(f"logits must have 1 to {MAX_EXPERTS} experts, got {experts}")
    top_k = count_argument("top_k", top_k, MAX_TOP_K)
    if not isinstance(scoring, str) or scoring not in SCORINGS:
        raise InputError(f"scoring must be one of {tuple(SCORINGS)}, got {scoring!r}")
    check_flag("renormalize", renormalize)
    if groups is None and top_groups is None:
        groups = top_groups = 1
    elif groups is None or top_groups is None:
        raise InputError(f"groups and top_groups go together, got {groups=} and {top_groups=}")
    else:
        groups = count_argument("groups", groups, experts)
        top_groups = count_argument("top_groups", top_groups, groups)
        if experts % groups:
            raise InputError(f"groups={groups} must divide the {experts} experts")
        if top_groups == groups:
            groups = top_groups = 1
    eligible = experts // groups * top_groups
    if top_k > eligible:
        raise InputError(f"top_k={top_k} is above the {eligible} eligible experts")
    return _Rule(experts, top_k, scoring, renormalize, groups, top_groups)


def _sort_keys(values: Tensor) -> Tensor:
    """Distinct positive int64 that order the last axis: NaN lowest, the lower index higher."""
    bits = values.view(torch.int32).long()
    signed = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    ordered = (signed + (1 << 31)).masked_fill(values.isnan(), 0)
    return ordered * (MAX_EXPERTS + 1) + torch.arange(values.shape[-1], 0, -1, device="cpu")


def _eligible_experts(merits: Tensor, rule: _Rule, leaders: int) -> Tensor:
    """A mask [T, E] of the groups whose `leaders` best merits have the highest sums."""
    grouped = merits.unflatten(1, (rule.groups, -1))
    size = grouped.shape[2]
    best = grouped.gather(2, _sort_keys(grouped).topk(min(leaders, size)).indices)
    sums = best[..., 0] + best[..., 1:].nansum(-1)
    chosen = _sort_keys(sums).topk(rule.top_groups).indices
    mask = torch.zeros_like(sums, dtype=torch.bool).scatter_(1, chosen, True)
    return mask.repeat_interleave(size, 1)


def _route_on_cpu(
    logits: Tensor, bias: Tensor | None, rule: _Rule, scale: float, source_rows: bool
) -> tuple[Tensor, ...]:
    logits = logits.detach().float().contiguous()
    unknown = logits.isnan()
    known = logits.masked_fill(unknown, -math.inf)
    scores = SCORINGS[rule.scoring](known)
    merits = logits if bias is None else (scores + bias.detach()).masked_fill(unknown, math.nan)
    keys = _sort_keys(merits)
    if rule.groups > 1:
        keys *= _eligible_experts(merits, rule, leaders=1 if bias is None else 2)
    ids = keys.topk(rule.top_k).indices
    weights = scores.gather(1, ids)
    weights = (shares(weights) if rule.renormalize else weights) * scale
    results = weights.clamp(-FLOAT32_MAX, FLOAT32_MAX), ids.int()
    if not source_rows:
        return results
    rows = torch.arange(ids.numel(), dtype=torch.int32, device="cpu")
    return *results, rows.view(rule.top_k, len(ids)).T.contiguous()


def _source(
    rule: _Rule, dtype: torch.dtype, bias_dtype: torch.dtype | None, aligned_values: int
) -> KernelSource:
    """`aligned_values` is a power of two: every row, and the bias, starts at a multiple of it."""
    group_lanes = 1 << (max(32 // rule.groups, 1).bit_length() - 1)
    group_size = rule.experts // rule.groups
    share = -(-group_size // group_lanes)
    # The chunk sets the order of the softmax's sum, so it must not depend on the alignment.
    chunk = math.gcd(share, group_size, 16 // dtype.itemsize)
    constants: Constants = {
        **{name.upper(): value for name, value in rule._asdict().items()},
        "SCORING": f"Scoring::{rule.scoring.upper()}",
        "LOGIT": dtype_name(dtype),
        "BIASED": bias_dtype is not None,
        "BIAS": dtype_name(bias_dtype or torch.float32),
        "GROUP_LANES": group_lanes,
        "CHUNK": chunk,
        "ALIGNED_VALUES": min(chunk, aligned_values),
        # 32 warps leave a thread 64 registers, too few to sort a long share in.
        "MAX_WARPS": 32 if share * -(-rule.groups // 32) <= 12 else 8,
    }
    return KernelSource(Path(__file__).with_suffix(".cu"), "route", constants)


@functools.cache
def _kernel(
    rule: _Rule,
    dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    aligned_values: int,
    device: torch.device,
) -> tuple[Kernel, int]:
    """The kernel, and the most warps that a CTA of it may have."""
    source = _source(rule, dtype, bias_dtype, aligned_values)
    return load_kernels([source], device)[0], int(source.constants["MAX_WARPS"])


def constants_for(
    experts: int,
    top_k: int,
    dtype: torch.dtype,
    bias: Tensor | None,
    scoring: str = "softmax",
    renormalize: bool = True,
    groups: int | None = None,
    top_groups: int | None = None,
) -> Constants:
    """Of a kernel that includes selection.cuh, for dense logits and bias."""
    rule = _checked_rule(experts, top_k, scoring, renormalize, groups, top_groups)
    bias_dtype = None if bias is None else bias.dtype
    constants = _source(rule, dtype, bias_dtype, math.gcd(8, experts)).constants
    return {name: value for name, value in constants.items() if name != "MAX_WARPS"}


def load(
    experts: int,
    top_k: int,
    dtype: torch.dtype,
    bias: Tensor | None,
    device: torch.device,
    **options: Any,
) -> None:
    """What `route` would compile for dense logits and bias."""
    rule = _checked_rule(experts, top_k, **options)
    _kernel(rule, dtype, None if bias is None else bias.dtype, math.gcd(8, experts), device)


def _route_on_gpu(
    logits: Tensor, bias: Tensor | None, rule: _Rule, scale: float, source_rows: bool
) -> tuple[Tensor, ...]:
    tokens, device = logits.shape[0], logits.device
    weights = torch.empty(tokens, rule.top_k, dtype=torch.float32, device=device)
    ids = torch.empty(tokens, rule.top_k, dtype=torch.int32, device=device)
    rows = torch.empty_like(ids) if source_rows else None
    if tokens:
        if logits.stride(1) != 1:
            logits = logits.contiguous()
        start, stride, dtype = logits.data_ptr(), logits.stride(0), logits.dtype
        aligned_values = math.gcd(8, stride, start // dtype.itemsize)
        bias_address, bias_dtype = 0, None
        if bias is not None:
            bias = bias.contiguous()
            bias_address, bias_dtype = bias.data_ptr(), bias.dtype
            aligned_values = math.gcd(aligned_values, bias_address // bias_dtype.itemsize)
        kernel, max_warps = _kernel(rule, dtype, bias_dtype, aligned_values, device)
        # One CTA for each SM: smaller ones, launched early, crowd onto the SMs that free first.
        warps = min(max(-(-tokens // sm_count(device)), _MIN_WARPS), max_warps)
        kernel.launch(
            -(-tokens // warps),
            32 * warps,
            start,
            stride,
            bias_address,
            weights.data_ptr(),
            ids.data_ptr(),
            0 if rows is None else rows.data_ptr(),
            tokens,
            scale,
        )
    return (weights, ids) if rows is None else (weights, ids, rows)


def example_sources(arch: str) -> list[KernelSource]:
    return [
        _source(_Rule(160, 8, "softmax", True, 1, 1), torch.bfloat16, None, 8),
        _source(_Rule(160, 6, "softmax", False, 8, 3), torch.float16, None, 1),
        _source(_Rule(256, 8, "sigmoid", True, 8, 4), torch.float32, torch.float32, 8),
        _source(_Rule(240, 22, "softmax", True, 40, 5), torch.float32, torch.bfloat16, 8),
        _source(_Rule(32, 6, "sqrt_softplus", False, 1, 1), torch.float32, torch.float32, 8),
    ]
