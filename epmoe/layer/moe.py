"""`MoELayer`: route, dispatch, run the experts and combine."""

import itertools
import os
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from epmoe.checks import check_tensor
from epmoe.errors import ConfigError, InputError
from epmoe.exchange import Exchange
from epmoe.formats import storage_dtypes
from epmoe.layer.fused_sm90.launch import FusedRound, fusion_obstacle
from epmoe.layer.parts import Experts, Router, SharedExperts
from epmoe.layer.rounds import RoundAgreement, run_rounds
from epmoe.routing import route


@dataclass
class _ExchangeState:
    """What all layers of one exchange share."""

    agreement: RoundAgreement | None
    order: Tensor


_states: weakref.WeakKeyDictionary[Exchange, _ExchangeState] = weakref.WeakKeyDictionary()
_layers: "weakref.WeakValueDictionary[int, MoELayer]" = weakref.WeakValueDictionary()
_layer_numbers = itertools.count()


class MoELayer(nn.Module):
    """One expert-parallel layer, for inference. Every rank calls it, if need be with no token.

    Args:
        exchange: may serve any number of layers.
        router: the same on every rank.
        experts: those of `exchange.local_experts`, in that order.
        shared: the config's shared experts, unless they have ranks of their own.
        batch_invariant: give a token the same bits in any batch, on any number of ranks.
        fused: whether the experts read the window and write to the tokens' owners themselves.
            None is True wherever that can work. The attribute `fused` tells which it is.
    """

    def __init__(
        self,
        exchange: Exchange,
        router: Router,
        experts: Experts,
        *,
        shared: SharedExperts | None = None,
        batch_invariant: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__()
        _check_parts(exchange, router, experts, shared)
        if batch_invariant and exchange.config.combine != "exact":
            raise ConfigError("batch_invariant needs a config with combine='exact'")
        if fused is not None and not isinstance(fused, bool):
            raise ConfigError(f"fused must be True, False or None, got {fused!r}")
        obstacle = fusion_obstacle(exchange, experts)
        if fused and obstacle:
            raise ConfigError(f"fused=True needs {obstacle}")
        self.exchange = exchange
        self.router, self.experts, self.shared = router, experts, shared
        self.batch_invariant = batch_invariant
        self._config, self._device = exchange.config, exchange.device
        self._fused = None
        if fused is not False and not obstacle:
            self._fused = FusedRound(exchange, experts, shared, batch_invariant)
        self._register()

    @property
    def fused(self) -> bool:
        return self._fused is not None

    def _register(self) -> None:
        exchange, number = self.exchange, next(_layer_numbers)
        _layers[number] = self
        with torch.inference_mode(False):
            self._number = torch.tensor(number, device="cpu")
            if exchange not in _states:
                agreement = RoundAgreement(exchange) if exchange.world_size > 1 else None
                _states[exchange] = _ExchangeState(agreement, torch.zeros(1, device="cpu"))
        self._state = _states[exchange]

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._register()  # or a compiled copy would run the original

    @classmethod
    def from_pretrained(
        cls,
        checkpoint: str | os.PathLike[str],
        layer: int,
        exchange: Exchange,
        *,
        batch_invariant: bool = False,
        fused: bool | None = None,
    ) -> "MoELayer":
        """One layer of a safetensors checkpoint: a folder, or a name on the Hugging Face Hub.

        Each rank reads only its own experts.
        """
        from epmoe.layer.checkpoint.pretrained import load_parts

        router, experts, shared = load_parts(checkpoint, layer, exchange)
        return cls(
            exchange, router, experts, shared=shared, batch_invariant=batch_invariant, fused=fused
        )

    def forward(
        self, x: Tensor, *, active: Tensor | None = None, rounds: int | None = None
    ) -> Tensor:
        """The layer's output for `x` `[..., H]`.

        Args:
            active: a bool mask of tokens `[...]` or of pairs `[..., K]`. A token that is
                masked altogether gives zeros.
            rounds: the rounds of `max_tokens` to run, the same on every rank. None is 1 while a
                CUDA graph is captured; otherwise the ranks agree on the fewest that serve all.
        """
        if torch.compiler.is_compiling():
            return _layer_operator(x.detach(), active, rounds, self._number, self._state.order)
        return self._serve(x, active, rounds)

    def _serve(self, x: Tensor, active: Tensor | None, rounds: int | None) -> Tensor:
        self._check_call(x, active)
        step = self._config.max_tokens
        tokens = x.detach().reshape(-1, self._config.hidden)
        if active is not None:
            active = active.reshape(len(tokens), *active.shape[x.dim() - 1 :])
        needed = max(1, -(-len(tokens) // step))
        agreement = self._state.agreement if rounds is None else None
        if agreement and x.is_cuda and torch.cuda.is_current_stream_capturing():
            agreement, rounds = None, 1
        if rounds is None:
            rounds = needed
        elif type(rounds) is not int or rounds < needed:
            raise InputError(
                f"{len(tokens)} tokens need rounds={needed} or more at max_tokens={step}, "
                f"the same on every rank; got {rounds!r}"
            )
        out = torch.empty_like(tokens, memory_format=torch.contiguous_format)

        def run_round(index: int) -> None:
            part = slice(index * step, (index + 1) * step)
            self._round(tokens[part], None if active is None else active[part], out[part])

        run_rounds(self.exchange, run_round, rounds, agreement)
        return out.view(x.shape)

    def _round(self, x: Tensor, active: Tensor | None, out: Tensor) -> None:
        exchange, invariant = self.exchange, self.batch_invariant
        if self._fused is not None:
            parts = self.router, self.experts, self.shared
            return self._fused.run(exchange, *parts, x, active, out)
        weights, ids = self.router(x, self._config.top_k, batch_invariant=invariant)
        if self.shared is None:
            got, shared = exchange.dispatch(x, ids, weights, active=active), None
        else:
            travelling = exchange.start_dispatch(x, ids, weights, active=active)
            shared = self.shared._serve(x, active, invariant)
            got = travelling.wait()
        y = self.experts._serve_received(got, x.dtype, invariant)
        exchange.combine(y, got, shared=shared, out=out)

    def _check_call(self, x: Tensor, active: Tensor | None) -> None:
        """Refuse before the first round, so that the call can be made again."""
        config = self._config
        check_tensor("x", x, "..., T, H", None, (config.dtype,), self._device)
        if x.dim() < 2 or x.shape[-1] != config.hidden:
            raise InputError(f"x must have shape [..., T, {config.hidden}], got {list(x.shape)}")
        if active is not None:
            check_tensor("active", active, "..., T", None, (torch.bool,), self._device)
            shapes = [*x.shape[:-1]], [*x.shape[:-1], config.top_k]
            if list(active.shape) not in shapes:
                raise InputError(
                    f"active must have shape {shapes[0]} or {shapes[1]}, got {list(active.shape)}"
                )


def _check_parts(
    exchange: Exchange, router: Router, experts: Experts, shared: SharedExperts | None
) -> None:
    if not isinstance(exchange, Exchange):
        raise ConfigError(f"exchange must be an epmoe.Exchange, got {type(exchange).__name__}")
    config = exchange.config
    parts: list[tuple[str, nn.Module | None, type[nn.Module], str, int]] = [
        ("router", router, Router, "weight", config.num_experts),
        ("experts", experts, Experts, "down", len(exchange.local_experts)),
    ]
    if config.shared_experts and not config.shared_ranks:
        parts.append(("shared", shared, SharedExperts, "down", config.shared_experts))
    elif shared is not None:
        raise ConfigError(
            "shared needs a config with shared_experts above 0 and shared_ranks=0; "
            "a rank that holds a shared expert takes it as `experts`"
        )
    for name, part, kind, main, count in parts:
        if not isinstance(part, kind) or (kind is Experts and isinstance(part, SharedExperts)):
            raise ConfigError(f"{name} must be an epmoe.{kind.__name__}, got {type(part).__name__}")
        if isinstance(part, Experts):
            check_tensor(
                f"{name}.down", part.down, "L, H, I", None, storage_dtypes(), error=ConfigError
            )
        if (found := part.get_parameter(main).shape[:2]) != (count, config.hidden):
            raise ConfigError(
                f"{name} has {found[0]} experts of hidden size {found[1]}, "
                f"but the exchange needs {count} of {config.hidden} on this rank"
            )
        # Those that the experts' kernel reads in the model's dtype. The others have their own.
        typed = {"gate_up_bias", "down_bias"}
        if isinstance(part, Experts) and part._weights.format.is_plain:
            typed |= {"gate_up", "down"}
        for field, tensor in part.named_parameters():
            dtypes = (config.dtype,) if field in typed else None
            check_tensor(
                f"{name}.{field}", tensor, "...", None, dtypes, exchange.device, ConfigError
            )
    try:
        route(torch.zeros(1, config.num_experts, device="cpu"), config.top_k, **router._options)
    except InputError as error:
        raise ConfigError(f"router: {error}") from None


# To torch.compile a layer is one opaque operator. Its number is a tensor, so that one compiled
# graph serves every layer. Declaring a write to `order` keeps calls in sequence, and keeps an
# idle rank's call alive when nothing reads its result.
@torch.library.custom_op(
    "epmoe::moe_layer", mutates_args=("order",), tags=(torch.Tag.cudagraph_unsafe,)
)
def _layer_operator(
    x: Tensor, active: Tensor | None, rounds: int | None, number: Tensor, order: Tensor
) -> Tensor:
    return _layers[int(number)]._serve(x, active, rounds)


@_layer_operator.register_fake
def _(
    x: Tensor, active: Tensor | None, rounds: int | None, number: Tensor, order: Tensor
) -> Tensor:
    return x.new_empty(x.shape)
