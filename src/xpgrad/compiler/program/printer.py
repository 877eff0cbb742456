"""A program as text.

    program:
      arg0: float32[4, 30]
      tmp0: float32[4]
      result0: float32[4]
      kernel fused_exp_sum:
        tmp0 = fused_exp_sum[4 over 30] arg0
      ...

A slice of a buffer is shown as the buffer plus an offset in bytes, in which `n0` counts the
iterations of the outermost repeat. A library's tensor shows `size:stride` for each axis.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from xpgrad.compiler.fusion.printer import format_nodes
from xpgrad.compiler.kernel.buffers import Buffer, Role
from xpgrad.compiler.kernel.ir import Kernel
from xpgrad.compiler.kernel.printer import format_loop
from xpgrad.compiler.kernel.tensors import Tensor
from xpgrad.compiler.procedure.printer import format_procedure
from xpgrad.compiler.program.ir import (
    LibraryCall,
    ProcedureCall,
    Program,
    Repeat,
    Step,
    Switch,
    Unscheduled,
    leaves,
)
from xpgrad.compiler.program.storage import Storage
from xpgrad.graph import Node
from xpgrad.graph.graph import UNBOUNDED
from xpgrad.graph.printer import format_type

_PREFIXES = {Role.ARGUMENT: "arg", Role.CONSTANT: "const", Role.TEMPORARY: "tmp"}


def format_storage(storage: Storage) -> str:
    """The nodes that get a buffer, by its role."""
    roles: dict[str, list[Node]] = defaultdict(list)
    for node in storage.graph.nodes:
        if node in storage.buffers:
            roles[storage.buffers[node].role.name.lower()].append(node)
        elif node in storage.escaping:
            roles["constant" if node.op is None else "temporary"].append(node)
    return format_nodes(storage.graph, roles)


def format_loops(unscheduled: Unscheduled) -> str:
    """Each distinct loop and procedure, as kernel IR."""
    loops = map(format_loop, dict.fromkeys(x.loop for x in unscheduled.launches))
    return "\n\n".join([*loops, *map(format_procedure, dict.fromkeys(unscheduled.procedures))])


def buffer_names(program: Program) -> dict[Buffer, str]:
    """What the text calls each buffer that owns its memory."""
    steps = (*leaves(program.steps), *program.steps)
    used = (x.root for step in steps for x in (*step.reads, *step.writes))
    names, counts = {}, Counter[Role]()
    for x in dict.fromkeys([*program.arguments, *program.results, *program.status, *used]):
        number = x.place if x.role in (Role.SCALAR, Role.ARGUMENT, Role.CELL) else counts[x.role]
        names[x] = f"{_PREFIXES.get(x.role, x.role.name.lower())}{number}"
        counts[x.role] += 1
    return dict(sorted(names.items(), key=lambda item: item[0].role.value))


def format_program(program: Program) -> str:
    names = buffer_names(program)
    declarations = (f"{name}: {format_type(x.shape, x.dtype)}" for x, name in names.items())
    return "\n  ".join(["program:", *declarations, *_steps(program.steps, names, 0)])


def format_arena(program: Program) -> str:
    """The bytes that each temporary has been given."""
    names = buffer_names(program)
    placed = (x for x in names if x.role is Role.TEMPORARY and x.size)
    return "\n".join(f"{names[x]}: {x.place}..{x.place + x.nbytes}" for x in placed) or "empty"


def _buffer(buffer: Buffer, names: dict[Buffer, str]) -> str:
    if buffer.slice is None:
        return names[buffer]
    whole, offset, stride, depth, period, start = buffer.slice
    count = f"(n{depth}{start:+})" if start else f"n{depth}"
    count = f"({count}%{period})" if period else count
    return (
        _buffer(whole, names) + f"{offset:+}" * bool(offset) + f"{stride:+}*{count}" * bool(stride)
    )


def _view(name: str, tensor: Tensor) -> str:
    strides = ",".join(f"{size}:{step}" for size, step in zip(tensor.shape, tensor.strides))
    return f"{name}[{strides}{f' at {tensor.offset}' * bool(tensor.offset)}]"


def _steps(steps: Sequence[Step], names: dict[Buffer, str], depth: int) -> Iterator[str]:
    def named(buffers: Iterable[Buffer]) -> list[str]:
        return [_buffer(x, names) for x in buffers]

    for step in steps:
        if isinstance(step, Kernel):
            yield f"kernel {step.name}:"
            for launch in step.launches:
                shape, reduced = (
                    "x".join(map(str, x)) for x in (launch.loop.shape, launch.loop.reduced)
                )
                space = (shape or "1") + f" over {reduced}" * bool(reduced)
                call = f"{launch.loop.name}[{space}]"
                yield " ".join([" ", *named(launch.writes), "=", call, *named(launch.reads)])
        elif isinstance(step, Repeat):
            count = f" n{depth} < {step.length}" * (step.length != UNBOUNDED)
            yield f"repeat{count}" + (f" while {_buffer(step.flag, names)}:" if step.flag else ":")
            yield from (f"  {line}" for line in _steps(step.steps, names, depth + 1))
        elif isinstance(step, Switch):
            for number, branch in enumerate(step.branches):
                yield f"if {_buffer(step.reads[0], names)} == {number}:"
                yield from (f"  {line}" for line in _steps(branch, names, depth))
        elif isinstance(step, ProcedureCall):
            call = f"= procedure {step.procedure.name}[{step.procedure.lanes}]"
            yield " ".join([*named(step.writes), call, *named(step.reads)])
        elif isinstance(step, LibraryCall):
            name, _, operands, results = step.routine
            reads, writes = map(_view, named(step.reads), operands), named(step.writes)
            words = ["= library", name, *reads, "using", writes[-1]]
            yield " ".join([*map(_view, writes, results), *words])
        else:
            yield " ".join([*named(step.writes), "= host", step.node.name, *named(step.reads)])
