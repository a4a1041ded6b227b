"""The experts' activations. The kernels have a branch for each entry of the table."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe.checks import real_number
from epmoe.errors import ConfigError, Error

PARAMETERS = ("alpha", "beta", "limit", "up_limit")
_LEAST, _MOST = 1e-6, 1e6  # of a limit; the kernels hold it and its reciprocal in fp32


def _clamped_swiglu(
    gate: Tensor, up: Tensor, alpha: float, beta: float, limit: float, up_limit: float | None
) -> Tensor:
    gate, up_limit = gate.clamp(max=limit), up_limit or limit
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-up_limit, up_limit) + beta)


def _situ(gate: Tensor, up: Tensor, limit: float, up_limit: float | None) -> Tensor:
    if up_limit is not None:
        up = up_limit * torch.tanh(up / up_limit)
    return limit * torch.tanh(gate / limit) * torch.sigmoid(gate) * up


class Kind(NamedTuple):
    function: Callable[..., Tensor]  # of any gate, of up, and of the parameters
    defaults: dict[str, float | None]
    gated: bool = True


ACTIVATIONS = {
    "swiglu": Kind(lambda gate, up: F.silu(gate) * up, {}),
    "geglu": Kind(lambda gate, up: F.gelu(gate, approximate="tanh") * up, {}),
    "relu2": Kind(lambda up: up.relu().square(), {}, gated=False),
    "clamped_swiglu": Kind(
        _clamped_swiglu, {"alpha": 1.702, "beta": 1.0, "limit": 7.0, "up_limit": None}
    ),
    "situ": Kind(_situ, {"limit": 1.0, "up_limit": None}),
}


@dataclass(frozen=True)
class Activation:
    """An activation with parameters other than its defaults, which None stands for."""

    name: str
    _: KW_ONLY
    alpha: float | None = None
    beta: float | None = None
    limit: float | None = None
    up_limit: float | None = None

    def __post_init__(self) -> None:
        _check_name(self.name, ConfigError)
        defaults = ACTIVATIONS[self.name].defaults
        for key in PARAMETERS:
            if (given := getattr(self, key)) is None:
                object.__setattr__(self, key, defaults.get(key))
                continue
            if key not in defaults:
                raise ConfigError(f"the activation {self.name!r} has no {key}, got {given!r}")
            least = _LEAST if key.endswith("limit") else -_MOST
            if not least <= (number := real_number(given)) <= _MOST:
                raise ConfigError(
                    f"{key} must be a number from {least:g} to {_MOST:g}, got {given!r}"
                )
            object.__setattr__(self, key, number)

    @property
    def _parameters(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ACTIVATIONS[self.name].defaults}


def _check_name(name: object, error: type[Error]) -> None:
    if name not in tuple(ACTIVATIONS):
        raise error(f"activation must be one of {tuple(ACTIVATIONS)}, got {name!r}")


_WITH_DEFAULTS = {name: Activation(name) for name in ACTIVATIONS}


def as_activation(given: "str | Activation", error: type[Error] = ConfigError) -> Activation:
    if isinstance(given, Activation):
        return given
    _check_name(given, error)
    return _WITH_DEFAULTS[given]


def is_gated(activation: "str | Activation") -> bool:
    return ACTIVATIONS[as_activation(activation).name].gated


def kernel_parameters(activation: "str | Activation") -> dict[str, float]:
    """All of `PARAMETERS`, with 0 for those that it does not have."""
    return {key: getattr(as_activation(activation), key) or 0.0 for key in PARAMETERS}


def activate(projected: Tensor, activation: "str | Activation") -> Tensor:
    """Of the first GEMM's output, whose gate half comes first."""
    activation = as_activation(activation)
    kind = ACTIVATIONS[activation.name]
    return kind.function(*projected.tensor_split(1 + kind.gated, -1), **activation._parameters)
