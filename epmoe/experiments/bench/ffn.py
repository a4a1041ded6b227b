"""The stage `ffn`: one rank's experts, alone on the device.

epmoe gets what a dispatch gives it: a buffer of full capacity and counts on the device. Each peer
gets its own layout and index tables ready made, outside the timing.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe import reference
from epmoe.experiments.bench.checking import require_close_rows
from epmoe.experiments.bench.contest import OURS, Contender, Contest, import_peer
from epmoe.experiments.bench.routing import uniform_ids
from epmoe.experiments.bench.team import Team
from epmoe.experiments.bench.timing import Call, Rotation
from epmoe.experiments.settings import Model
from epmoe.experts import expert_ffn, kernel_name

VLLM_KERNEL = "vllm.model_executor.layers.fused_moe.fused_moe"
DEEP_GEMM = "vllm.third_party.deep_gemm"
_TOLERANCE = 0.015  # three roundings to bf16 give about 0.004
_DEEP_GEMM_LARGEST_BLOCK = 256


class Tiles(NamedTuple):
    """One setting of vLLM's Triton kernel."""

    m: int
    n: int
    k: int
    group: int
    warps: int
    stages: int


# By the most rows an expert has on average: shapes like those of vLLM's own Hopper tables.
VLLM_TILES = {
    12: [
        Tiles(16, 32, 64, 1, 4, 4),
        Tiles(16, 64, 128, 1, 4, 3),
        Tiles(16, 64, 128, 1, 4, 5),
        Tiles(16, 64, 256, 1, 4, 2),
        Tiles(16, 128, 128, 1, 8, 3),
    ],
    96: [
        Tiles(32, 256, 128, 1, 8, 3),
        Tiles(64, 64, 128, 1, 4, 4),
        Tiles(64, 128, 64, 1, 4, 3),
        Tiles(64, 128, 64, 1, 4, 4),
        Tiles(128, 128, 64, 1, 8, 3),
        Tiles(128, 256, 64, 1, 8, 4),
    ],
    torch.inf: [Tiles(128, 256, 64, 1, 8, 4), Tiles(128, 256, 64, 16, 8, 4)],
}


