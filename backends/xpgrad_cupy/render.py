"""A program as CUDA C: a function for each loop, and kernels that deal blocks out to them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xpgrad.compiler.program import Buffer, Kernel, Loop, Program, Reduce, Role, Target
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad_cupy.instructions import c_type, constant, expression, statements

THREADS = 256
#: The most slots of the table that fit among the arguments of one launch.
MOST_SLOTS = 480
#: About how many threads it takes to keep a large card busy.
_BUSY = 2**16


def _inlines_product(batch: int, rows: int, columns: int, inner: int) -> bool:
    """A call of cuBLAS takes microseconds however small it is, and fuses with nothing."""
    work, thin = batch * rows * columns * inner, min(rows, columns, inner) <= 16
    return inner == 1 or work <= (2**22 if thin else 2**18)


def _reduction_piece(results: int, terms: int) -> int | None:
    """Pieces give few results more blocks to run on, and keep a thread's float32 sum short."""
    return 1024 if terms > (4096 if results < 4096 else 32768) else None


def _has_atomic(combine: str, dtype: DType) -> bool:
    return dtype.itemsize >= 4 and (combine == "add" or dtype.kind != "f")


TARGET = Target(
    inlines_product=_inlines_product,
    reduction_piece=_reduction_piece,
    scatters=_has_atomic,
    fixed_products=True,
    narrow_indices=True,
)


