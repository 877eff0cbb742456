"""Solvers and determinants in compiled code, beside their eager results."""

import numpy as np
import pytest
from helpers import assert_close, assert_equal, on, random
from numpy.linalg import LinAlgError

import xpgrad as xg
from xpgrad import xp

la = xp.linalg


def drawn(dtype, *shape, seed=0):
    imaginary = 1j * random(*shape, seed=seed + 100) if np.dtype(dtype).kind == "c" else 0
    return (random(*shape, seed=seed) + imaginary).astype(dtype)


def assert_compiled(f, *args):
    assert "host call" not in f.explain(*args)


def assert_same_digits(found, expected, tolerance):
    """Each element is compared by its own size."""
    for x, y in zip(*(xg.tree.leaves(xg.to_numpy(z)) for z in (found, expected)), strict=True):
        np.testing.assert_allclose(x, y, rtol=tolerance, strict=True)


def everything(a, definite, b):
    factor = la.cholesky(definite)
    triangular = la.solve_triangular(factor, b, lower=True, trans="C")
    slope = xg.grad(lambda a: xp.sum(xp.real(la.det(a))))(a)
    return la.solve(a, b), factor, triangular, la.det(a), slope, *la.slogdet(a)


@pytest.mark.parametrize(("size", "dtype"), [(3, "float32"), (2, "complex128"), (7, "float64")])
def test_small_matrices_keep_their_digits_in_any_units(generating_device, size, dtype):
    a, b = drawn(dtype, 11, size, size), drawn(dtype, 11, size, 2, seed=1)
    definite, f = a @ a.conj().mT + np.eye(size, dtype=dtype), xg.jit(everything)
    is_single = dtype == "float32"
    for spread in 0, 4 if is_single else 100:
        rows, columns = (10 ** (spread * np.sin(random(2, 11, size, 1, seed=2)))).astype(dtype)
        args = a * rows * columns.mT, definite * rows * rows.mT, b * rows
        found = f(*xg.to_device(args, generating_device))
        assert_same_digits(found, everything(*args), 1e-4 if is_single else 1e-9)
    assert_compiled(f, *xg.to_device(args, generating_device))


def test_elements_at_the_ends_of_the_range(compiled_device):
    a = np.array([[[1e300, 1e-300], [2e300, 5e-300]], [[5e-324, 0], [0, 1e308]]])
    b = np.array([[[1.0], [3.0]], [[5e-324], [1e300]]])
    found = xg.jit(lambda a, b: (la.solve(a, b), la.det(a)))(*xg.to_device((a, b), compiled_device))
    expected = [[[2e-300 / 3], [1e300 / 3]], [[1], [1e-8]]], [3, 5e-324 * 1e308]
    assert_same_digits(found, tuple(map(np.array, expected)), 1e-14)


@pytest.mark.parametrize("size", [3, 6])
def test_verdicts_are_the_eager_ones_on_both_sides_of_the_limit(compiled_device, size):
    q = np.linalg.qr(random(size, size)).Q
    least = np.array([1, 1e-9, 1e-13, 1e-17, 0, -1])
    a = q * np.stack([np.r_[x, np.ones(size - 1)] for x in least])[:, None] @ q.T
    units = 10.0 ** (20 * np.arange(size))

    def verdicts(a):
        return la.inv_ex(a).info, la.cholesky_ex(a).info

    expected = [0, 0, 0, 1, 1, 0], [0, 0, 0, 1, 1, 1]
    for f in verdicts, xg.jit(verdicts):
        for stack in a, a * units * units[:, None]:
            assert_equal(xp.stack(f(on(compiled_device, stack))), expected)


def test_det_does_not_go_by_a_formula_that_cancels_or_underflows(compiled_device):
    stack = [
        1 + 2.0**-30 * np.eye(3),
        np.diag([1e300, 1e-200, 1e-200]),
        np.diag([1e-300, 1e200, 1e200]),
        np.diag([1, np.inf, 1]),
    ]
    expected = np.array([2.0**-60 * (3 + 2.0**-30), 1e-100, 1e100, np.nan])
    assert_same_digits(xg.jit(la.det)(on(compiled_device, stack)), expected, 1e-8)


