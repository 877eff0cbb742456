"""Fourier transforms at the lengths and batches that choose each kind of kernel."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from xpgrad import xp
from xpgrad_conformance.cases import Case, Record, large, record
from xpgrad_conformance.inputs import plane, real, single


def _transform(name: str, *cases: Case) -> Record:
    def function(lib: Any, x: Any, **options: Any) -> Any:
        return getattr(lib.fft, name)(x, norm="ortho", **options)

    return record(f"long-{name}", cases, partial(function, np), partial(function, xp))


RECORDS = [
    _transform(
        "fft",
        large("many-rows", plane((37, 210), dtype="complex64")),
        large("many-columns", plane((256, 37)), axis=0).value_only(),
        large("one-signal", plane(4096, dtype="complex64")).value_only(),
        large("looped-butterflies", plane((3, 29 * 127))).value_only(),
        large("by-convolution", plane((3, 1009))).value_only(),
        large("beyond-the-cache", plane((67, 2048), dtype="complex64")).value_only(),
        # Three kernels on the CPU, and cuFFT on a GPU.
        large("over-a-million", plane(3 * 2**19, dtype="complex64")).value_only(),
    ),
    _transform(
        "rfft",
        large("by-halves", single((37, 200))),
        large("odd-length", real((1001, 3)), axis=0).value_only(),
    ),
    _transform(
        "irfft",
        large("by-halves", plane((1051, 3)), axis=0).value_only(),
        large("odd-length", plane((11, 68), dtype="complex64"), n=135).value_only(),
    ),
]
