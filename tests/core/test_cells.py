"""Cells: reading and writing them, ties, binding by identity, and committing all or nothing."""

import contextlib
import copy
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_close, assert_equal, is_native, on

import xpgrad as xg
from xpgrad import nn, optim, xp


class Counter(nn.Module):
    def __init__(self):
        self.calls = nn.State(0)

    def forward(self, x, i=0):
        self.calls += 1
        return x[i] * self.calls


@pytest.fixture(params=["fresh", "used by jit"])
def cell(request, device):
    """Compiled code updates a cell's memory in place, which no reader may notice."""
    cell = nn.Param(on(device, [1.0, 2.0], np.float32))
    if request.param != "fresh":
        xg.jit(lambda cell: cell * 2)(cell)
    return cell


def test_construction_assignment_and_reading_all_copy(device):
    source = on(device, [1.0, 2.0])
    cell = nn.State(source)
    source[0] = 5.0
    assert_equal(cell, [1, 2])
    cell.value = source
    source[1] = cell.value[0] = 9.0
    assert_equal(cell, [5, 2])
    assert is_native(cell.value, device)


def test_what_was_read_from_a_cell_never_changes(cell, maybe_jit):
    reads = [cell.value, cell[:], cell.T, xp.asarray(cell), copy.copy(cell), nn.State(cell)]
    reads += [xg.stop_gradient(cell), xg.to_device(cell, cell.device), xg.tree.leaves(cell)[0]]
    maybe_jit(lambda cell: cell.__iadd__(1))(cell)
    cell[0] = 7.0
    assert_equal(cell, [7, 3])
    for read in reads:
        assert_equal(read, [1, 2])


def test_the_ways_to_write(cell, device):
    same = cell
    cell.value = [3, 4]
    cell[0] = 5
    cell[1:] *= 2
    cell -= on(device, [1.0, 1.0])
    assert cell is same
    assert cell.dtype == xp.float32
    assert_equal(cell, [4, 7])


def test_a_write_keeps_shape_dtype_and_device_or_raises(other_device):
    cell = nn.State(on(other_device, [1, 2]))
    for new, error in [
        (on(other_device, [1, 2, 3]), ValueError),
        (1, ValueError),
        (on(other_device, [1, 2], np.int32), TypeError),
        ([0.5, 0.5], TypeError),
        ([np.array(3), np.array(4)], TypeError),
        (np.array([3, 4]), xg.DeviceMismatchError),
    ]:
        with pytest.raises(error):
            cell.value = new
    assert_equal(cell, [1, 2])


def test_a_number_that_does_not_fit_raises(device, maybe_jit):
    cell = nn.State(on(device, 0, np.uint8))
    assign = maybe_jit(lambda cell, n: setattr(cell, "value", n))
    assign(cell, np.int64(200))
    with pytest.raises(OverflowError):
        assign(cell, np.int64(300))
    assert int(cell) == 200


def test_a_write_to_a_part_read_from_a_cell_is_not_lost_silently(device):
    cell = nn.State(on(device, np.zeros((2, 2))))
    for part in [cell[0], next(iter(cell)), cell.T, cell.reshape(-1)]:
        with pytest.raises(ValueError, match=r"cell\[i, j\]"):
            part[1] = 1.0
    for own in [cell[0].copy(), cell[[0, 1]], xp.asarray(cell)]:
        own[1] = 1.0
    assert_equal(cell, np.zeros((2, 2)))


def test_a_param_must_be_floating():
    with pytest.raises(TypeError, match=r"nn\.State"):
        nn.Param(np.arange(2))


COPIERS = {
    "to_device": lambda tree: xg.to_device(tree, xg.device_of(tree)),
    "there and back": lambda tree: xg.to_device(xg.to_device(tree, "strict"), xg.device_of(tree)),
    "astype": lambda tree: xg.astype(tree, xp.float32),
    "map": lambda tree: xg.tree.map(lambda x: x, tree),
    "map under jit": xg.jit(lambda tree: xg.tree.map(lambda x: x * 1, tree)),
    "deepcopy": copy.deepcopy,
    "pickle": lambda tree: pickle.loads(pickle.dumps(tree)),
}


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
def test_a_copy_has_new_cells_with_the_same_ties(device, copier):
    shared, other = xg.to_device((nn.Linear(2, 2), nn.Linear(2, 2)), device)
    other.weight = shared.weight
    nn.freeze(other.bias)
    model = copier(nn.Sequential(shared, other, shared))
    assert model[0] is model[2]
    assert model[0].weight is model[1].weight is not shared.weight
    assert list(nn.parameters(model)) == ["0.weight", "0.bias"]
    assert xg.device_of(model) == device
    model[1].weight += 1
    assert_equal(model[0].weight, shared.weight + 1)


def test_the_gradient_of_a_tie_is_the_total(device, maybe_jit):
    w = nn.Param(on(device, 1.0))
    gradient = maybe_jit(xg.grad(lambda tree: 2 * tree["a"] + 3 * tree["b"]))({"a": w, "b": w})
    assert gradient["a"] is gradient["b"]
    assert_equal(gradient["a"], 5)


def test_a_param_is_differentiated_however_it_is_reached(device, maybe_jit):
    w, constant = nn.Param(on(device, 2.0)), nn.Param(on(device, 10.0))

    def f(first, second):
        return first * second * w.value * constant

    assert_equal(maybe_jit(xg.grad(f))(w, w), 120)
    assert_equal(maybe_jit(lambda w: xg.jvp(lambda p: f(p, w), (w,), (1.0,))[1])(w), 120)


