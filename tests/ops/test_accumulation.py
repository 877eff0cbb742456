"""Long sums and running averages, on the paths that the conformance cases do not take."""

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad_cupy.codegen import loops

TENTH = np.float32(0.1)


def test_a_transposed_convolution_adds_many_taps():
    ones = np.ones((1, 1, 4000), np.float32)
    middle = nn.conv_transpose1d(TENTH * ones, ones)[0, 0, 3999]
    np.testing.assert_allclose(middle, 400, rtol=3e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_pieces_of_a_half_precision_product_are_not_rounded(dtype):
    # Each half of the sum overflows float16, and in bfloat16 has no digits for the last term.
    terms = np.repeat([64.0, -64.0, 1.0], [2**17, 2**17, 1]).astype(getattr(xp, dtype))
    assert xp.matmul(terms, np.ones_like(terms)) == 1


def test_a_scatter_into_a_large_table_does_not_widen_the_table():
    table, rows = np.zeros((20_000, 32), np.float32), np.ones((200, 32), np.float32)
    report = xg.jit(xp.scatter_add).explain(table, np.arange(200), rows)
    planned = int(report.split(" bytes planned")[0].split()[-1].replace(",", ""))
    assert planned < table.nbytes / 4


def test_a_thread_keeps_a_long_sum_in_float64(emulated_gpu, monkeypatch):
    # The true limit takes a billion terms to reach.
    monkeypatch.setattr(loops, "_LONGEST_NARROW_SUM", 2)
    x = np.ones((3, 1021), np.float32)
    x[:, 0], x[:, 512] = 2.0**30, -(2.0**30)  # Both are among the terms of the first thread.
    assert xg.jit(lambda x: xp.sum(x, axis=1))(x).tolist() == [1019] * 3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("is_cast", [False, True])
def test_running_statistics_of_half_precision_neither_stall_nor_overflow(dtype, is_cast):
    norm = nn.BatchNorm1d(1, momentum=0.02, dtype="float32" if is_cast else dtype)
    norm = xg.astype(norm, dtype) if is_cast else norm
    norm.running_mean[...] = 1020
    for _ in range(20):
        assert norm(np.array([[512.0], [1536.0]])).dtype == dtype
    left = 0.98**20
    np.testing.assert_allclose(norm.running_mean.value, 1024 - 4 * left, rtol=1e-5)
    np.testing.assert_allclose(norm.running_var.value, 2.0**19 * (1 - left) + left, rtol=1e-5)


def test_statistics_saved_in_half_precision_load():
    norm = nn.BatchNorm1d(2, dtype="bfloat16")
    saved = xg.state_dict(norm) | {"running_mean": np.array([3, 5], xp.bfloat16)}
    xg.load_state_dict(norm, saved)
    assert norm.running_mean.value.tolist() == [3, 5]
