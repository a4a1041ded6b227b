"""The stage `ffn_fp8`: as `ffn`, with FP8 rows and weights, and with each contender's error."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from epmoe import expert_ffn, reference
from epmoe.cli.bench.checking import CHUNK_ROWS, require_close_rows
from epmoe.cli.bench.contest import OURS, Contender, Contest, Unavailable, import_peer
from epmoe.cli.bench.ffn import DEEP_GEMM, RankRows
from epmoe.cli.bench.flashinfer_moe import CUTLASS_MOE, CutlassMoe
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.timing import Call
from epmoe.cli.bench.weights import Weights
from epmoe.cli.settings import Model
from epmoe.config import FP8, FP8_GROUP, fp8_groups
from epmoe.experts import kernel_name
from epmoe.formats import BLOCK_FP8
from epmoe.quantization import quantize

_TOLERANCE = 0.08  # rounding the activation to FP8 gives about 0.027


class Fp8FfnProblem(RankRows):
    """`errors` holds, by contender, the least relative error of its results that were verified."""

    def __init__(self, model: Model, tokens: int, ranks: int, team: Team, seed: int = 0) -> None:
        generator = team.generator(seed)
        super().__init__(model, tokens, ranks, team, generator, fp8=True, weight_bytes=1)
        self.errors: dict[str, float] = {}
        self.x, self.scales, self.weights = [], [], []
        for _ in range(self.rotation.sets):
            x = torch.empty(self.capacity, model.hidden, dtype=FP8, device=team.device)
            scales = torch.empty(self.capacity, fp8_groups(model.hidden), device=team.device)
            for start in range(0, self.rows, CHUNK_ROWS):
                rows = slice(start, min(start + CHUNK_ROWS, self.rows))
                values = torch.empty_like(x[rows], dtype=torch.bfloat16)
                x[rows], scales[rows] = quantize(values.normal_(generator=generator), FP8)
            self.x.append(x)
            self.scales.append(scales)
            self.weights.append(Weights.random(model, self.experts, generator, fp8=True))

    def contenders(self) -> list[Contender]:
        return [
            Contender(OURS, self.ours, self.verify),
            *self._deep_gemm_contenders(self.deep_gemm, partial(self.verify, name="deep_gemm")),
            *(
                Contender(
                    CUTLASS_MOE,
                    partial(self.cutlass_moe, overlap),
                    partial(self.verify, name=CUTLASS_MOE),
                    f"pdl={overlap}",
                )
                for overlap in (False, True)
            ),
        ]

    @cached_property
    def expected(self) -> Tensor:
        """In float64 from the inputs' exact values. The activation is not rounded."""
        counts, outputs = self.counts.tolist(), []
        x, scales = (values[0][: self.rows].split(counts) for values in (self.x, self.scales))
        for expert in range(self.experts):
            rows = reference.dequantize(x[expert], scales[expert])
            weights = self.weights[0].of_expert(expert, torch.float64)
            outputs.append(reference.expert(rows, *weights).float())
        return torch.cat(outputs)

    def verify(self, y: Tensor, name: str = OURS) -> None:
        require_close_rows(y[: self.rows], self.expected, _TOLERANCE)
        error = float((y[: self.rows] - self.expected).norm() / self.expected.norm())
        self.errors[name] = min(error, self.errors.get(name, error))

    def ours(self, **options: Any) -> Call:
        return lambda number: expert_ffn(
            self.x[number],
            self.counts,
            scales=self.scales[number],
            **vars(self.weights[number]),
            **options,
        )

    def deep_gemm(self, layout: str, overlap: bool) -> Call:
        library = import_peer(DEEP_GEMM, self.team)
        from epmoe.cli.bench.quantizing import swiglu_fp8

        if self.model.hidden % FP8_GROUP or self.model.intermediate % FP8_GROUP:
            raise Unavailable(f"needs H and I to be multiples of {FP8_GROUP}")
        places, experts = self._deep_gemm_padding(layout)
        padded = partial(self._padded, layout=layout)
        # Its tensor copies want a group's scales side by side for all rows.
        inputs = [
            (padded(x.view(torch.uint8)).view(FP8), padded(scales).mT.contiguous().mT)
            for x, scales in zip(self.x, self.scales, strict=True)
        ]
        launch: Callable[..., None] = library.m_grouped_fp8_gemm_nt_contiguous
        groups: tuple[Any, ...] = (experts,)
        if layout == "masked":
            launch, groups = library.m_grouped_fp8_gemm_nt_masked, (self.counts, self.mean_rows)

        def gemm(rows: tuple[Tensor, Tensor], weights: Tensor, scales: Tensor | None) -> Tensor:
            out = rows[0].new_empty((*rows[0].shape[:-1], weights.shape[1]), dtype=torch.bfloat16)
            launch(rows, (weights, scales), out, *groups, disable_ue8m0_cast=True)
            return out

        def call(number: int) -> Tensor:
            library.set_pdl(overlap)
            weights = self.weights[number]
            projected = gemm(inputs[number], weights.gate_up, weights.gate_up_scales)
            return gemm(swiglu_fp8(projected, places), weights.down, weights.down_scales)

        return call

    def cutlass_moe(self, overlap: bool) -> Call:
        """It takes only bf16 tokens, so each row is one, with a single pair of weight 1."""
        experts = CutlassMoe(self.model, self.weights, self.team)
        inputs = [
            reference.dequantize(x[: self.rows], scales[: self.rows]).bfloat16()
            for x, scales in zip(self.x, self.scales, strict=True)
        ]
        ids = torch.repeat_interleave(self.counts).int()[:, None]
        ones = torch.ones_like(ids, dtype=torch.float32)
        return lambda number: experts(inputs[number], ids, ones, number, overlap)


def measure_ffn_fp8(model: Model, tokens: int, ranks: int, contest: Contest, seed: int) -> None:
    problem = Fp8FfnProblem(model, tokens, ranks, contest.team, seed)
    outcome = contest.outcome
    outcome.work = problem.work
    contest.race(problem.contenders(), problem.rotation)
    outcome.settings[OURS] = kernel_name(contest.team.device, torch.bfloat16, BLOCK_FP8)
    errors = dict(problem.errors)
    outcome.facts |= {"rows": problem.rows, "error": errors.pop(OURS, None), "peers_error": errors}
