"""The Transformer, its two stacks, and their layers. Masks are those of `MultiheadAttention`."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from xpgrad import xp
from xpgrad._validation import count, one_of
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.nn import functional as F, init
from xpgrad.nn.functional.attention import causal_mask
from xpgrad.nn.functional.operands import on_device_of
from xpgrad.nn.layers.attention import MultiheadAttention
from xpgrad.nn.layers.dense import Linear
from xpgrad.nn.layers.dropouts import Dropout
from xpgrad.nn.layers.normalization import LayerNorm
from xpgrad.nn.module import Module, parameters
from xpgrad.placement import to_device

Activation: TypeAlias = str | Callable[[Array], Any]
Mask: TypeAlias = Array | None

_ACTIVATIONS: dict[str, Callable[[Array], Any]] = {"relu": F.relu, "gelu": F.gelu}


def _attend(
    layer: Module, mask: Mask, padding: Mask, is_causal: bool, x: Array, memory: Array | None = None
) -> Any:
    """Cross-attention to `memory`, or self-attention if that is None."""
    source = x if memory is None else memory
    masks = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": bool(is_causal)}
    return layer(x, source, source, need_weights=False, **masks)[0]


def _finite_padding(x: Array, padding: Array, batch_first: bool) -> Array:
    """Padded positions are computed too, so a NaN there would reach every weight's gradient."""
    mask = on_device_of("MultiheadAttention", x, "key_padding_mask", padding)
    padded = mask if mask.dtype == xp.bool else mask == -math.inf
    padded = padded.mT if padded.ndim == 2 and not batch_first else padded
    if padded.shape != x.shape[:-1]:  # The attention layer raises for this.
        return x
    return xp.where(padded[..., None] & ~xp.isfinite(x), 0, x)


class _Layer(Module):
    _reads_memory = False

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = True,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: Any = xp.float32,
    ) -> None:
        if not callable(activation):
            activation = _ACTIVATIONS[one_of("An activation's name", activation, _ACTIVATIONS)]
        attention = partial(
            MultiheadAttention, d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype
        )
        norm = partial(LayerNorm, d_model, eps=layer_norm_eps, bias=bias, dtype=dtype)
        self.self_attn = attention()
        if self._reads_memory:
            self.multihead_attn = attention()
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        self.norm1, self.norm2 = norm(), norm()
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        if self._reads_memory:
            self.norm3, self.dropout3 = norm(), Dropout(dropout)
        self.norm_first, self.activation = norm_first, activation

    def _input(self, x: Array, padding: Mask) -> Array:
        # Without the cast, the residual path would carry a wider dtype into the result.
        x = xp.astype(x, self.self_attn.out_proj.weight.dtype)
        return x if padding is None else _finite_padding(x, padding, self.self_attn.batch_first)

    def _residual(self, x: Array, block: Callable[[Array], Any], norm: Module, drop: Module) -> Any:
        return x + drop(block(norm(x))) if self.norm_first else norm(x + drop(block(x)))

    def _feed_forward(self, x: Array) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


class TransformerEncoderLayer(_Layer):
    """Self-attention and a feed-forward network, each with a residual connection and a norm."""

    def forward(
        self,
        src: Array,
        src_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool = False,
    ) -> Any:
        attend = partial(_attend, self.self_attn, src_mask, src_key_padding_mask, is_causal)
        x = self._input(src, src_key_padding_mask)
        x = self._residual(x, attend, self.norm1, self.dropout1)
        return self._residual(x, self._feed_forward, self.norm2, self.dropout2)


class TransformerDecoderLayer(_Layer):
    """An encoder layer that also attends to `memory`, between its two blocks."""

    _reads_memory = True

    def forward(
        self,
        tgt: Array,
        memory: Array,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Any:
        attend = partial(_attend, self.self_attn, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        masks = memory_mask, memory_key_padding_mask, memory_is_causal
        cross_attend = partial(_attend, self.multihead_attn, *masks, memory=xp.asarray(memory))
        x = self._input(tgt, tgt_key_padding_mask)
        x = self._residual(x, attend, self.norm1, self.dropout1)
        x = self._residual(x, cross_attend, self.norm2, self.dropout2)
        return self._residual(x, self._feed_forward, self.norm3, self.dropout3)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.layers = [copy.deepcopy(layer) for _ in range(count("num_layers", num_layers))]
        self.num_layers, self.norm = num_layers, norm

    def _run_layers(self, x: Array, *args: Any, **masks: Any) -> Any:
        for layer in self.layers:
            x = layer(x, *args, **masks)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """Copies of `encoder_layer` in a row, and then `norm`.

    `enable_nested_tensor` and `mask_check` choose among PyTorch's kernels, and have no effect here.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Array,
        mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool = False,
    ) -> Any:
        return self._run_layers(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=is_causal
        )


class TransformerDecoder(_Stack):
    """Copies of `decoder_layer` in a row, and then `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Array,
        memory: Array,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Any:
        return self._run_layers(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """An encoder of `src`, and a decoder of `tgt` that attends to it."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = True,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: Any = xp.float32,
    ) -> None:
        def parts(kind: type[_Layer], depth: int) -> tuple[Module, int, Module]:
            options = dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first
            layer = kind(d_model, nhead, *options, bias, dtype=dtype)
            return layer, depth, LayerNorm(d_model, eps=layer_norm_eps, bias=bias, dtype=dtype)

        if custom_encoder is None:
            custom_encoder = TransformerEncoder(*parts(TransformerEncoderLayer, num_encoder_layers))
        if custom_decoder is None:
            custom_decoder = TransformerDecoder(*parts(TransformerDecoderLayer, num_decoder_layers))
        self.encoder, self.decoder = custom_encoder, custom_decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for weight in parameters(self).values():
            if weight.ndim > 1:
                fresh = init.xavier_uniform(weight.shape, dtype=weight.dtype)
                weight.value = to_device(fresh, weight.device)

    def forward(
        self,
        src: Array,
        tgt: Array,
        src_mask: Mask = None,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        src_is_causal: bool = False,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Any:
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    @entry
    def generate_square_subsequent_mask(
        sz: int, device: Any = None, dtype: Any = xp.float32
    ) -> Array:
        """The causal mask as an array: minus infinity above the diagonal, and zero elsewhere."""
        return causal_mask(sz, sz, xp.float32 if dtype is None else dtype, device)
