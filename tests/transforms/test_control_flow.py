"""`cond`, `switch`, `while_loop` and `fori_loop`, against the same programs in plain Python."""

import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.core.values import Trace
from xpgrad_numpy.backend import NumPyBackend


def python_while(cond_fun, body_fun, val):
    while cond_fun(val):
        val = body_fun(val)
    return val


def python_fori(lower, upper, body_fun, val):
    for i in range(int(lower), int(upper)):
        val = body_fun(i, val)
    return val


PYTHON = SimpleNamespace(
    while_loop=python_while,
    fori_loop=python_fori,
    cond=lambda pred, true_fun, false_fun, *xs: (true_fun if pred else false_fun)(*xs),
    switch=lambda index, branches, *xs: branches[int(index)](*xs),
)


def newton(flow, x):
    def step(y):
        return (y + x / y) / 2

    return flow.while_loop(lambda y: abs(y * y - x) > 1e-13 * x, step, x + 0.0)


def kinked(flow, x):
    """Each branch has a NaN derivative where the other is taken."""
    return flow.cond(x > 2, lambda x: xp.log(x - 2) * x, lambda x: xp.sqrt(2 - x), x)


def nested(flow, x):
    def inner(i, y):
        branches = [xp.sin, lambda y: y * x / 3, lambda y: newton(flow, y * y + x)]
        return flow.switch((i + xp.astype(x, xp.int64)) % 3, branches, y)

    return flow.fori_loop(0, xp.astype(x, xp.int64) + 1, inner, x / 2)


def long(flow, x):
    """More steps than there are checkpoints."""

    def step(state):
        y, n = state
        return y + 0.01 * xp.sin(y * x), n + 1

    return flow.while_loop(lambda state: state[1] < 25 * x, step, (x * 0 + 1, 0))[0]


def wide(flow, x):
    """Too large a state for a lane."""

    def step(u):
        return u + x * xp.sin(xp.roll(u, 1)) ** 2 / 4

    return xp.sum(flow.while_loop(lambda u: xp.sum(u) < 500, step, xp.linspace(1, 2, 200)))


def recording(flow, x):
    """Reads a table, and writes one row of another in each step."""

    def step(i, rows):
        rows = xp.asarray(rows, copy=True)
        rows[i + 1] = rows[i] * x * xp.linspace(0.1, 0.5, 12)[i]
        return rows

    return xp.sum(flow.fori_loop(0, xp.astype(x, xp.int64) + 3, step, xp.ones((12, 2)) * x) ** 2)


def unrolled(program, x):
    """The value and two derivatives, by differentiating the plain Python."""

    def f(x):
        return program(PYTHON, x)

    value, slope = xg.value_and_grad(f)(np.asarray(x))
    return value, slope, xg.grad(xg.grad(f))(np.asarray(x))


def slope_of(f):
    return lambda x: xg.jvp(f, (x,), (xp.ones_like(x),))[1]


POINTS = np.array([1.5, 3.25, 6.5])
PROGRAMS = [newton, kinked, nested, long, wide, recording]


@pytest.fixture(params=PROGRAMS, ids=lambda f: f.__name__, scope="module")
def case(request):
    """A function, and its value and two derivatives at the points."""
    expected = np.array([unrolled(request.param, x) for x in POINTS]).T
    return lambda x: request.param(xg, x), expected


def assert_close(found, expected):
    np.testing.assert_allclose(xg.to_numpy(found), expected, rtol=1e-9, atol=1e-12)


def test_both_modes(case, looping, compiled_device):
    f, expected = case
    everything = looping(lambda x: (*xg.value_and_grad(f)(x), slope_of(f)(x)))
    for n, x in enumerate(POINTS):
        found = everything(xg.to_device(np.asarray(x), compiled_device))
        assert_close(found, expected[[0, 1, 1], n])


def test_vmap_in_either_order(case, looping, compiled_device):
    f, expected = case

    def everything(xs):
        values, pullback = xg.vjp(xg.vmap(f), xs)
        return values, pullback(xp.ones_like(xs))[0], xg.vmap(xg.grad(f))(xs)

    assert_close(looping(everything)(xg.to_device(POINTS, compiled_device)), expected[[0, 1, 1]])


