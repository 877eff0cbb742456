"""Keys, distributions and the implicit stream."""

import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_close, assert_equal, assert_state, is_native, on, state
from scipy import stats

import xpgrad as xg
from xpgrad import nn, random, xp

KEY = random.key(42)

EXACT = {
    "uniform": lambda key, **where: random.uniform(key, (3, 5), **where),
    "float64": lambda key, **where: random.uniform(key, 7, xp.float64, **where),
    "bernoulli": lambda key, **where: random.bernoulli(key, 0.3, (40,), **where),
    "integers": lambda key, **where: random.integers(key, (9,), -5, 1000, **where),
    "wide integers": lambda key, **where: random.integers(key, (9,), -(2**61), 2**62, **where),
    "permutation": lambda key, **where: random.permutation(key, 20, **where),
    "categorical": lambda key, **where: random.categorical(key, [0.0, 1.0], shape=(20,), **where),
}


def draw():
    return random.uniform(random.next_key(), 4)


@pytest.mark.parametrize("sample", EXACT.values(), ids=EXACT)
def test_a_key_gives_the_same_bits_everywhere(device, maybe_jit, sample):
    drawn = maybe_jit(sample)(KEY, device=device)
    assert is_native(drawn, device)
    np.testing.assert_array_equal(xg.to_numpy(drawn), sample(KEY), strict=True)
    assert not np.array_equal(sample(KEY), sample(random.key(43)))


def test_normals_agree_to_rounding(device, maybe_jit):
    drawn = maybe_jit(random.normal)(KEY, (100,), device=device)
    assert xg.to_numpy(drawn).dtype == np.float32
    assert_close(drawn, random.normal(KEY, (100,)), 1e-5)


def test_continuous_distributions():
    assert stats.kstest(random.uniform(KEY, 20_000), "uniform").pvalue > 0.01
    assert stats.kstest(random.normal(KEY, 20_000), "norm").pvalue > 0.01
    assert stats.kstest(nn.init.normal(20_000, 3.0, 2.0), stats.norm(3, 2).cdf).pvalue > 0.01
    wide = random.integers(KEY, 20_000, 0, 3 * 2**61)
    assert stats.kstest(wide / (3 * 2**61), "uniform").pvalue > 0.01


def test_discrete_distributions():
    def fits(samples, shares):
        return stats.chisquare(np.bincount(samples), 20_000 * np.array(shares)).pvalue > 0.01

    assert fits(random.bernoulli(KEY, 0.2, 20_000), [0.8, 0.2])
    assert fits(random.integers(KEY, 20_000, -1, 3) + 1, [0.25] * 4)
    logits = np.array([*np.log([0.1, 0.6, 0.3]), -np.inf])
    assert fits(random.categorical(KEY, logits, shape=20_000), [0.1, 0.6, 0.3])


def test_permutation_shuffles_an_array_along_an_axis(device):
    x = np.arange(12).reshape(2, 6)
    assert_equal(random.permutation(KEY, on(device, x), axis=1), x[:, random.permutation(KEY, 6)])


def test_derived_keys_all_differ():
    keys = [KEY, *random.split(KEY, 5), *random.split(random.split(KEY)[0])]
    keys += [random.fold_in(KEY, n) for n in range(-4, 5)]
    assert len({float(random.uniform(key, (), xp.float64)) for key in keys}) == len(keys)


def test_a_key_belongs_to_no_device(other_device, maybe_jit):
    key = maybe_jit(random.fold_in)(KEY, on(other_device, 3))
    assert xg.device_of((key, np.ones(1))) == "cpu"
    for same in [key, pickle.loads(pickle.dumps(key))]:
        drawn = maybe_jit(random.uniform)(same, 2)
        assert is_native(drawn, "cpu")
        assert_equal(drawn, random.uniform(random.fold_in(KEY, 3), 2))


def test_the_stream_is_fresh_at_each_call_and_the_same_under_jit(device, maybe_jit):
    expected = [draw() for _ in range(6)]
    assert len({tuple(x) for x in expected}) == 6
    xg.seed(0)
    twice = maybe_jit(lambda x: (xg.grad(lambda x: xp.sum(x * draw()))(x), draw()))
    x = on(device, np.ones(4, np.float32))
    assert_equal(np.concatenate([xg.to_numpy(twice(x)) for _ in range(3)]), expected)


def test_the_stream_can_be_saved_and_restored(maybe_jit):
    sample = maybe_jit(draw)
    sample()
    saved = pickle.dumps(random.get_state())
    expected = sample()
    random.set_state(pickle.loads(saved))
    assert_equal(sample(), expected)


def test_nearby_seeds_give_streams_that_do_not_overlap():
    seen = set()
    for seed in range(5):
        xg.seed(seed)
        seen |= {tuple(draw()) for _ in range(5)}
    assert len(seen) == 25


