"""The fast paths that a card, a driver or an installation may lack. Each has a slower way."""

from __future__ import annotations

import contextlib
import functools
import importlib
from importlib.util import find_spec

from xpgrad.core.checkup import Absent, Broken
from xpgrad_cupy.device.availability import NEWEST_CUDA, OLDEST_CUDA, install_line, package_of
from xpgrad_cupy.device.cards import Card, dotted, driver_version

#: From this CUDA on, the edges of a graph carry data, such as that a kernel may start early.
EDGE_DATA = 12030
_OLDEST_CARD_OF_CUDNN = 7, 5


def check_compiler(card: Card) -> None:
    """Raises a `Diagnosis` unless `jit` can generate code for a card."""
    if find_spec("cuda") is None or find_spec("cuda.bindings") is None:
        raise Absent("cuda-bindings is not installed.", install_line())
    if find_spec("nvmath") is None:
        raise Absent("nvmath-python is not installed.", install_line())
    nvrtc = importlib.import_module("xpgrad_cupy.device.nvrtc")
    bindings = importlib.import_module("cuda.bindings.driver").CUDA_VERSION // 1000
    major = nvrtc.version()[0]
    for name, version in ("cuda-bindings", bindings), ("NVRTC", major):
        if version > driver_version() // 1000:
            raise Broken(f"{name} {version} is too new for the driver.", install_line())
    known = nvrtc.architectures()
    if (capability := 10 * card.capability[0] + card.capability[1]) not in known:
        upgrade = f"Upgrade it: pip install --upgrade {package_of('nvrtc', major)}"
        other = OLDEST_CUDA if capability < min(known) else NEWEST_CUDA
        repair = upgrade if other == major else f"Install xpgrad with the extra cuda{other}."
        raise Absent(f"NVRTC {major} cannot compile for the {card.name}.", repair)


def early_launch_problem(card: Card) -> str | None:
    """Why a kernel cannot start while the one before it ends, or None if it can."""
    if card.capability < (9, 0):
        return "it needs a Hopper card or a later one"
    if driver_version() < EDGE_DATA:
        return f"it needs a driver for CUDA {dotted(EDGE_DATA)}"
    return None


def cudnn_knows(card: Card) -> bool:
    return card.capability >= _OLDEST_CARD_OF_CUDNN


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
