"""The operators and methods of `Array`. What they compute is tested with the functions."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from xpgrad import xp
from xpgrad_conformance.cases import Case, Record, as_numpy, case, fact
from xpgrad_conformance.inputs import exact, real, single, whole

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
    method("astype", case("to-integers", MATRIX, np.int32)),
    method("copy", case("matrix", MATRIX)),
    method("clip", case("both", MATRIX, -1.0, 1.0)),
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
