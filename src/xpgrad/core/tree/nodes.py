"""The kinds of container that trees are made of, and how each is taken apart and rebuilt."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from xpgrad.core.tree.objects import TreeObject

Keys: TypeAlias = tuple[Hashable, ...]


class NodeKind(NamedTuple):
    #: From a container to its keys, its children, and whatever else rebuilding it takes.
    split: Callable[[Any], tuple[Keys, Sequence[Any], Any]]
    #: From the type and those three to a new container.
    join: Callable[[Any, Keys, Sequence[Any], Any], Any]


def _positions(children: Sequence[Any]) -> Keys:
    return tuple(range(len(children)))


def _split_attributes(node: Any) -> tuple[Keys, Sequence[Any], None]:
    attributes = dict(getattr(node, "__dict__", ()))
    if dataclasses.is_dataclass(type(node)):  # Its fields may be in slots.
        names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
        attributes = {name: getattr(node, name) for name in names} | attributes
    return tuple(attributes), list(attributes.values()), None


def _join_attributes(cls: Any, keys: Keys, children: Sequence[Any], extra: None) -> Any:
    # `__init__` is passed over: it may check or derive things that do not hold of a gradient.
    node = cls.__new__(cls)
    for key, child in zip(keys, children):
        object.__setattr__(node, str(key), child)
    return node


_SEQUENCE = NodeKind(
    lambda node: (_positions(node), node, None), lambda cls, keys, children, extra: cls(children)
)
_NAMEDTUPLE = NodeKind(
    lambda node: (node._fields, node, None), lambda cls, keys, children, extra: cls._make(children)
)
_MAPPING = NodeKind(
    lambda node: (tuple(node), list(node.values()), None),
    lambda cls, keys, children, extra: cls(zip(keys, children)),
)
_DEFAULTDICT = NodeKind(
    lambda node: (tuple(node), list(node.values()), node.default_factory),
    lambda cls, keys, children, factory: cls(factory, zip(keys, children)),
)
_ATTRIBUTES = NodeKind(_split_attributes, _join_attributes)

_kinds: dict[type, NodeKind | None] = {
    tuple: _SEQUENCE,
    list: _SEQUENCE,
    dict: _MAPPING,
    OrderedDict: _MAPPING,
    defaultdict: _DEFAULTDICT,
}


def node_kind(cls: type) -> NodeKind | None:
    """How instances of `cls` are taken apart, or None if they are not containers."""
    if cls not in _kinds:
        if issubclass(cls, TreeObject) or dataclasses.is_dataclass(cls):
            _kinds[cls] = _ATTRIBUTES
        else:
            is_named = issubclass(cls, tuple) and hasattr(cls, "_fields")
            _kinds[cls] = _NAMEDTUPLE if is_named else None
    return _kinds[cls]


def register(
    cls: type,
    flatten: Callable[[Any], tuple[Iterable[Any], Any]],
    unflatten: Callable[[Any, Sequence[Any]], Any],
) -> None:
    """Makes `cls` a container in trees.

    `flatten(node)` gives `(children, extra)`, and `unflatten(extra, children)` undoes it.
    `extra` is structure: `jit` traces again when it changes.
    """
    if not (isinstance(cls, type) and callable(flatten) and callable(unflatten)):
        raise TypeError("register takes a class and two functions, flatten and unflatten")

    def split(node: Any) -> tuple[Keys, Sequence[Any], Any]:
        children, extra = flatten(node)
        children = list(children)
        return _positions(children), children, extra

    _kinds[cls] = NodeKind(split, lambda cls, keys, children, extra: unflatten(extra, children))
