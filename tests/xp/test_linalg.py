"""Linear algebra where the conformance records stop: ties, low rank, failures and high orders."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_close, assert_equal, on, random
from numpy.linalg import LinAlgError

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.core.devices import resolve
from xpgrad.core.values import PRIMITIVES

la = xp.linalg


def complex_random(*shape, seed=0):
    return random(*shape, seed=seed) + 1j * random(*shape, seed=seed + 100)


def with_spectrum(*values):
    """A symmetric matrix in a random basis, so that its ties hold only up to rounding."""
    q = np.linalg.qr(random(len(values), len(values))).Q
    return q * values @ q.T


def along(f, *directions):
    """The derivative of `f` along each direction in turn."""
    for t in directions:
        f = lambda x, f=f, t=t: xg.jvp(f, (x,), (t,))[1]  # noqa: E731
    return f


def all_nan(tree):
    return all(np.isnan(x).all() for x in xg.tree.leaves(xg.to_numpy(tree)))


# Conventions


def _turned(v):
    return np.exp(1j * np.arange(1, v.shape[-1] + 1))


OTHER_CHOICES = {
    "qr": lambda q, r: (q * _turned(q), r / _turned(q)[:, None]),
    "eigh": lambda w, v: (w, v * _turned(v)),
    "eig": lambda w, v: (w[::-1], (v * _turned(v) * 0.9)[:, ::-1]),
    "svd": lambda u, s, vh: (u * _turned(u), s, vh / _turned(u)[:, None]),
}


@pytest.mark.parametrize("name", OTHER_CHOICES)
def test_results_and_gradients_do_not_depend_on_the_choices_of_the_library(name):
    a, backend = complex_random(3 if "eig" in name else 5, 3), resolve("cpu").backend

    def outcome():
        results, pullback = xg.vjp(getattr(la, name), a)
        return [*results, *pullback(xg.tree.map(lambda x: xp.sin(x + 1), results))]

    usual = outcome()
    with backend.override(name, lambda a: OTHER_CHOICES[name](*PRIMITIVES[name].impl(backend, a))):
        for found, expected in zip(outcome(), usual):
            assert_close(found, expected, 1e-11)


@pytest.mark.parametrize(
    "a",
    [complex_random(2, 5, 2), np.zeros((2, 4, 2)), np.ones((2, 3, 4)), np.eye(5, 2, -3)],
    ids=["general", "zero", "rank-one", "singular-top"],
)
def test_complete_factors_are_unitary_at_any_rank(device, a):
    u, s, vh = xg.to_numpy(la.svd(on(device, a)))
    q, r = xg.to_numpy(la.qr(on(device, a), mode="complete"))
    for x in (u, vh, q):
        assert_close(x.conj().mT @ x, np.broadcast_to(np.eye(x.shape[-1]), x.shape))
    k = s.shape[-1]
    assert_close(u[..., :k] * s[..., None, :] @ vh[..., :k, :], a)
    assert_close(q @ r, a)
    assert np.tril(r, -1).tobytes() == np.zeros_like(r).tobytes()  # Not even a negative zero.


# Repeated values


@pytest.mark.parametrize("values", [la.eigvalsh, la.svdvals, lambda a: xp.real(la.eigvals(a))])
def test_a_symmetric_function_of_repeated_values_has_its_gradient(device, maybe_jit, values):
    gradient = maybe_jit(xg.grad(lambda a: xp.sum(values((a + a.T) / 2) ** 2)))
    for a in (np.eye(3), with_spectrum(1, 1, 4)):
        assert_close(gradient(on(device, a)), 2 * a)


def test_repeated_values_share_a_derivative_equally(device):
    a = with_spectrum(1, 4, 4)
    gradient = xg.grad(lambda a: la.eigvalsh((a + a.T) / 2)[-1])(on(device, a))
    assert_close(gradient, (a - np.eye(3)) / 6)


def _logarithm(a):
    w, v = la.eigh(a)
    return (v * xp.log(w)) @ v.T


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (_logarithm, np.eye(2)),  # Every cotangent of its vectors is zero.
        (lambda a: la.eigh(a).eigenvectors, with_spectrum(1, 1, 4)),
        (lambda a: xp.real(la.eig(a).eigenvectors), with_spectrum(1, 1, 4)),
        (lambda a: xp.real(la.eigvals(a)), np.array([[1.0, 1.0], [0.0, 1.0]])),
        (lambda a: xp.real(la.eigvals(a)), np.array([[3.0, 1.0], [-1.0, 1.0]])),
        (lambda a: la.svd(a).Vh, with_spectrum(1, 1, 4)),
        (lambda a: la.svd(a).U, with_spectrum(0, 1, 4)),
        (lambda a: la.qr(a).Q, with_spectrum(0, 1, 4)),
        (lambda a: la.slogdet(a).logabsdet, with_spectrum(0, 1, 4)),
        (xg.grad(lambda a: xp.sum(la.eigvalsh(a) ** 2)), np.eye(2)),
    ],
)
def test_a_derivative_that_the_rules_cannot_give_is_nan(device, f, a):
    a, t = on(device, a), on(device, random(*a.shape))
    assert np.isnan(xg.to_numpy(xg.jvp(f, (a,), (t,))[1])).any()
    assert np.isnan(xg.to_numpy(xg.grad(lambda a: xp.sum(f(a)))(a))).any()


def test_the_null_vector_of_a_tall_matrix_has_a_derivative(device):
    a, t, step = random(5, 2) @ random(2, 3, seed=1), random(5, 3, seed=2), 1e-6

    def null_vector(a):
        return la.svd(a).Vh[-1]

    ahead, behind = xg.to_numpy([null_vector(a + h * t) for h in (step, -step)])
    slope = (ahead - behind) / (2 * step)
    assert_close(along(null_vector, on(device, t))(on(device, a)), slope, 1e-7)
    gradient = xg.grad(lambda a: null_vector(a)[0])(on(device, a))
    assert_close(np.sum(xg.to_numpy(gradient) * t), slope[0], 1e-7)


def test_the_leading_columns_of_qr_have_a_derivative_at_low_rank(device):
    a = on(device, random(4, 2) @ random(2, 5, seed=1))

    def cubes(a):
        return xp.sum(la.qr(a).Q[:, :2] ** 3)

    assert_close(xg.grad(cubes)(a), xg.grad(lambda a: cubes(a[:, :2]))(a))


def test_pinv_has_the_derivative_at_constant_rank(device):
    left, right, t, step = random(4, 2), random(2, 3, seed=1), random(4, 2, seed=2), 1e-6
    ahead, behind = (np.linalg.pinv((left + h * t) @ right) for h in (step, -step))
    slope = along(la.pinv, on(device, t @ right))(on(device, left @ right))
    assert_close(slope, (ahead - behind) / (2 * step), 1e-6)


# Determinants


def _leibniz(a):
    size = a.shape[0]
    return sum(
        round(np.linalg.det(np.eye(size)[list(p)])) * xp.prod(a[list(range(size)), list(p)])
        for p in itertools.permutations(range(size))
    )


@pytest.mark.parametrize("rank", range(5))
def test_det_has_high_derivatives_at_any_rank(other_device, rank):
    a = complex_random(4, rank) @ complex_random(rank, 4, seed=1)
    directions = [complex_random(4, 4, seed=n) for n in (2, 3, 4)]
    for order in (1, 2, 3):
        found = along(la.det, *xg.to_device(directions[:order], other_device))(on(other_device, a))
        assert_close(found, along(_leibniz, *directions[:order])(a), 1e-10)


def test_the_hessian_of_det_at_a_singular_matrix(device, maybe_jit):
    hessian = maybe_jit(xg.hessian(la.det))(on(device, [[1.0, 2.0], [2.0, 4.0]]))
    assert_close(hessian, np.fliplr(np.diag([1.0, -1, -1, 1])).reshape(2, 2, 2, 2))


def test_the_gradient_of_det_keeps_small_elements(device):
    a = random(3, 3) * [1e-20, 1, 1e20]
    expected = xg.grad(_leibniz)(a)
    assert_close(xg.to_numpy(xg.grad(la.det)(on(device, a))) / expected, np.ones((3, 3)))


# Failures


@pytest.mark.parametrize(
    "f", [la.cholesky, la.inv, lambda a: la.solve(a, a), lambda a: la.solve_triangular(a, a)]
)
def test_a_failed_call_changes_no_cell(device, maybe_jit, f):
    calls = nn.State(on(device, 0.0))

    @maybe_jit
    @xg.grad
    def step(a):
        calls.value = calls + 1
        f(a)  # Unused, and still it must raise.
        return xp.sum(a)

    with pytest.raises(LinAlgError, match=r"test_linalg\.py"):
        step(on(device, np.diag([1.0, 0.0])))
    assert_equal(calls.value, 0.0)
    step(on(device, np.eye(2)))
    assert_equal(calls.value, 1.0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_singular_matrices_raise_whatever_the_rounding(device, dtype):
    rng = np.random.default_rng(0)
    for size in (2, 3, 5, 8, 20, 60, 200) * 2:
        tall, wide = rng.integers(-9, 10, (2, size, size - 1))
        with pytest.raises(LinAlgError):
            la.inv(on(device, tall @ wide.T, dtype))
        with pytest.raises(LinAlgError):
            la.cholesky(on(device, tall @ tall.T, dtype))


def test_an_ill_conditioned_matrix_is_still_solved(device):
    hilbert = 1 / (np.arange(10)[:, None] + np.arange(10) + 1)
    assert_close(la.solve(on(device, hilbert), on(device, hilbert.sum(1))), np.ones(10), 1e-2)
    factor = xg.to_numpy(la.cholesky(on(device, hilbert)))
    assert_close(factor @ factor.T, hilbert)


SQUARE = ["cholesky", "det", "eig", "eigh", "eigvals", "eigvalsh", "inv", "slogdet"]
ANY_SHAPE = ["pinv", "qr", "svd", "svdvals"]


@pytest.mark.parametrize("name", SQUARE + ANY_SHAPE)
def test_a_matrix_that_is_not_finite_spoils_itself_alone(device, name):
    f, good = getattr(la, name), with_spectrum(1, 2)
    stack = on(device, [good, [[1, 0], [np.inf, 1]], [[np.nan, 0], [0, 1]]])
    for found, alone in zip(xg.tree.leaves(f(stack)), xg.tree.leaves(f(good))):
        assert_close(found[0], alone)
        assert all_nan(found[1:])
    gradient = xg.to_numpy(xg.grad(lambda a: xp.sum(xp.real(xg.tree.leaves(f(a))[-1])))(stack))
    assert np.isfinite(gradient[0]).all()
    assert all_nan(gradient[1:, 1])


@pytest.mark.parametrize("name", SQUARE + ANY_SHAPE)
def test_empty_matrices_have_numpys_results(device, name):
    for shape in [(0, 0), (0, 2, 2)] + [(3, 0), (2, 0, 3)] * (name in ANY_SHAPE):
        a = np.zeros(shape)
        found, expected = getattr(la, name)(on(device, a)), getattr(np.linalg, name)(a)
        for ours, theirs in zip(*map(xg.tree.leaves, (found, expected)), strict=True):
            assert_equal(ours, theirs)


@pytest.mark.parametrize("f", [la.inv, la.cholesky])
def test_an_empty_batch_has_nothing_to_refuse(device, maybe_jit, f):
    assert_equal(maybe_jit(xg.vmap(f))(on(device, np.zeros((0, 2, 2)))), np.zeros((0, 2, 2)))


def test_operands_on_two_devices_are_refused(other_device):
    here, there = np.eye(3), on(other_device, np.eye(3))
    for f in (la.solve, la.solve_triangular, la.cross, lambda a, b: la.pinv(a, rtol=b[0, 0])):
        with pytest.raises(xg.DeviceMismatchError):
            f(here, there)


def test_scipy_loads_only_when_it_is_needed():
    code = "import sys, xpgrad; xpgrad.xp.linalg.svd([[1.0]]); sys.exit('scipy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_check_judges_the_hessian_of_a_square_at_the_origin():
    origin, options = np.zeros(2), {"order": 2, "devices": ["cpu"]}
    assert xg.check(lambda x: xp.linalg.vector_norm(x) ** 2, origin, **options).ok
    assert not xg.check(lambda x: xp.where(x == 0, 0, x * x), origin, **options).ok


# Failures that are reported


@pytest.mark.parametrize(
    "f",
    [la.cholesky_ex, la.inv_ex, lambda a: la.solve_ex(a, a[0])],
    ids=["cholesky", "inv", "solve"],
)
def test_a_failed_element_spoils_no_other_and_no_gradient(device, maybe_jit, f):
    good = with_spectrum(1, 2)
    stack = on(device, [good, np.ones((2, 2)), [[np.nan, 0], [0, 1]], 2 * good])

    def loss(shift, stack):
        results, info = xg.vmap(lambda a: f(a + shift))(stack)
        each = xp.sum(xp.reshape(results, (len(stack), -1)) ** 2, axis=1)
        return xp.sum(xp.where(info == 0, each, 0))

    shift = on(device, np.zeros((2, 2)))
    for transform in xg.grad, xg.jacfwd:
        assert_close(
            maybe_jit(transform(loss))(shift, stack), xg.grad(loss)(shift, stack[::3, ...])
        )
    assert_close(xg.hessian(loss)(shift, stack[:2, ...]), xg.hessian(loss)(shift, stack[:1, ...]))
    used = xg.to_numpy(maybe_jit(xg.grad(lambda a: xp.sum(xg.vmap(f)(a).result)))(stack))
    assert np.isfinite(used[::3]).all()
    assert all_nan(used[1:3, :, 0])
