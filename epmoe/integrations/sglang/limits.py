"""What the plugin refuses at start-up."""

from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK, routing_simulation_enabled
from torch import nn

from epmoe.config import FP8_GROUP, MAX_RANKS
from epmoe.errors import ConfigError
from epmoe.formats import BLOCK_FP8
from epmoe.integrations.layouts import Layout
from epmoe.integrations.sglang.weights import activation_of, name_of
from epmoe.packing import GROUP

# Who scales and sums the experts' output is up to each block, and some reach past `FusedMoE`.
# So only these are served. The value says whether the block has a path for an all-to-all.
_BLOCKS = {
    "qwen3_moe.Qwen3MoeSparseMoeBlock": True,
    "qwen2_moe.Qwen2MoeSparseMoeBlock": True,
    "deepseek_v2.DeepseekV2MoE": True,
    "mixtral.MixtralMoE": False,
    "gpt_oss.GptOssSparseMoeBlock": False,
}
# Of SGLang's `MoeRunnerConfig`: the only value that is served.
_PLAIN_EXPERTS = {
    "activation": "silu",
    "is_gated": True,
    "apply_router_weight_on_input": False,
    "no_combine": False,
    "no_combine_rows": False,
    "gemm1_beta": None,
}


def refuse(found: dict[str, Any], where: str = "") -> None:
    """Raises for the keys whose values are true."""
    if names := [name for name, present in found.items() if present]:
        raise ConfigError(f"EPMOE_SGLANG=1 cannot serve {'; '.join(names)}{where}")


def _flags(bag: Any, *names: str) -> dict[str, Any]:
    return {f"--{name.replace('_', '-')}": getattr(bag, name) for name in names}


def require_supported_options() -> None:
    run, lora = context.get_exec(), context.get_lora()
    prefill_graphs = run.graph.cuda_graph_config.prefill.backend
    refuse(
        _flags(run.moe, "elastic_ep_backend", "enable_paged_experts", "kt_weight_path")
        | _flags(run.moe, "enable_waterfill", "enable_fused_moe_sum_all_reduce", "deepep_config")
        | _flags(run.overlap, "enable_two_batch_overlap", "enable_single_batch_overlap")
        | _flags(run.graph, "enable_torch_compile", "cuda_graph_persistence")
        | _flags(run.features, "enable_memory_saver")
        | _flags(run.kernel, "enable_nvidia_megakernel")
        | _flags(run.comm, "enable_symm_mem")
        | _flags(run.deterministic, "enable_deterministic_inference")
        | _flags(run.offload, "cpu_offload_gb")
        | {
            "--offload-group-size": run.offload.offload_group_size > 0,
            "--enable-lora": lora.enable_lora or lora.lora_paths,
            "--dwdp-size": context.get_parallel().dwdp_size > 1,
            "--deepep-mode": run.moe.deepep_mode != "auto",
            "--deepep-dispatcher-output-dtype": run.moe.deepep_dispatcher_output_dtype != "auto",
            "--expert-distribution-recorder-mode stat_approx": (
                run.moe.expert_distribution_recorder_mode == "stat_approx"
            ),
            "tc_piecewise prefill graphs": prefill_graphs == "tc_piecewise",
        }
    )


def require_supported_exchange() -> None:
    """These outgrow the window's one round, or use a step's results before they are checked."""
    parallel = context.get_parallel()
    refuse(
        {
            "--nnodes above 1": parallel.nnodes > 1,
            f"--tp-size above {MAX_RANKS}": parallel.tp_size > MAX_RANKS,
            "--ep-size other than --tp-size": parallel.moe_ep_size != parallel.tp_size,
            "--pp-size above 1": parallel.pp_size > 1,
            "--attn-cp-size above 1": parallel.attn_cp_size > 1,
            "--chunked-prefill-size -1": not context.max_prefill_buffer_tokens(),
            "--disaggregation-mode": context.get_disagg().disaggregation_mode != "null",
        }
        | _flags(context.get_spec(), "speculative_algorithm")
        | _flags(context.get_exec().dllm, "dllm_algorithm"),
        " with --moe-a2a-backend deepep",
    )


