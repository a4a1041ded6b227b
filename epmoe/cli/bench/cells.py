"""What is measured, and the target of each measurement."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from epmoe.cli.four_bit import FOUR_BIT
from epmoe.cli.settings import Model

EXCHANGE_STAGES = ("exchange_rank", "exchange_expert")
FFN_STAGES = ("ffn", "ffn_fp8", "ffn_w4")
RACED_STAGES = ("route", "group", *EXCHANGE_STAGES, *FFN_STAGES, "layer")
COST_STAGES = ("host", "host_layer", "compile", "growth")
DEFAULT_STAGES = RACED_STAGES + COST_STAGES
STAGES = (*DEFAULT_STAGES, "layer_link", "serve")
WEIGHTS = ("bf16", "fp8", *FOUR_BIT)
SEVERAL_FORMATS = ("ffn_w4", "layer", "layer_link", "serve")  # whose variant names the weights
ONE_TOKEN_US = {None: 26, "fp8": 20}  # the most for a Qwen3-30B layer on one H200, by variant
SERVER_TOKENS = 8192  # what a server sizes its exchange for
DECODE_SEQUENCES, PREFILL_TOKENS = (1, 8, 32, 128), 4096  # the steps of `serve`
GPT_OSS_SEQUENCES = 1, 8, 32  # those of gpt-oss in MXFP4
FLOOR_MARGIN = 1.07  # a time within this many floors meets any target
MEMORY_SHARE = 0.5  # the most working memory of a layer, over that of the fastest peer
MEMORY_TOKENS = 4096  # from this batch on
ERROR_MARGIN = 1.1  # the most error in FP8, over a peer's
GROWTH = 10  # a growth cell is also run with this many times fewer tokens


@dataclass(frozen=True)
class Cell:
    """One line of the results.

    `target` is the least ratio to the best peer. In a cost stage it is the most that the figure
    may be: microseconds, or a factor of growth. In `layer_link` it is the most floors.
    """

    stage: str
    model: Model = field(hash=False)
    tokens: int
    ranks: int = 1
    variant: str | None = None
    target: float | None = field(default=None, compare=False)

    @property
    def processes(self) -> int:
        """The FFN and `layer_link` are one rank's share of the work, run alone."""
        return 1 if self.stage in (*FFN_STAGES, "layer_link") else self.ranks

    @property
    def is_fp8(self) -> bool:
        return self.stage == "ffn_fp8" or self.variant == "fp8"

    @property
    def is_prefill(self) -> bool:
        return self.stage == "serve" and self.tokens == PREFILL_TOKENS


def server_capacity(tokens: int, on_gpu: bool) -> int:
    """The tokens that an exchange is sized for. On the CPU, cells are scaled down."""
    return max(tokens, SERVER_TOKENS) if on_gpu else tokens


def _router(experts: int) -> Model:
    return Model(name=f"softmax_{experts}", num_experts=experts, top_k=8, hidden=0, intermediate=0)


def standard_cells(default: Model, deepseek: Model, qwen: Model) -> list[Cell]:
    narrow, wide = _router(64), _router(256)
    routers = [(narrow, 8), (narrow, 128), (narrow, 4096), (default, 8), (default, 128)]
    routers += [(wide, 128), (wide, 4096)]
    cells = [Cell("route", m, t, target=2.5 if m is default else 1.1) for m, t in routers]
    cells += [Cell("route", deepseek, tokens, target=1.1) for tokens in (128, 4096)]
    cells += [Cell("group", model, tokens, target=1.5) for model, tokens in routers]
    shapes = ((default, 8), (deepseek, 128), (deepseek, 4096))
    for stage, targets in (
        ("exchange_rank", (1.5, 1.25, 1.15)),
        ("exchange_expert", (2.0, 1.6, 1.4)),
    ):
        for (model, tokens), target in zip(shapes, targets, strict=True):
            cells += [Cell(stage, model, tokens, ranks, target=target) for ranks in (4, 8)]
    nine = [(model, tokens) for model in (default, deepseek, qwen) for tokens in (8, 128, 4096)]
    cells += [Cell("ffn", m, t, 8, target=1.15 if m is qwen and t <= 128 else 1.0) for m, t in nine]
    cells += [Cell("ffn_fp8", m, t, 8, target=1.0 if t <= 128 else 1.05) for m, t in nine]
    cells += [Cell("layer", qwen, 1, 1, variant, 1.0) for variant in ONE_TOKEN_US]
    cells += [Cell("layer", qwen, t, ranks, target=1.2) for ranks in (1, 4) for t in (8, 128)]
    cells += [
        Cell("layer", m, t, 8, target=1.2 if m is qwen and t <= 128 else 1.05) for m, t in nine
    ]
    cells += [Cell("layer", qwen, tokens, 1, "fp8", 1.0) for tokens in (8, 128, 4096)]
    cells += [Cell("layer", model, tokens, 8, "fp8") for model, tokens in nine]
    linked = []
    for model, variant, floors in (
        (default, None, (1.08, 1.10)),
        (deepseek, None, (1.08, 1.10)),
        (qwen, None, (1.25, 1.25)),
        (deepseek, "fp8", (1.15, 1.15)),
    ):
        sizes = zip((128, 4096), floors, strict=True)
        linked += [Cell("layer_link", model, t, 8, variant, target) for t, target in sizes]
    return [
        *cells,
        *(Cell("host", default, 8, ranks, target=40) for ranks in (4, 8)),
        *(Cell("host_layer", qwen, 8, ranks, "rounds", target=80) for ranks in (1, 8)),
        *(Cell("host_layer", qwen, 8, ranks, "no_rounds", target=160) for ranks in (1, 8)),
        Cell("compile", qwen, 4096, variant="cold", target=20e6),
        Cell("compile", qwen, 4096, variant="warm", target=1e6),
        Cell("growth", wide, 40960, variant="route", target=GROWTH),
        Cell("growth", wide, 40960, variant="group", target=GROWTH),
        Cell("growth", qwen, 40960, 2, variant="exchange", target=GROWTH),
        *linked,
        *_serve_cells(qwen, None, single=1.18, small=1.10, large=1.06),
        *_serve_cells(qwen, "fp8", single=1.25, small=1.12, large=1.09),
    ]


