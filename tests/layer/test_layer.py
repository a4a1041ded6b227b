"""`MoELayer` beside a float64 reference, on real ranks."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from harness import EVERY, WINDOWS, on_ranks

import epmoe
from epmoe import reference
from epmoe.layer import Experts, MoELayer, Router, SharedExperts

INNER = 24
TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-5}
GPU = ("nvshmem",)


def make_config(**changes):
    shape = {"num_experts": 13, "top_k": 3, "hidden": 144, "max_tokens": 8, "dtype": torch.bfloat16}
    return epmoe.MoEConfig(**shape | changes)


def draw(config, device, seed, *shape, spread=1.0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * spread
    return values.to(config.dtype).to(device)


def tokens(rank, config, count, seed=0):
    return draw(config, rank.device, 1000 + 10 * seed + rank.index, count, config.hidden)


class Model:
    """All of a layer's weights, the same on every rank."""

    def __init__(self, config, device, *, seed=0, gated=False, inner=INNER, **route_options):
        self.config, self.options = config, route_options
        count, hidden = config.num_experts + config.shared_experts, config.hidden
        small = hidden**-0.5
        self.router = draw(config, device, seed, config.num_experts, hidden, spread=small)
        self.gate_up = draw(config, device, seed + 1, count, 2 * inner, hidden, spread=small)
        self.down = draw(config, device, seed + 2, count, hidden, inner, spread=inner**-0.5)
        gate = draw(config, device, seed + 3, config.shared_experts, hidden, spread=small)
        self.gate = gate if gated else None

    def parts(self, exchange):
        mine, first = exchange.local_experts, self.config.num_experts
        shared = None
        if self.config.shared_experts and not self.config.shared_ranks:
            shared = SharedExperts(self.gate_up[first:], self.down[first:], gate=self.gate)
        experts = Experts(self.gate_up[mine], self.down[mine])
        return {"router": Router(self.router, **self.options), "experts": experts, "shared": shared}

    def layer(self, exchange, **options):
        return MoELayer(exchange, **self.parts(exchange), **options)

    def expected(self, x, active=None, routing=None):
        config, first = self.config, self.config.num_experts
        logits = x.double() @ self.router.double().T
        weights, ids = routing or reference.route(logits, config.top_k, **self.options)
        on = torch.ones_like(ids, dtype=torch.bool)
        if active is not None:
            on &= active if active.dim() == 2 else active[:, None]
        sent = x
        if config.quantize:
            rows, scales = reference.quantize(x, config.quantize)
            size = 128 if config.quantize == "fp8" else config.hidden
            sent = (rows.float() * scales.repeat_interleave(size, 1)[:, : config.hidden]).to(x)
        out = reference.layer(sent, ids.masked_fill(~on, -1), weights, self.gate_up, self.down)
        for s in range(config.shared_experts):
            rows = sent if config.shared_ranks else x
            y = reference.expert(rows, self.gate_up[first + s], self.down[first + s])
            if self.gate is not None:
                y *= (x.double() @ self.gate[s].double()).sigmoid()[:, None]
            out += y.masked_fill(~on.any(1, keepdim=True), 0)
        return out

    def assert_matches(self, out, x, active=None):
        assert out.shape == x.shape and out.dtype == x.dtype
        tolerance = TOLERANCE[x.dtype]
        expected = self.expected(x, active)
        torch.testing.assert_close(out.double(), expected, atol=tolerance, rtol=tolerance)


CASES = {
    "plain": ({}, {}),
    "fp16": ({"dtype": torch.float16}, {"renormalize": False}),
    "fp32": ({"dtype": torch.float32}, {"scoring": "sigmoid", "scale": 2.5}),
    "reduced": ({"combine": "reduced", "shared_experts": 1}, {}),
    "ranks_without_experts": ({"num_experts": 3, "top_k": 2}, {}),
    "replicas": ({"num_experts": 4, "placement": [[3, 0], [0, 1], [2], [0, 2]]}, {}),
    "two_shared": ({"shared_experts": 2}, {}),
    "gated_shared": ({"shared_experts": 2}, {"gated": True}),
    "shared_ranks": ({"shared_experts": 2, "shared_ranks": 2}, {}),
    # In fp32, so that a wrong scale cannot hide in the rounding.
    "fp8": ({"quantize": "fp8", "shared_experts": 1, "dtype": torch.float32}, {}),
    "int8": ({"quantize": "int8", "dtype": torch.float32}, {}),
    "fp8_bf16": ({"quantize": "fp8", "shared_experts": 1, "shared_ranks": 1}, {}),
}


