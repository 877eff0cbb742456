"""Writes docs/reference.md from the public names, their signatures and their docstrings."""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from xpgrad import nn

PAGE = Path(__file__).with_name("reference.md")

INTRODUCTION = """\
<!-- Written by docs/make_reference.py. Edit the docstrings, and run that. -->
# API reference

Every public name, with the first paragraph of its docstring. `help(name)` has the rest, and the
types. [Compatibility](compatibility.md) says what later releases keep.
"""

#: Users get or imitate these classes, and do not make them.
_NEVER_CALLED = ("Array", "Report", "Rule")


class Entry(NamedTuple):
    name: str
    signature: str
    summary: str
    members: tuple[Entry, ...] = ()


class _Default:
    """A default value, shown in the same way by every version of Python and NumPy."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __repr__(self) -> str:
        if isinstance(self._value, np.dtype):
            return self._value.name
        text = getattr(self._value, "__name__", None) or repr(self._value)
        return "..." if text.startswith("<") else text.replace("'", '"')


def modules(name: str = "xpgrad") -> Iterator[ModuleType]:
    """A module, and then those that it exports."""
    module = importlib.import_module(name)
    yield module
    for export in module.__all__:
        if inspect.ismodule(inner := getattr(module, export)):
            yield from modules(inner.__name__)


def _signature(f: Any, bound: bool) -> str:
    is_error = inspect.isclass(f) and issubclass(f, BaseException)
    if is_error or not callable(f) or f.__name__ in _NEVER_CALLED:
        return ""
    if inspect.isclass(f) and issubclass(f, nn.Module) and f.__init__ is object.__init__:
        return "()"
    plain = [
        p.replace(
            annotation=p.empty, default=p.empty if p.default is p.empty else _Default(p.default)
        )
        for p in inspect.signature(f).parameters.values()
    ]
    return str(inspect.Signature(plain[bound:]))


def _entry(name: str, thing: Any, bound: bool = False) -> Entry:
    # inspect.getdoc would let a class borrow the docstring of its base.
    first, *_ = inspect.cleandoc(thing.__doc__ or "").split("\n\n")
    members = tuple(_members(thing)) if inspect.isclass(thing) else ()
    return Entry(name, _signature(thing, bound), " ".join(first.split()), members)


def _members(cls: type) -> Iterator[Entry]:
    """Its own methods and properties. The manual lists those of an array."""
    if cls.__name__ == "Array":
        return
    for name, member in vars(cls).items():
        is_method = inspect.isfunction(member)
        if name.startswith("_") or (name == "forward" and not member.__doc__):
            continue
        if is_method or isinstance(member, property | classmethod | staticmethod):
            yield _entry(name, getattr(cls, name), bound=is_method)


def entries(module: ModuleType) -> list[Entry]:
    """Its functions and classes, in the order of the alphabet."""
    names = sorted(module.__all__, key=lambda name: (name.lower(), name))
    return [_entry(name, thing) for name in names if callable(thing := getattr(module, name))]


def _families(found: list[Entry]) -> list[list[Entry]]:
    """Names share a line if they differ only in their dimensions, or only in themselves."""
    families: dict[tuple[object, ...], list[Entry]] = {}
    for entry in found:
        stem, has_dimensions = re.subn(r"[123]d$", "", entry.name)
        kind = stem if has_dimensions else entry.summary.replace(f"`{entry.name}`", "")
        families.setdefault((kind, entry.signature, entry.members), []).append(entry)
    return list(families.values())


def _lines(family: list[Entry], indent: str = "") -> Iterator[str]:
    shown = next((entry for entry in family if entry.name.endswith("2d")), family[0])
    others = ", ".join(f"`{entry.name}`" for entry in family if entry is not shown)
    likewise = f" Likewise {others}." if others else ""
    yield f"{indent}- `{shown.name}{shown.signature}`: {shown.summary}{likewise}"
    for member in shown.members:
        yield from _lines([member._replace(name=f".{member.name}")], indent + "  ")


def _title(module: ModuleType) -> str:
    return module.__name__.replace("xpgrad", "xg", 1)


def _section(module: ModuleType) -> Iterator[str]:
    yield f"\n## {_title(module)}\n"
    things = {name: getattr(module, name) for name in module.__all__}
    constants = [n for n, x in things.items() if not callable(x) and not inspect.ismodule(x)]
    constants.sort(key=lambda name: re.sub(r"\d+", lambda bits: bits[0].zfill(3), name))
    if constants:
        yield f"Constants: {', '.join(f'`{name}`' for name in constants)}.\n"
    for family in _families(entries(module)):
        yield from _lines(family)


def reference() -> str:
    titles = map(_title, modules())
    contents = " · ".join(f"[{title}](#{title.replace('.', '')})" for title in titles)
    sections = (line for module in modules() for line in _section(module))
    return "\n".join([INTRODUCTION, contents, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
