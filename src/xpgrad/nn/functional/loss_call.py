"""What all losses share: checking a target against a prediction, and reducing the result."""

from __future__ import annotations

from typing import Any

from xpgrad import xp
from xpgrad._validation import one_of
from xpgrad.core.array import Array
from xpgrad.core.dtypes import Shape
from xpgrad.core.errors import located
from xpgrad.nn.functional.operands import mul_no_nan, on_device_of, upcast
from xpgrad.xp.operands import checked_broadcast

REDUCTIONS = ("mean", "sum", "none")


class LossCall:
    """One call of a loss. Its prediction `x` is in float32 or wider."""

    def __init__(self, name: str, input: Any, reduction: str) -> None:
        self.name, self._reduction = name, one_of("reduction", reduction, REDUCTIONS)
        self.x, self._dtype = upcast(name, input)

    def operand(self, role: str, operand: Any) -> Array:
        """An operand in its own dtype. It must be on the device of the prediction."""
        return on_device_of(self.name, self.x, role, operand, "a prediction")

    def cast(self, role: str, operand: Any) -> Array:
        """An operand in the dtype of the prediction."""
        return xp.astype(self.operand(role, operand), self.x.dtype)

    def matching(self, operand: Any, role: str = "a target", shape: Shape | None = None) -> Array:
        """An operand that is a scalar or has `shape`: by default, that of the prediction."""
        other = self.cast(role, operand)
        if other.shape not in (self.x.shape if shape is None else shape, ()):
            problem = (
                f"{self.name} got a prediction of shape {self.x.shape} and {role} of {other.shape}"
            )
            repair = "Broadcasting would compare the wrong pairs. Reshape one to match the other."
            raise ValueError(located(problem, repair))
        return other

    def weights(self, role: str, weight: Any, shape: Shape) -> Array:
        return Array(checked_broadcast(self.name, self.cast(role, weight)._read(), shape))

    def weighted(self, losses: Array, weight: Any) -> Array:
        """`losses` times a weight that broadcasts to their shape, if there is one."""
        if weight is None:
            return losses
        return mul_no_nan(losses, self.weights("a weight", weight, losses.shape))

    def reduced(self, losses: Array, count: Array | None = None) -> Array:
        """Applies the reduction. A mean divides by `count` if given, and is 0 if that is 0."""
        if self._reduction == "sum":
            losses = xp.sum(losses)
        elif self._reduction == "mean" and count is None:
            losses = xp.sum(losses) / losses.size  # Quicker than `mean`, which never overflows.
        elif self._reduction == "mean":
            losses = xp.sum(losses) / xp.where(count == 0, 1, count)
        return xp.astype(losses, self._dtype)
