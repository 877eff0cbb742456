"""A loop as a CUDA function. A thread takes some points, or part of one's reduction."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from xpgrad.compiler.kernel.ir import Loop, Phase
from xpgrad.core import dtypes
from xpgrad_cupy.codegen.instructions import c_type, combined, constant
from xpgrad_cupy.codegen.packs import PackedPhase, digit, widest
from xpgrad_cupy.codegen.target import BUSY, THREADS, power_of_two_above

#: A thread keeps a float32 sum of more terms than this in float64.
_LONGEST_NARROW_SUM = 512


class DeviceFunction(NamedTuple):
    """The body of a function of `block` and the buffers, with what a launch of it needs."""

    lines: list[str]
    blocks: int
    shared_bytes: int = 0


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _unsigned(loop: Loop) -> str:
    return c_type(dtypes.uint32 if loop.index_dtype is dtypes.int32 else dtypes.uint64)


def _variable(loop: Loop, number: int) -> str:
    if number < len(loop.shape):
        return digit("point", loop.shape, number)
    return digit("term", loop.reduced, number - len(loop.shape))


def pointwise(loop: Loop) -> DeviceFunction:
    """Where most loads are the same in every row, a thread does them once for several rows."""
    (phase,), last, index = loop.phases, len(loop.shape) - 1, _unsigned(loop)
    columns = loop.shape[-1] if loop.shape else 1
    most = 1 if any(store.combine for store in phase.stores) else 2 * loop.points // BUSY
    packed = PackedPhase(loop, phase, last, widest(loop, [phase], last, most))
    same = [depends <= {last} for depends in phase.variables()]
    loads = [is_same for is_same, x in zip(same, phase.body) if x.op == "load"]
    is_worth = last > 0 and sum(loads) > max(len(loads) // 2, 2) and loop.points >= 32 * BUSY
    rounds = math.gcd(loop.points // columns, 4) if is_worth else 1
    part, lines = loop.points // rounds, packed.statements(lambda n: _variable(loop, n))
    body = [
        f"{index} point = (({index})block * THREADS + threadIdx.x) * {packed.width};",
        f"if (point >= {part}) return;",
        *(line for n, line in lines if same[n]),
        f"UNROLL for (int round = 0; round < {rounds}; ++round, point += {part}) {{",
        *indented([*(line for n, line in lines if not same[n]), *packed.stores()]),
        "}",
    ]
    return DeviceFunction(body, -(-part // (packed.width * THREADS)))


class Reduction:
    """Each point has `lanes` threads, which take its terms in turn and then combine their results.

    Neighbouring threads have neighbouring points if the loop is `across`, and else share a point.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop, points, terms = loop, math.prod(loop.shape), math.prod(loop.reduced)
        self._variable = len(loop.shape if loop.across else loop.shape + loop.reduced) - 1
        inner = [phase for phase in loop.phases if phase.inner]
        self._width = width = widest(loop, inner, self._variable, 2 * loop.points // BUSY)
        #: How many points and how many terms a thread takes at once.
        self._points, self._terms = (width, 1) if loop.across else (1, width)
        self._packs, self._turns = points // self._points, terms // self._terms
        self._lanes = min(self._lanes_wanted(), power_of_two_above(self._turns))

    def _lanes_wanted(self) -> int:
        loop, busy = self._loop, power_of_two_above(-(-2 * BUSY // self._packs))
        if not loop.across:
            return min(max(busy // 2, power_of_two_above(-(-self._turns // 4)), 8), THREADS)
        # The more there is to read, the more of a cache line neighbours should read together.
        beside = 1
        if loop.points > BUSY:
            beside = 16 if loop.points >= 16 * BUSY else max(8 // self._width, 2)
        beside = min(beside, power_of_two_above(loop.shape[-1] // self._width))
        return min(busy, THREADS // beside)

    def function(self) -> DeviceFunction:
        loop, lanes, index = self._loop, self._lanes, _unsigned(self._loop)
        beside, last = THREADS // lanes, self._packs - 1
        place, lane = f"/ {lanes}", f"% {lanes}"
        if loop.across:
            place, lane = f"% {beside}", f"/ {beside}"
        lines = [
            f"const {index} pack = ({index})block * {beside} + threadIdx.x {place};",
            # Spare threads have to reach the barriers, so they repeat the last point.
            f"const {index} point = (pack < {last} ? pack : {last}) * {self._points};",
            f"const int lane = threadIdx.x {lane};",
        ]
        for n, phase in enumerate(loop.phases):
            if phase.inner:
                lines += self._inner(phase, any(later.inner for later in loop.phases[n + 1 :]))
            else:
                packed = PackedPhase(loop, phase, self._variable, self._points)
                body = [line for _, line in packed.statements(lambda n: _variable(loop, n))]
                # One thread alone writes, since the host resets the error flag once it sees it.
                lines.append(f"if (lane == 0 && pack <= {last}) {{")
                lines += [*indented([*body, *packed.stores()]), "}"]
        sizes = [phase.body[x.value].dtype.itemsize for phase in loop.phases for x in phase.reduces]
        shares = lanes > 1 and (loop.across or lanes > 32)
        shared_bytes = THREADS * self._points * max(sizes, default=0) if shares else 0
        return DeviceFunction(lines, -(-self._packs // beside), shared_bytes)

    def _inner(self, phase: Phase, is_followed: bool) -> Iterator[str]:
        loop, lanes = self._loop, self._lanes
        packed, depends = PackedPhase(loop, phase, self._variable, self._width), phase.variables()
        before, each = list[str](), list[str]()
        for n, line in packed.statements(lambda n: _variable(loop, n)):
            (each if max(depends[n], default=-1) >= len(loop.shape) else before).append(line)
        each += packed.stores()
        low, high = (THREADS // lanes, THREADS) if loop.across else (1, lanes)
        combine_lanes, after = f"combine_lanes<{low}, {high}, {int(is_followed)}>", []
        rounds, terms = -(-self._turns // lanes), math.prod(loop.reduced)
        is_long = rounds * self._terms > _LONGEST_NARROW_SUM
        for number, value, combine, identity, _ in phase.reduces:
            dtype = phase.body[value].dtype
            kind, starts = c_type(dtype), [constant(identity, dtype)] * self._points
            yield f"{kind} t{number}[{self._points}] = {{{', '.join(starts)}}};"
            held = f"t{number}"
            if is_long and combine == "add" and dtype is dtypes.float32:
                held = f"wide{number}"
                yield f"double {held}[{self._points}] = {{}};"
                after += [f"t{number}[{n}] = {held}[{n}];" for n in range(self._points)]
            for n in range(self._width):
                accumulator, term = f"{held}[{n % self._points}]", packed.name(value, n)
                each.append(f"{accumulator} = {combined(combine, dtype, accumulator, term)};")
            both = combined(combine, dtype, "a", "b")
            function = f"[]({kind} a, {kind} b) -> {kind} {{ return {both}; }}"
            after.append(f"{combine_lanes}(t{number}, {function});")
        start = [f"const {_unsigned(loop)} term = (round * {lanes} + lane) * {self._terms};"]
        start += [f"if (term >= {terms}) break;"] * (self._turns % lanes > 0)
        # Unrolling keeps several loads in flight.
        unrolled = min(rounds, 8 if len(each) < 40 else 4 if len(each) < 400 else 2)
        header = f"for ({_unsigned(loop)} round = 0; round < {rounds}; ++round) {{"
        body = [*before, f"#pragma unroll {unrolled}", header, *indented(start + each), "}"]
        yield from ["{", *indented(body), "}", *after]
