"""The types of the keys in `configs/` that commands share."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from epmoe import Activation, ConfigError, InputError, route
from epmoe.checks import whole_number
from epmoe.config import FLOAT_DTYPES
from epmoe.exchange import TRANSPORTS
from epmoe.formats import WeightFormat

_PACKAGE = Path(__file__).parents[1]
# The wheel carries the folder inside the package; a checkout has it beside the package.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

LONGEST_WAIT = 1e6  # seconds; the system counts some waits in 31 bits of milliseconds
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}


def one_of(name: str, value: Any, choices: Any) -> None:
    if value not in choices:
        listed = ", ".join("null" if choice is None else str(choice) for choice in choices)
        raise ConfigError(f"{name} must be one of {listed}; got {value!r}")


@dataclass(kw_only=True)
class Model:
    """The shape of one MoE layer: a file of `configs/model/`."""

    name: str
    num_experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation: str = "swiglu"
    expert_bias: bool = False
    shared_experts: int = 0
    shared_gate: bool = False
    scoring: str = "softmax"
    renormalize: bool = True
    router_bias: bool = False  # added to the logits
    selection_bias: bool = False  # the `bias` of `route`
    groups: int | None = None
    top_groups: int | None = None
    scale: float = 1.0

    @property
    def expert_activation(self) -> Activation:
        return Activation(self.activation)

    def check_sizes(self, format: WeightFormat) -> None:
        for name, size in (("hidden", self.hidden), ("intermediate", self.intermediate)):
            if size % format.size_multiple:
                raise ConfigError(
                    f"with {format.name} weights, model.{name} must be a multiple of "
                    f"{format.size_multiple}, got {size}"
                )

    def route_options(self) -> dict[str, Any]:
        """The keyword arguments of `route`, but for `bias`."""
        names = ("scoring", "renormalize", "groups", "top_groups", "scale")
        return {name: getattr(self, name) for name in names}

    def check_routing(self) -> None:
        try:
            route(torch.zeros(1, self.num_experts), self.top_k, **self.route_options())
        except InputError as error:
            raise ConfigError(f"model: {error}") from None


@dataclass(kw_only=True)
class Common:
    """The keys of every command that starts ranks: `configs/common.yaml`."""

    device: str
    backend: str
    transport: str
    mps: bool | None
    timeout: float
    seed: int
    output: str | None

    def __post_init__(self) -> None:
        one_of("device", self.device, ("auto", "cuda", "cpu"))
        one_of("backend", self.backend, ("auto", "nccl", "gloo"))
        one_of("transport", self.transport, TRANSPORTS)
        whole_number("seed", self.seed, 0, 2**31 - 1)
        if not 0 < self.timeout < math.inf:
            raise ConfigError(f"timeout must be a positive number of seconds, got {self.timeout}")

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu" and torch.cuda.device_count() > 0