@pytest.mark.parametrize("outer", [xg.grad, slope_of], ids=["reverse", "forward"])
def test_second_order(case, outer, compiled_device):
    f, expected = case
    x = xg.to_device(np.asarray(POINTS[1]), compiled_device)
    assert_close(xg.jit(outer(xg.grad(f)))(x), expected[2, 1])


@pytest.mark.parametrize("program", [nested, wide])
def test_a_backend_with_no_compiler(program, maybe_jit):
    found = maybe_jit(xg.vmap(xg.value_and_grad(lambda x: program(xg, x))))(
        xg.to_device(POINTS[:2], "strict")
    )
    assert_close(found, np.array([unrolled(program, x)[:2] for x in POINTS[:2]]).T)


@pytest.mark.parametrize("program", [nested, long, wide, recording])
def test_the_code_for_a_gpu(program, emulated_gpu):
    found = xg.jit(xg.vmap(xg.value_and_grad(lambda x: program(xg, x))))(POINTS)
    assert_close(found, np.array([unrolled(program, x)[:2] for x in POINTS]).T)


def test_vmap_of_vmap(looping, compiled_device):
    def f(a, b):
        return xg.while_loop(lambda y: y < 50, lambda y: y * a + b, a)

    a, b = np.array([1.5, 2.0, 7.0]), np.linspace(0, 9, 7)
    table = looping(xg.vmap(xg.vmap(xg.grad(f), (None, 0)), (0, None)))
    expected = [
        [xg.grad(lambda a: python_while(lambda y: y < 50, lambda y: y * a + c, a))(x) for c in b]  # noqa: B023
        for x in a
    ]
    assert_close(table(*xg.to_device((a, b), compiled_device)), expected)


def test_an_empty_batch(looping):
    def f(x):
        return kinked(xg, newton(xg, x))

    assert looping(xg.vmap(xg.grad(f)))(np.ones(0)).shape == (0,)


@pytest.mark.parametrize("size", [3, 40], ids=["small", "large"])
def test_the_gradient_by_what_all_elements_share(size, looping):
    def loss(flow, w, x):
        def step(h):
            return h + xp.tanh(w @ h) ** 2 + 0.1

        return xp.sum(flow.while_loop(lambda h: xp.mean(h) < 2, step, x))

    rng = np.random.default_rng(0)
    w, xs = rng.normal(size=(size, size)) / size, rng.normal(size=(5, 1)) + np.zeros(size)
    found = looping(xg.grad(lambda w: xp.sum(xg.vmap(lambda x: loss(xg, w, x))(xs))))(w)
    assert_close(found, sum(xg.grad(lambda w: loss(PYTHON, w, xp.asarray(x)))(w) for x in xs))  # noqa: B023


@pytest.mark.parametrize("steps", [0, 1, 2, 64, 65, 66, 2146, 5000])
def test_reverse_mode_for_any_number_of_steps(steps):
    def f(x, n):
        return xg.fori_loop(0, n, lambda i, y: y * x + i, 1.0)

    x = 0.999
    slope = steps * x ** (steps - 1) + sum(
        i * (steps - 1 - i) * x ** (steps - 2 - i) for i in range(steps)
    )
    assert_close(xg.jit(xg.grad(f))(np.asarray(x), np.asarray(steps)), slope)


def test_reverse_mode_keeps_few_carries():
    def f(x):
        return xp.sum(xg.fori_loop(0, 200_000, lambda i, y: y + 1e-6 * xp.sin(y), x))

    text = xg.jit(xg.grad(f)).explain(np.ones(10_000))
    planned = int(text.split(" checks, ")[1].split()[0].replace(",", ""))
    assert planned < 80 * 80_000


# Cells and keys


def test_cells_in_a_loop_and_its_condition(looping, compiled_device):
    total, tests = xg.to_device(
        (nn.State(np.zeros(())), nn.State(np.zeros((), int))), compiled_device
    )

    def goes_on(x):
        tests.value += 1
        return total.value < 10

    def step(x):
        total.value += x
        return 2 * x

    f, x = (
        looping(lambda x: xg.while_loop(goes_on, step, x)),
        xg.to_device(np.ones(()), compiled_device),
    )
    assert (float(f(x)), float(total.value), int(tests.value)) == (16, 15, 5)
    assert (float(f(x)), float(total.value), int(tests.value)) == (1, 15, 6)


