"""What each model family's config.json says about its MoE layers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from epmoe.layer.checkpoint.files import Checkpoint

_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu"}
_REQUIRED = object()


class ModelConfig:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._error = checkpoint.error
        self._values = checkpoint.config | (checkpoint.config.get("text_config") or {})

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self._values.get(key, default)
        if value is _REQUIRED:
            raise self._error(f"config.json has no {key}")
        return value

    def choice(self, key: str, *supported: Any) -> Any:
        """A key whose default is the first value listed. Other values are refused by name."""
        if (value := self.get(key, supported[0])) not in supported:
            raise self._error(f"{key}={value!r} is not supported, only {list(supported)}")
        return value


@dataclass(frozen=True)
class Family:
    """Names are those of tensors within a layer's MoE block."""

    route_options: dict[str, Any] = field(default_factory=dict)
    router: str = "gate.weight"
    logit_bias: str | None = None
    selection_bias: str | None = None
    shared: str | None = None  # one MLP that holds all shared experts side by side
    shared_experts: int = 0
    shared_gate: str | None = None
    activation: str | None = None  # None: from hidden_act
    transposed_and_interleaved: bool = False  # and with biases


def _granite(config: ModelConfig) -> Family:
    return Family(router="router.layer.weight")


def _softmax(config: ModelConfig) -> Family:
    return Family({"renormalize": bool(config.get("norm_topk_prob", False))})


def _gated_shared(route_options: dict[str, Any]) -> Family:
    gate = "shared_expert_gate.weight"
    return Family(route_options, shared="shared_expert", shared_experts=1, shared_gate=gate)


def _deepseek_v2(config: ModelConfig) -> Family:
    # The model's own code and transformers disagree about what renormalising means here.
    config.choice("norm_topk_prob", False)
    config.choice("scoring_func", "softmax")
    options = {"renormalize": False, "scale": config.get("routed_scaling_factor")}
    if config.choice("topk_method", "greedy", "group_limited_greedy") != "greedy":
        options |= {"groups": config.get("n_group"), "top_groups": config.get("topk_group")}
    shared = config.get("n_shared_experts") or 0
    return Family(options, shared="shared_experts", shared_experts=shared)


def _deepseek_v3(config: ModelConfig) -> Family:
    config.choice("topk_method", "noaux_tc")
    options = {
        "scoring": config.choice("scoring_func", "sigmoid"),
        "renormalize": bool(config.get("norm_topk_prob")),
        "groups": config.get("n_group"),
        "top_groups": config.get("topk_group"),
        "scale": config.get("routed_scaling_factor"),
    }
    return Family(
        options,
        selection_bias="gate.e_score_correction_bias",
        shared="shared_experts",
        shared_experts=config.get("n_shared_experts") or 0,
    )


def _gpt_oss(config: ModelConfig) -> Family:
    config.choice("swiglu_limit", 7.0)
    return Family(
        router="router.weight",
        logit_bias="router.bias",
        activation="clamped_swiglu",
        transposed_and_interleaved=True,
    )


FAMILIES: dict[str, Callable[[ModelConfig], Family]] = {
    "deepseek_v2": _deepseek_v2,
    "deepseek_v3": _deepseek_v3,
    "glm4_moe": _deepseek_v3,
    "gpt_oss": _gpt_oss,
    "granitemoe": _granite,
    "mixtral": lambda config: Family(),
    "olmoe": _softmax,
    "qwen2_moe": lambda config: _gated_shared(_softmax(config).route_options),
    "qwen3_5_moe_text": lambda config: _gated_shared({}),
    "qwen3_moe": _softmax,
}


def describe(checkpoint: Checkpoint) -> tuple[Family, str, int]:
    """The family, the experts' activation and top_k."""
    config = ModelConfig(checkpoint)
    config.get("model_type")
    family = FAMILIES[config.choice("model_type", *FAMILIES)](config)
    activation = family.activation or _ACTIVATIONS[config.choice("hidden_act", *_ACTIVATIONS)]
    return family, activation, config.get("num_experts_per_tok")
