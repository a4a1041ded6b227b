"""The weights that a `MoELayer` is made of."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from epmoe.activations import Activation
from epmoe.checks import Shape, check_tensor, is_dense
from epmoe.config import FLOAT_DTYPES
from epmoe.errors import ConfigError, Error, InputError
from epmoe.experts.ffn import solve
from epmoe.experts.problem import Problem, Weights, check_weights
from epmoe.formats import FORMATS
from epmoe.labels import labelled
from epmoe.layer.state import Ids, Part, read_ids, write_ids
from epmoe.quantization import dequantize
from epmoe.routing import route
from epmoe.routing.logits import project


def _frozen(tensor: Tensor) -> nn.Parameter:
    """Not copied if it is contiguous."""
    tensor = tensor.detach().contiguous()
    if tensor.storage_offset() * tensor.itemsize % 16:
        tensor = tensor.clone()  # kernels load 16 bytes at a time
    return nn.Parameter(tensor, requires_grad=False)


def _optional(name: str, tensor: Tensor | None, axes: str, shape: Shape) -> nn.Parameter | None:
    if tensor is None:
        return None
    check_tensor(name, tensor, axes, shape, FLOAT_DTYPES, error=ConfigError)
    return _frozen(tensor)


@labelled
def expert_ffn(
    experts: "Experts",
    rows: Tensor,
    counts: Tensor,
    out: Tensor,
    batch_invariant: bool,
    scales: Tensor | None = None,
) -> Tensor:
    """The public function without its checks, which the layer has made before the round."""
    form = experts.activation, scales, bool(batch_invariant)
    return solve(Problem(rows, counts, experts._weights, out, *form))


class Router(Part):
    """Chooses experts from the fp32 logits `x @ weight.T + logit_bias`, with `weight` `[E, H]`.

    The other options are those of `route`.
    """

    _never_rounded = "logit_bias", "bias"  # they can be far larger than their differences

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
        check_tensor("the router's weight", weight, "E, H", None, FLOAT_DTYPES, error=ConfigError)
        self.weight = _frozen(weight)
        self.logit_bias = _optional("logit_bias", logit_bias, "E", (len(weight),))
        self.bias = _optional("bias", bias, "E", (len(weight),))
        self._options: dict[str, Any] = {
            "scoring": scoring,
            "renormalize": renormalize,
            "groups": groups,
            "top_groups": top_groups,
            "scale": scale,
        }

    def _own_dtype(self) -> tuple[str, ...]:
        return "weight", "logit_bias", "bias"

    def _logits(self, x: Tensor, batch_invariant: bool) -> Tensor:
        weight, bias = self._parameter("weight"), self._parameter("logit_bias")
        experts, hidden = check_tensor("the router's weight", weight, "E, H", None, FLOAT_DTYPES)
        if check_tensor("x", x, "T, H")[1] != hidden or x.device != weight.device:
            raise InputError(
                f"the router takes x [T, {hidden}] on {weight.device}, "
                f"got {list(x.shape)} on {x.device}"
            )
        if bias is None:
            return project(x, weight, batch_invariant, self._logits_dtype(x.dtype))
        check_tensor("logit_bias", bias, "E", (experts,), FLOAT_DTYPES, x.device)
        return (
            project(x, weight, batch_invariant).add_(bias.detach()).to(self._logits_dtype(x.dtype))
        )

    def _logits_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32  # rounding would make experts tie

    def forward(
        self, x: Tensor, top_k: int, *, batch_invariant: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The weights and ids of `route` for the tokens `[T, H]`."""
        logits = self._logits(x, batch_invariant)
        return route(logits, top_k, bias=self._parameter("bias"), **self._options)


class ServerRouter(Router):
    """For integrations: rounds its logits as a server's gate does, and so chooses its experts."""

    def _logits_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype


