"""Large arguments that are not row-major, which compiled code reads where they lie."""

import itertools
import tracemalloc

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp


def integers(*shape):
    return np.random.default_rng(0).integers(-3, 4, shape).astype(np.float64)


def test_a_transposed_matrix_is_not_copied():
    f, x, w = xg.jit(lambda x, w: x.T @ (x @ w)), integers(301, 503).T, integers(301)
    np.testing.assert_array_equal(f(x, w), x.T @ (x @ w))
    tracemalloc.start()
    try:
        f(x, w)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 10
    finally:
        tracemalloc.stop()


def test_every_layout_gives_the_same():
    def f(x):
        return x, x[::2, 3] + 1, x.sum(axis=1), x.reshape(-1)[5:99]

    x, compiled = integers(41, 41, 43), xg.jit(f)
    layouts = [x[::-1].copy()[::-1], np.asfortranarray(x.astype(">f8"))]
    for order in itertools.permutations(range(3)):
        layouts.append(x.transpose(order).copy().transpose(np.argsort(order)))
    for laid in layouts:
        for got, wanted in zip(compiled(laid), f(x)):
            np.testing.assert_array_equal(got, wanted, strict=True)
            assert not np.shares_memory(got, laid)


def test_layouts_share_cells_and_checks():
    total, x = nn.State(np.zeros(301)), integers(503, 301)

    @xg.jit
    def add(x, rows):
        total.value = total + xp.sum(x[rows], axis=0)

    messages = set()
    for laid in x, np.asfortranarray(x), x:
        add(laid, np.array([1, -1]))
        with pytest.raises(IndexError, match="503") as raised:
            add(laid, np.array([1, 503]))
        messages.add(str(raised.value))
    assert len(messages) == 1
    np.testing.assert_array_equal(total.value, 3 * (x[1] + x[-1]))
