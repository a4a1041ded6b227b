"""Each stage's output beside the reference's."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from epmoe import Dispatched, Exchange, reference
from epmoe.cli.ranks import Rank
from epmoe.cli.run.workload import Workload
from epmoe.config import FP8_GROUP

# A token's error over the size of its terms: two units in the last place of a 16-bit float.
# In fp32 it is the long sums, not the last rounding, that set the error.
LAYER_LIMITS = {torch.bfloat16: 2.0**-6, torch.float16: 2.0**-9, torch.float32: 2e-5}
# Added where the activation is rounded to FP8: half a unit in its last place. The reference keeps
# it exact, since a value near a tie may be rounded either way.
FP8_ROUNDING = 2.0**-4
_WEIGHT_LIMIT = 1e-6


@dataclass(frozen=True)
class Finding:
    """With no limit, `error` counts the values that differ."""

    name: str
    error: float
    limit: float = 0

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def worst(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each check."""
    kept: dict[str, Finding] = {}
    for finding in findings:
        if finding.error > kept.setdefault(finding.name, finding).error:
            kept[finding.name] = finding
    return list(kept.values())


def compare_bits(name: str, got: Tensor, expected: Tensor) -> Finding:
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return Finding(name, max(1, expected.numel()))
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[got.itemsize]
    wrong = (got.view(bits) != expected.view(bits)).flatten()
    return Finding(name, int(sum(part.sum() for part in wrong.split(1 << 24))))


def _largest(errors: Tensor) -> float:
    return float(errors.nan_to_num(torch.inf, torch.inf).max()) if errors.numel() else 0.0


def check_route(work: Workload, logits: Tensor, weights: Tensor, ids: Tensor) -> list[Finding]:
    top_k, options, bias = work.model.top_k, work.model.route_options(), work.selection_bias
    expected_weights, expected_ids = reference.route(logits, top_k, bias=bias, **options)
    if bias is not None:
        # Biased scores that lie within rounding of each other may be taken in either order.
        places = torch.arange(top_k, 0, -1, device=ids.device).expand_as(ids).float()
        favour = torch.zeros_like(logits).scatter_(1, expected_ids.long(), -1.0)
        favour.scatter_(1, ids.long().clamp(0, len(bias) - 1), places)
        differs = (ids != expected_ids).any(1, keepdim=True)
        nudged = bias + _WEIGHT_LIMIT * favour * differs
        expected_weights, expected_ids = reference.route(logits, top_k, bias=nudged, **options)
    error = _largest((weights - expected_weights).abs()) / max(1.0, abs(work.model.scale))
    return [
        compare_bits("route ids", ids, expected_ids),
        Finding("route weights", error, _WEIGHT_LIMIT),
    ]


def check_dispatch(
    work: Workload, rank: int, all_ids: list[Tensor], got: Dispatched
) -> list[Finding]:
    config, rows, findings = work.config, list(work.tokens), []
    if config.quantize:
        quantized = [reference.quantize(x, config.quantize) for x in rows]
        rows = [values.view(torch.int8) for values, _ in quantized]
        scales = reference.dispatch(config, rank, [scales for _, scales in quantized], all_ids)[0]
        assert got.scales is not None
        findings.append(compare_bits("scales", got.scales[: len(scales)], scales))
    expand_x, assist_info, counts, total = reference.dispatch(config, rank, rows, all_ids)
    return [
        compare_bits("expand_x", got.expand_x[: len(expand_x)].view(expand_x.dtype), expand_x),
        compare_bits("assist_info", got.assist_info[: len(assist_info)], assist_info),
        compare_bits("expert_token_nums", got.expert_token_nums, counts),
        compare_bits("recv_count", got.recv_count, total),
        *findings,
    ]


