"""Reverse mode: `grad`, `value_and_grad` and `vjp`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import Call, boxed
from xpgrad.core.errors import located
from xpgrad.core.tree.structure import Flat, Leaf
from xpgrad.core.values import Value
from xpgrad.ops.linear import full, zeros_like
from xpgrad.transforms.ad.base import Results, Variables, primal_of, split_aux
from xpgrad.transforms.ad.tape import Tape
from xpgrad.transforms.arguments import describe, fitted, require_function, settled


class TapedCall:
    """One run of a function on a tape."""

    def __init__(self, f: Callable[..., Any], arguments: Sequence[Any], has_aux: bool) -> None:
        self.variables, self.tape = Variables(arguments), Tape()
        self.inputs = {
            i: self.tape.record(x).as_argument() for i, x in self.variables.primals.items()
        }
        with self.variables.traced(self.tape, dict(self.inputs)) as traced:
            out, aux = split_aux(f(*traced), has_aux)
            self.results, self.extras = Results(out, self.tape), Results(aux, self.tape)

    def cotangents(self, seeds: Iterable[tuple[Value, Value]], keep: bool) -> dict[int, Value]:
        found = self.tape.pull_back(seeds, list(self.inputs.values()), keep)
        return {n: g or zeros_like(x.primal) for (n, x), g in zip(self.inputs.items(), found)}

    def gradients(self, seeds: Iterable[tuple[Value, Value]], keep: bool) -> tuple[Any, ...]:
        return self.variables.shaped(self.cotangents(seeds, keep), self.tape.is_scaled)


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)` and its pullback, which can be called any number of times.

    The pullback takes a cotangent with the structure of the result, where None means zero, and
    gives a tuple with one for each primal. With `has_aux`, `f` returns a pair whose second half is
    not differentiated, and comes back as a third result.

    >>> y, pullback = xg.vjp(lambda x: x**2, np.array([1.0, 3.0]))
    >>> pullback(np.ones(2))[0].tolist()
    [2.0, 6.0]
    """
    require_function(f, "vjp")
    with Call(primals) as call:
        run = TapedCall(f, primals, has_aux)
        run.results.flat.refuse_hidden("vjp")
        if len(run.results.values) == 1:  # Of several, the pullback may be asked about only some.
            run.tape.require_whole(run.results.values[0])
        out, aux = call.result((run.results.lowered(), run.extras.lowered(keep_scalars=True)))

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        results = run.results
        with Call((cotangent,), like=call) as backward:
            given = results.flat.matches(cotangent, "the cotangent")
            seeds = [
                (value, fitted(leaf, value, describe("The cotangent", path)))
                for leaves, value, path in zip(given, results.values, results.flat.paths)
                if dtypes.is_inexact(value.dtype)
                for leaf in leaves
            ]
            return tuple(backward.result(run.gradients(seeds, keep=True)))

    return (out, pullback, aux) if has_aux else (out, pullback)


def chosen_arguments(argnums: int | Sequence[int], count: int) -> list[int]:
    """`argnums` as a list of positions among `count` arguments."""
    numbers = list(argnums) if isinstance(argnums, (tuple, list, range)) else [argnums]
    positions = []
    for number in numbers:
        if not isinstance(number, int) or isinstance(number, bool):
            raise TypeError(located(f"argnums must be an int or a tuple of ints, got {argnums!r}"))
        if not -count <= number < count:
            problem = f"argnums is {argnums}, but the call has {count} positional arguments"
            raise TypeError(located(problem))
        positions.append(number % count)
    if len(set(positions)) != len(positions):
        raise ValueError(located(f"argnums names an argument twice: {argnums}"))
    return positions


def function_of(
    f: Callable[..., Any], positions: Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]
) -> Callable[..., Any]:
    """`f` as a function of the arguments at `positions` alone."""
    if not kwargs and list(positions) == list(range(len(args))):
        return f

    def of_chosen(*chosen: Any) -> Any:
        # The other arguments are boxed here, in the trace, so that `f` may write to them.
        rest = Flat(([None if i in positions else x for i, x in enumerate(args)], kwargs))
        arguments, keywords = rest.as_arguments([boxed(x) for x in rest.leaves])
        for position, argument in zip(positions, chosen):
            arguments[position] = argument
        return f(*arguments, **keywords)

    return of_chosen


def _scalar(results: Results) -> Value:
    if not isinstance(results.flat.structure, Leaf):
        got = type(results.flat.rebuild(results.flat.leaves)).__name__
        repair = "To return more than the loss, return (loss, rest) and pass has_aux=True."
        raise TypeError(located(f"grad needs a function that returns a scalar, got {got}", repair))
    (value,) = results.values
    if value.shape:
        problem = f"grad needs a function that returns a scalar, got the shape {value.shape}"
        raise TypeError(located(problem, "Reduce it with xp.sum or xp.mean, or use xg.vjp."))
    if dtypes.kind(value.dtype) != "f":
        raise TypeError(located(f"grad needs a real floating scalar, got {value.dtype}"))
    return value


def _differentiate(
    f: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool, with_value: bool
) -> Callable[..., Any]:
    @functools.wraps(f, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        positions = chosen_arguments(argnums, len(args))
        of_chosen = function_of(f, positions, args, kwargs)
        with Call(args, kwargs) as call:
            run = TapedCall(of_chosen, [args[position] for position in positions], has_aux)
            loss = _scalar(run.results)
            grads = run.gradients([(loss, full((), 1, loss.dtype, loss.device))], keep=False)
            gradient = grads[0] if isinstance(argnums, int) else grads
            aux = run.extras.lowered(keep_scalars=True) if has_aux else None
            if not with_value:
                return call.result((gradient, aux) if has_aux else gradient)
            value = Array(settled(primal_of(loss, run.tape)))
            return call.result(((value, aux) if has_aux else value, gradient))

    return differentiated


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The gradient of `f`, which returns a real scalar, by the arguments at `argnums`.

    A gradient has the structure of its argument, with None for what is not trained. With `has_aux`,
    `f` returns `(loss, aux)` and the result is `(gradient, aux)`.

    >>> xg.grad(lambda x: xp.sum(x**2))(np.array([1.0, 2.0])).tolist()
    [2.0, 4.0]
    """
    require_function(f, "grad")
    return _differentiate(f, argnums, has_aux, with_value=False)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `grad`, but the result is `(f(...), gradient)`."""
    require_function(f, "value_and_grad")
    return _differentiate(f, argnums, has_aux, with_value=True)
