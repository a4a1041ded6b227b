"""The workloads: how many tokens each rank has, and which experts they choose."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from epmoe import ConfigError
from epmoe.cli.files import user_path
from epmoe.cli.settings import CONFIGS, Model, one_of
from epmoe.cli.trace_file import Trace, read_trace

DRAWN = ("uniform", "zipf", "hot", "uneven")
_HISTORY_TOKENS = 8192
_MAX_EXPONENT = 8


@dataclass(frozen=True)
class Routes:
    kind: str  # one of DRAWN, or "trace"
    detail: str
    tokens_per_rank: list[int]
    seed: int
    top_k: int
    # Where both are None, the layer's own router chooses.
    popularity: Tensor | None = None  # [E]: the odds with which a token draws its next expert
    recorded: Tensor | None = None  # [tokens, K]
    trace: Trace | None = None  # with trace_layer=all

    def ids(self, rank: int) -> Tensor | None:
        """The experts of a rank's tokens."""
        count = self.tokens_per_rank[rank]
        if self.recorded is not None:
            first = sum(self.tokens_per_rank[:rank])
            return self.recorded[torch.arange(first, first + count) % len(self.recorded)]
        return self._draw(count, stream=rank + 1)

    def demand(self, num_experts: int) -> Tensor:
        """What the planner sees: other tokens of the workload, or all those of a trace."""
        ids = self._draw(_HISTORY_TOKENS, stream=0) if self.recorded is None else self.recorded
        if ids is None:
            return torch.ones(num_experts)
        return ids.flatten().bincount(minlength=num_experts)

    def _draw(self, count: int, stream: int) -> Tensor | None:
        if self.popularity is None:
            return None
        # The generator keeps 32 bits of its seed.
        generator = torch.Generator().manual_seed(self.seed + 0x9E3779B1 * (stream + 1))
        return torch.multinomial(
            self.popularity.expand(count, -1), self.top_k, generator=generator
        ).int()


def shipped_traces() -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONFIGS / "trace").glob("*.safetensors"))}


def make_routes(
    workload: str,
    model: Model,
    *,
    tokens: int,
    ranks: int,
    seed: int,
    zipf_exponent: float,
    trace_layer: int | str | None,
) -> Routes:
    if not 0 <= zipf_exponent <= _MAX_EXPONENT:
        raise ConfigError(f"zipf_exponent must be from 0 to {_MAX_EXPONENT}, got {zipf_exponent}")
    experts, top_k, counts = model.num_experts, model.top_k, [tokens] * ranks
    every_layer, layer = trace_layer == "all", _layer_number(trace_layer)
    if workload not in DRAWN:
        detail, recorded, trace = _recorded(workload, model, layer)
        whole = trace if every_layer else None
        return Routes("trace", detail, counts, seed, top_k, recorded=recorded, trace=whole)
    if every_layer:
        raise ConfigError(
            f"trace_layer=all needs a trace, but workload={workload} has no layers; "
            f"set workload to {', '.join(shipped_traces())} or a trace's path"
        )
    if workload == "uneven":
        counts = [0 if rank % 2 else -(-tokens // (rank // 2 + 1)) for rank in range(ranks)]
    if workload in ("uniform", "uneven"):
        return Routes(workload, "", counts, seed, top_k)
    places = torch.randperm(experts, generator=torch.Generator().manual_seed(seed))
    if workload == "zipf":
        detail, popularity = f"exponent {zipf_exponent:g}", (places + 1).double() ** -zipf_exponent
    else:
        detail = f"expert {int(places.argmin())}"
        popularity = torch.ones(experts, dtype=torch.float64).masked_fill(places == 0, 1e100)
    return Routes(workload, detail, counts, seed, top_k, popularity=popularity)


def _layer_number(given: int | str | None) -> int | None:
    if given is None or given == "all":
        return None
    try:
        return int(given)
    except ValueError:
        raise ConfigError(
            f"trace_layer must be a layer's number, all or null; got {given!r}"
        ) from None


def _recorded(workload: str, model: Model, layer: int | None) -> tuple[str, Tensor, Trace]:
    shipped = shipped_traces()
    path = shipped.get(workload, user_path(workload))
    if not path.suffix and not os.path.isfile(path):
        one_of("workload", workload, [*DRAWN, *shipped, "or a trace's path"])
    trace = read_trace(path)
    if (trace.num_experts, top_k := trace.ids.shape[2]) != (model.num_experts, model.top_k):
        raise ConfigError(
            f"the trace {workload} chooses {top_k} of {trace.num_experts} experts, but "
            f"{model.name} chooses {model.top_k} of {model.num_experts}; pick its model, "
            f"or add model.num_experts={trace.num_experts} model.top_k={top_k}"
        )
    if layer is None:
        layer = trace.layers[len(trace.layers) // 2]
    one_of(f"trace_layer, for {workload},", layer, trace.layers)
    return f"{path.stem}, layer {layer}", trace.ids[trace.layers.index(layer)].clone(), trace
