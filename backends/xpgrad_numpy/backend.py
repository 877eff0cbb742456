"""NumPy, where it is faster than the generic path."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.plain_arrays import require_plain
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import PRIMITIVES, Value
from xpgrad.graph.task import Executable, Task
from xpgrad.ops.elementwise import Elementwise, mul_ratio_no_nan
from xpgrad.ops.threefry import PARITY, ROTATIONS
from xpgrad_numpy.device.caches import MOST_SCORES
from xpgrad_numpy.eager import linalg, products, sorting, special


def _mul_no_nan(a: Native, b: Native) -> Native:
    product = a * b
    if np.count_nonzero(np.isnan(product)):  # Only then can a zero have met an infinity or a NaN.
        return np.where((a == 0) | (b == 0), product.dtype.type(0), product)
    return product


def _div_no_nan(a: Native, b: Native) -> Native:
    quotient = a / b
    if np.count_nonzero(np.isnan(quotient)):
        return np.where((a == 0) | (abs(b) == np.inf), quotient.dtype.type(0), quotient)
    return quotient


def _mul_ratio_no_nan(lib: Backend, a: Native, b: Native, c: Native) -> Native:
    size = abs(ratio := b / c)
    in_range = (size < np.inf) & ((size >= np.finfo(size.dtype).smallest_normal) | (b == 0))
    return _mul_no_nan(a, ratio) if in_range.all() else mul_ratio_no_nan.impl(lib, a, b, c)


def _power(base: Native, exponent: Native) -> Native:
    # Scalars round as Python's numbers do. With AVX-512, NumPy's loop for arrays does not.
    result = np.power(base, exponent) if base.ndim or exponent.ndim else base[()] ** exponent[()]
    # Where the exponent repeats, NumPy may take a square root, which differs at minus infinity.
    if result.dtype.kind == "f" and (halves := exponent == 0.5).any():
        return np.where(halves, np.where(base == -np.inf, -base, abs(result)), result)
    return result


def _complex(re: Native, im: Native) -> Native:
    z = np.empty(re.shape, dtypes.complex_of(dtypes.canonical(re.dtype)))
    z.real, z.imag = re, im
    return z


def _scatter(ufunc: np.ufunc, x: Native, positions: Native, rows: Native) -> Native:
    result = np.array(x, order="C")
    ufunc.at(result, positions, rows)
    return result


def _random_bits(key: Native, counter: Native) -> Native:
    """Threefry in 32-bit words, in place, a cache-sized block at a time."""
    keys, counters = np.broadcast_arrays(key, counter)
    bits = np.empty(keys.shape, np.int64)
    flat, keys, counters = bits.reshape(-1), keys.reshape(-1), counters.reshape(-1)
    for start in range(0, bits.size, 2**15):
        block = slice(start, start + 2**15)
        k0, k1, a, b = (
            word.astype(np.uint32) for x in (keys[block], counters[block]) for word in (x >> 32, x)
        )
        schedule = (k0, k1, k0 ^ k1 ^ PARITY)
        a += k0
        b += k1
        for group in range(1, 6):
            for rotation in ROTATIONS[(group - 1) % 2]:
                a += b
                carried = b >> (32 - rotation)
                b <<= rotation
                b |= carried
                b ^= a
            a += schedule[group % 3]
            b += schedule[(group + 1) % 3]
            b += group
        flat[block] = (a.astype(np.int64) << 32) | b
    return bits


class NumPyBackend(Backend):
    """Its arrays may be NumPy scalars, which is what NumPy gives for a 0-d result."""

    def __init__(self) -> None:
        super().__init__(np, "cpu")
        for name, op in PRIMITIVES.items():
            if isinstance(op, Elementwise) and op.definition is None and op.fuses:
                self.implementations[name] = special.IMPLEMENTATIONS.get(name) or getattr(np, name)
        self.implementations |= linalg.IMPLEMENTATIONS | special.IMPLEMENTATIONS
        self.implementations |= products.implementations(self)
        self.implementations.update(
            argsort=sorting.argsort,
            cast=lambda x, *, dtype: x.astype(dtype),
            complex=_complex,
            permute=lambda x, *, axes: x.transpose(axes),
            pow=_power,
            random_bits=_random_bits,
            relu=lambda x: np.maximum(x, 0),
            reshape=lambda x, *, shape: x.reshape(shape),
            mul_no_nan=_mul_no_nan,
            mul_ratio_no_nan=functools.partial(_mul_ratio_no_nan, self),
            scatter_add=functools.partial(_scatter, np.add),
            scatter_max=functools.partial(_scatter, np.maximum),
            top_k=sorting.top_k,
            div_no_nan=_div_no_nan,
        )

    def dtype(self, dtype: DType) -> Any:
        return dtype

    def describe(self, array: Native) -> tuple[Shape, DType]:
        if type(array) is not np.ndarray:
            require_plain(array)
        return array.shape, dtypes.canonical(array.dtype)

    def copy(self, array: Native) -> Native:
        return np.array(array, dtype=dtypes.canonical(array.dtype), order="C")

    def upload(self, host: Native) -> Native:
        return self.copy(host)

    def download(self, array: Native) -> Native:
        return self.copy(array)

    def same_bits(self, first: Native, second: Native) -> bool:
        if second.dtype.kind == "c":
            return all(self.same_bits(part(first), part(second)) for part in (np.real, np.imag))
        first, bits = np.asarray(first), f"u{second.dtype.itemsize}"
        return first.dtype.isnative and np.array_equal(first.view(bits), second.view(bits))

    def adopt(self, op: Primitive, host: Native) -> Any:
        return host

    def replaces(self, op: Primitive, args: Sequence[Value], params: dict[str, Any]) -> bool:
        from xpgrad.compiler.passes.attention import queries_at_a_time

        in_blocks = queries_at_a_time(op.name, args, MOST_SCORES) is not None
        return in_blocks or super().replaces(op, args, params)

    def compile(self, task: Task) -> Executable | None:
        if find_spec("llvmlite") is None:  # Some platforms have no wheel of it.
            return None
        from xpgrad_numpy.runtime.executable import CpuExecutable

        return CpuExecutable(task, self)