@pytest.mark.parametrize("size", [3, 5])
def test_the_gradient_of_det_at_every_rank(compiled_device, size):
    a = np.stack([random(size, n) @ random(n, size, seed=1) for n in range(size + 1)])
    slope = xg.grad(lambda a: xp.sum(la.det(a)))
    assert_close(xg.jit(slope)(on(compiled_device, a)), slope(a), 1e-11)


@pytest.mark.parametrize("size", [2, 4])
def test_higher_derivatives_of_det(size):
    a, t = random(size, size - 1) @ random(size - 1, size, seed=1), random(size, size, seed=2)

    def third(a):
        def second(a):
            return xg.jvp(xg.grad(la.det), (a,), (t,))[1]

        return xg.jvp(second, (a,), (t.T,))

    assert_close(xp.stack(xg.jit(third)(a)), xp.stack(third(a)), 1e-10)
    assert_compiled(xg.jit(third), a)


@pytest.mark.parametrize(("batch", "columns"), [((), 9), ((2,), 131), ((2,), 0)])
def test_any_number_of_right_sides(compiled_device, batch, columns):
    a, b = random(*batch, 3, 3), random(*batch, 3, columns, seed=1)
    found = xg.jit(la.solve)(*xg.to_device((a, b), compiled_device))
    assert_close(found, np.linalg.solve(a, b), 1e-10)


def stiff_solver(rates, y):
    """A linearly implicit Euler method on Robertson's reactions, with steps that adapt."""

    def slope(y):
        made = rates * xp.stack([y[0], y[1] * y[2], y[1] * y[1]])
        return xp.stack([made[1] - made[0], made[0] - made[1] - made[2], made[2]])

    def step(state):
        t, h, y = state
        change = la.solve(xp.eye(3) / h - xg.jacfwd(slope)(y), slope(y))
        return t + h, xp.where(xp.max(xp.abs(change)) < 0.01, 2 * h, h), y + change

    return xg.while_loop(lambda state: state[0] < 1, step, (y[0] * 0, y[0] * 1e-3, y))[2][2]


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_stiff_solver_stays_in_compiled_code(is_mapped):
    rates, y = np.array([0.04, 1e2, 3e4]), np.array([[1.0, 0, 0], [0.7, 0, 0.3]])
    solver, y = (xg.vmap(stiff_solver, (None, 0)), y) if is_mapped else (stiff_solver, y[0])
    f = xg.jit(xg.value_and_grad(lambda rates: xp.sum(solver(rates, y))))
    assert_compiled(f, rates)
    alone = [xg.value_and_grad(stiff_solver)(rates, each) for each in np.atleast_2d(y)]
    assert_same_digits(f(rates), tuple(map(sum, zip(*xg.to_numpy(alone)))), 1e-8)


@pytest.mark.parametrize("shape", [(2, 1, 1), (6, 6)], ids=str)
def test_solvers_within_a_mapped_loop_share_its_kernel(compiled_device, shape):
    def series(a):
        def step(total, weight):
            shifted = a @ a.mT + weight * xp.eye(shape[-1])
            return total + xp.sum(la.inv(la.cholesky(shifted))) + xp.sum(la.det(shifted)), None

        return xg.scan(step, xp.sum(a), xp.arange(1.0, 4.0))[0]

    a, f = random(5, *shape), xg.jit(xg.vmap(series))
    found, plan = f(on(compiled_device, a)), f.explain(on(compiled_device, a))
    assert_close(found, xp.stack([series(x) for x in a]), 1e-10)
    assert plan.count("kernel lanes") == 1
    assert "times" not in plan


def test_a_singular_matrix_within_a_mapped_loop_raises(generating_device):
    def series(a):
        return xg.fori_loop(0, 3, lambda i, a: a - a * 0.5 + 0 * la.inv(a), a)

    f = xg.jit(xg.vmap(series))
    with pytest.raises(LinAlgError, match=r"inv got a singular matrix \(test_linalg_kernels"):
        f(on(generating_device, [np.eye(2), np.ones((2, 2))]))
