"""Checks the invariants of a program, on which the runtimes rely."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from xpgrad.compiler.kernel.buffers import ALIGNMENT, Buffer, Role
from xpgrad.compiler.kernel.ir import Kernel
from xpgrad.compiler.kernel.verifier import verify_launch, verify_loop
from xpgrad.compiler.procedure.verifier import verify_procedure
from xpgrad.compiler.program.ir import (
    HostCall,
    LibraryCall,
    Program,
    Repeat,
    Step,
    Switch,
    Unscheduled,
    blocks_of,
    leaves,
)
from xpgrad.compiler.program.printer import buffer_names
from xpgrad.graph.verifier import VerificationError

#: A message, and the buffers whose names go into it.
_Problem: TypeAlias = tuple[str, Sequence[Buffer]]

_READ_ONLY = (Role.SCALAR, Role.ARGUMENT, Role.CONSTANT)


def verify_loops(unscheduled: Unscheduled) -> None:
    for loop in {id(x.loop): x.loop for x in unscheduled.launches}.values():
        verify_loop(loop)
    for launch in unscheduled.launches:
        verify_launch(launch)
    for procedure in unscheduled.procedures:
        verify_procedure(procedure)


def verify_program(program: Program) -> None:
    written: set[Buffer] = set()
    _raise_first(program, _problems(program.steps, written, []))
    unwritten = (x for x in program.results + program.status if x.size and x not in written)
    _raise_first(program, (("{} is never written", [x]) for x in unwritten))


def verify_arena(program: Program, size: int) -> None:
    """Checks the places of the temporaries, in an arena of `size` bytes."""
    _raise_first(program, _misplaced(program.steps, size))


def _raise_first(program: Program, problems: Iterable[_Problem]) -> None:
    for message, buffers in problems:
        names = buffer_names(program)
        raise VerificationError(message.format(*(names[x.root] for x in buffers)))


def _problems(
    steps: Sequence[Step], written: set[Buffer], lengths: list[int]
) -> Iterator[_Problem]:
    """`written` gathers what has been written. `lengths` are those of the enclosing repeats."""
    for step in steps:
        if isinstance(step, (Repeat, Switch)):
            yield from _region_problems(step, written, lengths)
            continue
        reads, writes = step.reads, step.writes
        for x in reads + writes:
            yield from _slice_problems(x, lengths)
        for x in reads:
            if x.size and x.root not in written and x.root.role not in (*_READ_ONLY, Role.CELL):
                yield "{} is read before it is written", [x]
        yield from (("{} is read-only", [x]) for x in writes if x.root.role in _READ_ONLY)
        if isinstance(step, Kernel):
            yield from _races(step)
        elif isinstance(step, LibraryCall):
            yield from _library_problems(step)
        elif isinstance(step, HostCall):
            yield from _host_call_problems(step, written)
        written.update(x.root for x in writes)


def _region_problems(
    step: Repeat | Switch, written: set[Buffer], lengths: list[int]
) -> Iterator[_Problem]:
    before, declared = set(written), {x.root for x in step.reads + step.writes}
    inner = [*lengths, step.length] if isinstance(step, Repeat) else lengths
    for block in blocks_of(step):
        yield from _problems(block, after := set(before), inner)
        yield from (
            ("a branch leaves {} unwritten", [x])
            for x in step.writes
            if x.size and x.root not in after
        )
        written |= after
    for x in (x.root for leaf in leaves([step]) for x in leaf.reads + leaf.writes):
        if x in before and x not in declared:
            yield f"a {type(step).__name__.lower()} uses {{}} without declaring it", [x]


def _slice_problems(buffer: Buffer, lengths: Sequence[int]) -> Iterator[_Problem]:
    if (where := buffer.slice) is None:
        return
    if where.stride and where.depth >= len(lengths):
        yield "a slice of {} moves with a repeat that does not enclose it", [buffer]
    count = (where.period or lengths[where.depth]) if where.stride else 1
    starts = [
        where.at([n] * len(lengths)) for n in (range(count) if where.period else (0, count - 1))
    ]
    if min(starts) < 0 or max(starts) + buffer.nbytes > where.whole.nbytes:
        yield "a slice reaches outside {}", [buffer]
    yield from _slice_problems(where.whole, lengths)


def _races(kernel: Kernel) -> Iterator[_Problem]:
    """Loops may write different parts of one buffer, as those of a concatenation do."""
    writers: dict[Buffer, set[int]] = {}
    for n, launch in enumerate(kernel.launches):
        for x in launch.writes:
            writers.setdefault(x, set()).add(n)
    for n, launch in enumerate(kernel.launches):
        for x in launch.reads:
            if x in writers and writers[x] != {n}:
                yield "a loop reads {} while another in its kernel writes it", [x]


def _library_problems(call: LibraryCall) -> Iterator[_Problem]:
    name, _, operands, results = call.routine
    if (len(call.reads), len(call.writes)) != (len(operands), len(results) + 1):
        yield f"{name} needs a buffer for each operand, each result and its workspace", []
    for buffer, (shape, dtype, strides, offset) in zip(
        call.reads + call.writes, operands + results
    ):
        last = offset + sum((size - 1) * step for size, step in zip(shape, strides))
        if dtype is not buffer.dtype or (all(shape) and not 0 <= offset <= last < buffer.size):
            yield f"a tensor of {name} does not fit {{}}", [buffer]


def _host_call_problems(call: HostCall, written: set[Buffer]) -> Iterator[_Problem]:
    for x in call.reads + call.writes:
        if not x.is_fixed or x.moves:
            yield "a host call uses {}, whose address changes", [x]
    if cells := [x for x in written if x.role is Role.CELL]:
        yield "{} is written before a host call, which may raise", cells


def _lifetimes(steps: Sequence[Step]) -> dict[Buffer, range]:
    """When each temporary is live, going by its uses alone and not by what the planner found."""
    uses: dict[Buffer, list[int]] = {}
    repeats: list[tuple[int, int]] = []

    def visit(steps: Sequence[Step], time: int) -> int:
        for step in steps:
            if isinstance(step, Repeat):
                start, time = time, visit(step.steps, time)
                repeats.append((start, time))
                continue
            if isinstance(step, Switch):
                for branch in step.branches:
                    time = visit(branch, time)
                continue
            for x in step.reads + step.writes:
                if x.root.role is Role.TEMPORARY and x.size:
                    uses.setdefault(x.root, []).append(time)
            time += 1
        return time

    visit(steps, 0)
    lifetimes = {}
    for buffer, times in uses.items():
        first, end = times[0], times[-1] + 1
        for start, stop in repeats:  # What enters or leaves a repeat is live in every iteration.
            if first < stop and start < end and (first < start or stop < end):
                first, end = min(first, start), max(end, stop)
        lifetimes[buffer] = range(first, end)
    return lifetimes


def _misplaced(steps: Sequence[Step], size: int) -> Iterator[_Problem]:
    lifetimes = _lifetimes(steps)
    overlapping: list[tuple[Buffer, int]] = []
    for x in sorted(lifetimes, key=lambda x: x.place):
        if x.place % ALIGNMENT or not 0 <= x.place <= size - x.nbytes:
            yield "{} is not aligned, or not within the arena", [x]
        overlapping = [(y, end) for y, end in overlapping if end > x.place]
        for y, _ in overlapping:
            if lifetimes[x].start < lifetimes[y].stop and lifetimes[y].start < lifetimes[x].stop:
                yield "{} and {} overlap while both are live", [y, x]
        overlapping.append((x, x.place + x.nbytes))
