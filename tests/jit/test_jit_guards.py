"""Whatever Python state a jitted function reads, a change to it shows in the next call."""

import collections
import contextlib
import cProfile
import dataclasses
import functools
import gc
import logging
import pstats
import random
import sys
import tempfile
import time
import tracemalloc
import types
import warnings

import numpy as np
import pytest
import routes
from jitting import batch, listed, make, on, step
from routes import ROUTES, Plain

import xpgrad as xg
from xpgrad import nn, optim, xp
from xpgrad.jit import cache
from xpgrad.reads import buffers


@pytest.fixture(autouse=True)
def _restored():
    with routes.restoring():
        yield


@pytest.fixture
def work(monkeypatch):
    """Counts the traces and the compilations."""
    counts = collections.Counter()

    def count(name, f):
        monkeypatch.setattr(cache, f.__name__, lambda *args: (counts.update([name]), f(*args))[1])

    count("traces", cache.trace)
    count("compiles", cache.Dispatcher)
    return counts


@pytest.mark.parametrize("name", ROUTES)
def test_a_change_shows_in_the_next_call(device, name, work):
    f, put = ROUTES[name]()
    jitted, x = xg.jit(f), on(device, [1, 2])
    for number in [1.0, 3.0, 5.0]:
        if number != 1:
            put(number)
        for _ in range(3):
            assert listed(jitted(x)) == [number, 2 * number]
        # By now it has settled.
        before = work["traces"]
        jitted(x)
        assert work["traces"] == before


def _as_argument(f):
    jitted = xg.jit(lambda f, x: f(x))
    return functools.partial(jitted, f)


def _in_a_passed_module(f):
    return _as_argument(nn.Sequential(f))


def _in_a_closed_over_dict(f):
    parts = {"all": [f]}
    return xg.jit(lambda x: [g(x) for g in parts["all"]][0])  # noqa: RUF015


def _under_transforms(f):
    return xg.jit(lambda x: xg.vmap(xg.checkpoint(lambda row: f(row)))(x[None])[0])


REACHES = [xg.jit, _as_argument, _in_a_passed_module, _in_a_closed_over_dict, _under_transforms]


@pytest.mark.filterwarnings("ignore:jit has traced")
@pytest.mark.parametrize("seed", range(40))
def test_jit_equals_the_plain_call_whatever_changes_between_calls(seed, other_device):
    rng = random.Random(seed)
    chosen = [ROUTES[name]() for name in rng.sample(sorted(ROUTES), 4)]
    functions = [f for f, _ in chosen]

    def f(x):
        return functions[0](functions[1](x)) + sum(g(x) for g in functions[2:])

    jitted = rng.choice(REACHES)(f)
    for _ in range(14):
        if rng.random() < 0.4:
            rng.choice(chosen)[1](float(rng.randrange(-9, 100)))
        x = on(other_device, [rng.randrange(9) for _ in range(rng.choice([2, 2, 2, 3]))])
        assert listed(jitted(x)) == listed(f(xp.asarray(x)))


@pytest.mark.parametrize("name", ["a_namespace", "a_forward_method", "a_helper_in_another_module"])
def test_fit_follows_a_change_between_its_steps(device, name):
    (f, put), model = ROUTES[name](), nn.Module()
    model.w = nn.Param(on(device, 0))

    def batches():
        for number in [1.0, 1.0, 1.0, 0.0, 10.0]:
            put(number)
            yield on(device, [1])

    opt = optim.Optimizer(model, optim.sgd(1.0))
    xg.fit(model, opt, lambda model, x: -xp.sum(f(x) * model.w), batches(), progress=False)
    assert listed(model.w) == 13


def test_an_item_of_a_long_list_of_cells(device):
    cells = [nn.State(on(device, 1)) for _ in range(300)]
    f = xg.jit(lambda: cells[0] + next(reversed(cells)))
    assert [listed(f()) for _ in range(3)] == [2] * 3
    cells[0] = nn.State(on(device, 10))
    assert listed(f()) == 11


