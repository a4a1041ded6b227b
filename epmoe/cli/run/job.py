"""What each rank of `epmoe run` does."""

import torch
from torch import Tensor

from epmoe import ConfigError, Exchange, MoELayer, Router
from epmoe.cli.folder import RunFolder
from epmoe.cli.ranks import Rank
from epmoe.cli.run import checks, summary
from epmoe.cli.run.checks import Finding
from epmoe.cli.run.load import describe_load
from epmoe.cli.run.plan import NO_WAITS, Plan
from epmoe.cli.run.timing import can_capture, straggler, time_stages, time_waits
from epmoe.cli.run.workload import Workload
from epmoe.routing import project


def run_rank(rank: Rank, plan: Plan, folder: RunFolder, quiet: bool = False) -> int:
    settings = plan.settings
    work = Workload(plan, rank.device)
    x = work.tokens[rank.index].clone()
    with Exchange(
        plan.config,
        device=rank.device,
        transport=settings.transport,
        timeout=settings.timeout,
        profile=settings.profile,
    ) as exchange:
        if settings.profile and exchange.transport == "collective":
            raise ConfigError(NO_WAITS)
        layer = work.layer(exchange)
        setup = summary.describe_setup(rank, plan, exchange.transport, layer.fused)
        if not quiet:
            rank.print(summary.setup_text(setup, plan))
        findings, rows, all_ids = _check(rank, work, layer, x)
        exchange.check()
        outcome = summary.describe_outcome(rank.gather(findings), rank.gather(rows))
        if outcome["passed"]:
            outcome["graph"] = can_capture(layer)
            outcome["stages_us"] = time_stages(rank, layer, x, plan.repeats, not quiet)
            if settings.profile:
                outcome["wait_us"] = time_waits(rank, layer, x, plan.repeats)
                outcome["straggler"] = straggler(
                    outcome["wait_us"], outcome["stages_us"]["whole layer"]
                )
            exchange.check()
    if rank.index == 0:
        outcome |= describe_load(plan, all_ids)
        folder.record(setup | outcome)
        if not quiet:
            print(summary.outcome_text(outcome, plan, folder), flush=True)
    return 0 if outcome["passed"] else 1


def _check(
    rank: Rank, work: Workload, layer: MoELayer, x: Tensor
) -> tuple[list[Finding], int, list[Tensor]]:
    """The findings, the rows that this rank received, and every rank's ids."""
    # A router keeps its logits to itself. Its GEMM gives them again, to the bit.
    logits = project(x, layer.router.weight, batch_invariant=False)
    if work.logit_bias is not None:
        logits += work.logit_bias
    findings = [checks.check_logits(work, x, logits)]
    findings += checks.check_route(work, logits, *Router.forward(layer.router, x, work.model.top_k))
    weights, ids = layer.router(x, work.model.top_k)
    all_ids = [torch.from_numpy(part).to(x.device) for part in rank.gather(ids.cpu().numpy())]
    exchanged, rows = _check_exchange(rank, work, layer.exchange, x, all_ids, weights)
    findings += exchanged
    _release_memory(rank)
    out = layer(x)
    _release_memory(rank)
    findings.append(checks.check_layer(work, x, ids, weights, out))
    if can_capture(layer):
        findings.append(checks.compare_bits("graph replay", _replay(rank, layer, x), out))
    return findings, rows, all_ids


def _check_exchange(
    rank: Rank,
    work: Workload,
    exchange: Exchange,
    x: Tensor,
    all_ids: list[Tensor],
    weights: Tensor,
) -> tuple[list[Finding], int]:
    ids = all_ids[rank.index]
    got = exchange.dispatch(x, ids, weights)
    findings = checks.check_dispatch(work, rank.index, all_ids, got)
    rows = int(got.recv_count)

    y = got.expand_x if got.scales is None else torch.empty_like(got.expand_x, dtype=x.dtype)
    held = torch.tensor(exchange.local_experts, dtype=torch.int64, device=x.device)
    checks.marked_rows(work, rank.index, all_ids, y, held)
    rank.barrier()  # the reference's time must not count as silence
    out = exchange.combine(y, got, out=torch.full_like(x, torch.nan))
    return [*findings, checks.check_combine(work, rank.index, ids, weights, out)], rows


def _release_memory(rank: Rank) -> None:
    """Ranks that share a GPU cannot use what another's allocator keeps."""
    torch.cuda.empty_cache()
    rank.barrier()


def _replay(rank: Rank, layer: MoELayer, x: Tensor) -> Tensor:
    """The layer on x, from a graph that was captured, and first run, with other routing."""
    _release_memory(rank)
    tokens, graph = -x, torch.cuda.CUDAGraph()
    script, experts = getattr(layer.router, "script", None), layer.exchange.config.num_experts
    if script is not None:
        script.add_(1).remainder_(experts)
    with torch.cuda.graph(graph):
        out = layer(tokens)
    graph.replay()
    tokens.copy_(x)
    if script is not None:
        script.sub_(1).remainder_(experts)
    out.fill_(torch.nan)
    graph.replay()
    rank.synchronize()
    return out.clone()
