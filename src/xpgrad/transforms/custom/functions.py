"""`custom_jvp` and `custom_vjp`: functions that state their own derivatives."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from xpgrad.core.boundary import Call
from xpgrad.core.errors import TraceError, located
from xpgrad.transforms.ad.reverse import chosen_arguments
from xpgrad.transforms.arguments import require_function
from xpgrad.transforms.custom.primitives import Custom, custom_jvp_p, custom_vjp_p
from xpgrad.transforms.custom.site import CallSite


class _CustomFunction:
    _op: Custom[Any]

    def __init__(self, f: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        require_function(f, type(self).__name__)
        functools.update_wrapper(self, f, updated=())
        self._f, self._fixed = f, nondiff_argnums
        self._name: str = getattr(f, "__name__", type(f).__name__)
        #: From a site to the rule of its primitive. None until the user has given one.
        self._rule: Callable[..., Any] | None = None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with Call(args, kwargs) as call:
            args = self._positional(args, kwargs)
            site = CallSite(self._name, args, chosen_arguments(self._fixed, len(args)))
            rule = functools.partial(self._rule or self._no_rule, site)
            again = functools.partial(site.again, self)
            return call.result(site.call(self._f, self._op, rule=rule, again=again))

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """All the arguments, defaults included, as the rules get them."""
        try:
            signature = inspect.signature(self._f)
        except ValueError:  # Some built-in functions have none.
            signature = inspect.signature(lambda *args: None)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if by_name := kwargs.keys() & bound.kwargs.keys():
            problem = f"The rule of {self._name} cannot be given the keyword {min(by_name)!r}"
            raise TypeError(located(problem, "Make it a positional parameter."))
        return bound.args

    def _no_rule(self, *args: Any) -> Any:
        method = type(self).__name__.replace("custom_", "def")
        raise TraceError(located(f"{self._name} has no rule", f"Give it one with .{method}."))


class custom_jvp(_CustomFunction):
    """`f` with a rule of its own for forward mode, which is transposed for reverse mode.

    The arguments at `nondiff_argnums` can be any object, and have no tangents.
    """

    _op = custom_jvp_p

    def defjvp(self, jvp: Callable[..., Any]) -> Callable[..., Any]:
        """Sets the rule: `jvp(*nondiff_args, primals, tangents)` gives `(result, tangent)`."""
        require_function(jvp, "defjvp")
        self._rule = lambda site, *operands: site.jvp(jvp, *operands)
        return jvp


class custom_vjp(_CustomFunction):
    """`f` with rules of its own for reverse mode, which are transposed for forward mode.

    The arguments at `nondiff_argnums` can be any object, and have no cotangents.
    """

    _op = custom_vjp_p

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """Sets the rules: `fwd(*args)` gives `(result, residuals)`, and `bwd(*nondiff_args,
        residuals, cotangent)` gives a tuple with a cotangent for each of the other arguments.
        """
        require_function(fwd, "defvjp")
        require_function(bwd, "defvjp")
        self._rule = lambda site, operands: site.vjp(fwd, bwd, operands)
