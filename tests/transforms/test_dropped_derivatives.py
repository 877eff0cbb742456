"""A derivative that is written to a `State` is dropped, so it must not reach the result."""

import numpy as np
import pytest
from helpers import assert_close, assert_equal, assert_state, on, random, state

import xpgrad as xg
from xpgrad import nn, optim, xp

MODES = {
    "grad": xg.grad,
    "jvp": lambda f: lambda x: xg.jvp(f, (x,), (x / x,))[1],
    "vjp": lambda f: lambda x: xg.vjp(f, x)[1](1.0)[0],
    "jacrev": xg.jacrev,
    "jacfwd": xg.jacfwd,
}


def scanned(f):
    return lambda x: xg.scan(lambda c, _: (c, f(c)), x, length=2)[1][1]


def with_rule(f):
    """`f` in a custom function that closes over its argument, so that no rule answers for it."""

    def call(x):
        custom = xg.custom_jvp(lambda one: one * f(x))
        custom.defjvp(lambda primals, tangents: (custom(*primals), None))
        return custom(1.0)

    return call


AROUND = {
    "plain": lambda f: f,
    "jit": xg.jit,
    "checkpoint": xg.checkpoint,
    "scan": scanned,
    "checkpoint in scan": lambda f: scanned(xg.checkpoint(f)),
    "scan in checkpoint": lambda f: xg.checkpoint(scanned(f)),
    "vmap": lambda f: lambda x: xg.vmap(lambda one: one * f(x))(xp.ones(2))[0],
    "custom": with_rule,
    "inner grad": lambda f: lambda x: xg.grad(lambda one: one * f(x))(1.0),
}

every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
both_modes = pytest.mark.parametrize("mode", [xg.grad, xg.jacfwd])
anywhere = pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)


def refused():
    return pytest.raises(xg.TraceError, match="stop_gradient")


@every_mode
def test_reading_a_write_back_raises_and_commits_nothing(device, maybe_jit, mode):
    def f(x):
        cache[:] = 3 * x
        return cache.sum()

    cache = nn.State(on(device, [0.0, 0.0]))
    line = f"written at test_dropped_derivatives.py:{f.__code__.co_firstlineno + 1}"
    with pytest.raises(xg.TraceError, match=f"(?s){line}.*stop_gradient"):
        maybe_jit(mode(f))(on(device, 2.0))
    assert_equal(cache, [0, 0])


@both_modes
@anywhere
@pytest.mark.parametrize("inside", ["write", "read", "both"])
def test_the_write_and_the_read_may_be_in_any_transform(mode, around, inside):
    def write(x):
        cache.value = stop(3 * x)
        return x

    def read(x):
        return x * cache

    f = {
        "write": lambda x: read(around(write)(x)),
        "read": lambda x: around(read)(write(x)),
        "both": around(lambda x: read(write(x))),
    }[inside]
    cache, stop = nn.State(0.0), xp.positive
    with refused():
        mode(f)(np.array(2.0))
    stop = xg.stop_gradient
    assert_close(mode(f)(np.array(2.0)), 6)


@both_modes
@anywhere
def test_a_write_that_is_only_written_again_is_fine(maybe_jit, mode, around):
    def f(x):
        mean.value = mean / 2 + x / 2
        return x * x

    mean = nn.State(0.0)
    assert_close(maybe_jit(mode(lambda x: around(f)(x) + around(f)(x)))(np.array(2.0)), 8)
    expected, mean = float(mean), nn.State(0.0)
    around(f)(np.array(2.0)), around(f)(np.array(2.0))
    assert_close(mean, expected)


@pytest.mark.parametrize(
    "read",
    [xg.stop_gradient, xp.floor, lambda cell: 6 * (cell > 0), lambda cell: 6 * xp.ones_like(cell)],
)
@pytest.mark.parametrize("around", [AROUND["plain"], scanned])
def test_a_read_with_no_derivative_is_fine(read, around):
    def f(x):
        cache.value = 3 * x
        return x * read(cache)

    cache = nn.State(0.0)
    assert_close(xg.grad(around(f))(np.array(2.0)), 6)


