"""How far experts may be from the float64 reference, derived from where they round.

A rounding moves a row by at most u = eps / 2 of its norm: 2^-8 in bf16, 2^-11 in fp16. An expert
rounds twice, its activations and its row, which gives 2u. A layer also rounds a gated shared row
and the sum; four independent errors add in squares, to 2u again. The sums' own error comes on top.

An FP8 activation near a tie may round either way, and move its row by several percent. So the
reference takes the kernel's own activations, once each is shown to be a rounding of the right
value. Their scale is read in the dtype, and that rounding takes the place of the first one above.
"""

import torch
import torch.nn.functional as F

from epmoe import expert_ffn, reference

FP8 = torch.float8_e4m3fn
# The error of a sum, relative to the root of its terms' squares. In fp32 each addition rounds by
# 2^-24. The tests with more than 2500 terms give 16-bit results, whose rounding is far larger.
FP32_SUMS = 2500**0.5 * 2**-24
# FP8 tensor cores cut each term to 13 bits below the largest, for 128 terms before fp32 takes over.
FP8_SUMS = 128**0.5 * 2**-13


def _rounding(dtype):
    return torch.finfo(dtype).eps / 2


def _sum_error(device, fp8):
    return FP8_SUMS if fp8 and device.type == "cuda" else FP32_SUMS


def _assert_within(name, errors, bounds):
    wrong = ~(errors <= bounds)  # as a NaN is
    if wrong.any():
        ratios = torch.where(wrong, errors / bounds, 0).nan_to_num(torch.inf).flatten()
        worst = ratios.topk(min(8, int(wrong.sum()))).indices
        lines = [
            f"{[int(i) for i in at]}: {errors[at]:.3e} / {bounds[at]:.3e} = "
            f"{errors[at] / bounds[at]:.2f}"
            for at in zip(*torch.unravel_index(worst, wrong.shape), strict=True)
        ]
        head = f"{int(wrong.sum())} of {list(wrong.shape)} {name} are wrong; error / bound:"
        raise AssertionError("\n".join([head, *lines]))


def assert_rows_within_rounding(got, expected, *, fp8):
    """Of one expert or of a layer. With FP8 weights, `expected` is built on `fp8_reference`."""
    assert got.shape == expected.shape
    bound = 2 * _rounding(got.dtype) + _sum_error(got.device, fp8)
    _assert_within("rows", (got.double() - expected).norm(dim=1), bound * expected.norm(dim=1))


def _read_activations(case, function, dtype):
    """Codes and scales, as `function` gives them when `down` is a piece of the identity."""
    experts, hidden, inner = case["down"].shape
    identity, pieces = torch.eye(inner, device=case["x"].device), []
    probe = case | {"down_scales": torch.ones_like(case["down_scales"])}
    if case.get("down_bias") is not None:
        probe["down_bias"] = torch.zeros_like(case["down_bias"])  # None would be another kernel
    for piece in identity.split(hidden):
        down = F.pad(piece, (0, 0, 0, hidden - len(piece))).to(FP8)
        out = torch.full(case["x"].shape, torch.nan, dtype=dtype, device=down.device)
        function(**probe | {"down": down.expand(experts, -1, -1).contiguous()}, out=out)
        pieces.append(out[: int(case["counts"].sum()), : len(piece)])
    return reference.quantize(torch.cat(pieces, 1), "fp8")


def _assert_rounded_well(codes, scales, projected, spread, activation, dtype):
    """Each is within half an FP8 step of a value that the first GEMM's error allows."""
    exact = reference.activate(projected, activation)
    # One sum can be further off than a row of them, and a large one is cut more coarsely.
    drift = 2 * _sum_error(codes.device, fp8=True) * (spread + projected.abs())
    other_way = drift.clone()
    other_way[:, codes.shape[1] :] *= -1  # the up half, if there is one
    corners = [projected + drift, projected - drift, projected + other_way, projected - other_way]
    moves = torch.stack([reference.activate(corner, activation) - exact for corner in corners])
    half_step = codes.double().abs().clamp(min=2**-6).log2().add(1e-9).floor().exp2() / 16
    got = reference.dequantize(codes, scales)
    bounds = moves.abs().amax(0) + _rounding(dtype) * got.abs()
    bounds += reference.dequantize(half_step + 448 * FP32_SUMS, scales)
    _assert_within("activations", (got - exact).abs(), bounds)


def fp8_reference(case, dtype, function=expert_ffn):
    """`reference.expert_ffn(**case)` for FP8 weights, with ties broken as `function` does."""
    counts, (_, hidden, _) = case["counts"].tolist(), case["down"].shape
    if not sum(counts):
        return case["x"].new_empty((0, hidden), dtype=torch.float64)
    if case.get("scales") is None:
        case = case | dict(zip(("x", "scales"), reference.quantize(case["x"], "fp8"), strict=True))
    codes, scales = _read_activations(case, function, dtype)
    inputs = reference.dequantize(case["x"], case["scales"])[: len(codes)].split(counts)
    activations = reference.dequantize(codes, scales).split(counts)
    projected, spread, rows = [], [], []
    for e in (e for e, count in enumerate(counts) if count):
        gate_up, down = reference.dequantize_expert(
            *(case[name][e] for name in ("gate_up", "down", "gate_up_scales", "down_scales"))
        )
        first, second = (
            None if case.get(name) is None else case[name][e].double()
            for name in ("gate_up_bias", "down_bias")
        )
        projected.append(F.linear(inputs[e], gate_up, first))
        spread.append(F.linear(inputs[e].square(), gate_up.square()).sqrt())
        rows.append(F.linear(activations[e], down, second))
    sums = torch.cat(projected), torch.cat(spread)
    _assert_rounded_well(codes, scales, *sums, case["activation"], dtype)
    return torch.cat(rows)
