"""A loop as a function that does a range of its tasks, a vector of points at a time."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from xpgrad.compiler.kernel.ir import Loop, Phase, Reduce, cost
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad_numpy.codegen.access import Memory
from xpgrad_numpy.codegen.blocks import Block
from xpgrad_numpy.codegen.functions import Function, Variable
from xpgrad_numpy.codegen.instructions import Register, constant, needs_libm, power_of_two
from xpgrad_numpy.codegen.reuse import repeated
from xpgrad_numpy.codegen.strides import Strides
from xpgrad_numpy.codegen.sweeps import Sweep
from xpgrad_numpy.device.caches import CACHE_LINE

#: The parameters that say which tasks to do.
SPAN = "%first", "%end"
#: A float32 sum of more terms than this, one after another, is kept in float64.
LONGEST_NARROW_SUM = 128
#: A row of more blocks than this is worth dividing between threads.
_LONGEST_TASK = 64
#: Rows of values are kept on the stack for a later phase, up to this many bytes in all.
_MOST_KEPT = 2**17
#: About how many elements a core's cache holds, and how many rows its prefetcher follows.
_BEYOND_CACHE, _ROWS_FOLLOWED = 2**19, 16
#: The side of the squares that are transposed.
_SQUARE = 16
#: Fewer instructions than this are done sooner than another thread can be told of them.
_WORTH_SHARING = 2**14


class Tasks(NamedTuple):
    """How many tasks a loop is cut into for the threads, and about how many instructions in all."""

    number: int
    work: int
    are_independent: bool = True

    @property
    def worth(self) -> int:
        """How many threads they would keep busy."""
        return self.work // _WORTH_SHARING if self.number > 1 and self.are_independent else 1


class _Accumulator:
    """A vector of partial results of one reduction."""

    def __init__(self, f: Function, reduce: Reduce, dtype: DType, lanes: int, terms: int) -> None:
        self._f, self._combine, self._dtype = f, reduce.combine, dtype
        is_long_sum = reduce.combine == "add" and dtype.kind == "f" and terms > LONGEST_NARROW_SUM
        held = dtypes.float64 if is_long_sum else dtype
        self._start = f.cast(constant(reduce.identity, dtype), held)
        # Between iterations, LLVM would scalarise a vector whose length is no power of two.
        self._lanes = Variable(f, f.splat(self._start, power_of_two(lanes)))

    def take(self, term: Register, lanes: int) -> None:
        f, so_far = self._f, self._lanes.get()
        term = f.padded(f.splat(f.cast(term, so_far.dtype), lanes), so_far.lanes, self._start)
        self._lanes.set(f.apply(self._combine, so_far, term))

    def by_lane(self) -> Register:
        return self._f.cast(self._lanes.get(), self._dtype)

    def of_all_lanes(self) -> Register:
        f, x = self._f, self._lanes.get()
        while (half := x.lanes // 2) > 0:
            low, high = f.shuffle(x, range(half)), f.shuffle(x, range(half, x.lanes))
            x = f.apply(self._combine, low, high)
        return f.cast(x, self._dtype)


def _accumulators(f: Function, phase: Phase, lanes: int, terms: int) -> dict[int, _Accumulator]:
    return {
        x.accumulator: _Accumulator(f, x, phase.body[x.value].dtype, lanes, terms)
        for x in phase.reduces
    }


def _step(
    block: Block,
    phase: Phase,
    done: dict[int, Register],
    accumulators: dict[int, _Accumulator],
    *wanted: int,
) -> list[Register]:
    values = block.run(phase, done, *(x.value for x in phase.reduces), *wanted)
    for accumulator, term in zip(accumulators.values(), values):
        accumulator.take(term, block.lanes)
    return values[len(accumulators) :]


def _ahead(loop: Loop, sweep: Sweep) -> range:
    """The offsets along a row at which to prefetch for the block after next.

    The processor's own prefetcher follows too few rows at a time.
    """
    reduced, phase = dict(enumerate(loop.reduced, len(loop.shape))), loop.phases[0]
    is_large = loop.points >= _BEYOND_CACHE and math.prod(loop.reduced) > _ROWS_FOLLOWED
    if not (is_large and phase.reduces) or sweep.cut.inner:
        return range(0)
    stride = Strides(phase, [x.value for x in phase.reduces]).step(reduced)
    if min(stride, sweep.cut.extent) < 8 * sweep.lanes:
        return range(0)
    per_line = CACHE_LINE // phase.body[phase.reduces[0].value].dtype.itemsize
    return range(2 * sweep.lanes, 3 * sweep.lanes, per_line)


def _along_kept(f: Function, loop: Loop, width: int) -> int:
    """Each lane has a point of `shape`, and goes through all its terms."""
    sweep = Sweep(dict(enumerate(loop.shape)), width, loop.phases)
    reduced = dict(enumerate(loop.reduced, len(loop.shape)))
    by_rows = sweep.cut.per_row * math.prod(loop.reduced) <= _LONGEST_TASK
    ahead = _ahead(loop, sweep)
    for block in (sweep.rows if by_rows else sweep.blocks)(f, {}, SPAN):
        done: dict[int, Register] = {}
        for phase in loop.phases:
            accumulators = _accumulators(f, phase, block.lanes, math.prod(loop.reduced))
            with f.nest(reduced if phase.inner else {}) as term:
                for lead in ahead if phase.reduces else ():
                    coming = block.moved({**term, sweep.cut.lead: lead})
                    # Rows a page apart would drive each other out of the first level.
                    coming.prefetch(phase, *(x.value for x in phase.reduces), level=2)
                _step(block.moved(term), phase, done, accumulators)
            done |= {number: accumulator.by_lane() for number, accumulator in accumulators.items()}
    return sweep.cut.rows if by_rows else sweep.count


def _transposing(f: Function, loop: Loop, down: int) -> int:
    """Goes square by square, so that each cache line is used whole before it is evicted."""
    (phase,), extents = loop.phases, dict(enumerate(loop.shape))
    sweep = Sweep(extents | {down: -(-extents[down] // _SQUARE)}, _SQUARE // 2)
    for block in sweep.blocks(f, {}, SPAN):
        band = block.point[down]
        with f.counting(f.least(f.linear(band, -_SQUARE, extents[down]), _SQUARE)) as row:
            block.moved({down: f.linear(band, _SQUARE - 1, row)}).run(phase, {})
    return sweep.count


def _along_reduced(f: Function, loop: Loop, width: int) -> int:
    """The lanes share the terms of one point of `shape`."""
    reduced = dict(enumerate(loop.reduced, len(loop.shape)))
    terms = math.prod(loop.reduced)
    again = repeated(loop.phases, _MOST_KEPT // terms)
    kinds = {(number, n): loop.phases[number].body[n].dtype for number, n in again.values()}
    kept = {place: Memory(f, f.array(dtype, terms), dtype) for place, dtype in kinds.items()}
    with f.counting(SPAN[1], SPAN[0]) as row:
        point, done = f.point(row, dict(enumerate(loop.shape))), dict[int, Register]()
        for number, phase in enumerate(loop.phases):
            loads = {n: kept[first] for (owner, n), first in again.items() if owner == number}
            saves = {n: memory for (owner, n), memory in kept.items() if owner == number}
            is_long = terms >= 16 * width and phase.reduces
            lanes = _overlapping(width, cost(phase.body)) if is_long else width
            sweep = Sweep(reduced if phase.inner else {}, lanes, [phase])
            accumulators = _accumulators(f, phase, sweep.lanes, sweep.count)
            hoisted = Block(f, point).invariants(phase, done, reduced) if phase.inner else {}
            for block in sweep.blocks(f, point):
                known = {(id(phase), n): x.read(block.start, block.lanes) for n, x in loads.items()}
                knowing = replace(block, known={**block.known, **hoisted, **known})
                values = _step(knowing, phase, done, accumulators, *saves)
                for memory, x in zip(saves.values(), values):
                    memory.write(block.start, f.splat(x, block.lanes))
            done |= {n: accumulator.of_all_lanes() for n, accumulator in accumulators.items()}
    return math.prod(loop.shape)


def _overlapping(width: int, instructions: int) -> int:
    """Each step of a reduction waits for the last, so a short one takes several vectors."""
    return width * (4 if instructions < 24 else 2 if instructions < 64 else 1)


def _calls_libm(phase: Phase) -> bool:
    varying = [bool(variables) for variables in phase.variables()]
    return any(varies and needs_libm(x.op) for x, varies in zip(phase.body, varying))


def _read_downwards(loop: Loop) -> int | None:
    """The variable along which an array is contiguous, if the last one strides through it."""
    if len(loop.phases) > 1 or math.prod(loop.shape[-1:]) < _SQUARE:
        return None
    down = Strides(loop.phases[0], []).crosswise(len(loop.shape) - 1, _SQUARE)
    return None if any(store.combine for store in loop.phases[0].stores) else down


def _is_window(loop: Loop, width: int) -> bool:
    """Whether the reads are contiguous for longer along the points than along the terms."""
    kept, reduced = dict(enumerate(loop.shape)), dict(enumerate(loop.reduced, len(loop.shape)))
    phase = loop.phases[0]
    strides = Strides(phase, [x.value for x in phase.reduces])
    return bool(reduced) and min(strides.run(kept), width) > max(strides.run(reduced), 3)


def write_loop(f: Function, loop: Loop) -> Tasks:
    width = f.processor.lanes(dtypes.float32)
    size = sum(cost(phase.body) for phase in loop.phases if phase.inner or not loop.reduced)
    if any(map(_calls_libm, loop.phases)):  # That takes one lane at a time.
        width, size = 4, size + 100
    work = -(-loop.points // width) * size
    if loop.across or _is_window(loop, width):
        number = _along_kept(f, loop, _overlapping(width, size))
    elif loop.reduced:
        number = _along_reduced(f, loop, width)
    elif (down := _read_downwards(loop)) is not None:
        number = _transposing(f, loop, down)
    else:
        number = _along_kept(f, loop, width)
    meets = any(store.combine for phase in loop.phases for store in phase.stores)
    return Tasks(number, work, not meets)
