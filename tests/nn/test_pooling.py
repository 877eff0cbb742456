"""Pooling and interpolation, against PyTorch and at their edges."""

import numpy as np
import pytest
from helpers import assert_close, assert_equal, on, random
from torch_parity import assert_function_matches, assert_layer_matches, torch, twins

import xpgrad as xg
from xpgrad import nn, xp

MAXIMA = [
    ("MaxPool1d", [3, 2, 1, 2], {"ceil_mode": True}, (2, 8)),
    ("MaxPool1d", [2, 5], {"ceil_mode": True}, (2, 2, 9)),
    ("MaxPool1d", [37, 3, 11, 2], {}, (2, 90)),
    ("MaxPool1d", [40], {}, (3, 85)),
    ("MaxPool2d", [2], {}, (2, 2, 5, 4)),
    ("MaxPool2d", [3, 2, 1], {}, (1, 2, 6, 7)),
    ("MaxPool2d", [(3, 2), 2], {"ceil_mode": True}, (2, 2, 5)),
    ("MaxPool2d", [(7, 9), 1, (3, 4)], {}, (2, 6, 7)),
    ("MaxPool2d", [6, 6, 1], {}, (1, 11, 12)),
    ("MaxPool3d", [(2, 1, 3), (1, 2, 2), (1, 0, 1), (1, 1, 2)], {}, (1, 2, 3, 4, 5)),
    ("AdaptiveMaxPool1d", [7], {}, (2, 3)),
    ("AdaptiveMaxPool2d", [1], {}, (2, 3, 7, 7)),
    ("AdaptiveMaxPool2d", [(2, 3)], {}, (2, 13, 17)),
    ("AdaptiveMaxPool3d", [(None, 3, 2)], {}, (1, 2, 2, 5, 4)),
]
MEANS = [
    ("AvgPool1d", [3, 2, 1, True, False], {}, (2, 8)),
    ("AvgPool1d", [45, 4, 20], {"count_include_pad": False}, (1, 2, 60)),
    ("AvgPool2d", [2], {}, (2, 2, 5, 4)),
    ("AvgPool2d", [(3, 2), (2, 3), 1, True], {}, (2, 6, 6)),
    ("AvgPool2d", [7, 1, 3], {"divisor_override": -2}, (1, 2, 5, 6)),
    ("AvgPool2d", [3], {}, (0, 2, 6, 6)),
    ("AvgPool3d", [(2, 3, 2), 2, (0, 1, 1), True, False], {}, (2, 3, 4, 3)),
    ("AdaptiveAvgPool1d", [4], {}, (2, 2, 10)),
    ("AdaptiveAvgPool2d", [1], {}, (2, 3, 7, 7)),
    ("AdaptiveAvgPool2d", [(7, None)], {}, (2, 3, 4)),
    ("AdaptiveAvgPool2d", [3], {}, (0, 2, 5, 6)),
    ("AdaptiveAvgPool3d", [(2, 3, 1)], {}, (1, 2, 4, 5, 3)),
]
RESIZING = [
    ("Upsample", [], {"scale_factor": 2}, (2, 2, 3, 4)),
    ("Upsample", [], {"scale_factor": (1.7, 0.6)}, (1, 2, 5, 7)),
    ("Upsample", [], {"scale_factor": (2.1, 1.1)}, (1, 1, 6, 4)),
    ("Upsample", [(5, 2, 4)], {"mode": "nearest-exact"}, (1, 2, 3, 5, 4)),
    ("Upsample", [], {"scale_factor": 2.3, "mode": "linear"}, (2, 2, 5)),
    ("Upsample", [None, 2.3, "linear"], {"recompute_scale_factor": True}, (1, 1, 5)),
    ("Upsample", [(7, 1), None, "bilinear", True], {}, (1, 2, 3, 4)),
    ("Upsample", [(2, 9)], {"mode": "bilinear"}, (0, 2, 5, 1)),
    ("Upsample", [], {"scale_factor": (1.1, 2.5), "mode": "bicubic"}, (1, 2, 4, 3)),
    ("Upsample", [(3, 8), None, "bicubic", True], {}, (1, 1, 7, 2)),
    ("Upsample", [(4, 2, 3)], {"mode": "trilinear"}, (1, 2, 2, 5, 3)),
    ("Upsample", [(2, 5)], {"mode": "area"}, (1, 2, 5, 3)),
]


def tied(*shape):
    """Mostly ties, with runs of minus infinity and a few NaNs."""
    numbers, shares = [0, 1, -np.inf, np.nan], [0.15, 0.15, 0.67, 0.03]
    return np.random.default_rng(0).choice(numbers, shape, p=shares)


@pytest.mark.parametrize(("name", "args", "options", "shape"), MAXIMA + MEANS + RESIZING)
def test_layers_match_pytorch(name, args, options, shape, device):
    assert_layer_matches(*twins(name, *args, **options), random(*shape), device=device)


@pytest.mark.parametrize(("name", "args", "options", "shape"), MAXIMA)
def test_ties_and_nans_go_as_in_pytorch(name, args, options, shape, device):
    ours, theirs = twins(name, *args, **options, return_indices=True)
    x = tied(*shape)
    assert_layer_matches(ours, theirs, x, device=device)
    top, indices = theirs(torch.tensor(x))
    assert_equal(getattr(nn, name)(*args, **options)(on(device, x)), top.numpy())
    # Forward mode picks the same element: the tangent of each is its own position.
    size = shape[-int(name[-2]) :]
    positions = np.broadcast_to(np.arange(np.prod(size), dtype=float).reshape(size), shape)
    picked = xg.jvp(lambda x: ours(x)[0], [on(device, x)], [on(device, positions)])[1]
    assert_equal(picked, indices.numpy())


