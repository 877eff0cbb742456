"""A program as LLVM IR: a function for each loop, and one for each segment."""

from __future__ import annotations

from collections.abc import Sequence

from xpgrad.compiler.kernel.buffers import Buffer, Role
from xpgrad.compiler.kernel.ir import Kernel, Launch, Loop
from xpgrad.compiler.program.ir import HostFallback, Program, Repeat, Step
from xpgrad.core import dtypes
from xpgrad_numpy.codegen.functions import Count, Function
from xpgrad_numpy.codegen.loops import SPAN, Tasks, write_loop
from xpgrad_numpy.codegen.tiles import write_matmul
from xpgrad_numpy.device.processor import Processor
from xpgrad_numpy.device.threads import SHARE

#: The second table has the arena, then the constants, then the cells.
_ARENA, _FIRST_CONSTANT = range(2)
#: This many instructions take a microsecond or two.
_BRIEF = 2**13


class LlvmModule:
    """Segment n of the program, unless it is a host fallback, is the function `segment<n>`."""

    def __init__(self, program: Program, processor: Processor) -> None:
        self.processor, self.declarations = processor, dict[str, None]()
        self.first_cell = _FIRST_CONSTANT + len(program.constants)
        self._loops: dict[Loop, tuple[str, Tasks]] = {}
        self._functions: list[str] = []
        for number, segment in enumerate(program.segments()):
            if not isinstance(segment, HostFallback):
                header = f"void @segment{number}(ptr %slots, ptr %fixed) nounwind noinline optnone"
                self._functions.append(_Segment(segment, self).text(header))
        #: About how many instructions a call runs.
        self.work = self._work(program.steps)

    @property
    def source(self) -> str:
        return "\n\n".join([*self._functions, *self.declarations]) + "\n"

    @property
    def uses_threads(self) -> bool:
        return any(tasks.worth > 1 for _, tasks in self._loops.values())

    @property
    def is_brief(self) -> bool:
        """Whether running it takes less time than calling it from Python does."""
        return self.work < _BRIEF

    def _work(self, steps: Sequence[Step]) -> int:
        repeated = (x.length * self._work(x.steps) for x in steps if isinstance(x, Repeat))
        launches = (launch for x in steps if isinstance(x, Kernel) for launch in x.launches)
        return sum(repeated) + sum(self.function(x.loop)[1].work for x in launches)

    def function(self, loop: Loop) -> tuple[str, Tasks]:
        """Defines the function that runs a range of the loop's tasks, and gives its name."""
        if loop not in self._loops:
            name = f"@{loop.name}.{len(self._loops)}"
            body, entry = (Function(self.declarations, self.processor) for _ in range(2))
            tasks = (write_matmul if loop.tiled else write_loop)(body, loop)
            # Only a parameter can promise that it overlaps no other.
            span, buffers = [f"i64 {x}" for x in SPAN], range(len(loop.buffers))
            parameters = ", ".join([*span, *(f"ptr noalias %b{n}" for n in buffers)])
            arguments = ", ".join([*span, *(f"ptr {_entry(entry, '%table', n)}" for n in buffers)])
            entry.do(f"call void {name}.body({arguments})")
            header = "internal void {}({}) nounwind noinline".format
            self._functions.append(body.text(header(f"{name}.body", parameters)))
            self._functions.append(entry.text(header(name, ", ".join(["ptr %table", *span]))))
            self._loops[loop] = name, tasks
        return self._loops[loop]


def _entry(f: Function, table: str, position: int) -> str:
    return f.value(f"load ptr, ptr {f.address(table, dtypes.int64, position)}")


class _Segment(Function):
    """Runs steps in order. `%slots` is the call's table, and `%fixed` holds all other addresses."""

    def __init__(self, steps: Sequence[Step], module: LlvmModule) -> None:
        super().__init__(module.declarations, module.processor)
        self._module, self._arena = module, _entry(self, "%fixed", _ARENA)
        #: The arrays that pass loops their buffers, by length.
        self._tables: dict[int, str] = {}
        self._run(steps, [])

    def _run(self, steps: Sequence[Step], counts: Sequence[Count]) -> None:
        """`counts` has the counter of each repeat that is running."""
        for step in steps:
            if isinstance(step, Repeat):
                with self.counting(step.length) as count:
                    self._run(step.steps, [*counts, count])
            else:
                assert isinstance(step, Kernel)
                for launch in step.launches:
                    self._launch(launch, counts)

    def _launch(self, launch: Launch, counts: Sequence[Count]) -> None:
        if (size := len(launch.buffers)) not in self._tables:
            self._tables[size] = self.array(dtypes.int64, size)
        table, (name, tasks) = self._tables[size], self._module.function(launch.loop)
        for n, buffer in enumerate(launch.buffers):
            place = self.address(table, dtypes.int64, n)
            self.do(f"store ptr {self._pointer(buffer, counts)}, ptr {place}")
        if tasks.worth > 1:
            job = f"ptr {name}", f"ptr {table}", f"i64 {tasks.number}", f"i64 {tasks.worth}"
            self.do(self.call(SHARE, "void", *job))
        else:
            self.do(f"call void {name}(ptr {table}, i64 0, i64 {tasks.number})")

    def _pointer(self, buffer: Buffer, counts: Sequence[Count]) -> str:
        if part := buffer.slice:
            count = self.linear(counts[part.depth], 1, part.start) if part.stride else 0
            count = self.divided(count, part.period)[1] if part.period else count
            offset = self.linear(count, part.stride, part.offset)
            return self.address(self._pointer(part.whole, counts), dtypes.uint8, offset)
        if buffer.role is Role.SCALAR:
            return self.address("%slots", dtypes.int64, buffer.place)
        if buffer.role is Role.TEMPORARY:
            return self.address(self._arena, dtypes.uint8, buffer.place)
        if buffer.is_fixed:
            first = self._module.first_cell if buffer.role is Role.CELL else _FIRST_CONSTANT
            return _entry(self, "%fixed", first + buffer.place)
        return _entry(self, "%slots", buffer.place)
