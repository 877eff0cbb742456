"""Convolution and its two transposes: three bilinear primitives, each the others' derivative.

They relate an input `x` of shape (N, groups * I, *size), a weight `w` of shape
(groups * O, I, *kernel) and an output `y` of shape (N, groups * O, *positions). Each computes one
of the three from the other two, and conjugates nothing. All take `ConvParams`.
`positions` is always what `output_size` gives. No backend sees an empty operand or result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Unpack

from xpgrad.core.backend import Implementation
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import Pullback
from xpgrad.core.values import Flags, Value, Values
from xpgrad.ops import convolution_blocks as blocks
from xpgrad.ops.complex_parts import conj
from xpgrad.ops.linear import BilinearOp, full
from xpgrad.ops.movement import inverse, permute, reshape
from xpgrad.ops.windows import ConvParams, output_size

#: What the first two axes of each array run over: samples, groups, inputs and outputs of a group.
_LAYOUTS = {"x": ("n", "gi"), "w": ("go", "i"), "y": ("n", "go")}


def _around(role: str, label: str, groups: int) -> tuple[int, int]:
    """The axis that runs over `label`, and the extent of what lies before `label` in that axis."""
    axis = int(label in _LAYOUTS[role][1])
    return axis, 1 if _LAYOUTS[role][axis][0] == label else groups


def _batch_dim_at(axis: int, ndim: int) -> list[int]:
    return [*range(1, axis + 2), 0, *range(axis + 2, ndim)]


def _fold(x: Value, role: str, label: str, groups: int) -> Value:
    """Merges the batch dimension of `x` into the axis that runs over `label`."""
    size, shape = x.shape[0], x.shape[1:]
    axis, outer = _around(role, label, groups)
    before, extent, after = shape[:axis], shape[axis], shape[axis + 1 :]
    x = reshape(x, (size, *before, outer, extent // outer, *after))
    return reshape(permute(x, _batch_dim_at(axis, x.ndim)), (*before, size * extent, *after))


def _unfold(x: Value, role: str, label: str, groups: int, size: int) -> Value:
    """Undoes `_fold`."""
    axis, outer = _around(role, label, groups)
    before, extent, after = x.shape[:axis], x.shape[axis] // size, x.shape[axis + 1 :]
    x = reshape(x, (*before, outer, size, extent // outer, *after))
    return reshape(
        permute(x, inverse(_batch_dim_at(axis, x.ndim))), (size, *before, extent, *after)
    )


class _Convolution(BilinearOp):
    """`roles` names its two operands and then its result, each as "x", "w" or "y"."""

    def __init__(
        self,
        name: str,
        roles: str,
        abstract_eval: Callable[..., tuple[Shape, DType]],
        impl: Implementation,
    ) -> None:
        super().__init__(name, abstract_eval, impl, self._transpose)
        self.roles = roles

    def __call__(self, *args: Value, **params: Any) -> Value:
        shape, dtype = self.abstract_eval(*args, **params)
        if math.prod(shape) and all(x.size for x in args):
            return super().__call__(*args, **params)
        return full(shape, 0, dtype, self.place(args, params))

    def _transpose(self, index: int, *args: Value, **params: Unpack[ConvParams]) -> Pullback:
        wanted, extent, other = self.roles[index], args[index].shape[2:], args[1 - index]
        shared = {name: x for name, x in params.items() if name not in ("size", "kernel")}
        op, own = {
            "x": (conv_input, {"size": extent}),
            "w": (conv_weight, {"kernel": extent}),
            "y": (conv, {}),
        }[wanted]
        if op.roles[0] == self.roles[2]:
            return lambda g: op(g, conj(other), **shared, **own)
        return lambda g: op(conj(other), g, **shared, **own)

    def batched(self, size: int, args: Values, mapped: Flags, params: ConvParams) -> Value:
        """Folds the batch into the groups, or into an axis shared by operand and result."""
        groups, result = params["groups"], self.roles[2]
        if all(mapped):
            label, params = "g", {**params, "groups": max(size, 1) * groups}
        else:
            role = self.roles[list(mapped).index(True)]
            (label,) = set("".join(_LAYOUTS[role])) & set("".join(_LAYOUTS[result])) - {"g"}
        if not size:
            unbatched = [full(x.shape[has:], 0, x.dtype, x.device) for x, has in zip(args, mapped)]
            shape, dtype = self.abstract_eval(*unbatched, **params)
            return full((0, *shape), 0, dtype, self.place(args, params))
        operands = [
            _fold(x, role, label, groups) if has else x
            for x, role, has in zip(args, self.roles, mapped)
        ]
        return _unfold(self(*operands, **params), result, label, groups, size)


def _output(x: Value, w: Value, **params: Unpack[ConvParams]) -> tuple[Shape, DType]:
    geometry = params["stride"], params["padding"], params["dilation"]
    return (x.shape[0], w.shape[0], *output_size(x.shape[2:], w.shape[2:], *geometry)), x.dtype


def _input(y: Value, w: Value, *, size: Shape, groups: int, **_: object) -> tuple[Shape, DType]:
    return (y.shape[0], groups * w.shape[1], *size), y.dtype


def _weight(x: Value, y: Value, *, kernel: Shape, groups: int, **_: object) -> tuple[Shape, DType]:
    return (y.shape[1], x.shape[1] // groups, *kernel), x.dtype


#: `conv(x, w)`: the cross-correlation that deep learning calls convolution.
conv = _Convolution("conv", "xwy", _output, blocks.output)
#: `conv_input(y, w, size=...)`: its transpose in `x`, which is the transposed convolution.
conv_input = _Convolution("conv_input", "ywx", _input, blocks.input)
#: `conv_weight(x, y, kernel=...)`: its transpose in `w`.
conv_weight = _Convolution("conv_weight", "xyw", _weight, blocks.weight)
