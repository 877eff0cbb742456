"""Pooling and interpolation."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import numpy as np
from numpy import inf, nan

from xpgrad import nn
from xpgrad_conformance.cases import Function, case, record
from xpgrad_conformance.inputs import HALVES, exact, real, single, whole

# The oracles. They list the positions that each window covers, one axis at a time.


def _sliding(size: int, k: int, step: int, padding: int, gap: int, ceil_mode: bool) -> list[Any]:
    room = size + 2 * padding - gap * (k - 1)
    starts = range(0, min(room + step - 1, size + padding) if ceil_mode else room, step)
    return [start - padding + gap * np.arange(k) for start in starts]


def _adaptive(size: int, count: int) -> list[Any]:
    return [np.arange(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


def _each_window(x: Any, windows: list[list[Any]], reduce: Function) -> Any:
    """`reduce(values, positions, window)` gets what lies inside `x`, along a last axis."""
    lead, size = x.shape[: -len(windows)], x.shape[-len(windows) :]
    flat, results = x.reshape(*lead, np.prod(size)), []
    for window in itertools.product(*windows):
        inside = [part[(part >= 0) & (part < n)] for part, n in zip(window, size)]
        positions = np.ravel_multi_index(np.ix_(*inside), size).ravel()
        results.append(reduce(flat[..., positions], positions, window))
    return np.stack(results, -1).reshape(*lead, *map(len, windows))


def _maxima(x: Any, windows: list[list[Any]], return_indices: bool) -> Any:
    top = _each_window(x, windows, lambda values, *_: values.max(-1))
    if not return_indices:
        return top
    return top, _each_window(x, windows, lambda values, positions, _: positions[values.argmax(-1)])


def _max_pool(
    rank: int,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    axes = np.broadcast(
        x.shape[-rank:], kernel_size, stride or kernel_size, padding, dilation, ceil_mode
    )
    return _maxima(x, list(itertools.starmap(_sliding, axes)), return_indices)


def _avg_pool(
    rank: int,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int = 0,
) -> Any:
    def mean(values: Any, positions: Any, window: Any) -> Any:
        padded = np.prod([np.sum(part < n + padding) for part, n in zip(window, x.shape[-rank:])])
        return values.sum(-1) / (
            divisor_override or (padded if count_include_pad else len(positions))
        )

    axes = np.broadcast(x.shape[-rank:], kernel_size, stride or kernel_size, padding, 1, ceil_mode)
    return _each_window(x, list(itertools.starmap(_sliding, axes)), mean)


def _adaptive_max_pool(rank: int, x: Any, output_size: Any, return_indices: bool = False) -> Any:
    axes = np.broadcast(x.shape[-rank:], output_size)
    return _maxima(x, list(itertools.starmap(_adaptive, axes)), return_indices)


def _adaptive_avg_pool(rank: int, x: Any, output_size: Any) -> Any:
    axes = np.broadcast(x.shape[-rank:], output_size)
    windows = [_adaptive(size, count or size) for size, count in axes]
    return _each_window(x, windows, lambda values, *_: values.mean(-1))


def _interpolate(
    x: Any,
    size: Any = None,
    scale_factor: float = 0.0,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Any:
    if mode == "area":
        return _adaptive_avg_pool(len(size), x, size)
    for axis, count in enumerate(size or [int(n * scale_factor) for n in x.shape[2:]], 2):
        n = x.shape[axis]
        step = 1 / scale_factor if scale_factor else n / count
        centres = (np.arange(count) + 0.5) * step - 0.5
        if mode.startswith("nearest"):
            places = np.arange(count) * n // count if mode == "nearest" else centres + 0.5
            x = np.take(x, places.astype(int), axis)
        elif antialias:  # A triangle as wide as the step.
            shares = np.maximum(1 - abs(np.arange(n) - centres[:, None]) / max(step, 1), 0)
            x = np.apply_along_axis(partial(np.matmul, shares / shares.sum(1)[:, None]), axis, x)
        else:
            places = np.linspace(0, n - 1, count) if align_corners else centres
            x = np.apply_along_axis(partial(np.interp, places, np.arange(n)), axis, x)
    return x


def _layer(name: str) -> Function:
    return lambda x, *args, **options: getattr(nn, name)(*args, **options)(x)


IMAGES, VOLUME = real((1, 2, 5, 6)), single((1, 2, 3, 4))
MAX_POOL = [
    [
        case("ties", exact([[3.0, 3, 3, 1]]), 2, 1).has_gradient([[1, 1, 1, 0]]),
        case("nan", exact([[nan, nan, 1, nan, 5, 2]]), 3, return_indices=True)
        .gives((exact([[nan, nan]]), exact([[1, 3]])))
        .has_gradient([[0, 1, 0, 1, 0, 0]]),
        case("minus-infinity", exact([[-inf] * 3]), 3, 2, 1).has_gradient([[1, 1, 0]]),
        case("long", real((1, 40)), 35, 1, return_indices=True),
        case("long-tiles", real((1, 71)), 35, return_indices=True).lightly(),
        case("long-dilated", real((1, 105)), 35, dilation=2).lightly(),
        case("ceil-drops-a-window", real((1, 5)), 2, 2, 1, ceil_mode=True).lightly(),
    ],
    [
        case("options", IMAGES, (3, 2), 2, (1, 0), (1, 2), True, True),
        case("integers", whole((2, 4, 5), -9, -6, "int8"), 2, padding=1, return_indices=True),
        *(case(dtype, whole((1, 4, 5), dtype=dtype), 2) for dtype in HALVES),
        case("no-samples", real((0, 2, 4, 4)), 2),
        case("small", IMAGES, 6).raises(ValueError, "kernel spans"),
        case("padding", IMAGES, 3, padding=2).raises(ValueError, "at most half"),
    ],
    [case("float32", VOLUME, 2)],
]
AVG_POOL = [
    [case("gaps", real((2, 8)), 2, 3), case("long", real((1, 40)), 35, 1)],
    [
        case("options", IMAGES, 3, 2, 1, ceil_mode=True),
        case("without-padding", IMAGES, 2, 2, 1, count_include_pad=False),
        case("large-sum", np.full((1, 2, 2), 6e4, "float16"), 2),
    ],
    [case("divisor", VOLUME, 2, divisor_override=3)],
]
ADAPTIVE_MAX_POOL = [
    [case("global-ties", whole((2, 40), 0, 3, "float32"), 1, True)],
    [case("uneven", IMAGES, (3, 4), True)],
    [case("float32", VOLUME, (1, 3, 2))],
]
ADAPTIVE_AVG_POOL = [
    [case("larger", real((2, 3)), 5)],
    [case("global", single((2, 3, 7, 7)), 1), case("kept-axis", IMAGES, (None, 2)).lightly()],
    [case("mixed", VOLUME, 2)],
]

RECORDS = [
    record(
        "nn.interpolate",
        [
            case("nearest", IMAGES, (10, 4)),
            case("labels", whole((1, 1, 3), 0, 9, "uint8"), (7,)),
            case("bilinear", IMAGES, (7, 4), mode="bilinear"),
            case("by-a-factor", IMAGES, scale_factor=1.3, mode="bilinear").lightly(),
            case("smoothed", IMAGES, (2, 4), mode="bilinear", antialias=True).lightly(),
            case("area", IMAGES, (2, 4), mode="area").lightly(),
            case("nearest-exact", IMAGES, (3, 5), mode="nearest-exact").lightly(),
            case("bicubic", exact([[[[0.0, 1]]]]), (1, 4), mode="bicubic").gives(
                np.array([[[[-27, 58, 198, 283]]]]) / 256
            ),
            case("rank", real((1, 2, 3)), 4, mode="bilinear").raises(ValueError, "2 spatial axes"),
        ],
        _interpolate,
        runs="resample",
    ),
    record(
        "nn.Upsample",
        [case("corners", VOLUME, (4, 3), mode="bilinear", align_corners=True)],
        _interpolate,
        _layer("Upsample"),
    ),
]
FAMILIES: list[tuple[str, Function, Any, str]] = [
    ("max_pool", _max_pool, MAX_POOL, "max_pool"),
    ("avg_pool", _avg_pool, AVG_POOL, "sum_pool"),
    ("adaptive_max_pool", _adaptive_max_pool, ADAPTIVE_MAX_POOL, ""),
    ("adaptive_avg_pool", _adaptive_avg_pool, ADAPTIVE_AVG_POOL, ""),
]
for (family, of_rank, cases, runs), rank in itertools.product(FAMILIES, (1, 2, 3)):
    layer, oracle = f"{family.title().replace('_', '')}{rank}d", partial(of_rank, rank)
    RECORDS += [
        record(f"nn.{family}{rank}d", cases[rank - 1], oracle, runs=runs),
        record(
            f"nn.{layer}",
            [case("float32", single((1, 4, 2, 2)[: rank + 1]), 2).lightly()],
            oracle,
            _layer(layer),
        ),
    ]
