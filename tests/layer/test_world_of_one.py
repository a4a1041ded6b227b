"""A layer on one rank needs no process group, no window and no handshake."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from experts.test_ffn import NEEDS_GPU, poison_free_memory
from harness import on_ranks
from harness.bounds import assert_rows_within_rounding
from harness.rounds import assert_same_bits

import epmoe
from epmoe import reference
from epmoe.exchange import SoloExchange
from epmoe.jit import launcher
from layer.test_fused import FP8, NEEDS_HOPPER, Form, launches
from layer.test_layer import CASES, Model, draw, make_config
from layer.test_supplied_routing import routing, without_router


def on_hopper(test):
    return pytest.mark.gpu(NEEDS_GPU(NEEDS_HOPPER(test)))


@pytest.mark.parametrize("case", ["fp16", "fp32", "reduced", "gated_shared", "fp8", "int8"])
def test_the_layer_has_the_bits_of_dispatch_and_combine(device, case):
    changes, options = CASES[case]
    config = make_config(**changes, placement=[[5, *range(5), *range(12, 5, -1)]])
    model, x = Model(config, device, **options), draw(config, device, 9, 8, config.hidden)
    pairs = draw(config, device, 3, 8, config.top_k) > -0.5
    pairs[2] = False
    with epmoe.Exchange(config, device=device) as exchange:
        layer = model.layer(exchange)
        for active in (None, pairs, pairs[:, 0]):
            poison_free_memory(device)
            out = layer(x, active=active)
            model.assert_matches(out, x, active)
            weights, ids = layer.router(x, config.top_k)
            got = exchange.dispatch(x, ids, weights, active=active)
            received = got.expand_x, got.scales, got.expert_token_nums
            y = layer.experts._serve_received(*received, x.dtype, False)
            shared = layer.shared and layer.shared._serve(x, active, False)
            assert_same_bits("out", out, exchange.combine(y, got, shared=shared))
        exchange.check()


def test_no_window_is_opened_until_a_dispatch_needs_one(device):
    config = make_config(
        num_experts=32, top_k=32, hidden=4096, max_tokens=1 << 20, dtype=torch.float32
    )
    assert epmoe.window_bytes(config, 1) > 500 << 30
    model, x = Model(config, device, inner=8), draw(config, device, 9, 3, config.hidden)
    with epmoe.Exchange(config, device=device) as exchange:
        layer = model.layer(exchange)
        model.assert_matches(layer(x), x)
        exchange.check()
        with pytest.raises(epmoe.ConfigError, match="needs? [0-9]+ bytes"):
            exchange.dispatch(x, layer.router(x, config.top_k)[1])
    with pytest.raises(epmoe.InputError, match="closed"):
        layer(x)


def test_a_round_ends_a_dispatch_and_waits_for_a_pending_one(device):
    config = make_config()
    x, (ids, weights) = draw(config, device, 9, 8, config.hidden), routing(config, 8, device)
    with epmoe.Exchange(config, device=device) as exchange:
        layer = Model(config, device).layer(exchange)
        pending = exchange.start_dispatch(x, ids, weights)
        with pytest.raises(epmoe.InputError, match="pending"):
            layer(x)
        got = pending.wait()
        layer(x)
        with pytest.raises(epmoe.InputError, match="stale"):
            exchange.combine(got.expand_x, got)


def test_the_only_rank_of_a_torchrun_job_needs_no_process_group():
    program = "import epmoe, torch; shape = dict(num_experts=1, top_k=1, hidden=8, max_tokens=1)\n"
    program += "epmoe.Exchange(epmoe.MoEConfig(**shape, dtype=torch.float32), device='cpu')"
    variables = os.environ | {"WORLD_SIZE": "1", "RANK": "0", "TORCHELASTIC_RUN_ID": "none"}
    subprocess.run([sys.executable, "-c", program], env=variables, check=True)


@on_ranks(4, transports=("host", "symm_mem"))
@pytest.mark.parametrize("fused", [None, False])
def test_solo_ranks_serve_their_own_experts_and_make_no_collective_call(rank, fused):
    config = make_config(max_tokens=64)
    model, held = Model(config, rank.device), [[12, 0, 7], [4], [], list(range(13))][rank.index]
    if not held:
        with pytest.raises(epmoe.ConfigError, match="local_experts must be distinct, and not none"):
            SoloExchange(config, device=rank.device, local_experts=held)
        return
    with SoloExchange(config, device=rank.device, local_experts=held) as exchange:
        layer = without_router(model, exchange, fused=fused)
        for count in (1, 30, 64, 70):
            x = draw(config, rank.device, count, count, config.hidden)
            ids, weights = routing(config, count, rank.device, count)
            poison_free_memory(rank.device)
            out = layer(x, ids=ids, weights=weights)
            own = ids.masked_fill(~torch.isin(ids, ids.new_tensor(held)), -1)
            expected = reference.layer(x, own, weights, model.gate_up, model.down)
            assert_rows_within_rounding(out, expected, fp8=False)
        exchange.check()
        with pytest.raises(epmoe.InputError, match="has no window"):
            exchange.dispatch(x[:1], ids[:1])


@on_hopper
@pytest.mark.parametrize("changes", [{}, FP8], ids=["bf16", "fp8"])
def test_every_batch_size_is_right_and_none_compiles(changes):
    config, device = make_config(max_tokens=3000, hidden=272, **changes), torch.device("cuda")
    model = Form(config, device)
    with epmoe.Exchange(config, device=device) as exchange:
        fused, staged = (model.layer(exchange, fused=f) for f in (True, False))
        fused(draw(config, device, 0, 1, config.hidden))  # the router's kernels
        for count in (1, 5, 42, 43, 69, 70, 174, 434, 1110, 2730, 2731, 3000):
            x = draw(config, device, count, count, config.hidden)
            poison_free_memory(device)
            loaded = len(launcher._loaded)
            out = fused(x)
            assert len(launcher._loaded) == loaded
            assert_same_bits(f"the result for {count} tokens", out, staged(x))
            model.assert_matches(out, x)
        exchange.check()


@on_hopper
@pytest.mark.parametrize(
    ("changes", "count", "expected"), [({}, 8, 1), ({}, 64, 3), (FP8, 8, 2)], ids=str
)
def test_a_graph_replays_with_new_routing_in_few_launches(changes, count, expected):
    """The experts; a sort and a sum of many pairs; the quantising of x."""
    config, device = make_config(max_tokens=64, **changes), torch.device("cuda")
    model, x = Form(config, device), draw(config, device, 0, count, config.hidden)
    with epmoe.Exchange(config, device=device) as exchange:
        layer = model.layer(exchange)
        weights, ids = layer.router(x, config.top_k)
        assert launches(lambda: layer(x, ids=ids, weights=weights)) == expected
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = [x]
            for _ in range(20):  # each reads what the last one wrote, in memory that is reused
                outputs.append(layer(layer(outputs[-1]).tanh() + x))
        for seed in range(1, 6):
            x.copy_(draw(config, device, seed, count, config.hidden))
            graph.replay()
            for before, after in zip(outputs, outputs[1:], strict=False):
                middle = layer(before).tanh() + x
                torch.cuda.synchronize()
                assert_same_bits("the graph's result", after, layer(middle))
            model.assert_matches(after, middle)


@on_hopper
def test_a_decode_step_follows_the_router_and_its_hooks():
    config, device, seen = make_config(num_experts=12, max_tokens=300), torch.device("cuda"), []
    bias = draw(config, device, 7, 12, spread=0.1).float()
    options = {"scoring": "sigmoid", "bias": bias, "groups": 3, "top_groups": 2, "scale": 2.5}
    with epmoe.Exchange(config, device=device) as exchange:
        layer = Model(config, device, **options).layer(exchange)
        for count in (1, 17, 256, 257, 5):
            x = draw(config, device, count, count, config.hidden)
            layer.router.weight.data = layer.router.weight.roll(1, 0)
            weights, ids = layer.router(x, config.top_k)
            assert_same_bits("out", layer(x), layer(x, ids=ids, weights=weights))
        layer.router = epmoe.Router(layer.router.weight, **options | {"scale": 0.5})
        assert_same_bits(
            "out", layer(x), layer(x, ids=ids, weights=layer.router(x, config.top_k)[0])
        )
        layer.router.register_forward_hook(lambda router, inputs, result: seen.append(result[1]))
        layer(x)
    assert len(seen) == 1 and torch.equal(seen[0], ids)


@pytest.mark.gpu
@NEEDS_GPU
def test_a_first_dispatch_may_be_captured():
    config, device = make_config(), torch.device("cuda")
    x, (ids, weights) = draw(config, device, 9, 8, config.hidden), routing(config, 8, device)
    with epmoe.Exchange(config, device=device) as exchange:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = exchange.dispatch(x, ids, weights)
            out = exchange.combine(got.expand_x, got)
        for _ in range(3):
            out.fill_(torch.nan)
            graph.replay()
        exchange.check()
    rows, ranks = x[:, None].expand(-1, config.top_k, -1), ids.clamp(max=0)
    assert_same_bits("out", out, reference.combine(config, rows, weights, ranks))


def test_a_copy_runs_on_its_own_weights(device):
    config = make_config()
    model, x = Model(config, device), draw(config, device, 9, 8, config.hidden)
    with epmoe.Exchange(config, device=device) as exchange:
        layer = model.layer(exchange)
        expected = layer(x)
        twin = copy.deepcopy(layer, {id(exchange): exchange})
        layer.experts.down.zero_()
        assert_same_bits("the copy's result", twin(x), expected)
        assert not layer(x).any()
