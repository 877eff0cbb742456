"""Ctrl-C at any moment of a step, or a kill during `save`, leaves everything whole."""

import contextlib
import gc
import inspect
import random
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.core.context import Context, context


@pytest.fixture(autouse=True)
def _usual_handler():
    """A process that was started in the background ignores Ctrl-C."""
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, outer)


def moments(f, interrupt_at=None):
    """Runs `f`, and lists where Python may look for signals: on entering, and after built-ins."""
    seen = []

    def watch(frame, event, arg):
        code = frame.f_code
        # An exception from here would end a generator without its `finally`, as no signal does.
        if event == "c_return" or (event == "call" and not code.co_flags & inspect.CO_GENERATOR):
            seen.append((code, frame.f_lineno, frame.f_back.f_code))
            if len(seen) - 1 == interrupt_at:
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(watch)
    try:
        f()
    finally:
        sys.setprofile(None)
    return seen


def step(model, opt, x, y):
    opt.update(model, xg.grad(lambda model: nn.cross_entropy(model(x), y))(model))


class Training:
    """Its step writes parameters, moments, running statistics and the random stream."""

    def __init__(self, device):
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        x, y = np.arange(12, dtype=np.float32).reshape(4, 3), np.arange(4)
        tree = model, optim.Optimizer(model, optim.adam(0.1)), x, y
        self.model, self.opt, self.x, self.y = self.arguments = xg.to_device(tree, device)
        self.start = xg.state_dict(self.arguments[:2])

    def reset(self):
        xg.load_state_dict(self.arguments[:2], self.start)
        xg.seed(0)

    def state(self):
        stream = xg.random.get_state()._read().host("Testing")
        leaves = xg.tree.leaves(xg.to_numpy(self.arguments[:2]))
        return [x.tobytes() for x in [*leaves, stream]]


def interrupt_everywhere(training, attempt, most):
    """`attempt()` gives a function that must do all of its work or none, wherever it is stopped."""
    training.reset()
    before = training.state()
    attempt()()
    after = training.state()
    training.reset()
    places = {place: n for n, place in enumerate(moments(attempt()))}
    # The ends of blocks, and the end of the whole, are where most can go wrong.
    edges = [n for (code, *_), n in places.items() if code.co_name in ("_exit", "__exit__")]
    chosen = random.Random(0).sample(sorted(places.values()), min(most, len(places)))
    outcomes = set()
    for moment in {*chosen, *edges, *sorted(places.values())[-most:]}:
        training.reset()
        try:
            moments(attempt(), moment)
        except KeyboardInterrupt:
            # The traceback is still alive here, as it stays in a notebook.
            assert all(value == getattr(Context, name) for name, value in vars(context).items())
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            state = training.state()
            assert state in (before, after), moment
            outcomes.add(state == after)
    assert outcomes == {False, True}
    training.reset()
    attempt()()
    assert training.state() == after


# Python reports and drops an interrupt that falls in a finaliser.
unraisable = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@unraisable
@pytest.mark.parametrize("first_run", [False, True])
def test_a_jitted_step_happens_whole_or_not_at_all(compiled_device, first_run, soak):
    training, jitted = Training(compiled_device), xg.jit(step)

    def attempt():
        if first_run:  # A GPU launches the kernels one by one for cells that it has not met.
            training.arguments = xg.to_device(training.arguments, compiled_device)
        return lambda: jitted(*training.arguments)

    attempt()(), attempt()()
    interrupt_everywhere(training, attempt, soak(20 if first_run else 200, 10_000))


@unraisable
def test_a_first_run_that_draws_nothing_writes_all_cells_or_none(compiled_device, soak):
    """So many that they take several kernels."""
    jitted = xg.jit(lambda cells: [cell.__iadd__(1) for cell in cells] and None)
    start = xg.to_device([nn.State(np.zeros(1)) for _ in range(soak(20, 500))], compiled_device)

    def attempt(moment=None):
        cells = xg.to_device(start, compiled_device)
        try:
            return len(moments(lambda: jitted(cells), moment))
        except KeyboardInterrupt:
            assert len({x.item() for x in xg.to_numpy(cells)}) == 1

    attempt()
    count = attempt()
    for moment in range(count - soak(30, 150), count):
        attempt(moment)


@unraisable
@pytest.mark.parametrize("what", ["grad", "update", "trace"])
def test_an_eager_call_or_a_trace_happens_whole_or_not_at_all(compiled_device, what, soak):
    training = Training(compiled_device)
    model, opt, x, _ = training.arguments
    gradient = xg.grad(lambda model: xg.vmap(abs)(model(x)).sum())
    grads = gradient(model)
    call = {
        "grad": lambda: gradient(model),
        "update": lambda: opt.update(model, grads),
        "trace": lambda: xg.jit(lambda model: model(x))(model),
    }[what]
    call()
    interrupt_everywhere(training, lambda: call, soak(5 if what == "trace" else 25, 1500))


@unraisable
def test_other_threads_can_compile_after_an_interrupt(compiled_device):
    x = xg.to_device(np.ones(2), compiled_device)

    def compile_and_drop():
        xg.jit(lambda x: x + 1)(x)
        gc.collect(1)

    compile_and_drop()
    places = {place: n for n, place in enumerate(moments(compile_and_drop))}
    # A lock that is written in Python stays held if its `__exit__` is interrupted.
    for moment in [n for (code, *_), n in places.items() if code.co_name == "__exit__"]:
        with contextlib.suppress(KeyboardInterrupt):
            moments(compile_and_drop, moment)
    other = threading.Thread(target=compile_and_drop, daemon=True)
    other.start()
    other.join(120)
    assert not other.is_alive()


def test_a_step_that_waits_for_the_host_can_be_interrupted(compiled_device):
    count = xg.to_device(nn.State(np.zeros(())), compiled_device)

    def wait(x):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The interrupt was held back")

    @xg.jit
    def f():
        xg.random.next_key()
        count.value = xg.callback(wait, count.value, count.value) + 1

    with pytest.raises(KeyboardInterrupt):
        f()
    assert float(count) == 0


@unraisable
def test_a_run_that_is_interrupted_again_and_again_ends_as_any_other(compiled_device, soak):
    training, jitted, steps = Training(compiled_device), xg.jit(step), soak(300, 30_000)
    count = training.model[1].num_batches_tracked
    training.reset()
    for _ in range(steps):
        jitted(*training.arguments)
    wanted = training.state()
    training.reset()
    outer = signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        while (done := int(count)) < steps:
            with contextlib.suppress(KeyboardInterrupt):
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 0.004))
                    for _ in range(done, steps):
                        jitted(*training.arguments)
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.signal(signal.SIGALRM, outer)
    assert training.state() == wanted


SAVING = """
import itertools, sys, numpy as np, xpgrad as xg
for n in itertools.count():
    xg.save(sys.argv[1], {name: np.full(200_000, n) for name in "abc"})
    print(flush=True)
"""


def test_a_kill_during_save_leaves_a_whole_file(tmp_path, soak):
    path = tmp_path / "model.safetensors"
    for _ in range(soak(2, 60)):
        command = [sys.executable, "-c", SAVING, path]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            assert child.stdout.readline()
            # What a reader finds at any moment is what a kill would have left.
            for _ in range(random.randrange(5, 15)):
                assert len({x[-1] for x in xg.load(path).values()}) == 1
            child.kill()
        assert len({x[-1] for x in xg.load(path).values()}) == 1
