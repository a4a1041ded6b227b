"""Which rank holds which expert."""

from dataclasses import dataclass

from epmoe.config import MoEConfig
from epmoe.errors import ConfigError


@dataclass(frozen=True)
class ExpertMap:
    """A config's placement on a world. Shared expert s has the id `num_experts + s`."""

    experts_of_rank: tuple[tuple[int, ...], ...]
    # For each expert, the (rank, local index) of each replica, ranks ascending.
    replicas: tuple[tuple[tuple[int, int], ...], ...]


def map_experts(config: MoEConfig, world_size: int) -> ExpertMap:
    routed_ranks = world_size - config.shared_ranks
    if routed_ranks < 1:
        raise ConfigError(
            f"shared_ranks={config.shared_ranks} must be below the world size, {world_size}"
        )
    routed = config.placement
    if routed is None:
        each, extra = divmod(config.num_experts, routed_ranks)
        starts = [rank * each + min(rank, extra) for rank in range(routed_ranks + 1)]
        routed = [range(starts[rank], starts[rank + 1]) for rank in range(routed_ranks)]
    elif len(routed) != routed_ranks:
        raise ConfigError(
            f"placement lists {len(routed)} ranks, but {routed_ranks} ranks hold routed experts"
        )
    shared = [
        [config.num_experts + rank * config.shared_experts // config.shared_ranks]
        for rank in range(config.shared_ranks)
    ]
    experts_of_rank = tuple(tuple(experts) for experts in (*shared, *routed))
    replicas: dict[int, list[tuple[int, int]]] = {}
    for rank, experts in enumerate(experts_of_rank):
        for local, expert in enumerate(experts):
            replicas.setdefault(expert, []).append((rank, local))
    return ExpertMap(experts_of_rank, tuple(tuple(replicas[e]) for e in sorted(replicas)))
