"""The descriptions by which Hopper's copy engine reads rows and weights.

They count pairs of bytes, whatever the dtype.
"""

import ctypes
import functools

from torch import Tensor

from epmoe.config import FP8, FP8_GROUP
from epmoe.jit.launcher import checked, driver

_SLAB = 64  # the width of a box


@functools.lru_cache(maxsize=4096)
def _tensor_map(
    device: int,
    address: int,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
) -> bytes:
    """Axes go innermost first, and `strides` leaves that one out."""
    cuda = driver()
    context = checked(cuda.cuDevicePrimaryCtxRetain(device), "open the device")
    checked(cuda.cuCtxPushCurrent(context), "select the device")
    try:
        result = cuda.cuTensorMapEncodeTiled(
            cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(sizes),
            address,
            [cuda.cuuint64_t(size) for size in sizes],
            [cuda.cuuint64_t(2 * stride) for stride in strides],
            [cuda.cuuint32_t(size) for size in box],
            [cuda.cuuint32_t(1)] * len(sizes),
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    finally:
        cuda.cuCtxPopCurrent()
        cuda.cuDevicePrimaryCtxRelease(device)
    encoded = checked(result, f"describe a tensor with axes {sizes}")
    return ctypes.string_at(encoded.getPtr(), 128)


def rows_map(rows: Tensor, box_rows: int) -> bytes:
    height, width = rows.shape[0], rows.shape[1] * rows.itemsize // 2
    box = (_SLAB, box_rows)
    return _tensor_map(rows.get_device(), rows.data_ptr(), (width, height), (width,), box)


def weights_map(weights: Tensor, gated: bool, box_rows: int) -> bytes:
    experts, height, width = weights.shape
    width = width * weights.itemsize // 2
    axes: tuple[tuple[int, ...], ...]
    if not gated:
        axes = (width, height, experts), (width, height * width), (_SLAB, box_rows, 1)
    elif weights.dtype == FP8:  # a box takes a block of the gate, and that of up
        axes = (
            (width, height // 2, 2 * experts),
            (width, height // 2 * width),
            (_SLAB, FP8_GROUP, 2),
        )
    else:  # a box takes 8 gate rows, their 8 up rows, the next 8 gate rows, and so on
        axes = (
            (width, 8, 2, height // 16, experts),
            (width, height // 2 * width, 8 * width, height * width),
            (_SLAB, 8, 2, box_rows // 16, 1),
        )
    return _tensor_map(weights.get_device(), weights.data_ptr(), *axes)
