"""The shape of a layer, from a user's YAML file or a Hugging Face `config.json`."""

from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from epmoe import Activation, ConfigError
from epmoe.cli.files import literal, read_json, read_yaml
from epmoe.layer.checkpoint import ModelConfig, describe


def read_model(path: Path) -> dict[str, Any]:
    """The fields of a `Model`, whose types are not yet checked."""
    if path.suffix.lower() == ".json":
        return dict(literal(_from_hugging_face(path)))
    content = read_yaml(path)
    if isinstance(content.get("model"), dict):  # the settings of a run
        content = content["model"]
    return {"name": literal(path.stem)} | content


def _name(path: Path) -> str:
    folder = path.absolute().parent
    if path.stem != "config":
        return path.stem
    if folder.parent.name == "snapshots":  # the Hub's cache: models--OWNER--NAME/snapshots/COMMIT
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.name


def _plain(activation: str | Activation) -> str | dict[str, Any]:
    if isinstance(activation, str):
        return activation
    return {key: value for key, value in asdict(activation).items() if value is not None}


def _from_hugging_face(path: Path) -> dict[str, Any]:
    values = read_json(path)
    if isinstance(text_config := values.pop("text_config", None), dict):
        values |= text_config
    source: Any = SimpleNamespace(config=values, error=lambda text: ConfigError(f"{path}: {text}"))
    config = ModelConfig(source)

    def first_of(*keys: str) -> Any:
        return config.get(next((key for key in keys if config.get(key, None) is not None), keys[0]))

    family, arithmetic = config.family, describe(config)
    return {
        "name": _name(path),
        "num_experts": first_of("num_experts", "num_local_experts", "n_routed_experts"),
        "top_k": arithmetic.top_k,
        "hidden": arithmetic.latent or config.get("hidden_size"),
        "intermediate": first_of(family.size, "intermediate_size"),
        "activation": _plain(arithmetic.activation),
        "expert_bias": family.expert_bias,
        "shared_experts": arithmetic.shared_experts,
        "shared_gate": family.shared_gate is not None,
        "router_bias": family.logit_bias is not None,
        "selection_bias": arithmetic.stored_bias or arithmetic.zero_bias,
        **arithmetic.route_options,
    }