def test_the_attribute_of_a_callable_argument(device):
    f, put = ROUTES["a_callable_object"]()
    jitted = _as_argument(f)
    for number in [1.0, 1.0, 1.0, 2.0]:
        put(number)
        assert listed(jitted(on(device, 1))) == number


Batch = dataclasses.make_dataclass("Batch", ["x", "y"])
Pair = collections.namedtuple("Pair", "x y")


def _product(x, y):
    return x * y


def _unpacked(state, w):
    x, y = state.batch
    return w * x * y


BATCHES = {
    "variables": (Pair, lambda s, w: w * s.batch.x * s.batch.y),
    "unpacked": (lambda x, y: (x, y), _unpacked),
    "dict": (lambda x, y: {"x": x, "y": y}, lambda s, w: w * s.batch["x"] * s.batch["y"]),
    "dataclass": (Batch, lambda s, w: xp.multiply(s.batch.x, s.batch.y) * w),
    "helper": (Pair, lambda s, w: _product(_product(w, s.batch.x), s.batch.y)),
    "starred": (Pair, lambda s, w: xg.grad(lambda w, x, y: xp.sum(w * w * x * y))(w, *s.batch) / 2),
    "tree": (Batch, lambda s, w: xg.grad(lambda w, b: xp.sum(w * w * b.x * b.y))(w, s.batch) / 2),
}


@pytest.mark.parametrize("kind", BATCHES)
@pytest.mark.parametrize("wrap", [lambda x: x, xp.asarray], ids=["native", "Array"])
def test_the_batch_of_a_loop_is_an_input(device, kind, wrap, work):
    (pack, use), state = BATCHES[kind], Plain()
    f = xg.jit(lambda w: use(state, w))
    for n in range(12):
        x, y = wrap(on(device, [n, 1])), wrap(on(device, [2, n]))
        state.batch = pack(x, y)
        assert listed(f(on(device, [1, 1]))) == [2 * n, n]
        x[1] = 3
        assert listed(f(on(device, [1, 1]))) == [2 * n, 3 * n]
    assert work == {"traces": 2, "compiles": 1}


def test_settings_that_are_replaced_beside_a_batch_that_always_is(device):
    state = {"batch": None, "settings": {"weight": 1.0}}
    f = xg.jit(lambda: xg.checkpoint(lambda s: s["batch"] * s["settings"]["weight"])(state))
    for n in range(8):
        state["batch"] = on(device, [n])
        if n == 6:
            state["settings"] = {"weight": 2.0}
        assert listed(f()) == [n * (1 + (n >= 6))]


def test_arrays_that_were_one_and_are_now_two(device):
    first = second = on(device, 1)
    f = xg.jit(lambda x: x + first + 10 * xp.asarray(second))
    assert [listed(f(on(device, 0))) for _ in range(3)] == [11] * 3
    second = on(device, 2)
    assert listed(f(on(device, 0))) == 21


def test_a_closed_over_array_of_another_shape_or_dtype(device):
    f = xg.jit(lambda x: x * table)
    for values, dtype in [([1, 2], np.float32), ([3, 4], np.float64), ([[5]], np.float64)] * 2:
        table = on(device, values, dtype)
        for _ in range(3):
            got = xg.to_numpy(f(on(device, 1, np.float32)))
            np.testing.assert_array_equal(got, np.array(values, dtype), strict=True)


def test_a_key_that_is_split_outside_is_an_input(device, work):
    def draw(x):
        return x + xg.random.uniform(sub, (2,), xp.float64)

    f, key = xg.jit(draw), xg.random.key(0)
    for _ in range(12):
        key, sub = xg.random.split(key)
        assert listed(f(on(device, 0))) == listed(xg.vmap(draw)(on(device, [0]))[0, ...])
    assert work == {"traces": 2, "compiles": 1}


def test_an_array_that_its_own_library_reads_is_traced_again_but_compiled_once(device, work):
    table = on(device, [1, 2])
    f = xg.jit(lambda x: x + table if table[0] > 0 else x - table)
    for n in [1, 1, 1, 2, 3, 3, -1]:
        table[0] = n
        assert listed(f(on(device, 0))) == [abs(n), 2 if n > 0 else -2]
    assert work["compiles"] == 2


