"""Threads that share a model see one step's state, lose no write, and never wait for ever."""

import contextlib
import copy
import gc
import io
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, optim, xp
from xpgrad.core.transactions.claims import claims
from xpgrad.core.transactions.snapshots import open_snapshots

PATIENCE = 60


@pytest.fixture(autouse=True)
def _eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)
    assert not claims


class Counters(nn.Module):
    """Every number in it is the count of the steps so far."""

    def __init__(self, size=5_000):
        self.cells = [nn.Param(np.zeros(size, np.float32)) for _ in range(3)]

    def forward(self):
        return xp.concat([cell.value for cell in self.cells])


class Step(nn.Module):
    def forward(self, *models):
        for model in models:
            for cell in model.cells:
                cell += 1


def counters(device, size=5_000):
    return xg.to_device(Counters(size), device)


def numbers(tree):
    return {float(x) for leaf in xg.tree.leaves(xg.to_numpy(tree)) for x in np.unique(leaf)}


def in_thread(f, *args):
    """`f(*args)` from another thread, which does not keep the tests from ending if it hangs."""
    outcome = []

    def work():
        try:
            outcome.append(f(*args))
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    assert outcome, "It hangs"
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


@contextlib.contextmanager
def meanwhile(f):
    """Calls `f` over and over in another thread."""
    started, done = threading.Event(), threading.Event()

    def work():
        while not done.is_set():
            try:
                f()
            finally:
                started.set()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        try:
            assert started.wait(PATIENCE)
            yield
        finally:
            done.set()
        future.result()


def saved(pair, folder):
    xg.save(folder / "pair.safetensors", pair)
    return xg.load(folder / "pair.safetensors")


class Both(nn.Module):
    def forward(self, first, second):
        return first(), second()


def averaged(pair, _):
    average = optim.EMA(pair, decay=0.0)
    average.update(pair)
    return average.model


_jitted_forward = xg.jit(Both())
READERS = {
    "state_dict": lambda pair, _: xg.state_dict(pair),
    "save": saved,
    "to_device": lambda pair, _: xg.to_device(pair, "cpu"),
    "to_numpy": lambda pair, _: xg.to_numpy(pair),
    "deepcopy": lambda pair, _: copy.deepcopy(pair),
    "pickle": lambda pair, _: pickle.loads(pickle.dumps(pair)),
    "leaves": lambda pair, _: xg.tree.leaves(pair),
    "map": lambda pair, _: xg.tree.map(lambda a, b: (a + b) / 2, pair, pair[::-1]),
    "value": lambda pair, _: pair[0].cells[0].value,
    "forward": lambda pair, _: Both()(*pair),
    "jitted forward": lambda pair, _: _jitted_forward(*pair),
    "EMA": averaged,
}


def test_a_reader_sees_the_state_of_one_step(device, maybe_jit, tmp_path):
    pair, step = (counters(device), counters(device)), maybe_jit(Step())
    with meanwhile(lambda: step(*pair)):
        for name, read in READERS.items():
            for _ in range(4):
                (count,) = seen = numbers(read(pair, tmp_path))
                assert count.is_integer(), (name, seen)


class Interrupting:
    """Has another thread take a step just when it is copied or pickled."""

    def __init__(self, step):
        self.step = step

    def __reduce__(self):
        in_thread(self.step)
        return int, ()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_not_torn_by_a_step_in_its_midst(device, maybe_jit, clone):
    first, second, step = counters(device, 2), counters(device, 2), maybe_jit(Step())
    step(first, second)
    before, _, after = clone([first, Interrupting(lambda: step(first, second)), second])
    assert numbers([before, after]) == {1}
    assert numbers(clone([first, second])) == {2}


def test_a_pickler_that_is_kept_leaves_later_pickles_fresh():
    first, second, kept = Counters(2), Counters(2), pickle.Pickler(file := io.BytesIO())
    kept.dump(first)
    Step()(first, second)
    kept.dump(second)
    in_thread(Step(), first, second)
    assert numbers(pickle.loads(pickle.dumps([second, first]))) == {2}
    file.seek(0)
    reader = pickle.Unpickler(file)
    assert [numbers(reader.load()) for _ in range(2)] == [{0}, {1}]


def test_a_call_that_waits_for_a_writer_keeps_the_state_it_began_with(device, maybe_jit):
    model, step = counters(device, 2), maybe_jit(Step())
    step(model)
    meeting = threading.Barrier(2, timeout=PATIENCE)

    def train():
        meeting.wait()
        step(model), step(model)
        meeting.wait()

    # One that the loss had started would be its worker, and could write nothing.
    threading.Thread(target=train, daemon=True).start()

    def loss(model):
        first = xp.sum(model.cells[0] ** 2)
        meeting.wait(), meeting.wait()
        return first + xp.sum(model.cells[1] ** 2 + model.cells[2] ** 2)

    closed_over = xg.grad(lambda x: x * loss(model))(xg.to_device(np.ones(()), device))
    assert numbers(closed_over) == {6}
    assert numbers(model) == {3}


