"""How checkpoints store each quantised format, and which of them a config.json announces."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from epmoe.config import FP8_GROUP
from epmoe.formats import BLOCK_FP8, CHANNEL_FP8, INT4, MXFP4, WeightFormat
from epmoe.layer.checkpoint.fields import ModelConfig
from epmoe.layer.checkpoint.files import brief
from epmoe.packing import GROUP

FLOATS = ("BF16", "F16", "F32")  # dtypes are spelled as safetensors does


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The tensors of one matrix. In their names, `{0}` is that of the unquantised matrix."""

    format: WeightFormat
    codes: str = "{0}"
    dtype: str
    packed: int = 1  # weights in an element of the codes, from its low bits up
    grouped: bool = False  # the codes have an axis of groups, and then one within a group
    scales: tuple[str, ...]  # any one of these. `{1}` is the module's name
    scale_dtypes: tuple[str, ...] = FLOATS
    shape: str | None = None  # may hold the unquantised shape


_FP8 = Layout(
    format=BLOCK_FP8,
    dtype="F8_E4M3",
    scales=("{0}_scale_inv", "{1}.scale"),  # despite the name, weights are multiplied by them
    scale_dtypes=(*FLOATS, "F8_E8M0"),
)
_FP4 = replace(_FP8, format=MXFP4, dtype="I8", packed=2, scale_dtypes=("F8_E8M0", "U8", "F32"))
_GPT_OSS = Layout(
    format=MXFP4,
    codes="{0}_blocks",
    dtype="U8",
    packed=2,
    grouped=True,
    scales=("{0}_scales",),
    scale_dtypes=("U8",),
)
_CHANNELS = Layout(format=CHANNEL_FP8, dtype="F8_E4M3", scales=("{0}_scale",))
_FP8_FORMATS = ("float-quantized", "naive-quantized")
# compressed-tensors: by the weights' type, num_bits and strategy, the layout and its `format`s.
_COMPRESSED = {
    ("int", 4, "group"): (
        replace(
            _CHANNELS, format=INT4, codes="{0}_packed", dtype="I32", packed=8, shape="{0}_shape"
        ),
        ("pack-quantized",),
    ),
    ("float", 4, "group"): (
        replace(_GPT_OSS, codes="{0}_packed", grouped=False, scales=_CHANNELS.scales),
        ("mxfp4-pack-quantized",),
    ),
    ("float", 8, "channel"): (_CHANNELS, _FP8_FORMATS),
    ("float", 8, "block"): (replace(_CHANNELS, format=BLOCK_FP8), _FP8_FORMATS),
}
LAYOUTS = (_FP8, _FP4, _GPT_OSS, *(layout for layout, _ in _COMPRESSED.values()))
_BLOCK = [FP8_GROUP, FP8_GROUP]

Supported = Mapping[str, tuple[Any, ...]]  # for each field; the first value is its default


