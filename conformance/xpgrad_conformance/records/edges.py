"""Known right answers where frameworks, or NumPy and CuPy themselves, have given wrong ones."""

from __future__ import annotations

from functools import partial
from math import log
from typing import Any

import numpy as np
from numpy import inf, nan

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.ops.complex_parts import complex_p
from xpgrad_conformance.cases import Case, Function, Record, as_numpy, case, fact, record
from xpgrad_conformance.inputs import COMPLEXES, FLOATS, HALVES, Draw, exact, plane, real, whole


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


def _added_at(x: Any, positions: Any, rows: Any) -> Any:
    np.add.at(x, positions, rows)
    return x


def _ones(shape: tuple[int, ...], dtype: str) -> Case:
    return case(dtype, Draw(lambda rng: np.ones(shape, dtype)))


def _assorted(lib: Any, x: Any) -> Any:
    elementwise = lib.exp(x), lib.log(x), lib.sqrt(x), lib.tanh(x), x**3, lib.where(x > 0, x, 0)
    return *elementwise, lib.var(x, axis=0), lib.prod(x, axis=0), lib.argmax(x, axis=1)


def _with_parts(re: Any, im: Any) -> Any:
    return xg.Array(complex_p(re._read(), im._read()))


def _refused(name: str, function: Function, matrix: list[list[float]]) -> Record:
    """A solver must raise for a bad matrix, also among good ones and if its result goes unused."""

    def call(a: Any, is_used: bool = True) -> Any:
        result = function(a)
        return result if is_used else a * 2

    cases = [
        *(case(dtype, exact(matrix, dtype)) for dtype in FLOATS + COMPLEXES),
        case("one-of-three", exact([np.eye(2), matrix, np.eye(2)])),
        case("unused", exact(matrix, "float64"), is_used=False),
    ]
    return fact(name, call, *(each.raises(np.linalg.LinAlgError) for each in cases))


SINGULAR, INDEFINITE = [[1.0, 2.0], [2.0, 4.0]], [[1.0, 2.0], [2.0, 1.0]]
MILLION_ROWS = Draw(lambda rng: np.tile(exact([100, -100], "float32"), (1_000_000, 1)))
LN2, SOFTMAX_LESS_TARGET = log(2), [[-0.5, 0.5, 0]]

RECORDS = [
    derivative("power-at-0", lambda x: xp.sum(x ** _constant([0, 1, 2], x)), 0, 1, 1),
    derivative("power-of-negative", lambda x: xp.mean(x**2.0), [-3, 0, 3], 6, [-2, 0, 2]),
    derivative("norm-at-origin", lambda x: xp.sqrt(xp.sum(x * x)) ** 2, [0, 0], 0, [0, 0]),
    derivative("vector-norm-at-origin", lambda x: xp.linalg.vector_norm(x) ** 2, [0, 0], 0, [0, 0]),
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
    derivative("flat-tanh", xg.grad(xp.tanh), 800, 0, 0),
    derivative("flat-sigmoid", xg.grad(nn.sigmoid), -800, 0, 0),
    derivative("curvature-at-0", xg.grad(lambda x: x * x * xp.exp(x)), 0, 0, 2),
    derivative(
        "empty-sum",
        lambda b: xp.sum(xp.zeros((3, 0), dtype=b.dtype) + b[:, None]),
        [1, 2, 3],
        0,
        [0] * 3,
    ),
    derivative("singular-det", xp.linalg.det, SINGULAR, 0, [[4, -2], [-2, 1]]),
    derivative(
        "repeated-eigenvalues",
        lambda a: xp.sum(xp.linalg.eigvalsh(a) ** 2),
        np.eye(3),
        3,
        2 * np.eye(3),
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
        runs="mul_no_nan",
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
        "count-past-half",
        lambda x: (xp.sum(x, axis=0), xp.mean(x, axis=0), xp.cumulative_sum(x, axis=0)[-1]),
        *(
            _ones((5000, 2), dtype).gives(([total] * 2, [1.0] * 2, [total] * 2))
            for dtype, total in [("float16", 5000.0), ("bfloat16", 4992.0)]
        ),
    ),
    fact(
        "count-past-half-in-a-vector",
        lambda x: (xp.sum(x), x @ x, xp.scatter_add(x[:1] * 0, xp.zeros(5000, dtype=xp.int64), x)),
        _ones((5000,), "float16").gives((5000.0, 5000.0, [5000.0])),
        _ones((5000,), "bfloat16").gives((4992.0, 4992.0, [4992.0])),
    ),
    as_numpy(
        "half-with-scalar",
        lambda x, s: (x * s, s - x, x / s),
        [
            case(f"{dtype}-{label}", real((3, 4), dtype=dtype), scalar)
            for dtype in HALVES
            for label, scalar in [("python", 1.5), ("traced", np.float64(1.5))]
        ],
    ),
    record(
        "half-elementwise-and-reduced",
        [case(dtype, real((5, 7), 0.5, 2, dtype)) for dtype in HALVES],
        partial(_assorted, np),
        partial(_assorted, xp),
    ),
    record(
        "half-product",
        [
            case(f"{d}-{label}", real((*batch, 5, 33), dtype=d), real((*batch, 33, 4), dtype=d))
            for d in HALVES
            for label, batch in [("matrices", ()), ("batched", (3,))]
        ],
        np.matmul,
        xp.matmul,
    ),
    record(
        "scatter-beyond-floats",
        [
            *(case(d, real(4, dtype=d), whole(9, 0, 4), real(9, dtype=d)) for d in HALVES),
            *(case(d, plane(4, dtype=d), whole(9, 0, 4), plane(9, dtype=d)) for d in COMPLEXES),
        ],
        _added_at,
        xp.scatter_add,
    ),
    _refused("indefinite-cholesky", xp.linalg.cholesky, INDEFINITE),
    _refused("singular-solve", lambda a: xp.linalg.solve(a, xp.ones(2, dtype=a.dtype)), SINGULAR),
    _refused("singular-inverse", xp.linalg.inv, SINGULAR),
    record(
        "complex-parts",
        [case(dtype, plane((2, 3), dtype=dtype)) for dtype in COMPLEXES],
        lambda z: (np.conj(z) * z * z, np.real(z), np.imag(z)),
        lambda z: (xp.conj(z) * z * z, xp.real(z), xp.imag(z)),
        runs="conj real imag",
    ),
    record(
        "complex-from-parts",
        [
            *(case(dtype, real(3, dtype=dtype), real(3, dtype=dtype)) for dtype in FLOATS),
            case("infinite", exact([1, 1, inf]), exact([inf, -inf, 1])).value_only(),
        ],
        np.vectorize(complex),
        _with_parts,
        runs="complex",
    ),
    fact(
        "steepest-ascent",
        lambda z: xp.abs(z) ** 2,
        case("squared-modulus", exact([3 + 4j, 0])).gives([25.0, 0.0]).has_gradient([6 + 8j, 0]),
    ),
    record(
        "one-of-several-results",
        [case("second-only", real((3, 3)))],
        lambda a: np.linalg.svd(a).S,
        lambda a: xp.linalg.svd(a, full_matrices=False).S,
        runs="tuple_item",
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
    as_numpy(
        "masked-residual",
        _masked_residual,
        [
            _picking("some", [1, 0, 2, 2]),
            _picking("none", [0, 0, 0, 0]),
            _picking("too-high", [1, 0, 3, 2]).raises(IndexError, "3 .* size 3"),
        ],
    ),
    fact(
        "unused-bad-index",
        _unused_bad_index,
        case("too-high", real(3), exact([3])).raises(IndexError),
    ),
]
