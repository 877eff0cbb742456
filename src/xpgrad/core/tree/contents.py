"""Searching an object that is not a tree, at any depth, without running any of its code."""

from __future__ import annotations

import dis
import enum
import functools
import gc
import io
import logging
import random
import site
import sys
import sysconfig
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np

from xpgrad.core.box import Box
from xpgrad.core.devices import native_device
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.references import closed_over, instance_dict

ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes})
#: These hold nothing of a model's, and some lead on to everything in the process.
_CLOSED = (
    *(Box, ModuleType, CodeType, FrameType, enum.Enum, io.IOBase, threading.Thread),
    *(logging.Logger, logging.Handler),
)


def is_a(x: Any, cls: type | tuple[type, ...]) -> bool:
    """`isinstance`, without asking `x`, which may be a proxy."""
    return issubclass(type(x), cls)


def is_random_generator(cls: type) -> bool:
    """Whether `cls` is a random generator. NumPy imports its own only when they are first used."""
    if "numpy.random" not in sys.modules:
        return issubclass(cls, random.Random)
    numpys = np.random.Generator, np.random.BitGenerator, np.random.RandomState
    return issubclass(cls, (random.Random, *numpys))


def is_closed(cls: type) -> bool:
    """Whether searches skip the insides of instances of `cls`."""
    return issubclass(cls, _CLOSED) or is_random_generator(cls)


def is_array_or_cell(x: Any) -> bool:
    """Whether `x` is a cell, or an array of any library."""
    may_be = hasattr(type(x), "shape") or hasattr(type(x), "__array_namespace__")
    return is_a(x, (Box, np.ndarray)) or (may_be and native_device(x) is not None)


def _is_in_xpgrad(module: object) -> bool:
    return str(module).partition(".")[0] == "xpgrad"


@functools.cache
def is_library(module: str) -> bool:
    """Whether a Python module is installed, and so has none of the user's layers as globals."""
    folders = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = module in sys.builtin_module_names or file.startswith(folders)
    return _is_in_xpgrad(module) or (is_installed and module != "__main__")


def class_data(cls: type) -> dict[str, Any]:
    """The attributes, other than methods, that the user's classes give each instance of `cls`."""
    return {
        name: x
        for base in reversed(cls.__mro__)
        if not is_library(base.__module__)
        for name, x in vars(base).items()
        if not (name.startswith("__") or is_a(x, (FunctionType, property)))
    }


@functools.lru_cache(maxsize=4096)
def _loads(code: CodeType) -> dict[tuple[bool, str], list[list[str]]]:
    """For each (is it global, variable), the chain of attributes that each use of it reads."""
    found: dict[tuple[bool, str], list[list[str]]] = defaultdict(list)
    chain: list[str] = []
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            chain = []
            if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in step.opname:
                # From Python 3.13, one instruction may load two.
                for name in step.argval if isinstance(step.argval, tuple) else [step.argval]:
                    found[step.opname == "LOAD_GLOBAL", name].append(chain := [])
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for variable, chains in _loads(inner).items():
                found[variable] += chains
    return dict(found)


def _follow(x: Any, chain: list[str]) -> Any:
    """The end of a chain of attributes, or the object whose method or property takes over."""
    for name in chain:
        attributes = instance_dict(x) or {}
        if name not in attributes:
            break
        x = attributes[name]
    return x


def _used_by(f: FunctionType, bound: dict[str, Any], parts: Container[int]) -> list[Any]:
    """The objects that a function can use. Reading `self.width` does not use all of `self`.

    But if `self` is one of `parts` it is listed, since a copy of the tree would go on reading it.
    """
    found = [f.__defaults__, f.__kwdefaults__, *vars(f).values()]
    bound.update(closed_over(f))
    if is_library(f.__globals__.get("__name__", "")):
        return [*found, *bound.values()]
    found += [x for x in bound.values() if id(x) in parts]
    for (is_global, name), chains in _loads(f.__code__).items():
        if name in (scope := f.__globals__ if is_global else bound):
            found += [_follow(scope[name], chain) for chain in chains]
    return found


def contents(x: Any, parts: Container[int] = ()) -> list[Any]:
    """The objects that `x` itself holds. `parts` has the ids of the objects of its tree."""
    cls = type(x)
    if cls is FunctionType:
        return _used_by(x, {}, parts)
    if cls is MethodType and type(x.__func__) is FunctionType:
        code = x.__func__.__code__
        if code.co_argcount and "__class__" not in code.co_freevars:  # That is, no `super()`.
            return _used_by(x.__func__, {code.co_varnames[0]: x.__self__}, parts)
    if issubclass(cls, np.ndarray):
        return list(np.asarray(x).flat) if x.dtype == object else []
    if is_closed(cls) or is_array_or_cell(x):
        return []
    if issubclass(cls, type):
        is_known = issubclass(x, TreeObject) or is_library(x.__module__)
        return [] if is_known else [*class_data(x).values(), vars(x).get("__call__")]
    if callable(x) and _is_in_xpgrad(cls.__module__) and not issubclass(cls, TreeObject):
        # The rest of a jitted function is caches, and a loader's source is data.
        return [(instance_dict(x) or {}).get("__wrapped__")]
    # Unlike attributes and items, this has what generators and the types of extensions hold.
    return [*x, *x.values()] if cls is dict else gc.get_referents(x)


def search(root: Any, inside: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Walks breadth first from `root`, through the objects that `inside` lists."""
    seen, pending = {id(root): root}, deque([root])
    while pending:
        yield (holder := pending.popleft())
        held = list(inside(holder))
        if not ATOMS.issuperset(map(type, held)):  # It passes over a vocabulary at the speed of C.
            for x in held:
                if type(x) not in ATOMS and id(x) not in seen:
                    seen[id(x)] = x
                    pending.append(x)
