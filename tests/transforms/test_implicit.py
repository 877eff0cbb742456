"""`custom_root` and `custom_linear_solve` agree with differentiating a closed form."""

import itertools
from functools import partial

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from helpers import assert_close, is_native, on, random

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.transforms.implicit.solvers import MOST_DENSE

LinAlgError = np.linalg.LinAlgError
LARGE = MOST_DENSE + 88


def known(x):
    """A solver that gives the right answer, with no derivative of its own."""
    return lambda f, guess: xg.stop_gradient(x)


def bisect(f, _):
    """Its own derivative is zero."""

    def halve(ends):
        middle = (ends[0] + ends[1]) / 2
        is_below = f(middle) < 0
        return xp.where(is_below, middle, ends[0]), xp.where(is_below, ends[1], middle)

    return xg.while_loop(lambda ends: ends[1] - ends[0] > 1e-14, halve, (0.0, 8.0))[0]


def cube_root(a, tangent_solve=None):
    return xg.custom_root(lambda x: x**3 - a, a, bisect, tangent_solve)


def richardson(matvec, b):
    """For a matrix near the identity."""

    def is_rough(x):
        return xp.max(xp.abs(b - matvec(x))) > 1e-14 * xp.max(xp.abs(b))

    return xg.while_loop(is_rough, lambda x: x + b - matvec(x), b)


def near_identity(n, dtype=np.float64):
    noise = random(n, n) + (1j * random(n, n, seed=1) if dtype is complex else 0)
    return np.eye(n) + 0.05 * noise / n**0.5


def on_host(a, b):
    return xg.callback(np.linalg.solve, b, a, b)


def both_modes(f, *args):
    """The result, a tangent and the cotangents, for fixed seeds."""

    def seeded(tree):
        return xg.tree.map(lambda x: xp.cos(3 * xg.stop_gradient(x) + 1), tree)

    out, pullback = xg.vjp(f, *args)
    return out, xg.jvp(f, args, seeded(args))[1], pullback(seeded(out))


def assert_alike(f, reference, *args, tolerance=1e-10, wrap=lambda f: f):
    found = wrap(lambda *xs: both_modes(f, *xs))(*args)
    expected = both_modes(reference, *args)
    for x, y in zip(xg.tree.leaves(found), xg.tree.leaves(expected), strict=True):
        assert_close(x, y, tolerance)


def test_a_root_has_the_derivative_of_its_equation(device, maybe_jit):
    value, slope = maybe_jit(xg.value_and_grad(cube_root))(on(device, 8.0))
    assert is_native(slope, device)
    assert_close([float(value), float(slope)], [2, 1 / 12])


@pytest.mark.parametrize("tangent_solve", [None, lambda g, y: y / g(1.0)])
def test_every_mix_of_modes_up_to_the_third_order(tangent_solve):
    def forward(f):
        return lambda a: xg.jvp(f, (a,), (1.0,))[1]

    for first, second, third in itertools.product([xg.grad, forward], repeat=3):
        found = first(second(third(lambda a: cube_root(a, tangent_solve))))(8.0)
        assert_close(found, 10 / 27 * 8 ** (-8 / 3))


def test_vmap_in_either_order(device, maybe_jit):
    def both(a):
        total = xg.grad(lambda a: xp.sum(xg.vmap(cube_root)(a)))
        return xg.vmap(xg.grad(cube_root))(a), total(a)

    for slopes in maybe_jit(both)(on(device, [1.0, 8.0, 27.0])):
        assert_close(slopes, [1 / 3, 1 / 12, 1 / 27])


def test_vmap_of_the_guess_alone_and_of_nothing():
    def roots(a, guesses):
        def one(guess):
            return xg.custom_root(lambda x: x * x - a, guess, lambda f, x: xp.sign(x) * a**0.5)

        return xg.vmap(one)(guesses)

    assert_close(xg.jacrev(roots)(4.0, np.array([-1.0, 5.0])), [-0.25, 0.25])
    assert_close(xg.grad(lambda a: xp.sum(roots(a, np.zeros(0))))(4.0), 0.0)


