"""Sorting large arrays on the CPU, where keys carry their positions."""

import numpy as np
import pytest

from xpgrad import xp


@pytest.mark.parametrize("shape", [(8_193,), (3, 90, 33)])
@pytest.mark.parametrize("dtype", ["f4", "f8", ">f8", "i4", "i8", "u4", "u8"])
def test_it_is_stable_with_nan_last(shape, dtype):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    bits = rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8)
    spread = bits.view(dtype)[..., 0]
    if dtype.kind == "f":
        ends = np.array([np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf], dtype)
    else:
        ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    # These differ only in bits that a key has no room for.
    close = (bits[..., 0] + np.array(2 ** (8 * dtype.itemsize - 2), f"u{dtype.itemsize}")).view(
        dtype.newbyteorder("=")
    )
    close.flat[: ends.size] = ends
    for x in spread, close, rng.choice(ends, shape), (bits[..., 0] % 9).astype(dtype):
        np.testing.assert_array_equal(xp.argsort(x), np.argsort(x, stable=True), strict=True)


@pytest.mark.parametrize("k", [1, 40, 1200])
def test_top_k_by_partition_is_the_start_of_a_descending_sort(k):
    rng = np.random.default_rng(0)
    plain = rng.normal(size=(3, 4099))
    with_nans = np.where(rng.random(plain.shape) < [[0], [0.003], [0.5]], np.nan, plain)
    for x in plain, with_nans, np.round(plain), plain > 2.5, (9 * plain).astype("int8"):
        order = np.asarray(xp.argsort(x, descending=True))
        np.testing.assert_array_equal(xp.top_k(x, k).indices, order[:, :k], strict=True)
