"""Which eigenvalues and singular values count as repeated, on many matrices."""

import numpy as np
import pytest
from helpers import assert_close, on, random

import xpgrad as xg
from xpgrad import xp

la = xp.linalg


def null_spaces(size):
    """Semidefinite matrices, each with the projector on the space of its repeated zero."""
    rng = np.random.default_rng(size)
    for rank in 1, size // 2:
        dense, whole = rng.normal(size=(size, rank)), rng.integers(1, 4, (size, rank))
        sparse = dense * (rng.permutation(size) < rank)[:, None]
        for x in dense, whole * 1.0, sparse:
            yield x @ x.T, np.eye(size) - x @ np.linalg.pinv(x)


@pytest.mark.parametrize("size", [4, 12, 40])
def test_true_ties_are_found_whatever_the_solver_makes_of_them(device, size):
    a, projectors = map(np.stack, zip(*null_spaces(size)))
    least = xg.grad(lambda a: xp.sum(la.eigvalsh((a + a.mT) / 2)[:, 0]))(on(device, a))
    assert_close(least, projectors / np.linalg.trace(projectors)[:, None, None], 1e-8)
    assert_close(xg.grad(lambda a: xp.sum(la.svdvals(a)[:, -1]))(on(device, a)), 0 * a)


@pytest.mark.parametrize("values", [la.eigvalsh, la.svdvals])
def test_a_graded_matrix_has_its_gradient_in_any_order(device, values):
    root, units = random(4, 4), np.array([1e-10, 1e-15, 1, 1e-5])
    middle, scales = root @ root.T + 4 * np.eye(4), np.outer(units, units)
    gradient = xg.grad(lambda a: xp.sum(xp.log(values((a + a.T) / 2))))(on(device, middle * scales))
    assert_close(xg.to_numpy(gradient) * scales, np.linalg.inv(middle), 1e-9)


@pytest.mark.parametrize(("dtype", "largest"), [(np.float32, 1e6), (np.complex128, 1e100)])
@pytest.mark.parametrize(
    "least", [lambda a: la.eigh(a)[0][0], lambda a: la.eigvals(a)[0].real, lambda a: la.svd(a).S[2]]
)
def test_small_values_are_distinct_beside_a_large_one(device, least, dtype, largest):
    gradient = xg.grad(least)(on(device, np.diag([1, 2, largest]), dtype))
    assert_close(gradient, np.diag([1, 0, 0]).astype(dtype))


@pytest.mark.parametrize("element", [(1, 0), (0, 0)])
def test_repeated_vectors_that_a_matrix_function_multiplies_by_zero_are_in_use(device, element):
    def logarithm(a):
        w, v = la.eigh(a)
        return ((v * xp.log(w)) @ v.T)[element]

    assert np.isnan(xg.to_numpy(xg.grad(logarithm)(on(device, np.diag([1.0, 1, 4]))))[1, 0])


def test_values_parted_by_rounding_give_nan_and_not_noise(device):
    def exponential(a):
        w, v = la.eigh(a)
        return xp.sum((v * xp.exp(w)) @ v.T)

    x = random(2, 5).astype(np.float32)
    a = on(device, x.T @ x)
    assert np.isnan(xg.to_numpy(xg.grad(exponential)(a))).any()
    assert np.isnan(xg.to_numpy(xg.hessian(lambda a: xp.sum(xp.exp(la.eigvalsh(a))))(a))).any()


@pytest.mark.parametrize("outer", [xg.jacfwd, xg.jacrev])
def test_a_cotangent_of_zero_does_not_hide_a_tie_at_second_order(outer):
    distance = xg.grad(lambda a: xp.sum(xp.log(la.eigvalsh(a)) ** 2))
    assert np.isnan(outer(distance)(np.eye(2))[1, 0, 1, 0])


def test_a_simple_pair_has_its_gradient_beside_an_exact_tie(device):
    def f(a):
        w, v = la.eigh(a)
        return xp.sum(w) + w[-1] * v[0, -1]

    a = on(device, np.diag([1.0, 1, 4]))
    assert_close(xg.grad(f)(a), np.eye(3) + 4 / 3 * np.eye(3, k=-2))