def test_only_the_branch_that_is_taken_writes(looping, compiled_device):
    a, b = xg.to_device([nn.State(np.zeros(300)), nn.State(np.zeros(2))], compiled_device)

    def write(cell):
        def branch(x):
            cell.value += x

        return branch

    f = looping(lambda x: xg.cond(x > 0, write(a), write(b), x))
    for x in 1.0, -5.0, 2.0:
        assert f(xg.to_device(np.asarray(x), compiled_device)) is None
    assert (float(a.value[-1]), float(b.value[-1])) == (3, -5)


def test_each_element_writes_its_own_cell(looping):
    def count_halvings(counter, x):
        def step(x):
            counter.value += 1
            return x / 2

        return xg.while_loop(lambda x: x > 1, step, x)

    counters = nn.State(np.zeros(3, int))
    looping(xg.vmap(count_halvings))(counters, np.array([1.0, 8.0, 100.0]))
    assert counters.value.tolist() == [0, 3, 7]


def test_the_gradient_by_a_model_that_a_body_closes_over(looping):
    def loss(flow, model, x):
        return xp.sum(flow.while_loop(lambda h: xp.sum(h * h) < 9, lambda h: h + model(h) ** 2, x))

    model, x = xg.astype(nn.Linear(3, 3), xp.float64), np.ones(3)
    found = looping(xg.grad(lambda model, x: loss(xg, model, x)))(model, x)
    expected = xg.grad(lambda model, x: loss(PYTHON, model, x))(model, x)
    assert_close(found.weight.value, expected.weight.value)


def draws(limit):
    """Uniform numbers until one is below the limit, and then one more from each kind of place."""

    def uniform():
        return xg.random.uniform(xg.random.next_key(), (), xp.float64)

    def step(state):
        seen, _, n = state
        seen = xp.asarray(seen, copy=True)
        seen[n] = (x := uniform())
        return seen, x, n + 1

    start = xp.zeros(200), limit * 0 + 1, 0
    seen = xg.while_loop(lambda state: state[1] >= limit, step, start)[0]
    return xp.concat([seen, xp.stack([xg.cond(limit > 0, uniform, lambda: 0.0), uniform()])])


def test_keys_are_fresh_and_the_same_however_it_runs(looping, compiled_device):
    def run(wrap, device):
        xg.seed(1)
        f, limits = wrap(xg.vmap(draws)), xg.to_device(np.array([0.1, 0.2, 0.1]), device)
        return np.stack([xg.to_numpy(f(limits)) for _ in range(2)])

    found = run(looping, compiled_device)
    np.testing.assert_array_equal(found, run(lambda f: f, "strict"))
    drawn = found[found > 0]
    assert len(set(drawn)) == drawn.size > 24


# Errors


def walk(table, start, counter=None):
    def step(i):
        if counter is not None:
            counter.value += 1
        return table[i]

    return xg.while_loop(lambda i: i != 0, step, start)


def test_a_bad_index_ends_the_loop_and_changes_no_cell(looping, compiled_device):
    # Clamped, the bad index would lead back to itself for ever.
    table, counter = xg.to_device((np.array([0, 0, 1, 9]), nn.State(np.zeros(()))), compiled_device)
    f = looping(lambda start: walk(xp.asarray(table), start, counter))
    with pytest.raises(IndexError, match=r"Index 9 .*test_control_flow\.py"):
        f(xg.to_device(np.asarray(3), compiled_device))
    assert float(counter.value) == 0
    assert (int(f(xg.to_device(np.asarray(2), compiled_device))), float(counter.value)) == (0, 2)


def test_a_loop_does_not_start_after_a_bad_index(looping):
    f = looping(lambda steps, i: xg.while_loop(lambda x: x < 1, lambda x: x + steps[i], 0.0))
    g = looping(
        lambda steps, i: (lambda h: xg.while_loop(lambda x: x < 1, h.__add__, 0.0))(steps[i])
    )
    for function in f, g:
        with pytest.raises(IndexError, match="Index 7"):
            function(xp.asarray([1.0, 0.0]), np.asarray(7))


def test_a_long_scan_ends_at_its_first_error(looping):
    def f(table):
        return xg.scan(lambda i, _: (table[i], None), 1, length=10**12)[0]

    with pytest.raises(IndexError, match="Index 5"):
        looping(f)(xp.asarray([0, 2, 5]))


