"""How experts' weights may be stored. The rest of the library asks this table, not a dtype.

A new format is an entry here, the Hopper main loop that the entry names, and a layout in
layer/checkpoint/layouts.py. The checks, the reference and the CPU path follow from the entry.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from epmoe.checks import Dtypes
from epmoe.config import FLOAT_DTYPES, FP8, FP8_GROUP, QUANTIZED_DTYPES


class Mainloop(NamedTuple):
    """How the Hopper kernel multiplies a format."""

    header: str  # in experts/sm90
    tokens_are_a: bool  # whether tokens or weights are wgmma's 64-row operand
    gate_rows: int  # a tile's weights alternate this many gate rows and up rows
    splits_k: bool  # whether it can do split-K


@dataclass(frozen=True, kw_only=True, eq=False)
class WeightFormat:
    name: str  # in messages
    suffix: str  # of its kernels' names
    storage: Dtypes
    packed: int = 1  # weights in one stored element, along the summed axis
    # From stored elements to the weights before scaling, in any dtype that torch can convert.
    decode: Callable[[Tensor], Tensor] = lambda stored: stored
    block: tuple[int, int] | None = None  # the rows and columns that share a scale, if any do
    scale_dtype: torch.dtype = torch.float32
    # The `MoEConfig.quantize` of the rows that it multiplies. Activations are rounded likewise.
    quantize: str | None = None
    size_multiple: int  # of H and I, so that every row starts at a multiple of 16 bytes
    mainloop: Mainloop
    triton: str | None = None  # the module in experts/triton that serves other GPUs

    @property
    def is_plain(self) -> bool:
        """Whether the weights are values of the model's own dtype."""
        return self.storage is FLOAT_DTYPES

    def __deepcopy__(self, memo: object) -> "WeightFormat":
        return self  # kernels are cached by its identity

    def operand_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """In which the rows of a model of `dtype` are multiplied."""
        return QUANTIZED_DTYPES[self.quantize] if self.quantize else dtype

    def sizes(self, down: Tensor) -> tuple[int, int, int]:
        """L, H and I."""
        experts, hidden, stored = down.shape
        return experts, hidden, stored * self.packed

    def scale_grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of one matrix's scales. The last block of an axis may be short."""
        assert self.block is not None
        return -(-rows // self.block[0]), -(-columns // self.block[1])

    def dequantize(self, stored: Tensor, scales: Tensor | None) -> Tensor:
        """Matrices `[..., rows, columns]` in float64, for the reference."""
        values = self.decode(stored).double()
        if self.block is None or scales is None:
            return values
        factors = scales.double().repeat_interleave(self.block[0], -2)
        factors = factors.repeat_interleave(self.block[1], -1)
        return values * factors[..., : values.shape[-2], : values.shape[-1]]


PLAIN = WeightFormat(
    name="plain",
    suffix="",
    storage=FLOAT_DTYPES,
    size_multiple=8,
    mainloop=Mainloop("mainloop_16bit.cuh", tokens_are_a=False, gate_rows=8, splits_k=True),
    triton="gemm",
)
BLOCK_FP8 = WeightFormat(
    name="FP8",
    suffix="_fp8",
    storage=(FP8,),
    block=(FP8_GROUP, FP8_GROUP),
    quantize="fp8",
    size_multiple=16,
    mainloop=Mainloop("mainloop_fp8.cuh", tokens_are_a=True, gate_rows=FP8_GROUP, splits_k=False),
    triton="gemm_fp8",
)
FORMATS = [PLAIN, BLOCK_FP8]


def storage_dtypes() -> Dtypes:
    return tuple(dict.fromkeys(dtype for format in FORMATS for dtype in format.storage))


def format_of(down: Tensor, scales: object = None) -> WeightFormat:
    """The format of `down` `[..., H, I]`, whose dtype is one of `storage_dtypes()`.

    Formats that are stored alike differ in their scales. If those fit none, this gives the first.
    """
    first, *others = [format for format in FORMATS if down.dtype in format.storage]
    for format in others:
        grid = format.scale_grid(down.shape[-2], down.shape[-1] * format.packed)
        if isinstance(scales, Tensor) and scales.shape[-2:] == grid:
            return format
    return first
