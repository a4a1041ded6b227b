"""The experts' feed-forward networks, as two grouped GEMMs."""

from epmoe.experts.ffn import expert_ffn, kernel_name

__all__ = ["expert_ffn", "kernel_name"]
