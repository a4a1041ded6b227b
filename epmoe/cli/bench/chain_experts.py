"""The middle of a peer chain: from the tokens that came to a rank, to their weighted sums.

Buffers are sized for the worst routing and serve several steps, as in vLLM.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe import reference
from epmoe.cli.bench.contest import import_peer
from epmoe.cli.bench.ffn import DEEP_GEMM, DEEP_GEMM_LARGEST_BLOCK, FEW_ROWS
from epmoe.cli.bench.round_trip import ByRank
from epmoe.cli.bench.routing import vllm_operators
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.vllm_triton import (
    VLLM_KERNEL,
    Blocks,
    Tiles,
    grouped_gemm,
    tile_shapes,
)
from epmoe.cli.bench.weights import Weights
from epmoe.cli.settings import Model


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Share:
    """A rank's part of a layer in which each rank has `tokens`."""

    model: Model
    tokens: int
    team: Team
    local: range  # its experts

    @property
    def arriving(self) -> int:
        """The most tokens that can come."""
        return self.team.size * self.tokens

    @property
    def pairs(self) -> int:
        return self.arriving * self.model.top_k

    @property
    def mean_rows(self) -> int:
        return -(-self.pairs // self.model.num_experts)

    def most_places(self, multiple: int) -> int:
        """With each expert's rows padded to a multiple."""
        served = self.arriving * min(self.model.top_k, len(self.local))
        return _round_up(served + min(len(self.local), served) * (multiple - 1), multiple)


class ChainExperts(ABC):
    def __init__(self, share: Share) -> None:
        self._share = share
        self.buffers: list[Tensor] = []

    @abstractmethod
    def __call__(self, got: ByRank, weights: Weights) -> None:
        """Write `got.y`."""

    def warm_up(self, weights: Weights) -> None:
        """Compile and load the kernels, with no rank waiting on the device meanwhile."""
        share, device = self._share, self._share.team.device
        x = torch.zeros(share.arriving, share.model.hidden, dtype=torch.bfloat16, device=device)
        ids = torch.arange(share.pairs, dtype=torch.int32, device=device) % share.model.num_experts
        ids = ids.view(share.arriving, -1)
        self(ByRank(x, ids, torch.zeros_like(ids, dtype=torch.float32), x), weights)
        share.team.synchronize()

    def _shared_buffer(self, rows: int, *widths: int) -> list[Tensor]:
        """One buffer, as rows of each of these widths."""
        device = self._share.team.device
        buffer = torch.empty(rows * max(widths), dtype=torch.bfloat16, device=device)
        self.buffers.append(buffer)
        return [buffer[: rows * width].view(rows, width) for width in widths]


class VllmExperts(ChainExperts):
    """The first GEMM gathers its rows. With `naive`, each pair is a block and nothing is sorted."""

    def __init__(self, share: Share, tiles: Tiles, naive: bool) -> None:
        super().__init__(share)
        self._gemm = partial(grouped_gemm, import_peer(VLLM_KERNEL, share.team), tiles)
        self._align = vllm_operators(share.team).moe_align_block_size
        self._block, self._naive = tiles.m, naive
        model, pairs, local = share.model, share.pairs, share.local
        self._projected, self._rows = self._shared_buffer(
            pairs, 2 * model.intermediate, model.hidden
        )
        (self._activated,) = self._shared_buffer(pairs, model.intermediate)
        numbers = partial(torch.tensor, dtype=torch.int32, device=share.team.device)
        local_ids = [e - local.start if e in local else -1 for e in range(model.num_experts)]
        self._local_ids = numbers(local_ids) if share.team.size > 1 else None
        if naive:
            self._every_pair = numbers(range(pairs)), numbers([pairs])
            self._every_place = numbers([pairs * tiles.m])

    def __call__(self, got: ByRank, weights: Weights) -> None:
        from epmoe.cli.bench import glue

        share, block = self._share, self._block
        if self._naive:
            blocks = Blocks(None, got.ids.flatten(), self._every_place)
            (listed, used), likely = self._every_pair, share.pairs
        else:
            places = share.most_places(block)
            listed, experts, used = (got.ids.new_empty(n) for n in (places, places // block, 1))
            blocks = Blocks(listed, experts, used)
            self._align(got.ids, share.model.num_experts, block, *blocks, self._local_ids)
            likely = min(places, len(share.local) * _round_up(share.mean_rows, block))
        self._gemm(blocks, got.x, weights.gate_up, self._projected, share.model.top_k)
        glue.swiglu_listed(self._projected, self._activated, listed, used, likely)
        self._gemm(blocks, self._activated, weights.down, self._rows, factors=got.weights)
        glue.sum_pairs(self._rows, got, share.local, share.team.size > 1)


class DeepGemmExperts(ChainExperts):
    """The masked layout, or with `alignment` the contiguous one that is given as experts' ends.

    The contiguous layout with an expert for each row would load every tile of the unused rows.
    """

    def __init__(self, share: Share, alignment: int | None, overlap: bool) -> None:
        super().__init__(share)
        self._library, self._overlap = import_peer(DEEP_GEMM, share.team), overlap
        experts, hidden, inner = len(share.local), share.model.hidden, share.model.intermediate
        self._step = alignment or _round_up(share.arriving, DEEP_GEMM_LARGEST_BLOCK)
        places = share.most_places(alignment) if alignment else experts * self._step
        self._x, self._activated = self._shared_buffer(places, hidden, inner)
        self._projected, self._rows = self._shared_buffer(places, 2 * inner, hidden)
        self._counts = torch.zeros(experts, dtype=torch.int32, device=share.team.device)
        self._ends = torch.empty_like(self._counts) if alignment else None

    def __call__(self, got: ByRank, weights: Weights) -> None:
        from epmoe.cli.bench import glue

        share, layout = self._share, (self._counts, self._ends, self._step)
        self._library.set_pdl(self._overlap)
        places = glue.scatter(got, share.local, *layout, self._x)
        self._gemm(self._x, weights.gate_up, self._projected)
        glue.swiglu_by_expert(self._projected, self._activated, *layout, share.mean_rows)
        self._gemm(self._activated, weights.down, self._rows)
        glue.sum_pairs(self._rows, got, share.local, share.team.size > 1, places, self._counts)

    def _gemm(self, x: Tensor, weights: Tensor, out: Tensor) -> None:
        library, likely = self._library, self._share.mean_rows
        if self._ends is None:
            x, out = (rows.unflatten(0, (len(weights), -1)) for rows in (x, out))
            library.m_grouped_bf16_gemm_nt_masked(x, weights, out, self._counts, likely)
            return
        usual = library.get_mk_alignment_for_contiguous_layout()
        library.set_mk_alignment_for_contiguous_layout(self._step)
        try:
            library.m_grouped_bf16_gemm_nt_contiguous(
                x, weights, out, self._ends, use_psum_layout=True, expected_m_for_psum_layout=likely
            )
        finally:
            library.set_mk_alignment_for_contiguous_layout(usual)


class TorchExperts(ChainExperts):
    """One expert at a time, for the CPU."""

    def __call__(self, got: ByRank, weights: Weights) -> None:
        total = torch.zeros_like(got.y, dtype=torch.float32)
        for expert, gate_up, down in zip(
            self._share.local, weights.gate_up, weights.down, strict=True
        ):
            token, k = (got.ids == expert).nonzero().unbind(1)
            rows = F.linear(reference.activate(F.linear(got.x[token], gate_up), "swiglu"), down)
            total.index_add_(0, token, rows * got.weights[token, k, None])
        got.y.copy_(total)


def chain_settings(share: Share) -> dict[str, dict[str, Callable[[], ChainExperts]]]:
    """By peer and setting, what makes the experts."""
    rows = share.mean_rows
    # vLLM skips the sort on one rank with up to a quarter as many pairs as this.
    sparse = share.team.size == 1 and share.pairs <= share.model.num_experts
    alignments = [None, 64 if rows <= 40 else 128] if rows <= FEW_ROWS else [128]
    peers: dict[str, dict[str, Callable[[], ChainExperts]]] = {
        "deep_gemm": {
            f"{f'psum {alignment}' if alignment else 'masked'}, pdl={overlap}": partial(
                DeepGemmExperts, share, alignment, overlap
            )
            for alignment in alignments
            for overlap in (False, True)
        },
        "vllm_triton": {
            f"{tiles}{', naive' * naive}": partial(VllmExperts, share, tiles, naive)
            for tiles in tile_shapes(rows)
            for naive in ((False, True) if sparse else (False,))
        },
    }
    if not share.team.on_gpu:
        peers["torch"] = {"one expert at a time": partial(TorchExperts, share)}
    return peers
