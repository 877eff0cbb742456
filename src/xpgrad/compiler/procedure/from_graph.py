"""A graph, with its loops and branches, as what one lane does.

A small array is held as its elements, which end up in registers. A large one stays in memory, where
it can be viewed, read by rows, and updated in place by the loop that carries it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.fusion.views import VIEWS, unreshaped
from xpgrad.compiler.kernel.index import Index, variables
from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.compiler.primitives import subroutine
from xpgrad.compiler.procedure.builder import ProcedureBuilder, Ref, row_major
from xpgrad.compiler.procedure.calls import call
from xpgrad.compiler.procedure.scalarize import (
    IDENTITIES,
    Elements,
    Unsupported,
    arranged,
    known,
    scalarized,
)
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.tuples import tuple_item
from xpgrad.core.values import Concrete, Flags, Value, Values
from xpgrad.graph import Graph, Node
from xpgrad.graph.graph import UNBOUNDED, ScanSpec
from xpgrad.ops.movement import permute, to_front
from xpgrad.transforms.control_flow.lane_costs import MOST_ELEMENTS

Held: TypeAlias = Elements | Ref
#: Runs the passes that a graph needs before it can be scalarised.
Prepare: TypeAlias = Callable[[Graph], Graph]

#: With more instructions than this, a procedure takes several seconds to compile.
_MOST_INSTRUCTIONS = 16_000
#: To pick among more rows than this, it is quicker to keep an array in memory.
_MOST_SELECTED = 8


def call_graph(
    graph: Graph,
    size: int,
    args: Values,
    mapped: Flags,
    prepare: Prepare,
    context: CompileContext,
    transposes: bool = True,
) -> list[Value]:
    """The stacked results of `graph` on `size` slices of the `mapped` operands, by one kernel.

    If it `transposes`, the kernel's buffers have the lanes innermost. That fuses with what is
    around it, and pays unless each element is read only once.
    """
    graph = prepare(graph)
    loops = dict.fromkeys(x.name for x in graph.walk() if "spec" in x.params)
    called = dict.fromkeys(x.params["name"] for x in graph.nodes if x.op is subroutine)
    b = ProcedureBuilder("_".join(["lanes", *(loops or called)]), size, context.target.expansions)

    def own_part(whole: Ref) -> Ref:
        if transposes:
            whole = whole.strided((size, *whole.shape[:-1]), (1, *whole.strides[:-1]))
        return whole.at(b.lane)

    operands: list[Value] = []
    inputs: dict[Node, Held] = {}
    for node, x, has in zip(graph.inputs, args, mapped):
        if graph.uses[node]:
            operands.append(permute(x, (*range(1, x.ndim), 0)) if has and transposes else x)
            whole = b.operand(operands[-1].shape, x.dtype, in_bounds=True)
            inputs[node] = own_part(whole) if has else whole
    results = {
        x: own_part(b.result((*x.shape, size) if transposes else (size, *x.shape), x.dtype))
        for x in dict.fromkeys(graph.outputs)
    }
    writer = _Writer(b, prepare)
    for node, held in zip(graph.outputs, _Frame(writer, graph, inputs, results).run()):
        if held is not results[node]:
            writer.copy(held, results[node])
    outs = dict(zip(results, call(b.finish(), [*operands, *writer.constants], context.device)))
    return [permute(outs[x], to_front(x.ndim * transposes, x.ndim + 1)) for x in graph.outputs]


def _size(x: Held) -> int:
    return math.prod(x.shape)


def _view(node: Node, x: Ref) -> Ref | None:
    """The node as a view of its operand, if it can be one."""
    if node.name in IDENTITIES:
        return x
    if node.name not in VIEWS:
        return None
    point = VIEWS[node.name](node, variables(node.shape))
    position = sum((index * step for index, step in zip(point, x.strides)), Index())
    if any(atom.kind != "variable" for atom, _ in position.terms):
        return None
    return x.strided(node.shape, map(position.step, range(node.ndim)), position.offset)


class _Writer:
    """What all the graphs of one procedure share."""

    def __init__(self, builder: ProcedureBuilder, prepare: Prepare) -> None:
        self.builder, self.prepare = builder, prepare
        #: The arrays that the graphs have as constants. They are the last operands.
        self.constants: dict[Concrete, Ref] = {}

    def constant(self, value: Concrete) -> Held:
        if value.size <= _MOST_SELECTED:
            numbers = value.host("").reshape(-1).tolist()
            return arranged(
                (self.builder.math.constant(x, value.dtype) for x in numbers), value.shape
            )
        if value not in self.constants:
            self.constants[value] = self.builder.operand(value.shape, value.dtype, in_bounds=True)
        return self.constants[value]

    def elements(self, x: Held) -> Elements:
        if not isinstance(x, Ref):
            return x
        if _size(x) > MOST_ELEMENTS:
            raise Unsupported("a large array")
        return arranged(map(x.__getitem__, np.ndindex(x.shape)), x.shape)

    def copy(self, source: Held, target: Ref) -> None:
        if isinstance(source, Ref) and _size(source) > 2 * _MOST_SELECTED:
            self.builder.count(source.shape[0], lambda i: self.copy(source.at(i), target.at(i)))
            return
        for point, x in zip(np.ndindex(target.shape), self.elements(source).flat):
            target[point] = x

    def in_memory(self, x: Held, dtype: DType) -> Ref:
        """A copy that is the lane's own."""
        self.copy(x, copy := self.builder.local(x.shape, dtype))
        return copy

    def scalars(self, arrays: Sequence[Held]) -> list[Expr]:
        return [x for array in arrays for x in self.elements(array).flat]

    def settled(self, outputs: Sequence[Held], homes: Mapping[int, Ref]) -> list[Expr]:
        """Puts the outputs with these positions in their `homes`, and gives the others' scalars."""

        def is_home(x: Held, home: Ref) -> bool:
            return isinstance(x, Ref) and x.array == home.array and _is_whole(x)

        moved = {
            n: self.elements(outputs[n]) for n, x in homes.items() if not is_home(outputs[n], x)
        }
        others = self.scalars([x for n, x in enumerate(outputs) if n not in homes])
        for n, x in moved.items():
            self.copy(x, homes[n])
        return others


