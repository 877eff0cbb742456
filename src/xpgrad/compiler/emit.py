"""From scalar expressions to a finished loop: fewer variables, no dead work, plain indices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xpgrad.compiler.composites import parts_of
from xpgrad.compiler.index import Atom, Index
from xpgrad.compiler.program import Buffer, Instruction, Launch, Loop, Reduce, Store
from xpgrad.compiler.scalars import Scalar
from xpgrad.core.dtypes import DType, Shape


class Write(NamedTuple):
    buffer: Buffer
    position: Index
    value: Scalar
    combine: str | None
    #: What a reduction starts from. None for a plain store or a scatter.
    identity: Scalar | None = None


def _index_in(scalar: Scalar) -> Index | None:
    index: Index = scalar.detail[1] if scalar.op == "load" else scalar.detail
    return index if scalar.op in ("load", "index") else None


def _computed_in(index: Index) -> Iterator[int]:
    return (atom.of for part in index.parts() for atom, _ in part.terms if atom.kind == "computed")


def _live(scalars: Sequence[Scalar], writes: Sequence[Write]) -> list[Scalar]:
    needed = {x.number for write in writes for x in (write.value, write.identity) if x is not None}
    needed.update(number for write in writes for number in _computed_in(write.position))
    for scalar in reversed(scalars):
        if scalar.number in needed:
            needed.update(operand.number for operand in scalar.operands)
            if (index := _index_in(scalar)) is not None:
                needed.update(_computed_in(index))
    return [scalar for scalar in scalars if scalar.number in needed]


def _collapsed(shape: Shape, first: int, indices: Sequence[Index]) -> dict[int, int]:
    """The extents of the variables that remain, once each that can absorb its neighbour has.

    It can if a step of the outer one moves every index as far as a full run of the inner one.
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
    def __init__(self, variables: Sequence[int], index_dtype: DType) -> None:
        self.instructions: dict[Instruction, int] = {}
        self.buffers: dict[Buffer, int] = {}
        #: The instruction of each scalar, by its number.
        self.of: dict[int, int] = {}
        self._variables = {variable: n for n, variable in enumerate(variables)}
        self._dtype = index_dtype
        #: A quotient and its rest share a dividend, so each reshape would double the work.
        self._indices: dict[Index, int] = {}

    def _add(self, instruction: Instruction) -> int:
        return self.instructions.setdefault(instruction, len(self.instructions))

    def buffer(self, buffer: Buffer) -> int:
        return self.buffers.setdefault(buffer, len(self.buffers))

    def _number(self, number: int) -> int:
        return self._add(
            Instruction("constant", self._dtype, (), self._dtype.type(number).tobytes())
        )

    def _op(self, op: str, *operands: int) -> int:
        return self._add(Instruction(op, self._dtype, operands))

    def _atom(self, atom: Atom) -> int:
        if atom.kind == "variable":
            return self._add(Instruction("variable", self._dtype, (), self._variables[atom.of]))
        if atom.kind == "computed":
            return self._op("cast", self.of[atom.of])
        op = "index_divide" if atom.kind == "quotient" else "index_modulo"
        return self._op(op, self.index(atom.of[0]), self._number(atom.of[1]))

    def index(self, index: Index) -> int:
        if index not in self._indices:
            self._indices[index] = self._sum(index)
        return self._indices[index]

    def _sum(self, index: Index) -> int:
        total = self._number(index.offset) if index.offset else None
        for atom, step in sorted(index.terms, key=_term_order):
            if atom.kind != "variable" or atom.of in self._variables:  # Else it was absorbed.
                term = self._atom(atom)
                term = term if step == 1 else self._op("index_multiply", term, self._number(step))
                total = term if total is None else self._op("index_add", total, term)
        return self._number(0) if total is None else total

    def scalar(self, scalar: Scalar) -> None:
        op, detail = scalar.op, scalar.detail
        operands = tuple(self.of[operand.number] for operand in scalar.operands)
        if op == "load":
            operands, detail = (self.index(detail[1]),), self.buffer(detail[0])
        elif op == "index":
            op, operands, detail = "cast", (self.index(detail),), None
        self.of[scalar.number] = self._add(Instruction(op, scalar.dtype, operands, detail))


def _term_order(term: tuple[Atom, int]) -> tuple[int, str, int, int]:
    """An order that is the same in every process, so that cached code is found again."""
    atom, step = term
    return -abs(step), atom.kind, atom.extent, atom.of if isinstance(atom.of, int) else atom.of[1]


def emit(
    scalars: Sequence[Scalar], writes: Sequence[Write], shape: Shape, reduced: Shape, dtype: DType
) -> Launch:
    live = _live(scalars, writes)
    outermost = [write.position for write in writes] + [i for x in live if (i := _index_in(x))]
    indices = [part for index in outermost for part in index.parts()]
    kept, inner = _collapsed(shape, 0, indices), _collapsed(reduced, len(shape), indices)
    body = _Body([*kept, *inner], dtype)
    for scalar in live:
        body.scalar(scalar)

    stores, reduce = [], None
    for buffer, position, value, combine, identity in writes:
        if identity is None:
            stores.append(
                Store(body.buffer(buffer), body.index(position), body.of[value.number], combine)
            )
        else:
            assert combine is not None
            loads = [x.detail for x in live if x.op == "load"]
            across = bool(kept) and _contiguous(loads, max(kept)) > _contiguous(loads, max(inner))
            reduce = Reduce(
                body.buffer(buffer),
                body.of[value.number],
                combine,
                body.of[identity.number],
                across,
            )
    buffers = tuple(body.buffers)
    loop = Loop(
        tuple(kept.values()),
        tuple(inner.values()),
        tuple(body.instructions),
        tuple(stores),
        reduce,
        tuple(parts_of(buffer.dtype)[0] for buffer in buffers),
        dtype,
    )
    return Launch(loop, buffers)


def _contiguous(loads: Sequence[tuple[Buffer, Index]], variable: int) -> int:
    """How much of what a loop reads lies side by side along a variable."""
    return sum(
        buffer.size
        for buffer, index in loads
        if abs(index.step(variable)) == parts_of(buffer.dtype)[1]
    )
