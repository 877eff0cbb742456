"""Ordering the steps, and gathering the loops into as few kernels as possible."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xpgrad.compiler.kernel.buffers import Buffer, Role
from xpgrad.compiler.kernel.ir import Kernel, Launch
from xpgrad.compiler.program.ir import Step, Unscheduled

#: A kernel's arguments have a size limit, and a long one compiles slowly.
_MOST_BUFFERS = 480
#: From this many points on, a loop or a tiled loop gains nothing by sharing a kernel.
_LARGE, _LARGE_TILED = 2**22, 2**27
#: By how many waves a loop may be delayed.
_FURTHEST = 8


class _Placed(NamedTuple):
    """A step in the earliest wave that it can be in, with the memory that it uses."""

    step: Launch | Step
    wave: int
    read: list[Buffer]
    written: list[Buffer]


def _is_large(launch: Launch) -> bool:
    return launch.loop.points >= (_LARGE_TILED if launch.loop.tiled else _LARGE)


def _memory(buffer: Buffer) -> Buffer:
    """The buffer that dependencies are tracked by. The moving slices of one scan never overlap."""
    return _memory(buffer.slice.whole) if buffer.slice and not buffer.slice.stride else buffer


def _kernels(launches: Sequence[Launch]) -> Iterator[Kernel]:
    start = count = 0
    for end, launch in enumerate(launches):
        if count and count + len(launch.buffers) > _MOST_BUFFERS:
            yield Kernel(tuple(launches[start:end]))
            start, count = end, 0
        count += len(launch.buffers)
    if launches:
        yield Kernel(tuple(launches[start:]))


def schedule(unscheduled: Unscheduled) -> list[Step]:
    """Waves of large steps, each followed by one kernel with every small loop that is ready.

    The commits come last, after whatever reads a cell and whatever can raise.
    """
    steps, commits, overwritten = unscheduled
    large: dict[int, list[Step]] = defaultdict(list)
    small: dict[int, list[Launch]] = defaultdict(list)
    # The first wave in which each buffer is complete, and in which nothing reads it any more.
    ready: dict[Buffer, int] = defaultdict(int)
    free: dict[Buffer, int] = defaultdict(int)
    placed: list[_Placed] = []
    for step in steps:
        read, written = (list(map(_memory, buffers)) for buffers in (step.reads, step.writes))
        read += [_memory(x) for x in step.writes if x in overwritten]
        wave = max([0, *(ready[x] for x in read), *(free[x] for x in written)])
        if isinstance(step, Launch) and not _is_large(step):
            small[wave].append(step)
            after = wave + 1
        else:
            large[wave].append(Kernel((step,)) if isinstance(step, Launch) else step)
            after = wave
        ready.update((buffer, max(ready[buffer], after)) for buffer in written)
        free.update((buffer, max(free[buffer], after)) for buffer in read)
        placed.append(_Placed(step, wave, read, written))
    last = max((x.wave for x in placed), default=0)
    for commit in commits:
        last = max([last, *(ready[_memory(x)] for x in commit.reads)])
        last = max([last, *(free[_memory(x)] for x in commit.writes)])
    # No loop is delayed until the kernel of the commits, which may overwrite what it reads.
    final, deadlines = last if commits else last + 1, _deadlines(placed)
    _hide_scalars(small, final, deadlines)
    for wave in range(final - 1):
        if small[wave + 1] and all(deadlines[id(x)] > wave + 1 for x in small[wave]):
            small[wave + 1] += small.pop(wave)
    small[last] += commits
    return [step for wave in range(last + 1) for step in (*large[wave], *_kernels(small[wave]))]


def _deadlines(placed: Sequence[_Placed]) -> dict[int, float]:
    """For each step, by `id`, the wave that it has to come before.

    That is the first with a later step that reads what it writes, or writes what it reads.
    """
    next_read: dict[Buffer, float] = defaultdict(lambda: math.inf)
    next_write: dict[Buffer, float] = defaultdict(lambda: math.inf)
    found = {}
    for step, wave, read, written in reversed(placed):
        waves = [*(next_read[x] for x in written), *(next_write[x] for x in read)]
        waves += [wave for x in written if x.role is Role.STATUS]  # The host awaits it.
        found[id(step)] = min(waves, default=math.inf)
        next_read.update((x, min(next_read[x], wave)) for x in read)
        next_write.update((x, min(next_write[x], wave)) for x in written)
    return found


def _hide_scalars(small: dict[int, list[Launch]], end: int, deadlines: dict[int, float]) -> None:
    """Moves each loop of one point to the longest kernel that it can wait for."""
    work = [sum(launch.loop.points for launch in small[wave]) for wave in range(end)]
    for wave in range(end):
        for launch in [x for x in small[wave] if x.loop.points == 1]:
            later = range(wave + 1, min(end, wave + _FURTHEST))
            allowed = [wave, *(n for n in later if n < deadlines[id(launch)])]
            if (best := max(allowed, key=work.__getitem__)) != wave:
                small[wave] = [x for x in small[wave] if x is not launch]
                small[best].append(launch)
