"""The settings of a run, checked and completed before any rank starts."""

import dataclasses
import os
from dataclasses import dataclass

from epmoe import ConfigError, MoEConfig, plan_placement, window_bytes
from epmoe.checks import whole_number
from epmoe.cli.run.routes import Routes, make_routes
from epmoe.cli.run.study import Study, make_study
from epmoe.cli.settings import DTYPES, Common, Model, one_of
from epmoe.cli.torchrun import torchrun_world_size
from epmoe.config import MAX_HIDDEN, MAX_RANKS, MAX_TOKENS
from epmoe.experts import TILE_ORDERS
from epmoe.formats import BLOCK_FP8, CHANNEL_FP8, INT4, MXFP4, PLAIN, WeightFormat
from epmoe.placement import map_experts

WEIGHTS: dict[str | None, WeightFormat] = {
    None: PLAIN,
    "fp8": BLOCK_FP8,
    "fp8_channel": CHANNEL_FP8,
    "mxfp4": MXFP4,
    "int4": INT4,
}
_DEFAULT_RANKS = 4
_SHRUNK_BYTES = 384 << 20  # all experts together
NO_WAITS = "profile=true needs a window transport: collective cannot tell whom it waits for"


@dataclass(kw_only=True)
class RunSettings(Common):
    """`configs/run.yaml`."""

    model: Model
    ranks: int | None
    tokens: int
    workload: str
    zipf_exponent: float
    trace_layer: int | str | None
    placement: str
    spare_slots: int
    dtype: str
    weights: str | None
    combine: str
    quantize: str | None
    shared_ranks: int
    tile_order: str | None
    profile: bool
    shrink: bool | None
    repeats: int | None


@dataclass(frozen=True)
class Plan:
    settings: RunSettings
    model: Model  # with the experts' width as it is run
    config: MoEConfig
    ranks: int
    repeats: int
    routes: Routes
    planned: list[list[int]]  # the planner's placement, whether or not it is the one that runs
    study: Study | None

    @property
    def format(self) -> WeightFormat:
        return WEIGHTS[self.settings.weights]


def make_plan(settings: RunSettings) -> Plan:
    model = settings.model
    one_of("dtype", settings.dtype, DTYPES)
    one_of("weights", settings.weights, WEIGHTS)
    format = WEIGHTS[settings.weights]
    one_of("placement", settings.placement, ("linear", "planned"))
    one_of("tile_order", settings.tile_order, (None, *TILE_ORDERS))
    if settings.profile and settings.transport == "collective":
        raise ConfigError(NO_WAITS)
    config = MoEConfig(
        num_experts=model.num_experts,
        top_k=model.top_k,
        hidden=model.hidden,
        max_tokens=whole_number("tokens", settings.tokens, 1, MAX_TOKENS),
        dtype=DTYPES[settings.dtype],
        combine=settings.combine,
        shared_experts=model.shared_experts,
        shared_ranks=settings.shared_ranks,
        quantize=settings.quantize,
    )
    _check_model(model, config)
    model.check_sizes(format)

    ranks = settings.ranks
    if ranks is None:
        ranks = torchrun_world_size() or _DEFAULT_RANKS
    map_experts(config, whole_number("ranks", ranks, 1, 1 << 16))
    if settings.transport not in ("auto", "collective"):
        whole_number(f"ranks, with transport={settings.transport},", ranks, 1, MAX_RANKS)
    repeats = settings.repeats
    if repeats is None:
        repeats = 20 if settings.on_gpu else 3
    whole_number("repeats", repeats, 1, 100_000)

    if not settings.on_gpu if settings.shrink is None else settings.shrink:
        step = format.size_multiple  # sized as plain weights, to which the CPU widens them
        fitting = max(1, _SHRUNK_BYTES // _bytes_per_channel(config, PLAIN) // step) * step
        model = dataclasses.replace(model, intermediate=min(model.intermediate, fitting))
    if not settings.on_gpu:
        _check_host_memory(model, config, format, ranks)

    routes = make_routes(
        settings.workload,
        model,
        tokens=config.max_tokens,
        ranks=ranks,
        seed=settings.seed,
        zipf_exponent=settings.zipf_exponent,
        trace_layer=settings.trace_layer,
    )
    demand, holders = routes.demand(model.num_experts), ranks - config.shared_ranks
    planned = plan_placement(demand, holders, spare_slots=settings.spare_slots)
    if settings.placement == "planned":
        config = dataclasses.replace(config, placement=planned)
    study = None
    if routes.trace is not None:
        study = make_study(
            routes.trace,
            ranks=ranks,
            tokens=config.max_tokens,
            holders=holders,
            spare_slots=settings.spare_slots,
        )
    return Plan(settings, model, config, ranks, repeats, routes, planned, study)


def _check_model(model: Model, config: MoEConfig) -> None:
    model.expert_activation()
    if whole_number("model.intermediate", model.intermediate, 8, MAX_HIDDEN) % 8:
        raise ConfigError(f"model.intermediate must be a multiple of 8, got {model.intermediate}")
    if model.shared_gate and config.shared_ranks:
        raise ConfigError(f"{model.name} gates its shared expert, which needs shared_ranks=0")
    model.check_routing()


def _bytes_per_channel(config: MoEConfig, format: WeightFormat) -> int:
    """What all experts together take for each unit of I, scales aside."""
    stored = config.dtype if format.is_plain else format.storage[0]
    values = 3 * (config.num_experts + config.shared_experts) * config.hidden
    return values * stored.itemsize // format.packed


def _check_host_memory(model: Model, config: MoEConfig, format: WeightFormat, ranks: int) -> None:
    """A host that runs out of memory kills a rank with no word, so a hopeless run is refused."""
    here = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    weights = model.intermediate * _bytes_per_channel(config, format) * here // ranks
    pairs = config.max_tokens * config.top_k * config.hidden * config.dtype.itemsize
    # Each pair's row is held once by the exchange and twice by the checks.
    rows = here * (window_bytes(config, min(ranks, MAX_RANKS)) + 3 * pairs)
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if weights + rows > installed:
        raise ConfigError(
            f"this run needs at least {weights / 2**30:.1f} GiB for experts and "
            f"{rows / 2**30:.1f} GiB for tokens, but the machine has {installed / 2**30:.1f} GiB; "
            "use shrink=true, or fewer tokens or ranks"
        )
