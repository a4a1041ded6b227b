"""The SGLang plugin. SGLang calls `register` in each process; EPMOE_SGLANG=1 switches it on."""

import os
from importlib import metadata

_SWITCH = "EPMOE_SGLANG"
_VERSION = "1.0.1"


def register() -> None:
    """With the switch off, this neither imports nor changes any part of SGLang.

    It fails with SystemExit, because SGLang logs a plugin's exception and serves without it.
    """
    value = os.environ.get(_SWITCH, "")
    if value in ("", "0"):
        return
    if value != "1":
        raise SystemExit(f"{_SWITCH} must be 0 or 1, got {value!r}")
    try:
        version = metadata.version("sglang")
    except metadata.PackageNotFoundError:
        version = "not installed"
    if version.split("+")[0].split(".post")[0] != _VERSION:
        raise SystemExit(
            f"{_SWITCH}=1 needs SGLang {_VERSION}, and this one is {version}: "
            f"install 'sglang=={_VERSION}', or unset {_SWITCH}"
        )
    try:
        from epmoe.integrations.sglang.hooks import install

        install()
    except Exception as error:
        raise SystemExit(f"{_SWITCH}=1 could not hook into SGLang: {error!r}") from error