def test_jitted_steps_and_updates_take_turns(device):
    model = counters(device, 100)
    opt, ones = optim.Optimizer(model, optim.sgd(1.0)), xg.tree.map(lambda x: x - 1, model)

    def by_hand():
        for cell in model.cells:
            cell += 1

    def draws(model):
        xg.random.next_key()
        Step()(model)

    first, second, third = xg.jit(Step()), xg.jit(draws), xg.jit(lambda: opt.update(model, ones))
    ways = [lambda: first(model), lambda: second(model), third, by_hand]
    ways += [lambda: opt.update(model, ones)] * 2
    with ThreadPoolExecutor(len(ways)) as pool:
        list(pool.map(lambda way: [way() for _ in range(25)], ways))
    assert numbers(model) == {25 * len(ways)}


def test_writes_to_parts_of_a_cell_are_all_kept(device):
    cell = xg.to_device(nn.State(np.zeros(80)), device)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: cell.__setitem__(n, 1), range(80)))
    assert numbers(cell) == {1}


def test_loading_and_setting_the_rate_wait_for_a_step(device, maybe_jit):
    model, step = counters(device, 100), maybe_jit(lambda model, opt, g: opt.update(model, g))
    opt, zeros = optim.Optimizer(model, optim.sgd(1.0)), xg.tree.map(lambda x: x * 0, model)
    states = [xg.state_dict(xg.tree.map(lambda x, n=n: x + n, model)) for n in range(1, 8)]
    with meanwhile(lambda: step(model, opt, zeros)):
        for n, state in enumerate(states, 1):
            xg.load_state_dict(model, state)
            opt.lr = n
            assert (numbers(model), float(opt.lr)) == ({n}, n)


def test_an_eager_call_that_would_undo_a_write_raises_and_changes_nothing(device, maybe_jit):
    model, other, step = counters(device, 2), counters(device, 2), maybe_jit(Step())

    class Slow(nn.Module):
        def forward(self):
            Step()(other, model)
            in_thread(step, model)

    with pytest.raises(RuntimeError, match=r"Another thread wrote a Param.*test_threads\.py"):
        Slow()()
    assert (numbers(model), numbers(other)) == ({1}, {0})
    gc.collect()
    assert not open_snapshots


def hosting(model, action):
    """A jitted step that calls `action` from a callback."""

    def host(x):
        action()
        return x

    @xg.jit
    def step():
        one = xg.callback(host, model.cells[0].value, model.cells[0] * 0 + 1)
        for cell in model.cells:
            cell += one

    return step


def test_a_callback_and_its_workers_may_read_the_model(device):
    model, seen = counters(device, 2), []
    forward = xg.jit(model)

    def read():
        seen.append(numbers([model, forward(), in_thread(xg.state_dict, model)]))

    step = hosting(model, read)
    for _ in range(2):
        in_thread(step)
    assert seen == [{0}, {1}]


def test_a_writer_that_waits_for_a_callback_lets_its_readers_pass(device):
    model, seen = counters(device, 2), []
    adder = threading.Thread(target=model.cells[0].__iadd__, args=[10], daemon=True)

    def read():
        adder.start()
        while len(claims) < 2:
            adder.join(0.001)
        seen.append(numbers(in_thread(xg.state_dict, model)))

    in_thread(hosting(model, read))
    adder.join(PATIENCE)
    assert (seen, numbers(model)) == ([{0}], {1, 11})


def test_a_callback_cannot_write_what_its_step_uses(compiled_device):
    model = counters(compiled_device, 2)
    with pytest.raises(RuntimeError, match="A callback writes a cell"):
        hosting(model, lambda: Step()(model))()
    assert numbers(model) == {0}


def test_steps_on_other_models_run_side_by_side_with_a_shared_teacher():
    teacher, meeting = Counters(2), threading.Barrier(2, timeout=PATIENCE)

    def work(model):
        step = hosting(model, meeting.wait)
        xg.jit(lambda: (step(), teacher()))()
        return numbers(model)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [Counters(2), Counters(2)])) == [{1}, {1}]


def test_ctrl_c_ends_the_wait_for_a_turn():
    model, inside, interrupted = Counters(2), threading.Event(), threading.Event()

    def interrupt():
        inside.set()
        while len(claims) < 2:
            interrupted.wait(0.001)
        signal.raise_signal(signal.SIGINT)
        assert interrupted.wait(PATIENCE)

    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(hosting(model, interrupt))
            assert inside.wait(PATIENCE)
            with pytest.raises(KeyboardInterrupt):
                xg.jit(Step())(model)
            interrupted.set()
            future.result()
    finally:
        signal.signal(signal.SIGINT, outer)
    assert numbers(model) == {1}


def test_a_signal_handler_sees_a_whole_commit():
    seen = []

    class Signalled(nn.Param):
        def _store(self, value):
            if not seen:
                seen.append(None)
                seen.append(numbers(xg.state_dict(model)))
            super()._store(value)

    model = Counters(2)
    model.cells[1] = Signalled(np.zeros(2, np.float32))
    Step()(model)
    assert seen == [None, {1}]


@pytest.mark.gpu
def test_threads_on_streams_of_their_own_see_one_step(maybe_jit):
    import cupy

    model, step = counters("gpu", 2**22), maybe_jit(Step())
    xg.synchronize()
    writing, reading = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))

    def write():
        with writing:
            step(model)
            step(model)
            writing.synchronize()

    for _ in range(2):  # The graph is captured before another thread uses the device.
        write()
    with meanwhile(write), reading:
        for _ in range(20):
            arrays = xg.state_dict(model).values()
            assert len({float(f(x)) for x in arrays for f in (cupy.min, cupy.max)}) == 1
