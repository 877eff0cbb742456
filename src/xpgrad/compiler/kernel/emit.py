"""From scalar expressions to a loop: drops dead code, collapses variables and forms phases."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from xpgrad.compiler.kernel.axes import Axes
from xpgrad.compiler.kernel.buffers import Buffer, parts_of
from xpgrad.compiler.kernel.index import Atom, Index
from xpgrad.compiler.kernel.ir import (
    Affine,
    Instruction,
    Launch,
    Loop,
    Phase,
    Reduce,
    Store,
    index_constant,
)
from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.core.dtypes import DType, Shape


class Write(NamedTuple):
    buffer: Buffer
    position: Index
    value: Expr
    combine: str | None


def _index_in(scalar: Expr) -> Index | None:
    if scalar.op not in ("load", "index"):
        return None
    index: Index = scalar.detail[1] if scalar.op == "load" else scalar.detail
    return index


def indices_in(scalars: Sequence[Expr], writes: Sequence[Write]) -> list[Index]:
    read = (index for index in map(_index_in, scalars) if index is not None)
    return [*read, *(write.position for write in writes)]


def _computed_in(index: Index) -> list[int]:
    return [atom.of for part in index.nested() for atom, _ in part.terms if atom.kind == "computed"]


def _live(
    scalars: Sequence[Expr],
    writes: Sequence[Write],
    others: Sequence[Expr] = (),
    through_reductions: bool = True,
) -> list[Expr]:
    needed = {x.number for x in (*others, *(write.value for write in writes))}
    needed.update(number for write in writes for number in _computed_in(write.position))
    for scalar in reversed(scalars):
        if scalar.number in needed and (through_reductions or scalar.op != "accumulator"):
            for operand in scalar.operands:
                needed.add(operand.number)
            if (index := _index_in(scalar)) is not None:
                needed.update(_computed_in(index))
    return [scalar for scalar in scalars if scalar.number in needed]


def _collapsed(shape: Shape, first: int, indices: Sequence[Index]) -> dict[int, int]:
    """The extents of the variables that remain after adjacent ones are collapsed.

    Two collapse if a step of the outer one moves every index as far as a full run of the inner one.
    """
    extents: dict[int, int] = {}
    inner = None
    for variable in reversed(range(first, first + len(shape))):
        size = shape[variable - first]
        if size == 1:
            continue
        if inner is not None and all(
            index.step(variable) == index.step(inner) * extents[inner] for index in indices
        ):
            extents[inner] *= size
        else:
            inner, extents[variable] = variable, size
    return dict(reversed(extents.items()))


class _Body:
    """The instructions of one phase. All the phases of a loop number its `buffers` alike."""

    def __init__(
        self,
        variables: Sequence[int],
        index_dtype: DType,
        buffers: dict[Buffer, int],
        accumulators: Mapping[int, int],
    ) -> None:
        self._variables = {variable: n for n, variable in enumerate(variables)}
        self._dtype, self._buffers, self._accumulators = index_dtype, buffers, accumulators
        self._instructions: dict[Instruction, int] = {}
        #: The instruction of each scalar, by its number.
        self._of: dict[int, int] = {}
        #: A quotient and its rest share a dividend, so each reshape would double the work.
        self._indices: dict[Index, int] = {}

    def phase(
        self, live: Sequence[Expr], writes: list[Write], accumulators: list[Expr], is_inner: bool
    ) -> Phase:
        terms = [x for accumulator in accumulators for x in accumulator.operands]
        for scalar in _live(live, writes, terms, through_reductions=False):
            self._scalar(scalar)
        stores = tuple(
            Store(self._buffer(buffer), self._index(position), self._of[value.number], combine)
            for buffer, position, value, combine in writes
        )
        reduces = tuple(map(self._reduce, accumulators))
        return Phase(tuple(self._instructions), stores, reduces, is_inner)

    def _reduce(self, accumulator: Expr) -> Reduce:
        value, *factor = (self._of[x.number] for x in accumulator.operands)
        combine, identity = accumulator.detail
        return Reduce(self._accumulators[accumulator.number], value, combine, identity, *factor)

    def _add(self, instruction: Instruction) -> int:
        return self._instructions.setdefault(instruction, len(self._instructions))

    def _buffer(self, buffer: Buffer) -> int:
        return self._buffers.setdefault(buffer, len(self._buffers))

    def _atom(self, atom: Atom) -> int:
        dtype = self._dtype
        if atom.kind == "variable":
            return self._add(Instruction("variable", dtype, (), self._variables[atom.of]))
        if atom.kind == "computed":
            return self._add(Instruction("cast", dtype, (self._of[atom.of],)))
        op = "index_divide" if atom.kind == "quotient" else "index_modulo"
        operands = self._index(atom.of[0]), self._add(index_constant(atom.of[1], dtype))
        return self._add(Instruction(op, dtype, operands))

    def _index(self, index: Index) -> int:
        if index not in self._indices:
            terms = [
                (self._atom(atom), step)
                for atom, step in sorted(index.terms, key=_term_order)
                if atom.kind != "variable" or atom.of in self._variables  # Else it was absorbed.
            ]
            operands, steps = zip(*terms) if terms else ((), ())
            affine = Instruction("affine", self._dtype, operands, Affine(steps, index.offset))
            self._indices[index] = self._add(affine)
        return self._indices[index]

    def _scalar(self, scalar: Expr) -> None:
        op, detail = scalar.op, scalar.detail
        operands = () if op == "accumulator" else tuple(self._of[x.number] for x in scalar.operands)
        if op == "accumulator":
            detail = self._accumulators[scalar.number]
        elif op == "load":
            operands, detail = (self._index(detail[1]),), self._buffer(detail[0])
        elif op == "index":
            op, operands, detail = "cast", (self._index(detail),), None
        self._of[scalar.number] = self._add(Instruction(op, scalar.dtype, operands, detail))


def _term_order(term: tuple[Atom, int]) -> tuple[int, str, int, int]:
    """An order that is the same in every process, so that cached code is found again."""
    atom, step = term
    return -abs(step), atom.kind, atom.extent, atom.of if isinstance(atom.of, int) else atom.of[1]


class _Phases:
    """Sorts the scalars into phases. Each recomputes all that it needs except accumulators."""

    def __init__(self, live: Sequence[Expr], first_reduced: int) -> None:
        self._live, self._first_reduced = live, first_reduced
        self.accumulators = {
            x.number: n for n, x in enumerate(x for x in live if x.op == "accumulator")
        }
        #: By number: how many inner phases a scalar has to wait for, and whether it is in one.
        self._waits: dict[int, int] = {}
        self._is_inner: dict[int, bool] = {}
        for x in live:
            waits, is_inner = self._timing([y.number for y in x.operands], _index_in(x))
            is_reduced = x.op == "accumulator"
            self._waits[x.number] = waits + is_reduced
            self._is_inner[x.number] = is_inner and not is_reduced

    def _timing(self, operands: list[int], index: Index | None) -> tuple[int, bool]:
        counts = False
        if index is not None:
            operands += _computed_in(index)
            atoms = (atom for part in index.nested() for atom, _ in part.terms)
            counts = any(x.kind == "variable" and x.of >= self._first_reduced for x in atoms)
        waits = max(map(self._waits.__getitem__, operands)) if operands else 0
        return waits, counts or any(map(self._is_inner.__getitem__, operands))

    def split(self, writes: Sequence[Write]) -> Iterator[tuple[list[Write], list[Expr], bool]]:
        """For each phase: its writes, its accumulators, and whether it is an inner one."""
        timed = [(write, *self._timing([write.value.number], write.position)) for write in writes]
        accumulators = [x for x in self._live if x.op == "accumulator"]
        numbers = {waits for _, waits, is_inner in timed if is_inner}
        for n in sorted(numbers | {self._waits[x.number] - 1 for x in accumulators}):
            written = [write for write, waits, is_inner in timed if is_inner and waits == n]
            yield written, [x for x in accumulators if self._waits[x.number] == n + 1], True
        if last := [write for write, _, is_inner in timed if not is_inner]:
            yield last, [], False


def emit(
    scalars: Sequence[Expr], writes: Sequence[Write], axes: Axes, dtype: DType, name: str
) -> Launch:
    live = _live(scalars, writes)
    indices = [part for index in indices_in(live, writes) for part in index.nested()]
    is_tiled, firsts = len(axes.extents) == 4, axes.firsts()
    # A matmul keeps its batch, rows and columns apart. Other loops have one run of kept variables.
    runs = axes.extents if is_tiled else (axes.extents[0] + axes.extents[1], axes.extents[2])
    starts = firsts if is_tiled else firsts[::2]
    *outer, inner = (_collapsed(run, first, indices) for run, first in zip(runs, starts))
    kept = {variable: size for run in outer for variable, size in run.items()}

    timing, buffers = _Phases(live, firsts[-1]), dict[Buffer, int]()
    phases = tuple(
        _Body([*kept, *inner], dtype, buffers, timing.accumulators).phase(live, *each)
        for each in timing.split(writes)
    )
    if not any(phase.inner for phase in phases):  # All its reductions were dead.
        inner = {}
    loads = [x.detail for x in live if x.op == "load"]
    across = bool(kept and inner) and _contiguous(loads, max(kept)) > _contiguous(loads, max(inner))
    loop = Loop(
        tuple(kept.values()),
        tuple(inner.values()),
        phases,
        tuple(parts_of(buffer.dtype)[0] for buffer in buffers),
        dtype,
        across,
        (len(outer[1]), len(outer[2])) if is_tiled and timing.accumulators else None,
        frozenset(n for buffer, n in buffers.items() if not buffer.is_aligned),
        name,
    )
    return Launch(loop, tuple(buffers))


def _contiguous(loads: Sequence[tuple[Buffer, Index]], variable: int) -> int:
    """The total size of the buffers that are read contiguously along a variable."""
    return sum(
        buffer.size
        for buffer, index in loads
        if abs(index.step(variable)) == parts_of(buffer.dtype)[1]
    )
