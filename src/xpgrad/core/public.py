"""What `dir`, `help` and `pickle` see of the public API."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from inspect import Parameter, Signature
from types import FunctionType, ModuleType
from typing import Any, TypeVar

R = TypeVar("R")


def publish(namespace: dict[str, Any], *more: str) -> None:
    """Called last in a public module, with its `globals()`.

    A package that only re-exports (`from m import f as f`) need not list its names twice: its
    `__all__` is then what it imported, modules aside, and `more`. Completion offers just those
    names. Pickles and tracebacks name the public module, not the file with the definition.
    """
    if "__all__" not in namespace:
        imported = {n for n, x in namespace.items() if n[0] != "_" and type(x) is not ModuleType}
        namespace["__all__"] = sorted({*imported, *more} - {"publish", "TYPE_CHECKING"})
    names = namespace["__all__"]
    namespace["__dir__"] = lambda: sorted({*names, *(n for n in namespace if n.startswith("__"))})
    for name in names:
        member = namespace.get(name)
        if isinstance(member, (type, FunctionType)) and member.__name__ == name:
            member.__module__ = namespace["__name__"]


def with_parameters(method: Callable[..., R], parameters: Iterable[Parameter]) -> Callable[..., R]:
    """A copy of a method that sorts out its `*args` by itself, which shows what it takes."""
    copy = FunctionType(method.__code__, method.__globals__, closure=method.__closure__)
    signature = Signature([Parameter("self", Parameter.POSITIONAL_ONLY), *parameters])
    vars(copy)["__signature__"] = signature
    return functools.update_wrapper(copy, method)
