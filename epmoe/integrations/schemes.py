"""Which of compressed-tensors' schemes are formats of epmoe's. Both servers parse them alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from epmoe.formats import CHANNEL_FP8, INT4, MXFP4, WeightFormat
from epmoe.packing import GROUP

# By type, bits, strategy and group size.
_FORMATS = {
    ("float", 4, "group", GROUP): MXFP4,
    ("int", 4, "group", GROUP): INT4,
    ("float", 8, "channel", None): CHANNEL_FP8,
}


def _key(arguments: Any) -> Any:
    kind, strategy = (getattr(v, "value", v) for v in (arguments.type, arguments.strategy))
    grouped = "group" in strategy
    return kind, arguments.num_bits, strategy, arguments.group_size if grouped else None


def _describe(arguments: Any, what: str) -> str:
    kind, bits, strategy, group = _key(arguments)
    return f"{kind}{bits} {what} with strategy={strategy}" + f", group_size={group}" * bool(group)


class Scheme(NamedTuple):
    """The `QuantizationArgs` of the experts' weights, and of their inputs if they have any."""

    weights: Any
    inputs: Any

    @classmethod
    def of(cls, parsed: Mapping[str, Any] | None) -> "Scheme | None":
        if not parsed or parsed.get("weights") is None:
            return None
        return cls(parsed["weights"], parsed.get("input_activations"))

    @property
    def format(self) -> WeightFormat:
        """If there is no `obstacle`. 4-bit weights always multiply 16-bit rows."""
        return _FORMATS[_key(self.weights)].for_rows(None if self.inputs is None else "fp8")

    @property
    def obstacle(self) -> str | None:
        weights, inputs = self
        format, name = _FORMATS.get(_key(weights)), _describe(weights, "weights")
        if format is None:
            return name
        if not weights.symmetric:
            return f"{name} and zero points"
        if weights.actorder and weights.actorder not in ("weight", "static"):
            return f"{name} and actorder={getattr(weights.actorder, 'value', weights.actorder)}"
        if inputs is None or format is MXFP4:
            return None
        if format is CHANNEL_FP8 and inputs.dynamic and _key(inputs) == ("float", 8, "token", None):
            return None
        return f"{name}, and {_describe(inputs, 'inputs')}, dynamic={inputs.dynamic}"

    def with_fp8_inputs(self) -> "Scheme":
        """Neither server has experts in FP8 with 16-bit inputs. These have the same tensors."""
        per_token = self.weights.model_copy(update={"strategy": "token", "dynamic": True})
        return Scheme(self.weights, per_token)
