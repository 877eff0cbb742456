"""Dropout layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from xpgrad._validation import probability
from xpgrad.core.array import Array
from xpgrad.nn import functional as F
from xpgrad.nn.layers.activations import InPlaceLayer


class _Dropout(InPlaceLayer):
    _function: ClassVar[Callable[..., Any]]

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.p = probability("The dropout probability", p)

    def forward(self, input: Array) -> Any:
        return type(self)._function(input, self.p, self.training and self.p != 0, self.inplace)


class Dropout(_Dropout):
    """`dropout` in training mode, and nothing in evaluation mode."""

    _function = F.dropout


class Dropout1d(_Dropout):
    """`dropout1d` in training mode, and nothing in evaluation mode."""

    _function = F.dropout1d


class Dropout2d(_Dropout):
    """`dropout2d` in training mode, and nothing in evaluation mode."""

    _function = F.dropout2d


class Dropout3d(_Dropout):
    """`dropout3d` in training mode, and nothing in evaluation mode."""

    _function = F.dropout3d
