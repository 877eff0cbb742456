"""Linear algebra by LAPACK, called from generated code."""

import ctypes

import numpy as np
import pytest
from helpers import assert_close, random
from llvmlite import binding as llvm
from numpy.linalg import LinAlgError

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad_numpy.codegen.lapack import calls

la = xp.linalg
SIZE = 19


def drawn(dtype, *shape, seed=0):
    imaginary = 1j * random(*shape, seed=seed + 100) if np.dtype(dtype).kind == "c" else 0
    return (random(*shape, seed=seed) + imaginary).astype(dtype)


def assert_as_eagerly(f, *args, rtol=1e-9, atol=0):
    compiled = xg.jit(f)
    found, expected = (xg.tree.leaves(xg.to_numpy(g(*args))) for g in (compiled, f))
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol, atol, strict=True)
    assert "host call" not in compiled.explain(*args)


@pytest.mark.parametrize(("dtype", "spread"), [("float64", 100), ("complex64", 0.5)])
def test_solvers_keep_their_digits_in_any_units(dtype, spread):
    def solvers(a, definite, b):
        x, pullback = xg.vjp(lambda b: la.solve(a, b), b)
        factor = la.cholesky(definite)
        triangular = la.solve_triangular(factor, b, lower=True, trans="C")
        return x, pullback(1 / x), factor, triangular, la.det(a), la.slogdet(a)

    a, b = drawn(dtype, 2, SIZE, SIZE), drawn(dtype, 2, SIZE, 3, seed=1)
    definite = a @ a.conj().mT + np.eye(SIZE, dtype=dtype)
    rows = (10 ** (spread * np.linspace(-1, 1, SIZE)[:, None])).astype(dtype)
    args = a * rows * rows[::-1].mT, definite * rows * rows.mT, b * rows
    assert_as_eagerly(solvers, *args, rtol=1e-9 if dtype == "float64" else 1e-3)


def test_the_backward_pass_of_solve_uses_the_same_factors():
    slope = xg.jit(xg.grad(lambda a, b: xp.sum(la.solve(a, b))))
    assert slope.explain(random(SIZE, SIZE), random(SIZE)).count("dgetrf") == 1


def test_the_gradient_of_det_at_any_rank():
    dtype = "complex128"
    slope = xg.jit(xg.grad(lambda a: xp.real(la.det(a))))
    for rank in SIZE, SIZE - 1, SIZE - 2, 0:
        a = drawn(dtype, SIZE, rank) @ drawn(dtype, rank, SIZE, seed=1) / SIZE
        assert_close(slope(a) * 1e6, xg.grad(lambda a: xp.real(la.det(a)))(a) * 1e6, 1e-9)
    assert_close(slope(np.eye(SIZE, k=1, dtype=dtype)), np.eye(SIZE, k=1 - SIZE))
    assert "host call" not in slope.explain(a)


def test_a_failure_is_that_of_one_matrix():
    stack = np.stack([2 * np.eye(SIZE), np.ones((SIZE, SIZE)), np.full((SIZE, SIZE), np.inf)])
    assert_as_eagerly(lambda a: (la.inv_ex(a), la.cholesky_ex(a), la.det(a), la.slogdet(a)), stack)
    for f in la.inv, la.cholesky:
        with pytest.raises(LinAlgError, match=r"test_lapack\.py"):
            xg.jit(f)(stack)


@pytest.mark.parametrize(("dtype", "shape"), [("float64", (2, 90, 40)), ("complex128", (70, 65))])
def test_factorisations_with_several_blocks(dtype, shape):
    def factorisations(a):
        square = a[..., : a.shape[-1], :]
        values = la.svdvals(a), la.eigvalsh(square)
        return la.qr(a), la.svd(a, full_matrices=False), la.eigh(square), la.eig(square), values

    assert_as_eagerly(factorisations, drawn(dtype, *shape), atol=1e-9)


def test_a_call_within_a_loop_reads_the_slice_of_its_step():
    def chain(stack, x):
        return xg.scan(lambda x, a: (la.solve_triangular(a, x), la.slogdet(a)[1]), x, stack)

    assert_as_eagerly(chain, random(3, SIZE, SIZE) + 5 * np.eye(SIZE), random(SIZE))


def test_an_iteration_that_gives_up_raises_and_changes_no_cell(monkeypatch):
    @ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_int32)] * 11)
    def giving_up(*arguments):
        arguments[-1][0] = 1

    llvm.add_symbol("giving_up", ctypes.cast(giving_up, ctypes.c_void_p).value)
    monkeypatch.setattr(calls, "symbol", lambda routine: "giving_up")
    total = nn.State(np.ones(3))

    @xg.jit
    def step(a):
        total.value = total + la.eigvalsh(a)

    with pytest.raises(LinAlgError, match="converge"):
        step(np.eye(3))
    assert_close(total.value, np.ones(3))
