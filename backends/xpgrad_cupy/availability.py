"""Whether there is a usable GPU, and if not, why."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import sys

from xpgrad.core.errors import DeviceError


def driver_version() -> int | None:
    """The newest CUDA that the driver runs, as in 13000, or None if there is no driver.

    CuPy calls a missing driver "insufficient", so the driver itself is asked.
    """
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    return None if driver.cuDriverGetVersion(ctypes.byref(version)) else version.value


def install_line() -> str:
    extra = "cuda12" if (driver_version() or 13000) < 13000 else "cuda13"
    return f'In a checkout of xpgrad: pip install ".[{extra}]"'


@functools.cache
def _probe() -> int | str:
    """The number of GPUs, or why there is none."""
    version = driver_version()
    if version is None:
        return "there is no NVIDIA driver. A GPU needs one, and CuPy"
    try:
        import cupy

        count: int = cupy.cuda.runtime.getDeviceCount()
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed"
    except Exception as error:  # A broken CUDA stack raises all manner of things.
        driver = f"CUDA {version // 1000}.{version % 1000 // 10}"
        return f"CuPy failed with a driver for {driver}: {str(error).strip()}"
    return count or "the driver finds no card"


def device_count() -> int:
    found = _probe()
    if isinstance(found, str):
        raise DeviceError(f"No GPU is usable: {found}.\n{install_line()}")
    return found


@functools.cache
def cudnn_problem() -> str | None:
    """Why convolutions and attention must do without cuDNN, or None if they need not."""
    try:
        frontend = importlib.import_module("cudnn")
        version = frontend.backend_version()
    except ModuleNotFoundError:
        return "nvidia-cudnn-frontend is not installed"
    except Exception as error:  # As when the frontend finds no cuDNN.
        return f"cuDNN does not load: {error}"
    if not hasattr(getattr(frontend, "_pybind_module", None), "backend_graph"):
        return f"nvidia-cudnn-frontend is {frontend.__version__}, and 1.35 is needed"
    if version < 91900:
        return f"cuDNN is {frontend.backend_version_string()}, and 9.19 or later is needed"
    # These are opened by name, which finds the ones in NVIDIA's wheels only once they are loaded.
    for name in ("cudart", "nvrtc"):
        with contextlib.suppress(ImportError, RuntimeError):
            importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name)
    return None
