"""What `dir`, `help` and `pickle` see of the public API."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from inspect import Parameter, Signature
from types import FunctionType
from typing import Any, TypeVar

R = TypeVar("R")


def publish(namespace: dict[str, Any]) -> None:
    """Called with a public module's `globals()`, once it has its `__all__`.

    Completion then offers just those names. Pickles and tracebacks name that module, and not the
    file that happens to define a class or a function.
    """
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
