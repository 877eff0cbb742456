"""The dataflow graph of a code object."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from xpgrad.reads.read import is_atom

Kind: TypeAlias = Literal[
    "opaque",  # Nothing is known of it.
    "constant",
    "argument",  # Its value when the frame starts.
    "free",  # A variable that the function closes over.
    "global",
    "import",
    "attribute",
    "item",
    "unpack",  # One of the items in `a, b = x`.
    "contains",
    "identical",
    "operator",  # It gives a result, and has no other effect.
    "augment",  # An operator such as `+=`.
    "build",  # A new tuple, list, set or dict round its operands.
    "merge",  # Any one of its operands, after a branch.
    "call",  # The callee, then the arguments.
    "store",  # The place, spelled as a read of it, then the value.
    "capture",  # An inner function will see the operand.
    "branch",  # Its value is whether it jumps.
    "return",
    "raise",
    "use",  # Anything else, such as a loop.
]


@dataclass(frozen=True, eq=False, slots=True)
class Path:
    """How control can come to a place: by any of `parents`, and then `branch` if it `jumps`."""

    parents: tuple[Path, ...] = ()
    branch: Step | None = None
    jumps: bool = False


#: To the start of the code, or of an exception handler.
ALWAYS = Path()


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    """One node of the graph. It comes after its operands."""

    kind: Kind
    #: The name, the constant, the index or the operator's symbol.
    detail: Any = None
    operands: tuple[Step, ...] = ()
    offset: int = 0
    line: int = 0
    in_loop: bool = False
    #: The branches that decide whether it has its effect, or what it merges.
    controls: tuple[Step, ...] = ()
    path: Path = ALWAYS


class Dataflow(NamedTuple):
    steps: list[Step]
    #: Each comes after its parents.
    paths: list[Path]
    #: Names of attributes that it may read with no instruction for each, as a class pattern does.
    spelled: frozenset[str]
    #: The arguments and free variables whose numbers or text may choose an item or an attribute.
    selectors: frozenset[str]
    #: The names of `*args` and `**kwargs`.
    starred: frozenset[str]
    #: The steps that are no operand of another.
    unused: frozenset[Step]

    def keeps(self, name: str, value: Any) -> bool:
        """Whether to specialise on an argument's value. Each such value is analysed anew."""
        return is_atom(value) and (value is None or type(value) is bool or name in self.selectors)
