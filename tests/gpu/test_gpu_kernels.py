"""Each kind of generated kernel, at even and odd sizes: on the CPU, a GPU and its emulator."""

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp


@pytest.fixture
def agrees(generating_device):
    """Compares a function of random arrays, compiled, with its eager result in float64."""

    def check(f, *shapes, dtype="float32", tolerance=2e-5):
        rng = np.random.default_rng(0)
        arrays = xg.astype([rng.normal(size=shape) for shape in shapes], dtype)
        wanted = xg.tree.leaves(xg.to_numpy(f(*map(xp.asarray, xg.astype(arrays, "float64")))))
        compiled = xg.jit(f)
        arrays = xg.to_device(arrays, generating_device)
        for _ in range(3 if generating_device == "gpu" else 1):  # Launched, captured, replayed.
            got = xg.tree.leaves(xg.to_numpy(xg.astype(compiled(*arrays), "float64")))
            for a, b in zip(got, wanted, strict=True):
                np.testing.assert_allclose(
                    a, b, rtol=0, atol=tolerance * np.abs(b).max(), strict=True
                )

    return check


def with_gradient(f):
    def both(*arrays):
        out, pull = xg.vjp(f, *arrays)
        return out, pull(xg.tree.map(xp.cos, out))

    return both


@pytest.mark.parametrize("shape", [(700, 384), (1031, 129), (33, 8192), (50, 10), (3, 9001)])
def test_rows_in_one_pass(shape, agrees):
    def f(x, w):
        return nn.log_softmax(nn.layer_norm(x, shape[1:], w), dim=-1)

    agrees(with_gradient(f), shape, shape[1:])


