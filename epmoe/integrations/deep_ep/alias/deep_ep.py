"""What `import deep_ep` finds when this folder is on PYTHONPATH."""

from epmoe.integrations.deep_ep import Buffer, Config, EventOverlap

__all__ = ["Buffer", "Config", "EventOverlap"]
