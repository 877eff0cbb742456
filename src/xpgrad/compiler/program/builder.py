"""Building one loop: the element of a node at a point, as scalar instructions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.fusion.expressions import elementwise, pairwise
from xpgrad.compiler.fusion.grouping import Space
from xpgrad.compiler.fusion.reductions import COMBINE, identity
from xpgrad.compiler.fusion.views import VIEWS
from xpgrad.compiler.kernel.axes import Axes
from xpgrad.compiler.kernel.buffers import Buffer, parts_of
from xpgrad.compiler.kernel.emit import Write, emit, indices_in
from xpgrad.compiler.kernel.expansions import math_with
from xpgrad.compiler.kernel.index import Atom, Index, Point, flatten, unflatten
from xpgrad.compiler.kernel.ir import Launch
from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.compiler.program.names import loop_name
from xpgrad.compiler.target import Target
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType, Shape
from xpgrad.graph import Node

#: The buffer to load a node's element at some position from, or None if the node is inlined.
BufferOf: TypeAlias = Callable[[Node, Index], Buffer | None]

#: How often a loop is built again, with its variables split further.
_MOST_REFINEMENTS = 6
#: Up to here, 32 bits hold an index with room to spare for the threads that overshoot.
_MOST_NARROW = 2**29


def build_loop(
    context: CompileContext,
    space: Space,
    shapes: Sequence[Shape],
    fill: Callable[[LoopBuilder], None],
) -> Launch:
    """The loop over `space` that `fill` describes. It will ask for points of these `shapes`."""
    target, sizes = context.target, space.matmul or (space.before, space.after, space.terms)
    builder = LoopBuilder(target, space, Axes(tuple((size,) for size in sizes)))
    while (finer := builder.axes.refined(i for x in shapes for i in builder.point(x))) is not None:
        builder = LoopBuilder(target, space, finer)
    fill(builder)
    for _ in range(_MOST_REFINEMENTS):
        if (finer := builder.axes.refined(builder.indices())) is None:
            break
        fill(builder := LoopBuilder(target, space, finer))
    loop, buffers = builder.finish()
    return Launch(context.loops.setdefault(loop, loop), buffers)


class LoopBuilder:
    """One loop. Its `source` has to be set before it is asked for an element."""

    source: BufferOf

    def __init__(self, target: Target, space: Space, axes: Axes) -> None:
        self._target, self._space, self.axes = target, space, axes
        self._math = math_with(target.expansions)
        self._elements: dict[tuple[Node, Point], Expr] = {}
        self._members: dict[Node, Expr] = {}
        self._writes: list[Write] = []
        #: The names of the primitives that it computes, in order, as the keys.
        self.primitives: dict[str, None] = {}
        *self._kept, self._term = axes.positions()
        if space.matmul:
            self._outer = self._whole = flatten(tuple(self._kept), space.matmul[:3])
        else:
            before, after = self._kept
            self._outer = before * space.after + after
            self._whole = (before * space.terms + self._term) * space.after + after

    def point(self, shape: Shape) -> Point:
        """The current point in an array that spans the loop, with or without its reduced axis."""
        is_reduced = math.prod(shape) == self._space.outer
        return unflatten(self._outer if is_reduced else self._whole, shape)

    def member(self, node: Node, reduces: bool) -> Expr:
        """Computes a node of the group at the current point, for all its uses in the loop."""
        args = node.args
        if node.name == "tiled_matmul":
            (batch, row, column), inner = self._kept, self._term
            lead = unflatten(batch, node.shape[:-2])
            points = (*lead, row, inner), (*lead, inner, column)
            found = self._accumulator("sum", list(map(self.element, args, points)))
            self.primitives["matmul"] = None
        elif reduces:
            found = self._accumulator(node.name, [self.element(args[0], self.point(args[0].shape))])
            self.primitives[node.name] = None
        else:
            found = self.compute(node, self.point(node.shape))
        return self._members.setdefault(node, found)

    def _accumulator(self, reduction: str, factors: Sequence[Expr]) -> Expr:
        dtype = factors[0].dtype
        start = self._math.constant(identity(reduction, dtype), dtype).detail
        return self._math.make("accumulator", dtype, *factors, detail=(COMBINE[reduction], start))

    def load(self, buffer: Buffer, position: Index) -> Expr:
        m, (part, count) = self._math, parts_of(buffer.dtype)
        loads = (m.make("load", part, detail=(buffer, position * count + n)) for n in range(count))
        return m.join(buffer.dtype, *loads)

    def element(self, node: Node, point: Point) -> Expr:
        """The element of `node` at `point`, read from memory if it is there."""
        if node in self._members:
            return self._members[node]
        if (node, point) not in self._elements:
            position = flatten(point, node.shape)
            buffer = self.source(node, position)
            scalar = self.compute(node, point) if buffer is None else self.load(buffer, position)
            self._elements[node, point] = scalar
        return self._elements[node, point]

    def compute(self, node: Node, point: Point) -> Expr:
        """The element of `node` at `point`, from those of its operands."""
        if node.op is None:
            assert node.known is not None
            return self._math.constant(node.known.host("").item(), node.dtype)
        if node.name in VIEWS:
            return self.element(node.args[0], VIEWS[node.name](node, point))
        name, args = node.name, node.args
        if name in COMBINE:
            found = self._unrolled(node, point)
        elif name == "iota":
            found = self._scalar(point[0])
        elif name == "gather":
            row = self.row(args[1], point[0], args[0].shape[0])
            found = self.element(args[0], (row, *point[1:]))
        elif name == "update_slice":
            found = self._updated(node, point)
        elif name == "update_rows":
            found = self._updated_rows(node, point)
        else:
            operands = [self.element(x, point if x.shape else ()) for x in args]
            found = elementwise(self._math, node, operands)
        self.primitives[name] = None
        return found

    def row(self, positions: Node, index: Index, size: int) -> Index:
        """An element of `positions`, which are known to lie below `size`, as an index."""
        return Index.of(Atom("computed", self.element(positions, (index,)).number, size))

    def _scalar(self, index: Index) -> Expr:
        return self._math.make("index", dtypes.int64, detail=index)

    def _unrolled(self, node: Node, point: Point) -> Expr:
        (x,), axes, combine = node.args, node.params["axes"], COMBINE[node.name]
        along = [[index] for index in point]
        for axis in sorted(axes):
            along.insert(axis, [Index(offset=n) for n in range(x.shape[axis])])
        return pairwise(
            self._math, combine, [self.element(x, at) for at in itertools.product(*along)]
        )

    def _updated(self, node: Node, point: Point) -> Expr:
        m, (whole, part) = self._math, node.args
        inside, inner = [], []
        for index, covered in zip(point, node.params["window"]):
            shifted, last = index + -covered.start, (len(covered) - 1) * covered.step
            if shifted.greatest < 0 or shifted.least > last:
                return self.element(whole, point)
            if shifted.least < 0 or shifted.greatest > last:
                # Both choices are read, so the position in `part` must be a safe one.
                exact = self._scalar(shifted)
                safe = m.minimum(m.maximum(exact, 0), last)
                inside.append(safe == exact)
                shifted = Index.of(Atom("computed", safe.number, last + 1))
            position, between = divmod(shifted, covered.step)
            if between != Index():
                inside.append(self._scalar(between) == 0)
            inner.append(position)
        chosen = self.element(part, tuple(inner))
        for condition in inside:
            chosen = m.where(condition, chosen, self.element(whole, point))
        return chosen

    def _updated_rows(self, node: Node, point: Point) -> Expr:
        m, (whole, _, rows, writers) = self._math, node.args
        writer = self.element(writers, point[:1])
        # Both choices are read, so the position in `rows` must be a safe one.
        safe = Index.of(Atom("computed", m.maximum(writer, 0).number, rows.shape[0]))
        written = self.element(rows, (safe, *point[1:]))
        return m.where(writer < 0, self.element(whole, point), written)

    def store(self, buffer: Buffer, point: Point, value: Expr, combine: str | None = None) -> None:
        first = flatten(point, buffer.shape) * len(value.parts)
        self._writes += [Write(buffer, first + n, x, combine) for n, x in enumerate(value.parts)]

    def indices(self) -> list[Index]:
        return indices_in(self._math.scalars, self._writes)

    def finish(self) -> Launch:
        name = loop_name(self.primitives)
        return emit(self._math.scalars, self._writes, self.axes, self._index_dtype(), name)

    def _index_dtype(self) -> DType:
        space = self._space
        # A matmul has no single counter for all its points.
        sizes = [space.outer, space.matmul.inner] if space.matmul else [space.whole]
        # What is divided may be a position in a far larger array, which is never stored.
        sizes += [part.reach for index in self.indices() for part in index.nested()]
        is_narrow = self._target.narrow_indices and max(sizes) < _MOST_NARROW
        return dtypes.int32 if is_narrow else dtypes.int64
