"""Turning each group into a step: a loop, a call of some kind, a repeat or a switch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from xpgrad.compiler.fusion.grouping import Group, Space, Work
from xpgrad.compiler.fusion.kinds import SCATTERS, Kind
from xpgrad.compiler.fusion.placement import whole_buffer
from xpgrad.compiler.fusion.views import unreshaped
from xpgrad.compiler.kernel.buffers import Buffer, Role
from xpgrad.compiler.kernel.index import flatten
from xpgrad.compiler.kernel.ir import Launch
from xpgrad.compiler.primitives import set_rows
from xpgrad.compiler.program.builder import LoopBuilder, build_loop
from xpgrad.compiler.program.carry_buffers import CarryBuffers
from xpgrad.compiler.program.commits import commit
from xpgrad.compiler.program.ir import (
    HostCall,
    LibraryCall,
    ProcedureCall,
    Repeat,
    Routine,
    Step,
    Switch,
    Unscheduled,
)
from xpgrad.compiler.program.storage import Outputs, Storage, buffer_like
from xpgrad.core import dtypes
from xpgrad.core.tuples import MultiPrimitive
from xpgrad.graph import Graph, Node


class Body(NamedTuple):
    """The graph of a loop or a branch. Its outputs go to `results`, and then to `cells`."""

    graph: Graph
    inputs: Sequence[Buffer]
    results: Sequence[Buffer]
    #: The buffers that it updates in place, each with the input that that holds.
    cells: Mapping[Buffer, Node]
    carries: CarryBuffers | None = None


LowerBody: TypeAlias = Callable[[Body], list[Step]]


def build_steps(
    groups: Sequence[Group], storage: Storage, outputs: Outputs, lower_body: LowerBody
) -> Unscheduled:
    builder = _StepBuilder(storage, lower_body)
    for group in groups:
        builder.add(group)
    changing = {cell for writes in outputs.commits for cell in writes}
    needed = (writes for writes in outputs.commits if all(cell.size for cell in writes))
    commits = [commit(storage, builder.copied, writes, changing) for writes in needed]
    return Unscheduled(builder.steps, commits, builder.overwritten)


class _StepBuilder:
    def __init__(self, storage: Storage, lower_body: LowerBody) -> None:
        self._storage, self._context, self._lower_body = storage, storage.context, lower_body
        self._materialization, self._kinds = storage.materialization, storage.materialization.kinds
        self._copies: dict[Buffer, Buffer] = {}
        self.steps: list[Launch | Step] = []
        self.overwritten: set[Buffer] = set()

    def add(self, group: Group) -> None:
        if (node := group.step) is None:
            assert group.space is not None
            if group.space.whole:
                self.steps.append(self._loop(group.space, group.works))
        elif self._kinds[node] is Kind.SCATTER:
            self.steps.append(self._scatter(node))
        elif self._kinds[node] is Kind.REPEAT:
            self.steps.append(self._repeat(node))
        elif self._kinds[node] is Kind.SWITCH:
            self.steps.append(self._switch(node))
        elif self._kinds[node] is Kind.PROCEDURE:
            reads = [self._storage.of(unreshaped(x)) for x in node.args]
            self.steps.append(ProcedureCall(node.params["procedure"], reads, self._results(node)))
        elif self._kinds[node] is Kind.LIBRARY:
            self.steps.append(self._library(node))
        else:
            operands = list(map(self._still, node.args))
            self.steps.append(HostCall(node, operands, self._results(node)))

    def _loop(self, space: Space, works: Sequence[Work]) -> Launch:
        def fill(loop: LoopBuilder) -> None:
            loop.source = self._storage.source
            for work in works:
                node, point = work.value, loop.point(work.value.shape)
                if work.owner is not None:
                    buffer, shift = self._destination(work)
                    moved = tuple(index + n for index, n in zip(point, shift))
                    loop.store(buffer, moved, loop.element(node, point))
                    continue
                value = loop.member(node, self._kinds[node] is Kind.REDUCTION)
                if node in self._storage.escaping:
                    loop.store(self._storage.of(node), point, value)

        return build_loop(self._context, space, [work.value.shape for work in works], fill)

    def _destination(self, work: Work) -> tuple[Buffer, list[int]]:
        """The buffer that a copy goes to, and the copy's offset along each axis."""
        owner, shift = work.owner, [0] * work.value.ndim
        if isinstance(owner, int):
            return self._storage.destinations[owner], shift
        assert owner is not None
        if self._kinds[owner] is Kind.REPEAT:
            return self._storage.scans[owner].firsts[work.position], shift
        if self._kinds[owner] is Kind.CONCAT:
            axis = owner.params["axis"]
            shift[axis] = sum(part.shape[axis] for part in owner.args[: work.position])
        return self._storage.of(owner), shift

    def _scatter(self, node: Node) -> Launch:
        _, positions, rows = node.args
        buffer, combine = self._storage.of(node), SCATTERS.get(node.name)
        axis = int(node.op is set_rows)

        def fill(loop: LoopBuilder) -> None:
            loop.source, point = self._storage.source, loop.point(rows.shape)
            row = loop.row(positions, point[axis], node.shape[axis])
            place = (*point[:axis], row, *point[axis + 1 :])
            loop.store(buffer, place, loop.element(rows, point), combine)
            loop.primitives[node.name] = None

        self.overwritten.add(buffer)
        return build_loop(self._context, Space(rows.size), [rows.shape], fill)

    def _repeat(self, node: Node) -> Repeat:
        carries, spec = self._storage.scans[node], node.params["spec"]
        _, xs, constants = spec.split(node.args)
        reads = [self._fixed(unreshaped(x)) for x in (*xs, *constants)]
        slices = map(carries.slices, reads, spec.split(carries.body.inputs)[1])
        inputs = [*carries.inputs, *slices, *reads[len(xs) :]]
        body = Body(carries.body, inputs, carries.destinations, carries.cells, carries)
        flag = carries.inputs[0] if spec.has_flag else None
        return Repeat(
            self._lower_body(body), spec.length, [*reads, *carries.wholes], carries.wholes, flag
        )

    def _switch(self, node: Node) -> Switch:
        index, *operands = map(unreshaped, node.args)
        reads, writes = [self._still(index), *map(self._storage.of, operands)], self._results(node)
        # For each result that is written over an operand, the position of that.
        over = {x.result.params["index"]: n for n, x in self._materialization.updates[node].items()}
        for result, operand in over.items():
            reads[operand] = writes[result]
        fresh = [n for n in range(len(writes)) if n not in over]

        def lowered(branch: Graph) -> list[Step]:
            graph = replace(branch, outputs=tuple(branch.outputs[n] for n in (*fresh, *over)))
            cells = {reads[n]: branch.inputs[n] for n in over.values()}
            return self._lower_body(Body(graph, reads, [writes[n] for n in fresh], cells))

        return Switch(list(map(lowered, node.params["branches"])), reads, writes)

    def _library(self, node: Node) -> LibraryCall:
        outs, orders = self._results(node), node.params["layouts"].results
        results = [whole_buffer(out.shape, out.dtype, order) for out, order in zip(outs, orders)]
        for n, item in self._storage.items(node).items():
            if part := self._materialization.concat_parts.get(item):
                outs[n], results[n] = self._storage.of(part.base), part.tensor
        bases, operands = zip(*self._materialization.operands[node])
        routine = Routine(node.params["name"], node.params["options"], operands, tuple(results))
        workspace = Buffer(Role.TEMPORARY, (0,), dtypes.uint8)
        return LibraryCall(routine, list(map(self._for_library, bases)), [*outs, workspace])

    def _results(self, node: Node) -> list[Buffer]:
        """A buffer for each result of a call, even for one that nothing uses."""
        if not isinstance(node.op, MultiPrimitive):
            return [self._storage.of(node)]
        items = self._storage.items(node)
        return [
            self._storage.of(items[n]) if n in items else Buffer(Role.TEMPORARY, *spec)
            for n, spec in enumerate(node.op.abstract_results(*node.args, **node.params))
        ]

    def _fixed(self, node: Node) -> Buffer:
        """A buffer that holds the node, at an address that is the same in every call."""
        buffer = self._storage.of(node)
        return buffer if buffer.is_fixed else self.copied(node)

    def _still(self, node: Node) -> Buffer:
        """A buffer that holds the node, at an address that is the same in every iteration too."""
        buffer = self._storage.of(node)
        return buffer if buffer.is_fixed and not buffer.moves else self.copied(node)

    def _for_library(self, node: Node) -> Buffer:
        buffer = self._storage.of(node)
        return buffer if buffer.suits_libraries else self.copied(node)

    def copied(self, node: Node) -> Buffer:
        """A temporary copy of the node's buffer, made before any cell is written."""
        buffer = self._storage.of(node)
        if buffer not in self._copies:
            self._copies[buffer] = copy = buffer_like(Role.TEMPORARY, buffer)

            def fill(loop: LoopBuilder) -> None:
                point = loop.point(copy.shape)
                loop.store(copy, point, loop.load(buffer, flatten(point, copy.shape)))

            if copy.size:
                self.steps.append(build_loop(self._context, Space(copy.size), [copy.shape], fill))
        return self._copies[buffer]
