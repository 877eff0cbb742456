"""Known right answers where frameworks, or NumPy and CuPy themselves, have given wrong ones."""

from __future__ import annotations

from math import log
from typing import Any

import numpy as np
from numpy import inf, nan

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad_conformance.cases import Case, Function, Record, case, fact, record
from xpgrad_conformance.inputs import FLOATS, Draw, exact, real


def derivative(name: str, function: Function, at: Any, value: Any, gradient: Any) -> Record:
    """A value, and the gradient of its sum, in each floating dtype."""
    want = np.array(value, np.float64)
    return fact(
        name, function, *(case(d, exact(at, d)).gives(want).has_gradient(gradient) for d in FLOATS)
    )


def _constant(numbers: list[float], like: Any) -> Any:
    return xp.asarray(numbers, dtype=like.dtype)


def _written_twice(values: Any) -> Any:
    x = xp.zeros_like(values)
    x[[0, 0]] = values
    return xp.sum(x)


def _inner_derivative(x: Any) -> Any:
    return xg.grad(lambda y: y * (x - y))(x)


def _masked_residual(a: Any, i: Any, target: Any) -> Any:
    chosen = i != 0
    rows = a[:, chosen].T
    return rows[list(range(rows.shape[0])), i[chosen]] - target[chosen]


def _picking(label: str, indices: list[int]) -> Case:
    return case(label, real((3, 4)), exact(indices), real(4)).untraceable()


def _unused_bad_index(x: Any, i: Any) -> Any:
    x[i]
    return x * 2


MILLION_ROWS = Draw(lambda rng: np.tile(exact([100, -100], "float32"), (1_000_000, 1)))
LN2, SOFTMAX_LESS_TARGET = log(2), [[-0.5, 0.5, 0]]

RECORDS = [
    derivative("power-at-0", lambda x: xp.sum(x ** _constant([0, 1, 2], x)), 0, 1, 1),
    derivative("power-of-negative", lambda x: xp.mean(x**2.0), [-3, 0, 3], 6, [-2, 0, 2]),
    derivative("norm-at-origin", lambda x: xp.sqrt(xp.sum(x * x)) ** 2, [0, 0], 0, [0, 0]),
    derivative("hypot-at-origin", lambda x: xp.hypot(x[0], x[1]) ** 2, [0, 0], 0, [0, 0]),
    derivative(
        "unused-branch",
        lambda x: xp.where(x > 0, xp.sqrt(x), x),
        [-9, 0, 4],
        [-9, 0, 2],
        [1, 1, 0.25],
    ),
    derivative("zero-in-product", xp.prod, [2, 0, 5], 0, [0, 10, 0]),
    derivative("two-zeros-in-product", xp.prod, [0, 0, 5], 0, [0, 0, 0]),
    derivative("tied-max", xp.max, [3, 3, 1], 3, [0.5, 0.5, 0]),
    derivative("tied-min", xp.min, [1, 3, 1], 1, [0.5, 0, 0.5]),
    derivative("no-spread", xp.std, [0.1, 0.1, 0.1], 0, [0, 0, 0]),
    derivative(
        "minus-infinity",
        lambda x: xp.logaddexp(xp.logaddexp(x[0], x[1]), x[2]),
        [-inf, -inf, 1],
        1,
        [0, 0, 1],
    ),
    derivative("clip-on-bound", lambda x: xp.clip(x, 0, 1), [0, 1, 2], [0, 1, 1], [1, 1, 0]),
    derivative("abs-at-0", xp.abs, [-1, 0], [1, 0], [-1, 0]),
    derivative("relu-at-0", nn.relu, [-1, 0, 1], [0, 0, 1], [0, 0, 1]),
    derivative("tied-maximum", lambda x: xp.maximum(x[0], x[1]), [2, 2], 2, [0.5, 0.5]),
    derivative("tied-minimum", lambda x: xp.minimum(x[0], x[1]), [2, 2], 2, [0.5, 0.5]),
    derivative("saturated-tanh", xg.grad(xp.tanh), 800, 0, 0),
    derivative("saturated-sigmoid", xg.grad(nn.sigmoid), -800, 0, 0),
    derivative("curvature-at-0", xg.grad(lambda x: x * x * xp.exp(x)), 0, 0, 2),
    derivative(
        "empty-sum",
        lambda b: xp.sum(xp.zeros((3, 0), dtype=b.dtype) + b[:, None]),
        [1, 2, 3],
        0,
        [0] * 3,
    ),
    derivative("nested-derivative", _inner_derivative, 3, -3, -1),
    derivative("repeated-reads", lambda x: xp.sum(x[[2, 0, 2, 2]]), [1, 2, 3], 10, [1, 0, 3]),
    derivative("repeated-writes", _written_twice, [3, 4], 4, [0, 1]),
    derivative(
        "impossible-class-by-label",
        lambda x: nn.cross_entropy(x, xp.asarray([0])),
        [[0, 0, -inf]],
        LN2,
        SOFTMAX_LESS_TARGET,
    ),
    derivative(
        "impossible-class-by-probability",
        lambda x: nn.cross_entropy(x, xp.asarray([[1.0, 0.0, 0.0]])),
        [[0, 0, -inf]],
        LN2,
        SOFTMAX_LESS_TARGET,
    ),
    derivative(
        "all-labels-ignored",
        lambda x: nn.cross_entropy(x, xp.asarray([-100])),
        [[1, 2]],
        0,
        [[0, 0]],
    ),
    record(
        "zero-wins",
        [case("infinite-slope", exact([0.0, 4.0])).has_gradient([0, 0.25])],
        lambda x: np.sqrt(x) * [0, 1],
        lambda x: xp.sqrt(x) * xp.asarray([0, 1]),
        runs="scale",
    ),
    record(
        "xp.stop_gradient",
        [case("one-factor", exact([2.0, 3.0])).has_gradient([2, 3])],
        np.square,
        lambda x: x * xp.stop_gradient(x),
    ),
    fact(
        "reduction-drift",
        lambda x: xp.mean(x, axis=0),
        case("million-rows", MILLION_ROWS).gives([100.0, -100.0]).value_only(),
    ),
    fact(
        "count-past-float32",
        lambda rows: xp.mean(xp.ones((rows, 2), dtype=xp.float32), axis=0),
        case("twenty-million-rows", 20_000_000).gives(np.ones(2, np.float32)),
    ),
    fact(
        "hidden-tf32",
        xp.matmul,
        *(
            case(f"{n}-square", np.full((n, n), 2049, "f4"), np.eye(n, dtype="f4")).gives(
                np.full((n, n), 2049.0)
            )
            for n in (64, 256)
        ),
    ),
    fact(
        "order",
        lambda x: (xp.sort(x), xp.argsort(x)),
        case("nan-and-ties", exact([2, nan, 1, 2, -inf])).gives(
            ([-inf, 1, 2, 2, nan], [4, 2, 0, 3, 1])
        ),
    ),
    record(
        "masked-residual",
        [
            _picking("some", [1, 0, 2, 2]),
            _picking("none", [0, 0, 0, 0]),
            _picking("too-high", [1, 0, 3, 2]).raises(IndexError, "3 .* size 3"),
        ],
        _masked_residual,
        _masked_residual,
    ),
    fact(
        "unused-bad-index",
        _unused_bad_index,
        case("too-high", real(3), exact([3])).raises(IndexError),
    ),
]
