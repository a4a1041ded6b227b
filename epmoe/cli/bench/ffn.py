"""The stage `ffn`: one rank's experts, alone on the device.

epmoe gets what a dispatch gives it: a buffer of full capacity and counts on the device. Each peer
gets its own layout and index tables ready made, outside the timing.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe import expert_ffn, reference
from epmoe.cli.bench.checking import require_close_rows
from epmoe.cli.bench.contest import OURS, Contender, Contest, import_peer
from epmoe.cli.bench.cute_dsl import CUTE_DSL, CuteDslGemms, Tactic, TileTable
from epmoe.cli.bench.routing import uniform_ids
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.timing import Call, Rotation
from epmoe.cli.bench.vllm_triton import (
    VLLM_KERNEL,
    Blocks,
    Tiles,
    grouped_gemm,
    tile_shapes,
)
from epmoe.cli.settings import Model
from epmoe.experts import kernel_name

DEEP_GEMM = "vllm.third_party.deep_gemm"
DEEP_GEMM_LARGEST_BLOCK = 256
FEW_ROWS = 96  # for each expert: up to here, DeepGEMM's masked layout is at its best
TOLERANCE = 0.015  # three roundings to bf16 give about 0.004


class RankRows:
    """The rows that rank 0 of `ranks` receives when each rank routes `tokens` uniformly."""

    def __init__(
        self,
        model: Model,
        tokens: int,
        ranks: int,
        team: Team,
        generator: torch.Generator,
        fp8: bool = False,
        weight_bytes: float = 2,
    ) -> None:
        self.model, self.team = model, team
        self.experts = experts = -(-model.num_experts // ranks)
        ids = uniform_ids(model, ranks * tokens, generator).flatten()
        ids[0] = 0  # never an empty problem
        self.counts = ids.bincount(minlength=model.num_experts)[:experts].int()
        self.rows = int(self.counts.sum())
        self.mean_rows = -(-self.rows // experts)
        self.capacity = max(self.rows, tokens * ranks * min(model.top_k, experts))
        expert_values, row_values = 3 * model.hidden * model.intermediate, self.rows * model.hidden
        input_bytes = int(self.counts.count_nonzero()) * expert_values * weight_bytes
        input_bytes += row_values * (1 if fp8 else 2)
        self.work = {
            "read": input_bytes + 2.0 * row_values,
            "fp8_operations" if fp8 else "operations": 2.0 * self.rows * expert_values,
        }
        self.rotation = Rotation.plan(input_bytes, team)

    def _padding(self, multiple: int, equal: bool = False) -> tuple[Tensor, Tensor]:
        """With each expert's rows padded to a multiple: each row's place, each place's expert."""
        counts = self.counts.long()
        sizes = ((counts.max().expand_as(counts) if equal else counts) + multiple - 1) // multiple
        sizes = sizes * multiple
        shifts = (sizes.cumsum(0) - sizes) - (counts.cumsum(0) - counts)
        places = torch.arange(self.rows, device=counts.device) + shifts.repeat_interleave(counts)
        return places.int(), torch.repeat_interleave(sizes).int()

    def blocks(self, tile_rows: int) -> Blocks:
        """For kernels that gather their rows."""
        places, experts = self._padding(tile_rows)
        row_of_place = torch.full_like(experts, self.rows)
        row_of_place[places] = torch.arange(self.rows, dtype=torch.int32, device=places.device)
        tile_experts = experts[::tile_rows].contiguous()
        return Blocks(row_of_place, tile_experts, experts.new_tensor([len(experts)]))

    def _deep_gemm_padding(self, layout: str) -> tuple[Tensor, Tensor]:
        if layout == "masked":
            return self._padding(DEEP_GEMM_LARGEST_BLOCK, equal=True)
        library = import_peer(DEEP_GEMM, self.team)
        return self._padding(library.get_mk_alignment_for_contiguous_layout())

    def _padded(self, rows: Tensor, layout: str) -> Tensor:
        """`rows` in one of DeepGEMM's layouts, with zeros in between."""
        places, experts = self._deep_gemm_padding(layout)
        padded = rows.new_zeros(len(experts), rows.shape[1])
        padded[places] = rows[: self.rows]
        return padded.unflatten(0, (self.experts, -1)) if layout == "masked" else padded

    def _deep_gemm_contenders(
        self, build: Callable[[str, bool], Call], verify: Callable[[Tensor], None]
    ) -> list[Contender]:
        def verify_padded(layout: str, y: Tensor) -> None:
            verify(y.flatten(0, -2)[self._deep_gemm_padding(layout)[0]])

        return [
            Contender(
                "deep_gemm",
                partial(build, layout, overlap),
                partial(verify_padded, layout),
                f"{layout}, pdl={overlap}",
            )
            for layout in (("masked", "contiguous") if self.mean_rows > FEW_ROWS else ("masked",))
            for overlap in (False, True)
        ]