class Experts(Part):
    """The weights of a rank's experts, as `expert_ffn` takes them."""

    # Which experts these are, once a layer or a state has said so, and a few of their values then.
    _ids: Ids | None = None
    _sample: Tensor

    def __init__(
        self,
        gate_up: Tensor,
        down: Tensor,
        *,
        activation: str | Activation = "swiglu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        gate_up_scales: Tensor | None = None,
        down_scales: Tensor | None = None,
    ) -> None:
        super().__init__()
        weights = Weights(gate_up, down, gate_up_bias, down_bias, gate_up_scales, down_scales)
        check_weights(weights, activation, FLOAT_DTYPES, ConfigError)
        self.activation = activation
        self.down, self.gate_up = _frozen(down), _frozen(gate_up)
        self.gate_up_bias, self.down_bias, self.gate_up_scales, self.down_scales = (
            None if tensor is None else _frozen(tensor) for tensor in weights[2:]
        )

    @property
    def _weights(self) -> Weights:
        return Weights._make(map(self._parameter, Weights._fields))

    def _own_dtype(self) -> tuple[str, ...]:
        cast = any(f.scales_have_model_dtype for f in FORMATS if self.down.dtype in f.storage)
        return ("gate",) if cast else ("gate", "gate_up_scales", "down_scales")

    def _form(self) -> list[object]:
        """Differs if the checks of a layer's parts might no longer pass."""
        form: list[object] = [self.activation]
        for t in (*self._weights, self._parameters.get("gate")):
            form.append(t if t is None else (t.dtype, t.shape, t.device, is_dense(t)))
        return form

    def _first_values(self) -> Tensor:
        return self.down.detach()[:, 0, :8].to(torch.bfloat16, copy=True)

    def _claim(self, ids: Ids, error: type[Error]) -> None:
        """Take these for the experts `ids`, unless they still hold the weights of others."""
        if self._ids not in (None, ids) and self._sample.cpu().equal(self._first_values().cpu()):
            raise error(
                f"these are the weights of experts {list(self._ids or ())}, "
                f"but the exchange gives this rank {list(ids)}"
            )
        self._ids, self._sample = ids, self._first_values()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        write_ids(destination, prefix, self._ids)

    def _load_from_state_dict(  # type: ignore[override]
        self, state: Mapping[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        if prefix + "down" in state:
            self._ids, self._sample = read_ids(metadata), self._first_values()

    def _serve_received(
        self,
        rows: Tensor,
        scales: Tensor | None,
        counts: Tensor,
        dtype: torch.dtype,
        batch_invariant: bool,
    ) -> Tensor:
        """`y` for the rows of a dispatch, written over them unless they are quantised."""
        if scales is None:
            return expert_ffn(self, rows, counts, rows, batch_invariant)
        y = torch.empty_like(rows, dtype=dtype)
        if rows.dtype == self._weights.format.for_rows("fp8").operand_dtype(dtype):
            return expert_ffn(self, rows, counts, y, batch_invariant, scales)
        valid = slice(len(rows) if rows.is_cuda else int(counts.sum()))
        dequantize(rows[valid], scales[valid], y[valid])
        return expert_ffn(self, y, counts, y, batch_invariant)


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
        activation: str | Activation = "swiglu",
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
        self.gate = _optional("gate", gate, "S, H", down.shape[:2])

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
        rows = x.expand(count, tokens, hidden).flatten(0, 1).contiguous()
        counts = torch.full((count,), tokens, dtype=torch.int32, device=x.device)
        y = x.new_empty((count, tokens, hidden))
        expert_ffn(self, rows, counts, y.flatten(0, 1), batch_invariant)
        return y

    def _serve(self, x: Tensor, active: Tensor | None, batch_invariant: bool) -> Tensor:
        """`[S, T, H]`, zero for the tokens that are not active."""
        y = self._run_on_all(x, batch_invariant)
        if (gates := self._gates(x, batch_invariant)) is not None:
            y.mul_(gates[..., None])
        if active is not None:
            y.masked_fill_(~(active if active.dim() == 1 else active.any(1))[:, None], 0)
        return y
