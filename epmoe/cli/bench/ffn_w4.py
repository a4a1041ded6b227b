"""The stage `ffn_w4`: as `ffn`, with 4-bit weights and the model's own biases and clamps."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from epmoe import Activation, expert_ffn, pack_4bit, reference
from epmoe.cli.bench.checking import require_close_rows
from epmoe.cli.bench.contest import OURS, Contender, Contest, import_peer
from epmoe.cli.bench.ffn import TOLERANCE, RankRows
from epmoe.cli.bench.humming import HUMMING, HUMMING_SETTINGS, HummingExperts
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.timing import Call
from epmoe.cli.bench.weights import Published
from epmoe.cli.four_bit import FOUR_BIT, GROUP, random_four_bit
from epmoe.cli.settings import Model
from epmoe.experts import kernel_name

TRITON_KERNELS = "vllm.third_party.triton_kernels"
_WEIGHT_BYTES = {"mxfp4": 0.5 + 1 / GROUP, "int4": 0.5 + 2 / GROUP}  # with its share of a scale
_BIAS_DEVIATION = 0.1


class W4FfnProblem(RankRows):
    """`published` has each input set's two matrices, from which every contender packs its own."""

    def __init__(
        self, model: Model, tokens: int, ranks: int, team: Team, kind: str, seed: int = 0
    ) -> None:
        generator = team.generator(seed)
        super().__init__(model, tokens, ranks, team, generator, weight_bytes=_WEIGHT_BYTES[kind])
        self.kind, own = kind, model.expert_activation
        self.activation = own if own.name == "clamped_swiglu" else Activation("swiglu")
        new = partial(torch.empty, dtype=torch.bfloat16, device=team.device)

        def matrix(rows: int, columns: int) -> Published:
            shape = self.experts, rows, columns
            bias = new(shape[:2]).normal_(0, _BIAS_DEVIATION, generator=generator)
            codes, scales = random_four_bit(kind, shape, torch.bfloat16, generator)
            return Published(codes, scales, bias if model.expert_bias else None)

        sets, hidden, inner = range(self.rotation.sets), model.hidden, model.intermediate
        self.x = [new(self.capacity, hidden) for _ in sets]
        for x in self.x:
            x[: self.rows].normal_(generator=generator)
        self.published = [(matrix(2 * inner, hidden), matrix(hidden, inner)) for _ in sets]

    def contenders(self) -> list[Contender]:
        entrants = [Contender(OURS, self.ours, self.verify)]
        for layout, overlap in HUMMING_SETTINGS:
            build = partial(self.humming, layout, overlap)
            entrants.append(Contender(HUMMING, build, self.verify, f"{layout}, pdl={overlap}"))
        for rows, warps in self._triton_tiles() if self.kind == "mxfp4" else ():
            build, setting = partial(self.triton_kernels, rows, warps), f"m={rows}, warps={warps}"
            entrants.append(Contender("triton_kernels", build, self.verify, setting))
        return entrants

    @cached_property
    def packed(self) -> list[dict[str, Any]]:
        """For each input set, the keyword arguments of `expert_ffn`."""
        sets: list[dict[str, Any]] = [{"activation": self.activation} for _ in self.published]
        for arguments, matrices in zip(sets, self.published, strict=True):
            for name, (codes, scales, bias) in zip(("gate_up", "down"), matrices, strict=True):
                arguments[name], arguments[f"{name}_scales"] = pack_4bit(codes, scales)
                arguments[f"{name}_bias"] = bias
        return sets

    @cached_property
    def expected(self) -> Tensor:
        """From the dequantised weights, in float64."""
        return reference.expert_ffn(self.x[0], self.counts, **self.packed[0]).float()

    def verify(self, y: Tensor) -> None:
        require_close_rows(y[: self.rows], self.expected, TOLERANCE)

    def ours(self, **options: Any) -> Call:
        packed = self.packed
        return lambda number: expert_ffn(self.x[number], self.counts, **packed[number], **options)

    @cached_property
    def _humming(self) -> HummingExperts:
        return HummingExperts(self, self.kind, self.published, self.activation)

    def humming(self, layout: str, overlap: bool) -> Call:
        return self._humming.call([x[: self.rows] for x in self.x], layout, overlap)

    def _triton_tiles(self) -> list[tuple[int, int]]:
        """A tile's rows and warps: vLLM's, and then 4 warps on rows that hold most experts."""

        def holding(rows: int) -> int:
            return min(max(16, 1 << (rows - 1).bit_length()), 128)

        usual, roomy = holding(self.rows // self.experts), holding(3 * self.mean_rows // 2)
        return list(dict.fromkeys([(usual, 8), (roomy, 8), (roomy, 4)]))

    @cached_property
    def _triton(self) -> Any:
        library = import_peer(TRITON_KERNELS, self.team)
        from epmoe.cli.bench.triton_kernels import TritonExperts

        return TritonExperts(library, self.counts, self.published, self.activation)

    def triton_kernels(self, tile_rows: int, warps: int) -> Call:
        call: Call = self._triton.call([x[: self.rows] for x in self.x], tile_rows, warps)
        return call


def measure_ffn_w4(
    model: Model, tokens: int, ranks: int, kind: str, contest: Contest, seed: int
) -> None:
    problem = W4FfnProblem(model, tokens, ranks, contest.team, kind, seed)
    outcome = contest.outcome
    outcome.work = problem.work
    every = contest.race(problem.contenders(), problem.rotation)
    outcome.settings[OURS] = kernel_name(contest.team.device, torch.bfloat16, FOUR_BIT[kind])
    times = {setting: timing.median for setting, timing in every.items() if setting != OURS}
    outcome.facts |= {"rows": problem.rows, "settings_us": times}
