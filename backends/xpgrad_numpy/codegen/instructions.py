"""Instructions as LLVM IR, on scalars and on vectors alike."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from xpgrad.compiler.kernel.scalars import constant_value
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType

# For each operation: its instruction on floating, signed, and unsigned or boolean operands.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "", ""),
    "quotient": ("", "sdiv", "udiv"),
    "rest": ("", "srem", "urem"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "bitwise_and": ("", "and", "and"),
    "bitwise_or": ("", "or", "or"),
    "bitwise_xor": ("", "xor", "xor"),
    "bitwise_left_shift": ("", "shl", "shl"),
    "bitwise_right_shift": ("", "ashr", "lshr"),
    "index_divide": ("", "udiv", ""),
    "index_modulo": ("", "urem", ""),
}
_INTRINSICS = {
    "maximum": ("maximum", "smax", "umax"),
    "minimum": ("minimum", "smin", "umin"),
    "abs": ("fabs",),
    "round": ("rint",),
    "multiply_add": ("fmuladd",),  # Fused, where the processor can.
    **{name: (name,) for name in ["sqrt", "floor", "ceil", "trunc", "copysign"]},
}
_OTHERS = {
    *("constant", "variable", "accumulator", "load", "affine"),
    *("select", "cast", "bitcast", "negative", "bitwise_invert"),
}
_COLUMN = {"f": 0, "i": 1, "u": 2, "b": 2}


def type_of(dtype: DType, lanes: int = 1) -> str:
    if lanes > 1:
        return f"<{lanes} x {type_of(dtype)}>"
    if dtype.kind == "f":
        return "float" if dtype is dtypes.float32 else "double"
    return "i1" if dtype is dtypes.bool_ else f"i{8 * dtype.itemsize}"


class Register(NamedTuple):
    """A value of the generated code. With one lane it is a scalar. It prints as an operand."""

    name: str
    dtype: DType
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells its type."""
        scalar = f"f{8 * self.dtype.itemsize}" if self.dtype.kind == "f" else type_of(self.dtype)
        return f"v{self.lanes}{scalar}" if self.lanes > 1 else scalar

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def constant(data: bytes, dtype: DType) -> Register:
    number = constant_value(data, dtype)
    if dtype.kind == "f":  # LLVM spells either width by the bits of a double.
        return Register(f"0x{struct.pack('>d', number).hex()}", dtype)
    return Register(str(number).lower(), dtype)


def literals(numbers: Iterable[object], dtype: DType) -> Register:
    """Integers or booleans, one for each lane."""
    lanes = [Register(str(number).lower(), dtype) for number in numbers]
    if len(lanes) == 1:
        return lanes[0]
    return Register(f"<{', '.join(map(str, lanes))}>", dtype, len(lanes))


def zeros(dtype: DType, lanes: int) -> Register:
    return Register("zeroinitializer", dtype, lanes)


def power_of_two(lanes: int) -> int:
    """The least power of two that is no less than `lanes`."""
    return 1 << (lanes - 1).bit_length()


def needs_libm(op: str) -> bool:
    return not (op in _BINARY or op in _INTRINSICS or op in _OTHERS)


