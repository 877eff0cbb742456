"""A procedure as a function that runs a range of its lanes, a vector of them at a time.

Where the lanes of a vector part ways, each path runs under a mask, as in ISPC. Values that are
uniform stay scalars, and a branch on one is a plain branch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from xpgrad.compiler.kernel.buffers import parts_of
from xpgrad.compiler.kernel.ir import Store
from xpgrad.compiler.kernel.scalars import constant_value
from xpgrad.compiler.procedure.ir import If, Place, Procedure, Region, While, walk, work
from xpgrad.core import dtypes
from xpgrad_numpy.codegen.access import Memory, Pattern
from xpgrad_numpy.codegen.blocks import Block, Operand, pattern
from xpgrad_numpy.codegen.divergence import varying_values
from xpgrad_numpy.codegen.functions import Count, Function, Variable
from xpgrad_numpy.codegen.host_calls import Fuel
from xpgrad_numpy.codegen.instructions import (
    Register,
    constant,
    literals,
    needs_libm,
    power_of_two,
    zeros,
)
from xpgrad_numpy.codegen.interleaving import (
    interleaved_accesses,
    load_interleaved,
    store_interleaved,
)
from xpgrad_numpy.codegen.loops import SPAN, Tasks

#: The lanes that are active. None stands for all, and at least one always is.
Mask: TypeAlias = Register | None

#: A loop of fewer instructions than this, in all its iterations, is over too soon to need watching.
_BRIEF_LOOP = 2**16
#: On a loop with more addresses than this, LLVM's strength reduction can spend seconds.
_MOST_ADDRESSES = 64


def write_procedure(f: Function, procedure: Procedure) -> Tasks:
    """Array n is `%b<n>`, and `%control` is the control block."""
    width = f.processor.lanes(dtypes.float32) if procedure.is_coherent else 1
    groups = (procedure.values[x.operands[1]] for x in procedure.values if x.op == "group")
    width = min(
        width, power_of_two(procedure.lanes), *(constant_value(x.detail, x.dtype) for x in groups)
    )
    vectors, each = -(-procedure.lanes // width), work(procedure.body)
    fuel = Fuel(f, "%control")
    with f.when(SPAN[0], "eq", SPAN[1]):  # The pool asks for no tasks while it waits for others'.
        fuel.poll()
    with f.counting(SPAN[1], SPAN[0]) as number:
        _Vector(f, procedure, width, fuel).run(f.linear(number, width))
        fuel.burn(min(each, _BRIEF_LOOP) * _slowness(procedure, width))
    fuel.save()
    return Tasks(vectors, vectors * each)


def _slowness(procedure: Procedure, width: int) -> int:
    """By how much to poll sooner, for the calls of libm, which take one lane at a time."""
    computed = (procedure.values[x] for x in walk(procedure.body) if isinstance(x, int))
    return 4 * width if any(needs_libm(x.op) and x.op != "upper_bound" for x in computed) else 1


class _Vector:
    """Writes the code for one vector of lanes."""

    def __init__(self, f: Function, procedure: Procedure, width: int, fuel: Fuel) -> None:
        self._f, self._procedure, self._width, self._fuel = f, procedure, width, fuel
        self._varying = varying_values(procedure) if width > 1 else set()
        self._block = Block(f, {}, lanes=width)
        self._values: dict[int, Operand] = {}
        self._arrays: list[Memory] = []
        self._slowness = _slowness(procedure, width)
        #: The uniform values that meet vectors, each broadcast once, where it is defined.
        self._broadcast: dict[int, Register] = {}
        mixed = (x for n, x in enumerate(procedure.values) if n in self._varying)
        self._mixing = {n for x in mixed if x.op != "affine" for n in x.operands} - self._varying

    def run(self, first: Count) -> None:
        """`first` is the number of the first lane."""
        f, procedure, mask = self._f, self._procedure, None
        if isinstance(first, str):
            first = self._counter(Register(first, dtypes.int64), procedure.body).name
        for n, (place, shape, dtype) in enumerate(procedure.arrays):
            part, count = parts_of(dtype)
            size, memory = math.prod(shape) * count, Memory(f, f"%b{n}", part)
            # A private array has the lanes of a vector innermost.
            if place is Place.LOCAL:
                memory = Memory(f, f.array(part, size * self._width), part)
            elif place is Place.SCRATCH:
                memory = memory.part(f.linear(first, size))
            self._arrays.append(memory)
        lane = pattern(first, range(self._width))
        for n, x in enumerate(procedure.values):
            if x.op in ("constant", "lane"):
                self._values[n] = lane if x.op == "lane" else constant(x.detail, x.dtype)
        if procedure.lanes % self._width:
            end = literals([procedure.lanes], dtypes.int64)
            mask = self._f.apply("less", self._block.register(lane), end, dtype=dtypes.bool_)
        self._region(procedure.body, mask)

    def _get(self, n: int) -> Register:
        return self._block.register(self._values[n])

    def _region(self, region: Region, mask: Mask) -> list[Register]:
        loads, stores = ({}, {}) if mask else interleaved_accesses(self._procedure, region)
        for x in region.statements:
            if isinstance(x, Store):
                self._store_all(stores.get(id(x), [x]), mask)
            elif isinstance(x, If):
                self._if(x, mask)
            elif isinstance(x, While):
                self._while(x, mask)
            else:
                if x in loads:
                    self._load_all(loads[x])
                else:
                    self._values[x] = self._compute(x, mask)
                if x in self._mixing:
                    self._broadcast[x] = self._f.splat(self._get(x), self._width)
        return list(map(self._get, region.yields))

    def _compute(self, n: int, mask: Mask) -> Operand:
        f, x = self._f, self._procedure.values[n]
        if x.op == "load":
            index = self._index(x.detail, x.operands[0])
            # Every lane of a private array exists, whether or not it is active.
            is_safe = self._is_private(x.detail) and isinstance(index, Pattern)
            memory: Memory = self._arrays[x.detail]
            return memory.load_masked(index, None if is_safe else mask)
        if x.op == "group":
            lane, size = map(self._get, x.operands)
            return f.apply("index_divide", f.lane(lane, 0), size)
        if x.op != "upper_bound":
            wide = self._broadcast if n in self._varying and x.op != "affine" else {}
            return self._block.compute(x, [wide.get(y) or self._values[y] for y in x.operands])
        bounds = self._get(x.operands[0])
        if bounds.lanes == 1:
            return bounds
        bounds = f.apply("select", mask, bounds, zeros(x.dtype, 1)) if mask else bounds
        greatest = f.call(f"llvm.vector.reduce.smax.{bounds.suffix}", "i64", bounds)
        return Register(f.value(greatest), x.dtype)

    def _load_all(self, loads: Sequence[int]) -> None:
        if not loads:
            return
        first = self._procedure.values[loads[0]]
        memory, index = self._arrays[first.detail], self._values[first.operands[0]]
        if isinstance(index, Pattern):
            found = load_interleaved(memory, index, len(loads))
        else:
            moves = (literals([n], dtypes.int64) for n in range(len(loads)))
            found = [memory.load(self._f.apply("add", index, n)) for n in moves]
        self._values.update(zip(loads, found))

    def _store_all(self, stores: Sequence[Store], mask: Mask) -> None:
        if len(stores) > 1 and isinstance(index := self._values[stores[0].position], Pattern):
            xs = [self._get(store.value) for store in stores]
            store_interleaved(self._arrays[stores[0].buffer], index, xs)
            return
        for store in stores:
            self._store(store, mask)

    def _is_private(self, array: int) -> bool:
        return self._procedure.arrays[array].is_private

    def _index(self, array: int, position: int) -> Operand:
        f, index, width = self._f, self._values[position], self._width
        if not self._is_private(array) or width == 1:
            return index
        if isinstance(index, Register) and index.lanes == 1:
            return pattern(f.linear(index.name, width), range(width))
        first = f.apply("multiply", self._get(position), literals([width], dtypes.int64))
        return f.apply("add", first, literals(range(width), dtypes.int64))

    def _store(self, store: Store, mask: Mask) -> None:
        f, memory = self._f, self._arrays[store.buffer]
        index, x = self._index(store.buffer, store.position), self._get(store.value)
        if mask and self._is_private(store.buffer) and isinstance(index, Pattern):
            x, mask = f.apply("select", mask, x, memory.load(index)), None
        memory.store_masked(index, f.splat(x, self._width), mask)

    def _variables(self, numbers: Iterable[int], starts: Iterable[Register]) -> list[Variable]:
        widths = (self._width if n in self._varying else 1 for n in numbers)
        return [Variable(self._f, self._f.splat(x, width)) for x, width in zip(starts, widths)]

    def _assign(
        self, variables: Iterable[Variable], values: Iterable[Register], mask: Mask
    ) -> None:
        """Sets the lanes of `mask`. A scalar stands for the active lanes alone."""
        for variable, x in zip(variables, values):
            if mask and variable.like.lanes > 1:
                x = self._f.apply("select", mask, x, variable.get())
            variable.set(self._f.splat(x, variable.like.lanes))

    def _narrowed(self, condition: Register, mask: Mask) -> tuple[Register, Mask]:
        """Whether `condition` holds in any active lane, and in which."""
        f = self._f
        if condition.lanes == 1:
            return condition, mask
        mask = f.apply("bitwise_and", condition, mask) if mask else condition
        bits = f.value(f"bitcast {mask} to i{mask.lanes}")
        return Register(f.value(f"icmp ne i{mask.lanes} {bits}, 0"), dtypes.bool_), mask

    @contextmanager
    def _where(self, condition: Register, mask: Mask) -> Iterator[Mask]:
        holds, inner = self._narrowed(condition, mask)
        with self._f.branch(holds):
            yield inner

    def _if(self, statement: If, mask: Mask) -> None:
        condition, values = self._get(statement.condition), self._procedure.values
        results = self._variables(
            statement.results, (zeros(values[n].dtype, 1) for n in statement.results)
        )
        with self._where(condition, mask) as inner:
            self._assign(results, self._region(statement.then, inner), None)
        if any(statement.otherwise):
            with self._where(self._f.apply("bitwise_invert", condition), mask) as inner:
                yields = self._region(statement.otherwise, inner)
                self._assign(results, yields, inner if condition.lanes > 1 else None)
        self._values.update(zip(statement.results, map(Variable.get, results)))

    def _counter(self, x: Register, body: Region) -> Register:
        """`x`, hidden from LLVM's strength reduction if `body` has too many addresses for that."""
        if x.dtype is not dtypes.int64:
            return x
        values, statements = self._procedure.values, list(walk(body))
        arrays = [y.buffer for y in statements if isinstance(y, Store)]
        arrays += [
            values[n].detail for n in statements if isinstance(n, int) and values[n].op == "load"
        ]
        addresses = sum(not self._is_private(n) for n in arrays) * self._width
        return x._replace(name=self._f.value(f"freeze {x}")) if addresses > _MOST_ADDRESSES else x

    def _while(self, loop: While, mask: Mask) -> None:
        f, initial = self._f, list(map(self._get, loop.initial))
        parameters = self._variables(loop.parameters, initial)
        diverges = loop.parameters[0] in self._varying
        # What is uniform within the loop needs a vector for the value at which each lane left.
        exits = {
            n: Variable(f, f.splat(x, self._width))
            for n, x in enumerate(initial)
            if diverges and parameters[n].like.lanes == 1
        }
        with f.forever() as leave_unless:
            holds, inner = self._narrowed(parameters[0].get(), mask)
            leave_unless(holds)
            current = (self._counter(x.get(), loop.body) for x in parameters)
            self._values.update(zip(loop.parameters, current))
            yields = self._region(loop.body, inner)
            self._assign(parameters, yields, inner if diverges else None)
            self._assign(exits.values(), (yields[n] for n in exits), inner)
            if loop.trips is None or loop.trips * work(loop.body) > _BRIEF_LOOP:
                self._fuel.burn(min(work(loop.body), _BRIEF_LOOP) * self._slowness)
        last = (exits.get(n, x).get() for n, x in enumerate(parameters))
        self._values.update(zip(loop.results, last))