@pytest.mark.parametrize("shape", [(4096, 64), (4099, 36), (2, 1500, 7), (300, 1028)])
def test_columns(shape, agrees):
    agrees(
        lambda x: [xp.var(x, axis=-2), xp.max(x, axis=-2), x - xp.mean(x, axis=-2, keepdims=True)],
        shape,
    )


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16"])
def test_wide_loads_of_narrow_integers(dtype, generating_device):
    x = (np.random.default_rng(0).integers(-(2**15), 2**15, (1100, 256)) & -3).astype(dtype)
    x[::3, ::5] = 0
    widened = xg.jit(lambda x: xp.astype(x, xp.int32))(xg.to_device(x, generating_device))
    np.testing.assert_array_equal(xg.to_numpy(widened), x.astype("int32"), strict=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_extremes_keep_a_nan_wherever_it_lies(axis, generating_device):
    x = np.random.default_rng(0).normal(size=(600, 600)).astype("float32")
    x[range(0, 600, 2), range(0, 600, 2)] = np.nan
    x[1, 1], x[3, 3], x[5] = np.inf, -np.inf, -np.inf
    extremes = xg.jit(lambda x: (xp.max(x, axis=axis), xp.min(x, axis=axis)))
    got = xg.to_numpy(extremes(xg.to_device(x, generating_device)))
    np.testing.assert_array_equal(got, (x.max(axis), x.min(axis)))


def test_sigmoid_is_right_to_the_last_places(generating_device):
    x = np.linspace(-87, 87, 100_001, dtype="float32")
    x = np.concatenate([x, np.float32([-np.inf, np.inf, np.nan, 0])])
    got = xg.to_numpy(xg.jit(nn.sigmoid)(xg.to_device(x, generating_device)))
    np.testing.assert_allclose(got, 1 / (1 + np.exp(-x.astype("float64"))), rtol=2**-21)
    assert list(got[[-4, -3, -1]]) == [0, 1, 0.5]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_wide_loads_of_half_precision(dtype, agrees):
    def f(x, b):
        return xp.tanh(x + b), xp.sum(x * x, axis=0), xp.max(x, axis=1), x[:, 3:-5] * 2

    agrees(f, (1100, 256), (256,), dtype=dtype, tolerance=2**-7)


@pytest.mark.parametrize(
    ("rows", "inner", "columns"), [(64, 256, 128), (67, 45, 129), (20, 3001, 36), (513, 18, 260)]
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tiled_products(rows, inner, columns, dtype, agrees):
    f = with_gradient(lambda x, w, b: xp.tanh(nn.linear(x, w, b) / inner))
    shapes = (rows, inner), (columns, inner), (columns,)
    agrees(f, *shapes, dtype=dtype, tolerance=2e-5 if dtype == "float32" else 1e-13)


def test_many_rows_with_the_same_factors(agrees):
    agrees(lambda x, a, b, c: (x - a) * b + c, (2**15 + 2, 68), *[(68,)] * 3)


def test_batched_products_of_views(agrees):
    def f(q, k):
        return xp.permute_dims(q, (0, 2, 1, 3)) @ xp.permute_dims(k[:, ::-1], (0, 2, 3, 1))

    agrees(with_gradient(f), (2, 40, 3, 24), (2, 37, 3, 24))


@pytest.mark.parametrize(
    "options", [{"padding": 1}, {"stride": 2, "padding": 3}, {"dilation": (2, 1), "groups": 3}]
)
def test_convolutions(options, agrees):
    f = with_gradient(lambda x, w, b: xp.tanh(nn.conv2d(x, w, b, **options) / 8))
    agrees(f, (3, 6, 12, 11), (18, 6 // options.get("groups", 1), 3, 2), (18,))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(256, 256), (7, 5)])
def test_a_stencil_in_a_scan(shape, reverse, agrees):
    def f(c, field, forcing):
        def advance(fields, push):
            a, b, total = fields
            around = xp.roll(b, 1, axis=0) + xp.roll(b, -1, axis=1)
            return (b, b - a / 2 + c * around / 4 + push, total + a), (a, xp.mean(b))

        return xg.scan(advance, (field, field / 2, xp.zeros_like(c)), forcing, reverse=reverse)

    agrees(with_gradient(f), shape, shape, (5, shape[1]))


@pytest.mark.parametrize(
    ("columns", "dtype"), [(1000, "float32"), (1002, "float32"), (1000, "bfloat16")]
)
def test_shifts_within_and_beyond_a_wide_load(columns, dtype, agrees):
    def f(x):
        rolled = [xp.roll(x, shift, axis=1) - x for shift in (1, -1, 2, -3, 4, -7, 9)]
        # The same elements by another way, and others that only look alike.
        halves = xp.reshape(xp.roll(xp.reshape(x, (-1, 2, columns // 2)), 1, axis=2), x.shape)
        flat = xp.roll(x, -1) * x
        return rolled, halves - x, flat, x[:, 1:-7] - x[:, :-8], xp.sum(rolled[0] * x, axis=0)

    agrees(f, (300, columns), dtype=dtype, tolerance=2e-5 if dtype == "float32" else 2**-7)


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_step_so_small_that_its_loss_is_one_point(rows, agrees):
    def loss(weights, x):
        hidden = nn.relu(nn.linear(x, *weights[:2]))
        return nn.cross_entropy(nn.linear(hidden, *weights[2:]), xp.astype(x[:, 0] > 0, xp.int64))

    f = xg.value_and_grad(loss)
    agrees(lambda x, *weights: f(weights, x), (rows, 2), (4, 2), (4,), (3, 4), (3,))


def test_products_in_nested_scans(agrees):
    def f(w, u, xs):
        def cell(h, x):
            return (h := xp.tanh((h @ w + x @ u) / 8)), h

        def layer(h, x):
            return xg.scan(cell, h, x, reverse=True)

        return xg.scan(layer, xp.zeros((18, 33), dtype=w.dtype), xs)

    agrees(with_gradient(f), (33, 33), (20, 33), (3, 4, 18, 20))


@pytest.mark.parametrize(
    "step",
    [
        lambda a, b, c: (b, a, c),
        lambda a, b, c: (b, c, a + b),
        lambda a, b, c: (c, c, xp.flip(c) + a),
        lambda a, b, c: (a + b, a + b, c.T * 0.5),
        lambda a, b, c: (a + 1, a * b, xp.ones_like(c)),
    ],
)
def test_carries_that_trade_places(step, agrees):
    def f(*arrays):
        last, _ = xg.scan(lambda carry, _: (step(*carry), None), arrays, length=5)
        return last, xg.scan(lambda carry, _: (step(*carry), carry[:2]), arrays, length=4)

    agrees(f, *[(3, 3)] * 3)


def test_the_gradient_of_a_split_is_joined(agrees):
    def f(x):
        q, k, v = xp.unstack(xp.permute_dims(xp.reshape(x, (4, 6, 3, 2, 8)), (2, 0, 3, 1, 4)))
        return q * k + v, x[:, :20] * 2, x[:, 20:] * 3

    agrees(with_gradient(f), (24, 48))
