"""The shape of an exchange, and its limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from epmoe.checks import whole_number
from epmoe.errors import ConfigError

MAX_EXPERTS = 1024
MAX_TOP_K = 32  # a token's pairs are the lanes of one warp
MAX_RANKS = 8  # on a window transport
MAX_TOKENS = 1 << 20
MAX_HIDDEN = 1 << 17
MAX_SHARED_EXPERTS = 8
MAX_SPARE_SLOTS = 1 << 20
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8 = torch.float8_e4m3fn
QUANTIZED_DTYPES = {"fp8": FP8, "int8": torch.int8}
FP8_GROUP = 128  # values of a row that share one scale; in weights, so do as many rows


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """What every rank of an exchange must agree on."""

    num_experts: int
    top_k: int
    hidden: int
    max_tokens: int
    dtype: torch.dtype
    combine: str = "exact"
    shared_experts: int = 0
    shared_ranks: int = 0
    quantize: str | None = None
    placement: Sequence[Sequence[int]] | None = None
    spare_slots: int = 0

    def __post_init__(self) -> None:
        for name, low, high in (
            ("num_experts", 1, MAX_EXPERTS),
            ("top_k", 1, MAX_TOP_K),
            ("hidden", 8, MAX_HIDDEN),
            ("max_tokens", 1, MAX_TOKENS),
            ("shared_experts", 0, MAX_SHARED_EXPERTS),
            ("shared_ranks", 0, MAX_EXPERTS),
            ("spare_slots", 0, MAX_SPARE_SLOTS),
        ):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), low, high))
        if self.top_k > self.num_experts:
            raise ConfigError(f"top_k={self.top_k} is above num_experts={self.num_experts}")
        for name, choices in (
            ("dtype", FLOAT_DTYPES),
            ("combine", ("exact", "reduced")),
            ("quantize", (None, *QUANTIZED_DTYPES)),
        ):
            if getattr(self, name) not in choices:
                raise ConfigError(f"{name} must be one of {choices}, got {getattr(self, name)!r}")
        multiple = 16 if self.quantize else 8  # rows move 16 bytes at a time
        if self.hidden % multiple:
            raise ConfigError(f"hidden must be a multiple of {multiple}, got {self.hidden}")
        if self.shared_ranks:
            self._check_shared_ranks()
        if self.placement is not None:
            object.__setattr__(self, "placement", self._checked_placement(self.placement))

    def _check_shared_ranks(self) -> None:
        if not self.shared_experts or self.shared_ranks % self.shared_experts:
            raise ConfigError(
                f"shared_ranks={self.shared_ranks} must be a multiple of "
                f"shared_experts={self.shared_experts}, which must be at least 1"
            )
        if self.top_k + self.shared_experts > MAX_TOP_K:
            raise ConfigError(
                f"with shared ranks, top_k + shared_experts must be at most {MAX_TOP_K}, "
                f"got {self.top_k} + {self.shared_experts}"
            )

    def _checked_placement(self, placement: Any) -> tuple[tuple[int, ...], ...]:
        last = self.num_experts - 1
        try:
            ranks = tuple(
                tuple(whole_number("an expert in placement", e, 0, last) for e in experts)
                for experts in placement
            )
        except TypeError:
            raise ConfigError(
                f"placement must hold a list of expert ids for each rank, got {placement!r}"
            ) from None
        for rank, experts in enumerate(ranks):
            if len(set(experts)) != len(experts):
                raise ConfigError(f"placement[{rank}] lists an expert twice: {list(experts)}")
        if missing := sorted(set(range(self.num_experts)).difference(*ranks)):
            raise ConfigError(f"placement gives no rank to experts {missing}")
        return ranks


def pairs_per_token(config: MoEConfig) -> int:
    """K routed pairs, then one for each shared expert that has ranks of its own."""
    return config.top_k + (config.shared_experts if config.shared_ranks else 0)


def payload_dtype(config: MoEConfig) -> torch.dtype:
    """The dtype in which dispatch moves rows."""
    return QUANTIZED_DTYPES[config.quantize] if config.quantize else config.dtype


def fp8_groups(values: int) -> int:
    """The scales along an axis. The last group may be short."""
    return -(-values // FP8_GROUP)


def scales_per_row(config: MoEConfig) -> int:
    return {None: 0, "int8": 1, "fp8": fp8_groups(config.hidden)}[config.quantize]
