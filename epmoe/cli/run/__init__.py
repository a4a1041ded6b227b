"""`epmoe run`: MoE layers on several ranks, checked against the reference and timed."""

import dataclasses
from collections.abc import Callable
from functools import partial

from epmoe.cli.failure import Ending
from epmoe.cli.folder import RunFolder
from epmoe.cli.launch import check_launch, launch_job
from epmoe.cli.run.job import run_rank
from epmoe.cli.run.plan import Plan, RunSettings, make_plan
from epmoe.cli.run.summary import SweepTable, mismatch_place


def main(arguments: list[str]) -> int:
    from epmoe.cli.sweep import run_command  # the ranks have no use for Hydra

    return run_command("run", RunSettings, arguments, partial(_prepare, SweepTable()))


def _prepare(table: SweepTable, settings: RunSettings) -> tuple[RunSettings, Callable[..., Ending]]:
    plan = make_plan(settings)
    check_launch(settings, plan.ranks)
    resolved = dataclasses.replace(settings, ranks=plan.ranks, repeats=plan.repeats)
    return resolved, partial(_run, table, plan)


def _run(table: SweepTable, plan: Plan, folder: RunFolder, label: str | None) -> Ending:
    quiet = label is not None
    ending = launch_job(run_rank, plan, folder, quiet, settings=plan.settings, ranks=plan.ranks)
    if records := folder.records() if folder.path else []:
        folder.describe({key: records[0][key] for key in ("weights", "expert_kernel")})
    if label is None:
        return ending
    if not records:
        return ending if ending.status else Ending(1, "the ranks stored no result")
    if failed := [name for name, check in records[0]["checks"].items() if check["failed_ranks"]]:
        return Ending(1, f"mismatch in {', '.join(failed)}{mismatch_place(records[0])}")
    table.add(label, records[0], plan)
    return ending
