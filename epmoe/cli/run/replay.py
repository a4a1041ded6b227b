"""What each rank does in a whole-model study: check and time every layer under each placement."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor

from epmoe import reference
from epmoe.cli.progress import progress_bar
from epmoe.cli.ranks import Rank
from epmoe.cli.run import checks
from epmoe.cli.run.checks import Finding
from epmoe.cli.run.plan import Plan
from epmoe.cli.run.study import Study
from epmoe.cli.run.timing import can_capture, layer_timer
from epmoe.cli.run.workload import Workload

_CHECKED_TOKENS = 1024  # at a time: the reference widens each expert once for all of them


@dataclass
class _Replayed:
    """What one rank saw of one layer under one placement."""

    findings: list[Finding] = field(default_factory=list)
    received: list[int] = field(default_factory=list)  # rows, in each step
    times: list[float] = field(default_factory=list)  # microseconds, of each step


def replay_layers(
    rank: Rank, plan: Plan, study: Study, work: Workload, show_progress: bool
) -> tuple[list[Finding], dict[str, Any]]:
    """The worst finding of each check, and the record's fields. A mismatch ends the replay."""
    findings: list[Finding] = []
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in study.placements}
    # The placements take turns, so that a machine whose speed drifts favours none.
    cases = list(product(enumerate(study.layers), study.placements))
    with progress_bar(len(cases), "layer", shown=show_progress and rank.index == 0) as bar:
        for (index, number), name in cases:
            placed, steps = work.placed(study.placements[name][index]), study.steps(index)
            own = _replay(rank, plan, placed, steps.to(rank.device))
            findings = checks.worst([*findings, *own.findings])
            everyone = rank.gather(own)
            if not all(finding.passed for other in everyone for finding in other.findings):
                return findings, {"mismatch_in": {"layer": number, "placement": name}}
            sent = rank.gather(_sent(rank, study, placed, steps))
            results[name].append(_describe(placed, everyone, sent))
            bar.update()
    whole_model = {
        "layers": study.layers,
        "planned_tokens": study.planned_tokens,
        "measured_tokens": study.measured_tokens,
        "steps": len(study.order),
    }
    return findings, {"whole_model": whole_model | results}


def _replay(rank: Rank, plan: Plan, work: Workload, steps: Tensor) -> _Replayed:
    """`steps` is `[steps, ranks, tokens, K]`."""
    x, own_steps, result = work.tokens[rank.index].clone(), steps[:, rank.index], _Replayed()
    with work.open_layer() as layer:
        script, outs = layer.router.script, []
        weights, _ = layer.router(x, work.model.top_k)
        rank.barrier()  # building the layer must not count as silence
        for step in steps:
            found, rows = checks.check_exchange(rank, work, layer.exchange, x, list(step), weights)
            result.findings += found
            result.received.append(rows)
            script.copy_(step[rank.index])
            rank.barrier()
            outs.append(layer(x))
        checks.release_memory(rank)
        result.findings += _check_outputs(work, x, own_steps, weights, outs)
        checks.release_memory(rank)

        measure = layer_timer(rank, layer, x)
        for ids, expected in zip(own_steps, outs, strict=True):
            script.copy_(ids)
            rank.barrier()
            times = []
            for _ in range(plan.repeats):
                microseconds, out = measure()
                times.append(microseconds)
            result.times.append(statistics.median(times))
            if can_capture(layer):
                result.findings.append(checks.compare_bits("graph replay", out, expected))
    result.findings = checks.worst(result.findings)
    return result


def _check_outputs(
    work: Workload, x: Tensor, steps: Tensor, weights: Tensor, outs: list[Tensor]
) -> Iterator[Finding]:
    stride = max(1, _CHECKED_TOKENS // len(x))
    for first in range(0, len(steps), stride):
        ids, out = steps[first : first + stride], torch.cat(outs[first : first + stride])
        rows, shares = x.repeat(len(ids), 1), weights.repeat(len(ids), 1)
        yield checks.check_layer(work, rows, ids.flatten(0, 1), shares, out)


def _sent(rank: Rank, study: Study, work: Workload, steps: Tensor) -> list[int]:
    """The pairs that this rank sends to each, without the tokens that only fill the last step."""
    sent = torch.zeros(rank.world_size, dtype=torch.int64)
    for ids, places in zip(steps[:, rank.index], study.order[:, rank.index], strict=True):
        first_time = places < study.measured_tokens
        _, ranks = reference.destinations(work.config, len(sent), rank.index, ids, first_time)
        sent += ranks[ranks >= 0].bincount(minlength=len(sent))
    return sent.tolist()


def _describe(work: Workload, everyone: list[_Replayed], sent: list[list[int]]) -> dict[str, Any]:
    received = torch.tensor([own.received for own in everyone], dtype=torch.float64)
    times = torch.tensor([own.times for own in everyone], dtype=torch.float64)
    return {
        "placement": work.config.placement,
        "rows_per_rank": torch.tensor(sent).sum(0).tolist(),
        "step_imbalance": float(received.amax(0).mean() / received.mean()),
        "layer_us": float(times.amax(0).mean()),
    }
