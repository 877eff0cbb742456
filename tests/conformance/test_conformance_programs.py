"""The suite's random programs: they pass, they can fail, and a failure shrinks."""

import os

import pytest
from programs import seeded, with_control_flow

from xpgrad.compiler.fusion.views import VIEWS
from xpgrad.transforms.control_flow import while_primitive
from xpgrad_conformance import runner
from xpgrad_conformance.problems import Wrong
from xpgrad_conformance.programs.control_flow import CONTROL_FLOW
from xpgrad_conformance.programs.program import Program, verify
from xpgrad_conformance.programs.search import search
from xpgrad_conformance.programs.steps import STEPS

COUNT = int(os.environ.get("XPGRAD_RANDOM_PROGRAMS", runner.PROGRAMS))


@pytest.mark.parametrize("entry", runner.select("programs/", COUNT), ids=lambda entry: entry.name)
def test_random_programs(entry, device):
    (result,) = runner.run([entry], [device])
    if result.status == "unsupported":
        pytest.skip(result.problems[0].message)
    assert result.status == "passed", result.problems[0].message


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_a_miscompiled_view_is_caught(dtype, monkeypatch):
    monkeypatch.setitem(VIEWS, "flip", lambda node, point: point)
    with pytest.raises(Wrong, match="under jit"):
        verify(Program(dtype, ((2, 3), (3,)), (("unary", 0, 0, 0), ("flip", 0, 0, 0))), "cpu")


@pytest.mark.parametrize("seed", range(3))
def test_control_flow_on_an_emulated_gpu(seed, emulated_gpu):
    verify(with_control_flow(seed), "cpu")


def test_a_fault_that_eager_and_compiled_loops_share_is_caught(monkeypatch):
    monkeypatch.setattr(while_primitive, "added", lambda total, term: total)
    with pytest.raises(Wrong, match="eagerly"):
        verify(Program("float64", ((3,), (3,)), (("loop", 0, 1, 151),)), "cpu")


def test_a_failure_shrinks_to_the_step_that_matters():
    def judge(program, device):
        if any(name == "roll" for name, *_ in program.steps):
            raise Wrong("it rolls")

    problem = search("any", "float64", 100, "cpu", judge)
    least = Program("float64", ((3,), (3,)), (("roll", 0, 0, 0),))
    assert problem.message == f"it rolls, in {least}"


def test_a_default_run_takes_every_step():
    taken = set()
    for entry in runner.select("programs/"):
        dtype, has_flow = entry.label.partition("-")[0], entry.subject == "control-flow"
        count = runner.WITH_CONTROL_FLOW if has_flow else runner.BATCH
        search(entry.label, dtype, count, "cpu", lambda p, _: taken.update(p.steps), has_flow)
    assert {name for name, *_ in taken} == {*STEPS, *CONTROL_FLOW}


def test_a_seed_gives_the_same_program_every_time():
    assert seeded(3) == seeded(3) != seeded(4)
