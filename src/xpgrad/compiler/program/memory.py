"""Placing the temporaries in one arena, and finding the dependencies between steps."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from xpgrad.compiler.kernel.buffers import Buffer, Role
from xpgrad.compiler.program.ir import Step, blocks_of

_ALIGNMENT = 256
#: Memory that is reused makes one step wait for another. Blocks below this size are not worth it.
_WORTH_REUSING = 2**16


def _size(buffer: Buffer) -> int:
    return -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT


def _lifetimes(steps: Sequence[Step]) -> tuple[list[list[Buffer]], list[list[Buffer]]]:
    """For each moment, the temporaries that are first used then, and those last used then."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    time = 0

    def use(step: Step) -> None:
        nonlocal time
        for buffer in (x.root for x in (*step.reads, *step.writes)):
            if buffer.role is Role.TEMPORARY and buffer.size:
                first.setdefault(buffer, time)
                last[buffer] = time
        time += 1

    def visit(steps: Sequence[Step]) -> None:
        for step in steps:
            use(step)
            for block in blocks_of(step):
                visit(block)
                use(step)

    visit(steps)
    born, dying = ([list[Buffer]() for _ in range(time)] for _ in range(2))
    for buffer in first:
        born[first[buffer]].append(buffer)
        dying[last[buffer]].append(buffer)
    return born, dying


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # Sorted (start, end) pairs.

    def take(self, size: int) -> int:
        """The smallest gap that fits, or else the end."""
        gaps = self._gaps
        fitting = [(end - start, n) for n, (start, end) in enumerate(gaps) if end - start >= size]
        if fitting:
            start, end = gaps.pop(n := min(fitting)[1])
            if start + size < end:
                gaps.insert(n, (start + size, end))
            return start
        start = gaps.pop()[0] if gaps and gaps[-1][1] == self.size else self.size
        self.size = start + size
        return start

    def give_back(self, start: int, end: int) -> None:
        n = bisect.bisect(self._gaps, (start, end))
        if n < len(self._gaps) and self._gaps[n][0] == end:
            end = self._gaps.pop(n)[1]
        if n and self._gaps[n - 1][1] == start:
            start = self._gaps.pop(n := n - 1)[0]
        self._gaps.insert(n, (start, end))


def plan_memory(steps: Sequence[Step]) -> int:
    """Places the temporaries, reusing what is dead, and returns the arena's size in bytes."""
    born, dying = _lifetimes(steps)
    arena = _Arena()
    small = dict.fromkeys(x for buffers in born for x in buffers if _size(x) < _WORTH_REUSING)
    for buffer in small:
        buffer.place = arena.take(_size(buffer))
    for new, dead in zip(born, dying):
        for buffer in sorted((x for x in new if x not in small), key=_size, reverse=True):
            buffer.place = arena.take(_size(buffer))
        for buffer in (x for x in dead if x not in small):
            arena.give_back(buffer.place, buffer.place + _size(buffer))
    return arena.size


def _accesses(step: Step) -> Iterator[tuple[Buffer, bool]]:
    """Each buffer that a step uses, and whether it writes to it."""
    yield from ((buffer.root, False) for buffer in step.reads)
    yield from ((buffer.root, True) for buffer in step.writes)
    for inner in (inner for block in blocks_of(step) for inner in block):
        yield from _accesses(inner)


def predecessors(steps: Sequence[Step]) -> list[list[int]]:
    """For each step, the earlier ones that it has to wait for, without those that these imply."""
    accesses = [set(_accesses(step)) for step in steps]
    temporaries = {x for each in accesses for x, _ in each if x.role is Role.TEMPORARY}
    edges = sorted({edge for x in temporaries for edge in (x.place, x.place + _size(x))})

    def regions(buffer: Buffer) -> Sequence[Hashable]:
        if buffer not in temporaries:
            return [buffer]
        return range(*(bisect.bisect_left(edges, buffer.place + n) for n in (0, _size(buffer))))

    # Sets of steps are the bits of an integer.
    writer: dict[Hashable, int] = defaultdict(int)
    readers: dict[Hashable, int] = defaultdict(int)
    implied: list[int] = []
    found = []
    for n, used in enumerate(accesses):
        touched = [(region, writes) for buffer, writes in used for region in regions(buffer)]
        awaited = 0
        for region, writes in touched:
            awaited |= writer[region] | (readers[region] if writes else 0)
        for region, writes in touched:
            if writes:
                writer[region], readers[region] = 1 << n, 0
            else:
                readers[region] |= 1 << n
        direct, covered = [], 0
        while awaited:
            direct.append(awaited.bit_length() - 1)
            covered |= implied[direct[-1]]
            awaited &= ~covered
        implied.append(covered | 1 << n)
        found.append(direct)
    return found
