"""The weights that a `MoELayer` is made of."""

from typing import Any

import torch
from torch import Tensor, nn

from epmoe.config import FLOAT_DTYPES, FP8
from epmoe.errors import ConfigError
from epmoe.exchange import Dispatched
from epmoe.experts import expert_ffn
from epmoe.experts.problem import ACTIVATIONS, is_gated, scale_axes, size_multiple
from epmoe.quantization import dequantize
from epmoe.routing import route
from epmoe.routing.logits import project


def _parameter(
    name: str, tensor: Any, dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES, /, **axes: int | None
) -> nn.Parameter:
    """`tensor` as a frozen parameter, not copied if contiguous. An axis of None has any size."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ConfigError(f"{name} must be a tensor of one of {dtypes}, got {found}")
    if tensor.dim() != len(axes) or any(
        size not in (None, found) for size, found in zip(axes.values(), tensor.shape, strict=True)
    ):
        wanted = ", ".join(a if size is None else f"{a}={size}" for a, size in axes.items())
        raise ConfigError(f"{name} must have shape [{wanted}], got {list(tensor.shape)}")
    tensor = tensor.detach().contiguous()
    if tensor.storage_offset() * tensor.itemsize % 16:
        tensor = tensor.clone()  # kernels load 16 bytes at a time
    return nn.Parameter(tensor, requires_grad=False)


def _optional(name: str, tensor: Any, **axes: int | None) -> nn.Parameter | None:
    return None if tensor is None else _parameter(name, tensor, **axes)


def _scales(name: str, scales: Any, weights: Tensor, axes: dict[str, int]) -> nn.Parameter | None:
    """The scales of the weights `name`, which have some if and only if they are FP8."""
    if weights.dtype == FP8:
        return _parameter(f"{name}_scales, for FP8 weights,", scales, (torch.float32,), **axes)
    if scales is not None:
        raise ConfigError(f"{name}_scales were given, but {name} is {weights.dtype}, not {FP8}")
    return None


class Router(nn.Module):
    """Chooses experts from the fp32 logits `x @ weight.T + logit_bias`, with `weight` `[E, H]`.

    The other options are those of `route`.
    """

    def __init__(
        self,
        weight: Tensor,
        *,
        logit_bias: Tensor | None = None,
        scoring: str = "softmax",
        renormalize: bool = True,
        bias: Tensor | None = None,
        groups: int | None = None,
        top_groups: int | None = None,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.weight = _parameter("the router's weight", weight, E=None, H=None)
        self.logit_bias = _optional("logit_bias", logit_bias, E=len(weight))
        self.bias = _optional("bias", bias, E=len(weight))
        self._options: dict[str, Any] = {
            "scoring": scoring,
            "renormalize": renormalize,
            "groups": groups,
            "top_groups": top_groups,
            "scale": scale,
        }

    def _logits(self, x: Tensor, batch_invariant: bool) -> Tensor:
        logits = project(x, self.weight, batch_invariant)
        return logits if self.logit_bias is None else logits.add_(self.logit_bias)

    @torch.no_grad()
    def forward(
        self, x: Tensor, top_k: int, *, batch_invariant: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The weights and ids of `route` for the tokens `[T, H]`."""
        return route(self._logits(x, batch_invariant), top_k, bias=self.bias, **self._options)


