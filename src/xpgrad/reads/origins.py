"""Whose code a frame, a function or a class is, and which built-in functions need care."""

from __future__ import annotations

import enum
import functools
import inspect
import os
import sys
from types import BuiltinMethodType, FrameType, FunctionType, MethodType
from typing import Any

from xpgrad.core import scopes
from xpgrad.core.errors import OWN_PACKAGES, line_of


class Origin(enum.Enum):
    #: xpgrad, which tells `jit` by itself what it reads.
    OURS = enum.auto()
    #: What only reports, or loads code. Neither it nor anything that it calls is observed.
    SILENT = enum.auto()
    #: A library that xpgrad calls too. It is observed where the user's code calls it.
    SHARED = enum.auto()
    USER = enum.auto()


_SILENT = {"logging", "loguru", "pprint", "rich", "structlog", "tqdm", "warnings"}
_SILENT |= {"_frozen_importlib", "_frozen_importlib_external", "_py_warnings", "importlib"}
_SILENT |= {"absl.logging", "bdb", "linecache", "pdb", "traceback"}
# CuPy compiles a kernel at its first use, in a directory with a random name.
_SILENT |= {"cuda.pathfinder", "cupy._environment", "cupy.cuda.compiler", "tempfile"}
_SHARED = {"array_api_compat", "array_api_strict", "cupy", "cupyx", "jax", "ml_dtypes", "numpy"}
_SHARED |= {"torch"}

#: What the built-in functions of some modules ask, whose answer may differ from call to call.
_SOURCES = {
    "time": "the clock",
    **dict.fromkeys(["posix", "nt", "io", "_io"], "a file or the operating system"),
    **dict.fromkeys(["_socket", "_sqlite3", "_posixsubprocess"], "another program"),
    "_queue": "another thread",
}
_ASKING = {
    **dict.fromkeys(["now", "today", "utcnow"], "the clock"),
    **dict.fromkeys(["urandom", "getrandom"], "a random generator"),
    "input": "the keyboard",
}
_NOT_ASKING = {"__exit__", "close", "flush", "sleep", "write", "writelines"}
_NOT_ASKING |= {"cpu_count", "fspath", "getpid", "sched_getaffinity"}
_CONCURRENT = {"concurrent", "multiprocessing", "queue", "subprocess", "threading"}
_WAITING = {"communicate", "get", "join", "recv", "result", "wait"}
_TORCH_DRAWS = ("bernoulli", "dropout", "multinomial", "normal", "poisson", "rand", "uniform")

_STANDARD = os.path.dirname(functools.__file__)
_IMMUTABLE_TYPE = 1 << 8


def _is_standard(package: str) -> bool:
    """A user's package may have the name of one of Python's, such as `code`."""
    file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD
    return package in sys.stdlib_module_names and file.startswith(_STANDARD)


@functools.cache
def origin(module: object) -> Origin:
    """The origin of the code in the Python module of this name."""
    package = str(module).partition(".")[0]
    if module == scopes.__name__:  # It stands between the user's code and `queue.Queue`.
        return Origin.SHARED
    if package in OWN_PACKAGES:
        return Origin.OURS
    if any(f"{module}.".startswith(f"{name}.") for name in _SILENT):
        return Origin.SILENT
    is_shared = package in _SHARED or package.startswith("namedtuple_") or _is_standard(package)
    return Origin.SHARED if is_shared else Origin.USER


def origin_of(x: Any) -> Origin:
    """The origin of a function or a class, or else of the class of `x`."""
    if type(x) is FunctionType:
        return origin(x.__globals__.get("__name__"))
    cls = x if issubclass(type(x), type) else type(x)
    return origin(str(type.__getattribute__(cls, "__module__")))


def is_users_function(x: Any) -> bool:
    """Whether calling `x` starts a frame that is observed, with the arguments as they are."""
    function = x.__func__ if type(x) is MethodType else x
    return type(function) is FunctionType and origin_of(function) is Origin.USER


def is_extension(f: Any) -> bool:
    """Whether `f` is compiled code of a library that is not known, and may read any attribute."""
    return type(f) is BuiltinMethodType and origin(_module_of(f)) is Origin.USER


def _module_of(builtin: Any) -> str:
    owner = getattr(builtin, "__self__", None)
    return str(getattr(builtin, "__module__", None) or type(owner).__module__)


def reads_log_level(frame: FrameType) -> bool:
    """Whether a frame of a silent library looks up a setting that the user may act on."""
    return frame.f_code.co_name in ("getEffectiveLevel", "isEnabledFor")


def mutes(frame: FrameType) -> bool:
    """Whether a silent frame hides what it calls. A progress bar's may drive a user's generator."""
    return not frame.f_code.co_flags & inspect.CO_GENERATOR


def is_mutable_class(cls: type) -> bool:
    return not cls.__flags__ & _IMMUTABLE_TYPE


def users_line(frame: FrameType) -> str:
    """The innermost line, from `frame` outwards, that belongs to no common library."""
    while frame.f_back and origin(frame.f_globals.get("__name__")) is not Origin.USER:
        frame = frame.f_back
    return line_of(frame)


def waits_for_others(frame: FrameType) -> bool:
    """Whether a frame fetches what another thread or process has made, unobserved."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in _CONCURRENT and frame.f_code.co_name in _WAITING


def source_of(builtin: Any) -> str | None:
    """The outside source that a built-in function reads, such as the clock, or None."""
    name, module = getattr(builtin, "__name__", ""), _module_of(builtin)
    if module.startswith("torch"):
        return "a random generator" if name.startswith(_TORCH_DRAWS) else None
    return None if name in _NOT_ASKING else _ASKING.get(name) or _SOURCES.get(module)
