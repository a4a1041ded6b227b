"""Whether a layer's parts fit its exchange: when it is built, and after any of them changes."""

import torch
from torch import nn

from epmoe.checks import check_tensor
from epmoe.config import FLOAT_DTYPES
from epmoe.errors import Error, InputError
from epmoe.exchange import Exchange
from epmoe.experts.ffn import check_placed
from epmoe.experts.problem import check_weights
from epmoe.formats import storage_dtypes
from epmoe.layer.parts import Experts, Router, SharedExperts
from epmoe.layer.state import Ids
from epmoe.placement import most_slots
from epmoe.routing import route


def check_exchange(exchange: Exchange, error: type[Error]) -> None:
    if not isinstance(exchange, Exchange):
        raise error(f"exchange must be an epmoe.Exchange, got {type(exchange).__name__}")


def check_parts(
    exchange: Exchange,
    router: Router | None,
    experts: Experts,
    shared: SharedExperts | None,
    held: Ids,
    error: type[Error],
) -> None:
    """`held` are the experts that the layer's placement gives this rank."""
    config, slots = exchange.config, most_slots(exchange.config, exchange.world_size)
    parts: list[tuple[str, nn.Module | None, type[Router | Experts], int]] = [
        ("experts", experts, Experts, len(held)),
    ]
    if router is not None:
        parts.insert(0, ("router", router, Router, config.num_experts))
    if config.shared_experts and not config.shared_ranks:
        parts.append(("shared", shared, SharedExperts, config.shared_experts))
    elif shared is not None:
        raise error(
            "shared needs a config with shared_experts above 0 and shared_ranks=0; "
            "a rank that holds a shared expert takes it as `experts`"
        )
    for name, part, kind, count in parts:
        if not isinstance(part, kind) or (kind is Experts and isinstance(part, SharedExperts)):
            raise error(f"{name} must be an epmoe.{kind.__name__}, got {type(part).__name__}")
        try:
            if isinstance(part, Router):
                _check_router(part, exchange)
            else:
                _check_experts(part, exchange)
        except InputError as cause:
            raise error(f"{name}{'.' if isinstance(part, Experts) else ': '}{cause}") from None
        main = part.weight if isinstance(part, Router) else part.down
        found = tuple(main.shape[:2])
        if part is experts and experts._filled == count and count < found[0] <= slots:
            found = count, found[1]  # the other slots are empty
        if found != (count, config.hidden):
            raise error(
                f"{name} has {found[0]} experts of hidden size {found[1]}, "
                f"but the exchange needs {count} of {config.hidden} on this rank"
            )
    experts._claim(held, error)


def _check_router(router: Router, exchange: Exchange) -> None:
    for name, tensor in router.named_parameters():
        check_tensor(name, tensor, "...", None, None, exchange.device)
    config = exchange.config
    logits = torch.zeros(1, config.num_experts, dtype=torch.float32, device="cpu")
    route(logits, config.top_k, **router._options)


def _check_experts(experts: Experts, exchange: Exchange) -> None:
    """All that `expert_ffn` would refuse, by when the peers would be in mid-round."""
    weights, dtype, device = experts._weights, exchange.config.dtype, exchange.device
    quantized = (stored for stored in storage_dtypes() if stored not in FLOAT_DTYPES)
    check_tensor("down", weights.down, "L, H, I", None, (dtype, *quantized))
    check_weights(weights, experts.activation, (dtype,), InputError)
    check_placed({name: t for name, t in weights._asdict().items() if t is not None}, device)
    if isinstance(experts, SharedExperts) and experts.gate is not None:
        check_tensor("gate", experts.gate, "S, H", weights.down.shape[:2], FLOAT_DTYPES, device)
