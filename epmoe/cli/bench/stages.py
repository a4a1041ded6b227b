"""What a process does for a cell: compile ahead of its turn, and then measure."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from epmoe import Exchange
from epmoe.cli.bench import costs
from epmoe.cli.bench.cells import EXCHANGE_STAGES, FFN_STAGES, GROWTH, Cell, server_capacity
from epmoe.cli.bench.contest import OURS, Contest, import_peer
from epmoe.cli.bench.exchange import measure_exchange
from epmoe.cli.bench.ffn import DEEP_GEMM, FfnProblem, measure_ffn
from epmoe.cli.bench.ffn_fp8 import Fp8FfnProblem, measure_ffn_fp8
from epmoe.cli.bench.ffn_w4 import W4FfnProblem, measure_ffn_w4
from epmoe.cli.bench.flashinfer import build_library
from epmoe.cli.bench.humming import HUMMING
from epmoe.cli.bench.layer import compile_peers, measure_layer
from epmoe.cli.bench.link import measure_link
from epmoe.cli.bench.round_trip import ExchangeProblem, config_for
from epmoe.cli.bench.routing import PROBLEMS, measure_routing, vllm_operators
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.vllm_triton import VLLM_KERNEL
from epmoe.cli.settings import Common

_COMBINES = {
    "exchange_rank": ["reduced"],
    "exchange_expert": ["reduced", "exact"],
    "host": ["exact"],
    "growth": ["exact"],
}
_COSTS = {
    "host": costs.measure_host,
    "host_layer": costs.measure_host_layer,
    "growth": costs.measure_growth,
}


def is_exchange(cell: Cell) -> bool:
    return cell.stage in _COMBINES and cell.variant not in PROBLEMS


def _exchange_options(settings: Common) -> dict[str, Any]:
    return {"transport": settings.transport, "timeout": settings.timeout}


def _token_counts(cell: Cell) -> list[int]:
    return [cell.tokens // GROWTH, cell.tokens] if cell.stage == "growth" else [cell.tokens]


def _capacity(cell: Cell, tokens: int, team: Team) -> int:
    return server_capacity(tokens, team.on_gpu) if cell.stage in EXCHANGE_STAGES else tokens


def measure(cell: Cell, contest: Contest, settings: Common) -> None:
    model, seed, options = cell.model, settings.seed, _exchange_options(settings)
    if cell.stage in PROBLEMS:
        measure_routing(cell.stage, model, cell.tokens, contest, seed)
    elif cell.stage == "ffn":
        measure_ffn(model, cell.tokens, cell.ranks, contest, seed)
    elif cell.stage == "ffn_fp8":
        measure_ffn_fp8(model, cell.tokens, cell.ranks, contest, seed)
    elif cell.stage == "ffn_w4":
        measure_ffn_w4(model, cell.tokens, cell.ranks, str(cell.variant), contest, seed)
    elif cell.stage == "layer":
        measure_layer(cell, contest, seed, **options)
    elif cell.stage == "layer_link":
        measure_link(cell, contest, seed)
    elif cell.stage.startswith("exchange_"):
        capacity = _capacity(cell, cell.tokens, contest.team)
        problem = ExchangeProblem(model, cell.tokens, contest.team, seed, capacity)
        measure_exchange(problem, cell.stage.removeprefix("exchange_"), contest, **options)
    elif cell.stage == "compile":
        contest.attempt(OURS, partial(costs.measure_start, cell, contest, seed))
    else:
        contest.attempt(OURS, partial(_COSTS[cell.stage], cell, contest, seed, **options))


def compile_ahead(cells: Sequence[Cell], team: Team, settings: Common) -> None:
    """Fill the kernel caches. What fails here fails again, and is reported, when it is measured."""
    quiet = Contest(team)
    with suppress(Exception):
        compile_peers([cell for cell in cells if cell.stage == "layer"], team)
    for cell in cells:
        if cell.stage in FFN_STAGES:
            _compile_ffn(cell, team, settings.seed)
        elif (name := cell.variant or cell.stage) in PROBLEMS:
            for tokens in _token_counts(cell):
                with suppress(Exception):
                    PROBLEMS[name](cell.model, tokens, team).ours()(0)
    configs = dict.fromkeys(
        config_for(cell.model, _capacity(cell, tokens, team), combine)
        for cell in filter(is_exchange, cells)
        for tokens in _token_counts(cell)
        for combine in _COMBINES[cell.stage]
    )
    for config in configs:
        make = partial(Exchange, config, device=team.device, **_exchange_options(settings))
        if exchange := quiet.attempt(OURS, make):
            exchange.close()
    team.synchronize()
    torch.cuda.empty_cache()


def load_peers(cells: Sequence[Cell], team: Team) -> None:
    """Ahead of the job's turn, and as quietly as `compile_ahead`."""
    stages = {cell.stage for cell in cells}
    loads: list[Callable[[], Any]] = []
    if stages & {"route", "group", "exchange_expert", "layer"}:
        loads.append(partial(vllm_operators, team))
    if stages & {"exchange_rank", "exchange_expert"}:
        loads.append(partial(build_library, team))
    if stages & {"ffn", "ffn_fp8", "layer"}:
        loads += [partial(import_peer, module, team) for module in (VLLM_KERNEL, DEEP_GEMM)]
    if "ffn_w4" in stages:
        loads.append(partial(import_peer, f"{HUMMING}.transform", team))
    for load in loads:
        with suppress(Exception):
            load()


def _compile_ffn(cell: Cell, team: Team, seed: int) -> None:
    kind: Callable[..., Any] = Fp8FfnProblem if cell.is_fp8 else FfnProblem
    if cell.stage == "ffn_w4":
        kind = partial(W4FfnProblem, kind=str(cell.variant))
    problem = kind(cell.model, cell.tokens, cell.ranks, team, seed=seed)
    for contender in reversed(problem.contenders()):  # DeepGEMM's take longest
        with suppress(Exception):
            if contender.cached:
                contender.build()(0)
