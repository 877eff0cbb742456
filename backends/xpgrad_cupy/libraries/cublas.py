"""Matmuls through cuBLASLt. CuPy's own cannot be captured, and are slow in half precision."""

from __future__ import annotations

import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from nvmath.bindings import cublasLt as lt

from xpgrad.compiler.kernel.buffers import ALIGNMENT
from xpgrad.compiler.kernel.tensors import BlasLayout, Tensor, as_matrices
from xpgrad.compiler.program.ir import Routine
from xpgrad_cupy.device.availability import is_out_of_memory
from xpgrad_cupy.libraries.faults import Attempt, KnownFaults
from xpgrad_cupy.libraries.plans import Declined, Plan, offset_bytes

#: What NVIDIA advises for Hopper. A plan asks only for what its algorithm uses.
_WORKSPACE_LIMIT = 32 * 2**20
#: How many suggestions to ask for when some of the first are known to be wrong.
_MANY = 64

# The values of cudaDataType and cublasComputeType_t, whose bindings are slow to import.
_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77

_CONFIG = lt.MatmulAlgoConfigAttribute
_DESCRIPTION = lt.MatmulDescAttribute
_LAYOUT = lt.MatrixLayoutAttribute
_PREFERENCE = lt.MatmulPreferenceAttribute


def _set(setter: Callable[..., None], target: int, attribute: int, value: Any) -> None:
    setter(target, attribute, ctypes.addressof(value), ctypes.sizeof(value))


def _configured(suggestion: bytes, attribute: int) -> int:
    """A 32-bit setting of the algorithm with which `suggestion` begins."""
    record = np.frombuffer(suggestion, lt.matmul_heuristic_result_dtype).copy()
    value, written = ctypes.c_int32(), ctypes.c_size_t()
    into = ctypes.addressof(value), ctypes.sizeof(value), ctypes.addressof(written)
    lt.matmul_algo_config_get_attribute(record.ctypes.data, attribute, *into)
    return value.value


def _alignment(tensor: Tensor, view: BlasLayout) -> int:
    """In bytes, of the start of every row."""
    steps = math.gcd(tensor.offset, view.leading, view.batch_stride)
    return math.gcd(ALIGNMENT, steps * tensor.dtype.itemsize)


