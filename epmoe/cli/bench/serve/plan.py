"""Which engines the cells need, and which of them share the GPU at one time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from epmoe.cli.bench.cells import Cell
from epmoe.cli.bench.contest import OURS
from epmoe.cli.bench.serve import gpt_oss, seeded
from epmoe.cli.settings import Model

STOCK = "vllm"
CACHE_BYTES_PER_LAYER = 24 << 20  # keys and values of 12288 tokens
_WORKING_BYTES = 4 << 30  # a CUDA context, activations and graphs


@dataclass(frozen=True)
class Setup:
    """One engine. `backend` is vLLM's `moe_backend`, and `variant` that of its cells."""

    model: Model = field(hash=False)
    variant: str | None
    side: str
    backend: str = "auto"
    is_rehearsal: bool = False

    @property
    def fp8(self) -> bool:
        return self.variant == "fp8"

    @property
    def is_gpt_oss(self) -> bool:
        return self.variant == "mxfp4"

    @property
    def layers(self) -> int:
        if self.is_rehearsal:
            return 1
        return gpt_oss.LAYERS if self.is_gpt_oss else seeded.LAYERS

    @property
    def contender(self) -> str:
        """As `problems` names it."""
        return self.side if self.backend == "auto" else f"{self.side} {self.backend}"

    @property
    def name(self) -> str:
        return f"{self.variant or 'bf16'} {self.contender}{' rehearsal' * self.is_rehearsal}"

    @property
    def weight_bytes(self) -> int:
        if self.is_gpt_oss:
            return gpt_oss.weight_bytes(self.model, self.layers)
        return seeded.weight_bytes(self.model, self.layers, self.fp8)

    @property
    def memory(self) -> int:
        return self.weight_bytes + self.layers * CACHE_BYTES_PER_LAYER + _WORKING_BYTES


def setups_for(cells: Sequence[Cell], has_flashinfer: bool) -> list[Setup]:
    """epmoe's engine, and stock's with its own choice of back end and with each rival of it.

    On Hopper that choice is Triton, or in bf16 FlashInfer where it is installed. vLLM refuses
    CUTLASS for these weights. In MXFP4 it is one of the two named, where "triton" is
    triton_kernels.
    """
    backends = {
        None: ["auto"] + ["triton"] * has_flashinfer,
        "fp8": ["auto", "deep_gemm"] + ["flashinfer_cutlass"] * has_flashinfer,
        "mxfp4": ["humming", "triton"],
    }
    models = {cell.variant: cell.model for cell in cells}
    setups = []
    for variant in filter(models.__contains__, backends):
        setups.append(Setup(models[variant], variant, OURS))
        setups += [Setup(models[variant], variant, STOCK, name) for name in backends[variant]]
    return setups


def waves(setups: Sequence[Setup], free_bytes: int) -> list[list[Setup]]:
    """In order, as many at once as fit. Only engines of one format race, so only they share."""
    made: list[list[Setup]] = []
    for setup in setups:
        last = made[-1] if made else []
        if last and last[0].variant == setup.variant and _memory([*last, setup]) <= free_bytes:
            last.append(setup)
        else:
            made.append([setup])
    return made


def rehearsals(planned: Sequence[Sequence[Setup]], free_bytes: int) -> list[Setup]:
    """Copies of later engines with one layer, which compile their kernels beside the first wave.

    So do copies of its own 4-bit back ends, while those engines are still in torch.compile.
    """
    first, *later = planned
    later.insert(0, [setup for setup in first if setup.is_gpt_oss and setup.side == STOCK])
    # DeepGEMM compiles longest, and its engine falls back on Triton's kernels too.
    waiting = sorted((s for wave in later for s in wave), key=lambda s: s.backend != "deep_gemm")
    chosen: list[Setup] = []
    for setup in (replace(setup, is_rehearsal=True) for setup in waiting):
        if _memory([*first, *chosen, setup]) <= free_bytes:
            chosen.append(setup)
    return chosen


def _memory(setups: Sequence[Setup]) -> int:
    return sum(setup.memory for setup in setups)
