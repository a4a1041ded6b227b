"""How experts' weights may be stored. The rest of the library asks this table, not a dtype.

A new format is an entry here, the Hopper main loop that the entry names, and a layout in
layer/checkpoint/layouts.py. The checks, the reference and the CPU path follow from the entry.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from epmoe import packing
from epmoe.checks import Dtypes
from epmoe.config import FLOAT_DTYPES, FP8, FP8_GROUP, QUANTIZED_DTYPES

WHOLE_ROW = 1 << 30  # as the columns of a block


class Mainloop(NamedTuple):
    """How the Hopper kernel multiplies a format."""

    header: str  # in experts/sm90
    tokens_are_a: bool  # whether tokens or weights are wgmma's 64-row operand
    gate_rows: int  # a tile's weights alternate this many gate rows and up rows
    splits_k: bool  # whether it can do split-K
    decoder: str | None = None  # the struct of decoders.cuh that widens weights in registers


@dataclass(frozen=True, kw_only=True, eq=False)
class WeightFormat:
    name: str  # in messages
    suffix: str  # of its kernels' names
    storage: Dtypes
    packed: int = 1  # weights in one stored element, along the summed axis
    # From stored elements to the weights before scaling, in any dtype that torch can convert.
    decode: Callable[[Tensor], Tensor] = lambda stored: stored
    block: tuple[int, int] | None = None  # the rows and columns that share a scale, if any do
    # With FLOAT_DTYPES, scales have the model's dtype, and a scaled weight is rounded to it.
    scale_dtypes: Dtypes = (torch.float32,)
    decode_scales: Callable[[Tensor], Tensor] = lambda stored: stored
    strip: int = 1  # rows whose elements are stored among each other's; so are their scales
    # The `MoEConfig.quantize` of the rows that it multiplies. Activations are rounded likewise.
    quantize: str | None = None
    with_fp8_rows: "WeightFormat | None" = None  # the same tensors, if they take FP8 rows too
    size_multiple: int  # of H and I, so that every row starts at a multiple of 16 bytes
    mainloop: Mainloop
    triton: str  # the module in experts/triton that serves other GPUs

    @property
    def is_plain(self) -> bool:
        """Whether the weights are values of the model's own dtype."""
        return self.storage is FLOAT_DTYPES

    @property
    def scales_have_model_dtype(self) -> bool:
        return self.scale_dtypes is FLOAT_DTYPES

    def for_rows(self, quantize: str | None) -> "WeightFormat":
        """The format that multiplies rows which come so. Its own `quantize` may differ."""
        return (quantize == "fp8" and self.with_fp8_rows) or self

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
        factors = self.decode_scales(scales).double().repeat_interleave(self.block[0], -2)
        factors = factors.repeat_interleave(min(self.block[1], values.shape[-1]), -1)
        scaled = values * factors[..., : values.shape[-2], : values.shape[-1]]
        return scaled.to(scales.dtype).double() if self.scales_have_model_dtype else scaled


def _decoder(kind: str, values: list[float]) -> Callable[[Tensor], Tensor]:
    """`values` are those of the 16 codes."""
    of_bytes = torch.tensor([(low, high) for high in values for low in values], device="cpu")
    return lambda stored: of_bytes.to(stored.device)[
        packing.unpack_codes(stored, kind).int()
    ].flatten(-2)


def _decoding(decoder: str) -> Mainloop:
    return PLAIN.mainloop._replace(header="mainloop_decoding.cuh", decoder=decoder)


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
CHANNEL_FP8 = replace(
    BLOCK_FP8,
    name="per-channel FP8",
    suffix="_fp8_channel",
    block=(1, WHOLE_ROW),
    quantize=None,
    with_fp8_rows=replace(
        BLOCK_FP8, name="per-channel FP8", suffix="_fp8_channel_fp8_rows", block=(1, WHOLE_ROW)
    ),
    mainloop=_decoding("ChannelFp8"),
    triton="gemm",
)
_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
MXFP4 = WeightFormat(
    name="MXFP4",
    suffix="_mxfp4",
    storage=(packing.PACKED,),
    packed=2 * packing.PACKED.itemsize,
    decode=_decoder("mxfp4", [*_E2M1, *(-value for value in _E2M1)]),
    block=(1, packing.GROUP),
    scale_dtypes=(torch.uint8,),
    decode_scales=lambda stored: torch.exp2(packing.unpack_scales(stored).double() - 127),
    strip=packing.STRIP,
    size_multiple=packing.SIZE_MULTIPLE,
    mainloop=_decoding("Mxfp4"),
    triton="gemm",
)
INT4 = replace(
    MXFP4,
    name="INT4",
    suffix="_int4",
    decode=_decoder("int4", [code - 8.0 for code in range(16)]),
    scale_dtypes=FLOAT_DTYPES,
    decode_scales=packing.unpack_scales,
    mainloop=_decoding("Int4"),
)
FORMATS = [PLAIN, BLOCK_FP8, CHANNEL_FP8, MXFP4, INT4]


def storage_dtypes() -> Dtypes:
    return tuple(dict.fromkeys(dtype for format in FORMATS for dtype in format.storage))


def format_of(down: Tensor, scales: object = None) -> WeightFormat:
    """The format of `down` `[..., H, I]`, whose dtype is one of `storage_dtypes()`.

    Formats that are stored alike differ in their scales' dtype, or else in their shape. If the
    scales fit none, this gives the first.
    """
    first, *others = [format for format in FORMATS if down.dtype in format.storage]
    if isinstance(scales, Tensor):
        for format in others:
            grid = format.scale_grid(down.shape[-2], down.shape[-1] * format.packed)
            alike = format.scale_dtypes == first.scale_dtypes
            if scales.shape[-2:] == grid if alike else scales.dtype in format.scale_dtypes:
                return format
    return first
