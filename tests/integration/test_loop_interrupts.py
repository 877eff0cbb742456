"""Ctrl-C ends a long loop at once, whichever way it was compiled, and changes no cell."""

import _thread
import signal
import threading
import time

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp


def count_to(n, x):
    return xg.fori_loop(0, n, lambda i, x: xp.sin(x) + 1, x)


#: Each takes well over a minute for `n = 10**10`, and none is endless.
LOOPS = {
    "one lane": lambda n: count_to(n, 0.0),
    "kernels": lambda n: xp.sum(count_to(n, xp.zeros(300))),
    # A worker thread gets the one long lane, while the caller has nothing left to do.
    "last lane": lambda n: xp.sum(xg.vmap(count_to)(n * (xp.arange(4096) // 4095), xp.zeros(4096))),
    "scan": lambda n: xg.cond(
        n > 1,
        lambda: xp.sum(xg.scan(lambda x, _: (xp.sin(x), None), xp.ones(300), length=10**10)[0]),
        lambda: 1.0,
    ),
}


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A process that a shell starts in the background ignores it."""
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, outer)


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("draws", [False, True], ids=["plain", "with the random stream"])
def test_ctrl_c(name, draws, compiled_device):
    total = xg.to_device(nn.State(np.zeros(())), compiled_device)

    @xg.jit
    def f(n):
        total.value += LOOPS[name](n) + (xg.random.uniform(xg.random.next_key()) if draws else 0)

    one, many = xg.to_device([np.asarray(1), np.asarray(10**10)], compiled_device)
    for _ in range(3):
        f(one)
    before, stream = float(total.value), xg.random.get_state().tolist()
    threading.Timer(0.1, _thread.interrupt_main).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        f(many)
    assert time.monotonic() - start < 10
    assert (float(total.value), xg.random.get_state().tolist()) == (before, stream)
    f(one)
    assert float(total.value) > before
