"""The threads of compiled code. They are counted once, so most tests start a process."""

import io
import os
import subprocess
import sys
import textwrap

import pytest

from xpgrad.core.cpu_count import usable_cores
from xpgrad_numpy.device import threads

PRELUDE = """
import hashlib, os, signal, threading, time, warnings
import numpy as np
import xpgrad as xg
from xpgrad import xp

def compiled():
    return xg.jit(lambda x: (xp.tanh(x @ x.T / 99) - xp.sum(x * x), (x[:, :70].T @ x).sum(0)))

x = np.random.default_rng(0).normal(size=(1103, 131)).astype(np.float32)
step = compiled()

def digest(f=step):
    return hashlib.sha256(b"".join(y.tobytes() for y in f(x))).hexdigest()
"""


def run(code, count=3):
    environment = os.environ | {"XPGRAD_NUM_THREADS": str(count), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_results_depend_on_neither_timing_nor_the_number_of_threads():
    code = "print(*{digest() for n in range(30) if not time.sleep(n % 3 / 500)})"
    alone = run(code, 1)
    assert len(alone) == 1
    assert run(code, 7) == alone


@pytest.mark.skipif(sys.platform != "linux", reason="It counts threads in /proc")
def test_workers_start_when_needed_then_sleep_and_start_again_after_a_fork():
    code = """
    def count():
        return len(os.listdir("/proc/self/task"))

    xg.jit(xp.sin)(x[:2])
    before, wanted = count(), digest()
    time.sleep(0.2)
    start = time.process_time()
    time.sleep(0.2)
    print(count() - before, time.process_time() - start < 0.02, flush=True)
    warnings.simplefilter("ignore", DeprecationWarning)
    if child := os.fork():
        print(os.waitpid(child, 0)[1], digest() == wanted)
    else:
        print(digest() == wanted, count())
    """
    assert run(code) == ["2", "True", "True", "3", "0", "True"]


#: Shares out three tasks, of which those that workers take last `seconds`. It gives the finished.
SLOW_WORKERS = """
import ctypes
from llvmlite import binding
from xpgrad_numpy.device import threads

threads.open_pool()
Routine = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
Share = ctypes.CFUNCTYPE(None, Routine, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
share, caller = Share(binding.address_of_symbol(threads.SHARE)), threading.get_ident()

def finished(seconds):
    done, taken = [], threading.Event()

    def routine(table, first, end):
        if threading.get_ident() == caller:
            taken.wait(0.1)
        else:
            taken.set()
            time.sleep(seconds)
        done.extend(range(first, end))

    share(Routine(routine), None, 3, 3)
    return sorted(done)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It counts the sleeps of one thread")
def test_a_caller_that_waits_long_sleeps_until_it_is_woken():
    code = """
    from resource import RUSAGE_THREAD, getrusage

    before, start = getrusage(RUSAGE_THREAD).ru_nvcsw, time.thread_time()
    print(finished(0.5) == [0, 1, 2], getrusage(RUSAGE_THREAD).ru_nvcsw - before < 50)
    print(time.thread_time() - start < 0.1)
    """
    assert run(SLOW_WORKERS + textwrap.dedent(code)) == ["True"] * 3


def test_workers_that_finish_as_the_caller_falls_asleep_wake_it_once():
    code = "print(all(finished(n % 100 * 1e-5) == [0, 1, 2] for n in range(1000)))"
    assert run(SLOW_WORKERS + code) == ["True"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It forks")
@pytest.mark.parametrize("doing", ["tracing", "compiling", "running"])
def test_a_fork_while_another_thread_is_in_the_same_function(doing):
    code = f"""
    from xpgrad_numpy.device import machine_code

    parent, inside, forked = os.getpid(), threading.Event(), threading.Event()

    def wait(stage, x):
        if os.getpid() == parent and stage == {doing!r}:
            inside.set()
            forked.wait(0.5)
        return x

    machine_code.cached = lambda key, build: wait("compiling", build())
    f = xg.jit(lambda x: xg.callback(lambda x: wait("running", x), x, wait("tracing", x)) + 1)
    threading.Thread(target=f, args=[x]).start()
    inside.wait()
    warnings.simplefilter("ignore", DeprecationWarning)
    if child := os.fork():
        forked.set()
        print(os.waitpid(child, 0)[1])
    else:
        signal.alarm(20)
        print((f(x) == x + 1).all())
    """
    assert run(code) == ["True", "0"]


def test_a_loop_with_many_dear_values_fits_a_small_stack():
    code = """
    @xg.jit
    def f(x):
        ys = [xp.tanh(x * k) for k in range(2, 14)]
        total = sum(ys).sum(-1, keepdims=True)
        return sum(y * (total + k) for k, y in enumerate(ys))

    rows = np.ones((2, 8192))
    wanted = f(rows)
    threading.stack_size(2**18)
    threading.Thread(target=lambda: print((f(rows) == wanted).all())).start()
    """
    assert run(code) == ["True"]


def test_callers_in_several_threads_and_an_interrupt():
    code = """
    from concurrent.futures import ThreadPoolExecutor

    wanted = digest()
    with ThreadPoolExecutor(4) as callers:
        print(set(callers.map(digest, [step, compiled(), compiled()] * 20)) == {wanted})
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        while True:
            step(x)
    except KeyboardInterrupt:
        print(digest() == wanted)
    """
    assert run(code) == ["True", "True"]


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({"XPGRAD_NUM_THREADS": "5", "OMP_NUM_THREADS": "3"}, 5),
        ({"OMP_NUM_THREADS": "3,2", "MKL_NUM_THREADS": "4"}, 3),
        ({"OMP_NUM_THREADS": "many", "MKL_NUM_THREADS": "0", "OPENBLAS_NUM_THREADS": " 4"}, 4),
        ({"XPGRAD_NUM_THREADS": "9999"}, 256),
        ({}, 6),
    ],
)
def test_how_many(variables, wanted, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(variables))
    monkeypatch.setattr(threads, "usable_cores", lambda: 6)
    assert threads.thread_count() == wanted


@pytest.mark.skipif(sys.platform != "linux", reason="Affinity and cgroups are Linux's")
@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({}, 6),
        ({"cpu.max": "max 100000"}, 6),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_usable_cores_heed_affinity_and_both_versions_of_cgroups(files, wanted, monkeypatch):
    files = {f"/sys/fs/cgroup/{name}": text for name, text in files.items()}
    usable_cores()  # Its import needs the real files.
    with monkeypatch.context() as patch:
        patch.setattr(os, "cpu_count", lambda: 64)
        patch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
        patch.setattr(os.path, "exists", files.__contains__)
        patch.setattr("builtins.open", lambda path: io.StringIO(files[path]))
        found = usable_cores()
    assert found == wanted


def test_a_thread_that_outlives_the_main_one_can_still_count_cores():
    script = """if True:
        import threading
        from xpgrad.core.cpu_count import usable_cores
        main = threading.main_thread()
        threading.Thread(target=lambda: print(main.join(), usable_cores())).start()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert not done.stderr and int(done.stdout.split()[1]) >= 1
