"""Tracing the user's equations and solvers to operators, with their closures as constants."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from xpgrad.core import dtypes
from xpgrad.core.array import Scalar
from xpgrad.core.boundary import Call
from xpgrad.core.errors import TraceError, located
from xpgrad.core.swallowed_errors import no_swallowing
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.structure import Flat
from xpgrad.core.values import Value, Values
from xpgrad.graph import Graph, Node
from xpgrad.ops.movement import cast
from xpgrad.transforms.arguments import (
    as_result,
    describe,
    fitted,
    is_floating,
    leaf_value,
    settled,
)
from xpgrad.transforms.control_flow.carry import is_weak
from xpgrad.transforms.control_flow.scan_primitive import StagedBody
from xpgrad.transforms.control_flow.tracing import UserBody, is_stream, stage_checked
from xpgrad.transforms.control_flow.transfers import with_transfers_hoisted
from xpgrad.transforms.custom.linearity import first_nonlinear
from xpgrad.transforms.custom.primitives import Custom
from xpgrad.transforms.higher_order import Function, run, run_again
from xpgrad.transforms.implicit.primitives import Operator
from xpgrad.transforms.staging import StagingTrace


class Unknowns:
    """The user's tree of unknowns as a vector. Every other tree has to be like it."""

    def __init__(self, tree: Any, name: str, argument: str) -> None:
        self.name, self._flat = name, Flat(tree)
        self._flat.refuse_hidden(name)
        if not self._flat.leaves:
            problem = f"{argument} must be an array or a tree of them, got {tree!r}"
            raise TypeError(located(problem))
        self.values = list(map(self._floating, self._flat.leaves))
        for x, path in zip(self.values, self._flat.paths):
            if not dtypes.is_inexact(x.dtype):
                problem = f"{describe(argument, path)} must be floating, got {x.dtype}"
                raise TypeError(located(problem, "Cast it with xp.astype."))

    @staticmethod
    def _floating(leaf: Any) -> Value:
        x = leaf_value(leaf)
        return settled(cast(x, dtypes.with_weak(x.dtype, dtypes.float64)) if is_weak(leaf) else x)

    def tree(self, vector: Values, keep_weak: bool = False) -> Any:
        def wrapped(leaf: Any, x: Value) -> Any:
            return Scalar(x) if keep_weak and is_weak(leaf) else as_result(leaf, x)

        return self._flat.rebuild(list(map(wrapped, self._flat.leaves, vector)))

    def vector(self, tree: Any, what: str, keep_weak: bool = False) -> Values:
        """The leaves of `tree`. With `keep_weak`, any floating dtype may stand for a number."""
        leaves, vector = self._flat.align(tree, what[0].lower() + what[1:]), []
        for leaf, own, x, path in zip(leaves, self._flat.leaves, self.values, self._flat.paths):
            if leaf is None:
                raise ValueError(located(f"{describe(what, path)} is None, not an array"))
            if keep_weak and is_weak(own) and is_floating(leaf):
                x = cast(x, leaf_value(leaf).dtype)
            vector.append(fitted(leaf, x, describe(what, path)))
        return vector

    def on_trees(self, f: Function, label: str) -> Callable[[Any], Any]:
        """`f` as a function for the user's solver to call."""

        def linear_map(tree: Any) -> Any:
            with Call((tree,)):
                return self.tree(f(self.vector(tree, f"The argument of {label}")))

        return linear_map


class Traced(NamedTuple):
    """A user's function. Its graph takes the arguments, and then what it has `captured`."""

    graph: Graph
    captured: Values
    #: The cells that it writes. Their new values are the last outputs.
    cells: list[Cell]

    def is_linear(self, count: int) -> bool:
        """Whether it can be seen to be linear in its first `count` inputs, and be transposed."""
        graph = Graph(self.graph.inputs, self.graph.outputs[:count])
        if any(x.name == "callback" or isinstance(x.op, Custom) for x in graph.walk()):
            return False
        return not first_nonlinear(graph, [n < count for n in range(len(graph.inputs))])


class Constants:
    """All that the functions of one call close over, each value once."""

    def __init__(self) -> None:
        self._positions: dict[Value, int] = {}

    @property
    def values(self) -> Values:
        return list(self._positions)

    def operator(self, traced: Traced, is_quiet: bool = False) -> Operator:
        """Adds what `traced` closes over. If it `is_quiet`, its effects are left out."""
        graph, replay = traced.graph, run_again if is_quiet else run
        own = [self._positions.setdefault(x, len(self._positions)) for x in traced.captured]
        return lambda vector, constants: replay(graph, [*vector, *(constants[n] for n in own)])


class _Body(UserBody):
    """A step that leaves its carry, the arguments, as it is."""

    def __init__(self, name: str, f: Callable[[_Body, Values], Values]) -> None:
        self.name, self._f = name, f

    def __call__(self, carry: Values, slices: Values) -> tuple[Values, Values]:
        return carry, self._f(self, carry)


def trace(
    f: Callable[..., Any],
    label: str,
    unknowns: Unknowns,
    linear_map: Callable[[Values], Callable[[Any], Any]] | None = None,
    *,
    with_point: bool = False,
    may_write: bool = False,
) -> Traced:
    """Traces `f(vector)`, or `f(linear_map(point), vector)`, to be run on any vector at any time.

    So it gets the care of a loop's body. `with_point`, its graph takes a second vector.
    """
    name, n = unknowns.name, len(unknowns.values)

    def call(body: _Body, inputs: Values) -> Values:
        first = [linear_map(inputs[n:])] if linear_map else []
        returned = body.observed(f, *first, unknowns.tree(inputs[:n]))
        return unknowns.vector(returned, f"The result of {label}")

    arguments = unknowns.values * (1 + with_point)
    graph, operands, _, cells = stage_checked(_Body(name, call), arguments, [], count=2)
    if cells and not may_write:
        action, repair = "writes to a cell", "Do that in solve, or outside."
        if any(map(is_stream, cells)):
            action, repair = "draws random keys", "Draw them outside, and close over them."
        problem = f"{label} {action}, but derivatives of {name} run it any number of times"
        raise TraceError(located(problem, repair))
    first, end = len(arguments), len(arguments) + len(cells)
    outputs = (*graph.outputs[end:], *graph.outputs[first:end])
    return Traced(Graph(graph.inputs, outputs, graph.checks), operands[first:], cells)


class _SolverTrace(StagingTrace):
    """No derivative passes through a solver, so it may export whatever it computes."""

    def argument(self, operand: Value, known: bool = True, is_sliced: bool = False) -> Node:
        node = super().argument(operand, known, is_sliced)
        self.forget_derivatives()
        return node


def trace_root_solver(solve: Callable[..., Any], f: Callable[..., Any], guess: Unknowns) -> Traced:
    """Traces `solve(f, guess)` for this call alone, so it may branch wherever other code may.

    A Python number in `guess` then takes the dtype of its leaf of the root.
    """
    staging = _SolverTrace(guess.name)
    with staging.run(), no_swallowing():
        returned = solve(f, guess.tree(list(map(staging.lift, guess.values)), keep_weak=True))
        changes = staging.cells.changes()
        root = guess.vector(returned, "The result of solve", keep_weak=True)
        graph, captured = staging.close([], [*root, *changes.values()])
    guess.values = [cast(x, found.dtype) for x, found in zip(guess.values, root)]
    graph, captured, _, _ = with_transfers_hoisted(StagedBody(graph, captured, [], []), 0)
    return Traced(graph, captured, list(changes))
