"""From integers to vectors."""

from __future__ import annotations

from typing import Any, Self

from xpgrad import xp
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.cells import Param
from xpgrad.core.errors import located
from xpgrad.nn import init, module
from xpgrad.nn._operands import below, beside, count
from xpgrad.ops.indexing import gather


def _table(shape: tuple[int, ...], padding_idx: int | None) -> tuple[int, int, int | None]:
    """The rows and columns of a table, and its padding row counted from the front."""
    if len(shape) != 2:
        raise ValueError(located(f"An embedding needs a matrix, got the shape {shape}"))
    rows, columns = shape
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise IndexError(located(f"padding_idx {padding_idx} is out of range for {rows} rows"))
    return rows, columns, None if padding_idx is None else padding_idx % rows


@entry
def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> Array:
    """The rows of `weight` at the integers `input`. The row `padding_idx` gets no gradient.

    An index that is negative or too large raises `IndexError`.
    """
    given = xp.asarray(input)
    table = beside("embedding", given, "a weight", weight)
    rows, columns, padding = _table(table.shape, padding_idx)
    problem = f"Embedding index {{}} is out of range for axis 0 with size {rows}"
    positions = below("embedding", xp.reshape(given, (given.size,)), rows, problem)
    found = Array(gather(table._read(), positions._read()))
    if padding is not None:
        found = xp.where(positions[:, None] == padding, xp.stop_gradient(found), found)
    return xp.reshape(found, (*given.shape, columns))


@entry
def one_hot(input: Any, num_classes: int = -1) -> Array:
    """int64 with a new last axis, which is 1 at each label and 0 elsewhere.

    Without `num_classes` the greatest label sets its size, which `jit` cannot do.
    """
    labels = xp.asarray(input)
    if count("num_classes", num_classes, least=-1) == -1:
        num_classes = max(int(xp.max(labels)) + 1, 1)
    problem = f"Class label {{}} is out of range for {num_classes} classes"
    labels = below("one_hot", labels, num_classes, problem)
    return xp.astype(labels[..., None] == xp.arange(num_classes, device=labels.device), xp.int64)


class Embedding(module.Module):
    """A table of standard normal vectors. The row `padding_idx` starts as zeros and stays so."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: Any = xp.float32,
    ) -> None:
        shape = count("num_embeddings", num_embeddings), count("embedding_dim", embedding_dim)
        self._hold(init.normal(shape, dtype=dtype), padding_idx)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0

    def _hold(self, weight: Any, padding_idx: int | None) -> None:
        table = Param(weight)
        self.num_embeddings, self.embedding_dim, self.padding_idx = _table(table.shape, padding_idx)
        self.weight = table

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None
    ) -> Self:
        """A layer with a copy of the matrix `embeddings`, which by default is not trained."""
        layer = cls.__new__(cls)
        layer._hold(embeddings, padding_idx)
        return module.freeze(layer) if freeze else layer

    def forward(self, x: Array) -> Any:
        return embedding(x, self.weight, self.padding_idx)
