"""`jacrev`, `jacfwd` and `hessian`: one pass, batched over the standard basis."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from xpgrad.core import dtypes
from xpgrad.core.boundary import Call
from xpgrad.core.box import default_device
from xpgrad.core.devices import NOWHERE
from xpgrad.core.errors import located
from xpgrad.core.values import Trace, Value, Values
from xpgrad.ops.movement import cast, iota, part_of, permute, reshape
from xpgrad.transforms.ad.base import Results, Variables, split_aux
from xpgrad.transforms.ad.forward import Dual, ForwardTrace
from xpgrad.transforms.ad.reverse import TapedCall, chosen_arguments, function_of
from xpgrad.transforms.arguments import require_function
from xpgrad.transforms.batching import Batched, BatchTrace

#: The derivative of a result by a variable, each given by its position among the leaves.
JacobianBlock: TypeAlias = Callable[[int, int], Value]
Blocks: TypeAlias = tuple[Variables, Results, Results, JacobianBlock]


class _Basis:
    """The standard basis of some arrays taken together, as a batch of one-hot vectors."""

    def __init__(self, likes: Values) -> None:
        self._likes = likes
        self._starts = list(itertools.accumulate((x.size for x in likes), initial=0))
        self.trace = BatchTrace(self._starts[-1])

    def run(self) -> AbstractContextManager[object]:
        """Unlike under `vmap`, all batch elements draw the same random keys."""
        return Trace.run(self.trace)

    def vector(self, index: int) -> Value:
        x, size = self._likes[index], self.trace.size
        device = default_device() if x.device is NOWHERE else x.device
        row, column = (iota((size, x.size), axis, device) for axis in (0, 1))
        ones = cast(row.eq(column + self._starts[index]), x.dtype)
        return Batched(self.trace, reshape(ones, (size, *x.shape)))

    def rows(self, value: Value, index: int) -> Value:
        """The part of the batch of `value` that belongs to the array at `index`."""
        return part_of(self.trace.batch_of(value), 0, range(*self._starts[index : index + 2]))


def _require_real(variables: Variables) -> None:
    if any(x.dtype.kind == "c" for x in variables.primals.values()):
        repair = "Pass the real and the imaginary part apart, or use xg.jvp or xg.vjp."
        raise TypeError(located("A Jacobian needs real input, got a complex one", repair))


def _by_columns(f: Callable[..., Any], arguments: Sequence[Any], has_aux: bool) -> Blocks:
    variables = Variables(arguments)
    _require_real(variables)
    order = {position: n for n, position in enumerate(variables.primals)}
    basis = _Basis(list(variables.primals.values()))
    with basis.run():
        trace = ForwardTrace()
        duals: dict[int, Value] = {
            position: Dual(trace, x, basis.vector(order[position])).as_argument()
            for position, x in variables.primals.items()
        }
        with variables.traced(trace, duals) as traced:
            out, aux = split_aux(f(*traced), has_aux)
            results, extras = Results(out, trace), Results(aux, trace)
    tangents = [trace.tangent_of_result(y) for y in results.values]

    def block(result: int, variable: int) -> Value:
        columns = basis.rows(tangents[result], order[variable])
        return permute(columns, (*range(1, columns.ndim), 0))

    return variables, results, extras, block


def _by_rows(f: Callable[..., Any], arguments: Sequence[Any], has_aux: bool) -> Blocks:
    _require_real(Variables(arguments))
    run = TapedCall(f, arguments, has_aux)
    values = run.results.values
    # A complex result takes two sets of rows: those of its real and of its imaginary part.
    units: dict[str, list[complex]] = {"f": [1], "c": [1, 1j]}
    parts = [(n, u) for n, y in enumerate(values) for u in units.get(dtypes.kind(y.dtype), [])]
    basis = _Basis([values[n] for n, _ in parts])
    with basis.run():
        seeds = [(values[n], _times(basis.vector(i), unit)) for i, (n, unit) in enumerate(parts)]
        found = run.cotangents(seeds, keep=False)

    def block(result: int, variable: int) -> Value:
        dtype = dtypes.promote(values[result].dtype, found[variable].dtype)
        first, *rest = (
            _times(cast(basis.rows(found[variable], i), dtype), unit)
            for i, (n, unit) in enumerate(parts)
            if n == result
        )
        return sum(rest, first)

    return run.variables, run.results, run.extras, block


def _times(x: Value, unit: Any) -> Value:
    return x if unit == 1 else x * unit


def _shaped(block: Value, y: Value, x: Value) -> Value:
    """The derivative of `y` by `x`, with the axes of the one and then those of the other."""
    return cast(reshape(block, y.shape + x.shape), dtypes.promote(y.dtype, x.dtype))


def _jacobian(
    f: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool, mode: Callable[..., Blocks]
) -> Callable[..., Any]:
    @functools.wraps(f, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        positions = chosen_arguments(argnums, len(args))
        of_chosen, chosen = function_of(f, positions, args, kwargs), [args[n] for n in positions]
        with Call(args, kwargs) as call:
            variables, results, extras, block = mode(of_chosen, chosen, has_aux)
            results.flat.refuse_hidden("A Jacobian")

            def derivative(result: int, y: Value) -> Any:
                if not dtypes.is_inexact(y.dtype):
                    return None
                blocks = {n: _shaped(block(result, n), y, x) for n, x in variables.primals.items()}
                trees = variables.shaped(blocks)
                return trees[0] if isinstance(argnums, int) else trees

            tree = results.flat.rebuild([derivative(n, y) for n, y in enumerate(results.values)])
            return call.result((tree, extras.lowered(keep_scalars=True)) if has_aux else tree)

    return jacobian


def jacrev(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The Jacobian of `f` by reverse mode, which suits a result smaller than the arguments.

    It has the structure of the result, with a tree like the arguments in place of each leaf.
    Each block has the axes of its result, then those of its argument. `f` runs once.
    """
    require_function(f, "jacrev")
    return _jacobian(f, argnums, has_aux, _by_rows)


def jacfwd(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `jacrev`, by forward mode, which suits arguments smaller than the result."""
    require_function(f, "jacfwd")
    return _jacobian(f, argnums, has_aux, _by_columns)


def hessian(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The second derivatives of `f`: `jacfwd` of `jacrev`."""
    require_function(f, "hessian")
    return jacfwd(jacrev(f, argnums, has_aux), argnums, has_aux)
