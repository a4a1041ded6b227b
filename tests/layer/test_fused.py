"""The fused path of `MoELayer`, beside the staged one and the float64 reference."""

import random
import time
from contextlib import ExitStack

import pytest
import torch
from experts.test_ffn import poison_free_memory
from experts.test_fp8 import ModelOfAnyForm
from harness import on_ranks
from harness.rounds import assert_same_bits, poison_window

import epmoe
from epmoe.exchange import StandInExchange
from epmoe.jit.launcher import checked, driver
from layer.test_layer import Model, make_config, tokens

GPU = ("symm_mem", "nvshmem")
NEEDS_HOPPER = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
    reason="the fused path needs a Hopper GPU",
)


class Form(ModelOfAnyForm):
    """In FP8 if the config's dispatch is."""

    def __init__(self, config, device, inner=208, **options):
        super().__init__(config, device, bool(config.quantize), inner, **options)

    def route(self, x):
        return epmoe.Router(self.router)(x, self.config.top_k)  # so that a near tie is none


FP8, REDUCED = {"quantize": "fp8"}, {"combine": "reduced"}
GPT_OSS = {"activation": "clamped_swiglu", "biased": True, "inner": 320}
INT4 = {"decoded": "int4", "inner": 192, "activation": epmoe.Activation("situ", up_limit=2)}
CASES = {
    "decode": ({"shared_experts": 2}, {"gated": True}),
    "prefill": ({"max_tokens": 700, "hidden": 520, "shared_experts": 1}, {"activation": "geglu"}),
    "long_prefill": ({"max_tokens": 1200, "hidden": 6152}, {"biased": True, "inner": 136}),
    "many_experts": ({"num_experts": 400, "top_k": 8, "hidden": 256, "max_tokens": 16}, {}),
    "gpt_oss": ({"hidden": 2880, "max_tokens": 90, "dtype": torch.float16}, GPT_OSS),
    "split_k": (
        {"num_experts": 3, "top_k": 2, "hidden": 4096},
        {"activation": "relu2", "inner": 64},
    ),
    "long_tiles": ({"num_experts": 96, "max_tokens": 100, "hidden": 72}, {"inner": 4104}),
    "waves": ({"num_experts": 150, "top_k": 8, "hidden": 2312, "max_tokens": 500}, {"inner": 136}),
    "reduced_decode": (REDUCED | {"shared_experts": 2}, {"gated": True}),
    "reduced_waves": (REDUCED | {"num_experts": 40, "top_k": 8, "max_tokens": 2100}, {}),
    "long_rows": ({"hidden": 4096, "max_tokens": 40}, {"inner": 136}),
    "fp8_decode": (FP8 | {"shared_experts": 2}, {"activation": "relu2"}),
    "fp8_prefill": (FP8 | {"max_tokens": 700, "hidden": 2880, "shared_experts": 1}, GPT_OSS),
    "mxfp4": ({"max_tokens": 300, "hidden": 576}, GPT_OSS | {"decoded": "mxfp4", "inner": 192}),
    "int4": ({"max_tokens": 700, "hidden": 320, "shared_experts": 1}, INT4),
    "fp8_channel": ({"hidden": 336, "dtype": torch.float16}, {"decoded": "fp8_channel"}),
    "fp8_channel_fp8_rows": (FP8 | {"max_tokens": 700, "hidden": 336}, {"decoded": "fp8_channel"}),
}


