"""The CPU's generated code: at odd sizes, and for processors with narrower vectors."""

import re
from dataclasses import replace

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad_numpy import backend
from xpgrad_numpy.codegen import render
from xpgrad_numpy.device.processor import host
from xpgrad_numpy.runtime import executable

#: Older processors, whose code a newer one can run.
ELDERS = {"haswell": ["avx", "avx2", "fma"], "x86-64": ["sse2"]}


@pytest.fixture(params=["host", *ELDERS])
def processor(request, monkeypatch):
    monkeypatch.setattr(
        render.LlvmModule, "is_brief", False
    )  # Optimised, as larger arrays would be.
    if features := ELDERS.get(request.param):
        if not all(map(host().has, features)):
            pytest.skip(f"This processor cannot run code for {request.param}")
        elder = host()._replace(name=request.param, features="+" + ",+".join(features))
        monkeypatch.setattr(executable, "host", lambda: elder)


def integers(*shapes, dtype="float32"):
    """Small ones, whose sums and products are exact in any order."""
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]


def assert_exact(f, *arrays):
    wanted = xg.to_numpy(f(*map(xp.asarray, arrays)))
    for a, b in zip(*map(xg.tree.leaves, (xg.jit(f)(*arrays), wanted)), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def with_gradient(f):
    def both(*arrays):
        out, pull = xg.vjp(f, *arrays)
        return out, pull(xp.sign(out))

    return both


@pytest.mark.parametrize("shape", [(3, 67), (37, 3), (2, 2100)])
def test_bent_indices(shape, processor):
    def f(x):
        return [
            xp.roll(x, 1, axis=0) + xp.roll(x, -1, axis=1) * xp.roll(x, 19, axis=1),
            xp.roll(x, 5),
            xp.pad(x, ((1, 2), (17, 1)), constant_values=7),
            xp.flip(x)[:, ::2],
            xp.repeat(x, 3, axis=1),
            xp.tile(x, (1, 7)),
            xp.stack([x, -x], axis=-1) > 0,
            xp.reshape(x.T, shape) + xp.arange(shape[1], dtype=x.dtype),
            xp.sum(xp.roll(x, 2, axis=1) * x, axis=1),
            xg.grad(lambda x: xp.sum(x[:, 1::3] ** 2))(x),
        ]

    assert_exact(f, *integers(shape))


@pytest.mark.parametrize("shape", [(5, 37), (301, 7), (2, 40_003)])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_reductions_with_spare_lanes(shape, dtype, processor):
    def f(x):
        below, above = x - 9, x + 9
        return [
            (xp.max(below, axis=n), xp.min(above, axis=n), xp.sum(x, axis=n), xp.all(x < 4, axis=n))
            for n in (0, 1)
        ]

    (x,) = integers(shape, dtype=dtype)
    if dtype == "float32":
        x[0, -1], x[-1, 0] = np.nan, -np.inf
    assert_exact(f, x)


def test_long_float32_sums_keep_their_digits():
    x = np.full((3001, 3001), 0.1, np.float32)
    sums = xg.jit(lambda x: (xp.sum(x, axis=0), xp.sum(x, axis=1), xp.sum(x) / 3001))(x)
    for total in sums:
        np.testing.assert_allclose(total, 300.1, rtol=2e-6)


def test_lanes_of_a_scatter_may_meet(processor):
    def f(x, rows, values):
        return xp.scatter_add(x, rows, values), xp.scatter_max(x[:, 0], rows, values[:, 1]), x[rows]

    x, values = integers((5, 3), (41, 3))
    assert_exact(f, x, np.arange(41) % 7 % 5, values)


@pytest.mark.parametrize(
    ("rows", "inner", "columns", "dtype"),
    [(301, 531, 83, "float32"), (2, 19, 1203, "float32"), (29, 1301, 3, "float64")],
)
def test_products_with_every_kind_of_edge(rows, inner, columns, dtype, processor):
    f = with_gradient(lambda x, w, b: nn.relu(nn.linear(x, w, b)))
    assert_exact(f, *integers((rows, inner), (columns, inner), (columns,), dtype=dtype))


def test_an_infinity_reaches_only_its_own_row_and_column():
    a, b = integers((31, 531), (531, 21))
    a[-2, 300], b[350, -1] = np.inf, np.nan
    assert_exact(lambda a, b: (a @ b, b.T @ a.T), a, b)


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 33, 7, 7), (13, 33, 3, 3), {"padding": 1}),
        ((3, 5, 10, 37), (9, 5, 3, 3), {"stride": 2, "padding": 1}),
        ((3, 5, 9, 8), (7, 5, 1, 1), {"stride": 2}),
        ((2, 3, 17, 14), (6, 3, 4, 5), {"stride": (4, 3), "padding": (0, 6)}),
        ((2, 6, 9, 21), (6, 1, 3, 3), {"stride": (1, 2), "padding": 1, "groups": 6}),
        ((2, 3, 9, 21), (3, 1, 5, 5), {"padding": 2, "groups": 3}),
        ((2, 4, 301), (6, 2, 7), {"stride": 3, "groups": 2}),
        ((2, 4, 41), (5, 4, 3), {"stride": 2, "dilation": 2}),
        ((1, 2, 5, 6, 7), (3, 2, 2, 3, 2), {"stride": 2, "padding": 1}),
    ],
)
def test_convolutions(x, w, options):
    convolve = getattr(nn, f"conv{len(x) - 2}d")
    assert_exact(with_gradient(lambda x, w: convolve(x, w, **options)), *integers(x, w))


