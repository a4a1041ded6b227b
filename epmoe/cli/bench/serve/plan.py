"""Which engines the cells need, and which of them share the GPU at one time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from epmoe.cli.bench.cells import Cell
from epmoe.cli.bench.contest import OURS
from epmoe.cli.bench.serve.seeded import LAYERS, weight_bytes
from epmoe.cli.settings import Model

STOCK = "vllm"
CACHE_BYTES_PER_LAYER = 24 << 20  # keys and values of 12288 tokens
_WORKING_BYTES = 4 << 30  # a CUDA context, activations and graphs


@dataclass(frozen=True)
class Setup:
    """One engine. `backend` is vLLM's `moe_backend`."""

    model: Model = field(hash=False)
    fp8: bool
    side: str
    backend: str = "auto"
    layers: int = LAYERS

    @property
    def is_rehearsal(self) -> bool:
        return self.layers < LAYERS

    @property
    def contender(self) -> str:
        """As `problems` names it."""
        return self.side if self.backend == "auto" else f"{self.side} {self.backend}"

    @property
    def name(self) -> str:
        return f"{'fp8' if self.fp8 else 'bf16'} {self.contender}{' rehearsal' * self.is_rehearsal}"

    @property
    def memory(self) -> int:
        cache = self.layers * CACHE_BYTES_PER_LAYER
        return weight_bytes(self.model, self.layers, self.fp8) + cache + _WORKING_BYTES


def setups_for(cells: Sequence[Cell], has_flashinfer: bool) -> list[Setup]:
    """epmoe's engine, and stock's with its own choice of back end and with each rival of it.

    On Hopper that choice is Triton, or in bf16 FlashInfer where it is installed. vLLM refuses
    CUTLASS for these weights.
    """
    rivals = {
        False: ["triton"] * has_flashinfer,
        True: ["deep_gemm"] + ["flashinfer_cutlass"] * has_flashinfer,
    }
    setups = []
    for fp8 in sorted({cell.is_fp8 for cell in cells}):
        setups.append(Setup(cells[0].model, fp8, OURS))
        setups += [Setup(cells[0].model, fp8, STOCK, name) for name in ("auto", *rivals[fp8])]
    return setups


def waves(setups: Sequence[Setup], free_bytes: int) -> list[list[Setup]]:
    """In order, as many at once as fit. Only engines of one format race, so only they share."""
    made: list[list[Setup]] = []
    for setup in setups:
        last = made[-1] if made else []
        if last and last[0].fp8 == setup.fp8 and _memory([*last, setup]) <= free_bytes:
            last.append(setup)
        else:
            made.append([setup])
    return made


def rehearsals(planned: Sequence[Sequence[Setup]], free_bytes: int) -> list[Setup]:
    """Copies of later engines with one layer, which compile their kernels beside the first wave."""
    first, *later = planned
    # DeepGEMM compiles longest, and its engine falls back on Triton's kernels too.
    waiting = sorted((s for wave in later for s in wave), key=lambda s: s.backend != "deep_gemm")
    chosen: list[Setup] = []
    for setup in (replace(setup, layers=1) for setup in waiting):
        if _memory([*first, *chosen, setup]) <= free_bytes:
            chosen.append(setup)
    return chosen


def _memory(setups: Sequence[Setup]) -> int:
    return sum(setup.memory for setup in setups)
