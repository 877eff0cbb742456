"""Reading and writing by position."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from xpgrad_conformance.cases import as_numpy, case, record
from xpgrad_conformance.inputs import HALVES, exact, mask, plane, real, single, whole

VECTOR, MATRIX, BLOCK = real(5), real((4, 5)), real((3, 4, 2))
ALL, BACK = slice(None), slice(None, None, -1)
SOME = exact([True, False, True, True])
TOO_HIGH, TOO_LOW = exact([0, 5]), exact([-6, 0])
SAYS_TOO_HIGH, SAYS_TOO_LOW = "5 .* axis 0 .* size 5", "-6 .* axis 0 .* size 5"


def _assigned(x: Any, value: Any, *key: Any) -> Any:
    x = x.copy()
    x[key] = value
    return x


def _incremented(x: Any, value: Any, *key: Any) -> Any:
    x = x.copy()
    x[key] += value
    return x


def _written_through_views(x: Any, value: Any) -> Any:
    x = x.copy()
    before, row, corner = x * 1, x[1], x.T[::-2, 1:]
    corner *= value
    x.reshape(-1)[7] = value
    return x, before, row


def _shifted_onto_itself(x: Any) -> Any:
    x = x.copy()
    x[1:] = x[:-1]
    x[::-1] += x
    return x


def _scattered(ufunc: np.ufunc, x: Any, indices: Any, values: Any, axis: int = 0) -> Any:
    key: Any = (*[ALL] * (axis % x.ndim), indices)
    ufunc.at(x, key, values)
    return x


RECORDS = [
    as_numpy(
        "Array.__getitem__",
        lambda x, *key: x[key],
        [
            case("integer", MATRIX, -1),
            case("element", MATRIX, 1, 2),
            case("slices", MATRIX, slice(1, 3), slice(None, None, 2)),
            case("backwards", MATRIX, BACK, slice(3, 0, -2)),
            case("past-the-end", VECTOR, slice(2, 99)),
            case("empty-slice", MATRIX, slice(3, 1)),
            case("large-slice", single((40, 33)), slice(3, None, 2), slice(30, 2, -1)),
            case("new-axes", BLOCK, None, ..., 0, None),
            case("0-d", real(()), ...),
            case("list", VECTOR, [2, 0, -1, 2]),
            case("empty-list", MATRIX, []),
            case("array", MATRIX, whole((2, 3), -4, 4)),
            case("0-d-array", MATRIX, exact(2)),
            case("traced-integer", MATRIX, np.int64(-2)),
            case("uint8", real(300), exact([255, 0], "uint8")),
            case("int8", real(300), exact([-128, 127], "int8")),
            case("columns", MATRIX, ALL, whole(3, 0, 5)),
            case("strided", real((4, 7)), whole(5, 0, 4), BACK).strided(),
            case("pairs", MATRIX, whole((3, 1), 0, 4), whole(2, -5, 5)),
            case("apart", BLOCK, whole(5, 0, 3), ALL, whole(5, 0, 2)),
            case("integer-apart", BLOCK, 1, ALL, whole(5, 0, 2)),
            case("many-repeats", single((7, 33)), whole(600, 0, 7)),
            case("empty-mask", MATRIX, mask(0)),
            case("complex", plane(5), exact([1, 3, 1])),
            case("bfloat16", real(5, dtype="bfloat16"), exact([4, 0, 4])),
            case("of-bools", mask(5), whole(9, 0, 5)),
            case("no-indices", MATRIX, whole(0)),
            case("of-empty-rows", real((3, 0)), whole(2, 0, 3)),
            case("constant-mask", MATRIX, [True, False, True, True]),
            case("mask", MATRIX, SOME).untraceable(),
            case("full-mask", MATRIX, mask((4, 5))).untraceable(),
            case("false-mask", MATRIX, np.zeros(4, bool)).untraceable(),
            case("0-d-mask", VECTOR, exact(True)).untraceable(),
            case("mask-and-array", MATRIX, SOME, whole(3, 0, 5)).untraceable(),
            case("integer-too-high", VECTOR, 5).raises(IndexError, SAYS_TOO_HIGH),
            case("list-too-high", VECTOR, [5]).raises(IndexError, SAYS_TOO_HIGH),
            case("traced-too-high", VECTOR, np.int64(5)).raises(IndexError, SAYS_TOO_HIGH),
            case("too-high", VECTOR, TOO_HIGH).raises(IndexError, SAYS_TOO_HIGH),
            case("too-low", VECTOR, TOO_LOW).raises(IndexError, SAYS_TOO_LOW),
            case("far-too-high", VECTOR, exact([2**40])).raises(IndexError, str(2**40)),
            case("uint64-too-high", VECTOR, exact([2**64 - 1], "uint64")).raises(IndexError),
            case("last-of-many", real(4999), np.arange(5000)).raises(IndexError, "4999"),
            case("second-axis", MATRIX, exact([0, 0]), TOO_HIGH).raises(IndexError, "axis 1"),
            case("into-empty", real(0), exact([0])).raises(IndexError),
            case("too-high-in-empty-rows", real((5, 0)), TOO_HIGH).raises(IndexError),
            case("too-many", VECTOR, 0, 0).raises(IndexError),
            case("floats", VECTOR, real(2)).raises(IndexError),
            case("mask-misfit", VECTOR, SOME).raises(IndexError),
            case("arrays-misfit", MATRIX, whole(2, 0, 4), whole(3, 0, 4)).raises(IndexError),
        ],
        runs="slice gather check",
    ),
    as_numpy(
        "Array.__setitem__",
        _assigned,
        [
            case("element", MATRIX, real(()), 1, -2),
            case("scalar", single((4, 5)), 0.5, ALL, 0),
            case("broadcast", MATRIX, real(3), slice(1, 3), slice(None, None, 2)),
            case("backwards", MATRIX, real((4, 2)), BACK, slice(3, 0, -2)),
            case("everything", MATRIX, real(5), ...),
            case("large", single((40, 33)), single((19, 33)), slice(3, None, 2)),
            case("empty-slice", MATRIX, real(5), slice(2, 2)),
            case("0-d", real(()), real(()), ...),
            case("cast", whole(4), exact([1.9, -1.9]), slice(2)),
            case("array", MATRIX, real((2, 5)), exact([3, -4])),
            case("list", VECTOR, real(2), [4, 1]),
            case("traced-integer", MATRIX, real(5), np.int64(2)),
            case("apart", BLOCK, real((2, 4)), exact([2, 0]), ALL, exact([0, 1])),
            case("last-wins", VECTOR, real(4), exact([1, 3, 1, -4])),
            case("last-of-many-wins", single((7, 3)), single((5000, 3)), whole(5000, 0, 6)),
            case("of-bools", mask(5), mask(9), whole(9, 0, 5)),
            case("complex", plane(5), real(3), exact([1, 3, 1])),
            case("bfloat16", real(5, dtype="bfloat16"), real(2, dtype="bfloat16"), exact([4, 0])),
            case("complex-into-real", VECTOR, plane(()), 0).raises(TypeError, "imaginary"),
            case("complex-scalar-into-real", VECTOR, 1j, 0).raises(TypeError, "imaginary"),
            case("no-indices", VECTOR, 1.0, whole(0)),
            case("mask-scalar", MATRIX, real(()), mask((4, 5))),
            case("mask-row", MATRIX, real(5), SOME),
            case("0-d-mask", VECTOR, 1.0, exact(True)),
            case("mask-values", MATRIX, real((3, 5)), SOME).untraceable(),
            case("too-high", VECTOR, 1.0, TOO_HIGH).raises(IndexError, SAYS_TOO_HIGH),
            case("too-low", VECTOR, 1.0, TOO_LOW).raises(IndexError, SAYS_TOO_LOW),
            case("misfit", MATRIX, real(4), 0).raises(ValueError),
        ],
        runs="update_slice scatter_set",
    ),
    as_numpy(
        "increment",
        _incremented,
        [
            case("slice", MATRIX, real(5), slice(1, 3)),
            case("repeats-count-once", VECTOR, real(3), exact([1, 1, 4])),
        ],
    ),
    as_numpy("write-through-views", _written_through_views, [case("matrix", MATRIX, real(()))]),
    as_numpy("overlapping-write", _shifted_onto_itself, [case("large", single(1000))]),
    record(
        "xp.take",
        [
            case("flat", MATRIX, whole(6, -20, 20)),
            case("middle", BLOCK, whole(5, -4, 4), axis=1),
            case("large", single((9, 300)), whole(400, 0, 300, "int32"), axis=-1),
            case("list", VECTOR, [1, 1]),
            case("empty", MATRIX, whole(0), axis=1),
            case("too-high", VECTOR, TOO_HIGH).raises(IndexError, SAYS_TOO_HIGH),
            case("too-low", VECTOR, TOO_LOW).raises(IndexError, SAYS_TOO_LOW),
            case("floats", VECTOR, real(2)).raises(TypeError),
        ],
    ),
    record(
        "xp.take_along_axis",
        [
            case("rows", MATRIX, whole((4, 3), -5, 5), axis=-1),
            case("broadcast", BLOCK, whole((1, 5, 2), 0, 4), axis=1),
            case("broadcast-source", real((1, 5)), whole((3, 2), 0, 5), axis=1),
            case("labels", single((300, 10)), whole((300, 1), 0, 10), axis=1),
            case("empty", MATRIX, whole((4, 0)), axis=1),
            case("too-high", VECTOR, TOO_HIGH, axis=0).raises(IndexError, SAYS_TOO_HIGH),
            case("too-low", VECTOR, TOO_LOW, axis=0).raises(IndexError, SAYS_TOO_LOW),
            case("misfit", MATRIX, whole(2, 0, 2), axis=0).raises(ValueError),
        ],
    ),
    record(
        "xp.scatter_add",
        [
            case("repeats", VECTOR, exact([1, -4, 3, 1]), real(4)),
            case("middle", BLOCK, whole((2, 3), -4, 4), real((3, 2, 3, 2)), axis=1),
            case("scalar", single(5), whole(9, 0, 5), 1.0),
            case("crowded", single((3, 5)), whole(600, 0, 3), single((600, 5), 0, 2)),
            case("complex", plane(3), whole(7, 0, 3), plane(7)),
            *(case(d, real(2, dtype=d), whole(900, 0, 2), real(900, 1, 2, d)) for d in HALVES),
            case("small-terms", exact([0.0, 0]), exact([0, 1, 1]), exact([1e20, 1e-9, 1e-9])),
            case("non-finite", exact([0.0, 0, 0]), exact([0, 1, 2]), exact([np.inf, 1, np.nan])),
            *(
                case(dtype, whole(5, 0, 99, dtype), whole(300, 0, 5), whole(300, 0, 99, dtype))
                for dtype in ("int8", "uint16", "int32", "int64")
            ),
            case("empty", VECTOR, whole(0), real(0)),
            case("too-high", VECTOR, TOO_HIGH, real(2)).raises(IndexError, SAYS_TOO_HIGH),
            case("too-low", VECTOR, TOO_LOW, real(2)).raises(IndexError, SAYS_TOO_LOW),
            case("misfit", VECTOR, exact([0, 1]), real(3)).raises(ValueError),
        ],
        partial(_scattered, np.add),
    ),
    record(
        "xp.scatter_max",
        [
            case("repeats", VECTOR, exact([1, -4, 3, 1]), real(4)),
            case("middle", BLOCK, whole((2, 3), -4, 4), real((3, 2, 3, 2)), axis=1),
            case("crowded", single((3, 5)), whole(600, 0, 3), single((600, 5))),
            case("tied", exact([1.0, 5]), exact([0, 0, 1]), exact([1.0, 1, 0])).has_gradient(
                [1 / 3, 1], [1 / 3, 1 / 3, 0]
            ),
            case(
                "non-finite",
                exact([np.nan, 0, -np.inf, 0]),
                exact([0, 1, 1, 3]),
                exact([1, np.nan, 2, np.inf]),
            ),
            case("bfloat16", exact([0, 3], "bfloat16"), exact([0, 1]), exact([1, 2], "bfloat16")),
            *(
                case(d, whole(5, 0, 50, d), whole(9, 0, 5), whole(9, 0, 99, d))
                for d in ("int8", "int64")
            ),
            case("empty", VECTOR, whole(0), real(0)),
            case("too-high", VECTOR, TOO_HIGH, real(2)).raises(IndexError, SAYS_TOO_HIGH),
            case("complex", plane(2), exact([0]), plane(1)).raises(TypeError),
        ],
        partial(_scattered, np.maximum),
    ),
    record(
        "xp.nonzero",
        [
            case("bool", mask((17, 19))).untraceable(),
            case("floats", exact([0.0, np.nan, -0.0, 2.0])).untraceable(),
            case("none", np.zeros(3)).untraceable(),
            case("0-d", real(())).raises(ValueError),
        ],
    ),
]
