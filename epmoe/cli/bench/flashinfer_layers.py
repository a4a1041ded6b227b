"""The peers from FlashInfer in a layer on one rank. Each starts with vLLM's routing."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from epmoe.cli.bench.chain_experts import Share
from epmoe.cli.bench.chains import peer_router
from epmoe.cli.bench.cute_dsl import CUTE_DSL, CuteDslGemms, TileTable
from epmoe.cli.bench.entrant import Entrant
from epmoe.cli.bench.flashinfer_moe import (
    CUTLASS_MOE,
    CutlassMoe,
    import_flashinfer,
    require_multiples,
)
from epmoe.cli.bench.layer_problem import LayerProblem
from epmoe.cli.bench.memory import allocations
from epmoe.cli.bench.routing import uniform_ids
from epmoe.cli.bench.weights import Weights
from epmoe.config import FP8_GROUP

MOE_EP = "moe_ep"
_INTERLEAVE = 8  # moe_ep takes so many rows of gate, and then as many of up
# Gives the entrant, the problem whose result it must give, and its setting.
Maker = Callable[[LayerProblem, ExitStack], tuple[Entrant, LayerProblem, str]]


def _cute_dsl(problem: LayerProblem, cleanup: ExitStack) -> tuple[Entrant, LayerProblem, str]:
    model, weights = problem.model, [(w.gate_up, w.down) for w in problem.weight_sets]
    gemms, route = CuteDslGemms(model, weights, model.top_k, problem.team), peer_router(problem)
    from epmoe.cli.bench.tile_table import sort_into_tiles

    def table_for(ids: Tensor, out: Tensor, rows: int) -> TileTable:
        return TileTable(*sort_into_tiles(ids, model.num_experts, rows, out))

    factors, ids = route(problem.x[0])
    tactic = gemms.tune(
        problem.x[0], factors, partial(table_for, ids, torch.empty_like(problem.x[0]))
    )

    def call(number: int) -> Tensor:
        x = problem.x[number]
        (factors, ids), out = route(x), torch.empty_like(x)
        table = table_for(ids, out, tactic.rows)
        activated = gemms.activate(tactic, table, x, number)
        return gemms.project(tactic, table, activated, factors, out, number)

    return Entrant(call, 0), problem, str(tactic)


def _cutlass_moe(
    pdl: bool, problem: LayerProblem, cleanup: ExitStack
) -> tuple[Entrant, LayerProblem, str]:
    experts = CutlassMoe(problem.model, problem.weight_sets, problem.team)
    route = peer_router(problem)

    def call(number: int) -> Tensor:
        factors, ids = route(problem.x[number])
        return experts(problem.x[number], ids, factors, number, pdl)

    return Entrant(call, 0), problem, f"pdl={pdl}"


def compile_cutlass_moe(share: Share) -> None:
    model, team = share.model, share.team
    weights = Weights.empty(model, model.num_experts, team.device, fp8=True)
    x = torch.zeros(share.tokens, model.hidden, dtype=torch.bfloat16, device=team.device)
    ids = uniform_ids(model, share.tokens, team.generator(0))
    CutlassMoe(model, [weights], team)(x, ids, torch.ones_like(ids, dtype=torch.float32), 0, False)
    team.synchronize()


def with_gates_scales(weights: Weights) -> Weights:
    """A block of moe_ep's FP8 weights has 64 rows of gate and 64 of up under one scale.

    Rounding the weights to that would add an error which is not the kernel's, so up gets gate's.
    """
    assert weights.gate_up_scales is not None
    return replace(weights, gate_up_scales=weights.gate_up_scales.chunk(2, 1)[0].repeat(1, 2, 1))


def moe_ep_weights(weights: Weights) -> tuple[object, object]:
    """Its two GEMMs' arguments. In FP8, `weights` come from `with_gates_scales`."""
    values = weights.gate_up.view(torch.uint8).unflatten(1, (2, -1, _INTERLEAVE))
    gate_up = values.transpose(1, 2).flatten(1, 3).view(weights.gate_up.dtype)
    if weights.gate_up_scales is None:
        return gate_up.mT, weights.down.mT
    scales = weights.gate_up_scales.chunk(2, 1)[0].repeat_interleave(2, 1)
    return (gate_up.mT, scales, None, None), (weights.down.mT, weights.down_scales, None, None)


def _moe_ep(
    schedule: str, problem: LayerProblem, cleanup: ExitStack
) -> tuple[Entrant, LayerProblem, str]:
    """Its kernel is compiled and tiled for the size of its buffer, so that is T."""
    model, team = problem.model, problem.team
    library = import_flashinfer("moe_ep.shims.sm90.cutedsl_megamoe", team, cute_dsl=True)
    from epmoe.cli.bench.quantizing import stage

    os.environ["MEGA_NO_DIST"] = "1"  # plain memory in place of NVSHMEM's
    if problem.fp8:
        require_multiples(model, 4 * FP8_GROUP, FP8_GROUP)  # or a token's scales are padded
        problem = problem.with_weights([with_gates_scales(w) for w in problem.weight_sets])
        run = library.hopper_fp8_mega_moe
        make = partial(library.get_symm_buffer_for_hopper_fp8_mega_moe, fp8_scale_mode="blockwise")
    else:
        require_multiples(model, 256, 64)
        run, make = library.hopper_bf16_mega_moe, library.get_symm_buffer_for_hopper_bf16_mega_moe
    route, arranged = peer_router(problem), [moe_ep_weights(w) for w in problem.weight_sets]
    shape = (model.num_experts, problem.tokens, model.top_k, model.hidden, model.intermediate)

    def call(number: int) -> Tensor:
        x = problem.x[number]
        factors, ids = route(x)
        stage(x, ids, factors, (buffer.x, scales, buffer.topk_idx, buffer.topk_weights))
        return run(None, *arranged[number % len(arranged)], buffer)  # a view, which saves a copy

    with allocations(team) as opening:
        buffer = make(*shape, team.index, team.size, load_balance_mode=schedule)
        cleanup.callback(buffer.destroy)
        scales = buffer.x_sf if problem.fp8 else None
        call(0)  # compiles, and allocates the workspace
    entrant = Entrant(call, opening.kept, lambda: [buffer.x, buffer.output_activation])
    return entrant, problem, f"{schedule} schedule"


def makers(fp8: bool) -> list[tuple[str, str | None, Maker]]:
    """Each peer's name, the label of one of its settings, and what makes that."""
    found: list[tuple[str, str | None, Maker]] = [(CUTE_DSL, None, _cute_dsl)]
    if fp8:
        found = [(CUTLASS_MOE, f"pdl={pdl}", partial(_cutlass_moe, pdl)) for pdl in (False, True)]
    return found + [(MOE_EP, kind, partial(_moe_ep, kind)) for kind in ("static", "atomic_counter")]
