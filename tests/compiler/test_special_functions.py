"""The special functions in compiled code, beside the libraries' own. Accuracy has its sweeps."""

import math
from functools import partial

import numpy as np
import pytest
import scipy.special
from helpers import on

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.xp import special

SIZES = [0, 1e-300, 1e-20, 0.1, 0.5, 0.9, 1, 1.5, 2, 7.3, 10, 19.5, 23.7, 171.25, 713, 1e20, np.inf]
REALS = [*SIZES, *(-x for x in SIZES), 5e-324, 1e308, np.nan]
SHAPES = [0, 1e-8, 0.3, 1, 2.5, 39, 41, 3000, np.inf, -1, np.nan]
CHANCES = [0, 1e-200, 1e-9, 0.3, 0.5, 0.9, 1 - 1e-12, 1, 1.5, -0.1, np.nan]

#: Functions with the same operands, and the numbers that each operand takes.
FAMILIES = {
    "error": ([special.erfcx, special.erfinv, special.ndtri, special.log_ndtr], [REALS]),
    "gamma": ([special.gamma, special.gammaln, special.gammasgn, special.rgamma], [REALS]),
    "zeta": ([special.digamma, *(partial(special.polygamma, n) for n in (1, 2, 7))], [REALS]),
    "any order": ([special.polygamma], [[0, 1, 2, 25, -1, 0.5], REALS]),
    "bessel": ([special.i0, special.i1, special.i0e, special.i1e], [REALS]),
    "beta": ([special.betaln], [REALS, REALS]),
    "incomplete gamma": ([special.gammainc, special.gammaincc], [SHAPES, SHAPES]),
    "quantiles": ([special.gammainccinv, special.stdtrit], [SHAPES[2:], CHANCES]),
    "incomplete beta": ([special.betainc, special.betaincc], [SHAPES, SHAPES, CHANCES]),
    "beta quantiles": ([special.betaincinv], [SHAPES[2:], SHAPES[2:], CHANCES]),
    "student": ([special.stdtr], [SHAPES, REALS]),
}


def grid(*axes):
    return [x.ravel().astype(float) for x in np.meshgrid(*axes)]


def compiled(f, *args):
    """The results of `f` on the host, once it is certain that generated code made them."""
    f = xg.jit(f)
    assert "host call" not in str(f.explain(*args))
    return xg.to_device(f(*args), "cpu")


def assert_near(actual, expected, relative=1e-11):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), relative, atol=1e-305)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_region_and_edge(family, generating_device):
    functions, axes = FAMILIES[family]
    args = grid(*axes)
    found = compiled(
        lambda *xs: [f(*xs) for f in functions], *xg.to_device(args, generating_device)
    )
    for f, values in zip(functions, found):
        assert_near(values, f(*args))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nextafter(dtype, generating_device):
    limits = np.finfo(dtype)
    sizes = [0.0, limits.smallest_subnormal, limits.tiny, 1, limits.max, np.inf]
    x, goal = (x.astype(dtype) for x in grid(*[[*sizes, *(-x for x in sizes), np.nan]] * 2))
    found = np.asarray(compiled(xp.nextafter, *xg.to_device((x, goal), generating_device)))
    with np.errstate(all="ignore"):
        expected = np.nextafter(x, goal)
    assert list(map(repr, found)) == list(map(repr, expected))  # With the sign of zero.


def test_factorials_are_exact(compiled_device):
    found = compiled(special.gamma, on(compiled_device, np.arange(1.0, 24)))
    assert found.tolist() == list(map(math.factorial, range(23)))


def test_inverses_undo_their_functions_at_shapes_of_any_size(compiled_device):
    def round_trips(a, b, p):
        x, y = special.gammaincinv(a, p), special.betaincinv(a, b, p)
        t = special.stdtrit(a, p)
        return special.gammainc(a, x), special.betainc(a, b, y), special.stdtr(a, t)

    args = grid([0.02, 1000, 2e8, 1e11], [3e9, 1e11], [0.2, 0.4999, 0.97])
    for chances in compiled(round_trips, *xg.to_device(args, compiled_device)):
        assert_near(chances, args[2], 1e-9)


def test_huge_shapes(compiled_device):
    a, b, deviations = grid([9e7, 2e8], [2e8, 1e12], np.linspace(-3, 3, 13))
    x = a / (a + b) + deviations * np.sqrt(a * b / (a + b) ** 3)
    found = compiled(special.betainc, *xg.to_device((a, b, x), compiled_device))
    assert_near(found, scipy.special.betainc(a, b, x), 1e-10)


def test_derivatives_stay_in_compiled_code(compiled_device):
    def f(x):
        gammas = special.gammaln(x) + special.betaln(x, 300.0)
        return gammas + special.i0e(x) + special.ndtri(x / 5)

    bend, x = xg.vmap(xg.grad(xg.grad(f))), np.array([0.3, 1.7, 4.5])
    assert_near(compiled(bend, on(compiled_device, x)), bend(x))


def test_a_mapped_loop_with_them_is_one_kernel(generating_device):
    def median(a):
        def step(carry):
            x, _ = carry
            density = xp.exp((a - 1) * xp.log(x) - x - special.gammaln(a))
            change = (special.gammainc(a, x) - 0.5) / density
            return x - change, xp.abs(change / x)

        return xg.while_loop(lambda carry: carry[1] > 1e-9, step, (a - 0.3, xp.ones_like(a)))[0]

    shapes = np.geomspace(0.8, 500, 21)
    f, given = xg.vmap(median), on(generating_device, shapes)
    assert "lanes_while" in str(xg.jit(f).explain(given))
    assert_near(compiled(f, given), scipy.special.gammaincinv(shapes, 0.5))


@pytest.mark.parametrize("shape", [(), (0,), (3, 1, 11)])
def test_shapes_and_narrow_dtypes(shape, compiled_device):
    def f(x, a):
        return special.gammainc(a, x), special.digamma(x)

    x = np.linspace(1, 3, math.prod(shape), dtype=np.float32).reshape(shape)
    args = x, np.array(2, np.float16)
    for found, expected in zip(compiled(f, *xg.to_device(args, compiled_device)), f(*args)):
        assert (found.shape, found.dtype) == (shape, np.float32)
        assert_near(found, expected, 1e-7)


def test_a_truncated_normal_is_drawn_in_compiled_code():
    drawn = np.asarray(compiled(lambda: nn.init.trunc_normal((500,), a=-1.0, b=2.0)))
    assert -1 <= drawn.min() < -0.9
    assert 1.5 < drawn.max() <= 2
