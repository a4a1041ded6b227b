"""gpt-oss-20b's shape in MXFP4, with weights made from a seed as in `seeded`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe import pack_4bit, reference
from epmoe.cli.bench.serve.seeded import ATTENTION_GAIN, Probe, fill_ends, fill_linear
from epmoe.cli.four_bit import GROUP, random_four_bit
from epmoe.cli.settings import Model
from epmoe.formats import MXFP4

LAYERS, _VOCABULARY = 24, 201088
_HEADS, _KV_HEADS, _HEAD_SIZE = 64, 8, 64
_BIAS_DEVIATION = 0.1  # a lost bias shows, and no expert becomes everyone's choice


def config_json(model: Model, layers: int) -> dict[str, Any]:
    return {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "dtype": "bfloat16",
        "vocab_size": _VOCABULARY,
        "eos_token_id": 200002,
        "tie_word_embeddings": False,
        "num_hidden_layers": layers,
        "layer_types": [("sliding_attention", "full_attention")[n % 2] for n in range(layers)],
        "sliding_window": 128,
        "hidden_size": model.hidden,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "head_dim": _HEAD_SIZE,
        "max_position_embeddings": 131072,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 150000.0,
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "intermediate_size": model.intermediate,
        "num_local_experts": model.num_experts,
        "num_experts_per_tok": model.top_k,
        "swiglu_limit": 7.0,
        "quantization_config": {"quant_method": "mxfp4"},
    }


def weight_bytes(model: Model, layers: int) -> int:
    dense = layers * 2 * (_HEADS + _KV_HEADS) * _HEAD_SIZE + 2 * _VOCABULARY
    experts = layers * 3 * model.num_experts * model.intermediate * model.hidden
    return 2 * dense * model.hidden + experts // 2 + experts // GROUP


@torch.no_grad()
def fill(served: Any, model: Model, seed: int) -> Probe:
    """Fill vLLM's model as a checkpoint would, before any back end rearranges its weights."""
    generator = fill_ends(served, served.model.embedding, seed)
    for layer in reversed(served.model.layers):  # the probe is of the last one filled
        gate, experts = layer.mlp.router, layer.mlp.experts.routed_experts
        fill_linear(layer.attn.qkv_proj, 1, generator)
        fill_linear(layer.attn.o_proj, ATTENTION_GAIN, generator)
        fill_linear(gate, 1, generator)
        for bias in (gate.bias, experts.w13_bias, experts.w2_bias):
            bias.data.normal_(0, _BIAS_DEVIATION, generator=generator)
        for matrix in ("w13", "w2"):
            codes, scales, _ = _tensors(experts, matrix)
            shape = *scales.shape[:2], GROUP * scales.shape[2]
            drawn = random_four_bit("mxfp4", shape, torch.bfloat16, generator)
            codes.copy_(drawn[0])
            scales.copy_(drawn[1])

    def project(x: Tensor, matrix: str, expert: int) -> Tensor:
        codes, scales, bias = (tensor[expert] for tensor in _tensors(experts, matrix))
        return F.linear(x, MXFP4.dequantize(*pack_4bit(codes, scales)).float(), bias.float())

    def run(expert: int, x: Tensor) -> Tensor:
        alternating = project(x, "w13", expert)
        projected = torch.cat([alternating[:, 0::2], alternating[:, 1::2]], 1)
        return project(reference.activate(projected, model.activation), "w2", expert)

    return Probe.make(model, gate, run, generator)


def _tensors(experts: Any, matrix: str) -> list[Tensor]:
    return [getattr(experts, f"{matrix}_{end}").data for end in ("weight", "weight_scale", "bias")]
