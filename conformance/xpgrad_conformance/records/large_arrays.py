"""Elementwise work, movement, sorting and drawing, on arrays that threads share."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy import inf, nan
from scipy import linalg, special

import xpgrad as xg
from xpgrad import nn, random, xp
from xpgrad.ops.threefry import random_bits
from xpgrad_conformance.cases import Case, Function, Record, as_numpy, fact, large, record
from xpgrad_conformance.inputs import Draw, plane, real, signed, single, whole


def _in_both(name: str, function: Function, *cases: Case) -> Record:
    """The record of a function whose first argument is a namespace."""
    return record(name, cases, partial(function, np), partial(function, xp))


def _masked(lib: Any, x: Any, y: Any) -> Any:
    """The backward pass keeps the comparison, in place of the wider value that it looks at."""
    z = x * y + 0.5
    return lib.tanh(lib.where(z > 0, z, 0.0) * y)


def _bent(lib: Any, x: Any) -> Any:
    """Each index is straight only along some stretches of a row."""
    padded = lib.pad(x, ((1, 2), (5, 3)))
    stencil = padded[:-3, :-8] - 2 * padded[3:, 8:] + 4 * padded[1:-2, 5:-3]
    return stencil, lib.roll(x, 37, axis=1) + 2 * lib.flip(x, axis=1), lib.tile(x[:, :131], (1, 9))


def _stencil(x: Any, y: Any) -> Any:
    """The product is computed at each place, and a GPU's wide loads serve the neighbours too."""
    z = x * y
    return z[1:, :-8] - 2 * z[:-1, 1:-7] + 4 * z[:-1, :-8] + 8 * z[1:, 8:]


def _joined(lib: Any, x: Any, y: Any) -> Any:
    return lib.concat([x, y[:, ::-2], x * 2], axis=1), lib.stack([x, -x], axis=-1)


def _orders(x: Any, descending: bool = False) -> Any:
    return xp.argsort(x, descending=descending), xp.sort(x, descending=descending)


def _orders_by_rank(x: Any, descending: bool = False) -> Any:
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if descending else ranks, stable=True)
    return order, np.take_along_axis(x, order, -1)


def _best_by_rank(x: Any, k: int) -> Any:
    order, values = _orders_by_rank(x, descending=True)
    return values[..., :k], order[..., :k]


def _among(numbers: list[float], shape: tuple[int, ...], dtype: str) -> Draw:
    return Draw(lambda rng: rng.choice(np.array(numbers, dtype), shape))


def _with_a_nan(dtype: str) -> Draw:
    return Draw(lambda rng: rng.permutation([nan, *range(-4104, 4104)]).astype(dtype) + 0.5)


def _added_at(x: Any, positions: Any, rows: Any) -> Any:
    np.add.at(x, positions, rows)
    return x


def _greatest_at(x: Any, positions: Any, rows: Any) -> Any:
    np.maximum.at(x, positions, rows)
    return x


def _assigned(x: Any, positions: Any, rows: Any) -> Any:
    x = x.copy()
    x[positions] = rows
    return x


def _drawn_at_once(count: int) -> Any:
    """Whether one long draw has the numbers of many short ones, whose records know them."""
    key, counters = random.key(7), xp.arange(count)

    def bits(counters: Any) -> Any:
        return xg.Array(random_bits(key._read(), counters._read()))

    parts = [
        bits(counters[start : min(start + 30_011, count)]) for start in range(0, count, 30_011)
    ]
    return xp.all(bits(counters) == xp.concat(parts))


def _drawn_by_lanes(count: int) -> Any:
    """Whether a long draw with many keys has the numbers of each key alone."""
    keys, draw = random.split(random.key(7), 3), partial(random.uniform, shape=(count,))
    return xp.all(xg.vmap(draw)(keys) == xp.stack([draw(keys[n]) for n in range(3)]))


def _solved(a: Any, b: Any, lower: bool) -> Any:
    return np.stack([linalg.solve_triangular(*pair, lower=lower) for pair in zip(a, b)])


def _dominant(shape: tuple[int, ...]) -> Draw:
    return Draw(lambda rng: rng.uniform(-0.1, 0.1, shape) + 3 * np.eye(shape[-1]), ordinary=True)


#: They differ in their last bits alone, which a sort drops to make room for the positions.
CLOSE = [-1e300, 1e300, *(1 + n * 2.0**-52 for n in range(40))]
ODD = [nan, -nan, inf, -inf, 0.0, -0.0, 1e-30, -1e-30, 1.5, -1.5, 3e38, -3e38]

