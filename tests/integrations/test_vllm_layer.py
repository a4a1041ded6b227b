"""epmoe's whole layer inside vLLM's runner, on CPU ranks.

vLLM's top-k and expert kernels need a GPU, so a test would fail if it reached one.
"""

import os

import pytest
import torch

from epmoe import Activation, ConfigError, PeerError, reference
from epmoe.integrations.vllm.report import layer_paths
from integrations.servers import PATIENCE, ROOM, STEPS, needs
from integrations.test_vllm import load_plugins, on_four_ranks

pytestmark = needs("vllm")

SETUPS = {
    "one": {"tp": 1, "dp": 1},
    "tp": {"tp": 4, "enable_expert_parallel": False},
    "tp+ep": {"tp": 4},
    "dp+tp+ep": {"tp": 2},
    "dp+ep": {},
}
OURS = "staged, with epmoe's gate and top-k"
OUR_TOP_K = "staged, with vLLM's gate, epmoe's top-k"
THEIRS = "staged, with vLLM's gate and top-k"


def load():
    vllm = load_plugins("1")
    from integrations.servers.vllm_block import Block

    return vllm, Block


def steps(vllm, config, block):
    """This server's tokens in each of some uneven steps, under that step's context."""
    parallel = config.parallel_config
    for tokens in STEPS:
        tokens = tokens[: parallel.data_parallel_size]
        with vllm.step(config, tokens):
            yield block.tokens(tokens[parallel.data_parallel_rank], parallel.data_parallel_rank)


def custom_routing(hidden_states, gating_output, topk, renormalize):
    return reference.route(-gating_output, topk)


@on_four_ranks
@pytest.mark.parametrize("setup", SETUPS)
def test_each_set_up_matches_the_reference(rank, setup):
    vllm, Block = load()
    with vllm.serving(rank, **SETUPS[setup]) as config:
        for dtype, options in [
            (torch.float32, {}),
            (torch.float16, {"shared": True}),
            (torch.bfloat16, {"shared": True}),
            (torch.bfloat16, {"fp8": True}),  # a quarter of its 3 blocks is no whole block
        ]:
            block = Block(dtype, **options)
            block.gate.register_forward_hook(lambda *_: pytest.fail("vLLM's gate ran"))
            assert layer_paths(block.runner) == [OURS]
            for x in steps(vllm, config, block):
                block.verify(block(x), block.expected(x, *block.route(x)))


