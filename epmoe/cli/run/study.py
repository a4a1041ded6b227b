"""A whole-model study: placements planned on the first half of a trace, for its second half."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epmoe import ConfigError, plan_placement
from epmoe.cli.trace_file import Trace

Placement = list[list[int]] | None  # None is the default, linear one
TITLES = {"linear": "linear", "one_plan": "one for all layers", "per_layer": "one for each layer"}


@dataclass(frozen=True)
class Study:
    layers: list[int]
    planned_tokens: int
    ids: Tensor  # [layers, tokens, K]: the second half, which the planner has not seen
    order: Tensor  # [steps, ranks, tokens]: places in `ids`. Those past its end wrap around
    placements: dict[str, list[Placement]]  # by the keys of TITLES, and then by layer

    @property
    def measured_tokens(self) -> int:
        return self.ids.shape[1]

    def steps(self, index: int) -> Tensor:
        """`[steps, ranks, tokens, K]`: the routing of one layer."""
        return self.ids[index, self.order % self.measured_tokens]


def make_study(trace: Trace, *, ranks: int, tokens: int, holders: int, spare_slots: int) -> Study:
    """`holders` are the ranks that hold routed experts."""
    layers, recorded, _ = trace.ids.shape
    if recorded < 2:
        raise ConfigError(
            "trace_layer=all plans on half of a trace and measures on the rest, "
            f"so it needs at least 2 tokens; this trace has {recorded}"
        )
    seen, unseen = trace.ids.tensor_split([recorded // 2], dim=1)
    loads = torch.stack([ids.flatten().bincount(minlength=trace.num_experts) for ids in seen])
    placements: dict[str, list[Placement]] = {
        "linear": [None] * layers,
        "one_plan": [plan_placement(loads.sum(0), holders, spare_slots=spare_slots)] * layers,
        "per_layer": [plan_placement(load, holders, spare_slots=spare_slots) for load in loads],
    }
    steps = -(-unseen.shape[1] // (ranks * tokens))
    order = torch.arange(steps * ranks * tokens).view(steps, ranks, tokens)
    return Study(trace.layers, seen.shape[1], unseen.clone(), order, placements)
