"""The stages that turn a graph into a program, in their order. They follow `pipeline`'s passes.

Memory is planned last, by `runtime`, once the backend has sized its libraries' workspaces.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.fusion.grouping import group_loops
from xpgrad.compiler.fusion.materialization import Materialization
from xpgrad.compiler.kernel.buffers import Buffer, Role
from xpgrad.compiler.pipeline import run_passes
from xpgrad.compiler.program.carry_buffers import CarryBuffers
from xpgrad.compiler.program.ir import Program, Step
from xpgrad.compiler.program.schedule import schedule
from xpgrad.compiler.program.steps import Body, build_steps
from xpgrad.compiler.program.storage import Outputs, Storage, buffer_like
from xpgrad.compiler.stages import after_stage
from xpgrad.compiler.target import Target
from xpgrad.core.collector import uncollected
from xpgrad.graph import Graph, Node
from xpgrad.graph.task import Task, is_scalar


def lower(task: Task, target: Target) -> Program:
    """The program that runs `task`."""
    # Lowering makes many objects and few cycles. Looking for those would take a third of its time.
    return uncollected(_lower, task, target)


def _lower(task: Task, target: Target) -> Program:
    given = len(task.graph.inputs) - task.cells
    returned = len(task.graph.outputs) - len(task.writes)
    overrides, written = frozenset(task.device.backend.overrides), [given + n for n in task.writes]
    context = CompileContext(target, task.device, overrides, written)
    graph, slots = run_passes(task.graph, context), itertools.count()

    def in_table(role: Role, x: Node) -> Buffer:
        return buffer_like(role, x, next(slots))

    arguments = [
        in_table(Role.SCALAR if is_scalar(x) else Role.ARGUMENT, x) for x in graph.inputs[:given]
    ]
    results = [in_table(Role.RESULT, x) for x in graph.outputs[:returned]]
    status = [in_table(Role.STATUS, x) for x in graph.outputs[len(task.graph.outputs) :]]
    cells = [buffer_like(Role.CELL, x, place) for place, x in enumerate(graph.inputs[given:])]
    outputs = Outputs(context, graph, results, [cells[n] for n in task.writes], status)
    steps = _lower_graph(context, graph, arguments + cells, outputs)
    program = Program(steps, arguments, results, status, context.checks, list(context.constants))
    after_stage("schedule", program)
    return program


def _lower_graph(
    context: CompileContext,
    graph: Graph,
    inputs: Sequence[Buffer],
    outputs: Outputs,
    carries: CarryBuffers | None = None,
) -> list[Step]:
    """The steps of a task's graph, or of a body. A loop's comes with its `carries`."""
    chosen = Materialization(
        graph, context, outputs.returned, outputs.fused, [x for x, _ in outputs.updates]
    )
    after_stage("materialize", chosen, depth=context.depth)

    groups = group_loops(chosen, outputs.copied)
    after_stage("group_loops", chosen, groups, depth=context.depth)

    storage = Storage(chosen, groups, inputs, outputs, carries)
    after_stage("assign_buffers", storage, depth=context.depth)

    steps = build_steps(groups, storage, outputs, partial(_lower_body, context))
    after_stage("build_steps", steps, depth=context.depth)

    return schedule(steps)


def _lower_body(context: CompileContext, body: Body) -> list[Step]:
    repeats = context.repeats + (body.carries is not None)
    context = replace(context, depth=context.depth + 1, repeats=repeats)
    outputs = Outputs(context, body.graph, body.results, list(body.cells), olds=body.cells)
    return _lower_graph(context, body.graph, body.inputs, outputs, body.carries)