def test_a_seed_decides_initial_weights():
    first = state(nn.Linear(3, 3))
    assert not np.array_equal(nn.Linear(3, 3).weight.value, first["weight"])
    xg.seed(0)
    assert_state(nn.Linear(3, 3), first)


def test_a_call_that_raises_leaves_the_stream_alone(device, maybe_jit):
    expected = draw()
    xg.seed(0)
    with pytest.raises(IndexError):
        maybe_jit(xg.grad(lambda x, i: x * draw()[i]))(on(device, 1.0), on(device, 4))
    assert_equal(draw(), expected)


def test_a_probability_is_checked_even_when_traced(device, maybe_jit):
    flip = maybe_jit(random.bernoulli)
    assert_equal(flip(KEY, 1.0, (3,), device=device), [True] * 3)
    with pytest.raises(ValueError, match="between 0 and 1"):
        flip(KEY, 1.5, (3,), device=device)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: random.uniform(0, (2,)), TypeError),
        (lambda: random.uniform(random.split(KEY)), ValueError),
        (lambda: random.uniform(KEY, (2,), xp.int32), TypeError),
        (lambda: random.normal(KEY, (-1,)), ValueError),
        (lambda: random.integers(KEY, (), 3, 3), ValueError),
        (lambda: random.integers(KEY, (), 2**63 - 1, 2**63 + 5), ValueError),
        (lambda: random.key(1.5), TypeError),
        (lambda: xg.seed(2**64), ValueError),
    ],
)
def test_arguments_that_make_no_sense_raise(call, error):
    with pytest.raises(error, match=r"test_random\.py"):
        call()


def test_calls_that_overlap_in_time_draw_different_keys(maybe_jit):
    barrier = threading.Barrier(3, timeout=30)

    def meet(x):
        barrier.wait()
        return x

    def draw(x):
        first = xg.random.uniform(xg.random.next_key(), (), np.float64)
        x = xg.callback(meet, x, xg.stop_gradient(x + first))
        return x, first, xg.random.uniform(xg.random.next_key(), (), np.float64)

    def work(_):
        f = maybe_jit(xg.vmap(draw))
        return [float(y[0]) for _ in range(2) for y in f(np.zeros(1))[1:]]

    with ThreadPoolExecutor(3) as pool:
        drawn = [y for ys in [*pool.map(work, range(3)), *pool.map(work, range(3))] for y in ys]
    assert len(set(drawn)) == len(drawn) == 24


def test_threads_that_draw_outside_any_call_get_different_keys():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            keys = list(pool.map(lambda _: int(xg.random.next_key()), range(600)))
    finally:
        sys.setswitchinterval(interval)
    assert len(set(keys)) == 600


def test_threads_that_take_turns_share_one_stream():
    expected = [int(xg.random.next_key()) for _ in range(2)]
    xg.seed(0)
    with ThreadPoolExecutor(1) as pool:
        assert [
            int(pool.submit(xg.random.next_key).result()),
            int(xg.random.next_key()),
        ] == expected


def test_half_precision_keeps_tails_and_rare_events():
    key = xg.random.key(0)
    wide = xg.random.normal(key, 1000)
    assert_equal(xg.random.normal(key, 1000, np.float16), wide.astype(np.float16))
    assert xg.random.bernoulli(key, np.array(1e-6, np.float16), 50_000).sum() <= 1


@pytest.mark.parametrize("top", [1e30, np.inf])
def test_equal_logits_are_equally_likely_however_large(top, device):
    drawn = xg.random.categorical(xg.random.key(0), on(device, [top, 0, top]), shape=1000)
    counts = np.bincount(xg.to_numpy(drawn), minlength=3)
    assert counts[1] == 0
    assert 430 < counts[0] < 570


@pytest.mark.parametrize(
    ("draw", "row"),
    [
        (xg.random.categorical, [0, np.nan]),
        (xg.random.categorical, [-np.inf, -np.inf]),
        (xg.random.bernoulli, [0.5, 1.5]),
        (xg.random.bernoulli, [0.5, np.nan]),
    ],
)
def test_an_array_that_is_no_distribution_raises(draw, row, device, maybe_jit):
    f = maybe_jit(xg.vmap(lambda row: draw(xg.random.key(0), row)))
    with pytest.raises(ValueError, match="must"):
        f(on(device, [[0.5, 0.5], row]))


def test_permutation_shuffles_a_range():
    assert sorted(xg.random.permutation(xg.random.key(0), range(5, 8))) == [5, 6, 7]


def test_a_key_can_be_kept_in_a_state(device, maybe_jit):
    def draw(cell):
        cell.value, key = xg.random.split(xg.random.key(cell))
        return xg.random.uniform(key)

    cell = xg.to_device(nn.State(xg.random.key(0)), device)
    following, first = xg.random.split(xg.random.key(0))
    for key in (first, xg.random.split(following)[1]):
        assert_equal(maybe_jit(draw)(cell), xg.random.uniform(key))
