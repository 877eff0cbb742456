"""jit on a card that other threads use, that is full, or whose libraries refuse."""

import gc
import itertools
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp

pytestmark = pytest.mark.gpu


def whole(*shape):
    """Small whole numbers, whose sums are exact in any order and precision."""
    return np.random.default_rng(shape).integers(-1, 2, shape).astype(np.float32)


def assert_compiles_right(f, *args, calls=3):
    """The second call captures a graph, and the third replays it."""
    compiled, on_gpu, expected = xg.jit(f), xg.to_device(args, "gpu"), f(*args)
    for _ in range(calls):
        np.testing.assert_array_equal(xg.to_numpy(compiled(*on_gpu)), expected)
    return compiled.explain(*on_gpu)


def product(rows):
    """One that is large enough to be tuned."""
    return lambda a, b: xp.abs(xp.matmul(a, b)), whole(rows, 640), whole(640, 656)


def convolution(side):
    return nn.conv2d, whole(4, 32, side, side), whole(48, 32, 3, 3)


@pytest.fixture
def slow_captures(monkeypatch):
    """Gives other threads the time to get in the way."""
    from xpgrad_cupy.device import driver
    from xpgrad_cupy.libraries import cublas

    def slowly(function):
        return lambda *args: (time.sleep(0.01), function(*args))[1]

    monkeypatch.setattr(driver.CudaFunction, "launch", slowly(driver.CudaFunction.launch))
    monkeypatch.setattr(cublas.lt, "matmul", slowly(cublas.lt.matmul))


def beside(disturb, *works):
    """Calls `disturb` over and over while the others run, each in a thread."""
    done = threading.Event()

    def disturbing():
        while not done.wait(0.001):
            disturb()

    with ThreadPoolExecutor(1 + len(works)) as pool:
        other = pool.submit(disturbing)
        try:
            for future in [pool.submit(work) for work in works]:
                future.result()
        finally:
            done.set()
        other.result()


@pytest.mark.usefixtures("slow_captures")
def test_a_thread_synchronises_while_others_tune_and_capture():
    works = [lambda n=n: assert_compiles_right(*product(n)) for n in (664, 672)]
    beside(lambda: xg.synchronize("gpu"), *works, lambda: assert_compiles_right(*convolution(33)))


@pytest.mark.usefixtures("slow_captures")
def test_a_thread_changes_its_stream_while_another_tunes_and_captures():
    import cupy

    streams = itertools.cycle([cupy.cuda.Stream(non_blocking=True) for _ in range(2)])
    double, x = xg.jit(lambda x: 2 * x), xg.to_device(np.ones(3), "gpu")
    xg.synchronize("gpu")

    def on_the_next_stream():
        with next(streams):
            assert double(x).get().tolist() == [2, 2, 2]

    beside(on_the_next_stream, lambda: assert_compiles_right(*product(680)))


def test_a_capture_that_other_code_spoils_is_made_again(monkeypatch):
    import cupy

    from xpgrad_cupy.device import driver

    made, spoilt = [], []
    init, capture_after = driver.CudaGraph.__init__, driver._capture_after

    def spoiling(stream, nodes):
        capture_after(stream, nodes)
        if nodes and not spoilt:
            with ThreadPoolExecutor(1) as pool:
                spoilt.append(pool.submit(cupy.cuda.runtime.deviceSynchronize).exception())

    monkeypatch.setattr(driver, "_capture_after", spoiling)
    monkeypatch.setattr(driver.CudaGraph, "__init__", lambda *args: made.append(init(*args)))
    assert_compiles_right(*product(688), calls=4)
    assert "capturing" in str(spoilt[0]) and len(made) == 1


def test_a_product_for_which_cublas_has_no_algorithm(monkeypatch):
    from xpgrad_cupy.libraries import cublas

    assert "library call: matmul of" in assert_compiles_right(*product(696))
    monkeypatch.setattr(cublas._Matmul, "_suggestions", lambda self, count: [])
    assert "library call: matmul of" not in assert_compiles_right(*product(704))
    halves = [x.astype(np.float16) for x in (whole(168, 176), whole(184, 176), whole(184))]
    assert "library call: matmul of" not in assert_compiles_right(nn.linear, *halves)


def test_one_refused_product_leaves_the_others_with_cublas(monkeypatch):
    from xpgrad_cupy.libraries import cublas

    usual = cublas._Matmul._suggestions

    def suggestions(self, count):
        return [] if self._routine.results[0].shape == (720, 656) else usual(self, count)

    monkeypatch.setattr(cublas._Matmul, "_suggestions", suggestions)
    operands = whole(720, 640), whole(640, 656), whole(656, 728)
    plan = assert_compiles_right(lambda a, b, c: xp.matmul(xp.matmul(a, b), c), *operands)
    assert plan.count("library call: matmul of") == 1