@pytest.mark.parametrize("axes", [(2, 1, 0), (0, 2, 1), (1, 2, 0)])
def test_transposing(axes):
    assert_exact(lambda x: xp.permute_dims(x[:, ::-1], axes) + 1, *integers((19, 37, 53)))


@pytest.mark.parametrize(
    ("queries", "mask", "causal"),
    [(192, None, True), (201, (1, 1, 201, 150), False), (201, (2, 1, 1, 150), False)],
)
def test_long_attention_is_done_in_blocks(queries, mask, causal, monkeypatch):
    monkeypatch.setattr(backend, "MOST_SCORES", 1000)
    monkeypatch.setattr(executable, "TARGET", replace(executable.TARGET, max_scores=1000))
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(2, 2, n, 5)) for n in (queries, 150, 150)]
    allowed = mask and rng.random(mask) < 0.5
    if mask:  # No query sees the last key.
        allowed[..., -1] = False
        arrays[1][:, :, -1] = arrays[2][:, :, -1] = np.nan

    @with_gradient
    def f(q, k, v):
        return nn.scaled_dot_product_attention(q, k, v, attn_mask=allowed, is_causal=causal)

    compiled = xg.jit(f)
    assert re.search(r"^3 times$", compiled.explain(*arrays), re.MULTILINE)
    for a, b in zip(*map(xg.tree.leaves, (compiled(*arrays), f(*arrays))), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-12, equal_nan=False, strict=True)


@pytest.mark.parametrize("shape", [(3, 37), (2, 5, 263)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_later_stages_of_a_row_reuse_dear_values(shape, dtype):
    def f(x):
        y = xp.tanh(xp.roll(x, 1, axis=-1))
        spread = xp.sum((y - xp.mean(y, axis=-1, keepdims=True)) ** 2, axis=-1, keepdims=True)
        return nn.softmax(y / spread, dim=-1)

    x = np.random.default_rng(0).normal(size=shape).astype(dtype)
    np.testing.assert_allclose(xg.jit(f)(x), f(xp.asarray(x)), rtol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_casts_to_integers_reach_the_ends_of_their_range(source, processor):
    infos = [np.iinfo(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
    ends = np.array([n for info in infos for n in (info.min, info.max + 1)], source)
    x = np.concatenate([ends, np.nextafter(ends, 0), np.array([-0.9, 2.9, -1e30, np.nan], source)])
    results = xg.jit(lambda x: [xp.astype(x, info.dtype) for info in infos])(x)
    for info, got in zip(infos, results):
        assert got.tolist() == [*(min(max(int(n), info.min), info.max) for n in x[:-1]), 0]


@pytest.mark.parametrize(("rows", "inner", "columns"), [(1, 523, 1031), (3, 70_001, 3)])
def test_thin_products(rows, inner, columns):
    assert_exact(with_gradient(xp.matmul), *integers((rows, inner), (inner, columns)))
