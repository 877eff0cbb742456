"""Many threads, steps, shapes and processes. `pytest --soak` runs these at full size."""

import contextlib
import functools
import gc
import itertools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpgrad as xg
from xpgrad import nn, optim, xp
from xpgrad.compiler import cache
from xpgrad.jit import cache as traces


def loss(model, x, y):
    return nn.cross_entropy(model(x), y)


def step(model, opt, x, y):
    value, grads = xg.value_and_grad(loss)(model, x, y)
    opt.update(model, grads)
    return value


def problem(device, rows=8, width=4, middle=nn.Tanh):
    model = nn.Sequential(nn.Linear(width, width), middle(), nn.Linear(width, 3))
    x = xg.random.normal(xg.random.next_key(), (rows, width))
    tree = model, optim.Optimizer(model, optim.adam(0.01)), x, np.arange(rows) % 3
    return xg.to_device(tree, device)


def test_eight_threads_share_grad_and_one_jitted_function(compiled_device, soak):
    # Two shapes are traced at once. The larger has loops that the CPU shares among its cores.
    problems = [problem(compiled_device, *[(8, 4), (512, 128)][n % 2]) for n in range(8)]
    gradient, together = xg.grad(loss), threading.Barrier(8, timeout=600)

    def work(jitted, own, wait):
        model, opt, x, y = xg.to_device(own, compiled_device)
        wait()
        seen = []
        for _ in range(soak(4, 300)):
            # Every thread also differentiates one and the same model.
            shared = gradient(problems[0][0], *problems[0][2:])
            with pytest.raises(IndexError):
                jitted(model, opt, x, y + 1)
            seen.append([jitted(model, opt, x, y), shared[0].bias, gradient(model, x, y)[2].bias])
        return xg.tree.leaves(xg.to_numpy([seen, model]))

    jitted, interval = xg.jit(step), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(lambda own: work(jitted, own, together.wait), problems))
    finally:
        sys.setswitchinterval(interval)
    for own, arrays in zip(problems, found):
        for got, wanted in zip(arrays, work(jitted, own, lambda: None), strict=True):
            assert_array_equal(got, wanted)


def usage(device):
    """Python's objects, mappings of code, resident and allocated bytes, and bytes on the GPU."""
    xg.synchronize(device)
    for name in [name for name in sys.modules if name.startswith("xpgrad")]:
        for x in vars(sys.modules[name]).values():
            # A bounded cache may be slow to fill. One without a bound is left to show its growth.
            if isinstance(x, type(functools.cache(len))) and x.cache_info().maxsize:
                x.cache_clear()
    gc.collect()
    pages = np.array(Path("/proc/self/statm").read_text().split(), int)[[1, 5]]
    on_gpu = sys.modules["cupy"].get_default_memory_pool().used_bytes() if device == "gpu" else 0
    code = Path("/proc/self/maps").read_text().count(" r-xp ")
    return np.array([len(gc.get_objects()), code, *pages * os.sysconf("SC_PAGESIZE"), on_gpu])


def assert_flat(device, run, objects, resident):
    """The second of two runs may add so many objects and resident bytes, and nothing else."""
    run()
    before = usage(device)
    run()
    growth = usage(device) - before
    print(usage.__doc__, before, "grew by", growth)
    # A leak adds to both. Resident bytes also rise when the kernel brings back pages that it took.
    growth = np.array([*growth[:2], min(growth[2:4]), growth[4]])
    assert (growth <= [objects, 2, resident, 0]).all(), growth


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@on_linux
@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_many_steps_leave_memory_flat(compiled_device, mode, soak):
    arguments = problem(compiled_device, middle=nn.Dropout)
    f, steps = (xg.jit(step), soak(2000, 100_000)) if mode == "jit" else (step, soak(60, 10_000))

    def run():
        for _ in range(steps):
            f(*arguments)

    assert_flat(compiled_device, run, objects=20, resident=2**21)


@on_linux
@pytest.mark.filterwarnings("ignore:jit has traced")
def test_many_shapes_leave_memory_flat(compiled_device, soak, monkeypatch):
    for name in ("_MOST_TRACES", "_MOST_FAST_PATHS"):
        monkeypatch.setattr(traces, name, soak(3, getattr(traces, name)))
    count = soak(8, 1000)
    f, sizes = xg.jit(xg.grad(lambda x: xp.sum(xp.sin(x)))), iter(range(100, 100 + 2 * count))

    def run():
        for _ in range(count):
            x = np.arange(float(next(sizes)))
            assert_allclose(xg.to_numpy(f(xg.to_device(x, compiled_device))), np.cos(x))

    assert_flat(compiled_device, run, objects=100, resident=2**23)


def test_processes_share_a_cache_while_it_is_damaged_and_emptied(compiled_device, tmp_path, soak):
    script = (
        "import numpy as np, xpgrad as xg\n"
        f"for n in [1, 2, 3] * {soak(3, 100)}:\n"
        f"    x = xg.to_device(np.full(n, 2.0), {compiled_device!r})\n"
        "    assert xg.to_numpy(xg.jit(lambda x: x * x + 1)(x)).tolist() == [5] * n"
    )
    environment = os.environ | {"XPGRAD_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-Werror::UserWarning", "-c", script]
    children = [subprocess.Popen(command, env=environment) for _ in range(soak(2, 8))]
    harms = itertools.cycle([Path.unlink, Path.touch, lambda path: os.truncate(path, 99), blank])
    while any(child.poll() is None for child in children):
        for path in list(tmp_path.iterdir()):
            with contextlib.suppress(FileNotFoundError):
                next(harms)(path)
        time.sleep(0.02)
    assert [child.returncode for child in children] == [0] * len(children)


def test_a_pipe_in_the_cache_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XPGRAD_CACHE_DIR", "~/kernels")
    cache.cached("key", lambda: b"code")
    (path,) = (tmp_path / "kernels").iterdir()
    path.unlink()
    os.mkfifo(path)
    assert (cache.cached("key", lambda: b"code"), path.is_file()) == (b"code", True)


def blank(path):
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XPGRAD_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_the_cache_stays_bounded_and_keeps_what_is_used_or_not_its_own(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 100_000)
    (other := folder / ("0" * 64)).write_text("mine")
    cache.cached("favourite", lambda: b"first")
    for n in range(400):
        cache.cached(str(n), lambda: bytes(1000))
        assert cache.cached("favourite", lambda: b"again") == b"first"
    assert 90_000 < sum(path.stat().st_size for path in folder.iterdir()) < 130_000
    assert other.read_text() == "mine"


def test_a_full_disk_only_costs_time(folder):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        code = cache.cached("key", lambda: bytes(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (code, list(folder.iterdir())) == (bytes(1000), [])


@on_linux
def test_the_code_of_another_user_is_never_loaded(folder, monkeypatch):
    cache.cached("key", lambda: b"theirs")
    if os.geteuid() == 0:
        os.chown(*folder.iterdir(), 1234, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert cache.cached("key", lambda: b"ours") == b"ours"