def _power_of_two_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _lanes(loop: Loop) -> int:
    """How many threads share each result."""
    if loop.reduce is None:
        return 1
    results, terms = math.prod(loop.shape), math.prod(loop.reduced)
    wanted = _power_of_two_above(-(-_BUSY // results))
    if not loop.reduce.across:
        wanted = max(wanted, 32)  # A warp reads neighbouring terms.
    elif results * terms > 2 * _BUSY:
        wanted = min(wanted, THREADS // min(8, _power_of_two_above(results)))  # Or results.
    return min(wanted, THREADS, _power_of_two_above(terms))


def _blocks(loop: Loop) -> int:
    return -(-math.prod(loop.shape) * _lanes(loop) // THREADS)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _body(loop: Loop) -> list[str]:
    """The instructions, where `point` counts through the shape and `term` through the rest."""
    unsigned = c_type(dtypes.uint32 if loop.index_dtype is dtypes.int32 else dtypes.uint64)

    def variable(number: int) -> str:
        is_kept = number < len(loop.shape)
        counter, shape = ("point", loop.shape) if is_kept else ("term", loop.reduced)
        axis = number if is_kept else number - len(loop.shape)
        quotient = f"({unsigned}){counter} / {math.prod(shape[axis + 1 :])}u"
        return f"{quotient} % {shape[axis]}u" if axis else quotient

    return statements(loop.body, variable)


def _pointwise(loop: Loop) -> list[str]:
    index = c_type(loop.index_dtype)
    lines = [
        f"const {index} point = ({index})block * {THREADS} + threadIdx.x;",
        f"if (point >= {math.prod(loop.shape)}) return;",
        *_body(loop),
    ]
    for buffer, position, value, combine in loop.stores:
        dtype = loop.buffers[buffer]
        if combine is None:
            lines.append(f"b{buffer}[v{position}] = v{value};")
        else:
            # There is no atomic sum of signed 64-bit integers, but the bits are the same.
            kind = c_type(dtypes.uint64 if combine == "add" and dtype is dtypes.int64 else dtype)
            function = "atomicAdd" if combine == "add" else "atomicMax"
            lines.append(f"{function}(({kind}*)b{buffer} + v{position}, ({kind})v{value});")
    return lines


def _reduction(loop: Loop, reduce: Reduce) -> list[str]:
    """Each lane combines every so many terms, and then the lanes combine in a tree."""
    dtype, index = loop.buffers[reduce.buffer], c_type(loop.index_dtype)
    kind, lanes, terms = c_type(dtype), _lanes(loop), math.prod(loop.reduced)
    width = THREADS // lanes
    if reduce.across:
        result, lane, distance = f"threadIdx.x % {width}", f"threadIdx.x / {width}", width
    else:
        result, lane, distance = f"threadIdx.x / {lanes}", f"threadIdx.x % {lanes}", 1

    def combine(term: str) -> str:
        return f"total = {expression(reduce.combine, dtype, ['total', term])};"

    return [
        f"const {index} point = ({index})block * {width} + {result};",
        f"const int lane = {lane};",
        f"const bool exists = point < {math.prod(loop.shape)};",
        f"{kind} total = {constant(loop.body[reduce.identity].detail, dtype)};",
        "#pragma unroll 8",
        f"for ({index} term = lane; exists && term < {terms}; term += {lanes}) {{",
        *_indented([*_body(loop), combine(f"v{reduce.value}")]),
        "}",
        f"{kind}* totals = ({kind}*)scratch + threadIdx.x;",
        f"for (int half = {lanes // 2}; half; half /= 2) {{",
        "  if (lane >= half && lane < 2 * half) *totals = total;",
        "  __syncthreads();",
        f"  if (lane < half) {combine(f'totals[half * {distance}]')}",
        "}",
        f"if (exists && lane == 0) b{reduce.buffer}[point] = total;",
    ]


def _function(name: str, loop: Loop) -> str:
    pointers = [
        f"{'' if number in loop.written else 'const '}{c_type(dtype)}* __restrict__ b{number}"
        for number, dtype in enumerate(loop.buffers)
    ]
    header = (
        f"__device__ __forceinline__ void {name}({', '.join(['unsigned block', *pointers])}) {{"
    )
    lines = _pointwise(loop) if loop.reduce is None else _reduction(loop, loop.reduce)
    return "\n".join([header, *_indented(lines), "}"])


class Entry(NamedTuple):
    """How to launch a kernel. Its arguments are the table, then the addresses of `buffers`."""

    name: str
    blocks: int
    buffers: Sequence[Buffer]


def _kernel(kernel: Kernel, loops: dict[Loop, str], texts: dict[str, str]) -> Entry:
    fixed = {buffer: n for n, buffer in enumerate(b for b in kernel.buffers if b.is_fixed)}

    def pointer(buffer: Buffer, dtype: DType) -> str:
        if buffer.is_fixed:
            return f"({c_type(dtype)}*)p{fixed[buffer]}"
        return f"({c_type(dtype)}*){'&' * (buffer.role is Role.SCALAR)}table[{buffer.place}]"

    lines, end = [], 0
    # Blocks start in order, and those of a reduction run longest.
    for loop, buffers in sorted(kernel.launches, key=lambda launch: launch.loop.reduce is None):
        name = loops.setdefault(loop, f"loop{len(loops)}")
        call = f"{name}(blockIdx.x - {end}, {', '.join(map(pointer, buffers, loop.buffers))});"
        # The host is watching for the status while the rest still runs.
        fence = " __threadfence_system();" * any(b.role is Role.STATUS for b in buffers)
        end += _blocks(loop)
        lines.append(f"if (blockIdx.x < {end}) {{ {call}{fence} return; }}")
    parameters = ["const slot* __restrict__ table", *(f"void* p{n}" for n in fixed.values())]
    text = "\n".join([f"({', '.join(parameters)}) {{", *_indented(lines), "}"])
    return Entry(texts.setdefault(text, f"kernel{len(texts)}"), end, list(fixed))


def chunk_slots(program: Program) -> int:
    """How many slots one launch of `fill_table` carries."""
    slots = len(program.arguments) + len(program.results) + len(program.status)
    return max(min(slots, MOST_SLOTS), 1)


def render(program: Program) -> tuple[str, dict[int, Entry]]:
    """The source, and the entry of each kernel in the program by its id."""
    loops: dict[Loop, str] = {}
    texts: dict[str, str] = {}
    entries = {id(s): _kernel(s, loops, texts) for s in program.steps if isinstance(s, Kernel)}
    parts = [
        "typedef unsigned long long slot;",
        f"__shared__ slot scratch[{THREADS}];",
        f"struct Chunk {{ slot slots[{chunk_slots(program)}]; }};",
        'extern "C" __global__ void fill_table(slot* table, const __grid_constant__ Chunk from) {\n'
        "  table[threadIdx.x] = from.slots[threadIdx.x];\n}",
        *(_function(name, loop) for loop, name in loops.items()),
        *(
            f'extern "C" __global__ void __launch_bounds__({THREADS}) {name}{text}'
            for text, name in texts.items()
        ),
    ]
    return "\n\n".join(parts) + "\n", entries
