"""One rank of a real vLLM engine. Its one argument is a job as JSON: see test_vllm_engines.py.

It scores fixed tokens, and rewrites its report after each part, so a late failure loses little.
"""

import faulthandler
import itertools
import json
import os
import random
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import torch

from integrations.servers.checkpoints import VOCABULARY

RANK, DECODED = int(os.environ["RANK"]), 24
# Sequences, and the data-parallel rank of each. The later batches leave rank 1 idle, and are
# padded to a captured size or not.
BATCHES = [{s: int(s % 3 == 0) for s in range(57)}, dict.fromkeys(range(57, 62), 0), {62: 0}]
START = time.monotonic()


def arguments(job):
    common = dict(
        skip_tokenizer_init=True,
        enable_trace_replay=True,
        max_model_len=128,
        max_num_batched_tokens=1024,
        max_num_seqs=64,
        enable_prefix_caching=False,
        # A fixed cache: free memory cannot be measured while other engines start.
        gpu_memory_utilization=0.04,
        kv_cache_memory_bytes=1 << 27,
        enable_extensible_kv_cache=False,
        attention_backend="FLASH_ATTN",
        disable_custom_all_reduce=True,
        compilation_config={"cudagraph_capture_sizes": [1, 8, 64]},
        kernel_config={"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
    )
    if not job["compiled"]:
        common["compilation_config"] |= {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    if job["ranks"] > 1:
        common["distributed_executor_backend"] = "external_launcher"
    return common | job["options"]


def start(job):
    from vllm import LLM, ModelRegistry
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
    from vllm.model_executor.models.glm4_moe import Glm4MoeForCausalLM
    from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    # Or a further process inspects them.
    for model in (Glm4MoeForCausalLM, GptOssForCausalLM, Qwen3MoeForCausalLM):
        ModelRegistry.register_model(model.__name__, model)
    if not find_spec("cutlass"):  # which vLLM's fp32 gate needs, unless it uses torch's GEMM
        GateLinear._register_sm90_bf16x3_warmup = lambda gate: vars(gate).update(
            allow_bf16x3_router_gemm=False
        )
    if job["plugin"]:
        from epmoe.integrations.vllm import exchanges

        exchanges._TIMEOUT = 20.0 if job["dies"] else 90.0  # so that a stuck kernel ends in time
    return LLM(job["model"], **arguments(job))


def submit(engine, sequence, phase, decoded=DECODED):
    """Returns the tokens to be scored. One request cannot have both kinds scored."""
    from vllm import SamplingParams

    tokens = random.Random(sequence).choices(range(2, VOCABULARY), k=20 + sequence % 23 + decoded)
    prompt, rest = tokens[:-decoded], tokens[-decoded:]
    options = {"max_tokens": 1, "prompt_logprobs": 1}
    if phase == "decode":
        options = {"max_tokens": decoded, "trace_decode_token_ids": rest, "logprobs": 1}
    sampling = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options)
    engine.add_request(str(sequence), {"prompt_token_ids": prompt}, sampling)
    return rest if phase == "decode" else prompt


def score(engine, job, batches):
    """The log-probabilities of this rank's sequences, by phase."""
    split, scores = "data_parallel_size" in job["options"], {"prefill": {}, "decode": {}}
    for batch, phase in itertools.product(batches, scores):
        mine = [sequence for sequence, rank in batch.items() if rank == RANK or not split]
        tokens = {str(sequence): submit(engine, sequence, phase) for sequence in mine}
        while engine.has_unfinished_requests():
            for done in [output for output in engine.step() if output.finished]:
                found = done.outputs[0].logprobs if phase == "decode" else done.prompt_logprobs
                # A prompt's first token has none, and the first after it comes from the prefill.
                pairs = list(zip(tokens[done.request_id], found, strict=True))[1:]
                scores[phase][done.request_id] = [row[token].logprob for token, row in pairs]
    return scores


def zero_some_experts(model):
    for name, weight in model.named_parameters():
        if name.endswith("w2_weight"):
            weight.data[::8].view(torch.uint8).zero_()


def expert_order(llm):
    """Under EPLB, the logical expert in each physical slot."""
    state = llm.collective_rpc(lambda worker: worker.model_runner.eplb.state)[0]
    return state and [m.physical_to_logical_map.tolist() for m in state.model_states.values()]


def lose_a_peer(engine):
    """Rank 1 agrees to a decode step and leaves. Rank 0's replay of it runs no layer code."""
    from epmoe import PeerError

    def leave(_):
        torch.cuda.synchronize()
        os._exit(0)

    if RANK == 1:
        engine.engine_core.execute_dummy_batch()  # beside the prefill
        torch.cuda.CUDAGraph.replay = leave
        engine.engine_core.execute_dummy_batch()
        return "rank 1 replayed no graph"
    submit(engine, 0, "decode", decoded=2)
    try:
        for _ in range(4):
            if any(output.finished for output in engine.step()):
                break
    except PeerError as error:
        return f"PeerError: {error}"
    return "no error"


def main(job):
    from epmoe.integrations.vllm.report import layer_paths
    from epmoe.jit import launcher

    report, replays, replay = {}, [], torch.cuda.CUDAGraph.replay

    def record(**parts):
        report.update(parts)
        Path(job["reports"], f"{job['name']}.{RANK}.json").write_text(json.dumps(report))
        print(f"[{time.monotonic() - START:.0f} s] recorded {', '.join(parts)}", flush=True)

    llm = start(job)
    engine, kernels, order = llm.llm_engine, set(launcher._loaded), expert_order(llm)
    record(paths=llm.apply_model(layer_paths)[0], kernels=len(kernels))
    torch.cuda.CUDAGraph.replay = lambda graph: (replays.append(1), replay(graph))[1]
    record(
        scores=score(engine, job, BATCHES),
        replays=len(replays),
        late_kernels=[str(key) for key in set(launcher._loaded) - kernels],
        experts_moved=expert_order(llm) != order,
    )
    if job["plugin"]:
        llm.apply_model(zero_some_experts)
        record(control=score(engine, job, BATCHES[:1]))
    if job["dies"]:
        record(death=lose_a_peer(engine))
    elif job["ranks"] > 1:  # rank 0 holds the store
        from vllm.distributed import get_world_group

        torch.cuda.synchronize()
        get_world_group().barrier()


if __name__ == "__main__":
    job, status = json.loads(sys.argv[1]), 0
    faulthandler.enable()
    faulthandler.dump_traceback_later(job["seconds"], exit=True)
    try:
        main(job)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # the engine's own shutdown can wait for ranks that have gone
