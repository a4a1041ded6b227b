"""Reading a layer from a safetensors checkpoint: files, model families, weight layouts."""

from epmoe.layer.checkpoint.arithmetic import describe
from epmoe.layer.checkpoint.fields import ModelConfig

__all__ = ["ModelConfig", "describe"]
