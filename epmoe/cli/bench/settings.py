"""The keys of `configs/bench.yaml`."""

from dataclasses import dataclass
from typing import Any

from epmoe import ConfigError
from epmoe.checks import whole_number
from epmoe.cli.bench.cells import DEFAULT_STAGES, STAGES, WEIGHTS
from epmoe.cli.settings import Common, Model, one_of
from epmoe.config import MAX_RANKS, MAX_TOKENS


def _listed(name: str, value: Any) -> list[Any]:
    if value == []:
        raise ConfigError(f"{name}=[] selects nothing; null selects all")
    return [] if value is None else value if isinstance(value, list) else [value]


@dataclass(kw_only=True)
class BenchSettings(Common):
    """`stages`, `tokens` and `ranks` are given as null, one value or a list."""

    stages: Any
    tokens: Any
    ranks: Any
    samples: int
    weights: str | None = None
    model: Model | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for stage in self.stage_list:
            one_of("stages", stage, STAGES)
        for tokens in self.token_list:
            whole_number("tokens", tokens, 1, MAX_TOKENS)
        for ranks in self.rank_list:
            whole_number("ranks", ranks, 1, MAX_RANKS)
        if self.weights is not None:
            one_of("weights", self.weights, WEIGHTS)
        whole_number("samples", self.samples, 3, 1000)

    @property
    def stage_list(self) -> list[str]:
        return _listed("stages", self.stages) or list(DEFAULT_STAGES)

    @property
    def token_list(self) -> list[int]:
        return _listed("tokens", self.tokens)

    @property
    def rank_list(self) -> list[int]:
        return _listed("ranks", self.ranks)
