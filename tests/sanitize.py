"""Runs every kernel at small sizes in one process, and checks the results.

    compute-sanitizer --tool memcheck --report-api-errors no python tests/sanitize.py [part ...]
    compute-sanitizer --tool racecheck --report-api-errors no python tests/sanitize.py [part ...]

The parts are routing, exchange, experts and layer. An exchange has one rank, its own peer.
"""

import os
import sys
from dataclasses import replace

import torch
from harness import Rank
from harness.rounds import SMALL, SMALL_REDUCED, Round, assert_same_bits, draw_batches
from layer.test_fused import Form
from layer.test_layer import make_config
from layer.test_layer import tokens as draw_tokens

import epmoe
from epmoe import reference
from epmoe.routing.logits import project


def routing(device):
    x, router = torch.randn(5, 264).bfloat16(), torch.randn(60, 264).bfloat16()
    logits = project(x.to(device), router.to(device), batch_invariant=True)
    torch.testing.assert_close(logits.cpu(), x.float() @ router.float().T, rtol=1e-4, atol=1e-3)
    rules = [
        (160, {"top_k": 8}),
        (60, {"top_k": 22, "scoring": "sigmoid", "renormalize": False}),
        (160, {"top_k": 6, "groups": 8, "top_groups": 3}),
        (256, {"top_k": 8, "groups": 8, "top_groups": 4, "bias": torch.zeros(256).to(device)}),
    ]
    for experts, rule in rules:
        for tokens in (5, 2100):  # many tokens take other kernels, in both operations
            logits = torch.rand(tokens, experts).argsort(1).to(device) / 64
            weights, ids = epmoe.route(logits, **rule)
            expected_weights, expected_ids = reference.route(logits, **rule)
            torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-6)
            assert_same_bits("ids", ids, expected_ids)
            counts, _, slots = epmoe.group_by_expert(ids, experts)
            expected_counts, _, expected_slots = reference.group_by_expert(ids.cpu(), experts)
            assert_same_bits("counts", counts, expected_counts)
            assert_same_bits("slots", slots, expected_slots)


def exchange(device):
    rank = Rank(0, 1, device, "auto", None, None)
    configs = [
        SMALL,
        replace(SMALL_REDUCED, hidden=1040, max_tokens=70, quantize="fp8"),
        replace(SMALL, hidden=48, dtype=torch.float32, quantize="int8", placement=[range(16)]),
    ]
    for config in configs:
        with rank.exchange(config, timeout=600) as alone:
            play(rank, config, alone)
    # A second open exchange puts a gate kernel before each wait.
    with rank.exchange(SMALL, timeout=600) as gated, rank.exchange(SMALL):
        play(rank, SMALL, gated)


def play(rank, config, exchange):
    for layout in ("expert", "rank"):
        for tokens, active in ((config.max_tokens, None), (0, None), (5, "pair")):
            batches = draw_batches(config, [tokens], masked=0.1, active=active)
            prequantized = bool(config.quantize and active)
            played = Round(rank, config, batches, layout, prequantized=prequantized)
            played.play(exchange)
        played.dispatch(exchange)  # the next dispatch has to release the slots
    got = played.dispatch(exchange)
    exchange.combine(got.y.copy_(played.experts(got)), got, out=played.out)
    exchange.check()
    played.verify()


def experts(device):
    cases = [
        (torch.bfloat16, [0, 1, 31, 33], {}),
        (torch.bfloat16, [300, 0, 129, 2], {"split_k": 2}),
        (torch.float32, [0, 1, 31, 33], {}),
    ]
    for dtype, counts, options in cases:
        rows, counts = sum(counts), torch.tensor(counts, dtype=torch.int32)
        x = torch.randn(rows + 3, 264).to(dtype)
        gate_up, down = (
            torch.randn(4, *shape).div(16).to(dtype) for shape in ((272, 264), (264, 136))
        )
        inputs = (x, counts, gate_up, down)
        y = epmoe.expert_ffn(*(tensor.to(device) for tensor in inputs), **options)
        expected = reference.expert_ffn(*inputs)
        torch.testing.assert_close(y[:rows].cpu().double(), expected, rtol=0.02, atol=0.02)


def layer(device):
    """Fused on a Hopper GPU; the staged one runs the experts' own kernels, in FP8 too."""
    rank = Rank(0, 1, device, "auto", None, None)
    for quantize in (None, "fp8"):
        for count in (5, 600, 1200):
            config = make_config(max_tokens=count, shared_experts=1, quantize=quantize)
            model, x = (
                Form(config, device, biased=True, gated=True),
                draw_tokens(rank, config, count),
            )
            with rank.exchange(config, timeout=600) as alone:
                for fused in (None, False):
                    model.assert_matches(model.layer(alone, fused=fused)(x), x)


def main(names):
    # With a cache, a tensor's neighbours would hide an access just past its end.
    os.environ.setdefault("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    parts = {part.__name__: part for part in (routing, exchange, experts, layer)}
    if unknown := set(names) - set(parts):
        sys.exit(f"unknown parts {sorted(unknown)}: choose from {list(parts)}")
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    for name in names or parts:
        parts[name](device)
        print(f"{name} on {device}: results are right", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
