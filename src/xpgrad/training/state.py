"""The numbers in a model, an optimiser or a loader, by name."""

from __future__ import annotations

from collections import Counter, UserList, deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from xpgrad import xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array, value_of
from xpgrad.core.boundary import Call, rewrapped
from xpgrad.core.box import Box
from xpgrad.core.devices import NOWHERE
from xpgrad.core.dtypes import DType
from xpgrad.core.errors import LoadError, located
from xpgrad.core.transactions.sharing import serialised
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.completeness import copyable, whole
from xpgrad.core.tree.constants import Constants, differences
from xpgrad.core.tree.contents import is_random_generator
from xpgrad.core.tree.hidden import hides_numbers
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.structure import MAKE_A_TREE, NUMBERS, Flat, described, dotted
from xpgrad.core.values import Value, from_host
from xpgrad.leaf_writers import as_leaf, leaf_writers
from xpgrad.ops.movement import cast, transfer
from xpgrad.transforms.arguments import exact_value
from xpgrad.tree import are_equal

#: Containers that a run may log its figures in. Any other mapping may be a configuration.
_LOGS = (deque, set, list, UserList, Counter)


def _refuse_unsaved(flat: Flat) -> None:
    """Raises for state outside every module that has no arrays, and that a file cannot hold."""
    for path, x in flat.loose:
        is_random = is_random_generator(type(x)) or hasattr(type(x), "manual_seed")  # PyTorch's.
        if is_random or isinstance(x, Iterator):
            repair = (
                "Use an xg.random.key or an xg.DataLoader, or make it anew from numbers that are "
                "saved, as in np.random.default_rng([seed, epoch])."
            )
            raise TypeError(located(f"The state of {described(x, path)} cannot be saved", repair))
        if isinstance(x, _LOGS) and hides_numbers(x):
            problem = f"The numbers in {described(x, path)} cannot be saved"
            raise TypeError(located(problem, MAKE_A_TREE))
    for path, x in zip(flat.paths, flat.leaves):
        if isinstance(x, int) and not -(2**63) <= x < 2**64:
            problem = f"{dotted(path)!r} cannot be saved: it is an integer of more than 64 bits"
            raise ValueError(located(problem, "Split it with divmod(n, 2**64)."))


def saved_names(flat: Flat) -> dict[str, int]:
    """The position of the leaf that is saved under each name."""
    _refuse_unsaved(flat)
    unsaved = {
        (*container.path, name)
        for container in flat.containers
        if isinstance(container.node, TreeObject)
        for name in container.node._unsaved
    }
    names: dict[str, int] = {}
    for path, position in flat.positions.items():
        if any(flat.paths[position][: len(prefix)] == prefix for prefix in unsaved):
            continue
        if names.setdefault(dotted(path), position) != position:
            problem = f"Two different leaves have the name {dotted(path)!r}"
            raise ValueError(located(problem, "Rename one of the keys."))
    return names


def state_dict(tree: Any) -> dict[str, Any]:
    """A snapshot of the leaves of `tree`, as in {"0.weight": array}, under every path."""
    with Call((tree,)) as call:
        flat = whole(tree, "state_dict")
        arrays = {name: Array(exact_value(flat.leaves[i])) for name, i in saved_names(flat).items()}
        return dict(call.result(arrays))


def _fitted(given: Any, leaf: Any) -> Value:
    """`given` in the dtype and on the device of `leaf`."""
    value, wanted = value_of(given) or xp.asarray(given)._read(), exact_value(leaf)
    # A Python int has no width of its own.
    dtype = value.dtype if type(leaf) is int and value.dtype.kind in "iu" else wanted.dtype
    if value.shape != wanted.shape:
        raise ValueError(f"has the shape {value.shape}, not {wanted.shape}")
    # A Python number has no dtype to go by, so only its value counts.
    is_weak = isinstance(leaf, NUMBERS) or isinstance(given, (int, list, tuple))
    if _changes_meaning(value.dtype, dtype, is_weak):
        raise ValueError(f"has the dtype {value.dtype}, not {dtype}")
    exact, value = value, cast(value, dtype)
    if value is not exact and _is_lossy(exact, value):
        raise ValueError(f"has values that do not fit {dtype}")
    if wanted.device is NOWHERE:
        return from_host(value.host("Loading"), dtype)
    return transfer(value, wanted.device)


def _changes_meaning(source: DType, target: DType, is_weak: bool) -> bool:
    """Integers where floats are wanted are most likely quantised weights, which have a scale."""
    if dtypes.outranks(source, target):
        return dtypes.is_inexact(source) or not is_weak
    return dtypes.outranks(target, source) and not (dtypes.is_inexact(source) or is_weak)


def _is_lossy(exact: Value, converted: Value) -> bool:
    """Whether a cast did more than round."""
    before, after = Array(exact), Array(converted)
    if dtypes.is_inexact(converted.dtype):
        narrows = converted.dtype.itemsize <= exact.dtype.itemsize
        return narrows and bool(xp.any(xp.isfinite(before) & ~xp.isfinite(after)))
    changed = xp.astype(after, exact.dtype) != before
    if "b" not in (exact.dtype.kind, converted.dtype.kind):
        changed |= (before < 0) != (after < 0)
    return bool(xp.any(changed))