class Quantization:
    """A `quantization_config`. What it says of other modules than the experts does not matter."""

    def __init__(self, model: ModelConfig) -> None:
        self._error = model.error
        self._config = config = model.get("quantization_config", None)
        self._routed: Layout | None = None
        self._shared: Layout | None = None
        self._groups: dict[str, Any] = {}
        if not config:
            return
        method = config.get("quant_method") if isinstance(config, dict) else None
        if method == "fp8":
            fields = {"fmt": ("e4m3",), "activation_scheme": ("dynamic",)}
            self._require("FP8 weights", config, fields | {"weight_block_size": (_BLOCK,)})
            # DeepSeek-V4 has this field beside its quantization_config.
            kind = config.get("expert_dtype") or model.get("expert_dtype", None) or "fp8"
            self._require("FP8 weights", {"expert_dtype": kind}, {"expert_dtype": ("fp8", "fp4")})
            self._routed, self._shared = _FP4 if kind == "fp4" else _FP8, _FP8
        elif method == "mxfp4":
            self._routed = _GPT_OSS
        elif method == "compressed-tensors":
            self._groups = self._object("config_groups", config.get("config_groups"))
            self._require("weights", config, {"transform_config": (None, {})})
            sparsity = self._object("sparsity_config", config.get("sparsity_config") or {})
            self._require("weights", sparsity, {"format": ("dense",)}, "sparsity_config.")
        else:
            kind = brief(method or config).strip("'")
            raise self._error(
                f"quantization_config: quantised weights ({kind}) are not supported, "
                "only fp8, mxfp4 and compressed-tensors"
            )

    def _object(self, path: str, value: object) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise self._error(
                f"quantization_config: {path} must be a JSON object, got {brief(value)}"
            )
        return value

    def _require(
        self, what: str, values: Mapping[str, Any], fields: Supported, within: str = ""
    ) -> None:
        for key, supported in fields.items():
            if (value := values.get(key, supported[0])) not in supported:
                raise self._error(
                    f"quantization_config: {what} with {within}{key}={brief(value)} are not "
                    f"supported, only {' or '.join(map(repr, supported))}"
                )

    def layout(self, matrix: str, routed: bool) -> Layout | None:
        """Of a matrix whose tensors show that it is quantised. None if none is announced."""
        if not self._groups:
            return self._routed if routed else self._shared
        group = self._group_of(matrix.removesuffix(".weight"))
        return None if group is None else self._compressed(group)

    def _group_of(self, module: str) -> str | None:
        """As in compressed-tensors, a name comes before a pattern, and that before a class."""
        owners: dict[str, str] = {}
        for name, group in self._groups.items():
            targets = self._object(f"config_groups.{brief(name)[1:-1]}", group).get("targets")
            if not isinstance(targets, list) or not all(type(t) is str for t in targets):
                raise self._error(f"quantization_config: targets must be names: {brief(targets)}")
            owners |= dict.fromkeys(targets, name)
        try:
            found = [t for t in sorted(owners) if t[:3] == "re:" and re.match(t[3:], module)]
        except re.error as error:
            raise self._error(
                f"quantization_config: targets has {brief(error.pattern)}: {error}"
            ) from None
        # Targets name the modules in memory, and transformers renames some when it saves.
        sole = next(iter(self._groups)) if len(self._groups) == 1 else None
        return next((owners[t] for t in (module, *found, "Linear") if t in owners), sole)

    def _compressed(self, name: str) -> Layout:
        group, at = self._groups[name], f"config_groups.{brief(name)[1:-1]}."
        weights = self._object(f"{at}weights", group.get("weights"))
        kind: tuple[Any, ...] = ()
        for key in ("type", "num_bits", "strategy"):
            options = (known[len(kind)] for known in _COMPRESSED if known[: len(kind)] == kind)
            value, supported = weights.get(key), tuple(dict.fromkeys(options))
            self._require("experts", {key: value}, {key: supported}, f"{at}weights.")
            kind += (value,)
        layout, formats = _COMPRESSED[kind]
        fields: Supported = {
            "group_size": (GROUP,) if kind[2] == "group" else (None, -1),
            "block_structure": (_BLOCK,) if kind[2] == "block" else (None,),
            "sub_block_structure": (None,),
            "symmetric": (True,),
            "dynamic": (False,),
            "actorder": (None, False, "weight", "static"),  # these keep the columns' order
        }
        self._require("experts", weights, fields, f"{at}weights.")
        stored = {"format": group.get("format") or self._config.get("format")}
        self._require(f"{layout.format.name} experts", stored, {"format": formats})
        self._require("experts", group, {"output_activations": (None,)}, at)
        if (inputs := group.get("input_activations")) is not None:
            inputs = {"dynamic": False} | self._object(f"{at}input_activations", inputs)
            fields = {"dynamic": (True,), "type": ("float",), "num_bits": (8,)}
            self._require("experts", inputs, fields, f"{at}input_activations.")
        return layout
