"""Random bits: Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, SC 2011)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xpgrad.ops.elementwise import Elementwise

ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
PARITY = 0x1BD11BDA
_WORD = 0xFFFFFFFF


def threefry(wrap: Callable[[Any], Any], *words: Any) -> tuple[Any, Any]:
    """The hash of two words of key and two of counter. `wrap` keeps the low 32 bits of a number."""
    k0, k1, a, b = words
    keys = (k0, k1, k0 ^ k1 ^ PARITY)
    a, b = wrap(a + k0), wrap(b + k1)
    for group in range(1, 6):
        for bits in ROTATIONS[(group - 1) % 2]:
            a = wrap(a + b)
            b = (wrap(b << bits) | (b >> (32 - bits))) ^ a
        a = wrap(a + keys[group % 3])
        b = wrap(b + (keys[(group + 1) % 3] + group))
    return a, b


def _in_int64(xp: Any, key: Any, counter: Any) -> Any:
    """The words are held in masked int64, since not every library has unsigned arithmetic."""
    words = (x & _WORD for x in (key >> 32, key, counter >> 32, counter))
    high, low = threefry(lambda x: x & _WORD, *words)
    return (high << 32) | low


#: 64 random bits for each int64 key and counter. The high half is Threefry's first word.
random_bits = Elementwise("random_bits", definition=_in_int64)
