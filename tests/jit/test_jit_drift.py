"""A result that depends on state which moves by itself is fresh, or raises `TraceError`."""

import concurrent.futures
import contextlib
import datetime
import itertools
import queue
import random
import secrets
import time
import uuid

import numpy as np
import pytest
from jitting import listed, on
from routes import Plain

import xpgrad as xg
from xpgrad import nn, xp

SOURCES = {}


def source(make):
    SOURCES[make.__name__] = make
    return make


@source
def a_key_that_is_split():
    key = xg.random.key(0)

    def draw():
        nonlocal key
        key, used = xg.random.split(key)
        return xg.random.uniform(used, (), xp.float64)

    return draw


@source
def a_counter():
    state = Plain(n=0)

    def count():
        state.n += 1
        return state.n

    return count


@source
def a_counter_with_a_threshold():
    state = Plain(n=0)

    def advance():
        state.n += 1

    return lambda: (advance(), state.n > 5)[1]


@source
def a_counter_that_flows_through_another_variable():
    state = Plain(n=0, scale=0)

    def advance():
        state.n += 1
        state.scale = state.n // 5

    return lambda: (advance(), state.scale)[1]


@source
def a_counter_that_decides_a_local():
    state = Plain(n=0)

    def scale():
        state.n += 1
        value = 1
        if state.n > 5:
            value = 2
        return value

    return scale


@source
def a_counter_that_decides_a_store():
    state = Plain(n=0, scale=1)

    def advance():
        state.n += 1
        if state.n < 5:
            return
        state.scale = 2

    return lambda: (advance(), state.scale)[1]


@source
def a_counter_that_decides_what_is_returned():
    state = Plain(n=0)

    def late():
        state.n += 1
        if state.n > 5:
            return True
        return None

    return lambda: 2 if late() else 1