class FfnProblem:
    """The rows that rank 0 of `ranks` receives when each rank routes `tokens` uniformly."""

    def __init__(self, model: Model, tokens: int, ranks: int, team: Team, seed: int = 0) -> None:
        self.team = team
        self.experts = experts = -(-model.num_experts // ranks)
        hidden, intermediate = model.hidden, model.intermediate
        generator = team.generator(seed)
        ids = uniform_ids(model, ranks * tokens, generator).flatten()
        ids[0] = 0  # never an empty problem
        self.counts = ids.bincount(minlength=model.num_experts)[:experts].int()
        self.rows = int(self.counts.sum())
        self.mean_rows = -(-self.rows // experts)
        expert_values = 3 * hidden * intermediate
        input_bytes = 2 * (int(self.counts.count_nonzero()) * expert_values + self.rows * hidden)
        self.work = {
            "read": input_bytes + 2.0 * self.rows * hidden,
            "operations": 2.0 * self.rows * expert_values,
        }
        self.rotation = Rotation.plan(input_bytes, team)

        def random(*shape: int, deviation: float = 1.0) -> tuple[Tensor, ...]:
            sets = torch.empty(self.rotation.sets, *shape, dtype=torch.bfloat16, device=team.device)
            return sets.normal_(0, deviation, generator=generator).unbind()

        self.x = random(max(self.rows, tokens * ranks * min(model.top_k, experts)), hidden)
        self.gate_up = random(experts, 2 * intermediate, hidden, deviation=hidden**-0.5)
        self.down = random(experts, hidden, intermediate, deviation=intermediate**-0.5)

    def contenders(self) -> list[Contender]:
        tiles = next(shapes for most, shapes in VLLM_TILES.items() if self.mean_rows <= most)
        layouts = ("masked", "contiguous") if self.mean_rows > 96 else ("masked",)
        return [
            Contender(OURS, self.ours, self.verify),
            Contender("torch", self.grouped_mm, self.verify),
            *(
                Contender("vllm_triton", partial(self.vllm, shape), self.verify, str(shape))
                for shape in tiles
            ),
            *(
                Contender(
                    "deep_gemm",
                    partial(self.deep_gemm, layout, overlap),
                    partial(self._verify_deep_gemm, layout),
                    f"{layout}, pdl={overlap}",
                )
                for layout in layouts
                for overlap in (False, True)
            ),
        ]

    @cached_property
    def expected(self) -> Tensor:
        return reference.expert_ffn(self.x[0], self.counts, self.gate_up[0], self.down[0]).float()

    def verify(self, y: Tensor) -> None:
        require_close_rows(y[: self.rows], self.expected, _TOLERANCE)

    def ours(self, **options: Any) -> Call:
        return lambda number: expert_ffn(
            self.x[number], self.counts, self.gate_up[number], self.down[number], **options
        )

    def _activation(self) -> Callable[..., Tensor]:
        if not self.team.on_gpu:
            return partial(reference.activate, activation="swiglu")
        from epmoe.experiments.bench.swiglu import swiglu

        return swiglu

    def grouped_mm(self) -> Call:
        activate, ends = self._activation(), self.counts.cumsum(0).int()

        def call(number: int) -> Tensor:
            x = self.x[number][: self.rows]
            hidden = activate(F.grouped_mm(x, self.gate_up[number].mT, offs=ends))
            return F.grouped_mm(hidden, self.down[number].mT, offs=ends)

        return call

    def _padding(self, multiple: int, equal: bool = False) -> tuple[Tensor, Tensor]:
        """With each expert's rows padded to a multiple: each row's place, each place's expert."""
        counts = self.counts.long()
        sizes = ((counts.max().expand_as(counts) if equal else counts) + multiple - 1) // multiple
        sizes = sizes * multiple
        shifts = (sizes.cumsum(0) - sizes) - (counts.cumsum(0) - counts)
        places = torch.arange(self.rows, device=counts.device) + shifts.repeat_interleave(counts)
        return places.int(), torch.repeat_interleave(sizes).int()

    def vllm(self, tiles: Tiles) -> Call:
        kernel = import_peer(VLLM_KERNEL, self.team)
        activate = self._activation()
        places, experts = self._padding(tiles.m)
        padded, block_experts = len(experts), experts[:: tiles.m].contiguous()
        row_of_place = torch.full_like(experts, self.rows)
        row_of_place[places] = torch.arange(self.rows, dtype=torch.int32, device=places.device)
        tables = (row_of_place, block_experts, experts.new_tensor([padded]))
        switches = ("naive_block_assignment", "MUL_ROUTED_WEIGHT", "HAS_BIAS", "SWAP_AB")
        quantised = ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16")
        constants = {
            **dict.fromkeys(
                (*switches, *quantised, "per_channel_quant", "per_out_ch_quant"), False
            ),
            **{"group_n": 0, "group_k": 0, "top_k": 1, "compute_type": kernel.tl.bfloat16},
            **{"BLOCK_SIZE_M": tiles.m, "BLOCK_SIZE_N": tiles.n, "BLOCK_SIZE_K": tiles.k},
            **{"GROUP_SIZE_M": tiles.group, "SPLIT_K": 1},
            **{"num_warps": tiles.warps, "num_stages": tiles.stages},
        }

        def gemm(x: Tensor, weights: Tensor) -> Tensor:
            _, n, k = weights.shape
            out = x.new_empty(self.rows, n)
            pointers = (x, weights, None, out, None, None, None, None, *tables, None)
            strides = (k, 1, n * k, 1, k, n, 1, *[0] * 7)  # the last are for scales and biases
            launch = kernel.fused_moe_kernel[(len(block_experts) * -(-n // tiles.n),)]
            launch(*pointers, n, k, padded, self.rows, *strides, **constants)
            return out

        return lambda number: gemm(
            activate(gemm(self.x[number], self.gate_up[number])), self.down[number]
        )

    def _deep_gemm_padding(self, layout: str) -> tuple[Tensor, Tensor]:
        if layout == "masked":
            return self._padding(_DEEP_GEMM_LARGEST_BLOCK, equal=True)
        library = import_peer(DEEP_GEMM, self.team)
        return self._padding(library.get_mk_alignment_for_contiguous_layout())

    def deep_gemm(self, layout: str, overlap: bool) -> Call:
        library = import_peer(DEEP_GEMM, self.team)
        activate = self._activation()
        places, experts = self._deep_gemm_padding(layout)
        shape = (self.experts, -1) if layout == "masked" else (-1,)
        inputs = []
        for x in self.x:
            padded = x.new_zeros(len(experts), x.shape[1])
            padded[places] = x[: self.rows]
            inputs.append(padded.unflatten(0, shape))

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

    def _verify_deep_gemm(self, layout: str, y: Tensor) -> None:
        self.verify(y.flatten(0, -2)[self._deep_gemm_padding(layout)[0]])


def measure_ffn(model: Model, tokens: int, ranks: int, contest: Contest, seed: int) -> None:
    problem = FfnProblem(model, tokens, ranks, contest.team, seed)
    contest.outcome.work = problem.work
    contest.outcome.facts["rows"] = problem.rows
    contest.race(problem.contenders(), problem.rotation)
    contest.outcome.settings[OURS] = kernel_name(contest.team.device, torch.bfloat16)
