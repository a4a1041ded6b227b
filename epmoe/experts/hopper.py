"""Launch the Hopper kernel, `hopper.cu`."""

import ctypes
import functools
import struct
from pathlib import Path
from typing import NamedTuple

import torch

from epmoe import jit
from epmoe.experts.problem import TILE_ORDERS, Problem, is_gated
from epmoe.jit.launcher import checked, driver

_FOLDER = Path(__file__).parent
_CLEAR = jit.KernelSource(_FOLDER / "clear.cu", "clear_counters", {}, ("P", "I"))
_ARGUMENTS = struct.Struct("8P4I")
_SHARED_BYTES = 227 * 1024
_SLAB_VALUES = 64
_WAIT_LIMIT_SECONDS = 60
_TICKET_WORDS = 32  # the ticket counter has a cache line to itself


class Tiling(NamedTuple):
    """Upper bounds, within which the kernel fits its tiles and stages to the counts."""

    tile_rows: int
    box_rows: int  # in one copy
    consumers: int  # warpgroups, each with 64 rows of weights
    cluster: int  # blocks that share their rows by multicast
    slabs: int  # of 64 summed values, in one step
    max_stages: int
    lookahead_steps: int  # before a tile's last load, the next ticket is taken
    prefetch_bytes: int  # by each block, at its start


# Small tiles keep every SM reading weights to the end; large ones keep the tensor cores fed.
SMALL = Tiling(
    tile_rows=128,
    box_rows=16,
    consumers=1,
    cluster=1,
    slabs=2,
    max_stages=4,
    lookahead_steps=2,
    prefetch_bytes=32768,
)
LARGE = Tiling(
    tile_rows=256,
    box_rows=32,
    consumers=2,
    cluster=2,
    slabs=1,
    max_stages=12,
    lookahead_steps=3,
    prefetch_bytes=0,
)


