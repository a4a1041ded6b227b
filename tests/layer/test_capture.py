"""After one call at any size, a CUDA graph may capture any other size."""

import pytest
import torch
from harness.bounds import assert_rows_within_rounding
from harness.decorator import marks_for
from harness.rounds import assert_same_bits

import epmoe
from epmoe import reference
from layer.test_layer import Model, make_config, tokens

SHAPE = {"num_experts": 256, "top_k": 8, "max_tokens": 160, "shared_experts": 1}
# So wide that the router's GEMM changes kernels above 32 tokens, and the shared expert above 128.
WIDE = make_config(**SHAPE, hidden=4096)
FP32 = make_config(**SHAPE, dtype=torch.float32)


def warm_up_and_capture(rank):
    """In new processes, and with no reference before the capture: it would prepare cuBLAS."""
    checks = []
    for config, fused in [(WIDE, None), (WIDE, False), (FP32, None)]:
        model = Model(config, rank.device, gated=True)
        with rank.exchange(config, timeout=120) as exchange:
            layer = model.layer(exchange, fused=fused)

            def step(x, layer=layer):
                ids = layer.router(x, SHAPE["top_k"])[1]
                return layer(x), ids, *epmoe.group_by_expert(ids, SHAPE["num_experts"])

            step(tokens(rank, config, 8))
            for count in (64, 160):
                x = tokens(rank, config, count)
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    results = step(x)
                x.copy_(tokens(rank, config, count, seed=1))
                results[0].fill_(torch.nan)
                rank.barrier()
                graph.replay()
                for replayed, eager in zip(results, step(x), strict=True):
                    assert_same_bits(f"{count} tokens in {config.dtype}, {fused=}", replayed, eager)
                checks.append((model, x, *results))
            exchange.check()
    for model, x, out, ids, *grouped in checks:
        torch.testing.assert_close(grouped, list(reference.group_by_expert(ids, 256)))
        logits = x.double() @ model.router.double().T
        clear = (reference.route(logits, 8)[1] == ids).all(1)  # but for near ties
        assert clear.sum() >= len(x) - 2
        assert_rows_within_rounding(out[clear], model.expected(x[clear]), fp8=False)


@pytest.mark.parametrize("world", [pytest.param(w, marks=marks_for("symm_mem")) for w in (1, 4)])
def test_a_graph_captures_a_size_that_has_not_run(ranks, world):
    ranks.run(warm_up_and_capture, world=world, transport="symm_mem", fresh=True, timeout=300)
