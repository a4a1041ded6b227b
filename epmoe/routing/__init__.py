"""Choose each token's experts, and sort the chosen pairs by expert."""

from epmoe.jit import KernelSource
from epmoe.routing import grouping, selection
from epmoe.routing.grouping import group_by_expert
from epmoe.routing.logits import project
from epmoe.routing.scorings import SCORINGS
from epmoe.routing.selection import route

__all__ = ["SCORINGS", "example_sources", "group_by_expert", "project", "route"]


def example_sources(arch: str) -> list[KernelSource]:
    """Variants that between them reach every branch of the kernels, which suit any `arch`."""
    return [*selection.example_sources(arch), *grouping.example_sources(arch)]
