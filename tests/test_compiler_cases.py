"""Programs that the compiler once got wrong, or took too long over."""

import numpy as np

import xpgrad as xg
from xpgrad import xp


def test_a_long_chain_of_reshapes_and_transposes_compiles(compiled_device):
    def shuffled(x):
        for shape in [(6, 35), (10, 21), (14, 15)] * 20:
            x = xp.reshape(x, shape).T
        return x + 1

    x = np.arange(210.0)
    got = xg.jit(shuffled)(xg.to_device(x, compiled_device))
    np.testing.assert_array_equal(xg.to_numpy(got), xg.to_numpy(shuffled(x)), strict=True)
