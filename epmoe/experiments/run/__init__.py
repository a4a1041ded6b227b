"""`epmoe run`: one MoE layer on several ranks, checked against the reference and timed."""

from epmoe.experiments.folder import RunFolder
from epmoe.experiments.launch import check_launch, launch
from epmoe.experiments.run.job import run_rank
from epmoe.experiments.run.plan import RunSettings, make_plan


def main(arguments: list[str]) -> int:
    from epmoe.experiments.compose import load_settings  # the ranks have no use for Hydra

    settings = load_settings("run", RunSettings, arguments)
    plan = make_plan(settings)
    check_launch(settings, plan.ranks)
    folder = RunFolder.create("run", settings)
    return launch(run_rank, plan, folder, settings=settings, ranks=plan.ranks)
