"""The optimisation barrier, which keeps `jit` from undoing a recomputation that saves memory."""

from __future__ import annotations

from xpgrad.core.context import context
from xpgrad.core.primitive import Primitive, Pullback
from xpgrad.core.values import Derivatives, Flags, Params, Value, Values


class _Barrier(Primitive):
    """Its first operand, as a new value that is not ready until the second has been computed.

    So work on it is neither merged with the same work on the operand, nor done as early.
    """

    computes = False

    def batched(self, size: int, args: Values, mapped: Flags, params: Params) -> Value:
        """The result is batched only if the first operand is. `BatchTrace` knows this."""
        return self(*args)

    def jvp(self, tangents: Derivatives, out: Value, args: Values, params: Params) -> Value | None:
        return tangents[0]

    def vjp(self, index: int, out: Value, args: Values, params: Params) -> Pullback | None:
        return None if index else lambda g: g


optimization_barrier_p = _Barrier(
    "optimization_barrier", lambda x, awaited: (x.shape, x.dtype), lambda lib, x, awaited: x
)


def optimization_barrier(x: Value, after: Value) -> Value:
    """`x`, but in a graph not before `after` has been computed, if that is on the same device."""
    # A graph that will be transposed has to be visibly linear, and `after` may be a cotangent.
    if context.staging is None or context.staging.is_transposed or x.device is not after.device:
        return x
    return optimization_barrier_p(x, after.detach())
