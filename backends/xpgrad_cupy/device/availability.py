"""Whether there is a usable GPU, and if not, the cause and the command that mends it.

`xg.DeviceError` and `xpgrad doctor` both get their diagnoses here.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from importlib.util import find_spec

from xpgrad.core.checkup import Absent, Broken, Busy, Diagnosis
from xpgrad.core.errors import DeviceError
from xpgrad_cupy.device.cards import GET_DRIVER, Card, cards, dotted, driver_version

OLDEST_CUDA, NEWEST_CUDA = 12, 13
_OLDEST_CUPY = 14, 2
#: CUDA 13 dropped the cards before Turing.
_OLDEST_CARD_OF_NEWEST_CUDA = 7, 5
#: Pascal. Before it there are no atomic sums in float64.
OLDEST_CARD = 6, 0

#: NVIDIA's libraries by the stem of their files, which is also their extra of cuda-toolkit.
_LIBRARIES = {
    "cublas": "cuBLAS",
    "cudart": "The CUDA runtime",
    "cudnn": "cuDNN",
    "cufft": "cuFFT",
    "curand": "cuRAND",
    "cusolver": "cuSOLVER",
    "cusparse": "cuSPARSE",
    "nccl": "NCCL",
    "nvjitlink": "nvJitLink",
    "nvrtc": "NVRTC",
}


def cupy_packages() -> dict[str, str]:
    """The installed packages that provide `cupy`, with their versions."""
    from importlib.metadata import distributions

    found: dict[str, str] = {}
    for package in distributions():
        try:
            name = (package.metadata["Name"] or "").lower().replace("_", "-")
        except (OSError, UnicodeError):  # Another package's damage is no reason to lose the GPU.
            continue
        if re.fullmatch(r"(amd-)?cupy(-cuda\d+x?|-rocm[-\d]+)?", name):
            found.setdefault(name, package.version)
    return dict(sorted(found.items()))


def _newest_usable_cuda() -> int:
    """The newest major version of CUDA that the driver and the cards allow, as far as is known."""
    newest = NEWEST_CUDA
    with contextlib.suppress(Diagnosis):
        newest = max(OLDEST_CUDA, min(newest, driver_version() // 1000))
        if any(OLDEST_CARD <= x.capability < _OLDEST_CARD_OF_NEWEST_CUDA for x in cards()):
            newest = OLDEST_CUDA
    return newest


def installed_cuda() -> int | None:
    """The major version of CUDA that the installed CuPy was built for, if its name says."""
    found = [re.fullmatch(r"cupy-cuda(\d\d)[\dx]", package) for package in cupy_packages()]
    return int(found[0][1]) if len(found) == 1 and found[0] else None


def has_cudnn(cuda: int) -> bool:
    """On Windows, cuDNN's frontend loads only the runtime of CUDA 13."""
    return sys.platform != "win32" or cuda > OLDEST_CUDA


def requirements(cuda: int, *parts: str) -> str:
    """Those parts of the extra for a version of CUDA, or all of it, quoted for a shell."""
    known = {
        "cupy": f"cupy-cuda{cuda}x[ctk]>=14.2",
        "bindings": "cuda-bindings>=12.9,<13" if cuda == OLDEST_CUDA else "cuda-bindings>=13,<14",
        "nvmath": "nvmath-python>=1.1",
        "numpy": "numpy>=2.1.2",
        "cudnn": f"nvidia-cudnn-cu{cuda}>=9.19,<10",
        "frontend": "nvidia-cudnn-frontend>=1.35.1,<1.36",
    }
    everything = [x for x in known if has_cudnn(cuda) or x not in ("cudnn", "frontend")]
    return " ".join(f'"{known[part]}"' for part in parts or everything)


def install_line() -> str:
    """The advice for missing packages. It stays with the installed CuPy's CUDA."""
    return f"Install it: pip install {requirements(installed_cuda() or _newest_usable_cuda())}"


def _replace_cupy() -> str:
    # The packages share their files, so removing only one would damage the other.
    install = f"pip install {requirements(_newest_usable_cuda())}"
    old = " ".join(cupy_packages())
    return f"Replace it: pip uninstall -y {old} && {install}" if old else f"Install it: {install}"


def package_of(library: str, cuda: int) -> str:
    """What to ask pip for, to get one of NVIDIA's libraries."""
    if library in ("cudnn", "nccl"):
        return f"nvidia-{library}-cu{cuda}"
    return f'"cuda-toolkit[{library}]=={cuda}.*"'


def library_fault(error: BaseException) -> Broken | None:
    """The diagnosis, if `error` says that one of NVIDIA's libraries is missing or unloadable."""
    file = rf"({'|'.join(_LIBRARIES)})[\w-]*\*?\.(?:so|dll)"
    # Later lines may list the libraries that were found instead.
    line = next((x for x in str(error).splitlines() if re.search(file, x, re.IGNORECASE)), "")
    is_missing = re.search("No such file|Failure finding|Could not find", line)
    if not (is_missing or re.search("ELF|too short|symbol|dlopen|load", line)):
        return None
    # A loader names what was asked for first, and then what that lacks.
    library = re.findall(file, line.lower())[-1]
    package = package_of(library, installed_cuda() or _newest_usable_cuda())
    if is_missing:
        cause = f"{_LIBRARIES[library]} is missing: {line.partition(': No such file')[0].strip()}"
        return Broken(cause, f"Install it: pip install {package}")
    cause = f"{_LIBRARIES[library]} cannot be loaded: {line.strip()}"
    return Broken(cause, f"Reinstall it: pip install --force-reinstall {package}")


