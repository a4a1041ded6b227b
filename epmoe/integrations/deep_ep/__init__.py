"""DeepEP's `Buffer` and `ElasticBuffer` on epmoe's exchange."""

from epmoe.integrations.deep_ep.buffer import Buffer, Config
from epmoe.integrations.deep_ep.elastic import ElasticBuffer, EPHandle
from epmoe.integrations.deep_ep.events import EventOverlap

__all__ = ["Buffer", "Config", "EPHandle", "ElasticBuffer", "EventOverlap"]