@both_modes
@anywhere
def test_a_counter_has_no_derivative_to_drop(mode, around):
    def f(x):
        calls.value = xg.checkpoint(lambda x: (x * x, calls * 0 + 3))(x)[1]
        return x * x * calls

    calls = nn.State(0.0)
    assert_close(xg.grad(mode(around(f)))(np.array(2.0)), 6)


@pytest.mark.parametrize(
    "read",
    [xp.linalg.cholesky, xp.linalg.inv, xp.linalg.eigvalsh, xp.fft.rfft, nn.Param, nn.Softmax(0)],
)
@pytest.mark.parametrize("around", [AROUND["plain"], xg.checkpoint])
def test_any_operation_passes_the_mark_on(read, around):
    def f(x):
        cache.value = x * xp.eye(2)
        return xp.sum(abs(read(cache)))

    cache = nn.State(np.eye(2))
    with refused():
        xg.grad(around(f))(np.array(2.0))


def test_loading_into_a_native_array_would_drop_it_too():
    tree = {"a": np.zeros(2)}

    def f(x):
        xg.load_state_dict(tree, {"a": 3 * x})
        return xp.sum(tree["a"])

    with refused():
        xg.grad(f)(np.ones(2))
    assert_equal(tree["a"], [0, 0])


@pytest.mark.parametrize("around", [AROUND["plain"], xg.checkpoint])
def test_a_callback_may_read_only_constant_cells(maybe_jit, around):
    def f(p):
        return p * around(lambda: xg.callback(lambda x: x * w.value, x, x))()

    w, x = nn.Param(3.0), np.array(2.0)
    assert_close(maybe_jit(xg.grad(f))(nn.Param(1.0)), 6)
    with refused():
        maybe_jit(xg.grad(f))(w)


def test_the_mark_ends_with_the_call_or_the_next_write(device, maybe_jit):
    def f(x):
        before = x * cache
        cache.value = x
        cache.value = 1.0
        after = x * cache
        cache.value = 3 * x
        return before + after, cache * 1

    cache, x = nn.State(on(device, 0.0)), on(device, 2.0)
    gradient = xg.grad(f, has_aux=True)
    first, second = maybe_jit(lambda x: (gradient(x), gradient(x)))(x)
    assert_close(np.array(xg.to_numpy([*first, *second])), [1, 6, 7, 6])


def test_a_pullback_raises_only_for_the_results_that_it_is_asked_about():
    def f(x):
        cache.value = 3 * x
        return x * x, cache * 1

    cache = nn.State(0.0)
    (_, kept), pullback = xg.vjp(f, 2.0)
    assert (kept, pullback((1.0, None))) == (6, (4,))
    with refused():
        pullback((1.0, 1.0))


@both_modes
def test_a_state_made_inside_or_mapped_or_sliced(maybe_jit, mode):
    def write(cell, x):
        cell.value = x
        return x

    def by_lane(x):
        xg.vmap(write)(cells, x * xp.ones(2))
        return cells.sum()

    def by_step(x):
        xg.scan(lambda x, cell: (write(cell, x), None), x, cells)
        return cells.sum()

    cells = nn.State(np.zeros(2))
    for f in [lambda x: nn.State(3 * x) * x, by_lane, by_step]:
        with refused():
            maybe_jit(mode(f))(np.array(2.0))


@both_modes
def test_a_later_step_of_a_scan_reads_what_an_earlier_one_wrote(mode):
    def step(_, x):
        y, older.value, old.value = older * 1, old * 1, x
        return None, y

    old, older = nn.State(0.0), nn.State(0.0)
    with refused():
        mode(lambda xs: xg.scan(step, None, xs)[1].sum())(np.ones(3))


@pytest.mark.parametrize("around", [AROUND["plain"], xg.checkpoint])
def test_it_cannot_leave_as_a_number_either(around):
    def f(x):
        cache.value = 3 * x
        assert f"{cache:.0f}" == "6"
        assert float(xg.stop_gradient(cache)) == 6
        return x * float(cache)

    cache = nn.State(0.0)
    with refused():
        xg.grad(around(f))(np.array(2.0))


@pytest.mark.parametrize("transform", [xg.grad, xg.jacfwd, xg.vmap])
def test_the_error_cannot_be_swallowed(transform):
    def f(x):
        try:
            return xp.sum(x) * float(xp.sum(x))
        except Exception:
            return xp.sum(x)

    with pytest.raises(xg.TraceError, match=r"float\(x\)"):
        transform(f)(np.ones(2))


