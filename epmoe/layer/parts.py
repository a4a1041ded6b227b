"""The weights that a `MoELayer` is made of."""

from typing import Any

import torch
from torch import Tensor, nn

from epmoe.config import FLOAT_DTYPES
from epmoe.errors import ConfigError
from epmoe.experts import expert_ffn
from epmoe.experts.problem import ACTIVATIONS, is_gated
from epmoe.layer.logits import project
from epmoe.routing import route


def _parameter(name: str, tensor: Any, **axes: int | None) -> nn.Parameter:
    """`tensor` as a frozen parameter, not copied if contiguous. An axis of None has any size."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOAT_DTYPES:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ConfigError(f"{name} must be a tensor of one of {FLOAT_DTYPES}, got {found}")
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
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ConfigError(f"activation must be one of {ACTIVATIONS}, got {activation!r}")
        self.activation = activation
        self.down = _parameter("down", down, L=None, H=None, I=None)
        count, hidden, inner = down.shape
        if not inner or inner % 8:
            raise ConfigError(f"I, the last axis of down, must be a multiple of 8, got {inner}")
        width = {"2I": 2 * inner} if is_gated(activation) else {"I": inner}
        self.gate_up = _parameter("gate_up", gate_up, L=count, **width, H=hidden)
        self.gate_up_bias = _optional("gate_up_bias", gate_up_bias, L=count, **width)
        self.down_bias = _optional("down_bias", down_bias, L=count, H=hidden)

    def _run(self, rows: Tensor, counts: Tensor, out: Tensor, batch_invariant: bool) -> Tensor:
        return expert_ffn(
            rows,
            counts,
            self.gate_up,
            self.down,
            activation=self.activation,
            out=out,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            batch_invariant=batch_invariant,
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
    ) -> None:
        super().__init__(
            gate_up, down, activation=activation, gate_up_bias=gate_up_bias, down_bias=down_bias
        )
        self.gate = _optional("gate", gate, S=len(down), H=down.shape[1])

    def _serve(self, x: Tensor, active: Tensor | None, batch_invariant: bool) -> Tensor:
        """`[S, T, H]`, zero for the tokens that are not active."""
        count, (tokens, hidden) = len(self.down), x.shape
        rows = x.expand(count, tokens, hidden).flatten(0, 1)
        counts = torch.full((count,), tokens, dtype=torch.int32, device=x.device)
        y = x.new_empty((count, tokens, hidden))
        self._run(rows, counts, y.flatten(0, 1), batch_invariant)
        if self.gate is not None:
            logits = project(x, self.gate, batch_invariant).T.reshape(-1, 1)
            # Unlike torch.sigmoid, this gives a value the same bits anywhere in a batch.
            shares, _ = route(logits, 1, scoring="sigmoid", renormalize=False)
            y.mul_(shares.view(count, tokens, 1))
        if active is not None:
            y.masked_fill_(~(active if active.dim() == 1 else active.any(1))[:, None], 0)
        return y
