"""The experts' feed-forward networks, as two grouped GEMMs."""

from epmoe.activations import ACTIVATIONS, is_gated
from epmoe.experts.ffn import expert_ffn, kernel_name
from epmoe.experts.problem import TILE_ORDERS
from epmoe.experts.sm90.launch import example_sources

__all__ = ["ACTIVATIONS", "TILE_ORDERS", "example_sources", "expert_ffn", "is_gated", "kernel_name"]