def four_bit_cells(deepseek: Model, kimi: Model, gpt_oss: Model) -> list[Cell]:
    """The standard cells of `ffn_w4`."""
    return [
        Cell("ffn_w4", model, tokens, 8, variant, 1.25 if tokens <= 128 else 1.0)
        for model, variant in ((deepseek, "mxfp4"), (kimi, "int4"), (gpt_oss, "mxfp4"))
        for tokens in (8, 128, 4096)
    ]


def gpt_oss_cells(gpt_oss: Model) -> list[Cell]:
    """The cells of `serve` in MXFP4."""
    return [Cell("serve", gpt_oss, tokens, 1, "mxfp4", 1.1) for tokens in GPT_OSS_SEQUENCES]


def _serve_cells(
    model: Model, variant: str | None, single: float, small: float, large: float
) -> list[Cell]:
    targets = {count: small if count <= 8 else large for count in DECODE_SEQUENCES}
    targets |= {1: single, PREFILL_TOKENS: 1.10}
    return [Cell("serve", model, tokens, 1, variant, target) for tokens, target in targets.items()]


def select(
    cells: Sequence[Cell],
    stages: Sequence[str],
    model: Model | None = None,
    tokens: Sequence[int] = (),
    ranks: Sequence[int] = (),
) -> list[Cell]:
    """The cells that match. A value that none of a stage's cells has makes cells with no target."""
    chosen: list[Cell] = []
    for stage in (stage for stage in STAGES if stage in stages):
        of_stage = [cell for cell in cells if cell.stage == stage]
        wanted: dict[str, Sequence[Any]] = {
            "model": [model] if model else [],
            "tokens": tokens,
            "ranks": () if stage in ("route", "group") else ranks,
        }
        for key, values in wanted.items():
            if values:
                of_stage = [cell for value in values for cell in _with(of_stage, key, value)]
        for cell in of_stage:
            if cell not in chosen and (
                cell.ranks > 1 or stage not in (*EXCHANGE_STAGES, "layer_link")
            ):
                chosen.append(cells[cells.index(cell)] if cell in cells else cell)
    return chosen


def _with(cells: list[Cell], key: str, value: Any) -> list[Cell]:
    matching = [cell for cell in cells if getattr(cell, key) == value]
    movable = (cell for cell in cells if cell.stage in (*RACED_STAGES, "layer_link"))
    return matching or [replace(cell, target=None, **{key: value}) for cell in movable]


def scaled_for_cpu(cell: Cell) -> Cell:
    """A cell that a laptop ends in a moment. Targets are for GPUs, so it has none."""
    step = 16 if cell.is_fp8 else 8
    if cell.variant in FOUR_BIT:
        step = FOUR_BIT[cell.variant].size_multiple
    hidden, intermediate = (
        -(-size // (32 * step)) * step for size in (cell.model.hidden, cell.model.intermediate)
    )
    model = replace(cell.model, hidden=hidden, intermediate=intermediate)
    tokens = cell.tokens if cell.tokens <= 256 else max(256, cell.tokens // 16)
    return replace(cell, model=model, tokens=tokens, target=None)
