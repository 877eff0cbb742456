"""Scalar instructions as CUDA C. It needs no header, since NVRTC ships with next to none."""

from __future__ import annotations

from collections.abc import Sequence

from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "quotient": "/",
    "rest": "%",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "bitwise_left_shift": "<<",
    "bitwise_right_shift": ">>",
    "index_divide": "/",
    "index_modulo": "%",
}
#: In C, signed overflow is undefined, and unsigned division by a constant is cheaper.
_UNSIGNED = {"add", "subtract", "multiply", "bitwise_left_shift", "index_divide", "index_modulo"}
_FUNCTIONS = {"abs": "fabs", "round": "rint", "multiply_add": "fma"}
#: Between a float and its bits, by the dtype of the operand.
_BITCASTS = {
    dtypes.float32: "__float_as_uint",
    dtypes.uint32: "__uint_as_float",
    dtypes.float64: "__double_as_longlong",
    dtypes.uint64: "__longlong_as_double",
}


def c_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float" if dtype is dtypes.float32 else "double"
    if dtype.kind == "b":
        return "bool"
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGERS[dtype.itemsize]}"


def constant(data: bytes, dtype: DType) -> str:
    bits = f"{int.from_bytes(data, 'little'):#x}"
    if dtype.kind != "f":
        return f"({c_type(dtype)}){bits}ull"
    if dtype is dtypes.float32:
        return f"__uint_as_float({bits}u)"
    return f"__longlong_as_double({bits}ull)"


def expression(op: str, dtype: DType, operands: Sequence[str]) -> str:
    """One operation whose last operand has `dtype`. Assigning it converts it to its own type."""
    if op in _UNSIGNED and dtype.kind != "f":
        wide = c_type(dtypes.uint64 if dtype.itemsize == 8 else dtypes.uint32)
        operands = [f"({wide}){x}" for x in operands]
    if op in _INFIX:
        return f" {_INFIX[op]} ".join(operands)
    if op in ("maximum", "minimum"):  # C's own would drop a NaN.
        a, b = operands
        is_nan = f" || {a} != {a}" if dtype.kind == "f" else ""
        return f"({a} {'>' if op == 'maximum' else '<'} {b}{is_nan}) ? {a} : {b}"
    if op == "select":
        return "{} ? {} : {}".format(*operands)
    if op == "bitcast":
        return f"{_BITCASTS[dtype]}({operands[0]})"
    if op == "cast":
        return operands[0]
    if op in ("to_bfloat16", "to_float16", "from_float16", "reciprocal_near_one"):  # device.cuh
        return f"{op}({operands[0]})"
    if op in ("negative", "bitwise_invert"):
        return ("-" if op == "negative" else "!" if dtype.kind == "b" else "~") + operands[0]
    return f"{_FUNCTIONS.get(op, op)}{'f' * (dtype is dtypes.float32)}({', '.join(operands)})"


def combined(op: str, dtype: DType, a: str, b: str) -> str:
    """One step of a reduction."""
    is_quick = op in ("maximum", "minimum") and dtype is dtypes.float32
    return f"reduce_{op}({a}, {b})" if is_quick else expression(op, dtype, [a, b])


def statement(x: Expr) -> str:
    """Defines `v<n>` as the scalar with number n. The variable with number n is `x<n>`."""
    if x.operands:
        value = expression(x.op, x.operands[-1].dtype, [f"v{y.number}" for y in x.operands])
    else:
        value = constant(x.detail, x.dtype) if x.op == "constant" else f"x{x.detail}"
    return f"const {c_type(x.dtype)} v{x.number} = {value};"
