"""Where a round's rows go, and what the planner would make of them."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from epmoe import MoEConfig, reference
from epmoe.cli.run.plan import Plan
from epmoe.config import payload_dtype, scales_per_row
from epmoe.placement import map_experts


def _traffic(config: MoEConfig, all_ids: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The pairs, and the distinct tokens, that each source sends to each destination."""
    world = len(all_ids)
    pairs, tokens = [], []
    for source, ids in enumerate(all_ids):
        _, ranks = reference.destinations(config, world, source, ids)
        of_token = torch.stack([(ranks == rank).sum(1) for rank in range(world)])
        pairs.append(of_token.sum(1))
        tokens.append(of_token.count_nonzero(1))
    return torch.stack(pairs), torch.stack(tokens)


def describe_load(plan: Plan, all_ids: list[Tensor]) -> dict[str, Any]:
    """Counted by the reference, which the checks have compared with the rows that arrived."""
    config, all_ids = plan.config, [ids.cpu() for ids in all_ids]
    traffic = {
        name: _traffic(dataclasses.replace(config, placement=placement), all_ids)
        for name, placement in (("linear", None), ("planned", plan.planned))
    }
    pairs, tokens = traffic[plan.settings.placement]
    chosen = torch.cat(all_ids).flatten()
    valid = chosen[(chosen >= 0) & (chosen < config.num_experts)]
    return {
        "experts_of_rank": map_experts(config, plan.ranks).experts_of_rank,
        "rows_per_expert": valid.bincount(minlength=config.num_experts).tolist(),
        **{f"rows_per_rank_{name}": sent.sum(0).tolist() for name, (sent, _) in traffic.items()},
        "traffic_pairs": pairs.tolist(),
        "traffic_tokens": tokens.tolist(),
        "row_bytes": config.hidden * payload_dtype(config).itemsize + 4 * scales_per_row(config),
    }
