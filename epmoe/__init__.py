"""Expert parallelism for mixture-of-experts inference."""

from epmoe.activations import Activation
from epmoe.config import MoEConfig
from epmoe.errors import ConfigError, Error, InputError, PeerError
from epmoe.exchange import Dispatched, Exchange
from epmoe.exchange.window.layout import window_bytes
from epmoe.experts import expert_ffn
from epmoe.layer import Experts, MoELayer, Router, SharedExperts
from epmoe.packing import pack_4bit
from epmoe.planner import plan_placement
from epmoe.routing import group_by_expert, route

__all__ = [
    "Activation",
    "ConfigError",
    "Dispatched",
    "Error",
    "Exchange",
    "Experts",
    "InputError",
    "MoEConfig",
    "MoELayer",
    "PeerError",
    "Router",
    "SharedExperts",
    "expert_ffn",
    "group_by_expert",
    "pack_4bit",
    "plan_placement",
    "route",
    "window_bytes",
]
