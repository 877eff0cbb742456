"""A tiled loop as a CUDA function, which hands its operands and its epilogue to `tiles.cuh`."""

from __future__ import annotations

import math

from xpgrad.compiler.kernel.ir import Loop
from xpgrad.compiler.target import MatmulSizes
from xpgrad_cupy.codegen.instructions import c_type
from xpgrad_cupy.codegen.loops import DeviceFunction, indented
from xpgrad_cupy.codegen.packs import PackedPhase, digit, widest
from xpgrad_cupy.codegen.target import THREADS, tiling


class Matmul:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        #: The variables that each counter runs through.
        self._runs = dict(zip(("item", "row", "column", "term"), loop.matmul_variables()))
        self._extents = loop.shape + loop.reduced
        self._sizes = MatmulSizes(*(math.prod(self._shape(counter)) for counter in self._runs))
        self._phase, self._finish = loop.phases
        (self._reduce,) = self._phase.reduces
        self._dtype = self._phase.body[self._reduce.value].dtype
        self._tiling = tiling(self._sizes, self._dtype.itemsize)

    def _shape(self, counter: str) -> tuple[int, ...]:
        return tuple(self._extents[n] for n in self._runs[counter])

    def _variable(self, number: int) -> str:
        counter = next(name for name, run in self._runs.items() if number in run)
        return digit(counter, self._shape(counter), number - self._runs[counter].start)

    def _along(self, counter: str, most: int, root: int | None) -> PackedPhase:
        """An operand, or with no `root` the epilogue, in packs along a counter."""
        phase, roots = (self._finish, None) if root is None else (self._phase, [root])
        run = self._runs[counter]
        last, most = run[-1] if run else -1, min(most, 16 // self._dtype.itemsize)
        width = widest(self._loop, [phase], last, most, roots)
        return PackedPhase(self._loop, phase, last, width, roots)

    def _lambda(
        self, parameters: str, packed: PackedPhase, first: list[str], last: list[str]
    ) -> list[str]:
        body = [line for _, line in packed.statements(self._variable)]
        return [f"[=]({parameters}) {{", *indented([*first, *body, *last]), "}"]

    def _operand(self, counter: str, root: int, span: int, own: int) -> tuple[str, list[str]]:
        deep, shallow = (self._along(each, 4, root) for each in ("term", counter))
        is_deep = (deep.neighbours(), deep.width) > (shallow.neighbours(), shallow.width)
        packed, lines = deep if is_deep else shallow, math.prod(self._shape(counter))
        inner, depth = self._sizes.inner, self._tiling.depth
        numbers = lines, inner, span, own, depth, packed.width, int(is_deep)
        kind = f"Operand<{c_type(self._dtype)}, {', '.join(map(str, numbers))}>"
        parameters = f"unsigned {counter}, unsigned term"
        return kind, self._lambda(parameters, packed, [], [f"return {packed.pack(root)};"])

    def function(self) -> DeviceFunction:
        tile, kind = self._tiling, c_type(self._dtype)
        assert self._reduce.factor is not None
        a, left = self._operand("row", self._reduce.value, tile.rows, tile.own_rows)
        b, right = self._operand("column", self._reduce.factor, tile.columns, tile.own_columns)
        packed = self._along("column", max(tile.rows * tile.columns // THREADS, 1), None)
        parameters = f"unsigned row, unsigned column, Pack<{kind}, {packed.width}> result"
        accumulator = [f"const {kind}* t0 = result.at;"]
        finish = self._lambda(parameters, packed, accumulator, list(packed.stores()))
        across, down = -(-self._sizes.columns // tile.columns), -(-self._sizes.rows // tile.rows)
        lines = [f"const unsigned item = block / {down * across}u;"]
        for name, code in (("left", left), ("right", right), ("finish", finish)):
            lines += [f"const auto {name} = {code[0]}", *code[1:-1], "};"]
        corner = f"block / {across}u % {down}u * {tile.rows}, block % {across}u * {tile.columns}"
        multiply = f"multiply_tiles<{kind}, {a}, {b}, {packed.width}>"
        lines.append(f"{multiply}({corner}, left, right, finish);")
        shared_bytes = tile.shared_elements() * self._dtype.itemsize
        return DeviceFunction(lines, tile.blocks(self._sizes), shared_bytes)
