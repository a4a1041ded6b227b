"""No setting of the process changes a bit of a result, and no call changes a setting."""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from experts.test_ffn import NEEDS_GPU
from experts.test_fp8 import ModelOfAnyForm
from harness import on_ranks
from harness.rounds import assert_same_bits
from torch.overrides import TorchFunctionMode

import epmoe
from layer.test_layer import Model, draw, make_config, tokens

CUDA, MKLDNN = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul


@contextmanager
def setting(write, value, before):
    write(value)
    try:
        yield
    finally:
        write(before)


def attribute(owner, name, value):
    return setting(partial(setattr, owner, name), value, getattr(owner, name))


@contextmanager
def matmul_precision(level):
    with (
        attribute(CUDA, "fp32_precision", CUDA.fp32_precision),  # which the older call also sets
        attribute(MKLDNN, "fp32_precision", MKLDNN.fp32_precision),
        setting(torch.set_float32_matmul_precision, level, "highest"),
    ):
        yield


def autocast(dtype, device):
    return torch.autocast(device.type, dtype)


SETTINGS = {
    "medium": lambda device: matmul_precision("medium"),
    "tf32": lambda device: attribute(CUDA, "fp32_precision", "tf32"),
    "bf16 products": lambda device: attribute(MKLDNN, "fp32_precision", "bf16"),
    "bf16 sums": lambda device: attribute(CUDA, "allow_bf16_reduced_precision_reduction", False),
    "fp16 sums": lambda device: attribute(CUDA, "allow_fp16_reduced_precision_reduction", False),
    "fp16 accumulators": lambda device: attribute(CUDA, "allow_fp16_accumulation", True),
    "autocast to bf16": partial(autocast, torch.bfloat16),
    "autocast to fp16": partial(autocast, torch.float16),
    "default float64": lambda device: setting(torch.set_default_dtype, torch.double, torch.float),
    "default bf16": lambda device: setting(torch.set_default_dtype, torch.bfloat16, torch.float),
    "default device": lambda device: torch.device("cuda" if device.type == "cuda" else "meta"),
    "deterministic": lambda device: setting(torch.set_deterministic_debug_mode, "error", "default"),
    "no grad": lambda device: torch.no_grad(),
    "inference mode": lambda device: torch.inference_mode(),
    "flush denormals": lambda device: setting(torch.set_flush_denormal, True, False),
    "threads": lambda device: setting(torch.set_num_threads, 3, torch.get_num_threads()),
}


def assert_no_setting_matters(device, compute):
    expected = compute()
    for name, change in SETTINGS.items():
        with change(device):
            results = compute()
        for index, pair in enumerate(zip(results, expected, strict=True)):
            assert_same_bits(f"result {index} under {name}", *pair)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_router(device, dtype):
    config = make_config(dtype=dtype)
    x, weight = draw(config, device, 0, 512, 256), draw(config, device, 1, 64, 256, spread=0.06)
    bias = draw(config, device, 2, 64, spread=0.1)

    def compute():
        plain, wide = epmoe.Router(weight), epmoe.Router(weight.float(), logit_bias=bias)
        biased = epmoe.Router(weight, scoring="sigmoid", bias=bias, groups=8, top_groups=4)
        weights, ids = biased(x, 4)
        routed = *plain(x, 4), *plain(x[:8], 4), *wide(x, 4), *wide(x[:8], 4, batch_invariant=True)
        return *routed, weights, ids, *epmoe.group_by_expert(ids, 64)

    assert_no_setting_matters(device, compute)
    for router in (epmoe.Router(weight), epmoe.Router(weight.float())):
        exact = x.double() @ weight.double().T
        torch.testing.assert_close(router._logits(x, False).double(), exact, atol=2e-5, rtol=0)


CASES = {
    "fp32": ({"dtype": torch.float32}, False),
    "fp16": ({"dtype": torch.float16, "combine": "reduced"}, False),
    "fp8": ({"quantize": "fp8"}, True),
}


@on_ranks(1, 4, transports=("host", "symm_mem"))
@pytest.mark.parametrize("case", CASES)
def test_a_layer_that_is_built_and_run_under_it(rank, case):
    changes, fp8 = CASES[case]
    config = make_config(shared_experts=1, max_tokens=32, **changes)
    model = ModelOfAnyForm(config, rank.device, fp8, 48, gated=True, biased=True)
    x = tokens(rank, config, 32).requires_grad_()
    weights, ids = epmoe.Router(model.router)(x, config.top_k)
    weights = weights.to(config.dtype).requires_grad_()

    def compute():
        with rank.exchange(config) as exchange:
            layer = model.layer(exchange)
            results = layer(x), layer(x, ids=ids, weights=weights, active=ids > 2)
            exchange.check()
        assert not any(result.requires_grad for result in results)
        return results

    assert_no_setting_matters(rank.device, compute)


def test_other_threads_never_see_a_setting_change(device):
    seen, config = set(), make_config(dtype=torch.float32)

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.add((CUDA.fp32_precision, MKLDNN.fp32_precision, torch.get_num_threads()))
            return function(*args, **kwargs or {})

    model, x = Model(config, device), draw(config, device, 9, 8, config.hidden)
    with epmoe.Exchange(config, device=device) as exchange:
        layer = model.layer(exchange)
        with matmul_precision("medium"), Watch():
            out = layer(x)
    assert seen == {("tf32", "bf16", torch.get_num_threads())}
    model.assert_matches(out, x)


PROGRAM = """
import torch, epmoe
torch.manual_seed(0)
x, gate_up, down = (torch.randn(s).cuda() for s in ((9, 64), (1, 64, 64), (1, 64, 32)))
counts = torch.tensor([9], device="cuda")
try:
    y = epmoe.expert_ffn(x / 8, counts, gate_up, down, activation="geglu")
    print(y.cpu().numpy().tobytes().hex())
except epmoe.ConfigError as error:
    print(error)
"""


@pytest.mark.gpu
@NEEDS_GPU
def test_tritons_variables():
    others = {"TRITON_DEFAULT_FP_FUSION": "0", "TRITON_F32_DEFAULT": "tf32"}
    command = [sys.executable, "-c", PROGRAM]
    runs = [
        subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
        for variables in ({}, others, {"TRITON_INTERPRET": "1"})
    ]
    plain, changed, interpreted = [run.communicate()[0] for run in runs]
    assert len(plain) > 9 * 64 * 8 and changed == plain
    assert "unset TRITON_INTERPRET" in interpreted