@pytest.mark.parametrize(("name", "args", "options", "shape"), [MAXIMA[n] for n in (2, 5, 8, 12)])
def test_ties_and_nans_under_jit(name, args, options, shape, compiled_device):
    layers = twins(name, *args, **options, return_indices=True)
    assert_layer_matches(*layers, tied(*shape), device=compiled_device, wrap=xg.jit)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    "options", [{"size": (3, 9)}, {"scale_factor": 0.45}, {"size": (4, 3), "align_corners": True}]
)
def test_antialiasing_matches_pytorch(mode, options):
    x = random(1, 2, 11, 7)
    assert_function_matches("interpolate", x, mode=mode, antialias=True, **options)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_rounds_as_pytorch_does_for_images(mode):
    for before, after in [(2, 82), (8, 94), (14, 46), (26, 22), (2, 41)]:
        x = random(1, 1, 1, before)
        assert_function_matches("interpolate", x, size=(1, after), mode=mode)


def test_an_infinity_reaches_only_the_results_that_read_it(device):
    x = on(device, [[[np.inf, 1, 2, 3, 4]]])
    assert_close(nn.adaptive_avg_pool1d(x, 3), [[[np.inf, 2, 3.5]]])
    slope = xg.vjp(lambda x: nn.avg_pool1d(x, 3, 2), x)[1](on(device, [[[np.inf, 3]]]))[0]
    assert_close(slope, [[[np.inf, np.inf, np.inf, 1, 1]]])


@pytest.mark.parametrize(
    ("pool", "kernels"),
    [
        (nn.MaxPool2d(2), 3),
        (nn.MaxPool2d(3, 2, 1), 4),
        (nn.AvgPool2d(2), 2),
        (nn.Upsample(scale_factor=2, mode="bilinear"), 4),
    ],
    ids=["max", "overlapping-max", "average", "bilinear"],
)
def test_jit_fuses_both_passes(pool, kernels):
    def both(x):
        y, pullback = xg.vjp(pool, x)
        return y, pullback(y)

    text = xg.jit(both).explain(random(2, 2, 8, 8, dtype=np.float32))
    assert 0 < text.count("\nkernel ") <= kernels
    assert "0 library calls" in text


def _scanned(f):
    return lambda x: xg.scan(lambda carry, x: (carry, f(x)), None, x[None, ...])[1][0, ...]


@pytest.mark.parametrize("wrap", [xg.jit, xg.checkpoint, _scanned])
def test_a_staged_function_keeps_the_derivative_at_ties(wrap):
    def f(x):
        return xp.sum(
            nn.interpolate(nn.avg_pool1d(nn.max_pool1d(x, 3, 1), 2), 3, mode="linear") ** 2
        )

    x = np.array([[[2.0, 2, 2, 1, 3, 3]]])
    for derivative in (xg.grad, xg.jacfwd, xg.hessian):
        assert_close(derivative(wrap(f))(x), derivative(f)(x))


def test_dtypes(device):
    mask = on(device, [[False, False, True, False]])
    assert xg.to_numpy(nn.max_pool1d(mask, 2)).tolist() == [[False, True]]
    assert xg.to_numpy(nn.interpolate(mask[None, ...], 2)).dtype == bool
    pixels = on(device, [[[255, 254]]], "uint8")
    assert_equal(nn.avg_pool1d(pixels, 2), [[[254.5]]])
    assert_equal(nn.interpolate(pixels, 1, mode="linear"), [[[254.5]]])


def test_an_output_size_of_zero():
    assert nn.adaptive_avg_pool2d(X, (0, 2)).shape == (1, 2, 0, 2)
    assert [y.shape for y in nn.adaptive_max_pool2d(X, 0, True)] == [(1, 2, 0, 0)] * 2


X = np.ones((1, 2, 5, 5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.max_pool1d(X, 2), ValueError, r"\(N, C, L\) or \(C, L\)"),
        (lambda: nn.max_pool2d(X, 0), ValueError, "kernel_size must be at least 1"),
        (lambda: nn.max_pool2d(X * 1j, 2), TypeError, "order"),
        (lambda: nn.avg_pool2d(X, 2, divisor_override=0), ValueError, "divisor_override"),
        (lambda: nn.adaptive_avg_pool2d(X[..., :0], 1), ValueError, "empty spatial axis"),
        (lambda: nn.adaptive_max_pool2d(X, (1, 2, 3)), ValueError, "output_size"),
        (lambda: nn.interpolate(X), ValueError, "either size or scale_factor"),
        (lambda: nn.interpolate(X, 2, 2), ValueError, "either size or scale_factor"),
        (lambda: nn.interpolate(X[0, 0], 2), ValueError, "1 to 3 spatial axes"),
        (lambda: nn.interpolate(X, 2.0), TypeError, "size must be made of integers"),
        (lambda: nn.interpolate(X, 2, mode="cubic"), ValueError, "mode must be one of"),
        (lambda: nn.interpolate(X, 2, align_corners=True), ValueError, "align_corners"),
        (lambda: nn.interpolate(X, 2, antialias=True), ValueError, "antialias"),
        (lambda: nn.interpolate(X, scale_factor=0.1), ValueError, "leaves nothing"),
        (lambda: nn.interpolate(X, scale_factor=np.nan), ValueError, "positive number"),
        (lambda: xg.jit(nn.interpolate)(X, scale_factor=2.0), xg.TraceError, "scale_factor"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
