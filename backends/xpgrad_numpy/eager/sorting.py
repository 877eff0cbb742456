"""A stable sort by way of NumPy's unstable one, which has vector instructions, and top-k."""

from __future__ import annotations

import numpy as np

from xpgrad.core.backend import Native

#: Fewer elements than these, in all or in a row, do not repay making the keys.
_FEWEST, _SHORTEST = 2**13, 32
#: Rows whose runs are so long on average are sooner merged.
_LONG_RUN = 16


def _keys(x: Native) -> Native:
    """Unsigned integers in the same order, from zero up. Zeros are equal, and NaN is greatest."""
    if x.dtype.kind == "f":
        signed, is_nan = np.dtype(f"i{x.itemsize}"), np.isnan(x)
        size = np.abs(x).view(signed)
        x = size * (1 - 2 * (x < 0).view(np.int8))
        x[is_nan] = np.iinfo(signed).max
    return np.subtract(x, x.min(), dtype=np.uint64, casting="unsafe")


def _has_long_runs(x: Native) -> bool:
    falls = np.count_nonzero(x[..., 1:] < x[..., :-1])
    return bool(min(falls, x.size - falls) * _LONG_RUN < x.size)


def argsort(x: Native) -> Native:
    """Along the last axis. Each key carries its position in its low bits, which settles ties."""
    length = x.shape[-1]
    # NumPy sorts narrower integers by their digits.
    if x.size < _FEWEST or length < _SHORTEST or x.itemsize < 4 or _has_long_runs(x):
        return np.argsort(x, kind="stable")
    keys, places = _keys(x), (length - 1).bit_length()
    dropped = max(int(keys.max()).bit_length() + places - 64, 0)
    keys >>= dropped
    keys <<= places
    keys |= np.arange(length, dtype=np.uint64)
    keys.sort()
    order = keys.view(np.int64) & (2**places - 1)
    keys >>= places
    if dropped and (keys[..., 1:] == keys[..., :-1]).any():  # They may differ in what was dropped.
        amended = np.argsort(np.take_along_axis(x, order, -1), kind="stable")
        return np.take_along_axis(order, amended, -1)
    return order


def top_k(x: Native, *, k: int) -> Native:
    """Along the last axis. If few are wanted, it finds them first, and sorts only those."""
    length = x.shape[-1]
    if x.size < _FEWEST or length < _SHORTEST or 4 * k > length:
        return (length - 1) - argsort(x[..., ::-1])[..., : -k - 1 : -1]
    last = np.partition(x, length - k)[..., length - k, None]
    is_chosen = ~(x < last)
    if np.count_nonzero(is_chosen) * length > k * x.size:  # The earliest ties fill the last places.
        is_tied = (x == last) | (np.isnan(x) & np.isnan(last))
        is_chosen &= ~(is_tied | np.isnan(last))
        room = k - np.count_nonzero(is_chosen, axis=-1, keepdims=True)
        is_chosen |= is_tied & (np.cumsum(is_tied, axis=-1) <= room)
    chosen = np.flatnonzero(is_chosen).reshape(*x.shape[:-1], k) % length
    return np.take_along_axis(chosen, top_k(np.take_along_axis(x, chosen, -1), k=k), -1)
