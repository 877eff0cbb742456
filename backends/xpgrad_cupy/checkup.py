"""What `xpgrad doctor` tries on the GPU, from the driver up."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from xpgrad.core.checkup import Absent, Broken, Checkup, Diagnosis, Facts, Probe
from xpgrad.core.errors import DeviceError
from xpgrad.debug.doctor import gradients
from xpgrad.debug.doctor.general import installed, reinstall
from xpgrad_cupy.device import availability, features
from xpgrad_cupy.device.cards import GET_DRIVER, Card, cards, dotted, driver_release, driver_version


def _cuda() -> int:
    """The CUDA that advice is given for. The driver is not asked, as it may be what crashes."""
    return availability.installed_cuda() or availability.NEWEST_CUDA


def _models() -> dict[str, Card]:
    """One usable card of each model, by its device."""
    usable = cards()[: availability.usable_count()]
    return {f"gpu:{usable.index(card)}": card for card in dict.fromkeys(usable)}


def _load(library: str) -> tuple[ctypes.CDLL, str]:
    """One of NVIDIA's libraries and its path, found in the way that CuPy finds it."""
    path = import_module("cuda.pathfinder").load_nvidia_dynamic_lib(library).abs_path
    return ctypes.CDLL(path), path


def _version(library: str) -> Facts:
    loaded, path = _load(library)
    yield "file", path
    numbers = [ctypes.c_int() for _ in range(3)]
    for kind, number in enumerate(numbers):
        getattr(loaded, f"{library}GetProperty")(kind, ctypes.byref(number))
    yield "version", ".".join(str(number.value) for number in numbers)


def _driver() -> Facts:
    yield "runs CUDA", dotted(driver_version())
    if release := driver_release():
        yield "version", release
    availability.check_driver()
    for index, (name, (major, minor), memory) in enumerate(cards()):
        yield f"gpu:{index}", f"{name}, {memory / 2**30:.0f} GiB, capability {major}.{minor}"


def _cupy() -> Facts:
    yield from availability.cupy_packages().items()
    availability.check_packages()
    try:
        cupy = import_module("cupy")
    except Exception as error:
        raise availability.cupy_fault(error) from error
    yield "file", str(cupy.__file__)


def _runtime() -> Facts:
    import cupy

    availability.check_fit()
    try:
        cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        raise availability.cupy_fault(error) from error
    yield "version", dotted(cupy.cuda.runtime.runtimeGetVersion())
    sent = np.arange(4096)
    for index in range(availability.usable_count()):
        with cupy.cuda.Device(index):
            if not np.array_equal(cupy.asarray(sent).get(), sent):
                raise Broken(f"An array came back changed from gpu:{index}.", GET_DRIVER)
    yield from _left_out()


def _left_out() -> Facts:
    try:
        availability.require_card(len(cards()) - 1)
    except DeviceError as error:
        yield "left out", " ".join(str(error).splitlines())


def _nvrtc() -> Facts:
    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"  # Or an old result would stand in for the compiler.
    import cupy

    loaded, path = _load("nvrtc")
    yield "file", path
    major, minor = ctypes.c_int(), ctypes.c_int()
    loaded.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    yield "version", f"{major.value}.{minor.value}"
    if major.value > driver_version() // 1000:
        package = availability.package_of("nvrtc", _cuda())
        repair = f"Replace it: pip uninstall -y nvidia-cuda-nvrtc && pip install {package}"
        raise Broken(f"The driver cannot run what NVRTC {major.value} compiles.", repair)
    source = 'extern "C" __global__ void count(int* x) { x[threadIdx.x] = threadIdx.x; }'
    counted = cupy.asarray(np.zeros(32, np.int32))
    cupy.RawKernel(source, "count")((1,), (32,), (counted,))
    if counted.get().tolist() != list(range(32)):
        raise Broken(f"Wrong number: a kernel that counts to 31 gave {counted.get().tolist()}.")


def _eager(case: Callable[[], gradients.Example], library: str = "") -> Facts:
    if library:
        yield from _version(library)
    for device in _models():
        case().verify(device)


def _kernels() -> Facts:
    for card in _models().values():
        features.check_compiler(card)
    for package in ("cuda-bindings", "nvmath-python"):
        yield package, installed(package)
    for device in _models():
        gradients.elementwise().verify_compiled(device)


def _graphs() -> Facts:
    for device in _models():
        # The second call captures the graph, and the third only replays it.
        gradients.elementwise().verify_compiled(device, calls=3)
    return ()


def _early_launches() -> Facts:
    for card in _models().values():
        if problem := features.early_launch_problem(card):
            raise Absent(f"On the {card.name} each kernel waits for the last: {problem}.")
    return ()


def _cublaslt() -> Facts:
    yield from _version("cublasLt")
    for mode in ("float32", "float16"):
        for device in _models():
            gradients.product(mode).verify_compiled(device, calls=3)


def _cudnn() -> Facts:
    if old := next((x for x in _models().values() if not features.cudnn_knows(x)), None):
        raise Absent(f"cuDNN no longer runs on the {old.name}.")
    if not availability.has_cudnn(_cuda()):
        raise Absent("On Windows, cuDNN's frontend needs CUDA 13.", "Use the extra cuda13.")
    packages = availability.requirements(_cuda(), "cudnn", "frontend")
    advice = f"Install it: pip install {packages}"
    if find_spec("cudnn") is None:
        raise Absent("nvidia-cudnn-frontend is not installed.", advice)
    yield "frontend", installed("nvidia-cudnn-frontend")
    problem = features.cudnn_problem()
    if problem and not problem.endswith("is needed"):
        raise Broken(problem, f"Reinstall it: pip install --force-reinstall {packages}")
    yield "version", import_module("cudnn").backend_version_string()
    if problem:
        raise Absent(f"{problem}.", advice)


