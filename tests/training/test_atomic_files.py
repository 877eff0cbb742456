"""A save clears away the drafts of dead processes, and never those of live ones."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import xpgrad as xg

PAUSED_SAVE = """
import os, sys, xpgrad as xg

def pause(descriptor):
    print("written", flush=True)
    input()

os.fsync = pause
xg.save(sys.argv[1], {"n": 1})
"""


def paused_save(path):
    command = [sys.executable, "-c", PAUSED_SAVE, path]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert child.stdout.readline() == "written\n"
    return child


def test_a_killed_save_leaves_nothing_after_the_next_and_a_live_one_goes_on(tmp_path):
    with paused_save(tmp_path / "live") as live, paused_save(tmp_path / "dead") as dead:
        dead.kill()
        dead.wait()
        assert len(os.listdir(tmp_path)) == 2
        xg.save(tmp_path / "next", {"n": 2})
        assert len(list(tmp_path.glob(".xpgrad-*"))) == 1
        live.communicate("\n")
    assert sorted(os.listdir(tmp_path)) == ["live", "next"]
    assert xg.load(tmp_path / "live") == {"n": 1}


def test_only_drafts_are_cleared_and_those_of_another_host_once_they_are_old(tmp_path):
    gone = [f".xpgrad-{'0' * 16}.tmp", f".xpgrad-{'1' * 16}-00000000.tmp"]
    kept = [f".xpgrad-{'2' * 16}-00000000.tmp", ".xpgrad-notes.tmp"]
    for name in gone + kept:
        (tmp_path / name).mkdir()
        (tmp_path / name / "draft").write_bytes(b"half")
    os.utime(tmp_path / gone[1], (0, 0))
    xg.save(tmp_path / "model", {"n": 1})
    assert sorted(os.listdir(tmp_path)) == [*kept, "model"]


def test_threads_save_side_by_side(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: xg.save(tmp_path / str(n % 2), {"n": n % 2}), range(200)))
    assert {x.name: xg.load(x) for x in tmp_path.iterdir()} == {"0": {"n": 0}, "1": {"n": 1}}