def test_an_element_that_has_finished_does_not_raise(looping, compiled_device):
    def total(values, count):
        return xg.fori_loop(count, 4, lambda i, total: total + values[i], 0.0)

    values, counts = xg.to_device((np.arange(1.0, 5.0), np.array([0, 3, 4, 99])), compiled_device)
    f = looping(xg.vmap(xg.value_and_grad(total), (None, 0)))
    found, slopes = xg.to_numpy(f(values, counts))
    assert (found.tolist(), slopes.sum(axis=1).tolist()) == ([10, 4, 0, 0], [4, 1, 0, 0])
    with pytest.raises(IndexError, match="Index -9"):
        f(values, xg.to_device(np.array([0, 3, -9, 99]), compiled_device))


@pytest.mark.parametrize("size", [2, 300])
def test_a_branch_that_is_not_taken_does_not_raise_or_run_for_ever(size, looping):
    def f(table, i):
        def endless_unless_even():
            return xg.while_loop(lambda n: n != 0, lambda n: n - 2, i) + table[i]

        return xg.cond((i < 3) & (i % 2 == 0), endless_unless_even, lambda: -table[0])

    table = np.arange(1.0, 4.0)[:, None] + np.zeros(size)
    found = looping(xg.vmap(f, (None, 0)))(table, np.array([0, 1, 2, 50]))
    assert found[:, 0].tolist() == [1, -1, 3, -1]


def test_plain_python_that_would_raise_does_so_only_if_it_runs(maybe_jit):
    table = [1.0, 2.0]

    @maybe_jit
    def f(which, rate):
        branches = [lambda: table[5], lambda: 1 / rate, lambda: table[-9], lambda: table[1]]
        steps = xg.fori_loop(0, which - 3, lambda i, x: x + table[7], 10.0)
        return xg.switch(xp.minimum(which, 3), branches) + steps

    assert [float(f(np.asarray(n), rate)) for n, rate in [(1, 4.0), (3, 0.0)]] == [10.25, 12]
    for which, error in (0, IndexError), (1, ZeroDivisionError), (2, IndexError), (4, IndexError):
        with pytest.raises(error):
            f(np.asarray(which), 0.0)


def test_a_loop_over_an_empty_array(maybe_jit):
    f = maybe_jit(lambda x: xg.fori_loop(0, len(x), lambda i, total: total + x[i], 1.0))
    assert f(xp.zeros(0)) == 1


@pytest.mark.parametrize("index", [-1, 2, np.uint64(2**63)])
def test_switch_refuses_an_index_out_of_range(index, looping):
    with pytest.raises(IndexError, match="for a switch of 2 branches"):
        looping(lambda i: xg.switch(i, [xp.sin, xp.cos], 1.0))(np.asarray(index))


def test_a_singular_matrix_in_a_loop(looping):
    def f(a):
        return xg.fori_loop(0, 3, lambda i, x: xp.linalg.solve(a - i * xp.eye(2), x), xp.ones(2))

    with pytest.raises(np.linalg.LinAlgError):
        looping(f)(np.diag([2.0, 5.0]))


def test_an_error_in_a_callback_leaves_a_compiled_loop(looping):
    counter = nn.State(np.zeros(()))

    def step(x):
        counter.value += 1
        return xg.callback(lambda x: np.asarray(math.log(x)), x, x)

    with pytest.raises(ValueError, match=r"math domain|expected a positive"):
        looping(lambda x: xg.while_loop(lambda x: x > -9, step, x))(np.asarray(100.0))
    assert counter.value == 0


