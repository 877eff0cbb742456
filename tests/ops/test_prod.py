"""Products of numbers of all sizes, against exact fractions, and their exponents."""

import math
from fractions import Fraction

import numpy as np
import pytest
from helpers import on

import xpgrad as xg
from xpgrad import xp
from xpgrad.core.array import Array
from xpgrad.ops.exponents import frexp, ldexp


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_generated_code_splits_numbers_as_c_does(generating_device, dtype):
    def split(x, shifts):
        return [Array(y) for y in (*frexp(x._read()), ldexp(x._read(), shifts._read()))]

    info = np.finfo(dtype)
    # A GPU flushes subnormals of float32.
    least = info.smallest_normal if generating_device == "gpu" else info.smallest_subnormal
    x = np.array([0, 1, -0.75, info.max, -least, 3 * least, np.inf, np.nan, 1], dtype)
    shifts = np.array([9999, -3, 9999, -info.maxexp, info.maxexp + 20, 1, -9999, 1, -9999])
    found = xg.jit(split)(on(generating_device, x), on(generating_device, shifts, dtype))
    with np.errstate(all="ignore"):
        mantissas, exponents = np.frexp(x)
        expected = mantissas, exponents * np.isfinite(x), np.ldexp(x, shifts.astype(np.int32))
    np.testing.assert_array_equal(xg.to_numpy(found), expected)


def _exact_slopes(x, directions):
    """The mixed derivative of each running product along two directions."""
    x, s, t = ([Fraction(v) for v in row] for row in (x, *directions))
    return [
        sum(
            s[i] * t[j] * math.prod(x[k] for k in range(n) if k not in (i, j))
            for i in range(n)
            for j in range(n)
            if i != j
        )
        for n in range(1, len(x) + 1)
    ]


@pytest.mark.parametrize("zeros", [(), (1, 5)])
def test_second_derivatives_meet_their_tangents_in_range(device, zeros):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 2, 7) * 10.0 ** np.array([200, 150, 100, -200, -150, -100, 0])
    directions = x * rng.uniform(1, 2, (2, 7))
    x[list(zeros)] = 0
    expected = float(_exact_slopes(x, directions)[-1])
    x, s, t = (on(device, row) for row in (x, *directions))
    for f in xp.prod, lambda x: xp.cumulative_prod(x)[-1]:
        forward = lambda x, f=f: xg.jvp(f, (x,), (s,))[1]  # noqa: E731
        reverse = lambda x, f=f: xp.sum(xg.grad(f)(x) * s)  # noqa: E731
        for first in forward, reverse:
            both = xg.jvp(first, (x,), (t,))[1], xp.sum(xg.grad(first)(x) * t)
            np.testing.assert_allclose(xg.to_numpy(both), expected, rtol=1e-13)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_rounded_once(dtype):
    x = xg.astype(np.repeat([2.0**14, 2.0**-14], 40), getattr(xp, dtype))
    value, gradient = xg.value_and_grad(xp.prod)(x)
    np.testing.assert_array_equal([value, *(gradient * x)], 1)


@pytest.mark.parametrize("size", [1e-170, 1e170])
def test_the_hessian_of_det_is_in_range_where_det_is_not(device, size):
    hessian = xg.to_numpy(xg.hessian(xp.linalg.det)(on(device, size * np.eye(3))))
    np.testing.assert_allclose(hessian[0, 0] / size, np.diag([0, 1, 1]), atol=1e-14)


def test_columns_whose_quotient_is_out_of_range_are_not_singular(device):
    inverse = xp.linalg.inv(on(device, [[1e-200, 1e200], [1e-200, 2e200]]))
    np.testing.assert_allclose(xg.to_numpy(inverse), [[2e200, -1e200], [-1e-200, 1e-200]])


def test_a_long_product_and_its_gradient_stay_compiled(gpu_program):
    program = gpu_program(xg.value_and_grad(xp.prod), np.ones(100_003, np.float32))
    assert {type(step).__name__ for step in program.steps} == {"Kernel"}
