"""Telling whether a tree has the constants that it had when it was saved.

A file holds only leaves. The arrays that a function or a plain object keeps come from the tree
that is filled, and so do the numbers of a plain object. If those differ, it is another model.
"""

from __future__ import annotations

import contextlib
import math
import zlib
from collections import defaultdict
from collections.abc import Hashable
from types import FunctionType
from typing import Any, TypeAlias

import numpy as np

from xpgrad.core.array import value_of
from xpgrad.core.contents import CLOSED, is_a, is_array, search
from xpgrad.core.errors import TraceError
from xpgrad.core.references import references
from xpgrad.core.structure import NUMBERS, Flat, dotted
from xpgrad.core.whole import Unseen

#: By a description of each constant, a number as text, or the sketches of arrays of one shape.
Constants: TypeAlias = dict[str, Any]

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


def _public(x: Any) -> dict[Hashable, Any]:
    """The items and attributes of plain data, less such things as the cached hash of a path."""
    if is_a(x, (FunctionType, *CLOSED)) or is_array(x):
        return {}
    return {key: item for key, item in references(x) if not str(key).startswith("_")}


def _numbers(x: Any) -> str:
    """A number as text, or a checksum of all the numbers in something else."""
    if x is None or is_a(x, NUMBERS):
        return str(x)
    holders = search(x, lambda holder: _public(holder).values())
    found = [str(n) for holder in holders for n in _public(holder).values() if is_a(n, NUMBERS)]
    checksum = zlib.crc32(" ".join(sorted(found)).encode())
    return f"{len(found)} numbers with the checksum {checksum:08x}"


def constants(unseen: Unseen) -> Constants:
    """A short record of the constants of a tree."""
    numbers: dict[str, str] = {}
    sketches = defaultdict(list)
    for holder in unseen.holders:
        name = dotted(holder.path)
        for key, x in () if holder.owned else _public(holder.value).items():
            if not (is_a(x, str) or callable(x)):
                numbers[f"'{name}.{key}'"] = _numbers(x)
        for x in holder.held:
            if is_array(x) and not unseen.is_part(x) and (host := _on_host(x)).size:
                sketches[f"The {host.dtype}{list(host.shape)} in {name!r}"].append(_sketch(host))
    return numbers | sketches


def _differ(now: list[list[float]], then: list[list[float]]) -> bool:
    """If there are more or fewer of them, they are a log or a cache, and no constants."""
    pairs = zip(sorted(now, key=sum), sorted(then, key=sum))
    return len(now) == len(then) and any(math.dist(a, b) > _TOLERANCE * a[0] for a, b in pairs)


def differences(saved: Constants, flat: Flat) -> list[str]:
    """How the constants of a tree differ from those saved. One that it lacks, it does not use."""
    problems = []
    for name, now in (constants(Unseen(flat, thorough=True)) if saved else {}).items():
        then: Any = saved.get(name, now)
        if isinstance(now, str) and now != then:
            problems.append(f"{name} was {then}, and is {now}")
        elif isinstance(now, list) and _differ(now, then):
            problems.append(f"{name} had other values")
    return problems
