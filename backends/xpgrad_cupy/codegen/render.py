"""A kernel as CUDA C: a function for each loop, and an entry that assigns blocks to them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from xpgrad.compiler.kernel.buffers import Buffer, Role, parts_of
from xpgrad.compiler.kernel.ir import Kernel, Launch, Loop
from xpgrad.compiler.procedure.ir import Place
from xpgrad.compiler.program.ir import ProcedureCall
from xpgrad.compiler.stages import after_stage
from xpgrad_cupy.codegen.instructions import c_type
from xpgrad_cupy.codegen.loops import DeviceFunction, Reduction, indented, pointwise
from xpgrad_cupy.codegen.procedures import procedure_function
from xpgrad_cupy.codegen.tiles import Matmul


class Source(NamedTuple):
    """A module with one kernel, `name`. That takes one structure: the table, then `buffers`."""

    name: str
    text: str
    blocks: int
    shared_bytes: int
    buffers: list[Buffer]


@functools.cache
def header(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


@functools.lru_cache(512)
def _function(loop: Loop) -> DeviceFunction:
    if loop.tiled:
        return Matmul(loop).function()
    if any(phase.inner for phase in loop.phases):
        return Reduction(loop).function()
    return pointwise(loop)


def _definition(name: str, loop: Loop) -> list[str]:
    pointers = [
        f"{'' if number in loop.written else 'const '}{c_type(dtype)}* __restrict__ b{number}"
        for number, dtype in enumerate(loop.buffers)
    ]
    first = f"INLINE void {name}({', '.join(['unsigned block', *pointers])}) {{"
    return [first, *indented(_function(loop).lines), "}", ""]


def _call(name: str, launches: Sequence[Launch], start: int, fixed: list[Buffer]) -> list[str]:
    """Runs a loop over several sets of buffers. One call for all is quicker to compile."""
    loop, pointers = launches[0].loop, []
    for dtype, buffers in zip(loop.buffers, zip(*(launch.buffers for launch in launches))):
        if not buffers[0].is_fixed:
            place = _in_table(buffers[0])
        elif len(set(buffers)) == 1:
            place = f"given.at[{len(fixed)}]"
            fixed.append(buffers[0])
        else:
            place = f"given.at[{len(fixed)} + which]"
            fixed += buffers
        pointers.append(f"({c_type(dtype)}*){place}")
    blocks = _function(loop).blocks
    which = f"(blockIdx.x - {start}) / {blocks}" if len(launches) > 1 else "0"
    lines = [
        f"const unsigned which = {which};",
        f"{name}(blockIdx.x - {start} - which * {blocks}, {', '.join(pointers)});",
    ]
    if any(buffer.role is Role.STATUS for buffer in launches[0].buffers):
        lines.append("__threadfence_system();")  # The host is watching while the rest still runs.
    return [
        f"if (blockIdx.x < {start + blocks * len(launches)}) {{",
        *indented([*lines, "return;"]),
        "}",
    ]


def render(step: Kernel | ProcedureCall) -> Source:
    return _kernel(step) if isinstance(step, Kernel) else _procedure(step)


def _procedure(call: ProcedureCall) -> Source:
    """If it `is_watched`, its structure ends with the address of the word that stops it."""
    procedure, fixed, lines = call.procedure, list[Buffer](), []
    for n, buffer in zip(procedure.buffers, call.reads + call.writes, strict=True):
        kind = "const " * (procedure.arrays[n].place is Place.OPERAND) + c_type(
            parts_of(buffer.dtype)[0]
        )
        place = f"given.at[{len(fixed)}]" if buffer.is_fixed else _in_table(buffer)
        lines.append(f"{kind}* __restrict__ b{n} = ({kind}*){place};")
        fixed += [buffer] * buffer.is_fixed
    lines.append(f"const volatile slot* stop = (slot*)given.at[{len(fixed)}];")
    body, blocks, _ = procedure_function(procedure)
    code = _entry(
        procedure.name, len(fixed) + 1, ["const unsigned block = blockIdx.x;", *lines, *body]
    )
    after_stage("cuda", text := "\n".join(code))
    return Source(procedure.name, "\n".join([header("device.cuh"), text]), blocks, 0, fixed)


def _in_table(buffer: Buffer) -> str:
    return f"{'&' * (buffer.role is Role.SCALAR)}given.table[{buffer.place}]"


def _entry(name: str, addresses: int, body: Sequence[str]) -> list[str]:
    return [
        f"struct Given {{ const slot* table; void* at[{max(addresses, 1)}]; }};",
        'extern "C" __global__ void __launch_bounds__(THREADS)',
        f"{name}(const __grid_constant__ Given given) {{",
        *indented(["await_inputs();", *body]),
        "}",
    ]


def _kernel(kernel: Kernel) -> Source:
    alike: dict[tuple[Loop, tuple[Buffer | None, ...]], list[Launch]] = defaultdict(list)
    # Blocks start in order, and those of a reduction run longest.
    for launch in sorted(kernel.launches, key=lambda launch: not launch.loop.reduced):
        alike[launch.loop, tuple(None if x.is_fixed else x for x in launch.buffers)].append(launch)
    names = {loop: f"loop{n}" for n, loop in enumerate(dict.fromkeys(loop for loop, _ in alike))}
    fixed: list[Buffer] = []
    calls, blocks = [], 0
    for (loop, _), launches in alike.items():
        calls += _call(names[loop], launches, blocks, fixed)
        blocks += _function(loop).blocks * len(launches)
    lines = [
        *(line for loop, name in names.items() for line in _definition(name, loop)),
        *_entry(kernel.name, len(fixed), calls),
    ]
    shared_bytes = max(_function(loop).shared_bytes for loop in names)
    headers = header("device.cuh"), header("tiles.cuh") * any(loop.tiled for loop in names)
    after_stage("cuda", code := "\n".join(lines))
    text = "\n".join([*headers, code])
    return Source(kernel.name, text, blocks, shared_bytes, fixed)
