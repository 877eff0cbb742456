"""Loops and branches, against the same programs in plain Python.

A small state is compiled to one kernel, with a lane for each element under `vmap`. A large one
becomes a loop of ordinary kernels. Cheap branches are all computed, and others are jumped to.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

import xpgrad as xg
from xpgrad import nn, random, xp
from xpgrad.core.array import Array
from xpgrad.ops.effects import pending_error
from xpgrad_conformance.cases import Case, Function, Record, case, fact, large, record, script
from xpgrad_conformance.flows import IN_NUMPY, TRACED, Flow
from xpgrad_conformance.inputs import exact, plane, real, single, whole


def _record(
    name: str, cases: Iterable[Case], oracle: Function, function: Function, runs: str = ""
) -> Record:
    """It answers for no primitive of its own name, which an eager call may never reach."""
    return Record(name, function, oracle, tuple(cases), tuple(runs.split()))


def _program(name: str, function: Function, *cases: Case, runs: str = "") -> Record:
    """The record of a function whose first argument is a `Flow`."""
    return _record(name, cases, partial(function, IN_NUMPY), partial(function, TRACED), runs)


def _compiled(primitive: str, function: Function, *args: Any, runs: str = "") -> Record:
    """The record of a primitive that a backend is given only under `jit`."""

    def compiled(*args: Any) -> Any:
        return xg.jit(partial(function, TRACED))(*args)

    cases, oracle = [large("small", *args)], partial(function, IN_NUMPY)
    return record(f"compiled-{primitive}", cases, oracle, compiled, f"{primitive} {runs}")


def _slope(flow: Flow, f: Function) -> Function:
    """The derivative by the first argument, a number. NumPy takes it by a complex step."""
    if flow is TRACED:
        return xg.grad(f)
    return lambda x, *others: f(x + 1e-30j, *others).imag * 1e30


# Each function alone


def _cond(flow: Flow, pred: Any, x: Any) -> Any:
    return flow.cond(flow.lib.any(pred), lambda y: flow.lib.sin(y) * x, flow.lib.cos, x)


def _switch(flow: Flow, index: Any, x: Any) -> Any:
    lib = flow.lib
    return flow.switch(index, [lib.sin, lambda y: y * x, lambda y: lib.cos(x)], x)


def _while_loop(flow: Flow, count: Any, x: Any) -> Any:
    def step(state: Any) -> Any:
        return state[0] + 1, flow.lib.sin(state[1]) / 2 + x / 4

    return flow.while_loop(lambda state: state[0] < count, step, (0, x))[1]


def _fori_loop(flow: Flow, lower: Any, upper: Any, x: Any) -> Any:
    return flow.fori_loop(lower, upper, lambda i, y: flow.lib.sin(y) / 2 + x / (i + 3), x)


def _scan(flow: Flow, xs: Any) -> Any:
    if flow is not TRACED and not len(xs):
        return xs
    return flow.scan(lambda y, x: (flow.lib.sin(y) / 2 + x, y * x), flow.lib.sum(xs, axis=0), xs)[1]


# Paths that differ between elements


def _newton(flow: Flow, a: Any) -> Any:
    """Each element takes the number of steps that it needs."""

    def root(a: Any) -> Any:
        return flow.while_loop(lambda x: abs(x * x - a) > 1e-14 * a, lambda x: (x + a / x) / 2, a)

    return flow.vmap(root)(a)


def _wander(flow: Flow, x: Any, count: Any, rate: Any) -> Any:
    """A loop in a branch in a loop."""
    lib = flow.lib

    def inner(y: Any) -> Any:
        return flow.fori_loop(0, count % 3, lambda _, y: lib.sin(y + rate), y)

    def step(i: Any, y: Any) -> Any:
        return flow.switch((i + count) % 3, [inner, lambda y: y * x / 2, lib.cos], y)

    return flow.fori_loop(0, count, step, x)


def _mapped(flow: Flow, xs: Any, counts: Any, rate: Any) -> Any:
    return flow.vmap(lambda x, count: _wander(flow, x, count, rate))(xs, counts)


def _mapped_slopes(flow: Flow, xs: Any, counts: Any, rate: float) -> Any:
    return flow.vmap(_slope(flow, lambda x, count: _wander(flow, x, count, rate)))(xs, counts)


def _guarded(flow: Flow, tables: Any, positions: Any, limit: int) -> Any:
    """Where the position is not below the limit, the index is bad and the root has no slope."""
    lib = flow.lib

    def one(table: Any, i: Any) -> Any:
        def taken() -> Any:
            return lib.sqrt(lib.astype(limit - i, table.dtype) * table[i] ** 2) * table

        return flow.cond(i < limit, taken, lambda: lib.sin(table))

    return flow.vmap(one)(tables, positions)


def _walk(flow: Flow, tables: Any, starts: Any, end: int) -> Any:
    """Each element reads up to `end`, so one that has finished would read past it."""

    def one(table: Any, start: Any) -> Any:
        def step(state: Any) -> Any:
            return state[0] + 1, flow.lib.sin(state[1] + table[state[0]])

        return flow.while_loop(lambda state: state[0] < end, step, (start, table))[1]

    return flow.vmap(one)(tables, starts)


def _solves(flow: Flow, a: Any, b: Any, count: Any) -> Any:
    """The matrix of step `i` is `a - i`, where `i` is on the diagonal."""
    eye = flow.lib.eye(2, dtype=a.dtype)
    return flow.fori_loop(0, count, lambda i, x: flow.lib.linalg.solve(a - i * eye, x), b)


def _pendulums(flow: Flow, x: Any, pull: Any, count: Any) -> Any:
    """It neither forgets its start nor magnifies it, so each step counts in the gradient."""

    def step(_: Any, state: Any) -> Any:
        speed = state[1] - 1e-3 * pull * flow.lib.sin(state[0])
        return state[0] + 1e-3 * speed, speed

    return flow.fori_loop(0, count, step, (x, 0 * x))


def _curvature(jit: Function, x: Any, count: Any) -> Any:
    """A second derivative. A backward pass that is itself differentiated has 12 checkpoints."""

    def power(x: Any, count: Any) -> Any:
        return xg.fori_loop(0, count, lambda _, y: y * (1 + x / 50), xp.ones_like(x))

    return jit(xg.jacfwd(xg.grad(power)))(x, count)


# Cells, keys and effects


def _tally(jit: Function, start: Any, table: Any, ends: Any) -> Any:
    """A call that reads past the table leaves both cells as they were."""
    total, odd = nn.State(start), nn.State(0 * start)

    def add(i: Any, _: None) -> None:
        total.value = total + table[i]
        xg.cond(i % 2 == 1, lambda: setattr(odd, "value", odd + total), lambda: None)

    run = jit(lambda end: xg.fori_loop(0, end, add, None))
    for end in ends:
        with contextlib.suppress(IndexError):
            run(end)
    return total.value, odd.value


def _tally_by_hand(total: Any, table: Any, ends: Any) -> Any:
    odd = 0 * total
    for i in (i for end in ends if end <= len(table) for i in range(end)):
        total = total + table[i]
        odd = odd + i % 2 * total
    return total, odd


def _noisy(flow: Flow, x: Any, count: Any) -> Any:
    def step(_: Any, state: Any) -> Any:
        key, used = random.split(state[0])
        noise = random.uniform(used, x.shape, x.dtype)
        return key, flow.lib.sin(state[1] + (noise if flow is TRACED else xg.to_numpy(noise)))

    return flow.fori_loop(0, count, step, (random.key(7), x))[1]


def _distinct_draws(counts: Any) -> Any:
    """How many distinct numbers are drawn from the stream, in loops and after them."""

    def draw() -> Any:
        return random.uniform(random.next_key(), (), xp.float64)

    def one(count: Any) -> Any:
        def step(i: Any, drawn: Any) -> Any:
            return xp.where(xp.arange(4) == i, xg.cond(i % 2 == 0, draw, draw), drawn)

        return xg.fori_loop(0, count, step, xp.zeros(4, dtype=xp.float64) + draw())

    ordered = xp.sort(xp.reshape(xg.vmap(one)(counts), (-1,)))
    return 1 + xp.count_nonzero(ordered[1:] != ordered[:-1])


def _reporting(report: Function, jit: Function, xs: Any, counts: Any) -> None:
    """Reports each odd step of each element, in the forward pass alone."""

    def one(x: Any, count: Any) -> Any:
        def step(i: Any, y: Any) -> Any:
            xg.cond(i % 2 == 1, lambda: report(y), lambda: None)
            return 2 * y

        return xg.fori_loop(0, count, step, x)

    run = jit(xg.grad(lambda xs, counts: xp.sum(xg.vmap(one)(xs, counts))))
    for _ in range(2):
        run(xs, counts)


def _called_back(jit: Function, xs: Any, counts: Any) -> Any:
    seen: list[Any] = []
    _reporting(partial(xg.debug.callback, seen.append), jit, xs, counts)
    return xg.to_device(np.array(seen), xg.device_of(xs))


def _printed(jit: Function, xs: Any, counts: Any) -> Any:
    with contextlib.redirect_stdout(io.StringIO()) as text:
        _reporting(partial(xg.debug.print, "{:.17g}"), jit, xs, counts)
    return xg.to_device(np.array(text.getvalue().split(), float), xg.device_of(xs))


def _reported(xs: Any, counts: Any) -> Any:
    return np.array([x * 2**i for x, count in zip(xs, counts) for i in range(1, count, 2)] * 2)


def _refusing(x: Any) -> Any:
    def refuse(_: Any) -> None:
        raise KeyError("refused")

    return xg.fori_loop(0, 2, lambda i, y: xg.debug.callback(refuse, y) or y, x)


def _with_a_report(x: Any) -> Any:
    xg.debug.callback(lambda x: None, x)
    return xp.sin(x), Array(pending_error(xp.asarray(x).device))


_TABLES, _SCALAR = real((3, 4), 0.5, 2), real(())
_REPORTS = script("mapped-gradient", real(3), exact([4, 0, 7]))

RECORDS = [
    _program(
        "xp.cond",
        _cond,
        case("select", whole(1, 0, 2), real(3)),
        case("false", exact([0]), single((2, 2))).lightly(),
        large("true-branch", exact([1]), single((521, 523))),
        large("false-branch", exact([0]), single((521, 523))),
    ),
    _program(
        "xp.switch",
        _switch,
        case("select", whole((), 0, 3), real(3)),
        large("branch", exact(1, "uint8"), single(1031)),
        case("too-high", exact(3), real(3)).raises(IndexError, "Index 3"),
        case("negative", exact(-1), real(3)).raises(IndexError, "Index -1"),
    ),
    _program(
        "xp.while_loop",
        _while_loop,
        case("one-kernel", whole((), 2, 6), real(2)),
        large("no-steps", exact(0), plane(2)),
        large("many-kernels", exact(5), single((7, 149))),
    ),
    _program(
        "xp.fori_loop",
        _fori_loop,
        case("counted", -1, 2, real(2)),
        large("traced", exact(1, "int32"), exact(4), real(2)),
        large("backwards", exact(4), exact(1), real(131)),
        case("fractional", 0, exact(2.0), real(2)).raises(TypeError, "integer"),
    ),
    _program("xp.scan", _scan, case("rows", real((3, 2)))),
    _program(
        "mapped-newton",
        _newton,
        large("threaded", real(4099, 0.01, 900)),
    ),
    _program(
        "mapped-nest",
        _mapped,
        large("lanes", real((11, 2)), whole(11, 0, 4), _SCALAR),
        large("masked", real((3, 131)), exact([2, 0, 4]), _SCALAR),
    ),
    _program(
        "mapped-slopes",
        _mapped_slopes,
        large("lanes", real(11), whole(11, 0, 4), 0.3).value_only(),
    ),
    _program(
        "untaken-branch",
        _guarded,
        large("select", _TABLES, exact([4, 1, 9]), 4),
        large("masked", real((3, 131), 0.5, 2), exact([131, 1, 200]), 131),
        case("taken", _TABLES, exact([0, 4, 9]), 5).raises(IndexError, "4"),
    ),
    _program(
        "finished-element",
        _walk,
        large("lanes", _TABLES, exact([4, 0, 3]), 4),
        large("masked", real((3, 131)), exact([131, 127, 130]), 131),
        case("past-the-end", _TABLES, exact([5, 2, 5]), 5).raises(IndexError, "4"),
    ),
    _program(
        "solves-in-a-loop",
        _solves,
        case("regular", exact([[3.0, 1], [0, 4]]), real(2), exact(3)).value_only(),
        case("singular", exact([[3.0, 1], [0, 4]]), real(2), exact(4)).raises(
            np.linalg.LinAlgError
        ),
    ),
    # 64 checkpoints reverse up to 65 steps with one level. 12 reverse up to 91 with two.
    _program("checkpoints", _pendulums, large("two-levels", real(131), real((), 1, 2), exact(70))),
    record(
        "checkpoints-at-second-order",
        [script("three-levels", real((), 0.5, 1), exact(95))],
        lambda x, n: n * (n - 1) * (1 + x / 50) ** (n - 2) / 50**2,
        _curvature,
    ),
    # Eagerly, a short loop and any branch run from Python, and no backend sees them.
    _compiled("switch", _cond, exact([1]), real(2)),
    _compiled("while", _while_loop, exact(2), real(2), runs="upper_bound"),
    _compiled("map", _guarded, _TABLES, exact([4, 1, 9]), 4),
    record(
        "cells-in-a-loop",
        [
            script("one-kernel", real(2), real((5, 2)), exact([3, 6, 0, 5])),
            script("many-kernels", real(131), real((5, 131)), exact([3, 6, 0, 5])),
        ],
        _tally_by_hand,
        _tally,
    ),
    _program("keys-in-a-loop", _noisy, large("carried", real(3), exact(4))),
    fact("stream-in-a-loop", _distinct_draws, large("mapped", exact([4, 0, 2])).gives(np.int64(8))),
    _record("debug.callback", [_REPORTS], _reported, _called_back),
    record("debug.print", [_REPORTS], _reported, _printed),
    fact("callback-that-raises", _refusing, case("in-a-loop", real(2)).raises(KeyError, "refused")),
    record(
        "effects",
        [case("no-error", real(2))],
        lambda x: (np.sin(x), np.int64(0)),
        _with_a_report,
        runs="effect pending_error",
    ),
]
