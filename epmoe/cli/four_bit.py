"""Random 4-bit weights, in the order in which checkpoints hold them."""

import math

import torch
from torch import Tensor

from epmoe.formats import INT4, MXFP4

FOUR_BIT = {"mxfp4": MXFP4, "int4": INT4}
GROUP = 32  # weights that share a scale
E8M0_BIAS = 127
_CODE_DEVIATION = {"mxfp4": 2.93, "int4": 4.64}  # the root mean square of the 16 values


def random_four_bit(
    kind: str, shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The arguments of `pack_4bit`. Rows have a norm of about 1, and their scales differ."""
    *rows, columns = shape
    codes = torch.empty(*rows, columns // 2, dtype=torch.uint8, device=generator.device)
    codes.random_(generator=generator)
    mean = columns**-0.5 / _CODE_DEVIATION[kind]
    scales = codes.new_empty((*rows, columns // GROUP), dtype=dtype if kind == "int4" else None)
    if kind == "int4":
        return codes, scales.uniform_(0.5 * mean, 1.5 * mean, generator=generator)
    middle = E8M0_BIAS + math.floor(math.log2(mean))
    return codes, scales.random_(middle - 1, middle + 2, generator=generator)