class Shape(NamedTuple):
    """All that a compiled kernel depends on."""

    dtype: torch.dtype
    hidden: int
    inner: int
    activation: str = "swiglu"
    first_biased: bool = False
    second_biased: bool = False
    splits: tuple[int, int] = (1, 1)
    tiling: Tiling = LARGE

    def columns(self) -> tuple[int, int]:
        """Of tiles, in each GEMM."""
        weight_rows = 64 * self.tiling.consumers * self.tiling.cluster
        first = self.inner * (2 if is_gated(self.activation) else 1)
        return -(-first // weight_rows), -(-self.hidden // weight_rows)

    def strips(self) -> int:
        """The most warpgroups that work on one row tile of a GEMM, split-K aside."""
        return max(self.columns()) * self.tiling.consumers * self.tiling.cluster


def choose_shape(problem: Problem) -> Shape:
    """The host knows only the room for rows, which is often several times their number."""
    x = problem.x
    experts, hidden, inner = problem.down.shape
    small = x.shape[0] // experts <= SMALL.tile_rows and not problem.batch_invariant
    biased = problem.gate_up_bias is not None, problem.down_bias is not None
    split_k, tiling = problem.split_k or 1, SMALL if small else LARGE
    shape = Shape(x.dtype, hidden, inner, problem.activation, *biased, (split_k, split_k), tiling)
    if problem.split_k or not small:
        return shape
    # A split pays only where its tiles are long and would leave half of the SMs idle.
    first, second = (
        2 if depth >= 4096 and 2 * experts * columns <= jit.sm_count(x.device) else 1
        for depth, columns in zip((hidden, inner), shape.columns(), strict=True)
    )
    return shape._replace(splits=(first, second))


def source(shape: Shape) -> jit.KernelSource:
    constants: dict[str, int | str] = {
        "Value": jit.dtype_name(shape.dtype),
        "PTX_TYPE": '"bf16"' if shape.dtype == torch.bfloat16 else '"f16"',
        "HIDDEN": shape.hidden,
        "INNER": shape.inner,
        "ACTIVATION": shape.activation,
        "FIRST_BIASED": shape.first_biased,
        "SECOND_BIASED": shape.second_biased,
        "FIRST_SPLITS": shape.splits[0],
        "SECOND_SPLITS": shape.splits[1],
        "STRIPS": shape.strips(),
        "SHARED_BYTES": _SHARED_BYTES,
        "TICKET_WORDS": _TICKET_WORDS,
        "WAIT_LIMIT_SECONDS": _WAIT_LIMIT_SECONDS,
        **{name.upper(): f"{value}u" for name, value in shape.tiling._asdict().items()},
    }
    parameters = ("128s",) * 4 + (f"{_ARGUMENTS.size}s",)
    return jit.KernelSource(_FOLDER / "hopper.cu", "expert_ffn", constants, parameters)


def example_sources(arch: str) -> list[jit.KernelSource]:
    if arch != "sm_90a":
        return [_CLEAR]
    shapes = (
        Shape(torch.bfloat16, 7168, 2048),
        Shape(torch.float16, 2880, 2880, "clamped_swiglu", True, True, splits=(2, 3)),
        Shape(torch.bfloat16, 72, 8, "relu2", tiling=SMALL),
    )
    return [_CLEAR, *map(source, shapes)]


@functools.cache
def _kernels(shape: Shape, device: torch.device) -> list[jit.Kernel]:
    return jit.load_kernels([_CLEAR, source(shape)], device)


@functools.lru_cache(maxsize=4096)
def _tensor_map(
    device: int,
    address: int,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
) -> bytes:
    """Describes 16-bit values. Axes go innermost first, and `strides` leaves that one out."""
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


def _rows_map(rows: torch.Tensor, tiling: Tiling) -> bytes:
    height, width = rows.shape
    box = (_SLAB_VALUES, tiling.box_rows)
    return _tensor_map(rows.get_device(), rows.data_ptr(), (width, height), (width,), box)


def _weights_map(weights: torch.Tensor, gated: bool, tiling: Tiling) -> bytes:
    experts, height, width = weights.shape
    axes: tuple[tuple[int, ...], ...]
    if gated:  # a box takes 8 gate rows, their 8 up rows, the next 8 gate rows, and so on
        axes = (
            (width, 8, 2, height // 16, experts),
            (width, height // 2 * width, 8 * width, height * width),
            (_SLAB_VALUES, 8, 2, 4 * tiling.consumers, 1),
        )
    else:
        axes = (
            (width, height, experts),
            (width, height * width),
            (_SLAB_VALUES, 64 * tiling.consumers, 1),
        )
    return _tensor_map(weights.get_device(), weights.data_ptr(), *axes)


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def run(problem: Problem) -> None:
    x, device, shape = problem.x, problem.x.device, choose_shape(problem)
    capacity, experts = x.shape[0], problem.counts.shape[0]
    tiling, split_k = shape.tiling, max(shape.splits)
    clear, kernel = _kernels(shape, device)

    max_row_tiles = min(capacity, experts + capacity // tiling.tile_rows)
    slots, partials = 0, None
    if split_k > 1:
        slots = max_row_tiles * shape.strips()
        partials = x.new_empty((slots, split_k, tiling.tile_rows, 64), dtype=torch.float32)
    words = _TICKET_WORDS + max_row_tiles + slots
    counters = problem.counts.new_empty(words)
    inner = x.new_empty((capacity, shape.inner))
    maps = (
        _rows_map(x, tiling),
        _weights_map(problem.gate_up, is_gated(problem.activation), tiling),
        _rows_map(inner, tiling),
        _weights_map(problem.down, False, tiling),
    )
    inputs = problem.counts, problem.gate_up, problem.gate_up_bias, problem.down_bias
    arguments = _ARGUMENTS.pack(
        *map(_address, (*inputs, inner, problem.out, counters, partials)),
        experts,
        capacity,
        max_row_tiles,
        TILE_ORDERS[problem.tile_order or "grouped"],
    )
    clear.launch(1, 256, counters.data_ptr(), words, overlap=True)
    kernel.launch(
        max(1, jit.sm_count(device) // tiling.cluster) * tiling.cluster,
        128 * (tiling.consumers + 1),
        *maps,
        arguments,
        shared=_SHARED_BYTES,
        overlap=True,
        cluster=tiling.cluster,
    )
