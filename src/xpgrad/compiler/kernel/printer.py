"""A loop as text.

    loop fused_exp_sum(b0: float32, b1: float32):
      for i0 < 4:
        acc0: float32 = 0.0
        for k0 < 30:
          v0: float32 = b0[30*i0 + k0]
          v1: float32 = exp v0
          acc0 = add acc0 v1
        b1[i0] = acc0

Buffers are `b`, the variables of the points `i`, and the reduced variables `k`. Constants,
variables, accumulators and affine indices are shown where they are used.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from xpgrad.compiler.kernel.ir import Affine, Loop, Phase
from xpgrad.core.dtypes import DType


def format_loop(loop: Loop) -> str:
    kept = [f"i{n}" for n in range(len(loop.shape))]
    reduced = [f"k{n}" for n in range(len(loop.reduced))]
    values, body = (f"v{n}" for n in itertools.count()), []
    for phase in loop.phases:
        for x in phase.reduces:
            dtype = phase.body[x.value].dtype
            body.append(f"acc{x.accumulator}: {dtype} = {format_constant(x.identity, dtype)}")
        lines = list(_lines(phase, kept + reduced, values))
        body += _nest(reduced, loop.reduced, lines) if phase.inner else lines
    buffers = [
        f"b{n}: {'unaligned ' * (n in loop.unaligned)}{dtype}"
        for n, dtype in enumerate(loop.buffers)
    ]
    header = f"loop {loop.name}({', '.join(buffers)}):{_remark(loop, kept)}"
    return "\n".join([header, *(f"  {line}" for line in _nest(kept, loop.shape, body))])


def _remark(loop: Loop, kept: Sequence[str]) -> str:
    if not loop.tiled:
        return "  # contiguous across the points" * loop.across
    rows, columns = (" ".join(kept[n] for n in each) for each in loop.matmul_variables()[1:3])
    return f"  # tiled, rows [{rows}], columns [{columns}]"


def _nest(variables: Sequence[str], extents: Sequence[int], body: list[str]) -> list[str]:
    ranges = ", ".join(f"{variable} < {extent}" for variable, extent in zip(variables, extents))
    return [f"for {ranges}:", *(f"  {line}" for line in body)] if ranges else body


def format_constant(data: bytes, dtype: DType) -> str:
    return str(np.frombuffer(data, dtype)[0]) if len(data) == dtype.itemsize else data.hex()


def format_affine(affine: Affine, operands: Sequence[str]) -> str:
    factors = ({1: "", -1: "-"}.get(step, f"{step}*") for step in affine.steps)
    terms = [factor + x for factor, x in zip(factors, operands)]
    terms += [str(affine.offset)] * bool(affine.offset or not terms)
    return " + ".join(terms).replace("+ -", "- ")


def _lines(phase: Phase, variables: Sequence[str], values: Iterator[str]) -> Iterator[str]:
    # An IR that the verifier is about to reject has to print too.
    names: dict[int, str] = defaultdict(lambda: "undefined")
    for n, (op, dtype, operands, detail) in enumerate(phase.body):
        args = [names[operand] for operand in operands]
        if op == "constant":
            names[n] = format_constant(detail, dtype)
        elif op == "variable":
            names[n] = variables[detail] if detail < len(variables) else "undefined"
        elif op == "accumulator":
            names[n] = f"acc{detail}"
        elif op == "affine":
            names[n] = format_affine(detail, args)
        else:
            names[n] = next(values)
            words = [op, *(f"({x})" if " " in x else x for x in args)]
            value = f"b{detail}[{args[0]}]" if op == "load" else " ".join(words)
            yield f"{names[n]}: {dtype} = {value}"
    for buffer, position, stored, combine in phase.stores:
        yield f"b{buffer}[{names[position]}] {combine or ''}= {names[stored]}"
    for number, term, combine, _, factor in phase.reduces:
        product = names[term] if factor is None else f"({names[term]} * {names[factor]})"
        yield f"acc{number} = {combine} acc{number} {product}"
