"""A vLLM engine in this process: how it starts, and how its steps are checked and timed."""

import json
import random
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import torch

from epmoe.cli.bench.cells import DECODE_SEQUENCES, GPT_OSS_SEQUENCES, PREFILL_TOKENS
from epmoe.cli.bench.checking import require, require_close_rows
from epmoe.cli.bench.contest import OURS
from epmoe.cli.bench.serve import gpt_oss, seeded
from epmoe.cli.bench.serve.plan import CACHE_BYTES_PER_LAYER, Setup

PREFILLS_PER_TURN = 5
_PROMPT_TOKENS = 8
_CHECKED_STEPS, _CHECKED_PREFILLS, _TIMED_STEPS = 12, 4, 24
_RAMP = 3  # steps at either end of a run, while the engine's pipeline fills and drains
# Roundings give up to 0.015 in bf16 and 0.06 in FP8; a lost pair gives about 0.3.
_TOLERANCE, _FP8_TOLERANCE = 0.03, 0.1


def config_json(setup: Setup) -> dict[str, Any]:
    if setup.is_gpt_oss:
        return gpt_oss.config_json(setup.model, setup.layers)
    return seeded.config_json(setup.model, setup.layers, setup.fp8)


def engine_arguments(setup: Setup, total_bytes: int) -> dict[str, Any]:
    """For `vllm.LLM`. The two sides differ in none of them."""
    kernels: dict[str, Any] = {"enable_jit_warmup": False, "enable_cutedsl_warmup": False}
    if setup.fp8:  # DeepGEMM would compile the attention's projections for minutes
        kernels["linear_backend_per_quant"] = {"fp8_block_w8a8": "cutlass"}
    sequences = GPT_OSS_SEQUENCES if setup.is_gpt_oss else DECODE_SEQUENCES
    compilation: dict[str, Any] = {"cudagraph_capture_sizes": list(sequences)}
    if setup.is_rehearsal:  # what torch.compile caches is of no use to another model
        compilation |= {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    return {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_model_len": PREFILL_TOKENS + 64,
        "max_num_batched_tokens": PREFILL_TOKENS,
        "max_num_seqs": max(sequences),
        "enable_prefix_caching": False,
        # vLLM cannot measure free memory while other engines start, so the cache has a fixed size.
        "gpu_memory_utilization": min(setup.weight_bytes / total_bytes, 1.0),
        "kv_cache_memory_bytes": setup.layers * CACHE_BYTES_PER_LAYER,
        "enable_extensible_kv_cache": False,
        "attention_backend": "FLASH_ATTN",
        "moe_backend": setup.backend,
        "compilation_config": compilation,
        "kernel_config": kernels,
    }


def prompts(tokens: int, seed: int) -> list[list[int]]:
    """A cell's prompts. Their last tokens lie so far apart that no two sequences share a token."""
    sequences, length = (1, tokens) if tokens == PREFILL_TOKENS else (tokens, _PROMPT_TOKENS)
    draw = random.Random(seed)
    lasts = draw.sample(range(0, seeded.VOCABULARY - 64, 64), sequences)
    return [[*draw.choices(range(seeded.VOCABULARY), k=length - 1), last] for last in lasts]


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union: kernels overlap under dependent launch."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


@dataclass
class _Run:
    times: list[float]  # its start, then the end of each step that gave every sequence a token
    log_probabilities: list[float]


class Engine:
    """In its methods, `tokens` is a cell's: the sequences of a decode step, or the prefill."""

    def __init__(self, setup: Setup, seed: int, folder: Path) -> None:
        """Only imports, so that an engine can do this while it waits for memory."""
        from vllm import LLM
        from vllm.plugins import load_general_plugins

        load_general_plugins()  # before the modules that a plugin may change
        self._setup, self._seed, self._folder, self._llm = setup, seed, folder, LLM
        self._names, self._draws = count(), Counter[int]()
        self._replace_dummy_weights()
        if setup.is_gpt_oss:  # or vLLM imports itself once more, in a process that inspects it
            from vllm.model_executor.models import ModelRegistry
            from vllm.model_executor.models.gpt_oss import GptOssForCausalLM

            ModelRegistry.register_model(GptOssForCausalLM.__name__, GptOssForCausalLM)

    def _replace_dummy_weights(self) -> None:
        from vllm.model_executor.model_loader import register_model_loader
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
        from vllm.utils.torch_utils import set_default_torch_dtype

        def fill(model: Any) -> None:
            self._model, setup = model, self._setup
            with set_default_torch_dtype(torch.float32):
                if setup.is_gpt_oss:
                    self._probe = gpt_oss.fill(model, setup.model, self._seed)
                else:
                    self._probe = seeded.fill(model, setup.model, setup.fp8, self._seed)

        class SeededLoader(DummyModelLoader):
            def load_weights(self, model: Any, model_config: Any) -> None:
                super().load_weights(model, model_config)
                fill(model)

        register_model_loader("dummy")(SeededLoader)

    def start(self) -> str:
        """Returns what serves the experts."""
        setup = self._setup
        (self._folder / "config.json").write_text(json.dumps(config_json(setup)))
        arguments = engine_arguments(setup, torch.cuda.get_device_properties(0).total_memory)
        self._server = self._llm(str(self._folder), **arguments)
        return self._plugin_path() if setup.side == OURS else self._stock_backend()

    def _plugin_path(self) -> str:
        from epmoe.integrations.vllm.report import layer_paths

        paths = layer_paths(self._model)
        served = sum(path.startswith(("fused", "staged")) for path in paths)
        require(
            served == self._setup.layers,
            f"epmoe's layer serves {served} of {self._setup.layers} layers: {sorted(set(paths))}",
        )
        return "; ".join(dict.fromkeys(paths))

    def _stock_backend(self) -> str:
        methods = (getattr(module, "quant_method", None) for module in self._model.modules())
        kernels = (getattr(method, "moe_kernel", None) for method in methods)
        names = (type(kernel.fused_experts).__name__ for kernel in kernels if kernel is not None)
        return next(names, self._setup.backend)

    def check(self, tokens: int) -> list[float]:
        """Check the first MoE block and warm up. Returns log-probabilities of whole steps."""
        from vllm.config import set_current_vllm_config
        from vllm.forward_context import set_forward_context

        config = self._server.llm_engine.vllm_config
        with (
            torch.inference_mode(),
            set_current_vllm_config(config),
            set_forward_context(None, config, num_tokens=tokens),
        ):
            out = self._model.model.layers[0].mlp(self._probe.x[:tokens].clone())
            tolerance = _FP8_TOLERANCE if self._setup.fp8 else _TOLERANCE
            require_close_rows(out, self._probe.expected[:tokens], tolerance)
        return self._log_probabilities(tokens)

    def control(self, tokens: int) -> list[float]:
        """The same log-probabilities, with zeros for the experts' input in every third layer."""
        norms = [layer.post_attention_layernorm.weight for layer in self._model.model.layers][1::3]

        def set_gains(gain: float) -> None:
            with torch.inference_mode():
                for norm in norms:
                    norm.data.fill_(gain)

        set_gains(0)
        try:
            return self._log_probabilities(tokens)
        finally:
            set_gains(1)

    def wall_times(self, tokens: int) -> list[float]:
        """One turn's steps, in microseconds."""
        if tokens == PREFILL_TOKENS:
            runs = [self._generate(self._next(tokens), 1).times for _ in range(PREFILLS_PER_TURN)]
            return [1e6 * (times[-1] - times[0]) for times in runs]
        times = self._generate(self._next(tokens), _TIMED_STEPS + 2 * _RAMP).times
        require(len(times) > _TIMED_STEPS, f"only {len(times) - 1} steps held all the sequences")
        return [1e6 * (end - start) for start, end in pairwise(times[_RAMP:-_RAMP])]

    def busy_times(self, tokens: int) -> list[float]:
        """Microseconds of a prefill in which the GPU works. Profiling slows all later launches."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._generate(self._next(tokens), 1)
        spans = [
            (event.time_range.start, event.time_range.end)
            for event in profile.events() or ()
            if event.device_type.name == "CUDA" and not event.is_user_annotation
        ]
        if len(spans) < self._setup.layers:
            raise RuntimeError(f"torch.profiler saw only {len(spans)} kernels")
        return [covered(spans)]

    def _next(self, tokens: int) -> list[list[int]]:
        """New prompts for each run, and the same ones in every engine."""
        self._draws[tokens] += 1
        return prompts(tokens, self._seed + _CHECKED_PREFILLS + self._draws[tokens])

    def _log_probabilities(self, tokens: int) -> list[float]:
        runs, steps = (_CHECKED_PREFILLS, 1) if tokens == PREFILL_TOKENS else (1, _CHECKED_STEPS)
        done = (self._generate(prompts(tokens, self._seed + n), steps, 1) for n in range(runs))
        return [value for run in done for value in run.log_probabilities]

    def _generate(
        self, batch: Sequence[list[int]], steps: int, logprobs: int | None = None
    ) -> _Run:
        from vllm import SamplingParams

        engine = self._server.llm_engine
        greedy = SamplingParams(
            temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False, logprobs=logprobs
        )
        named = {str(next(self._names)): prompt for prompt in batch}
        for name, prompt in named.items():
            engine.add_request(name, {"prompt_token_ids": prompt}, greedy)
        torch.cuda.synchronize()
        finished: dict[str, Any] = {}
        run = _Run([time.perf_counter()], [])
        while engine.has_unfinished_requests():
            outputs = engine.step()
            if len(outputs) == len(batch):
                run.times.append(time.perf_counter())
            finished |= {out.request_id: out.outputs[0] for out in outputs if out.finished}
        torch.cuda.synchronize()
        for name, prompt in named.items():
            got, due = list(finished[name].token_ids), [prompt[-1] + 1 + n for n in range(steps)]
            require(got == due, f"the tokens are {got}, and not those from {due[0]} on")
            if logprobs is not None:
                chosen = zip(finished[name].logprobs, got, strict=True)
                run.log_probabilities += [step[token].logprob for step, token in chosen]
        return run
