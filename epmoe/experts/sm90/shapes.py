"""How the Hopper kernel is specialised: its tilings, and the rule that picks one."""

import math
from typing import NamedTuple

import torch

from epmoe import jit
from epmoe.activations import Activation, as_activation, is_gated, kernel_parameters
from epmoe.experts.problem import Weights
from epmoe.formats import PLAIN, WHOLE_ROW, WeightFormat

SCHEDULER_WORDS = 32  # so that the tile counter has a cache line to itself
CACHED_RUNS = 384
SORTED_PAIRS = 128
SMEM_BYTES = 227 * 1024  # the most that a CTA may have


class Tiling(NamedTuple):
    """constants.cuh says what each field means."""

    block_m: int
    block_n: int
    k_atoms: int
    box_m: int
    consumers: int
    cluster: int
    max_stages: int
    lookahead: int
    prefetch_bytes: int
    gather_warps: int = 2


# With few rows, HBM is the bound: narrow tiles are many, so no SM idles long while the last ones
# end. With many rows, large tiles load the fewest bytes for each FLOP.
SMALL = Tiling(
    block_m=128,
    block_n=64,
    k_atoms=2,
    box_m=16,
    consumers=1,
    cluster=1,
    max_stages=4,
    lookahead=2,
    prefetch_bytes=32768,
)
LARGE = Tiling(
    block_m=256,
    block_n=128,
    k_atoms=1,
    box_m=32,
    consumers=2,
    cluster=2,
    max_stages=12,
    lookahead=3,
    prefetch_bytes=0,
)
# Where tokens are wgmma's A operand, each consumer takes 64 of them. With many rows, tiles are
# cut at multiples of 64, a wgmma's height, and without multicast L2 is the bound.
SMALL_TOKENS_A = SMALL._replace(block_n=256, consumers=2, k_atoms=1)
LARGE_TOKENS_A = SMALL_TOKENS_A._replace(box_m=64, cluster=2)
# Weights that are decoded in registers take many warps to decode as fast as HBM delivers them. They
# are so small that, in narrower tiles, loading the rows would make L2 the bound.
DECODING_FEW = SMALL._replace(block_m=64, block_n=256, k_atoms=4, consumers=4, max_stages=12)
DECODING_SOME = DECODING_FEW._replace(block_m=128, k_atoms=2)
# Two accumulators of 88 registers leave room for two steps' fragments.
DECODING_MANY = DECODING_SOME._replace(block_m=176, k_atoms=1, consumers=2, cluster=2)


