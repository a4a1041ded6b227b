"""`MoELayer`: route, dispatch, run the experts and combine."""

import copy
import itertools
import os
import pickle
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from epmoe.checks import ID_DTYPES, check_tensor, count_argument, is_dense
from epmoe.config import FLOAT_DTYPES
from epmoe.errors import ConfigError, InputError
from epmoe.exchange import Exchange
from epmoe.exchange.port import follow_exclusions, with_router
from epmoe.layer.fit import check_exchange, check_parts
from epmoe.layer.fused_sm90.local import LocalRound
from epmoe.layer.fused_sm90.round import FusedRound, fusion_obstacle
from epmoe.layer.fused_sm90.window import WindowRound
from epmoe.layer.parts import Experts, Router, SharedExperts
from epmoe.layer.rebalance import (
    Move,
    Placement,
    agree_on,
    checked_map,
    default_map,
    first_room,
    table_for,
)
from epmoe.layer.rounds import Round, run_rounds, stamped_weight
from epmoe.layer.staged import LocalStagedRound, StagedRound
from epmoe.layer.state import Part, assigns, read_ids, write_ids
from epmoe.placement import ExpertMap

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
        experts: those that the placement gives this rank, in that order.
        shared: the config's shared experts, unless they have ranks of their own.
        batch_invariant: give a token the same bits in any batch, on any number of ranks.
        fused: whether the experts read the window and write to the tokens' owners themselves.
            None is True wherever that can work. The attribute `fused` tells which it is.
        placement: the experts of each routed rank, in place of the config's. All ranks then
            build the layer together.
    """

    _checkpoint: tuple[str | Path, int] | None = None  # and the layer's number in it

    def __init__(
        self,
        exchange: Exchange,
        router: Router | None,
        experts: Experts,
        *,
        shared: SharedExperts | None = None,
        batch_invariant: bool = False,
        fused: bool | None = None,
        placement: Placement | None = None,
    ) -> None:
        super().__init__()
        placed = _placed(exchange, placement)
        held = placed.experts_of_rank[exchange.rank]
        check_parts(exchange, router, experts, shared, held, ConfigError)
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
        self._follows_config = placement is None
        room = first_room(exchange, reserves=placement is not None)
        experts._reserve(room[exchange.rank])
        self._path: Round = kind(exchange, self._modules, batch_invariant)
        self._path.table = table = table_for(exchange, placed, room, placement is not None)
        # A layer can gain slots, or begin to read its table, until a graph holds its launches.
        short = room[exchange.rank] < first_room(exchange, reserves=True)[exchange.rank]
        self._notes_capture = (short or table.bypassed) and self._device.type == "cuda"
        self._captured = False
        self._staged = not self.fused
        self._checked = self._form()
        self._register()
        self.register_load_state_dict_post_hook(_claim_loaded)

    @property
    def fused(self) -> bool:
        return isinstance(self._path, FusedRound)

    @property
    def placement(self) -> list[list[int]]:
        """The experts of each rank that holds routed ones."""
        routed = self._path.table.placed.experts_of_rank[self._config.shared_ranks :]
        return [list(experts) for experts in routed]

    @property
    def local_experts(self) -> list[int]:
        """This rank's experts, in the order of their weights."""
        return list(self._path.table.placed.experts_of_rank[self.exchange.rank])

    @property
    def expert_load(self) -> Tensor:
        """int64 [E], on the device: the pairs that this rank has sent through this layer."""
        assert self._path.table.load is not None
        return self._path.table.load

    def rebalance(self, placement: Placement) -> None:
        """Move the experts to `placement`, in place. All ranks call it together, between rounds.

        A placement that is impossible or differs between ranks is a ConfigError on all of them, and
        the old one stays in force. Experts that an exclusion has lost are read from the checkpoint.
        """
        if self.exchange is not self._checked[0]:
            self._refit()
        Move(self.exchange, self._path.table, self).run(placement)

    def _read_experts(self, ids: Sequence[int]) -> Experts:
        from epmoe.layer.checkpoint.pretrained import load_experts

        if self._checkpoint is None:
            raise ConfigError(
                f"experts {self._path.table.placed.lost} were lost with an excluded rank, and only "
                "a layer from from_pretrained can read them again: build a new one with placement="
            )
        return load_experts(*self._checkpoint, self.exchange, ids)

    def _moved(self) -> None:
        self._follows_config, self._checked = False, self._form()

    def _make_room(self, placed: ExpertMap, slots: int) -> int:
        self._refit()
        old = self._path
        if self._captured and old.table.bypassed and placed != old.table.placed:
            raise ConfigError(
                "a world of one cannot reorder its experts once a CUDA graph has captured the "
                "layer, unless the layer was built with placement= or the config has spare_slots"
            )
        if slots > (count := len(self.experts.down)):
            if self._captured:
                raise ConfigError(
                    f"the placement gives this rank more than its {count} slots, and it cannot "
                    f"grow to {slots} once a CUDA graph has captured the layer: build the layer "
                    "with placement=, which reserves them"
                )
            self._grow(slots)
        return with_router(old.number, stamped_weight(self.exchange, self._modules))

    def _grow(self, slots: int) -> None:
        experts, old = self.experts, self._path
        before, filled = experts._stacks(), experts._filled
        experts._reserve(slots)
        try:
            path = type(old)(self.exchange, self._modules, self.batch_invariant)
        except BaseException:
            for name, tensor in before.items():
                setattr(experts, name, tensor)
            experts._filled = filled
            raise
        path.table, path.number = old.table, old.number
        self._path, self._notes_capture = path, False

    def _refit(self) -> None:
        """After the parts or the exchange may have changed."""
        exchange, table = self.exchange, self._path.table
        if exchange is not self._checked[0]:
            check_exchange(exchange, InputError)
            own = not self._follows_config
            placed = checked_map(exchange, self.placement) if own else default_map(exchange)
            room = first_room(exchange, reserves=own)
            table = table_for(exchange, placed, room, own, self.expert_load)
        held = table.placed.experts_of_rank[exchange.rank]
        check_parts(exchange, self.router, self.experts, self.shared, held, InputError)
        self.experts._reserve(table.room[exchange.rank])
        self._path.table, self._checked = table, self._form()

    def _register(self) -> None:
        number = next(_layer_numbers)
        _layers[number] = self
        with torch.inference_mode(False):
            self._number = torch.tensor(number, device="cpu")
            self._order = _orders.setdefault(self.exchange, torch.zeros(1, device="cpu"))

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._register()  # or a compiled copy would run the original
        follow_exclusions(self.exchange, self._path.table)

    def __copy__(self) -> "MoELayer":
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "MoELayer":
        """With weights of its own, on the same exchange."""
        memo.setdefault(id(self.exchange), self.exchange)
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        with suppress(InputError):
            pickle.dumps(self.exchange)
            return super().__reduce_ex__(protocol)
        raise InputError(
            "this MoELayer cannot be pickled, as its exchange belongs to this process: "
            "save its state_dict(), or its parts"
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        write_ids(destination, prefix, self.experts._ids)

    def _load_from_state_dict(  # type: ignore[override]
        self, state: Mapping[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """This runs ahead of the parts' loads, so a refusal leaves all of them as they were."""
        ids, own = read_ids(metadata), self.local_experts
        if ids not in (None, tuple(own)) and f"{prefix}experts.down" in state:
            raise InputError(
                f"the state was saved with experts {list(ids or ())}, but the layer gives this "
                f"rank {own}; if you have put those in their place, pass dict(state)"
            )
        for name, part in self.named_children():
            if isinstance(part, Part):
                part._check_state(state, f"{prefix}{name}.", assigns(metadata))
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _form(self) -> list[object]:
        """Differs if the parts must be checked again. A fused round follows its tensors itself."""
        parts: dict[str, Any] = self._modules
        form = [self.exchange, *parts.values(), getattr(parts["experts"], "_ids", None)]
        if self._staged:
            form += [part._form() for part in parts.values() if isinstance(part, Experts)]
        return form

    @classmethod
    def from_pretrained(
        cls,
        checkpoint: str | os.PathLike[str],
        layer: int,
        exchange: Exchange,
        *,
        batch_invariant: bool = False,
        fused: bool | None = None,
        placement: Placement | None = None,
    ) -> "MoELayer":
        """One layer of a safetensors checkpoint: a folder, or a name on the Hugging Face Hub.

        Each rank reads only its own experts. With `placement`, all ranks call it together.
        """
        from epmoe.layer.checkpoint.files import lasting_location
        from epmoe.layer.checkpoint.pretrained import load_parts

        # The ranks agree before they read, which may take some much longer than others.
        placed = _placed(exchange, placement)
        held = placed.experts_of_rank[exchange.rank]
        router, experts, shared = load_parts(checkpoint, layer, exchange, held)
        options: dict[str, Any] = {"batch_invariant": batch_invariant, "fused": fused}
        if placement is not None:
            options["placement"] = placed
        built = cls(exchange, router, experts, shared=shared, **options)
        built._checkpoint = lasting_location(checkpoint), layer
        return built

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
            if rounds is not None and hasattr(rounds, "dtype"):
                rounds = rounds.item()  # type: ignore[attr-defined]  # NumPy's is traced as a tensor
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
        if self._notes_capture and torch.cuda.is_current_stream_capturing():
            self._notes_capture, self._captured = False, True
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
        if self._form() != self._checked:
            self._refit()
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


def _placed(exchange: Exchange, placement: Placement | ExpertMap | None) -> ExpertMap:
    check_exchange(exchange, ConfigError)
    if isinstance(placement, ExpertMap):  # the ranks have agreed on it
        return placement
    return default_map(exchange) if placement is None else agree_on(exchange, placement)


def _claim_loaded(layer: MoELayer, incompatible_keys: object) -> None:
    """A state that names no experts is taken for this rank's."""
    if layer.experts._ids is None:
        layer.experts._claim(tuple(layer.local_experts), InputError)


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