@on_ranks(4)
@pytest.mark.parametrize("case", CASES)
def test_layer_matches_the_reference(rank, case):
    changes, options = CASES[case]
    config = make_config(**changes)
    model = Model(config, rank.device, **options)
    with rank.exchange(config) as exchange:
        layer = model.layer(exchange)
        x = tokens(rank, config, [8, 0, 3, 1][rank.index])
        model.assert_matches(layer(x), x)

        x = tokens(rank, config, 6, seed=1)
        pairs = draw(config, rank.device, rank.index, 6, config.top_k) > 0
        pairs[2] = False
        for active in (pairs, pairs[:, 0]):
            padded = x.clone()
            padded[2] = torch.nan
            out = layer(padded, active=active)
            model.assert_matches(out, x, active)
            assert not out[2].any()
        exchange.check()


@on_ranks(1, 4, transports=("host", "gloo", "symm_mem"))
def test_ranks_agree_on_the_rounds_of_a_long_batch(rank):
    config = make_config(shared_experts=1)
    models = [Model(config, rank.device, seed=seed) for seed in (0, 10)]
    with rank.exchange(config) as exchange:
        layers = [model.layer(exchange) for model in models]
        for step, counts in enumerate([(27, 0, 8, 9), (1, 2, 3, 4), (0, 0, 0, 17), (0, 0, 0, 0)]):
            x = tokens(rank, config, counts[rank.index], step)
            active = torch.arange(len(x), device=rank.device) % 5 != 1
            for model, layer in zip(models, layers, strict=True):
                model.assert_matches(layer(x, active=active), x, active)
        x = tokens(rank, config, 20 - 6 * rank.index)
        models[0].assert_matches(layers[0](x, rounds=3), x)
        exchange.check()


@on_ranks(4)
def test_an_eager_call_uses_no_store_and_a_check_no_thread(rank):
    config, started = make_config(), []
    model, store = Model(config, rank.device), dist.group.WORLD.get_group_store()
    with rank.exchange(config) as exchange:
        layer = model.layer(exchange)
        rank.barrier()
        keys = store.num_keys()
        rank.barrier()
        threading.setprofile(lambda *event: started.append(event))  # of new threads only
        try:
            for step in range(30):
                x = tokens(rank, config, 20 if rank.index == step % 5 else 1, step)
                time.sleep(0.003 * (rank.index == step % 3))
                model.assert_matches(layer(x), x)
                exchange.check()
        finally:
            threading.setprofile(None)
        assert store.num_keys() == keys and not started
        rank.barrier()


@on_ranks(4, transports=(*WINDOWS, "gloo"))
def test_a_rank_that_skips_the_agreement_is_named(rank):
    config = make_config()
    with rank.exchange(config) as exchange:
        layer, x = Model(config, rank.device).layer(exchange), tokens(rank, config, 2)
        for _ in range(2):
            with pytest.raises(epmoe.PeerError, match="same rounds=") as caught:
                layer(x, rounds=1 if rank.index == 2 else None)
                exchange.check()
            assert caught.value.ranks == ([0, 1, 3] if rank.index == 2 else [2])
        rank.barrier()


@on_ranks(4, transports=("host", "symm_mem"))
def test_a_silent_rank_is_named(rank):
    config = make_config()
    with rank.exchange(config) as exchange:  # compiles the kernels, which the timeout would count
        Model(config, rank.device).layer(exchange)(tokens(rank, config, 2))
        exchange.check()
    with rank.exchange(config, timeout=2) as exchange:
        layer = Model(config, rank.device).layer(exchange)
        rank.barrier()
        if rank.index != 1:
            with pytest.raises(epmoe.PeerError, match="rank 1 was silent") as caught:
                layer(tokens(rank, config, 2))
            assert caught.value.ranks == [1]
        rank.barrier()


@on_ranks(4, transports=EVERY)
def test_leading_axes_strides_and_gradient_modes(rank):
    config = make_config(shared_experts=1)
    model = Model(config, rank.device, gated=True)
    with rank.exchange(config) as exchange:
        with torch.inference_mode():
            layer = model.layer(exchange)
            x = tokens(rank, config, 6)
            flat = layer(x)
        model.assert_matches(flat, x)
        strided = x.view(2, 3, -1).mT.contiguous().mT.requires_grad_()
        with torch.autocast(rank.device.type, torch.bfloat16):
            out = layer(strided, active=torch.ones(2, 3, dtype=torch.bool, device=rank.device))
        assert not out.requires_grad
        assert torch.equal(out, flat.view(2, 3, -1))


