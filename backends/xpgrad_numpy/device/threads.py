"""The threads that share large loops. They are native, and start when one first needs them.

Which thread does a task has no bearing on its result, so neither has their number.
"""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path

from llvmlite import binding as llvm

from xpgrad.core.cpu_count import usable_cores
from xpgrad.core.forks import after_fork
from xpgrad_numpy.device.llvm_lock import exclusively
from xpgrad_numpy.device.machine_code import MachineCode
from xpgrad_numpy.device.processor import host

#: The function of threads.ll that generated code calls, and how many threads it supports.
SHARE, _MOST_THREADS = "xpgrad_share", 256

_VARIABLES = ("XPGRAD_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_FROM_PYTHON = ("start_new_thread", "allocate_lock", "acquire_lock_timed", "release_lock")

#: One iteration of a busy wait. It is false after some tenths of a millisecond.
_PAUSE = """
{declaration}
define internal i1 @pause(i64 %spins) {{
  {instruction}
  %patient = icmp ult i64 %spins, {spins}
  ret i1 %patient
}}
"""
_X86_PAUSE = _PAUSE.format(
    declaration="declare void @llvm.x86.sse2.pause()",
    instruction="call void @llvm.x86.sse2.pause()",
    spins=2**13,
)
_PLAIN_PAUSE = _PAUSE.format(declaration="", instruction="", spins=2**19)


def thread_count() -> int:
    for name in _VARIABLES:
        first = os.environ.get(name, "").split(",")[0].strip()  # OpenMP has one for each level.
        if first.isdecimal() and int(first):
            return min(int(first), _MOST_THREADS)
    return min(usable_cores(), _MOST_THREADS)


def open_pool() -> None:
    """Lets code that calls `SHARE` be loaded."""
    exclusively(_load)


@functools.cache
def _load() -> None:
    for name in (f"PyThread_{name}" for name in _FROM_PYTHON):
        llvm.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    source = Path(__file__).with_suffix(".ll").read_text()
    code = MachineCode(source + (_X86_PAUSE if host().is_x86 else _PLAIN_PAUSE), host())
    reset = ctypes.CFUNCTYPE(None, ctypes.c_int64)(code.address("reset"))
    reset(thread_count())
    code.share_for_ever(SHARE)  # Workers are in it until the process ends.
    after_fork(lambda: reset(thread_count()))  # A child has none of its parent's threads.
