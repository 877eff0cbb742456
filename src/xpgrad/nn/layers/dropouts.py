"""Dropout layers."""

from __future__ import annotations

from typing import Any

from xpgrad._validation import probability
from xpgrad.core.array import Array
from xpgrad.nn import functional as F
from xpgrad.nn.layers.activations import InPlaceLayer


class _Dropout(InPlaceLayer):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.p = probability("The dropout probability", p)

    def forward(self, input: Array) -> Any:
        return type(self)._function(input, self.p, self.training and self.p != 0, self.inplace)


class Dropout(_Dropout, function=F.dropout):
    """`dropout` in training mode, and nothing in evaluation mode."""


class Dropout1d(_Dropout, function=F.dropout1d):
    """`dropout1d` in training mode, and nothing in evaluation mode."""


class Dropout2d(_Dropout, function=F.dropout2d):
    """`dropout2d` in training mode, and nothing in evaluation mode."""


class Dropout3d(_Dropout, function=F.dropout3d):
    """`dropout3d` in training mode, and nothing in evaluation mode."""