def test_a_rule_answers_for_what_its_function_passes_through_a_state():
    @xg.custom_vjp
    def triple(x):
        cache.value = 3 * x
        return cache * 1

    cache = nn.State(0.0)
    triple.defvjp(lambda x: (triple(x), None), lambda _, g: (3 * g,))
    assert_close(xg.grad(lambda x: triple(triple(x)))(np.array(2.0)), 9)
    with refused():
        xg.grad(lambda x: triple(x) * cache)(np.array(2.0))


def test_a_cache_of_keys_and_values(device, maybe_jit):
    def decode(w):
        for position in range(2):
            keys[position] = w * (position + 1)
        return xp.sum(nn.scaled_dot_product_attention(w[None, :], keys, keys))

    keys, w = nn.State(on(device, np.zeros((2, 3)))), on(device, random(3))
    maybe_jit(decode)(w)
    assert_close(keys[1], 2 * w)
    with refused():
        maybe_jit(xg.grad(decode))(w)


@pytest.mark.parametrize("around", [AROUND["plain"], xg.checkpoint, scanned])
def test_batch_norm_may_be_called_twice_at_any_order(device, maybe_jit, around):
    def second(norm):
        slope = xg.grad(lambda x: xp.sum(around(norm)(around(norm)(x) ** 2) ** 3))
        return xg.grad(lambda x: xp.sum(slope(x) ** 2))

    x = on(device, random(4, 2))
    norm = xg.to_device(nn.BatchNorm1d(2, dtype=xp.float64), device)
    expected = second(lambda x: nn.batch_norm(x, None, None, training=True))(x)
    assert_close(maybe_jit(second(norm))(x), expected, 1e-8)
    assert np.all(xg.to_numpy(norm.running_mean.value) != 0)


def test_running_statistics_are_constants_to_the_loss_that_moved_them(device, maybe_jit):
    def loss(x):
        nn.batch_norm(x, mean, variance, training=True, momentum=1.0)
        return xp.sum(nn.batch_norm(x, mean, variance, eps=0.0))

    mean, variance = nn.State(on(device, [0.0])), nn.State(on(device, [1.0]))
    assert_close(maybe_jit(xg.grad(loss))(on(device, [[0.0], [2.0], [4.0]])), [[0.5]] * 3)


def test_a_frozen_param_may_follow_a_state_that_is_not_read_back(maybe_jit):
    def f(x):
        loss = x * codebook
        total.value = total + x
        codebook.value = total / 2
        return loss

    total, codebook = nn.State(0.0), nn.Param(5.0)
    assert_close(maybe_jit(xg.grad(f))(np.array(2.0)), 5)
    assert_close(codebook, 1)
    with refused():
        maybe_jit(xg.grad(lambda x: f(x) * codebook))(np.array(2.0))


def test_an_optimiser_and_an_average_inside_grad(maybe_jit):
    def trained(x, steps):
        w = xp.ones(1, dtype=xp.float64)
        opt = optim.Optimizer(w, optim.sgd(0.5, momentum=0.5))
        for _ in range(steps):
            w = opt.update(w, x * w)
        return w.sum()

    assert_close(maybe_jit(xg.grad(trained))(np.array(1.0), 1), -0.5)
    with refused():  # The second step reads the momentum of the first.
        maybe_jit(xg.grad(trained))(np.array(1.0), 2)

    def loss(model):
        ema.update(model)
        return model(np.ones(1, np.float32)).sum() * ema.model.bias[0]

    model = nn.Linear(1, 1)
    ema, before = optim.EMA(model, 0.5), state(model)
    assert_close(maybe_jit(xg.grad(loss))(model).bias, before["bias"], 1e-6)
    assert_state(model, before)


@pytest.mark.parametrize("around", [AROUND["plain"], xg.checkpoint, scanned])
def test_check_raises_too(around):
    def f(x, stop):
        cache[:] = stop(3 * x)
        return xp.sum(cache * x)

    cache = nn.State(np.zeros(2))
    with refused():
        xg.check(around(lambda x: f(x, xp.positive)), np.ones(2))
    assert xg.check(lambda x: f(x, xg.stop_gradient), np.ones(2))
