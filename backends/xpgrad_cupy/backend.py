"""CuPy, where it is faster than the generic path or differs from NumPy."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np
from array_api_compat import cupy as namespace

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Link, Native
from xpgrad.core.checkup import Diagnosis
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.forks import ForkSafeLock, cached_property
from xpgrad.core.plain_arrays import require_plain
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import PRIMITIVES, Value
from xpgrad.graph.task import Executable, Task
from xpgrad.ops.elementwise import Elementwise
from xpgrad_cupy.codegen.target import TARGET
from xpgrad_cupy.device.cards import cards, is_in_use
from xpgrad_cupy.device.current import Current, synchronize
from xpgrad_cupy.device.features import check_compiler
from xpgrad_cupy.device.memory import make_room, with_room
from xpgrad_cupy.device.streams import StreamOrder
from xpgrad_cupy.eager import elementwise, linalg, special
from xpgrad_cupy.eager.library_calls import through_libraries
from xpgrad_cupy.libraries.layouts import ATTENTIONS, CONVOLUTIONS
from xpgrad_cupy.libraries.planner import Libraries
from xpgrad_cupy.runtime.nccl import Nccl
from xpgrad_cupy.runtime.uploads import WORTH_OVERLAPPING, Uploads

if TYPE_CHECKING:
    from xpgrad_cupy.runtime.queue import Queue


@functools.cache
def _generated(name: str, kinds: tuple[DType, ...]) -> Any:
    """One CuPy kernel for an elementwise primitive."""
    code, result = elementwise.source(name, kinds)
    inputs = ", ".join(f"{dtype} x{n}" for n, dtype in enumerate(kinds))
    options = {"options": ("--fmad=false",), "preamble": elementwise.PREAMBLE}
    return cupy.ElementwiseKernel(inputs, f"{result} y", code, f"xpgrad_{name}", **options)


def _through_generated(lib: Backend, name: str) -> Callable[..., Native]:
    def run(*xs: Native) -> Native:
        if xs[-1].dtype.kind == "c":
            return PRIMITIVES[name].impl(lib, *map(cupy.asarray, xs))
        return _generated(name, tuple(dtypes.canonical(x.dtype) for x in xs))(*xs)

    return run


def _power(lib: Backend, base: Native, exponent: Native) -> Native:
    if isinstance(exponent, np.generic) and exponent in (1, 2):  # CUDA's is not exact even here.
        return base if exponent == 1 else base * base
    return _through_generated(lib, "pow")(base, exponent)


def _matmul_without_tf32(a: Native, b: Native, **_: bool) -> Native:
    if a.dtype != np.float32:
        return cupy.matmul(a, b)
    return cupy.matmul(a.astype(np.float64), b.astype(np.float64)).astype(np.float32)


@functools.cache
def _can_compile(index: int) -> bool:
    try:
        check_compiler(cards()[index])
    except Diagnosis as diagnosis:
        warnings.warn(f"jit runs op by op on gpu:{index}. {diagnosis}", stacklevel=2)
        return False
    return True


class CuPyBackend(Backend):
    most_guarded_scores = 2**22

    def __init__(self, index: int) -> None:
        super().__init__(namespace, cupy.cuda.Device(index))
        self.current = functools.partial(Current, index)
        self._order, self._mutex = StreamOrder(), ForkSafeLock(threading.RLock)
        self._nccl = Nccl()
        for name, op in PRIMITIVES.items():
            if elementwise.is_generated(op):
                self.implementations[name] = _through_generated(self, name)
        self.implementations |= linalg.IMPLEMENTATIONS | special.IMPLEMENTATIONS
        self.implementations.update(
            cast=lambda x, *, dtype: x.astype(dtype),
            pow=functools.partial(_power, self),
            reshape=lambda x, *, shape: x.reshape(shape),
            scatter_add=functools.partial(self._scatter, "scatter_add", cupy.add),
            scatter_max=functools.partial(self._scatter, "scatter_max", cupy.maximum),
            where=lambda mask, a, b: cupy.where(cupy.asarray(mask), a, b),
        )
        if os.environ.get("CUPY_TF32", "0") != "0":
            self.implementations["matmul"] = _matmul_without_tf32
        for name in ("matmul", *CONVOLUTIONS, *ATTENTIONS):
            op = PRIMITIVES[name]
            fallback = self.implementations.get(name, functools.partial(op.impl, self))
            self.implementations[name] = through_libraries(self.libraries, op, fallback)
            self.unwidened.add(name)

    @cached_property
    def libraries(self) -> Libraries:
        return Libraries(self.native_device.id)

    def replaces(self, op: Primitive, args: Sequence[Value], params: dict[str, Any]) -> bool:
        is_overridden = super().replaces(op, args, params)
        return is_overridden or self.libraries.layouts(op.name, args, params) is not None

    def _scatter(self, name: str, ufunc: Any, x: Native, positions: Native, rows: Native) -> Native:
        # Only where the card has an atomic. CuPy's own maximum of float64 rounds to float32.
        has_atomic = x.dtype.kind in ("iuf" if name == "scatter_add" else "iu")
        if not has_atomic or x.dtype.itemsize < TARGET.narrowest_scatter:
            return PRIMITIVES[name].impl(self, x, positions, rows)
        result = x.copy()
        ufunc.at(result, positions, rows)
        return result

    def dtype(self, dtype: DType) -> Any:
        return dtype

    def describe(self, array: Native) -> tuple[Shape, DType]:
        if type(array) is not cupy.ndarray:
            require_plain(array)
        return array.shape, dtypes.canonical(array.dtype)

    def upload(self, host: Native) -> Native:
        with self.current():
            return cupy.asarray(np.asarray(host), order="C")

    @cached_property
    def _uploads(self) -> Uploads:
        return Uploads()

    def start_upload(self, host: Native) -> Callable[[], Native]:
        if host.nbytes < WORTH_OVERLAPPING:
            return super().start_upload(host)
        with self.current():
            return with_room(lambda: self._uploads.start(host))

    def download(self, array: Native) -> Native:
        with self.current():
            return with_room(array.get)

    def copy(self, array: Native) -> Native:
        with self.current():
            return with_room(array.copy)

    def assign(self, target: Native, source: Native) -> None:
        with self.current():
            with_room(cupy.copyto, target, source)

    def same_bits(self, first: Native, second: Native) -> bool:
        with self.current():
            if dtypes.is_half(first.dtype):  # The standard's functions do not know bfloat16.
                first, second = first.view(np.uint16), second.view(np.uint16)
            return super().same_bits(first, second)

    def adopt(self, op: Primitive, host: Native) -> Native:
        # A ufunc takes a NumPy scalar by value, which saves a transfer.
        by_value = isinstance(op, Elementwise) and op.fuses and not dtypes.is_half(host.dtype)
        return host[()] if by_value and not host.shape else self.upload(host)

    def run(self, op: Primitive, operands: Sequence[Native], params: dict[str, Any]) -> Native:
        with self.current():
            needs_dtype = op.computes or op.multiple_results
            if needs_dtype or op.name in ("cast", "transfer", *self.overrides):
                return with_room(super().run, op, operands, params)
            # Some of CuPy's functions turn bfloat16 into float32, so it is moved as bits.
            half = next((x.dtype for x in operands if x.dtype.kind == "V"), None)
            bits = [x.view(np.uint16) if x.dtype.kind == "V" else x for x in operands]
            result = with_room(super().run, op, bits, params)
            return result if half is None else result.view(half)

    def order_streams(self, finish: bool = False) -> None:
        with self.current():
            self._order.follow()
            if finish:
                cupy.cuda.get_current_stream().synchronize()

    def execution_lock(self) -> ForkSafeLock:
        return self._mutex

    def link(self) -> Link:
        return self._nccl

    def synchronize(self) -> None:
        if is_in_use(self.native_device.id):  # Or to wait for it would start to use it.
            with self.current():
                synchronize()

    @cached_property
    def queue(self) -> Queue:
        from xpgrad_cupy.runtime.queue import Queue

        return Queue(self.native_device.id, self._mutex, self._order)

    def compile(self, task: Task) -> Executable | None:
        with self.current():
            if not _can_compile(self.native_device.id):
                return None
            from xpgrad_cupy.runtime.executable import GpuExecutable

            make_room()
            return with_room(lambda: GpuExecutable(task, self, self.queue, self.libraries))