def test_it_differentiates_by_all_that_it_closes_over(device, maybe_jit):
    weight, array = nn.Param(on(device, 2.0)), on(device, 1.0)

    def root(weight_by_name, number, traced):
        return xg.custom_root(lambda x: x - weight * number * traced - array, traced, bisect)

    gradient = maybe_jit(xg.grad(root, argnums=(0, 1, 2)))
    for number in (0.5, 0.25):
        found = gradient(weight, number, on(device, 3.0))
        assert_close([float(x) for x in found], [3 * number, 6, 2 * number])


def test_what_only_the_solver_uses_has_no_derivative():
    def root(a, guess):
        return xg.custom_root(lambda x: x - 2, guess, lambda f, x: x * a)

    assert_alike(root, lambda a, x: xg.stop_gradient(a * x), np.array(2.0), np.array(1.0))


def test_a_tree_of_mixed_dtypes_and_an_empty_leaf(device, maybe_jit):
    def closed_form(a, z):
        return {"u": xp.sqrt(a), "rest": (z / xp.sqrt(a[0]), a[:0])}

    def root(a, z):
        def f(x):
            return {"u": x["u"] ** 2 - a, "rest": (x["rest"][0] * x["u"][0] - z, x["rest"][1])}

        return xg.custom_root(f, closed_form(a, z), lambda f, x: x)

    args = on(device, [2.0, 3.0]), on(device, [[1 + 2j, 3j]])
    assert_alike(root, closed_form, *args, wrap=maybe_jit)


@pytest.mark.parametrize("n", [2, LARGE])
def test_an_equation_that_is_not_holomorphic(n):
    def closed_form(c):
        return xp.real(c) / 3 + 1j * xp.imag(c)

    def root(c):
        return xg.custom_root(lambda z: 2 * z + xp.conj(z) - c, c, known(closed_form(c)))

    assert_alike(root, closed_form, random(n) + 1j * random(n, seed=1))


