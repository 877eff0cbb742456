"""Devices: their names, and finding the one that a name or an array stands for."""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from xpgrad.core.backend import Backend, Native, Plugin
from xpgrad.core.errors import DeviceError, located
from xpgrad.core.forks import ForkSafeLock, cached_property


class Device:
    """Where arrays live. It equals its name, and there is one object for each device.

    `Device(name)` gives that object, or raises `DeviceError`.
    """

    name: str
    _open: Callable[[], Backend]

    def __new__(cls, name: Any) -> Device:
        return NOWHERE if isinstance(name, str) and name == NOWHERE.name else resolve(name)

    @cached_property
    def backend(self) -> Backend:
        """What computes on it. Provisional, like all of the backend protocol."""
        with _opening.lock:
            return vars(self).get("backend") or self._open()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and _full_name(other) == self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Device({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self.name,)


def _new_device(name: str, open_backend: Callable[[], Backend]) -> Device:
    device = object.__new__(Device)
    device.name, device._open = name, open_backend
    return device


_opening = ForkSafeLock(threading.RLock)
_ALIASES = {
    "gpu": "gpu:0",
    "cuda": "gpu:0",
    "cpu:0": "cpu",
    "torch:cpu": "torch",
    "torch:cuda": "torch:cuda:0",
}

#: The libraries that have a module in `interop`, with their types of array and of device.
_LIBRARIES = {"torch": ("Tensor", "device"), "jax": ("Array", "Device")}

CPU = _new_device("cpu", lambda: _plugin("cpu").open(0))

#: The place of scalars, index lists and random keys, which belong to no device.
#: They are held and computed on the host, and join whatever device they meet.
NOWHERE = _new_device("no device", lambda: CPU.backend)

_by_name = {"cpu": CPU}


def _full_name(name: str) -> str:
    name = name.lower()
    return _ALIASES.get(name) or re.sub("^cuda:", "gpu:", name)


@cache
def _plugins() -> dict[str, Plugin]:
    from importlib.metadata import entry_points

    return {point.name: point.load() for point in entry_points(group="xpgrad.backends")}


def _plugin(family: str) -> Plugin:
    if family not in _plugins():
        repair = "Backends are found through entry points, so install xpgrad: pip install ."
        raise DeviceError(f"The backend for {family!r} is not registered.\n{repair}")
    return _plugins()[family]


def _register(name: str, open_backend: Callable[[], Backend]) -> Device:
    with _opening.lock:
        if name not in _by_name:
            backend = open_backend()
            _by_name[name] = _new_device(name, lambda: backend)
        return _by_name[name]


def _from_plugin(family: str, index: int) -> Device:
    plugin = _plugin(family)
    return _register(f"{family}:{index}" if plugin.numbered else family, lambda: plugin.open(index))


def _generic(xp: Any, native_device: Any) -> Device:
    """A device of a library that has no backend of its own."""
    name = f"{xp.__name__.rpartition('.')[2]}:{native_device}".lower()
    if xp.__name__ == "array_api_strict" and native_device == xp.Device("device1"):
        name = "strict"
    return _by_name.get(name) or _register(name, lambda: Backend(xp, native_device))


def _strict(native_device: Any = None) -> Device:
    try:
        import array_api_strict
    except ImportError:
        repair = "Install it: pip install array-api-strict"
        raise DeviceError(f'The device "strict" needs array-api-strict.\n{repair}') from None
    return _generic(array_api_strict, native_device or array_api_strict.Device("device1"))


def _adapter(library: str) -> ModuleType:
    try:
        import_module(library)
    except ImportError as error:
        repair = f"Install it: pip install {library}"
        raise DeviceError(f'The device "{library}" needs {library}.\n{repair}') from error
    return import_module(f"xpgrad.core.interop.{library}")


def _of_library(library: str, place: str) -> Device:
    adapter = _adapter(library)
    backend = adapter.open_device(place)
    return _register(adapter.name_of(backend.native_device), lambda: backend)


def _library_of(x: object, *, as_device: bool) -> str | None:
    """The library whose array, or device, `x` is. One that is not yet imported has none."""
    for library, (array, device) in _LIBRARIES.items():
        if isinstance(x, getattr(sys.modules.get(library), device if as_device else array, ())):
            return library
    return None


@cache
def _at(library: str, native_device: Any) -> Device:
    return _of_library(library, _adapter(library).name_of(native_device).partition(":")[2])


def _named(name: str) -> Device:
    if name == "auto":
        return _from_plugin("gpu", 0) if _plugin("gpu").count() else CPU
    if name == "strict":
        return _strict()
    family, colon, index = name.partition(":")
    plugin = _plugins().get(family)
    if plugin is not None and (not colon or (plugin.numbered and index.isdecimal())):
        return _from_plugin(family, int(index or 0))
    if family in _LIBRARIES and (index or not colon):
        return _of_library(family, index)
    known = [*sorted(_plugins()), "gpu:N", "auto", "strict", "torch", "torch:cuda", "jax"]
    names = ", ".join(map(repr, known))
    raise DeviceError(located(f"There is no device {name!r}", f"The names are {names}."))


def resolve(device: object) -> Device:
    """The device that a name, a `Device` or a library's own device object stands for."""
    if isinstance(device, Device):
        return device
    if isinstance(device, str):
        name = _full_name(device)
        return _by_name.get(name) or _named(name)
    for family, plugin in _plugins().items():
        if (index := plugin.index_of(device)) is not None:
            return _from_plugin(family, index)
    if type(device).__module__.startswith("array_api_strict") and type(device).__name__ == "Device":
        return _strict(device)
    if (library := _library_of(device, as_device=True)) is not None:
        return _at(library, device)
    raise DeviceError(located(f"{device!r} is not a device", 'Give a name such as "cpu" or "gpu".'))


def devices() -> list[Device]:
    """The usable NumPy and CuPy devices, CPU first."""
    return [CPU, *(_from_plugin("gpu", index) for index in range(_plugin("gpu").count()))]


def opened() -> list[Device]:
    """The devices that have been used so far."""
    return list(_by_name.values())


def served_by(backend: Backend) -> Device:
    """The device whose backend this is."""
    return next((device for device in opened() if device.backend is backend), CPU)


def _no_device(x: object) -> None:
    return None


#: For each type seen so far, how to find the device of its instances.
_finders: dict[type, Callable[[Any], Device | None]] = {np.ndarray: lambda array: CPU}


def _finder(x: object) -> Callable[[Any], Device | None]:
    kind = type(x)
    # A dict whose items double as attributes may claim to have any attribute, or raise KeyError.
    if kind.__module__ == "builtins" or isinstance(x, (np.generic, type, dict)):
        return _no_device
    if hasattr(kind, "_read"):  # xpgrad's own arrays and cells follow the standard too.
        return _no_device
    for family, plugin in _plugins().items():
        if (locate := plugin.locator(kind)) is not None:
            return _remembering(family, locate)
    return _unclaimed(x)


def _unclaimed(x: object) -> Callable[[Any], Device | None]:
    """How to find the device of something that no backend has claimed."""
    if isinstance(x, np.ndarray):
        return _finders[np.ndarray]
    if (library := _library_of(x, as_device=False)) is not None:
        device_of = _adapter(library).locate
        return lambda array: _at(library, device_of(array))
    import array_api_compat

    if not array_api_compat.is_array_api_obj(x):
        return _no_device
    xp = array_api_compat.array_namespace(x)
    return lambda array: _generic(xp, array_api_compat.device(array))


def _remembering(
    family: str, locate: Callable[[Native], int | None]
) -> Callable[[Native], Device | None]:
    device_at = cache(lambda index: _from_plugin(family, index))
    return lambda x: _unclaimed(x)(x) if (index := locate(x)) is None else device_at(index)


def native_device(x: object) -> Device | None:
    """The device of `x` if it is an array of some library, else None."""
    find = _finders.get(type(x))
    if find is None:
        find = _finders[type(x)] = _finder(x)
    return find(x)
