"""What casts and `state_dict`s may do to a layer's weights."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from epmoe.errors import InputError

Ids = tuple[int, ...]

_IDS = "epmoe_experts"  # in a state's metadata, which leaves its keys to the weights


def write_ids(state: Any, prefix: str, ids: Ids | None) -> None:
    if ids is not None and hasattr(state, "_metadata"):
        state._metadata[prefix[:-1]][_IDS] = list(ids)


def read_ids(metadata: Mapping[str, Any]) -> Ids | None:
    return tuple(metadata[_IDS]) if _IDS in metadata else None


def _is_quantized(tensor: Tensor) -> bool:
    return tensor.itemsize == 1 or not tensor.is_floating_point()


class Part(nn.Module):
    """A cast converts only the tensors that have the model's dtype. It moves the others."""

    _never_rounded: ClassVar[tuple[str, ...]] = ()  # by a cast or by a load

    def _own_dtype(self) -> tuple[str, ...]:
        """These tensors and quantised weights keep theirs."""
        return ()

    def _parameter(self, name: str) -> Any:
        """Several times faster than the attribute, which a Module looks for last."""
        return self._parameters[name] if name in self._parameters else getattr(self, name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = {
            id(tensor)
            for name, tensor in self.named_parameters(recurse=False)
            if name in self._own_dtype() or _is_quantized(tensor)
        }

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) in kept and (trial := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(trial.device)
            return fn(tensor)

        return super()._apply(convert, recurse)

    def _check_state(self, state: Mapping[str, Any], prefix: str, assign: bool) -> None:
        """Refuse what a copy into these parameters would spoil."""
        for name, own in () if assign else self.named_parameters(recurse=False):
            given = state.get(prefix + name)
            if not isinstance(given, Tensor) or given.dtype == own.dtype:
                continue
            spoilt = _is_quantized(given) or _is_quantized(own)
            if name in self._never_rounded and own.itemsize == 2:
                spoilt |= not given.to(own.dtype).to(given.dtype).equal(given)
            if spoilt:
                raise InputError(
                    f"{prefix}{name} is {given.dtype} in the state, and {own.dtype} cannot hold "
                    "it: build the layer with the state's dtype"
                )

    def _load_from_state_dict(  # type: ignore[override]
        self, state: Mapping[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        self._check_state(state, prefix, assigns(metadata))
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def assigns(metadata: Mapping[str, Any]) -> bool:
    """Whether `load_state_dict` was given `assign=True`."""
    return metadata.get("assign_to_params_buffers", False)
