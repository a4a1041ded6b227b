"""What the tests against vLLM and SGLang share. Only ranks import the servers themselves."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

import epmoe.integrations.deep_ep
from epmoe import reference

EXPERTS, TOP_K, INNER, ROOM = 12, 3, 16, 8
STEPS = [(8, 0, 3, 5), (1, 1, 1, 1), (0, 0, 0, 2), (0, 0, 0, 0)]  # tokens on each rank
PATIENCE = 600  # seconds: importing a server takes a while


def needs(package):
    missing = not (importlib.util.find_spec(package) or os.environ.get("EPMOE_TEST_SERVERS"))
    return pytest.mark.skipif(missing, reason=f"needs {package}: run scripts/test-vllm.sh")


def alias_deep_ep():
    folder = str(Path(epmoe.integrations.deep_ep.__file__).parent / "alias")
    if folder not in sys.path:
        sys.path.insert(0, folder)


class Model:
    """One layer's experts, the same on every rank."""

    def __init__(self, rank, hidden, dtype, experts=EXPERTS, top_k=TOP_K, seed=0):
        random = torch.Generator().manual_seed(seed)
        self.rank, self.top_k = rank, top_k
        gate_up = torch.randn(experts, 2 * INNER, hidden, generator=random) / hidden**0.5
        down = torch.randn(experts, hidden, INNER, generator=random) / INNER**0.5
        self.gate_up, self.down = gate_up.to(dtype), down.to(dtype)
        self.mine = torch.arange(experts).tensor_split(rank.size)[rank.index]
        self.expert_map = torch.full((experts,), -1, dtype=torch.int32)
        self.expert_map[self.mine] = torch.arange(len(self.mine), dtype=torch.int32)

    def draw(self, tokens):
        """This rank's x, weights and ids."""
        count, (experts, hidden, _) = tokens[self.rank.index], self.down.shape
        random = torch.Generator().manual_seed(100 * sum(tokens) + self.rank.index)
        x = torch.randn(count, hidden, generator=random).to(self.down.dtype)
        weights, ids = reference.route(torch.randn(count, experts, generator=random), self.top_k)
        return x, weights, ids.long()

    def verify(self, out, x, weights, ids):
        wanted = reference.layer(x, ids, weights, self.gate_up, self.down)
        tolerance = 1e-5 if out.dtype == torch.float32 else 2e-2
        torch.testing.assert_close(out.double(), wanted, atol=tolerance, rtol=tolerance)