def _marks(work: Workload, experts: Tensor) -> Tensor:
    """A factor for each expert, the same on any device: 256 neighbours differ even in bf16."""
    return ((128 + experts % 128) * (1 - experts // 128 % 2 * 2) / 128).to(work.config.dtype)


def marked_rows(work: Workload, rank: int, all_ids: list[Tensor], y: Tensor, held: Tensor) -> None:
    """Fill y with stand-ins for the experts' outputs that each token's own rank can predict."""
    rows, _, counts, _ = reference.dispatch(work.config, rank, list(work.tokens), all_ids)
    y[: len(rows)] = rows.mul_(_marks(work, held.repeat_interleave(counts))[:, None])


def check_combine(work: Workload, rank: int, ids: Tensor, weights: Tensor, out: Tensor) -> Finding:
    experts, ranks = reference.destinations(work.config, len(work.tokens), rank, ids)
    rows = work.tokens[rank][:, None] * _marks(work, experts)[..., None]
    return compare_bits("combine", out, reference.combine(work.config, rows, weights, ranks))


def check_exchange(
    rank: Rank,
    work: Workload,
    exchange: Exchange,
    x: Tensor,
    all_ids: list[Tensor],
    weights: Tensor,
) -> tuple[list[Finding], int]:
    ids = all_ids[rank.index]
    got = exchange.dispatch(x, ids, weights)
    findings = check_dispatch(work, rank.index, all_ids, got)
    rows = int(got.recv_count)

    y = got.expand_x if got.scales is None else torch.empty_like(got.expand_x, dtype=x.dtype)
    held = torch.tensor(exchange.local_experts, dtype=torch.int64, device=x.device)
    marked_rows(work, rank.index, all_ids, y, held)
    rank.barrier()  # the reference's time must not count as silence
    out = exchange.combine(y, got, out=torch.full_like(x, torch.nan))
    return [*findings, check_combine(work, rank.index, ids, weights, out)], rows


def release_memory(rank: Rank) -> None:
    """Ranks that share a GPU cannot use what another's allocator keeps."""
    torch.cuda.empty_cache()
    rank.barrier()


def _as_dispatched(work: Workload, x: Tensor) -> Tensor:
    if not (kind := work.config.quantize):
        return x
    rows, scales = reference.quantize(x, kind)
    if kind == "fp8":
        scales = scales.repeat_interleave(FP8_GROUP, 1)[:, : x.shape[1]]
    return (rows.float() * scales).to(x.dtype)


def _expert_output(work: Workload, expert: int, rows: Tensor) -> Tensor:
    tensors = work.expert(expert)
    if not work.format.is_plain:
        stored = map(tensors.pop, ("gate_up", "down", "gate_up_scales", "down_scales"))
        tensors["gate_up"], tensors["down"] = reference.dequantize_expert(*stored)
    if kind := work.format.quantize:
        rows = reference.dequantize(*reference.quantize(rows, kind))
    return reference.expert(rows, **tensors, activation=work.activation)


def check_layer(work: Workload, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> Finding:
    """This rank's tokens through every expert that they chose, one at a time, in float64."""
    model, sent = work.model, _as_dispatched(work, x)
    expected = torch.zeros_like(x, dtype=torch.float64)
    energy = torch.zeros_like(expected[:, 0])

    def add(expert: int, rows: Tensor, tokens: Tensor, shares: Tensor) -> None:
        y = _expert_output(work, expert, rows[tokens])
        expected.index_add_(0, tokens, y.mul_(shares[:, None]))
        energy.index_add_(0, tokens, y.square().sum(1))

    for expert in ids.unique().tolist():
        tokens, k = (ids == expert).nonzero().unbind(1)
        add(expert, sent, tokens, weights[tokens, k])
    every_token = torch.arange(len(x), device=x.device)
    for index in range(model.shared_experts):
        shares = torch.ones_like(energy)
        if work.shared_gate is not None:
            shares = (x.double() @ work.shared_gate[index].double()).sigmoid()
        add(model.num_experts + index, sent if work.config.shared_ranks else x, every_token, shares)
    errors = expected.sub_(out).norm(dim=1) / energy.sqrt().clamp(min=torch.finfo(x.dtype).tiny)
    rounding = FP8_ROUNDING if work.format.for_rows(work.config.quantize).quantize else 0
    return Finding("layer", _largest(errors), LAYER_LIMITS[x.dtype] + rounding)


def check_logits(work: Workload, x: Tensor, logits: Tensor) -> Finding:
    expected = x.double() @ work.router.double().T
    if work.logit_bias is not None:
        expected += work.logit_bias
    limit = 5e-8 * max(4096, x.shape[1])  # tensor cores truncate each partial sum
    return Finding("router logits", _largest((logits - expected).abs()), limit)
