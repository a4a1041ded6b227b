"""Every operation in plain PyTorch: the oracle that tests and `epmoe run` compare with.

Nothing here communicates. A function that spans ranks takes every rank's input as a list.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe.activations import Activation, as_activation
from epmoe.config import FP8_GROUP, MoEConfig
from epmoe.errors import InputError
from epmoe.formats import format_of
from epmoe.placement import map_experts


def _best_first(keys: Tensor) -> Tensor:
    """Indices along the last axis: NaN last, the lower index first among equals."""
    keys = keys.double().clamp(-1e300, 1e300).nan_to_num(nan=-1e301) + 0.0
    return keys.argsort(dim=-1, descending=True, stable=True)


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    logits = logits.float()
    known = logits.masked_fill(logits.isnan(), -torch.inf)
    if scoring == "softmax":
        infinite = known.isposinf()
        shared_by_infinite = torch.where(infinite, 0.0, -torch.inf)
        known = torch.where(infinite.any(-1, keepdim=True), shared_by_infinite, known)
        scores = known.softmax(-1).nan_to_num(0.0)
    elif scoring == "sigmoid":
        scores = known.sigmoid()
    elif scoring == "sqrt_softplus":
        scores = F.softplus(known.nan_to_num().double()).sqrt().float()
    else:
        raise InputError(f"the reference has no scoring {scoring!r}")
    keys = logits if bias is None else torch.where(logits.isnan(), logits, scores + bias.float())
    order = _best_first(keys)
    if groups is not None:
        size = logits.shape[1] // groups
        grouped = keys.unflatten(1, (groups, size))
        leaders = grouped.gather(2, _best_first(grouped))[..., : 1 if bias is None else 2]
        # A NaN runner-up adds nothing; a group of NaN alone ranks last.
        group_keys = torch.where(leaders[..., 0].isnan(), torch.nan, leaders.nansum(-1))
        chosen = _best_first(group_keys)[:, :top_groups]
        eligible = (order[:, :, None] // size == chosen[:, None, :]).any(-1)
        order = order.gather(1, (~eligible).int().argsort(dim=1, stable=True))
    ids = order[:, :top_k]
    weights = scores.gather(1, ids)
    if renormalize:
        weights = (weights / weights.sum(-1, keepdim=True)).nan_to_num(0.0)
    return (weights * scale).nan_to_num(), ids.int()


def group_by_expert(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """`slots` holds the valid pairs only, so its length is `offsets[-1]`."""
    lists = [(ids.flatten() == expert).nonzero()[:, 0] for expert in range(num_experts)]
    counts = torch.tensor([len(pairs) for pairs in lists], device=ids.device)
    return counts.int(), F.pad(counts.cumsum(0), (1, 0)).int(), torch.cat(lists).int()


def quantize(x: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Rows and fp32 scales, such that x is about rows * scales."""
    size, top = (FP8_GROUP, 448.0) if kind == "fp8" else (x.shape[1], 127.0)
    groups = F.pad(x.float(), (0, -x.shape[1] % size)).unflatten(1, (-1, size))
    peak = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10)
    limit = torch.full_like(peak, top)  # a tensor, because dividing by a scalar rounds otherwise
    rows = (groups * (limit / peak)).flatten(1)[:, : x.shape[1]].clamp(-top, top)
    rows = rows.to(torch.float8_e4m3fn) if kind == "fp8" else rows.round().to(torch.int8)
    return rows.contiguous(), (peak / limit)[..., 0]


def dequantize(values: Tensor, scales: Tensor, *, rows_per_scale: int = 1) -> Tensor:
    """FP8 `values` `[..., rows, width]` in float64. Weights have 128 rows for each scale."""
    rows, width = values.shape[-2:]
    factors = scales.repeat_interleave(rows_per_scale, -2).repeat_interleave(FP8_GROUP, -1)
    return values.double() * factors[..., :rows, :width]


