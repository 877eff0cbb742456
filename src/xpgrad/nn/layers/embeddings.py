"""Lookup tables and rotary position embeddings, as layers."""

from __future__ import annotations

from typing import Any, Self

from xpgrad import xp
from xpgrad._validation import count
from xpgrad.core.array import Array
from xpgrad.core.tree.cells import Param
from xpgrad.nn import functional as F, init, module
from xpgrad.nn.functional.embeddings import table_shape
from xpgrad.nn.module import Module


class Embedding(Module):
    """A table of standard normal vectors. The row `padding_idx` starts as zeros and stays so."""

    # Defaults of the class, so that a layer prints these only if it uses them.
    max_norm: float | None = None
    norm_type = 2.0
    scale_grad_by_freq = False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        dtype: Any = xp.float32,
    ) -> None:
        shape = count("num_embeddings", num_embeddings), count("embedding_dim", embedding_dim)
        self._set_table(
            init.normal(shape, dtype=dtype), padding_idx, max_norm, norm_type, scale_grad_by_freq
        )
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0

    def _set_table(self, weight: Any, padding_idx: int | None, *options: Any) -> None:
        table = Param(weight)
        rows, columns, padding_idx = table_shape(table.shape, padding_idx)
        self.num_embeddings, self.embedding_dim, self.padding_idx = rows, columns, padding_idx
        if options != (self.max_norm, self.norm_type, self.scale_grad_by_freq):
            self.max_norm, self.norm_type, self.scale_grad_by_freq = options
        self.weight = table

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """A layer with a copy of the matrix `embeddings`, which by default is not trained."""
        layer = cls.__new__(cls)
        layer._set_table(embeddings, padding_idx, max_norm, norm_type, scale_grad_by_freq)
        return module.freeze(layer) if freeze else layer

    def forward(self, input: Array) -> Any:
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq
        return F.embedding(input, self.weight, *options)


class RotaryEmbedding(Module):
    """`rotary_embedding` as a layer: `rotary(x, positions)` or `rotary(x, offset=n)`."""

    def __init__(
        self, rotary_dim: int | None = None, base: float = 10000.0, interleaved: bool = False
    ) -> None:
        self.rotary_dim, self.base, self.interleaved = rotary_dim, base, interleaved

    def forward(self, input: Array, positions: Any = None, *, offset: Any = 0) -> Any:
        return F.rotary_embedding(
            input,
            positions,
            offset=offset,
            rotary_dim=self.rotary_dim,
            base=self.base,
            interleaved=self.interleaved,
        )
