"""Rules that call a custom function, or a pullback, on their derivatives."""

import numpy as np
import pytest
from helpers import assert_close, on, random

import xpgrad as xg
from xpgrad import nn, xp

AROUND = {
    "plain": lambda f: f,
    "checkpoint": xg.checkpoint,
    "scan": lambda f: lambda t: xg.scan(lambda c, _: (f(c), None), t, length=1)[0],
    "vmap": lambda f: lambda t: xg.vmap(f)(t[None])[0],
}


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
def test_a_linear_function_is_its_own_rule(device, maybe_jit, around):
    half = xg.custom_jvp(lambda b: b / 2)
    half.defjvp(lambda primals, tangents: (half(*primals), around(half)(*tangents)))
    x = on(device, 3.0)
    assert_close(maybe_jit(xg.grad(half))(x), 0.5)
    assert_close(maybe_jit(xg.vmap(xg.grad(half)))(on(device, [1.0, 2.0])), [0.5, 0.5])


@pytest.mark.parametrize("inner", [xg.grad, xg.jacfwd])
@pytest.mark.parametrize("middle", [xg.grad, xg.jacfwd])
@pytest.mark.parametrize("outer", [xg.grad, xg.jacfwd])
def test_the_rule_holds_at_higher_orders(outer, middle, inner):
    @xg.custom_jvp
    def ratio(a, b):  # As in a solver, only the rule knows the derivative by `a`.
        return b / xg.stop_gradient(a)

    @ratio.defjvp
    def _(primals, tangents):
        y = ratio(*primals)
        return y, ratio(primals[0], tangents[1] - tangents[0] * y)

    def f(x):
        return ratio(x, xp.sin(x)) ** 2

    def plain(x):
        return (xp.sin(x) / x) ** 2

    assert_close(middle(inner(f))(0.7), middle(inner(plain))(0.7))
    assert_close(outer(middle(inner(f)))(0.7), outer(middle(inner(plain)))(0.7), 1e-10)


def test_a_solver_that_is_its_own_rule_passes_check():
    solve = xg.custom_jvp(lambda a, b: xp.linalg.solve(xg.stop_gradient(a), b))
    solve.defjvp(lambda p, t: (x := solve(*p), solve(p[0], t[1] - t[0] @ x)))
    a, b = random(2, 2) + 3 * np.eye(2), random(2, seed=1)
    hessian = xg.hessian(lambda a, f: xp.sum(f(a, b) ** 2))
    assert_close(hessian(a, solve), hessian(a, xp.linalg.solve))
    assert xg.check(lambda b: xp.sin(solve(xp.asarray(a, device=b.device), b)), b, order=2)


def test_two_rules_may_call_each_other():
    up, down = xg.custom_jvp(lambda x: x * 2), xg.custom_jvp(lambda x: x / 2)
    up.defjvp(lambda p, t: (up(*p), 4 * down(*t)))
    down.defjvp(lambda p, t: (down(*p), up(*t) / 4))
    assert_close(xg.grad(xg.grad(lambda x: up(x) ** 2))(1.0), 8)


@pytest.mark.parametrize("jacobian", [xg.jacfwd, xg.jacrev])
def test_on_a_derivative_the_function_counts_and_not_its_rule(jacobian):
    forward, backward = xg.custom_jvp(lambda x: x / 2), xg.custom_vjp(lambda x: x / 2)
    forward.defjvp(lambda p, t: (forward(*p), 3 * forward(*t)))
    backward.defvjp(lambda x: (backward(x), None), lambda _, g: (3 * backward(g),))
    assert_close(jacobian(forward)(1.0), 1.5)
    assert_close(jacobian(backward)(1.0), 1.5)


def test_opaque_code_is_transposed_by_its_rule_unless_that_leads_back_to_it():
    def halved(b):
        return xg.callback(lambda b: b / 2, b, b)

    half, outer = xg.custom_vjp(halved), xg.custom_jvp(halved)
    half.defvjp(lambda b: (half(b), None), lambda _, g: (half(g),))
    outer.defjvp(lambda p, t: (outer(*p), half(*t)))
    assert_close(xg.grad(outer)(np.array(1.0)), 0.5)
    assert_close(xg.jacfwd(half)(np.array(1.0)), 0.5)
    outer.defjvp(lambda p, t: (outer(*p), outer(*t)))
    with pytest.raises(xg.TraceError, match="custom_vjp"):
        xg.grad(outer)(np.array(1.0))


def attend(x):
    return nn.scaled_dot_product_attention(x, 2 * x, x + 1, attn_mask=x)


def by_its_pullback(f):
    custom = xg.custom_vjp(f)
    custom.defvjp(lambda x: xg.vjp(f, x), lambda pullback, g: pullback(g))
    return custom


def tangent(f):
    return lambda x, t: xg.jvp(f, (x,), (t,))[1]


def test_the_pullback_of_attention_is_transposed(device, maybe_jit):
    x, t = on(device, random(1, 1, 3, 3)), on(device, random(1, 1, 3, 3, seed=1))
    assert_close(maybe_jit(tangent(by_its_pullback(attend)))(x, t), tangent(attend)(x, t))


COMPOSITES = {
    **{f"attention in {name}": around(attend) for name, around in AROUND.items()},
    "attention in a rule": by_its_pullback(attend),
    "attention's gradient": xg.grad(lambda x: xp.sum(attend(x) ** 2)),
    "softmax": lambda x: nn.softmax(x, -1),
    "cross_entropy": lambda x: nn.cross_entropy(x[0, 0], np.arange(3)),
    "layer_norm": lambda x: nn.layer_norm(x, (3,)),
    "max_pool": lambda x: nn.max_pool2d(x, 2, 1),
    "avg_pool": lambda x: nn.avg_pool2d(x, 2, 1),
    "interpolate": lambda x: nn.interpolate(x, scale_factor=2, mode="bilinear"),
}


@pytest.mark.parametrize("f", COMPOSITES.values(), ids=COMPOSITES)
def test_the_pullback_of_any_composite_is_transposed(f):
    x, t = random(1, 1, 3, 3), random(1, 1, 3, 3, seed=1)
    assert_close(tangent(by_its_pullback(f))(x, t), tangent(f)(x, t), 1e-10)
