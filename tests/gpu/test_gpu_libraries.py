"""cuBLASLt and cuDNN against the CPU in float64."""

import functools
import subprocess
import sys

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp

pytestmark = pytest.mark.gpu

#: The greatest error, as a share of the greatest element. TF32 would give 3e-4 in float32.
TOLERANCES = {"float64": 1e-13, "float32": 5e-6, "float16": 4e-3, "bfloat16": 3e-2}
HALVES = ["float16", "bfloat16"]


def drawn(shapes, dtype, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(getattr(xp, dtype)) for shape in shapes]


def assert_agrees(f, shapes, dtype, maybe_jit, tolerance=None):
    """Compares the value of `f` and its gradients."""

    def both_ways(cotangent, *args):
        out, pullback = xg.vjp(f, *args)
        return out, *pullback(cotangent)

    args = drawn(shapes, dtype)
    shape = f(*(xp.asarray(x.astype(np.float64)) for x in args)).shape
    args = [*drawn([shape], dtype, seed=1), *args]
    expected = both_ways(*(x.astype(np.float64) for x in args))
    on_gpu = xg.to_device(args, "gpu")
    run = maybe_jit(both_ways)
    for _ in range(3):  # The later calls replay a graph.
        for got, wanted in zip(xg.to_numpy(run(*on_gpu)), expected, strict=True):
            assert got.dtype == args[0].dtype
            limit = (tolerance or TOLERANCES[dtype]) * np.abs(wanted).max()
            np.testing.assert_allclose(got.astype(np.float64), wanted, rtol=0, atol=limit)
    for after, before in zip(xg.to_numpy(on_gpu), args):
        assert after.tobytes() == before.tobytes()


PRODUCTS = {
    "plain": (lambda a, b: a @ b, [(256, 384), (384, 512)]),
    "odd and transposed": (lambda a, b: a.mT @ b.mT, [(301, 257), (263, 301)]),
    "unaligned": (lambda a, b: a[1:, 3:] @ b[:, 1:-2], [(258, 323), (320, 259)]),
    "batched": (lambda a, b: a @ b.mT, [(2, 3, 130, 136), (2, 3, 144, 136)]),
    "one for the batch": (lambda a, b: a @ b, [(136, 200), (5, 200, 129)]),
    "reversed": (lambda a, b: a[::-1] @ b[:, ::2], [(3, 128, 160), (3, 320, 144)]),
    "long": (lambda a, b: a @ b, [(24, 16384), (16384, 40)]),
    "one row": (lambda a, b: a @ b, [(1, 1025), (1025, 1031)]),
    "bias": (lambda a, b, c: a @ b.mT + c, [(256, 384), (512, 384), (512,)]),
    "odd bias": (lambda a, b, c: a @ b + c[1:], [(255, 383), (383, 509), (510,)]),
}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("case", PRODUCTS)
def test_products(case, dtype, maybe_jit):
    assert_agrees(*PRODUCTS[case], dtype, maybe_jit)


CONVOLUTIONS = {
    "plain": (nn.conv2d, (4, 32, 12, 12), (64, 32, 3, 3), {"padding": 1}),
    "odd": (nn.conv2d, (3, 3, 13, 10), (7, 3, 3, 2), {"stride": (2, 3), "padding": (2, 0)}),
    "pointwise": (nn.conv2d, (2, 16, 8, 8), (24, 16, 1, 1), {"stride": 2}),
    "one channel": (nn.conv2d, (1, 1, 9, 9), (1, 1, 3, 3), {}),
    "uneven": (nn.conv2d, (2, 8, 9, 9), (8, 8, 2, 4), {"padding": "same"}),
    "groups": (nn.conv2d, (2, 12, 11, 11), (18, 4, 3, 3), {"groups": 3, "dilation": 2}),
    "depthwise": (nn.conv2d, (2, 16, 9, 9), (16, 1, 3, 3), {"groups": 16, "padding": 1}),
    "line": (nn.conv1d, (3, 8, 33), (16, 8, 5), {"stride": 2, "padding": 3}),
    "volume": (nn.conv3d, (2, 8, 5, 6, 7), (8, 8, 3, 2, 3), {"padding": 1}),
    "transposed": (
        nn.conv_transpose2d,
        (2, 8, 5, 6),
        (8, 16, 3, 3),
        {"stride": 2, "output_padding": 1},
    ),
}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolutions(case, dtype, maybe_jit):
    function, x, w, options = CONVOLUTIONS[case]
    assert_agrees(lambda x, w: function(x, w, **options), [x, w], dtype, maybe_jit)


