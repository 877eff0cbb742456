"""Keys, and the one implicit stream of them."""

from __future__ import annotations

import operator
import os
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array, Key
from xpgrad.core.context import StreamPosition, context, scoped
from xpgrad.core.devices import NOWHERE
from xpgrad.core.errors import located
from xpgrad.core.forks import ForkSafeLock, after_fork, around_fork
from xpgrad.core.interrupts import block
from xpgrad.core.transactions.transaction import Transaction, atomic
from xpgrad.core.tree.cells import State
from xpgrad.core.values import Value, from_host, literal
from xpgrad.ops.elementwise import add
from xpgrad.ops.movement import cast
from xpgrad.ops.threefry import random_bits
from xpgrad.transforms.arguments import leaf_value

# Draws count up from zero. Everything else that a key is hashed with is negative, so that no
# derived key repeats the bits of a draw.
_FOLD = -1
_STREAM = -2
_SPLIT = -3


def bits_of(key: Array) -> Value:
    """The 64 bits of a single key."""
    if not isinstance(key, Key):
        repair = (
            "Make one with xg.random.key(seed) or xg.random.next_key(). "
            "If x is a key that was kept as a plain array, xg.random.key(x) restores it."
        )
        raise TypeError(located(f"Expected a random key, got {type(key).__name__}", repair))
    if key.shape:
        raise ValueError(located(f"Expected one key, got an array of them with shape {key.shape}"))
    return key._read()


def _word(number: Any) -> Value:
    """An integer as 64 bits. A plain one belongs to no device."""
    if isinstance(number, (int, np.integer)):
        if not -(2**63) <= number < 2**64:
            raise ValueError(located(f"Expected an integer of at most 64 bits, got {number}"))
        return literal((int(number) + 2**63) % 2**64 - 2**63, dtypes.int64)
    if getattr(number, "shape", None) != () or (value := leaf_value(number)).dtype.kind not in "iu":
        raise TypeError(located(f"Expected one integer, got {number!r}"))
    return cast(value, dtypes.int64)


def key(seed: Any) -> Key:
    """The key for an integer `seed`."""
    return Key(_word(seed))


def split(key: Array, n: int = 2) -> Key:
    """An array of `n` new keys, independent of each other and of `key`."""
    if operator.index(n) < 0:
        raise ValueError(located(f"Cannot split a key into {n}"))
    return Key(random_bits(bits_of(key), from_host(_SPLIT - np.arange(n), dtypes.int64)))


def fold_in(key: Array, data: Any) -> Key:
    """A new key that depends on `key` and on the integer `data`."""
    return Key(random_bits(random_bits(bits_of(key), _word(_FOLD)), _word(data)))


class _Stream(State):
    """The position of the implicit stream. Concurrent calls must not draw the same keys.

    A call's writes reach other threads only when it commits. So a call checks the position out, and
    leaves a distant one for other threads. If none has used that, the call's own end position
    replaces it.
    """

    __slots__ = ()
    _is_lent = True
    _turns = ForkSafeLock(threading.RLock)
    #: 2**64 over the golden ratio, whose multiples stay as far apart as any can.
    _jump = _word(0x9E3779B97F4A7C15)

    def _load(self) -> Value:
        return context.stream.value if context.stream else self._value

    def _check_out(self, transaction: Transaction) -> Value:
        if context.stream is not None:
            return context.stream.value

        def take_back(end: Value | None) -> None:
            with self._turns.lock:
                if self._value is distant:
                    self._value = end or start

        with self._turns.lock:
            start = self._value
            distant = add.evaluate((start, self._jump), {})
            transaction.loans[self], self._value = take_back, distant
        return start

    def _store(self, value: Value) -> None:
        if context.stream is not None:
            context.stream.value = value
            return
        with self._turns.lock:
            self._value = value


#: Unseeded, it differs from process to process.
_stream = _Stream._holding(_word(int.from_bytes(os.urandom(8))))


#: How many forks there have been at each position of the stream since it was seeded.
_forks: Counter[int] = Counter()
#: For each thread, the count in `_forks` at its latest fork.
_fork_numbers: dict[int, int] = {}


def _position() -> int:
    return int(_stream._load().concrete("Forking").data)


def _count_fork() -> None:
    with _stream._turns.lock:
        _forks[position := _position()] += 1
        _fork_numbers[threading.get_ident()] = _forks[position]


def _reseed_child() -> None:
    """Gives a forked process a stream of its own. A primitive would load a backend in each one."""
    origin = f"{_position()} {_fork_numbers[threading.get_ident()]}"
    _stream._value = _word(random.Random(origin).getrandbits(64))  # It hashes a string.
    if context.stream:
        context.stream.value = _stream._value


around_fork(_count_fork, lambda: None)
after_fork(_reseed_child)


def next_key() -> Key:
    """A fresh key from the implicit stream, which layers use too. Under `jit`, fresh each call."""
    with atomic():
        position = _stream._read()
        _stream._write(position + 1)
    key = Key(random_bits(position, _word(_STREAM)))
    for index in context.batch_indices:
        key = fold_in(key, Array(index))
    return key


@block
def own_stream(key: Array) -> Iterator[Callable[[int], None]]:
    """Has this thread draw from the stream of `key`, and leaves the implicit one as it is.

    It yields a function that jumps to the start of a numbered segment of 2**32 keys.
    """
    start, before = int(bits_of(key).host("Seeding")), _stream._read()
    with scoped(stream=StreamPosition(before)):
        try:
            yield lambda segment: _stream._write(_word((start + (segment << 32)) % 2**64))
        finally:
            _stream._write(before)  # A running call has its own copy of the position.


def seed(n: int) -> None:
    """Sets the implicit stream, so that all that is drawn from it from now on repeats."""
    # Hashed, since otherwise the stream of one seed would run into that of the next.
    set_state(fold_in(key(n), 0))
    _forks.clear()


def get_state() -> Key:
    """The state of the implicit stream, for `set_state`."""
    return Key(_stream._read())


def set_state(state: Array) -> None:
    """Puts the implicit stream back to a state from `get_state`."""
    value = bits_of(state)
    if value.device is not NOWHERE:
        value = from_host(value.host("Seeding"), dtypes.int64)
    _stream._write(value)