ONE = np.ones(2, np.float32)
MISTAKES = [
    (ValueError, "pred must be one boolean", lambda x: xg.cond(x > 0, abs, abs, x)),
    (TypeError, "pred must be one boolean, got list", lambda x: xg.cond([True], abs, abs, x)),
    (TypeError, "cond takes a function", lambda x: xg.cond(True, x, x)),
    (ValueError, r"shape \(2,\) in true_fun, but \(\) in", lambda x: xg.cond(True, abs, xp.sum, x)),
    (TypeError, "float32 in true_fun, but bool in", lambda x: xg.cond(True, abs, xp.isnan, x)),
    (ValueError, "result of false_fun", lambda x: xg.cond(True, lambda: (x, x), lambda: x)),
    (TypeError, "differ in structure", lambda x: xg.cond(True, lambda: (x, "a"), lambda: (x, "b"))),
    (TypeError, "index must be one integer", lambda x: xg.switch(x[0], [abs], x)),
    (ValueError, "at least one branch", lambda x: xg.switch(0, [], x)),
    (TypeError, "sequence of functions", lambda x: xg.switch(0, abs, x)),
    (ValueError, "cond_fun must be one boolean", lambda x: xg.while_loop(xp.isnan, abs, x)),
    (TypeError, "cond_fun must .* NoneType", lambda x: xg.while_loop(lambda x: None, abs, x)),
    (ValueError, "new carry has the shape", lambda x: xg.while_loop(xp.any, xp.sum, x)),
    (TypeError, "upper must be one integer", lambda x: xg.fori_loop(0, 2.5, max, x)),
    (xg.TraceError, "xg.cond", lambda x: xg.while_loop(xp.any, lambda x: x if x[0] else -x, x)),
]


@pytest.mark.parametrize(("error", "message", "f"), MISTAKES)
def test_a_mistake_gets_the_same_error_with_or_without_jit(error, message, f, maybe_jit):
    with pytest.raises(error, match=message):
        maybe_jit(f)(xp.asarray(ONE))


@pytest.mark.parametrize(
    "run",
    [
        lambda f, x: xg.while_loop(lambda x: x < 9, f, x),
        lambda f, x: xg.while_loop(lambda x: f(x) < 9, lambda x: x + 1, x),
        lambda f, x: xg.fori_loop(0, 3, lambda i, x: f(x), x),
        lambda f, x: xg.cond(x > 0, abs, f, x),
    ],
    ids=["body", "condition", "fori_loop", "cond"],
)
def test_python_state_that_a_body_advances_is_refused(run, maybe_jit):
    state = SimpleNamespace(step=1)

    def f(x):
        state.step += 1
        return x + state.step

    with pytest.raises(xg.TraceError, match="which the function itself changes"):
        maybe_jit(lambda x: run(f, x))(np.ones(()))


def test_nested_bodies_are_not_traced_twice_for_each_level():
    def nested(depth, x):
        def body(state):
            return state[0] + 1, nested(depth - 1, x) + state[1]

        return xg.while_loop(lambda state: state[0] < 1, body, (0, x))[1] if depth else xp.sin(x)

    def traces(depth):
        before = Trace().level
        assert float(nested(depth, xp.asarray(0.0))) == 0
        return Trace().level - before

    assert traces(6) < 4 * traces(3)


def test_a_generator_in_an_inner_body_is_refused():
    rng = np.random.default_rng(0)

    def inner(x):
        return xg.fori_loop(0, 2, lambda i, x: x + rng.normal(), x)

    with pytest.raises(xg.TraceError, match="random generator"):
        xg.while_loop(lambda x: x < 9, inner, xp.asarray(0.0))


def test_a_body_may_move_what_it_closes_over_to_its_device(other_device, maybe_jit):
    table = np.array([1.0, 2.0])

    def step(x):
        return x * xp.asarray(table, dtype=x.dtype, device=x.device)

    def grown(x):
        def body(x):
            return xg.cond(x[0] > 0, lambda x: xg.fori_loop(0, 2, lambda i, x: step(x), x), abs, x)

        return xp.sum(xg.while_loop(lambda x: x[1] < 10, body, x))

    gradient, x = maybe_jit(xg.grad(grown)), xg.to_device(np.ones(2, np.float32), other_device)
    assert xg.to_numpy(gradient(x)).tolist() == [1, 16]
    table[1] = 3
    assert xg.to_numpy(gradient(x)).tolist() == [1, 81]


def test_nested_bodies_that_never_settle_are_refused_quickly():
    steps, traces = Counter(), []

    def step(x):
        traces.append(None)
        steps["inner"] += 1
        return x + min(steps["inner"], 1)

    def outer(x):
        return xg.while_loop(lambda x: x < 5, step, x)

    with pytest.raises(xg.TraceError, match="which the function itself changes"):
        xg.while_loop(lambda x: x < 5, outer, np.ones(()))
    assert len(traces) < 20


# Types


