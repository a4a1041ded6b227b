"""Reading a layer from a safetensors checkpoint: files, model families, weight layouts."""

from epmoe.layer.checkpoint.families import ModelConfig, describe

__all__ = ["ModelConfig", "describe"]
