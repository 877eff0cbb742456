"""The entries of the lowering table for LAPACK."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.lowerings.linalg import on_stack
from xpgrad.compiler.target import How, Lowering, Lowerings
from xpgrad.core.values import Value, Values
from xpgrad.graph import Node
from xpgrad.ops.solving import SMALL
from xpgrad_numpy.codegen.lapack import determinants, factorisations, solvers
from xpgrad_numpy.device.lapack import takes_int32

#: Up to this many elements, a matrix and its workspace can be counted in 32 bits.
_MOST_ELEMENTS = 2**28


def _without_transpose(a: Value) -> tuple[Value, str]:
    """The matrices of which `a` is the transpose ("T") or the adjoint ("C"), or else `a` ("N").

    So the backward pass of a solver uses the factors of its forward pass.
    """
    swap = (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)
    if not (isinstance(a, Node) and a.name == "permute" and tuple(a.params["axes"]) == swap):
        return a, "N"
    (base,) = a.args
    return (base.args[0], "C") if base.name == "conj" else (base, "T")


def _entry(
    routine: Callable[..., Values], least: int = 1, is_solver: bool = False
) -> list[Lowering]:
    def rule(node: Node, args: list[Value], context: CompileContext) -> Value:
        options = dict(node.params)
        if is_solver:
            args[0], options["trans"] = _without_transpose(args[0])
        return on_stack(node, args, context, lambda stacks: routine(*stacks, **options))

    def applies(node: Node) -> bool:
        fits = all(math.prod(x.shape[-2:]) <= _MOST_ELEMENTS for x in node.args)
        has_directions = node.name == "cofactors" and len(node.args) > 1
        return node.args[0].shape[-1] >= least and not has_directions and fits and takes_int32()

    return [Lowering(How.LIBRARY, rule, applies)]


LOWERINGS: Lowerings = {
    "cholesky": _entry(solvers.cholesky, SMALL + 1),
    "cofactors": _entry(determinants.cofactors, SMALL + 1),
    "det": _entry(determinants.det, SMALL + 1),
    "slogdet": _entry(determinants.slogdet, SMALL + 1),
    "solve": _entry(solvers.solve, SMALL + 1, is_solver=True),
    "solve_triangular": _entry(solvers.solve_triangular, SMALL + 1, is_solver=True),
    "eig": _entry(factorisations.eig),
    "eigh": _entry(factorisations.eigh),
    "eigvalsh": _entry(partial(factorisations.eigh, has_vectors=False)),
    "pinv": _entry(factorisations.pinv),
    "stein": _entry(factorisations.stein),
    "qr": _entry(factorisations.qr),
    "svd": _entry(factorisations.svd),
    "svdvals": _entry(partial(factorisations.svd, has_vectors=False)),
}