def is_out_of_memory(error: BaseException) -> bool:
    """The runtime, the driver and each library have their own words for it."""
    signs = "cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|ALLOC(ATION)?_FAILED"
    return isinstance(error, MemoryError) or bool(re.search(signs, str(error)))


def busy_card(error: Exception) -> Busy | None:
    """The diagnosis, if `error` says that the card is full or held in exclusive mode."""
    if not (is_out_of_memory(error) or re.search("DevicesUnavailable|DEVICE_UNAVAIL", str(error))):
        return None
    repair = "See which processes use it: nvidia-smi"
    return Busy(f"The card is full, or held by another process: {error}", repair)


def check_driver() -> None:
    """Raises a `Diagnosis` unless there is a driver that is new enough and finds a card."""
    version = driver_version()
    if version < OLDEST_CUDA * 1000:
        kind = Broken if find_spec("cupy") else Absent
        reason = f"it runs CUDA {dotted(version)}, and {OLDEST_CUDA} is needed"
        raise kind(f"The driver is too old: {reason}.", GET_DRIVER)
    cards()


def check_packages() -> None:
    """Raises a `Diagnosis` unless there is one CuPy, and it is new enough."""
    packages = cupy_packages()
    if len(packages) > 1:
        cause = f"Several CuPy packages overwrite each other's files: {', '.join(packages)}."
        raise Broken(cause, _replace_cupy())
    if find_spec("cupy") is None:
        if packages:
            raise Broken(f"The files of {', '.join(packages)} are gone.", _replace_cupy())
        raise Absent("CuPy is not installed.", install_line())
    for name, version in packages.items():
        _check_age(name, version)


def _check_age(name: str, version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_CUPY:
        needed = ".".join(map(str, _OLDEST_CUPY))
        raise Broken(f"{name} {version} is too old: {needed} is needed.", _replace_cupy())


def check_card(card: Card, cuda: int | None) -> None:
    """Raises a `Diagnosis` unless a CuPy that was built for `cuda` can run xpgrad on a card."""
    if card.capability < OLDEST_CARD:
        has, needed = ("{}.{}".format(*x) for x in (card.capability, OLDEST_CARD))
        cause = f"The {card.name} is too old: it has capability {has}, and {needed} is needed."
        raise Absent(cause, 'Use "cpu", or choose another card with CUDA_VISIBLE_DEVICES.')
    if cuda and cuda > OLDEST_CUDA and card.capability < _OLDEST_CARD_OF_NEWEST_CUDA:
        cause = f"cupy-cuda{cuda}x is the wrong CuPy for the {card.name}: CUDA {cuda} dropped it."
        raise Broken(cause, _replace_cupy())


def check_fit() -> None:
    """Raises a `Diagnosis` if CuPy was built for a CUDA that the driver or gpu:0 cannot run."""
    cuda, version = installed_cuda(), driver_version()
    if cuda and cuda > version // 1000:
        driver = f"this driver, which runs CUDA {dotted(version)} at most"
        raise Broken(f"cupy-cuda{cuda}x is the wrong CuPy for {driver}.", _replace_cupy())
    check_card(cards()[0], cuda)


def cupy_fault(error: Exception) -> Broken:
    """The diagnosis of an error from importing or starting CuPy."""
    text = str(error).strip("=\n ")
    cause = f"CuPy failed with {type(error).__name__}: {text}"
    if "RequiresNewerDriver" in text:
        return Broken(f"The driver is too old for this CuPy. {text}", GET_DRIVER)
    if "InsufficientDriver" in text:
        cause = f"This is the wrong CuPy for the driver. {text}"
    return busy_card(error) or library_fault(error) or Broken(cause, _replace_cupy())


@functools.cache
def _survey() -> tuple[int, Exception | None]:
    """How many cards can be used, and why the next cannot. CUDA numbers the fastest first."""
    count = 0
    try:
        driver_version()  # CuPy is slow to import, and calls a missing driver "insufficient".
        import cupy

        cupy.cuda.runtime.getDeviceCount()
        _check_age("CuPy", cupy.__version__)
        for card in cards():
            check_card(card, cupy.cuda.runtime.runtimeGetVersion() // 1000)
            count += 1
    except Exception as error:  # A broken CUDA stack raises all manner of things.
        return count, error.with_traceback(None)
    return count, None


def usable_count() -> int:
    """The number of usable GPUs. Without CuPy, it leaves the driver unstarted."""
    return _survey()[0]


def _diagnoses() -> list[Diagnosis]:
    found: list[Diagnosis] = []
    for check in (check_driver, check_packages, check_fit):
        try:
            if check is not check_fit or not found:
                check()
        except Diagnosis as diagnosis:
            found.append(diagnosis)
    error = _survey()[1] or OSError("no card")
    return found or [error if isinstance(error, Diagnosis) else cupy_fault(error)]


def require_card(index: int) -> None:
    """Raises `DeviceError`, with the cause, unless gpu:`index` can be used."""
    count, obstacle = _survey()
    if not count:
        causes = "\n".join(map(str, _diagnoses()))
        raise DeviceError(f"No GPU is usable. {causes}\nTo try each library in turn: xpgrad doctor")
    if index >= count and obstacle is not None:
        raise DeviceError(f"The cards from gpu:{count} on cannot be used. {obstacle}")
    if index >= count:
        raise DeviceError(f"There is no gpu:{index}. This machine has {count}, from gpu:0.")


def explain_library_fault(error: BaseException) -> None:
    """Raises `DeviceError` in place of an error about a library that loads on first use."""
    is_of_loading = isinstance(error, (ImportError, OSError, RuntimeError))
    if is_of_loading and not isinstance(error, DeviceError) and (fault := library_fault(error)):
        raise DeviceError(str(fault)) from error
