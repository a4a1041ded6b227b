"""The stages `route` and `group`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe import group_by_expert, reference, route
from epmoe.cli.bench.checking import require
from epmoe.cli.bench.contest import OURS, Contender, Contest, Unavailable, import_peer
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.timing import Call, Rotation
from epmoe.cli.settings import Model

VLLM_BLOCK_SIZES = (16, 32, 64, 128)


def vllm_operators(team: Team) -> Any:
    import_peer("vllm._moe_C_stable_libtorch", team)
    return torch.ops._moe_C


def vllm_router(
    model: Model, bias: Tensor | None, team: Team
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """From logits to weights and ids."""
    operators = vllm_operators(team)

    def grouped(logits: Tensor) -> tuple[Tensor, Tensor]:
        choice = (model.groups, model.top_groups, model.top_k)
        return operators.grouped_topk(  # the last argument asks for the sigmoid
            logits, *choice, model.renormalize, model.scale, bias, 1
        )

    def ungrouped(logits: Tensor) -> tuple[Tensor, Tensor]:
        weights = logits.new_empty((len(logits), model.top_k), dtype=torch.float32)
        ids, rows = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
        arguments = (weights, ids, rows, logits, model.renormalize, bias)
        if model.scoring == "sigmoid":
            operators.topk_sigmoid(*arguments, model.scale, None)
        else:
            operators.topk_softmax(*arguments, None)
        return weights, ids

    plain_softmax = model.scoring == "softmax" and model.scale == 1
    if model.groups and model.scoring == "sigmoid" and bias is not None:
        return grouped
    if not model.groups and (model.scoring == "sigmoid" or plain_softmax):
        return ungrouped
    raise Unavailable("has no single kernel for this router")


def uniform_ids(model: Model, rows: int, generator: torch.Generator) -> Tensor:
    """Distinct experts for each row, all equally likely."""
    scores = torch.rand(rows, model.num_experts, generator=generator, device=generator.device)
    return scores.topk(model.top_k).indices.int()


class RouteProblem:
    def __init__(self, model: Model, tokens: int, team: Team, seed: int = 0) -> None:
        self.model, self.team = model, team
        logit_bytes = 2 * tokens * model.num_experts
        self.work = {"copied": logit_bytes + 8.0 * tokens * model.top_k}
        self.rotation = Rotation.plan(logit_bytes, team)
        random = partial(torch.randn, generator=team.generator(seed), device=team.device)
        self.logits = random(self.rotation.sets, tokens, model.num_experts).bfloat16().unbind()
        self.bias = 0.1 * random(model.num_experts) if model.selection_bias else None
        self.options = {**model.route_options(), "bias": self.bias}
        self._expected = reference.route(self.logits[0], model.top_k, **self.options)

    def contenders(self) -> list[Contender]:
        builds = {OURS: self.ours, "vllm": self.vllm, "torch": self.plain_torch}
        return [Contender(name, build, self.verify) for name, build in builds.items()]

    def ours(self) -> Call:
        return lambda number: route(self.logits[number], self.model.top_k, **self.options)

    def vllm(self) -> Call:
        select = vllm_router(self.model, self.bias, self.team)
        return lambda number: select(self.logits[number])

    def plain_torch(self) -> Call:
        model = self.model

        def call(number: int) -> tuple[Tensor, Tensor]:
            scores = self._scores(number)
            keys = scores if self.bias is None else scores + self.bias
            if model.groups and model.top_groups:
                keys = keys.unflatten(1, (model.groups, -1))
                merit = keys.topk(1 if self.bias is None else 2).values.sum(-1)
                left_out = merit.topk(model.groups - model.top_groups, largest=False).indices
                barred = torch.zeros_like(merit).scatter_(1, left_out, -torch.inf)
                keys = (keys + barred[..., None]).flatten(1)
            ids = keys.topk(model.top_k).indices
            return self._weights(scores, ids), ids

        return call

    def _scores(self, number: int) -> Tensor:
        if self.model.scoring == "softmax":
            return self.logits[number].softmax(-1, dtype=torch.float32)
        logits = self.logits[number].float()
        return logits.sigmoid() if self.model.scoring == "sigmoid" else F.softplus(logits).sqrt()

    def _weights(self, scores: Tensor, ids: Tensor) -> Tensor:
        weights = scores.gather(1, ids)
        if self.model.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights if self.model.scale == 1 else weights * self.model.scale

    def verify(self, outputs: tuple[Tensor, Tensor]) -> None:
        """Any order and either side of a tie will do, as peers do not share epmoe's rules."""
        weights, ids = outputs[0], outputs[1].long()
        require((ids >= 0) & (ids < self.model.num_experts), "an id is out of range")
        require(ids.sort().values.diff() > 0, "a token has an expert twice")
        scores = self._scores(0)
        require((weights - self._weights(scores, ids)).abs() <= 1e-4, "a weight is wrong")
        keys = scores if self.bias is None else scores + self.bias
        got, best = (keys.gather(1, i.long()).sort().values for i in (ids, self._expected[1]))
        wrong = int((~got.isclose(best, rtol=1e-5, atol=1e-7)).any(1).sum())
        near_ties = len(ids) // 200 if self.model.groups else 0  # between two groups' scores
        require(wrong <= near_ties, f"{wrong} tokens did not get their best experts")


