"""`detect_nonfinite`."""

import inspect
import threading

import numpy as np
import pytest
from helpers import assert_close, assert_equal, is_native, on

import xpgrad as xg
from xpgrad import nn, xp


def logs(x):
    return xp.sum(xp.log(x))


def roots(x):
    return xp.sum(xp.sqrt(x))


def failure(f, *args):
    with pytest.raises(xg.NonFiniteError) as caught, xg.detect_nonfinite():
        f(*args)
    return str(caught.value)


def line(f):
    return f"(test_nonfinite.py:{inspect.getsourcelines(f)[1] + 1})."


def test_a_number_too_large_for_the_dtype_excuses_no_infinity(maybe_jit):
    x = np.float16([0.5, 1])
    assert failure(maybe_jit(lambda x: xp.multiply(x, 65536)), x).startswith("multiply made an inf")
    assert failure(maybe_jit(lambda x: -1e9 + xp.asarray(x)), x).startswith("add made an inf")
    with xg.detect_nonfinite():
        assert_equal(maybe_jit(lambda x: xp.minimum(x, 1e9))(xp.asarray(x)), x)
        assert np.isinf(xg.to_numpy(xp.asarray(x) - np.inf)).all()


def test_the_op_and_its_line_are_named(device, maybe_jit):
    f, g = maybe_jit(logs), maybe_jit(xg.grad(roots))
    assert np.isnan(float(f(on(device, [-1.0, 1]))))
    assert failure(f, on(device, [-1.0, 1])) == f"log made a NaN {line(logs)}"
    assert failure(f, on(device, [0.0, 1])) == f"log made an infinity {line(logs)}"
    assert failure(f, on(device, [np.nan, 1])) == f"log was given a NaN {line(logs)}"
    assert failure(f, on(device, [np.inf, 0])) == f"log made an infinity {line(logs)}"
    backward = f"The gradient of sqrt made an infinity in the backward pass {line(roots)}"
    assert failure(g, on(device, [0.0, 1])) == backward
    with xg.detect_nonfinite():
        result = g(on(device, [4.0, 1]))
    assert is_native(result, device)
    assert_equal(result, [0.25, 0.5])
    assert np.isnan(float(f(on(device, [-1.0, 1]))))