class Shape(NamedTuple):
    """All that a compiled kernel depends on."""

    dtype: torch.dtype  # of the result
    hidden: int
    intermediate: int
    activation: str | Activation = "swiglu"
    gate_up_bias: bool = False
    down_bias: bool = False
    splits: tuple[int, int] = (1, 1)
    tiling: Tiling = LARGE
    format: WeightFormat = PLAIN
    gathered: bool = False

    @property
    def operand(self) -> torch.dtype:
        return self.format.operand_dtype(self.dtype)

    @property
    def weight_atom_bytes(self) -> int:
        stored = self.dtype if self.format.is_plain else self.format.storage[0]
        return 128 // self.operand.itemsize * stored.itemsize // self.format.packed

    @property
    def scale_atom_bytes(self) -> int:
        """Only for weights in strips, whose scales come by TMA too."""
        if self.format.strip == 1:
            return 0
        return self.format.scale_grid(1, 64)[1] * self.format.scale_dtypes[0].itemsize

    def threads(self) -> int:
        return 128 * self.tiling.consumers + 32 * (2 + self.tiling.gather_warps)

    def n_blocks(self) -> tuple[int, int]:
        """Of each GEMM."""
        weight_rows = self.tiling.block_n * self.tiling.cluster
        first = self.intermediate * (2 if is_gated(self.activation) else 1)
        return -(-first // weight_rows), -(-self.hidden // weight_rows)

    def n_slices(self) -> int:
        return max(self.n_blocks()) * self.tiling.cluster * self.tiling.block_n // 64

    def constants(self) -> jit.Constants:
        mainloop = self.format.mainloop
        return {
            "VALUE": jit.dtype_name(self.dtype),
            "HIDDEN": self.hidden,
            "INTERMEDIATE": self.intermediate,
            "ACTIVATION": as_activation(self.activation).name,
            **{key.upper(): repr(x) for key, x in kernel_parameters(self.activation).items()},
            "GEMM1_HAS_BIAS": self.gate_up_bias,
            "GEMM2_HAS_BIAS": self.down_bias,
            "GATHERED": self.gathered,
            "MAINLOOP_HEADER": f'"experts/sm90/{mainloop.header}"',
            "OPERAND_BYTES": self.operand.itemsize,
            "WEIGHT_ATOM_BYTES": self.weight_atom_bytes,
            "SCALE_ATOM_BYTES": self.scale_atom_bytes,
            "CHANNEL_SCALED": self.format.block == (1, WHOLE_ROW),
            "DECODER": mainloop.decoder or "void",
            "GATE_ROWS": mainloop.gate_rows,
            "SCALED": self.format.quantize is not None,
            "TOKENS_ARE_A": mainloop.tokens_are_a,
            **{name.upper(): value for name, value in self.tiling._asdict().items()},
            "GEMM1_SPLIT_K": self.splits[0],
            "GEMM2_SPLIT_K": self.splits[1],
            "SMEM_BYTES": SMEM_BYTES,
            "SCHEDULER_WORDS": SCHEDULER_WORDS,
            "N_SLICES": self.n_slices(),
            "SORTED_PAIRS": SORTED_PAIRS,
            "CACHED_RUNS": CACHED_RUNS,
        }


def decoding_tiling(shape: Shape, tiling: Tiling) -> Tiling:
    """One of the three for decoded weights, fitted to their format and sizes."""
    sizes = shape.hidden, shape.intermediate
    # Where 192 divides the sizes and 256 does not, as in gpt-oss, three consumers waste nothing.
    if not any(size % 192 for size in sizes) and any(size % 256 for size in sizes):
        tiling = tiling._replace(block_n=192, consumers=3, k_atoms=min(3, tiling.k_atoms))
        if tiling.cluster > 1:
            tiling = tiling._replace(block_m=192, box_m=32, cluster=1)
    return tiling._replace(k_atoms=min(tiling.k_atoms, 128 // shape.weight_atom_bytes))


def choose_shape(
    weights: Weights,
    format: WeightFormat,
    dtype: torch.dtype,
    activation: str | Activation,
    capacity: int,
    batch_invariant: bool,
    split_k: int | None = None,
) -> Shape:
    """The host knows only the room for rows, which is often several times their number."""
    experts, hidden, intermediate = weights.sizes
    small = capacity // experts <= SMALL.block_m and not batch_invariant
    if format.mainloop.tokens_are_a:
        tiling = SMALL_TOKENS_A if small else LARGE_TOKENS_A
    else:
        tiling = SMALL if small else LARGE
    biased = weights.gate_up_bias is not None, weights.down_bias is not None
    form = dtype, hidden, intermediate, activation, *biased
    shape = Shape(*form, (split_k or 1,) * 2, tiling, format)
    if format.mainloop.decoder:
        # A dispatch's room is typically 8 times its rows, and short tiles lose little with more.
        room = math.inf if batch_invariant else capacity // experts
        tiling = DECODING_FEW if room <= 256 else DECODING_SOME if room <= 1024 else DECODING_MANY
        shape = shape._replace(tiling=decoding_tiling(shape, tiling))
    if split_k or not small or not format.mainloop.splits_k:
        return shape
    # A split pays only where K is long and the tiles would leave half of the SMs idle.
    sms = jit.sm_count(weights.down.device)
    first, second = (
        2 if k >= 4096 and 2 * experts * n_blocks <= sms else 1
        for k, n_blocks in zip((hidden, intermediate), shape.n_blocks(), strict=True)
    )
    return shape._replace(splits=(first, second))
