"""What a MoE block computes: its family's properties, with the values of its config."""

from dataclasses import dataclass
from typing import Any

from epmoe.layer.checkpoint.fields import ModelConfig

_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu"}
# With any of these, transformers' FP8 experts change their activation, whatever the family.
_GATE_FIELDS = ("swiglu_limit", "swiglu_alpha", "mlp_gate_softcap", "mlp_up_softcap")


@dataclass(frozen=True)
class Arithmetic:
    top_k: int
    route_options: dict[str, Any]
    stored_bias: bool  # the selection bias is a tensor of the checkpoint
    zero_bias: bool  # there is none, but `route` ranks groups by their two best only with a bias
    activation: str
    shared_experts: int
    shared_key: str | None  # the field with their number, unless the family fixes it
    shared_scale: float


def _flag(config: ModelConfig, value: bool | str) -> bool:
    return config.flag(value) if isinstance(value, str) else value


def _groups(config: ModelConfig) -> dict[str, int]:
    if config.family.groups == "topk_method":
        grouped = config.choice("topk_method", "greedy", "group_limited_greedy") != "greedy"
    else:
        keys = ("n_group", "topk_group") if config.family.groups else ()
        grouped = any(config.get(key) is not None for key in keys)
    if not grouped:
        return {}
    return {"groups": config.count("n_group", 1), "top_groups": config.count("topk_group", 1)}


def _shared_experts(config: ModelConfig) -> int:
    count, size = config.family.shared_experts, config.family.shared_size
    if size and config.get(size, None) == 0:
        return 0
    if isinstance(count, int):
        return count
    return 0 if config.get(count) is None else config.count(count, 0)


def describe(config: ModelConfig) -> Arithmetic:
    """Refuses, by name, each field whose value the layer cannot honour."""
    family, shared = config.family, _shared_experts(config)
    for key, supported in ({key: (None,) for key in _GATE_FIELDS} | dict(family.only)).items():
        if shared or key not in ("mlp_bias", "use_bias"):  # routed experts never have these
            config.choice(key, *supported)

    sigmoid, renormalize = family.sigmoid, _flag(config, family.renormalize)
    if isinstance(sigmoid, str):  # Cohere's choice, whose softmax is over the chosen experts
        sigmoid = config.choice(sigmoid, "softmax", "sigmoid") == "sigmoid"
        renormalize |= not sigmoid
    averaged = family.averaged
    if isinstance(averaged, str):
        averaged = shared > 0 and config.choice(averaged, "average", "sum") == "average"
    share = 0.5 if averaged else 1.0
    scale = config.number(family.scale) if isinstance(family.scale, str) else family.scale
    groups = _groups(config)
    stored_bias = bool(family.selection_bias) and _flag(config, family.uses_selection_bias)
    counted = family.shared_experts
    limited = bool(groups) and groups["top_groups"] < groups["groups"]
    return Arithmetic(
        top_k=config.count("num_experts_per_tok", 1),
        route_options={
            "scoring": "sigmoid" if sigmoid else "softmax",
            "renormalize": renormalize,
            "scale": scale * share,
            **groups,
        },
        stored_bias=stored_bias,
        zero_bias=family.groups == "two_best" and limited and not stored_bias,
        activation=family.activation or _ACTIVATIONS[config.choice("hidden_act", *_ACTIVATIONS)],
        shared_experts=shared,
        shared_key=config.spelled(counted) if isinstance(counted, str) else None,
        shared_scale=share,
    )
