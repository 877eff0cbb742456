"""`grad`, `value_and_grad`, `vjp` and `jvp`, alone and nested."""

import itertools
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_close, assert_equal, is_native, on, random

import xpgrad as xg
from xpgrad import nn, xp

#: Three ways to differentiate a function of one number.
MODES = {
    "grad": xg.grad,
    "jvp": lambda f: lambda x: xg.jvp(f, (x,), (1.0,))[1],
    "vjp": lambda f: lambda x: xg.vjp(f, x)[1](1.0)[0],
}
PAIRS = list(itertools.product(MODES.values(), repeat=2))


def test_third_derivatives_in_every_order(device, maybe_jit):
    def all_orders(x):
        orders = itertools.product(MODES.values(), repeat=3)
        return xp.stack([a(b(c(lambda x: x * xp.sin(x))))(x) for a, b, c in orders])

    expected = -3 * np.sin(0.7) - 0.7 * np.cos(0.7)
    assert_close(maybe_jit(all_orders)(on(device, 0.7)), np.full(27, expected))


@pytest.mark.parametrize("kind", ["array", "Param", "float"])
def test_nested_derivatives_are_not_confused(device, maybe_jit, kind):
    def cases(outer, inner, at):
        def own(x):
            return x * 1  # A Param passed on as it is would be the same variable at both levels.

        return [
            outer(lambda x: inner(lambda y: y * (x - y))(own(x)))(at),
            outer(lambda x: x * inner(lambda y: x + y)(own(x)))(at),
            outer(lambda x: x * inner(lambda y: x * x)(own(x)))(at),
            outer(lambda x: x * inner(lambda y: x * y)(2.0))(at),
            outer(lambda x: inner(lambda y: y * y * xg.stop_gradient(x * y))(own(x)))(at),
        ]

    x = {"array": on(device, 3.0), "Param": nn.Param(on(device, 3.0)), "float": 3.0}[kind]
    results = maybe_jit(lambda x: [cases(*pair, x) for pair in PAIRS])(x)
    assert_equal(np.array(xg.to_numpy(results)), [[-1, 1, 0, 6, 18]] * 9)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_aux_and_values_stay_differentiable_from_outside(mode):
    def f(x):
        (value, aux), _ = xg.value_and_grad(lambda y: (y * y, {"a": x * y}), has_aux=True)(x)
        primal, _, extra = xg.jvp(lambda y: (y**3, y * 5), (x,), (1.0,), has_aux=True)
        return value + aux["a"] + primal + extra

    assert_close(mode(f)(2.0), 4 + 4 + 12 + 5)


@pytest.mark.parametrize(("outer", "inner"), PAIRS)
def test_a_value_that_escapes_an_inner_transform_keeps_its_outer_derivative(outer, inner):
    def f(x):
        escaped = []
        inner(lambda y: escaped.append(y * x) or y)(x)
        return escaped[0]

    assert_equal(outer(f)(3.0), 6)


def test_hessian_vector_products_agree_in_every_order(device, maybe_jit):
    matrix, x, v = random(3, 3), random(3, seed=1), random(3, seed=2)

    def products(matrix, x, v):
        def f(x):
            return xp.sum(xp.exp(xp.matmul(matrix, x)))

        return [
            xg.jvp(xg.grad(f), (x,), (v,))[1],
            xg.grad(lambda x: xg.jvp(f, (x,), (v,))[1])(x),
            xg.grad(lambda x: xg.grad(f)(x) @ v)(x),
            xg.vjp(xg.grad(f), x)[1](v)[0],
        ]

    for product in maybe_jit(products)(*xg.to_device((matrix, x, v), device)):
        assert_close(product, matrix.T @ (np.exp(matrix @ x) * (matrix @ v)))


def test_jit_inside_a_derivative_changes_nothing(device):
    cube = xg.jit(lambda x: x**3)
    x = on(device, 2.0)
    assert_close(cube(x), 8)
    for outer, inner in PAIRS:
        assert_close(outer(xg.jit(inner(cube)))(x), 12)


