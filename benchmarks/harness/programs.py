"""Numerical programs, each written once for xpgrad and JAX.

A program is a function of a `Library`, a size and its data, which gives one number. To add one,
write it here, and declare its data and sizes in `workloads.py` under the same name.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from harness.workloads import PROGRAMS, Problem, Size

Array: TypeAlias = Any


class Library(NamedTuple):
    """An array namespace, and what the array API standard lacks, called as in JAX."""

    xp: ModuleType
    jit: Callable[..., Any]
    value_and_grad: Callable[..., Any]
    vmap: Callable[..., Any]
    scan: Callable[..., Any]
    while_loop: Callable[..., Any]
    logsumexp: Callable[..., Array]


def compiled(problem: Problem, library: Library) -> Callable[..., Any]:
    """What is timed: a function of the data that gives the value, and most often the gradient."""
    f = partial(globals()[problem.name], library, problem.size)
    return library.jit(library.value_and_grad(f) if PROGRAMS[problem.name].gradient else f)


def lorenz(lib: Library, size: Size, rhos: Array) -> Array:
    """Lorenz's system up to time 1 for each rho, by Bogacki and Shampine's adaptive method."""
    xp, tolerance = lib.xp, size["tolerance"]

    def solve(rho: Array) -> Array:
        def slope(state: Array) -> Array:
            x, y, z = state[0], state[1], state[2]
            return xp.stack([10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z])

        def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            t, h, y = carry
            h = xp.minimum(h, 1 - t)
            k1 = slope(y)
            k2 = slope(y + h / 2 * k1)
            k3 = slope(y + 0.75 * h * k2)
            new = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
            gap = h * (-5 / 72 * k1 + k2 / 12 + k3 / 9 - slope(new) / 8)
            error = xp.sqrt(xp.mean((gap / (tolerance + tolerance * abs(new))) ** 2))
            accepted, growth = error <= 1, xp.clip(0.9 * error ** (-1 / 3), 0.2, 5)
            return xp.where(accepted, t + h, t), h * growth, xp.where(accepted, new, y)

        zero = rho * 0
        start = zero, zero + 0.01, xp.stack([zero + 1, zero, zero])
        return lib.while_loop(lambda carry: carry[0] < 1, attempt, start)[2]

    return xp.mean(lib.vmap(solve)(rhos))


def cg(lib: Library, size: Size, b: Array) -> Array:
    """Conjugate gradients on a screened Poisson equation over a periodic grid."""
    xp = lib.xp

    def operator(u: Array) -> Array:
        return 4.001 * u - sum(xp.roll(u, shift, axis=axis) for shift in (1, -1) for axis in (0, 1))

    def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction, square = carry
        image = operator(direction)
        step = square / xp.sum(direction * image)
        residual = residual - step * image
        new = xp.sum(residual * residual)
        return x + step * direction, residual, residual + new / square * direction, new

    square = xp.sum(b * b)
    goal = size["tolerance"] ** 2 * square
    x, *_ = lib.while_loop(lambda carry: carry[3] > goal, iterate, (0 * b, b, b, square))
    return xp.mean(x**2)


def kalman(lib: Library, size: Size, transition: Array, series: Array) -> Array:
    """The misfit of a Kalman filter that sees the first few of its states, over many series."""
    xp, states, seen = lib.xp, size["states"], size["observed"]

    def misfit(A: Array, observations: Array) -> Array:
        H, identity = xp.eye(seen, states, dtype=A.dtype), xp.eye(states, dtype=A.dtype)

        def update(belief: tuple[Array, Array], y: Array) -> tuple[tuple[Array, Array], Array]:
            mean, P = A @ belief[0], A @ belief[1] @ A.mT + 0.1 * identity
            S, residual = H @ P @ H.mT + 0.5 * identity[:seen, :seen], y - H @ mean
            gain = xp.linalg.solve(S, H @ P).mT
            surprise = xp.sum(residual * xp.linalg.solve(S, residual)) + xp.linalg.slogdet(S)[1]
            return (mean + gain @ residual, P - gain @ H @ P), surprise

        return xp.mean(lib.scan(update, (identity[0] * 0, identity), observations)[1])

    return xp.mean(lib.vmap(misfit, (None, 0))(transition, series))


def hmm(lib: Library, size: Size, logits: tuple[Array, Array], symbols: Array) -> Array:
    """The negative log-likelihood of a hidden Markov model, by the forward algorithm."""
    xp = lib.xp
    transition, emission = (w - lib.logsumexp(w, axis=1, keepdims=True) for w in logits)

    def advance(alpha: Array, symbol: Array) -> tuple[Array, None]:
        moved = lib.logsumexp(alpha[:, :, None] + transition, axis=1)
        return moved + xp.take(emission.mT, symbol, axis=0), None

    start = xp.zeros((size["batch"], size["states"]), dtype=transition.dtype)
    return -xp.mean(lib.logsumexp(lib.scan(advance, start, symbols)[0], axis=1))


def spectral(lib: Library, size: Size, field: Array, squared_wavenumbers: Array) -> Array:
    """The Allen-Cahn equation, with its diffusion taken implicitly in Fourier space."""
    xp = lib.xp

    def advance(u: Array, _: None) -> tuple[Array, None]:
        spectrum = xp.fft.rfftn(u + 0.1 * (u - u**3)) / (1 + 1e-3 * squared_wavenumbers)
        return xp.fft.irfftn(spectrum, s=u.shape, axes=(0, 1)), None

    return xp.mean(lib.scan(advance, field, None, size["length"])[0] ** 2)
