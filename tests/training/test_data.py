"""The loader."""

import copy
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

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
        ({"text": "abc"}, 1, TypeError, "__getitem__"),
        (iter([1, 2]), 1, TypeError, "__getitem__"),
        (np.array(["a"]), 1, TypeError, "no dtype"),
        (np.ma.array([1.0]), 1, TypeError, "mask"),
        (np.ones(3), 1.5, TypeError, "batch_size"),
        ((), 1, TypeError, "array of samples"),
        (np.ones(3), 0, ValueError, "batch_size"),
        (np.ones(3), True, TypeError, "batch_size"),
    ],
)
def test_data_that_cannot_be_batched_raises(data, size, error, words):
    with pytest.raises(error, match=words):
        xg.DataLoader(data, size)


class Squares:
    """A data set that notes which samples have been read."""

    def __init__(self, length=5):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, n):
        self.read.append(n)
        return {"x": np.full(2, n * n, np.float32), "about": (n, n / 2, f"#{n}", None)}


def test_the_samples_of_a_data_set_are_stacked(device):
    loader = xg.to_device(xg.DataLoader(Squares(), 2), device)
    first, _, last = loader
    assert (len(loader), xg.device_of(loader)) == (3, device)
    assert_equal(first["x"], [[0, 0], [1, 1]])
    assert epoch(last["about"][:2]) == [[4], [2.0]]
    assert first["about"][2:] == (["#0", "#1"], None)
    arrays = xg.tree.leaves(first)
    assert all(is_native(x, device) for x in arrays)
    assert [x.dtype for x in xg.to_numpy(arrays)] == [np.float32, np.int64, np.float64]


def test_a_list_is_of_samples_unless_it_is_all_arrays(device):
    x, y = np.arange(6).reshape(3, 2), np.arange(3)
    for data in [[x, y], list(zip(x, y)), [(on(device, a), int(b)) for a, b in zip(x, y)]]:
        assert [epoch(batch) for batch in xg.DataLoader(data, 3)] == [[x.tolist(), y.tolist()]]
    assert epoch(xg.DataLoader(range(3), 2)) == epoch(xg.DataLoader([0, 1, 2], 2)) == [[0, 1], [2]]
    assert list(xg.DataLoader([], 2)) == []


