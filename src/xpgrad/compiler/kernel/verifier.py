"""Checks the invariants of the kernel IR, on which the renderers rely.

Each check may assume that those before it passed, since only the first problem is asked for.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from xpgrad.compiler.kernel.buffers import parts_of
from xpgrad.compiler.kernel.ir import Instruction, Launch, Loop, Phase
from xpgrad.compiler.kernel.scalars import COMPARISONS, constant_value
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad.graph.verifier import VerificationError

#: These take their operand in another dtype than their own.
_CONVERSIONS = ("cast", "to_bfloat16", "to_float16", "from_float16")
_DIVISIONS = ("index_divide", "index_modulo")


def verify_loop(loop: Loop) -> None:
    """Checks what does not depend on the buffers that the loop is launched on."""
    for problem in _problems(loop):
        raise VerificationError(f"{loop.name}: {problem}")


def verify_launch(launch: Launch) -> None:
    """Checks that a valid loop fits its buffers."""
    for problem in _misfits(launch):
        raise VerificationError(f"{launch.loop.name}: {problem}")


def _problems(loop: Loop) -> Iterator[str]:
    accumulators: dict[int, DType] = {}
    stored: set[int] = set()
    for number, phase in enumerate(loop.phases):
        for n, x in enumerate(phase.body):
            if x.operands and not 0 <= min(x.operands) <= max(x.operands) < n:
                problem = "uses a value before its definition"
            elif x.op == "load" and x.detail in stored:
                problem = f"loads b{x.detail}, which an earlier phase stored"
            else:
                problem = _instruction(loop, phase, x, accumulators)
            if problem:
                yield f"instruction {n} of phase {number}, {x.op}, {problem}"
        yield from (f"phase {number} {x}" for x in _effects(loop, phase, accumulators))
        accumulators |= {x.accumulator: phase.body[x.value].dtype for x in phase.reduces}
        stored.update(store.buffer for store in phase.stores)
    if loop.tiled:
        yield from _tiled(loop)


def _instruction(
    loop: Loop, phase: Phase, x: Instruction, accumulators: Mapping[int, DType]
) -> str:
    """What is wrong with an instruction whose operands are defined, if anything."""
    operands, result = [phase.body[n] for n in x.operands], None
    if x.op == "constant" and len(x.detail) != x.dtype.itemsize:
        return "has the wrong number of bytes"
    if x.op == "load":
        return _access(loop, x.detail, operands[0], x.dtype)
    if x.op == "accumulator":
        if x.detail not in accumulators:
            return f"reads acc{x.detail}, which no earlier phase reduces into"
        result = accumulators[x.detail]
    elif x.op == "variable":
        if not 0 <= x.detail < len(loop.shape) + len(loop.reduced) * phase.inner:
            return "is not a variable of the loops round this phase"
        result = loop.index_dtype
    elif x.op == "affine":
        if len(x.detail.steps) != len(operands):
            return "does not have a step for each operand"
        result = loop.index_dtype
    elif x.op in _DIVISIONS and [operand.op for operand in operands] != ["affine", "constant"]:
        return "does not divide an affine index by a constant"
    return type_problem(x, [operand.dtype for operand in operands], result)


def type_problem(x: Instruction, given: list[DType], result: DType | None = None) -> str:
    """What is wrong with the dtypes of an instruction. `result` is the one that it must give."""
    wanted, result = [x.dtype] * len(given), result or x.dtype
    if parts_of(x.dtype)[0] is not x.dtype:
        return f"is {x.dtype}, which has to be split into parts"
    if x.op == "select":
        wanted[0] = dtypes.bool_
    elif x.op in COMPARISONS:
        wanted, result = given[:1] * 2, dtypes.bool_
    elif x.op in _CONVERSIONS or (x.op == "bitcast" and given[0].itemsize == x.dtype.itemsize):
        wanted = given[:1]
    if given != wanted or result is not x.dtype:
        return f"cannot give {x.dtype} from ({', '.join(map(str, given))})"
    return ""


def _access(loop: Loop, buffer: int, position: Instruction, dtype: DType) -> str:
    if not 0 <= buffer < len(loop.buffers):
        return f"accesses b{buffer}, which the loop does not have"
    if loop.buffers[buffer] is not dtype:
        return f"accesses b{buffer}, which is {loop.buffers[buffer]}, as {dtype}"
    return f"accesses b{buffer} at a position that is not affine" * (position.op != "affine")


def _effects(loop: Loop, phase: Phase, accumulators: Mapping[int, DType]) -> Iterator[str]:
    body, numbers = phase.body, [*accumulators, *(x.accumulator for x in phase.reduces)]
    used = [n for x in phase.stores for n in (x.position, x.value)]
    used += [n for x in phase.reduces for n in (x.value, x.factor or 0)]
    if not all(0 <= n < len(body) for n in used):
        yield "stores or reduces a value that it does not define"
    for buffer, position, value, _ in phase.stores:
        if problem := _access(loop, buffer, body[position], body[value].dtype):
            yield problem
    if phase.reduces and not phase.inner:
        yield "reduces, but does not run through the reduced variables"
    if len(set(numbers)) < len(numbers):
        yield "reduces into an accumulator that is already in use"
    for x in phase.reduces:
        if len(x.identity) != body[x.value].dtype.itemsize:
            yield f"starts acc{x.accumulator} from a constant of another dtype"
        if (x.factor is None) == bool(loop.tiled):
            yield "has to reduce a product if the loop is tiled, and only then"


def _tiled(loop: Loop) -> Iterator[str]:
    first, (_, rows, columns, _) = loop.phases[0], loop.matmul_variables()
    if [len(x.reduces) for x in loop.phases] != [1, 0] or first.stores or loop.phases[1].inner:
        yield "a tiled loop has to be one reduction, and then a phase that stores"
    (reduce,), variables = first.reduces, first.variables()
    if variables[reduce.value].intersection(columns):
        yield "the left operand of a matmul depends on the column"
    if variables[reduce.factor or 0].intersection(rows):
        yield "the right operand of a matmul depends on the row"


def _misfits(launch: Launch) -> Iterator[str]:
    loop, buffers = launch
    if [parts_of(x.dtype)[0] for x in buffers] != list(loop.buffers):
        yield f"is launched on buffers of ({', '.join(str(x.dtype) for x in buffers)})"
    for n, buffer in enumerate(buffers):
        if not buffer.is_aligned and n not in loop.unaligned:
            yield f"takes b{n} to be aligned, which it is not"
    limit = np.iinfo(loop.index_dtype).max
    for phase in loop.phases:
        ranges = _ranges(phase.body, loop.shape + loop.reduced)
        if any(max(-low, high) > limit for low, high in ranges.values()):
            yield f"an index overflows {loop.index_dtype}"
        divisions = (x for x in phase.body if x.op in _DIVISIONS)
        if any(ranges[x.operands[0]][0] < 0 for x in divisions):
            yield "divides an index that can be negative"
        accesses = [(x.detail, x.operands[0]) for x in phase.body if x.op == "load"]
        for n, position in accesses + [(x.buffer, x.position) for x in phase.stores]:
            (low, high), size = ranges[position], buffers[n].size * parts_of(buffers[n].dtype)[1]
            if low < 0 or high >= size:
                yield f"accesses b{n}, which has {size} elements, from {low} to {high}"


def _ranges(body: Sequence[Instruction], extents: Sequence[int]) -> dict[int, tuple[int, int]]:
    """The least and greatest value of each index. One that depends on data counts as zero."""
    ranges: dict[int, tuple[int, int]] = {}
    for n, (op, dtype, operands, detail) in enumerate(body):
        if op == "variable":
            ranges[n] = 0, extents[detail] - 1
        elif op == "affine":
            low = high = detail.offset
            for x, step in zip(operands, detail.steps):
                ends = [step * end for end in ranges.get(x, (0, 0))]
                low, high = low + min(ends), high + max(ends)
            ranges[n] = low, high
        elif op in _DIVISIONS:
            (low, high), by = ranges[operands[0]], constant_value(body[operands[1]].detail, dtype)
            ranges[n] = (low // by, high // by) if op == "index_divide" else (0, min(high, by - 1))
    return ranges
