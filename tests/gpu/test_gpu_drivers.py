"""Drivers, cards and ranks that the machine need not have, by stand-ins and by compiling."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The stand-ins are Linux's")

SOURCE = Path(__file__).with_name("stand_in_driver.c")


def bindings(major):
    """The directory in which run.py has put those of another CUDA, or None for the usual ones."""
    installed = pytest.importorskip("cuda.bindings.driver").CUDA_VERSION // 1000
    other = Path(sys.prefix, f"cuda{major}")
    if major != installed and not other.exists() and not os.environ.get("CI"):
        pytest.skip(f"The bindings of CUDA {major} are not installed")
    return None if major == installed else other


def python(script, path=None, **variables):
    paths = [str(x) for x in (path, os.environ.get("PYTHONPATH")) if x]
    if path:  # Or the bindings would take the NVRTC that is installed beside the usual ones.
        variables["LD_PRELOAD"] = str(next(path.rglob("libnvrtc.so.*")))
    env = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    compiler, folder = shutil.which("cc"), tmp_path_factory.mktemp("driver")
    command = [compiler or pytest.skip("There is no C compiler"), "-shared", "-fPIC"]
    subprocess.run([*command, SOURCE, "-o", folder / "libcuda.so.1"], check=True)
    return str(folder)


CAPTURE = """
from cuda.bindings import driver as cuda
from xpgrad_cupy.device import driver, features
from xpgrad_cupy.runtime import memsets
from xpgrad_cupy.device.cards import Card

early = features.early_launch_problem(Card("Hopper", (9, 0), 0)) is None
kernel, stream = driver.CudaFunction(b"code", "name", 1, 32, 0), 7
launches = [
    (lambda: kernel.launch([], stream), []),
    (lambda: kernel.launch([], stream, early), [0]),
    (lambda: driver.checked(cuda.cuMemsetD8Async(256, 0, 4, stream)), [0]),
    (lambda: kernel.launch([], stream), [1, 2]),
]
driver.CudaGraph(launches, stream, lambda graph: memsets.replace(kernel, graph))
"""


@pytest.mark.parametrize(
    ("driver", "major"), [(12000, 12), (12020, 12), (12040, 12), (13000, 12), (13000, 13)]
)
def test_a_graph_is_captured_and_edited_with_what_the_driver_has(driver, major, stand_in):
    edges = python(CAPTURE, bindings(major), FAKE_CUDA=str(driver), LD_LIBRARY_PATH=stand_in)
    # The fifth node is the kernel in the place of the memset, and ~ marks an early start.
    assert edges == ["1>2" if driver < 12030 else "1~2", "1>5", "2>4", "5>4"]


COMPILE = """
import numpy as np, xpgrad as xg
from xpgrad import nn, optim, xp
from xpgrad.compiler.lower import lower
from xpgrad.compiler.kernel.ir import Kernel
from xpgrad.compiler.program.ir import leaves
from xpgrad_cupy.device import nvrtc
from xpgrad_cupy.runtime import memsets
from xpgrad_cupy.device.availability import OLDEST_CARD
from xpgrad_cupy.codegen.render import Source, header, render
from xpgrad_cupy.codegen.target import TARGET

def step(model, opt, words, labels, x):
    opt.update(model, xg.grad(lambda model: nn.cross_entropy(model(words), labels))(model))
    halves = [xp.astype(x, dtype) for dtype in (xp.float16, xp.bfloat16)]
    at = [xp.astype(x[:, 0], dtype) for dtype in (xp.float32, xp.float64, xp.int64)]
    scattered = [f(y, labels, y) for y in at for f in (xp.scatter_add, xp.scatter_max)]
    return [(h @ h.T, xp.max(h, axis=1)) for h in halves], scattered, xp.sum(x)

tasks = []
type(xg.devices()[0].backend).compile = lambda self, task: tasks.append(task)
model = nn.Sequential(nn.Embedding(9, 300), nn.LayerNorm(300), nn.GELU(), nn.Linear(300, 10))
arguments = model, optim.Optimizer(model, optim.adam()), *np.ones((2, 99), int), np.ones((99, 70))
xg.jit(step).explain(*arguments)
kernels = [x for x in leaves(lower(tasks[-1], TARGET).steps) if isinstance(x, Kernel)]
table = Source("take_table", header("device.cuh") + header("table.cuh"), 1, 0, [])
known = [x for x in nvrtc.architectures() if divmod(x, 10) >= OLDEST_CARD]
for capability in (min(known), max(known)):
    for source in [*map(render, kernels), memsets.source(), table]:
        assert nvrtc.compile_source(source.text, str(capability)).startswith(b"\\x7fELF")
    print(capability)
