"""Expert parallelism for mixture-of-experts inference."""

from epmoe.config import MoEConfig
from epmoe.errors import ConfigError, Error, InputError, PeerError
from epmoe.exchange import Dispatched, Exchange
from epmoe.experts import expert_ffn
from epmoe.layer import Experts, MoELayer, Router, SharedExperts
from epmoe.planner import plan_placement
from epmoe.routing import group_by_expert, route
from epmoe.window.layout import window_bytes

__all__ = [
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
    "plan_placement",
    "route",
    "window_bytes",
]
