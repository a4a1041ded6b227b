"""FlashInfer's CuTe-DSL grouped GEMMs for bf16, and the search for their best tiles.

The first gathers its rows and activates. The second scatters its rows, or adds them, weighted, to
their tokens' sums.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epmoe.cli.bench.flashinfer_moe import import_flashinfer, require_multiples
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.timing import Replay, Rotation, time_replays
from epmoe.cli.settings import Model

CUTE_DSL = "cute_dsl"
_TUNING_SAMPLES = 3


class TileTable(NamedTuple):
    """Pairs in tiles of one expert each, in the order of the GEMMs' arguments."""

    experts: Tensor  # of each tile
    ends: Tensor  # the place after each tile's last pair
    pairs: Tensor  # of each place
    used: Tensor  # the number of tiles in use


class Tactic(NamedTuple):
    """As FlashInfer's autotuner writes it."""

    rows: int  # of a tile
    first: tuple[Any, ...]  # tile shape and swizzle
    second: tuple[Any, ...]  # tile shape, cluster shape, and whether tiles go along M


class CuteDslGemms:
    """With `top_k` above 1, the second GEMM adds to its output, which must hold zeros."""

    def __init__(
        self, model: Model, weights: Sequence[tuple[Tensor, Tensor]], top_k: int, team: Team
    ) -> None:
        self._first, self._second, self._tuner = (
            import_flashinfer(f"fused_moe.cute_dsl.sm90_{name}", team, cute_dsl=True)
            for name in (
                "contiguous_gather_grouped_gemm_act_fusion",
                "contiguous_grouped_gemm_finalize_fusion",
                "tuner",
            )
        )
        require_multiples(model, 8, 32)
        self._weights = [
            (self._first.interleave_up_gate_sm90(gate_up), down) for gate_up, down in weights
        ]
        self._top_k, self._team = top_k, team

    def activate(self, tactic: Tactic, table: TileTable, x: Tensor, number: int) -> Tensor:
        tile, swizzle = tactic.first
        return self._first.sm90_contiguous_gather_grouped_gemm_act_fusion(
            *(x, self._weights[number % len(self._weights)][0], *table),
            topk=self._top_k,
            permuted_m=len(table.pairs),
            tile_shape_mn=tile,
            swizzle_size=swizzle,
        )

    def project(
        self,
        tactic: Tactic,
        table: TileTable,
        activated: Tensor,
        factors: Tensor,
        out: Tensor,
        number: int,
    ) -> Tensor:
        tile, cluster, along_m = tactic.second
        return self._second.sm90_contiguous_grouped_gemm_finalize_fusion(
            *(activated, self._weights[number % len(self._weights)][1], *table, factors, out),
            topk=self._top_k,
            use_fused_finalize=self._top_k > 1,
            tile_shape_mn=tile,
            cluster_shape_mn=cluster,
            raster_along_m=along_m,
        )

    def tactics(self, x: Tensor) -> list[Tactic]:
        """Those that its autotuner would try."""
        gate_up, down = self._weights[0]
        runner = self._tuner.CuteDslFusedMoESm90Runner(None, len(down), self._top_k, len(down))
        offered = runner.get_valid_tactics([x, None, None, gate_up, down], None)
        return [Tactic(*(self._tuner.DEFAULT_SM90_MOE_TACTIC if t == -1 else t)) for t in offered]

    def tune(self, x: Tensor, factors: Tensor, table_for: Callable[[int], TileTable]) -> Tactic:
        """Each GEMM is timed on its own, which takes the sum of their choices, not the product."""
        offered, out, best = self.tactics(x), torch.zeros_like(x), {}
        for rows in sorted({tactic.rows for tactic in offered}):
            tactics, table = [t for t in offered if t.rows == rows], table_for(rows)
            activated = self.activate(tactics[0], table, x, 0)
            first_us, first = self._fastest(
                {t.first: partial(self.activate, t, table, x) for t in tactics}
            )
            second_us, second = self._fastest(
                {
                    t.second: partial(self.project, t, table, activated, factors, out)
                    for t in tactics
                }
            )
            best[first_us + second_us] = Tactic(rows, first, second)
        return best[min(best)]

    def _fastest(self, calls: dict[Any, Callable[[int], Tensor]]) -> tuple[float, Any]:
        def drop_output(call: Callable[[int], Tensor], number: int) -> None:
            call(number)

        sets = len(self._weights)
        rotation = Rotation(sets, max(sets, 4))
        for call in calls.values():
            call(0)  # compiles
        replays = [Replay(partial(drop_output, c), rotation, self._team) for c in calls.values()]
        timings = time_replays(replays, self._team, _TUNING_SAMPLES)
        return min(zip((timing.median for timing in timings), calls, strict=True))