@on_ranks(4, 8, transports=GPU)
@pytest.mark.parametrize("case", ["plain", "gated_shared", "fp8_bf16"])
def test_a_graph_replays_with_new_routing(rank, case):
    changes, options = CASES[case]
    config = make_config(**changes)
    model = Model(config, rank.device, **options)
    x = tokens(rank, config, 0 if rank.index == 1 else 8)
    active = torch.ones(len(x), dtype=torch.bool, device=rank.device)
    with rank.exchange(config) as exchange:
        layer = model.layer(exchange)
        layer(x, active=active)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = layer(x, active=active)
        for step in range(1, 6):
            x.copy_(tokens(rank, config, len(x), step))
            active.copy_(x[:, 0] > -0.5)
            out.fill_(torch.nan)
            if rank.index == step % rank.size:  # an eager rank beside the others' graphs
                out.copy_(layer(x, active=active, rounds=1))
            else:
                graph.replay()
            model.assert_matches(out, x, active)
        exchange.check()


@on_ranks(4, transports=GPU)
def test_given_the_rounds_nothing_waits_for_the_gpu(rank):
    config = make_config(shared_experts=1, quantize="fp8")
    model, x = Model(config, rank.device, gated=True), tokens(rank, config, 12)
    with rank.exchange(config) as exchange:
        layer = model.layer(exchange)
        layer(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            out = layer(x, rounds=2)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        model.assert_matches(out, x)


@on_ranks(2, transports=("host", "symm_mem"), timeout=400)
def test_torch_compile_takes_the_whole_layer(rank):
    torch.compiler.reset()
    config = make_config(shared_experts=1)
    models = [Model(config, rank.device, seed=10 * seed) for seed in range(10)]
    with rank.exchange(config, timeout=300) as exchange:  # one rank may compile for longer
        layers = [model.layer(exchange) for model in models]

        @torch.compile(fullgraph=True, dynamic=True)
        def block(layer, x):
            return layer(x[None])[0]

        # More layers than torch.compile would compile a function again for.
        for step, (model, layer) in enumerate(zip(models, layers, strict=True)):
            x = tokens(rank, config, 2 + step * (rank.index + 1), step)
            model.assert_matches(block(layer, x), x)

        @torch.compile(fullgraph=True)
        def idle(x):
            layers[0](x)
            layers[1](x)

        x = tokens(rank, config, 5 * rank.index)
        if rank.index == 0:
            idle(x)
        else:
            for model, layer in zip(models[:2], layers, strict=False):
                model.assert_matches(layer(x), x)
        exchange.check()


def invariant_outputs(rank, dtype):
    """The same 5 tokens in several batches, on every rank."""
    config = make_config(
        num_experts=24, top_k=4, hidden=1024, max_tokens=64, shared_experts=1, dtype=dtype
    )
    model = Model(config, rank.device, gated=True, inner=64)
    probe, outputs = draw(config, rank.device, 7, 5, config.hidden), []
    with rank.exchange(config) as exchange:
        layer = model.layer(exchange, batch_invariant=True)
        for count, start in ((5, 0), (16, 11), (64, 30), (70, 61)):
            x = tokens(rank, config, count, count)
            x[start : start + 5] = probe
            outputs.append(layer(x)[start : start + 5])
        outputs.append(torch.cat([layer(row[None]) for row in probe]))
    model.assert_matches(outputs[0], probe)
    return [out.float().cpu().numpy() for out in outputs]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_batch_invariance_across_batches_and_worlds(ranks, device, dtype):
    worlds = [ranks.run(invariant_outputs, dtype, world=w, device=device) for w in (1, 2, 4, 8)]
    outputs = [out for world in worlds for of_rank in world for out in of_rank]
    assert len({out.tobytes() for out in outputs}) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_invariant_router_is_right_and_the_same_in_any_batch(device, dtype):
    config = make_config(hidden=2880, dtype=dtype)
    weight = draw(config, device, 0, 160, 2880, spread=0.02)
    router, x = Router(weight), draw(config, device, 1, 300, 2880)
    weights, ids = router(x, 8, batch_invariant=True)
    expected_weights, expected_ids = reference.route(x.double() @ weight.double().T, 8)
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(weights, expected_weights, atol=1e-5, rtol=0)
    for part in (slice(0, 1), slice(7, 23), slice(235, 299)):
        assert torch.equal(router(x[part], 8, batch_invariant=True)[0], weights[part])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("experts", "hidden"), [(1, 8), (13, 2880), (256, 7168)])
