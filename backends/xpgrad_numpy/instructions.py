"""Scalar instructions as LLVM IR."""

from __future__ import annotations

import struct

from xpgrad.compiler.scalars import constant_value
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
    "index_add": ("", "add nsw", ""),
    "index_multiply": ("", "mul nsw", ""),
    "index_divide": ("", "udiv", ""),
    "index_modulo": ("", "urem", ""),
}
_INTRINSICS = {
    "maximum": ("maximum", "smax", "umax"),
    "minimum": ("minimum", "smin", "umin"),
    "abs": ("fabs",),
    "round": ("rint",),
    "multiply_add": ("fmuladd",),  # Rounded once, where the processor can.
    **{name: (name,) for name in ["sqrt", "floor", "ceil", "trunc", "copysign"]},
}
_COLUMN = {"f": 0, "i": 1, "u": 2, "b": 2}


def register_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float" if dtype is dtypes.float32 else "double"
    return "i1" if dtype is dtypes.bool_ else f"i{8 * dtype.itemsize}"


def memory_type(dtype: DType) -> str:
    return "i8" if dtype is dtypes.bool_ else register_type(dtype)


def constant(data: bytes, dtype: DType) -> str:
    number = constant_value(data, dtype)
    if dtype.kind == "f":  # LLVM spells either width by the bits of a double.
        return f"0x{struct.pack('>d', number).hex()}"
    return str(number).lower()


def _suffix(dtype: DType) -> str:
    return f"f{8 * dtype.itemsize}" if dtype.kind == "f" else register_type(dtype)


class Writer:
    """Writes one function. Each method gives the name of the value that it made."""

    def __init__(self, declarations: dict[str, None]) -> None:
        self.lines: list[str] = []
        self._declarations = declarations

    def value(self, expression: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {expression}")
        return name

    def _call(self, function: str, result: DType, dtype: DType, operands: list[str]) -> str:
        returns, takes = register_type(result), register_type(dtype)
        signature = ", ".join([takes] * len(operands))
        self._declarations[f"declare {returns} @{function}({signature}) nounwind memory(none)"] = (
            None
        )
        return self.value(
            f"call {returns} @{function}({', '.join(f'{takes} {x}' for x in operands)})"
        )

    def address(self, pointer: str, dtype: DType, index: str) -> str:
        return self.value(
            f"getelementptr inbounds {memory_type(dtype)}, ptr {pointer}, i64 {index}"
        )

    def load(self, pointer: str, dtype: DType, index: str) -> str:
        loaded = self.value(f"load {memory_type(dtype)}, ptr {self.address(pointer, dtype, index)}")
        return self.value(f"icmp ne i8 {loaded}, 0") if dtype is dtypes.bool_ else loaded

    def store(self, pointer: str, dtype: DType, index: str, x: str) -> None:
        x = self.cast(x, dtype, dtypes.uint8) if dtype is dtypes.bool_ else x
        address = self.address(pointer, dtype, index)
        self.lines.append(f"  store {memory_type(dtype)} {x}, ptr {address}")

    def cast(self, x: str, source: DType, target: DType) -> str:
        before, after = register_type(source), register_type(target)
        if before == after:
            return x
        sign = "s" if source.kind == "i" else "u"
        wider = target.itemsize >= source.itemsize
        if source.kind == "f" and target.kind != "f":
            # The plain conversion is undefined out of range, and this one merely unspecified.
            name = f"llvm.fpto{'s' if target.kind == 'i' else 'u'}i.sat.{after}.{_suffix(source)}"
            return self._call(name, target, source, [x])
        if source.kind == "f":
            op = "fpext" if wider else "fptrunc"
        elif target.kind == "f":
            op = f"{sign}itofp"
        else:
            op = ("sext" if sign == "s" else "zext") if wider else "trunc"
        return self.value(f"{op} {before} {x} to {after}")

    def apply(
        self, op: str, result: DType, dtype: DType, operands: list[str], flags: str = ""
    ) -> str:
        """One operation whose last operand has `dtype`."""
        kind, column = register_type(dtype), _COLUMN[dtype.kind]
        if op in _BINARY:
            return self.value(f"{_BINARY[op][column]} {flags}{kind} {', '.join(operands)}")
        if op == "select":
            return self.value("select i1 {0}, {kind} {1}, {kind} {2}".format(*operands, kind=kind))
        if op == "cast":
            return self.cast(operands[0], dtype, result)
        if op == "bitcast":
            return self.value(f"bitcast {kind} {operands[0]} to {register_type(result)}")
        if op == "negative":
            return self.value(f"fneg {kind} {operands[0]}")
        if op == "bitwise_invert":
            return self.value(f"xor {kind} {operands[0]}, -1")
        if op in _INTRINSICS:
            return self._call(
                f"llvm.{_INTRINSICS[op][column]}.{_suffix(dtype)}", result, dtype, operands
            )
        return self._call(op + "f" * (dtype is dtypes.float32), result, dtype, operands)
