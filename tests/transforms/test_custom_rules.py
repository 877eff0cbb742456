"""custom_jvp, custom_vjp and callback. The rules are wrong on purpose, so that their use shows."""

from functools import partial

import numpy as np
import pytest
import scipy.linalg
from helpers import assert_close, assert_equal, is_native, on, random

import xpgrad as xg
from xpgrad import nn, xp


def with_jvp(f, slope):
    custom = xg.custom_jvp(f)
    custom.defjvp(lambda xs, ts: (custom(*xs), slope(*xs) * ts[0]))
    return custom


def with_vjp(f, slope):
    custom = xg.custom_vjp(f)
    custom.defvjp(lambda x: (custom(x), x), lambda x, g: (slope(x) * g,))
    return custom


@pytest.fixture(params=[with_jvp, with_vjp])
def with_rule(request):
    return request.param


def scanned(f):
    return lambda x: xg.scan(lambda _, x: (None, f(x)), None, x)[1]


WRAPPERS = {
    "alone": lambda f: f,
    "vmap": xg.vmap,
    "scan": scanned,
    "checkpoint": xg.checkpoint,
    "all": lambda f: xg.checkpoint(lambda x: xg.vmap(scanned(xg.checkpoint(f)))(x[None])[0]),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_rule_holds_in_every_mode_and_order(name, with_rule, device, maybe_jit):
    f = WRAPPERS[name](with_rule(xp.sin, lambda x: x**3))

    def total(x):
        return xp.sum(f(x))

    def everything(x):
        return f(x), xg.grad(total)(x), xg.jvp(f, (x,), (x,))[1], xg.hessian(total)(x)

    x = np.array([1.0, 2.0])
    expected = np.sin(x), x**3, x**4, np.diag(3 * x**2)
    for a, b in zip(maybe_jit(everything)(on(device, x)), expected):
        assert is_native(a, device)
        assert_close(a, b)


@pytest.mark.parametrize("name", WRAPPERS)
def test_what_is_closed_over_is_differentiated_as_written(name, with_rule, maybe_jit):
    def f(w, x):
        w = w * 1
        return xp.sum(WRAPPERS[name](with_rule(lambda x: x * w**2, lambda x: x * w))(x))

    w, x = np.array(3.0), np.array([1.0, 2.0])
    for mode in (xg.grad, xg.jacfwd):
        by_w, by_x = maybe_jit(mode(f, (0, 1)))(w, x)
        assert_equal(by_w, 18)
        assert_equal(by_x, [3, 6])


@pytest.mark.parametrize("over", [xg.vmap, scanned])
def test_a_rule_may_close_over_a_lane_or_a_slice(over, with_rule, maybe_jit):
    def f(x, scales):
        return xp.sum(over(lambda s: with_rule(lambda x: x * s, lambda x: s * s)(x))(scales))

    for mode in (xg.grad, xg.jacfwd):
        assert_equal(maybe_jit(mode(f))(np.array(1.0), np.array([2.0, 3.0])), 13)


def test_a_lane_that_only_the_rule_sees_is_refused(with_rule):
    def f(x):
        return xp.sum(xg.vmap(lambda x, s: with_rule(xp.sin, lambda x: s)(x))(x, xp.ones(2)))

    with pytest.raises(xg.TraceError, match="outlived"):
        xg.grad(f)(np.ones(2))


@pytest.mark.parametrize("name", WRAPPERS)
def test_writes_and_draws_happen_once(name, with_rule, maybe_jit):
    calls = nn.State(0)

    def noise(x):
        return xg.random.uniform(xg.random.next_key(), x.shape, x.dtype)

    def noisy(x):
        calls.value += 1
        return x * noise(x)

    if with_rule is with_jvp:
        custom = xg.custom_jvp(noisy)
        custom.defjvp(lambda xs, ts: (lambda y: (y, y / xs[0] * ts[0]))(custom(*xs)))
    else:
        custom = xg.custom_vjp(noisy)
        custom.defvjp(lambda x: (lambda y: (y, y / x))(custom(x)), lambda r, g: (r * g,))

    def outcome(f):
        xg.seed(0)
        calls.value = 0
        g = maybe_jit(xg.grad(lambda x: xp.sum(WRAPPERS[name](f)(x))))
        return [*g(np.ones(2)), *g(np.ones(2)), calls.value]

    assert_close(np.array(outcome(custom)), np.array(outcome(noisy)))


def test_trees_keywords_and_arguments_without_derivatives(device, maybe_jit):
    @partial(xg.custom_jvp, nondiff_argnums=(0,))
    def f(function, pair, n=2):
        return {"y": function(pair[0]) * n, "i": pair[1]}

    @f.defjvp
    def _(function, primals, tangents):
        assert tangents[0][1] is tangents[1] is None
        return f(function, *primals), {"y": tangents[0][0] * primals[1], "i": None}

    g = maybe_jit(xg.grad(lambda x, i: f(xp.sin, (x, i))["y"] + f(xp.cos, (x, i), n=5)["y"]))
    assert_equal(g(on(device, 1.0), on(device, 1)), 7)


@partial(xg.custom_vjp, nondiff_argnums=(0,))
def clip_gradient(limit, x):
    return x


clip_gradient.defvjp(lambda limit, x: (x, None), lambda limit, _, g: (xp.minimum(g, limit),))


def test_an_argument_without_a_derivative_may_be_traced(device, maybe_jit):
    def f(x, limits):
        return xp.sum(5 * xg.vmap(clip_gradient, (0, None))(limits, x))

    assert_equal(maybe_jit(xg.grad(f))(on(device, 1.0), on(device, [2.0, 9.0])), 7)


def test_a_rule_that_clips_is_not_transposed():
    with pytest.raises(xg.TraceError, match=r"not linear.*minimum"):
        xg.jvp(partial(clip_gradient, 1.0), (2.0,), (1.0,))


def test_a_model_can_be_an_argument(maybe_jit):
    f = xg.custom_vjp(lambda model, x: model(x)[0])
    f.defvjp(lambda m, x: (f(m, x), m), lambda m, g: (xg.tree.map(lambda p: p * g, m), None))
    model = nn.Linear(2, 1)
    grads = maybe_jit(xg.grad(f))(model, np.ones(2, np.float32))
    assert_equal(grads.weight.value, model.weight.value)


def test_eagerly_it_may_branch_and_leave_for_numpy(with_rule):
    f = with_rule(lambda x: np.cbrt(np.asarray(x)), lambda x: 2.0 if x > 0 else 3.0)
    assert xg.value_and_grad(f)(np.array(8.0)) == (2, 2)
    assert xg.value_and_grad(f)(np.array(-8.0)) == (-2, 3)


@pytest.mark.parametrize("name", WRAPPERS)
def test_check_judges_the_rule_and_names_its_function(name, with_rule):
    def wave(x):
        return xp.sin(x) * np.float32(2)

    def report(slope):
        return xg.check(WRAPPERS[name](with_rule(wave, slope)), np.float32([1, 2]))

    assert report(lambda x: 2 * xp.cos(x)).ok
    wrong = report(xp.cos)
    assert (wrong.ok, wrong.culprit.op, wrong.culprit.phase) == (False, "wave", "backward")


def test_complex_rules_transpose_with_a_conjugate():
    z = np.array(1 + 2j)
    assert xg.vjp(with_jvp(xp.sin, lambda z: z), z)[1](np.array(1j)) == (1j * z.conj(),)
    assert xg.jvp(with_vjp(xp.sin, xp.conj), (z,), (np.array(1j),))[1] == 1j * z


@pytest.mark.parametrize(
    ("fwd", "bwd", "error", "message"),
    [
        (lambda x: x, lambda r, g: (g,), TypeError, "result, residuals"),
        (lambda x: (x[None], x), lambda r, g: (g,), ValueError, "shape"),
        (lambda x: (x, x), lambda r, g: g, TypeError, "tuple of length 1"),
        (lambda x: (x, x), lambda r, g: (g[None],), ValueError, "shape"),
        (lambda x: (x, x), lambda r, g: (g.astype(xp.float32),), TypeError, "dtype"),
        (None, None, xg.TraceError, "defvjp"),
    ],
)
def test_mistakes_are_explained(fwd, bwd, error, message):
    f = xg.custom_vjp(lambda x: x)
    if fwd:
        f.defvjp(fwd, bwd)
    with pytest.raises(error, match=message):
        xg.grad(f)(np.ones(()))


# callback


@xg.custom_vjp
def expm(a):
    return xg.callback(scipy.linalg.expm, a, a)


expm.defvjp(
    lambda a: (expm(a), a),
    lambda a, g: (xg.callback(lambda a, g: scipy.linalg.expm_frechet(a.T, g)[1], a, a, g),),
)


@pytest.mark.parametrize("over", [xg.vmap, scanned])
def test_a_rule_makes_a_callback_differentiable(over, device, maybe_jit):
    a, weights, step = random(3, 2, 2), random(3, 2, 2, seed=1), 1e-6 * random(3, 2, 2, seed=2)
    f = maybe_jit(xg.grad(lambda a, weights: xp.sum(over(expm)(a) * weights)))
    gradient = xg.to_numpy(f(on(device, a), on(device, weights)))
    change = np.sum((scipy.linalg.expm(a + step) - scipy.linalg.expm(a - step)) * weights) / 2
    assert np.sum(gradient * step) == pytest.approx(change, rel=1e-6)


def test_a_callback_gets_its_own_numpy_arrays(device, maybe_jit):
    def host(pair, count, name):
        assert [type(x) for x in (*pair, count, name)] == [np.ndarray, np.ndarray, int, str]
        pair[0][...] *= pair[1]
        return {"y": pair[0], "n": count, "slope": xg.grad(xp.sin)(0.0)}

    def f(x, scale):
        return xg.callback(host, {"y": x, "n": 0, "slope": 0.0}, (x, scale), 3, "a"), x

    out, x = maybe_jit(f)(on(device, [1.0, 2.0]), 2.0)
    assert is_native(out["y"], device)
    assert_equal(np.hstack(xg.to_numpy([*out.values(), x])), [2, 4, 3, 1, 1, 2])


@pytest.mark.parametrize(
    ("host", "error"),
    [
        (lambda x: x[:1], ValueError),
        (lambda x: x.astype(np.float32), TypeError),
        (lambda x: (x, x), ValueError),
        (lambda x: None, TypeError),
        (lambda x: 1 / 0, ZeroDivisionError),
    ],
)
def test_a_callback_is_held_to_like(host, error, device, maybe_jit):
    with pytest.raises(error):
        maybe_jit(lambda x: xg.callback(host, x, x))(on(device, [1.0, 2.0]))


@pytest.mark.parametrize("mode", [xg.jacrev, xg.jacfwd])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_callback_has_no_derivative(name, mode):
    with pytest.raises(xg.TraceError, match="custom_jvp"):
        mode(WRAPPERS[name](lambda x: xg.callback(np.sin, x, x)))(np.ones(2))
    constant = WRAPPERS[name](lambda x: x * xg.callback(np.exp, x, xg.stop_gradient(x)))
    assert_equal(mode(constant)(np.zeros(2)), np.eye(2))


def through_a_pullback(f):
    """`f` with twice its derivative, by a rule that keeps a pullback as its residual."""
    custom = xg.custom_vjp(f)
    custom.defvjp(lambda x: xg.vjp(f, x), lambda pullback, g: pullback(2 * g))
    return custom


@pytest.mark.parametrize(
    "slope",
    [
        lambda f, x: xg.grad(lambda x: xp.sum(f(x)))(x),
        lambda f, x: xg.vmap(xg.grad(f))(x),
        lambda f, x: xg.grad(lambda x: xp.sum(xg.vmap(f)(x)))(x),
        lambda f, x: xg.jvp(f, (x,), (xp.ones_like(x),))[1],
        lambda f, x: xg.grad(lambda x: xg.scan(lambda c, x: (c + f(x), None), 0.0, x)[0])(x),
    ],
)
def test_a_residual_may_be_a_pullback(slope, device, maybe_jit):
    def f(x, w):
        inner = through_a_pullback(xp.sin)
        return slope(through_a_pullback(lambda x: xg.checkpoint(inner)(x * w)), x)

    x = random(3)
    assert_close(maybe_jit(f)(on(device, x), 3.0), 12 * np.cos(3 * x))


def test_a_residual_that_is_a_function_can_be_differentiated(maybe_jit):
    f = xg.custom_vjp(xp.sin)
    f.defvjp(lambda x: (f(x), lambda g, slope=x * x: g * slope * x), lambda back, g: (back(g),))
    assert maybe_jit(xg.grad(xg.grad(f)))(2.0) == 12


def test_a_method_can_have_a_rule(maybe_jit):
    class Scale(nn.Module):
        def __init__(self):
            self.weight = nn.Param(2.0)

        @xg.custom_jvp
        def forward(self, x):
            return self.weight * x

        @forward.defjvp
        def _rule(primals, tangents):
            return primals[0](primals[1]), 5 * tangents[0].weight + 7 * tangents[1]

    grads, slope = maybe_jit(xg.grad(lambda model, x: model(x), (0, 1)))(Scale(), 3.0)
    assert (grads.weight.value, slope) == (5, 7)


def test_a_callback_that_gives_integers_needs_no_rule(maybe_jit):
    def largest(x):
        return x[xg.callback(np.argmax, np.array(0), x)]

    for jacobian in (xg.jacfwd, xg.jacrev):
        assert_equal(maybe_jit(jacobian(largest))(np.array([1.0, 3.0, 2.0])), [0, 1, 0])