def attend(**options):
    return lambda *args: nn.scaled_dot_product_attention(*args, **options)


def packed(x):
    q, k, v = (xp.permute_dims(x[:, :, n], (0, 2, 1, 3)) for n in range(3))
    return attend(is_causal=True)(q, k, v)


ATTENTIONS = {
    "packed": (packed, [(2, 128, 3, 4, 64)], "bfloat16"),
    "odd": (attend(scale=0.2), [(1, 3, 37, 24), (1, 3, 53, 24), (1, 3, 53, 40)], "float16"),
    "few keys": (attend(is_causal=True), [(2, 1, 70, 32), *[(2, 1, 9, 32)] * 2], "float16"),
    "unaligned": (lambda x: attend()(*[x[..., 1:17]] * 3), [(2, 2, 20, 19)], "bfloat16"),
    "half a tile": (attend(), [(3, 2, 192, 64)] * 3, "bfloat16"),
    "odd width": (attend(), [(2, 2, 9, 5)] * 3, "float16"),
    "negative scale": (attend(scale=-0.3, is_causal=True), [(2, 2, 16, 8)] * 3, "float16"),
    "bias": (attend(), [*[(2, 2, 16, 8)] * 3, (16, 16)], "bfloat16"),
    "float32": (attend(is_causal=True), [(2, 2, 64, 32)] * 3, "float32"),
}


@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention(case, maybe_jit):
    assert_agrees(*ATTENTIONS[case], maybe_jit)


@pytest.mark.parametrize(
    ("f", "shapes"),
    [PRODUCTS["plain"], (nn.conv2d, [(8, 64, 16, 16), (64, 64, 3, 3)])],
    ids=["product", "convolution"],
)
def test_tf32_is_used_only_when_asked_for(f, shapes, maybe_jit):
    def rounded(*args):
        with xg.precision("tf32"):
            return f(*args)

    assert_agrees(rounded, shapes, "float32", maybe_jit, tolerance=2e-3)
    # TF32 has no room for the last bit of these, and every sum of them here is exact in float32.
    x, ones = np.full(shapes[0], 1 + 2**-12, np.float32), np.ones(shapes[1], np.float32)
    got = maybe_jit(lambda *args: f(*args))(*xg.to_device((x, ones), "gpu"))
    np.testing.assert_array_equal(xg.to_numpy(got), f(x, ones))


@pytest.mark.parametrize("dtype", HALVES)
def test_long_sums_of_half_precision_are_kept_in_float32(dtype, maybe_jit):
    # The two halves of each sum are far beyond what the dtype holds exactly, and differ by one.
    a, b = np.ones((32, 2**15)), np.ones((2**15, 32))
    b[2**14 :], b[0] = -1, 2
    a, b = xg.to_device([x.astype(getattr(xp, dtype)) for x in (a, b)], "gpu")
    got = xg.to_numpy(maybe_jit(lambda a, b: xp.matmul(a, b))(a, b))
    np.testing.assert_array_equal(got.astype(np.float64), np.ones((32, 32)))


