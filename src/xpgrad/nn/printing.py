"""A model as text. It reads no numbers, so it costs no transfer and works inside a transform."""

from __future__ import annotations

import math
import reprlib
import textwrap
from types import MethodType
from typing import Any

from xpgrad import xp
from xpgrad.core.boundary import home_of
from xpgrad.core.tree.cells import Cell, Param
from xpgrad.core.tree.nodes import node_kind
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.structure import Flat, Path, dotted

_BRACKETS: dict[type, tuple[str, str]] = {list: ("[", "]"), tuple: ("(", ")"), dict: ("{", "}")}


def _parameters(tree: Any) -> list[Param]:
    return [leaf for leaf in Flat(tree).leaves if isinstance(leaf, Param)]


def _size(cells: list[Param]) -> int:
    return sum(math.prod(cell.shape) for cell in cells)


def _counted(cells: list[Param]) -> str:
    return f"{_size(cells):,} parameter{'' if _size(cells) == 1 else 's'}"


class _Outline:
    """Formats a model, and remembers what it has shown so as to mark ties."""

    def __init__(self, root: Any, counts: bool) -> None:
        self._counts = counts
        self._first: dict[int, Path] = {}
        devices = {home_of(leaf) for leaf in Flat(root).leaves} - {None}
        self._is_scattered = len(devices) > 1
        self.devices = sorted(map(str, devices))

    def _tie(self, x: Any, path: Path) -> list[str]:
        first = self._first.setdefault(id(x._identity() if isinstance(x, Cell) else x), path)
        return [] if first == path else [f"tied to {dotted(first)}"]

    def _array(self, x: Any, path: Path) -> str:
        notes = [f"{xp.result_type(x)}{list(x.shape)}"]
        if self._is_scattered:
            notes.append(f"on {home_of(x)}")
        if isinstance(x, Param) and not x._is_trained():
            notes.append("frozen")
        if isinstance(x, Cell):
            notes += self._tie(x, path)
        return f"{type(x).__name__ if isinstance(x, Cell) else 'Array'}({', '.join(notes)})"

    def show(self, x: Any, path: Path = ()) -> str:
        flat, name = Flat(x), type(x).__name__
        if isinstance(x, Cell) or (flat.paths == [()] and home_of(x) is not None):
            return self._array(x, path)
        if isinstance(x, MethodType):  # Its repr would show its object, which may be this model.
            return f"<method {getattr(x, '__qualname__', '')}>"
        kind = node_kind(type(x))
        if kind is None or not _holds_state(flat):
            return reprlib.repr(x) if type(x) in _BRACKETS else repr(x)
        is_object = isinstance(x, TreeObject)
        if is_object and flat.leaves and (tie := self._tie(x, path)):
            return f"{name}({tie[0]})"
        if is_object and path and _has_own_repr(x):
            return repr(x)
        items = [
            (_label(x, key) + self.show(child, (*path, key)), child)
            for key, child in zip(*kind.split(x)[:2])
            if not (is_object and _is_bookkeeping(str(key), child))
        ]
        opening, closing = _BRACKETS.get(type(x), (f"{name}(", ")"))
        if all(part is x for part in flat.objects):
            return opening + ", ".join(text for text, _ in items) + closing
        lines = "\n".join(f"{text},{self._remark(child)}" for text, child in items)
        return f"{opening}\n{textwrap.indent(lines, '  ')}\n{closing}"

    def _remark(self, x: Any) -> str:
        cells = _parameters(x) if self._counts else []
        return f"  # {_counted(cells)}" if cells else ""


def _holds_state(flat: Flat) -> bool:
    return bool(flat.objects) or any(home_of(leaf) is not None for leaf in flat.leaves)


def _is_bookkeeping(name: str, x: Any) -> bool:
    return name == "training" or (name.startswith("_") and not _holds_state(Flat(x)))


def _label(container: Any, key: Any) -> str:
    if type(container) in (list, tuple):
        return ""
    return f"{key!r}: " if isinstance(container, dict) else f"{key}="


def _has_own_repr(x: Any) -> bool:
    return type(x).__repr__.__qualname__ != "Module.__repr__"


def outline(model: Any) -> str:
    """The model's layers, with their options, shapes and ties."""
    return _Outline(model, counts=False).show(model)


def summary(model: Any) -> str:
    """The outline with the size of each layer, and a line of totals in which a tie counts once."""
    walk, cells = _Outline(model, counts=True), _parameters(model)
    text = repr(model) if _has_own_repr(model) else walk.show(model)
    if not walk.devices:
        return text
    totals = [_counted(cells)]
    if not all(cell._is_trained() for cell in cells):
        totals.append(f"{_size([cell for cell in cells if cell._is_trained()]):,} of them trained")
    totals.append(f"on {' and '.join(walk.devices)}")
    if not model.training:
        totals.append("in evaluation mode")
    return f"{text}\n{', '.join(totals)}"