class _Matmul:
    """cuBLAS is column-major, so it is asked for the transpose: D = b.T @ a.T + beta * C.

    A bias is added by an `epilogue`, or else is a C whose columns all lie in one place.
    """

    def __init__(self, handle: int, routine: Routine, epilogue: bool) -> None:
        a, b, *bias = routine.operands
        (out,) = routine.results
        self._routine = routine
        self._handle, self._epilogue, self._adds = handle, epilogue, bool(bias) and not epilogue
        self._offsets = [offset_bytes(x) for x in (*routine.operands, out)]
        self._is_half = out.dtype.itemsize == 2
        self._lock = threading.Lock()

        scale: np.dtype[Any]
        if out.dtype.name == "float64":
            compute, scale = _COMPUTE_64F, np.dtype("float64")
        else:
            is_rounded = dict(routine.params).get("tf32") and not self._is_half
            compute, scale = _COMPUTE_TF32 if is_rounded else _COMPUTE_32F, np.dtype("float32")
        self._factors = np.array([1, self._adds], scale)
        self._description = self._own(
            lt.matmul_desc_create(compute, _TYPES[scale.name]), lt.matmul_desc_destroy
        )
        first, second, result = map(as_matrices, (b, a, out))
        assert first and second and result
        self._describe(_DESCRIPTION.TRANSA, ctypes.c_int32(first.transposed))
        self._describe(_DESCRIPTION.TRANSB, ctypes.c_int32(second.transposed))
        if epilogue:
            self._describe(_DESCRIPTION.EPILOGUE, ctypes.c_uint32(lt.Epilogue.BIAS))
            # The heuristics look at the alignment of this address, and never read from it.
            self._describe(_DESCRIPTION.BIAS_POINTER, ctypes.c_void_p(ALIGNMENT + self._offsets[2]))
        added = result._replace(leading=0, batch_stride=0) if self._adds else result
        pairs = (b, first), (a, second), (out, added), (out, result)
        self._layouts = [self._layout(*pair) for pair in pairs]
        last = math.gcd(_alignment(out, result), *map(offset_bytes, bias))
        self._alignments = _alignment(b, first), _alignment(a, second), last, last

    def _own(self, pointer: int, destroy: Callable[[int], None]) -> int:
        weakref.finalize(self, destroy, pointer).atexit = False
        return pointer

    def _describe(self, attribute: int, value: Any) -> None:
        _set(lt.matmul_desc_set_attribute, self._description, attribute, value)

    def _layout(self, tensor: Tensor, view: BlasLayout) -> int:
        rows, columns = tensor.shape[-2:]
        sizes = (rows, columns) if view.transposed else (columns, rows)
        layout = lt.matrix_layout_create(_TYPES[tensor.dtype.name], *sizes, view.leading)
        if view.batch > 1:
            setter = lt.matrix_layout_set_attribute
            _set(setter, layout, _LAYOUT.BATCH_COUNT, ctypes.c_int32(view.batch))
            _set(setter, layout, _LAYOUT.STRIDED_BATCH_OFFSET, ctypes.c_int64(view.batch_stride))
        return self._own(layout, lt.matrix_layout_destroy)

    def plans(self, count: int, faults: KnownFaults) -> list[Plan]:
        """Plans for the first `count` suggestions that are not known to give wrong results."""
        for asked in (count, _MANY):
            found = self._suggestions(asked)
            sound = [x for x in found if not faults.of(self._attempt(x))]
            if len(sound) == len(found):
                break
        return [self.plan(x) for x in sound[:count]]

    def _attempt(self, suggestion: bytes) -> Attempt:
        algorithm, splits = (_configured(suggestion, x) for x in (_CONFIG.ID, _CONFIG.SPLITK_NUM))
        return Attempt(self._routine, algorithm, splits, broadcasts_c=self._adds)

    def _suggestions(self, count: int) -> list[bytes]:
        preference = self._own(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        # The other schemes add up the parts of a split inner axis in the result's own type.
        schemes = lt.ReductionScheme.COMPUTE_TYPE if self._is_half else lt.ReductionScheme.MASK
        settings: dict[int, Any] = {
            _PREFERENCE.MAX_WORKSPACE_BYTES: ctypes.c_uint64(_WORKSPACE_LIMIT),
            _PREFERENCE.REDUCTION_SCHEME_MASK: ctypes.c_uint32(schemes),
        }
        for letter, alignment in zip("ABCD", self._alignments):
            settings[_PREFERENCE[f"MIN_ALIGNMENT_{letter}_BYTES"]] = ctypes.c_uint32(alignment)
        for attribute, value in settings.items():
            _set(lt.matmul_preference_set_attribute, preference, attribute, value)
        found, length = np.zeros(count, lt.matmul_heuristic_result_dtype), ctypes.c_int()
        problem = self._handle, self._description, *self._layouts
        try:
            lt.matmul_algo_get_heuristic(
                *problem, preference, count, found.ctypes.data, ctypes.addressof(length)
            )
        except lt.cuBLASLtError as error:
            if is_out_of_memory(error):
                raise
            return []
        return [x.tobytes() for x in found[: length.value] if not x["state"]]

    def plan(self, suggestion: bytes) -> Plan:
        """`suggestion` is a cublasLtMatmulHeuristicResult_t, which begins with its algorithm."""
        record = np.frombuffer(suggestion, lt.matmul_heuristic_result_dtype).copy()
        workspace_bytes = int(record["workspace_size"][0])
        alpha = self._factors.ctypes.data
        beta = alpha + self._factors.itemsize
        first, second, added, result = self._layouts

        def launch(addresses: Sequence[int], stream: int) -> None:
            a, b, *bias, out = (x + offset for x, offset in zip(addresses, self._offsets))
            c = bias[0] if self._adds else out
            arrays = alpha, b, first, a, second, beta, c, added, out, result
            workspace = addresses[-1] if workspace_bytes else 0, workspace_bytes
            with self._lock:
                if self._epilogue:
                    self._describe(_DESCRIPTION.BIAS_POINTER, ctypes.c_void_p(bias[0]))
                algorithm = record.ctypes.data
                lt.matmul(self._handle, self._description, *arrays, algorithm, *workspace, stream)

        name = f"cuBLASLt algorithm {int.from_bytes(suggestion[:4], 'little')}"
        return Plan(name, workspace_bytes, launch, lambda: bytes([self._epilogue]) + suggestion)


class Cublas:
    """Plans matmuls on the device that is current."""

    def __init__(self, card: int) -> None:
        self._handle = lt.create()
        self._faults = KnownFaults("cuBLASLt", lt.get_version(), card)
        self.version = self._faults.key

    def candidates(self, routine: Routine, count: int) -> list[Plan]:
        for epilogue in (True, False) if len(routine.operands) == 3 else (False,):
            if plans := _Matmul(self._handle, routine, epilogue).plans(count, self._faults):
                return plans
        raise Declined(f"cuBLASLt has no sound algorithm for {routine}")

    def restore(self, routine: Routine, saved: bytes) -> Plan:
        return _Matmul(self._handle, routine, bool(saved[0])).plan(saved[1:])