def test_the_name_of_a_temporary_directory_is_no_random_draw():
    def f(x):
        with tempfile.TemporaryDirectory():
            return x + 1

    assert [xg.jit(f)(np.zeros(())) for _ in range(2)] == [1, 1]


def test_an_array_too_large_to_compare_is_traced_in_every_call(monkeypatch, work):
    monkeypatch.setattr(buffers, "MOST_BYTES", 64)
    table = np.ones(100)
    f = xg.jit(lambda x: x * table.max())
    with pytest.warns(UserWarning, match="cannot watch table"):
        for n in [1] * 10 + [2]:
            table[50] = n
            assert f(np.ones(())) == n
    assert work == {"traces": 11, "compiles": 2}


def test_what_the_function_does_not_read_may_change(device, work):
    class Trainer:
        def __init__(self):
            self.model, self.opt = make(device)
            self.data = np.zeros((50, 3))
            self.history, self.options = [], {"steps": 0, "weight": 2.0}

        def loss(self, model, x, y):
            return nn.mse_loss(model(x), y) * self.options["weight"] / len(self.data)

        def step(self, x, y):
            self.opt.update(self.model, xg.grad(self.loss)(self.model, x, y))

    trainer = Trainer()
    jitted = xg.jit(trainer.step)
    for n in range(12):
        trainer.history.append(n)
        trainer.data[0] = trainer.options["steps"] = trainer.epoch = n
        trainer.options["weight"] = float("2.0")
        jitted(*batch(device, n))
    assert work == {"traces": 2, "compiles": 1}


def test_the_length_of_a_data_set_does_not_guard_its_samples(work):
    class Dataset:
        def __init__(self):
            self.data = np.zeros((10, 3))

        def __len__(self):
            return len(self.data)

        def __getitem__(self, index):
            return self.data[index]

    dataset = Dataset()
    loader = xg.DataLoader(dataset, 2)
    f = xg.jit(lambda x: x * len(dataset) * len(loader) * len(loader.dataset))
    for dataset.data[0] in range(12):
        assert listed(f(on("strict", 1))) == 500
    assert work == {"traces": 2, "compiles": 1}


def test_going_back_to_an_earlier_value_compiles_nothing(work):
    flags = Plain(double=False)
    f = xg.jit(lambda x: 2 * x if flags.double else x)
    for flags.double in [False, True] * 6:
        assert f(np.ones(())) == 1 + flags.double
    assert work == {"traces": 4, "compiles": 2}


def test_repeated_retracing_names_the_variable():
    args = Plain()
    f = xg.jit(lambda x: x * args.kl_weight)
    with pytest.warns(UserWarning, match=r"args\.kl_weight changed\. Pass .* as an argument"):
        for args.kl_weight in range(12):
            f(on("strict", 1))


class Counted:
    calls = 0


def _harmless():
    count, log, counts = 0, [], collections.Counter()
    logger, stats = logging.getLogger("steps"), types.SimpleNamespace(calls=0)

    def variable():
        nonlocal count
        count += 1
        print(f"call {count}", len(log))

    def attributes():
        stats.calls = stats.calls + 1
        Counted.calls += 1

    def containers():
        counts["steps"] += 1
        log.append((len(log), "step {}".format(counts["steps"])))

    def timing():
        start = time.perf_counter()
        log.append(time.perf_counter() - start)

    def logged():
        stats.calls += 1
        logger.warning("call %d at %s", stats.calls, time.time())

    def now_and_then():
        stats.calls += 1
        if stats.calls % 100 == 0 and not log:
            message = "late" if stats.calls > 500 else "early"
            print(message)
        else:
            counts["quiet"] += 1
        if stats.calls == 1 or Counted.calls is None:
            logger.info("first")

    def report(message):
        log.append(message)
        print(message)

    def helper():
        stats.calls += 1
        if stats.calls % 100 == 0:
            report(f"call {stats.calls}")

    def by_key():
        stats.calls += 1
        histories.setdefault("calls", []).append(stats.calls)

    histories = {"calls": []}
    return [variable, attributes, containers, timing, logged, now_and_then, helper, by_key]


