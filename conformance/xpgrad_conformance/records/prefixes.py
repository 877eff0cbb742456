"""`associative_scan`, against a loop in NumPy."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import numpy as np

import xpgrad as xg
from xpgrad import xp
from xpgrad_conformance.cases import Function, case, large, record
from xpgrad_conformance.inputs import plane, real, signed, single, whole


def _by_loop(fn: Function, x: Any, reverse: bool = False, axis: int = 0) -> Any:
    step = -1 if reverse else 1
    elements = np.moveaxis(x, axis, 0)[::step]
    return np.moveaxis(np.reshape([*accumulate(elements, fn)], elements.shape)[::step], 0, axis)


def _recurrence(decay: Any, drive: Any) -> Any:
    """h = decay * h + drive, on a tree whose leaves differ in shape."""

    def compose(f: Any, g: Any) -> Any:
        return {"a": f["a"] * g["a"], "b": g["a"][:, None] * f["b"] + g["b"]}

    return xp.associative_scan(compose, {"a": decay, "b": drive})["b"]


def _recurrence_by_loop(decay: Any, drive: Any) -> Any:
    states = accumulate(zip(decay, drive), lambda h, x: x[0] * h + x[1], initial=0)
    return np.stack([*states][1:])


RECORDS = [
    record(
        "associative_scan",
        [
            case("columns", single((3, 6)), axis=-1),
            case("integers", whole(7), reverse=True),
            case("one", real((1, 2))),
            case("empty", real((0, 2))),
            large("long", signed(139)),
            case("0-d", real(())).raises(ValueError, "axis 0"),
        ],
        lambda x, **options: _by_loop(np.add, x, **options),
        lambda x, **options: xg.associative_scan(xp.add, x, **options),
    ),
    record(
        "associative_scan of matrices",
        [case("reversed", plane((5, 2, 2), -1, 1), reverse=True).lightly()],
        lambda x, **options: _by_loop(np.matmul, x, **options),
        lambda x, **options: xg.associative_scan(xp.matmul, x, **options),
    ),
    record(
        "xp.associative_scan",
        [
            case("recurrence", real(5, -1, 1), real((5, 2))),
            case("lengths", real(4), real((5, 2))).raises(ValueError, "one length"),
        ],
        _recurrence_by_loop,
        _recurrence,
    ),
]