@on_four_ranks
def test_sequence_parallel(rank):
    vllm, Block = load()
    with vllm.serving(rank, tp=2) as config:
        block = Block(shared=True, is_sequence_parallel=True)
        with vllm.step(config, (ROOM, 2)):
            x = block.tokens((ROOM, 2)[rank.index // 2] // 2, rank.index)
            block.verify(block(x), block.expected(x, *block.route(x)))


@on_four_ranks
def test_round_robin_placement(rank):
    vllm, Block = load()
    with vllm.serving(rank, tp=4, expert_placement_strategy="round_robin") as config:
        block = Block(use_grouped_topk=True, num_expert_group=3, topk_group=2)
        assert block.runner.expert_map[rank.index :: 4].tolist() == [0, 1, 2]
        for x in steps(vllm, config, block):
            block.verify(block(x), block.expected(x, *block.route(x, groups=3, top_groups=2)))


@on_four_ranks
@pytest.mark.parametrize("setup", ["one", "dp+ep"])
def test_routing(rank, setup):
    vllm, Block = load()
    from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode

    bias = torch.linspace(0, 0.3, 12)
    biased = dict(scoring_func="sigmoid", e_score_correction_bias=bias, routed_scaling_factor=2.5)
    grouped = biased | dict(use_grouped_topk=True, num_expert_group=4, topk_group=2)
    as_biased = dict(scoring="sigmoid", bias=bias, scale=2.5)
    as_grouped = as_biased | dict(groups=4, top_groups=2)
    with vllm.serving(rank, **SETUPS[setup]) as config:
        for options, rule, path in [
            ({"renormalize": False}, {"renormalize": False}, OURS),
            (biased, as_biased, OURS),
            (grouped, as_grouped, OURS),
            (grouped | {"routed_scale_mode": RoutedScaleMode.OUTPUT}, as_grouped, OURS),
            (grouped | {"holds_gate": False}, as_grouped, OUR_TOP_K),
            ({"gate": {"bias": True}}, {}, OURS),
        ]:
            block = Block(**options)
            assert layer_paths(block.runner) == [path]
            for x in steps(vllm, config, block):
                block.verify(block(x), block.expected(x, *block.route(x, **rule)))
        block = Block(custom_routing_function=custom_routing)
        assert layer_paths(block.runner) == [THEIRS]
        for x in steps(vllm, config, block):
            chosen = reference.route(-block.gate(x)[0], block.top_k)
            block.verify(block(x), block.expected(x, *chosen))


def routing_with_zero_cost_experts(hidden_states, gating_output, topk, renormalize):
    """As vLLM's router for LongCat, whose own code needs a GPU: they become id 0, of weight 0."""
    weights, ids = reference.route(gating_output, topk)
    return weights.masked_fill(ids >= 4, 0), ids.masked_fill(ids >= 4, 0)


@on_four_ranks
@pytest.mark.parametrize("setup", ["one", "dp+ep"])
def test_repeated_ids_lose_no_pair(rank, setup):
    vllm, Block = load()
    with vllm.serving(rank, **SETUPS[setup]) as config:
        block = Block(top_k=6, custom_routing_function=routing_with_zero_cost_experts)
        for x in steps(vllm, config, block):
            chosen = routing_with_zero_cost_experts(x, block.gate(x)[0], 6, True)
            block.verify(block(x), block.expected(x, *chosen))


@on_four_ranks
def test_logits_are_rounded_as_the_gate_rounds_them(rank):
    vllm, Block = load()
    with vllm.serving(rank) as config, vllm.step(config, (1, 1, 1, 1)):
        for out_dtype, chosen in [(None, 0), (torch.float32, 1)]:
            block = Block(torch.bfloat16, top_k=1, gate={"out_dtype": out_dtype})
            x = block.tokens(1)
            x[0, :2] = 1
            block.gate.weight.zero_()
            block.gate.weight[:2, :2] = torch.tensor([[1, 0], [1, 2**-10]])  # a tie in bf16
            block.verify(block(x), block.expected(x, torch.ones(1, 1), torch.tensor([[chosen]])))


@on_four_ranks
def test_vllm_routes_when_it_records_the_choices(rank):
    vllm, Block = load()
    with vllm.serving(rank) as config, vllm.step(config, (2, 2, 2, 2)):
        # vLLM has this one top-k in plain PyTorch.
        block, seen = Block(use_grouped_topk=True, num_expert_group=3, topk_group=2), []
        block.runner.router.set_capture_fn(seen.append)
        assert layer_paths(block.runner) == [THEIRS]
        x = block.tokens(2, rank.index)
        with torch.compiler.set_stance("force_eager"):
            out = block(x)
        weights, ids = block.route(x, groups=3, top_groups=2)
        block.verify(out, block.expected(x, weights, ids))
        assert torch.equal(seen[0].sort().values, ids.sort().values)


@on_four_ranks
@pytest.mark.parametrize("setup", ["tp+ep", "dp+ep"])
def test_padding_reaches_no_expert(rank, setup):
    vllm, Block = load()
    with vllm.serving(rank, **SETUPS[setup]) as config:
        parallel, blocks = config.parallel_config, [Block(), Block(holds_gate=False)]
        padding = torch.empty(4, dtype=torch.bool)  # one buffer for all steps, as in vLLM
        for real in [(3, 0, 4, 1), (1, 2, 0, 0)]:  # vLLM runs an idle rank on padding alone
            padding.copy_(torch.arange(4) >= real[parallel.data_parallel_rank])
            with vllm.step(config, (4,) * parallel.data_parallel_size, is_padding=padding):
                for block in blocks:
                    x = block.tokens(4, parallel.data_parallel_rank)
                    expected = block.expected(x, *block.route(x)).masked_fill(padding[:, None], 0)
                    block.verify(block(x.masked_fill(padding[:, None], torch.nan)), expected)


@on_four_ranks
def test_activations_biases_and_weights_on_the_input(rank):
    vllm, Block = load()
    clamped = dict(swiglu_limit=7.0, swiglu_alpha=1.702, swiglu_beta=1.0)
    situ = {"activation": "situ", "activation_situ_beta": 0.5}
    with vllm.serving(rank) as config:
        for options, activation in [
            ({"activation": "gelu_tanh"}, "geglu"),
            ({"activation": "swigluoai_uninterleave", **clamped}, "clamped_swiglu"),
            (
                {"activation": "swigluoai_uninterleave", "swiglu_limit": 0.5, "swiglu_alpha": 2.0},
                Activation("clamped_swiglu", alpha=2, beta=0, limit=0.5),
            ),
            ({"swiglu_limit": 0.5}, Activation("clamped_swiglu", alpha=1, beta=0, limit=0.5)),
            (situ, Activation("situ", limit=0.5)),
            (
                situ | {"activation_situ_linear_beta": 2.0},
                Activation("situ", limit=0.5, up_limit=2),
            ),
            ({"has_bias": True}, "swiglu"),
        ]:
            block = Block(**options)
            if "has_bias" in options:
                routed, mine = block.runner.routed_experts, block.runner.expert_map >= 0
                for name, held in (("gate_up", routed.w13_bias), ("down", routed.w2_bias)):
                    block.weights[f"{name}_bias"] = block.draw(12, held.shape[1])
                    held.copy_(block.weights[f"{name}_bias"][mine])
            for x in steps(vllm, config, block):
                block.verify(block(x), block.expected(x, *block.route(x), activation))
        block = Block(top_k=1, renormalize=False, apply_router_weight_on_input=True)
        for x in steps(vllm, config, block):
            weights, ids = block.route(x, renormalize=False)
            block.verify(block(x), block.expected(x * weights, torch.ones_like(weights), ids))


@on_four_ranks
def test_a_reload_is_seen_and_keeps_the_layer(rank):
    vllm, Block = load()
    with vllm.serving(rank) as config:
        block = Block(torch.bfloat16, fp8=True)
        routed = block.runner.routed_experts
        whole = routed.quant_method.whole
        theirs = {parameter.data_ptr() for parameter in block.runner.parameters()}
        assert {parameter.data_ptr() for parameter in whole.layer.parameters()} == theirs
        assert len(list(block.runner.parameters())) == 5
        block.weights = {name: tensor.roll(1, 0) for name, tensor in block.weights.items()}
        block.load()
        assert routed.quant_method.whole is whole
        routed.w2_weight.data = routed.w2_weight.data.clone()
        block.weights = {name: tensor.roll(1, 0) for name, tensor in block.weights.items()}
        block.load()
        for x in steps(vllm, config, block):
            block.verify(block(x), block.expected(x, *block.route(x)))


@on_four_ranks
@pytest.mark.parametrize("setup", ["tp+ep", "dp+ep"])
def test_eplb_ids_are_physical_and_weights_move_in_place(rank, setup):
    vllm, Block = load()
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

    from epmoe.integrations.vllm.routing import route_options

    # vLLM's own map from logical to physical ids is a GPU kernel.
    def physical_routing(hidden_states, gating_output, topk, renormalize):
        weights, ids = reference.route(gating_output, topk)
        return weights, torch.tensor([15 - held[::-1].index(e) for e in range(12)])[ids]

    with vllm.serving(rank, **SETUPS[setup]) as config:
        block = Block(
            enable_eplb=True, num_redundant_experts=4, custom_routing_function=physical_routing
        )
        state, unused = block.runner.eplb_state, torch.zeros(1)
        assert route_options(FusedTopKRouter(3, 16, eplb_state=state)) is None
        state.expert_load_view = state.logical_to_physical_map = unused
        state.logical_replica_count = state.should_record_tensor = unused
        state.num_unpadded_tokens_tensors = [unused]
        for held in ([*range(12), 0, 1, 2, 3], [7, 7, 2, 9, *range(11, -1, -1)]):
            if held[0]:
                mine = held[4 * rank.index : 4 * rank.index + 4]
                moved = zip(block.runner.get_expert_weights(), block.weights.values(), strict=True)
                for weight, logical in moved:
                    weight.copy_(logical[mine].flatten(1))
            for x in steps(vllm, config, block):
                block.verify(block(x), block.expected(x, *block.route(x)))


@on_four_ranks
@pytest.mark.parametrize("shared", [False, True])
def test_torch_compile_takes_the_runner_whole(rank, shared):
    vllm, Block = load()
    with vllm.serving(rank) as config, vllm.step(config, (3, 3, 3, 3)):
        block = Block(shared=shared)
        x = block.tokens(3, rank.index)
        compiled = torch.compile(block.runner, backend="aot_eager", fullgraph=True)
        block.verify(compiled(x.clone(), x), block.expected(x, *block.route(x)))


@on_four_ranks
def test_what_the_layer_cannot_serve_is_named(rank):
    vllm, Block = load()
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    class OwnExperts(RoutedExperts):
        pass

    with vllm.serving(rank, **SETUPS["one"]) as config:
        for options, message in [
            ({"activation": "gelu"}, "the activation gelu"),
            ({"swiglu_alpha": 2.0}, "the activation silu with limit=None, alpha=2.0"),
            ({"intermediate_size": 12}, "the intermediate size 12"),
            ({"quant_config": Fp8Config(True)}, "weight_block_size=None"),
            ({"apply_router_weight_on_input": True}, "on_input with top_k=3"),
            ({"routed_experts_cls": OwnExperts}, "the class OwnExperts"),
        ]:
            with pytest.raises(ConfigError, match=message):
                Block(**options)
        config.offload_config.uva.cpu_offload_gb = 1
        with pytest.raises(ConfigError, match="offloaded"):
            Block()
    with vllm.serving(rank, dp=1, moe_backend="triton"):
        with pytest.raises(ConfigError, match="--moe-backend=triton"):
            Block()


def finish_step():
    """As vLLM's worker does when a step's tokens have reached the host."""
    from vllm.v1.worker.gpu.async_utils import AsyncOutput, AsyncPoolingOutput

    for kind in (AsyncOutput, AsyncPoolingOutput):
        with pytest.raises(PeerError):
            kind.get_output(kind.__new__(kind))  # its constructor needs CUDA streams


def outlive_a_peer(rank):
    vllm, Block = load()
    from epmoe.integrations.vllm import exchanges

    exchanges._TIMEOUT = 5.0
    with vllm.serving(rank) as config, vllm.step(config, (2, 2)):
        block = Block()
        x = block.tokens(2)
        block.verify(block(x), block.expected(x, *block.route(x)))
        rank.barrier()
        if rank.index == 1:
            os._exit(0)
        with pytest.raises(PeerError):
            block(x)
    finish_step()


def test_a_dead_peer_is_an_error(ranks):
    ranks.run(outlive_a_peer, world=2, transport="host", dying=[1], timeout=PATIENCE)