def dequantize_expert(
    gate_up: Tensor, down: Tensor, gate_up_scales: Tensor | None, down_scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """One expert's quantised weights in float64. Gate and up have blocks of their own."""
    format = format_of(down, down_scales)
    down = format.dequantize(down, down_scales)
    matrices = (len(gate_up) // down.shape[1], -1)
    scales = None if gate_up_scales is None else gate_up_scales.unflatten(0, matrices)
    return format.dequantize(gate_up.unflatten(0, matrices), scales).flatten(0, 1), down


def _as_operand(
    rows: Tensor, down: Tensor, down_scales: Tensor | None, arrival: str | None = None
) -> Tensor:
    """Rounded as they are before these weights multiply them. `arrival` is how x came quantised."""
    kind = None if down_scales is None else format_of(down, down_scales).for_rows(arrival).quantize
    return dequantize(*quantize(rows, kind)) if kind else rows


def destinations(
    config: MoEConfig, world_size: int, source: int, ids: Tensor, active: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The expert and the rank of each pair of one source, [T, pairs]; -1 where none serves it."""
    placed = map_experts(config, world_size)
    tokens, top_k = ids.shape
    on = torch.ones_like(ids, dtype=torch.bool)
    if active is not None:
        on &= active if active.dim() == 2 else active[:, None]
    experts = torch.where(on & (ids >= 0) & (ids < config.num_experts), ids.long(), -1)
    turn = (source + torch.arange(tokens, device=ids.device))[:, None].expand(-1, top_k)
    if config.shared_ranks:
        shared = config.num_experts + torch.arange(config.shared_experts, device=ids.device)
        experts = torch.cat([experts, torch.where(on.any(1, keepdim=True), shared, -1)], 1)
        turn = F.pad(turn, (0, config.shared_experts), value=source)
    homes = [[rank for rank, _ in replicas] for replicas in placed.replicas]
    copies = experts.new_tensor([len(ranks) for ranks in homes])
    table = experts.new_tensor([(ranks * world_size)[:world_size] for ranks in homes])
    ranks = torch.where(experts >= 0, table[experts, turn % copies[experts]], -1)
    for rank, held in enumerate(placed.experts_of_rank):
        here = ranks == rank
        ranks = ranks.masked_fill(here & (here.cumsum(1) > len(held)), -1)
    return experts.masked_fill(ranks < 0, -1), ranks


def dispatch(
    config: MoEConfig,
    rank: int,
    xs: Sequence[Tensor],
    ids: Sequence[Tensor],
    active: Sequence[Tensor | None] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One rank's expand_x, assist_info, expert_token_nums and recv_count: valid rows only."""
    world_size = len(xs)
    routes = [
        destinations(config, world_size, source, ids[source], active[source] if active else None)
        for source in range(world_size)
    ]
    rows, info, counts = [xs[0][:0]], [ids[0].new_empty((0, 3), dtype=torch.int64)], []
    for expert in map_experts(config, world_size).experts_of_rank[rank]:
        for source, (experts, ranks) in enumerate(routes):
            pairs = ((experts == expert) & (ranks == rank)).nonzero()
            rows.append(xs[source][pairs[:, 0]])
            info.append(F.pad(pairs, (1, 0), value=source))
        counts.append(sum(len(pairs) for pairs in info[-world_size:]))
    nums = torch.tensor(counts, dtype=torch.int32, device=xs[0].device)
    return torch.cat(rows), torch.cat(info).int(), nums, nums.sum(0, keepdim=True).int()


def _sum_in_order(rows: Tensor, weights: Tensor, served: Tensor, shared: Tensor | None) -> Tensor:
    total = torch.zeros_like(rows[:, 0], dtype=torch.float32)
    for k in range(rows.shape[1]):
        term = rows[:, k].float() * weights[:, k, None]
        total = torch.where(served[:, k, None], total + term, total)
    for extra in shared if shared is not None else ():
        total = total + extra.float()
    return total.to(rows.dtype)


def combine(
    config: MoEConfig, rows: Tensor, weights: Tensor, ranks: Tensor, shared: Tensor | None = None
) -> Tensor:
    """One source's result from its pairs' expert outputs, `rows` [T, pairs, H].

    `ranks` comes from `destinations`. `shared` [S, T, H] is added last, unweighted.
    """
    weights = F.pad(weights, (0, ranks.shape[1] - weights.shape[1]), value=1.0)
    if config.combine == "exact":
        return _sum_in_order(rows, weights, ranks >= 0, shared)
    highest = max([config.shared_ranks, *ranks.unique().tolist()])
    order = [*range(config.shared_ranks, highest + 1), *range(config.shared_ranks)]
    parts = torch.stack([_sum_in_order(rows, weights, ranks == r, None) for r in order], 1)
    served = torch.stack([(ranks == r).any(1) for r in order], 1)
    return _sum_in_order(parts, torch.ones_like(served, dtype=torch.float32), served, shared)


def activate(projected: Tensor, activation: str | Activation) -> Tensor:
    """The activation of the first GEMM's output, whose gate half comes first."""
    a: Any = as_activation(activation)
    if a.name == "relu2":
        return projected.relu().square()
    gate, up = projected.chunk(2, -1)
    if a.name == "clamped_swiglu":
        most = a.up_limit or a.limit
        gate, up = gate.clamp(max=a.limit), up.clamp(-most, most)
        return gate * torch.sigmoid(a.alpha * gate) * (up + a.beta)
    if a.name == "situ":
        up = up if a.up_limit is None else (up / a.up_limit).tanh() * a.up_limit
        return (gate / a.limit).tanh() * a.limit * gate.sigmoid() * up
    return {"swiglu": F.silu(gate), "geglu": F.gelu(gate, approximate="tanh")}[a.name] * up


def expert(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str | Activation = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    *,
    arrival: Any = None,
) -> Tensor:
    """One expert on some rows, in float64. `arrival` is the `quantize` by which they came.

    Where FP8 weights multiply FP8 rows, the activation is rounded to FP8.
    """
    first, second = (None if b is None else b.double() for b in (gate_up_bias, down_bias))
    stored = down
    if down_scales is not None:
        gate_up, down = dequantize_expert(gate_up, down, gate_up_scales, down_scales)
    hidden = activate(F.linear(x.double(), gate_up.double(), first), activation)
    return F.linear(_as_operand(hidden, stored, down_scales, arrival), down.double(), second)


def expert_ffn(
    x: Tensor,
    counts: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str | Activation = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    scales: Tensor | None = None,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
) -> Tensor:
    """The valid rows only, in float64. Weights that need FP8 rows have others rounded first."""
    arrival = None if scales is None else "fp8"
    x = _as_operand(x, down, down_scales) if scales is None else dequantize(x, scales)
    outputs, optional = [x[:0].double()], (gate_up_bias, down_bias, gate_up_scales, down_scales)
    for e, rows in enumerate(x[: int(counts.sum())].split(counts.tolist())):
        of_expert = (None if tensor is None else tensor[e] for tensor in optional)
        outputs.append(expert(rows, gate_up[e], down[e], activation, *of_expert, arrival=arrival))
    return torch.cat(outputs)


def layer(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str | Activation = "swiglu",
) -> Tensor:
    """The weighted sum of the experts given, in float64. Ids outside them add nothing."""
    out = torch.zeros_like(x, dtype=torch.float64)
    for e in range(len(gate_up)):
        token, k = (ids == e).nonzero().unbind(1)
        if len(token):
            rows = expert(x[token], gate_up[e], down[e], activation)
            out.index_add_(0, token, rows * weights[token, k, None])
    return out