RECORDS = [
    _in_both(
        "shared-loop",
        lambda lib, x, y: lib.exp(x) * y + x,
        large("flat", single(100_003, -1, 1), single(100_003)),
        large("by-rows", single((7, 10_007), -1, 1), single(10_007)),
        large("by-columns", real((10_007, 7), -1, 1), real((10_007, 1))),
        large("packed", single((521, 264), -1, 1), single(264)).value_only(),
        *(
            large(d, real(n, 0, 1, d), real(n, 0, 1, d)).value_only()
            for d, n in [("float16", 70_001), ("bfloat16", 262_152)]
        ),
        large("complex", plane(20_011), plane(20_011)).value_only(),
    ),
    _in_both(
        "shared-library-calls",
        lambda lib, x: lib.atan(x) + lib.tan(x / 2),
        large("float64", real(20_011)).value_only(),
    ),
    as_numpy(
        "shared-integers",
        lambda x, y: (x * y + (x >> 1), x < y),
        [large(d, *[whole(70_001, -99, 99, d)] * 2) for d in ("int8", "int64")],
    ),
    # On a GPU, a thread keeps what is the same in every row for several of them.
    as_numpy(
        "same-in-every-row",
        lambda x, a, b, c: (x * a + b) * c,
        [large("int8", signed((2060, 1032), "int8"), *[signed(1032, "int8")] * 3)],
    ),
    _in_both("kept-mask", _masked, large("float32", *[signed((67, 131))] * 2)),
    as_numpy(
        "transposing",
        lambda x, *axes: x.transpose(axes) * 2,
        [
            large("matrix", single((523, 307)), 1, 0).value_only(),
            large("channels-last", real((3, 37, 19, 23)), 0, 2, 3, 1),
        ],
    ),
    _in_both("bent-indices", _bent, large("float32", signed((19, 1031)))),
    as_numpy("stencil", _stencil, [large("packed", *[signed((263, 520))] * 2).value_only()]),
    # The indices of so long a loop are not worked out ahead, and it has a launch to itself.
    _in_both(
        "long-roll", lambda lib, x: lib.roll(x, 37), large("int8", signed(2**22 + 15, "int8"))
    ),
    _in_both("long-join", _joined, large("float32", signed((37, 523)), signed((37, 1031)))),
    record(
        "long-sort",
        [
            large("float32", single((3, 4099))).value_only(),
            large("float64", real(10_007), descending=True).value_only(),
            large("non-finite", _among(ODD, (2, 4099), "float32")).value_only(),
            large("float64-non-finite", _among(ODD, (2, 4099), "float64")).value_only(),
            # With no ties, the order of the keys is final.
            *(large(f"{x}-one-nan", _with_a_nan(x)).value_only() for x in ("float32", "float64")),
            large("last-bits", _among(CLOSE, (2, 4099), "float64")).value_only(),
            large("int32", whole((263, 37), -(2**31), 2**31, "int32")),
            large("int64", whole(8209, -(2**63), 2**63 - 1)),
            large("lowest-bits", _among([-(2**62), 2**62, *range(40)], (2, 4099), "int64")),
            large("unsigned", _among([0, *range(2**64 - 40, 2**64)], (2, 4099), "uint64")),
            large("tied", whole(8209, -9, 9), descending=True),
            large("short-rows", whole((1031, 11), -9, 9)),
            large("narrow", whole(8209, -999, 999, "int16")),
            large("network", _among(ODD, (11, 1031), "float32")).value_only(),
            large("network-last-bits", _among(CLOSE, (11, 263), "float64")).value_only(),
            large("falling", Draw(lambda rng: np.arange(8209, 0, -1))),
            large("long-runs", Draw(lambda rng: np.arange(8209) // 3 % 101)),
        ],
        _orders_by_rank,
        _orders,
    ),
    record(
        "long-top-k",
        [
            large("logits", single(50_257), 40).value_only(),
            large("rows", whole((1031, 67), -99, 99), 3),
            large("non-finite", _among(ODD, (3, 4099), "float64"), 509).value_only(),
            large("most", whole((5, 1031), -999, 999, "int16"), 701),
        ],
        _best_by_rank,
        xp.top_k,
    ),
    _in_both(
        "long-running-sum",
        lambda lib, x, axis: lib.cumulative_sum(x, axis=axis),
        large("row", signed(70_001), 0),
        large("middle", signed((3, 1031, 5)), 1),
        large("columns", signed((67, 263)), 0),
    ),
    _in_both(
        "long-search",
        lambda lib, x, wanted: lib.searchsorted(lib.sort(x), wanted),
        large("tied", whole(10_007, 0, 3000), whole(4099, -9, 3009)),
    ),
    record(
        "long-lookup",
        [large("rows", whole((7, 1031), 0, 263), signed((263, 19)))],
        lambda indices, table: table[indices],
        nn.embedding,
    ),
    record(
        "long-scatter",
        [
            large("crowded", signed(3), whole(40_009, 0, 3), signed(40_009)),
            large("sparse", signed((10_007, 19)), whole(1031, 0, 10_007), signed((1031, 19))),
            large("float64", real(263), whole(10_007, 0, 263), real(10_007)).value_only(),
            large("int64", whole(263), whole(10_007, 0, 263), whole(10_007)),
            large("complex", plane(263), whole(10_007, 0, 263), plane(10_007)).value_only(),
        ],
        _added_at,
        xp.scatter_add,
    ),
    record(
        "long-scatter-max",
        [large("rows", single(1031), whole(10_007, 0, 1031), single(10_007)).value_only()],
        _greatest_at,
        xp.scatter_max,
    ),
    as_numpy(
        "long-assignment",
        _assigned,
        [large("repeated", signed((1031, 5)), whole(4099, 0, 1031), signed((4099, 5)))],
    ),
    fact("long-draw", _drawn_at_once, large("blocks", 70_001).gives(np.True_)),
    fact("long-draws-of-lanes", _drawn_by_lanes, large("blocks", 30_011).gives(np.True_)),
    _in_both(
        "long-fourier",
        lambda lib, x: lib.fft.irfft(lib.fft.rfft(x) ** 2, n=x.shape[1]) / x.shape[1],
        large("prime", real((3, 1031))),
    ),
    record(
        "large-triangle",
        [
            large(f"lower-{x}", _dominant((2, 67, 67)), real((2, 67, 5)), lower=x)
            for x in (True, False)
        ],
        _solved,
        xp.linalg.solve_triangular,
    ),
    # Beyond 4,096 elements, the derivative by a shape takes its nodes a few at a time.
    record(
        "long-quadrature",
        [large("gammainc", real(4099, 0.5, 4), 1.5).lightly()],
        special.gammainc,
        xp.special.gammainc,
    ),
]
