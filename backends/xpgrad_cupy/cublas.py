"""Products through a cuBLAS handle of our own: CuPy refuses to use its one during capture."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import cupy
from nvmath.bindings import cublas

from xpgrad.compiler.program import Product
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType

#: What NVIDIA advises for Hopper, and more than older cards need.
_WORKSPACE_BYTES = 32 * 2**20

# For each dtype: its cudaDataType, a compute type that never rounds to TF32, and one and zero.
_TYPES: dict[DType, tuple[int, Any, Any]] = {
    dtypes.float32: (0, cublas.ComputeType.COMPUTE_32F, (ctypes.c_float * 2)(1, 0)),
    dtypes.float64: (1, cublas.ComputeType.COMPUTE_64F, (ctypes.c_double * 2)(1, 0)),
}


class Cublas:
    """One device's handle. The caller keeps two threads from using it at once."""

    def __init__(self) -> None:
        self._handle = cublas.create()
        # Without one, cuBLAS would allocate during capture.
        self._workspace = cupy.empty(_WORKSPACE_BYTES, cupy.uint8)

    def launcher(self, step: Product, addresses: Sequence[int]) -> Callable[[Any], None]:
        """cuBLAS is column-major, so it is asked for the transpose: b.T @ a.T."""
        dtype = step.buffers[2].dtype
        kind, compute, factors = _TYPES[dtype]
        one, zero = ctypes.addressof(factors), ctypes.addressof(factors) + dtype.itemsize
        a, b = (
            (address + layout.offset * dtype.itemsize, kind, layout.leading, layout.batch_stride)
            for address, layout in zip(addresses, (step.a, step.b))
        )
        out = addresses[2], kind, step.columns, step.rows * step.columns
        sizes = int(step.b.transposed), int(step.a.transposed), step.columns, step.rows, step.inner
        rest: tuple[int, ...]
        if step.batch == 1:
            gemm, rest = cublas.gemm_ex, (*b[:3], *a[:3], zero, *out[:3])
        else:
            gemm, rest = cublas.gemm_strided_batched_ex, (*b, *a, zero, *out, step.batch)

        def launch(stream: Any) -> None:
            cublas.set_stream(self._handle, int(stream))  # This resets the workspace.
            cublas.set_workspace(self._handle, self._workspace.data.ptr, _WORKSPACE_BYTES)
            gemm(self._handle, *sizes, one, *rest, compute, cublas.GemmAlgo.DEFAULT)

        return launch