@NEEDS_HOPPER
@on_ranks(1, 4, 8, transports=GPU)
@pytest.mark.parametrize("case", CASES)
def test_fused_gives_the_bits_of_staged(rank, case):
    changes, options = CASES[case]
    config = make_config(**changes)
    model, most = Form(config, rank.device, **options), config.max_tokens
    with rank.exchange(config) as exchange:
        parts = model.parts(exchange)
        fused, staged = (epmoe.MoELayer(exchange, **parts, fused=f) for f in (None, False))
        assert fused.fused and not staged.fused
        for step, sizes in enumerate([(most,), (most // 3, 0, most, 1), (0,)]):
            x = tokens(rank, config, sizes[rank.index % len(sizes)], step)
            poison_window(rank, exchange)
            poison_free_memory(rank.device)
            out = fused(x)
            assert_same_bits("out", out, staged(x))
            mixed = fused if rank.index % 2 else staged
            assert_same_bits("out among both kinds of rank", mixed(x), out)
            if step < 2 and rank.index < 3:
                model.assert_matches(out, x)
        exchange.check()


@NEEDS_HOPPER
@on_ranks(4, transports=GPU)
def test_a_fused_round_leaves_alone_what_a_late_rank_still_pulls(rank):
    config = make_config(max_tokens=700)
    model, x = Form(config, rank.device), tokens(rank, config, 700)
    on_rank_0 = torch.tensor([[0, -1, -1]], device=x.device).repeat(len(x), 1)
    with rank.exchange(config) as exchange:
        layer = model.layer(exchange)
        expected = layer(x)
        got = exchange.dispatch(x, on_rank_0, layout="rank")
        pending = exchange.start_combine(got.y.copy_(got.x), got)
        if rank.index == 1:
            time.sleep(0.5)
        returned = pending.wait()
        assert_same_bits("out", layer(x, rounds=1), expected)
        assert_same_bits("returned", returned, x)
        exchange.check()


def drift(rank, case, replays):
    """Returns the values that were wrong in `replays` of 20 rounds, under random delays."""
    changes, options = CASES[case]
    config, delays = make_config(**changes), random.Random(rank.index)
    model = Form(config, rank.device, **options)
    sizes = [delays.choice([0, 1, config.max_tokens, config.max_tokens]) for _ in range(20)]
    batches = [tokens(rank, config, size, step) for step, size in enumerate(sizes)]
    wrong = torch.zeros((), dtype=torch.int64, device=rank.device)
    with rank.exchange(config) as exchange:
        layer, staged = model.layer(exchange), model.layer(exchange, fused=False)
        expected = [(staged(x), layer(x))[0] for x in batches]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for x, out in zip(batches, expected, strict=True):
                if delays.random() < 0.2:
                    torch.cuda._sleep(delays.randrange(200_000))
                wrong += (layer(x) != out).sum()
        for _ in range(replays):
            graph.replay()
        exchange.check()
    return int(wrong)


@NEEDS_HOPPER
@on_ranks(4, 8, transports=GPU)
@pytest.mark.parametrize(
    "case", ["decode", "prefill", "waves", "reduced_waves", "fp8_decode", "fp8_prefill"]
)
def test_many_rounds_with_ranks_that_drift(rank, case):
    assert drift(rank, case, 100) == 0


def launches(call):
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
        call()
    return checked(driver().cuGraphGetNodes(graph.raw_cuda_graph()), "count a graph's nodes")


def launches_after_logits(layer, x, **options):
    """For more tokens than the router's one launch takes."""
    for_logits = launches(lambda: layer.router._logits(x, False))
    return launches(lambda: layer(x, **options)) - for_logits


@NEEDS_HOPPER
@on_ranks(4, transports=GPU)
@pytest.mark.parametrize(
    "changes", [{}, {"shared_experts": 2}, FP8 | {"shared_experts": 2}], ids=str
)
def test_a_decode_step_takes_four_launches_and_one_for_shared_experts(rank, changes):
    config = make_config(**changes)
    x = tokens(rank, config, 8)
    active = x[:, 0] > 0
    with rank.exchange(config) as exchange:
        layer = Form(config, rank.device).layer(exchange)
        assert launches(lambda: layer(x, active=active)) == 4 + bool(config.shared_experts)
        exchange.check()


@NEEDS_HOPPER
@on_ranks(4, transports=GPU)
@pytest.mark.parametrize("count", [8, 700])
def test_a_graph_of_layers_times_out_once_and_gives_nan(rank, count):
    config = make_config(max_tokens=count)
    model, x = Form(config, rank.device), tokens(rank, config, count)
    with rank.exchange(config) as exchange:  # compiles the kernels, which the timeout would count
        model.layer(exchange)(x)
        exchange.check()
    with rank.exchange(config, timeout=1) as exchange:
        layer = model.layer(exchange)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = [layer(x) for _ in range(100)]
        rank.barrier()
        graph.replay()
        exchange.check()
        model.assert_matches(outputs[-1], x)
        rank.barrier()
        if rank.index != 2:
            start = time.monotonic()
            graph.replay()
            with pytest.raises(epmoe.PeerError, match="rank 2 was silent"):
                exchange.check()
            assert all(out.isnan().all() for out in outputs)
            assert time.monotonic() - start < 50  # a hundred timeouts would take twice that
        rank.barrier()


@NEEDS_HOPPER
@on_ranks(4, transports=GPU)
@pytest.mark.parametrize("neighbour", ["none", "max_sms", "exchange"])
def test_fused_rounds_between_other_calls(rank, neighbour):
    config = make_config(shared_experts=1)
    model = Form(config, rank.device)
    with ExitStack() as stack:
        limit = 2 if neighbour == "max_sms" else None
        exchange = stack.enter_context(rank.exchange(config, max_sms=limit))
        if neighbour == "exchange":
            stack.enter_context(rank.exchange(config))
        layer = model.layer(exchange)
        for step in range(4):
            x = tokens(rank, config, 8 - rank.index, step)
            ids = torch.zeros(len(x), config.top_k, dtype=torch.int32, device=x.device)
            uncombined = exchange.dispatch(-x, ids, layout=("rank", "expert")[step % 2])
            if rank.index == step:
                torch.cuda._sleep(10**7)
            model.assert_matches(layer(x, rounds=1), x)
            with pytest.raises(epmoe.InputError, match="stale"):
                exchange.combine(x, uncombined)
        exchange.check()


@NEEDS_HOPPER
@on_ranks(4, transports=GPU)
def test_no_memory_is_taken_for_expanded_rows(rank):
    config = make_config(top_k=8, hidden=2048, max_tokens=1024)
    model, x = Form(config, rank.device), tokens(rank, config, 1024)
    with rank.exchange(config) as exchange:
        peaks = []
        for layer in (model.layer(exchange), model.layer(exchange, fused=False)):
            layer.router(x, config.top_k)  # the BLAS's own workspace
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            layer(x)
            peaks.append(torch.cuda.max_memory_allocated() - before)
        assert peaks[0] < 3 * x.nbytes and peaks[1] > 8 * x.nbytes


@NEEDS_HOPPER
@on_ranks(2, transports=["symm_mem"])
def test_a_call_that_ran_out_of_memory_can_be_repeated(rank):
    config = make_config(max_tokens=1 << 18)
    with rank.exchange(config) as exchange:
        model, x = Form(config, rank.device), tokens(rank, config, 3)
        layer = model.layer(exchange)
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(rank.device).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**26) / total)
        try:
            with pytest.raises(torch.OutOfMemoryError):  # for the activations
                layer(x)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        model.assert_matches(layer(x), x)


@NEEDS_HOPPER
@on_ranks(1, 4, transports=GPU)
def test_new_weights_are_read_and_another_form_is_refused(rank):
    config = make_config()
    with rank.exchange(config) as exchange:
        layer, x = Form(config, rank.device).layer(exchange), tokens(rank, config, 3)
        other = Form(config, rank.device, seed=10)
        layer.load_state_dict(other.layer(exchange).state_dict(), assign=True)
        other.assert_matches(layer(x), x)
        with pytest.raises(epmoe.InputError, match="changed their dtype"):
            layer.half()(x)
        other.assert_matches(other.layer(exchange)(x), x)


@NEEDS_HOPPER
@on_ranks(1, transports=["symm_mem"])
def test_a_wave_that_never_comes_ends_in_nan_and_an_error(rank):
    config = make_config(**CASES["waves"][0])
    model, x = Form(config, rank.device), tokens(rank, config, config.max_tokens)
    size = epmoe.window_bytes(config, 2)
    windows = [torch.zeros(size, dtype=torch.uint8, device=rank.device) for _ in range(2)]
    with StandInExchange(config, 0, windows, timeout=1) as exchange:
        layer = model.layer(exchange)
        assert launches_after_logits(layer, x, rounds=1) == 5
        assert not layer(x, rounds=1).isnan().any()
        exchange._port._waves.config.threads //= 2  # so no warp is the last of a wave
        assert layer(x, rounds=1).isnan().all()
        with pytest.raises(epmoe.PeerError, match="was silent for 1 s"):
            exchange.check()


class MaskingRouter(epmoe.Router):
    ids_dtype = torch.int32

    def forward(self, x, top_k, **options):
        weights, ids = super().forward(x, top_k, **options)
        return weights, ids.masked_fill(ids % 3 == 0, -1).to(self.ids_dtype).T.contiguous().T


@NEEDS_HOPPER
@on_ranks(1, transports=GPU)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_router_may_give_any_ids_that_dispatch_takes(rank, dtype):
    config = make_config()
    model, x = Form(config, rank.device), tokens(rank, config, 8)
    with rank.exchange(config) as exchange:
        parts = model.parts(exchange) | {"router": MaskingRouter(model.router)}
        parts["router"].ids_dtype = dtype
        poison_window(rank, exchange)
        out = epmoe.MoELayer(exchange, **parts, fused=True)(x)
        assert_same_bits("out", out, epmoe.MoELayer(exchange, **parts, fused=False)(x))


@NEEDS_HOPPER
@on_ranks(1, transports=GPU)
def test_what_cannot_be_fused_is_staged_or_refused(rank):
    for changes, message in [
        ({"dtype": torch.float32}, "on a Hopper GPU, got torch.float32"),
        ({"quantize": "int8"}, "quantize=None for torch.bfloat16 experts, got 'int8'"),
    ]:
        config = make_config(**changes)
        with rank.exchange(config) as exchange:
            model = Model(config, rank.device)
            assert not model.layer(exchange).fused
            with pytest.raises(epmoe.ConfigError, match=message):
                model.layer(exchange, fused=True)


def test_on_the_cpu_the_layer_is_staged():
    model = Model(make_config(), "cpu")
    with epmoe.Exchange(model.config, device="cpu") as exchange:
        assert model.layer(exchange).fused is False
        with pytest.raises(epmoe.ConfigError, match="'nvshmem' or 'symm_mem', got 'host'"):
            model.layer(exchange, fused=True)
        with pytest.raises(epmoe.ConfigError, match="True, False or None, got 'yes'"):
            model.layer(exchange, fused="yes")