def test_a_refused_eager_product_is_asked_for_once(monkeypatch):
    from xpgrad_cupy.libraries import cublas

    asked = []
    monkeypatch.setattr(cublas._Matmul, "_suggestions", lambda self, n: asked.append(n) or [])
    a, b = whole(72, 88).astype(np.float16), whole(88, 104).astype(np.float16)
    for _ in range(3):
        np.testing.assert_array_equal(xg.to_numpy(xp.matmul(*xg.to_device((a, b), "gpu"))), a @ b)
    assert len(asked) == 1


def make_fail(monkeypatch, owner, name, error, times):
    """Has a function fail so many times. Gives the list of its calls."""
    usual, calls = getattr(owner, name), []

    def failing(*args):
        calls.append(name)
        if len(calls) <= times:
            raise error
        return usual(*args)

    monkeypatch.setattr(owner, name, failing)
    return calls


@pytest.mark.parametrize("times", [1, 2], ids=["until the pool is emptied", "for one compilation"])
def test_a_library_that_is_short_of_memory_is_asked_again(times, monkeypatch):
    from xpgrad_cupy.libraries import cublas

    error = cublas.lt.cuBLASLtError(3)
    assert "ALLOC_FAILED" in str(error)
    make_fail(monkeypatch, cublas.lt, "matmul_algo_get_heuristic", error, times)
    case = product(728 + 8 * times)
    assert ("library call: matmul of" in assert_compiles_right(*case)) == (times == 1)
    assert "library call: matmul of" in assert_compiles_right(*case)


def test_a_product_whose_timing_was_spoilt_is_timed_again(monkeypatch):
    from xpgrad_cupy.libraries.tuning import Stopwatch

    error = RuntimeError("cudaErrorStreamCaptureInvalidated")
    calls = make_fail(monkeypatch, Stopwatch, "_time", error, 1)
    counts = [(assert_compiles_right(*product(752)), len(calls))[1] for _ in range(3)]
    assert 0 < counts[0] < counts[1] == counts[2]


def test_a_graph_that_does_not_fit_is_tried_ever_more_rarely(monkeypatch):
    from xpgrad_cupy.device import driver

    error = xg.DeviceError("CUDA failed: CUDA_ERROR_OUT_OF_MEMORY")
    calls = make_fail(monkeypatch, driver.CudaGraph, "__init__", error, 8)
    assert_compiles_right(xp.abs, whole(5), calls=16)
    assert len(calls) == 8  # Twice each, after 1, 2, 4 and 8 runs.


def test_the_first_launch_of_a_graph_is_tried_again(monkeypatch):
    import cupy

    error = cupy.cuda.runtime.CUDARuntimeError(2)
    calls = make_fail(monkeypatch, cupy.cuda.runtime, "graphLaunch", error, 1)
    assert_compiles_right(xp.abs, whole(6), calls=3)
    assert len(calls) == 3


def test_a_refusal_for_want_of_memory_is_not_remembered(monkeypatch):
    from xpgrad_cupy.libraries import cudnn, planner

    def refuse(*_):
        raise planner.Declined("None of cuDNN's engines suits")

    with monkeypatch.context() as patch:
        patch.setattr(planner, "make_room", lambda: False)
        patch.setattr(cudnn.Cudnn, "candidates", refuse)
        assert "library call: conv of" not in assert_compiles_right(*convolution(35))
    assert "library call: conv of" in assert_compiles_right(*convolution(35))


alone = pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="It needs the whole card")


def fill_the_card():
    """Blocks of the pool, beside which the driver has next to nothing."""
    import cupy

    held = []
    gc.collect()
    for size in (2**n for n in range(36, 19, -1)):
        while cupy.cuda.runtime.memGetInfo()[0] >= size + 2**22:
            held.append(cupy.cuda.alloc(size))
    assert cupy.cuda.runtime.memGetInfo()[0] < 2**24
    return held


@alone
@pytest.mark.parametrize("case", [convolution(37), product(712)], ids=["convolution", "product"])
def test_the_pool_gives_back_what_it_does_not_use(case):
    f, *args = case
    on_gpu = xg.to_device(args, "gpu")
    fill_the_card()
    compiled = xg.jit(f)
    for _ in range(3):
        np.testing.assert_array_equal(xg.to_numpy(compiled(*on_gpu)), f(*args))
    assert re.search("library call: (conv|matmul) of", compiled.explain(*on_gpu))


@alone
def test_a_card_that_another_process_fills_gives_a_memory_error():
    import cupy

    script = "import numpy as np, xpgrad as xg; xg.to_device(np.ones(3), 'gpu')"
    held = fill_the_card()
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    del held
    cupy.get_default_memory_pool().free_all_blocks()
    assert "\nMemoryError: gpu:0 has 0 bytes free" in done.stderr and "nvidia-smi" in done.stderr