@source
def the_length_of_a_log():
    log = []
    return lambda: (log.append(None), len(log) // 5)[1]


@source
def a_list_that_is_used_up():
    stack = [9, 8, 7, 6, 5] * 9 + [1] * 4
    return lambda: stack.pop()


@source
def a_queue():
    waiting = queue.Queue()
    for n in range(50):
        waiting.put(n // 4)
    return lambda: waiting.get()


@source
def an_iterator():
    it = iter([1] * 4 + list(range(50)))
    return lambda: next(it)


@source
def a_generator_object():
    it = (n // 4 for n in itertools.count())
    return lambda: next(it)


@source
def a_cycle_in_a_dict():
    its = {"main": itertools.cycle([1, 1, 1, 2])}
    return lambda: sum(next(it) for it in its.values())


@source
def two_arrays_that_trade_places():
    state = Plain(a=xg.random.key(1), b=xg.random.key(2))

    def swap():
        state.a, state.b = state.b, state.a
        return xg.random.uniform(state.a, (), xp.float64)

    return swap


@source
def a_large_array():
    a = np.zeros(100_000)

    def add():
        nonlocal a
        a += 1
        return float(a[-1])

    return add


@source
def a_generator_behind_many_objects():
    holder = np.random.default_rng(0)
    for _ in range(12):
        holder = Plain(inner=[holder])

    def draw():
        x = holder
        while isinstance(x, Plain):
            x = x.inner[0]
        return float(x.random() < 0.3)

    return draw


def _torch():
    return pytest.importorskip("torch")


UNSEEDED = {
    "default_rng": lambda: np.random.default_rng().normal(),
    "Random": lambda: random.Random().random(),
    "secrets": lambda: float(secrets.randbits(40)),
    "uuid": lambda: float(uuid.uuid4().int),
    "torch": lambda: float(_torch().randn(2)[0]),
    "clock": lambda: float(time.perf_counter_ns()),
    "datetime": lambda: datetime.datetime.now().timestamp(),
}


def _results(f, count):
    """What the calls give before the first `TraceError`."""
    results = []
    with contextlib.suppress(xg.TraceError):
        while len(results) < count:
            results.append(f())
    return results


@pytest.mark.parametrize("name", SOURCES)
def test_jit_gives_what_plain_calls_would_until_it_raises(device, name):
    ours, plain, x = SOURCES[name](), SOURCES[name](), on(device, 0)
    f = xg.jit(lambda x: x + ours())
    results = _results(lambda: listed(f(x)), 9)
    assert results == [float(plain()) for _ in results]


@pytest.mark.parametrize("name", UNSEEDED)
def test_jit_never_repeats_a_draw_or_a_time(device, name):
    f, x = xg.jit(lambda x: x + UNSEEDED[name]()), on(device, 0)
    f(x)
    for _ in range(3):
        with pytest.raises(xg.TraceError, match=r"(?s)test_jit_drift\.py|\.py:\d+.*next_key"):
            f(x)


@pytest.mark.parametrize("name", [*SOURCES, *UNSEEDED])
def test_the_body_of_a_scan_is_refused(device, maybe_jit, name):
    draw = SOURCES[name]() if name in SOURCES else UNSEEDED[name]
    f = maybe_jit(lambda x: xg.scan(lambda c, _: (c + draw(), None), x, length=30)[0])
    with pytest.raises(xg.TraceError, match=r"nn\.State|next_key"):
        f(on(device, 0))


def test_the_body_of_a_scan_cannot_go_through_traced_arrays(device, maybe_jit):
    def f(weights):
        it = iter(xp.unstack(weights))
        return xg.scan(lambda c, _: (c * next(it), None), xp.ones_like(weights[0]), length=3)[0]

    with pytest.raises(xg.TraceError, match="the iterator it"):
        maybe_jit(xg.grad(f))(on(device, [1, 2, 3]))


def test_a_rare_coin_is_not_taken_for_a_constant():
    flips = []

    def coin():
        flips.append(np.random.default_rng().random() < 1e-9)
        return flips[-1]

    f = xg.jit(lambda x: -x if coin() else x)
    assert [listed(f(on("strict", 1))) for _ in range(5)] == [1] * 5
    assert len(flips) == 5


def test_the_error_names_the_variable_and_the_line():
    steps = 0

    @xg.jit
    def f(x):
        nonlocal steps
        steps += 1
        return x * steps

    f(np.ones(()))
    line = f.__wrapped__.__code__.co_firstlineno + 3
    with pytest.raises(xg.TraceError, match=rf"steps, which the function .*drift\.py:{line}"):
        f(np.ones(()))


def test_state_that_would_be_replaced_by_a_tracer_is_kept(device, maybe_jit):
    state = Plain(hidden=(before := on(device, 1)))

    def advance(x, _=None):
        state.hidden = x + state.hidden
        return state.hidden, None

    f = xg.jit(advance) if maybe_jit is xg.jit else lambda x: xg.scan(advance, x, length=2)
    with pytest.raises(xg.TraceError):
        f(on(device, 1))
    assert state.hidden is before


def test_work_that_is_done_in_the_first_call_alone(device):
    state, total = Plain(is_first=True), nn.State(on(device, 0))

    @xg.jit
    def f(x):
        total.value = 10 * x if state.is_first else total + x
        state.is_first = False

    for _ in range(4):
        f(on(device, 1))
    assert listed(total) == 13


def test_a_file_that_changes(tmp_path):
    file = tmp_path / "weight"
    file.write_text("2")
    f = xg.jit(lambda x: x * float(file.read_text()))
    assert [f(np.ones(())) for _ in range(3)] == [2] * 3
    file.write_text("3")
    assert _results(lambda: f(np.ones(())), 1) in ([], [3])


def test_a_saved_file_that_changes(tmp_path):
    xg.save(file := tmp_path / "weight", {"w": np.array(2.0)})
    f = xg.jit(lambda x: x * xg.load(file)["w"])
    assert [f(np.ones(())) for _ in range(3)] == [2] * 3
    xg.save(file, {"w": np.array(3.0)})
    assert _results(lambda: f(np.ones(())), 1) in ([], [3])


def test_a_setting_that_another_thread_reads_for_the_function():
    settings = Plain(weight=2.0)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        f = xg.jit(lambda x: x * pool.submit(lambda: settings.weight).result())
        assert [f(np.ones(())) for _ in range(3)] == [2] * 3
        settings.weight = 3.0
        assert _results(lambda: f(np.ones(())), 1) in ([], [3])


def _with_fallback(risky, kind=Exception):
    def f(x):
        try:
            return x * risky(x)
        except kind:
            return x

    return f


@pytest.mark.parametrize(
    "risky",
    [
        lambda x: float(xp.sum(x)),
        lambda x: 2 if xp.sum(x) > 0 else 3,
        lambda x: np.asarray(x).sum(),
        lambda x: len(x[x > 0]),
        lambda x: np.fromiter([xp.sum(x)], float)[0],
    ],
)
@pytest.mark.parametrize("transform", ["jit", "scan"])
def test_an_error_of_tracing_cannot_be_swallowed(device, risky, transform):
    f = _with_fallback(risky)
    run = (
        xg.jit(f)
        if transform == "jit"
        else lambda x: xg.scan(lambda c, _: (f(c), None), x, length=1)
    )
    with pytest.raises(xg.TraceError, match="does not know") as caught:
        run(on(device, [1, 2]))
    assert "caught this error" in caught.value.__notes__[0]


def test_an_error_that_a_plain_call_raises_too_may_be_caught(device):
    f = _with_fallback(lambda x: xp.reshape(x, (7,)), ValueError)
    assert listed(xg.jit(f)(on(device, [1, 2]))) == [1, 2]
