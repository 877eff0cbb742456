"""A generated function: its stack, its loops and branches, and arithmetic on its counters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeAlias

from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad_numpy.codegen.instructions import Register, Writer, type_of
from xpgrad_numpy.device.processor import Processor

#: A 64-bit integer: known now, or the name of one that is known when the code runs.
Count: TypeAlias = int | str
#: The extents of some loop variables, outermost first, and a value for each of some.
Extents: TypeAlias = Mapping[int, int]
Coordinates: TypeAlias = Mapping[int, Count]


def in_memory(dtype: DType) -> DType:
    return dtypes.uint8 if dtype is dtypes.bool_ else dtype


class Variable:
    """A value that can be assigned. It is on the stack until LLVM finds it a register."""

    def __init__(self, f: Function, first: Register) -> None:
        self._f, self._place, self.like = f, f.local(first.type), first
        self.set(first)

    def get(self) -> Register:
        return self.like._replace(name=self._f.value(f"load {self.like.type}, ptr {self._place}"))

    def set(self, x: Register) -> None:
        self._f.do(f"store {x}, ptr {self._place}")


class Function(Writer):
    def __init__(self, declarations: dict[str, None], processor: Processor) -> None:
        super().__init__(declarations)
        self.processor = processor
        self._stack: list[str] = []

    def text(self, header: str) -> str:
        return "\n".join([f"define {header} {{", *self._stack, *self.lines, "  ret void", "}"])

    def local(self, kind: str) -> str:
        name = f"%s{len(self._stack)}"
        self._stack.append(f"  {name} = alloca {kind}, align 64")
        return name

    def array(self, dtype: DType, size: int) -> str:
        return self.local(f"[{size} x {type_of(in_memory(dtype))}]")

    def address(self, pointer: str, dtype: DType, index: Count) -> str:
        if index == 0:
            return pointer
        return self.value(f"getelementptr {type_of(in_memory(dtype))}, ptr {pointer}, i64 {index}")

    def linear(self, x: Count, factor: int, offset: Count = 0) -> Count:
        """`x * factor + offset`."""
        if isinstance(x, int) or not factor:
            x = x * factor if isinstance(x, int) else 0
        elif factor != 1:
            x = self.value(f"mul nsw i64 {x}, {factor}")
        if isinstance(x, int) and isinstance(offset, int):
            return x + offset
        return self.value(f"add nsw i64 {x}, {offset}") if x and offset else x or offset

    def least(self, a: Count, b: Count) -> Count:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.value(self.call("llvm.smin.i64", "i64", f"i64 {a}", f"i64 {b}"))

    def greatest(self, a: Count, b: Count) -> Count:
        if isinstance(a, int) and isinstance(b, int):
            return max(a, b)
        return self.value(self.call("llvm.smax.i64", "i64", f"i64 {a}", f"i64 {b}"))

    def divided(self, x: Count, divisor: int) -> tuple[Count, Count]:
        if isinstance(x, int):
            return divmod(x, divisor)
        if divisor == 1:
            return x, 0
        return self.value(f"udiv i64 {x}, {divisor}"), self.value(f"urem i64 {x}, {divisor}")

    def digits(self, position: Count, sizes: Sequence[int]) -> list[Count]:
        """The coordinates of a row-major position."""
        found = []
        for size in sizes[:0:-1]:
            position, digit = self.divided(position, size)
            found.append(digit)
        return [position, *found[::-1]][: len(sizes)]

    def point(self, position: Count, extents: Extents) -> dict[int, Count]:
        return dict(zip(extents, self.digits(position, list(extents.values()))))

    def position(self, point: Coordinates, extents: Extents) -> Count:
        position: Count = 0
        for variable, size in extents.items():
            position = self.linear(position, size, point[variable])
        return position

    def shifted(self, point: Coordinates, by: Coordinates) -> dict[int, Count]:
        return {**point, **{n: self.linear(x, 1, point.get(n, 0)) for n, x in by.items()}}

    def when(self, a: Count, comparison: str, b: Count) -> AbstractContextManager[None]:
        return self.branch(Register(self.value(f"icmp {comparison} i64 {a}, {b}"), dtypes.bool_))

    @contextmanager
    def branch(self, holds: Register, is_rare: bool = False) -> Iterator[None]:
        label = f"if{len(self.lines)}"
        odds = ', !prof !{!"branch_weights", i32 1, i32 100000}' * is_rare
        self.lines += [f"  br {holds}, label %{label}, label %{label}.end{odds}", f"{label}:"]
        yield
        self.lines += [f"  br label %{label}.end", f"{label}.end:"]

    def leave(self) -> None:
        """Returns from the function."""
        self.lines += ["  ret void", f"unreachable{len(self.lines)}:"]

    @contextmanager
    def forever(self) -> Iterator[Callable[[Register], None]]:
        """A loop. Yields a function that ends it unless a condition holds."""
        label = f"loop{len(self.lines)}"

        def leave_unless(holds: Register) -> None:
            rest = f"rest{len(self.lines)}"
            self.lines += [f"  br {holds}, label %{rest}, label %{label}.end", f"{rest}:"]

        self.lines += [f"  br label %{label}", f"{label}:"]
        yield leave_unless
        self.lines += [f"  br label %{label}", f"{label}.end:"]

    @contextmanager
    def counting(self, stop: Count, start: Count = 0) -> Iterator[Count]:
        """A loop. Yields its variable."""
        if isinstance(start, int) and stop == start + 1:
            yield start
            return
        with self.when(start, "slt", stop):
            counter = Variable(self, Register(str(start), dtypes.int64))
            label = f"loop{len(self.lines)}"
            self.lines += [f"  br label %{label}", f"{label}:"]
            yield (variable := counter.get().name)
            counter.set(following := Register(str(self.linear(variable, 1, 1)), dtypes.int64))
            more = self.value(f"icmp slt {following}, {stop}")
            self.lines += [f"  br i1 {more}, label %{label}, label %{label}.end", f"{label}.end:"]

    @contextmanager
    def nest(self, extents: Extents, start: Count = 0) -> Iterator[dict[int, Count]]:
        """A loop for each variable. The outermost begins at `start`."""
        with ExitStack() as loops:
            yield {
                variable: loops.enter_context(self.counting(size, 0 if depth else start))
                for depth, (variable, size) in enumerate(extents.items())
            }
