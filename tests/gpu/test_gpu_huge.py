"""Each kind of generated kernel, on more elements than 32 bits can count."""

import numpy as np
import pytest
from helpers import assert_equal, on

import xpgrad as xg
from xpgrad import nn, xp

pytestmark = pytest.mark.gpu

ROWS, COLUMNS = 2**21 + 3, 1032


@pytest.fixture
def huge():
    """Zeros, but for a last row that counts up."""
    import cupy

    x = cupy.zeros((ROWS, COLUMNS), np.uint8)
    x[-1] = on("gpu", np.arange(COLUMNS) % 251, np.uint8)
    yield x
    del x
    cupy.get_default_memory_pool().free_all_blocks()


def test_rows_and_columns(huge):
    def f(x):
        return xp.max(x, axis=0), xp.max(x, axis=1), xp.max(x, axis=1, keepdims=True) - x

    columns, rows, gaps = xg.jit(f)(huge)
    assert_equal(columns, huge[-1])
    assert_equal(rows[-2:], np.array([0, 250]))
    assert_equal(gaps[-1], 250 - huge[-1])
    assert not gaps[:-1].any()


def test_views_and_joins(huge):
    assert_equal(xg.jit(lambda x: x.T + 1)(huge)[:, -1], huge[-1] + 1)
    assert_equal(xg.jit(lambda x: xp.roll(x, 2, axis=0))(huge)[1], huge[-1])
    assert_equal(xg.jit(lambda x: xp.concat([x, x[-1:] + 1]))(huge)[-1], huge[-1] + 1)


def test_rows_picked_by_an_array(huge):
    def f(x, rows):
        y = xp.asarray(x, copy=True)
        y[rows - 1] = x[rows]
        return y

    assert_equal(xg.jit(f)(huge, on("gpu", [ROWS - 1]))[-2], huge[-1])


def test_a_cell_and_the_rows_of_a_scan(huge):
    def step(cell):
        cell += 1
        slabs = xp.reshape(cell.value[3:], (8, -1, COLUMNS))
        return xg.scan(lambda _, slab: (slab[-1], None), slabs[0, 0], slabs)[0]

    assert_equal(xg.jit(step)(nn.State(huge)), huge[-1] + 1)


def test_a_tiled_product(huge):
    def f(x, w):  # So few channels take a generated loop, which never stores the patches.
        images = xp.astype(xp.reshape(x, (ROWS, 3, 8, 43)), xp.float32)
        return nn.conv2d(images, w, stride=(6, 41))

    w = on("gpu", np.ones((2, 3, 2, 2)), np.float32)
    got = xg.jit(f)(huge, w)
    assert_equal(got[-1:], nn.conv2d(huge[-1].reshape(1, 3, 8, 43), w, stride=(6, 41)))
    assert not got[:-1].any()
