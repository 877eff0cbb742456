"""Running sums and products, searching, distinct elements, repetition and padding."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import inf, nan

from xpgrad_conformance.cases import Function, case, record
from xpgrad_conformance.inputs import HALVES, exact, extremes, mask, plane, real, single, whole

MATRIX = real((3, 4))
RUNNING = [
    case("vector", real(7)),
    case("middle", real((2, 5, 3)), axis=-2, include_initial=True),
    case("strided", real((3, 7)), axis=1).strided(),
    case("long", single((2, 1100), 0.99, 1.01), axis=1),
    case("complex128", plane((5, 2)), axis=0),
    case("complex64", plane(5, dtype="complex64")),
    *(case(dtype, real(6, 0.5, 2, dtype)) for dtype in HALVES),
    case("int8", whole(9, -99, 99, "int8")),
    case("uint8", whole(9, 1, 99, "uint8")),
    case("narrow", whole(9, 1, 99, "int8"), dtype=np.int8),
    case("bool", mask(9)),
    case("non-finite", exact([[1, inf, -inf, 2], [1, nan, 0, 3]]), axis=1),
    case("one", real(1)),
    case("0-d", real(())),
    case("empty", real((2, 0)), axis=1, include_initial=True),
    case("no-axis", MATRIX).raises(ValueError, "needs an axis"),
]
DISTINCT = [
    case("integers", whole((5, 60), -20, 20, "int16")),
    case("floats", real((2, 3))),
    case("complex", exact([1 + 2j, 1 - 1j, 0, 1 + 2j, -1j])).value_only(),
    case("non-finite", exact([nan, 0.0, inf, -0.0, nan, -inf, inf])).value_only(),
    case("bfloat16", whole(9, 0, 4, "bfloat16")).value_only(),
    case("bool", mask(9)),
    case("0-d", real(())),
]
DISTINCT = [*(each.untraceable() for each in DISTINCT), case("empty", real((0, 2)))]
TABLE = exact([-inf, -1, 0, 0, 0, 2.5, inf, nan, nan])


def _unique(*wanted: str) -> Function:
    # Unlike its namesakes of the standard's, `numpy.unique` always sorts.
    options: dict[str, Any] = {f"return_{name}": True for name in wanted}
    return lambda x: np.unique(x, equal_nan=False, **options)


RECORDS = [
    record(
        "xp.cumulative_sum",
        [
            *RUNNING,
            case("drift", np.full(200_000, 0.1, "float32")).value_only(),
            case("stall", np.ones(5000, "float16")).value_only(),
        ],
    ),
    record(
        "xp.cumulative_prod",
        [
            *RUNNING,
            case("a-zero", exact([2.0, 0, 3, 4])).has_gradient([1, 32, 0, 0]),
            case("two-zeros", exact([0.0, 5, 0, 4])).has_gradient([6, 0, 0, 0]),
        ],
    ),
    record(
        "xp.diff",
        [
            case("rows", MATRIX),
            case("third", single((17, 19)), axis=0, n=3),
            case("ends", MATRIX, prepend=0.5, append=[[1.0, 2.0]] * 3),
            case("complex", plane(4)),
            case("uint8", whole(6, 0, 256, "uint8")),
            case("bool", mask(9)),
            case("none", MATRIX, n=0),
            case("too-many", MATRIX, n=6),
            case("negative", MATRIX, n=-1).raises(ValueError),
            case("misfit", MATRIX, append=[1.0]).raises(ValueError),
        ],
    ),
    record(
        "xp.searchsorted",
        [
            *(case(side, TABLE, extremes("float64"), side=side) for side in ("left", "right")),
            case("large", np.arange(-500, 500, 3), whole((3, 101), -600, 600, "int16")),
            case("promoted", exact([1, 2, 3]), single(9, 0, 4)),
            case("scalar", TABLE, 0, side="right"),
            case("sorter", exact([3, 1, 2]), whole(6, 0, 5), sorter=[1, 2, 0]),
            case("bfloat16", exact([0, 1, 1], "bfloat16"), extremes("bfloat16")),
            case("bool", exact([False, True]), mask(4)),
            case("empty-table", real(0), real(2)),
            case("no-values", TABLE, real((0, 2))),
            case("matrix", MATRIX, 0).raises(ValueError, "1-d"),
            case("bad-side", TABLE, 0, side="up").raises(ValueError, "side"),
            case("bad-sorter", exact([3, 1]), 0, sorter=[0, 2]).raises(IndexError),
            case("complex", plane(1), 0).raises(TypeError),
        ],
    ),
    record(
        "xp.isin",
        [
            case("integers", whole((3, 101), -40, 40), whole((4, 5), -30, 30, "int8")),
            case("inverted", whole(9), [1, 2, 3], invert=True),
            case("scalar", 2, whole(9, 0, 4)),
            case("non-finite", extremes("float64"), TABLE),
            case("complex", exact([1j, 1, 1 + 1j]), exact([1 + 1j, 2])),
            case("bool", mask(5), exact([True])),
            case("no-members", whole(3), whole(0)),
            case("empty", whole((0, 2)), whole(3)),
        ],
    ),
    record(
        "xp.unique_values",
        [
            *DISTINCT,
            case("tied", exact([2.0, 1, 2])).untraceable().has_gradient([1, 1, 0]),
        ],
        _unique(),
    ),
    *(
        record(f"xp.unique_{name}", DISTINCT, _unique(*wanted))
        for name, wanted in [
            ("counts", ["counts"]),
            ("inverse", ["inverse"]),
            ("all", ["index", "inverse", "counts"]),
        ]
    ),
    record(
        "xp.repeat",
        [
            case("flat", MATRIX, 2),
            case("middle", single((5, 7, 9)), 3, axis=-2),
            case("list", MATRIX, [2, 0, 1, 3], axis=1),
            case("array", plane(3), exact([0, 3, 1], "uint8")).untraceable(),
            case("none", MATRIX, 0, axis=0),
            case("all-zero", real(2), [0, 0]),
            case("0-d", real((), dtype="float16"), 3),
            case("negative", MATRIX, -1).raises(ValueError, "-1"),
            case("fraction", MATRIX, 1.5).raises(TypeError),
            case("misfit", MATRIX, [1, 2], axis=0).raises(ValueError),
        ],
    ),
    record(
        "xp.meshgrid",
        [
            case("xy", real(2), real(3), whole(4)),
            case("ij", real(2), plane(3), indexing="ij"),
            case("one", real(3)),
            case("empty", real(0), real(2)),
            case("bad-indexing", real(2), indexing="yx").raises(ValueError),
        ],
    ),
    record(
        "xp.pad",
        [
            case("all-round", single((17, 19)), 2),
            case("pairs", MATRIX, ((1, 0), (2, 3)), constant_values=((1, 2), (3, 4))),
            case("complex", plane(3), (0, 2), constant_values=1j),
            case("bfloat16", real(3, dtype="bfloat16"), 1, constant_values=-1.5),
            case("bool", mask(3), 1),
            *(
                case(mode, MATRIX, (2, 7), mode)
                for mode in ("edge", "reflect", "symmetric", "wrap")
            ),
            case("empty", real((0, 2)), 1),
            case("empty-edge", real(0), 1, "edge").raises(ValueError, "empty"),
            case("negative", MATRIX, -1).raises(ValueError),
            case("misfit", MATRIX, (1, 2, 3)).raises(ValueError),
            case("bad-mode", MATRIX, 1, "mirror").raises(ValueError, "mirror"),
        ],
    ),
]
