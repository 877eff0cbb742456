"""The Python state that a function reads, as it was before the function could change it."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.references import instance_dict, items
from xpgrad.reads import buffers, read
from xpgrad.reads.read import MISSING, Getter, GuardBy, Read, is_atom


class Snapshot:
    """Reads of objects from outside the function. Only the `live` ones can reach its result."""

    def __init__(self) -> None:
        #: Each read comes after the one that led to its holder.
        self.reads: dict[tuple[Getter, int, Any], Read] = {}
        self.live: set[Read] = set()
        #: The user's line that is being looked at.
        self.line = ""
        #: The ids of the objects that the function knows by identity.
        self.fixed: set[int] = set()
        #: The module that reports changes to each container, by the container's id.
        self.modules: dict[int, TreeObject] = {}
        #: The arrays of which a transpose is taken, by their ids.
        self.transposed: dict[int, Any] = {}
        #: The names of what cannot be guarded.
        self.unguarded: list[str] = []
        #: The functions and classes that have been found, for `Functions` to take.
        self.definitions: list[FunctionType | type] = []
        #: Each outside object with its name, by its id.
        self._objects: dict[int, tuple[Any, str]] = {}

    def knows(self, x: Any) -> bool:
        """Whether `x` has been found outside the function."""
        return id(x) in self._objects

    def name_of(self, x: Any) -> str:
        return self._objects.get(id(x), (x, type(x).__name__))[1]

    def add(self, x: Any, name: str) -> None:
        """Notes that `x` is from outside the function."""
        if is_atom(x) or id(x) in self._objects:
            return
        # A long chain of objects must not take quadratic memory.
        self._objects[id(x)] = x, name if len(name) < 100 else f"{name[:40]}...{name[-40:]}"
        if buffers.is_array(x):
            self.depend(self.summarize(buffers.layout, x))
        else:
            self.definitions.append(x if issubclass(type(x), (FunctionType, type)) else type(x))

    def add_root(self, x: Any, name: str) -> None:
        """As `add`, for an object that no read leads to, so that no other can take its place."""
        self.fixed.add(id(x))
        self.add(x, name)

    def record(self, get: Getter, holder: Any, key: Any = None, name: str = "") -> Read:
        """The first read of this place, which is made now if there has been none."""
        place = get, id(holder), key
        if place not in self.reads:
            value, name = get(holder, key, MISSING), name or self.name_of(holder)
            is_listing = get in (read.members, read.keys)
            comparison = GuardBy.LISTING if is_listing else GuardBy.OBJECT
            self.reads[place] = Read(get, holder, key, value, comparison, name, self.line)
            for label, item in items(holder) if get is read.members else ():
                if not is_atom(item):
                    self.add(item, f"{name}[{label!r}]" if is_atom(label) else f"{name}[...]")
            for x in self.reads[place].objects():
                self.add(x, name)
        return self.reads[place]

    def summarize(self, get: Getter, holder: Any, key: Any = None) -> Read:
        """As `record`, for what describes the holder."""
        place = get, id(holder), repr(key)  # A slice is not hashable.
        if place not in self.reads:
            value, name = buffers.detached(get(holder, key, MISSING), holder), self.name_of(holder)
            self.reads[place] = Read(get, holder, key, value, GuardBy.SUMMARY, name, self.line)
        return self.reads[place]

    def depend(self, found: Read) -> Any:
        """Marks a read as live, so that it is guarded, and gives its value."""
        self.live.add(found)
        return found.value

    def guard(self, get: Getter, holder: Any, key: Any = None, name: str = "") -> Any:
        """Records a live read, and gives its value."""
        return self.depend(self.record(get, holder, key, name))

    def contents(self, array: Any, index: Any = None) -> Read | None:
        """The read of an array's numbers, or of a part. None if they cannot be compared."""
        try:
            too_many = buffers.size_in_bytes(array, index) > buffers.MOST_BYTES
            return None if too_many else self.summarize(buffers.contents, array, index)
        except Exception:  # It may be sparse or closed, and the function may never come to it.
            return None

    def expose(self, array: Any) -> None:
        """Notes that the trace may depend on the numbers of an array, and not just on its shape."""
        if (found := self.contents(array)) is None:
            self.unguarded.append(self.name_of(array))
        else:
            self.depend(found)

    def class_member(self, cls: type, name: str) -> Read:
        return self.record(read.class_attribute, cls, name, f"{cls.__name__}.{name}")

    def attributes_of(self, module: TreeObject) -> dict[str, Any]:
        """The attributes of a module, which from now on reports changes to them."""
        attributes = instance_dict(module)
        assert attributes is not None
        object.__setattr__(module, "_watched", True)
        self.add(attributes, self.name_of(module))
        self.modules[id(attributes)] = module
        return attributes