def test_python_numbers_take_the_dtype_of_the_arrays_beside_them(maybe_jit, device):
    def f(x):
        last = xg.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + xp.max(x)), (0, 0.0))
        weak = xg.cond(x[0] > 0, lambda: 1, lambda: 0.5)
        return *last, xg.cond(x[0] > 0, lambda: 2, lambda: xp.max(x)), x * weak

    found = xg.to_numpy(maybe_jit(f)(xg.to_device(ONE, device)))
    assert [x.dtype for x in found] == [np.int64, *[np.float32] * 3]
    assert [x.sum() for x in found] == [3, 3, 2, 2]


def test_trees_are_matched_by_path(maybe_jit):
    def f(x):
        return xg.cond(x > 0, lambda: {"a": x, "b": [2 * x]}, lambda: {"b": [x], "a": 3 * x})

    assert maybe_jit(f)(np.asarray(-1.0)) == {"a": -3, "b": [-1]}


@pytest.mark.parametrize("dtype", [np.float16, np.complex64, np.uint8, np.bool_])
def test_a_carry_of_any_dtype(dtype, looping, compiled_device):
    def f(x, n):
        return xg.fori_loop(0, n, lambda i, x: xp.roll(x, 1), x)

    x, steps = (np.arange(9) % 4).astype(dtype).reshape(3, 3), np.array([0, 1, 5])
    found = looping(xg.vmap(f))(*xg.to_device((x, steps), compiled_device))
    np.testing.assert_array_equal(xg.to_numpy(found), list(map(np.roll, x, steps)))


@pytest.mark.parametrize("upper", [3, np.asarray(3)], ids=["counted", "open-ended"])
def test_a_loop_is_compiled_once(upper, monkeypatch):
    compile_task, tasks = NumPyBackend.compile, []
    monkeypatch.setattr(NumPyBackend, "compile", lambda *xs: tasks.append(xs) or compile_task(*xs))
    f = xg.jit(lambda x: xg.fori_loop(0, upper, lambda i, x: x + i, x))
    assert ([float(f(np.ones(()))) for _ in range(4)], len(tasks)) == ([4] * 4, 1)


def test_arithmetic_on_half_precision_in_a_cheap_branch_of_a_loop(looping, compiled_device):
    def f(x, n):
        return xg.fori_loop(0, n, lambda i, x: xg.cond(i < 2, lambda: x + x, lambda: x - 1), x)

    x, steps = np.float16([1, 2, 3]), np.array([0, 1, 5])
    found = looping(xg.vmap(f))(*xg.to_device((x, steps), compiled_device))
    np.testing.assert_array_equal(xg.to_numpy(found), [1, 4, 9])


def test_the_derivative_of_a_carry_that_a_step_would_overwrite(looping):
    def f(x, n):
        return xg.fori_loop(0, n, lambda i, x: xp.ones_like(x), 3 * x)

    def slopes(x, n):
        return xg.grad(f)(x, n), slope_of(lambda x: f(x, n))(x)

    assert_close(looping(xg.vmap(slopes))(np.ones(2), np.array([0, 2])), [[3, 0], [3, 0]])


def test_updates_of_rows_in_place_keep_their_order(generating_device):
    def f(flow, x, n):
        def step(i, state):
            total, rows = state
            rows = rows.copy()
            rows[i] += rows[-1]
            return total + rows[2 * i], rows

        return xp.sum(xp.sin(flow.fori_loop(0, n, step, (x, x))[0]))

    x, n = np.linspace(0, 1, 200).reshape(40, 5), np.array(3)
    found = xg.jit(xg.grad(lambda x, n: f(xg, x, n)))(*xg.to_device((x, n), generating_device))
    assert_close(found, xg.grad(lambda x: f(PYTHON, x, n))(x))


def test_a_loop_of_no_steps(looping):
    assert looping(lambda x: xg.fori_loop(5, 2, lambda i, x: x / 0, x))(np.ones(())) == 1
    assert looping(xg.grad(lambda x: xg.while_loop(xp.isnan, xp.sqrt, x)))(np.zeros(())) == 1


def test_carries_that_trade_places(looping, compiled_device):
    def f(a, b, n):
        return xg.fori_loop(0, n, lambda i, s: (s[1], s[0] + xp.flip(s[1]), s[0]), (a, b, a))

    a, b = np.arange(200.0), np.ones(200)
    expected = python_fori(0, 7, lambda i, s: (s[1], s[0] + s[1][::-1], s[0]), (a, b, a))
    assert_close(looping(f)(*xg.to_device((a, b, np.asarray(7)), compiled_device)), expected)