def test_the_routers_logits_for_few_tokens_and_many(device, dtype, experts, hidden):
    config = make_config(dtype=dtype)
    router = Router(draw(config, device, 0, experts, hidden, spread=hidden**-0.5))
    for count in (1, 9, 17, 32, 33, 256, 257):
        x = draw(config, device, count, count, hidden + 4)[:, 4:]
        torch.full((count, experts), torch.nan, device=device)  # the memory that the logits get
        expected = x.double() @ router.weight.double().T
        error = 1e-5 if dtype == torch.float32 else 1e-4  # one TF32 product would give 1e-3
        torch.testing.assert_close(router._logits(x, False).double(), expected, atol=error, rtol=0)


@on_ranks(4)
def test_a_refused_call_uses_no_round(rank):
    config = make_config()
    model, x = Model(config, rank.device), tokens(rank, config, 9)
    on = torch.ones(9, dtype=torch.bool, device=rank.device)
    refused = [
        ("must be torch.bfloat16", x.float(), {}),
        (r"shape \[..., T, 144\]", x[:, :8], {}),
        (r"shape \[..., T, 144\]", x[0], {}),
        ("must be a tensor", None, {}),
        (r"active must have shape \[9\] or \[9, 3\]", x, {"active": on[:8]}),
        ("active must be torch.bool", x, {"active": on.int()}),
        ("9 tokens need rounds=2", x, {"rounds": 1}),
        ("got 2.0", x, {"rounds": 2.0}),
    ]
    with rank.exchange(config) as exchange:
        layer = model.layer(exchange)
        for message, bad, options in refused if rank.index == 0 else ():
            with pytest.raises(epmoe.InputError, match=message):
                layer(bad, **options)
        if rank.index == 1:  # refused by the router, in the first round
            layer.router.bias = torch.zeros(3, device=rank.device)
            with pytest.raises(epmoe.InputError, match="bias must have shape"):
                layer(x)
            layer.router.bias = None
            x = x.repeat(2, 1)
        model.assert_matches(layer(x), x)


def test_parts_that_do_not_fit_are_refused():
    config = make_config(shared_experts=1)
    model = Model(config, "cpu")
    gate_up, down = model.gate_up[:13], model.down[:13]
    with epmoe.Exchange(config, device="cpu") as exchange:
        for message, change in [
            ("router must be an epmoe.Router, got Tensor", {"router": model.router}),
            ("router has 12 experts", {"router": Router(model.router[:12])}),
            ("scoring must be", {"router": Router(model.router, scoring="tanh")}),
            ("experts has 2 experts", {"experts": Experts(gate_up[:2], down[:2])}),
            ("experts.down must be torch.bfloat16", {"experts": Experts(gate_up, down.float())}),
            ("shared must be an epmoe.SharedExperts", {"shared": None}),
        ]:
            with pytest.raises(epmoe.ConfigError, match=message):
                MoELayer(exchange, **model.parts(exchange) | change)
    with epmoe.Exchange(make_config(combine="reduced"), device="cpu") as exchange:
        parts = model.parts(exchange)
        with pytest.raises(epmoe.ConfigError, match="shared needs a config with shared_experts"):
            MoELayer(exchange, **parts)
        with pytest.raises(epmoe.ConfigError, match="combine='exact'"):
            MoELayer(exchange, **parts | {"shared": None}, batch_invariant=True)
    for message, build in [
        (
            r"gate_up must have shape \[L, 2I, H\] = \[13, 48, 144\]",
            lambda: Experts(gate_up.mT, down),
        ),
        ("activation must be one of", lambda: Experts(gate_up, down, activation="relu")),
        ("multiple of 8, got 4", lambda: Experts(gate_up[:, :8], down[..., :4])),
        (r"bias must have shape \[E\] = \[13\]", lambda: Router(model.router, bias=torch.zeros(3))),
        ("got torch.int32", lambda: Router(model.router.int())),
    ]:
        with pytest.raises(epmoe.ConfigError, match=message):
            build()
