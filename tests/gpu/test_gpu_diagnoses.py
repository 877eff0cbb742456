"""Each way for a CUDA stack to be broken, made of stand-ins, gets its cause and its repair."""

import importlib.metadata
import shlex
import shutil
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

import xpgrad as xg
from xpgrad.core.checkup import Absent, Broken, Busy
from xpgrad.core.values import PRIMITIVES
from xpgrad.debug.doctor import gradients
from xpgrad_cupy import checkup, plugin
from xpgrad_cupy.device import availability, cards, features

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The stand-ins are Linux's")

DRIVER = r"""
#include <stdlib.h>
#include <string.h>
static int setting(const char *name) { return atoi(getenv(name)); }
int cuDriverGetVersion(int *version) { *version = setting("FAKE_CUDA"); return 0; }
int cuInit(int flags) { return setting("FAKE_STATUS"); }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Fake card"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)80 << 30; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 75 ? setting(device ? "FAKE_SECOND" : "FAKE_CAPABILITY") : 0;
    return 0;
}
"""
REFUSING = """
class cuda:
    class runtime:
        def getDeviceCount():
            raise RuntimeError("cudaErrorInsufficientDriver")
"""
WORKING = """
__version__ = "14.2.0"
class ndarray:
    pass
class cuda:
    class runtime:
        getDeviceCount, runtimeGetVersion, is_hip = lambda: 2, lambda: {}, False
"""
NOT_FOUND = "libcublasLt.so.13: cannot open shared object file: No such file or directory"
CUPY_12, CUPY_13 = {"cupy-cuda12x": "14.2.0"}, {"cupy-cuda13x": "14.2.0"}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    compiler = shutil.which("cc") or pytest.skip("There is no C compiler")
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    subprocess.run(
        [compiler, "-shared", "-fPIC", "-xc", "-o", path, "-"], input=DRIVER.encode(), check=True
    )
    return path


@pytest.fixture
def machine(driver, tmp_path, monkeypatch):
    """Puts a driver and packages in place of those that are really here."""

    def build(
        cuda=13000, status=0, capability=9, second=None, packages=CUPY_13, cupy=REFUSING, file=None
    ):
        settings = {"CUDA": cuda, "STATUS": status, "CAPABILITY": capability}
        for name, value in (settings | {"SECOND": second or capability}).items():
            monkeypatch.setenv(f"FAKE_{name}", str(value))
        library = driver if cuda else tmp_path / "libcuda.so.1"
        if file:
            library.write_bytes(file)
        monkeypatch.setattr(cards, "_LIBRARY", str(library))
        for name, version in packages.items():
            folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        only_here = partial(importlib.metadata.distributions, path=[str(tmp_path)])
        monkeypatch.setattr(importlib.metadata, "distributions", only_here)
        module("cupy", cupy if packages else None)
        for owner, name in (availability, "_survey"), (features, "cudnn_problem"):
            monkeypatch.setattr(owner, name, getattr(owner, name).__wrapped__)

    def module(name, source):
        monkeypatch.setitem(sys.modules, name, None)
        if source is not None:
            (tmp_path / f"{name}.py").write_text(source)
            monkeypatch.syspath_prepend(tmp_path)
            del sys.modules[name]

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    build.module = module
    return build


def test_a_package_with_unreadable_metadata_is_passed_over(machine, tmp_path):
    machine(packages={"cupy-cuda13x": "14.2.0", "other": "1.0"})
    (tmp_path / "other-1.0.dist-info" / "METADATA").write_bytes(b"Name: other\nAuthor: \xe9\n")
    assert availability.cupy_packages() == {"cupy-cuda13x": "14.2.0"}


def probe(name):
    return next(probe for probe in plugin.checkup().probes if probe.name == name)


def facts(*names):
    return dict(fact for name in names for fact in probe(name).run())


