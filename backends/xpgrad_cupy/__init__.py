"""The GPU backend: CuPy eagerly, and under `jit` generated CUDA kernels and cuBLAS in one graph.

Importing this package does not import CuPy, and its renderer and compiler need no GPU.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from xpgrad.core.backend import Backend
from xpgrad.core.checkup import Checkup
from xpgrad_cupy.device.availability import require_card, usable_count

__all__ = ["plugin"]


def _cupy() -> Any:
    """CuPy, if it is loaded and is the build for CUDA. That for ROCm is any other library."""
    cupy = sys.modules.get("cupy")
    return cupy if cupy is not None and not cupy.cuda.runtime.is_hip else None


class CuPyPlugin:
    numbered = True

    def count(self) -> int:
        return usable_count()

    def open(self, index: int) -> Backend:
        require_card(index)
        from xpgrad_cupy.backend import CuPyBackend

        return CuPyBackend(index)

    def locator(self, kind: type) -> Callable[[Any], int] | None:
        cupy = _cupy()
        if cupy is None or not issubclass(kind, cupy.ndarray):
            return None
        return lambda array: array.data.device_id

    def index_of(self, native_device: Any) -> int | None:
        cupy = _cupy()
        return native_device.id if cupy and isinstance(native_device, cupy.cuda.Device) else None

    def checkup(self) -> Checkup:
        from xpgrad_cupy.checkup import checkup

        return checkup()


plugin = CuPyPlugin()