def convolution_routine(stride=1):
    from xpgrad.compiler.program.ir import Routine
    from xpgrad_cupy.libraries.plans import dense

    shapes = (8, 32, 16, 16), (32, 32, 3, 3), (8, 32, 16 // stride, 16 // stride)
    x, w, y = (dense(shape, xp.float16, (0, 2, 3, 1)) for shape in shapes)
    params = {"dilation": (1, 1), "groups": 1, "padding": ((1, 1),) * 2, "stride": (stride,) * 2}
    return Routine("conv", tuple(params.items()), (x, w), (y,))


@pytest.fixture
def libraries():
    from xpgrad_cupy.libraries import planner

    if problem := planner.cudnn_problem():
        pytest.skip(problem)
    return planner


def test_a_choice_is_kept_on_disk(libraries, monkeypatch):
    routine = convolution_routine()
    (first,) = libraries.Libraries(0).prepare([routine])
    monkeypatch.delattr("xpgrad_cupy.libraries.cudnn.Cudnn.candidates")
    (second,) = libraries.Libraries(0).prepare([routine])
    assert (second.name, second.workspace_bytes) == (first.name, first.workspace_bytes)


def test_a_call_without_a_plan_is_not_offered_again(libraries, monkeypatch):
    routine, fresh = convolution_routine(stride=2), libraries.Libraries(0)
    call = routine.name, routine.operands, dict(routine.params)
    assert fresh.layouts(*call) is not None
    monkeypatch.setattr("xpgrad_cupy.libraries.cudnn._buildable", lambda graph, indices: iter(()))
    with pytest.raises(libraries.Declined):
        fresh.prepare([routine])
    assert fresh.layouts(*call) is None


@pytest.mark.parametrize("operands", [(3,), (2, 3)], ids=["with a bias", "all"])
def test_a_product_without_a_sound_algorithm_runs_another_way(operands, monkeypatch):
    from xpgrad_cupy.libraries.planner import Libraries

    def fault(self, attempt):
        return "planted" if len(attempt.routine.operands) in operands else None

    monkeypatch.setattr("xpgrad_cupy.libraries.faults.KnownFaults.of", fault)
    monkeypatch.setattr("xpgrad_cupy.libraries.planner.cached", lambda key, build: build())
    monkeypatch.setattr(xg.Device("gpu").backend, "libraries", Libraries(0))
    shapes = [(264, 392), (392, 520), (520,)]
    assert_agrees(lambda a, b, c: a @ b + c, shapes, "float16", xg.jit)


def test_everything_works_without_cudnn():
    script = f"""
import runpy, sys
sys.modules["cudnn"] = None
tests = runpy.run_path({__file__!r})
for maybe_jit in (lambda f: f, tests["xg"].jit):
    tests["test_convolutions"]("odd", "bfloat16", maybe_jit)
    tests["test_attention"]("packed", maybe_jit)
from xpgrad_cupy.device.features import cudnn_problem
assert "not installed" in cudnn_problem()
"""
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)


@pytest.mark.parametrize(
    ("dtype", "count", "is_replaced"),
    [("uint8", 1, True), ("uint16", 129, True), ("uint32", 1001, True), ("uint32", 2**20, False)],
)
def test_a_kernel_stands_in_for_a_small_memset(dtype, count, is_replaced):
    import cupy
    from cuda.bindings import driver as cuda

    from xpgrad_cupy.device import driver
    from xpgrad_cupy.runtime import memsets

    queue, x = xg.Device("gpu").backend.queue, cupy.zeros(count + 2, dtype)
    (fill,), stream = queue.start_loading([memsets.source()])(), queue.capture_stream
    value, is_memset = 0x84838281 % 256**x.itemsize, []
    memset = getattr(cuda, f"cuMemsetD{8 * x.itemsize}Async")

    def add_one():
        with stream:
            cupy.add(x, 1, out=x)

    def edit(graph):
        memsets.replace(fill, graph)
        for node in cuda.cuGraphGetNodes(graph, 3)[1]:
            is_memset.append("MEMSET" in cuda.cuGraphNodeGetType(node)[1].name)

    cupy.cuda.runtime.deviceSynchronize()
    add_one()  # This compiles its kernel.
    middle = functools.partial(memset, x[1:].data.ptr, value, count, stream.ptr)
    graph = driver.CudaGraph([(add_one, []), (middle, [0]), (add_one, [1])], stream.ptr, edit)
    cupy.cuda.runtime.graphLaunch(graph.handle, stream.ptr)
    stream.synchronize()
    assert any(is_memset) != is_replaced
    assert x.get().tolist() == [3, *[value + 1] * count, 3]