def _regrouped(scalars: Sequence[Expr], shapes: Sequence[Shape]) -> list[Held]:
    remaining = iter(scalars)
    return [arranged(remaining, shape) for shape in shapes]


def _before_scatters(x: Node) -> Node:
    """The array of which `x` is a reshape, but for some of its many rows."""
    while (x := unreshaped(x)).name in ("scatter_set", "scatter_add") and x.shape[
        0
    ] > _MOST_SELECTED:
        x = x.args[0]
    return x


def _is_kept_in_memory(old: Node, new: Node) -> bool:
    """Whether a carry is large, or is only ever changed in a few of its many rows."""
    return old.size > MOST_ELEMENTS or (new is not old and _before_scatters(new) is old)


def _kept_operands(branch: Graph) -> Iterator[tuple[int, int]]:
    """The position of each output that is best left in the memory of an input, and of that."""
    for position, new in enumerate(branch.outputs):
        old = _before_scatters(new)
        if old in branch.inputs and old.shape == new.shape and _is_kept_in_memory(old, new):
            yield position, branch.inputs.index(old)


class _Frame:
    """Writes one graph."""

    def __init__(
        self,
        writer: _Writer,
        graph: Graph,
        inputs: Mapping[Node, Held],
        results: Mapping[Node, Ref] | None = None,
        owned: Sequence[Ref] = (),
    ) -> None:
        """A stacked output may go straight to `results`. It may overwrite `owned` arrays."""
        self._writer, self._b, self._graph = writer, writer.builder, graph
        self._held, self._results = dict(inputs), results or {}
        self._owned = {x.array for x in owned}

    def run(self) -> list[Held]:
        tuples: dict[Node, Sequence[Held]] = {}
        for node in self._graph.nodes:
            if node.op is None:
                if node not in self._held:
                    assert node.known is not None
                    self._held[node] = self._writer.constant(node.known)
            elif node.op is tuple_item:
                self._held[node] = tuples[node.args[0]][node.params["index"]]
            elif node.op is subroutine:
                tuples[node] = node.params["write"](self._b, *(self._held[x] for x in node.args))
            elif "spec" in node.params:
                tuples[node] = self._loop(node)
            elif "branches" in node.params:
                tuples[node] = self._switch(node)
            else:
                self._held[node] = self._compute(node, [self._held[x] for x in node.args])
            if len(self._b.math.scalars) > _MOST_INSTRUCTIONS:
                raise Unsupported("too much code")
        return [self._held[x] for x in self._graph.outputs]

    def _compute(self, node: Node, args: Sequence[Held]) -> Held:
        elements, first = self._writer.elements, args[0] if args else None
        if node.name == "upper_bound":
            return arranged([self._b.upper_bound(elements(args[0]).item())], ())
        if isinstance(first, Ref):
            if (view := _view(node, first)) is not None:
                return view
            if node.name == "gather":
                return self._gather(node, first, elements(args[1]))
            if node.name in ("scatter_set", "scatter_add") and first.array in self._owned:
                return self._overwrite(node, first, elements(args[1]), elements(args[2]))
        if node.size > MOST_ELEMENTS:
            if node.name != "broadcast":
                raise Unsupported("a large array")
            return self._compute(node, [self._writer.in_memory(args[0], node.dtype)])
        operands = args[:1] if node.name in IDENTITIES else args
        return scalarized(self._b.math, node, list(map(elements, operands)))

    def _gather(self, node: Node, table: Ref, positions: Elements) -> Held:
        rows = [table.at(x if (n := known(x)) is None else n) for x in positions]
        if len(rows) == 1:
            return rows[0].strided(node.shape, (0, *rows[0].strides))
        return np.stack(list(map(self._writer.elements, rows)))

    def _release(self, step: Node, array: Ref) -> None:
        """Loads all that is needed of an array after `step`, which is about to write to it."""
        for old, x in self._held.items():
            users = self._graph.uses[old]
            is_needed = any(user is None or user.number > step.number for user in users)
            if is_needed and isinstance(x, Ref) and x.array == array.array:
                self._held[old] = self._writer.elements(x)

    def _overwrite(self, node: Node, table: Ref, positions: Elements, rows: Elements) -> Ref:
        self._release(node, table)
        for n, position in enumerate(positions):
            row, target = rows[n, ...], table.at(position)
            if node.name == "scatter_add":
                row = arranged(
                    map(operator.add, self._writer.elements(target).flat, row.flat), row.shape
                )
            self._writer.copy(row, target)
        return table

    def _taken(self, step: Node, args: Sequence[Held], position: int) -> Ref | None:
        """An operand that a loop or a branch may write over, if it is one."""
        x = args[position]
        sharing = [
            y for y in args if isinstance(y, Ref) and isinstance(x, Ref) and y.array == x.array
        ]
        if len(sharing) != 1 or sharing[0].array not in self._owned or not _is_whole(sharing[0]):
            return None
        self._release(step, sharing[0])
        return sharing[0]

    def _switch(self, node: Node) -> Sequence[Held]:
        writer, args = self._writer, [self._held[x] for x in node.args]
        index, branches = writer.elements(args[0]).item(), node.params["branches"]
        # A result stays in the memory of an operand that some branch passes on or changes in part.
        kept = {
            result: taken
            for branch in branches
            for result, operand in _kept_operands(branch)
            if (taken := self._taken(node, args, operand))
        }
        likes = branches[0].outputs
        fresh = [n for n in range(len(likes)) if n not in kept]

        def branch(number: int) -> list[Expr]:
            body = writer.prepare(branches[number])
            outs = _Frame(writer, body, dict(zip(body.inputs, args)), owned=[*kept.values()]).run()
            return writer.settled(outs, kept)

        def among(numbers: range) -> list[Expr]:
            if len(numbers) == 1:
                return branch(numbers[0])
            low, high = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
            return self._b.branch(index < high[0], lambda: among(low), lambda: among(high))

        if len({x.array for x in kept.values()}) < len(kept):
            raise Unsupported("two results in the memory of one operand")
        held = _regrouped(among(range(len(branches))), [likes[n].shape for n in fresh])
        found = {**kept, **dict(zip(fresh, held))}
        return [found[n] for n in range(len(likes))]

    def _stacks(self, node: Node) -> Iterator[Ref]:
        """Where the stacked results of a loop go."""
        spec: ScanSpec = node.params["spec"]
        items = {x.params["index"]: x for x in self._graph.uses[node] if x and x in self._results}
        for n, like in [*enumerate(spec.result_types(node.params["graph"]))][spec.num_carry :]:
            yield self._results[items[n]] if n in items else self._b.local(*like)

    def _loop(self, node: Node) -> Sequence[Held]:
        writer, b, body = self._writer, self._b, self._writer.prepare(node.params["graph"])
        spec: ScanSpec = node.params["spec"]
        args = [self._held[x] for x in node.args]
        init, given, constants = spec.split(args)
        olds, sliced, _ = spec.split(body.inputs)
        xs = [
            x if isinstance(x, Ref) else writer.in_memory(x, y.dtype) for x, y in zip(given, sliced)
        ]
        in_memory = {
            n: self._taken(node, args, n) or writer.in_memory(x, old.dtype)
            for n, (x, old, new) in enumerate(zip(init, olds, body.outputs))
            if _is_kept_in_memory(old, new)
        }
        in_registers = [n for n in range(spec.num_carry) if n not in in_memory]
        stacks = list(self._stacks(node))

        def carry(scalars: Sequence[Expr]) -> list[Held]:
            held = _regrouped(scalars, [olds[n].shape for n in in_registers])
            found = {**in_memory, **dict(zip(in_registers, held))}
            return [found[n] for n in range(spec.num_carry)]

        def step(count: Expr, *scalars: Expr) -> list[Expr]:
            row = spec.length - 1 - count if spec.reverse else count
            inputs = [*carry(scalars), *(x.at(row) for x in xs), *constants]
            frame = _Frame(
                writer, body, dict(zip(body.inputs, inputs)), owned=[*in_memory.values()]
            )
            outs = frame.run()
            for y, stack in zip(outs[spec.num_carry :], stacks):
                writer.copy(y, stack.at(row))
            return [count + 1, *writer.settled(outs[: spec.num_carry], in_memory)]

        def goes_on(count: Expr, *scalars: Expr) -> Expr:
            if spec.length == UNBOUNDED:
                return scalars[0]
            return (count < spec.length) & scalars[0] if spec.has_flag else count < spec.length

        first = writer.scalars([init[n] for n in in_registers])
        trips = None if spec.length == UNBOUNDED else spec.length
        return [*carry(b.loop(goes_on, step, b.integer(0), *first, trips=trips)[1:]), *stacks]


def _is_whole(x: Ref) -> bool:
    """Whether `x` is all of its array, in that one's order."""
    strides = zip(x.strides, row_major(x.shape), x.shape)
    is_in_order = all(a == b for a, b, size in strides if size > 1)
    return is_in_order and not (x.offset or x.terms) and _size(x) == math.prod(x.type.shape)
