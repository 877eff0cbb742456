"""Modules that hold other modules. Each layer is an attribute, named as PyTorch names it."""

from __future__ import annotations

import operator
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self, TypeAlias

from xpgrad.core.errors import located
from xpgrad.nn.module import Module

Layer: TypeAlias = Callable[..., Any]


def _require_layer(holder: Module, name: object, layer: Layer) -> None:
    if not callable(layer) or isinstance(layer, type):
        repair = "Pass instances, one by one: nn.Sequential(nn.Linear(2, 3), nn.ReLU())"
        raise TypeError(located(f"Layer {name} of {type(holder).__name__} is {layer!r}", repair))


def _require_name(holder: Module, name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(located(f"A layer's name must be a string, got {name!r}"))
    if not name or "." in name or name == "training" or hasattr(type(holder), name):
        repair = "It must not be empty, have a dot, or be one of the module's own attributes."
        raise ValueError(
            located(f"{name!r} cannot name a layer of {type(holder).__name__}", repair)
        )


class _Layers(Module):
    """Layers in order. One that has no name of its own is named by its position."""

    #: The names of the layers that are not numbered.
    _names: tuple[str, ...] = ()

    def _items(self) -> list[tuple[str, Layer]]:
        names = self._names
        return [item for item in vars(self).items() if item[0].isdecimal() or item[0] in names]

    def _arrange(self, items: Iterable[tuple[str, Layer]]) -> Self:
        """Replaces all the layers, and renumbers those that are named by position."""
        items = [(str(n) if name.isdecimal() else name, x) for n, (name, x) in enumerate(items)]
        for name, layer in items:
            _require_layer(self, name, layer)
        for name, _ in self._items():
            delattr(self, name)
        for name, layer in items:
            setattr(self, name, layer)
        if (names := tuple(name for name, _ in items if not name.isdecimal())) != self._names:
            self._names = names
        return self

    def _position(self, index: int) -> int:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(located(f"Index {index} is out of range for {len(self)} layers"))
        return index % len(self)

    def _part(self, items: list[tuple[str, Layer]]) -> _Layers:
        part = (Sequential if isinstance(self, Sequential) else ModuleList)()
        part.training = self.training
        return part._arrange(items)

    def __iter__(self) -> Iterator[Any]:
        return iter([layer for _, layer in self._items()])

    def __len__(self) -> int:
        return len(self._items())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._part(self._items()[index])
        return self._items()[self._position(index)][1]

    def __setitem__(self, index: int, layer: Layer) -> None:
        _require_layer(self, index, layer)
        setattr(self, self._items()[self._position(index)][0], layer)

    def __delitem__(self, index: int | slice) -> None:
        items = self._items()
        del items[index if isinstance(index, slice) else self._position(index)]
        self._arrange(items)

    def __add__(self, layers: Iterable[Layer]) -> _Layers:
        return self._part(self._items()).extend(layers)

    def __iadd__(self, layers: Iterable[Layer]) -> Self:
        return self.extend(layers)

    def append(self, layer: Layer) -> Self:
        """Adds a layer at the end, and returns this module."""
        return self.extend([layer])

    def extend(self, layers: Iterable[Layer]) -> Self:
        """Adds layers at the end, and returns this module."""
        # A user may have named a layer by a number other than its position.
        numbers = [int(name) + 1 for name, _ in self._items() if name.isdecimal()]
        added = list(enumerate(layers, max([len(self), *numbers])))
        for position, layer in added:
            _require_layer(self, position, layer)
        for position, layer in added:
            setattr(self, str(position), layer)
        return self

    def insert(self, index: int, layer: Layer) -> Self:
        """Adds a layer before the one at `index`, and returns this module."""
        items = self._items()
        items.insert(index, ("0", layer))
        return self._arrange(items)

    def pop(self, index: int = -1) -> Any:
        """Removes a layer, and returns it."""
        layer = self[index]
        del self[index]
        return layer


class Sequential(_Layers):
    """Applies its layers one after another.

    They are named "0", "1" and so on, or by the keys if they come as one dict.
    """

    def __init__(self, *layers: Any) -> None:
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            for name, layer in layers[0].items():
                self.add_module(name, layer)
        else:
            self.extend(layers)

    def add_module(self, name: str, module: Layer) -> None:
        """Adds a layer with a name at the end, or replaces the one of that name."""
        _require_name(self, name)
        _require_layer(self, name, module)
        setattr(self, name, module)
        if not name.isdecimal() and name not in self._names:
            self._names = (*self._names, name)

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input


class ModuleList(_Layers):
    """A list of layers that is itself a module. Inside a module, a plain list does as well."""

    def __init__(self, modules: Iterable[Layer] | None = None) -> None:
        self.extend(() if modules is None else modules)


class ModuleDict(Module):
    """A dict of layers that is itself a module, and has them as attributes too."""

    def __init__(self, modules: Any = None) -> None:
        self.update(() if modules is None else modules)

    def _layers(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if callable(x)}

    def __getitem__(self, name: str) -> Any:
        return self._layers()[name]

    def __setitem__(self, name: str, layer: Layer) -> None:
        self.update({name: layer})

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers())

    def __len__(self) -> int:
        return len(self._layers())

    def keys(self) -> KeysView[str]:
        """The names of the layers."""
        return self._layers().keys()

    def values(self) -> ValuesView[Any]:
        """The layers."""
        return self._layers().values()

    def items(self) -> ItemsView[str, Any]:
        """The layers with their names."""
        return self._layers().items()

    def update(self, modules: Any) -> None:
        """Adds or replaces layers, from a dict or from pairs of a name and a layer."""
        layers = dict(modules)
        for name, layer in layers.items():
            _require_name(self, name)
            _require_layer(self, name, layer)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def pop(self, name: str) -> Any:
        """Removes a layer, and returns it."""
        layer = self[name]
        delattr(self, name)
        return layer
