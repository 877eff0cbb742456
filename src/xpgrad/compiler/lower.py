"""From a task to a program: the steps that fill the buffers of the stored nodes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from xpgrad.compiler.fusion.grouping import group_loops
from xpgrad.compiler.fusion.materialization import Materialization
from xpgrad.compiler.kernel.buffers import Buffer, Role
from xpgrad.compiler.pipeline import prepare
from xpgrad.compiler.program.carry_buffers import CarryBuffers
from xpgrad.compiler.program.context import Context
from xpgrad.compiler.program.ir import Program, Step
from xpgrad.compiler.program.outputs import Outputs
from xpgrad.compiler.program.schedule import schedule
from xpgrad.compiler.program.steps import build_steps
from xpgrad.compiler.program.storage import Storage, buffer_like
from xpgrad.compiler.target import Target
from xpgrad.graph import Graph, Node
from xpgrad.graph.task import Task, is_scalar


def lower(task: Task, target: Target) -> Program:
    """The program that runs `task`."""
    context = Context(target, frozenset(task.device.backend.overrides))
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
    outputs = Outputs(context, graph, results, written, status)
    steps = _lower_graph(context, graph, arguments + cells, outputs)
    return Program(steps, arguments, results, status, checks, list(context.constants))


def _lower_graph(
    context: Context,
    graph: Graph,
    inputs: Sequence[Buffer],
    outputs: Outputs,
    carries: CarryBuffers | None = None,
) -> list[Step]:
    def lower_body(scan: CarryBuffers, inputs: Sequence[Buffer]) -> list[Step]:
        inner = replace(context, depth=context.depth + 1)
        return _lower_graph(
            inner, scan.body, inputs, Outputs(inner, scan.body, scan.destinations), scan
        )

    materialization = Materialization(
        graph, context.target, context.overrides, outputs.returned, outputs.fused
    )
    groups = group_loops(materialization, outputs.copied)
    storage = Storage(context, materialization, groups, inputs, outputs, carries)
    steps = build_steps(context, materialization, groups, storage, outputs, lower_body)
    return schedule(steps)
