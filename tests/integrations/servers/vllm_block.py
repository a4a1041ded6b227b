"""An MoE block that vLLM's own classes build and load, and its float64 reference."""

import itertools

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights

from epmoe import reference

EXPERTS, TOP_K, HIDDEN = 12, 3, 128
_numbers = itertools.count()


class SharedExpert(torch.nn.Module):
    def __init__(self, up, down, whole):
        super().__init__()
        options = {"bias": False, "return_bias": False, "params_dtype": up.dtype}
        self.up = ColumnParallelLinear(HIDDEN, len(up), disable_tp=whole, **options)
        self.down = RowParallelLinear(
            len(up), HIDDEN, reduce_results=False, disable_tp=whole, **options
        )
        for linear, weight in ((self.up, up), (self.down, down)):
            linear.weight.weight_loader(linear.weight, weight)

    def forward(self, x):
        return self.down(self.up(x).relu())


class Block:
    """`options` go to `FusedMoEFactory`. The weights are the same on every rank.

    `checkpoint` has other experts than `weights`. `before_loading` is called with the runner.
    """

    def __init__(
        self, dtype=torch.float32, *, fp8=False, shared=False, gate=None, holds_gate=True,
        checkpoint=None, before_loading=lambda runner: None, **options,
    ):  # fmt: skip
        self.dtype, self._random = dtype, torch.Generator().manual_seed(0)
        options = {"top_k": TOP_K, "intermediate_size": 384 if fp8 else 32} | options
        self.top_k, inner = options["top_k"], options["intermediate_size"]
        self.gate = GateLinear(HIDDEN, EXPERTS, **{"params_dtype": dtype} | (gate or {}))
        for parameter in self.gate.parameters():
            parameter.copy_(self.draw(*parameter.shape))
        self.weights = {
            "gate_up": self.draw(EXPERTS, 2 * inner, HIDDEN),
            "down": self.draw(EXPERTS, HIDDEN, inner),
        }
        if fp8:
            options["quant_config"] = Fp8Config(True, weight_block_size=[128, 128])
            for name, weight in list(self.weights.items()):
                grid = [size // 128 for size in weight.shape[1:]]
                scales = (0.5 + torch.rand(EXPERTS, *grid, generator=self._random)) / 64
                self.weights[name] = (64 * weight).to(torch.float8_e4m3fn)
                self.weights[f"{name}_scales"] = scales
        self.shared = (self.draw(16, HIDDEN), self.draw(HIDDEN, 16)) if shared else None
        if shared:
            whole = options.get("is_sequence_parallel", False)
            options["shared_experts"] = SharedExpert(*self.shared, whole)
        self.runner = FusedMoEFactory(
            num_experts=EXPERTS, hidden_size=HIDDEN, params_dtype=dtype,
            gate=self.gate if holds_gate else None, prefix=f"layers.{next(_numbers)}.experts",
            **options,
        )  # fmt: skip
        before_loading(self.runner)
        self.load(checkpoint)

    def draw(self, *shape):
        return (torch.randn(shape, generator=self._random) / shape[-1] ** 0.5).to(self.dtype)

    def load(self, checkpoint=None):
        """From tensors with a checkpoint's names, and then through the loader's hooks."""
        tensors = []
        for suffix, ending in (("", "weight"), ("_scales", "weight_scale_inv")):
            for e in range(len(self.weights.get(f"down{suffix}", ()))):
                parts = (
                    *self.weights[f"gate_up{suffix}"][e].chunk(2),
                    self.weights[f"down{suffix}"][e],
                )
                names = (f"{e}.{name}_proj.{ending}" for name in ("gate", "up", "down"))
                tensors += zip(names, parts, strict=True)
        assert list(self.runner.load_weights(checkpoint or tensors))
        routed = self.runner.routed_experts
        routed.quant_method.process_weights_after_loading(routed)
        finalize_model_weights(self.runner)

    def tokens(self, count, seed=0):
        random = torch.Generator().manual_seed(1 + seed)
        return torch.randn(count, HIDDEN, generator=random).to(self.dtype)

    def __call__(self, x):
        return self.runner(x, x if self.runner.gate is not None else self.gate(x)[0])

    def route(self, x, **options):
        logits = F.linear(x.double(), self.gate.weight.double())
        if self.gate.bias is not None:
            logits += self.gate.bias
        return reference.route(logits.to(self.gate.out_dtype or self.dtype), self.top_k, **options)

    def expected(self, x, weights, ids, activation="swiglu"):
        out = torch.zeros_like(x, dtype=torch.float64)
        for e in range(EXPERTS):
            token, k = (ids == e).nonzero().unbind(1)
            if len(token):
                one = {name: tensor[e : e + 1] for name, tensor in self.weights.items()}
                count = torch.tensor([len(token)])
                rows = reference.expert_ffn(x[token], count, activation=activation, **one)
                out.index_add_(0, token, rows * weights[token, k, None])
        if self.shared:
            up, down = (weight.double() for weight in self.shared)
            out += F.linear(F.linear(x.double(), up).relu(), down)
        return out

    def verify(self, out, expected):
        tolerance = 1e-5 if self.dtype == torch.float32 else 3e-2
        torch.testing.assert_close(out.double(), expected, atol=tolerance, rtol=tolerance)
