"""Fixtures that run a test on every device, eagerly and under jit."""

import dataclasses
import functools
import gc
import os
import shutil
from pathlib import Path

import pytest

import xpgrad as xg
from xpgrad_numpy.backend import NumPyBackend

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads this when it is first imported.
os.environ.setdefault("XPGRAD_VERIFY", "1")  # The compiler verifies its IR after every stage.
# The processes that tests start import the helpers that lie here.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)


@functools.cache  # The diagnosis reads the metadata of every installed package.
def why_no_gpu():
    try:
        xg.to_device((), "gpu")
    except xg.DeviceError as error:
        return str(error).splitlines()[0]
    return None


def require_gpu():
    """Skips the test if there is no GPU, or fails it if XPGRAD_REQUIRE_GPU is set."""
    if reason := why_no_gpu():
        if os.environ.get("XPGRAD_REQUIRE_GPU", "") not in ("", "0"):
            pytest.fail(f"XPGRAD_REQUIRE_GPU is set. {reason}", pytrace=False)
        pytest.skip(reason)


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run test_soak_*.py at full size")


def pytest_collection_finish():
    # The collector would spend a minute on the objects of pytest, PyTorch and Transformers.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def soak(request):
    """Chooses between a size that CI can afford and the one for --soak."""
    return lambda small, full: full if request.config.getoption("--soak") else small


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        require_gpu()


@pytest.fixture(params=["cpu", "strict", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def compiled_device(request):
    """A device for which jit generates code."""
    return request.param


@pytest.fixture(params=["strict", pytest.param("gpu", marks=pytest.mark.gpu)])
def other_device(request):
    """A device that refuses host arrays."""
    return request.param


@pytest.fixture
def emulated_gpu(monkeypatch):
    """Has jit on the CPU run the CUDA source that a GPU would be given."""
    if not os.environ.get("CI") and not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    from cuda_emulator import Emulated

    monkeypatch.setattr(NumPyBackend, "compile", lambda self, task: Emulated(task, self))


@pytest.fixture(params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def generating_device(request):
    """A device for each generator of code, with the CPU also in place of a GPU."""
    if request.param == "emulated":
        request.getfixturevalue("emulated_gpu")
    return "gpu" if request.param == "gpu" else "cpu"


@pytest.fixture
def gpu_program(monkeypatch):
    """From a call on host arrays to the program that the GPU would be given for it."""
    from xpgrad.compiler.lower import lower
    from xpgrad_cupy.codegen.target import TARGET
    from xpgrad_cupy.libraries.layouts import cudnn_layouts

    tasks = []
    monkeypatch.setattr(NumPyBackend, "compile", lambda self, task: tasks.append(task))

    def program(f, *args, cudnn=False):
        xg.jit(f).explain(*args)
        target = dataclasses.replace(TARGET, layouts=cudnn_layouts) if cudnn else TARGET
        return lower(tasks[-1], target)

    return program


@pytest.fixture
def only_libraries(monkeypatch):
    """Has even small products go to the library."""
    from xpgrad.compiler.context import CompileContext
    from xpgrad.compiler.target import Strategy

    def context_with(target, *others):
        target = dataclasses.replace(target, matmul_strategy=lambda *_: Strategy.LIBRARY)
        return CompileContext(target, *others)

    monkeypatch.setattr("xpgrad.compiler.lower.CompileContext", context_with)


@pytest.fixture(params=["eager", "jit"])
def maybe_jit(request):
    return xg.jit if request.param == "jit" else lambda f: f


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield jax
    jax.config.update("jax_enable_x64", before)


@pytest.fixture(autouse=True)
def _seeded():
    xg.seed(0)


@pytest.fixture(autouse=True, scope="session")
def _own_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XPGRAD_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(params=["eager", "lanes", "kernels"])
def looping(request, monkeypatch):
    """Runs a function eagerly, with its small loops as single kernels, or with no such kernels."""
    if request.param == "kernels":
        from xpgrad.compiler.context import CompileContext

        def context_with(target, *others):
            target = dataclasses.replace(target, has_lanes=False, speculation=0)
            return CompileContext(target, *others)

        monkeypatch.setattr("xpgrad.compiler.lower.CompileContext", context_with)
    return (lambda f: f) if request.param == "eager" else xg.jit
