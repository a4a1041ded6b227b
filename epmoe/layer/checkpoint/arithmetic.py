"""What a MoE block computes: its family's properties, with the values of its config."""

import math
from dataclasses import dataclass
from typing import Any

from epmoe.activations import Activation
from epmoe.errors import ConfigError
from epmoe.layer.checkpoint.families import LIMITS, Choice, Gate
from epmoe.layer.checkpoint.fields import ModelConfig
from epmoe.layer.checkpoint.files import brief

# With any of these, transformers' FP8 experts change their activation, whatever the family.
_GATE_FIELDS = ("swiglu_limit", "swiglu_alpha", "mlp_gate_softcap", "mlp_up_softcap")


@dataclass(frozen=True)
class Arithmetic:
    top_k: int
    route_options: dict[str, Any]
    stored_bias: bool  # the selection bias is a tensor of the checkpoint
    zero_bias: bool  # there is none, but `route` ranks groups by their two best only with a bias
    hashed: str | None  # the field that makes this layer take its ids from a table
    latent: int | None  # the routed experts' H, if it is not the model's. They then load alone
    activation: str | Activation
    shared_activation: str | Activation
    shared_experts: int
    shared_key: str | None  # the field with their number, unless the family fixes it
    shared_halved: bool


def _flag(config: ModelConfig, value: bool | str) -> bool:
    return config.flag(value) if isinstance(value, str) else value


def _chosen(config: ModelConfig, value: Any) -> Any:
    if not isinstance(value, Choice):
        return value
    return value.options[config.choice(value.key, *value.options)]


def clamped_after_silu(limit: float) -> Activation:
    """SiLU rises wherever it is positive, so this clamps the gate where its SiLU is `limit`."""
    gate = limit = Activation("clamped_swiglu", limit=limit).limit or 0.0  # which checks it
    for _ in range(32):  # near the root, each step leaves under 0.28 of the error
        gate = limit * (1 + math.exp(-gate))
    return Activation("clamped_swiglu", alpha=1, beta=0, limit=gate, up_limit=limit)


def _activation(config: ModelConfig, gate: Gate, late_limit: str) -> str | Activation:
    """Its name alone, if its parameters are the defaults."""
    if config.family.late_limits and (limit := config.get(late_limit, None)) not in (None, 0):
        named = f"{config.spelled(late_limit)}={brief(limit)} is not supported"
        if gate.name != "swiglu":
            raise config.error(f"{named} with hidden_act={brief(config.get('hidden_act'))}")
        try:
            return clamped_after_silu(limit)
        except ConfigError as error:
            raise config.error(f"{named}: {brief(str(error))[1:-1]}") from None
    parameters = {}
    for name, value in gate.parameters.items():
        if isinstance(key := value, str):
            value = config.get(key)
            named = f"{config.spelled(key)}={brief(value)} is not supported"
            if value is None and config.family.defaults.get(key, 0) is not None:
                raise config.error(f"{named}: it must be a number")
            try:
                Activation(gate.name, **{name: value})
            except ConfigError as error:
                raise config.error(f"{named}: {brief(str(error))[1:-1]}") from None
        parameters[name] = value
    activation = Activation(gate.name, **parameters)
    return gate.name if activation == Activation(gate.name) else activation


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
    family = config.family
    latent = config.count(family.latent, 1, None) if family.latent else None
    shared = 0 if latent else _shared_experts(config)
    gate = _chosen(config, family.activation)
    shared_gate = _chosen(config, family.shared_activation or gate)
    unread = {key: (None,) for key in _GATE_FIELDS if key not in gate.parameters.values()}
    for key, supported in (unread | dict(family.only)).items():
        if shared or key not in ("mlp_bias", "use_bias"):  # routed experts never have these
            config.choice(key, *supported)

    scoring, renormalize = _chosen(config, family.scoring), _flag(config, family.renormalize)
    if isinstance(family.scoring, Choice):  # Cohere's softmax is over the chosen experts
        renormalize |= scoring == "softmax"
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
            "scoring": scoring,
            "renormalize": renormalize,
            "scale": scale * share,
            **groups,
        },
        stored_bias=stored_bias,
        zero_bias=family.groups == "two_best" and limited and not stored_bias,
        hashed=config.hashed_by(),
        latent=latent,
        activation=_activation(config, gate, LIMITS[0]),
        shared_activation=_activation(config, shared_gate, LIMITS[1]),
        shared_experts=shared,
        shared_key=config.spelled(counted) if isinstance(counted, str) else None,
        shared_halved=averaged,
    )
