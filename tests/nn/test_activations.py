"""Activations: PyTorch's values and kinks, and the limits at infinity."""

import numpy as np
import pytest
from helpers import assert_close, on, random
from numpy import inf, nan
from scipy import special
from torch_parity import assert_function_matches, assert_layer_matches, twins

import xpgrad as xg
from xpgrad import nn, xp

KINKS = np.array([-40, -6, -3, -1, -0.5, 0, 0.5, 1, 3, 6, 20, 40.0])
SELU = 1.0507009873554805

#: A layer and its arguments, with its values and its slopes at minus and plus infinity.
ELEMENTWISE = [
    ("ReLU", [], (0, inf), (0, 1)),
    ("ReLU6", [True], (0, 6), (0, 0)),
    ("Hardtanh", [], (-1, 1), (0, 0)),
    ("Hardtanh", [-0.5, 3.0], (-0.5, 3), (0, 0)),
    ("Hardsigmoid", [], (0, 1), (0, 0)),
    ("Hardswish", [], (0, inf), (0, 1)),
    ("LeakyReLU", [], (-inf, inf), (0.01, 1)),
    ("LeakyReLU", [0.0, True], (0, inf), (0, 1)),
    ("Threshold", [0.5, 7.0], (7, inf), (0, 1)),
    ("Hardshrink", [], (-inf, inf), (1, 1)),
    ("Softshrink", [1.0], (-inf, inf), (1, 1)),
    ("Sigmoid", [], (0, 1), (0, 0)),
    ("LogSigmoid", [], (-inf, 0), (1, 0)),
    ("Tanh", [], (-1, 1), (0, 0)),
    ("Tanhshrink", [], (-inf, inf), (1, 1)),
    ("Softsign", [], (-1, 1), (0, 0)),
    ("Softplus", [], (0, inf), (0, 1)),
    ("Softplus", [2.0, 1.0], (0, inf), (0, 1)),
    ("ELU", [0.5], (-0.5, inf), (0, 1)),
    ("CELU", [2.0], (-2, inf), (0, 1)),
    ("SELU", [], (-1.7580993408473766, inf), (0, SELU)),
    ("GELU", [], (0, inf), (0, 1)),
    ("GELU", ["tanh"], (0, inf), (0, 1)),
    ("SiLU", [], (0, inf), (0, 1)),
    ("Mish", [], (0, inf), (0, 1)),
]
IDS = [f"{name}{args}" for name, args, *_ in ELEMENTWISE]


@pytest.mark.parametrize("row", ELEMENTWISE, ids=IDS)
def test_values_and_kinks_match_pytorch(row, device):
    # PyTorch holds the slope of hardsigmoid in float32.
    tolerance = 1e-7 if row[0] == "Hardsigmoid" else 1e-10
    x = np.concatenate([KINKS, 3 * random(20)])
    assert_layer_matches(*twins(row[0], *row[1]), x, device=device, tolerance=tolerance)


def orders(layer, x):
    """The values, and the first and second derivatives in each mode."""

    def forward(f):
        return lambda x: xg.jvp(f, (x,), (xp.ones_like(x),))[1]

    def reverse(f):
        return xg.grad(lambda x: xp.sum(f(x)))

    slopes = [mode(layer) for mode in (forward, reverse)]
    curvatures = [mode(slope)(x) for mode in (forward, reverse) for slope in slopes]
    return layer(x), [slope(x) for slope in slopes], curvatures


@pytest.mark.parametrize("row", ELEMENTWISE, ids=IDS)
def test_limits_at_infinity_and_in_saturation(row, compiled_device, maybe_jit):
    name, args, values, slopes = row
    x = on(compiled_device, [-inf, inf, -1e30, 1e30, -1e4, 1e4, nan], "float32")
    y, firsts, seconds = xg.to_numpy(maybe_jit(orders)(getattr(nn, name)(*args), x))
    assert_close(y[:2], values, 1e-6)
    assert np.isfinite(y[2:-1]).all()
    assert np.isnan(y[-1])
    for first in firsts:
        assert_close(first[:-1], slopes * 3, 1e-6)
    for second in seconds:
        assert_close(second[:-1], np.zeros(6), 1e-6)


@pytest.mark.parametrize(("dtype", "end", "tolerance"), [("f", 12, 1e-5), ("d", 36, 1e-12)])
def test_gelu_keeps_its_digits_in_the_tail(dtype, end, tolerance, device, maybe_jit):
    x = np.linspace(-end, end, 2000, dtype=dtype)
    actual = xg.to_numpy(maybe_jit(nn.gelu)(on(device, x)))
    np.testing.assert_allclose(actual, x * special.ndtr(x.astype("d")), rtol=tolerance)


@pytest.mark.parametrize("name", ["Softmax", "Softmin", "LogSoftmax", "GLU"])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_along_an_axis_matches_pytorch(name, dim):
    assert_layer_matches(*twins(name, dim), random(2, 4, 6))


@pytest.mark.parametrize(("count", "shape"), [(1, (12,)), (1, (2, 3, 2)), (3, (2, 3, 2))])
def test_prelu_matches_pytorch(count, shape, device):
    assert_layer_matches(*twins("PReLU", count), KINKS.reshape(shape), device=device)
    assert_function_matches("prelu", KINKS.reshape(shape), random(count))


def test_a_masked_row_that_is_not_used_leaves_gradients_finite(device, maybe_jit):
    x = on(device, [[0, 0, -inf], [-inf, -inf, -inf]])
    for function, slope in [(nn.softmax, 0.25), (nn.log_softmax, 0.5)]:
        gradient = maybe_jit(xg.grad(lambda x: function(x)[0, 0]))(x)  # noqa: B023
        assert_close(gradient, [[slope, -slope, 0], [0, 0, 0]])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.gelu(x, "fast"), ValueError, '"none", "tanh", got \'fast\''),
        (lambda x: nn.glu(x), ValueError, "even size"),
        (lambda x: nn.hardtanh(x, 1.0, -1.0), ValueError, "min_val"),
        (lambda x: nn.celu(x, 0.0), ValueError, "alpha"),
        (lambda x: nn.softshrink(x, -1.0), ValueError, "lambd"),
        (lambda x: nn.prelu(x, np.ones(2)), ValueError, "1 or 3 slopes"),
        (lambda x: nn.silu(x * 1j), TypeError, "real numbers"),
    ],
)
def test_bad_arguments_are_explained(call, error, message, maybe_jit):
    with pytest.raises(error, match=message):
        maybe_jit(call)(random(2, 3))
