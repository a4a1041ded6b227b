"""`epmoe trace`: record how a transformers model routes some text."""

import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from epmoe import ConfigError
from epmoe.checks import whole_number
from epmoe.cli.compose import load_settings
from epmoe.cli.files import read_prompts, user_path
from epmoe.cli.progress import progress_bar
from epmoe.cli.settings import DTYPES, one_of
from epmoe.cli.trace_file import Trace
from epmoe.config import MAX_EXPERTS, MAX_TOKENS

_EXPERTS_OF_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.(?:.+\.)?experts$")


@dataclass(kw_only=True)
class TraceSettings:
    """`configs/trace.yaml`."""

    checkpoint: str
    prompts: str | None
    max_tokens: int
    dtype: str
    device: str
    output: str

    def __post_init__(self) -> None:
        one_of("dtype", self.dtype, DTYPES)
        one_of("device", self.device, ("auto", "cuda", "cpu"))
        whole_number("max_tokens", self.max_tokens, 1, MAX_TOKENS)
        if self.device == "cuda" and not torch.cuda.is_available():
            raise ConfigError("device=cuda needs a GPU: torch finds none")


def main(arguments: list[str]) -> int:
    settings = load_settings("trace", TraceSettings, arguments)
    if settings.prompts is None:
        raise ConfigError("give prompts=FILE, a text file with one prompt on each line")
    prompts, output = read_prompts(settings.prompts), user_path(settings.output)
    if os.path.lexists(output):
        raise ConfigError(f"output={output} exists; name a new file")
    if not os.path.isdir(output.parent) or not os.access(output.parent, os.W_OK):
        raise ConfigError(f"cannot write {output}: {output.parent} is not a writable folder")

    model, tokenizer = _load(settings)
    tokens = tokenizer(prompts)["input_ids"]
    if cut := sum(len(prompt) > settings.max_tokens for prompt in tokens):
        print(f"{cut} of the prompts are cut to max_tokens={settings.max_tokens}")
    trace = record(model, [prompt[: settings.max_tokens] for prompt in tokens], settings.checkpoint)
    _write(output, trace.to_bytes())
    layers, count, top_k = trace.ids.shape
    print(
        f"{count} tokens of {len(prompts)} prompts through {layers} MoE layers, "
        f"top {top_k} of {trace.num_experts} experts, on {model.device}: {output}"
    )
    return 0


def _load(settings: TraceSettings) -> tuple[Any, Any]:
    if importlib.util.find_spec("transformers") is None:
        raise ConfigError("epmoe trace needs transformers: pip install 'epmoe[transformers]'")
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    on_gpu = settings.device != "cpu" and torch.cuda.is_available()
    name = os.path.expanduser(settings.checkpoint)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=DTYPES[settings.dtype],
            device_map="auto" if on_gpu else None,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # transformers has no base class for a bad checkpoint
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"cannot load checkpoint {settings.checkpoint}: {cause}") from None
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):  # transformers would fill them at random
        raise ConfigError(f"checkpoint {settings.checkpoint} has no tensor {missing[0]}")
    return model, tokenizer


def record(model: Any, prompts: list[list[int]], checkpoint: str) -> Trace:
    """The ids that each layer's experts are called with. Prompts run one by one, unpadded."""
    experts = {
        int(match[1]): module
        for name, module in model.named_modules()
        if (match := _EXPERTS_OF_LAYER.search(name)) and hasattr(module, "num_experts")
    }
    if not experts:
        raise ConfigError(f"checkpoint {checkpoint} has no MoE layer that epmoe can trace")
    count = max(module.num_experts for module in experts.values())
    whole_number(f"the experts of {checkpoint}", count, 1, MAX_EXPERTS)
    if not all(prompts):
        raise ConfigError(f"the tokenizer of {checkpoint} makes no tokens of a prompt")
    chosen: dict[int, list[Tensor]] = {layer: [] for layer in experts}

    def keep(layer: int, module: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        tensors = (given for given in (*arguments, *options.values()) if isinstance(given, Tensor))
        if (ids := next((t for t in tensors if not t.is_floating_point()), None)) is None:
            raise ConfigError(f"checkpoint {checkpoint}: layer {layer} gives its experts no ids")
        chosen[layer].append(ids.flatten(0, -2).to("cpu", torch.int16))

    hooks = [
        module.register_forward_pre_hook(partial(keep, layer), with_kwargs=True)
        for layer, module in experts.items()
    ]
    lengths = [len(prompt) for prompt in prompts]
    try:
        with torch.inference_mode(), progress_bar(sum(lengths), "token") as bar:
            for prompt in prompts:
                model.base_model(torch.tensor([prompt], device=model.device), use_cache=False)
                bar.update(len(prompt))
    finally:
        for hook in hooks:
            hook.remove()
    ids = torch.stack([torch.cat(parts) for parts in chosen.values()])
    return Trace(checkpoint, count, list(chosen), ids, lengths)


def _write(output: Path, content: bytes) -> None:
    try:
        with output.open("xb") as file:
            file.write(content)
    except OSError as error:
        if not isinstance(error, FileExistsError):
            output.unlink(missing_ok=True)
        raise ConfigError(f"cannot write {output}: {error.strerror}") from None
