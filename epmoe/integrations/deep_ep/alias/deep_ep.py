"""What `import deep_ep` finds when this folder is on PYTHONPATH."""

from epmoe.integrations.deep_ep import Buffer, Config, ElasticBuffer, EPHandle, EventOverlap

__all__ = ["Buffer", "Config", "EPHandle", "ElasticBuffer", "EventOverlap"]
