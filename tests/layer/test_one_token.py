"""A single token in a world of one, which has a kernel of its own."""

import pytest
import torch
from experts.test_ffn import NEEDS_GPU, poison_free_memory
from harness.rounds import assert_same_bits, poison

import epmoe
from epmoe import jit
from epmoe.exchange import SoloExchange
from epmoe.layer import ServerRouter
from epmoe.layer.fused_sm90 import one_token
from layer.test_fused import FP8, NEEDS_HOPPER, REDUCED, Form, launches
from layer.test_layer import draw, make_config
from layer.test_supplied_routing import DTYPES, routing

pytestmark = [pytest.mark.gpu, NEEDS_GPU, NEEDS_HOPPER]

DEVICE = torch.device("cuda")
QWEN = {"num_experts": 24, "top_k": 8, "hidden": 2048}
BIASED = {"activation": "clamped_swiglu", "biased": True}
CASES = {
    "qwen": (QWEN, {"inner": 768}),
    "qwen_fp8": (QWEN | FP8, {"inner": 768}),
    "odd_atoms": ({"top_k": 4, "hidden": 2880, "dtype": torch.float16}, BIASED | {"inner": 320}),
    "odd_atoms_fp8": (FP8 | {"hidden": 384, "shared_experts": 1}, BIASED | {"inner": 128}),
    "many_tiles": ({"top_k": 11, "hidden": 3200}, {"activation": "relu2", "inner": 1664}),
    "many_tiles_fp8": (FP8 | {"top_k": 13, "hidden": 4224}, {"activation": "geglu", "inner": 896}),
    "reduced": (REDUCED | {"hidden": 128, "shared_experts": 1}, {"inner": 64}),
    "shared": ({"top_k": 1, "hidden": 64, "shared_experts": 2}, {"gated": True, "inner": 64}),
}


def build(case):
    changes, options = CASES[case]
    config = make_config(**changes)
    return config, Form(config, DEVICE, **options)


def assert_alike(layers, x, **arguments):
    poison_free_memory(DEVICE)
    out = layers[0](x, **arguments)
    assert_same_bits("out", out, layers[1](x, **arguments))
    return out


@pytest.mark.parametrize("case", CASES)
def test_it_has_the_bits_of_the_staged_layer(case):
    config, model = build(case)
    with epmoe.Exchange(config, device=DEVICE) as exchange:
        layers = [model.layer(exchange, fused=fused) for fused in (True, False)]
        for seed, (id_dtype, weight_dtype) in enumerate(DTYPES):
            x = draw(config, DEVICE, 100 + seed, 1, config.hidden)
            out = assert_alike(layers, x)
            pairs = draw(config, DEVICE, seed, 1, config.top_k) > 0
            assert_alike(layers, x, active=pairs)
            ids, weights = routing(config, 1, DEVICE, seed)
            assert_alike(layers, x, ids=ids.to(id_dtype), weights=weights.to(weight_dtype))
        model.assert_matches(out, x)
        assert not assert_alike(layers, x, active=pairs[:, 0] & False).any()
        if not config.shared_experts:
            assert launches(lambda: layers[0](x)) == 1
            assert launches(lambda: layers[0](x, ids=ids, weights=weights)) == 1
        exchange.check()


@pytest.mark.parametrize("kind", [epmoe.Router, ServerRouter])
def test_it_routes_counts_and_masks_for_a_rank_with_some_of_the_experts(kind):
    config, model = build("qwen")
    bias = draw(config, DEVICE, 7, config.num_experts, spread=0.1).float()
    options = {"scoring": "sigmoid", "bias": bias, "groups": 3, "top_groups": 2, "scale": 2.5}
    router = kind(model.router, logit_bias=bias.flip(0).to(config.dtype) * 3, **options)
    with SoloExchange(config, device=DEVICE, local_experts=[23, 0, 7, 8, 9, 17]) as exchange:
        parts = model.parts(exchange) | {"router": router}
        layers = [epmoe.MoELayer(exchange, **parts, fused=fused) for fused in (True, False)]
        for seed in range(20):
            x = draw(config, DEVICE, 100 + seed, 1, config.hidden)
            assert_alike(layers, x)
            assert_alike(layers, draw(config, DEVICE, seed, 2 + 2 * seed, config.hidden))
        counted = [
            (exchange.expert_load.zero_(), f(x), exchange.expert_load.tolist()) for f in layers
        ]
        assert counted[0][2] == counted[1][2] and sum(counted[0][2])
        weights, ids = router(x, config.top_k)
        ids[0, 2] = 24
        assert_alike(layers[:1] * 2, x, ids=ids, weights=weights)
        with pytest.raises(epmoe.InputError, match=r"ids\[0, 2\] = 24"):
            exchange.check()


@pytest.mark.parametrize("case", ["qwen", "qwen_fp8", "odd_atoms", "many_tiles"])
def test_a_token_of_nan_is_not_taken_for_values_that_are_yet_to_come(case):
    config, model = build(case)
    x = draw(config, DEVICE, 100, 1, config.hidden)
    ids, weights = routing(config, 1, DEVICE)
    with epmoe.Exchange(config, device=DEVICE) as exchange:
        layers = [model.layer(exchange, fused=fused) for fused in (True, False)]
        assert layers[0](poison(x.clone()), ids=ids, weights=weights).isnan().all()
        for _ in range(2):
            assert_alike(layers, x)


@pytest.mark.parametrize("ctas", [None, 300], ids=["resident", "more_ctas_than_fit"])
@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("case", ["qwen", "qwen_fp8"])
def test_calls_follow_each_other_in_a_graph(case, count, ctas, monkeypatch):
    config, model = build(case)
    x = draw(config, DEVICE, 100, count, config.hidden)
    ids, weights = routing(config, count, DEVICE)
    with epmoe.Exchange(config, device=DEVICE) as exchange:
        staged = model.layer(exchange, fused=False)
        with monkeypatch.context() as patch:
            if ctas:
                patch.setattr(jit, "sm_count", lambda device: ctas)
                patch.setattr(one_token, "_PATIENCE", 0)  # CTAs compute the others' logits too
            fused = model.layer(exchange)
            fused(x)

        def chain(layer):
            outputs = [x]
            for _ in range(10):
                routed = layer(outputs[-1])
                outputs.append(layer(routed, ids=ids, weights=weights).mul_(50).tanh_() + x)
            return torch.cat(outputs)

        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = chain(fused)
        for seed in range(3):
            x.copy_(draw(config, DEVICE, 101 + seed, count, config.hidden))
            expected = chain(staged)
            for _ in range(50):
                out.fill_(torch.nan)
                graph.replay()
                assert_same_bits("out", out, expected)
