"""Functions that make arrays, change their dtypes, or describe those."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import inf, nan

from xpgrad import xp
from xpgrad_conformance.cases import Function, Record, case, fact, record
from xpgrad_conformance.inputs import (
    COMPLEXES,
    FLOATS,
    HALVES,
    INTEGERS,
    exact,
    extremes,
    plane,
    real,
    single,
    whole,
)

DTYPES = ("bool", *INTEGERS, *FLOATS)
SHAPES = [
    case("matrix", (3, 101)),
    case("0-d", (), dtype=np.float32),
    case("empty", (0, 2), dtype=np.int8),
    case("bool", 3, dtype=np.bool_),
    *(case(dtype, 2, dtype=np.dtype(dtype)).gives_dtype(dtype) for dtype in (*HALVES, *COMPLEXES)),
    case("negative", (2, -1)).raises(ValueError),
]
LIKE = [case("float32", single((2, 3))), case("other-dtype", real(()), dtype=np.int16)]
TRIANGLES = [
    case("square", real((3, 3))),
    case("batched", single((2, 17, 19)), k=2),
    case("below", whole((4, 3), dtype="int8"), k=-1),
    case("non-finite", exact([[nan, inf], [-inf, nan]])),
    case("bool", np.ones((2, 3), bool)),
    case("complex", plane((2, 3))),
    case("far", real((2, 3)), k=-5),
    case("1-d", real(3)).raises(ValueError),
]


def _casts(astype: Function) -> Function:
    return lambda x, *dtypes: tuple(astype(x, np.dtype(dtype)) for dtype in dtypes)


def _answer(name: str, question: Function, *cases: tuple[Any, ...]) -> Record:
    """A function that gives no array. `question(namespace, *args)` gives numbers that it led to."""
    return record(
        f"xp.{name}",
        [case("-".join(args), *args) for args in cases],
        lambda *args: np.asarray(question(np, *args)),
        lambda *args: xp.asarray(question(xp, *args)),
    )


def _default_dtypes(namespace: Any, kind: str) -> int:
    return DTYPES.index(str(namespace.__array_namespace_info__().default_dtypes()[kind]))


RECORDS = [
    record(
        "xp.asarray",
        [
            case("array", real((2, 3))),
            case("copy", single(3), copy=True),
            case("narrowed", real(3), dtype=np.float32).value_only(),
            case("list", [[1, 2], [3, 4]]),
            case("mixed-list", [True, 2, 3.5]),
            case("empty-list", []),
            case("float", 0.1),
            case("traced-float", np.float64(0.1)),
            case("largest", 2**64 - 1, dtype=np.uint64),
            case("complex-list", [1, 2j]),
            case("complex-as-real", plane(2), dtype=np.float64).raises(TypeError, "imaginary"),
            case("complex-list-as-real", [1j], dtype=np.float64).raises(TypeError, "imaginary"),
            case("ragged", [[1], [2, 3]]).raises(ValueError),
            case("needs-copy", real(3), dtype=np.float32, copy=False).raises(ValueError),
        ],
        runs="transfer",
    ),
    record(
        "list-of-arrays",
        [case("0-d", real(()), real(()))],
        lambda a, b: np.asarray([[a, 1.0], [b, a]]),
        lambda a, b: xp.asarray([[a, 1.0], [b, a]]),
    ),
    record(
        "xp.from_dlpack", [case("matrix", real((2, 3))), case("list", [1]).raises(AttributeError)]
    ),
    record("xp.zeros", SHAPES),
    record("xp.ones", SHAPES),
    record("xp.empty", SHAPES, np.zeros),
    record(
        "xp.full",
        [
            case("float", (2, 3), -inf),
            case("int", 300, 7),
            case("bool", 2, True),
            case("float32", 2, 0.1, dtype=np.float32),
            case("traced", 2, np.float64(1.5)),
            case("array", (2, 3), real(())),
        ],
    ),
    record("xp.zeros_like", LIKE),
    record("xp.ones_like", LIKE),
    record("xp.empty_like", LIKE, np.zeros_like),
    record("xp.full_like", [case("nan", exact([1.0]), nan), case("int8", extremes("int8"), 7)]),
    record(
        "xp.arange",
        [
            case("stop", 300),
            case("down", 10, -3, -4),
            case("floats", 0.5, 2.0, 0.25),
            case("float32", 5, dtype=np.float32),
            case("beyond-float64", 2**60, 2**60 + 3),
            case("empty", 3, 3),
            case("no-step", 0, 3, 0).raises(ValueError),
        ],
        runs="iota",
    ),
    record(
        "xp.linspace",
        [
            case("closed", -1, 2, 301),
            case("open", 0, 1, 4, endpoint=False, dtype=np.float32),
            case("arrays", real(()), real(()), 5),
            case("complex", 1j, 2, 5),
            case("one", 2, 3, 1),
            case("empty", 2, 3, 0),
            case("negative", 0, 1, -1).raises(ValueError),
        ],
    ),
    record(
        "xp.eye",
        [
            case("square", 17),
            case("far", 2, k=2**70),
            case("shifted", 3, 4, k=-1, dtype=np.int8),
            case("empty", 0, 2),
        ],
    ),
    record("xp.tril", TRIANGLES),
    record("xp.triu", TRIANGLES),
    record(
        "xp.astype",
        [
            *(case(dtype, extremes(dtype), *DTYPES) for dtype in ("bool", *INTEGERS)),
            # A float outside the range of an integer dtype has no specified result.
            *(case(d, exact([0, 0.9, 1.5, 2.5, 127.9], d), "bool", *INTEGERS) for d in FLOATS),
            case("negative", exact([-0.9, -1.5, -128.0]), "int8", "int32", "int64"),
            case("large", exact([2.0**63 + 2048, 2.0**53]), "uint64"),
            case("to-bool", extremes("float32"), "bool"),
            case("widened", single(5), "float64").gives_dtype("float64"),
            *(case(f"from-{d}", extremes(d), "float32", "bool") for d in HALVES),
            case("complex-to-bool", exact([0, 1j, 1]), "bool"),
            case("complex-to-real", plane(3), "float64").raises(TypeError, "imaginary"),
            case("narrowed", extremes("float64"), "float32"),
            case("narrowed-gradient", exact([0.1, 3.0]), "float32").has_gradient([1, 1]),
        ],
        _casts(np.astype),
        _casts(xp.astype),
        runs="cast",
    ),
    # Finite differences see nothing through a rounding, so this oracle leaves that to the runner.
    record(
        "inexact-casts",
        [case(dtype, real(5), dtype).gives_dtype(dtype) for dtype in (*HALVES, *COMPLEXES)],
        lambda x, dtype: x,
        xp.astype,
    ),
    fact(
        "xp.result_type",
        lambda *kinds: xp.zeros((), dtype=xp.result_type(*kinds)),
        case("integers", xp.int8, xp.uint8).gives(np.int16(0)),
        case("integer-and-float", xp.int64, xp.float32).gives(np.float32(0)),
        case("weak", whole(2, dtype="int8"), 1).gives(np.int8(0)),
        case("halves", xp.float16, xp.bfloat16).gives(np.float32(0)),
        case("none-fits", xp.int64, xp.uint64).raises(TypeError),
    ),
    _answer(
        "can_cast",
        lambda ns, a, b: ns.can_cast(np.dtype(a), np.dtype(b)),
        ("uint8", "int16"),
        ("int8", "uint64"),
        ("float64", "float32"),
    ),
    _answer(
        "isdtype",
        lambda ns, dtype, kind: ns.isdtype(np.dtype(dtype), kind),
        ("uint8", "integral"),
        ("bool", "numeric"),
    ),
    _answer(
        "finfo",
        lambda ns, dtype: float(ns.finfo(np.dtype(dtype)).eps),
        ("float32",),
        ("float16",),
        ("complex64",),
    ),
    _answer("iinfo", lambda ns, dtype: ns.iinfo(np.dtype(dtype)).min, ("int16",)),
    _answer("__array_namespace_info__", _default_dtypes, ("integral",), ("indexing",)),
]
