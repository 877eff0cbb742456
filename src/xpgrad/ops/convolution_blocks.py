"""Convolution on any array library, as matrix products over blocks of samples and taps.

A block's patches form a matrix for each group, with a row for each input channel and tap, and a
column for each sample and position. Blocks bound its size, whatever the batch and the kernel.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import partial, reduce
from operator import add
from typing import Unpack

from array_api_compat import is_writeable_array

from xpgrad.core.backend import Backend, Native
from xpgrad.core.composite import as_values
from xpgrad.core.dtypes import Shape
from xpgrad.ops import windows
from xpgrad.ops.linalg import matmul
from xpgrad.ops.movement import Window, slice_p, update_slice_p
from xpgrad.ops.windows import ConvParams

#: The most elements in a block's patches, unless one tap of one sample has more.
BLOCK = 2**21
#: The most taps whose shares of an element are added one after another.
_MOST_IN_TURN = 128


def _parts(count: int, most: int) -> Iterator[slice]:
    most = max(most, 1)
    return (slice(start, min(start + most, count)) for start in range(0, count, most))


def _total(terms: Iterable[Native]) -> Native:
    """Their sum, in pairs so that it does not drift. It holds few of them at a time."""
    pending: list[Native] = []
    for count, term in enumerate(terms, 1):
        pending.append(term)
        while count % 2 == 0:
            count //= 2
            pending[-2:] = [pending[-2] + pending[-1]]
    return reduce(add, reversed(pending))


class _Blocks:
    """One convolution, cut into blocks. Arrays are held with channels first, then samples."""

    def __init__(self, lib: Backend, x: Shape, kernel: Shape, params: ConvParams) -> None:
        stride, dilation = params["stride"], params["dilation"]
        self.lib, self.xp = lib, lib.xp
        self.groups, self.padding = params["groups"], params["padding"]
        self.channels, self.size = x[1], x[2:]
        self.positions = windows.output_size(self.size, kernel, stride, self.padding, dilation)
        self.taps = windows.taps(self.positions, kernel, stride, dilation)
        fit = BLOCK // (self.channels * math.prod(self.positions))
        self.sample_blocks = list(_parts(x[0], fit // len(self.taps)))
        self.tap_blocks = list(_parts(len(self.taps), fit))

    def swapped(self, x: Native) -> Native:
        return self.xp.permute_dims(x, (1, 0, *range(2, x.ndim)))

    def turned(self, matrices: Native) -> Native:
        return self.xp.permute_dims(matrices, (0, 2, 1))

    def joined(self, parts: list[Native], axis: int) -> Native:
        return parts[0] if len(parts) == 1 else self.xp.concat(parts, axis=axis)

    def product(self, a: Native, b: Native) -> Native:
        # The backend's own product knows how to keep its library from rounding to TF32.
        if self.groups == 1:
            a, b = a[0, ...], b[0, ...]
        product = matmul.evaluate(as_values(self.lib, (a, b)), {}).data
        return product if self.groups > 1 else product[None, ...]

    def part(self, x: Native, window: Window) -> Native:
        return slice_p.impl(self.lib, x, window=windows.at_end(x.shape, window))

    def add_into(self, x: Native, window: Window, term: Native) -> Native:
        view = self.part(x, window)
        if is_writeable_array(x):
            x[(..., *(slice(r[0], r[-1] + 1, r.step) for r in window))] = view + term
            return x
        whole = windows.at_end(x.shape, window)
        return self.lib.run(update_slice_p, [x, view + term], {"window": whole})

    def canvas(self, samples: slice, like: Native) -> Native:
        """Zeros in the shape of a padded block of the input."""
        size = windows.padded_size(self.size, self.padding)
        shape = (self.channels, samples.stop - samples.start, *size)
        return self.xp.zeros(shape, dtype=like.dtype, device=self.lib.native_device)

    def padded(self, x: Native, samples: slice) -> Native:
        block = self.swapped(x[samples, ...])
        if not any(map(any, self.padding)):
            return block
        inside = windows.interior(self.size, self.padding)
        return self.add_into(self.canvas(samples, x), inside, block)

    def patches(self, padded: Native, taps: slice) -> Native:
        stacked = self.xp.stack([self.part(padded, tap) for tap in self.taps[taps]], axis=1)
        return self.xp.reshape(stacked, (self.groups, -1, math.prod(stacked.shape[2:])))

    def filters(self, w: Native, taps: slice) -> Native:
        some = self.xp.reshape(w, (*w.shape[:2], -1))[..., taps]
        return self.xp.reshape(some, (self.groups, w.shape[0] // self.groups, -1))

    def responses(self, y: Native, samples: slice) -> Native:
        block = self.swapped(y[samples, ...])
        return self.xp.reshape(block, (self.groups, y.shape[1] // self.groups, -1))


def output(lib: Backend, x: Native, w: Native, **params: Unpack[ConvParams]) -> Native:
    """`conv`."""
    b, results = _Blocks(lib, tuple(x.shape), tuple(w.shape[2:]), params), []
    for samples in b.sample_blocks:
        padded = b.padded(x, samples)
        terms = (b.product(b.filters(w, taps), b.patches(padded, taps)) for taps in b.tap_blocks)
        total = _total(terms)
        results.append(b.swapped(lib.xp.reshape(total, (w.shape[0], -1, *b.positions))))
    return b.joined(results, 0)


def input(lib: Backend, y: Native, w: Native, **params: Unpack[ConvParams]) -> Native:
    """`conv_input`."""
    size = params["size"]
    shape = (y.shape[0], params["groups"] * w.shape[1], *size)
    b, results = _Blocks(lib, shape, tuple(w.shape[2:]), params), []

    def share(samples: slice, responses: Native, taps: slice) -> Native:
        total, patches = b.canvas(samples, y), b.product(b.turned(b.filters(w, taps)), responses)
        patches = lib.xp.reshape(patches, (b.channels, -1, total.shape[1], *b.positions))
        for number, tap in enumerate(b.taps[taps]):
            total = b.add_into(total, tap, patches[:, number, ...])
        return total

    few_taps = list(_parts(len(b.taps), min(b.tap_blocks[0].stop, _MOST_IN_TURN)))
    for samples in b.sample_blocks:
        total = _total(map(partial(share, samples, b.responses(y, samples)), few_taps))
        results.append(b.swapped(b.part(total, windows.interior(size, b.padding))))
    return b.joined(results, 0)


def weight(lib: Backend, x: Native, y: Native, **params: Unpack[ConvParams]) -> Native:
    """`conv_weight`."""
    b = _Blocks(lib, tuple(x.shape), params["kernel"], params)
    channels = (y.shape[1], b.channels // b.groups)

    def share(samples: slice) -> Native:
        padded, responses = b.padded(x, samples), b.responses(y, samples)
        parts = [b.product(responses, b.turned(b.patches(padded, taps))) for taps in b.tap_blocks]
        return b.joined([lib.xp.reshape(part, (*channels, -1)) for part in parts], 2)

    return lib.xp.reshape(_total(map(share, b.sample_blocks)), (*channels, *params["kernel"]))
