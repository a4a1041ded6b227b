"""Rows to FP8 or int8 and back, in PyTorch, with the bits that the kernels give."""

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe.config import FP8_GROUP


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Rows and fp32 scales: one for each `FP8_GROUP` values in FP8, one for each row in int8."""
    hidden = x.shape[1]
    integer = dtype == torch.int8
    width, largest = (hidden, 127.0) if integer else (FP8_GROUP, torch.finfo(dtype).max)
    groups = -(-hidden // width)
    values = F.pad(x.float(), (0, groups * width - hidden)).view(len(x), groups, width)
    peaks = values.abs().amax(2).clamp_(min=1e-10)
    # A tensor, as PyTorch divides by or into a Python number through a rounded reciprocal.
    top = peaks.new_full((1, 1), largest)
    scaled = (values * (top / peaks)[..., None]).clamp_(-largest, largest).flatten(1)[:, :hidden]
    return (scaled.round() if integer else scaled).to(dtype).contiguous(), peaks / top


def dequantize(rows: Tensor, scales: Tensor, out: Tensor, group: int = FP8_GROUP) -> Tensor:
    """Write `rows * scales` into `out`, rounded once. `group` values share a scale."""
    out.copy_(rows)
    # The last scale covers the rest of a row: all of it for int8, perhaps a short group for FP8.
    groups = scales.shape[1] - 1
    if groups:
        out[:, : groups * group].unflatten(1, (groups, group)).mul_(scales[:, :-1, None])
    out[:, groups * group :].mul_(scales[:, -1:])
    return out
