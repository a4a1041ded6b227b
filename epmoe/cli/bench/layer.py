"""The stage `layer`. The contenders take turns, as the largest cells have memory for only one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from epmoe import Exchange, MoEConfig, window_bytes
from epmoe.cli.bench.cells import MEMORY_TOKENS, Cell
from epmoe.cli.bench.chain_experts import ChainExperts, Share, chain_settings
from epmoe.cli.bench.chains import Chain
from epmoe.cli.bench.contest import OURS, Contest
from epmoe.cli.bench.entrant import Entrant, check, check_and_time
from epmoe.cli.bench.flashinfer import build_library
from epmoe.cli.bench.flashinfer_layers import Maker, compile_cutlass_moe, makers
from epmoe.cli.bench.layer_problem import LayerProblem, local_experts
from epmoe.cli.bench.mega_moe import MEGA_MOE, compile_mega_moe, mega_moe_entrant
from epmoe.cli.bench.memory import allocations
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.timing import Timing
from epmoe.cli.bench.weights import Weights

OURS_STAGED = "epmoe_staged"
_SEARCH_SAMPLES = 3
Settings = Mapping[str, Callable[[], ChainExperts]]


def measure_layer(cell: Cell, contest: Contest, seed: int, **options: Any) -> None:
    """`options` go to `Exchange`."""
    team = contest.team
    make = partial(LayerProblem, cell.model, cell.tokens, team, seed, cell.is_fp8)
    if (problem := contest.attempt(OURS, make)) is None:
        return
    contest.outcome.work = problem.work
    contest.outcome.facts["crossing_bytes"] = problem.crossing_bytes
    share = Share(cell.model, cell.tokens, team, problem.local)
    for name, layer_options in ((OURS, {}), (OURS_STAGED, {"fused": False})):
        torch.cuda.empty_cache()
        contest.attempt(name, partial(_time_ours, name, problem, contest, options, layer_options))
    if cell.is_fp8:
        torch.cuda.empty_cache()
        contest.attempt(MEGA_MOE, partial(_time_mega_moe, problem, share, contest))
    else:
        for name, settings in chain_settings(share).items():
            torch.cuda.empty_cache()
            _time_chain(name, settings, problem, contest)
    if team.size == 1:
        for name, label, maker in makers(cell.is_fp8):
            torch.cuda.empty_cache()
            contest.attempt(name, partial(_time_flashinfer, name, maker, problem, contest), label)


def _compares_memory(problem: LayerProblem) -> bool:
    """Among ranks it costs epmoe a second exchange, so only the cells with a limit do."""
    return problem.team.on_gpu and (problem.team.size == 1 or problem.tokens >= MEMORY_TOKENS)


def _enter(
    contest: Contest,
    problem: LayerProblem,
    name: str,
    measured: tuple[Timing, int],
    setting: str | None = None,
) -> None:
    timing, memory = measured
    contest.enter(name, timing, setting)
    if not _compares_memory(problem) or contest.outcome.timings[name] is not timing:
        return
    if name in (OURS, OURS_STAGED):
        contest.outcome.facts["memory_bytes" if name == OURS else "staged_memory_bytes"] = memory
    else:
        contest.outcome.facts.setdefault("peers_memory_bytes", {})[name] = memory


@contextmanager
def _ours(
    problem: LayerProblem, config: MoEConfig, options: dict[str, Any], layer_options: dict[str, Any]
) -> Iterator[tuple[Entrant, str]]:
    """epmoe's layer on a new exchange, and its setting."""
    team = problem.team
    with allocations(team) as opening:
        exchange = Exchange(config, device=team.device, **options)
    with exchange:
        with allocations(team) as building:
            layers = problem.layers(exchange, **layer_options)
        # A world of one opens no window unless told to; its calls allocate their own scratch.
        alone = team.size == 1 and options.get("transport", "auto") == "auto"
        has_window = not alone and exchange.transport != "collective"
        window = window_bytes(config, team.size) * has_window
        # PyTorch's allocator has counted a window that came from it.
        counted = exchange.transport != "nvshmem" and opening.kept >= window
        held = opening.kept + building.kept + (0 if counted else window)
        setting = f"{'fused' if layers[0].fused else 'staged'}, {exchange.transport}"
        yield Entrant(problem.call(layers), held, check=exchange.check), setting


