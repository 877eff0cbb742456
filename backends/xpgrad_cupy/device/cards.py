"""What the NVIDIA driver says of itself and its cards. It is asked directly, without CuPy."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from typing import Any, NamedTuple

from xpgrad.core.checkup import Absent, Broken

_ON_WINDOWS = sys.platform == "win32"
_LIBRARY = "nvcuda.dll" if _ON_WINDOWS else "libcuda.so.1"
_NO_DEVICE, _INVALID_DEVICE = 100, 101
_CAPABILITY_ATTRIBUTES = 75, 76

_WHERE = "from nvidia.com/drivers" if _ON_WINDOWS else "(on Ubuntu: sudo ubuntu-drivers install)"
GET_DRIVER = f"Install a current NVIDIA driver {_WHERE}, then reboot."

#: The driver's error codes that have a usual cause on Linux.
_FAILURES = {
    3: (
        "The driver cannot start, as happens in a process forked from one that has used it.",
        'Start processes with multiprocessing.get_context("spawn").',
    ),
    34: (
        f"The {_LIBRARY} that was found is the CUDA toolkit's stub, and no driver.",
        "Take the directory named stubs out of LD_LIBRARY_PATH.",
    ),
    802: (
        "The driver waits for the fabric manager.",
        "Start it: sudo systemctl start nvidia-fabricmanager",
    ),
    803: (
        "The driver's library and its kernel module differ in version, as after an update.",
        "Load the new module: sudo reboot",
    ),
    804: (
        "A forward-compatibility driver was found, which these cards do not support.",
        "Take the directory named compat out of LD_LIBRARY_PATH, or remove cuda-compat.",
    ),
    999: (
        "The driver reports an unknown error, as it can after the machine has slept.",
        "Reload it: sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm",
    ),
}


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int


def dotted(cuda_version: int) -> str:
    """12080 as "12.8"."""
    return f"{cuda_version // 1000}.{cuda_version % 1000 // 10}"


_opened = functools.cache(ctypes.CDLL)


def _driver() -> ctypes.CDLL:
    try:
        return _opened(_LIBRARY)
    except OSError as error:
        not_found = f"{_LIBRARY}: cannot open shared object file: No such file"
        if sys.platform == "linux" and not str(error).startswith(not_found):
            raise Broken(f"The NVIDIA driver cannot be loaded: {error}", GET_DRIVER) from None
        container = "A container gets the host's with: docker run --gpus all"
        repair = GET_DRIVER if _ON_WINDOWS else f"{GET_DRIVER}\n{container}"
        raise Absent("There is no NVIDIA driver.", repair) from None


def _no_card() -> Absent:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return Absent("The driver finds no card.", "See what it makes of this machine: nvidia-smi")
    cause = f"The driver finds no card with CUDA_VISIBLE_DEVICES={visible!r}."
    command = "set CUDA_VISIBLE_DEVICES=" if _ON_WINDOWS else "unset CUDA_VISIBLE_DEVICES"
    return Absent(cause, f"Let it see them all: {command}")


def _call(function: str, *arguments: Any) -> None:
    code = getattr(_driver(), function)(*arguments)
    if code in (_NO_DEVICE, _INVALID_DEVICE):
        raise _no_card()
    if code:
        other = f"The driver's {function} failed with CUDA error {code}.", GET_DRIVER
        raise Broken(*(other if _ON_WINDOWS else _FAILURES.get(code, other)))


def _number(function: str, *arguments: int, kind: Any = ctypes.c_int) -> int:
    result = kind()
    _call(function, ctypes.byref(result), *arguments)
    return int(result.value)


def driver_version() -> int:
    """The newest CUDA that the driver runs, as in 13000. It does not start the driver."""
    return _number("cuDriverGetVersion")


def driver_release() -> str | None:
    """The driver's own number, as in "580.65.06", if its management library is there."""
    text = ctypes.create_string_buffer(96)
    try:
        nvml = ctypes.CDLL("nvml.dll" if _ON_WINDOWS else "libnvidia-ml.so.1")
    except OSError:
        return None
    failed = nvml.nvmlInit_v2() or nvml.nvmlSystemGetDriverVersion(text, len(text))
    return None if failed else text.value.decode()


def _card(index: int) -> Card:
    device, name = _number("cuDeviceGet", index), ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), device)
    major, minor = (_number("cuDeviceGetAttribute", n, device) for n in _CAPABILITY_ATTRIBUTES)
    memory = _number("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t)
    return Card(name.value.decode(errors="replace"), (major, minor), memory)


def is_in_use(index: int) -> bool:
    """Whether this process has a context on a card."""
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    device = _number("cuDeviceGet", index)
    _call("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(is_active))
    return bool(is_active)


def cards() -> list[Card]:
    """At least one card, or a `Diagnosis` is raised."""
    _call("cuInit", 0)
    found = [_card(index) for index in range(_number("cuDeviceGetCount"))]
    if not found:
        raise _no_card()
    return found
