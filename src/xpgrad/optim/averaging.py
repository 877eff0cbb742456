"""`EMA`: a moving average of a model's weights."""

from __future__ import annotations

from typing import Any

from xpgrad import xp
from xpgrad._validation import fraction
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import Call, boxed
from xpgrad.core.errors import located
from xpgrad.core.transactions.sharing import serialised
from xpgrad.core.tree.cells import Cell, Param, State
from xpgrad.core.tree.completeness import copyable
from xpgrad.core.tree.roles import are_gradients
from xpgrad.core.tree.structure import Flat
from xpgrad.optim.rule import Follower, can_train, wide
from xpgrad.placement import device_of
from xpgrad.transforms.arguments import fitted, is_floating, leaf_value


def _copied(leaf: Any, owned: bool) -> Any:
    """A leaf of the average. What is updated is kept in a cell, so that it works under `jit`."""
    if owned and not isinstance(leaf, Cell):
        return boxed(leaf)
    value = (wide(leaf)._read() if can_train(leaf, owned) else leaf_value(leaf)).detach()
    return leaf._like(value) if isinstance(leaf, Cell) else State(Array(value))


def _was_widened(cell: Cell, leaf: Any) -> bool:
    dtype = leaf_value(leaf).dtype
    return dtype is not cell.dtype and dtypes.widened(dtype) is cell.dtype


class EMA(Follower):
    """An exponential moving average of the parameters of `model`, starting from their values now.

    Averages are float32 or wider. Other cells, such as running statistics, are copied as they are.
    """

    def __init__(self, model: Any, decay: float = 0.999) -> None:
        self.decay = fraction("decay", decay)
        with Call((model,)) as call:
            flat = copyable(model, "EMA")
            if not any(map(can_train, flat.leaves, flat.owned)):
                raise ValueError(located("EMA was given no parameters to average"))
            average = call.result(flat.rebuild(list(map(_copied, flat.leaves, flat.owned))))
        self.average = average
        #: The paths at which `model` had plain arrays.
        self._plain = frozenset(
            name
            for name, leaf, owned in zip(flat.names, flat.leaves, flat.owned)
            if not (owned or isinstance(leaf, Cell))
        )

    @property
    def model(self) -> Any:
        """The averaged model. Its cells follow each update, and plain arrays are snapshots."""
        if not self._plain:
            return self.average
        flat = Flat(self.average)
        return flat.update(
            [x.value if name in self._plain else x for name, x in zip(flat.names, flat.leaves)]
        )

    @serialised
    def update(self, model: Any) -> None:
        """Moves each average `1 - decay` of the way to its parameter in `model`."""
        with Call((self, model)):
            device_of({"average": self.average, "model": model})
            flat = Flat(self.average)
            if are_gradients(Flat(model).leaves) and not are_gradients(flat.leaves):
                repair = "Write ema.update(model). To average gradients, make the EMA from one."
                raise TypeError(located("An average of weights was given a gradient", repair))
            for name, cell, leaf in zip(flat.names, flat.leaves, flat.align(model, "the model")):
                if leaf is None or not isinstance(cell, Cell):
                    continue
                latest = wide(leaf) if _was_widened(cell, leaf) else leaf
                new = Array(fitted(latest, cell._read(), f"The model's {name!r}").detach())
                if self._is_averaged(name, cell):
                    old = Array(cell._read().detach())
                    # A weight that never changes stays exact, even an infinite one.
                    new = xp.where(new == old, old, self.decay * old + (1 - self.decay) * new)
                cell._write(new._read())

    def _is_averaged(self, name: str, leaf: Any) -> bool:
        return isinstance(leaf, Param) or (name in self._plain and is_floating(leaf))

    def _cast_dtypes(self, dtype: Any) -> dict[Cell, Any]:
        flat = Flat(self.average)
        named, wider = zip(flat.names, flat.leaves), dtypes.widened(dtype)
        return {leaf: wider for name, leaf in named if self._is_averaged(name, leaf)}

    def __repr__(self) -> str:
        return f"EMA({type(self.average).__name__}, decay={self.decay})"
