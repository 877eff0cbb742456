"""Where a loader's samples come from, and how they are joined into a batch on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from xpgrad.core.array import place_of
from xpgrad.core.backend import Native
from xpgrad.core.box import Box
from xpgrad.core.errors import located
from xpgrad.core.tree.nodes import node_kind
from xpgrad.core.tree.structure import DEEPEST, NUMBERS, Flat, Path, dotted

Collate: TypeAlias = Callable[[list[Any]], Any]


def on_host(x: Any) -> Native:
    """An array or a number as a new NumPy array."""
    if isinstance(x, Box):
        return x._export("A loader")
    if (device := place_of(x)) is None:
        return np.array(x)
    device.backend.describe(x)  # It refuses masks, and dtypes that xpgrad lacks.
    return device.backend.download(x)


class _Source:
    """Called with the number of a sample, it gives that sample.

    It never changes, so the copies of a loader share it. It is callable and has no `__dict__`, so
    neither the tree walk nor `jit` looks inside.
    """

    __slots__ = ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class Columns(_Source):
    """A tree of arrays with one row for each sample. An array of indices gives a batch."""

    __slots__ = ("_tree", "arrays")

    def __init__(self, flat: Flat) -> None:
        _require_one_length(flat)
        # A copy would read the whole of a mapped file into memory.
        self.arrays = [x if isinstance(x, np.memmap) else on_host(x) for x in flat.leaves]
        self._tree = flat.rebuild(self.arrays)

    @property
    def paths(self) -> list[Path]:
        return Flat(self._tree).paths

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __call__(self, number: Any) -> Any:
        # Indexing reads only those rows, where `take` would first copy a strided array whole.
        return Flat(self._tree).rebuild([np.asarray(x)[number, ...] for x in self.arrays])

    def __getitem__(self, number: int) -> Any:
        return self(np.array(number))


class Samples(_Source):
    """An object with `__len__` and `__getitem__`, read one sample at a time."""

    __slots__ = ("_collate", "dataset")

    def __init__(self, dataset: Any, collate: Collate | None) -> None:
        self.dataset, self._collate = dataset, collate

    def __len__(self) -> int:
        return len(self.dataset)

    def __call__(self, number: Any) -> Any:
        try:
            return self.dataset[number]
        except Exception as error:
            error.add_note(f"While the loader read sample {number}.")
            raise

    def batch(self, samples: list[Any]) -> Any:
        if self._collate is None:
            return default_collate(samples)
        batch = Flat(self._collate(samples))
        batch.refuse_hidden("A loader")
        return batch.rebuild([x if isinstance(x, NUMBERS) else on_host(x) for x in batch.leaves])


def without_rows(batch: Any) -> Any:
    """An empty batch, made from a batch of one sample by dropping its rows and strings."""

    def is_rows(x: Any) -> bool:
        if type(x) is list:
            return len(x) == 1 and not Flat(x).leaves
        return isinstance(x, np.ndarray) and x.ndim > 0

    flat = Flat(batch, stop=is_rows)
    return flat.rebuild([x[:0] if is_rows(x) else x for x in flat.leaves])


def _require_one_length(flat: Flat) -> None:
    loose = [x for _, x in flat.loose if x is not None]
    if loose or not flat.leaves or any(place_of(x) is None or not x.shape for x in flat.leaves):
        problem = (
            "A loader takes an array of samples, a tree of such arrays, "
            "or an object with __len__ and __getitem__"
        )
        raise TypeError(located(problem, "Inside a tree, convert lists with np.asarray."))
    lengths = [int(leaf.shape[0]) for leaf in flat.leaves]
    if len(set(lengths)) > 1:
        first = dict(zip(reversed(lengths), reversed(flat.paths)))
        listed = ", ".join(f"{n} in {dotted(first[n])!r}" for n in [*dict.fromkeys(lengths)][:8])
        repair = "If each array is one sample, put them in a list and pass a collate_fn."
        raise ValueError(located(f"The arrays differ in their number of samples: {listed}", repair))


def as_array(x: Any, axes_left: int = 64) -> Native | None:
    """A list of numbers, or of equally long lists or tuples of them, as an array. Else None."""
    if not isinstance(x, (list, tuple)) or not axes_left:
        return None
    if all(isinstance(item, NUMBERS) for item in x):
        return np.array(x)
    # Where NumPy's `list(x)` has scalars, other libraries' has arrays without axes.
    if all(isinstance(item, NUMBERS) or (place_of(item) and not item.shape) for item in x):
        return np.stack([on_host(item) for item in x])
    rows = []
    for item in x:
        if (row := as_array(item, axes_left - 1)) is None:
            return None
        rows.append(row)
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else None


def is_table(x: Any) -> bool:
    """Whether `x` is a data frame or a Series, for which `x[n]` is not the `n`th row."""
    cls = type(x)
    return hasattr(cls, "__array__") and (hasattr(cls, "iloc") or hasattr(cls, "columns"))


def _as_one_value(x: Any) -> Any:
    """A list or a table of numbers as an array, and anything else as it is."""
    if type(x) is list and (array := as_array(x)) is not None:
        return array
    if is_table(x) and (rows := np.asarray(x)).dtype.kind in "biufc":
        return rows
    return x


def _is_text(x: Any) -> bool:
    return type(x) is list and all(isinstance(item, (str, bytes)) for item in x)


def default_collate(samples: Sequence[Any], path: Path = ()) -> Any:
    """One tree like each of `samples`, with arrays and numbers stacked, and all else in lists."""
    # A list of strings is one value. Stacked item by item, its batch would come out transposed.
    if all(map(_is_text, samples)) and any(samples):
        return list(map(list, samples))
    if not set(map(type, samples)) <= {np.ndarray, tuple, dict, int, float}:  # Only for speed.
        samples = list(map(_as_one_value, samples))
    first, kind = samples[0], node_kind(type(samples[0]))
    if len(path) > DEEPEST:
        raise ValueError(located(f"A sample contains itself, or is over {DEEPEST} levels deep"))
    if all(isinstance(x, NUMBERS) for x in samples):
        return np.array(samples)
    if all(isinstance(x, NUMBERS) or place_of(x) is not None for x in samples):
        rows = [x if type(x) is np.ndarray else on_host(x) for x in samples]
        _require_alike("the shape", [row.shape for row in rows], path)
        return np.stack(rows)
    _require_alike("the type", [type(x).__name__ for x in samples], path)
    if kind is None:
        return None if first is None else list(samples)
    keys, _, extra = kind.split(first)
    parts = [dict(zip(*kind.split(x)[:2])) for x in samples]
    _require_alike("the items", [set(part) for part in parts], path)
    children = [default_collate([part[key] for part in parts], (*path, key)) for key in keys]
    return kind.join(type(first), keys, children, extra)


def _require_alike(what: str, traits: Sequence[object], path: Path) -> None:
    for trait in traits:
        if trait != traits[0]:
            place = f" at {dotted(path)!r}" if path else ""
            problem = f"One sample has {what} {traits[0]}{place}, and another {what} {trait}"
            raise ValueError(located(problem, "Pass a collate_fn that pads or joins them."))
