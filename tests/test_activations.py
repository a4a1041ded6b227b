"""The table of activations, against values worked out from their definitions."""

import math

import pytest
import torch

from epmoe import Activation, ConfigError, activations, reference


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.mark.parametrize("activate", [activations.activate, reference.activate])
@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("clamped_swiglu", 7 * sigmoid(1.702 * 7) * -6),
        (Activation("clamped_swiglu", alpha=0.25, beta=0, limit=2), 2 * sigmoid(0.5) * -2),
        ("situ", math.tanh(8) * sigmoid(8) * -9),
        (Activation("situ", limit=4, up_limit=3), 12 * math.tanh(2) * sigmoid(8) * math.tanh(-3)),
    ],
)
def test_parameters_and_their_defaults(activate, activation, expected):
    projected = torch.tensor([[8.0, -9.0]], dtype=torch.float64)
    assert activate(projected, activation).item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("silu", {}, "must be one of .* got 'silu'"),
        ("swiglu", {"limit": 7}, "'swiglu' has no limit, got 7"),
        ("situ", {"limit": 0}, "limit must be a number from 1e-06 to 1e.06, got 0"),
        ("clamped_swiglu", {"alpha": math.nan}, "alpha must be a number .* got nan"),
        ("clamped_swiglu", {"beta": "1"}, "beta must be a number .* got '1'"),
    ],
)
def test_bad_parameters_are_refused(name, parameters, message):
    with pytest.raises(ConfigError, match=message):
        Activation(name, **parameters)
