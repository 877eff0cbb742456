"""A program as LLVM IR: a function for each loop, and one for each stretch of steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from xpgrad.compiler.ir import Loop, Reduce, Stage
from xpgrad.compiler.program import Buffer, Call, Kernel, Library, Native, Program, Repeat, Role
from xpgrad.compiler.views import as_matrices
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad_numpy.instructions import Writer, constant, register_type

#: How many results a reduction across rows accumulates at a time.
_TILE = 256

#: The second table starts with these, and goes on with the constants and then the cells.
ARENA, SGEMM, DGEMM, FIRST_CONSTANT = range(4)


class _Function(Writer):
    def __init__(self, declarations: dict[str, None]) -> None:
        super().__init__(declarations)
        self._stack: list[str] = []

    def local(self, kind: str) -> str:
        """Memory on the stack, which LLVM turns into registers where it can."""
        name = f"%s{len(self._stack)}"
        self._stack.append(f"  {name} = alloca {kind}, align 32")
        return name

    @contextmanager
    def counting(self, stop: int | str) -> Iterator[str]:
        """A loop from zero, which runs at least once. Yields its variable."""
        counter, label = self.local("i64"), f"loop{len(self.lines)}"
        self.lines += [f"  store i64 0, ptr {counter}", f"  br label %{label}", f"{label}:"]
        variable = self.value(f"load i64, ptr {counter}")
        yield variable
        following = self.value(f"add nuw nsw i64 {variable}, 1")
        more = self.value(f"icmp ult i64 {following}, {stop}")
        self.lines.append(f"  store i64 {following}, ptr {counter}")
        self.lines += [f"  br i1 {more}, label %{label}, label %{label}.end", f"{label}.end:"]

    @contextmanager
    def nest(self, shape: Sequence[int | str]) -> Iterator[list[str]]:
        with ExitStack() as loops:
            yield [loops.enter_context(self.counting(size)) for size in shape]

    def linear(self, x: str, factor: int, offset: int | str) -> str:
        return self.value(f"add nsw i64 {self.value(f'mul nsw i64 {x}, {factor}')}, {offset}")

    def flat(self, point: Sequence[str], shape: Sequence[int]) -> str:
        position = "0"
        for variable, size in zip(point, shape):
            position = self.linear(position, size, variable)
        return position

    def text(self, header: str) -> str:
        return "\n".join([f"define {header} {{", *self._stack, *self.lines, "  ret void", "}"])


class _LoopFunction(_Function):
    """Point by point, or a tile of points at a time if memory runs across them."""

    def __init__(self, loop: Loop, declarations: dict[str, None]) -> None:
        super().__init__(declarations)
        self._loop = loop
        #: For each reduction: its memory, with a place for each point of a tile, and its dtype.
        self._totals: dict[int, tuple[str, DType]] = {}
        shape = loop.shape or (1,)
        self._tile = tile = min(_TILE, shape[-1]) if loop.across else 1
        with self.nest([*shape[:-1], -(-shape[-1] // tile)]) as (*outer, block):
            first, width = self.linear(block, tile, 0), str(tile)
            if shape[-1] % tile:
                left = self.value(f"sub i64 {shape[-1]}, {first}")
                width = self.apply("minimum", dtypes.int64, dtypes.int64, [left, width])
            for stage in loop.stages:
                for reduce in stage.reduces:
                    self._start(reduce, stage.body[reduce.value].dtype, width)
                with (
                    self.nest(loop.reduced if stage.inner else ()) as inner,
                    self._lanes(width) as lane,
                ):
                    point = [*outer, self.linear(lane, 1, first)][: len(loop.shape)]
                    self._stage(stage, [*point, *inner], lane)

    def _start(self, reduce: Reduce, dtype: DType, width: str) -> None:
        wide = dtypes.float64 if reduce.combine == "add" and dtype.kind == "f" else dtype
        self._totals[reduce.number] = self.local(f"[{self._tile} x {register_type(wide)}]"), wide
        start = self.cast(constant(reduce.identity, dtype), dtype, wide)
        with self._lanes(width) as lane:
            self.store(*self._totals[reduce.number], lane, start)

    def _stage(self, stage: Stage, point: Sequence[str], lane: str) -> None:
        body, names = stage.body, list[str]()
        for op, dtype, operands, detail in body:
            arguments = [names[operand] for operand in operands]
            if op == "constant":
                names.append(constant(detail, dtype))
            elif op == "variable":
                names.append(point[detail])
            elif op == "load":
                names.append(self.load(f"%b{detail}", dtype, arguments[0]))
            elif op == "total":
                totals, wide = self._totals[detail]
                names.append(self.cast(self.load(totals, wide, lane), wide, dtype))
            else:
                names.append(self.apply(op, dtype, body[operands[-1]].dtype, arguments))
        for buffer, index, value, combine in stage.stores:
            dtype, x = self._loop.buffers[buffer], names[value]
            if combine:
                before = self.load(f"%b{buffer}", dtype, names[index])
                x = self.apply(combine, dtype, dtype, [before, x])
            self.store(f"%b{buffer}", dtype, names[index], x)
        for number, value, combine, _, factor in stage.reduces:
            (totals, wide), dtype, term = self._totals[number], body[value].dtype, names[value]
            if factor is not None:
                term = self.apply("multiply", dtype, dtype, [term, names[factor]])
            operands = [self.load(totals, wide, lane), self.cast(term, dtype, wide)]
            # Reassociating lets the sum be vectorised. It is the same from run to run.
            flags = "reassoc " * (combine == "add" and dtype.kind == "f")
            self.store(totals, wide, lane, self.apply(combine, wide, wide, operands, flags))

    @contextmanager
    def _lanes(self, width: str) -> Iterator[str]:
        with self.nest([] if width == "1" else [width]) as lanes:
            yield lanes[0] if lanes else "0"


class _Stretch(_Function):
    """Runs steps in order. `%slots` is the call's table, and `%fixed` holds all other addresses."""

    def __init__(self, steps: Sequence[Native], program: Program, loops: dict[Loop, str]) -> None:
        super().__init__({})
        self._first_cell, self._loops = FIRST_CONSTANT + len(program.constants), loops
        self._numbers = [self.local("i32") for _ in range(6)]
        self._letters = [self.local("i8") for _ in range(2)]
        self._factors = [self.local("double") for _ in range(2)]
        #: The counter of each repeat that is running.
        self._counts: list[str] = []
        self._run(steps)

    def _run(self, steps: Sequence[Native]) -> None:
        for step in steps:
            if isinstance(step, Repeat):
                with self.counting(step.length) as count:
                    self._counts.append(count)
                    self._run(step.steps)
                    self._counts.pop()
            elif isinstance(step, Kernel):
                for loop, buffers in step.launches:
                    pointers = ", ".join(f"ptr {self._pointer(buffer)}" for buffer in buffers)
                    name = self._loops.setdefault(loop, f"@loop{len(self._loops)}")
                    self.lines.append(f"  call void {name}({pointers})")
            else:
                self._product(step)

    def _entry(self, table: str, position: int) -> str:
        return self.value(f"load ptr, ptr {self.address(table, dtypes.int64, str(position))}")

    def _pointer(self, buffer: Buffer) -> str:
        if part := buffer.part:
            count = self.linear(self._counts[part.depth], 1, part.phase) if part.stride else "0"
            count = self.value(f"urem i64 {count}, {part.period}") if part.period else count
            offset = self.linear(count, part.stride, part.offset)
            return self.address(self._pointer(part.whole), dtypes.uint8, offset)
        if buffer.role is Role.SCALAR:
            return self.address("%slots", dtypes.int64, str(buffer.place))
        if buffer.role is Role.TEMPORARY:
            return self.address(self._entry("%fixed", ARENA), dtypes.uint8, str(buffer.place))
        if buffer.is_fixed:
            first = self._first_cell if buffer.role is Role.CELL else FIRST_CONSTANT
            return self._entry("%fixed", first + buffer.place)
        return self._entry("%slots", buffer.place)

    def _product(self, step: Library) -> None:
        """BLAS is column-major, so it is asked for the transpose: b.T @ a.T."""
        tensors = *step.routine.operands, *step.routine.results
        left, right, result = layouts = [x for x in map(as_matrices, tensors) if x]
        dtype, (rows, inner), columns = tensors[0].dtype, tensors[0].shape[-2:], result.leading
        sizes = columns, rows, inner, right.leading, left.leading, columns
        for pointer, size in zip(self._numbers, sizes):
            self.lines.append(f"  store i32 {size}, ptr {pointer}")
        for pointer, layout in zip(self._letters, (right, left)):
            self.lines.append(f"  store i8 {ord('T' if layout.transposed else 'N')}, ptr {pointer}")
        for pointer, factor in zip(self._factors, (1.0, 0.0)):
            self.lines.append(f"  store {register_type(dtype)} {factor}, ptr {pointer}")
        gemm = self._entry("%fixed", SGEMM if dtype is dtypes.float32 else DGEMM)
        places = [(x.offset, layout.batch_stride) for x, layout in zip(tensors, layouts)]
        with self.counting(result.batch) as item:
            a, b, out = (
                self.address(self._pointer(buffer), dtype, self.linear(item, stride, offset))
                for buffer, (offset, stride) in zip(step.reads + step.writes, places)
            )
            (m, n, k, ldb, lda, ldc), (one, zero) = self._numbers, self._factors
            pointers = [*self._letters, m, n, k, one, b, ldb, a, lda, zero, out, ldc]
            self.lines.append(f"  call void {gemm}({', '.join(f'ptr {p}' for p in pointers)})")


def render(program: Program) -> str:
    """The module. Segment number n of the program, unless it is a call, is `@segment<n>`."""
    loops: dict[Loop, str] = {}
    declarations: dict[str, None] = {}
    functions = [
        _Stretch(segment, program, loops).text(
            f"void @segment{number}(ptr %slots, ptr %fixed) nounwind noinline optnone"
        )
        for number, segment in enumerate(program.segments())
        if not isinstance(segment, Call)
    ]
    for loop, name in loops.items():
        pointers = ", ".join(f"ptr noalias %b{n}" for n in range(len(loop.buffers)))
        header = f"internal void {name}({pointers}) nounwind noinline"
        functions.append(_LoopFunction(loop, declarations).text(header))
    return "\n\n".join([*functions, *declarations]) + "\n"
