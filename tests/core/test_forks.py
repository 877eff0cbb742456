"""A forked process works, whatever the other threads of its parent were doing."""

import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="It forks")

PRELUDE = '''
import os, signal, sys, threading, warnings
import numpy as np
import xpgrad as xg

warnings.simplefilter("ignore", DeprecationWarning)
parent, inside, forked = os.getpid(), threading.Event(), threading.Event()


def linger():
    """Stays here until the fork is over, unless the fork waits for this thread."""
    if os.getpid() == parent and not inside.is_set():
        inside.set()
        forked.wait(0.3)


def in_child(f):
    if child := os.fork():
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
    else:
        signal.alarm(20)
        print(f(), flush=True)
        os._exit(0)


def fork_during(work, f):
    inside.clear(), forked.clear()
    (thread := threading.Thread(target=work)).start()
    assert inside.wait(60)
    in_child(f)
    thread.join()
'''


def run(code):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_a_fork_while_the_first_device_is_opened():
    code = """
    from xpgrad.core.devices import CPU

    assert "backend" not in vars(CPU)
    CPU._open = lambda original=CPU._open: (linger(), original())[1]
    slope = lambda: xg.grad(lambda x: x * x)(3.0)
    fork_during(slope, slope)
    """
    assert run(code) == ["6.0"]


def test_a_fork_during_a_lazy_import():
    code = """
    class Slow:
        def find_spec(self, name, *_):
            if name == "xpgrad_numpy.backend":
                sys.meta_path.remove(self)
                spec = importlib.util.find_spec(name)
                execute = spec.loader.exec_module
                spec.loader.exec_module = lambda module: (linger(), execute(module))
                return spec

    import importlib.util

    sys.meta_path.insert(0, Slow())
    slope = lambda: xg.grad(lambda x: x * x)(3.0)
    fork_during(slope, slope)
    """
    assert run(code) == ["6.0"]


def test_a_fork_while_llvm_is_set_up():
    code = """
    from llvmlite.binding import ffi

    ffi.register_lock_callback(linger, lambda: None)
    double = lambda: xg.jit(lambda x: x * 2)(np.ones(()))
    fork_during(double, double)
    """
    assert run(code) == ["2.0"]


def test_a_fork_during_a_step_gets_whole_cells_that_it_can_write():
    code = """
    class Slow(xg.nn.State):
        def _store(self, value):
            linger()
            super()._store(value)

    def total():
        cells[0] += 10
        return sum(map(float, cells))

    cells = [xg.nn.State(0.0), Slow(0.0)]
    fork_during(lambda: xg.load_state_dict(cells, {"0": 1.0, "1": 1.0}), total)

    @xg.jit
    def step():
        cells[0] += xg.callback(lambda x: linger() or x, cells[0].value, cells[0].value)

    fork_during(step, total)
    """
    assert run(code) == ["12.0", "12.0"]


def test_forked_workers_draw_apart_and_repeat_with_the_seed():
    code = """
    draw = lambda: int(xg.random.next_key())
    for _ in range(2):
        xg.seed(0)
        in_child(draw), in_child(draw)
        print(draw(), flush=True)
    xg.seed(0)
    print(draw())
    """
    *drawn, without_forks = run(code)
    assert len(set(drawn)) == 3
    assert drawn[:3] == drawn[3:]
    assert drawn[2] == without_forks


def test_a_fork_while_another_thread_traces_leaves_the_collector_on():
    code = """
    import gc

    step = xg.jit(lambda x: (linger(), x + 1)[1])
    fork_during(lambda: step(np.ones(2)), gc.isenabled)
    """
    assert run(code) == ["True"]
