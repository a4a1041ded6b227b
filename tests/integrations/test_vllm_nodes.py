"""The vLLM plugin across nodes, on CPU ranks that each pose as one."""

import contextlib
import os

import pytest
import torch
from harness import on_ranks
from harness.replay import as_if_captured

from integrations.servers import PATIENCE, Model, needs
from integrations.test_vllm import OWN_KERNEL
from integrations.test_vllm_layer import load, steps

pytestmark = needs("vllm")


@contextlib.contextmanager
def on_nodes(rank, vllm, graphs, **options):
    from vllm.config import CUDAGraphMode

    from epmoe.integrations.vllm import exchanges

    with pytest.MonkeyPatch.context() as patch, vllm.serving(rank, **options) as config:
        patch.setitem(os.environ, "GROUP_RANK", str(rank.index))
        config.compilation_config.cudagraph_mode = CUDAGraphMode["FULL" if graphs else "NONE"]
        exchanges._open.cache_clear()
        yield config
    exchanges._open.cache_clear()
    exchanges._in_nccl_graphs.clear()


@on_ranks(4, transports=["host"], timeout=PATIENCE)
@pytest.mark.parametrize("graphs", [True, False])
def test_the_whole_layer_takes_the_device_group_if_vllm_captures(rank, graphs):
    vllm, Block = load()
    from vllm.distributed import get_ep_group

    with on_nodes(rank, vllm, graphs) as config:
        block, ep = Block(torch.bfloat16, shared=True), get_ep_group()
        exchange = block.runner.routed_experts.quant_method.whole.layer.exchange
        assert exchange.transport == "collective"
        assert exchange.group is (ep.device_group if graphs else ep.cpu_group)
        assert exchange.config.combine == ("reduced" if graphs else "exact")
        for x in steps(vllm, config, block):
            block.verify(block(x), block.expected(x, *block.route(x)))
            if graphs:
                with vllm.step(config, (4,) * 4), as_if_captured(exchange):
                    x = block.tokens(4, rank.index)
                    block.verify(block(x), block.expected(x, *block.route(x)))


@on_ranks(4, transports=["host"], timeout=PATIENCE)
def test_prepare_and_finalize_at_a_fixed_capacity(rank):
    vllm, _ = load()
    with on_nodes(rank, vllm, True, **OWN_KERNEL) as config:
        model = Model(rank, 64, torch.float32)
        kernel = vllm.kernel_of(vllm.build_layer(model, "across_nodes"))
        exchange = kernel.prepare_finalize.exchange
        assert exchange.transport == "collective"
        with vllm.step(config, (4,) * 4), as_if_captured(exchange):
            batch = model.draw((4,) * 4)
            model.verify(vllm.apply(kernel, model, *batch), *batch)
