"""FlashInfer's one-sided all-to-all, with the payload of its combine in the workspace."""

import functools
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from epmoe.cli.bench.contest import Unavailable, import_peer
from epmoe.cli.bench.round_trip import Batch, ByRank, ExchangeProblem, RoundTrip
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.workspace import map_workspace

_DEFAULT_THREADS = 256
_DISPATCH_THREADS = (32, 64, 128, 256, 512, 640)
_COMBINE_THREADS = (64, 128, 256, 512, 1024)
_TUNING_SAMPLES = 3
_tuned: dict[tuple[int, ...], tuple[int, int]] = {}  # the stages share a shape's search


@functools.cache
def build_library(team: Team) -> Path:
    modules = import_peer("flashinfer.jit.comm", team)
    if not hasattr(modules, "gen_moe_alltoall_module"):
        raise Unavailable("not installed: flashinfer 0.6.12, whose all-to-all 0.7.8 has replaced")
    spec = modules.gen_moe_alltoall_module()
    if not spec.is_aot:
        spec.build(verbose=False)
    return Path(spec.get_library_path())


@functools.cache
def _copy_for(threads: int, library: Path) -> Any:
    """The library reads its block sizes from the environment once, so each size needs a copy."""
    import tvm_ffi

    with tempfile.TemporaryDirectory(prefix="epmoe-") as folder:
        return tvm_ffi.load_module(str(shutil.copy(library, Path(folder, f"a2a_{threads}.so"))))


class FlashInfer(RoundTrip):
    """With `mark_unused`, an unused row's ids are set to an expert of another rank."""

    def __init__(
        self,
        problem: ExchangeProblem,
        threads: tuple[int, int] = (_DEFAULT_THREADS, _DEFAULT_THREADS),
        mark_unused: bool = False,
    ) -> None:
        self._problem, self._mark_unused = problem, mark_unused
        self._library = build_library(problem.team)
        self.set_threads(threads)

    def set_threads(self, threads: tuple[int, int]) -> None:
        """The block sizes of dispatch and of combine."""
        self.threads = threads
        self._dispatcher, self._combiner = (_copy_for(size, self._library) for size in threads)
        for operation, size in zip(("DISPATCH", "COMBINE"), threads, strict=True):
            os.environ[f"TLLM_MOE_A2A_{operation}_BLOCK_SIZE"] = str(size)

    @property
    def setting(self) -> str:
        return "threads: dispatch {}, combine {}".format(*self.threads)

    def workspace_bytes(self, tokens: int) -> int:
        ranks, model = self._problem.team.size, self._problem.model
        payloads = ranks * tokens * (4 * model.hidden + 8 * model.top_k) + 256
        return int(self._dispatcher.moe_a2a_get_aux_data_size(ranks, tokens)) + payloads

    def __enter__(self) -> Self:
        problem, team = self._problem, self._problem.team
        # Whatever the capacity, a round is told its real size, which packs its rows.
        self._place = (problem.tokens, team.index, team.size, problem.model.top_k)
        with ExitStack() as cleanup:
            self._workspace = map_workspace(self.workspace_bytes(problem.capacity), team, cleanup)
            self._about = self._dispatcher.moe_a2a_initialize(
                self._workspace, team.index, team.size, problem.capacity
            )
            team.barrier()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.close()

    def dispatch(self, batch: Batch) -> ByRank:
        problem, workspace = self._problem, self._workspace
        team, experts = problem.team, problem.model.num_experts
        payloads = [batch.x, batch.ids, batch.weights]
        starts, sizes, self._y_offset = self._dispatcher.moe_a2a_dispatch(
            batch.ids, payloads, workspace, self._about, *self._place, experts
        )
        x, ids, weights = (
            workspace.view(-1)[start : start + size].view(like.dtype).view(team.size, *like.shape)
            for like, start, size in zip(payloads, starts, sizes, strict=True)
        )
        y = workspace[team.index, self._y_offset : self._y_offset + x.nbytes]
        self._y = y.view(torch.bfloat16).view_as(x)
        if self._mark_unused:
            elsewhere = (problem.local_experts[-1] + 1) % experts
            self._dispatcher.moe_a2a_sanitize_expert_ids(
                ids, workspace, self._about, team.index, elsewhere
            )
        return ByRank(*(rows.flatten(0, 1) for rows in (x, ids, weights, self._y)))

    def combine(self) -> Tensor:
        where = (self._workspace, self._about, *self._place, self._y_offset)
        return self._combiner.moe_a2a_combine(self._y, self._problem.tokens, *where, True)


def tuned_threads(problem: ExchangeProblem) -> tuple[int, int]:
    model = problem.model
    shape = (model.num_experts, model.top_k, model.hidden, problem.tokens)
    if shape not in _tuned:
        _tuned[shape] = _best_threads(problem)
    return _tuned[shape]


def _best_threads(problem: ExchangeProblem) -> tuple[int, int]:
    """The fastest block size for dispatch, and then for combine."""
    with FlashInfer(problem) as trip:

        @functools.cache
        def time(threads: tuple[int, int]) -> float:
            trip.set_threads(threads)
            return problem.time(trip, _TUNING_SAMPLES).median

        # Above top-8, its dispatch has too many registers for the largest blocks.
        sizes = _DISPATCH_THREADS if problem.model.top_k <= 8 else _DISPATCH_THREADS[:-2]
        best = min(((size, _DEFAULT_THREADS) for size in sizes), key=time)
        return min(((best[0], size) for size in _COMBINE_THREADS), key=time)
