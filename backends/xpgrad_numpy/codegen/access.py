"""Vector loads and stores, in as few instructions as the addresses of their lanes allow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad_numpy.codegen.functions import Count, Function, in_memory
from xpgrad_numpy.codegen.instructions import Register, literals, power_of_two, type_of, zeros


class Pattern(NamedTuple):
    """An integer for each lane: one `base`, plus offsets that are known when compiling."""

    base: Count
    offsets: tuple[int, ...]

    def register(self, f: Function) -> Register:
        base = Register(str(self.base), dtypes.int64)
        return f.apply("add", base, literals(self.offsets, dtypes.int64))


class Memory(NamedTuple):
    """An array of the generated code."""

    f: Function
    pointer: str
    dtype: DType

    def part(self, start: Count) -> Memory:
        return self._replace(pointer=self.f.address(self.pointer, self.dtype, start))

    def read(self, start: Count, lanes: int = 1) -> Register:
        """Loads `lanes` contiguous elements."""
        f, dtype = self.f, in_memory(self.dtype)
        address, size = f"ptr {f.address(self.pointer, dtype, start)}", dtype.itemsize
        if mask := self._mask(lanes):
            rest = Register("poison", dtype, mask.lanes)
            name, operands = f"llvm.masked.load.{rest.suffix}.p0", (f"i32 {size}", mask, rest)
            wide = rest._replace(name=f.value(f.call(name, rest.type, address, *operands)))
            x = f.shuffle(wide, range(lanes))
        else:
            name = f.value(f"load {type_of(dtype, lanes)}, {address}, align {size}")
            x = Register(name, dtype, lanes)
        if self.dtype is dtypes.bool_:
            return f.apply("not_equal", x, zeros(dtype, lanes), dtype=dtypes.bool_)
        return x

    def write(self, start: Count, x: Register) -> None:
        f, x = self.f, self.f.cast(x, in_memory(self.dtype))
        address, size = f"ptr {f.address(self.pointer, x.dtype, start)}", x.dtype.itemsize
        if mask := self._mask(x.lanes):
            x = f.shuffle(x, [min(number, x.lanes) for number in range(mask.lanes)])
            name = f"llvm.masked.store.{x.suffix}.p0"
            f.do(f.call(name, "void", x, address, f"i32 {size}", mask))
        else:
            f.do(f"store {x}, {address}, align {size}")

    def prefetch(self, index: Count, level: int = 1) -> None:
        """Prefetches into this level of the cache. The index may be out of bounds."""
        address = f"ptr {self.f.address(self.pointer, self.dtype, index)}"
        locality = f"i32 {4 - level}"
        self.f.do(self.f.call("llvm.prefetch.p0", "void", address, "i32 0", locality, "i32 1"))

    def _mask(self, lanes: int) -> Register | None:
        """A mask for a count that is no power of two, which LLVM would move in several pieces."""
        whole = power_of_two(lanes)
        if whole == lanes or not self.f.processor.has_masks:
            return None
        return literals((number < lanes for number in range(whole)), dtypes.bool_)

    def load(self, index: Pattern | Register) -> Register:
        f = self.f
        if isinstance(index, Register):
            return f.joined([self.read(f.lane(index, n).name) for n in range(index.lanes)])
        base, offsets = index
        width, starts = _windows(offsets)
        if 2 * len(starts) > len(offsets):
            return f.joined([self.read(f.linear(base, 1, offset)) for offset in offsets])
        found, lanes = None, len(offsets)
        for start in starts:
            inside = [0 <= offset - start < width for offset in offsets]
            window = self.read(f.linear(base, 1, start), width)
            part = f.shuffle(window, [(x - start) * is_in for x, is_in in zip(offsets, inside)])
            picks = [number + lanes * is_in for number, is_in in enumerate(inside)]
            found = f.shuffle(found, picks, part) if found else part
        assert found is not None
        return found

    def store(self, index: Pattern | Register, x: Register, combine: str | None = None) -> None:
        """With `combine`, lanes with the same address are stored one after another."""
        f = self.f
        if isinstance(index, Pattern):
            x, runs = f.splat(x, len(index.offsets)), runs_of(index.offsets)
            starts = [f.linear(index.base, 1, index.offsets[run[0]]) for run in runs]
        else:
            x, runs = f.splat(x, index.lanes), [[number] for number in range(index.lanes)]
            starts = [f.lane(index, number).name for number in range(index.lanes)]
        for start, run in zip(starts, runs):
            part = f.shuffle(x, run)
            new = f.apply(combine, self.read(start, len(run)), part) if combine else part
            self.write(start, new)

    def load_masked(self, index: Pattern | Register, mask: Register | None) -> Register:
        """As `load`, but touches no memory for the lanes outside `mask`. Some lane is inside."""
        f, dtype = self.f, in_memory(self.dtype)
        if mask is None or (isinstance(index, Register) and index.lanes == 1):
            return self.load(index)
        if not _is_contiguous(index):
            positions = index.register(f) if isinstance(index, Pattern) else index
            return self.load(f.apply("select", mask, positions, zeros(dtypes.int64, 1)))
        rest, address = zeros(dtype, mask.lanes), f.address(self.pointer, dtype, index.base)
        operands = f"ptr {address}", f"i32 {dtype.itemsize}", mask, rest
        call = f.call(f"llvm.masked.load.{rest.suffix}.p0", rest.type, *operands)
        x = rest._replace(name=f.value(call))
        return f.apply("not_equal", x, rest, dtype=self.dtype) if self.dtype is dtypes.bool_ else x

    def store_masked(self, index: Pattern | Register, x: Register, mask: Register | None) -> None:
        """As `store`, for the lanes of `mask`."""
        if mask is None:
            self.store(index, x)
            return
        f, x = self.f, self.f.cast(x, in_memory(self.dtype))
        if _is_contiguous(index):
            name = f"llvm.masked.store.{x.suffix}.p0"
            address = f"ptr {f.address(self.pointer, x.dtype, index.base)}"
        else:
            positions = f.splat(index.register(f) if isinstance(index, Pattern) else index, x.lanes)
            pointers = f.value(f"getelementptr {type_of(x.dtype)}, ptr {self.pointer}, {positions}")
            name = f"llvm.masked.scatter.{x.suffix}.v{x.lanes}p0"
            address = f"<{x.lanes} x ptr> {pointers}"
        f.do(f.call(name, "void", x, address, f"i32 {x.dtype.itemsize}", mask))


def _is_contiguous(index: Pattern | Register) -> TypeGuard[Pattern]:
    return isinstance(index, Pattern) and index.offsets == tuple(range(len(index.offsets)))


def _windows(offsets: Sequence[int]) -> tuple[int, list[int]]:
    """The width and the starts of some ranges that cover the offsets, and reach no further."""
    ordered = sorted(offsets)
    width = min(power_of_two(len(offsets)), ordered[-1] - ordered[0] + 1)
    starts = ordered[:1]
    for offset in ordered:
        if offset >= starts[-1] + width:
            starts.append(min(offset, ordered[-1] + 1 - width))
    return width, starts


def runs_of(offsets: Sequence[int]) -> list[list[int]]:
    """The lanes, in groups with contiguous offsets."""
    runs: list[list[int]] = []
    for lane in sorted(range(len(offsets)), key=offsets.__getitem__):
        if runs and offsets[lane] == offsets[runs[-1][-1]] + 1:
            runs[-1].append(lane)
        else:
            runs.append([lane])
    return runs
