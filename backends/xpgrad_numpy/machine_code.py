"""From LLVM IR to functions that can be called, and the addresses of BLAS for them to call."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

from llvmlite import binding as llvm

from xpgrad.compiler.cache import cached

#: LLVM's global context is not made for two threads at once.
_lock = threading.Lock()


@functools.cache
def _host() -> tuple[str, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return (
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
    )


def _target_machine() -> Any:
    triple, cpu, features = _host()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)


def _optimised(source: str) -> bytes:
    machine, context = _target_machine(), llvm.create_context()
    with llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = True
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        return bytes(machine.emit_object(module))


class MachineCode:
    """A compiled module, loaded for as long as this object lives."""

    def __init__(self, source: str) -> None:
        with _lock:
            code = cached(
                f"{llvm.llvm_version_info} {_host()}\n{source}", lambda: _optimised(source)
            )
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def function(self, name: str) -> Callable[[Any, Any], None]:
        """A function of two pointers, which runs without the GIL."""
        kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        return kind(self._engine.get_function_address(name))


@functools.cache
def blas_address(name: str) -> int:
    """Where SciPy's copy of a BLAS routine is. It takes 32-bit sizes, each by pointer."""
    from scipy.linalg import cython_blas

    capsule = cython_blas.__pyx_capi__[name]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    label = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return int(pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, label))
