"""The served model: Qwen3-30B-A3B's shape, with weights made from a seed.

The output layer is the embedding, shifted by one token, so the likeliest successor of token t is
t + 1 by a wide margin. Greedy decoding then gives every engine the same tokens, and so nearly the
same experts, and no two sequences ever meet on one token. The sampler does nothing special for it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from epmoe import reference
from epmoe.cli.bench.cells import PREFILL_TOKENS
from epmoe.cli.bench.near_ties import clearly_routed
from epmoe.cli.bench.weights import Weights
from epmoe.cli.settings import Model

LAYERS, VOCABULARY = 48, 151936
_HEADS, _KV_HEADS, _HEAD_SIZE = 32, 4, 128
_CODE_DEVIATION = 64.0  # of FP8 values; their largest is seven times as much
ATTENTION_GAIN = 0.1  # more would make a sequence's tokens alike, and their experts too
_LOGIT_DEVIATION = 0.125  # keeps the softmax flat, so that a log-probability follows its logit


def config_json(model: Model, layers: int, fp8: bool) -> dict[str, Any]:
    config: dict[str, Any] = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "bos_token_id": 151643,
        "eos_token_id": 151645,
        "tie_word_embeddings": False,
        "num_hidden_layers": layers,
        "hidden_size": model.hidden,
        "rms_norm_eps": 1e-6,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "head_dim": _HEAD_SIZE,
        "attention_bias": False,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "hidden_act": "silu",
        "intermediate_size": model.top_k * model.intermediate,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "num_experts": model.num_experts,
        "num_experts_per_tok": model.top_k,
        "moe_intermediate_size": model.intermediate,
        "norm_topk_prob": model.renormalize,
    }
    if fp8:
        config["quantization_config"] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": [f"model.layers.{n}.mlp.gate" for n in range(layers)],
        }
    return config


def weight_bytes(model: Model, layers: int, fp8: bool) -> int:
    attention = 2 * (_HEADS + _KV_HEADS) * _HEAD_SIZE
    rows = layers * (attention + 3 * model.num_experts * model.intermediate)
    return model.hidden * (rows * (1 if fp8 else 2) + 4 * VOCABULARY)


@dataclass(frozen=True)
class Probe:
    """Input for the first MoE block, clear of its router's ties, and the output due."""

    x: Tensor
    expected: Tensor

    @classmethod
    def make(
        cls,
        model: Model,
        gate: Any,
        run_expert: Callable[[int, Tensor], Tensor],
        generator: torch.Generator,
    ) -> "Probe":
        """`gate` is vLLM's linear layer. `run_expert` takes an expert's number and fp32 rows."""
        x = gate.weight.data.new_empty(2 * PREFILL_TOKENS, model.hidden, dtype=torch.bfloat16)
        x.normal_(generator=generator)
        bias = None if gate.bias is None else gate.bias.data.float()
        logits = F.linear(x.float(), gate.weight.data.float(), bias)
        clear = clearly_routed(logits, model, None).nonzero()[:, 0]
        rows = clear[torch.arange(PREFILL_TOKENS, device=x.device) % len(clear)]
        weights, ids = reference.route(logits[rows], model.top_k, **model.route_options())
        x, expected = x[rows], logits.new_zeros(len(rows), model.hidden)
        for expert in range(model.num_experts):
            token, k = (ids == expert).nonzero().unbind(1)
            expected[token] += run_expert(expert, x[token].float()) * weights[token, k, None]
        return cls(x, expected)


def fill_ends(served: Any, embedding: Any, seed: int) -> torch.Generator:
    """The embedding, the output layer and the norms. Returns the generator for the rest."""
    table = embedding.weight.data
    generator = torch.Generator(table.device).manual_seed(seed)
    table.normal_(generator=generator)
    served.lm_head.weight.data.copy_(
        table.roll(1, 0).mul_(_LOGIT_DEVIATION / table.shape[1] ** 0.5)
    )
    for name, weight in served.named_parameters():
        if name.endswith("norm.weight"):
            weight.data.fill_(1)
    return generator


@torch.no_grad()
def fill(served: Any, model: Model, fp8: bool, seed: int) -> Probe:
    """Fill vLLM's model as a checkpoint would, before any back end rearranges its weights."""
    generator = fill_ends(served, served.model.embed_tokens, seed)
    for layer in reversed(served.model.layers):  # the probe is of the last one filled
        fill_linear(layer.self_attn.qkv_proj, 1, generator)
        fill_linear(layer.self_attn.o_proj, ATTENTION_GAIN, generator)
        fill_linear(layer.mlp.gate, 1, generator)
        experts = Weights.random(model, model.num_experts, generator, fp8)
        _copy_experts(experts, dict(layer.mlp.experts.named_parameters()))

    def run(expert: int, x: Tensor) -> Tensor:
        gate_up, down = experts.of_expert(expert, torch.float32)
        return F.linear(reference.activate(F.linear(x, gate_up), "swiglu"), down)

    return Probe.make(model, layer.mlp.gate, run, generator)


def fill_linear(linear: nn.Module, gain: float, generator: torch.Generator) -> None:
    parameters = {name: parameter.data for name, parameter in linear.named_parameters()}
    weight = parameters["weight"]
    values = torch.empty_like(weight, dtype=torch.float32).normal_(generator=generator)
    deviation = gain / weight.shape[1] ** 0.5
    if weight.itemsize == 1:
        parameters["weight_scale_inv"].fill_(deviation / _CODE_DEVIATION)
        deviation = _CODE_DEVIATION
    weight.copy_(values.clamp_(-6, 6).mul_(deviation))


def _copy_experts(experts: Weights, parameters: Mapping[str, Tensor]) -> None:
    by_leaf = {name.rpartition(".")[2]: parameter for name, parameter in parameters.items()}
    for name, values in (
        ("w13_weight", experts.gate_up),
        ("w2_weight", experts.down),
        ("w13_weight_scale_inv", experts.gate_up_scales),
        ("w2_weight_scale_inv", experts.down_scales),
    ):
        if values is not None:
            by_leaf[name].data.copy_(values)