def _with_defaults(flat: Flat, d: Mapping[str, Any]) -> dict[str, Any]:
    """`d`, plus the default values of each object that it has any cell for."""
    defaults: dict[str, Any] = {}
    for node, branch, path, _ in flat.containers:
        given = (dotted((*path, key)) in d for key in branch.keys)
        if isinstance(node, TreeObject) and node._defaults and any(given):
            defaults |= {dotted((*path, name)): x for name, x in node._defaults.items()}
    return defaults | dict(d)


def _match(
    flat: Flat, d: Mapping[str, Any], strict: bool, fixed: Mapping[int, str], subject: str
) -> tuple[dict[int, Value], list[str], list[str]]:
    """What `d` has for each leaf, by its position, and the missing and the unexpected names.

    `fixed` says why some leaves have to stay as they are.
    """
    names, d = saved_names(flat), _with_defaults(flat, d)
    found: dict[int, tuple[str, Value]] = {}
    problems = []
    for name in filter(d.__contains__, names):
        position = names[name]
        try:
            value = _fitted(d[name], flat.leaves[position])
        except (TypeError, ValueError, OverflowError) as error:
            problems.append(f"{name!r} {error}")
            continue
        first, known = found.setdefault(position, (name, value))
        if position in fixed and not are_equal(value, exact_value(flat.leaves[position])):
            problems.append(f"{name!r} {fixed[position]}")
        elif known is not value and not are_equal(known, value):
            problems.append(f"{name!r} differs from {first!r}, which it is tied to")
    matched = {names[name] for name in names if name in d}
    missing = [name for name, position in names.items() if position not in matched]
    unexpected = [name for name in d if name not in names]
    if strict or not matched:
        problems += [f"{name!r} is missing" for name in missing]
        problems += [f"{name!r} is unexpected" for name in unexpected]
    if problems:
        listed = "\n".join(f"  {problem}" for problem in problems)
        raise LoadError(located(f"{subject} does not fit the tree", listed))
    return {position: value for position, (_, value) in found.items()}, missing, unexpected


def _require_one_value_each(flat: Flat, values: Mapping[int, Value]) -> None:
    """Raises if an array that is in the tree twice would have to take two values in place."""
    firsts: dict[int, int] = {}
    for position, value in values.items():
        leaf = flat.leaves[position]
        first = position if isinstance(leaf, NUMBERS) else firsts.setdefault(id(leaf), position)
        if first != position and not are_equal(values[first], value):
            names = " and ".join(repr(dotted(flat.paths[n])) for n in (first, position))
            problem = f"{names} differ in the state, but are one array in the tree"
            raise LoadError(located(problem, "Give each an array of its own."))


def _notify_loaded(flat: Flat, filled: Mapping[int, Value]) -> None:
    """Calls `_after_load` on each object that has had a leaf filled."""
    reached = {flat.paths[i][:n] for i in filled for n in range(len(flat.paths[i]))}
    for node, _, path, _ in flat.containers:
        if isinstance(node, TreeObject) and path in reached:
            node._after_load()


@serialised
def load_state_dict(
    tree: Any, d: Mapping[str, Any], strict: bool = True
) -> tuple[list[str], list[str]]:
    """Fills `tree` in place from `d`, moving and casting, and returns (missing, unexpected) names.

    One path is enough for a tied cell. If anything does not fit, or if `strict` and a name is
    missing or unexpected, it raises `LoadError` and changes nothing.
    """
    if not isinstance(d, Mapping):
        raise TypeError(
            located(f"load_state_dict takes the tree, then a dict, not {type(d).__name__}")
        )
    # On an error, the call undoes the writes to cells, and `undo` all the others.
    with Call((tree,)), ExitStack() as undo:
        flat = whole(tree, "load_state_dict")
        writers, fixed = leaf_writers(flat)
        values, missing, unexpected = _match(flat, d, strict, fixed, "The state")
        _require_one_value_each(flat, values)
        for position, write in writers.items():
            if (value := values.get(position)) is None:
                continue
            leaf = flat.leaves[position]
            before = None if isinstance(leaf, Cell) else exact_value(leaf)
            write(value)
            if before is not None:
                undo.callback(write, before)
        _notify_loaded(flat, values)
        undo.pop_all()
        return missing, unexpected


def filled_copy(tree: Any, d: Mapping[str, Any], saved: Constants, subject: str) -> Any:
    """A copy of `tree` with the values of `d`, which errors call `subject`.

    The constants of `tree` have to be those that were `saved`.
    """
    with Call((tree,)):
        flat = copyable(tree, "load")
        values, _, _ = _match(flat, d, True, {}, subject)
        if changed := list(differences(saved, flat)):
            problem = f"{subject} was saved with other constants, which it cannot restore"
            repair = (
                "To save them, keep them in a dict, a dataclass or an nn.State. To go on with "
                "the new ones: xg.load_state_dict(tree, xg.load(path))"
            )
            raise LoadError(located(problem, "".join(f"  {x}\n" for x in changed) + repair))
        leaves = []
        for position, leaf in enumerate(flat.leaves):
            value = values.get(position) or exact_value(leaf)
            leaves.append(rewrapped(leaf, value) if isinstance(leaf, Box) else as_leaf(leaf, value))
        copy = flat.rebuild(leaves)
        _notify_loaded(Flat(copy), values)
        return copy
