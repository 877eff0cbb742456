"""Telling whether a tree has the constants that it had when it was saved.

A file holds only leaves. The arrays that a function or a plain object keeps come from the tree
that is filled, and so do the numbers of a plain object. If those differ, the file cannot restore
what was saved.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType
from typing import Any, TypeAlias

import numpy as np

from xpgrad.core.array import value_of
from xpgrad.core.errors import TraceError
from xpgrad.core.tree.completeness import Unseen
from xpgrad.core.tree.contents import is_a, is_array_or_cell, is_closed, is_library, search
from xpgrad.core.tree.references import references
from xpgrad.core.tree.structure import NUMBERS, Flat, dotted

#: Under "numbers", those of each plain object as text, by its path and their attribute. Under
#: "arrays", the sketches of those that have one shape and holder, by a description of them.
Constants: TypeAlias = dict[str, dict[str, Any]]

_SAMPLES = 2**16
#: Another machine may round a computed table differently.
_TOLERANCE = 1e-4


def _on_host(x: Any) -> Any:
    """Empty for an array with no numbers to read, such as a traced one that a hook has kept."""
    with contextlib.suppress(TypeError, TraceError):
        if (value := value_of(x)) is not None:
            return value.host("Saving")
    return np.empty(0)


def _sketch(x: Any) -> list[float]:
    """The norm of evenly spaced elements, and a projection that tells their order."""
    sample = x.flat[:: x.size // _SAMPLES + 1].astype(np.complex128).view(np.float64)
    sample = np.arcsinh(np.nan_to_num(sample))  # Its squares are in range.
    return [float(np.linalg.norm(sample)), float(sample @ np.cos(np.arange(sample.size)))]


def _fields(x: Any) -> dict[str, Any]:
    """The items and attributes of plain data, less what is private and may be a cache."""
    if is_a(x, FunctionType) or is_closed(type(x)) or is_array_or_cell(x):
        return {}
    is_users = not is_library(type(x).__module__)
    return {
        str(key): item
        for key, item in references(x)
        if not str(key).startswith("_") or (is_users and is_a(item, NUMBERS))
    }


def _as_text(x: Any) -> str:
    """A number, or a checksum of all the numbers in something else. Empty if it has none."""
    if is_a(x, NUMBERS):
        return str(x)
    holders = () if callable(x) else search(x, lambda holder: _fields(holder).values())
    found = [str(n) for holder in holders for n in _fields(holder).values() if is_a(n, NUMBERS)]
    checksum = zlib.crc32(" ".join(sorted(found)).encode())
    return f"{len(found)} numbers with the checksum {checksum:08x}" if found else ""


def constants(unseen: Unseen) -> Constants:
    """A short record of the constants of a tree."""
    numbers, sketches = {}, defaultdict(list)
    for holder in unseen.holders:
        name = dotted(holder.path)
        # A command line belongs to its process. To resume is to give another, as with --resume.
        if not (holder.owned or is_a(holder.value, argparse.Namespace)):
            fields = _fields(holder.value).items()
            numbers[name] = {key: text for key, x in fields if (text := _as_text(x))}
        for x in holder.held:
            if is_array_or_cell(x) and not unseen.is_part(x) and (host := _on_host(x)).size:
                sketches[f"The {host.dtype}{list(host.shape)} in {name!r}"].append(_sketch(host))
    return {"numbers": numbers, "arrays": sketches} if numbers or sketches else {}


def _differ(now: list[list[float]], then: list[list[float]]) -> bool:
    """If there are more or fewer of them, they are a log or a cache, and no constants."""
    pairs = zip(sorted(now, key=sum), sorted(then, key=sum))
    return len(now) == len(then) and any(math.dist(a, b) > _TOLERANCE * a[0] for a, b in pairs)


def differences(saved: Constants, flat: Flat) -> Iterator[str]:
    """How the constants of a tree differ from those saved. It may lack their holders altogether."""
    if not (saved and (now := constants(Unseen(flat, thorough=True)))):
        return
    for name, numbers in now["numbers"].items():
        for key, then in saved["numbers"].get(name, {}).items():
            if (text := numbers.get(key, "no number")) != then:
                yield f"'{name}.{key}' was {then}, and is {text}"
    for name, sketches in now["arrays"].items():
        if _differ(sketches, saved["arrays"].get(name, [])):
            yield f"{name} had other values"
