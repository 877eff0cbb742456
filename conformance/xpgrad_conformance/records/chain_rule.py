"""Derivatives that are in range, though a partial or a running total on the way is not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad_conformance.cases import Case, Function, Record, case, fact
from xpgrad_conformance.inputs import HALVES, exact


def slopes(name: str, function: Function, *cases: Case, runs: str = "") -> Record:
    """Its cases give a point and a weight, and expect the weighted slope from both modes."""

    def both(x: Any, weight: Any) -> Any:
        return xp.stack([xg.vjp(function, x)[1](weight)[0], xg.jvp(function, (x,), (weight,))[1]])

    return Record(name, both, None, cases, tuple(runs.split()))


def at(label: str, x: Sequence[float], weight: float, slope: Any, dtype: str = "float32") -> Case:
    operands = exact(x, dtype), exact([weight] * len(x), dtype)
    return case(label, *operands).gives(np.array([slope, slope], np.float64)).value_only()


def _of_sum(function: Function) -> Function:
    return xg.grad(lambda x, *rest: xp.sum(function(x, *rest)))


def _scanned(w: Any, slopes: Any) -> Any:
    return xg.scan(lambda total, slope: (total + slope * w, None), xp.zeros_like(w), slopes)[0]


def _carried(w: Any, slopes: Any) -> Any:
    return xg.scan(lambda w, slope: (w, slope * w), w, slopes)[1]


def _steps(dtype: str, slopes: list[float]) -> Case:
    return _gives(case(dtype, exact([1.0], dtype), exact(slopes, dtype)), [sum(slopes)])


def _scanned_product(w: Any, xs: Any) -> Any:
    return xg.scan(lambda total, x: (total + x @ w, None), xp.zeros_like(w[:1]), xs)[0]


def _gives(made: Case, value: Any) -> Case:
    return made.gives(np.array(value, np.float64)).value_only()


TINY, HUGE = 2.0**-100, 2.0**100

RECORDS = [
    fact(
        "partial-of-a-mean",
        xg.grad(lambda x: xp.mean(xp.log(x))),
        _gives(case("float16", exact([2**-17] * 1024, "float16")), [128] * 1024),
    ),
    slopes(
        "cotangent-on-the-way",
        lambda x: xp.log(x) / 2**26,
        at("float16", [2**-14], 1, [2**-12], "float16"),
    ),
    slopes(
        "partial-of-a-reciprocal",
        lambda x: 3 / x,
        at("overflows", [TINY], TINY, [-3 * HUGE]),
        at("underflows", [HUGE], HUGE, [-3 * TINY]),
        at("float16", [2**-12], 2**-12, [-3 * 2**12], "float16"),
        at("float64", [2.0**-600], 2.0**-600, [-3 * 2.0**600], "float64"),
        runs="mul_ratio_no_nan",
    ),
    slopes(
        "partial-of-a-logarithm",
        xp.log2,
        at("float16", [2**-20], 2**-10, [2**10 / np.log(2)], "float16"),
        at("infinite-argument", [np.inf], 1, [0]),
        runs="div_no_nan",
    ),
    slopes("partial-of-a-power", lambda x: x**-1, at("overflows", [TINY], TINY, [-HUGE])),
    slopes(
        "partial-of-an-exponential",
        xp.exp,
        at("overflows", [12], 2**-10, [np.exp(12) * 2**-10], "float16"),
        at("underflows", [-18], 2**14, [np.exp(-18) * 2**14], "float16"),
    ),
    *(
        slopes(
            f"partial-of-a-norm-of-order-{order}",
            lambda x, order=order: xp.linalg.vector_norm(xp.stack([x, x]), axis=0, ord=order),
            at("underflows", [TINY], TINY, [TINY * 2 ** (1 / order)]),
            at("overflows", [HUGE], HUGE, [HUGE * 2 ** (1 / order)]),
            runs="norm",
        )
        for order in (2, 3, -1)
    ),
    slopes(
        "partial-of-a-deviation",
        lambda x: xp.std(xp.stack([x, -x, x, -x]), axis=0),
        at("underflows", [TINY], TINY, [TINY]),
    ),
    slopes(
        "saturated-tanh",
        xp.tanh,
        at("float32", [10, -40], 1, np.cosh([10, 40]) ** -2),
        at("bfloat16", [3.5], 1, [np.cosh(3.5) ** -2], "bfloat16"),
        runs="sech_squared",
    ),
    slopes(
        "saturated-sigmoid",
        nn.sigmoid,
        at("float64", [38, -38], 1, [np.exp(-38)] * 2, "float64"),
        runs="sigmoid_slope",
    ),
    slopes("even-exponent", lambda x: x**258, at("bfloat16", [-1], 1, [-258], "bfloat16")),
    slopes("odd-exponent", lambda x: x**259, at("bfloat16", [-1], 1, [259], "bfloat16")),
    slopes(
        "array-of-exponents",
        lambda x: x ** xp.asarray([257]),
        at("bfloat16", [-1], 1, [257], "bfloat16"),
    ),
    slopes("huge-exponent", lambda x: x ** (2.0**24 + 2), at("float32", [-1], 1, [-(2**24) - 2])),
    fact(
        "weight-used-in-a-row",
        _of_sum(lambda w, *, times=300: sum([w] * times)),
        _gives(case("bfloat16", exact([1.0], "bfloat16")), [300]),
    ),
    fact(
        "weight-used-in-a-scan",
        _of_sum(_scanned),
        _steps("bfloat16", [1] * 1024),
        _steps("float16", [2**-11] * 64 + [1]),
        _steps("float32", [2**-24] * 300 + [1]),
    ),
    fact(
        "weight-carried-through-a-scan",
        _of_sum(_carried),
        _steps("bfloat16", [1] * 1024),
        _steps("float32", [2**-24] * 300 + [1]),
    ),
    fact(
        "matrix-used-in-a-scan",
        _of_sum(_scanned_product),
        *(
            _gives(case(d, exact(np.eye(2), d), exact(np.ones((2304, 1, 2)), d)), [[2304] * 2] * 2)
            for d in HALVES
        ),
    ),
]
