"""Finds a dataset's random generators, to seed them for a while and then restore them."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from xpgrad.core.tree.references import CONTAINERS, references
from xpgrad.random.keys import key, own_stream

_DEEPEST = 8
#: A longer container holds samples, not transformations.
_LONGEST = 256


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _within_reach(x: Any) -> Iterator[Any]:
    """What `x` holds, its methods, and the globals that it names if it is a function."""
    cls = type(x)
    if issubclass(cls, CONTAINERS) and len(x) > _LONGEST:
        return
    yield from (held for _, held in references(x))
    if cls is FunctionType:
        yield from map(x.__globals__.get, _names(x.__code__))
    elif issubclass(cls, type):
        yield from (held for base in x.__mro__[:-1] for held in list(vars(base).values()))
    elif cls.__module__ != "builtins":
        yield cls


def generators_of(*roots: Any) -> list[Any]:
    """The global generators of Python, NumPy and PyTorch, and those that `roots` lead to."""
    kinds: list[type] = [random.Random, np.random.RandomState, np.random.Generator]
    found = [random, np.random]
    if torch := sys.modules.get("torch"):
        kinds.append(torch.Generator)
        found.append(torch.default_generator)
    seen = layer = {id(root): root for root in roots}
    for _ in range(_DEEPEST):
        layer = {id(y): y for x in layer.values() for y in _within_reach(x) if id(y) not in seen}
        seen = seen | layer
    found += [x for x in seen.values() if issubclass(type(x), tuple(kinds))]
    return [x for x in found if not isinstance(x, random.SystemRandom)]


@contextmanager
def seeded(generators: list[Any], seed: int) -> Iterator[None]:
    """Seeds the `generators` and the implicit stream for the length of a block."""
    with own_stream(key(seed)) as go_to, ExitStack() as undo:
        go_to(0)
        for generator in generators:
            if isinstance(generator, np.random.Generator):
                bits = generator.bit_generator
                undo.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(seed).state
            elif generator is random or isinstance(generator, random.Random):
                undo.callback(generator.setstate, generator.getstate())
                generator.seed(seed)
            elif generator is np.random or isinstance(generator, np.random.RandomState):
                state = generator.get_state(legacy=False)
                undo.callback(generator.set_state, state)
                bits = getattr(np.random, state["bit_generator"])(seed)
                generator.set_state(bits.state)
            else:
                undo.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
        yield
