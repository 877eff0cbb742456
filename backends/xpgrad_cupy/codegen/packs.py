"""A phase of a loop as CUDA C, for several neighbouring points at once, so that loads are wide."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from xpgrad.compiler.kernel.ir import Instruction, Loop, Phase, Store
from xpgrad.compiler.kernel.scalars import constant_value
from xpgrad.core import dtypes
from xpgrad.core.forks import cached_property
from xpgrad_cupy.codegen.instructions import c_type, constant, expression


class _Progression(NamedTuple):
    """How a value changes from one lane of a pack to the next."""

    #: By how much it grows, or None if that is not known.
    step: int | None
    #: At the first point it is a multiple of this.
    multiple: int = 1


#: A position, in a form that shows when two are equal: names with their steps, and an offset.
_Address: TypeAlias = tuple[tuple[tuple[str, int], ...], int]
#: The term for the variable that a pack runs along, at the pack's first point.
_START = "start"


class PackedPhase:
    """A phase at `width` neighbouring values of one variable, or only what `roots` need of it."""

    def __init__(
        self,
        loop: Loop,
        phase: Phase,
        variable: int,
        width: int,
        roots: Iterable[int] | None = None,
    ) -> None:
        self._loop, self._phase, self._variable, self.width = loop, phase, variable, width
        self._stores = phase.stores if roots is None else ()
        values = [x.value for x in phase.stores] + [x.value for x in phase.reduces]
        self._roots = values if roots is None else list(roots)
        self._progressions: list[_Progression] = []
        for instruction in phase.body:
            self._progressions.append(self._progression(instruction))

    def _progression(self, instruction: Instruction) -> _Progression:
        op, _, operands, detail = instruction
        steps = [self._progressions[n].step for n in operands]
        if op == "variable" and detail == self._variable:
            return _Progression(1, self.width)
        if op == "accumulator":  # Each point has its own, unless the pack lies along its terms.
            return _Progression(None if self._variable < len(self._loop.shape) else 0)
        if op == "affine" and None not in steps:
            multiples = (self._progressions[n].multiple for n in operands)
            multiple = math.gcd(detail.offset, *map(operator.mul, multiples, detail.steps))
            return _Progression(sum(map(operator.mul, steps, detail.steps)), multiple)
        if op in ("index_divide", "index_modulo") and steps[0] in (0, 1):
            # A pack that starts at a multiple of its width does not straddle a division.
            multiple = math.gcd(
                self._progressions[operands[0]].multiple, self._divisor(instruction)
            )
            if steps[0] == 0 or multiple % self.width == 0:
                return _Progression(steps[0], multiple) if op == "index_modulo" else _Progression(0)
        return _Progression(0 if steps.count(0) == len(steps) else None)

    def _divisor(self, division: Instruction) -> int:
        return int(constant_value(self._phase.body[division.operands[1]].detail, division.dtype))

    def _is_wide(self, buffer: int, position: int) -> bool:
        step, multiple = self._progressions[position]
        is_aligned = buffer not in self._loop.unaligned and multiple % self.width == 0
        return self.width > 1 and step == 1 and is_aligned

    def _loads(self) -> Iterator[tuple[int, int, int]]:
        """The instruction, the buffer and the position of each load."""
        for n in self._phase.needed([*self._roots, *(x.position for x in self._stores)]):
            if self._phase.body[n].op == "load":
                yield n, self._phase.body[n].detail, self._phase.body[n].operands[0]

    def _address(self, position: int, lane: int) -> _Address:
        _, _, operands, (steps, offset) = self._phase.body[position]
        terms = []
        for n, step in zip(operands, steps):
            ahead = self._ahead(n, lane) if step == 1 else None
            terms.append((self.name(n, lane) if ahead is None else _START, step))
            offset += ahead or 0
        return tuple(sorted(terms)), offset

    def _ahead(self, n: int, lane: int) -> int | None:
        """By how much a term exceeds the pack's first value of its variable, if that is fixed."""
        x = self._phase.body[n]
        if x.op == "variable" and x.detail == self._variable:
            return lane
        if x.op == "index_modulo":
            (terms, offset), divisor = self._address(x.operands[0], lane), self._divisor(x)
            # No point of the pack lies past the end of its axis, so none has to wrap round.
            is_near = terms == ((_START, 1),) and offset % divisor < self.width
            if is_near and (self._loop.shape + self._loop.reduced)[self._variable] <= divisor:
                return offset % divisor
        return None

    @cached_property
    def _shared(self) -> dict[tuple[int, int], tuple[int, int]]:
        """Maps a (load, lane) to the wide (load, lane) that has its element, as in a stencil."""
        held, wanted = {}, {}
        for (n, buffer, position), lane in itertools.product(self._loads(), range(self.width)):
            element = buffer, self._address(position, lane)
            if self._is_wide(buffer, position):
                held[element] = n, lane
            else:
                wanted[n, lane] = element
        return {load: held[element] for load, element in wanted.items() if element in held}

    def _accesses(self) -> Iterator[tuple[int, int]]:
        yield from ((buffer, position) for _, buffer, position in self._loads())
        yield from ((x.buffer, x.position) for x in self._stores if not x.combine)

    def wide_sizes(self) -> list[int]:
        """The size of the elements in each access that moves a whole pack."""
        return [self._loop.buffers[x[0]].itemsize for x in self._accesses() if self._is_wide(*x)]

    def neighbours(self) -> int:
        """In how many accesses neighbouring points have neighbouring elements."""
        return sum(self._progressions[position].step == 1 for _, position in self._accesses())

    def name(self, instruction: int, lane: int) -> str:
        return f"v{instruction}_{lane if self._progressions[instruction].step != 0 else 0}"

    def statements(self, variable: Callable[[int], str]) -> list[tuple[int, str]]:
        """Lines of C, each with its instruction. Buffer n is the pointer `b<n>`."""
        body, lanes = self._phase.body, dict.fromkeys(self._roots, self.width)
        for store in self._stores:
            lanes[store.position] = max(lanes.get(store.position, 1), self._lanes_of(store))
        for n in reversed(range(len(body))):
            if n in lanes:
                op, _, operands, detail = body[n]
                lanes[n] = lanes[n] if self._progressions[n].step != 0 else 1
                wanted = 1 if op == "load" and self._is_wide(detail, operands[0]) else lanes[n]
                lanes.update((x, max(lanes.get(x, 0), wanted)) for x in operands)
        first = set(self._phase.needed(holder for holder, _ in self._shared.values()))
        order = sorted(lanes, key=lambda n: (n not in first, n))
        return [(n, line) for n in order for line in self._lines(n, lanes[n], variable)]

    def _lanes_of(self, store: Store) -> int:
        is_wide = not store.combine and self._is_wide(store.buffer, store.position)
        return 1 if is_wide else self.width

    def _lines(self, n: int, lanes: int, variable: Callable[[int], str]) -> Iterator[str]:
        op, dtype, operands, detail = self._phase.body[n]
        kind, is_wide = c_type(dtype), op == "load" and self._is_wide(detail, operands[0])
        if is_wide:
            yield f"const auto p{n} = load<{self.width}>(b{detail} + {self.name(operands[0], 0)});"
        for lane in range(lanes):
            names = [self.name(x, lane) for x in operands]
            if op == "constant":
                value = constant(detail, dtype)
            elif op == "variable":
                value = f"{variable(detail)} + {lane}"
            elif op == "accumulator":
                value = f"t{detail}[{lane}]"
            elif op == "affine":
                terms = [x if by == 1 else f"{x} * {by}" for x, by in zip(names, detail.steps)]
                # With the offset first, NVRTC may fail to fold it into the address.
                value = " + ".join([*terms, str(detail.offset)])
            elif op == "load":
                holder = (n, lane) if is_wide else self._shared.get((n, lane))
                value = "p{}.at[{}]".format(*holder) if holder else f"b{detail}[{names[0]}]"
            else:
                value = expression(op, self._phase.body[operands[-1]].dtype, names)
            yield f"const {kind} {self.name(n, lane)} = {value};"

    def pack(self, instruction: int) -> str:
        names = ", ".join(self.name(instruction, lane) for lane in range(self.width))
        return f"Pack<{c_type(self._phase.body[instruction].dtype)}, {self.width}>{{{{{names}}}}}"

    def stores(self) -> Iterator[str]:
        for store in self._stores:
            buffer, position, value, combine = store
            dtype = self._loop.buffers[buffer]
            if self._lanes_of(store) < self.width:
                pack = f"Pack<{c_type(dtype)}, {self.width}>"
                yield f"*({pack}*)(b{buffer} + {self.name(position, 0)}) = {self.pack(value)};"
                continue
            # There is no atomic sum of signed 64-bit integers, but the bits are the same.
            kind = c_type(dtypes.uint64 if combine == "add" and dtype is dtypes.int64 else dtype)
            for lane in range(self.width):
                place, x = self.name(position, lane), self.name(value, lane)
                if combine:
                    function = "atomicAdd" if combine == "add" else "atomic_maximum"
                    yield f"{function}(({kind}*)b{buffer} + {place}, ({kind}){x});"
                else:
                    yield f"b{buffer}[{place}] = {x};"


def widest(
    loop: Loop, phases: Sequence[Phase], variable: int, most: int, roots: list[int] | None = None
) -> int:
    """The width, up to `most`, at which most accesses are one instruction of up to 16 bytes."""
    extent = (loop.shape + loop.reduced)[variable] if variable >= 0 else 1
    for width in (8, 4, 2):
        if width <= most and extent % width == 0:
            packs = [PackedPhase(loop, phase, variable, width, roots) for phase in phases]
            fit = [size * width <= 16 for each in packs for size in each.wide_sizes()]
            if 2 * sum(fit) > len(fit):
                return width
    return 1


def digit(counter: str, shape: tuple[int, ...], axis: int) -> str:
    """The coordinate along `axis` of an unsigned counter that runs through `shape`."""
    quotient = f"{counter} / {math.prod(shape[axis + 1 :])}u"
    return f"{quotient} % {shape[axis]}u" if axis else quotient