class Writer:
    """Writes the instructions of one function. Each method returns the value that it made."""

    def __init__(self, declarations: dict[str, None]) -> None:
        self.lines: list[str] = []
        self.declarations = declarations

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def value(self, expression: str) -> str:
        name = f"%v{len(self.lines)}"
        self.do(f"{name} = {expression}")
        return name

    def call(self, function: str, returns: str, *operands: object, promises: str = "") -> str:
        """Declares `function`, and returns a call for `do` or `value`. Operands have types."""
        types = ", ".join(
            x.type if isinstance(x, Register) else str(x).rsplit(" ", 1)[0] for x in operands
        )
        self.declarations[f"declare {returns} @{function}({types}) nounwind{promises}"] = None
        return f"call {returns} @{function}({', '.join(map(str, operands))})"

    def lane(self, x: Register, number: int) -> Register:
        if x.lanes == 1:
            return x
        return Register(self.value(f"extractelement {x}, i32 {number}"), x.dtype)

    def joined(self, scalars: Sequence[Register]) -> Register:
        if len(scalars) == 1:
            return scalars[0]
        vector = Register("poison", scalars[0].dtype, len(scalars))
        for number, x in enumerate(scalars):
            vector = vector._replace(name=self.value(f"insertelement {vector}, {x}, i32 {number}"))
        return vector

    def shuffle(self, x: Register, picks: Sequence[int], other: Register | None = None) -> Register:
        """Some lanes of `x`. Those of `other`, which is as wide, are numbered after them."""
        if list(picks) == list(range(x.lanes)):
            return x
        if x.lanes == 1:
            both = self.joined([x, other or x])
            return self.shuffle(both, picks)
        if len(picks) == 1:
            return self.lane(x, picks[0])
        operands = f"{x}, {other or x._replace(name='poison')}, {literals(picks, dtypes.int32)}"
        return Register(self.value(f"shufflevector {operands}"), x.dtype, len(picks))

    def splat(self, x: Register, lanes: int) -> Register:
        """Broadcasts a scalar to `lanes` lanes. A vector stays as it is."""
        if x.lanes >= lanes:
            return x
        if not x.name.startswith("%"):
            return Register(f"splat ({x})", x.dtype, lanes)
        first = self.value(f"insertelement {type_of(x.dtype, lanes)} poison, {x}, i32 0")
        return self.shuffle(Register(first, x.dtype, lanes), [0] * lanes)

    def padded(self, x: Register, lanes: int, filler: Register) -> Register:
        """Widens `x` to `lanes` lanes, with the scalar `filler` in the new ones."""
        picks = [min(number, x.lanes) for number in range(lanes)]
        return self.shuffle(x, picks, self.splat(filler, x.lanes))

    def cast(self, x: Register, dtype: DType) -> Register:
        source, result = x.dtype, x._replace(dtype=dtype)
        if result.type == x.type:
            return result
        sign = "s" if source.kind == "i" else "u"
        wider = dtype.itemsize >= source.itemsize
        if source.kind == "f" and dtype.kind != "f":
            return self._saturated(x, dtype)
        if source.kind == "f":
            op = "fpext" if wider else "fptrunc"
        elif dtype.kind == "f":
            op = f"{sign}itofp"
        else:
            op = ("sext" if sign == "s" else "zext") if wider else "trunc"
        return result._replace(name=self.value(f"{op} {x} to {result.type}"))

    def _saturated(self, x: Register, dtype: DType) -> Register:
        """The nearest integer towards zero that `dtype` has, or zero for NaN.

        The plain conversion is undefined out of range. LLVM's saturating one goes lane by lane.
        """
        info, result = np.iinfo(dtype), x._replace(dtype=dtype)
        op = "fptosi" if dtype.kind == "i" else "fptoui"
        result = result._replace(name=self.value(f"{op} {x} to {result.type}"))
        low, high = (constant(x.dtype.type(n).tobytes(), x.dtype) for n in (info.min, info.max + 1))
        edges = {
            ("less", x, low): info.min,
            ("less_equal", high, x): info.max,
            ("not_equal", x, x): 0,
        }
        for (comparison, a, b), edge in edges.items():
            is_beyond = self.apply(comparison, a, b, dtype=dtypes.bool_)
            result = self.apply("select", is_beyond, literals([edge], dtype), result)
        return result

    def apply(self, op: str, *operands: Register, dtype: DType | None = None) -> Register:
        """One operation of the kernel IR. Its `dtype` is by default that of its last operand."""
        lanes, dtype = max(x.lanes for x in operands), dtype or operands[-1].dtype
        if op == "cast":
            return self.cast(operands[0], dtype)
        if lanes > 1 and needs_libm(op):
            each = [[self.lane(x, number) for x in operands] for number in range(lanes)]
            return self.joined([self.apply(op, *scalars, dtype=dtype) for scalars in each])
        splat = [self.splat(x, lanes) for x in operands]
        return Register(self.value(self._spelled(op, splat, type_of(dtype, lanes))), dtype, lanes)

    def _spelled(self, op: str, operands: Sequence[Register], returns: str) -> str:
        x, column = operands[0], _COLUMN[operands[-1].dtype.kind]
        if op in _BINARY:
            return f"{_BINARY[op][column]} {x}, {operands[1].name}"
        if op == "select":
            return f"select {', '.join(map(str, operands))}"
        if op == "bitcast":
            return f"bitcast {x} to {returns}"
        if op == "negative":
            return f"fneg {x}"
        if op == "bitwise_invert":
            return f"xor {x}, {self.splat(Register('-1', x.dtype), x.lanes).name}"
        if op in _INTRINSICS:
            return self.call(f"llvm.{_INTRINSICS[op][column]}.{x.suffix}", returns, *operands)
        name = op + "f" * (x.dtype is dtypes.float32)
        return self.call(name, returns, *operands, promises=" willreturn speculatable memory(none)")