def require_plain_class(layer: nn.Module, own_method: Any) -> None:
    refuse(
        {
            f"experts of the class {type(layer).__name__}": type(layer) is not FusedMoE,
            f"experts that run {type(own_method).__name__}": own_method is not None,
        }
    )


def require_supported_experts(layer: Any) -> None:
    a2a, runner = get_moe_a2a_backend().value, get_moe_runner_backend().value
    refuse(
        {
            f"--moe-a2a-backend {a2a} (pass none or deepep)": a2a not in ("none", "deepep"),
            f"--moe-runner-backend {runner} (pass triton)": runner not in ("auto", "triton"),
        }
    )
    if a2a != "none":
        require_supported_exchange()
    found = {
        f"{name}={getattr(layer.moe_runner_config, name)!r}": True
        for name, served in _PLAIN_EXPERTS.items()
        if getattr(layer.moe_runner_config, name) != served
    }
    if activation_of(run := layer.moe_runner_config) is None:
        names = "gemm1_alpha", "gemm1_clamp_limit", "swiglu_limit"
        found[", ".join(f"{name}={getattr(run, name)}" for name in names)] = True
    found[f"{layer.params_dtype}"] = layer.params_dtype not in (torch.bfloat16, torch.float16)
    refuse(found, f" in layer {layer.layer_id}")


def require_supported_weights(layer: Any, stock: Any, layout: Layout | None) -> None:
    """`stock` is the method that SGLang chose for them."""
    name, where = name_of(layer, stock), f" in layer {layer.layer_id}"
    refuse({f"weights of {name}": layout is None}, where)
    assert layout is not None
    format, inner = layout.format, layer.intermediate_size_per_partition
    as_gpt_oss = name == "Mxfp4MoEMethod" and layer.params_dtype == torch.bfloat16
    found = {
        f"expert biases or interleaved rows on {format.name} weights in {layer.params_dtype}": (
            (layer.with_bias or layout.interleaved) and not as_gpt_oss
        ),
        f"the hidden size {layer.hidden_size}, no multiple of {format.size_multiple}": (
            layer.hidden_size % format.size_multiple
        ),
    }
    if name == "Fp8MoEMethod":
        found["MXFP8 weights"] = stock.use_mxfp8
        found["quantising while loading"] = not stock.quant_config.is_checkpoint_fp8_serialized
    multiple = GROUP if format.packed > 1 and not layout.interleaved else 1
    if format is BLOCK_FP8:
        block, multiple = stock.weight_block_size, FP8_GROUP
        found[f"FP8 with weight_block_size={block}"] = list(block or ()) != [FP8_GROUP] * 2
    cut = f"{format.name} experts cut to {inner} columns, no multiple of {multiple}"
    refuse(found | {f"{cut} (raise --ep-size)": inner % multiple}, where)


def require_known_block(block: nn.Module, exchanges: bool) -> None:
    kind = type(block)
    name = f"{kind.__module__.removeprefix('sglang.srt.models.')}.{kind.__name__}"
    refuse({f"{name}, only {', '.join(_BLOCKS)}": name not in _BLOCKS})
    refuse({f"{name} with --moe-a2a-backend deepep": exchanges and not _BLOCKS[name]})


def require_distinct_ids(chooser: nn.Module, layer: Any) -> None:
    """For ranks with too few experts to take a token's repeated ids. A top-k repeats none."""
    refuse(
        {
            f"routing by {type(chooser).__name__}": type(chooser) is not TopK,
            "simulated routing": routing_simulation_enabled(),
        },
        f", which can repeat an id, with top_k={layer.top_k} above a rank's "
        f"{layer.num_local_experts} experts",
    )
