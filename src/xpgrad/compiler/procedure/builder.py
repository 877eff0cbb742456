"""Writing a procedure in Python.

    b = ProcedureBuilder("row_sums", lanes=rows, expansions=target.expansions)
    x, out = b.operand((rows, n), dtype), b.result((rows,), dtype)
    (total,) = b.count(n, lambda k, total: [total + x[b.lane, k]], b.math.constant(0, dtype))
    out[b.lane] = total
    procedure = b.finish()

Arithmetic is pure: equal expressions are merged, and invariant ones leave their loop. Loads, stores
and control flow stay in the order in which they are written.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from xpgrad.compiler.kernel.buffers import parts_of
from xpgrad.compiler.kernel.expansions import math_with
from xpgrad.compiler.kernel.ir import Affine, Instruction, Store
from xpgrad.compiler.kernel.scalars import Expansions, Expr, Math
from xpgrad.compiler.procedure.dead_code import without_dead_code
from xpgrad.compiler.procedure.ir import ArrayType, If, Place, Procedure, Region, Statement, While
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType, Shape

#: An int64, known now or at run time.
Integer: TypeAlias = Expr | int
#: Writes a region, and returns what that yields.
Body: TypeAlias = Callable[..., Sequence[Expr] | None]

#: For one lane. A GPU sets this much aside for every thread that it can hold.
_STACK_BYTES = 2**11


@dataclass(eq=False)
class _Scope:
    """A region that is being written."""

    depth: int
    #: The outermost depth to which its arithmetic may move. That never leaves a branch.
    floor: int
    statements: list[Statement] = field(default_factory=list)
    is_open: bool = True


class _ScopedMath(Math):
    """Gives each expression its region, and merges it only with those that are in scope there."""

    def __init__(self, expansions: Expansions, builder: ProcedureBuilder) -> None:
        super().__init__(expansions)
        #: For the expansions that have loops and branches.
        self.builder = builder
        self.open = [_Scope(0, 0)]
        self._homes: list[_Scope] = []
        #: The operands that no load misses, even in a loop that does not run.
        self.in_bounds: set[int] = set()

    def make(self, op: str, dtype: DType, *operands: Expr, detail: Any = None) -> Expr:
        key: Hashable = (op, dtype, detail, *(x.number for x in operands))
        if (found := self._known.get(key)) is not None and self._homes[found.number].is_open:
            return found
        if op in ("constant", "lane"):
            found = self.define(op, dtype, (), detail, self.open[0], is_computed=False)
        else:
            stays = op == "load" and detail not in self.in_bounds
            lowest = self.open[-1].depth if stays else self.open[-1].floor
            depth = max(lowest, *(self._homes[x.number].depth for x in operands))
            found = self.define(op, dtype, operands, detail, self.open[depth])
        self._known[key] = found
        return found

    def define(
        self,
        op: str,
        dtype: DType,
        operands: tuple[Expr, ...] = (),
        detail: Any = None,
        home: _Scope | None = None,
        is_computed: bool = True,
    ) -> Expr:
        """A new value, which is merged with no other. By default it is in the innermost region."""
        home, x = home or self.open[-1], Expr(self, op, dtype, operands, detail)
        self.scalars.append(x)
        self._homes.append(home)
        if is_computed:
            home.statements.append(x.number)
        return x


@dataclass(frozen=True, eq=False)
class Ref:
    """A strided view of an array of a procedure. Nothing checks its indices."""

    builder: ProcedureBuilder
    array: int
    shape: Shape
    #: In elements, as `offset` and the steps of `terms` are.
    strides: tuple[int, ...]
    offset: int = 0
    #: The parts of the offset that are known only at run time, each with its step.
    terms: tuple[tuple[Expr, int], ...] = ()

    @property
    def type(self) -> ArrayType:
        return self.builder.arrays[self.array]

    def at(self, *indices: Integer) -> Ref:
        """The view at these indices along the first axes."""
        pairs = list(zip(indices, self.strides))
        offset = self.offset + sum(i * step for i, step in pairs if isinstance(i, int))
        terms = (*self.terms, *((i, step) for i, step in pairs if isinstance(i, Expr) and step))
        rest = slice(len(indices), None)
        return Ref(self.builder, self.array, self.shape[rest], self.strides[rest], offset, terms)

    def strided(self, shape: Iterable[int], strides: Iterable[int], skip: int = 0) -> Ref:
        """Another view, which starts `skip` elements later."""
        offset = self.offset + skip
        return Ref(self.builder, self.array, tuple(shape), tuple(strides), offset, self.terms)

    def __getitem__(self, indices: Integer | tuple[Integer, ...]) -> Expr:
        m, (place, _, dtype) = self.builder.math, self.type
        part, positions = parts_of(dtype)[0], self._positions(indices)
        if place is Place.OPERAND:
            return m.join(dtype, *(m.make("load", part, x, detail=self.array) for x in positions))
        return m.join(dtype, *(m.define("load", part, (x,), self.array) for x in positions))

    def __setitem__(self, indices: Integer | tuple[Integer, ...], value: Expr) -> None:
        statements = self.builder.math.open[-1].statements
        for position, part in zip(self._positions(indices), value.parts, strict=True):
            statements.append(Store(self.array, position.number, part.number))

    def _positions(self, indices: Integer | tuple[Integer, ...]) -> list[Expr]:
        """Where each part of one element is."""
        one = self.at(*indices) if isinstance(indices, tuple) else self.at(indices)
        assert not one.shape, "An element takes an index for each axis"
        m, count = self.builder.math, parts_of(self.type.dtype)[1]
        operands, steps = [x for x, _ in one.terms], tuple(step * count for _, step in one.terms)
        if not operands:
            operands, steps = [self.builder.integer(0)], (0,)
        affine = (Affine(steps, one.offset * count + n) for n in range(count))
        return [m.make("affine", dtypes.int64, *operands, detail=x) for x in affine]


def row_major(shape: Shape) -> tuple[int, ...]:
    """The strides of a contiguous array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _parts(values: Iterable[Expr]) -> tuple[int, ...]:
    return tuple(part.number for x in values for part in x.parts)


