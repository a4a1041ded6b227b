"""DeepEP's `Buffer` API on epmoe's exchange."""

from epmoe.integrations.deep_ep.buffer import Buffer, Config
from epmoe.integrations.deep_ep.events import EventOverlap

__all__ = ["Buffer", "Config", "EventOverlap"]