def _time_ours(
    name: str,
    problem: LayerProblem,
    contest: Contest,
    options: dict[str, Any],
    layer_options: dict[str, Any],
) -> None:
    with _ours(problem, problem.config, options, layer_options) as (entrant, setting):
        timing, memory = check_and_time(entrant, problem, contest.samples)
    # The peers' memory is that for T tokens, so epmoe's must not be that for a server's 8192.
    exact = replace(problem.config, max_tokens=problem.tokens)
    if problem.team.size > 1 and _compares_memory(problem) and exact != problem.config:
        del entrant
        torch.cuda.empty_cache()
        with _ours(problem, exact, options, layer_options) as (entrant, _):
            memory = check(entrant, problem)
    _enter(contest, problem, name, (timing, memory), setting)


def _time_mega_moe(problem: LayerProblem, share: Share, contest: Contest) -> None:
    with ExitStack() as cleanup:
        entrant = mega_moe_entrant(problem, share, cleanup)
        _enter(contest, problem, MEGA_MOE, check_and_time(entrant, problem, contest.samples))


def _time_flashinfer(name: str, make: Maker, problem: LayerProblem, contest: Contest) -> None:
    with ExitStack() as cleanup:
        entrant, solved, setting = make(problem, cleanup)
        _enter(contest, problem, name, check_and_time(entrant, solved, contest.samples), setting)


def _time_chain(name: str, settings: Settings, problem: LayerProblem, contest: Contest) -> None:
    """A few samples of each setting choose the one that is timed in full."""
    with ExitStack() as cleanup:

        def open_chain() -> Chain:
            with suppress(torch.OutOfMemoryError):
                next(iter(settings.values()))()  # if it is missing, say so before the search
            return Chain(problem, cleanup)

        if (chain := contest.attempt(name, open_chain)) is None:
            return

        def attempt(setting: str, samples: int) -> tuple[Timing, int] | None:
            return contest.attempt(
                name,
                lambda: check_and_time(chain.entrant(settings[setting]()), problem, samples),
                setting,
            )

        times = {s: found[0].median for s in settings if (found := attempt(s, _SEARCH_SAMPLES))}
        for setting in sorted(times, key=times.__getitem__):
            if measured := attempt(setting, contest.samples):
                both = "; ".join(filter(None, (setting, chain.setting)))
                _enter(contest, problem, name, measured, both)
                return


def compile_peers(cells: Sequence[Cell], team: Team) -> None:
    """The ranks divide the kernels among them, and find each other's in the disk caches."""

    def warm_up(share: Share, make: Callable[[], ChainExperts]) -> None:
        make().warm_up(Weights.empty(share.model, len(share.local), team.device, fp8=False))

    slow: list[Callable[[], None]] = []
    quick: list[Callable[[], None]] = []
    for cell in cells:
        share = Share(cell.model, cell.tokens, team, local_experts(cell.model, team))
        if cell.is_fp8:
            slow.insert(0, partial(compile_mega_moe, share))
            slow += [partial(compile_cutlass_moe, share)] * (team.size == 1)
            continue
        for name, settings in chain_settings(share).items():
            # Dependent launch is no part of a kernel.
            distinct = [make for setting, make in settings.items() if "pdl=True" not in setting]
            tasks = slow if name == "deep_gemm" else quick
            tasks += [partial(warm_up, share, make) for make in distinct]
    own: list[Callable[[], Any]] = slow + quick
    if team.size > 1:  # FlashInfer's build takes as long as a rank's share of the rest
        builds = [partial(build_library, team)] * bool(quick)
        own = [*own[team.index - 1 :: team.size - 1]] if team.index else [*builds]
    for task in own:
        with suppress(Exception):
            task()
        torch.cuda.empty_cache()
