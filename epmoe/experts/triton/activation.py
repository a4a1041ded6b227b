"""The table of epmoe/activations.py, in fp32."""

import triton
import triton.language as tl

from epmoe.activations import PARAMETERS, Activation, as_activation, is_gated, kernel_parameters


@triton.jit
def _soft_capped(value, LIMIT: tl.constexpr):  # type: ignore[no-untyped-def]
    """LIMIT * tanh(value / LIMIT), with 0 for no limit. The interpreter cannot call libdevice."""
    if LIMIT != 0:
        ratio = value * (1 / LIMIT)
        square = ratio * ratio
        # Near 0 the exponential cancels. Up to 1, this Padé approximant is within 2^-24.
        near = (945 + square * (105 + square)) / (945 + square * (420 + square * 15))
        far = 1 - 2 / (tl.exp(2 * ratio) + 1)
        value = tl.where(square < 1, value * near, LIMIT * far)
    return value


@triton.jit
def activate(  # type: ignore[no-untyped-def]
    gate,
    up,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_LIMIT: tl.constexpr,
):
    # Clamps are comparisons, which let a NaN through as PyTorch does.
    if ACTIVATION == "swiglu":
        gate = gate * tl.sigmoid(gate) * up
    elif ACTIVATION == "geglu":
        gate = gate * tl.sigmoid(gate * (1.5957691216 + 0.0713548163 * gate * gate)) * up
    elif ACTIVATION == "clamped_swiglu":
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        MOST: tl.constexpr = UP_LIMIT if UP_LIMIT != 0 else LIMIT
        up = tl.where(up > MOST, MOST, tl.where(up < -MOST, -MOST, up))
        gate = gate * tl.sigmoid(ALPHA * gate) * (up + BETA)
    elif ACTIVATION == "situ":
        gate = _soft_capped(gate, LIMIT) * tl.sigmoid(gate) * _soft_capped(up, UP_LIMIT)
    elif ACTIVATION == "relu2":
        gate = tl.where(gate < 0.0, 0.0, gate * gate)
    else:
        tl.static_assert(ACTIVATION == "none", "this activation has no Triton code")
    return gate


def activation_constants(activation: str | Activation | None) -> dict[str, float | str]:
    """GATED, and the constants that `activate` takes. The second GEMM has None."""
    if activation is None:
        name, gated, parameters = "none", False, dict.fromkeys(PARAMETERS, 0.0)
    else:
        name, gated = as_activation(activation).name, is_gated(activation)
        parameters = kernel_parameters(activation)
    constants: dict[str, float | str] = {key.upper(): value for key, value in parameters.items()}
    return constants | {"ACTIVATION": name, "GATED": gated}