class FfnProblem(RankRows):
    def __init__(self, model: Model, tokens: int, ranks: int, team: Team, seed: int = 0) -> None:
        generator = team.generator(seed)
        super().__init__(model, tokens, ranks, team, generator)
        experts, hidden, intermediate = self.experts, model.hidden, model.intermediate

        def random(*shape: int, deviation: float = 1.0) -> tuple[Tensor, ...]:
            sets = torch.empty(self.rotation.sets, *shape, dtype=torch.bfloat16, device=team.device)
            return sets.normal_(0, deviation, generator=generator).unbind()

        self.x = random(self.capacity, hidden)
        self.gate_up = random(experts, 2 * intermediate, hidden, deviation=hidden**-0.5)
        self.down = random(experts, hidden, intermediate, deviation=intermediate**-0.5)
        self.tactic: Tactic | None = None  # what the search has found for `cute_dsl`

    def contenders(self) -> list[Contender]:
        return [
            Contender(OURS, self.ours, self.verify),
            Contender("torch", self.grouped_mm, self.verify),
            *(
                Contender("vllm_triton", partial(self.vllm, shape), self.verify, str(shape))
                for shape in tile_shapes(self.mean_rows)
            ),
            *self._deep_gemm_contenders(self.deep_gemm, self.verify),
            Contender(CUTE_DSL, self.cute_dsl, self.verify, cached=False),
        ]

    @cached_property
    def expected(self) -> Tensor:
        return reference.expert_ffn(self.x[0], self.counts, self.gate_up[0], self.down[0]).float()

    def verify(self, y: Tensor) -> None:
        require_close_rows(y[: self.rows], self.expected, TOLERANCE)

    def ours(self, **options: Any) -> Call:
        return lambda number: expert_ffn(
            self.x[number], self.counts, self.gate_up[number], self.down[number], **options
        )

    def _activation(self) -> Callable[..., Tensor]:
        if not self.team.on_gpu:
            return partial(reference.activate, activation="swiglu")
        from epmoe.cli.bench.swiglu import swiglu

        return swiglu

    def grouped_mm(self) -> Call:
        activate, ends = self._activation(), self.counts.cumsum(0).int()

        def call(number: int) -> Tensor:
            x = self.x[number][: self.rows]
            hidden = activate(F.grouped_mm(x, self.gate_up[number].mT, offs=ends))
            return F.grouped_mm(hidden, self.down[number].mT, offs=ends)

        return call

    def vllm(self, tiles: Tiles) -> Call:
        kernel = import_peer(VLLM_KERNEL, self.team)
        activate, blocks = self._activation(), self.blocks(tiles.m)

        def gemm(x: Tensor, weights: Tensor) -> Tensor:
            out = x.new_empty(self.rows, weights.shape[1])
            return grouped_gemm(kernel, tiles, blocks, x, weights, out)

        return lambda number: gemm(
            activate(gemm(self.x[number], self.gate_up[number])), self.down[number]
        )

    def deep_gemm(self, layout: str, overlap: bool) -> Call:
        library = import_peer(DEEP_GEMM, self.team)
        activate = self._activation()
        places, experts = self._deep_gemm_padding(layout)
        inputs = [self._padded(x, layout) for x in self.x]

        def gemm(x: Tensor, weights: Tensor) -> Tensor:
            out = x.new_empty(*x.shape[:-1], weights.shape[1])
            if layout == "masked":
                library.m_grouped_bf16_gemm_nt_masked(x, weights, out, self.counts, self.mean_rows)
            else:
                library.m_grouped_bf16_gemm_nt_contiguous(x, weights, out, experts)
            return out

        def call(number: int) -> Tensor:
            library.set_pdl(overlap)
            hidden = activate(gemm(inputs[number], self.gate_up[number]), places)
            return gemm(hidden, self.down[number])

        return call

    def tile_table(self, tile_rows: int) -> TileTable:
        """Each row is a token with one pair."""
        places, experts = self._padding(tile_rows)
        pairs = torch.zeros_like(experts)
        pairs[places] = torch.arange(self.rows, dtype=torch.int32, device=places.device)
        tile_experts = experts[::tile_rows].contiguous()
        starts = tile_rows * torch.arange(len(tile_experts), device=places.device)
        ends = starts + (places // tile_rows).bincount()
        return TileTable(tile_experts, ends.int(), pairs, experts.new_tensor([len(starts)]))

    def cute_dsl(self) -> Call:
        weights = list(zip(self.gate_up, self.down, strict=True))
        gemms = CuteDslGemms(self.model, weights, 1, self.team)
        inputs = [x[: self.rows] for x in self.x]
        ones = torch.ones(self.rows, 1, device=self.team.device)
        self.tactic = tactic = gemms.tune(inputs[0], ones, self.tile_table)
        table = self.tile_table(tactic.rows)

        def call(number: int) -> Tensor:
            activated = gemms.activate(tactic, table, inputs[number], number)
            out = torch.empty_like(inputs[number])
            return gemms.project(tactic, table, activated, ones, out, number)

        return call


def measure_ffn(model: Model, tokens: int, ranks: int, contest: Contest, seed: int) -> None:
    problem = FfnProblem(model, tokens, ranks, contest.team, seed)
    contest.outcome.work = problem.work
    contest.outcome.facts["rows"] = problem.rows
    contest.race(problem.contenders(), problem.rotation)
    if CUTE_DSL in contest.outcome.timings:
        contest.outcome.settings[CUTE_DSL] = str(problem.tactic)
    contest.outcome.settings[OURS] = kernel_name(contest.team.device, torch.bfloat16)
