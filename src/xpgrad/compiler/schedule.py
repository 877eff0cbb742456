"""Ordering the steps into as few kernels as may be, and giving temporaries their memory."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence

from xpgrad.compiler.program import Buffer, Call, Kernel, Launch, Product, Role, Step

_ALIGNMENT = 256
#: A kernel's arguments have a size limit, and a long one compiles slowly.
_MOST_BUFFERS = 400


def _accesses(step: Launch | Product | Call) -> tuple[list[Buffer], list[Buffer]]:
    """What a step reads and what it writes."""
    if isinstance(step, Call):
        return list(step.operands), list(step.results)
    if isinstance(step, Product):
        return list(step.buffers[:-1]), [step.buffers[-1]]
    loop = step.loop
    read = {x.detail for x in loop.body if x.op == "load"}
    read.update(store.buffer for store in loop.stores if store.combine)
    return [step.buffers[n] for n in read], [step.buffers[n] for n in loop.written]


def _kernels(launches: list[Launch]) -> Iterator[Kernel]:
    start = count = 0
    for end, launch in enumerate(launches):
        if count and count + len(launch.buffers) > _MOST_BUFFERS:
            yield Kernel(tuple(launches[start:end]))
            start, count = end, 0
        count += len(launch.buffers)
    if launches:
        yield Kernel(tuple(launches[start:]))


def schedule(steps: Sequence[Launch | Product | Call], commits: Sequence[Launch]) -> list[Step]:
    """Waves of library calls, each followed by one kernel with every loop that is ready.

    `commits` write cells. They come last, after whatever reads a cell and whatever can raise.
    """
    calls: dict[int, list[Product | Call]] = defaultdict(list)
    loops: dict[int, list[Launch]] = defaultdict(list)
    # The first wave in which each buffer is complete, and in which nothing reads it any more.
    ready: dict[Buffer, int] = defaultdict(int)
    free: dict[Buffer, int] = defaultdict(int)
    last = 0
    for step in steps:
        read, written = _accesses(step)
        wave = max((ready[buffer] for buffer in read), default=0)
        if isinstance(step, Launch):
            loops[wave].append(step)
        else:
            calls[wave].append(step)
        last, after = max(last, wave), wave + isinstance(step, Launch)
        ready.update((buffer, max(ready[buffer], after)) for buffer in written)
        free.update((buffer, max(free[buffer], after)) for buffer in read)
    for commit in commits:
        read, written = _accesses(commit)
        last = max(last, *(ready[buffer] for buffer in read), *(free[buffer] for buffer in written))
    loops[last] += commits
    return [step for wave in range(last + 1) for step in (*calls[wave], *_kernels(loops[wave]))]


def plan_memory(steps: Sequence[Step]) -> int:
    """Places the temporaries in one arena, reusing what is dead, and returns its size in bytes."""
    used = [[b for b in dict.fromkeys(step.buffers) if b.role is Role.TEMPORARY] for step in steps]
    last_use = {buffer: time for time, buffers in enumerate(used) for buffer in buffers}
    blocks: dict[Buffer, tuple[int, int]] = {}
    spare: list[tuple[int, int]] = []  # Sorted (size, offset) pairs.
    end = 0
    for time, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in blocks:
                size = -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT
                fit = bisect.bisect_left(spare, (size, 0))
                if fit < len(spare) and spare[fit][0] <= 2 * size:
                    blocks[buffer] = spare.pop(fit)
                else:
                    blocks[buffer], end = (size, end), end + size
                buffer.place = blocks[buffer][1]
        for buffer in buffers:
            if last_use[buffer] == time:
                bisect.insort(spare, blocks[buffer])
    return end
