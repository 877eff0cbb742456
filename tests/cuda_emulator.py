"""Runs the GPU's programs on the CPU: their CUDA source through g++, and libraries by NumPy."""

import ctypes
import random
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from xpgrad.compiler.kernel.buffers import FAILED
from xpgrad.compiler.kernel.ir import Kernel
from xpgrad.compiler.lower import lower
from xpgrad.compiler.program.ir import ProcedureCall, Repeat, leaves
from xpgrad.compiler.program.memory import predecessors
from xpgrad.compiler.runtime import Runtime
from xpgrad.core.primitive import unstaged
from xpgrad.core.values import PRIMITIVES, Concrete
from xpgrad_cupy.codegen.render import render
from xpgrad_cupy.codegen.target import TARGET
from xpgrad_cupy.runtime.control import steer

HEADER = Path(__file__).with_suffix(".h")
FLAGS = "-std=c++17 -shared -fPIC -w -ffp-contract=off"
# A wide load from an odd address is a fault on a GPU, so it is made one here.
FLAGS += " -fsanitize=alignment -fsanitize-undefined-trap-on-error"
ENTRY = """
extern "C" int run{n}(Given* given, unsigned blocks, unsigned shared_bytes) {{
  static Given* current;
  current = given;
  entry = [] {{ kernel{n}(*current); }};
  return run_blocks(blocks, shared_bytes);
}}"""


def build(names):
    """One library from the texts that are the keys of `names`, whose values name their kernels."""
    parts = []
    for n, (text, name) in enumerate(names.items()):
        renamed = text.replace(f"{name}(const", f"kernel{n}(const")
        parts.append(f"namespace module{n} {{\n{renamed}{ENTRY.format(n=n)}\n}}")
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *FLAGS.split(), "-include", HEADER, "-xc++", "-", "-o", f"{folder}/k.so"]
        subprocess.run(command, input="\n".join(parts), text=True, check=True)
        return ctypes.CDLL(f"{folder}/k.so")


def shuffled(steps):
    """Some order that a CUDA graph could take: as late as their dependencies let steps be."""
    awaited, order = predecessors(steps), {}

    def visit(n):
        if n not in order:
            for other in awaited[n]:
                visit(other)
            order[n] = steps[n]

    for n in random.Random(0).sample(range(len(steps)), len(steps)):
        visit(n)
    return list(order.values())


def assert_independent(launches):
    """A kernel's loops run side by side, so none may read what another writes."""
    writers = {buffer: launch for launch in launches for buffer in launch.writes}
    assert all(writers.get(x, launch) is launch for launch in launches for x in launch.reads)


class Steered:
    """The device that the GPU's own code for loops and branches drives."""

    def __init__(self, emulated, cells):
        self._emulated, self._cells = emulated, cells

    def segment(self, steps, moves):
        order = shuffled(steps)
        # A graph keeps its addresses, so only a segment that moves may use the counts.
        return lambda stream, counts: self._emulated._run(
            order, self._cells, counts if moves else (None,) * len(counts)
        )

    def host_call(self, step):
        call = self._emulated.call(step, self._cells)
        return lambda stream, counts: call()

    def watched(self, step):
        return self.segment([step], moves=True)

    def read(self, buffer):
        return int(self._emulated.array(buffer, self._cells).item())


class Emulated(Runtime):
    def __init__(self, task, backend, target=TARGET):
        super().__init__(lower(task, target), backend, np.empty, np.array, lambda x: x.ctypes.data)
        self._contiguous, self._device = lambda x: np.array(x, order="C"), task.device
        generated = (x for x in leaves(self.program.steps) if type(x) in (Kernel, ProcedureCall))
        self._sources, self._stop = {id(x): render(x) for x in generated}, np.zeros(1, np.int64)
        names = {source.text: source.name for source in self._sources.values()}
        self._texts, self._code = list(names), build(names)

    def bind(self, cells):
        launches = steer(self.program.steps, Steered(self, cells))

        def run(arguments):
            slots, results, _held = self.slots(arguments)
            status = np.zeros(len(self.program.status), np.int64)
            places = [status.ctypes.data + 8 * n for n in range(status.size)]
            self._table = np.frombuffer(self.table.pack(*slots, *places) + bytes(8), np.uint64)
            self.arena[:] = 0xFF
            for enqueue in launches:
                enqueue(0, ())
            if status.size and status[0] == FAILED:
                self.raise_failure(status)
            return results

        return run

    def _run(self, steps, cells, counts):
        for step in steps:
            if isinstance(step, Repeat):
                for count in range(step.length):
                    self._run(step.steps, cells, (*counts, count))
            elif isinstance(step, (Kernel, ProcedureCall)):
                assert_independent(getattr(step, "launches", []))
                _, text, blocks, shared_bytes, buffers = self._sources[id(step)]
                given = [
                    self._table.ctypes.data,
                    *(self.address(x, cells, counts) for x in buffers),
                    self._stop.ctypes.data,
                ]
                run = getattr(self._code, f"run{self._texts.index(text)}")
                assert run((ctypes.c_uint64 * len(given))(*given), blocks, shared_bytes) == 0
            else:
                self._library(step, cells, counts)

    def _library(self, step, cells, counts):
        name, params, operands, results = step.routine
        arrays = []
        for tensor, buffer in zip(operands + results, step.reads + step.writes):
            address, size = self.address(buffer, cells, counts), tensor.dtype.itemsize
            assert address % 16 == 0
            memory = (ctypes.c_char * buffer.nbytes).from_address(address)
            strides = [step * size for step in tensor.strides]
            arrays.append(
                np.ndarray(tensor.shape, tensor.dtype, memory, tensor.offset * size, strides)
            )
        values = [
            Concrete(x.copy(), x.shape, t.dtype, self._device) for x, t in zip(arrays, operands)
        ]
        bias = values.pop().data if name == "matmul" and len(values) == 3 else 0
        with unstaged():
            out = PRIMITIVES[name](*values, **dict(params))
        for target, value in zip(arrays[len(operands) :], getattr(out, "parts", [out])):
            target[...] = value.data + bias
