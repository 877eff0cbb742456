"""scan, against the plain Python loop that it stands for."""

import numpy as np
import pytest
from helpers import assert_close, assert_equal, on, random

import xpgrad as xg
from xpgrad import nn, optim, xp


def loop(f, carry, xs=None, length=None, reverse=False):
    ys = [None] * (length or len(xg.tree.leaves(xs)[0]))
    for i in range(len(ys))[:: -1 if reverse else 1]:
        carry, ys[i] = f(carry, xg.tree.map(lambda x, i=i: x[i], xs))
    return carry, xg.tree.map(lambda *rows: xp.stack(rows), *ys)


def assert_same(actual, expected, tolerance=1e-10):
    for a, b in zip(xg.tree.leaves(actual), xg.tree.leaves(expected), strict=True):
        assert_close(a, b, tolerance)


def recurrence(scan, reverse=False):
    def f(w, h, xs):
        def step(carry, x):
            h = xp.tanh(xp.asarray(w) @ carry["h"] + x)
            return {"h": h, "total": carry["total"] + xp.sum(h * h), "n": carry["n"] + 1}, h * x

        last, ys = scan(step, {"h": h, "total": 0.0, "n": 0}, xs, reverse=reverse)
        return xp.divide(last["total"], last["n"]) + xp.sum(xp.sin(ys)) + last["h"][0]

    return f


def along_itself(f):
    return lambda *args: xg.jvp(f, args, args)


def two_lanes(f, axes):
    def mapped(*args):
        batch = [x if axis is None else xp.stack([x, x / 2]) for x, axis in zip(args, axes)]
        return xg.vmap(f, axes)(*batch)

    return mapped