class Experts(nn.Module):
    """The weights of a rank's experts, as `expert_ffn` takes them."""

    def __init__(
        self,
        gate_up: Tensor,
        down: Tensor,
        *,
        activation: str = "swiglu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        gate_up_scales: Tensor | None = None,
        down_scales: Tensor | None = None,
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ConfigError(f"activation must be one of {ACTIVATIONS}, got {activation!r}")
        self.activation = activation
        self.down = _parameter("down", down, (*FLOAT_DTYPES, FP8), L=None, H=None, I=None)
        count, hidden, inner = down.shape
        multiple = size_multiple(down.dtype)
        for axis, size in (("H, the middle", hidden), ("I, the last", inner)):
            if not size or size % multiple:
                raise ConfigError(
                    f"{axis} axis of down, must be a multiple of {multiple}, got {size}"
                )
        width = {"2I": 2 * inner} if is_gated(activation) else {"I": inner}
        dtypes = (FP8,) if down.dtype == FP8 else FLOAT_DTYPES
        self.gate_up = _parameter("gate_up", gate_up, dtypes, L=count, **width, H=hidden)
        self.gate_up_bias = _optional("gate_up_bias", gate_up_bias, L=count, **width)
        self.down_bias = _optional("down_bias", down_bias, L=count, H=hidden)
        first_axes, second_axes = scale_axes(down, activation)
        self.gate_up_scales = _scales("gate_up", gate_up_scales, gate_up, first_axes)
        self.down_scales = _scales("down", down_scales, down, second_axes)

    def _serve_received(self, got: Dispatched, dtype: torch.dtype, batch_invariant: bool) -> Tensor:
        """`y` for the rows of a dispatch, written over them unless they are quantised."""
        rows, counts = got.expand_x, got.expert_token_nums
        if got.scales is None:
            return self._run(rows, counts, out=rows, batch_invariant=batch_invariant)
        y = torch.empty_like(rows, dtype=dtype)
        if rows.dtype == self.down.dtype:
            return self._run(
                rows, counts, out=y, scales=got.scales, batch_invariant=batch_invariant
            )
        valid = slice(len(rows) if rows.is_cuda else int(got.recv_count))
        dequantize(rows[valid], got.scales[valid], y[valid])
        return self._run(y, counts, out=y, batch_invariant=batch_invariant)

    def _run(self, rows: Tensor, counts: Tensor, **options: Any) -> Tensor:
        return expert_ffn(
            rows,
            counts,
            self.gate_up,
            self.down,
            activation=self.activation,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            gate_up_scales=self.gate_up_scales,
            down_scales=self.down_scales,
            **options,
        )


class SharedExperts(Experts):
    """Experts that serve every token on its own rank.

    With `gate` `[S, H]`, the output of expert s is multiplied by `sigmoid(x @ gate[s])`.
    """

    def __init__(
        self,
        gate_up: Tensor,
        down: Tensor,
        *,
        gate: Tensor | None = None,
        activation: str = "swiglu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        gate_up_scales: Tensor | None = None,
        down_scales: Tensor | None = None,
    ) -> None:
        super().__init__(
            gate_up,
            down,
            activation=activation,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            gate_up_scales=gate_up_scales,
            down_scales=down_scales,
        )
        self.gate = _optional("gate", gate, S=len(down), H=down.shape[1])

    def _gates(self, x: Tensor, batch_invariant: bool) -> Tensor | None:
        """`[S, T]` fp32."""
        if self.gate is None:
            return None
        logits = project(x, self.gate, batch_invariant).T.reshape(-1, 1)
        # Unlike torch.sigmoid, this gives a value the same bits anywhere in a batch.
        shares, _ = route(logits, 1, scoring="sigmoid", renormalize=False)
        return shares.view(len(self.gate), len(x))

    def _run_on_all(self, x: Tensor, batch_invariant: bool) -> Tensor:
        """`[S, T, H]`, before the gate."""
        count, (tokens, hidden) = len(self.down), x.shape
        rows = x.expand(count, tokens, hidden).flatten(0, 1)
        counts = torch.full((count,), tokens, dtype=torch.int32, device=x.device)
        y = x.new_empty((count, tokens, hidden))
        self._run(rows, counts, out=y.flatten(0, 1), batch_invariant=batch_invariant)
        return y

    def _serve(self, x: Tensor, active: Tensor | None, batch_invariant: bool) -> Tensor:
        """`[S, T, H]`, zero for the tokens that are not active."""
        y = self._run_on_all(x, batch_invariant)
        if (gates := self._gates(x, batch_invariant)) is not None:
            y.mul_(gates[..., None])
        if active is not None:
            y.masked_fill_(~(active if active.dim() == 1 else active.any(1))[:, None], 0)
        return y
