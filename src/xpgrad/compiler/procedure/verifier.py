"""Checks the invariants of a procedure, on which the renderers rely."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from xpgrad.compiler.kernel.buffers import parts_of
from xpgrad.compiler.kernel.ir import Store
from xpgrad.compiler.kernel.verifier import type_problem
from xpgrad.compiler.procedure.ir import If, Place, Procedure, Region, While
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad.graph.verifier import VerificationError


def verify_procedure(procedure: Procedure) -> None:
    free = {n for n, x in enumerate(procedure.values) if x.op in ("constant", "lane")}
    for problem in _problems(procedure, procedure.body, free):
        raise VerificationError(f"{procedure.name}: {problem}")


def _problems(procedure: Procedure, region: Region, outer: set[int]) -> Iterator[str]:
    """`outer` has the values that are in scope at the start of the region."""
    values, defined = procedure.values, set(outer)

    def types(numbers: Iterable[int]) -> list[DType]:
        return [values[n].dtype for n in numbers]

    def undefined(*numbers: int) -> Iterator[str]:
        return (f"value {n} is used outside its scope" for n in numbers if n not in defined)

    for x in region.statements:
        if isinstance(x, Store):
            yield from undefined(x.position, x.value)
            yield from _access(procedure, x.buffer, x.position, values[x.value].dtype)
            if procedure.arrays[x.buffer].place is Place.OPERAND:
                yield f"a{x.buffer} is an operand, and is stored to"
        elif isinstance(x, If):
            yield from undefined(x.condition)
            for branch in x.then, x.otherwise:
                yield from _problems(procedure, branch, defined)
                if types([x.condition, *branch.yields]) != [dtypes.bool_, *types(x.results)]:
                    yield "an if needs a boolean, and branches that yield its results"
            defined.update(x.results)
        elif isinstance(x, While):
            yield from undefined(*x.initial)
            yield from _problems(procedure, x.body, defined.union(x.parameters))
            carried, others = types(x.parameters), (x.initial, x.body.yields, x.results)
            if carried[0] is not dtypes.bool_ or any(types(each) != carried for each in others):
                yield "a while has to carry a boolean first, and to keep its types"
            defined.update(x.results)
        else:
            value = values[x]
            yield from undefined(*value.operands)
            if value.op == "load":
                yield from _access(procedure, value.detail, value.operands[0], value.dtype)
            elif problem := type_problem(value, types(value.operands)):
                yield f"value {x}, {value.op}, {problem}"
            defined.add(x)
    yield from undefined(*region.yields)


def _access(procedure: Procedure, array: int, position: int, dtype: DType) -> Iterator[str]:
    if parts_of(held := procedure.arrays[array].dtype)[0] is not dtype:
        yield f"a{array}, which is {held}, is accessed as {dtype}"
    if procedure.values[position].op != "affine":
        yield f"a{array} is accessed at a position that is not affine"
