"""Generated sorts, searches, scatters and running totals, at sizes that choose each kernel."""

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import xp
from xpgrad.compiler.lowerings.sorting import comparators
from xpgrad.compiler.program.ir import HostCall, leaves
from xpgrad_conformance.inputs import extremes


def compiled(f, device, *arrays):
    f, arrays = xg.jit(f), xg.to_device(arrays, device)
    assert "host call" not in f.explain(*arrays)
    return xg.tree.leaves(xg.to_numpy(f(*arrays)))


def assert_as_eager(f, device, *arrays, rtol=0):
    expected = xg.tree.leaves(xg.to_numpy(f(*map(xp.asarray, arrays))))
    for got, wanted in zip(compiled(f, device, *arrays), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=rtol, strict=True)


def awkward(shape, dtype):
    """Ties, both zeros, NaN of both signs and the ends of the range, among ordinary numbers."""
    rng, odd = np.random.default_rng(0), extremes(dtype)
    odd = np.append(odd, -odd) if odd.dtype.kind == "f" else odd
    plain = rng.uniform(0, 100, shape).astype(odd.dtype)
    return np.where(rng.random(shape) < 0.3, rng.choice(odd, shape), plain)


@pytest.mark.parametrize("length", range(1, 14))
def test_the_network_sorts_all_zeros_and_ones(length):
    wires = (np.arange(2**length) >> np.arange(length)[:, None]) & 1
    for low, high in comparators(length):
        wires[[low, high]] = wires[low] & wires[high], wires[low] | wires[high]
    assert (np.diff(wires, axis=0) >= 0).all()


@pytest.mark.parametrize(
    ("shape", "dtype", "k"),
    [
        ((3, 1), "float32", 1),
        ((2, 19, 7), "bfloat16", 2),
        ((37, 67), "float64", 3),
        ((5, 601), "int8", 301),
        ((2, 2311), "uint64", 40),
        ((4099,), "int64", 4000),
        ((3, 22_003), "float32", 70),
    ],
)
def test_orders(generating_device, shape, dtype, k):
    def orders(x):
        return xp.argsort(x), xp.top_k(x, k).indices

    assert_as_eager(orders, generating_device, awkward(shape, dtype))


@pytest.mark.parametrize("length", [200, 2500])
def test_rows_with_a_pattern(length):
    rng, rising = np.random.default_rng(0), np.arange(length)
    close = np.append(rng.permutation(length - 2), [-(2**62), 2**62])
    swapped = rising ^ (rising < 100)
    rows = np.stack([rising, -rising, -(rising // 2), 0 * rising, swapped, close, close << 20])
    assert_as_eager(lambda x: (xp.argsort(x), xp.top_k(x, 20)), "cpu", rows)


def test_searches(generating_device):
    def searches(table, x):
        return [xp.searchsorted(table[:n], x, side=s) for n in (1, 300) for s in ("left", "right")]

    x = awkward(300, "float32")
    assert_as_eager(searches, generating_device, np.sort(x), x)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [((2100,), 0, "float32"), ((2, 99, 3), 1, "complex64"), ((70, 11), 0, "int8")],
)
def test_running_totals(generating_device, shape, axis, dtype):
    def totals(x):
        return [f(x, axis=axis, dtype=x.dtype) for f in (xp.cumulative_sum, xp.cumulative_prod)]

    angles = np.random.default_rng(0).normal(size=shape)
    x = {"float32": np.exp(angles / 9), "complex64": np.exp(1j * angles)}.get(dtype)
    x = (2 * np.round(angles) + 1 if x is None else x).astype(dtype)
    assert_as_eager(totals, generating_device, x, rtol=2e-7)


def test_running_totals_keep_range_and_sign(generating_device):
    rows = np.ones((6, 150))
    rows[0] = np.repeat([1e300, 1e-300, 2], 50)
    rows[1] = np.repeat([1e-310, 1e300, 1e10], 50)
    rows[2, [3, 4, 5, 90]] = 1e300, 1e300, 0, np.inf
    rows[3, [3, 4, 70, 99]] = 1e-300, 1e-300, -np.inf, np.nan
    rows[4] = -0.0

    def totals(x):
        return xp.cumulative_prod(x, axis=1), xp.copysign(1.0, xp.cumulative_sum(x[4]))

    assert_as_eager(totals, generating_device, rows, rtol=1e-12)


@pytest.mark.parametrize("dtype", ["int8", "float32", "float64"])
def test_scatters_for_which_a_gpu_has_no_atomic(generating_device, dtype):
    def scatters(x, positions):
        combiners = [xp.scatter_max, xp.scatter_add] if dtype == "int8" else [xp.scatter_max]
        return [f(x[:200], positions, x[200:]) for f in combiners]

    rng = np.random.default_rng(0)
    x = awkward(500, dtype) * rng.choice([-1, 1], 500).astype(dtype)
    assert_as_eager(scatters, generating_device, x, rng.integers(0, 200, 300))


def sampling_step(state, table):
    count, x = state
    best = xp.top_k(x, 3).indices
    place = xp.searchsorted(table, x, side="right")
    weights = xp.astype(xp.argsort(x) + place % 3, x.dtype) / 4
    mixed = xp.cumulative_sum(weights) - xp.cumulative_prod(weights + 0.5)
    return count + 1 + best[0] % 2 + best[2] % 3, xp.where(x < 90, mixed, x)


def test_tiny_ones_stay_in_the_lane_of_a_mapped_loop(generating_device):
    def loop(x, table):
        return xg.while_loop(lambda s: s[0] < 7, lambda s: sampling_step(s, table), (0, x))

    mapped, arrays = xg.vmap(loop, (0, None)), (awkward((21, 7), "float32"), np.arange(200.0))
    assert_as_eager(mapped, generating_device, *arrays)
    explained = xg.jit(mapped).explain(*xg.to_device(arrays, generating_device))
    assert "kernel lanes_while" in explained and "sort" not in explained


def test_large_ones_in_a_loop(generating_device):
    def step(x, _):
        shuffled = x[xp.argsort(x % 17)]
        return (xp.cumulative_sum(shuffled) + xp.top_k(x, 5).indices[4]) % 1009, None

    assert_as_eager(lambda x: xg.scan(step, x, length=3)[0], generating_device, np.arange(700))


def test_a_gpu_leaves_only_very_large_sorts_to_cupy(gpu_program):
    def host_calls(f, size):
        return sum(isinstance(x, HostCall) for x in leaves(gpu_program(f, np.ones(size)).steps))

    assert host_calls(xp.argsort, 2**19) == host_calls(lambda x: xp.top_k(x, 99), 2**20) == 0
    assert host_calls(xp.argsort, 2**20) == 1
