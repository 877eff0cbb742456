"""Fourier transforms. Odd and even lengths differ in whether there is a Nyquist frequency."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy import inf, nan

from xpgrad_conformance.cases import Case, Record, case, record
from xpgrad_conformance.inputs import Draw, Size, exact, plane, real, single, whole

Maker = Callable[[Size], Draw]


def _line(draw: Maker) -> list[Case]:
    return [
        case("even", draw((2, 6))),
        case("odd-padded-ortho", draw((4, 2)), n=7, axis=0, norm="ortho"),
        case("cut-forward", draw(7), n=4, norm="forward"),
        case("one-point", draw((2, 3)), n=1),
        case("float32", single((3, 5))),
        case("no-points", draw(4), n=0).raises(ValueError, "at least one point"),
    ]


def _grid(draw: Maker) -> list[Case]:
    return [
        case("all-axes", draw((3, 4))),
        case("resized-ortho", draw((3, 2, 4)), s=(3, 5), axes=(-1, 0), norm="ortho"),
        case("forward", draw((2, 3)), s=(-1, 4), axes=(0, 1), norm="forward"),
        case("unequal-lengths", draw((2, 3)), s=(2,), axes=(0, 1)).raises(ValueError),
    ]


def _shifts(name: str) -> Record:
    return record(name, [case("all-axes", real((3, 4))), case("one-axis", plane((5, 3)), axes=0)])


def _frequencies(name: str) -> Record:
    cases = [case("even", 6), case("odd", 5, d=0.1), case("no-points", 0).raises(ValueError)]
    return record(name, cases)


_SPOILED = np.array([[complex(nan, nan)] * 2, [3, -1]])

RECORDS: list[Record] = [
    record(
        "xp.fft.fft",
        [
            *_line(plane),
            case("complex64", plane(12, dtype="complex64")),
            case("integers", whole(5)),
            case("no-signals", plane((0, 4))),
            case("infinity", exact([[inf, 1], [1, 2]])).gives(_SPOILED).value_only(),
            case("unknown-norm", plane(4), norm="unit").raises(ValueError, "norm"),
        ],
    ),
    record("xp.fft.ifft", _line(plane), runs="fft"),
    record("xp.fft.rfft", [*_line(real), case("complex", plane(4)).raises(TypeError, "real")]),
    record("xp.fft.irfft", [*_line(plane), case("long", plane((3, 513), dtype="complex64"))]),
    record("xp.fft.hfft", _line(plane)),
    record("xp.fft.ihfft", _line(real)),
    record("xp.fft.fftn", _grid(plane)),
    record("xp.fft.ifftn", _grid(plane)),
    record("xp.fft.rfftn", _grid(real)),
    record("xp.fft.irfftn", _grid(plane)),
    _frequencies("xp.fft.fftfreq"),
    _frequencies("xp.fft.rfftfreq"),
    _shifts("xp.fft.fftshift"),
    _shifts("xp.fft.ifftshift"),
]
