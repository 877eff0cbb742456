"""A program as LLVM IR: a function for each loop and each procedure, and one for its steps."""

from __future__ import annotations

from collections.abc import Sequence

from xpgrad.compiler.kernel.buffers import Buffer, Role
from xpgrad.compiler.kernel.ir import Kernel, Loop
from xpgrad.compiler.procedure.ir import Procedure
from xpgrad.compiler.program.ir import (
    HostCall,
    LibraryCall,
    ProcedureCall,
    Program,
    Repeat,
    Step,
    Switch,
    leaves,
)
from xpgrad.core import dtypes
from xpgrad_numpy.codegen.access import Memory
from xpgrad_numpy.codegen.functions import Count, Function, Variable
from xpgrad_numpy.codegen.host_calls import PRELUDE, Control, Fuel, call_python, return_if_stopped
from xpgrad_numpy.codegen.instructions import Register, literals
from xpgrad_numpy.codegen.loops import SPAN, Tasks, write_loop
from xpgrad_numpy.codegen.procedures import write_procedure
from xpgrad_numpy.codegen.tiles import write_matmul
from xpgrad_numpy.device.processor import Processor
from xpgrad_numpy.device.threads import SHARE

#: After its own words, the control block has the arena, host calls, constants and cells.
_ARENA = len(Control)
#: This many instructions take a microsecond or two.
_BRIEF = 2**13
#: As many instructions as to call a function from the steps, and to call Python.
_CALL, _PYTHON = 16, 2**12


class LlvmModule:
    """Its function `enter` takes the call's table and the control block, and runs the program."""

    def __init__(self, program: Program, processor: Processor) -> None:
        self.processor, self.declarations = processor, dict[str, None]()
        self.host_calls = [x for x in leaves(program.steps) if isinstance(x, HostCall)]
        self.first_constant = _ARENA + 1 + len(self.host_calls)
        self.first_cell = self.first_constant + len(program.constants)
        self._loops: dict[Loop | Procedure, tuple[str, Tasks]] = {}
        self._functions: list[str] = []
        #: About how many instructions a call runs.
        self.work = self.work_of(program.steps)
        header = "internal void @steps(ptr %slots, ptr %control) nounwind noinline optnone"
        self._functions.append(_Steps(program.steps, self).text(header))

    @property
    def source(self) -> str:
        return "\n\n".join([*self._functions, PRELUDE, *self.declarations]) + "\n"

    @property
    def uses_threads(self) -> bool:
        return any(tasks.worth > 1 for _, tasks in self._loops.values())

    @property
    def is_brief(self) -> bool:
        """Whether running it takes less time than calling it from Python does."""
        is_bounded = all(x.is_bounded for x in self._loops if isinstance(x, Procedure))
        return self.work < _BRIEF and is_bounded

    def work_of(self, steps: Sequence[Step], with_loops: bool = True) -> int:
        total = 0
        for step in steps:
            if isinstance(step, Kernel):
                total += sum(self.function(x.loop)[1].work for x in step.launches)
            elif isinstance(step, ProcedureCall):
                total += self.function(step.procedure)[1].work
            elif isinstance(step, LibraryCall):
                total += _library_work(step)
            elif isinstance(step, Repeat):
                total += with_loops * step.length * self.work_of(step.steps)
            elif isinstance(step, Switch):
                total += max(self.work_of(branch, with_loops) for branch in step.branches)
        return total

    def function(self, code: Loop | Procedure) -> tuple[str, Tasks]:
        """Defines the function that runs a range of its tasks, and gives its name."""
        if code not in self._loops:
            name = f"@{code.name}.{len(self._loops)}"
            body, entry = (Function(self.declarations, self.processor) for _ in range(2))
            # Only a parameter can promise that it overlaps no other.
            if isinstance(code, Procedure):
                tasks = write_procedure(body, code)
                pointers = [*(f"ptr noalias %b{n}" for n in code.buffers), "ptr %control"]
            else:
                tasks = (write_matmul if code.tiled else write_loop)(body, code)
                pointers = [f"ptr noalias %b{n}" for n in range(len(code.buffers))]
            span = [f"i64 {x}" for x in SPAN]
            loaded = [f"ptr {_entry(entry, '%table', n)}" for n in range(len(pointers))]
            entry.do(f"call void {name}.body({', '.join(span + loaded)})")
            header = "internal void {}({}) nounwind noinline".format
            self._functions.append(body.text(header(f"{name}.body", ", ".join(span + pointers))))
            self._functions.append(entry.text(header(name, ", ".join(["ptr %table", *span]))))
            self._loops[code] = name, tasks
        return self._loops[code]


