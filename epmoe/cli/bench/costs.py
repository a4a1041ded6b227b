"""The stages `host`, `host_layer`, `compile` and `growth`, which have limits instead of peers."""

import time
from typing import Any

import torch

from epmoe import Exchange, expert_ffn, reference, route, window_bytes
from epmoe.cli.bench.cells import GROWTH, Cell
from epmoe.cli.bench.checking import poisoned_allocations, require_close_rows
from epmoe.cli.bench.contest import OURS, Contest
from epmoe.cli.bench.exchange import Ours
from epmoe.cli.bench.layer_problem import LayerProblem
from epmoe.cli.bench.memory import allocations
from epmoe.cli.bench.round_trip import ExchangeProblem, config_for
from epmoe.cli.bench.routing import PROBLEMS
from epmoe.cli.bench.timing import Timing, time_call

_EAGER_ROUNDS = 20  # too few to fill the launch queue, so the host never waits for the GPU
_DECODE_TOKENS = 8


def measure_host(cell: Cell, contest: Contest, seed: int, **options: Any) -> None:
    """The host's time for an eager dispatch and combine, with the default settings."""
    team = contest.team
    problem = ExchangeProblem(cell.model, cell.tokens, team, seed)
    batch, rounds, samples = problem.batches[0], _EAGER_ROUNDS if team.on_gpu else 2, []
    with Ours(problem, "expert", "exact", **options) as trip:
        problem.verify(trip)
        exchange = trip.exchange
        for _ in range(contest.samples):
            team.barrier()
            start = time.perf_counter()
            for _ in range(rounds):
                got = exchange.dispatch(batch.x, batch.ids, batch.weights)
                exchange.combine(got.expand_x, got)
            samples.append(1e6 * (time.perf_counter() - start) / rounds)
        exchange.check()
        contest.enter(OURS, Timing.of_slowest_rank(samples, team), exchange.transport)


def measure_host_layer(cell: Cell, contest: Contest, seed: int, **options: Any) -> None:
    """The host's time for an eager layer call, with its router and any wait for other hosts."""
    team = contest.team
    problem = LayerProblem(cell.model, cell.tokens, team, seed)
    x, calls, samples = problem.x[0], _EAGER_ROUNDS if team.on_gpu else 2, []
    rounds = 1 if cell.variant == "rounds" else None
    with Exchange(problem.config, device=team.device, **options) as exchange:
        layer = problem.layers(exchange)[0]
        team.barrier()
        with poisoned_allocations():
            out = layer(x, rounds=rounds)
        team.barrier()
        problem.verify(out)
        for _ in range(contest.samples):
            team.barrier()
            layer(x, rounds=rounds)  # ranks leave a barrier apart, which is no cost of the layer
            start = time.perf_counter()
            for _ in range(calls):
                out = layer(x, rounds=rounds)
            samples.append(1e6 * (time.perf_counter() - start) / calls)
        exchange.check()
        problem.verify(out)
        setting = f"{'fused' if layer.fused else 'staged'}, {exchange.transport}"
        contest.enter(OURS, Timing.of_slowest_rank(samples, team), setting)


def measure_start(cell: Cell, contest: Contest, seed: int) -> None:
    """A new process's first layers, a decode batch and a full one, on a world of one.

    The process has imported epmoe and opened its device; everything else counts.
    """
    team, model = contest.team, cell.model
    generator = team.generator(seed)

    def random(*shape: int, deviation: float = 1.0) -> torch.Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16, device=team.device)
        return values.normal_(0, deviation, generator=generator)

    experts, hidden, intermediate = model.num_experts, model.hidden, model.intermediate
    x, logits = random(cell.tokens, hidden), random(cell.tokens, experts)
    gate_up = random(experts, 2 * intermediate, hidden, deviation=hidden**-0.5)
    down = random(experts, hidden, intermediate, deviation=intermediate**-0.5)
    team.synchronize()
    start = time.perf_counter()
    for tokens in (cell.tokens, _DECODE_TOKENS):
        with Exchange(config_for(model, tokens), device=team.device) as exchange:
            weights, ids = route(logits[:tokens], model.top_k)
            got = exchange.dispatch(x[:tokens], ids, weights)
            y = expert_ffn(got.expand_x, got.expert_token_nums, gate_up, down)
            out = exchange.combine(y, got)
            exchange.check()
    elapsed = 1e6 * (time.perf_counter() - start)
    require_close_rows(out, reference.layer(x[:tokens], ids, weights, gate_up, down), 0.015)
    contest.enter(OURS, Timing(elapsed, elapsed, elapsed))


def _time_and_memory(
    cell: Cell, tokens: int, contest: Contest, seed: int, options: dict[str, Any]
) -> tuple[Timing, int]:
    team = contest.team
    if cell.variant in PROBLEMS:
        problem = PROBLEMS[cell.variant](cell.model, tokens, team, seed)
        call = problem.ours()
        with allocations(team) as usage:
            outputs = call(0)
        problem.verify(outputs)
        return time_call(call, problem.rotation, team, contest.samples), usage.peak
    exchanged = ExchangeProblem(cell.model, tokens, team, seed)
    with Ours(exchanged, "expert", "exact", **options) as trip:
        with allocations(team) as usage:
            exchanged.round(trip, 0)
        exchanged.verify(trip)
        window = window_bytes(trip.exchange.config, team.size)
        return exchanged.time(trip, contest.samples), usage.peak + window


def measure_growth(cell: Cell, contest: Contest, seed: int, **options: Any) -> None:
    sizes = (cell.tokens // GROWTH, cell.tokens)
    (base, base_bytes), (timing, peak_bytes) = (
        _time_and_memory(cell, tokens, contest, seed, options) for tokens in sizes
    )
    contest.enter(OURS, timing)
    facts = contest.outcome.facts
    facts |= {"base_tokens": sizes[0], "base_us": base.median}
    facts["time_growth"] = timing.median / base.median
    if contest.team.on_gpu:
        facts |= {"memory_bytes": peak_bytes, "memory_growth": peak_bytes / base_bytes}
