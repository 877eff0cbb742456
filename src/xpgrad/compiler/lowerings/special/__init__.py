"""The special functions as scalar code, which is the same for every target.

Short ones are inlined, and so fuse with what is around them. Those that are long or that iterate
get a kernel with a lane for each element, unless they are in a lane already.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.compiler.lowerings.special import (
    bessel,
    erf,
    gamma,
    incomplete_beta,
    incomplete_gamma,
    zeta,
)
from xpgrad.compiler.primitives import Inlined
from xpgrad.compiler.procedure.builder import ProcedureBuilder
from xpgrad.compiler.procedure.calls import call
from xpgrad.compiler.target import How, Lowering, Lowerings
from xpgrad.core.values import Value
from xpgrad.graph import Node
from xpgrad.ops.movement import reshape

#: Each derivative raises an order by one. Up to here, its powers are worth writing out.
_HIGHEST_ORDER = 16
#: For up to so many elements, vectors are not worth the time that they take to compile.
_FEW = 32

# One primitive for each function, so that equal calls are merged.
_inlined = functools.cache(Inlined)


def _straight(function: Callable[..., Expr]) -> list[Lowering]:
    """For `function(m, *operands)`."""
    return [Lowering(How.DECOMPOSITION, lambda node, args, _: _inlined(node.op, function)(*args))]


def _of_known_order(function: Callable[..., Expr], lowest: int) -> list[Lowering]:
    """For `function(m, *others, order=...)`, where the first operand is a small whole constant."""

    @functools.cache
    def at(order: int) -> Callable[..., Expr]:
        return lambda m, _, *others: function(m, *others, order=order)

    def rule(node: Node, args: list[Value], context: CompileContext) -> Value:
        return _inlined(node.op, at(int(args[0].concrete("").data)))(*args)

    orders = range(lowest, _HIGHEST_ORDER + 1)
    return [Lowering(How.DECOMPOSITION, rule, lambda node: node.args[0].literal in orders)]


def _outlined(function: Callable[..., Expr]) -> list[Lowering]:
    """For `function(builder, *operands)`."""

    def in_a_lane(m: Any, *operands: Expr) -> Expr:
        return function(m.builder, *operands)

    def kernel(node: Node, args: list[Value], context: CompileContext) -> Value:
        b = ProcedureBuilder(node.name, node.size, context.target.expansions, node.size > _FEW)
        flat = [reshape(x, (x.size,)) for x in args]
        views = [b.operand(x.shape, x.dtype, in_bounds=True) for x in flat]
        elements = [x[b.lane if x.shape[0] > 1 else 0] for x in views]
        b.result((node.size,), node.dtype)[b.lane] = function(b, *elements)
        return reshape(call(b.finish(), flat, context.device)[0], node.shape)

    return [
        Lowering(How.KERNEL, kernel, lambda node: node.size),
        Lowering(How.UNROLLED, lambda node, args, _: _inlined(node.op, in_a_lane)(*args)),
    ]


LOWERINGS: Lowerings = {
    "erfcx": _straight(erf.erfcx),
    "erfinv": _straight(erf.erfinv),
    "erfcinv": _straight(erf.erfcinv),
    "gamma": _outlined(gamma.gamma),
    "gammaln": _straight(gamma.gammaln),
    "gammasgn": _straight(gamma.gammasgn),
    "over_gamma": _outlined(gamma.over_gamma),
    "betaln": _outlined(gamma.betaln),
    "log_binom": _outlined(gamma.log_binom),
    "digamma": _straight(zeta.digamma),
    "hurwitz": [*_of_known_order(zeta.hurwitz, 1), *_outlined(zeta.hurwitz_of_any_order)],
    "zeta_drop": _of_known_order(zeta.zeta_drop, 1),
    "iv": _of_known_order(bessel.iv, 0),
    "ive": _of_known_order(bessel.ive, 0),
    "gammainc": _outlined(partial(incomplete_gamma.tail, upper=False)),
    "gammaincc": _outlined(partial(incomplete_gamma.tail, upper=True)),
    "gammaincinv": _outlined(partial(incomplete_gamma.inverse, upper=False)),
    "gammainccinv": _outlined(partial(incomplete_gamma.inverse, upper=True)),
    "betainc": _outlined(partial(incomplete_beta.tail, upper=False)),
    "betaincc": _outlined(partial(incomplete_beta.tail, upper=True)),
    "betaincinv": _outlined(incomplete_beta.betaincinv),
    "stdtr": _outlined(incomplete_beta.stdtr),
    "stdtrit": _outlined(incomplete_beta.stdtrit),
}
