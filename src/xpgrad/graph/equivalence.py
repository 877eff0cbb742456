"""Whether two traces of a function compute the same, constants included."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from xpgrad.core.devices import NOWHERE
from xpgrad.core.values import Concrete, Params, Value
from xpgrad.graph.graph import Graph, Node
from xpgrad.graph.rewrite import types_of
from xpgrad.reads.buffers import contents
from xpgrad.reads.read import is_atom, same_atom


def _is_like(first: Value, second: Value) -> bool:
    return types_of([first]) == types_of([second])


def _same_numbers(first: Concrete, second: Concrete) -> bool:
    if first is second or not _is_like(first, second):
        return first is second
    arrays = [np.asarray(x.data) if x.device is NOWHERE else x.data for x in (first, second)]
    return bool(contents(arrays[0], None) == contents(arrays[1], None))


def _params(node: Node) -> Params:
    """All but the source line, which is only for messages and may differ between calls."""
    return {name: x for name, x in node.params.items() if name != "line"}


class Equivalence:
    """Compares graphs, and any tuples, lists and dicts that hold them."""

    def __init__(self, inputs: Iterable[tuple[Node, Node]] = ()) -> None:
        #: The nodes that are known to be the same, or are being compared.
        self._pairs = set(inputs)
        #: False once it has assumed that two objects that it cannot compare are equal.
        self.is_certain = True
        #: The user's line nearest to the difference.
        self.line = ""

    def same(self, first: Any, second: Any) -> bool:
        cls = type(first)
        if first is second or cls is not type(second):
            return first is second
        if isinstance(first, Node):
            return self._same_nodes(first, second)
        if isinstance(first, Concrete):
            return _same_numbers(first, second)
        if is_atom(first):
            return same_atom(first, second)
        if cls is Graph:
            self._pairs.update(zip(first.inputs, second.inputs))
        if isinstance(first, (set, frozenset, bytearray, slice)):
            return bool(first == second)
        if isinstance(first, dict):
            return self.same(list(first.items()), list(second.items()))
        if isinstance(first, (tuple, list)):
            return len(first) == len(second) and all(map(self.same, first, second))
        if dataclasses.is_dataclass(cls):
            names = [field.name for field in dataclasses.fields(cls) if field.compare]
            return all(self.same(getattr(first, x, None), getattr(second, x, None)) for x in names)
        self.is_certain = False
        return True

    def _same_nodes(self, first: Node, second: Node) -> bool:
        pending = [(first, second, self.line)]
        while pending:
            first, second, self.line = pending.pop()
            if first is second or (first, second) in self._pairs:
                continue
            self._pairs.add((first, second))
            line = self.line = first.line or self.line
            if first.op is not second.op or len(first.args) != len(second.args):
                return False
            if first.op is None:
                if not (first.known and second.known and _same_numbers(first.known, second.known)):
                    return False
            elif not (_is_like(first, second) and self.same(*map(_params, (first, second)))):
                return False
            pending += [(a, b, line) for a, b in zip(first.args, second.args)]
        return True