def test_a_pullback_is_reusable_and_differentiable(device):
    x, cotangent = on(device, [1.0, 2.0]), on(device, [1.0, 10.0])
    _, pullback = xg.vjp(lambda x: x**2, x)
    assert_equal(pullback(cotangent)[0], [2, 40])
    assert_equal(xg.jit(pullback)(x)[0], [2, 8])
    assert_equal(xg.grad(lambda c: xp.sum(pullback(c)[0]))(cotangent), [2, 4])
    assert_equal(xg.jvp(pullback, (x,), (cotangent,))[1][0], [2, 40])


def test_vjp_and_jvp_over_trees(device, maybe_jit):
    def f(tree, scale):
        y = tree["x"] * scale
        return {"y": y, "again": y, "index": xp.argmax(y), "fixed": xp.ones(2)}, "note"

    @maybe_jit
    def both(tree, ones):
        _, pullback, note = xg.vjp(f, tree, 3.0, has_aux=True)
        cotangent = {"again": ones, "y": ones, "index": None, "fixed": None}
        tangents = ({"n": None, "x": ones}, None)
        return pullback(cotangent), xg.jvp(f, (tree, 3.0), tangents, has_aux=True)[1], note

    tree = {"x": on(device, [1.0, 2.0]), "n": on(device, [1])}
    (by_tree, by_scale), tangent, note = both(tree, on(device, [1.0, 1.0]))
    assert (by_tree["n"], tangent["index"], note) == (None, None, "note")
    assert_equal(by_tree["x"], [6, 6])
    assert_equal(by_scale, 6)
    assert_equal(tangent["again"], [3, 3])
    assert_equal(tangent["fixed"], [0, 0])


def test_tangents_and_cotangents_of_a_tie():
    w = nn.Param(1.0)
    out, pullback = xg.vjp(lambda w: (w, w), w)
    assert_equal(pullback((2.0, 3.0))[0], 5)
    assert_equal(pullback(out)[0], 1)
    assert_equal(xg.jvp(lambda a, b: a + b, (w, w), (None, 3.0))[1], 6)
    with pytest.raises(ValueError, match="tied"):
        xg.jvp(lambda a, b: a + b, (w, w), (2.0, 3.0))


def test_the_value_of_a_loss_that_is_a_cell_is_a_snapshot(device, maybe_jit):
    value, _ = maybe_jit(xg.value_and_grad(lambda w: w))(nn.Param(on(device, 2.0)))
    assert is_native(value, device)


def test_a_gradient_has_the_shape_dtype_and_device_of_its_argument(device, maybe_jit):
    arguments = xg.to_device(
        [np.ones((2, 1), np.float32), np.ones(3), np.ones((), np.float32), np.ones((0, 2))], device
    )
    gradient = maybe_jit(xg.grad(lambda xs: xp.sum(xs[0] * xs[1] + xs[2])))(arguments)
    for found, argument, each in zip(gradient, xg.to_numpy(arguments), [3, 2, 6, 0]):
        assert is_native(found, device)
        np.testing.assert_array_equal(xg.to_numpy(found), argument * each, strict=True)


def test_a_python_float_used_alone_and_with_arrays(device, maybe_jit):
    def f(a, x):
        return a * a + xp.sum(a * x) + 3 * a

    assert_equal(maybe_jit(xg.grad(f))(2.0, on(device, [1.0, 2.0])), 10)
    assert_equal(maybe_jit(xg.grad(xg.grad(f)))(2.0, on(device, [1.0, 2.0])), 2)


def test_a_constant_function_has_a_zero_gradient(device, maybe_jit):
    value, gradient = maybe_jit(xg.value_and_grad(lambda x: 2.0))(on(device, [1.0]))
    assert is_native(value, device)
    assert_equal(gradient, [0])


