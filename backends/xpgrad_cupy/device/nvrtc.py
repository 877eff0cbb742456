"""From CUDA C to machine code. NVRTC needs neither a GPU nor a driver."""

from __future__ import annotations

from typing import Any

from cuda.bindings import nvrtc

from xpgrad.compiler.cache import cached
from xpgrad.core.errors import DeviceError

# Fusing a product into a sum would round one value differently in different loops, and the
# derivative of `max` finds its element by equality.
_OPTIONS = ("--fmad=false", "--std=c++17", "--device-as-default-execution-space")


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise DeviceError(f"NVRTC failed: {status.name}")
    return values[0] if len(values) == 1 else values


def _build(source: str, options: list[str]) -> bytes:
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"xpgrad.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise DeviceError(f"NVRTC failed: {status.name}\n{log.decode(errors='replace')}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def version() -> list[int]:
    """The major and the minor one."""
    return list(_checked(nvrtc.nvrtcVersion()))


def architectures() -> list[int]:
    """The compute capabilities that it compiles for, such as 90."""
    return list(_checked(nvrtc.nvrtcGetSupportedArchs()))


def compile_source(source: str, capability: str) -> bytes:
    """A cubin for cards of a compute capability such as "90"."""
    options = [f"--gpu-architecture=sm_{capability}", *_OPTIONS]
    key = f"nvrtc {version()} {options}\n{source}"
    return cached(key, lambda: _build(source, options))
