"""What `XPGRAD_DUMP` and `XPGRAD_VERIFY` do between the passes."""

import os
import subprocess
import sys

import pytest
from graphs import ones
from lowering import sections

import xpgrad as xg
from xpgrad import xp
from xpgrad.compiler import pipeline
from xpgrad.graph.rewrite import rewrite
from xpgrad.graph.verifier import VerificationError
from xpgrad.ops.movement import reshape

NAMES = ["trace", *(each.__name__ for each in pipeline.PASSES)]


def test_the_dump_has_the_graph_after_each_pass(monkeypatch, capsys):
    monkeypatch.setenv("XPGRAD_DUMP", "1")
    xg.jit(lambda x: x**2)(ones(3))
    printed = capsys.readouterr()
    stages = sections(printed.err)
    assert (printed.out, list(stages)[: len(NAMES)]) == ("", NAMES)
    assert "= pow %0 2.0" in stages["trace"]
    assert stages["lower_matmuls"] == "unchanged"
    assert "= multiply %0 %0" in stages["expand_operations"]


def test_the_dump_has_the_passes_over_a_body(monkeypatch, capsys):
    monkeypatch.setenv("XPGRAD_DUMP", "1")
    xg.jit(lambda x: xg.scan(lambda h, _: (h**2, None), x, length=3)[0])(ones(300))
    stages = sections(capsys.readouterr().err)
    assert {f"body: {name}" for name in NAMES} <= stages.keys()
    assert "= multiply %0 %0" in stages["compile_bodies"]


@pytest.mark.parametrize("value", ["", "0"])
def test_nothing_is_printed_unless_asked(value, monkeypatch, capsys):
    monkeypatch.setenv("XPGRAD_DUMP", value)
    xg.jit(xp.sin)(ones(3))
    assert capsys.readouterr().err == ""


def test_the_dump_is_the_same_when_the_code_comes_from_the_cache(tmp_path):
    script = "import numpy as np, xpgrad as xg; xg.jit(lambda x: x @ x.T)(np.ones((30, 40)))"
    env = os.environ | {"XPGRAD_DUMP": "1", "XPGRAD_CACHE_DIR": str(tmp_path)}

    def dump():
        command = [sys.executable, "-c", script]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr

    first = dump()
    assert any(tmp_path.iterdir())
    assert {"trace", "llvm"} <= sections(first).keys()
    assert dump() == first


def test_a_pass_that_breaks_the_graph_is_named(monkeypatch):
    def flatten_sines(graph, context):
        return rewrite(graph, lambda _, args: reshape(*args, (6,)), lambda x: x.name == "sin")

    monkeypatch.setattr(pipeline, "PASSES", (flatten_sines, *pipeline.PASSES))
    with pytest.raises(VerificationError, match=r"after flatten_sines: %2 \(cos at "):
        xg.jit(lambda x: xp.cos(xp.sin(x)))(ones(2, 3))


def test_nothing_is_verified_unless_asked(monkeypatch):
    seen = []
    monkeypatch.setattr("xpgrad.graph.verifier.verify_graph", seen.append)
    monkeypatch.setenv("XPGRAD_VERIFY", "0")
    xg.jit(xp.sin)(ones(3))
    assert not seen
    monkeypatch.setenv("XPGRAD_VERIFY", "1")
    xg.jit(xp.cos)(ones(3))
    assert seen
