"""How a job starts and ends."""

import subprocess
import sys
import types
from pathlib import Path

import pytest
from launching import launch

import xpgrad as xg

EXAMPLE = Path(__file__).parents[2] / "examples" / "data_parallel.py"
WITHOUT_MPI4PY = f"""
import runpy, sys
sys.modules["mpi4py"] = None
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""
SCRIPT = """
import contextlib, sys, time
import numpy as np
import xpgrad as xg

xg.distributed.init()
if xg.distributed.rank() == 1:
    {}
else:
    {}
    print("went on")
"""
WITH_POOLS = """
import multiprocessing, os
import xpgrad as xg

if __name__ == "__main__":
    multiprocessing.current_process().name = "trainer"
xg.distributed.init()
OWN = "abcd"[xg.distributed.rank() :: xg.distributed.world_size()]

def work():
    try:
        xg.distributed.all_mean(1.0)
    except RuntimeError as error:
        return OWN if f"a worker of rank {xg.distributed.rank()}" in str(error) else error

if __name__ == "__main__":
    for way in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(way).Pool(1) as pool:
            os.write(1, f"{pool.apply(work)} ".encode())
    assert xg.distributed.all_mean(xg.distributed.rank()) == 0.5
"""


def figures(done):
    assert done.returncode == 0, done.stderr
    pairs = (line.split(": ") for line in done.stdout.splitlines())
    return {x[0]: float(x[1]) for x in pairs if x[0] in ("ranks", "loss", "accuracy")}


def test_the_example_gives_the_same_on_two_ranks_as_without_mpi4py():
    command = [sys.executable, "-c", WITHOUT_MPI4PY]
    alone = figures(subprocess.run(command, capture_output=True, text=True, timeout=240))
    several = figures(launch(2, EXAMPLE))
    assert (alone["ranks"], several["ranks"]) == (1, 2)
    assert several["loss"] == pytest.approx(alone["loss"], abs=1e-4)
    assert several["accuracy"] > 0.9


ENDINGS = {
    "a bad label": (
        "xg.nn.cross_entropy(np.ones((1, 2)), np.array([5]))",
        "xg.distributed.all_mean(1.0)",
        (1, ["IndexError", "This is rank 1 of 2"]),
    ),
    "a status": (
        "print('bad option', file=sys.stderr); sys.exit(3)",
        "time.sleep(600)",
        (3, ["bad"]),
    ),
    "another hook": (
        "sys.excepthook = sys.__excepthook__; 1 / 0",
        "time.sleep(600)",
        (1, ["ZeroDivisionError"]),
    ),
    "an early end": (
        "with contextlib.suppress(SystemExit): sys.exit(3)",
        "xg.distributed.all_mean(1.0)",
        (1, ["rank 0 is in all_mean, while rank 1 has ended"]),
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_rank_that_stops_ends_the_job(ending):
    one, other, (status, shown) = ENDINGS[ending]
    done = launch(2, "-c", SCRIPT.format(one, other))
    assert done.returncode == status, done.stderr
    assert "went on" not in done.stdout
    assert all(words in done.stderr for words in shown), done.stderr


def test_a_worker_has_the_numbers_of_its_rank_and_cannot_exchange(tmp_path):
    script = tmp_path / "pools.py"
    script.write_text(WITH_POOLS)
    done = launch(2, script)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.split()) == ["ac"] * 3 + ["bd"] * 3


def test_an_error_that_was_only_shown_does_not_end_the_job():
    shown = "import ctypes; ctypes.pythonapi.PyRun_SimpleString(b'1 / 0')"
    done = launch(2, "-c", shown + SCRIPT.format("pass", "time.sleep(2)"))
    assert (done.returncode, done.stdout) == (0, "went on\n"), done.stderr


def test_ranks_never_go_on_unaware_of_each_other(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    for call in (xg.distributed.rank, lambda: xg.distributed.all_mean(1.0)):
        with pytest.raises(RuntimeError, match=r"Call xg.distributed.init\(\) first"):
            call()

    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match=r"xpgrad\[mpi\]"):
        xg.distributed.init()

    world = types.SimpleNamespace(size=1)
    another = types.SimpleNamespace(COMM_WORLD=world, get_vendor=lambda: ("Open MPI", (5,)))
    monkeypatch.setitem(sys.modules, "mpi4py", types.SimpleNamespace(MPI=another))
    with pytest.raises(RuntimeError, match=r"(?s)started 2 ranks.*uses Open MPI"):
        xg.distributed.init()
