"""`MoELayer`: route, dispatch, run the experts and combine."""

import itertools
import os
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from epmoe.checks import ID_DTYPES, check_tensor, count_argument, is_dense
from epmoe.config import FLOAT_DTYPES
from epmoe.errors import ConfigError, InputError
from epmoe.exchange import Exchange
from epmoe.formats import storage_dtypes
from epmoe.layer.fused_sm90.local import LocalRound
from epmoe.layer.fused_sm90.round import FusedRound, fusion_obstacle
from epmoe.layer.fused_sm90.window import WindowRound
from epmoe.layer.parts import Experts, Router, SharedExperts
from epmoe.layer.rounds import Round, run_rounds
from epmoe.layer.staged import LocalStagedRound, StagedRound
from epmoe.routing import route

_MAX_ROUNDS = (1 << 31) - 1

# For torch.compile: one tensor that all layers of an exchange declare to write.
_orders: weakref.WeakKeyDictionary[Exchange, Tensor] = weakref.WeakKeyDictionary()
_layers: "weakref.WeakValueDictionary[int, MoELayer]" = weakref.WeakValueDictionary()
_layer_numbers = itertools.count()


class MoELayer(nn.Module):
    """One expert-parallel layer, for inference. Every rank calls it, if need be with no token.

    Args:
        exchange: may serve any number of layers.
        router: the same on every rank. With None, every call must bring its routing.
        experts: those of `exchange.local_experts`, in that order.
        shared: the config's shared experts, unless they have ranks of their own.
        batch_invariant: give a token the same bits in any batch, on any number of ranks.
        fused: whether the experts read the window and write to the tokens' owners themselves.
            None is True wherever that can work. The attribute `fused` tells which it is.
    """

    def __init__(
        self,
        exchange: Exchange,
        router: Router | None,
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
        self.router: Any = router
        self.experts, self.shared = experts, shared
        self.batch_invariant = batch_invariant
        self._config, self._device = exchange.config, exchange.device
        kind: type[Round]
        alone = exchange.world_size == 1
        if fused is not False and not obstacle:
            kind = LocalRound if alone else WindowRound
        else:
            kind = LocalStagedRound if alone else StagedRound
        self._path: Round = kind(exchange, self._modules, batch_invariant)
        self._register()

    @property
    def fused(self) -> bool:
        return isinstance(self._path, FusedRound)

    def _register(self) -> None:
        number = next(_layer_numbers)
        _layers[number] = self
        with torch.inference_mode(False):
            self._number = torch.tensor(number, device="cpu")
            self._order = _orders.setdefault(self.exchange, torch.zeros(1, device="cpu"))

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
        self,
        x: Tensor,
        *,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        active: Tensor | None = None,
        rounds: int | None = None,
    ) -> Tensor:
        """The layer's output for `x` `[..., H]`.

        Args:
            ids, weights: `[..., K]`, as for `dispatch`. They come together, and take the
                router's place.
            active: a bool mask of tokens `[...]` or of pairs `[..., K]`. A token that is
                masked altogether gives zeros.
            rounds: the rounds of `max_tokens` to run, the same on every rank. None is 1 while a
                CUDA graph is captured; otherwise the ranks agree on the fewest that serve all.
        """
        if torch.compiler.is_compiling():
            weights = None if weights is None else weights.detach()
            arguments = x.detach(), ids, weights, active, rounds
            return _layer_operator(*arguments, self._number, self._order)
        return self._serve(x, ids, weights, active, rounds)

    def _serve(
        self,
        x: Tensor,
        ids: Tensor | None,
        weights: Tensor | None,
        active: Tensor | None,
        rounds: int | None,
    ) -> Tensor:
        shape = self._check_call(x, ids, weights, active)
        exchange, axes, step = self.exchange, len(shape) - 1, self._config.max_tokens
        if axes > 1:
            x = x.detach().flatten(0, -2)
            ids, weights, active = (
                None if tensor is None else tensor.flatten(0, axes - 1)
                for tensor in (ids, weights, active)
            )
        if not is_dense(x):
            x = x.detach().clone(memory_format=torch.contiguous_format)
        active = None if active is None else active.contiguous()
        given = None if ids is None or weights is None else (ids, weights)
        tokens = shape[0] if axes == 1 else x.shape[0]
        needed, agree = -(-tokens // step) or 1, rounds is None and exchange.world_size > 1
        if agree and x.is_cuda and torch.cuda.is_current_stream_capturing():
            agree, rounds = False, 1
        if rounds is None:
            rounds = needed
        elif (rounds := count_argument("rounds", rounds, _MAX_ROUNDS)) < needed:
            raise InputError(
                f"{tokens} tokens need rounds={needed} or more at max_tokens={step}, "
                f"the same on every rank; got {rounds!r}"
            )
        out = torch.empty_like(x)
        run, parts = self._path.run, self._modules  # its attributes are several times slower

        def run_round(index: int) -> None:
            if index == 0 and needed == 1:  # each slice would cost the host 2 us
                return run(exchange, parts, x, given, active, out)
            part = slice(index * step, (index + 1) * step)
            its_given = given and (given[0][part], given[1][part])
            its_active = None if active is None else active[part]
            run(exchange, parts, x[part], its_given, its_active, out[part])

        run_rounds(exchange, self, run_round, rounds, agree)
        return out.view(shape) if axes > 1 else out

    def _check_call(
        self, x: Tensor, ids: Tensor | None, weights: Tensor | None, active: Tensor | None
    ) -> torch.Size:
        """Refuse before the first round, so that the call can be made again. Returns x's shape."""
        config, device = self._config, self._device
        shape = check_tensor("x", x, "..., T, H", None, (config.dtype,), device)
        if len(shape) < 2 or shape[-1] != config.hidden:
            raise InputError(f"x must have shape [..., T, {config.hidden}], got {list(shape)}")
        if ids is None and weights is None and self._modules.get("router") is None:
            raise InputError("this layer has no router, so every call needs ids= and weights=")
        if (ids is None) != (weights is None):
            raise InputError(
                f"ids and weights come together, got only {'weights' if ids is None else 'ids'}"
            )
        if ids is None and active is None:
            return shape
        per_token = shape[:-1]
        per_pair = (*per_token, config.top_k)
        for name, given, dtypes, shapes in (
            ("ids", ids, ID_DTYPES, (per_pair,)),
            ("weights", weights, FLOAT_DTYPES, (per_pair,)),
            ("active", active, (torch.bool,), (per_token, per_pair)),
        ):
            if given is not None:
                if (found := check_tensor(name, given, "...", None, dtypes, device)) not in shapes:
                    wanted = " or ".join(str(list(allowed)) for allowed in shapes)
                    raise InputError(f"{name} must have shape {wanted}, got {list(found)}")
        return shape


def _check_parts(
    exchange: Exchange, router: Router | None, experts: Experts, shared: SharedExperts | None
) -> None:
    if not isinstance(exchange, Exchange):
        raise ConfigError(f"exchange must be an epmoe.Exchange, got {type(exchange).__name__}")
    config = exchange.config
    parts: list[tuple[str, nn.Module | None, type[nn.Module], str, int]] = [
        ("experts", experts, Experts, "down", len(exchange.local_experts)),
    ]
    if router is not None:
        parts.insert(0, ("router", router, Router, "weight", config.num_experts))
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
    if router is None:
        return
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
    x: Tensor,
    ids: Tensor | None,
    weights: Tensor | None,
    active: Tensor | None,
    rounds: int | None,
    number: Tensor,
    order: Tensor,
) -> Tensor:
    return _layers[int(number)]._serve(x, ids, weights, active, rounds)


@_layer_operator.register_fake
def _(
    x: Tensor,
    ids: Tensor | None,
    weights: Tensor | None,
    active: Tensor | None,
    rounds: int | None,
    number: Tensor,
    order: Tensor,
) -> Tensor:
    return x.new_empty(x.shape)
