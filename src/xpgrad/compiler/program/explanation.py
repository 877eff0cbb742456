"""What `explain` tells the user about a program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from xpgrad.compiler.kernel.ir import Kernel, Loop
from xpgrad.compiler.program.ir import (
    HostCall,
    LibraryCall,
    ProcedureCall,
    Program,
    Repeat,
    Step,
    Switch,
    leaves,
)
from xpgrad.graph import Node
from xpgrad.graph.graph import UNBOUNDED
from xpgrad.graph.printer import format_type

#: How the names of the operations begin that `explain` leaves out.
_PLUMBING = ("constant", "variable", "load", "accumulator", "cast", "bitcast", "affine", "index_")
_REASONS = {
    "callback": "it is a callback",
    "effect": "it prints, or is a callback",
    "exchange": "it waits for other processes",
    "overridden": "it is overridden",
}


def explain(program: Program, arena_bytes: int) -> str:
    counts = Counter(map(type, leaves(program.steps)))
    summary = (
        f"{counts[Kernel] + counts[ProcedureCall]} kernels, {counts[LibraryCall]} library calls, "
        f"{len(program.checks)} checks, {arena_bytes:,} bytes planned"
    )
    summary += f", {counts[HostCall]} host calls" * bool(counts[HostCall])
    return "\n".join([summary, *_listed(program.steps)])


def _indented(heading: str, steps: Sequence[Step]) -> list[str]:
    return [heading, *(f"  {line}" for line in _listed(steps))]


def _listed(steps: Sequence[Step]) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Kernel):
            yield from [f"kernel {step.name}", *(f"  {_described(x.loop)}" for x in step.launches)]
        elif isinstance(step, ProcedureCall):
            yield f"kernel {step.procedure.name}"
            yield f"  {step.procedure.lanes} lanes, {len(step.procedure.values)} instructions"
        elif isinstance(step, Repeat):
            yield from _indented(
                "while" if step.length == UNBOUNDED else f"{step.length} times", step.steps
            )
        elif isinstance(step, Switch):
            for number, branch in enumerate(step.branches):
                yield from _indented(f"branch {number}", branch)
        elif isinstance(step, LibraryCall):
            shapes = ", ".join(format_type(x.shape, x.dtype) for x in step.routine.operands)
            yield f"library call: {step.routine.name} of {shapes}"
        else:
            yield _host_call(step.node)


def _host_call(node: Node) -> str:
    name = node.params["op"].name if node.name == "overridden" else node.name
    types = ", ".join(format_type(x.shape, x.dtype) for x in node.args)
    reason = _REASONS.get(node.name, f"this device has no kernel of it for {types}")
    return f"host call: {name}, since {reason} ({node.line})"


def _described(loop: Loop) -> str:
    body = [x.op for phase in loop.phases for x in phase.body if not x.op.startswith(_PLUMBING)]
    reductions = " ".join(x.combine for phase in loop.phases for x in phase.reduces)
    over = (
        f", {'matmul' if loop.tiled else reductions} over {list(loop.reduced)}"
        if reductions
        else ""
    )
    arrays = f"reads {len(loop.read)}, writes {len(loop.written)}"
    return f"loop {list(loop.shape)}{over}, {arrays}: {' '.join(dict.fromkeys(body)) or 'copy'}"
