"""What each model family's config.json says about its MoE layers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from epmoe.checks import real_number
from epmoe.layer.checkpoint.files import Checkpoint, brief

_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu"}
_REQUIRED = object()
# With any of these, transformers' FP8 experts change their activation, whatever the family.
_GATE_FIELDS = ("swiglu_limit", "swiglu_alpha", "mlp_gate_softcap", "mlp_up_softcap")


class ModelConfig:
    """That of the text model. Of a model around it, only the quantisation applies."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._error, self._values = checkpoint.error, checkpoint.config
        outer, text = self._values, self._values.get("text_config")
        if text and outer.get("model_type") not in tuple(FAMILIES):
            if not isinstance(text, dict):
                raise self._error(f"text_config must be a JSON object, got {brief(text)}")
            quantization = outer.get("quantization_config") or text.get("quantization_config")
            self._values = text | {"quantization_config": quantization}

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self._values.get(key, default)
        if value is _REQUIRED:
            raise self._error(f"config.json has no {key}")
        return value

    def choice(self, key: str, *supported: Any) -> Any:
        """A key whose default is the first value listed. Other values are refused by name."""
        if (value := self.get(key, supported[0])) not in supported:
            raise self._error(f"{key}={brief(value)} is not supported, only {list(supported)}")
        return value

    def flag(self, key: str, default: Any = _REQUIRED) -> bool:
        if (value := self.get(key, default)) not in (True, False, None):
            raise self._error(f"{key} must be true or false, got {brief(value)}")
        return bool(value)

    def count(self, key: str, least: int, default: Any = _REQUIRED) -> int:
        """A null is as good as no key."""
        if (value := self.get(key, default)) is None and default is not _REQUIRED:
            return default
        if not (number := real_number(value)).is_integer() or number < least:
            raise self._error(f"{key} must be an integer of at least {least}, got {brief(value)}")
        return int(value)

    def number(self, key: str) -> float:
        if not math.isfinite(real_number(value := self.get(key))):
            raise self._error(f"{key} must be a finite number, got {brief(value)}")
        return value

    def require_size(self, key: str, stored: int) -> None:
        """The tensors give the sizes, but a config that has others belongs to other weights."""
        if (value := self.get(key, None)) not in (None, stored):
            raise self._error(
                f"config.json has {key}={brief(value)}, but the tensors have {stored}"
            )

    def require_sparse(self, layer: int) -> None:
        listed = self.get("mlp_only_layers", None) or []
        if not isinstance(listed, list):
            raise self._error(f"mlp_only_layers must be a list, got {brief(listed)}")
        for key, dense in (
            ("mlp_only_layers", layer in listed),
            ("first_k_dense_replace", layer < self.count("first_k_dense_replace", 0, 0)),
            ("decoder_sparse_step", (layer + 1) % self.count("decoder_sparse_step", 1, 1)),
        ):
            if dense:
                raise self._error(f"layer {layer} has experts, but {key} makes it dense")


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
    # The config's keys for I, of the routed experts and of each shared one.
    size_key: str = "moe_intermediate_size"
    shared_size_key: str = "moe_intermediate_size"


def _granite(config: ModelConfig) -> Family:
    return Family(router="router.layer.weight", size_key="intermediate_size")


def _softmax(config: ModelConfig) -> dict[str, Any]:
    return {"renormalize": config.flag("norm_topk_prob", False)}


def _gated_shared(route_options: dict[str, Any]) -> Family:
    return Family(
        route_options,
        shared="shared_expert",
        shared_experts=1,
        shared_gate="shared_expert_gate.weight",
        shared_size_key="shared_expert_intermediate_size",
    )


def _qwen3_5(config: ModelConfig) -> Family:
    config.choice("norm_topk_prob", True)  # transformers always renormalises; servers read this
    return _gated_shared({})


def _groups(config: ModelConfig) -> dict[str, Any]:
    return {"groups": config.count("n_group", 1), "top_groups": config.count("topk_group", 1)}


def _shared_count(config: ModelConfig) -> int:
    return 0 if config.get("n_shared_experts") is None else config.count("n_shared_experts", 0)


def _deepseek_v2(config: ModelConfig) -> Family:
    # The model's own code and transformers disagree about what renormalising means here.
    config.choice("norm_topk_prob", False)
    config.choice("scoring_func", "softmax")
    options = {"renormalize": False, "scale": config.number("routed_scaling_factor")}
    if config.choice("topk_method", "greedy", "group_limited_greedy") != "greedy":
        options |= _groups(config)
    if shared := _shared_count(config):
        config.choice("mlp_bias", False)
    return Family(options, shared="shared_experts", shared_experts=shared)


def _deepseek_v3(config: ModelConfig) -> Family:
    config.choice("topk_method", "noaux_tc")
    options = {
        "scoring": config.choice("scoring_func", "sigmoid"),
        "renormalize": config.flag("norm_topk_prob"),
        "scale": config.number("routed_scaling_factor"),
    }
    if (config.get("n_group"), config.get("topk_group")) != (None, None):
        options |= _groups(config)
    return Family(
        options,
        selection_bias="gate.e_score_correction_bias",
        shared="shared_experts",
        shared_experts=_shared_count(config),
    )


def _gpt_oss(config: ModelConfig) -> Family:
    config.choice("swiglu_limit", 7.0)
    config.choice("swiglu_alpha", 1.702)
    return Family(
        router="router.weight",
        logit_bias="router.bias",
        activation="clamped_swiglu",
        transposed_and_interleaved=True,
        size_key="intermediate_size",
    )


FAMILIES: dict[str, Callable[[ModelConfig], Family]] = {
    "deepseek_v2": _deepseek_v2,
    "deepseek_v3": _deepseek_v3,
    "glm4_moe": _deepseek_v3,
    "gpt_oss": _gpt_oss,
    "granitemoe": _granite,
    "mixtral": lambda config: Family(size_key="intermediate_size"),
    "olmoe": lambda config: Family(_softmax(config), size_key="intermediate_size"),
    "qwen2_moe": lambda config: _gated_shared(_softmax(config)),
    "qwen3_5_moe_text": _qwen3_5,
    "qwen3_moe": lambda config: Family(_softmax(config)),
}


def describe(checkpoint: Checkpoint) -> tuple[Family, str, int]:
    """The family, the experts' activation and top_k."""
    config = ModelConfig(checkpoint)
    config.get("model_type")
    family = FAMILIES[config.choice("model_type", *FAMILIES)](config)
    config.choice("per_layer_config", None, {})
    if not (activation := family.activation):
        activation = _ACTIVATIONS[config.choice("hidden_act", *_ACTIVATIONS)]
        for key in _GATE_FIELDS:
            config.choice(key, None)
    return family, activation, config.count("num_experts_per_tok", 1)
