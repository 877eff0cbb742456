"""Running a phase at a block of points, with one point in each lane of a vector."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from xpgrad.compiler.kernel.ir import Affine, Instruction, Phase, Store
from xpgrad.core import dtypes
from xpgrad_numpy.codegen.access import Memory, Pattern
from xpgrad_numpy.codegen.functions import Coordinates, Count, Function
from xpgrad_numpy.codegen.instructions import Register, constant, literals
from xpgrad_numpy.codegen.interleaving import neighbours, store_interleaved

#: A value that is uniform across the lanes stays a scalar, and an affine index a pattern.
Operand: TypeAlias = Register | Pattern


@dataclass(frozen=True)
class Block:
    f: Function
    #: The value of each loop variable, and what is added to some of them in each lane.
    point: Coordinates
    offsets: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    lanes: int = 1
    #: Its number among the blocks of its sweep, and that of its first point among the points.
    number: Count = 0
    start: Count = 0
    #: Values that are already computed, by the `id` of their phase and their position.
    known: Mapping[tuple[int, int], Operand] = field(default_factory=dict)

    def moved(self, by: Coordinates) -> Block:
        return replace(self, point=self.f.shifted(self.point, by))

    def run(
        self, phase: Phase, accumulators: Mapping[int, Register], *wanted: int
    ) -> list[Register]:
        """Emits the phase's stores, and returns the values of the `wanted` instructions."""
        stored = [n for store in phase.stores for n in (store.position, store.value)]
        values = self._evaluate(phase, [*wanted, *stored], accumulators)
        for run in neighbours([(x.buffer, phase.body[x.position]) for x in phase.stores], most=2):
            self._store([phase.stores[n] for n in run], values)
        return [self.register(values[n]) for n in wanted]

    def _store(self, stores: Sequence[Store], values: Mapping[int, Operand]) -> None:
        """Each of `stores` goes to the element after the last one's."""
        first, xs = stores[0], [self.register(values[store.value]) for store in stores]
        memory, index = Memory(self.f, f"%b{first.buffer}", xs[0].dtype), values[first.position]
        if len(stores) > 1 and isinstance(index, Pattern) and not first.combine:
            store_interleaved(memory, index, xs)
            return
        for (_, position, _, combine), x in zip(stores, xs):
            index = values[position]
            if isinstance(index, Register) and index.lanes < self.lanes and combine:
                index = Pattern(index.name, (0,) * self.lanes)
            memory.store(index, x, combine)

    def invariants(
        self, phase: Phase, accumulators: Mapping[int, Register], variables: Collection[int]
    ) -> dict[tuple[int, int], Operand]:
        """Hoists the floats that depend on none of `variables`, which no LLVM pass here would."""
        fixed = [
            n
            for n, (x, its_own) in enumerate(zip(phase.body, phase.variables()))
            if x.dtype.kind == "f" and its_own.isdisjoint(variables)
        ]
        values = self._evaluate(phase, fixed, accumulators)
        return {(id(phase), n): values[n] for n in fixed}

    def prefetch(self, phase: Phase, *wanted: int, level: int = 1) -> None:
        """Prefetches the memory that `run` would touch."""
        roots = [*wanted, *(store.value for store in phase.stores)]
        body, is_plain = phase.body, list[bool]()
        for x in body:  # An index without loads is safe to compute at any point.
            reads = x.op in ("load", "accumulator")
            is_plain.append(not reads and all(is_plain[n] for n in x.operands))
        loads = [body[n] for n in phase.needed(roots) if body[n].op == "load"]
        places = [(x.detail, x.dtype, x.operands[0]) for x in loads]
        places += [(x.buffer, body[x.value].dtype, x.position) for x in phase.stores]
        places = [(buffer, dtype, n) for buffer, dtype, n in places if is_plain[n]]
        indices = self._evaluate(phase, [n for _, _, n in places], {})
        for buffer, dtype, n in places:
            if isinstance(index := indices[n], Pattern):
                Memory(self.f, f"%b{buffer}", dtype).prefetch(index.base, level)
            elif self.lanes == 1:
                Memory(self.f, f"%b{buffer}", dtype).prefetch(index.name, level)

    def _evaluate(
        self, phase: Phase, roots: Sequence[int], accumulators: Mapping[int, Register]
    ) -> dict[int, Operand]:
        values = {n: x for (owner, n), x in self.known.items() if owner == id(phase)}
        for n in phase.needed(roots, known=values):
            op, _, operands, detail = instruction = phase.body[n]
            if op == "accumulator":  # It may have lanes to spare.
                lanes = min(accumulators[detail].lanes, self.lanes)
                values[n] = self.f.shuffle(accumulators[detail], range(lanes))
            else:
                values[n] = self.compute(instruction, [values[x] for x in operands])
        return values

    def compute(self, instruction: Instruction, arguments: Sequence[Operand]) -> Operand:
        op, dtype, _, detail = instruction
        if op == "constant":
            return constant(detail, dtype)
        if op == "variable":
            return pattern(self.point[detail], self.offsets.get(detail, (0,)))
        if op == "load":
            return Memory(self.f, f"%b{detail}", dtype).load(arguments[0])
        if op == "cast" and dtype is dtypes.int64 and isinstance(arguments[0], Pattern):
            return arguments[0]
        if op == "affine":
            return self._affine(detail, arguments)
        return self.f.apply(op, *map(self.register, arguments), dtype=dtype)

    def _affine(self, affine: Affine, terms: Sequence[Operand]) -> Operand:
        """A pattern, unless some term is a vector whose lanes are only known at run time."""
        f, offsets, vectors = self.f, [0] * self.lanes, []
        base: Count = affine.offset
        for x, step in zip(terms, affine.steps):
            if isinstance(x, Pattern):
                base = f.linear(base, 1, f.linear(x.base, step))
                offsets = [a + step * b for a, b in zip(offsets, x.offsets)]
            elif x.lanes == 1:
                base = f.linear(base, 1, f.linear(x.name, step))
            else:
                vectors.append(f.apply("multiply", x, literals([step], x.dtype)))
        index = pattern(base, offsets)
        for x in vectors:
            index = f.apply("add", self.register(index), x)
        return index

    def register(self, x: Operand) -> Register:
        return x.register(self.f) if isinstance(x, Pattern) else x


def pattern(base: Count, offsets: Sequence[int]) -> Operand:
    return Pattern(base, tuple(offsets)) if any(offsets) else Register(str(base), dtypes.int64)
