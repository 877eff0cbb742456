"""`cond` and `switch`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from xpgrad.core import dtypes
from xpgrad.core.array import Key, Scalar
from xpgrad.core.boundary import Call
from xpgrad.core.context import context, scoped
from xpgrad.core.devices import NOWHERE
from xpgrad.core.errors import located, mismatch
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.structure import Flat
from xpgrad.core.values import Value, Values
from xpgrad.ops.elementwise import select
from xpgrad.ops.indexing import Bounds, check
from xpgrad.ops.movement import cast
from xpgrad.transforms.arguments import as_result, describe, leaf_value, require_function
from xpgrad.transforms.control_flow.carry import Carry, is_weak, statics
from xpgrad.transforms.control_flow.conditions import as_integer, as_predicate
from xpgrad.transforms.control_flow.deferred_errors import is_deferred, raise_if
from xpgrad.transforms.control_flow.switch_primitive import switch_flat
from xpgrad.transforms.control_flow.tracing import UserBody, is_stream, split_stream, stage_checked
from xpgrad.transforms.higher_order import run
from xpgrad.transforms.staging import assign


class _Branch(UserBody):
    """One traced branch. It is a step that leaves its carry, the operands, as it is."""

    def __init__(self, name: str, label: str, f: Callable[..., Any], operands: Carry) -> None:
        self.name, self.label, self._f, self._operands = name, label, f, operands
        self._staged = stage_checked(self, operands.first(), [], count=2)
        #: The cells that it writes, by their identity.
        self.written = {cell._identity(): cell for cell in self._staged.cells}

    def __call__(self, carry: Values, slices: Values) -> tuple[Values, Values]:
        self._tree = self.observed(self._f, *self._operands.argument(carry))
        self.returned = Flat(self._tree)
        self.returned.refuse_hidden(self.name)
        self._level = context.level
        return carry, list(map(leaf_value, self.returned.leaves))

    def results(self, first: _Branch) -> list[_Result]:
        """What it returns, in the order of the leaves of the `first` branch."""
        leaves = first.returned.align(self._tree, f"the result of {self.label}")
        if any(x is None for x in leaves) or statics(first.returned) != statics(self.returned):
            problem = f"{first.label} and {self.label} return trees that differ in structure"
            raise TypeError(located(problem, "Return the same kinds and plain values from each."))
        positions = {id(leaf): n for n, leaf in enumerate(self.returned.leaves)}
        outputs = self._staged.body.outputs
        nodes = outputs[len(outputs) - len(self.returned.leaves) :]
        own = [positions[id(x)] for x in leaves]
        return [
            _Result(self.label, x, n, nodes[n], self._outside_cell(x)) for x, n in zip(leaves, own)
        ]

    def _outside_cell(self, leaf: Any) -> Cell | None:
        return leaf._identity() if isinstance(leaf, Cell) and leaf._level < self._level else None

    def run(self, cells: Mapping[Cell, Value]) -> tuple[dict[Cell, Value], Values]:
        """From the values of some cells to their new values, and those of the returned leaves."""
        body, operands, init, _ = self._staged
        start, end = len(init), len(init) + len(self.written)
        inputs = [*operands[:start], *map(cells.__getitem__, self.written), *operands[end:]]
        with scoped(hook=None):  # It saw these operations when they were traced.
            outs = run(body, inputs)
        return {**cells, **dict(zip(self.written, outs[start:end]))}, outs[end:]


class _Result(NamedTuple):
    """One leaf of what one branch returns."""

    label: str
    leaf: Any
    position: int
    like: Value
    #: Set if the leaf is a cell that the branch did not make.
    cell: Cell | None


def _contrast(what: str, first: str, second: str, in_first: object, in_second: object) -> str:
    return f"{what} is {in_first} in {first}, but {in_second} in {second}"


def _common(results: Sequence[_Result], what: str) -> _Result:
    """The one among the branches' results whose type they all take. Python numbers adapt."""
    strong = [x for x in results if not is_weak(x.leaf)]
    model = strong[0] if strong else max(results, key=lambda x: "biufc".index(x.like.dtype.kind))
    for other in results:
        a, b = model.like, other.like
        pair = partial(_contrast, what, model.label, other.label)
        if a.shape != b.shape:
            raise ValueError(located(pair(f"of shape {a.shape}", b.shape)))
        fits = is_weak(other.leaf) and not dtypes.outranks(b.dtype, a.dtype)
        if a.dtype is not b.dtype and not fits:
            raise TypeError(located(pair(a.dtype, b.dtype), "Cast one with xp.astype."))
        if isinstance(model.leaf, Key) != isinstance(other.leaf, Key):
            kinds = ("a key" if isinstance(x.leaf, Key) else "an array" for x in (model, other))
            raise TypeError(located(pair(*kinds)))
        if len({a.device, b.device} - {NOWHERE}) > 1:
            raise mismatch(pair(f"on {a.device}", f"on {b.device}"))
    return model