def _by_cudnn(routine: str, *cases: Callable[[], gradients.Example]) -> Facts:
    for device in _models():
        plans = []
        for case in (make() for make in cases):
            case.verify(device)
            plans.append(case.verify_compiled(device, calls=3))
        # A call of the backend's eager code is listed with its line, and not with its operands.
        if not any(f"library call: {routine} of " in plan for plan in plans):
            raise Absent(f"cuDNN has no plan for it on {device}, so generated code runs instead.")
    return ()


def _nccl() -> Facts:
    package = availability.package_of("nccl", _cuda())
    try:
        loaded, path = _load("nccl")
    except import_module("cuda.pathfinder").DynamicLibNotFoundError:
        repair = f"To train on several GPUs: pip install {package}"
        raise Absent("NCCL is not installed.", repair) from None
    yield "file", path
    code = ctypes.c_int()
    loaded.ncclGetVersion(ctypes.byref(code))
    yield "version", f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def _diagnosing(run: Callable[[], Facts]) -> Iterator[tuple[str, str]]:
    """Knows the errors that any probe may meet, and that are not its own library's doing."""
    try:
        yield from run()
    except Diagnosis:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        if fault := availability.busy_card(error) or availability.library_fault(cause):
            raise fault from error
        raise


def checkup() -> Checkup:
    cuda = _cuda()
    cupy = reinstall(availability.requirements(cuda, "cupy"))
    bindings = reinstall(availability.requirements(cuda, "bindings", "nvmath"))

    def probe(
        name: str, run: Callable[[], Facts], needs: list[str], repair: str, fast_path: str = ""
    ) -> Probe:
        return Probe(name, partial(_diagnosing, run), needs, repair, fast_path, name == "NCCL")

    def fresh(library: str) -> str:
        return reinstall(availability.package_of(library, cuda))

    known = f'"nvidia-cudnn-cu{cuda}==9.19.*" {availability.requirements(cuda, "frontend")}'
    cudnn = (
        f"Install a release that is known to work: pip install --force-reinstall {known}\n"
        "Or do without it, more slowly: pip uninstall nvidia-cudnn-frontend"
    )
    single = partial(gradients.convolution, 16, 64)
    half = partial(gradients.convolution, 32, 16, "float16")
    convolutions = partial(_by_cudnn, "conv", single, half)
    attention = partial(_by_cudnn, "attention", partial(gradients.attention, "bfloat16"))
    matmuls = partial(_eager, gradients.product, "cublas")
    solvers = partial(_eager, gradients.eigenvalues, "cusolver")
    transforms = partial(_eager, gradients.fourier, "cufft")
    above = ["cuDNN", "cuBLASLt"]  # What cuDNN declines is computed by matmuls.
    probes = [
        probe("driver", _driver, [], GET_DRIVER),
        probe("CuPy", _cupy, [], cupy),
        probe("CUDA runtime", _runtime, ["driver", "CuPy"], cupy),
        probe("NVRTC", _nvrtc, ["CUDA runtime"], fresh("nvrtc")),
        probe("CuPy's kernels", partial(_eager, gradients.elementwise), ["NVRTC"], cupy),
        probe("cuBLAS", matmuls, ["CuPy's kernels"], fresh("cublas")),
        probe("cuSOLVER", solvers, ["cuBLAS"], fresh("cusolver")),
        probe("cuFFT", transforms, ["CuPy's kernels"], fresh("cufft")),
        probe(
            "generated kernels", _kernels, ["CuPy's kernels"], bindings, "fused loops on the GPU"
        ),
        probe("CUDA graphs", _graphs, ["generated kernels"], GET_DRIVER, "one launch for a step"),
        probe(
            "early launches", _early_launches, ["CUDA graphs"], GET_DRIVER, "kernels that overlap"
        ),
        probe("cuBLASLt", _cublaslt, ["cuBLAS", "CUDA graphs"], fresh("cublas"), "tuned products"),
        Probe("cuDNN", _cudnn, ["CUDA runtime"], cudnn, optional=True),
        probe("cuDNN convolution", convolutions, above, cudnn, "convolutions"),
        probe("cuDNN attention", attention, above, cudnn, "attention in half precision"),
        probe("NCCL", _nccl, ["CUDA runtime"], fresh("nccl")),
    ]
    return Checkup(probes, _VARIABLES)


_SEARCHED = "is searched for NVIDIA's libraries and headers"
_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "hides and renumbers cards",
    "CUDA_DEVICE_ORDER": "renumbers cards",
    "CUDA_LAUNCH_BLOCKING": "1 waits for every kernel, which is slow",
    "CUDA_PATH": _SEARCHED,
    "CUDA_HOME": _SEARCHED,
    "CUDNN_PATH": _SEARCHED,
    "CUPY_TF32": "1 rounds CuPy's own float32 products to 10 bits; xpgrad's stay exact",
    "CUPY_ACCELERATORS": "picks CuPy's reductions, and with them the order of its sums",
    "CUPY_GPU_MEMORY_LIMIT": "limits the memory that CuPy takes",
    "NVIDIA_TF32_OVERRIDE": "0 turns off TF32 even where it is asked for; 1 can force it on",
    "CUBLAS_WORKSPACE_CONFIG": "limits the algorithms of cuBLAS",
    "CUBLAS_EMULATE_SINGLE_PRECISION": "1 lets cuBLAS build float32 products from bfloat16",
}