class GroupProblem:
    def __init__(self, model: Model, tokens: int, team: Team, seed: int = 0) -> None:
        self.experts, self.pairs, self.team = model.num_experts, tokens * model.top_k, team
        self.work = {"copied": 8.0 * (self.pairs + self.experts)}
        self.rotation = Rotation.plan(4 * self.pairs, team)
        generator = team.generator(seed)
        self.ids = [uniform_ids(model, tokens, generator) for _ in range(self.rotation.sets)]
        self._expected = reference.group_by_expert(self.ids[0].cpu(), self.experts)

    def contenders(self) -> list[Contender]:
        return [
            Contender(OURS, self.ours, self.verify),
            *(
                Contender(
                    "vllm",
                    partial(self.vllm, block),
                    partial(self._verify_blocks, block),
                    f"block={block}",
                )
                for block in VLLM_BLOCK_SIZES
            ),
            Contender("torch", self.plain_torch, self.verify),
        ]

    def ours(self) -> Call:
        return lambda number: group_by_expert(self.ids[number], self.experts)

    def vllm(self, block: int) -> Call:
        align = vllm_operators(self.team).moe_align_block_size
        padded = min(self.pairs + self.experts * (block - 1), self.pairs * block)

        def call(number: int) -> list[Tensor]:
            ids = self.ids[number]
            outputs = [ids.new_empty(size) for size in (padded, -(-padded // block), 1)]
            align(ids, self.experts, block, *outputs, None)
            return outputs

        return call

    def plain_torch(self) -> Call:
        bounds = torch.arange(self.experts + 1, dtype=torch.int32, device=self.team.device)

        def call(number: int) -> tuple[Tensor, Tensor, Tensor]:
            in_order, slots = self.ids[number].flatten().sort(stable=True)
            offsets = torch.searchsorted(in_order, bounds)
            return offsets.diff(), offsets, slots

        return call

    def verify(self, outputs: tuple[Tensor, Tensor, Tensor]) -> None:
        names = ("counts", "offsets", "slots")
        for name, got, expected in zip(names, outputs, self._expected, strict=True):
            require(torch.equal(got.cpu().long(), expected.long()), f"the {name} are wrong")

    def _verify_blocks(self, block: int, outputs: list[Tensor]) -> None:
        """Each expert's pairs fill whole blocks, in any order."""
        slots, block_experts, used = (output.cpu().long() for output in outputs)
        require((used >= 0) & (used <= len(slots)), "the padded length is out of range")
        places = (slots[: int(used)] < self.pairs).nonzero()[:, 0]
        pairs = slots[places]
        require(torch.equal(pairs.sort().values, torch.arange(self.pairs)), "a pair is missing")
        experts = self.ids[0].cpu().flatten()[pairs]
        require(experts == block_experts[places // block], "a pair is in another expert's block")


PROBLEMS: dict[str, type[RouteProblem] | type[GroupProblem]] = {
    "route": RouteProblem,
    "group": GroupProblem,
}


def measure_routing(stage: str, model: Model, tokens: int, contest: Contest, seed: int) -> None:
    problem = PROBLEMS[stage](model, tokens, contest.team, seed)
    contest.outcome.work = problem.work
    contest.race(problem.contenders(), problem.rotation)
