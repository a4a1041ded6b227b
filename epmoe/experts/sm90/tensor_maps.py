"""The tensor maps by which TMA reads rows and weights.

Their elements are 16 bits wide whatever the dtype, and a box is one swizzle atom wide. Only strips
differ: they have no swizzle, and elements of 8 bytes, so that a box can take a whole stage.
"""

import ctypes
import functools

from torch import Tensor

from epmoe.experts.sm90.shapes import Shape
from epmoe.jit.launcher import checked, driver, primary_context
from epmoe.jit.structs import SCALARS, Struct


@functools.lru_cache(maxsize=4096)
def _tensor_map(
    device: int,
    address: int,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    strips: bool = False,
) -> Struct:
    """Axes go innermost first, and `strides` leaves that one out."""
    cuda = driver()
    size, swizzle = (8, "NONE") if strips else (2, f"{2 * box[0]}B")
    with primary_context(device):
        result = cuda.cuTensorMapEncodeTiled(
            getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"),
            len(sizes),
            address,
            [cuda.cuuint64_t(size) for size in sizes],
            [cuda.cuuint64_t(size * stride) for stride in strides],
            [cuda.cuuint32_t(size) for size in box],
            [cuda.cuuint32_t(1)] * len(sizes),
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    encoded = checked(result, f"describe a tensor with axes {sizes}")
    return SCALARS["TensorMap"].from_buffer_copy(ctypes.string_at(encoded.getPtr(), 128))


@functools.lru_cache(maxsize=4096)
def rows_map(device: int, address: int, rows: int, row_bytes: int, box_m: int) -> Struct:
    width = row_bytes // 2
    return _tensor_map(device, address, (width, rows), (width,), (64, box_m))


def row_groups_map(weights: Tensor, atoms: int) -> Struct:
    """A box is some atoms of 8 rows, of any expert. A row is a whole number of atoms."""
    experts, height, width = weights.shape
    width = width * weights.itemsize // 2
    axes = (64, experts * height, width // 64), (width, 64), (64, 8, atoms)
    return _tensor_map(weights.get_device(), weights.data_ptr(), *axes)


def weights_map(weights: Tensor, shape: Shape, gated: bool, atom_bytes: int) -> Struct:
    """Or of their scales in strips. A row has `atom_bytes` for each 128 bytes of x."""
    (experts, height, width), strip = weights.shape, shape.format.strip
    block_n, gate_rows = shape.tiling.block_n, shape.format.mainloop.gate_rows
    if strip == 1:
        width, atom = width * weights.itemsize // 2, atom_bytes // 2
    else:  # a strip counts as one row
        width, atom = width * weights.itemsize, atom_bytes * shape.tiling.k_atoms
        height, block_n, gate_rows = height // strip, block_n // strip, gate_rows // strip
    axes: tuple[tuple[int, ...], ...]
    if not gated:
        axes = (width, height, experts), (width, height * width), (atom, block_n, 1)
    elif 2 * gate_rows == block_n:  # a box takes its gate rows, then its up rows
        axes = (width, height // 2, 2 * experts), (width, height // 2 * width), (atom, gate_rows, 2)
    else:  # a box takes some gate rows, their up rows, the next gate rows, and so on
        axes = (
            (width, gate_rows, 2, height // (2 * gate_rows), experts),
            (width, height // 2 * width, gate_rows * width, height * width),
            (atom, gate_rows, 2, block_n // (2 * gate_rows), 1),
        )
    return _tensor_map(weights.get_device(), weights.data_ptr(), *axes, strip > 1)
