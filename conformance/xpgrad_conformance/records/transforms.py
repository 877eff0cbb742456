"""The transforms that hold a function, against loops and formulas in NumPy."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import xpgrad as xg
from xpgrad import xp
from xpgrad.core.array import Array
from xpgrad.ops.barrier import optimization_barrier_p
from xpgrad_conformance.cases import case, large, record
from xpgrad_conformance.inputs import exact, plane, real, single


def _recurrence(w: Any, h: Any, xs: Any, reverse: bool = False) -> Any:
    def step(h: Any, x: Any) -> tuple[Any, Any]:
        return xp.tanh(xp.matmul(w, h) + x), h * x

    last, ys = xg.scan(step, h, xs, reverse=reverse)
    return xp.concat([xp.expand_dims(last, axis=0), ys])


def _recurrence_by_loop(w: Any, h: Any, xs: Any, reverse: bool = False) -> Any:
    ys = np.zeros_like(xs)
    for i in range(len(xs))[:: -1 if reverse else 1]:
        h, ys[i] = np.tanh(w @ h + xs[i]), h * xs[i]
    return np.concatenate([h[None], ys])


def _lookups(table: Any, indices: Any) -> Any:
    return xg.scan(lambda total, i: (total + xp.asarray(table)[i], None), 0.0, indices)[0]


def _block(w: Any, x: Any) -> Any:
    return xg.checkpoint(lambda x: xp.sin(xp.matmul(x, w)) ** 2)(x)


def _barrier(x: Any, awaited: Any) -> Any:
    """The primitive itself, since outside a graph nothing applies it."""
    return Array(optimization_barrier_p(xp.asarray(x)._read(), xp.asarray(awaited)._read()))


# Neither function can be differentiated as it is written, so only its rule can be right.


@xp.custom_jvp
def _sine(x: Any) -> Any:
    return xp.sin(xg.stop_gradient(x))


_sine.defjvp(lambda xs, ts: (_sine(*xs), xp.cos(*xs) * ts[0]))


@xp.custom_vjp
def _product(a: Any, b: Any) -> Any:
    return xg.stop_gradient(a * b)


_product.defvjp(
    lambda a, b: (_product(a, b), (a, b)),
    lambda saved, g: (g * xp.conj(saved[1]), g * xp.conj(saved[0])),
)


def _on_host(x: Any, keep: int | None = None) -> Any:
    return xg.callback(lambda x: np.cumsum(x, axis=0)[:keep], x, x)


def _jacobian(transform: Any, w: Any, x: Any) -> Any:
    return transform(lambda x: xp.sin(xp.matmul(w, x)))(x)


def _jacobian_by_hand(w: Any, x: Any) -> Any:
    return np.cos(w @ x)[:, None] * w


RECORDS = [
    record(
        "scan",
        [
            large("long", real((2, 2), -0.4, 0.4), real(2), real((700, 2))),
            case("short", real((3, 3)), real(3), real((4, 3))),
            case("reversed", single((3, 3), -1, 1), single(3), single((4, 3)), reverse=True),
            case("wide", single((96, 96), -0.1, 0.1), single((96, 80)), single((3, 96, 80))),
            case("no-steps", real((3, 3)), real(3), real((0, 3))),
        ],
        _recurrence_by_loop,
        _recurrence,
        runs="scan",
    ),
    record(
        "scan with indices",
        [
            case("repeated", real(4), exact([3, 0, 3, -1])),
            case("too-large", real(4), exact([3, 4, 0])).raises(IndexError, "4"),
        ],
        lambda table, indices: table[indices].sum(),
        _lookups,
    ),
    record(
        "checkpoint",
        [
            case("small", real((3, 2)), real((4, 3))),
            case("large", single((70, 65), -0.2, 0.2), single((90, 70))),
        ],
        lambda w, x: np.sin(x @ w) ** 2,
        _block,
    ),
    record(
        "optimization_barrier",
        [
            case("real", real((3, 2)), real((4, 3))),
            case("complex", plane(3), single(())),
            case("integers", exact([3, -1]), plane(2)),
            case("after-nan", real(3), exact([np.nan, 1.0])).value_only(),
            case("after-nothing", real(3), real(0)),
        ],
        lambda x, awaited: x,
        _barrier,
    ),
    record("xp.custom_jvp", [case("real", real(5)), case("complex", plane(3))], np.sin, _sine),
    record(
        "xp.custom_vjp",
        [case("real", real(5), real(5)), case("complex", plane(3), plane(3))],
        np.multiply,
        lambda a, b: _product(*xp.broadcast_arrays(a, b)),
    ),
    record(
        "callback",
        [
            case("matrix", real((4, 3))).value_only(),
            case("unlike", real(4), keep=2).raises(ValueError, "like"),
        ],
        lambda x: np.tril(np.ones((len(x), len(x)))) @ x,
        _on_host,
    ),
    *(
        record(
            transform.__name__,
            [case("matrix", real((3, 4)), real(4))],
            _jacobian_by_hand,
            partial(_jacobian, transform),
        )
        for transform in (xg.jacrev, xg.jacfwd)
    ),
    record(
        "hessian",
        [case("matrix", real((3, 4)), real(4))],
        lambda w, x: -(w.T * np.sin(w @ x)) @ w,
        lambda w, x: xg.hessian(lambda x: xp.sum(xp.sin(xp.matmul(w, x))))(x),
    ),
    record(
        "jit",
        [
            case("reciprocal", real(3), 4).value_only(),
            case("division-by-zero", real(3), 0).raises(ZeroDivisionError),
        ],
        lambda x, n: x / n,
        lambda x, n: xg.jit(lambda x, s: xp.multiply(x, 1 / s))(x, float(n)),
        runs="python_check",
    ),
]
