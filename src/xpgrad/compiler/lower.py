"""From a task to a program: a buffer for each stored node, and the steps that fill them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from xpgrad.compiler.fusion import Fusion, logical, unreshaped
from xpgrad.compiler.grouping import IN_STEP, Group, Grouping, Space, Work
from xpgrad.compiler.histories import Histories
from xpgrad.compiler.index import Index, flatten, variables
from xpgrad.compiler.kinds import SCATTERS, Kind
from xpgrad.compiler.loops import LoopBuilder, build_loop
from xpgrad.compiler.passes import prepare
from xpgrad.compiler.program import (
    Buffer,
    Call,
    Launch,
    Library,
    Program,
    Repeat,
    Role,
    Routine,
    Step,
    Tensor,
)
from xpgrad.compiler.schedule import schedule
from xpgrad.compiler.target import Target
from xpgrad.core import dtypes
from xpgrad.core.multiple import Multiple, Spec
from xpgrad.core.values import Concrete
from xpgrad.graph import Graph, Node
from xpgrad.graph.task import Task, is_scalar

_LOOPS = (Kind.VIEW, Kind.POINTWISE, Kind.REDUCTION, Kind.TILES)


def _buffer(role: Role, like: Node | Buffer | Spec, place: int = 0) -> Buffer:
    return Buffer(role, like.shape, like.dtype, place)


@dataclass
class _Context:
    """What a graph shares with the bodies of its scans."""

    target: Target
    opaque: Collection[str]
    constants: dict[Concrete, Buffer] = field(default_factory=dict)


class _Lowering:
    """The steps of a graph whose outputs go to `homes`, then to the `cells`, then to `status`."""

    def __init__(
        self,
        context: _Context,
        graph: Graph,
        inputs: Sequence[Buffer],
        homes: Sequence[Buffer],
        cells: Sequence[Buffer] = (),
        status: Sequence[Buffer] = (),
        depth: int = 0,
    ) -> None:
        self._context, self._target, self._depth = context, context.target, depth
        self._buffers = dict(zip(graph.inputs, inputs))
        self._homes, self._cells = [*homes, *status], cells
        returned, self._written = (
            graph.outputs[: len(homes)],
            graph.outputs[len(homes) :][: len(cells)],
        )
        self._fusion = fusion = Fusion(graph, self._target, context.opaque, returned, self._written)
        self._fixed_copies: dict[Buffer, Buffer] = {}
        self._results: dict[Node, list[Buffer]] = {}
        self._histories: dict[Node, Histories] = {}
        self._items: dict[Node, dict[int, Node]] = defaultdict(dict)
        self._steps: list[Launch | Library | Call | Repeat] = []

        grouping = Grouping(fusion)
        for node in graph.nodes:
            if node in fusion.stored:
                grouping.add(node)
            if fusion.kinds[node] is Kind.ITEM:
                self._items[node.args[0]][node.params["index"]] = node
        #: The position in `_homes` of each node that is computed right there.
        self._at_home: dict[Node, int] = {}
        for n, node in enumerate(returned + graph.outputs[len(homes) + len(cells) :]):
            if n < len(homes) and node not in self._at_home and self._can_go(node, homes[n]):
                self._at_home[node] = n
            elif node.size:
                grouping.copy(node, n)
        self.groups = grouping.groups()
        self._wanted = {*self._at_home, *grouping.reads((x, None) for x in self._written)[0]}
        for group in self.groups:
            self._wanted.update(group.reads.keys() - group.members)

    def _can_go(self, node: Node, home: Buffer) -> bool:
        """Whether the step that computes `node` can write to `home`."""
        kind = self._fusion.kinds[node]
        if kind is Kind.ITEM:
            return self._fusion.kinds[node.args[0]] is Kind.LIBRARY and self._is_in_reach(home)
        return kind in (*_LOOPS, Kind.CONCAT, Kind.SCATTER)

    def _is_in_reach(self, buffer: Buffer) -> bool:
        """Whether a library can use it."""
        return not self._target.fixed_libraries or (buffer.is_fixed and buffer.is_aligned)

    def can_overwrite(self, position: int, old: Node) -> bool:
        """Whether an output can take the place of an input, which only its own loop reads."""
        readers = [group for group in self.groups if old in group.reads]
        if len(readers) != 1 or not readers[0].space or not readers[0].space.is_flat:
            return False
        writes = any(
            self._at_home.get(x.value) == position if x.owner is None else x.owner == position
            for x in readers[0].works
        )
        return writes and readers[0].reads[old] == {IN_STEP}

    def overwrite(self, position: int, old: Node) -> None:
        self._homes[position] = self._buffers[old]

    def steps(self) -> list[Step]:
        for group in self.groups:
            if group.step is None:
                self._add_loop(group)
            else:
                self._add_step(group.step)
        commits = [
            self._commit([(self._cells[n], self._written[n]) for n in positions])
            for positions in self._fusion.commits
            if self._written[positions[0]].size
        ]
        return schedule(self._steps, commits)

    def _stored(self, node: Node) -> Buffer:
        if node not in self._buffers:
            constants = self._context.constants
            if node in self._at_home:
                self._buffers[node] = self._homes[self._at_home[node]]
            elif node.op is None:
                assert node.known is not None
                constant = _buffer(Role.CONSTANT, node, len(constants))
                self._buffers[node] = constants.setdefault(node.known, constant)
            else:
                self._buffers[node] = _buffer(Role.TEMPORARY, node)
        return self._buffers[node]

    def _source(self, node: Node, position: Index) -> Buffer | None:
        is_number = node.op is None and node.known is not None and node.size == 1
        return self._stored(node) if node in self._fusion.stored and not is_number else None

    def _add_loop(self, group: Group) -> None:
        def fill(loop: LoopBuilder) -> None:
            loop.source = self._source
            for work in group.works:
                node, point = work.value, loop.point(work.value.shape)
                if work.owner is not None:
                    buffer, shift = self._destination(work)
                    moved = tuple(index + n for index, n in zip(point, shift))
                    loop.store(buffer, moved, loop.element(node, point))
                    continue
                value = loop.member(node, self._fusion.kinds[node] is Kind.REDUCTION)
                if node in self._wanted:
                    loop.store(self._stored(node), point, value)

        assert group.space is not None
        if group.space.whole:
            shapes = [work.value.shape for work in group.works]
            self._steps.append(build_loop(self._target, group.space, shapes, fill))

    def _destination(self, work: Work) -> tuple[Buffer, list[int]]:
        """The buffer that a copy goes to, and how far from its corner."""
        owner, shift = work.owner, [0] * work.value.ndim
        if isinstance(owner, int):
            return self._homes[owner], shift
        assert owner is not None
        if self._fusion.kinds[owner] is Kind.REPEAT:
            return self._history(owner).firsts[work.position], shift
        if self._fusion.kinds[owner] is Kind.CONCAT:
            axis = owner.params["axis"]
            shift[axis] = sum(part.shape[axis] for part in owner.args[: work.position])
        return self._stored(owner), shift

    def _fixed(self, node: Node) -> Buffer:
        """A copy in the arena of what a stored node holds before any cell is written."""
        buffer = self._stored(node)
        if buffer not in self._fixed_copies:
            self._fixed_copies[buffer] = copy = _buffer(Role.TEMPORARY, buffer)

            def fill(loop: LoopBuilder) -> None:
                point = loop.point(copy.shape)
                loop.store(copy, point, loop.load(buffer, flatten(point, copy.shape)))

            if node.size:
                self._steps.append(build_loop(self._target, Space(node.size), [copy.shape], fill))
        return self._fixed_copies[buffer]

    def _operand(self, node: Node) -> Buffer:
        return self._stored(node) if self._stored(node).is_fixed else self._fixed(node)

    def _add_step(self, node: Node) -> None:
        kind = self._fusion.kinds[node]
        if kind is Kind.SCATTER:
            return self._add_scatter(node)
        if kind is Kind.REPEAT:
            return self._add_repeat(node)
        if isinstance(node.op, Multiple):
            items, specs = self._items[node], node.op.specs(*node.args, **node.params)
            outs = [
                self._stored(items[n]) if n in items else _buffer(Role.TEMPORARY, Spec(*spec))
                for n, spec in enumerate(specs)
            ]
        else:
            outs = [self._stored(node)]
        if kind is Kind.LIBRARY:
            return self._add_library(node, outs)
        return self._steps.append(Call(node, list(map(self._operand, node.args)), outs))

    def _add_library(self, node: Node, outs: list[Buffer]) -> None:
        bases, operands = zip(*self._fusion.operands[node])
        orders = node.params["layouts"].results
        results = [logical(_dense(out), order) for out, order in zip(outs, orders)]
        for n, item in self._items[node].items():
            if item in self._fusion.parts:
                concat, results[n] = self._fusion.parts[item]
                outs[n] = self._stored(concat)
        routine = Routine(node.params["name"], node.params["options"], operands, tuple(results))
        reads = [
            self._stored(x) if self._is_in_reach(self._stored(x)) else self._fixed(x) for x in bases
        ]
        self._steps.append(
            Library(routine, reads, [*outs, Buffer(Role.TEMPORARY, (0,), dtypes.uint8)])
        )

    def _add_scatter(self, node: Node) -> None:
        _, positions, rows = node.args

        def fill(loop: LoopBuilder) -> None:
            loop.source, point = self._source, loop.point(rows.shape)
            place = (loop.row(positions, point[0], node.shape[0]), *point[1:])
            loop.store(self._stored(node), place, loop.element(rows, point), SCATTERS[node.name])

        self._steps.append(build_loop(self._target, Space(rows.size), [rows.shape], fill))

    def _history(self, node: Node) -> Histories:
        if node not in self._histories:
            self._histories[node] = Histories(
                node.params["body"], node.params["steps"], self._depth
            )
        return self._histories[node]

    def _add_repeat(self, node: Node) -> None:
        history, steps = self._history(node), node.params["steps"]
        _, xs, constants = steps.split(node.args)
        reads = [self._operand(unreshaped(x)) for x in (*xs, *constants)]
        slices = map(history.slices, reads, steps.split(history.body.inputs)[1])
        inputs = [*history.inputs, *slices, *reads[len(xs) :]]
        body = _Lowering(self._context, history.body, inputs, history.homes, depth=self._depth + 1)
        for position, old in history.replaceable():
            if body.can_overwrite(position, old):
                history.stay_put(old)
                body.overwrite(position, old)
        self._buffers |= {x: history.results[n] for n, x in self._items[node].items()}
        wholes = history.wholes
        self._steps.append(Repeat(body.steps(), steps.length, [*reads, *wholes], wholes))

    def _commit(self, writes: list[tuple[Buffer, Node]]) -> Launch:
        """The loop that updates some cells in place."""
        own, changing, shape = {cell for cell, _ in writes}, set(self._cells), writes[0][1].shape

        def fill(loop: LoopBuilder) -> None:
            point = loop.point(shape)

            def source(node: Node, position: Index) -> Buffer | None:
                # The only old value that is surely still there is the one about to be replaced.
                buffer = self._source(node, position)
                is_next = buffer in own and position == flatten(point, shape)
                return self._fixed(node) if buffer in changing and not is_next else buffer

            loop.source = source
            for cell, node in writes:
                loop.store(cell, point, loop.element(node, point))

        return build_loop(self._target, Space(writes[0][1].size), [shape], fill)


def _dense(buffer: Buffer) -> Tensor:
    position = flatten(variables(buffer.shape), buffer.shape)
    return Tensor(buffer.shape, buffer.dtype, tuple(map(position.step, range(len(buffer.shape)))))


def lower(task: Task, target: Target) -> Program:
    """The program that runs `task`."""
    context = _Context(target, frozenset(task.device.backend.overrides))
    graph, checks = prepare(task, target, context.opaque)
    given, returned = len(graph.inputs) - task.cells, len(task.graph.outputs) - len(task.writes)
    arguments = [
        _buffer(Role.SCALAR if is_scalar(x) else Role.ARGUMENT, x, slot)
        for slot, x in enumerate(graph.inputs[:given])
    ]
    cells = [_buffer(Role.CELL, x, place) for place, x in enumerate(graph.inputs[given:])]
    results = [_buffer(Role.RESULT, x, n) for n, x in enumerate(graph.outputs[:returned], given)]
    reported = enumerate(graph.outputs[len(task.graph.outputs) :], given + returned)
    status = [_buffer(Role.STATUS, x, slot) for slot, x in reported]
    written = [cells[cell] for cell in task.writes]
    steps = _Lowering(context, graph, arguments + cells, results, written, status).steps()
    return Program(steps, arguments, results, status, checks, list(context.constants))
