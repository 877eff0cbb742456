"""Making arrays on any device, and comparing them there."""

import numpy as np

import xpgrad as xg


def on(device, values, dtype=None):
    """A native array on `device`."""
    return xg.to_device(np.array(values, dtype=dtype), device)


def random(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def is_native(x, device):
    return type(x) is type(on(device, 0.0)) and xg.device_of(x) == device


def assert_equal(actual, expected):
    actual = xg.to_numpy(actual)
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_array_equal(actual, xg.to_numpy(expected))


def assert_close(actual, expected, tolerance=1e-12):
    actual = xg.to_numpy(actual)
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, xg.to_numpy(expected), rtol=tolerance, atol=tolerance)


def state(tree):
    """A snapshot of every number in `tree`, on the host."""
    return xg.to_numpy(xg.state_dict(tree))


def assert_state(tree, expected, tolerance=0):
    actual = state(tree)
    assert list(actual) == list(expected)
    for name, array in actual.items():
        np.testing.assert_allclose(
            array, expected[name], rtol=tolerance, atol=tolerance, err_msg=name, strict=True
        )