def test_argnums():
    def f(a, b, *, c):
        return a * b * c

    assert xg.grad(f, argnums=-1)(2.0, 3.0, c=5) == 10
    assert xg.grad(f, argnums=(1, 0))(2.0, 3.0, c=5) == (10, 15)
    assert xg.grad(f, argnums=[0])(2.0, 3, c=5) == (15,)
    with pytest.raises(TypeError, match="2 positional"):
        xg.grad(f, argnums=2)(2.0, 3.0, c=5.0)
    with pytest.raises(ValueError, match="twice"):
        xg.grad(f, argnums=(0, -2))(2.0, 3.0, c=5.0)


@pytest.mark.parametrize("argument", [3, np.arange(2), np.array(True), [1.0, 2], "a"], ids=repr)
def test_what_cannot_be_differentiated_raises(maybe_jit, argument):
    for mode in MODES.values():
        with pytest.raises(TypeError, match="Cannot differentiate"):
            maybe_jit(mode(lambda x: 1.0))(argument)


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x: x, r"shape \(1,\)"),
        (lambda x: (x[0], x), "has_aux"),
        (lambda x: None, "NoneType"),
        (xp.argmax, "int64"),
    ],
)
def test_grad_needs_a_real_scalar(maybe_jit, f, words):
    with pytest.raises(TypeError, match=words):
        maybe_jit(xg.grad(f))(np.ones(1))


def test_common_slips_are_explained():
    x = np.ones(2)
    with pytest.raises(TypeError, match=r"grad\(f\)\(x\)"):
        xg.grad(xp.sum(x))
    with pytest.raises(TypeError, match="pair"):
        xg.grad(lambda x: x, has_aux=True)(x)
    with pytest.raises(TypeError, match=r"\(x,\), \(t,\)"):
        xg.jvp(xp.sin, x, x)


def test_a_tangent_or_cotangent_must_fit(other_device):
    x = on(other_device, [1.0, 2.0])
    _, pullback = xg.vjp(xp.sin, x)
    for wrong, error in [
        (on(other_device, [1.0]), ValueError),
        ([x], ValueError),
        (on(other_device, [1.0, 2.0], np.float32), TypeError),
        (np.ones(2), xg.DeviceMismatchError),
    ]:
        with pytest.raises(error, match="cotangent"):
            pullback(wrong)
        with pytest.raises(error, match="tangent"):
            xg.jvp(xp.sin, (x,), (wrong,))


def test_the_unused_branch_of_a_where_cannot_poison_a_second_derivative(device, maybe_jit):
    def f(x):
        return xp.where(x > 0, xp.sqrt(x), x * x)

    second = maybe_jit(lambda x: xp.stack([outer(inner(f))(x) for outer, inner in PAIRS]))
    for x, expected in [(-9.0, 2), (0.0, 2), (4.0, -1 / 32)]:
        assert_close(second(on(device, x)), [expected] * 9)


def test_a_long_chain_needs_no_recursion():
    def f(x):
        for _ in range(3000):
            x = x * 1.001
        return x

    for mode in MODES.values():
        assert_close(mode(f)(1.0), 1.001**3000)
        assert_close(xg.grad(mode(lambda x: f(x) * x))(1.0), 2 * 1.001**3000)


def test_a_value_used_twice_at_every_step_is_visited_once():
    def f(x):
        for _ in range(200):
            x = x + x
        return x

    assert xg.grad(f)(1.0) == 2.0**200


def test_the_tape_keeps_only_what_the_backward_pass_needs():
    def f(x):
        for _ in range(50):
            x = -(x + 1)
        return xp.sum(x)

    x = np.ones(100_000)
    tracemalloc.start()
    try:
        xg.grad(f)(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * x.nbytes


def test_a_function_may_share_its_work_between_threads():
    def chain(x):
        for _ in range(500):
            x = x + x * 0.001
        return x

    def f(x):
        with ThreadPoolExecutor(4) as pool:
            return sum(pool.map(chain, [x] * 4))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        assert_close(xg.grad(f)(np.array(1.0)), 4 * 1.001**500)
    finally:
        sys.setswitchinterval(interval)
