"""What each rank of `epmoe run` does."""

import torch
from torch import Tensor

from epmoe import ConfigError, MoELayer, Router
from epmoe.cli.folder import RunFolder
from epmoe.cli.ranks import Rank
from epmoe.cli.run import checks, summary
from epmoe.cli.run.checks import Finding
from epmoe.cli.run.load import describe_load
from epmoe.cli.run.plan import NO_WAITS, Plan
from epmoe.cli.run.replay import replay_layers
from epmoe.cli.run.summary import Record
from epmoe.cli.run.timing import can_capture, straggler, time_stages, time_waits
from epmoe.cli.run.workload import Workload
from epmoe.routing import project


def run_rank(rank: Rank, plan: Plan, folder: RunFolder, quiet: bool = False) -> int:
    work = Workload(plan, rank.device)
    record, findings, times = _run_layer(rank, plan, work, quiet)
    if times and plan.study:
        found, replayed = replay_layers(rank, plan, plan.study, work, not quiet)
        findings = checks.worst([*findings, *found])
        record |= replayed
    record |= summary.describe_checks(rank.gather(findings))
    if record["passed"]:
        record |= times
    if rank.index == 0:
        folder.record(record)
        if not quiet:
            print(summary.outcome_text(record, plan, folder), flush=True)
    return 0 if record["passed"] else 1


def _run_layer(
    rank: Rank, plan: Plan, work: Workload, quiet: bool
) -> tuple[Record, list[Finding], Record]:
    """The set-up and load, this rank's findings, and the times: none after a mismatch."""
    settings = plan.settings
    x = work.tokens[rank.index].clone()
    times: Record = {}
    with work.open_layer() as layer:
        exchange = layer.exchange
        if settings.profile and exchange.transport == "collective":
            raise ConfigError(NO_WAITS)
        record = summary.describe_setup(rank, plan, exchange.transport, layer.fused)
        if not quiet:
            rank.print(summary.setup_text(record, plan))
        findings, rows, all_ids = _check(rank, work, layer, x)
        exchange.check()
        record["rows_per_rank"] = rank.gather(rows)
        if all(rank.gather(all(finding.passed for finding in findings))):
            times["graph"] = can_capture(layer)
            times["stages_us"] = time_stages(rank, layer, x, plan.repeats, not quiet)
            if settings.profile:
                times["wait_us"] = time_waits(rank, layer, x, plan.repeats)
                times["straggler"] = straggler(times["wait_us"], times["stages_us"]["whole layer"])
    if rank.index == 0:
        record |= describe_load(plan, all_ids)
    return record, findings, times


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
    exchanged, rows = checks.check_exchange(rank, work, layer.exchange, x, all_ids, weights)
    findings += exchanged
    checks.release_memory(rank)
    out = layer(x)
    checks.release_memory(rank)
    findings.append(checks.check_layer(work, x, ids, weights, out))
    if can_capture(layer):
        findings.append(checks.compare_bits("graph replay", _replay(rank, layer, x), out))
    return findings, rows, all_ids


def _replay(rank: Rank, layer: MoELayer, x: Tensor) -> Tensor:
    """The layer on x, from a graph that was captured, and first run, with other routing."""
    checks.release_memory(rank)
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
