"""The fields of a checkpoint's config.json, read as its family spells them."""

import math
from typing import Any

from epmoe.checks import real_number
from epmoe.layer.checkpoint.families import FAMILIES, REFUSED, Family
from epmoe.layer.checkpoint.files import Checkpoint, brief

_ABSENT: Any = object()


class ModelConfig:
    """That of the text model. Of a model around it, only the quantisation applies.

    Without a `layer`, a field that differs from layer to layer is refused.
    """

    def __init__(self, checkpoint: Checkpoint, layer: int | None = None) -> None:
        self.error, self._layer = checkpoint.error, layer
        self._values = self._text_model(checkpoint.config)
        self.family = self._find_family(checkpoint.config.get("model_type"))
        layers = self._values.get("per_layer_config") or {}
        if not isinstance(layers, dict) or not all(type(v) is dict for v in layers.values()):
            raise self.error(f"per_layer_config must map layers to fields, got {brief(layers)}")
        self._overridden = {key for fields in layers.values() for key in fields}

    def _text_model(self, values: dict[str, Any]) -> dict[str, Any]:
        for key in ("thinker_config", "text_config"):
            outer, inner = values.get("model_type"), values.get(key)
            if inner and outer not in tuple(FAMILIES):
                if not isinstance(inner, dict):
                    raise self.error(f"{key} must be a JSON object, got {brief(inner)}")
                quantization = values.get("quantization_config") or inner.get("quantization_config")
                values = inner | {"quantization_config": quantization}
                if isinstance(outer, str):
                    values.setdefault("model_type", f"{outer}_text")
        return values

    def _find_family(self, outer: object) -> Family:
        if (name := self._values.get("model_type")) is None:
            raise self.error("config.json has no model_type")
        if name in tuple(FAMILIES):
            return FAMILIES[name]
        reason = REFUSED.get(
            str(name).removesuffix("_text"), "it is not among the families in docs/families.md"
        )
        within = "" if outer == name else f" in {brief(outer)}"
        raise self.error(f"model_type={brief(name)}{within} is not supported: {reason}")

    def _stored(self, path: str) -> Any:
        """Dots lead into nested objects."""
        value: Any = self._values
        for key in path.split("."):
            if value is None or value is _ABSENT:
                return _ABSENT
            if not isinstance(value, dict):
                raise self.error(f"{path} must lie in a JSON object, got {brief(value)}")
            value = value.get(key, _ABSENT)
        return value

    def spelled(self, key: str) -> str:
        """As config.json has it, or ought to."""
        own = self.family.spellings.get(key, key)
        return key if key in self._values and self._stored(own) is _ABSENT else own

    def get(self, key: str, default: Any = _ABSENT) -> Any:
        name = self.spelled(key)
        if self._overridden & {key, name}:
            raise self.error(f"per_layer_config is not supported for {name}")
        value = self._stored(name)
        if name != key and (other := self._values.get(key, value)) != value:
            raise self.error(f"config.json has {name}={brief(value)}, but {key}={brief(other)}")
        if value is _ABSENT and (value := self.family.defaults.get(key, default)) is _ABSENT:
            raise self.error(f"config.json has no {' or '.join(dict.fromkeys([name, key]))}")
        if key in self.family.per_layer and isinstance(value, list):
            return self._of_layer(name, value)
        return value

    def _of_layer(self, name: str, values: list[Any]) -> Any:
        if self._layer is None:
            if not values or any(value != values[0] for value in values):
                raise self.error(f"{name} must be the same in all layers, got {brief(values)}")
            return values[0]
        if self._layer >= len(values):
            raise self.error(f"{name} has {len(values)} values, so none for layer {self._layer}")
        return values[self._layer]

    def _invalid(self, key: str, expected: str, value: object) -> Exception:
        return self.error(f"{self.spelled(key)} must be {expected}, got {brief(value)}")

    def choice(self, key: str, *supported: Any) -> Any:
        """A key whose default is the first value listed. Other values are refused by name."""
        if (value := self.get(key, supported[0])) not in supported:
            raise self.error(
                f"{self.spelled(key)}={brief(value)} is not supported, only {list(supported)}"
            )
        return value

    def flag(self, key: str) -> bool:
        if (value := self.get(key)) not in (True, False, None):
            raise self._invalid(key, "true or false", value)
        return bool(value)

    def count(self, key: str, least: int, default: Any = _ABSENT) -> int:
        """A null is as good as no key."""
        if (value := self.get(key, default)) is None and default is not _ABSENT:
            return default
        if not (number := real_number(value)).is_integer() or number < least:
            raise self._invalid(key, f"an integer of at least {least}", value)
        return int(value)

    def number(self, key: str) -> float:
        """A null is as good as no key."""
        if (value := self.get(key)) is None:
            value = self.family.defaults.get(key)
        if not math.isfinite(real_number(value)):
            raise self._invalid(key, "a finite number", value)
        return value

    def _list(self, key: str) -> list[Any]:
        if not isinstance(listed := self.get(key, None) or [], list):
            raise self._invalid(key, "a list", listed)
        return listed

    def require_size(self, key: str, stored: int, note: str = "") -> None:
        """The tensors give the sizes, but a config that has others belongs to other weights."""
        if (value := self.get(key, None)) not in (None, stored):
            raise self.error(
                f"config.json has {self.spelled(key)}={brief(value)}, "
                f"but the tensors have {stored}{note}"
            )

    def hashed_by(self) -> str | None:
        """The field that makes this layer route by a hash table, if one does."""
        if not self.family.hash_table or self._layer is None:
            return None
        if kinds := self._list(key := self.family.layer_kinds):
            return key if kinds[self._layer : self._layer + 1] == ["hash_moe"] else None
        is_hashed = self._layer < self.count("num_hash_layers", 0)
        return f"num_hash_layers, as there is no {key}" if is_hashed else None

    def require_sparse(self, layer: int) -> None:
        """A layer past the end of a list may be there to predict a further token."""
        kinds, count = self._list(self.family.layer_kinds), self.count
        period, last = count("expert_layer_period", 1, 1), count("moe_layer_end_index", -1, -1)
        sparse = ("sparse", "moe", *["hash_moe"] * bool(self.family.hash_table))
        dense = {
            self.family.layer_kinds: layer < len(kinds) and kinds[layer] not in sparse,
            "first_k_dense_replace": not kinds and layer < count("first_k_dense_replace", 0, 0),
            "mlp_only_layers": layer in self._list("mlp_only_layers"),
            "decoder_sparse_step": (layer + 1) % count("decoder_sparse_step", 1, 1),
            "num_dense_layers": layer < count("num_dense_layers", 0, 0),
            "moe_layer_start_index": layer < count("moe_layer_start_index", 0, 0),
            "moe_layer_end_index": 0 <= last < layer,
            "moe_layer_interval": (layer + 1) % count("moe_layer_interval", 1, 1),
            "expert_layer_period with expert_layer_offset": (
                layer % period != count("expert_layer_offset", 0, layer % period)
            ),
        }
        if key := next((key for key, is_dense in dense.items() if is_dense), None):
            raise self.error(f"layer {layer} has experts, but {key} makes it dense")
