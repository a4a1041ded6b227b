"""Starts SGLang's own `ModelRunner` on a CPU rank, and holds small models for it."""

import functools
import importlib.util
import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch

from epmoe import reference

EXPERTS, TOP_K, HIDDEN, INNER, ROOM = 16, 3, 128, 512, 32
_COMMON = {
    "hidden_size": HIDDEN, "intermediate_size": INNER, "moe_intermediate_size": INNER,
    "num_experts_per_tok": TOP_K, "norm_topk_prob": True, "hidden_act": "silu",
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4,
    "vocab_size": 256, "max_position_embeddings": 128, "dtype": "bfloat16",
}  # fmt: skip
MODELS = {
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"], "num_experts": EXPERTS, "head_dim": 128,
    },
    "qwen2_moe": {
        "architectures": ["Qwen2MoeForCausalLM"], "num_experts": EXPERTS,
        "shared_expert_intermediate_size": INNER, "norm_topk_prob": False,
    },
    "deepseek_v3": {
        "architectures": ["DeepseekV3ForCausalLM"], "n_routed_experts": EXPERTS,
        "num_attention_heads": 8, "num_key_value_heads": 8,
        "n_shared_experts": 1, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5,
        "topk_method": "noaux_tc", "scoring_func": "sigmoid", "router_fp32": True,
        "first_k_dense_replace": 0, "moe_layer_freq": 1, "q_lora_rank": None, "kv_lora_rank": 32,
        "rope_scaling": {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64},
    },
    "mixtral": {"architectures": ["MixtralForCausalLM"], "num_local_experts": EXPERTS},
    "gpt_oss": {
        "architectures": ["GptOssForCausalLM"], "num_local_experts": EXPERTS, "head_dim": 64,
        "intermediate_size": 320, "swiglu_limit": 7.0, "sliding_window": 16,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "olmoe": {"architectures": ["OlmoeForCausalLM"], "num_experts": EXPERTS},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"]},
}  # fmt: skip
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
OPTIONS = {
    "device": "cpu", "attention_backend": "torch_native", "skip_tokenizer_init": True,
    "chunked_prefill_size": ROOM, "max_running_requests": 8, "max_total_tokens": 256,
    "disable_cuda_graph": True,
}  # fmt: skip
ENVIRONMENT = {"SGLANG_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
ENVIRONMENT["SGLANG_NCCL_SO_PATH"] = os.devnull  # if SGLang finds NCCL, it uses it even on a CPU


def environment():
    """Also spares each process the import of some 300 other models."""
    folder = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
    others = {path.stem for path in folder.iterdir()} - {*MODELS, "deepseek_v2"}
    return ENVIRONMENT | {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(others)}


def config_of(family, **changes):
    return {"model_type": family} | _COMMON | MODELS[family] | changes


@functools.cache
def _do_without_a_gpu():
    """What SGLang, outside the experts, lacks on a plain CPU or does only there."""
    from sglang.srt.eplb import expert_distribution
    from sglang.srt.layers import quantization
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.model_executor import model_runner
    from sglang.srt.models import qwen2_moe

    def add_gated(x, gate, shared, out):
        out += (x.float() @ gate.float()).sigmoid()[:, None] * shared

    quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config
    qwen2_moe.fused_gate_sigmoid_mul_add = add_gated
    expert_distribution.get_device = lambda: "cpu"
    TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda _: 1
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config
    for name in ("reduce_scatter_tensor", "all_gather_into_tensor"):
        torch.library.register_kernel(f"sglang::reg_{name}", "cpu", _collective(name))


def _collective(name):
    from sglang.srt.distributed.parallel_state import _groups

    def run(output, input, group_name):
        group = _groups[group_name]().cpu_group
        getattr(torch.distributed, name)(output.view(-1), input.flatten(), group=group)

    return run


@contextmanager
def started(rank, config, switch="1", checkpoint=None, **options):
    """A `ModelRunner` by the steps of SGLang's scheduler. With no checkpoint, on dummy weights."""
    os.environ.update(environment(), EPMOE_SGLANG=switch)
    from sglang.srt import runtime_context as context
    from sglang.srt.distributed import bootstrap, parallel_state
    from sglang.srt.managers import scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner

    scheduler.load_plugins()
    _do_without_a_gpu()
    with tempfile.TemporaryDirectory() as folder:
        if checkpoint is not None:
            folder = rank.gather(folder)[0]  # only rank 0 saves
            checkpoint.save_pretrained(folder)
            rank.barrier()
            options["load_format"] = "auto"
        else:
            Path(folder, "config.json").write_text(json.dumps(config))
        if config["model_type"] == "gpt_oss":  # it insists, though only its block is run
            options["attention_backend"] = "triton"
        options = OPTIONS | {"tp_size": rank.size, "load_format": "dummy"} | options
        arguments = scheduler.ServerArgs(model_path=folder, **options)
        place = context.SpawnRanks(world_rank=rank.index, gpu_id=0)
        try:
            context.publish(arguments, role="scheduler", ranks=place)
            model = scheduler.ModelConfig.from_server_args(arguments)
            scheduler.initialize_moe_config()
            # The rest of `init_parallel_runtime` wants a NUMA node for each rank.
            bootstrap._init_parallel_groups(
                backend="gloo", dist_init_method="env://", server_args=arguments, gpu_id=0
            )
            bootstrap.init_layer_runtime(model_config=model)
            runner = ModelRunner(model, 0.5, gpu_id=0, nccl_port=0, server_args=arguments)
            eager = torch.compiler.set_stance("force_eager")  # or SGLang compiles its top-k
            with runner.model_context(), torch.no_grad(), eager:
                yield runner
        finally:
            parallel_state.destroy_model_parallel()
            context.reset_context()


@contextmanager
def padded_after(count):
    """As in a graph's batch, whose rows from `count` on are padding."""
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    real = torch.tensor(count, dtype=torch.int32)
    with forward_context(ForwardContext(None, moe_num_token_non_padded=lambda: real)):
        yield


def run_block(runner, x):
    """The block, and the sum over ranks where SGLang leaves that to the next step."""
    from sglang.srt.layers.moe import get_moe_a2a_backend, utils

    block = block_of(runner)
    torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty then gives NaN
    try:
        out = block(x)
    finally:
        torch.use_deterministic_algorithms(False)
    summed = getattr(block, "reduce_results", False) or block.experts.reduce_results
    if get_moe_a2a_backend().is_none() and not summed and len(x):
        out = utils.sum_post_experts_output(out)
    return out


def prefill_and_decode(runner, prompt, following):
    """The whole model's logits after `prompt`, and after one more token."""
    from sglang.benchmark import model_batch

    runner.alloc_memory_pool()
    runner.init_attention_backends()
    runner.init_cuda_graphs()
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(1, len(prompt), [prompt])
    requests[0].rid = "0"
    _, first, batch = model_batch.extend(requests, runner)
    first = first.clone()
    return torch.cat([first, model_batch.decode(torch.tensor([following]), batch, runner)[1]])


def block_of(runner, index=1):
    layer = runner.model.model.layers[index]
    return getattr(layer, "block_sparse_moe", None) or layer.mlp


class Weights:
    """One layer's checkpoint, the same on every rank, and what its block should return."""

    def __init__(self, config, seed=0):
        random = torch.Generator().manual_seed(seed)
        self.config, self.dtype = config, getattr(torch, config["dtype"])
        self.family, self.fp8 = config["model_type"], "quantization_config" in config

        def draw(*shape):
            return (torch.randn(shape, generator=random) / shape[-1] ** 0.5).to(self.dtype)

        # Exact in bf16, fp16 and fp32.
        self.gate = torch.randint(-64, 65, (EXPERTS, HIDDEN), generator=random).div(512)
        self.bias, self.shared_gate = draw(EXPERTS).float(), draw(1, HIDDEN)
        # The last is the shared expert.
        self.gate_up = draw(EXPERTS + 1, 2 * INNER, HIDDEN)
        self.down = draw(EXPERTS + 1, HIDDEN, INNER)
        self.scales = [[None] * (EXPERTS + 1)] * 2
        if self.fp8:
            self.scales = [
                torch.rand(EXPERTS + 1, t.shape[1] // 128, t.shape[2] // 128, generator=random)
                .add(0.5)
                .div(64)
                for t in (self.gate_up, self.down)
            ]
            self.gate_up, self.down = (
                t.mul(64).to(torch.float8_e4m3fn) for t in (self.gate_up, self.down)
            )

    def load_into(self, runner, index=1):
        """Through the model's own loader, after the plugin has taken the dummy weights."""
        block, parts = "mlp", ("gate_proj", "up_proj", "down_proj")
        if self.family == "mixtral":
            block, parts = "block_sparse_moe", ("w1", "w3", "w2")
        tensors = {"gate.weight": self.gate}
        names = [f"experts.{e}" for e in range(EXPERTS)]
        if self.family == "deepseek_v3":
            names.append("shared_experts")
            tensors["gate.e_score_correction_bias"] = self.bias
        if self.family == "qwen2_moe":
            names.append("shared_expert")
            tensors["shared_expert_gate.weight"] = self.shared_gate
        kinds = {"weight": (self.gate_up, self.down)}
        if self.fp8:
            kinds["weight_scale_inv"] = self.scales
        for e, name in enumerate(names):
            for kind, (gate_up, down) in kinds.items():
                for part, tensor in zip(parts, (*gate_up[e].chunk(2), down[e]), strict=True):
                    tensors[f"{name}.{part}.{kind}"] = tensor
        prefix = f"model.layers.{index}.{block}."
        runner.model.load_weights([(prefix + name, t) for name, t in tensors.items()])

    def tokens(self, count, seed):
        """With no near tie among the experts, which two routers might break differently."""
        x = torch.randn(8 * count + 8, HIDDEN, generator=torch.Generator().manual_seed(seed))
        x = x.to(self.dtype)
        best = (x.double() @ self.gate.double().T).topk(TOP_K + 1).values
        return x[best[:, -2] - best[:, -1] > 0.05][:count]

    def route(self, x):
        logits, options = x.double() @ self.gate.double().T, {}
        if self.family == "deepseek_v3":
            options = {"scoring": "sigmoid", "bias": self.bias, "groups": 4, "top_groups": 2}
            options["scale"] = self.config["routed_scaling_factor"]
        return reference.route(logits, TOP_K, renormalize=self.config["norm_topk_prob"], **options)

    def verify(self, out, x, activation="swiglu"):
        weights, ids = self.route(x)
        shares = torch.zeros(len(x), EXPERTS + 1).double().scatter(1, ids.long(), weights.double())
        if self.family == "deepseek_v3":
            shares[:, -1] = 1
        if self.family == "qwen2_moe":
            shares[:, -1:] = (x.double() @ self.shared_gate.double().T).sigmoid()
        rows = reference.dequantize(*reference.quantize(x, "fp8")) if self.fp8 else x
        wanted = torch.zeros_like(x, dtype=torch.float64)
        for e in shares.any(0).nonzero()[:, 0]:
            scales = {"gate_up_scales": self.scales[0][e], "down_scales": self.scales[1][e]}
            y = reference.expert(rows, self.gate_up[e], self.down[e], activation, **scales)
            wanted += shares[:, e, None] * y
        assert out.shape == x.shape and out.dtype == x.dtype
        error = (out.double() - wanted).norm(dim=1) / wanted.norm(dim=1)
        assert (error < (0.03 if self.fp8 else 0.015)).all(), error
