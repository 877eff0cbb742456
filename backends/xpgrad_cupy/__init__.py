"""The GPU backend: CuPy eagerly, and under `jit` generated CUDA kernels and cuBLAS in one graph.

Importing this package does not import CuPy, and its renderer and compiler need no GPU.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from xpgrad.core.backend import Backend
from xpgrad.core.checkup import Checkup
from xpgrad.core.errors import DeviceError
from xpgrad_cupy.availability import device_count, usable_count

__all__ = ["plugin"]


class CuPyPlugin:
    numbered = True

    def count(self) -> int:
        return usable_count()

    def open(self, index: int) -> Backend:
        count = device_count()
        if index >= count:
            raise DeviceError(f"There is no gpu:{index}. This machine has {count}, from gpu:0.")
        from xpgrad_cupy.backend import CuPyBackend

        return CuPyBackend(index)

    def locator(self, kind: type) -> Callable[[Any], int] | None:
        cupy = sys.modules.get("cupy")
        if cupy is None or not issubclass(kind, cupy.ndarray):
            return None
        return lambda array: array.data.device_id

    def index_of(self, native_device: Any) -> int | None:
        cupy = sys.modules.get("cupy")
        return native_device.id if cupy and isinstance(native_device, cupy.cuda.Device) else None

    def checkup(self) -> Checkup:
        from xpgrad_cupy.checkup import checkup

        return checkup()


plugin = CuPyPlugin()