"""


@pytest.mark.parametrize(("major", "oldest"), [(12, 60), (13, 75)])
def test_kernels_compile_for_the_oldest_and_the_newest_card(major, oldest, stand_in):
    printed = python(COMPILE, bindings(major), FAKE_CUDA="13000", LD_LIBRARY_PATH=stand_in)
    first, last = map(int, printed)
    assert first == oldest and last >= 121


#: CuPy is a mock, but for the ways in which it selects cards.
RANK = """
import contextlib, sys
from unittest.mock import MagicMock
import numpy as np

cupy, selected = MagicMock(), []
runtime = cupy.cuda.runtime
runtime.getDeviceCount = lambda: 2
runtime.getDevice, runtime.setDevice = lambda: (selected or [0])[-1], selected.append
runtime.memGetInfo = lambda: (2**35, 2**36)
cupy.cuda.alloc_pinned_memory = type("Pinned", (bytearray,), {"ptr": 0})
cupy.cuda.memory.OutOfMemoryError = type("OutOfMemoryError", (MemoryError,), {})
cupy.ndarray.return_value.device.id = 1
cupy.cuda.get_current_stream().ptr = cupy.cuda.Stream().ptr = 0
for array in cupy.ndarray(), cupy.asarray(), cupy.zeros():
    array.data.ptr = 256

class Device:
    compute_capability = "90"
    def __init__(self, index):
        self.id = index
    def __enter__(self):
        self.outer = runtime.getDevice()
        runtime.setDevice(self.id)
    def __exit__(self, *_):
        runtime.setDevice(self.outer)
    def synchronize(self):
        with self:
            pass

cupy.cuda.Device = Device
cupy.__array_namespace_info__ = cupy.__spec__ = MagicMock()
sys.modules |= {"nvmath": cupy, "cupy": cupy, "cupyx": cupy, "array_api_compat.cupy": cupy}
from xpgrad_cupy.device import cards
cards.cards = lambda: [cards.Card("Hopper", (9, 0), 0)] * 2
cards.is_in_use = lambda index: index in (1, *selected, *IN_USE)
import xpgrad as xg
from xpgrad.core.values import PRIMITIVES
from xpgrad_cupy.backend import CuPyBackend

tasks, runners = [], []
type(xg.Device("cpu").backend).compile = lambda self, task: tasks.append(task)
xg.jit(xg.xp.exp).explain(np.zeros(3))
backend, host, task = CuPyBackend(1), np.zeros(2**18), tasks[0]
x = backend.upload(host)
arrive = backend.start_upload(host)
for call in [
    arrive,
    lambda: backend.upload(host),
    lambda: backend.download(x),
    lambda: backend.assign(x, backend.copy(x)),
    lambda: backend.run(PRIMITIVES["exp"], [x], {}),
    lambda: backend.order_streams(finish=True),
    lambda: runners.append(backend.compile(task).bind([])),
    lambda: [runners[0]([x]) for _ in range(3)],
    lambda: [CuPyBackend(index).synchronize() for index in {1, 0} - {*IN_USE}],
]:
    selected.clear()  # As in a new thread.
    call()
    print("".join(map(str, selected)), flush=True)
"""


@pytest.fixture
def rank(stand_in):
    def run(in_use, more=""):
        script = f"IN_USE = {in_use}\n{RANK}{more}"
        cuda = pytest.importorskip("cuda.bindings.driver").CUDA_VERSION
        printed = python(script, FAKE_CUDA=str(cuda), LD_LIBRARY_PATH=stand_in)
        return [word for word in printed if not re.fullmatch(r"\d+[>~]\d+", word)]

    return run


def test_a_rank_on_the_second_card_never_selects_the_first(rank):
    assert rank(in_use=()) == ["1", "1", "1", "1", "1", "1", "context1", "1", "1", "1"]


def test_a_thread_goes_back_to_a_card_that_the_process_uses(rank):
    assert all(calls.endswith("0") for calls in rank(in_use=(0,)) if calls != "context1")


def test_a_shortage_on_the_host_is_not_laid_at_the_card(rank):
    script = """
x.get = lambda: np.empty(2**50)
try:
    backend.download(x)
except MemoryError as error:
    print(error)
"""
    printed = rank((), script)
    assert "PiB" in printed and "gpu:1" not in printed