def test_collate_fn_gets_a_list_of_samples(device):
    def joined(samples):
        return np.concatenate(samples), len(samples)

    ragged = [np.arange(n) for n in (1, 2, 3)]
    (a, two), (b, one) = xg.to_device(xg.DataLoader(ragged, 2, collate_fn=joined), device)
    assert is_native(a, device) and (epoch([a, b]), two, one) == ([[0, 0, 1], [0, 1, 2]], 2, 1)
    rows = xg.DataLoader(on(device, [[1, 2], [3, 4]]), 2, collate_fn=joined)
    assert is_native(next(iter(rows))[0], device)
    assert_equal(next(iter(rows))[0], [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("samples", "words"),
    [
        ([{"x": np.ones(2)}, {"x": np.ones(3)}], r"shape \(2,\) at 'x', and another the shape"),
        ([{"x": 1}, {"y": 1}], "items"),
        ([(1, 2), (1, None)], "NoneType"),
    ],
)
def test_unlike_samples_raise(samples, words):
    with pytest.raises(ValueError, match=words):
        list(xg.DataLoader(samples, 2))


@pytest.mark.parametrize("data", [(np.ones(2, np.float32), np.arange(2)), [(1.0, 0), (1.0, 1)]])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_astype_casts_the_floating_parts_of_batches(data, dtype):
    x, y = next(iter(xg.astype(xg.DataLoader(data, 2), dtype)))
    assert (x.dtype, y.dtype) == (dtype, np.int64)


def test_moving_reads_nothing_and_iterating_reads_one_batch_ahead(device):
    data = Squares(10**6)
    loader = xg.to_device(xg.DataLoader(data, 2), device)
    assert data.read == []
    next(iter(loader))
    assert (data.read, int(loader.position)) == ([0, 1, 2, 3], 2)


def test_a_mapped_file_stays_on_the_disk(device, tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", ">f4", (4, 2))
    loader = xg.to_device(xg.DataLoader(rows, 4), device)
    rows[3] = 7
    (batch,) = loader
    assert is_native(batch, device)
    assert_equal(batch, rows)


def test_an_error_comes_at_the_turn_of_its_batch():
    class Broken(Squares):
        def __getitem__(self, n):
            return 1 // (n - 2)

    batches = iter(xg.DataLoader(Broken(), 2))
    assert_equal(next(batches), [-1, -1])
    with pytest.raises(ZeroDivisionError) as caught:
        next(batches)
    assert caught.value.__notes__ == ["While the loader read sample 2."]


def test_what_a_data_set_draws_resumes_too():
    class Augmented(Squares):
        def __getitem__(self, n):
            return xg.random.uniform(xg.random.next_key())

    loader, resumed = xg.DataLoader(Augmented(), 2), xg.DataLoader(Augmented(), 2)
    stream, batches = repr(xg.random.get_state()), iter(loader)
    drawn = epoch([next(batches)])
    xg.load_state_dict(resumed, xg.state_dict(loader))
    drawn += epoch(resumed)
    assert drawn[1:] == epoch(batches)
    assert len(set(itertools.chain(*drawn, *epoch(loader)))) == 10
    assert repr(xg.random.get_state()) == stream


def test_a_loader_in_another_thread_has_a_stream_of_its_own(maybe_jit):
    draw, turn = maybe_jit(lambda: xg.random.uniform(xg.random.next_key())), threading.Barrier(2)

    class Augmented(Squares):
        waits = 0

        def __getitem__(self, n):
            for _ in range(self.waits):  # The main thread draws between these two.
                turn.wait(60)
            return draw()

    alone, wanted = epoch(xg.DataLoader(Augmented(), 2, seed=0)), [draw() for _ in range(5)]
    xg.seed(0)
    Augmented.waits, drawn = 2, []
    with ThreadPoolExecutor() as pool:
        batches = pool.submit(epoch, xg.DataLoader(Augmented(), 2, seed=0))
        for _ in range(5):
            turn.wait(60)
            drawn.append(draw())
            turn.wait(60)
    assert (batches.result(), drawn) == (alone, wanted)


def test_a_data_set_draws_the_same_inside_a_transform():
    class Augmented(Squares):
        def __getitem__(self, n):
            return xg.random.uniform(xg.random.next_key())

    def total(w):
        return sum(xp.sum(w * x) for x in xg.DataLoader(Augmented(), 2, seed=0))

    stream = repr(xg.random.get_state())
    assert xg.grad(total)(1.0) == pytest.approx(float(total(1.0)))
    assert repr(xg.random.get_state()) == stream


def test_a_sample_that_contains_itself_is_refused():
    sample = [1.0]
    sample.append(sample)
    with pytest.raises(ValueError, match="contains itself"):
        epoch(xg.DataLoader([sample]))


def test_labels_in_the_place_of_the_batch_size():
    with pytest.raises(TypeError, match=r"DataLoader\(\(x, y\), batch_size\)"):
        xg.DataLoader(np.ones((4, 2)), np.arange(4))


@pytest.mark.parametrize("data", [np.arange(10), range(10)])
def test_a_loader_pickles(device, data):
    loader = xg.to_device(xg.DataLoader(data, 3, shuffle=True), device)
    twin = pickle.loads(pickle.dumps(loader))
    assert (xg.device_of(twin), epoch(twin)) == (device, epoch(loader))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_large_batches_stream_to_the_card_while_it_is_busy(dtype):
    import cupy

    pool = cupy.get_default_memory_pool()
    rows = np.broadcast_to(np.arange(256.0)[:, None], (256, 2**16)).astype(getattr(xp, dtype))
    busy, before = cupy.ones((2048, 2048)), pool.used_bytes()
    loader = xg.to_device(xg.DataLoader((rows, np.arange(256)), 8, shuffle=True), "gpu")
    next(iter(loader))  # The batch after this one is abandoned on its way.
    wrong = cupy.zeros((), int)
    for x, numbers in loader:
        assert pool.used_bytes() - before < rows.nbytes / 4
        busy @ busy  # So that the host runs ahead, and frees batches that are yet to be read.
        wrong += (x.astype(np.float32) != numbers[:, None]).sum()
    assert int(wrong) == 0


@pytest.mark.parametrize("as_samples", [False, True])
def test_check_moves_and_widens_the_batches_of_a_loader_that_is_closed_over(as_samples):
    data = np.arange(4, dtype=np.float32)
    loader = xg.DataLoader(list(data) if as_samples else data, 2, shuffle=True)
    report = xg.check(lambda w: sum(xp.sum(xp.sin(w * x)) for x in loader), np.float32([0.5]))
    report.raise_if_failed()
    assert int(loader.epoch) == 0