@pytest.mark.parametrize("effect", _harmless(), ids=lambda f: f.__name__)
@pytest.mark.parametrize("in_scan", [False, True])
def test_a_counter_or_a_log_that_feeds_no_result_is_harmless(effect, in_scan, work):
    def body(x, _=None):
        effect()
        return x + 1, None

    f = xg.jit(lambda x: (xg.scan(body, x, length=20) if in_scan else body(x))[0])
    for n in range(12):
        assert listed(f(on("strict", n))) == n + (20 if in_scan else 1)
    assert work == {"traces": 2, "compiles": 1}


def test_a_cache_that_is_filled_once(device, work):
    tables = {}

    def f(x):
        if x.shape not in tables:
            tables[x.shape] = np.arange(float(x.size))
        return x + xp.asarray(tables[x.shape], device=x.device)

    jitted = xg.jit(f)
    assert [listed(jitted(on(device, [1, 1]))) for _ in range(12)] == [[1, 2]] * 12
    # The table is a constant in the first trace. Where it is not moved, it is then an input.
    assert work == (
        {"traces": 3, "compiles": 2} if device == "cpu" else {"traces": 2, "compiles": 1}
    )


@pytest.mark.parametrize("in_scan", [False, True])
@pytest.mark.parametrize("source", ["made", "closed over"])
def test_a_cache_of_xpgrad_arrays(device, maybe_jit, source, in_scan):
    outside = on(device, [0, 1])

    @functools.lru_cache(maxsize=2 if in_scan else None)
    def tables(n):
        x = xp.arange(n, dtype=xp.float64, device=device) if source == "made" else outside
        return {"doubled": 2 * xp.asarray(x)}

    def body(x, _=None):
        return x + tables(2)["doubled"], None

    def f(x):
        return (xg.scan(body, x, length=3) if in_scan else body(xp.asarray(x)))[0]

    jitted, steps = maybe_jit(f), 3 if in_scan else 1
    for call in [jitted] * 4 + [f]:
        assert listed(call(on(device, [1, 1]))) == [1, 1 + 2 * steps]


def test_state_that_is_reset_before_it_is_used(device):
    state = Plain(first=on(device, 1))
    state.hidden = state.first

    @xg.jit
    def f(x):
        state.hidden = state.first
        state.hidden = x + state.hidden
        return state.hidden

    assert [listed(f(on(device, n))) for n in range(5)] == [1, 2, 3, 4, 5]


def test_code_that_does_not_run_is_not_guarded(work):
    args, data, buffer = Plain(verbose=False, mode="plain", step=0), np.ones(3), [None]

    def f(x):
        if x.size != 1:
            raise ValueError(f"step {args.step}")
        if args.verbose:
            x = x * args.step
        return x - data.mean() if args.mode == "centred" or not buffer else x

    jitted = xg.jit(f)
    for args.step in range(12):
        data[0] = args.step
        buffer.append(args.step)
        assert listed(jitted(on("strict", 2))) == 2
    assert work == {"traces": 2, "compiles": 1}
    args.verbose = True
    assert listed(jitted(on("strict", 2))) == 22


def test_the_transpose_of_a_closed_over_array_is_an_input(compiled_device, work):
    f, x = xg.jit(lambda x: x @ w.T), on(compiled_device, [1, 10])
    for n in range(6):
        w = on(compiled_device, [[n, 1], [2, 3], [0, 0]])
        assert listed(f(x)) == [n + 10, 32, 0]
        w[2, 1] = n
        assert listed(f(x)) == [n + 10, 32, 10 * n]
    assert work == {"traces": 2, "compiles": 1}