def test_a_param_can_be_differentiated_at_two_levels(device, maybe_jit):
    w = nn.Param(on(device, 2.0))
    slope = xg.grad(lambda p: p * w * w)
    assert_equal(maybe_jit(xg.grad(lambda p: slope(p) * w))(w), 36)


def test_stop_gradient_unties(device, maybe_jit):
    def f(w):
        (constant,) = xg.stop_gradient([w])
        assert constant is not w
        return w * constant

    assert_equal(maybe_jit(xg.grad(f))(nn.Param(on(device, 3.0))), 3)


def test_a_param_refuses_a_value_that_carries_a_derivative(device, maybe_jit):
    def f(x):
        w.value = w - x
        return x

    w = nn.Param(on(device, 1.0))
    with pytest.raises(xg.TraceError, match=r"tree\.map"):
        maybe_jit(xg.grad(f))(on(device, 3.0))
    assert float(w) == 1


def test_a_param_made_inside_a_transform_keeps_the_derivative(device, maybe_jit):
    assert_equal(maybe_jit(xg.grad(lambda x: nn.Param(x * x) * 2))(on(device, 3.0)), 12)


def test_reads_of_a_state_see_its_writes(device, maybe_jit):
    def f(x):
        last.value = xg.stop_gradient(x * x)
        assert type(last.value) is xg.Array
        return x * last

    last = nn.State(on(device, 0.0))
    assert_equal(maybe_jit(xg.grad(f))(on(device, 3.0)), 9)
    assert_equal(last, 9)


def test_a_state_is_written_once_a_call(device, maybe_jit):
    counter, x = xg.to_device((Counter(), np.ones(1)), device)
    second = maybe_jit(xg.grad(lambda x: xp.sum(xg.grad(lambda y: counter(y) ** 2)(x))))
    assert_close(second(x), [2])
    assert_close(second(x), [8])
    _, pullback = xg.vjp(counter, x)
    pullback(1.0), pullback(1.0)
    assert int(counter.calls) == 3


OUTERMOST = {
    "module": lambda model: model,
    "grad": xg.grad,
    "jvp": lambda model: lambda x, i: xg.jvp(lambda x: model(x, i), (x,), (x,)),
    "vjp": lambda model: lambda x, i: xg.vjp(lambda x: model(x, i), x),
    "jit": xg.jit,
    "jit in a module": lambda model: lambda x, i: nn.Sequential(lambda x: xg.jit(model)(x, i))(x),
}


@pytest.mark.parametrize("wrap", OUTERMOST.values(), ids=OUTERMOST)
def test_a_call_that_raises_commits_nothing(device, wrap):
    counter, x = xg.to_device((Counter(), np.ones(2)), device)
    call = wrap(counter)
    with pytest.raises(IndexError):
        call(x, on(device, 2))
    assert int(counter.calls) == 0
    call(x, on(device, 1))
    assert int(counter.calls) == 1


def test_an_interrupt_undoes_the_inner_calls_that_had_finished():
    counter, w = Counter(), nn.Param(1.0)
    opt = optim.Optimizer(w, optim.sgd(1.0))

    def f(x):
        counter(x)
        opt.update(w, 1.0)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        xg.grad(f)(np.ones(1))
    assert (int(counter.calls), float(w)) == (0, 1)
    assert type(w.value) is np.ndarray


def test_threads_bind_the_same_cell_each_for_itself(device):
    w, together = nn.Param(on(device, 3.0)), threading.Barrier(3, timeout=60)

    def f(p, power):
        together.wait()
        result = w**power
        together.wait()
        return result

    with ThreadPoolExecutor(2) as pool:
        gradients = [pool.submit(xg.grad(f), w, power) for power in (2, 3)]
        together.wait()
        seen = w.value
        together.wait()
    assert is_native(seen, device)
    assert_close(gradients[0].result(), 6)
    assert_close(gradients[1].result(), 27)


def test_another_thread_sees_a_write_only_once_it_is_committed():
    count, seen = nn.State(0), []

    def f(x):
        count.value = 1
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(int, count).result())
        return x

    xg.grad(f)(1.0)
    assert (seen, int(count)) == ([0], 1)


@pytest.mark.parametrize("interrupted", [{0}, {2}, {1, 3, 4}])
def test_an_interrupt_in_the_middle_of_a_commit_leaves_every_write(interrupted):
    stores = itertools.count()

    class Interrupted(nn.State):
        def _store(self, value):
            if next(stores) in interrupted:
                raise KeyboardInterrupt
            super()._store(value)

    cells = [Interrupted(0.0) for _ in range(3)]

    def f(x):
        for cell in cells:
            cell += 1
        return x

    with pytest.raises(KeyboardInterrupt):
        xg.grad(f)(1.0)
    assert [cell.value for cell in cells] == [1, 1, 1]


@pytest.mark.parametrize("inner", [xg.grad, xg.jacfwd, xg.checkpoint, xg.jit])
def test_a_call_whose_error_is_caught_wrote_nothing(inner, maybe_jit):
    def fails(x, earlier, fresh):
        earlier += 10
        fresh.value = 5.0
        xg.random.next_key()
        raise KeyError

    def f(x, earlier, fresh):
        earlier += 1
        with contextlib.suppress(KeyError):
            inner(fails)(x, earlier, fresh)
        return earlier + fresh, xg.random.next_key()

    cells = nn.State(0.0), nn.State(0.0)
    total, key = maybe_jit(f)(1.0, *cells)
    xg.seed(0)
    assert (float(total), [cell.value for cell in cells]) == (1, [1, 0])
    assert int(key) == int(xg.random.next_key())
