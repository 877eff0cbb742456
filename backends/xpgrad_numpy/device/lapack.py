"""The routines of SciPy's BLAS and LAPACK, as symbols that generated code can call."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from llvmlite import binding as llvm

from xpgrad_numpy.device.llvm_lock import exclusively

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _capsule(routine: str) -> Any:
    """It is named by the routine's C signature."""
    from scipy.linalg import cython_blas, cython_lapack

    return (vars(cython_blas)["__pyx_capi__"] | vars(cython_lapack)["__pyx_capi__"])[routine]


@functools.cache
def takes_int32() -> bool:
    """SciPy can also be built with 64-bit integers."""
    return bool(_capsule_name(_capsule("dgetrf")).startswith(b"void (int *"))


@functools.cache
def symbol(routine: str) -> str:
    """Links the routine. Cached code holds its name, since its address changes."""
    capsule, name = _capsule(routine), f"xpgrad_{routine}"
    exclusively(llvm.add_symbol, name, _capsule_pointer(capsule, _capsule_name(capsule)))
    return name
