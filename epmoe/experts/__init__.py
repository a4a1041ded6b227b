"""The experts' feed-forward networks, as two grouped GEMMs."""

from epmoe.experts.ffn import expert_ffn, kernel_name
from epmoe.experts.sm90.launch import example_sources

__all__ = ["example_sources", "expert_ffn", "kernel_name"]
