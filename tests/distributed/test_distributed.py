"""`all_mean` and `broadcast`. Each program makes its assertions on every rank of a real job."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_close, assert_equal, assert_state, is_native, on, random, state
from launching import Job

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.core.devices import resolve
from xpgrad.distributed import all_mean, broadcast, launch, local_rank, rank, trees, world_size

PROGRAMS = []


def program(f):
    PROGRAMS.append(f)
    return f


def both_ways(f):
    return f, xg.jit(f)


def ranks():
    return np.arange(world_size())


def kinds(device):
    halves = [] if device == "strict" else [np.float16, ml_dtypes.bfloat16]
    return [np.float32, np.float64, np.complex64, np.complex128, *halves]


@program
def means_of_every_dtype(device, folder):
    def own(n, kind):
        # Weighted, these overflow half precision.
        x = 20_000 + 5_000 * random(2, 3, seed=n)
        return (x + 1j * x[::-1] if np.dtype(kind).kind == "c" else x).astype(kind)

    assert local_rank() == rank()
    tree = [on(device, own(rank(), kind)) for kind in kinds(device)]
    for f in both_ways(all_mean):
        for mean, kind in zip(f(tree, 7.0 + rank()), kinds(device), strict=True):
            assert is_native(mean, device)
            assert xg.to_numpy(mean).dtype == kind
            expected = np.average([own(n, kind).astype(complex) for n in ranks()], 0, 7 + ranks())
            tolerance = 4 * float(ml_dtypes.finfo(kind).eps)
            assert_close(xg.to_numpy(mean).astype(complex), expected, tolerance)
    assert_equal(tree[0], own(rank(), np.float32))


@program
def numbers_ties_and_nones(device, folder):
    tied, middle = nn.Param(on(device, [1.0 + rank()])), ranks().mean()
    tree = {"a": tied, "b": tied, "frozen": None, "int": on(device, rank()), "float": float(rank())}
    tree |= {"empty": on(device, np.zeros((0, 2))), "count": nn.State(on(device, 2 * rank()))}
    for f in both_ways(all_mean):
        mean = f(tree)
        assert mean["a"] is mean["b"] is not tied
        assert mean["frozen"] is None
        assert mean["empty"].shape == (0, 2)
        assert mean["count"].dtype == np.int64
        assert_close(
            [mean[name] for name in ("int", "float", "count")], [middle, middle, 2 * middle]
        )
        assert_close(mean["a"], [1 + middle])
    assert_equal(tied, [1 + rank()])
    assert all_mean(()) == ()
    assert_close(all_mean(dict([("x", 1.0), ("y", 2.0)][:: -1 if rank() else 1]))["y"], 2)


@program
def weights(device, folder):
    x = on(device, [np.nan, np.inf] if rank() else [1.0, 2.0])
    for f in both_ways(all_mean):
        assert_close(f(x, on(device, 0 if rank() else 3)), [1, 2])
        assert np.isnan(xg.to_numpy(f(x, on(device, 0)))).all()
        for bad in (-1.0, np.inf):  # On one rank alone, and all of them raise.
            with pytest.raises(ValueError, match="finite and not negative"):
                f(x, on(device, 5.0 if rank() else bad))
    for weight, error in [(np.nan, ValueError), (x, ValueError), ("1", TypeError), (1j, TypeError)]:
        with pytest.raises(error, match="The weight of all_mean"):
            all_mean(x, weight)


@program
def several_buckets(device, folder):
    tree = [on(device, random(n, seed=n) * (1 + rank())) for n in (3, 9, 1, 2, 4)]
    with mock.patch.object(trees, "_BUCKET_BYTES", 48):
        for x, mean, first in zip(tree, all_mean(tree), broadcast(tree)):
            assert_equal(first, random(x.size, seed=x.size))
            assert_close(mean, xg.to_numpy(first) * (1 + ranks().mean()))


@program
def order_under_jit(device, folder):
    def f(x, y):
        # On rank 0 alone the first is ready last, and two are the same expression.
        slow = x
        for _ in range(0 if rank() else 3):
            slow = xp.sort(slow) + 0 * xp.sum(slow)
        a, b, c = all_mean(slow), all_mean(y), all_mean(2 * y if rank() else y)
        unused = all_mean(x)
        looped = xg.scan(lambda total, row: (total + all_mean(row), None), x[0], y)[0]
        return a, b, c, looped, unused if rank() else None

    x, y = on(device, [1.0, 2.0]), on(device, [10.0, 20.0])
    for g in both_ways(f):
        a, b, c, looped, _ = g(x, y)
        assert_close([a, b, c], [[1, 2], [10, 20], np.array([10, 20]) * (2 - 1 / world_size())])
        assert_close(looped, 31)


@program
def broadcasting(device, folder):
    def made(n):
        xg.seed(n)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
        model[1].weight, model[0].table = model[0].weight, random(3, seed=n)
        return xg.to_device(model, device)

    model, expected = made(rank()), state(made(0))
    assert broadcast(model) is model
    assert_state(model, expected)
    assert model[1].weight is model[0].weight

    def own(n):
        floats = [np.array([-0.0, np.nan, n]).astype(kind) for kind in kinds(device)]
        return [*floats, np.array([n == 0]), np.array(2**62 + 1 + n)]

    for f in both_ways(broadcast):
        cell = nn.State(on(device, [rank()]))
        arrays, _, key = f((xg.to_device(own(rank()), device), cell, xg.random.key(rank())))
        assert [x.tobytes() for x in xg.to_numpy(arrays)] == [x.tobytes() for x in own(0)]
        assert_equal(cell, [0])
        assert_equal(xg.random.uniform(key, (2,)), xg.random.uniform(xg.random.key(0), (2,)))


@program
def other_transforms(device, folder):
    x = on(device, [1.0 + rank()])
    gradient = xg.grad(lambda x: xp.sum(x * all_mean(xg.stop_gradient(x))))(x)
    assert_close(gradient, [1 + ranks().mean()])
    assert_close(xg.vmap(lambda sample: sample + broadcast(x))(x), [[2 + rank()]])
    refused = {
        "no derivative": xg.grad(lambda x: xp.sum(all_mean(x))),
        "have no derivative": lambda x: xg.jvp(broadcast, (x,), (x,)),
        "cannot be mapped": xg.vmap(all_mean),
        "Under checkpoint": xg.checkpoint(all_mean),
    }
    for words, f in refused.items():
        for g in both_ways(f):
            with pytest.raises(xg.TraceError, match=words):
                g(x)
    with pytest.raises(TypeError, match="cannot average the key 'k'"):
        all_mean({"k": xg.random.key(0)})


@program
def differing_ranks(device, folder):
    if world_size() == 1:
        return
    x, is_last = on(device, [1.0, 2.0]), rank() == world_size() - 1
    for f in both_ways(all_mean):
        with pytest.raises(
            ValueError, match=r"0 has the float64\[2\] 'w' where .* float64\[1\] 'w'"
        ):
            f({"w": x[:1] if is_last else x})
    with pytest.raises(ValueError, match="has nothing more"):
        all_mean([x, None if is_last else x])
    with pytest.raises(RuntimeError, match=r"rank 0 is in all_mean, while rank \d is in broadcast"):
        (broadcast if is_last else all_mean)(x)
    assert_close(all_mean(x), x)


@program
def a_bad_label_under_jit(device, folder):
    @xg.jit
    def step(total, table, labels):
        total += all_mean(xp.sum(table[labels]))

    total, table = nn.State(on(device, 0.0)), on(device, [1.0, 2.0])
    with pytest.raises(IndexError, match="on 1 of the other ranks" if rank() else "7"):
        step(total, table, on(device, [0 if rank() else 7]))
    step(total, table, on(device, [1]))
    assert_close(total, 2)


class Relay:
    """A link that notes its calls."""

    def __init__(self, works):
        self.works, self.calls = works, []

    def connect(self, number, gather):
        self.calls.append("connect")
        self.gather = gather
        return gather(number) == list(ranks()) and self.works

    def sum(self, x):
        self.calls.append("sum")
        return sum(self.gather(x))

    def broadcast(self, x):
        self.calls.append("broadcast")
        return self.gather(x)[0]


@program
def the_way_taken(device, folder):
    x, group = on(device, [float(rank())]), launch.joined()
    if group is None:
        return
    all_mean(x)
    # NCCL, unless the ranks share the card.
    assert group._is_linked == (device == "gpu" and world_size() == 1)
    used = {"connect", "sum", "broadcast"}
    cases = [(True, False, used), (False, False, {"connect"}), (True, True, set())]
    for works, first_lacks, calls in cases if device == "cpu" else []:
        link = Relay(works)
        offered = None if first_lacks and rank() == 0 else link
        with mock.patch.object(resolve(device).backend, "link", return_value=offered):
            assert_close([all_mean(x), broadcast(x)], [[ranks().mean()], [0]])
        assert set(link.calls) == calls
        assert link.calls.count("connect") <= 1


JOBS = [(2, "cpu")] + [pytest.param((n, "gpu"), marks=pytest.mark.gpu) for n in (1, 2)]


@pytest.mark.parametrize("kind", JOBS, ids=str)
def test_on_real_ranks(kind, tmp_path):
    job = Job(*kind, tmp_path, PROGRAMS)
    for f in PROGRAMS:
        job.results(f)


@pytest.mark.parametrize("f", PROGRAMS)
def test_without_a_launcher(f, other_device, tmp_path):
    xg.distributed.init()
    assert (rank(), world_size()) == (0, 1)
    f(other_device, tmp_path)
