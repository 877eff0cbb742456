"""Converts a user's operands to matrices that the solvers take, and the results back."""

from __future__ import annotations

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.errors import located
from xpgrad.core.values import Value
from xpgrad.ops.complex_parts import real
from xpgrad.ops.elementwise import select
from xpgrad.ops.linalg import adjoint
from xpgrad.ops.linear import full
from xpgrad.ops.matrices import height, identity_like
from xpgrad.ops.movement import cast
from xpgrad.xp.operands import Operand, array


def require_matrices(name: str, shape: Shape, square: bool = False) -> None:
    if len(shape) < 2 or (square and shape[-2] != shape[-1]):
        wanted = "square matrices" if square else "matrices"
        raise ValueError(located(f"{name} needs {wanted} in the last two axes, got shape {shape}"))


class Floating:
    """An operand in float32 or wider. Integers become float64."""

    def __init__(self, x: Operand) -> None:
        value = array(x)._read()
        self._own = value.dtype if dtypes.is_inexact(value.dtype) else dtypes.float64
        self.value = cast(value, dtypes.promote(self._own, dtypes.float32))
        self.dtype, self.real_dtype = self.value.dtype, dtypes.real_of(self.value.dtype)

    def rounded(self, value: Value) -> Value:
        """A real or complex `value` in this precision."""
        is_complex = value.dtype.kind == "c"
        return cast(value, dtypes.complex_of(self.dtype) if is_complex else self.real_dtype)

    def result(self, value: Value) -> Array:
        """`value`, cast back to half precision if the operand was half and `value` is real."""
        narrow = dtypes.is_half(self._own) and value.dtype is dtypes.float32
        return Array(cast(value, self._own) if narrow else value)


class Matrices(Floating):
    def __init__(self, name: str, x: Operand, square: bool = False) -> None:
        super().__init__(x)
        require_matrices(name, self.value.shape, square)
        self.batch, (self.rows, self.columns) = self.value.shape[:-2], self.value.shape[-2:]
        self.is_empty, self.is_wide = not self.value.size, self.rows < self.columns

    def constant(self, number: float, *core: int, dtype: DType | None = None) -> Value:
        """An array of shape `core` for each matrix."""
        return full((*self.batch, *core), number, dtype or self.dtype, self.value.device)

    def identity(self, rows: int, columns: int) -> Value:
        return identity_like(self.constant(0, rows, columns))

    def tall(self, a: Value) -> Value:
        """The adjoint of `a` if these matrices are wide, so that solvers see only tall ones."""
        return adjoint(a) if self.is_wide else a


def hermitian(a: Value) -> Value:
    """The Hermitian matrix that the lower triangle of `a` stands for."""
    above = height(a)
    return select(above < 0, a, select(above > 0, adjoint(a), cast(real(a), a.dtype)))
