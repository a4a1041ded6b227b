"""Reads the tensors of one MoE block, and its quantised matrices as `Experts` takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from epmoe.errors import InputError
from epmoe.formats import MXFP4, PLAIN, WHOLE_ROW, WeightFormat
from epmoe.layer.checkpoint.files import Checkpoint
from epmoe.layer.checkpoint.layouts import FLOATS, LAYOUTS, Layout, Quantization
from epmoe.packing import GROUP, pack_4bit

_E8M0 = torch.float8_e8m0fnu


class Matrix(NamedTuple):
    weights: Tensor
    scales: Tensor | None = None
    format: WeightFormat = PLAIN


def _names(patterns: Sequence[str | None], matrix: str) -> list[str]:
    return [p.format(matrix, matrix.removesuffix(".weight")) for p in patterns if p]


_CODES = tuple(dict.fromkeys(layout.codes for layout in LAYOUTS))
_MARKS = tuple({name for layout in LAYOUTS for name in (layout.codes, *layout.scales)} - {"{0}"})


@dataclass(frozen=True)
class Tensors:
    """Names are those within the block. Every read checks the tensor's shape."""

    checkpoint: Checkpoint
    quantization: Quantization
    dtype: torch.dtype  # the model's
    device: torch.device  # on which 4-bit weights are packed
    shared: tuple[str, ...]  # the names of the shared experts' MLP
    layer: str = ""  # how the names of the layer's tensors start
    prefix: str = ""  # and those of the block's

    def path(self, name: str) -> str:
        return self.layer + name[3:] if name.startswith("../") else self.prefix + name

    def has(self, name: str) -> bool:
        return self.path(name) in self.checkpoint

    def has_matrix(self, name: str) -> bool:
        return any(map(self.has, _names(_CODES, name)))

    def is_quantized(self, name: str) -> bool:
        """As the names of the matrix's tensors show."""
        return any(map(self.has, _names(_MARKS, name)))

    def shape(self, name: str, axes: int) -> list[int]:
        shape = list(self.checkpoint.view(self.path(name)).get_shape())
        if len(shape) != axes:
            raise self.checkpoint.error(f"{self.path(name)} must have {axes} axes, got {shape}")
        return shape

    def read(
        self, name: str, shape: Sequence[int], *part: int | slice, dtypes: Sequence[str] = FLOATS
    ) -> Tensor:
        self._require_dtype(name, dtypes)
        if (found := self.shape(name, len(shape))) != list(shape):
            raise self.checkpoint.error(f"{self.path(name)} must be {list(shape)}, got {found}")
        return self.checkpoint.view(self.path(name))[part or slice(None)]

    def _require_dtype(self, name: str, dtypes: Sequence[str]) -> None:
        if (dtype := self.checkpoint.view(self.path(name)).get_dtype()) not in dtypes:
            raise self.checkpoint.error(
                f"{self.path(name)} is {dtype}; with this config.json it must be one of {dtypes}"
            )

    def vector(self, name: str, length: int) -> Tensor:
        """ERNIE stores its bias as a matrix of one row."""
        is_row = list(self.checkpoint.view(self.path(name)).get_shape()) == [1, length]
        return self.read(name, (1, length), 0) if is_row else self.read(name, (length,))

    def _announced(self, name: str) -> Layout | None:
        return self.quantization.layout(self.path(name), routed=not name.startswith(self.shared))

    def _scales_name(self, name: str, layout: Layout) -> str:
        return max(_names(layout.scales, name), key=self.has)

    def stored_names(self, name: str) -> list[str]:
        """The tensors that `matrix` reads. This opens no shard."""
        if not self.is_quantized(name):
            return [name]
        if (layout := self._announced(name)) is None:
            found = next(filter(self.has, sorted(_names(_MARKS, name))))
            raise self.checkpoint.error(
                f"it has {self.path(found)}, but no quantization_config for that matrix"
            )
        return [*_names([layout.codes, layout.shape], name), self._scales_name(name, layout)]

    def _layout(self, name: str) -> Layout | None:
        """None for a matrix that is not quantised, which any checkpoint may have."""
        plain = self.has(name) and self.checkpoint.view(self.path(name)).get_dtype() in FLOATS
        if not self.is_quantized(name) and (plain or not self.has(name)):
            return None
        if (layout := self._announced(name)) is None:
            return None  # reading it as floats names what is wrong
        if plain:
            raise self.checkpoint.error(
                f"{self.path(name)} has scales, but is not {layout.format.name}"
            )
        self._require_dtype(layout.codes.format(name), (layout.dtype,))
        return layout

    def columns(self, name: str, axes: int) -> int:
        """Of the matrix that these tensors stand for."""
        if (layout := self._layout(name)) is None:
            return self.shape(name, axes)[-1]
        stored = self.shape(layout.codes.format(name), axes + layout.grouped)
        return stored[axes - 1] * (GROUP if layout.grouped else layout.packed)

    def matrix(
        self, name: str, shape: Sequence[int], expert: Sequence[int], rows: slice, columns: slice
    ) -> Matrix:
        """A part of a matrix, or of the matrix `expert` of a stack. `rows` may have a step."""
        step, rows = slice(None, None, rows.step), slice(rows.start, rows.stop)
        if (layout := self._layout(name)) is None:
            return Matrix(self.read(name, shape, *expert, rows, columns)[step])
        format, (*stack, height, width) = layout.format, shape
        codes_name, scales_name = layout.codes.format(name), self._scales_name(name, layout)
        assert format.block is not None
        lengths = len(range(height)[rows][step]), len(range(width)[columns])
        if format.packed > 1 and any(not n or n % format.size_multiple for n in lengths):
            raise self.checkpoint.error(
                f"{self.path(codes_name)} holds matrices of {lengths[0]} by {lengths[1]}: in "
                f"{format.name} both must be positive multiples of {format.size_multiple}"
            )
        if step.step and format.block[0] > 1:
            raise self.checkpoint.error(
                f"{self.path(scales_name)} has blocks in which gate and up alternate"
            )

        def read(name: str, units: Sequence[int], dtypes: Sequence[str], *inner: int) -> Tensor:
            """The part, from a tensor with an element for every `units` rows and columns."""
            cuts, grid = [], []
            for cut, size, unit in zip((rows, columns), (height, width), units, strict=True):
                if unit != WHOLE_ROW and (length := cut.stop - cut.start) < size and length % unit:
                    raise self.checkpoint.error(
                        f"{self.path(name)} is for matrices of size {length}, which share "
                        f"blocks of scales: in {format.name} it must be a multiple of {unit}"
                    )
                cuts.append(slice(cut.start // unit, -(-cut.stop // unit)))
                grid.append(-(-size // unit))
            return self.read(name, (*stack, *grid, *inner), *expert, *cuts, dtypes=dtypes)[step]

        if layout.grouped:
            codes = read(codes_name, (1, GROUP), (layout.dtype,), GROUP // layout.packed).flatten(1)
        else:
            codes = read(codes_name, (1, layout.packed), (layout.dtype,))
        for noted in filter(self.has, _names([layout.shape], name)):
            if (found := self.read(noted, [len(shape)], dtypes=("I32", "I64")).tolist()) != [
                *shape
            ]:
                raise self.checkpoint.error(
                    f"{self.path(noted)} is {found}, but the codes are of {list(shape)}"
                )
        scales = read(scales_name, format.block, layout.scale_dtypes)
        scales = self._checked_scales(scales_name, scales, format)
        if format.packed == 1:
            return Matrix(codes, scales, format)
        codes = codes.contiguous().view(torch.uint8)
        try:
            return Matrix(*pack_4bit(codes.to(self.device), scales.to(self.device)), format)
        except InputError as error:
            raise self.checkpoint.error(f"{self.path(scales_name)}: {error}") from None

    def _checked_scales(self, name: str, stored: Tensor, format: WeightFormat) -> Tensor:
        """In the dtype that the format takes."""
        values = (stored.view(_E8M0) if stored.dtype == torch.uint8 else stored).float()

        def refuse(wrong: Tensor, problem: str) -> None:
            if wrong.any():
                raise self.checkpoint.error(
                    f"{self.path(name)} has the scale {float(values[wrong][0]):g}, {problem}"
                )

        refuse(~values.isfinite(), "which is not finite")
        if format.packed > 1 and self.dtype == torch.float16:
            largest_code = 6 if format is MXFP4 else 8
            refuse((largest_code * values).half().isinf(), "whose weights overflow float16")
        if format is not MXFP4:
            return values.to(self.dtype if format.scales_have_model_dtype else torch.float32)
        if stored.dtype == torch.float32:
            stored = stored.to(_E8M0)
            refuse(stored.float() != values, "but MXFP4's are powers of two")
        return stored.view(torch.uint8)
