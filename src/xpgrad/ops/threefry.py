"""Random bits: Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, SC 2011)."""

from __future__ import annotations

from typing import Any

from xpgrad.ops.elementwise import Elementwise

ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
PARITY = 0x1BD11BDA
_WORD = 0xFFFFFFFF


def _threefry(xp: Any, key: Any, counter: Any) -> Any:
    # The 32-bit words are held in masked int64, since not every library has unsigned arithmetic.
    k0, k1 = (key >> 32) & _WORD, key & _WORD
    keys = (k0, k1, k0 ^ k1 ^ PARITY)
    a, b = ((counter >> 32) + k0) & _WORD, ((counter & _WORD) + k1) & _WORD
    for group in range(1, 6):
        for bits in ROTATIONS[(group - 1) % 2]:
            a = (a + b) & _WORD
            b = (((b << bits) & _WORD) | (b >> (32 - bits))) ^ a
        a = (a + keys[group % 3]) & _WORD
        b = (b + keys[(group + 1) % 3] + group) & _WORD
    return (a << 32) | b


#: 64 random bits for each int64 key and counter. The high half is Threefry's first word.
random_bits = Elementwise("random_bits", definition=_threefry)
