"""The result of a run: as a record for results.jsonl, and as text."""

import math
import statistics
from typing import Any

from epmoe import window_bytes
from epmoe.cli.folder import RunFolder
from epmoe.cli.progress import say
from epmoe.cli.ranks import Rank
from epmoe.cli.run.checks import Finding
from epmoe.cli.run.plan import Plan
from epmoe.cli.run.study import TITLES
from epmoe.cli.run.timing import STAGES, waited_for
from epmoe.experts import kernel_name

Record = dict[str, Any]


def describe_setup(rank: Rank, plan: Plan, transport: str, fused: bool) -> Record:
    echoed = ("dtype", "weights", "combine", "quantize", "shared_ranks", "tile_order", "seed")
    format = plan.format.for_rows(plan.config.quantize)
    return {
        "model": plan.model.name,
        "experts": plan.model.num_experts,
        "top_k": plan.model.top_k,
        "hidden": plan.model.hidden,
        "intermediate": plan.model.intermediate,
        "ranks": plan.ranks,
        "tokens": plan.config.max_tokens,
        **{key: getattr(plan.settings, key) for key in (*echoed, "placement", "spare_slots")},
        "workload": plan.routes.kind,
        "workload_detail": plan.routes.detail,
        "tokens_per_rank": plan.routes.tokens_per_rank,
        "hardware": rank.hardware,
        "devices": rank.gather(str(rank.device)),
        "shared_gpu": any(rank.gather(rank.shared_gpu)),
        "mps": rank.under_mps,
        "backend": rank.backend,
        "transport": transport,
        "window_bytes": 0 if transport == "collective" else window_bytes(plan.config, plan.ranks),
        "expert_kernel": kernel_name(rank.device, plan.config.dtype, format),
        "fused": fused,
    }


def describe_checks(findings_of_rank: list[list[Finding]]) -> Record:
    checks = {}
    for findings in zip(*findings_of_rank, strict=True):
        error = max(finding.error for finding in findings)
        checks[findings[0].name] = {
            "error": error if math.isfinite(error) else None,
            "limit": findings[0].limit,
            "failed_ranks": [rank for rank, finding in enumerate(findings) if not finding.passed],
        }
    passed = not any(check["failed_ranks"] for check in checks.values())
    return {"checks": checks, "passed": passed}


def _table(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<11}{text}" for label, text in rows)


def setup_text(setup: Record, plan: Plan) -> str:
    model, settings = plan.model, plan.settings
    shape = f"E={model.num_experts} K={model.top_k} H={model.hidden} I={model.intermediate}"
    if model.shared_experts:
        place = f"on {settings.shared_ranks} ranks" if settings.shared_ranks else "local"
        shape += f", {model.shared_experts} shared ({place})"
    rows = [
        ("model", f"{model.name}: {shape}, {settings.dtype}, {settings.tokens} tokens per rank")
    ]
    if model.intermediate != (full := settings.model.intermediate):
        rows.append(("", f"experts shrunk from I={full}; the exchange is full size (shrink=false)"))
    routes = plan.routes
    detail = f"tokens {routes.tokens_per_rank}" if routes.kind == "uneven" else routes.detail
    workload = f"{routes.kind} ({detail})" if detail else routes.kind
    rows.append(("workload", f"{workload}, {settings.placement} placement"))
    if plan.study:
        rows.append(("", f"and then all {len(plan.study.layers)} layers, under three placements"))
    devices = ", ".join(dict.fromkeys(setup["devices"]))
    rows.append(("ranks", f"{plan.ranks} on {setup['hardware']} ({devices}), {setup['backend']}"))
    if setup["shared_gpu"]:
        how = "under MPS" if setup["mps"] else "in turns, with no MPS"
        rows.append(("", f"ranks share a GPU {how}: the times are not those of a multi-GPU node"))
    window = f"window {setup['window_bytes'] / 2**20:.2f} MiB per rank"
    options = [setup["transport"], window if setup["window_bytes"] else "no window"]
    options += [f"{settings.combine} combine"]
    options += [f"{settings.quantize} dispatch"] if settings.quantize else []
    rows += [("transport", ", ".join(options)), ("experts", _kernel_text(setup))]
    return _table(rows)


def _kernel_text(setup: Record) -> str:
    kernel, order = setup["expert_kernel"], setup["tile_order"]
    ignored = " (it ignores tile_order)" if order and kernel == "cpu" else ""
    weights = f"{setup['weights']} weights, " if setup["weights"] else ""
    return f"{weights}{kernel} kernel{ignored}, {'fused' if setup['fused'] else 'staged'} layer"


