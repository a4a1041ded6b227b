"""`epmoe generate`: text from a transformers model whose experts span the ranks."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from epmoe import ConfigError, PeerError
from epmoe.checks import whole_number
from epmoe.cli.folder import RunFolder
from epmoe.cli.launch import check_launch, launch
from epmoe.cli.ranks import Rank
from epmoe.cli.settings import DTYPES, Common, one_of
from epmoe.cli.torchrun import torchrun_world_size
from epmoe.config import MAX_TOKENS
from epmoe.experts import kernel_name


@dataclass(kw_only=True)
class GenerateSettings(Common):
    checkpoint: str | None
    prompt: str | None
    chat: bool
    new_tokens: int
    temperature: float
    ranks: int | None
    dtype: str | None
    max_tokens: int

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("dtype", self.dtype, (None, *DTYPES))
        whole_number("new_tokens", self.new_tokens, 1, 1 << 20)
        whole_number("max_tokens", self.max_tokens, 1, MAX_TOKENS)
        if not 0 <= self.temperature < math.inf:
            raise ConfigError(f"temperature must be 0 or a positive number, got {self.temperature}")
        if not self.checkpoint:
            raise ConfigError("give checkpoint=, a folder or a name on the Hugging Face Hub")
        if not self.prompt:
            raise ConfigError("give prompt=, the text to continue")


def main(arguments: list[str]) -> int:
    from epmoe.cli.compose import load_settings  # the ranks have no use for Hydra

    settings = load_settings("generate", GenerateSettings, arguments)
    if settings.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # transformers takes any GPU that it can see
    gpus = torch.cuda.device_count() if settings.on_gpu else 0
    ranks = (torchrun_world_size() or gpus or 2) if settings.ranks is None else settings.ranks
    check_launch(settings, ranks)
    if 0 < gpus < (local_ranks := int(os.environ.get("LOCAL_WORLD_SIZE", ranks))):
        raise ConfigError(
            f"transformers needs a GPU for each of the {local_ranks} ranks, and there are {gpus}: "
            "use fewer ranks, or device=cpu"
        )
    _check_model(settings, ranks)
    folder = RunFolder.create("generate", settings)
    return launch(_generate, settings, folder, settings=settings, ranks=ranks)


@contextmanager
def _reading(settings: GenerateSettings) -> Iterator[str]:
    try:
        yield os.path.expanduser(str(settings.checkpoint))
    except (PeerError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers has no base class for a bad checkpoint
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"checkpoint={settings.checkpoint}: {cause}") from None


def _check_model(settings: GenerateSettings, ranks: int) -> None:
    """Refuse what can be told before any weight is read."""
    import epmoe.integrations.transformers  # noqa: F401  (its error says what to install)

    # isort: split
    import transformers

    if ranks > 1 and not find_spec("transformers.distributed.expert_parallel"):
        raise ConfigError(
            f"{ranks} ranks need transformers 5.25 or later, and this is "
            f"{transformers.__version__}: upgrade it, or use ranks=1"
        )
    with _reading(settings) as checkpoint:
        config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise ConfigError("it is quantised, and the experts must be bf16, fp16 or fp32")
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        counts = {len(part.down_proj) for part in model.modules() if hasattr(part, "has_gate")}
        if not counts:
            raise ConfigError(f"{type(model).__name__} has no experts that epmoe could run")
        for count in counts:
            if count % ranks:
                raise ConfigError(f"transformers cannot split {count} experts among {ranks} ranks")


def _encode(tokenizer: Any, settings: GenerateSettings) -> Any:
    if settings.chat:
        if not tokenizer.chat_template:
            raise ConfigError("it has no chat template; use chat=false")
        message = {"role": "user", "content": settings.prompt}
        encoded = tokenizer.apply_chat_template(
            [message], add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        encoded = tokenizer(settings.prompt, return_tensors="pt")
    if not encoded["input_ids"].numel():
        raise ConfigError(f"its tokenizer finds no token in prompt={settings.prompt!r}")
    return encoded["input_ids"]


def _generate(rank: Rank, settings: GenerateSettings, folder: RunFolder) -> int:
    import transformers

    from epmoe.integrations.transformers import configure, exchanges

    transformers.logging.disable_progress_bar()
    if rank.index:
        transformers.logging.set_verbosity_error()
    configure(
        max_tokens=settings.max_tokens, transport=settings.transport, timeout=settings.timeout
    )
    dtype = settings.dtype or ("bfloat16" if settings.on_gpu else "float32")
    options: dict[str, Any] = {"dtype": DTYPES[dtype], "experts_implementation": "epmoe"}
    if (ranks := rank.world_size) > 1:
        layout: dict[str, Any] = {"tp_size": ranks, "ep_size": ranks, "ep_implementation": "epmoe"}
        options["distributed_config"] = transformers.DistributedConfig(tp_plan={}, **layout)
    else:
        options["device_map"] = rank.device
    with _reading(settings) as checkpoint:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            checkpoint, trust_remote_code=False
        )
        prompt = _encode(tokenizer, settings).to(rank.device)
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint, trust_remote_code=False, output_loading_info=True, **options
        )
        model, loading = loaded
        if missing := sorted(loading["missing_keys"]):  # transformers would fill them at random
            raise ConfigError(f"it has no tensor {missing[0]}")

    sampling = {"temperature": settings.temperature} if settings.temperature else {}
    torch.manual_seed(settings.seed)  # alike on all ranks, which must draw the same tokens
    rank.barrier()
    start = time.perf_counter()
    tokens = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=settings.new_tokens,
        do_sample=bool(sampling),
        **sampling,
    )[0].tolist()
    seconds = time.perf_counter() - start
    used = exchanges(model)
    for exchange in used:
        exchange.check()

    given = prompt.shape[1]
    shown = tokens[given:] if settings.chat else tokens
    text = tokenizer.decode(shown, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    result = {
        "hardware": rank.hardware,
        "ranks": ranks,
        "dtype": dtype,
        "transport": used[0].transport if used else None,
        "kernel": kernel_name(rank.device, DTYPES[dtype]),
        "prompt_tokens": given,
        "tokens": tokens[given:],
        "text": text,
        "seconds": seconds,
    }
    if rank.index == 0:
        _show(result, settings, folder)
        folder.record(result)
    rank.barrier()  # no rank closes its exchange while another still checks it
    return 0


def _show(result: dict[str, Any], settings: GenerateSettings, folder: RunFolder) -> None:
    exchange = f"{result['transport']} transport" if result["transport"] else "no exchange"
    print(
        f"{settings.checkpoint} in {result['dtype']}\n"
        f"{result['ranks']} x {result['hardware']}, {exchange}, {result['kernel']} expert kernel\n"
        f"\n{result['text']}\n\n"
        f"{result['prompt_tokens']} prompt tokens and {len(result['tokens'])} new ones "
        f"in {result['seconds']:.1f} s; saved in {folder.path}",
        flush=True,
    )