class ProcedureBuilder:
    def __init__(
        self,
        name: str,
        lanes: int,
        expansions: Expansions,
        is_coherent: bool = True,
        stack_bytes: int = _STACK_BYTES,
    ) -> None:
        self._name, self.lanes, self._is_coherent = name, lanes, is_coherent
        self.math = _ScopedMath(math_with(expansions).expansions, self)
        self.arrays: list[ArrayType] = []
        self._room = stack_bytes
        self.lane = self.math.make("lane", dtypes.int64)

    def operand(self, shape: Shape, dtype: DType, in_bounds: bool = False) -> Ref:
        """With `in_bounds`, no index of it needs a loop's condition, so loads may leave loops."""
        if in_bounds:
            self.math.in_bounds.add(len(self.arrays))
        return self._array(Place.OPERAND, shape, dtype)

    def result(self, shape: Shape, dtype: DType) -> Ref:
        return self._array(Place.RESULT, shape, dtype)

    def local(self, shape: Shape, dtype: DType) -> Ref:
        """An array of which each lane has its own: on its stack, while there is room."""
        size = math.prod(shape) * dtype.itemsize
        if size > self._room:
            return self._array(Place.SCRATCH, shape, dtype)
        self._room -= size
        return self._array(Place.LOCAL, shape, dtype)

    def _array(self, place: Place, shape: Shape, dtype: DType) -> Ref:
        self.arrays.append(ArrayType(place, shape, dtype))
        return Ref(self, len(self.arrays) - 1, shape, row_major(shape))

    def integer(self, n: Integer) -> Expr:
        return n if isinstance(n, Expr) else self.math.constant(n, dtypes.int64)

    def affine(self, *terms: tuple[Expr, int], offset: int = 0) -> Expr:
        """A sum of integers times their steps, from which a renderer can tell where lanes lie."""
        operands, steps = zip(*terms)
        return self.math.make("affine", dtypes.int64, *operands, detail=Affine(steps, offset))

    def groups(self, size: int) -> tuple[Expr, Expr]:
        """`divmod(lane, size)`, for a power of two. Then only lanes of one group run in step."""
        group = self.math.make("group", dtypes.int64, self.lane, self.integer(size))
        return group, self.affine((self.lane, 1), (group, -size))

    def upper_bound(self, n: Expr) -> Expr:
        return self.math.define("upper_bound", n.dtype, (n,))

    def branch(self, condition: Expr, then: Body, otherwise: Body = lambda: None) -> list[Expr]:
        """What `then()` yields where `condition` holds, and else what `otherwise()` does."""
        (first, likes), (second, _) = (self._region(f, is_loop=False) for f in (then, otherwise))
        results = self._placeholders("result", likes)
        self.math.open[-1].statements.append(If(condition.number, first, second, _parts(results)))
        return results

    def repeat(self, body: Body, *initial: Expr, trips: int | None = None) -> list[Expr]:
        """Sets `values = body(*values)` while the first of them is true, and gives the last."""
        parameters: list[Expr] = []

        def iteration() -> Sequence[Expr] | None:
            parameters.extend(self._placeholders("parameter", initial))
            return body(*parameters)

        region = self._region(iteration, is_loop=True)[0]
        results = self._placeholders("result", initial)
        loop = While(_parts(initial), _parts(parameters), region, _parts(results), trips)
        self.math.open[-1].statements.append(loop)
        return results

    def loop(
        self, condition: Callable[..., Expr], body: Body, *initial: Expr, trips: int | None = None
    ) -> list[Expr]:
        """Sets `values = body(*values)` while `condition(*values)`, at most `trips` times.

        The bound is a promise. Without one, the loop watches for Ctrl-C.
        """

        def iteration(_: Expr, *values: Expr) -> list[Expr]:
            following = body(*values) or ()
            return [condition(*following), *following]

        return self.repeat(iteration, condition(*initial), *initial, trips=trips)[1:]

    def count(
        self, stop: Integer, body: Body, *initial: Expr, trips: int | None = None
    ) -> list[Expr]:
        """Sets `values = body(i, *values)` for each `i` from 0 up to `stop`."""
        return self.loop(
            lambda i, *_: i < stop,
            lambda i, *values: [i + 1, *(body(i, *values) or ())],
            self.integer(0),
            *initial,
            trips=stop if isinstance(stop, int) else trips,
        )[1:]

    def indices(self, start: Integer, stop: Integer, trips: int) -> Iterator[Expr]:
        """A loop that carries nothing, to write as a `for` statement. That must not `break`."""
        scopes, first = self.math.open, self.integer(start)
        initial = first < stop, first
        scopes.append(scope := _Scope(len(scopes), scopes[-1].floor))
        parameters = self._placeholders("parameter", initial)
        yield parameters[1]
        yields = _parts([(following := parameters[1] + 1) < stop, following])
        scopes.pop().is_open = False
        body, results = (
            Region(tuple(scope.statements), yields),
            self._placeholders("result", initial),
        )
        loop = While(_parts(initial), _parts(parameters), body, _parts(results), trips)
        scopes[-1].statements.append(loop)

    def _region(self, body: Body, is_loop: bool) -> tuple[Region, Sequence[Expr]]:
        scopes = self.math.open
        scopes.append(scope := _Scope(len(scopes), scopes[-1].floor if is_loop else len(scopes)))
        yields = body() or ()
        scopes.pop().is_open = False
        return Region(tuple(scope.statements), _parts(yields)), yields

    def _placeholders(self, op: str, likes: Iterable[Expr]) -> list[Expr]:
        m = self.math
        return [
            m.join(x.dtype, *(m.define(op, part.dtype, is_computed=False) for part in x.parts))
            for x in likes
        ]

    def finish(self) -> Procedure:
        values = tuple(
            Instruction(x.op, x.dtype, tuple(y.number for y in x.operands), x.detail)
            for x in self.math.scalars
        )
        body = Region(tuple(self.math.open[0].statements))
        name = re.sub(r"\W", "_", self._name, flags=re.ASCII)
        whole = Procedure(self.lanes, tuple(self.arrays), values, body, self._is_coherent, name)
        return without_dead_code(whole)
