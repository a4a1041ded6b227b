"""Casts, states and copies of a layer are right, or refused with nothing changed or sent."""

import copy
import io
import pickle

import pytest
import torch
from experts.test_fp8 import ModelOfAnyForm
from harness import on_ranks
from harness.rounds import assert_same_bits
from torch import nn

import epmoe
from epmoe import ConfigError, InputError, MoELayer, Router
from layer.test_layer import Model, draw, make_config, tokens

CASTS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def fine_values(device, *shape, seed=0):
    """That no 16-bit float holds."""
    return draw(make_config(dtype=torch.float32), device, seed, *shape)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def snapshot(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def assert_holds(module, state):
    for name, tensor in module.state_dict().items():
        assert_same_bits(name, tensor, state[name])


@pytest.mark.parametrize("dtype", CASTS, ids=str)
def test_a_cast_leaves_routing_as_it_was(device, dtype):
    weight, logit_bias = fine_values(device, 64, 144) / 12, fine_values(device, 64, seed=1)
    bias = 8 + fine_values(device, 64, seed=2) / 50
    router = Router(weight, logit_bias=logit_bias, bias=bias, scoring="sigmoid")
    x = draw(make_config(), device, 3, 200, 144)
    expected = router(x, 4)
    nn.Sequential(router).to(dtype).to("cpu", dtype).to(device, dtype)
    torch.testing.assert_close(router(x, 4), expected, rtol=0, atol=0)
    assert router.to("meta", dtype).bias.is_meta and router.bias.dtype == torch.float32


def test_a_cast_leaves_fp8_weights_scales_and_gates_as_they_were(device):
    config = make_config(quantize="fp8", shared_experts=1)
    model = ModelOfAnyForm(config, device, True, 48, gated=True, biased=True)
    x = draw(config, device, 9, 8, config.hidden)
    with epmoe.Exchange(config, device=device) as exchange:
        model.gate = fine_values(device, 1, config.hidden) / 12
        layer = model.layer(exchange)
        state, expected = snapshot(layer), layer(x)
        assert layer.float().experts.down_bias.dtype == torch.float32
        assert_holds(layer.to(torch.bfloat16), state)
        assert_same_bits("out", layer(x), expected)


def test_a_state_that_a_copy_would_spoil_is_refused():
    config, device = make_config(), torch.device("cpu")
    bias = 8 + fine_values(device, 13) / 50
    with epmoe.Exchange(config, device=device) as exchange:
        coarse = Model(config, device, bias=bias.bfloat16()).layer(exchange)
        fine = Model(config, device, seed=5, bias=bias).layer(exchange)
        plain, fp8 = (
            ModelOfAnyForm(config, device, fp8, 48, seed=fp8).layer(exchange) for fp8 in (0, 1)
        )
        for target, source, message in [
            (coarse, fine, "router.bias is torch.float32 in the state, and torch.bfloat16"),
            (coarse.router, fine.router, "bias is torch.float32"),
            (plain, fp8, "experts.down is torch.float8_e4m3fn in the state"),
            (fp8, plain, "experts.down is torch.bfloat16 in the state"),
        ]:
            before = snapshot(target)
            with pytest.raises(InputError, match=message):
                target.load_state_dict(source.state_dict(), strict=False)
            assert_holds(target, before)
        before = snapshot(coarse)
        coarse.load_state_dict({name: tensor.float() for name, tensor in before.items()})
        assert_holds(coarse, before)
        coarse.load_state_dict(fine.state_dict(), assign=True)
        assert_holds(coarse, fine.state_dict())


@on_ranks(4)
def test_the_state_of_another_rank_is_refused(rank):
    config = make_config(num_experts=12, shared_experts=1)
    old, new = Model(config, rank.device), Model(config, rank.device, seed=10)
    x, other = tokens(rank, config, 5), (rank.index + 1) % rank.size
    with rank.exchange(config) as exchange:
        layer = old.layer(exchange)
        model = nn.ModuleDict({"moe": layer})
        files = rank.gather(saved(nn.ModuleDict({"moe": new.layer(exchange)}).state_dict()))
        own, foreign = (torch.load(io.BytesIO(files[r]), rank.device) for r in (rank.index, other))
        assert [key.removeprefix("moe.") for key in own] == [
            *("router.weight", "experts.down", "experts.gate_up", "shared.down", "shared.gate_up")
        ]
        for assign in (False, True):
            with pytest.raises(InputError, match=rf"saved with experts \[{3 * other}, "):
                model.load_state_dict(copy.deepcopy(foreign), assign=assign)
        old.assert_matches(layer(x), x)

        # The experts alone take any state, and then do not serve the wrong rank.
        states = rank.gather(saved(layer.experts.state_dict()))
        layer.experts.load_state_dict(torch.load(io.BytesIO(states[other]), rank.device))
        with pytest.raises(InputError, match=rf"weights of experts \[{3 * other}, "):
            layer(x)
        for state in (own, dict(own)):  # the second names no experts, as in older files
            model.load_state_dict(state)
            new.assert_matches(layer(x), x)
        exchange.check()


def test_experts_do_not_serve_another_placement(device):
    config, order = make_config(), list(range(12, -1, -1))
    model, x = Model(config, device), draw(config, device, 9, 8, config.hidden)
    with (
        epmoe.Exchange(config, device=device) as first,
        epmoe.Exchange(make_config(placement=[order]), device=device) as second,
    ):
        layer, moved = model.layer(first), model.layer(second)
        layer.load_state_dict(snapshot(layer))
        for experts in (layer.experts, pickle.loads(pickle.dumps(layer.experts))):
            with pytest.raises(ConfigError, match=r"experts \[0, 1, .* gives this rank \[12, 11, "):
                MoELayer(second, layer.router, experts)
        moved.experts = layer.experts
        with pytest.raises(InputError, match=r"weights of experts \[0, 1, "):
            moved(x)
        for weights in layer.experts.parameters():  # as a server that rebalances does
            weights.data.copy_(weights[order])
        model.assert_matches(moved(x), x)


def _transposed_in_memory(tensor):
    return nn.Parameter(tensor.mT.contiguous().mT, requires_grad=False)


BREAKAGES = {
    "double": lambda layer: layer.double(),
    "half": lambda layer: layer.half(),
    "meta": lambda layer: layer.to("meta"),
    "shared": lambda layer: layer.shared.float(),
    "gate": lambda layer: setattr(layer.shared.gate, "data", layer.shared.gate[:, :8]),
    "activation": lambda layer: setattr(layer.experts, "activation", "relu2"),
    "strides": lambda layer: setattr(
        layer.experts, "down", _transposed_in_memory(layer.experts.down)
    ),
    "no shared": lambda layer: setattr(layer, "shared", None),
    "small router": lambda layer: setattr(layer, "router", Router(layer.router.weight[:5])),
    "router elsewhere": lambda layer: layer.router.to("meta"),
}


@on_ranks(1, 4, transports=("host", "gloo", "symm_mem"))
def test_a_call_on_changed_parts_is_refused_and_can_be_repeated(rank):
    config = make_config(shared_experts=1)
    model, x = Model(config, rank.device, gated=True), tokens(rank, config, 9)
    with rank.exchange(config) as exchange:
        for fused in (None, False) if x.is_cuda else (None,):
            for step, breakage in enumerate(BREAKAGES.values()):
                layer = model.layer(exchange, fused=fused)
                if rank.index == step % rank.size:
                    breakage(layer)
                    with pytest.raises(InputError, match="experts|shared|router"):
                        layer(x)
                    for name, part in model.parts(exchange).items():
                        setattr(layer, name, part)
                model.assert_matches(layer(x), x)
        exchange.check()


@on_ranks(1, 4, transports=("host", "gloo", "symm_mem"))
def test_a_copy_shares_the_exchange_and_a_pickle_is_refused(rank):
    config = make_config(shared_experts=1)
    model, x = Model(config, rank.device), tokens(rank, config, 5)
    with rank.exchange(config) as exchange:
        layer = Model(config, rank.device).layer(exchange)
        model.assert_matches(copy.copy(layer)(x), x)
        (twin,) = copy.deepcopy(nn.ModuleList([layer]))
        for weights in layer.parameters():
            weights.fill_(torch.nan)
        assert twin.exchange is exchange
        model.assert_matches(twin(x), x)
        for save in (pickle.dumps, saved):
            with pytest.raises(InputError, match="cannot be pickled.*state_dict"):
                save(twin)
        for duplicate in (pickle.dumps, copy.deepcopy):
            with pytest.raises(InputError, match="Exchange cannot be pickled or copied"):
                duplicate(exchange)
        parts = pickle.loads(pickle.dumps(dict(twin.named_children())))
        model.assert_matches(MoELayer(exchange, **parts)(x), x)
        exchange.check()


def test_a_layer_with_no_group_and_no_window_pickles():
    config = make_config()
    model, x = Model(config, "cpu"), draw(config, "cpu", 9, 8, config.hidden)
    with epmoe.Exchange(config, device="cpu") as exchange:
        layer = model.layer(exchange)
        model.assert_matches(pickle.loads(pickle.dumps(layer))(x), x)
        exchange.dispatch(x, layer.router(x, config.top_k)[1])
        with pytest.raises(InputError, match="cannot be pickled"):
            pickle.dumps(layer)
