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
from xpgrad.compiler.program.ir import HostFallback, Repeat, leaves
from xpgrad.compiler.program.memory import predecessors
from xpgrad.compiler.runtime import Runtime
from xpgrad.core.primitive import unstaged
from xpgrad.core.values import PRIMITIVES, Concrete
from xpgrad_cupy.codegen.render import render
from xpgrad_cupy.codegen.target import TARGET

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


class Emulated(Runtime):
    def __init__(self, task, backend, target=TARGET):
        super().__init__(lower(task, target), backend, np.empty, np.array, lambda x: x.ctypes.data)
        self._contiguous, self._device = lambda x: np.array(x, order="C"), task.device
        self._sources = {id(x): render(x) for x in leaves(self.program.steps) if type(x) is Kernel}
        names = {source.text: source.name for source in self._sources.values()}
        self._texts, self._code = list(names), build(names)

    def bind(self, cells):
        def run(arguments):
            slots, results, _held = self.slots(arguments)
            status = np.zeros(len(self.program.status), np.int64)
            places = [status.ctypes.data + 8 * n for n in range(status.size)]
            self._table = np.frombuffer(self.table.pack(*slots, *places) + bytes(8), np.uint64)
            self.arena[:] = 0xFF
            for segment in self.program.segments():
                if isinstance(segment, HostFallback):
                    self.call(segment, cells)()
                else:
                    self._run(shuffled(segment), cells, ())
            if status.size and status[0] == FAILED:
                self.raise_failure(status)
            return results

        return run

    def _run(self, steps, cells, counts):
        for step in steps:
            if isinstance(step, Repeat):
                for count in range(step.length):
                    self._run(step.steps, cells, (*counts, count))
            elif isinstance(step, Kernel):
                assert_independent(step.launches)
                _, text, blocks, shared_bytes, buffers = self._sources[id(step)]
                given = [
                    self._table.ctypes.data,
                    *(self.address(x, cells, counts) for x in buffers),
                    0,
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
