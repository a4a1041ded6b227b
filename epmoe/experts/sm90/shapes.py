"""How the Hopper kernel is specialised: its tilings, and the rule that picks one."""

from typing import NamedTuple

import torch

from epmoe import jit
from epmoe.config import FP8
from epmoe.experts.problem import Problem, is_gated

TICKET_WORDS = 32  # the ticket counter has a cache line to itself
KEPT_RUNS = 384  # a gathering block keeps the counts of so many (source, expert) at hand
SHARED_BYTES = 227 * 1024
_WAIT_LIMIT_SECONDS = 60


class Tiling(NamedTuple):
    """Upper bounds, within which the kernel fits its tiles and stages to the counts."""

    tile_rows: int
    box_rows: int  # in one copy
    consumers: int  # warpgroups, each with its panels of weights, or in FP8 with 64 tokens
    cluster: int  # blocks that share their rows by multicast
    slabs: int  # of 128 summed bytes, in one step
    max_stages: int
    lookahead_steps: int  # before a tile's last load, the next ticket is taken
    prefetch_bytes: int  # by each block, at its start
    panels: int = 1  # of 64 weight rows, for each consumer
    gatherers: int = 2  # warps that fetch rows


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
SMALL_FP8 = SMALL._replace(consumers=2, slabs=1)
LARGE_FP8 = SMALL_FP8._replace(box_rows=64)  # so that few tiles leave a consumer half idle


class Shape(NamedTuple):
    """All that a compiled kernel depends on."""

    dtype: torch.dtype  # of the result
    hidden: int
    inner: int
    activation: str = "swiglu"
    first_biased: bool = False
    second_biased: bool = False
    splits: tuple[int, int] = (1, 1)
    tiling: Tiling = LARGE
    fp8: bool = False
    gathered: bool = False  # rows come from a window, and results go to their owners'

    def weight_rows(self) -> int:
        """In one block's tile."""
        return 256 if self.fp8 else 64 * self.tiling.panels * self.tiling.consumers

    def threads(self) -> int:
        return 128 * self.tiling.consumers + 32 * (2 + self.tiling.gatherers)

    def columns(self) -> tuple[int, int]:
        """Of tiles, in each GEMM."""
        weight_rows = self.weight_rows() * self.tiling.cluster
        first = self.inner * (2 if is_gated(self.activation) else 1)
        return -(-first // weight_rows), -(-self.hidden // weight_rows)

    def strips(self) -> int:
        """The most panels that cover one row tile of a GEMM, split-K aside."""
        tiling = self.tiling
        return max(self.columns()) * tiling.consumers * tiling.panels * tiling.cluster

    def constants(self) -> dict[str, int | str]:
        return {
            "Value": jit.dtype_name(self.dtype),
            "PTX_TYPE": '"bf16"' if self.dtype == torch.bfloat16 else '"f16"',
            "FP8": self.fp8,
            "GATHERED": self.gathered,
            "HIDDEN": self.hidden,
            "INNER": self.inner,
            "ACTIVATION": self.activation,
            "FIRST_BIASED": self.first_biased,
            "SECOND_BIASED": self.second_biased,
            "FIRST_SPLITS": self.splits[0],
            "SECOND_SPLITS": self.splits[1],
            "STRIPS": self.strips(),
            "SHARED_BYTES": SHARED_BYTES,
            "KEPT_RUNS": KEPT_RUNS,
            "TICKET_WORDS": TICKET_WORDS,
            "WAIT_LIMIT_SECONDS": _WAIT_LIMIT_SECONDS,
            **{name.upper(): f"{value:d}u" for name, value in self.tiling._asdict().items()},
        }


def choose_shape(problem: Problem, capacity: int) -> Shape:
    """The host knows only the room for rows, which is often several times their number."""
    experts, hidden, inner = problem.down.shape
    small = capacity // experts <= SMALL.tile_rows and not problem.batch_invariant
    biased = problem.gate_up_bias is not None, problem.down_bias is not None
    form = problem.out.dtype, hidden, inner, problem.activation, *biased
    if problem.down.dtype == FP8:
        return Shape(*form, tiling=SMALL_FP8 if small else LARGE_FP8, fp8=True)
    split_k = problem.split_k or 1
    shape = Shape(*form, (split_k, split_k), SMALL if small else LARGE)
    if problem.split_k or not small:
        return shape
    # A split pays only where its tiles are long and would leave half of the SMs idle.
    first, second = (
        2 if depth >= 4096 and 2 * experts * columns <= jit.sm_count(problem.down.device) else 1
        for depth, columns in zip((hidden, inner), shape.columns(), strict=True)
    )
    return shape._replace(splits=(first, second))