def _library_work(call: LibraryCall) -> int:
    """A factorisation passes over its matrix once for each row, with wide vectors."""
    rows = min(call.routine.operands[0].shape[1:])
    return max(x.size for x in call.reads) * (_CALL + rows // 8)


def _entry(f: Function, table: str, position: int) -> str:
    return f.value(f"load ptr, ptr {f.address(table, dtypes.int64, position)}")


class _Steps(Function):
    """Runs steps in order. `%slots` is the call's table, and `%control` has all other addresses."""

    def __init__(self, steps: Sequence[Step], module: LlvmModule) -> None:
        super().__init__(module.declarations, module.processor)
        self._module, self._arena = module, _entry(self, "%control", _ARENA)
        self._host_calls = {id(x): _ARENA + n for n, x in enumerate(module.host_calls, 1)}
        #: The arrays that pass loops their buffers, by length.
        self._tables: dict[int, str] = {}
        self._run(steps, [])

    def _run(self, steps: Sequence[Step], counts: Sequence[Count]) -> None:
        """`counts` has the counter of each repeat that is running."""
        for step in steps:
            if isinstance(step, Kernel):
                for loop, buffers in step.launches:
                    self._launch(loop, [self._pointer(x, counts) for x in buffers])
            elif isinstance(step, ProcedureCall):
                pointers = [self._pointer(x, counts) for x in step.reads + step.writes]
                self._launch(step.procedure, [*pointers, "%control"])
                return_if_stopped(self, "%control")
            elif isinstance(step, LibraryCall):
                from xpgrad_numpy.codegen.lapack.calls import write_call

                pointers = [self._pointer(x, counts) for x in step.reads + step.writes[:-1]]
                write_call(self, step.routine, pointers)
            elif isinstance(step, Repeat):
                self._repeat(step, counts)
            elif isinstance(step, Switch):
                index = self._load(step.reads[0], counts).name
                for number, branch in enumerate(step.branches):
                    with self.when(index, "eq", number):
                        self._run(branch, counts)
            else:
                call_python(self, "%control", self._host_calls[id(step)])

    def _repeat(self, repeat: Repeat, counts: Sequence[Count]) -> None:
        counter = Variable(self, literals([0], dtypes.int64))
        with self.forever() as leave_unless:
            count, end = counter.get(), literals([repeat.length], dtypes.int64)
            leave_unless(self.apply("less", count, end, dtype=dtypes.bool_))
            if repeat.flag:
                leave_unless(self._load(repeat.flag, counts))
            self._run(repeat.steps, [*counts, count.name])
            counter.set(self.apply("add", count, literals([1], dtypes.int64)))
            calls = sum(_PYTHON if isinstance(x, HostCall) else _CALL for x in leaves(repeat.steps))
            fuel = Fuel(self, "%control")
            fuel.burn(1 + calls + self._module.work_of(repeat.steps, with_loops=False))
            fuel.save()

    def _load(self, buffer: Buffer, counts: Sequence[Count]) -> Register:
        return Memory(self, self._pointer(buffer, counts), buffer.dtype).read(0)

    def _launch(self, code: Loop | Procedure, pointers: Sequence[str]) -> None:
        if (size := len(pointers)) not in self._tables:
            self._tables[size] = self.array(dtypes.int64, size)
        table, (name, tasks) = self._tables[size], self._module.function(code)
        for n, pointer in enumerate(pointers):
            self.do(f"store ptr {pointer}, ptr {self.address(table, dtypes.int64, n)}")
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
            first = (
                self._module.first_cell if buffer.role is Role.CELL else self._module.first_constant
            )
            return _entry(self, "%control", first + buffer.place)
        return _entry(self, "%slots", buffer.place)