@pytest.mark.parametrize(
    ("setup", "kind", "cause", "repair"),
    [
        ({"cuda": None}, Absent, "no NVIDIA driver", "ubuntu-drivers install"),
        ({"cuda": None, "file": b"junk"}, Broken, "driver cannot be loaded", "ubuntu-drivers"),
        ({"cuda": 11080}, Broken, "too old: it runs CUDA 11.8", "ubuntu-drivers install"),
        ({"cuda": 11080, "packages": {}}, Absent, "too old", "ubuntu-drivers install"),
        ({"status": 100}, Absent, "finds no card", "nvidia-smi"),
        ({"status": 34}, Broken, "stub", "LD_LIBRARY_PATH"),
        ({"status": 803}, Broken, "kernel module", "reboot"),
        ({"status": 12345}, Broken, "CUDA error 12345", "ubuntu-drivers install"),
        ({"packages": {}}, Absent, "CuPy is not installed", 'pip install "cupy-cuda13x'),
        ({"packages": {}, "cuda": 12040}, Absent, "not installed", 'pip install "cupy-cuda12x'),
        ({"packages": {}, "capability": 7}, Absent, "not installed", 'pip install "cupy-cuda12x'),
        (
            {"cuda": 12080},
            Broken,
            "wrong CuPy for this driver, which runs CUDA 12.8",
            'pip uninstall -y cupy-cuda13x && pip install "cupy-cuda12x',
        ),
        ({"capability": 7}, Broken, "wrong CuPy for the Fake card", 'install "cupy-cuda12x'),
        (
            {"capability": 7, "cupy": WORKING.format(13000)},
            Broken,
            "wrong CuPy for the Fake card",
            'install "cupy-cuda12x',
        ),
        (
            {"capability": 5, "packages": CUPY_12, "cupy": WORKING.format(12090)},
            Absent,
            "capability 5.0, and 6.0 is needed",
            '"cpu"',
        ),
        (
            {
                "packages": {"cupy-cuda13x": "13.6.0"},
                "cupy": WORKING.format(13000).replace("14.2", "13.6"),
            },
            Broken,
            "13.6.0 is too old",
            "uninstall -y",
        ),
        ({"packages": {"cupy": "14.2.0"}, "cuda": 12080}, Broken, "wrong CuPy", "cupy-cuda12x"),
        (
            {"packages": CUPY_12 | CUPY_13},
            Broken,
            "Several CuPy packages",
            'pip uninstall -y cupy-cuda12x cupy-cuda13x && pip install "cupy-cuda13x',
        ),
        ({"packages": {"cupy-cuda12x": "13.6.0"}}, Broken, "13.6.0 is too old", "uninstall -y"),
        (
            {"cupy": REFUSING.replace("InsufficientDriver", "CallRequiresNewerDriver")},
            Broken,
            "too old for this CuPy",
            "ubuntu-drivers install",
        ),
        ({"cupy": None}, Broken, "files of cupy-cuda13x are gone", "uninstall -y"),
        ({"cupy": "1 / 0"}, Broken, "CuPy failed with ZeroDivisionError", "uninstall -y"),
        (
            {"cupy": f"raise ImportError('====\\nOriginal error:\\n  {NOT_FOUND}')"},
            Broken,
            "cuBLAS is missing",
            'pip install "cuda-toolkit[cublas]==13.*"',
        ),
        (
            {"cupy": "raise OSError('/lib/libnvrtc.so.12: file too short')", "packages": CUPY_12},
            Broken,
            "NVRTC cannot be loaded",
            'pip install --force-reinstall "cuda-toolkit[nvrtc]==12.*"',
        ),
    ],
)
def test_the_doctor_and_the_error_agree(machine, setup, kind, cause, repair):
    machine(**setup)
    with pytest.raises(kind) as found:
        facts("driver", "CuPy", "CUDA runtime")
    assert cause in found.value.cause and repair in found.value.repair
    with pytest.raises(xg.DeviceError) as raised:
        plugin.open(0)
    assert str(found.value) in str(raised.value)
    assert plugin.count() == 0


def test_each_card_is_listed(machine):
    machine(cuda=12080)
    card = "Fake card, 80 GiB, capability 9.0"
    assert facts("driver").items() >= {"runs CUDA": "12.8", "gpu:0": card, "gpu:1": card}.items()


def test_an_older_cupy_suits_a_newer_driver(machine):
    machine(packages=CUPY_12)
    availability.check_fit()
    assert "cupy-cuda12x" in availability.install_line()


def test_an_old_card_beside_a_new_one_is_left_out(machine):
    machine(second=6, cupy=WORKING.format(13000))
    assert plugin.count() == 1
    with pytest.raises(xg.DeviceError, match=r"from gpu:1 on.*CUDA 13 dropped it"):
        plugin.open(1)
    assert "CUDA 13 dropped it" in dict(checkup._left_out())["left out"]


def test_a_card_that_is_left_out_does_not_decide_the_cupy_to_install(machine):
    machine(second=5, packages={})
    assert "cupy-cuda13x" in availability.install_line()


@pytest.mark.parametrize(
    ("cuda", "capability", "name", "cause"),
    [
        (12020, 9, "early launches", "needs a driver for CUDA 12.3"),
        (12040, 8, "early launches", "needs a Hopper card"),
        (12040, 7, "cuDNN", "no longer runs on the Fake card"),
    ],
)
def test_the_doctor_says_which_fast_path_is_off(machine, cuda, capability, name, cause):
    machine(cuda, capability=capability, packages=CUPY_12, cupy=WORKING.format(12090))
    with pytest.raises(Absent, match=cause):
        facts(name)


