"""The part of a program that the host steers: host calls, branches, and long or open-ended loops.

Between those lie segments: steps that are queued in one go, and captured as a CUDA graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from xpgrad.compiler.kernel.buffers import Buffer
from xpgrad.compiler.program.ir import HostCall, ProcedureCall, Repeat, Step, Switch
from xpgrad.compiler.runtime import poll
from xpgrad.graph.graph import UNBOUNDED
from xpgrad_cupy.codegen.procedures import is_watched

#: Queues some work, given a stream and the iteration count of each enclosing repeat.
Enqueue: TypeAlias = Callable[[int, tuple[int, ...]], None]

#: A graph takes memory and time to make for each launch, so a longer loop is steered.
MOST_CAPTURED = 2**16
#: A counted loop of segments waits for the device after so many launches, to look at its flag.
_MOST_AHEAD = 2**12


class Device(Protocol):
    """What steering needs of a device."""

    def segment(self, steps: Sequence[Step], moves: bool) -> Enqueue:
        """If it `moves`, its addresses depend on the counts."""

    def host_call(self, step: HostCall) -> Enqueue: ...

    def watched(self, step: ProcedureCall) -> Enqueue:
        """Launches a procedure and waits for it. If the wait is interrupted, it stops it."""

    def read(self, buffer: Buffer) -> int:
        """The one element of a buffer, once all that is queued has run."""


def launches_in(steps: Sequence[Step]) -> int:
    return sum(x.length * launches_in(x.steps) if isinstance(x, Repeat) else 1 for x in steps)


def is_steered(step: Step) -> bool:
    if isinstance(step, Repeat):
        is_long = step.length == UNBOUNDED or launches_in([step]) > MOST_CAPTURED
        return is_long or any(map(is_steered, step.steps))
    if isinstance(step, ProcedureCall):
        return is_watched(step.procedure)
    return isinstance(step, (HostCall, Switch))


def steer(steps: Sequence[Step], device: Device, moves: bool = False) -> list[Enqueue]:
    """What to call, in order, to run the steps."""
    found: list[Enqueue] = []
    for needs_host, run in itertools.groupby(steps, is_steered):
        if needs_host:
            found += [_steered(step, device, moves) for step in run]
        else:
            found.append(device.segment(list(run), moves))
    return found


def _steered(step: Step, device: Device, moves: bool) -> Enqueue:
    if isinstance(step, Repeat):
        return _repeat(step, device, moves)
    if isinstance(step, Switch):
        return _switch(step, device, moves)
    if isinstance(step, ProcedureCall):
        return device.watched(step)
    assert isinstance(step, HostCall)
    return device.host_call(step)


def _repeat(repeat: Repeat, device: Device, moves: bool) -> Enqueue:
    is_counted = repeat.length != UNBOUNDED
    body = steer(repeat.steps, device, moves or is_counted)
    may_run_on = is_counted and not any(map(is_steered, repeat.steps))
    period = max(_MOST_AHEAD // max(launches_in(repeat.steps), 1), 1) if may_run_on else 1

    def run(stream: int, counts: tuple[int, ...]) -> None:
        for count in range(repeat.length):
            poll()
            if repeat.flag and not count % period and not device.read(repeat.flag):
                return
            for enqueue in body:
                enqueue(stream, (*counts, count))

    return run


def _switch(switch: Switch, device: Device, moves: bool) -> Enqueue:
    branches = [steer(branch, device, moves) for branch in switch.branches]

    def run(stream: int, counts: tuple[int, ...]) -> None:
        for enqueue in branches[device.read(switch.reads[0])]:
            enqueue(stream, counts)

    return run