def test_the_unknowns_may_be_a_model():
    def fitted(target):
        def loss(model):
            return xp.sum((model.weight - target) ** 2) + xp.sum((model.bias - 2 * target) ** 2)

        def solve(slope, model):
            return xg.tree.map(lambda p, g: p - g / 2, model, slope(model))

        model = xg.custom_root(xg.grad(loss), start, solve)
        return xp.sum(model.weight) + xp.sum(model.bias)

    start = nn.Linear(2, 1)
    assert_close(xg.grad(fitted)(np.float32(1)), 4.0, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_python_guess_takes_the_dtype_of_the_root(dtype, maybe_jit):
    def root(a):
        return xg.custom_root(lambda x: x * x - a, 1, lambda f, x: xp.sqrt(x - f(x)))

    value, slope = maybe_jit(xg.value_and_grad(root))(np.array(4, dtype))
    assert (value.dtype, slope.dtype, value, slope) == (dtype, dtype, 2, 0.25)


def test_solvers_on_the_host(device, maybe_jit):
    def root(a):
        return xg.custom_root(lambda x: x**3 - a, a, lambda f, x: xg.callback(np.cbrt, x, a))

    assert_close(maybe_jit(xg.grad(xg.grad(root)))(on(device, 8.0)), -1 / 144)


def test_eagerly_the_solver_of_a_root_is_plain_python():
    def root(a):
        def solve(f, x):
            return scipy.optimize.brentq(lambda x: float(f(x)), 0, 10 * float(x), xtol=1e-15)

        return xg.custom_root(lambda x: x**3 - a, 1.0, solve)

    assert_close(xg.grad(root)(8.0), 1 / 12)


def test_nested_and_inside_loops_and_branches():
    def ninth_root(a):
        return xg.custom_root(lambda x: x**3 - cube_root(a), a, lambda f, x: x ** (1 / 9))

    def looped(root, a):
        x = xg.while_loop(lambda x: x > 1.1, lambda x: root(x * a), a * 100)
        return xg.scan(lambda x, c: (xg.cond(c > 0, root, xp.sin, x), None), x, np.arange(2))[0]

    expected = partial(looped, lambda x: x ** (1 / 9))
    assert_alike(partial(looped, ninth_root), expected, np.array(1.5), wrap=xg.jit)


TANGENT_SOLVERS = {
    "direct": lambda a: lambda g, y: xp.linalg.solve(xg.vmap(g)(xp.eye(3, dtype=y.dtype)).T, y),
    "iterative": lambda a: richardson,
    "ignoring-g": lambda a: lambda g, y: xp.linalg.solve(a, y),
    "ignoring-g-on-the-host": lambda a: lambda g, y: on_host(a, y),
    "custom": lambda a: lambda g, y: xg.custom_linear_solve(g, y, richardson),
}


@pytest.mark.parametrize("kind", TANGENT_SOLVERS)
@pytest.mark.parametrize("dtype", [float, complex])
def test_reverse_mode_is_right_for_any_tangent_solve(kind, dtype):
    def root(a, b):
        solve = known(xp.linalg.solve(a, b))
        return xg.custom_root(lambda x: a @ x - b, b, solve, TANGENT_SOLVERS[kind](a))

    assert_alike(root, xp.linalg.solve, near_identity(3, dtype), random(3).astype(dtype))


LINEAR_SOLVERS = {
    "both": lambda a: (richardson, richardson),
    "on-the-host": lambda a: (lambda _, b: on_host(a, b), lambda _, b: on_host(a.T, b)),
    "iterative-alone": lambda a: (richardson,),
    "on-the-host-alone": lambda a: (lambda _, b: on_host(a, b),),
    "direct-alone": lambda a: (lambda _, b: xp.linalg.solve(a, b),),
}


def linear_solve(kind):
    return lambda a, b: xg.custom_linear_solve(lambda x: a @ x, b, *LINEAR_SOLVERS[kind](a))


@pytest.mark.parametrize("kind", LINEAR_SOLVERS)
@pytest.mark.parametrize("dtype", [float, complex])
def test_linear_solves_to_the_second_order(kind, dtype):
    def derivatives(solve):
        return lambda a, b: both_modes(solve, a, b)

    args = near_identity(3, dtype), random(3).astype(dtype)
    assert_alike(derivatives(linear_solve(kind)), derivatives(xp.linalg.solve), *args)


@pytest.mark.parametrize(("in_axes", "wrap"), [((0, None), lambda f: f), ((None, 0), xg.jit)])
def test_mapped_linear_solves(device, in_axes, wrap):
    args = near_identity(3), random(3)
    args = [on(device, x if axis is None else [x, 0.9 * x]) for x, axis in zip(args, in_axes)]
    mapped = (xg.vmap(f, in_axes) for f in (linear_solve("both"), xp.linalg.solve))
    assert_alike(*mapped, *args, wrap=wrap)


@pytest.mark.parametrize("mirror", [xp.positive, xp.conj])
@pytest.mark.parametrize("dtype", [float, complex])
def test_symmetric_and_hermitian_matrices(mirror, dtype):
    def solve(a, b):
        a = a + mirror(a.T)
        return xg.custom_linear_solve(
            lambda x: a @ x, b, lambda _, b: on_host(a, b), symmetric=True
        )

    args = near_identity(3, dtype), random(3).astype(dtype)
    assert_alike(solve, lambda a, b: xp.linalg.solve(a + mirror(a.T), b), *args)


def test_an_opaque_symmetric_matrix_has_derivatives_by_the_right_side():
    def solve(b):
        return xg.custom_linear_solve(
            lambda x: xg.callback(lambda x: 1.25 * x, x, x), b, richardson, symmetric=True
        )

    assert_alike(solve, lambda b: b / 1.25, random(3))


def test_a_direct_solver_is_transposed_where_gmres_would_fail():
    def solve(b):
        return xg.custom_linear_solve(lambda x: xp.roll(x, 1), b, lambda _, b: xp.roll(b, -1))

    assert_close(xg.grad(lambda b: solve(b)[0])(random(LARGE)), np.eye(LARGE)[1])


def test_a_custom_rule_may_solve_for_its_tangent():
    a = near_identity(3)
    f = xg.custom_jvp(lambda b: on_host(a, b))
    f.defjvp(lambda bs, ts: (f(*bs), linear_solve("both")(xp.asarray(a), *ts)))
    assert_alike(f, lambda b: xp.linalg.solve(a, b), random(3))


def diffusion(source, drift=0.0, scale=1.0):
    """Steady convection and diffusion in one dimension, by a solver with no derivative."""

    def f(u):
        padded = xp.concat([u[:1] * 0, u, u[:1] * 0])
        return scale * (2 * u - (1 + drift) * padded[:-2] - (1 - drift) * padded[2:] - source)

    def solve(b):
        bands = np.repeat([[drift - 1], [2], [-1 - drift]], len(b), axis=1)
        return scipy.linalg.solve_banded((1, 1), bands, b).astype(b.dtype)

    return xg.custom_root(f, source, lambda f, u: xg.callback(solve, u, source))


@pytest.mark.parametrize(("drift", "scale"), [(0.0, 1e-200), (0.01, 1e200)])
def test_gmres_solves_an_ill_conditioned_system_at_any_scale(drift, scale):
    weights = random(LARGE)
    found = xg.jit(xg.grad(lambda s: xp.sum(diffusion(s, drift, scale) * weights)))(weights)
    expected = diffusion(weights, -drift)
    assert np.max(np.abs(found - expected)) < 1e-9 * np.max(np.abs(expected))


def coupled(c):
    """The root is `c` itself, which the equation hides."""

    def mix(x):
        return xp.sinh(x) + 0.3 * xp.roll(x, 1)

    return xg.custom_root(lambda x: mix(x) - mix(c), c, lambda f, x: x)


@pytest.mark.parametrize(("mode", "tolerance"), [("bfloat16", 0.03), ("float16", 0.004)])
def test_gmres_asks_no_more_digits_than_mixed_precision_has(mode, tolerance):
    size = MOST_DENSE + 8
    w = np.float32(np.random.default_rng(0).normal(size=(size, size)) / 100)

    def loss(b, mode):
        def iterate(f, x):
            return xg.fori_loop(0, 20, lambda i, x: x - f(x), x)

        with xg.precision(mode):
            return xp.sum(xg.custom_root(lambda x: x - xp.tanh(w @ x + b), b, iterate))

    found, expected = (xg.grad(loss)(np.ones(size, np.float32), x) for x in (mode, "float32"))
    np.testing.assert_allclose(found, expected, atol=tolerance)


def test_gmres_in_both_modes(device):
    assert_alike(coupled, xp.positive, on(device, 0.3 * random(LARGE)), tolerance=1e-13)


@pytest.mark.parametrize("n", [3, 5000])
def test_the_default_solvers_compile_with_no_host_call(compiled_device, n):
    c = on(compiled_device, random(n))
    slope = xg.jit(xg.grad(lambda c: xp.sum(xp.sin(coupled(c)))))
    assert_close(slope(c), xp.cos(c))
    assert "host call" not in str(slope.explain(c))


def test_gmres_mapped_and_at_the_second_order():
    def slopes(f):
        return xg.vmap(xg.grad(lambda c: xp.sum(f(c) ** 3)))

    c = np.stack([0.1 * random(LARGE), np.zeros(LARGE)])
    assert_close(xg.grad(lambda c: xp.sum(slopes(coupled)(c)))(c), 6 * c)


@pytest.mark.parametrize("n", [1, 3, LARGE])
def test_a_singular_jacobian_raises_and_changes_no_cell(n, maybe_jit):
    calls = nn.State(0)

    def total(c):
        calls[...] += 1
        return xp.sum(xg.custom_root(lambda x: x - xp.mean(x) - c, c, known(c)))

    with pytest.raises(LinAlgError, match=r"derivative of custom_root.*singular"):
        maybe_jit(xg.grad(total))(np.zeros(n))
    assert int(calls) == 0


@pytest.mark.parametrize("n", [1, 3, LARGE])
def test_nan_gives_nan(n):
    c = np.where(np.arange(n) == 0, np.nan, 1.0)
    assert np.isnan(xg.grad(lambda c: xp.sum(coupled(c)))(c)).all()


@pytest.mark.parametrize("linear", [False, True])
def test_a_solver_writes_cells_and_draws_keys_once(linear, maybe_jit):
    calls, noise = nn.State(0), nn.State(0.0)

    def halve(a):
        def solve(f, x):
            calls[...] += 1
            noise[...] = xg.random.uniform(xg.random.next_key(), dtype=xp.float64)
            return x / 2

        if linear:
            return xg.custom_linear_solve(lambda x: 2 * x, a, solve, symmetric=True)
        return xg.custom_root(lambda x: 2 * x - a, a, solve)

    step = maybe_jit(xg.grad(halve))
    draws = [(assert_close(step(np.array(3.0)), 0.5), float(noise))[1] for _ in range(2)]
    xg.seed(0)
    expected = [float(xg.random.uniform(xg.random.next_key(), dtype=xp.float64)) for _ in draws]
    assert (int(calls), draws) == (2, expected)


def test_a_warm_start_drops_no_derivative_but_reading_it_does(maybe_jit):
    last = nn.State(1.0)

    def root(a):
        def solve(f, x):
            last[...] = xg.fori_loop(0, 9, lambda i, x: x - f(x) / (2 * x), x)
            return last[...]

        return xg.custom_root(lambda x: x * x - a, last[...], solve)

    assert_close(maybe_jit(xg.grad(lambda a: root(root(a))))(np.array(16.0)), 1 / 32)
    with pytest.raises(xg.TraceError, match="dropped the derivative"):
        maybe_jit(xg.grad(lambda a: root(a) + last))(np.array(16.0))


def test_the_equation_is_what_it_was_at_the_call():
    factor, cell = [2.0], nn.State(3.0)

    def root(a):
        x = xg.custom_root(lambda x: factor[0] * cell * x - a, a, lambda f, x: x / 6)
        factor[0], cell[...] = 5.0, 7.0
        return x

    assert_close(xg.grad(root)(1.0), 1 / 6)


def test_an_equation_must_be_the_same_whenever_it_runs(maybe_jit):
    cell, counter = nn.State(0.0), itertools.count()

    def writing(x):
        cell[...] += 1
        return x

    for f, problem in [
        (writing, "writes to a cell"),
        (lambda x: x + xg.random.normal(xg.random.next_key()), "draws random keys"),
        (lambda x: x * next(counter), "custom_"),
    ]:
        for solve in (xg.custom_root, xg.custom_linear_solve):
            with pytest.raises(xg.TraceError, match=problem):
                maybe_jit(lambda x: solve(f, x, lambda f, x: x))(np.array(1.0))  # noqa: B023
    assert float(cell) == 0


@pytest.mark.parametrize("solve", [xg.custom_root, xg.custom_linear_solve])
@pytest.mark.parametrize(
    ("f", "x", "solver", "error", "problem"),
    [
        (xp.sum, np.ones(2), known(np.ones(2)), ValueError, r"(f|matvec) has the shape \(\), not"),
        (xp.sin, np.ones(2), known(np.ones(3)), ValueError, r"solve has the shape \(3,\), not"),
        (xp.sin, np.ones(2), known(np.ones(2, "f4")), TypeError, "solve has the dtype float32"),
        (xp.sin, np.ones(2), lambda f, x: (x, 0), ValueError, "structure of the result of solve"),
        (xp.sin, np.ones(2), lambda f, x: None, ValueError, "solve is None"),
        (xp.sin, np.arange(2), known(1.0), TypeError, "must be floating, got int64"),
        (xp.sin, None, known(1.0), TypeError, "must be an array"),
        (xp.sin, 1.0, None, TypeError, "takes a function"),
    ],
)
def test_mistakes_are_named(solve, f, x, solver, error, problem):
    with pytest.raises(error, match=problem):
        solve(f, x, solver)


def test_check_passes_a_root_and_fails_a_wrong_equation():
    def root(a, power):
        return xg.custom_root(lambda x: x**power - a, a, lambda f, x: xp.sqrt(a))

    a = np.array([2.0, 3.0], np.float32)
    assert xg.check(lambda a: root(a, 2), a)
    assert not xg.check(lambda a: root(a, 3), a)
