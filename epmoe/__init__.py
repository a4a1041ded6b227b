"""Expert parallelism for mixture-of-experts inference."""

from epmoe.config import MoEConfig
from epmoe.errors import ConfigError, Error, InputError, PeerError
from epmoe.window.layout import window_bytes

__all__ = ["ConfigError", "Error", "InputError", "MoEConfig", "PeerError", "window_bytes"]
