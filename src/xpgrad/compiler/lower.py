"""From a task to a program: the steps that fill the buffers of the stored nodes."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from xpgrad.compiler.fusion.grouping import IN_STEP, Group, Grouping, Space, Work
from xpgrad.compiler.fusion.kinds import SCATTERS, Kind
from xpgrad.compiler.fusion.materialization import Fusion
from xpgrad.compiler.fusion.placement import dense
from xpgrad.compiler.fusion.views import unreshaped
from xpgrad.compiler.kernel.buffers import Buffer, Role
from xpgrad.compiler.kernel.ir import Launch
from xpgrad.compiler.pipeline import prepare
from xpgrad.compiler.program.builder import LoopBuilder, build_loop
from xpgrad.compiler.program.carry_buffers import CarryBuffers
from xpgrad.compiler.program.commits import commit, sharing_work
from xpgrad.compiler.program.ir import HostFallback, LibraryCall, Program, Repeat, Routine, Step
from xpgrad.compiler.program.schedule import schedule
from xpgrad.compiler.program.storage import Storage, buffer_like, is_in_reach
from xpgrad.compiler.target import Target
from xpgrad.core import dtypes
from xpgrad.core.tuples import MultiPrimitive
from xpgrad.core.values import Concrete
from xpgrad.graph import Graph, Node
from xpgrad.graph.task import Task, is_scalar


@dataclass(frozen=True)
class _Context:
    """What a graph hands down to the bodies of its scans."""

    target: Target
    overrides: Collection[str]
    constants: dict[Concrete, Buffer] = field(default_factory=dict)
    #: How many scans enclose it.
    depth: int = 0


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
    ) -> None:
        self._context, self._target, self._homes = context, context.target, [*homes, *status]
        first, end = len(homes), len(homes) + len(cells)
        kept, written = graph.outputs[:first], graph.outputs[first:end]
        reported = graph.outputs[end:]
        self._commits = [{cells[n]: written[n] for n in each} for each in sharing_work(written)]
        together = [*(each.values() for each in self._commits), *([x] for x in reported)]
        self._fusion = fusion = Fusion(graph, self._target, context.overrides, kept, together)
        self._steps: list[Launch | LibraryCall | HostFallback | Repeat] = []
        self._storage = Storage(self._target, fusion.stored, context.constants, self._steps.append)
        self._storage.buffers.update(zip(graph.inputs, inputs))
        self._histories: dict[Node, CarryBuffers] = {}
        self._items: dict[Node, dict[int, Node]] = defaultdict(dict)
        #: The position in `_homes` of each node that is computed right there.
        self._at_home: dict[Node, int] = {}

        grouping = Grouping(fusion)
        for node in graph.nodes:
            if node in fusion.stored:
                grouping.add(node)
            if fusion.kinds[node] is Kind.TUPLE_ITEM:
                self._items[node.args[0]][node.params["index"]] = node
        for n, node in enumerate(kept + reported):
            if n < len(homes) and node not in self._at_home and self._can_go(node, homes[n]):
                self._at_home[node] = n
            elif node.size:
                grouping.copy(node, n)
        self._groups = grouping.groups()
        #: The nodes that are needed outside the loop that computes them.
        self._wanted = {*self._at_home, *grouping.reads((x, None) for x in written)[0]}
        for group in self._groups:
            self._wanted.update(group.reads.keys() - group.members)

    def _can_go(self, node: Node, home: Buffer) -> bool:
        """Whether the step that computes `node` can write to `home`."""
        kinds = self._fusion.kinds
        if kinds[node] is Kind.TUPLE_ITEM:
            return kinds[node.args[0]] is Kind.LIBRARY and is_in_reach(home, self._target)
        return kinds[node] not in (Kind.GIVEN, Kind.HOST_FALLBACK)

    def overwrites(self, position: int, old: Node) -> bool:
        """Has an output take the place of an input, if only its own loop reads that, in step."""
        readers = [group for group in self._groups if old in group.reads]
        if len(readers) != 1 or readers[0].reads[old] != {IN_STEP}:
            return False
        space, works = readers[0].space, readers[0].works
        homes = [self._at_home.get(x.value) if x.owner is None else x.owner for x in works]
        if space is None or not space.is_flat or position not in homes:
            return False
        self._homes[position] = self._storage.of(old)
        return True

    def steps(self) -> list[Step]:
        self._storage.buffers.update((x, self._homes[n]) for x, n in self._at_home.items())
        for group in self._groups:
            if group.step is None:
                self._add_loop(group)
            else:
                self._add_step(group.step)
        changing = {cell for writes in self._commits for cell in writes}
        commits = [
            commit(self._target, self._storage, writes, changing)
            for writes in self._commits
            if all(cell.size for cell in writes)
        ]
        return schedule(self._steps, commits)

    def _add_loop(self, group: Group) -> None:
        def fill(loop: LoopBuilder) -> None:
            loop.source = self._storage.source
            for work in group.works:
                node, point = work.value, loop.point(work.value.shape)
                if work.owner is not None:
                    buffer, shift = self._destination(work)
                    moved = tuple(index + n for index, n in zip(point, shift))
                    loop.store(buffer, moved, loop.element(node, point))
                    continue
                value = loop.member(node, self._fusion.kinds[node] is Kind.REDUCTION)
                if node in self._wanted:
                    loop.store(self._storage.of(node), point, value)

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
        return self._storage.of(owner), shift

    def _add_step(self, node: Node) -> None:
        match self._fusion.kinds[node]:
            case Kind.SCATTER:
                self._steps.append(self._scatter(node))
            case Kind.REPEAT:
                self._steps.append(self._repeat(node))
            case Kind.LIBRARY:
                self._steps.append(self._library(node))
            case _:
                operands = list(map(self._storage.fixed, node.args))
                self._steps.append(HostFallback(node, operands, self._results(node)))

    def _results(self, node: Node) -> list[Buffer]:
        """A buffer for each result of a call, even for one that nothing uses."""
        if not isinstance(node.op, MultiPrimitive):
            return [self._storage.of(node)]
        items, specs = self._items[node], node.op.abstract_results(*node.args, **node.params)
        return [
            self._storage.of(items[n]) if n in items else Buffer(Role.TEMPORARY, *spec)
            for n, spec in enumerate(specs)
        ]

    def _library(self, node: Node) -> LibraryCall:
        outs, orders = self._results(node), node.params["layouts"].results
        results = [dense(out.shape, out.dtype, order) for out, order in zip(outs, orders)]
        for n, item in self._items[node].items():
            if part := self._fusion.parts.get(item):
                outs[n], results[n] = self._storage.of(part.base), part.tensor
        bases, operands = zip(*self._fusion.operands[node])
        routine = Routine(node.params["name"], node.params["options"], operands, tuple(results))
        workspace = Buffer(Role.TEMPORARY, (0,), dtypes.uint8)
        return LibraryCall(routine, list(map(self._storage.for_library, bases)), [*outs, workspace])

    def _scatter(self, node: Node) -> Launch:
        _, positions, rows = node.args
        buffer, combine = self._storage.of(node), SCATTERS[node.name]

        def fill(loop: LoopBuilder) -> None:
            loop.source, point = self._storage.source, loop.point(rows.shape)
            place = (loop.row(positions, point[0], node.shape[0]), *point[1:])
            loop.store(buffer, place, loop.element(rows, point), combine)

        return build_loop(self._target, Space(rows.size), [rows.shape], fill)

    def _history(self, node: Node) -> CarryBuffers:
        if node not in self._histories:
            body, steps = node.params["body"], node.params["steps"]
            self._histories[node] = CarryBuffers(body, steps, self._context.depth)
        return self._histories[node]

    def _repeat(self, node: Node) -> Repeat:
        history, steps = self._history(node), node.params["steps"]
        _, xs, constants = steps.split(node.args)
        reads = [self._storage.fixed(unreshaped(x)) for x in (*xs, *constants)]
        slices = map(history.slices, reads, steps.split(history.body.inputs)[1])
        inputs = [*history.inputs, *slices, *reads[len(xs) :]]
        inner = replace(self._context, depth=self._context.depth + 1)
        body = _Lowering(inner, history.body, inputs, history.homes)
        for position, old in history.replaceable():
            if body.overwrites(position, old):
                history.stay_put(old)
        self._storage.buffers.update((x, history.results[n]) for n, x in self._items[node].items())
        return Repeat(body.steps(), steps.length, [*reads, *history.wholes], history.wholes)


def lower(task: Task, target: Target) -> Program:
    """The program that runs `task`."""
    context = _Context(target, frozenset(task.device.backend.overrides))
    graph, checks = prepare(task, target, context.overrides)
    given, returned = len(graph.inputs) - task.cells, len(task.graph.outputs) - len(task.writes)
    slots = itertools.count()

    def in_table(role: Role, x: Node) -> Buffer:
        return buffer_like(role, x, next(slots))

    arguments = [
        in_table(Role.SCALAR if is_scalar(x) else Role.ARGUMENT, x) for x in graph.inputs[:given]
    ]
    results = [in_table(Role.RESULT, x) for x in graph.outputs[:returned]]
    status = [in_table(Role.STATUS, x) for x in graph.outputs[len(task.graph.outputs) :]]
    cells = [buffer_like(Role.CELL, x, place) for place, x in enumerate(graph.inputs[given:])]
    written = [cells[cell] for cell in task.writes]
    steps = _Lowering(context, graph, arguments + cells, results, written, status).steps()
    return Program(steps, arguments, results, status, checks, list(context.constants))
