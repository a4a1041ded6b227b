"""The Triton kernels around the peers' GEMMs: on a GPU, and in Triton's interpreter.

Plain PyTorch stands in for the peers' own kernels, and follows their documented layouts.
"""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from epmoe import reference
from epmoe.cli.bench import chain_experts
from epmoe.cli.bench.checking import poison, require_close_rows
from epmoe.cli.bench.round_trip import ByRank
from epmoe.cli.bench.routing import uniform_ids
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.vllm_triton import Tiles
from epmoe.cli.bench.weights import Weights
from epmoe.cli.settings import Model
from epmoe.config import FP8

pytest.importorskip("triton")
from epmoe.cli.bench import glue, quantizing, tile_table  # noqa: E402

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
MODEL = Model(name="small", num_experts=10, top_k=3, hidden=72, intermediate=40)
TILES = Tiles(4, 32, 32, 1, 4, 2)


def runs_triton(test):
    needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    return test if INTERPRETED else pytest.mark.gpu(needs_gpu(test))


class DeepGemm:
    alignment = 128

    def set_pdl(self, overlap):
        pass

    def get_mk_alignment_for_contiguous_layout(self):
        return self.alignment

    def set_mk_alignment_for_contiguous_layout(self, alignment):
        self.alignment = alignment

    def m_grouped_bf16_gemm_nt_masked(self, x, weights, out, counts, likely):
        for expert, count in enumerate(counts.tolist()):
            out[expert, :count] = x[expert, :count] @ weights[expert].T

    def m_grouped_bf16_gemm_nt_contiguous(self, x, weights, out, ends, **options):
        start = 0
        for expert, end in enumerate(ends.tolist()):
            out[start:end] = x[start:end] @ weights[expert].T
            start = -(-end // self.alignment) * self.alignment


def align(ids, experts, block, listed, block_experts, used, local_ids):
    ids = ids.flatten() if local_ids is None else local_ids[ids.flatten()]
    listed.fill_(len(ids))
    end = 0
    for expert in range(experts):
        pairs = (ids == expert).nonzero()[:, 0]
        start, end = end, end + -(-len(pairs) // block) * block
        listed[start : start + len(pairs)] = pairs
        block_experts[start // block : end // block] = expert
    used.fill_(end)


def grouped_gemm(module, tiles, blocks, x, weights, out, top_k=1, factors=None):
    for place in range(int(blocks.used)):
        block, row = divmod(place, tiles.m)
        pair = (len(out) if row else block) if blocks.pairs is None else int(blocks.pairs[place])
        if pair < len(out):
            out[pair] = weights[blocks.experts[block]] @ x[pair // top_k]
            out[pair] *= 1 if factors is None else factors.flatten()[pair]


@runs_triton
@pytest.mark.parametrize(
    "kind, options, ranks, many_tokens",
    [
        (chain_experts.DeepGemmExperts, (None, False), 2, 1024),
        (chain_experts.DeepGemmExperts, (4, False), 2, 1),
        (chain_experts.VllmExperts, (TILES, False), 2, 1),
        (chain_experts.VllmExperts, (TILES, True), 1, 1024),
    ],
)
def test_kernels_of_a_chain_serve_its_own_pairs(monkeypatch, kind, options, ranks, many_tokens):
    operators = SimpleNamespace(moe_align_block_size=align)
    monkeypatch.setattr(chain_experts, "import_peer", lambda module, team: DeepGemm())
    monkeypatch.setattr(chain_experts, "vllm_operators", lambda team: operators)
    monkeypatch.setattr(chain_experts, "grouped_gemm", grouped_gemm)
    monkeypatch.setattr(glue, "_MANY_TOKENS", many_tokens)
    team, local = Team(DEVICE, ranks - 1, ranks), range(10 - 10 // ranks, 10)
    experts = kind(chain_experts.Share(MODEL, 12 // ranks, team, local), *options)
    generator = team.generator(0)
    weights = Weights.random(MODEL, len(local), generator, fp8=False)
    for skewed in (False, True):  # the second call also finds what the first has left
        x = torch.randn(12, 72, generator=generator, device=DEVICE).bfloat16()
        ids = uniform_ids(MODEL, 12, generator)
        ids[slice(12) if skewed else 0] = ids.new_tensor([9, 5, 7] if skewed else [0, 1, 2])
        factors = 0.5 + torch.rand(12, 3, generator=generator, device=DEVICE)
        got = ByRank(x, ids, factors, torch.empty_like(x))
        poison([got.y, *experts.buffers])
        experts(got, weights)
        expected = reference.layer(x, ids - local.start, factors, weights.gate_up, weights.down)
        served = (ids >= local.start).any(1)
        require_close_rows(got.y[served], expected[served].float(), 0.03)
        assert got.y[~served].isnan().all()


# The interpreter's own rounding to FP8 is coarse.
FP8_TOLERANCE = 0.3 if INTERPRETED else 0.04


@runs_triton
@pytest.mark.parametrize("shape", [(3, 8), (24,)])
def test_kernels_put_an_activation_s_scales_with_rows_innermost(shape):
    projected = torch.randn(*shape, 512, device=DEVICE).bfloat16()
    places = torch.tensor([0, 1, 9, 16, 23], dtype=torch.int32, device=DEVICE)
    codes, scales = quantizing.swiglu_fp8(projected, places)
    assert scales.shape == (*shape, 2) and scales.mT.is_contiguous()
    expected = reference.activate(projected.flatten(0, -2)[places].float(), "swiglu")
    codes, scales = (values.flatten(0, -2).float()[places] for values in (codes, scales))
    torch.testing.assert_close(scales, reference.quantize(expected, "fp8")[1])
    require_close_rows(reference.dequantize(codes, scales), expected, FP8_TOLERANCE)


@runs_triton
def test_kernels_stage_the_inputs_of_mega_moe():
    x = torch.randn(3, 17 * 128, device=DEVICE).bfloat16()
    ids, weights = torch.arange(18, device=DEVICE).view(3, 6), torch.rand(3, 6, device=DEVICE)
    codes, scales = torch.empty_like(x, dtype=FP8), weights.new_empty(3, 17)
    copies = torch.empty_like(ids), torch.empty_like(weights)
    quantizing.stage(x, ids.int(), weights, (codes, scales, *copies))
    assert torch.equal(copies[0], ids) and torch.equal(copies[1], weights)
    torch.testing.assert_close(scales, reference.quantize(x, "fp8")[1])
    require_close_rows(reference.dequantize(codes, scales), x.float(), FP8_TOLERANCE)


@runs_triton
def test_kernels_stage_rows_as_they_are_where_there_are_no_scales():
    x = torch.randn(3, 17 * 128, device=DEVICE).bfloat16()
    ids, weights = torch.arange(18, device=DEVICE).view(3, 6), torch.rand(3, 6, device=DEVICE)
    rows, *copies = (torch.zeros_like(tensor) for tensor in (x, ids, weights))
    quantizing.stage(x, ids.int(), weights, (rows, None, *copies))
    assert all(map(torch.equal, (rows, *copies), (x, ids, weights)))


@runs_triton
@pytest.mark.parametrize("tokens", [1, 350])
def test_kernels_sort_pairs_into_tiles_and_zero_the_sums(tokens):
    ids = uniform_ids(MODEL, tokens, Team(DEVICE).generator(0))
    sums = torch.ones(tokens * 72 + 1, dtype=torch.bfloat16, device=DEVICE)
    experts, ends, pairs, used = tile_table.sort_into_tiles(ids, 10, 64, sums[:-1])
    tiles = [pairs[64 * tile : end] for tile, end in enumerate(ends[: int(used)].tolist())]
    assert all(0 < len(tile) <= 64 for tile in tiles)
    assert torch.equal(torch.cat(tiles).long(), ids.flatten().argsort(stable=True))
    for tile, expert in zip(tiles, experts, strict=False):
        assert (ids.flatten()[tile] == expert).all()
    assert not sums[:-1].any() and sums[-1] == 1


def test_in_the_interpreter():
    """In a new process, because Triton reads the switch when it is imported."""
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not interpreter"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "10 passed" in done.stdout, done.stdout + done.stderr
