"""Reductions, and sorting."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy import inf, nan

from xpgrad_conformance.cases import Case, Function, case, record
from xpgrad_conformance.inputs import HALVES, exact, extremes, mask, plane, real, single, whole

NON_FINITE = exact(
    [[1, nan, 3, nan], [inf, 1, 2, 3], [inf, -inf, 0, 1], [-inf, -inf, -inf, -inf], [0, 0, 0, 0]]
)
#: Shapes and axes that call for different kernels: a thread, a block or many blocks to a result.
LONG = {
    "rows": ((300, 17), 1),
    "columns": ((17, 300), 0),
    "long-rows": ((3, 5000), 1),
    "long-columns": ((5000, 3), 0),
    "middle": ((5, 70, 33), 1),
    "everything": ((130, 257), None),
}


def _small() -> Iterator[Case]:
    yield case("all", real((3, 4)))
    yield case("keepdims", single((2, 3, 4)), axis=-2, keepdims=True)
    yield case("strided", real((3, 7)), axis=0).strided()
    yield case("0-d", real(()))
    yield case("no-results", real((0, 3)), axis=1)
    yield case("non-finite", NON_FINITE, axis=1)
    yield case("tied", whole((4, 6), 0, 3, "float32"), axis=1)
    yield case("int8", whole((3, 40), -128, 128, "int8"), axis=1)
    yield case("bool", mask((6, 2)), axis=1)
    yield case("bad-axis", real((2, 3)), axis=2).raises(ValueError, "axis 2")


def _several_axes() -> Iterator[Case]:
    yield from _small()
    yield case("two-axes", real((2, 3, 4)), axis=(2, 0))
    yield case("no-axes", real(3), axis=())
    yield case("repeated-axis", real((2, 3)), axis=(1, -1)).raises(ValueError)


def _long(low: float, high: float, *labels: str) -> Iterator[Case]:
    for label in labels or LONG:
        shape, axis = LONG[label]
        yield case(label, single(shape, low, high), axis=axis)


def _lone(common: Any, rare: Any, dtype: str) -> Iterator[Case]:
    """One element decides a long reduction: the first, one in the middle, the last, or none."""
    rows = np.full((4, 5000), common, dtype)
    rows[[0, 1, 2], [0, 2600, 4999]] = rare
    yield case(f"lone-{rare}-in-rows", rows, axis=1)
    yield case(f"lone-{rare}-in-columns", rows.T.copy(), axis=0)


HALF = [case(dtype, real((3, 5), 0.5, 2, dtype), axis=1) for dtype in HALVES]
#: Kept in half precision, these sums would stall, or overflow on the way to a mean.
LONG_HALF = [case(f"long-{d}", real((5000, 2), 1, 2, d), axis=0).value_only() for d in HALVES]
LARGE_HALF = case("large-float16", real(70_000, 100, 400, "float16")).value_only()
COMPLEX = [
    case("complex128", plane((3, 4)), axis=0),
    case("complex64", plane(9, dtype="complex64")),
]
IMAGINARY = case("complex", exact([[0, 0], [0, 1j], [1, 1j]]), axis=1)
UNORDERED = case("complex", plane(3)).raises(TypeError, "order")
OF_NOTHING = case("empty", np.zeros((0, 3)), axis=0)
EXTREME = [
    *_long(-2, 2),
    *_lone(1, nan, "float32"),
    OF_NOTHING.raises(ValueError),
    *HALF,
    UNORDERED,
]
LIMITS = [case(f"{d}-limits", np.tile(extremes(d), (2, 1)), axis=0) for d in ("int64", "uint64")]
POSITIONS = [
    *HALF,
    UNORDERED,
    *_small(),
    *_long(-2, 2, "rows", "long-columns", "everything"),
    case("long-tied", whole((3, 5000), 0, 900), axis=1),
    *_lone(1, nan, "float32"),
    OF_NOTHING.raises(ValueError),
]
ACCUMULATED = [
    *HALF,
    *COMPLEX,
    case("complex-as-real", plane(3), dtype=np.float64).raises(TypeError, "imaginary"),
    OF_NOTHING,
    case("uint8", whole((2, 300), 1, 256, "uint8"), axis=1),
    case("overflow", exact([2**62, 2**62, 2**62, 3])),
    case("narrow", whole(40, 1, 100, "int8"), dtype=np.int8),
    case("widened", single(5), dtype=np.float64).gives_dtype("float64"),
]
SPREADS = [
    *HALF,
    *COMPLEX,
    LARGE_HALF,
    *_several_axes(),
    *_long(-2, 2, "rows", "long-columns"),
    case("correction", real((3, 5)), axis=1, correction=1),
    case("no-freedom", exact([1.0]), correction=1),
    case("large-offset", exact([10001, 10002, 10004], "float32")),
    OF_NOTHING,
]
#: Their variances are out of range, and their standard deviations are not.
FAR_SPREADS = [
    case(label, exact([-size, size])).gives(exact(size)).has_gradient([-0.5, 0.5])
    for label, size in [("tiny", 1e-200), ("huge", 1e200)]
]
ORDERS = [
    *(case(dtype, extremes(dtype)) for dtype in HALVES),
    UNORDERED,
    case("rows", real((3, 5))),
    case("columns", real((5, 3)), axis=0, descending=True),
    case("strided", real((3, 7))).strided(),
    case("long", whole((2, 5000), 0, 900, "float32")),
    case("tied", whole((3, 40), 0, 4, "float64")),
    case("tied-descending", whole((3, 40), 0, 4, "int8"), descending=True),
    case("non-finite", np.tile(extremes("float32"), 2)),
    case("non-finite-descending", NON_FINITE, descending=True),
    case("negative-nan", exact([[1, -nan, -inf, nan, 0], [-nan, 2, nan, 1, inf]])),
    case("uint64", extremes("uint64")[::-1]),
    case("bool", mask(9)),
    case("empty", real((2, 0))),
    case("0-d", real(())).raises(ValueError),
]


def _argsort(x: Any, axis: int = -1, descending: bool = False) -> Any:
    # Ranks can be negated, as NaN and unsigned integers cannot.
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis=axis, stable=True)


def _sort(x: Any, axis: int = -1, descending: bool = False) -> Any:
    return np.take_along_axis(x, _argsort(x, axis, descending), axis)


def _top_k(x: Any, k: int, axis: int = -1) -> Any:
    order = np.take(_argsort(x, axis, descending=True), np.arange(k), axis)
    return np.take_along_axis(x, order, axis), order


def _in_float64(function: Function) -> Function:
    return lambda x, **options: function(x.astype(np.result_type(x, np.float64)), **options)


RECORDS = [
    record(
        "xp.sum",
        [
            *_several_axes(),
            *_long(-1, 2),
            *LONG_HALF,
            *ACCUMULATED,
            case("long-float64", real((2, 5000), -1, 1.2), axis=1),
            case("long-two-axes", single((40, 3, 130), -1, 2), axis=(0, 2)),
            case("long-strided", single((300, 40), -1, 2), axis=1).strided(),
        ],
    ),
    record(
        "xp.prod",
        [
            *_several_axes(),
            *_long(0.9, 1.1, "rows", "columns"),
            *ACCUMULATED,
            case("long-float64", real((2, 4100), 0.99, 1.01), axis=1),
        ],
    ),
    record("xp.max", [*_several_axes(), *EXTREME, *LIMITS]),
    record("xp.min", [*_several_axes(), *EXTREME, *LIMITS]),
    record(
        "xp.mean",
        [
            *_several_axes(),
            *_long(-1, 2, "columns", "long-rows"),
            OF_NOTHING,
            *HALF,
            *LONG_HALF,
            LARGE_HALF,
            *COMPLEX,
        ],
    ),
    record("xp.var", SPREADS, _in_float64(np.var)),
    record("xp.std", [*SPREADS, *FAR_SPREADS], _in_float64(np.std)),
    record("xp.any", [*_several_axes(), *_lone(False, True, "bool"), OF_NOTHING, IMAGINARY]),
    record("xp.all", [*_several_axes(), *_lone(True, False, "bool"), OF_NOTHING, IMAGINARY]),
    record("xp.count_nonzero", [*_several_axes(), case("long", mask(5000)), OF_NOTHING, IMAGINARY]),
    record("xp.argmax", POSITIONS),
    record("xp.argmin", POSITIONS),
    record("xp.argsort", ORDERS, _argsort),
    record("xp.sort", ORDERS, _sort),
    record(
        "xp.top_k",
        [
            case("rows", real((3, 7)), 3),
            case("columns", single((5, 2)), 5, axis=0),
            case("tied", exact([1.0, 3, 0, 3, 3]), 2).has_gradient([0, 1, 0, 1, 0]),
            case("non-finite", np.tile(extremes("float32"), 2), 17).value_only(),
            case("uint64", extremes("uint64"), 3),
            case("bool", mask(9), 4),
            case("none", real((2, 3)), 0),
            case("no-rows", real((0, 3)), 2),
            case("too-many", real(3), 4).raises(ValueError, "from 0 to 3"),
            case("negative", real(3), -1).raises(ValueError, "from 0 to 3"),
            case("complex", plane(3), 1).raises(TypeError),
        ],
        _top_k,
    ),
]
