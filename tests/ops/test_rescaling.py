"""Roots of sums of powers, where the powers are out of range and the roots are not."""

from functools import partial

import numpy as np
import pytest
from helpers import on

import xpgrad as xg
from xpgrad import xp

POSITIVE_ORDERS = {
    "std": partial(xp.std, axis=1),
    "std, corrected": partial(xp.std, axis=1, correction=1),
    **{f"norm {p}": partial(xp.linalg.vector_norm, axis=1, ord=p) for p in (0.5, 2, 3)},
}
ROOTS = {**POSITIVE_ORDERS, "norm -1": partial(xp.linalg.vector_norm, axis=1, ord=-1)}
each_dtype = pytest.mark.parametrize("dtype", ["float32", "complex64"])


def assert_scales(root, device, dtype, sizes, rtol):
    """Rows of these sizes have the value of an ordinary row times the size, and its gradient."""

    def both(x):
        return root(x), xg.grad(lambda x: xp.sum(root(x)))(x)

    row = np.array([[1, 2, 4]]) + (np.array([2j, -1j, 3j]) if dtype == "complex64" else 0.0)
    value, gradient = xg.to_numpy(both(on("cpu", row)))
    for run in both, xg.jit(both):
        values, gradients = xg.to_numpy(run(on(device, row * np.c_[sizes], dtype)))
        np.testing.assert_allclose(values, value * sizes, rtol=rtol)
        np.testing.assert_allclose(gradients, np.tile(gradient, (len(sizes), 1)), rtol, rtol)


@pytest.mark.parametrize("root", ROOTS.values(), ids=ROOTS)
@each_dtype
def test_each_row_is_scaled_by_itself(root, dtype, device):
    assert_scales(root, device, dtype, [1e-30, 1e-22, 1, 1e22, 1e30], rtol=1e-5)


@pytest.mark.parametrize("root", POSITIVE_ORDERS.values(), ids=POSITIVE_ORDERS)
@each_dtype
def test_subnormal_numbers_have_a_finite_gradient(root, dtype):
    # They have about 17 bits. The GPU flushes them to zero.
    assert_scales(root, "cpu", dtype, [2.0**-132], rtol=1e-4)
