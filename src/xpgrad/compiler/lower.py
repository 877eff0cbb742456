"""From a task to a program: a buffer for each stored node, and the steps that fill them."""

from __future__ import annotations

from collections.abc import Sequence

from xpgrad.compiler.fusion import SCATTERS, Fusion, Kind
from xpgrad.compiler.index import Index, flatten
from xpgrad.compiler.loops import LoopBuilder, Source
from xpgrad.compiler.passes import prepare, product_sizes
from xpgrad.compiler.program import Buffer, Call, Launch, Product, Program, Role, Target
from xpgrad.compiler.schedule import plan_memory, schedule
from xpgrad.core.dtypes import Shape
from xpgrad.core.multiple import Multiple, item
from xpgrad.core.values import Concrete
from xpgrad.graph import Node
from xpgrad.graph.task import Task, is_scalar


def _buffer(role: Role, like: Node | Buffer, place: int = 0) -> Buffer:
    return Buffer(role, like.shape, like.dtype, place)


class _Lowering:
    def __init__(self, task: Task, target: Target) -> None:
        opaque = frozenset(task.device.backend.overrides)
        graph, self.checks = prepare(task, target, opaque)
        arguments = len(graph.inputs) - task.cells
        results = len(task.graph.outputs) - len(task.writes)
        returned, written = graph.outputs[:results], graph.outputs[results:][: len(task.writes)]
        reported = graph.outputs[len(task.graph.outputs) :]

        self._target = target
        self._fusion = Fusion(graph, target, opaque, returned, written)
        self._fixed_copies: dict[Buffer, Buffer] = {}
        self._calls: dict[Node, Call] = {}
        self.steps: list[Launch | Product | Call] = []
        self.constants: list[Concrete] = []
        self.arguments = [
            _buffer(Role.SCALAR if is_scalar(x) else Role.ARGUMENT, x, slot)
            for slot, x in enumerate(graph.inputs[:arguments])
        ]
        self.results = [_buffer(Role.RESULT, x, slot) for slot, x in enumerate(returned, arguments)]
        self.status = [
            _buffer(Role.STATUS, x, s) for s, x in enumerate(reported, arguments + results)
        ]
        cells = [_buffer(Role.CELL, x, place) for place, x in enumerate(graph.inputs[arguments:])]
        self._buffers = dict(zip(graph.inputs, self.arguments + cells))

        homes = dict(zip(returned, self.results))
        for node in graph.nodes:
            if node.op is not None and node in self._fusion.stored:
                self._produce(node, homes.get(node))
        for node, buffer in zip(returned + reported, self.results + self.status):
            if self._buffers.get(node) is not buffer:
                self._copy(node, buffer)
        targets = [cells[cell] for cell in task.writes]
        self.commits = [
            self._commit([(targets[i], written[i]) for i in group], targets)
            for group in self._fusion.groups
            if written[group[0]].size
        ]

    def _stored(self, node: Node) -> Buffer:
        if node not in self._buffers:
            assert node.known is not None
            self._buffers[node] = _buffer(Role.CONSTANT, node, len(self.constants))
            self.constants.append(node.known)
        return self._buffers[node]

    def _source(self, node: Node, position: Index) -> Buffer | None:
        if node.op is None and node.known is not None:
            return None if node.size == 1 else self._stored(node)
        return self._buffers.get(node)

    def _loop(self, shape: Shape, reduced: Shape = (), source: Source | None = None) -> LoopBuilder:
        return LoopBuilder(self._target, source or self._source, shape, reduced)

    def _copy(self, node: Node, buffer: Buffer, shift: Sequence[int] = ()) -> None:
        """Writes the elements of `node` into `buffer`, at a place `shift` from its corner."""
        if node.size:
            loop = self._loop(node.shape)
            point = tuple(i + n for i, n in zip(loop.point, shift)) if shift else loop.point
            loop.store(buffer, point, loop.element(node, loop.point))
            self.steps.append(loop.finish())

    def _fixed_copy(self, node: Node) -> Buffer:
        """A copy in the arena of what a stored node holds before any cell is written."""
        buffer = self._stored(node)
        if buffer not in self._fixed_copies:
            self._fixed_copies[buffer] = _buffer(Role.TEMPORARY, buffer)
            self._copy(node, self._fixed_copies[buffer])
        return self._fixed_copies[buffer]

    def _operand(self, node: Node, fixed: bool) -> Buffer:
        buffer = self._stored(node)
        return self._fixed_copy(node) if fixed and not buffer.is_fixed else buffer

    def _produce(self, node: Node, home: Buffer | None) -> None:
        kind, args = self._fusion.kinds[node], node.args
        if isinstance(node.op, Multiple):
            outs = [Buffer(Role.TEMPORARY, *spec) for spec in node.op.specs(*args, **node.params)]
            self._calls[node] = Call((*(self._operand(arg, True) for arg in args), *outs), node)
            self.steps.append(self._calls[node])
            return
        if node.op is item:
            self._buffers[node] = self._calls[args[0]].results[node.params["index"]]
            return
        fixed = kind is Kind.OPAQUE or (kind is Kind.PRODUCT and self._target.fixed_products)
        out = _buffer(Role.TEMPORARY, node) if fixed or home is None else home
        if kind is Kind.OPAQUE:
            self.steps.append(Call((*(self._operand(arg, fixed) for arg in args), out), node))
        elif kind is Kind.PRODUCT:
            a, b = (self._fusion.matrices[arg] for arg in args)
            buffers = self._operand(a.base, fixed), self._operand(b.base, fixed), out
            self.steps.append(Product(buffers, a.layout, b.layout, *product_sizes(*args)))
        elif kind is Kind.REDUCTION:
            loop = self._loop(
                node.shape, tuple(args[0].shape[axis] for axis in node.params["axes"])
            )
            loop.reduce(out, node)
            self.steps.append(loop.finish())
        elif kind is Kind.CONCAT:
            axis, shift = node.params["axis"], [0] * node.ndim
            for part in args:
                self._copy(part, out, shift)
                shift[axis] += part.shape[axis]
        elif kind is Kind.SCATTER:
            self._copy(args[0], out)
            loop = self._loop(args[2].shape)
            point = (loop.row(args[1], loop.point[0], node.shape[0]), *loop.point[1:])
            loop.store(out, point, loop.element(args[2], loop.point), SCATTERS[node.name])
            self.steps.append(loop.finish())
        else:
            self._copy(node, out)
        self._buffers[node] = out

    def _commit(self, writes: list[tuple[Buffer, Node]], all_written: list[Buffer]) -> Launch:
        """The loop that updates some cells in place."""
        own, changing = {cell for cell, _ in writes}, set(all_written)

        def source(node: Node, position: Index) -> Buffer | None:
            # The only old value that is surely still there is the one about to be replaced.
            buffer = self._source(node, position)
            if buffer in changing and not (buffer in own and position == here):
                return self._fixed_copy(node)
            return buffer

        loop = self._loop(writes[0][1].shape, source=source)
        here = flatten(loop.point, writes[0][1].shape)
        for cell, node in writes:
            loop.store(cell, loop.point, loop.element(node, loop.point))
        return loop.finish()


def lower(task: Task, target: Target) -> Program:
    """The program that runs `task`."""
    lowering = _Lowering(task, target)
    steps = schedule(lowering.steps, lowering.commits)
    return Program(
        steps,
        lowering.arguments,
        lowering.results,
        lowering.status,
        lowering.checks,
        lowering.constants,
        plan_memory(steps),
    )
