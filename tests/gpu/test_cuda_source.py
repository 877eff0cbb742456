"""The CUDA source that xpgrad generates compiles. NVRTC needs no GPU for that."""

import os

import numpy as np
import pytest
from programs import random_program

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.compiler.kernel.ir import Kernel
from xpgrad.compiler.procedure.ir import walk
from xpgrad.compiler.program.ir import ProcedureCall, leaves
from xpgrad.core import dtypes
from xpgrad.core.values import PRIMITIVES
from xpgrad_conformance.runner import programs
from xpgrad_cupy.codegen.instructions import c_type
from xpgrad_cupy.codegen.render import render
from xpgrad_cupy.eager import elementwise


@pytest.fixture
def compile_source():
    if not os.environ.get("CI"):
        pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC is not installed")
    from xpgrad_cupy.device.nvrtc import compile_source

    return compile_source


def kernels(program):
    return [step for step in leaves(program.steps) if isinstance(step, (Kernel, ProcedureCall))]


def constructs(kernel):
    """Every kind of thing in a kernel that the renderer has to spell."""
    if isinstance(kernel, ProcedureCall):
        procedure, values = kernel.procedure, kernel.procedure.values
        yield from ((x.op, x.dtype, *(values[n].dtype for n in x.operands)) for x in values)
        yield from ((x.place, x.dtype) for x in procedure.arrays)
        yield from ((type(x), procedure.is_bounded) for x in walk(procedure.body))
        return
    for loop, buffers in kernel.launches:
        yield from ((buffer.role, buffer.dtype) for buffer in buffers)
        for body, stores, reduces, _ in loop.phases:
            yield from ((x.op, x.dtype, *(body[n].dtype for n in x.operands)) for x in body)
            yield from ((store.combine, loop.buffers[store.buffer]) for store in stores)
            yield from (
                (x.combine, loop.across, not loop.tiled, body[x.value].dtype) for x in reduces
            )


def test_every_construct_in_the_conformance_cases(gpu_program, compile_source):
    smallest = {}
    for function, inputs in programs():
        try:
            program = gpu_program(function, *inputs)
        except xg.TraceError:
            continue
        for kernel in kernels(program):
            for construct in set(found := list(constructs(kernel))):
                if construct not in smallest or len(found) < smallest[construct][0]:
                    smallest[construct] = len(found), kernel
    seen = set()
    for construct, (_, kernel) in sorted(smallest.items(), key=lambda item: -item[1][0]):
        if construct not in seen:
            seen.update(constructs(kernel))
            assert compile_source(render(kernel).text, "90").startswith(b"\x7fELF")
    assert len(seen) > 300


@pytest.mark.parametrize("seed", range(3))
def test_random_program(seed, gpu_program, compile_source):
    f, arguments = random_program(seed)
    for kernel in kernels(gpu_program(f, *arguments)):
        assert compile_source(render(kernel).text, "90").startswith(b"\x7fELF")


@pytest.mark.parametrize("capability", ["75", "80", "90", "120"])
def test_a_training_step_for_each_generation_of_card(capability, gpu_program, compile_source):
    def step(model, opt, x, y):
        opt.update(model, xg.grad(lambda model: nn.cross_entropy(model(x), y))(model))

    model = nn.Sequential(nn.Linear(300, 200), nn.ReLU(), nn.Linear(200, 10))
    opt = optim.Optimizer(model, optim.adam())
    program = gpu_program(step, model, opt, np.ones((99, 300)), np.ones(99, int))
    for kernel in kernels(program):
        assert compile_source(render(kernel).text, capability).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "name", [x.name for x in PRIMITIVES.values() if elementwise.is_generated(x)]
)
def test_an_eager_kernel_needs_only_its_preamble(name, compile_source):
    op = PRIMITIVES[name]
    count = len(op.partials) or {"sign": 1, "round": 1, "stand_in": 3}.get(name, 2)
    for dtype in [dtypes.int64] if name == "random_bits" else [dtypes.float32, dtypes.float64]:
        code, result = elementwise.source(name, (dtype,) * count)
        operands = "".join(f"{c_type(dtype)} x{n}, " for n in range(count))
        kernel = f"__global__ void f({operands}{c_type(result)}& y) {{ {code} }}"
        assert compile_source(elementwise.PREAMBLE + kernel, "90").startswith(b"\x7fELF")


def test_indices_widen_past_what_32_bits_hold(gpu_program, compile_source):
    x = np.broadcast_to(np.uint8(1), (3, 2**30))
    program = gpu_program(lambda x: (x.T + 1, x.sum()), x)
    assert program.steps[0].launches[0].loop.index_dtype == np.int64
    for kernel in kernels(program):
        assert compile_source(render(kernel).text, "90").startswith(b"\x7fELF")


def test_source_that_is_wrong_is_refused_with_the_log(compile_source):
    with pytest.raises(xg.DeviceError, match="no_such_name"):
        compile_source("__global__ void f() { no_such_name(); }", "90")


@pytest.mark.parametrize("dtype", ["uint8", "float64"])
def test_sorts_and_running_totals(gpu_program, compile_source, dtype):
    def f(x):
        return xg.xp.argsort(x), xg.xp.cumulative_prod(x)

    steps = leaves(gpu_program(f, np.ones(999, dtype)).steps)
    calls = [step for step in steps if not isinstance(step, Kernel)]
    assert len(calls) == 6
    assert all(compile_source(render(x).text, "90").startswith(b"\x7fELF") for x in calls)


def test_fourier_transforms(gpu_program, compile_source):
    program = gpu_program(xg.xp.fft.rfft, np.ones((3, 2 * 16 * 17), np.float32))
    calls = [step for step in leaves(program.steps) if isinstance(step, ProcedureCall)]
    assert [x.procedure.name for x in calls] == ["fft_17", "fft_16", "fft_unpack"]
    assert all(compile_source(render(x).text, "90").startswith(b"\x7fELF") for x in calls)


@pytest.mark.parametrize("size", [2, 6])
def test_small_solvers(gpu_program, compile_source, size):
    def f(a):
        return xg.xp.linalg.inv(xg.xp.linalg.cholesky(a)), xg.xp.linalg.det(a)

    steps = leaves(gpu_program(f, np.ones((99, size, size), "float32")).steps)
    calls = [step for step in steps if not isinstance(step, Kernel)]
    assert len(calls) == 5
    assert all(compile_source(render(x).text, "90").startswith(b"\x7fELF") for x in calls)
