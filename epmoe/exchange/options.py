"""The checks of an `Exchange`'s own arguments."""

import torch

from epmoe.checks import real_number
from epmoe.errors import ConfigError

DEFAULT_TIMEOUT = 60.0
_MAX_TIMEOUT = 1e9


def checked_timeout(timeout: object) -> float:
    if not 0 < (seconds := real_number(timeout)) <= _MAX_TIMEOUT:
        raise ConfigError(
            f"timeout must be above 0 and at most {_MAX_TIMEOUT:g} s, got {timeout!r}"
        )
    return seconds


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"device={device!r} is not a device: {error}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if device.type != "cuda" or (device.index or 0) >= gpus:
        raise ConfigError(f"device must be the CPU or one of the {gpus} CUDA GPUs, got {device}")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
