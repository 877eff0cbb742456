"""How generated code calls Python: for a host call, and now and then to let Ctrl-C in.

A program is entered with the GIL and lets go of it, as a C extension would. If Python raises, the
exception stays set on the thread, every function returns at once, and ctypes raises it.
"""

from __future__ import annotations

import ctypes
import functools
from enum import IntEnum

from llvmlite import binding as llvm

from xpgrad.core import dtypes
from xpgrad_numpy.codegen.access import Memory
from xpgrad_numpy.codegen.functions import Function, Variable
from xpgrad_numpy.codegen.instructions import Register, literals
from xpgrad_numpy.device.llvm_lock import exclusively


class Control(IntEnum):
    """The first words of the control block. Addresses follow them."""

    STOPPED = 0  # Whether Python has raised.
    THREAD_STATE = 1
    THREAD = 2  # The identifier of the thread that called.
    FUEL = 3  # The instructions that are left until the next poll.
    POLL = 4  # A Python function that lets signal handlers run.
    NO_CONVERGENCE = 5  # One that raises, for a routine of LAPACK that has given up.


#: So many instructions take some ten milliseconds, or far longer on subnormal numbers.
_FULL_TANK = 2**25

_FROM_PYTHON = (
    *("PyEval_SaveThread", "PyEval_RestoreThread", "PyThread_get_thread_ident"),
    *("PyObject_CallNoArgs", "Py_DecRef"),
)
#: An identifier is an unsigned long.
_IDENT = f"i{8 * ctypes.sizeof(ctypes.c_ulong)}"

#: `call_python` calls the function in a slot, unless this is a worker, and tells whether to stop.
PRELUDE = f"""declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare {_IDENT} @PyThread_get_thread_ident()
declare ptr @PyObject_CallNoArgs(ptr)
declare void @Py_DecRef(ptr)

define internal i1 @call_python(ptr %control, i64 %slot) nounwind noinline cold {{
start:
  %stopped = load atomic i64, ptr %control monotonic, align 8
  %running = icmp eq i64 %stopped, 0
  %thread = call {_IDENT} @PyThread_get_thread_ident()
  %caller.place = getelementptr i64, ptr %control, i64 {Control.THREAD}
  %caller = load {_IDENT}, ptr %caller.place
  %is_caller = icmp eq {_IDENT} %thread, %caller
  %may_call = and i1 %running, %is_caller
  br i1 %may_call, label %call, label %skip
skip:
  %stop = xor i1 %running, true
  ret i1 %stop
call:
  %state.place = getelementptr ptr, ptr %control, i64 {Control.THREAD_STATE}
  %state = load ptr, ptr %state.place
  %function.place = getelementptr ptr, ptr %control, i64 %slot
  %function = load ptr, ptr %function.place
  call void @PyEval_RestoreThread(ptr %state)
  %result = call ptr @PyObject_CallNoArgs(ptr %function)
  call void @Py_DecRef(ptr %result)
  call ptr @PyEval_SaveThread()
  %raised = icmp eq ptr %result, null
  %word = zext i1 %raised to i64
  store atomic i64 %word, ptr %control monotonic, align 8
  ret i1 %raised
}}

define void @enter(ptr %slots, ptr %control) nounwind noinline optnone {{
  store i64 0, ptr %control
  %thread = call {_IDENT} @PyThread_get_thread_ident()
  %caller.place = getelementptr i64, ptr %control, i64 {Control.THREAD}
  store {_IDENT} %thread, ptr %caller.place
  %fuel.place = getelementptr i64, ptr %control, i64 {Control.FUEL}
  store i64 {_FULL_TANK}, ptr %fuel.place
  %state = call ptr @PyEval_SaveThread()
  %state.place = getelementptr ptr, ptr %control, i64 {Control.THREAD_STATE}
  store ptr %state, ptr %state.place
  call void @steps(ptr %slots, ptr %control)
  call void @PyEval_RestoreThread(ptr %state)
  ret void
}}"""


@functools.cache
def link_python() -> None:
    """Lets code that has the `PRELUDE` be loaded."""
    for name in _FROM_PYTHON:
        address = ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value
        exclusively(llvm.add_symbol, name, address)


def return_if(f: Function, condition: Register) -> None:
    with f.branch(condition, is_rare=True):
        f.leave()


def call_python(f: Function, control: str, slot: int) -> None:
    raised = f.value(f"call i1 @call_python(ptr {control}, i64 {slot})")
    return_if(f, Register(raised, dtypes.bool_))


def return_if_stopped(f: Function, control: str) -> None:
    word = f.value(f"load atomic i64, ptr {control} monotonic, align 8")
    return_if(f, Register(f.value(f"icmp ne i64 {word}, 0"), dtypes.bool_))


class Fuel:
    """Counts the instructions that a function runs, and polls whenever a tankful has gone.

    The count passes from function to function through the control block. Threads race for that
    word, which can only move a poll.
    """

    def __init__(self, f: Function, control: str) -> None:
        self._f, self._control = f, control
        self._word = Memory(f, control, dtypes.int64).part(Control.FUEL.value).pointer
        left = f.value(f"load atomic i64, ptr {self._word} monotonic, align 8")
        self._left = Variable(f, Register(left, dtypes.int64))

    def save(self) -> None:
        self._f.do(f"store atomic {self._left.get()}, ptr {self._word} monotonic, align 8")

    def poll(self) -> None:
        call_python(self._f, self._control, Control.POLL.value)

    def burn(self, instructions: int) -> None:
        f, spent = self._f, literals([min(instructions, _FULL_TANK)], dtypes.int64)
        self._left.set(left := f.apply("subtract", self._left.get(), spent))
        is_empty = f.apply("less_equal", left, literals([0], dtypes.int64), dtype=dtypes.bool_)
        with f.branch(is_empty, is_rare=True):
            self._left.set(literals([_FULL_TANK], dtypes.int64))
            self.poll()
