"""Modules that hold other modules."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

from xpgrad.core.errors import located
from xpgrad.nn.module import Module


class Sequential(Module):
    """Applies its layers one after another. They are named "0", "1" and so on."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for position, layer in enumerate(layers):
            self._set(position, layer)

    def _set(self, position: int, layer: Callable[..., Any]) -> None:
        if not callable(layer) or isinstance(layer, type):
            repair = "Pass instances, one by one: nn.Sequential(nn.Linear(2, 3), nn.ReLU())"
            raise TypeError(located(f"Layer {position} of Sequential is {layer!r}", repair))
        setattr(self, str(position), layer)

    def _position(self, index: int) -> int:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(located(f"Index {index} is out of range for {len(self)} layers"))
        return index % len(self)

    def __iter__(self) -> Iterator[Any]:
        return iter([layer for name, layer in vars(self).items() if name.isdecimal()])

    def __len__(self) -> int:
        return sum(map(str.isdecimal, vars(self)))

    def __getitem__(self, index: int | slice) -> Any:
        layers = list(self)
        return (
            Sequential(*layers[index])
            if isinstance(index, slice)
            else layers[self._position(index)]
        )

    def __setitem__(self, index: int, layer: Callable[..., Any]) -> None:
        self._set(self._position(index), layer)

    def append(self, layer: Callable[..., Any]) -> Sequential:
        """Adds a layer at the end, and returns this module."""
        self._set(len(self), layer)
        return self

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x


__all__ = ["Sequential"]