TRANSFORMS = {
    "vmap": lambda f: xg.vmap(f),
    "scan": lambda f: lambda x: xg.scan(lambda c, row: (c, f(row)), 0.0, x)[1],
    "checkpoint": xg.checkpoint,
    "jit": xg.jit,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_it_sees_into_transforms(device, transform):
    x = on(device, [[1.0, 2], [0, 3]])
    assert failure(transform(logs), x) == f"log made an infinity {line(logs)}"
    gradient = xg.grad(lambda x: xp.sum(transform(roots)(x)))
    assert "in the backward pass" in failure(gradient, x)
    with xg.detect_nonfinite():
        assert_close(gradient(x * 0 + 4), np.full((2, 2), 0.25))


def test_forward_mode_and_second_derivatives():
    x = np.zeros(1)
    assert "derivative of sqrt made an infinity" in failure(xg.jvp, roots, (x,), (x + 1,))
    assert "of pow made an infinity" in failure(xg.grad(xg.grad(lambda x: x**1.5)), 0.0)


def pushed(f):
    return lambda x: xg.jvp(f, (x,), (xp.ones_like(x),))[1]


@pytest.mark.parametrize(
    ("derivative", "of"),
    [
        (xg.hessian(lambda x: xp.sum(x**1.5)), "the gradient of pow"),
        (pushed(pushed(lambda x: x**1.5)), "pow"),
        (pushed(xg.vmap(xp.sqrt)), "sqrt"),
    ],
)
def test_tangents_are_judged_beneath_other_transforms(derivative, of):
    assert failure(derivative, np.zeros(2)).startswith(f"The derivative of {of} made an infinity")


@pytest.mark.parametrize("f", [xp.sum, xp.mean, lambda x: xp.einsum("i,i", x, x)])
def test_a_cotangent_is_blamed_for_what_it_brings(f):
    with xg.detect_nonfinite():
        _, pullback = xg.vjp(f, np.ones(2))
        assert_equal(pullback(np.array(np.inf))[0], [np.inf, np.inf])
        assert np.isfinite(pullback(np.array(1.0))[0]).all()
    assert "was given a NaN" in failure(pullback, np.array(np.nan))


def test_a_masked_row_has_second_derivatives():
    gradient = xg.grad(lambda x: xp.exp(xp.special.logsumexp(x)))
    with xg.detect_nonfinite():
        assert_equal(xg.grad(lambda x: xp.sum(gradient(x)))(np.full(2, -np.inf)), [0, 0])


@pytest.mark.parametrize(
    ("f", "x", "name"),
    [
        (lambda x: x @ x, np.full((2, 2), 1e200), "matmul"),
        (lambda x: xp.astype(x, xp.float16), np.array([1e5]), "cast"),
        (lambda x: x * x, np.array([300], np.float16), "multiply"),
        (lambda x: nn.linear(x, x), np.full((2, 2), 1e200), "linear"),
        (xg.grad(lambda x: xp.special.xlogy(1.0, x)), 1e-320, "The gradient of xlogy"),
        (lambda x: 1 / x, np.array([0j]), "divide"),
        (lambda x: x.mean(), np.zeros(0), "mean"),
        (xp.reciprocal, np.array([np.inf, 0]), "reciprocal"),
        (lambda x: xp.special.xlogy(x, x[::-1]), np.array([np.inf, 0, 1, 1]), "xlogy"),
        (xp.special.gammaln, np.float32([3e38]), "gammaln"),
        (nn.Conv1d(1, 1, 2), np.array([[np.inf, np.inf, -np.inf]]), "conv1d"),
        (nn.ConvTranspose1d(1, 1, 2), np.array([[np.inf, np.inf, -np.inf]]), "conv_transpose1d"),
        (nn.AvgPool1d(2), np.array([[np.inf, -np.inf]]), "avg_pool1d"),
        (nn.AdaptiveAvgPool1d(1), np.array([[np.inf, -np.inf]]), "adaptive_avg_pool1d"),
        (lambda x: xp.linalg.matrix_norm(x, ord=np.inf), np.float16([[6e4, 6e4]]), "matrix_norm"),
        (xg.vmap(lambda x: xp.special.xlogy(x, x[:, None])), np.eye(2, 3), "xlogy"),
        (xg.grad(lambda x: x * 1e308 + x * 1e308), 0.0, "add"),
        (nn.BatchNorm1d(1), np.array([[np.inf], [0]]), "batch_norm"),
    ],
)
def test_overflow_in_any_dtype(f, x, name):
    assert failure(xg.jit(f), x).startswith(f"{name} made")


INNOCENT = {
    "mask": lambda x: nn.softmax(xp.where(x > 0, x, -xp.inf), -1)[1],
    "impossible class": lambda x: nn.cross_entropy(xp.where(x > 0, x, -xp.inf), xp.asarray(1)),
    "impossible state": lambda x: xp.exp(xp.special.logsumexp(x - xp.inf)),
    "norm at the origin": lambda x: xp.linalg.vector_norm(x * 0) ** 2,
    "matrix norm at the origin": lambda x: xp.linalg.matrix_norm(x[None] * 0),
    "unused branch": lambda x: xp.sum(xp.where(x > 0, xp.sqrt(x), x)),
    "saturation": lambda x: xp.sum(nn.sigmoid(-1000 * x) + xp.tanh(1000 * x)),
    "no spread": lambda x: xp.std(x * 0) + xp.linalg.vector_norm(x * 0, ord=3),
    "inside a function": lambda x: xp.sum(nn.elu(1000 * x) + xp.special.xlogy(0.0, x)),
    "masked row": lambda x: xp.sum(
        nn.scaled_dot_product_attention(*[x[:, None]] * 3, attn_mask=x[:, None] > x)
    ),
    "equal masks": lambda x: xp.sum(x * np.isclose(x - xp.inf, -xp.inf)),
    "empty": lambda x: xp.sum(xp.exp(x[:0])),
}


@pytest.mark.parametrize("f", INNOCENT.values(), ids=INNOCENT)
def test_masks_and_the_insides_of_rules_pass(device, f):
    x = on(device, [0.0, 1, 2])
    with xg.detect_nonfinite():
        found = xg.grad(f)(x)
    assert_equal(found, xg.grad(f)(x))


def test_a_call_that_raises_changes_no_cell(maybe_jit):
    def f(x):
        calls.value += 1
        return xp.log(x)

    calls = nn.State(0)
    failure(maybe_jit(xg.grad(f)), -1.0)
    assert int(calls) == 0


def test_other_threads_are_not_watched():
    results = []
    with xg.detect_nonfinite():
        thread = threading.Thread(target=lambda: results.append(float(logs(np.zeros(1)))))
        thread.start()
        thread.join()
    assert results == [-np.inf]
