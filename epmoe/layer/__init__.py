"""A whole mixture-of-experts layer, as a PyTorch module."""

from epmoe.layer.moe import MoELayer
from epmoe.layer.parts import Experts, Router, ServerRouter, SharedExperts

__all__ = ["Experts", "MoELayer", "Router", "ServerRouter", "SharedExperts"]
