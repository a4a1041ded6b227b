"""The vLLM plugin. vLLM calls `register` in each of its processes; EPMOE_VLLM=1 switches it on."""

import os
from importlib import metadata

from epmoe.errors import ConfigError

_SWITCH = "EPMOE_VLLM"
_SERIES = "0.35"


def register() -> None:
    """With the switch off, this neither imports nor changes any part of vLLM."""
    value = os.environ.get(_SWITCH, "")
    if value in ("", "0"):
        return
    if value != "1":
        raise ConfigError(f"{_SWITCH} must be 0 or 1, got {value!r}")
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        version = "not installed"
    if not version.startswith(f"{_SERIES}."):
        raise ConfigError(
            f"{_SWITCH}=1 needs vLLM {_SERIES}.x, and this one is {version}: "
            f"install 'vllm=={_SERIES}.*', or unset {_SWITCH}"
        )
    from epmoe.integrations.vllm.selection import install

    install(_SWITCH)