def _traced(
    name: str, index: Value, functions: Mapping[str, Callable[..., Any]], operands: Sequence[Any]
) -> tuple[Value, list[_Branch]]:
    """The branches that could be traced, and the index among those."""
    carry, branches, errors = Carry(operands, name), list[_Branch](), dict[int, Exception]()
    for number, (label, f) in enumerate(functions.items()):
        require_function(f, name)
        try:
            with scoped(is_conditional=True):
                branches.append(_Branch(name, label, f, carry))
        except Exception as error:
            if not is_deferred(error) or len(errors) + 1 == len(functions):
                raise
            raise_if(index.eq(number), errors.setdefault(number, error))
    for number in reversed(errors):
        index = select((index >= number) & (index > 0), index - 1, index)
    return index, branches


def _chosen(call: Call, index: Value, branches: Sequence[_Branch]) -> Any:
    """The result of the branch with this index. It also writes the cells that that one does."""
    flat = branches[0].returned
    results = [branch.results(branches[0]) for branch in branches]
    by_leaf = list(zip(*results))
    models = [
        _common(each, describe("The result", path)) for each, path in zip(by_leaf, flat.paths)
    ]

    written = {variable: cell for x in branches for variable, cell in x.written.items()}
    before, after = {variable: cell._read() for variable, cell in written.items()}, {}
    for stream in filter(is_stream, written):
        before[stream], after[stream] = split_stream(before[stream])

    def flat_branch(branch: _Branch, own: Sequence[_Result]) -> Values:
        cells, outs = branch.run(before)
        returned = (cast(outs[x.position], model.like.dtype) for x, model in zip(own, models))
        return [*cells.values(), *returned]

    outs = switch_flat(index, [partial(flat_branch, *each) for each in zip(branches, results)])
    assign(list(written.values()), [after.get(cell, x) for cell, x in zip(written, outs)])

    def wrapped(model: _Result, each: Sequence[_Result], value: Value) -> Any:
        if model.cell is not None and all(x.cell is model.cell for x in each):
            return model.leaf
        if not is_weak(model.leaf):
            return as_result(model.leaf, value)
        # Beside a native array only a Python number is weak.
        return Scalar(value) if call.as_arrays else value.host("Returning x").item()

    return call.result(flat.update(list(map(wrapped, models, by_leaf, outs[len(written) :]))))


def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands)` if `pred` is true, and else `false_fun(*operands)`.

    Both are traced, and must return the same tree of shapes and dtypes. The one that is not taken
    cannot raise, write a cell or reach a gradient, also under `vmap`.

    >>> float(xg.cond(xp.asarray(True), xp.sqrt, xp.negative, xp.asarray(4.0)))
    2.0
    """
    with Call((pred, *operands), owner=(true_fun, false_fun)) as call:
        index = cast(~as_predicate(pred, "pred"), dtypes.int64)
        functions = {"true_fun": true_fun, "false_fun": false_fun}
        return _chosen(call, *_traced("cond", index, functions, operands))


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`, traced as in `cond`.

    An index that is negative or too large raises `IndexError`.

    >>> float(xg.switch(xp.asarray(1), [xp.sin, xp.cos], xp.asarray(0.0)))
    1.0
    """
    if callable(branches) and not isinstance(branches, Iterable):
        raise TypeError(located("switch takes a sequence of functions, got one function"))
    functions = list(branches)
    if not functions:
        raise ValueError(located("switch needs at least one branch"))
    with Call((index, *operands), owner=functions) as call:
        problem = f"Index {{}} is out of range for a switch of {len(functions)} branches"
        valid = check(
            as_integer(index, "index"), Bounds(0, len(functions) - 1, IndexError, problem)
        )
        labelled = {f"branch {n}": f for n, f in enumerate(functions)}
        return _chosen(call, *_traced("switch", valid, labelled, operands))