TRANSFORMS = {
    "value": lambda f: f,
    "grad": lambda f: xg.grad(f, (0, 1, 2)),
    "jvp": along_itself,
    "hessian": xg.hessian,
    "reverse twice": lambda f: xg.jacrev(xg.grad(f, 1)),
    "vmap of closure": lambda f: two_lanes(f, (0, None, None)),
    "vmap of grad": lambda f: two_lanes(xg.grad(f), (None, None, 0)),
    "grad of vmap": lambda f: xg.grad(lambda *a: xp.sum(two_lanes(f, (None, 0, None))(*a) ** 2)),
    "grad of checkpoint": lambda f: xg.grad(xg.checkpoint(f), (0, 2)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_equals_a_loop_under_every_transform(name, device, maybe_jit):
    args, reverse = (random(2, 2), random(2, seed=1), random(4, 2, seed=2)), len(name) % 2
    got = maybe_jit(TRANSFORMS[name](recurrence(xg.scan, reverse)))(*xg.to_device(args, device))
    assert xg.device_of(got) == device
    assert_same(got, TRANSFORMS[name](recurrence(loop, reverse))(*args))


def test_scans_nest(device, maybe_jit):
    def f(scan, w, xs):
        def outer(c, row):
            def inner(d, x):
                return xp.sin(d * w + x * c) + xg.random.uniform(xg.random.next_key()), d

            return scan(inner, c, row)

        last, ys = scan(outer, w, xs)
        return last + xp.sum(ys * ys)

    args = np.array(0.7), random(3, 2)
    got = maybe_jit(xg.value_and_grad(lambda *a: f(xg.scan, *a)))(*xg.to_device(args, device))
    xg.seed(0)
    assert_same(got, xg.value_and_grad(lambda *a: f(loop, *a))(*args))


def test_a_long_scan_is_compiled_even_eagerly(compiled_device):
    def f(rate, xs):
        return xg.scan(lambda c, x: (c * rate + x, None), 0.0, xs)[0]

    xs, powers = random(3000), np.arange(3000)[::-1]
    value, slope = xg.value_and_grad(f)(0.9, on(compiled_device, xs))
    assert_close(value, xs @ 0.9**powers, 1e-10)
    assert_close(slope, xs @ (powers * 0.9 ** (powers - 1.0)), 1e-10)


def test_the_program_does_not_grow_with_the_length(compiled_device):
    def plan(length):
        traces = []

        def f(w, xs):
            return xg.scan(lambda c, x: (traces.append(1) or xp.sin(c * w + x), None), w, xs)[0]

        text = xg.jit(xg.grad(f)).explain(*xg.to_device((np.ones(()), random(length)), device))
        return len(traces), len(text.splitlines())

    device = compiled_device
    assert plan(10_000) == plan(100)


def test_cells_are_carried(device, maybe_jit):
    total, last = xg.to_device((nn.State(1.0), nn.State(0.0)), device)

    def step(_, x):
        total.value = xg.stop_gradient(total * x)
        last.value = x
        return None, total * x

    f = maybe_jit(xg.grad(lambda xs: xp.sum(xg.scan(step, None, xs)[1])))
    # What is written is a constant, so each x counts once.
    assert_equal(f(on(device, [2.0, 3.0])), [2, 6])
    assert_equal(f(on(device, [2.0, 1.0])), [12, 12])
    assert_equal(total.value, 12)
    assert_equal(last.value, 1)


def test_each_step_and_lane_draws_afresh(device, maybe_jit):
    def draws(scan, x):
        def step(c, _):
            return c, c * xg.random.uniform(xg.random.next_key(), (), xp.float64)

        batch = xg.vmap(lambda c: scan(step, c, length=3)[1])(x)
        return batch, xg.random.uniform(xg.random.next_key())

    f = maybe_jit(lambda x: draws(xg.scan, x))
    got = [f(on(device, [1.0, 1.0])) for _ in range(2)]
    xg.seed(0)
    assert_same(got, [draws(loop, xp.ones(2)) for _ in range(2)])
    assert len(np.unique(xg.to_numpy([batch for batch, _ in got]))) == 12


def test_a_key_can_be_carried(device, maybe_jit):
    def f(scan, x):
        def step(key, x):
            key, used = xg.random.split(key)
            return key, x * xg.random.uniform(used)

        key, ys = scan(step, xg.random.key(3), x)
        return xg.random.uniform(key), ys

    assert_same(
        maybe_jit(lambda x: f(xg.scan, x))(on(device, [1.0, 2.0])), f(loop, xp.arange(1, 3))
    )


@pytest.mark.parametrize("in_place", [True, False])
def test_a_model_can_be_trained_in_the_carry(in_place, device, maybe_jit):
    def train(scan, model, opt, xs):
        def step(model, x):
            loss, grads = xg.value_and_grad(lambda model: xp.sum(model(x) ** 2))(model)
            if in_place:
                return opt.update(model, grads), loss
            return xg.tree.map(lambda p, g: p - 0.1 * g, model, grads), loss

        return scan(step, model, xs)

    model = nn.Linear(2, 1)
    args = model, optim.Optimizer(model, optim.adam(0.1)), random(3, 2)
    moved = xg.to_device(args, device)
    got = maybe_jit(lambda *args: train(xg.scan, *args))(*moved)
    assert_same((got, moved), (train(loop, *args), args), 1e-5)


def test_slices_of_cells_are_differentiated_and_written(device, maybe_jit):
    layers = xg.to_device({"w": nn.Param([2.0, 3.0]), "seen": nn.State([0.0, 0.0])}, device)

    def step(h, layer):
        layer["seen"].value = h
        return h * layer["w"], None

    grads = maybe_jit(xg.grad(lambda layers: xg.scan(step, xp.ones(()), layers)[0]))(layers)
    assert_equal(grads["w"].value, [3, 2])
    assert_equal(layers["seen"].value, [1, 2])


@pytest.mark.parametrize("length", [3, 600])
def test_a_bad_index_raises_and_commits_nothing(length, device, maybe_jit):
    steps, calls = xg.to_device((nn.State(0), nn.State(0)), device)

    @maybe_jit
    @xg.grad
    def f(table, indices):
        def step(c, i):
            steps.value += 1
            return c, table[i]

        calls.value += 1
        xg.scan(step, None, indices)
        return table[0]

    table = on(device, [1.0, 2.0])
    with pytest.raises(IndexError, match="7"):
        f(table, on(device, [0, 7] + [1] * (length - 2)))
    f(table, on(device, [1] * length))
    assert_equal(steps.value, length)
    assert_equal(calls.value, 1)


def test_a_number_takes_the_dtype_that_the_body_gives_it(device, maybe_jit):
    f = maybe_jit(lambda xs: xg.scan(lambda c, x: (c + x, c), 0, xs))
    last, ys = xg.to_numpy(f(on(device, [1.5, 2], np.float32)))
    assert (last.dtype, ys.dtype, last, ys.tolist()) == (np.float32, np.float32, 3.5, [0, 1.5])


def test_what_is_no_array_cannot_change():
    with pytest.raises(TypeError, match="changed the carry 'mode'"):
        xg.scan(lambda c, _: ({"mode": "b"}, None), {"mode": "a"}, length=2)


def test_no_steps(device, maybe_jit):
    f = maybe_jit(lambda c, xs: xg.scan(lambda c, x: (c + x, c), c, xs))
    assert_same(f(on(device, [1.0]), on(device, np.ones((0, 1)))), (np.ones(1), np.ones((0, 1))))


def test_a_param_refuses_a_derivative_that_comes_in_a_later_step():
    kept = nn.Param(0.0)

    def step(c, x):
        kept.value = c
        return c + x, None

    with pytest.raises(xg.TraceError, match=r"tree\.map"):
        xg.grad(lambda xs: xg.scan(step, xp.zeros(()), xs)[0])(np.ones(2))


def test_a_mapped_cell_is_carried_by_sample(device, maybe_jit):
    def f(total, xs):
        def step(_, x):
            total.value += x
            return None, None

        xg.scan(step, None, xs)

    totals, xs = xg.to_device((nn.State([0.0, 0.0]), np.arange(6.0).reshape(2, 3)), device)
    maybe_jit(xg.vmap(f))(totals, xs)
    assert_equal(totals.value, [3, 12])


def test_lanes_cannot_write_to_one_cell():
    kept = nn.State(0.0)

    def step(c, x):
        kept.value = x
        return c, None

    with pytest.raises(xg.TraceError, match="each batch element"):
        xg.vmap(lambda xs: xg.scan(step, None, xs))(np.ones((2, 2)))


@pytest.mark.parametrize(
    ("step", "xs", "error", "message"),
    [
        (lambda c, x: c, np.ones(2), TypeError, "pair"),
        (lambda c, x: (c[:1], x), np.ones(2), ValueError, "shape"),
        (lambda c, x: (c.astype(xp.float32), x), np.ones(2), TypeError, "dtype"),
        (lambda c, x: ((c, c), x), np.ones(2), ValueError, "structure"),
        (lambda c, x: (None, x), np.ones(2), ValueError, "None"),
        (lambda c, x: (c if x > 0 else -c, x), np.ones(2), xg.TraceError, "scan does not know"),
        (lambda c, x: (c, x), (np.ones(2), np.ones(3)), ValueError, "2 from xs.0, 3 from xs.1"),
        (lambda c, x: (c, x), None, ValueError, "number of steps"),
        (lambda c, x: (c, x), 1.0, ValueError, "no axes"),
    ],
)
def test_mistakes_are_explained(step, xs, error, message):
    with pytest.raises(error, match=message):
        xg.scan(step, np.ones(2), xs)


def test_a_draw_from_a_host_generator_would_repeat_and_is_refused(maybe_jit):
    rng = np.random.default_rng(0)
    with pytest.raises(xg.TraceError, match="random generator"):
        maybe_jit(lambda x: xg.scan(lambda c, _: (c + rng.normal(), None), x, length=3))(np.ones(2))


def test_what_the_loss_ignores_cannot_poison_the_gradient(device, maybe_jit):
    def loss(a):
        def step(carry, x):
            total, diverging = carry
            return (total + xp.sum(a), diverging @ (a * xp.inf) + x), None

        opaque = xg.callback(np.sin, a, a)
        return xg.scan(step, (0.0, xp.ones(2)), opaque)[0][0]

    assert_equal(maybe_jit(xg.grad(loss))(on(device, np.eye(2))), np.full((2, 2), 2))


def test_a_cotangent_reaches_a_carry_by_way_of_others():
    def loss(a):
        return xg.scan(lambda c, _: ((c[1], c[2], c[2] * a), ()), (a, a, a), length=5)[0][0]

    assert xg.grad(loss)(2.0) == 32


def test_a_cell_whose_slices_are_written_cannot_be_used_whole(maybe_jit):
    cell = nn.State(np.ones(3))

    def step(total, part):
        part += 1
        return total + xp.sum(cell), None

    with pytest.raises(xg.TraceError, match="as a whole"):
        maybe_jit(lambda cell: xg.scan(step, 0.0, cell))(cell)
    assert_equal(cell, [1, 1, 1])


def test_a_range_is_not_passed_whole_to_each_step():
    with pytest.raises(TypeError, match="cannot slice a range"):
        xg.scan(lambda c, x: (c, None), 0.0, (np.ones(3), range(3)))


class Counter:
    def __init__(self, total, step):
        self.total, self.step = total, step


xg.tree.register(Counter, lambda c: ((c.total,), c.step), lambda step, xs: Counter(*xs, step))


@pytest.mark.parametrize(
    ("init", "following"),
    [
        (Counter(0.0, 1), lambda c: Counter(c.total + c.step, c.step + 1)),
        (Counter(0.0, 1), lambda c: [c.total]),
        ({"total": 0.0}, lambda c: c | {"mode": "warm"}),
    ],
)
def test_a_change_to_the_structure_of_the_carry_is_not_dropped(init, following):
    with pytest.raises(TypeError, match="changed the carry"):
        xg.scan(lambda c, _: (following(c), None), init, length=2)