def _imbalance(load: list[int]) -> float:
    return max(load) * len(load) / max(1, sum(load))


def _straggler_text(outcome: Record) -> str:
    if (rank := outcome["straggler"]) is None:
        return "no straggler"
    return f"rank {rank} is the straggler"


def mismatch_place(record: Record) -> str:
    if not (place := record.get("mismatch_in")):
        return ""
    return f" in layer {place['layer']}, with the placement {place['placement']}"


def _verdict(check: Record) -> str:
    error, limit, failed = check["error"], check["limit"], check["failed_ranks"]
    if not limit:
        detail = f"up to {error} values differ" if failed else "equal to the bit"
    else:
        detail = "not finite" if error is None else f"error {error:.1e}, limit {limit:.1e}"
    return f"MISMATCH on ranks {failed}: {detail}" if failed else detail


def _whole_model_lines(record: Record) -> list[str]:
    study = record["whole_model"]
    lines = [
        f"planned on {study['planned_tokens']} tokens, measured on the next "
        f"{study['measured_tokens']}",
        f"{'placement':<19}{'busiest/mean':>12}{'in one step':>13}{'step time':>18}",
    ]
    for name, title in TITLES.items():
        overall = statistics.fmean(_imbalance(layer["rows_per_rank"]) for layer in study[name])
        in_a_step = statistics.fmean(layer["step_imbalance"] for layer in study[name])
        us = sum(layer["layer_us"] for layer in study[name])
        lines.append(f"{title:<19}{overall:>12.2f}{in_a_step:>13.2f}{us:>15,.1f} us")
    where = f"{'ranks that share one ' if record['shared_gpu'] else ''}{record['hardware']}"
    return [*lines, f"(the sum of {len(study['layers'])} MoE layers' times, measured on {where})"]


def outcome_text(outcome: Record, plan: Plan, folder: RunFolder) -> str:
    def section(label: str, lines: list[str]) -> list[tuple[str, str]]:
        return [("" if index else label, line) for index, line in enumerate(lines)]

    load = outcome["rows_per_rank"]
    other = "linear" if plan.settings.placement == "planned" else "planned"
    rows = [
        ("load", f"rows per rank {load}; the busiest has {_imbalance(load):.2f} times the mean"),
        ("", f"with placement={other} it has {_imbalance(outcome[f'rows_per_rank_{other}']):.2f}"),
    ]
    checks = outcome["checks"].items()
    rows += section("checks", [f"{name:<19}{_verdict(check)}" for name, check in checks])
    if outcome["passed"]:
        times = [f"{stage:<19}{us:>12,.1f} us" for stage, us in outcome["stages_us"].items()]
        how = "in a CUDA graph" if outcome["graph"] else "eager"
        rows += section("time", [*times, f"(median of {plan.repeats}, slowest rank, {how})"])
    if "wait_us" in outcome:
        waits = ", ".join(f"{us:,.1f}" for us in waited_for(outcome["wait_us"]))
        lines = [
            f"us a round that the others wait for each rank: {waits}",
            _straggler_text(outcome),
        ]
        rows += section("waits", lines)
    if "whole_model" in outcome:
        rows += section("all layers", _whole_model_lines(outcome))
    if "mismatch_in" in outcome:
        rows.append(("all layers", f"stopped at a mismatch{mismatch_place(outcome)}"))
    rows.append(("results", str(folder.path)))
    return _table(rows) + ("\nPASSED" if outcome["passed"] else "\nFAILED")


class SweepTable:
    """A line for each cell of a sweep, under a heading that is repeated when it changes."""

    def __init__(self) -> None:
        self._heading = ""

    def add(self, label: str, record: Record, plan: Plan) -> None:
        facts = [record["hardware"], f"{record['transport']} transport"]
        facts.append(_kernel_text(record))
        if plan.model.intermediate != plan.settings.model.intermediate:
            facts.append(f"experts shrunk to I={plan.model.intermediate}")
        if record["shared_gpu"]:
            facts.append("ranks share a GPU: not the times of a multi-GPU node")
        columns = "".join(f"{name:>13}" for name in (*STAGES, "busiest/mean"))
        heading = f"\n{', '.join(facts)}; times in us\n{columns}  cell"
        if heading != self._heading:
            self._heading = heading
            say(heading)
        times = "".join(f"{us:>13,.1f}" for us in record["stages_us"].values())
        waits = f" ({_straggler_text(record)})" if "wait_us" in record else ""
        say(f"{times}{_imbalance(record['rows_per_rank']):>13.2f}  {label}{waits}")
        if "whole_model" in record:
            say("\n".join(f"    {line}" for line in _whole_model_lines(record)))
