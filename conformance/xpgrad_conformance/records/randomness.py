"""Random numbers. A seed must give the same draws on every device, so the oracles give them too."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy import inf

import xpgrad as xg
from xpgrad import random, xp
from xpgrad.ops.threefry import random_bits
from xpgrad_conformance.cases import Case, Function, Record, case, fact, record
from xpgrad_conformance.inputs import HALVES, exact, extremes, limits_of, pairs, real, single

# The oracles, in Python's own integers


def _threefry(key: int, counter: int) -> int:
    """Threefry-2x32 with 20 rounds, with each pair of words packed high word first."""
    keys = list(divmod(key % 2**64, 2**32))
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = divmod(counter % 2**64, 2**32)
    for turn in range(21):
        if turn % 4 == 0:
            n = turn // 4
            a, b = (a + keys[n % 3]) % 2**32, (b + keys[(n + 1) % 3] + n) % 2**32
        if turn < 20:
            rotation = (13, 15, 26, 6, 17, 29, 16, 24)[turn % 8]
            a = (a + b) % 2**32
            b = a ^ (b << rotation | b >> 32 - rotation) % 2**32
    return a << 32 | b


def _signed(words: Any) -> Any:
    return np.array(words, np.uint64).astype(np.int64)


def _split(key: int, n: int = 2) -> list[int]:
    return [_threefry(key, -3 - i) for i in range(n)]


def _fold_in(key: int, data: int) -> int:
    return _threefry(_threefry(key, -1), data)


def _bits(key: int, shape: tuple[int, ...], count: int = 63) -> Any:
    words = [_threefry(key, i) >> 64 - count for i in range(math.prod(shape))]
    return np.array(words, np.int64).reshape(shape)


def _uniform(key: int, shape: tuple[int, ...] = (), dtype: Any = np.float32) -> Any:
    digits = limits_of(dtype).nmant + 1
    return np.asarray(_bits(key, shape, digits) / 2**digits, dtype)


def _normal(key: int, shape: tuple[int, ...] = (), dtype: Any = np.float32) -> Any:
    u, v = (_uniform(half, shape, dtype).astype(np.float64) for half in _split(key))
    return np.asarray(np.sqrt(-2 * np.log1p(-u)) * np.cos(2 * np.pi * v), dtype)


def _bernoulli(key: int, p: Any, shape: tuple[int, ...] | None = None) -> Any:
    return _uniform(key, np.shape(p) if shape is None else shape, np.float64) < p


def _integers(key: int, shape: tuple[int, ...], low: int, high: int) -> Any:
    if high - low <= 2**32:
        return _bits(key, shape) % (high - low) + low
    heads, tails = (_bits(half, shape).ravel().tolist() for half in _split(key))
    # The 32 low bits of the tail follow the head, lowest first.
    long = [head << 32 | int(f"{tail % 2**32:032b}"[::-1], 2) for head, tail in zip(heads, tails)]
    return np.array([number % (high - low) + low for number in long]).reshape(shape)


def _categorical(key: int, logits: Any, axis: int = -1, shape: Any = None) -> Any:
    logits = np.moveaxis(logits, axis, -1)
    noise = _uniform(key, (*(shape or logits.shape[:-1]), logits.shape[-1]), np.float64)
    return np.argmax(logits - np.log(-np.log(noise)), axis=-1)


def _permutation(key: int, x: Any, axis: int = 0) -> Any:
    x = np.arange(x) if isinstance(x, int) else x
    return np.take(x, np.argsort(_bits(key, (x.shape[axis],)), stable=True), axis)


# The records


def drawing(
    name: str, cases: Iterable[Case], oracle: Function, draw: Function | None = None
) -> Record:
    """The first argument of each case is a seed. `draw` gets its key."""
    function = draw or getattr(random, name)
    return record(
        f"random.{name}",
        cases,
        oracle,
        lambda seed, *args, **options: function(random.key(seed), *args, **options),
    )


def _draw_from_each(keys: Any) -> Any:
    return tuple(random.uniform(key) for key in keys)


def _moments(x: Any) -> Any:
    """The mean and the variance, to one decimal place."""
    return xp.astype(xp.round(10 * xp.stack([xp.mean(x), xp.var(x)])), xp.int64)


#: Traced under `jit`, where a plain integer would be a constant.
SEED = np.int64(42)
REAL = [
    case("float32", SEED, (3, 101)),
    case("float64", SEED, (301,), np.float64),
    case("0-d", 7),
    case("empty", 7, (0, 2)),
    case("integers", 7, (2,), np.int32).raises(TypeError),
]
#: The known-answer vectors published with Random123: keys, counters and results.
PUBLISHED = (
    _signed([0, 0xFFFFFFFF_FFFFFFFF, 0x13198A2E_03707344]),
    _signed([0, 0xFFFFFFFF_FFFFFFFF, 0x243F6A88_85A308D3]),
    _signed([0x6B200159_99BA4EFE, 0x1CB996FC_BB002BE7, 0xC4923A9C_483DF7A0]),
)

RECORDS = [
    record(
        "threefry",
        [
            case("published", *PUBLISHED[:2]).gives(PUBLISHED[2]),
            case("extremes", *pairs(extremes("int64"))),
        ],
        lambda keys, counters: _signed(np.frompyfunc(_threefry, 2, 1)(keys, counters)),
        lambda keys, counters: xg.Array(random_bits(keys._read(), counters._read())),
        runs="random_bits",
    ),
    drawing("uniform", [*REAL, *(case(d, SEED, (301,), d) for d in HALVES)], _uniform),
    drawing("normal", REAL, _normal),
    drawing(
        "bernoulli",
        [
            case("scalar", SEED, 0.3, (301,)),
            case("array", SEED, exact([0.0, 0.2, 0.8, 1.0]), (9, 4)),
            case("impossible", 7, 1.5).raises(ValueError),
        ],
        _bernoulli,
    ),
    drawing(
        "integers",
        [
            case("narrow", SEED, (301,), -3, 10),
            case("wide", SEED, (5,), -(2**61), 2**62 + 1),
            case("no-range", 7, (2,), 3, 3).raises(ValueError),
        ],
        _integers,
    ),
    drawing(
        "categorical",
        [
            case("columns", SEED, single((4, 70)), 0),
            case("impossible-class", SEED, exact([0, -inf, 1]), shape=(99,)),
        ],
        _categorical,
    ),
    drawing(
        "permutation",
        [case("count", SEED, 301), case("columns", 7, real((2, 5)), 1), case("empty", 7, 0)],
        _permutation,
    ),
    drawing(
        "key",
        [case("negative", -1), case("largest", 2**64 - 1), case("float", 0.5).raises(TypeError)],
        _uniform,
        random.uniform,
    ),
    drawing(
        "split",
        [case("three", SEED, 3)],
        lambda key, n: tuple(map(_uniform, _split(key, n))),
        lambda key, n: _draw_from_each(random.split(key, n)),
    ),
    drawing(
        "fold_in",
        [case("constant", SEED, 5), case("traced", 7, np.int64(-5))],
        lambda key, data: _uniform(_fold_in(key, data)),
        lambda key, data: random.uniform(random.fold_in(key, data)),
    ),
    # The oracles above follow the same recipes. These hold the recipes to the distributions.
    fact(
        "moments",
        lambda name, *args: _moments(getattr(random, name)(random.key(0), *args)),
        case("uniform", "uniform", (20_000,)).gives([5, 1]),
        case("normal", "normal", (20_000,)).gives([0, 10]),
        case("bernoulli", "bernoulli", 0.3, (20_000,)).gives([3, 2]),
        case("integers", "integers", (20_000,), 0, 3).gives([10, 7]),
        case("categorical", "categorical", np.log([0.7, 0.2, 0.1]), -1, (20_000,)).gives([4, 4]),
    ),
]
