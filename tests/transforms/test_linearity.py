"""A custom rule serves the other mode if it is linear in its derivatives, and only then."""

import numpy as np
import pytest
from helpers import assert_close, random

import xpgrad as xg
from xpgrad import nn, xp

A = random(4, 4) @ random(4, 4).T + np.eye(4)


def tangent_of(f):
    return lambda t: xg.jvp(f, (A,), (t,))[1]


LINEAR = {
    "solve": lambda t: xp.linalg.solve(A, t),
    "solve by lane": xg.vmap(lambda t: xp.linalg.solve(A, t)),
    "solve by step": lambda t: xg.scan(lambda c, y: (xp.linalg.solve(A, c + y), c), t[0], t)[1],
    "solve_triangular": lambda t: xp.linalg.solve_triangular(A, t),
    "fft": lambda t: xp.fft.ifftn(t, s=(5, 3), axes=(0, 1)).imag,
    "rfft": lambda t: xp.fft.irfft(2 * xp.fft.rfft(t)),
    "avg_pool": lambda t: nn.avg_pool1d(t[None], 2),
    "cholesky's": tangent_of(xp.linalg.cholesky),
    "det's": tangent_of(xp.linalg.det),
    "det's second": tangent_of(xg.grad(xp.linalg.det)),
    "eigh's": tangent_of(lambda a: xp.linalg.eigh(a)[1]),
    "pinv's": tangent_of(xp.linalg.pinv),
}

NOT_LINEAR = {
    "square": lambda t: t * t,
    "shift": lambda t: t + 1,
    "reciprocal": lambda t: 1 / t,
    "checkpointed sine": xg.checkpoint(xp.sin),
    "mask": lambda t: xp.where(t > 0, t, 0),
    "stop_gradient": xg.stop_gradient,
    "cumulative_prod": lambda t: xp.cumulative_prod(t, axis=0),
    "solve": lambda t: xp.linalg.solve(t, A),
    "max_pool": lambda t: nn.max_pool1d(t[None], 2),
}


def as_its_own_rule(f):
    custom = xg.custom_jvp(f)
    custom.defjvp(lambda xs, ts: (f(*xs), f(*ts)))
    return custom


def gradient(f):
    return xg.grad(lambda x: xp.sum(xp.sin(f(x))))


@pytest.mark.parametrize("f", LINEAR.values(), ids=LINEAR)
def test_a_linear_rule_is_transposed(f):
    x = random(4, 4, seed=1)
    assert_close(gradient(as_its_own_rule(f))(x), gradient(f)(x), 1e-9)


@pytest.mark.parametrize("f", NOT_LINEAR.values(), ids=NOT_LINEAR)
def test_any_other_is_refused(f):
    with pytest.raises(xg.TraceError, match="not linear"):
        gradient(as_its_own_rule(f))(A)


@pytest.mark.parametrize("jacobian", [xg.jacfwd, xg.jacrev])
@pytest.mark.parametrize("mode", ["jvp", "vjp"])
def test_an_implicit_function_is_differentiated_by_a_solve(mode, jacobian, device, maybe_jit):
    def root(b):  # Of a @ x == b, by a way that has no derivative.
        return xg.callback(lambda b: np.linalg.solve(a, b), b, b)

    a = random(2, 2)
    matrix = xg.to_device(a, device)
    if mode == "jvp":
        f = xg.custom_jvp(root)
        f.defjvp(lambda bs, ts: (f(*bs), xp.linalg.solve(matrix, ts[0])))
    else:
        f = xg.custom_vjp(root)
        f.defvjp(lambda b: (f(b), None), lambda _, g: (xp.linalg.solve(matrix.T, g),))
    assert_close(maybe_jit(jacobian(f))(matrix[0, :]), np.linalg.inv(a), 1e-10)
