"""What each rank of `epmoe run` does."""

import torch
from torch import Tensor

from epmoe.exchange import Exchange
from epmoe.experiments.folder import RunFolder
from epmoe.experiments.ranks import Rank
from epmoe.experiments.run import checks, summary
from epmoe.experiments.run.checks import Finding
from epmoe.experiments.run.plan import Plan
from epmoe.experiments.run.timing import can_capture, time_stages
from epmoe.experiments.run.workload import Workload
from epmoe.layer import MoELayer


def run_rank(rank: Rank, plan: Plan, folder: RunFolder) -> int:
    settings = plan.settings
    work = Workload(plan, rank.device)
    x = work.tokens[rank.index].clone()
    with Exchange(
        plan.config, device=rank.device, transport=settings.transport, timeout=settings.timeout
    ) as exchange:
        setup = summary.describe_setup(rank, plan, exchange.transport)
        rank.print(summary.setup_text(setup, plan))
        layer = work.layer(exchange)
        findings, rows = _check(rank, work, layer, x)
        exchange.check()
        outcome = summary.describe_outcome(rank.gather(findings), rank.gather(rows))
        if outcome["passed"]:
            outcome["graph"] = can_capture(layer)
            outcome["stages_us"] = time_stages(rank, layer, x, plan.repeats)
            exchange.check()
    if rank.index == 0:
        folder.record(setup | outcome)
        print(summary.outcome_text(outcome, plan, folder), flush=True)
    return 0 if outcome["passed"] else 1


def _check(rank: Rank, work: Workload, layer: MoELayer, x: Tensor) -> tuple[list[Finding], int]:
    """The findings, and the rows that this rank received."""
    logits = layer.router._logits(x, batch_invariant=False)
    weights, ids = layer.router(x, work.model.top_k)
    findings = [checks.check_logits(work, x, logits)]
    findings += checks.check_route(work, logits, weights, ids)
    exchanged, rows = _check_exchange(rank, work, layer.exchange, x, ids, weights)
    findings += exchanged
    _release_memory(rank)
    out = layer(x)
    _release_memory(rank)
    findings.append(checks.check_layer(work, x, ids, weights, out))
    if can_capture(layer):
        findings.append(checks.compare_bits("graph replay", _replay(rank, layer, x), out))
    return findings, rows


def _check_exchange(
    rank: Rank, work: Workload, exchange: Exchange, x: Tensor, ids: Tensor, weights: Tensor
) -> tuple[list[Finding], int]:
    all_ids = [torch.from_numpy(part).to(x.device) for part in rank.gather(ids.cpu().numpy())]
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
    with torch.cuda.graph(graph):
        out = layer(tokens)
    graph.replay()
    tokens.copy_(x)
    out.fill_(torch.nan)
    graph.replay()
    rank.synchronize()
    return out.clone()
