"""`jit` with randomness, with the other transforms, inside layers and across threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jitting import listed, on
from numpy.testing import assert_allclose, assert_array_equal

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.core.transactions.transaction import Transaction
from xpgrad.ops.movement import cast, transfer


def assert_close(got, wanted):
    got, wanted = (xg.tree.leaves(xg.to_numpy(tree)) for tree in (got, wanted))
    for a, b in zip(got, wanted, strict=True):
        assert_allclose(a, b, rtol=1e-13, strict=True)


def test_draws_are_fresh_in_each_call_and_the_same_bits_as_eager_ones(device):
    def draw(x):
        first = xg.random.uniform(xg.random.next_key(), 3, device=device)
        xg.random.next_key()
        return xp.stack([first, xg.random.uniform(xg.random.next_key(), 3, device=device)])

    def run(*functions):
        xg.seed(1)
        return np.stack([xg.to_numpy(f(on(device, 0))) for f in functions])

    jitted, wanted = xg.jit(draw), run(draw, draw, draw, draw)
    assert len(np.unique(wanted)) == wanted.size
    assert_array_equal(run(jitted, jitted, draw, jitted), wanted)
    assert_array_equal(run(jitted, draw, jitted, jitted), wanted)


def test_the_stream_can_be_saved_and_restored_between_calls(device):
    draw = xg.jit(lambda: xg.random.uniform(xg.random.next_key(), 2, device=device))
    draw()
    state = xg.random.get_state()
    wanted = listed(draw())
    assert listed(draw()) != wanted
    xg.random.set_state(state)
    assert listed(draw()) == wanted


def test_seeding_inside_happens_in_every_call():
    def draw(seed):
        xg.seed(seed)
        return xg.random.uniform(xg.random.next_key())

    jitted = xg.jit(draw)
    for seed in [3, 3, np.int64(4), np.int64(5)]:
        assert (jitted(seed), repr(xg.random.get_state())) == (
            draw(seed),
            repr(xg.random.get_state()),
        )


def test_keys_are_traced_and_can_be_returned(device):
    traces = []

    def draw(keys):
        traces.append(None)
        return xg.random.split(keys[0]), xg.random.integers(keys[1], 4, 0, 1000, device=device)

    def run(f):
        results = [(xg.random.split(xg.random.key(7)), None)]
        for _ in range(3):
            results.append(f(results[-1][0]))
        return [(repr(keys), listed(numbers)) for keys, numbers in results[1:]]

    ours = run(xg.jit(draw))
    assert len(traces) == 2
    assert ours == run(draw)


def test_the_backward_pass_uses_the_mask_of_the_forward_pass(device):
    def dropped(x):
        y = x * xg.random.bernoulli(xg.random.next_key(), 0.5, x.shape)
        return y.sum(), y

    f = xg.jit(xg.grad(dropped, has_aux=True))
    (first, kept), (second, _) = (xg.to_numpy(f(on(device, np.ones(64)))) for _ in range(2))
    assert_array_equal(first, kept)
    assert not np.array_equal(first, second)


def wave(x):
    return (xp.sin(x) * x).sum()


@pytest.mark.parametrize(
    "compose",
    [
        lambda jit: jit(xg.grad(wave)),
        lambda jit: xg.grad(jit(wave)),
        lambda jit: jit(jit(wave)),
        lambda jit: jit(xg.value_and_grad(jit(wave))),
        lambda jit: xg.grad(lambda x: jit(xg.grad(wave))(x).sum()),
        lambda jit: lambda x: xg.jvp(jit(wave), (x,), (x,)),
        lambda jit: jit(lambda x: xg.jvp(xg.grad(wave), (x,), (x,))),
        lambda jit: lambda x: xg.vjp(jit(xp.sin), x)[1](x),
        lambda jit: jit(lambda x: xg.vjp(xp.sin, x)[1](x)),
        lambda jit: xg.grad(lambda x: jit(lambda: wave(x))()),
        lambda jit: jit(lambda x: xg.grad(lambda s: wave(s * x))(0.5)),
    ],
)
def test_it_composes_with_derivatives_and_itself(device, compose):
    ours, eager = compose(xg.jit), compose(lambda f: f)
    for values in [[0.5, 1], [2, -3]]:
        assert_close(ours(on(device, values)), eager(on(device, values)))


def test_a_compiled_function_still_carries_derivatives(device):
    weight = nn.Param(on(device, 3))
    square = xg.jit(lambda: weight * weight)
    assert listed(square()) == 9
    assert listed(xg.grad(lambda w: square())(weight)) == 6
    assert listed(square()) == 9


def test_a_pullback_made_outside_can_be_jitted(device):
    pullback = xg.jit(xg.vjp(xp.square, on(device, [1, 2]))[1])
    for scale in [1, 3]:
        assert listed(pullback(on(device, [scale, scale]))[0]) == [2 * scale, 4 * scale]


def test_state_is_written_once_however_deep_the_nesting(device):
    count = nn.State(on(device, 0))

    @xg.jit
    def inner(x):
        count.value = count + 1
        return x * count

    x = on(device, 1)
    calls = [inner, xg.grad(inner), xg.jit(inner), xg.jit(xg.grad(inner))] * 2
    assert [listed(f(x)) for f in calls] == list(range(1, 9))


def test_a_model_returned_through_grad_has_its_present_numbers(device):
    f = xg.jit(xg.grad(lambda model: (model.weight * model.table, model), has_aux=True))
    for n in [1, 2]:
        model = nn.Module()
        model.weight, model.table = nn.Param(on(device, n)), on(device, 10 * n)
        grads, same = f(model)
        assert same.weight is model.weight
        assert listed(grads.weight) == listed(same.table) == 10 * n


class Counter(nn.Module):
    def __init__(self, start):
        self.count = nn.State(start)

    @xg.jit
    def forward(self, x):
        self.count += 1
        return x * self.count


def test_as_a_method_it_follows_the_instance(device):
    a, b, x = Counter(on(device, 0)), Counter(on(device, 10)), on(device, 1)
    results = [f(x) for f in (a, b, a.forward, b.forward, a, xg.jit(a), xg.grad(a))]
    assert all(type(result) is type(x) for result in results)
    assert [listed(result) for result in results] == [1, 11, 2, 12, 3, 4, 5]


def test_inside_a_forward_it_sees_earlier_writes_and_is_undone_with_the_call(device):
    class Outer(nn.Module):
        def __init__(self):
            self.inner = Counter(on(device, 0))

        def forward(self, x, fail):
            self.inner.count += 10
            result = self.inner.forward(x)
            assert isinstance(result, xg.Array)
            if fail:
                raise KeyError("late")
            return result + self.inner.count

    model, x = Outer(), on(device, 1)
    model.inner.forward(x)
    assert listed(model(x, False)) == 24
    with pytest.raises(KeyError):
        model(x, True)
    assert listed(model.inner.forward(x)) == 13


class Moving(Transaction):
    """Moves and widens what a function closes over, as `xg.check` does."""

    def __init__(self, device):
        super().__init__()
        self.device = xg.device_of(on(device, 0))

    def admit(self, value):
        return transfer(cast(value, xp.float64), self.device)

    def place(self, device):
        return self.device


def test_a_trace_over_moved_values_serves_no_other_call(device):
    table, cell = np.array([1, 2], np.float32), nn.State(np.array([10, 20], np.float32))
    f = xg.jit(lambda: (xp.add(table, 1), cell.value + 1))
    for _ in range(2):
        with Moving(device).active():
            moved = f()
        with Transaction().active():
            plain = f()
        for results, place, dtype in [(moved, device, np.float64), (plain, "cpu", np.float32)]:
            assert xg.device_of(results) == place
            wanted = np.array([[2, 3], [11, 21]], dtype)
            assert_array_equal(np.stack(xg.to_numpy(results)), wanted, strict=True)


def test_threads_share_a_function_but_not_their_numbers(device):
    @xg.jit
    def accumulate(total, x):
        total += xp.sum(x @ x)
        return total * 1

    start = threading.Barrier(4)

    def work(n):
        total, x = nn.State(on(device, 0)), on(device, np.full((32, 32), n))
        start.wait(timeout=60)
        return [listed(accumulate(total, x)) for _ in range(100)]

    with ThreadPoolExecutor(4) as pool:
        for n, totals in enumerate(pool.map(work, range(4))):
            assert totals == [32**3 * n * n * calls for calls in range(1, 101)]


def test_another_thread_uses_a_model_eagerly_while_it_is_traced():
    model, x = nn.Linear(2, 2), np.ones((1, 2), np.float32)
    with ThreadPoolExecutor(1) as pool:
        meanwhile = []

        @xg.jit
        def f(x):
            model.bias.value = model.bias + 1
            meanwhile.append(pool.submit(model, np.ones((1, 2))).result(timeout=60))

        wanted = model(x)
        f(x)
    assert_array_equal(meanwhile[0], wanted)
