"""Decides whether a loader's data is a sequence of samples or a tree of columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xpgrad.core.array import place_of
from xpgrad.core.errors import located
from xpgrad.core.tree.nodes import node_kind
from xpgrad.core.tree.structure import Flat, dotted
from xpgrad.training.data.sources import Collate, Columns, Samples, is_table

#: A list of more arrays than this is not the parts of a batch.
_MOST_FIELDS = 32
#: From this many rows on, a list of two or three similar arrays is `[x, y]`, not samples.
_FEWEST_ROWS = {2: 8, 3: 64}
_STACK = "If each is a sample, join them with np.stack."


def source_of(data: Any, collate: Collate | None) -> tuple[Columns | Samples, list[Any]]:
    """The source for `data`, and the arrays of which it is made, if it is a tree of them."""
    if is_table(data):
        rows = np.asarray(data)
        # Such as the texts in a Series, or rows for a collate_fn to take apart.
        is_plain = rows.dtype == object and (rows.ndim == 1 or collate is not None)
        data = rows.tolist() if is_plain else data
    if _is_dataset(data, collate is not None):
        return Samples(data, collate), []
    if isinstance(data, Mapping) and not node_kind(type(data)):
        data = dict(data)
    flat = Flat(data, stop=is_table)
    _refuse_rows(flat)
    flat = Flat(flat.rebuild([_rows_of(x) if is_table(x) else x for x in flat.leaves]))
    columns = Columns(flat)
    return columns if collate is None else Samples(columns, collate), flat.leaves


def _rows_of(table: Any) -> Any:
    rows = np.asarray(table)
    if rows.dtype.kind in "OSUMm":
        problem = (
            f"The {type(table).__name__} is no array of numbers: it has the dtype {rows.dtype}"
        )
        repair = "Convert it, as with .to_numpy(float), or give a dict of its numeric columns."
        raise TypeError(located(problem, repair))
    return rows


def _is_dataset(data: Any, has_collate: bool) -> bool:
    """Whether `data` is a sequence of samples, and not a tree of arrays."""
    if isinstance(data, list):
        if has_collate or not _are_arrays(data) or _are_rows(data):
            return True
        _refuse_ambiguous(data)
        return False
    if isinstance(data, (tuple, Mapping, str, bytes)) or is_table(data):
        return False
    return place_of(data) is None and hasattr(data, "__len__") and hasattr(data, "__getitem__")


def _are_arrays(items: Sequence[Any]) -> bool:
    return bool(items) and all(getattr(x, "shape", ()) for x in items)


def _are_rows(arrays: Sequence[Any]) -> bool:
    """Whether there are too many arrays to be the fields of a batch. A tuple may have more."""
    is_list, shapes = isinstance(arrays, list), {tuple(x.shape) for x in arrays}
    if is_list and len(arrays) > _MOST_FIELDS:
        return True
    return len(shapes) == 1 and len(arrays) > max(arrays[0].shape[0], 3 if is_list else 8)


def _refuse_ambiguous(arrays: list[Any]) -> None:
    """Raises if a short list could as well hold samples as the parts of a batch."""
    shape = tuple(arrays[0].shape)
    are_alike = len({(tuple(x.shape), str(getattr(x, "dtype", ""))) for x in arrays}) == 1
    if are_alike and shape[0] < _FEWEST_ROWS.get(len(arrays), np.inf):
        problem = (
            f"Each array in the list could be a sample of the shape {shape}, "
            f"or a part of {shape[0]} samples"
        )
        raise ValueError(located(problem, f"{_STACK} If each is a part, give a tuple."))


def _refuse_rows(flat: Flat) -> None:
    for node, _, path, _ in flat.containers:
        if type(node) in (list, tuple) and _are_arrays(node) and _are_rows(node):
            place = f" at {dotted(path)!r}" if path else ""
            problem = (
                f"The {len(node)} arrays in the {type(node).__name__}{place} would be read as "
                f"parts of {node[0].shape[0]} samples"
            )
            raise ValueError(located(problem, f"{_STACK} If each is a part, give a dict."))
