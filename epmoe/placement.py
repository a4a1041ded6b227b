"""Which rank holds which expert."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from epmoe.config import MoEConfig
from epmoe.errors import ConfigError


@dataclass(frozen=True)
class ExpertMap:
    """A placement on a world. Shared expert s has the id `num_experts + s`."""

    experts_of_rank: tuple[tuple[int, ...], ...]
    # For each expert, the (rank, local index) of each replica, ranks ascending.
    replicas: tuple[tuple[tuple[int, int], ...], ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.experts_of_rank))

    @property
    def lost(self) -> list[int]:
        """The experts that no rank holds."""
        return [expert for expert, homes in enumerate(self.replicas) if not homes]

    def without(self, ranks: Collection[int]) -> "ExpertMap":
        return ExpertMap(
            tuple(() if r in ranks else experts for r, experts in enumerate(self.experts_of_rank)),
            tuple(tuple(h for h in homes if h[0] not in ranks) for homes in self.replicas),
        )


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


def most_slots(config: MoEConfig, world_size: int) -> int:
    """The most experts that any placement may give a rank. Windows and kernels are sized for it."""
    most = max(map_experts(config, world_size).sizes)
    even = -(-(config.num_experts + config.spare_slots) // (world_size - config.shared_ranks))
    return max(most, min(even, config.num_experts))


def map_placement(
    config: MoEConfig, world_size: int, placement: Sequence[Sequence[int]]
) -> ExpertMap:
    """A layer's own placement, which must fit the room that the config reserves."""
    if placement is None:
        raise ConfigError("placement must hold a list of expert ids for each rank, got None")
    placed = map_experts(replace(config, placement=placement), world_size)
    first, experts = config.shared_ranks, config.num_experts
    replicas = sum(placed.sizes[first:]) - experts
    if replicas > max(config.spare_slots, sum(map(len, config.placement or ())) - experts):
        raise ConfigError(
            f"placement fills {replicas} spare slots, but the config has "
            f"spare_slots={config.spare_slots}"
        )
    slots = most_slots(config, world_size)
    for rank, size in enumerate(placed.sizes[first:]):
        if size > slots:
            raise ConfigError(
                f"placement[{rank}] lists {size} experts, but a rank has {slots} slots with "
                f"{experts} experts and spare_slots={config.spare_slots} on "
                f"{world_size - first} ranks"
            )
    return placed
