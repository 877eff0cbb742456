"""vmap against a loop."""

from types import SimpleNamespace

import numpy as np
import pytest
from programs import random_program

import xpgrad as xg
from xpgrad import nn, xp


def assert_close(got, wanted):
    for a, b in zip(*(xg.tree.leaves(xg.to_numpy(x)) for x in (got, wanted)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-10, strict=True)


def stacked(trees):
    return xg.tree.map(lambda *leaves: np.stack(leaves), *trees)


@pytest.mark.parametrize("seed", range(12))
def test_random_program(seed, device, maybe_jit):
    f, arguments = random_program(20_000 + seed)
    in_axes = [(0, 0), (0, None), (None, 0)][seed % 3]
    batch = [
        [x if axis is None else x * n + 0.1 for x, axis in zip(arguments, in_axes)]
        for n in (1, 2, 3)
    ]
    joined = [xs[0] if axis is None else np.stack(xs) for xs, axis in zip(zip(*batch), in_axes)]
    got = maybe_jit(xg.vmap(f, in_axes))(*xg.to_device(joined, device))
    assert_close(got, stacked([f(*sample) for sample in batch]))


@pytest.mark.parametrize("in_axes", [(0, 0), (None, 0)])
def test_indices_that_differ_between_lanes(in_axes, device, maybe_jit):
    def f(x, rows):
        y = x.copy()
        y[rows] = x[rows[::-1]] ** 2
        return y.sum()

    rng = np.random.default_rng(0)
    x, rows = rng.normal(size=(3, 5, 2)), rng.integers(-5, 5, (3, 4))
    x = x[0] if in_axes[0] is None else x
    mapped = maybe_jit(xg.vmap(xg.value_and_grad(f), in_axes))
    batch = [xg.value_and_grad(f)(x if x.ndim == 2 else x[n], rows[n]) for n in range(3)]
    assert_close(mapped(*xg.to_device((x, rows), device)), stacked(batch))
    with pytest.raises(IndexError):
        mapped(*xg.to_device((x, rows + 5), device))


def test_axes_nesting_and_derivatives(device, maybe_jit):
    a, b = np.arange(6.0).reshape(2, 3), np.arange(4.0)
    table = xg.vmap(xg.vmap(lambda d, s: d["a"] * s, (None, 0), 1), ({"a": -1}, None), -1)
    arguments = xg.to_device(({"a": a}, b), device)
    assert_close(maybe_jit(table)(*arguments), np.einsum("ij,k->ikj", a, b))
    assert_close(
        maybe_jit(xg.grad(lambda d, s: table(d, s).sum(), 1))(*arguments), np.full(4, 15.0)
    )


def test_an_ensemble_is_made_run_and_written_by_sample(maybe_jit):
    class Counting(nn.Module):
        def __init__(self):
            self.layer, self.total = nn.Linear(2, 1), nn.State(np.float32(0))

        def forward(self, x):
            y = self.layer(x).sum()
            self.total += y
            return y

    ensemble = xg.vmap(lambda _: Counting())(np.zeros(3))
    weights, biases = ensemble.layer.weight.value, ensemble.layer.bias.value
    assert len(np.unique(weights)) == 6
    run = maybe_jit(xg.vmap(lambda model, x: model(x), (0, None)))
    for _ in range(2):
        y = run(ensemble, np.ones(2))
    np.testing.assert_allclose(y, weights.sum((1, 2)) + biases[:, 0], rtol=1e-5)
    np.testing.assert_allclose(ensemble.total.value, 2 * y, rtol=1e-5)

    single = Counting()
    with pytest.raises(xg.TraceError, match="each batch element"):
        maybe_jit(xg.vmap(single))(np.ones((4, 2)))
    assert float(single.total) == 0


def test_keys_are_mapped_and_lanes_draw_their_own(device, maybe_jit):
    keys = xg.random.split(xg.random.key(0), 3)
    draw = maybe_jit(xg.vmap(lambda key, x: xg.random.uniform(key, 2) + x))
    zeros = xg.to_device(np.zeros(3, "f"), device)
    assert_close(draw(keys, zeros), np.stack([xg.random.uniform(key, 2) for key in keys]))
    fresh = maybe_jit(xg.vmap(lambda x: xg.random.uniform(xg.random.next_key()) + x))
    assert len(np.unique(xg.to_numpy([fresh(zeros), fresh(zeros)]))) == 6


@pytest.mark.parametrize(
    ("f", "options", "error"),
    [
        (lambda a, b: a, {}, ValueError),
        (lambda a, b: a, {"in_axes": None}, ValueError),
        (lambda a, b: a, {"in_axes": (0,)}, ValueError),
        (lambda a, b: a, {"in_axes": (1, None)}, ValueError),
        (lambda a, b: a, {"in_axes": (0, None), "out_axes": None}, ValueError),
        (lambda a, b: a if a > 0 else -a, {"in_axes": (0, None)}, xg.TraceError),
        (lambda a, b: b[b > a], {"in_axes": (0, None)}, xg.TraceError),
    ],
)
def test_refusals(f, options, error):
    with pytest.raises(error):
        xg.vmap(f, **options)(xp.ones(2), xp.ones(3))


def test_a_float_that_is_not_mapped_stays_weak(maybe_jit):
    def f(x, scale):
        return xg.vmap(lambda x, scale: 2 * scale, (0, None), None)(x, scale) * x

    assert maybe_jit(f)(np.ones(2, np.float32), 2.0).dtype == np.float32


def test_a_write_to_the_whole_of_a_mapped_cell_is_not_lost(maybe_jit):
    cell = nn.State(np.ones(2))

    def f(sample):
        sample += 1
        cell.value = 10 * cell

    with pytest.raises(xg.TraceError, match="both by slice and as a whole"):
        maybe_jit(xg.vmap(f))(cell)
    assert cell.value.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: xg.vmap(lambda x, n: x)(x, range(2)), "cannot slice a range"),
        (lambda x: xg.vmap(abs, in_axes=True)(x), "ints and None"),
        (lambda x: xg.vmap(abs, out_axes="0")(x), "ints and None"),
        (lambda x: xg.vmap(lambda x: SimpleNamespace(x=x))(x), "cannot see the arrays"),
    ],
)
def test_what_cannot_be_mapped_raises(call, words):
    with pytest.raises(TypeError, match=words):
        call(np.ones((2, 2)))


def test_axes_may_have_the_form_of_the_model():
    ensemble, x = xg.vmap(lambda _: nn.Linear(3, 1))(np.ones(2)), np.ones(3)
    axes = xg.tree.map(lambda _: 0, ensemble)
    by_tree, by_int = (xg.vmap(lambda m: m(x), (a,))(ensemble) for a in (axes, 0))
    assert_close(by_tree, by_int)
