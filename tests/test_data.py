"""The loader."""

import copy
import itertools

import numpy as np
import pytest
from helpers import assert_equal, is_native, on

import xpgrad as xg
from xpgrad import xp


def epoch(batches):
    return [xg.to_numpy(batch).tolist() for batch in batches]


def shuffled(device="cpu", **options):
    return xg.to_device(xg.DataLoader(np.arange(10), 3, shuffle=True, **options), device)


@pytest.mark.parametrize(
    ("samples", "size", "drop_last", "expected"),
    [
        (5, 2, False, [[0, 1], [2, 3], [4]]),
        (5, 2, True, [[0, 1], [2, 3]]),
        (2, 2, True, [[0, 1]]),
        (2, 9, False, [[0, 1]]),
        (2, 9, True, []),
        (0, 2, False, []),
    ],
)
def test_batches(device, samples, size, drop_last, expected):
    data = on(device, range(samples))
    loader = xg.DataLoader(data, size, drop_last=drop_last)
    assert epoch(loader) == epoch(loader) == expected
    assert len(loader) == len(expected)
    mixed = xg.DataLoader(data, size, shuffle=True, drop_last=drop_last)
    assert list(map(len, epoch(mixed))) == list(map(len, expected))


def test_shuffling_keeps_the_samples_of_a_tree_together(device):
    x = np.arange(12, dtype=np.float32).reshape(6, 2)
    loader = xg.DataLoader({"x": x, "rest": (np.arange(6), None)}, 4, shuffle=True)
    for batch in xg.to_device(loader, device):
        assert is_native(batch["x"], device)
        assert_equal(batch["x"], x[xg.to_numpy(batch["rest"][0])])


def test_each_epoch_is_a_new_permutation_and_the_same_on_every_device(device):
    host = shuffled()
    there = xg.to_device(host, device)
    orders = [epoch(there) for _ in range(3)]
    assert orders == [epoch(host) for _ in range(3)]
    assert orders[0] != orders[1] != orders[2]
    assert all(sorted(itertools.chain(*order)) == list(range(10)) for order in orders)


def test_a_loader_owns_its_key():
    first, second = shuffled(), shuffled()
    xg.seed(0)
    again = shuffled()
    xg.seed(1)
    assert epoch(first) == epoch(again) != epoch(second)
    assert epoch(shuffled(seed=0)) == epoch(shuffled(seed=0)) != epoch(shuffled(seed=1))


def test_neither_the_source_nor_a_batch_reaches_the_data(device):
    source = on(device, [1, 2])
    loader = xg.DataLoader(source, 2)
    source[0] = next(iter(loader))[1] = 9
    assert epoch(loader) == [[1, 2]]


def test_each_iteration_starts_a_new_epoch():
    loader = xg.DataLoader(np.arange(2))
    next(iter(loader))
    assert [(a[0], b[0]) for a in loader for b in loader] == [(0, 0), (0, 1), (1, 0), (1, 1)]


@pytest.mark.parametrize("taken", [0, 2])
def test_the_first_iteration_after_a_load_resumes(device, taken):
    loader, resumed = shuffled(), shuffled(device)
    epoch(loader)
    batches = iter(loader)
    epoch(itertools.islice(batches, taken))
    saved = xg.state_dict(loader)
    assert all(array.size == 1 for array in saved.values())
    xg.load_state_dict(resumed, saved)
    assert epoch(copy.deepcopy(resumed)) == epoch(resumed) == epoch(batches)
    assert epoch(resumed) == epoch(loader)


@pytest.mark.parametrize("epochs", [0, 1])
def test_a_load_between_epochs_goes_on_with_the_next(epochs):
    loader, resumed = shuffled(drop_last=True), shuffled(drop_last=True)
    for _ in range(epochs):
        epoch(loader)
    xg.load_state_dict(resumed, xg.state_dict(loader))
    assert epoch(resumed) == epoch(loader)


def test_a_loader_can_be_iterated_under_grad_but_not_under_jit(device):
    def f(w):
        return sum(xp.sum(w * batch) for batch in loader)

    loader, w = shuffled(device), on(device, 1.0)
    assert_equal(xg.grad(f)(w), 45)
    started = iter(loader)
    for traced in [f, lambda w: w * next(started)]:
        with pytest.raises(xg.TraceError, match="Loop outside"):
            xg.jit(traced)(w)


@pytest.mark.parametrize(
    ("data", "size", "error", "words"),
    [
        ((np.ones(3), np.ones(4)), 1, ValueError, "3 in '0', 4 in '1'"),
        (([1.0, 2.0], np.ones(2)), 1, TypeError, "np.asarray"),
        (np.array(1.0), 1, TypeError, "array of samples"),
        ((), 1, TypeError, "array of samples"),
        (np.ones(3), 0, ValueError, "batch_size"),
        (np.ones(3), True, ValueError, "batch_size"),
    ],
)
def test_data_that_cannot_be_batched_raises(data, size, error, words):
    with pytest.raises(error, match=words):
        xg.DataLoader(data, size)
