"""Checkpoints of two layers with seeded weights, in which the experts matter to the logits."""

import json

import torch
from safetensors.torch import save_file

from epmoe.cli.bench.serve import gpt_oss
from epmoe.cli.settings import Model

LAYERS, VOCABULARY = 2, 1024
_COMMON = {
    "dtype": "bfloat16", "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "head_dim": 128,
    "hidden_act": "silu", "attention_bias": False, "norm_topk_prob": True, "rms_norm_eps": 1e-6,
    "max_position_embeddings": 512, "rope_theta": 1e6, "tie_word_embeddings": False,
    "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None, "intermediate_size": 1024,
}  # fmt: skip
_QWEN = _COMMON | {  # the shape of Qwen3-30B-A3B
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "hidden_size": 2048,
    "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128,
    "num_experts_per_tok": 8, "moe_intermediate_size": 768, "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}  # fmt: skip
_GLM = _COMMON | {  # a shared expert, grouped sigmoid routing, and a gate outside the runner
    "architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe", "hidden_size": 1024,
    "num_attention_heads": 8, "num_key_value_heads": 2, "use_qk_norm": True,
    "n_routed_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256,
    "n_shared_experts": 1, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 0, "num_nextn_predict_layers": 0, "partial_rotary_factor": 0.5,
}  # fmt: skip
_DENSE = ["mlp.gate", *(f"self_attn.{letter}_proj" for letter in "qkvo")]
_FP8 = {
    "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": [f"model.layers.{n}.{m}" for n in range(LAYERS) for m in _DENSE],
}  # fmt: skip
_GPT_OSS = gpt_oss.config_json(
    Model(name="gpt_oss_20b", num_experts=32, top_k=4, hidden=2880, intermediate=2880), LAYERS
)
MODELS = {"qwen": _QWEN, "fp8": _QWEN | {"quantization_config": _FP8}, "glm": _GLM}
MODELS["gpt_oss"] = _GPT_OSS | {"vocab_size": VOCABULARY, "eos_token_id": 1}


def write(folder, config):
    random, tensors = torch.Generator().manual_seed(0), {}
    pool = torch.randn(1 << 24, generator=random)  # matrices are cut from it, which is quick
    hidden, head = config["hidden_size"], config["head_dim"]
    inner = config.get("moe_intermediate_size", config["intermediate_size"])

    def matrix(name, rows, columns, std=None, fp8=False):
        start = int(torch.randint(len(pool) - rows * columns, (), generator=random))
        values, std = pool[start:][: rows * columns].view(rows, columns), std or columns**-0.5
        if fp8:
            scales = 0.5 + torch.rand(rows // 128, columns // 128, generator=random)
            tensors[f"{name}.weight_scale_inv"] = scales * std
        tensors[f"{name}.weight"] = (
            values.to(torch.float8_e4m3fn) if fp8 else (values * std).bfloat16()
        )

    def expert(name):
        for part, shape in (("gate", 1), ("up", 1), ("down", -1)):
            matrix(
                f"{name}.{part}_proj",
                *(inner, hidden)[::shape],
                fp8="quantization_config" in config,
            )

    def bias(name, *shape):
        tensors[name] = (0.1 * torch.randn(shape, generator=random)).bfloat16()

    def gpt_oss_experts(name, rows, columns):
        """A row's norm is about 1. All experts are cut from one stream of codes."""
        size = rows * columns // 2
        codes = torch.randint(256, (size + experts,), generator=random, dtype=torch.uint8)
        blocks = torch.stack([codes[e : e + size] for e in range(experts)])
        tensors[f"{name}_blocks"] = blocks.view(experts, rows, -1, 16)
        grid = experts, rows, columns // 32
        tensors[f"{name}_scales"] = torch.randint(119, 121, grid, generator=random).byte()
        bias(f"{name}_bias", experts, rows)

    def norm(name, size):
        tensors[f"{name}.weight"] = torch.ones(size, dtype=torch.bfloat16)

    matrix("model.embed_tokens", VOCABULARY, hidden, std=1)
    matrix("lm_head", VOCABULARY, hidden)
    norm("model.norm", hidden)
    queries, keys = (head * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    experts = config.get("num_experts") or config.get("n_routed_experts")
    experts = experts or config["num_local_experts"]
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        for letter, rows in (("q", queries), ("k", keys), ("v", keys)):
            matrix(f"{layer}.self_attn.{letter}_proj", rows, hidden)
        matrix(f"{layer}.self_attn.o_proj", hidden, queries)
        if config["model_type"] == "gpt_oss":
            for letter, rows in (("q", queries), ("k", keys), ("v", keys), ("o", hidden)):
                bias(f"{layer}.self_attn.{letter}_proj.bias", rows)
            bias(f"{layer}.self_attn.sinks", config["num_attention_heads"])
            matrix(f"{layer}.mlp.router", experts, hidden)
            bias(f"{layer}.mlp.router.bias", experts)
            gpt_oss_experts(f"{layer}.mlp.experts.gate_up_proj", 2 * inner, hidden)
            gpt_oss_experts(f"{layer}.mlp.experts.down_proj", hidden, inner)
            continue
        norm(f"{layer}.self_attn.q_norm", head)
        norm(f"{layer}.self_attn.k_norm", head)
        matrix(f"{layer}.mlp.gate", experts, hidden)
        for index in range(experts):
            expert(f"{layer}.mlp.experts.{index}")
        if "n_shared_experts" in config:
            expert(f"{layer}.mlp.shared_experts")
            correction = 0.1 * torch.rand(experts, generator=random)
            tensors[f"{layer}.mlp.gate.e_score_correction_bias"] = correction
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
