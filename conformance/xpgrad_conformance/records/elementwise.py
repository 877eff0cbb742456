"""Elementwise functions: one line each, from which the cases follow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy import inf, nan

from xpgrad import xp
from xpgrad_conformance.cases import Case, Function, Record, case, fact, record
from xpgrad_conformance.inputs import (
    FLOATS,
    HALVES,
    Draw,
    Range,
    exact,
    extremes,
    mask,
    pairs,
    plane,
    real,
    single,
    whole,
)

#: More elements than a GPU block has threads, and no multiple of a vector's width.
BLOCKS = (3, 101)
ANYWHERE, POSITIVE, INSIDE = (-2.0, 2.0), (0.3, 3.0), (-0.9, 0.9)
#: A narrow and a wide signed dtype, and an unsigned one.
SOME_INTEGERS = ("int8", "int64", "uint32")
#: For what processors do differently at each width.
MORE_INTEGERS = ("int8", "int32", "int64", "uint8", "uint64")
WITH_BOOL = ("bool", *SOME_INTEGERS)
#: Compiled code approximates float32 functions piece by piece, and each piece can be wrong.
SWEEP = np.outer([1, -1], [*np.geomspace(1e-6, 85, 500), *np.geomspace(110, 1e9, 50)]).astype("f4")

REAL_ONLY = {
    *("atan2", "ceil", "copysign", "floor", "floor_divide", "greater", "greater_equal", "hypot"),
    *("less", "less_equal", "logaddexp", "maximum", "minimum", "nextafter", "remainder"),
    *("signbit", "trunc"),
}


def _off_the_steps(domain: Range, dtype: str) -> Draw:
    """Half precision has so few numbers that a random one may well be whole."""
    points = np.linspace(*domain, 12)[1:-1]
    return Draw(lambda rng: rng.permutation(points).astype(dtype), ordinary=True)


def unary_cases(domain: Range = ANYWHERE, dtypes: Sequence[str] = ()) -> Iterator[Case]:
    """`dtypes` are those that are kept, beside the floating ones. Without any, integers widen."""
    yield case("float32", single(BLOCKS, *domain))
    yield case("strided", real((3, 7), *domain)).strided()
    yield case("0-d", single((), *domain))
    yield case("empty", real((0, 3), *domain))
    yield from (case(f"{dtype}-extremes", extremes(dtype)) for dtype in (*FLOATS, *dtypes))
    yield from (case(dtype, _off_the_steps(domain, dtype)) for dtype in HALVES)
    if not dtypes:
        yield case("integers", whole(5, dtype="int32"))
        yield case("sweep", SWEEP).value_only()


def _complex_cases(name: str, count: int) -> list[Case]:
    if name in REAL_ONLY:
        return [case("complex", *[plane(3)] * count).raises(TypeError)]
    return [
        case("complex128", *[plane(6)] * count),
        case("complex64", *[plane(17, 0.3, 1.2, "complex64")] * count),
    ]


def unary(name: str, domain: Range = ANYWHERE, dtypes: Sequence[str] = (), *more: Case) -> Record:
    return record(f"xp.{name}", [*unary_cases(domain, dtypes), *_complex_cases(name, 1), *more])


def binary(
    name: str,
    left: Range = ANYWHERE,
    right: Range = ANYWHERE,
    dtypes: Sequence[str] = (),
    more: Sequence[Case] = (),
    oracle: Function | None = None,
) -> Record:
    cases = [
        case("float32", single(BLOCKS, *left), single(BLOCKS, *right)),
        case("broadcast", real((2, 1, 4), *left), real((3, 1), *right)),
        case("strided-and-0-d", single((3, 7), *left), real((), *right)).strided(),
        case("scalar", np.float64(1.25), single(5, *right)),
        case("empty", real((0, 3), *left), real(3, *right)),
        *(case(f"{dtype}-extremes", *pairs(extremes(dtype))) for dtype in (*FLOATS, *dtypes)),
        case("misfit", real(3), real(4)).raises(ValueError, r"\(3,\) and \(4,\)"),
        *(case(dtype, real(9, *left, dtype), real(9, *right, dtype)) for dtype in HALVES),
        *_complex_cases(name, 2),
    ]
    return record(f"xp.{name}", [*cases, *more], oracle)


def bitwise(name: str, dtypes: Sequence[str], *more: Case) -> Record:
    cases = [
        case("broadcast", whole(BLOCKS, -99, 99, "int32"), whole(101, 0, 9, "uint8")),
        case("scalar", whole((), -99, 99, "int16"), 3),
        case("empty", whole((0, 2)), whole(2)),
        *(case(f"{dtype}-extremes", *pairs(extremes(dtype))) for dtype in dtypes),
        case("floats", real(3), real(3)).raises(TypeError),
    ]
    return record(f"xp.{name}", [*cases, *more])


def logical(name: str) -> Record:
    cases = [
        case("bool", *pairs(extremes("bool"))),
        case("broadcast", mask(BLOCKS), mask(101)),
        case("numbers", *pairs(exact([0.0, -0.0, 0.5, nan]), exact([0, 256]))),
    ]
    return record(f"xp.{name}", cases)


def _power(base: Any, exponent: Any) -> Any:
    # With arrays on both sides, NumPy takes no shortcut such as the square root for one half.
    dtype = np.result_type(base, exponent)
    return np.power(*(x.astype(dtype, "C") for x in np.broadcast_arrays(base, exponent)))


NO_BOOLS = case("bool", mask(3), mask(3)).raises(TypeError)
PROMOTIONS = [
    case("int8-and-uint8", extremes("int8")[:, None], extremes("uint8")),
    case("int64-and-float32", whole(4), single(4)),
    case("bool-and-int8", mask(4), whole(4, dtype="int8")),
    case("int8-and-int", extremes("int8"), 100),
    case("int8-and-float", extremes("int8"), 0.5),
    case("int8-and-traced-int", extremes("int8"), np.int64(100)),
    case("int8-and-large-int", extremes("int8"), 300).raises(OverflowError),
    case("int8-and-large-traced-int", extremes("int8"), np.int64(300)).raises(OverflowError),
    case("int64-and-uint64", whole(2), whole(2, 0, dtype="uint64")).raises(TypeError),
    case("float16-and-bfloat16", real(4, dtype="float16"), real(4, dtype="bfloat16")),
    case("bfloat16-and-float", real(4, dtype="bfloat16"), 0.5),
    case("float64-and-complex64", real(4), plane(4, dtype="complex64")),
    case("float32-and-complex", single(4), 1j),
    case("text", real(2), "one").raises(TypeError),
]
# A compiler treats a constant on the right as a case of its own.
CONSTANT_DIVISORS = [
    *(case(f"int32-by-{n}", extremes("int32"), n) for n in (-3, -1, 0, 4)),
    case("float32-by-0", extremes("float32"), 0.0),
    case("nearly-whole", exact([1.0, 6.0, -1.0]), exact([0.1, 0.2, 0.1])),
]
POWERS = [
    *(case(f"to-{n}", extremes("float32"), n) for n in (-2, -1, -0.5, 0, 0.5, 1, 2, 3)),
    *(
        case(dtype, *pairs(extremes(dtype), exact([0, 1, 2, 7, 63, 64, 127], dtype)))
        for dtype in MORE_INTEGERS
    ),
    case("to-traced-half", extremes("float64"), np.float64(0.5)),
    case("to-broadcast-half", extremes("float64"), exact([0.5])),
    case("to-half-by-row", extremes("float64"), exact([[0.5], [2.0]])),
    case("square", real(5), 2),
    case("of-complex-zero", exact([0j, 0j, 0j]), exact([0, 2, 0.5 + 0j])).value_only(),
    case("complex-cube", plane(5), 3),
    case("integer-cube", extremes("int32"), 3),
    case("negative-power", exact([2, 2]), exact([1, -1])).raises(ValueError, "-1"),
    case("negative-constant-power", exact([2]), -1).raises(ValueError, "-1"),
]
SHIFTS = [case(f"by-{n}", extremes("int32"), n) for n in (31, 32, -1)]
CORNERS = case(
    "complex-corners",
    exact(
        [0j, 3 + 4j, complex(inf, 1), complex(1, -inf), complex(nan, 1), complex(0, nan), 1e200j]
    ),
).value_only()
TINY = exact([1e-10 + 2e-10j, -3e-12j])
#: The sign of a computed NaN is not specified, so these leave NaN out.
SIGNED = {dtype: extremes(dtype)[1:] for dtype in (*FLOATS, *HALVES)}


def _nextafter_cases() -> Iterator[Case]:
    """In units of the last place, which the tolerance of a value would not notice."""
    for dtype in (*FLOATS, *HALVES):
        starts = exact([1, -1, 1.5, 2, 3, 255, -0.75, 1000], dtype)
        x, goal = pairs(starts, exact([inf, -inf, 0, 1], dtype))
        yield case(dtype, x, goal).gives(np.nextafter(x, goal) - x).value_only()
    x, goal = pairs(extremes("float16"))
    with np.errstate(all="ignore"):
        steps = np.nextafter(x, goal) - x
    yield case("float16-extremes", x, goal).gives(steps).value_only()


RECORDS = [
    binary("add", dtypes=WITH_BOOL, more=PROMOTIONS),
    binary("subtract", dtypes=SOME_INTEGERS, more=[NO_BOOLS]),
    binary("multiply", dtypes=WITH_BOOL, more=[case("by-0", extremes("float32"), 0.0)]),
    binary("divide", right=POSITIVE, dtypes=["int32"]),
    binary("floor_divide", right=POSITIVE, dtypes=MORE_INTEGERS, more=CONSTANT_DIVISORS),
    binary("remainder", right=POSITIVE, dtypes=MORE_INTEGERS, more=CONSTANT_DIVISORS),
    binary("pow", left=POSITIVE, more=POWERS, oracle=_power),
    binary("hypot"),
    binary("atan2"),
    binary("logaddexp"),
    binary("maximum", dtypes=WITH_BOOL),
    binary("minimum", dtypes=WITH_BOOL),
    unary("negative", ANYWHERE, SOME_INTEGERS, case("bool", mask(3)).raises(TypeError)),
    unary("positive", dtypes=["int8"]),
    unary("abs", ANYWHERE, WITH_BOOL, CORNERS, case("origin", exact([0j])).has_gradient([0])),
    unary("sign", ANYWHERE, SOME_INTEGERS, CORNERS),
    *(unary(name, ANYWHERE, ["int8"], CORNERS) for name in ["real", "imag", "conj"]),
    record("xp.signbit", [case("integers", whole(9)), *(case(d, x) for d, x in SIGNED.items())]),
    record(
        "xp.copysign",
        [
            case("broadcast", real((2, 1, 4)), single((3, 1))),
            case("scalar", single(BLOCKS), -0.0),
            *(case(dtype, *pairs(x)).value_only() for dtype, x in SIGNED.items()),
            *_complex_cases("copysign", 2),
        ],
    ),
    record(
        "xp.nextafter",
        [
            case("broadcast", real((2, 4)), real(4)),
            case("extremes", *pairs(extremes("float64"))).value_only(),
            case("float16", real(5, dtype="float16"), inf),
            *_complex_cases("nextafter", 2),
        ],
    ),
    fact("spacing", lambda x, goal: xp.nextafter(x, goal) - x, *_nextafter_cases()),
    unary("square", dtypes=["int8"]),
    record(
        "xp.reciprocal", [*unary_cases(POSITIVE), *_complex_cases("reciprocal", 1)], lambda x: 1 / x
    ),
    unary("sqrt", POSITIVE),
    unary("exp"),
    unary("expm1", ANYWHERE, (), case("tiny", TINY).gives(TINY + TINY**2 / 2)),
    unary("log", POSITIVE),
    unary(
        "log1p",
        (-0.7, 2.0),
        (),
        case("tiny", TINY).gives(TINY - TINY**2 / 2),
        case("small", plane(6, -0.3, 0.3)),
    ),
    unary("log2", POSITIVE),
    unary("log10", POSITIVE),
    unary("sin", (-7.0, 7.0)),
    unary("cos", (-7.0, 7.0)),
    unary("tan", (-1.3, 1.3)),
    unary("asin", INSIDE),
    unary("acos", INSIDE),
    unary("atan"),
    unary("sinh"),
    unary("cosh"),
    unary("tanh"),
    unary("asinh"),
    unary("acosh", (1.2, 4.0)),
    unary("atanh", INSIDE),
    *(unary(name, dtypes=["int64"]) for name in ["floor", "ceil", "trunc", "round"]),
    *(unary(name, ANYWHERE, (), CORNERS) for name in ["isnan", "isinf", "isfinite"]),
    *(binary(name, dtypes=["bool", "uint32"]) for name in ["equal", "not_equal"]),
    *(binary(name, dtypes=WITH_BOOL) for name in ["less", "less_equal"]),
    *(binary(name, dtypes=["bool"]) for name in ["greater", "greater_equal"]),
    *(logical(name) for name in ["logical_and", "logical_or", "logical_xor"]),
    record("xp.logical_not", [case(d, extremes(d)) for d in ("bool", "int16", "float32")]),
    *(bitwise(f"bitwise_{name}", ["bool", "int64"]) for name in ["and", "or", "xor"]),
    record("xp.bitwise_invert", [case(dtype, extremes(dtype)) for dtype in WITH_BOOL]),
    bitwise("bitwise_left_shift", MORE_INTEGERS, *SHIFTS, NO_BOOLS),
    bitwise("bitwise_right_shift", MORE_INTEGERS, *SHIFTS, NO_BOOLS),
    record(
        "xp.where",
        [
            case("float32", mask(BLOCKS), single(BLOCKS), single(BLOCKS)),
            case("broadcast", mask((3, 1)), real(4), single((2, 1, 1))),
            case("0-d-condition", exact(True), real(3), real(())),
            case("constant-condition", False, real(3), real(3)),
            case("scalars", mask(5), 1.5, 0),
            case("scalar-and-float32", mask(5), single(5), 0.0),
            case("extremes", mask((23, 23)), *pairs(extremes("float32"))),
            case("integers", mask(5), whole(5, dtype="int8"), whole(5, dtype="int32")),
            case("bool", mask(9), mask(9), mask(9)),
            case("complex", mask(5), plane(5), real(5)),
            case("bfloat16", mask(5), real(5, dtype="bfloat16"), 0.0),
            case("empty", mask((0, 2)), real(2), real(())),
            case("misfit", mask(3), real(4), real(4)).raises(ValueError),
        ],
    ),
    record(
        "xp.clip",
        [
            case("float32", single(BLOCKS), -1.0, 0.5),
            case("arrays", real((3, 4)), real(4, -1, 0), real((3, 1), 0, 1)),
            case("below", real(6), min=0.0),
            case("above", real(6), max=0.0),
            case("no-bounds", real(3)),
            case("crossed", real(6), 1.0, -1.0),
            case("extremes", *pairs(extremes("float64")), inf),
            case("integers", extremes("int8"), -2, 7),
            case("beyond-the-dtype", extremes("uint8"), -1, 300),
            case("wider-bounds", single(6), real((), -1, 0), 1.0).gives_dtype("float32"),
            case("float16", real(9, dtype="float16"), -1.0, 0.5),
            case("complex", plane(3), 0, 1).raises(TypeError),
        ],
    ),
]