def test_objects_that_take_turns_keep_their_traces(work):
    models = [xg.to_device(nn.Linear(1, n), "strict") for n in (1, 2)]
    f, x = xg.jit(lambda x: model(x)), on("strict", [1], np.float32)
    for model in models * 12:
        assert listed(f(x)) == listed(model(x))
    assert work["traces"] <= 6


def test_traces_share_their_copy_of_an_array():
    table = np.ones(100_000)
    f = xg.jit(lambda x: x * float(table.std()))
    f(on("strict", [1]))
    tracemalloc.start()
    for size in range(2, 8):
        f(on("strict", np.ones(size)))
    gc.collect()
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < table.nbytes


def test_a_seeded_generator_and_a_decorator_made_of_a_generator_settle(work):
    @contextlib.contextmanager
    def scope():
        yield

    f = xg.jit(scope()(lambda x: x + np.random.RandomState(0).rand()))
    assert len({listed(f(on("strict", 0))) for _ in range(5)}) == 1
    assert work == {"traces": 2, "compiles": 1}


def test_the_gradient_of_a_tensor():
    weight = pytest.importorskip("torch").ones(1, requires_grad=True)
    f = xg.jit(lambda x: x * weight.grad.item())
    for n in [1, 2, 3]:
        weight.sum().backward()
        assert [listed(f(on("strict", 1))) for _ in range(3)] == [n] * 3


def test_what_cannot_be_compared_is_no_error():
    settings = {"weight": 2.0, "view": memoryview(b"")}
    settings["view"].release()
    f = xg.jit(lambda x: x * next(iter(settings.values())))
    assert [listed(f(on("strict", 1))) for _ in range(3)] == [2] * 3


def test_scratch_state_that_is_written_before_it_is_read(device, work):
    state, losses = Plain(), []

    def f(x):
        state.hidden = x * 2
        losses.append(xp.sum(x))
        total = state.hidden + sum(losses)
        losses.clear()
        return total

    jitted = xg.jit(f)
    assert [listed(jitted(on(device, n))) for n in range(12)] == [3 * n for n in range(12)]
    assert work == {"traces": 2, "compiles": 1}


def test_a_training_loop_that_changes_nothing_compiles_once(device, work):
    (model, opt), jitted = make(device), xg.jit(step)
    for n in range(12):
        jitted(model, opt, *batch(device, n))
    assert work == {"traces": 2, "compiles": 1}


def _profiled(x):
    return routes.routes_helper.scaled(x)


def test_a_profile_function_sees_the_traced_code():
    seen = []

    def profile(frame, event, arg):
        seen.append(frame.f_code.co_name)

    sys.setprofile(profile)
    try:
        xg.jit(_profiled)(on("strict", 1))
        assert sys.getprofile() is profile
    finally:
        sys.setprofile(None)
    assert "scaled" in seen


def test_cprofile_goes_on():
    with cProfile.Profile() as profile:
        xg.jit(_profiled)(on("strict", 1))
        _product(1, 2)
    assert "_product" in {name for _, _, name in pstats.Stats(profile).stats}


def test_a_debugger_sees_the_traced_lines_and_may_call_jit_at_its_prompt():
    lines, results, jitted = [], [], xg.jit(_profiled)

    def debugger(frame, event, arg):
        if frame.f_code.co_name == "scaled" and event == "line":
            lines.append(frame.f_lineno)
        if frame.f_code is _product.__code__ and event == "call":
            for routes.routes_helper.SCALE in [1.0, 1.0, 1.0, 4.0]:
                results.append(listed(jitted(on("strict", 1))))
        return debugger

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        xg.jit(_profiled)(on("strict", 1))
        assert lines
        _product(1, 2)
    finally:
        sys.settrace(before)
    assert results == [1, 1, 1, 4]


def test_a_function_that_takes_the_hook_away_runs_in_every_call():
    def f(x):
        sys.setprofile(None)
        return _profiled(x)

    jitted = xg.jit(f)
    with warnings.catch_warnings(action="ignore"):
        for routes.routes_helper.SCALE in [1.0, 1.0, 1.0, 4.0]:
            assert listed(jitted(on("strict", 1))) == routes.routes_helper.SCALE
