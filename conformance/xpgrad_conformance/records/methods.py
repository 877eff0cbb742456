"""The operators and methods of `Array`. What they compute is tested with the functions."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from xpgrad import xp
from xpgrad_conformance.cases import Case, Function, Record, as_numpy, case, fact
from xpgrad_conformance.inputs import exact, plane, real, single, whole

MATRIX = real((3, 4))
FLOATING = case("floats", single((3, 3), 0.5, 2), single((3, 3), 0.5, 2), 1.5)
INTEGRAL = case("integers", whole(6, 1, 6, "int16"), whole(6, 1, 4, "int16"), 3)


def arithmetic(name: str, *cases: Case) -> Record:
    """An operator in its three forms: plain, reflected and in place."""
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")

    def forms(a: Any, b: Any, constant: Any) -> Any:
        target = a.copy()
        in_place(target, b)
        return plain(a, b), plain(constant, b), target

    return as_numpy(f"Array.__{name}__", forms, cases)


def special(name: str, *args: Any) -> Record:
    return as_numpy(f"Array.__{name}__", getattr(operator, name), [case("plain", *args)])


def method(name: str, *cases: Case) -> Record:
    return as_numpy(
        f"Array.{name}", lambda x, *args, **options: getattr(x, name)(*args, **options), cases
    )


def changing(name: str, change: Function, *cases: Case) -> Record:
    """A method that works in place."""

    def changed(x: Any, *args: Any) -> Any:
        x = x.copy()
        change(x, *args)
        return x

    return as_numpy(f"Array.{name}", changed, cases)


def _exported(x: Any) -> Any:
    return x + np.from_dlpack(x, device="cpu").tolist()


def _branching(x: Any) -> Any:
    return x * 2 if x.sum() > 0 else x * 3


def _written_through_broadcast(x: Any) -> Any:
    xp.broadcast_to(x, (2, *x.shape))[0] = 1
    return x


RECORDS = [
    arithmetic(
        "add",
        FLOATING,
        INTEGRAL,
        case("would-grow", real(3), real((2, 3)), 1).raises(ValueError),
        case("would-turn-floating", whole(3), real(3), 1).raises(TypeError),
    ),
    *(arithmetic(name, FLOATING, INTEGRAL) for name in ["sub", "mul", "floordiv", "mod", "pow"]),
    arithmetic("truediv", FLOATING),
    arithmetic("matmul", case("floats", real((2, 2)), real((2, 2)), [[1.0, 2.0]])),
    *(arithmetic(name, INTEGRAL) for name in ["and", "or", "xor", "lshift", "rshift"]),
    *(special(name, exact([1, 2, 3]), 2) for name in ["lt", "le", "gt", "ge", "eq", "ne"]),
    *(special(name, MATRIX) for name in ["neg", "pos", "abs"]),
    special("invert", whole(4)),
    *(
        method(name, case("all", MATRIX), case("axis", MATRIX, 1, keepdims=True))
        for name in ["sum", "prod", "max", "min", "mean", "any", "all", "argmax", "argmin"]
    ),
    *(method(name, case("ddof", MATRIX, 0, ddof=1)) for name in ["var", "std"]),
    method("reshape", case("sizes", MATRIX, 2, -1), case("tuple", MATRIX, (6, 2))),
    method(
        "transpose",
        case("reversed", real((2, 3, 4))),
        case("axes", real((2, 3, 4)), 1, 0, 2),
        case("none", MATRIX, None),
    ),
    as_numpy(
        "computed-shape",
        lambda x: x.reshape(np.array([2, 3, 2])).transpose(np.argsort([2, 0, 1])),
        [case("numpy-arrays", MATRIX)],
    ),
    method("ravel", case("strided", MATRIX).strided()),
    method("flatten", case("matrix", MATRIX)),
    method("squeeze", case("all", real((1, 3, 1)))),
    method(
        "astype",
        case("to-integers", MATRIX, np.int32),
        case("non-finite", exact([np.nan, np.inf, 0.5]), np.float32).gives_dtype("float32"),
    ),
    method("copy", case("matrix", MATRIX)),
    method("clip", case("both", MATRIX, -1.0, 1.0)),
    *(
        method(name, case("flat", MATRIX), case("axis", MATRIX, 0))
        for name in ["cumsum", "cumprod"]
    ),
    *(method(name, case("complex", plane(3))) for name in ["conj", "conjugate"]),
    *(
        method(
            name,
            case("shifted", MATRIX, 1),
            case("axes", real((2, 3, 4)), -1, 2, 0),
            case("outside", MATRIX, 9),
        )
        for name in ["diagonal", "trace"]
    ),
    method("argsort", case("rows", MATRIX), case("flat", MATRIX, None)),
    method("dot", case("blocks", real((2, 3)), real((2, 3, 2))), case("scalar", MATRIX, 2.0)),
    method("swapaxes", case("ends", real((2, 3, 4)), 0, -1)),
    method("round", case("places", MATRIX, 2), case("tens", exact([14, 15, 25, -26]), -1)),
    method("nonzero", case("matrix", whole((3, 4), 0, 2)).untraceable()),
    method("take", case("columns", MATRIX, [2, 0], 1)),
    method("repeat", case("rows", MATRIX, 2, 0)),
    # A table has to be sorted, so one that is long enough is given and not made from the short one.
    method(
        "searchsorted",
        case("right", exact([1, 2, 2, 5]), whole(6), "right"),
        case("large", exact(range(-150, 150)), whole(6)),
    ),
    changing("sort", lambda x: x.sort(0), case("columns", MATRIX)),
    changing("fill", lambda x, v: x[1].fill(v), case("row", MATRIX, real(()))),
    changing(
        "real", lambda z, v: setattr(z, "real", z.real * v), case("scaled", plane(3), real(3))
    ),
    changing(
        "imag",
        lambda z, v: setattr(z[1:], "imag", z.imag[0] * v),
        case("of-a-slice", plane(3), real(2)),
        case("of-reals", real(3), real(2)).raises(TypeError),
    ),
    *(
        as_numpy(
            f"Array.{name}",
            lambda x, name: x * getattr(x, name),
            [case("int32", whole(3, dtype="int32"), name)],
        )
        for name in ["itemsize", "nbytes"]
    ),
    as_numpy(
        "Array.__divmod__",
        lambda a, b: (divmod(a, b), divmod(7, b)),
        [case("integers", whole(6), whole(6, 1, 4))],
    ),
    as_numpy(
        "Array.__complex__",
        lambda z: z * complex(z),
        [case("0-d", plane(())).untraceable().value_only()],
    ),
    as_numpy(
        "Array.__round__",
        lambda x: x * round(x[0]),
        [case("half-to-even", exact([2.5, 1.0])).untraceable().value_only()],
    ),
    as_numpy("Array.__dlpack__", _exported, [case("integers", whole(3)).untraceable()]),
    as_numpy(
        "Array.__array_function__",
        lambda x: (np.diag(x[0], 1), np.concatenate([x, x], 1), np.mean(x, 0)),
        [case("numpy-functions", MATRIX)],
    ),
    as_numpy("Array.to_device", lambda x: x.to_device(x.device), [case("own", MATRIX)]),
    as_numpy("Array.T", lambda x: x.T, [case("matrix", MATRIX)]),
    as_numpy("Array.mT", lambda x: x.mT, [case("batch", real((2, 3, 4)))]),
    as_numpy(
        "Array.__iter__", tuple, [case("rows", MATRIX), case("0-d", real(())).raises(TypeError)]
    ),
    as_numpy(
        "Array.__contains__", lambda x: x * (2 in x), [case("found", exact([1, 2])).untraceable()]
    ),
    as_numpy("Array.__bool__", _branching, [case("branch", MATRIX).untraceable()]),
    as_numpy(
        "Array.__array_ufunc__",
        lambda x: (np.arctan2(x, 2.0), np.absolute(x), np.float32(2) * x, np.sum(np.sin(x))),
        [case("numpy-functions", MATRIX)],
    ),
    as_numpy(
        "Array.__array_namespace__",
        lambda x: x.__array_namespace__().tanh(x),
        [case("tanh", MATRIX)],
    ),
    fact(
        "write-through-broadcast",
        _written_through_broadcast,
        case("row", real(3)).raises(ValueError),
    ),
]
