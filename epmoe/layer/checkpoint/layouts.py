"""How checkpoints store each quantised weight format."""

from dataclasses import dataclass
from typing import Any

from epmoe.config import FP8_GROUP
from epmoe.formats import BLOCK_FP8, WeightFormat
from epmoe.layer.checkpoint.fields import ModelConfig
from epmoe.layer.checkpoint.files import Checkpoint, brief

FLOATS = ("BF16", "F16", "F32")  # dtypes are spelled as safetensors does


@dataclass(frozen=True)
class Layout:
    format: WeightFormat
    scheme: dict[str, Any]  # what `quantization_config` must say, if it has the key
    dtype: str
    scales_suffix: str  # after the name of the weights
    scale_dtypes: tuple[str, ...]


# By `quant_method`.
LAYOUTS = {
    "fp8": Layout(
        BLOCK_FP8,
        scheme={
            "fmt": "e4m3",
            "expert_dtype": "fp8",
            "weight_block_size": [FP8_GROUP, FP8_GROUP],
            "activation_scheme": "dynamic",
        },
        dtype="F8_E4M3",
        scales_suffix="_scale_inv",  # despite the name, weights are multiplied by them
        scale_dtypes=(*FLOATS, "F8_E8M0"),
    ),
}


def quantized_layout(checkpoint: Checkpoint) -> Layout | None:
    """The layout of those experts that are quantised. An unknown one is refused by name."""
    quantization = ModelConfig(checkpoint).get("quantization_config", None)
    if not quantization:
        return None
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if method not in tuple(LAYOUTS):
        kind = brief(method or quantization).strip("'")
        raise checkpoint.error(
            f"quantization_config: quantised weights ({kind}) are not supported, "
            f"only {', '.join(LAYOUTS)}"
        )
    layout = LAYOUTS[str(method)]
    for key, supported in layout.scheme.items():
        if (value := quantization.get(key, supported)) != supported:
            raise checkpoint.error(
                f"{layout.format.name} weights with {key}={brief(value)} are not supported, "
                f"only {supported!r}"
            )
    return layout