def test_bindings_or_a_compiler_that_do_not_suit_leave_jit_op_by_op(machine, monkeypatch):
    bindings = pytest.importorskip("cuda.bindings.driver")
    machine(cuda=12020)
    machine.module("nvmath", "")
    monkeypatch.setattr(bindings, "CUDA_VERSION", 12090)
    monkeypatch.setattr("xpgrad_cupy.device.nvrtc.version", lambda: [12, 9])
    features.check_compiler(cards.Card("Hopper", (9, 0), 0))
    with pytest.raises(Absent, match=r"cannot compile for the next card\.\n.*extra cuda13"):
        features.check_compiler(cards.Card("next card", (99, 0), 0))
    monkeypatch.setattr(bindings, "CUDA_VERSION", 13000)
    with pytest.raises(Broken, match="cuda-bindings 13 is too new"):
        features.check_compiler(cards.Card("Hopper", (9, 0), 0))


def test_arrays_of_cupy_for_rocm_are_left_to_the_generic_path(machine):
    machine(cupy=WORKING.format(13000))
    cupy = importlib.import_module("cupy")
    assert plugin.locator(cupy.ndarray) is not None
    cupy.cuda.runtime.is_hip = True
    assert plugin.locator(cupy.ndarray) is None


def test_hidden_cards(machine, monkeypatch):
    machine(status=100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(xg.DeviceError, match=r"DEVICES='7'\.\n.*unset CUDA_VISIBLE_DEVICES"):
        plugin.open(0)


@pytest.mark.parametrize("system", ["linux", "win32"])
@pytest.mark.parametrize("cuda", [12, 13])
def test_the_install_line_is_the_extra(cuda, system, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extra = map(Requirement, project["optional-dependencies"][f"cuda{cuda}"])
    wanted = [x for x in extra if not x.marker or x.marker.evaluate({"sys_platform": system})]
    monkeypatch.setattr(availability, "sys", SimpleNamespace(platform=system))
    named = map(Requirement, shlex.split(availability.requirements(cuda)))
    assert [(x.name, x.extras, x.specifier) for x in named] == [
        (x.name, x.extras, x.specifier) for x in wanted
    ]


def test_cudnn_is_not_offered_for_cuda_12_on_windows(machine, monkeypatch):
    machine(packages=CUPY_12)
    monkeypatch.setattr(availability, "sys", SimpleNamespace(platform="win32"))
    with pytest.raises(Absent, match="frontend needs CUDA 13"):
        facts("cuDNN")


def test_a_library_that_is_missed_on_first_use(machine):
    machine()
    missing = 'Failure finding "libcufft.so": No such file: libcufft.so*\n  libnvrtc.so.13'
    with pytest.raises(xg.DeviceError, match=r"cuFFT is missing.*\n.*cuda-toolkit\[cufft\]"):
        availability.explain_library_fault(ImportError(missing))
    availability.explain_library_fault(RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED"))


def test_a_card_that_is_held_is_no_fault_of_a_library(machine):
    machine(cupy=REFUSING.replace("InsufficientDriver", "DevicesUnavailable"))
    with pytest.raises(Busy, match="nvidia-smi"):
        facts("CUDA runtime")


FRONTEND = """
__version__ = "1.35.1"
class _pybind_module: backend_graph = None
backend_version, backend_version_string = lambda: {}, lambda: "{}"
"""


@pytest.mark.parametrize(
    ("source", "kind", "cause"),
    [
        (None, Absent, "frontend is not installed"),
        ("raise OSError('libcudnn.so.9: invalid ELF header')", Broken, "invalid ELF header"),
        (FRONTEND.format(90100, "9.1.0"), Absent, "cuDNN is 9.1.0"),
    ],
)
def test_cudnn_that_cannot_be_used(machine, source, kind, cause):
    machine()
    machine.module("cudnn", source)
    with pytest.raises(kind, match=rf"{cause}.*\n.*pip install .*nvidia-cudnn-cu13"):
        facts("cuDNN")


def test_a_bad_release_of_cudnn(machine, monkeypatch):
    """The CPU stands in for the card, and an override for the library."""
    machine()
    monkeypatch.setattr(checkup, "_models", lambda: {"cpu": None})
    full = gradients.convolution
    monkeypatch.setattr(gradients, "convolution", lambda c, size, *mode: full(c, 4, *mode))
    backend = xg.devices()[0].backend
    right = partial(PRIMITIVES["conv_weight"].impl, backend)
    wrong = backend.override("conv_weight", lambda *xs, **params: -right(*xs, **params))
    with wrong, pytest.raises(Broken, match="the gradient of a float32 convolution"):
        facts("cuDNN convolution")
    assert 'nvidia-cudnn-cu13==9.19.*"' in probe("cuDNN convolution").repair


def test_a_right_answer_without_cudnn_is_not_put_to_its_credit(machine, monkeypatch):
    machine()
    monkeypatch.setattr(checkup, "_models", lambda: {"cpu": None})
    with pytest.raises(Absent, match="cuDNN has no plan"):
        facts("cuDNN attention")
