"""A procedure as a CUDA function, in which each thread is a lane."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from xpgrad.compiler.kernel.buffers import parts_of
from xpgrad.compiler.kernel.ir import Store
from xpgrad.compiler.procedure.ir import If, Place, Procedure, Region, While, walk, work
from xpgrad_cupy.codegen.instructions import c_type, constant, expression
from xpgrad_cupy.codegen.loops import DeviceFunction, indented
from xpgrad_cupy.codegen.target import THREADS

#: After so many instructions a thread reads the word in host memory that tells it to stop.
_FULL_TANK = 2**20
#: A thread takes well under a second for so many.
_BRIEF = 2**24


def is_watched(procedure: Procedure) -> bool:
    """Whether it may run for so long that Ctrl-C has to be able to stop it."""
    return not procedure.is_bounded or work(procedure.body) > _BRIEF


def procedure_function(procedure: Procedure) -> DeviceFunction:
    """Array n is `b<n>`. If it `is_watched`, it returns early once `*stop` is not zero."""
    lines = [
        "const long long lane = (long long)block * THREADS + threadIdx.x;",
        f"if (lane >= {procedure.lanes}) return;",
        f"int fuel = {_FULL_TANK};",
    ]
    for n, (place, shape, dtype) in enumerate(procedure.arrays):
        part, count = parts_of(dtype)
        if place is Place.LOCAL and all(shape):
            lines.append(f"{c_type(part)} b{n}[{math.prod(shape) * count}];")
    lines += _Writer(procedure).region(procedure.body)
    return DeviceFunction(lines, -(-procedure.lanes // THREADS))


class _Writer:
    def __init__(self, procedure: Procedure) -> None:
        self._procedure, self._values = procedure, procedure.values
        self._is_watched = is_watched(procedure)

    def _element(self, array: int, position: int) -> str:
        if self._procedure.arrays[array].place is Place.SCRATCH:  # So that accesses coalesce.
            return f"b{array}[v{position} * {self._procedure.lanes} + lane]"
        return f"b{array}[v{position}]"

    def _name(self, n: int) -> str:
        op, dtype, _, detail = self._values[n]
        return constant(detail, dtype) if op == "constant" else op if op == "lane" else f"v{n}"

    def _declared(self, n: int) -> str:
        return f"{c_type(self._values[n].dtype)} v{n}"

    def _assigned(self, targets: Iterable[int], sources: Iterable[int]) -> list[str]:
        return [f"v{target} = {self._name(source)};" for target, source in zip(targets, sources)]

    def region(self, region: Region) -> Iterator[str]:
        for x in region.statements:
            if isinstance(x, Store):
                yield f"{self._element(x.buffer, x.position)} = {self._name(x.value)};"
            elif isinstance(x, If):
                yield from (f"{self._declared(n)};" for n in x.results)
                opening = f"if ({self._name(x.condition)}) {{", "} else {"
                for line, branch in zip(opening, (x.then, x.otherwise)):
                    body = [*self.region(branch), *self._assigned(x.results, branch.yields)]
                    yield from [line, *indented(body)]
                yield "}"
            elif isinstance(x, While):
                yield from self._while(x)
            else:
                yield f"const {self._declared(x)} = {self._expression(x)};"

    def _while(self, loop: While) -> Iterator[str]:
        """The results hold the carried values between iterations."""
        yield from (
            f"{self._declared(n)} = {self._name(x)};" for n, x in zip(loop.results, loop.initial)
        )
        body = [f"const {self._declared(n)} = v{x};" for n, x in zip(loop.parameters, loop.results)]
        body += [*self.region(loop.body), *self._assigned(loop.results, loop.body.yields)]
        if self._is_watched:
            spent = min(work(loop.body, with_loops=False) + 1, _FULL_TANK)
            body.append(f"if ((fuel -= {spent}) < 0 && (fuel = {_FULL_TANK}, *stop)) return;")
        if any(isinstance(x, While) for x in walk(loop.body)):
            yield "#pragma unroll 1"  # NVRTC would take seconds to unroll a whole nest.
        yield from [f"while (v{loop.results[0]}) {{", *indented(body), "}"]

    def _expression(self, n: int) -> str:
        op, _, operands, detail = self._values[n]
        names = list(map(self._name, operands))
        if op == "load":
            return self._element(detail, operands[0])
        if op == "affine":
            terms = (f"{x} * {step}" for x, step in zip(names, detail.steps) if step)
            return " + ".join([*terms, str(detail.offset)])
        if op == "group":
            return " / ".join(names)
        if op == "upper_bound":
            return names[0]
        return expression(op, self._values[operands[-1]].dtype, names)
