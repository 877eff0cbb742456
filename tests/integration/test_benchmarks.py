"""The benchmark harness runs, and gives no time to a contender that computes something else."""

import functools
import math
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
sys.path.append(str(BENCHMARKS))

import eager  # noqa: E402
import measure  # noqa: E402
import scaling  # noqa: E402
from harness import chart, memory, models, programs, report  # noqa: E402
from harness.contenders import CONTENDERS, Contender, with_xpgrad  # noqa: E402
from harness.launch import Entry, Rules, _turn, launch  # noqa: E402
from harness.results import Record, Result, judged, speed_up  # noqa: E402
from harness.workloads import LEARNING_RATE, PROGRAMS, WORKLOADS, Problem, size_of  # noqa: E402

FALLING = [2.3, 2.299, 2.298]
TOLERANCE = 1e-3


def timed(milliseconds, losses=FALLING):
    return Result(losses=losses, loops_ms=[milliseconds] * 7, first_step_s=1.0)


def recorded(hardware="A machine", **workloads):
    return Record("cpu", hardware, {name: size_of(name) for name in workloads}, workloads)


def trained(name, problem, steps=5):
    contender = CONTENDERS[name]
    trainer = getattr(contender.load(), contender.mode)(problem, "cpu")
    return timed(1, [float(trainer.step()) for _ in range(steps)])


def row(races):
    """The cells of the one row in the table of times."""
    lines = report.markdown(recorded(tiny=races)).splitlines()
    return next(line for line in lines if line.startswith("| tiny")).strip("| ").split(" | ")[1:]


def test_a_run_with_xpgrad_alone(compiled_device, tmp_path):
    record = tmp_path / "results.json"
    options = ["--device", compiled_device, "--workloads", "tiny", "--contenders", "xpgrad"]
    command = [sys.executable, BENCHMARKS / "run.py", *options, "--jobs", "2", "--json", record]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr

    (race,) = Record.read(record).workloads["tiny"]
    result = race["xpgrad"]
    assert min(result.first_step_s, result.warm_first_step_s) > 0
    assert result.status == "unchecked"
    assert len(result.loops_ms) == 7
    assert result.losses[-1] < result.losses[0]
    assert f"| tiny | {result.step_ms:.4g} | - |" in done.stdout


def test_the_speed_up_is_over_the_fastest_peer():
    race = judged({"xpgrad": timed(2), "slow": timed(9), "fast": timed(3)}, TOLERANCE)
    assert row([race]) == ["2", "9", "3", "1.50x"]


def test_each_speed_up_is_taken_within_its_run():
    times = [(1, 2), (2, 8), (3, 3)]
    races = [judged({"xpgrad": timed(a), "peer": timed(b)}, TOLERANCE) for a, b in times]
    assert row(races) == ["2", "3", "2.00x"]


@pytest.mark.parametrize(
    "losses",
    [[2.3, 2.3, 2.3], [2.3, 2.2989, 2.2978], [2.3, 2.299, math.nan], [2.3, 2.299, math.inf]],
    ids=["no update", "too long a step", "nan", "infinite"],
)
def test_disagreeing_losses_void_a_time(losses):
    race = judged({"xpgrad": timed(1, losses), "a": timed(2), "b": timed(3)}, TOLERANCE)
    assert row([race]) == ["losses disagree", "2", "3", "-"]

    race = judged({"xpgrad": timed(2), "a": timed(1, losses), "b": timed(3)}, TOLERANCE)
    assert row([race]) == ["2", "losses disagree", "3", "1.50x"]


def test_two_that_disagree_are_both_void():
    race = judged({"xpgrad": timed(1), "peer": timed(2, [2.3, 2.2, 2.1])}, TOLERANCE)
    assert [result.step_ms for result in race.values()] == [None, None]
    assert speed_up(race) is None


@pytest.mark.parametrize("name", ["tiny", "mlp"])
def test_a_learning_rate_a_little_off_is_caught(name, monkeypatch):
    right = trained("xpgrad", Problem(name, "small"))
    monkeypatch.setattr(models, "LEARNING_RATE", 1.02 * LEARNING_RATE)
    wrong = trained("xpgrad", Problem(name, "small"))
    race = judged({"xpgrad": wrong, "a": right, "b": right}, WORKLOADS[name].tolerance)
    assert [result.status for result in race.values()] == ["losses disagree", "ok", "ok"]


@pytest.mark.parametrize("peer", ["torch-eager", "jax"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_peers_train_the_same_model(name, peer):
    pytest.importorskip(CONTENDERS[peer].library)
    race = {"xpgrad": ours(name), peer: trained(peer, Problem(name, "small"))}
    assert [r.detail for r in judged(race, WORKLOADS[name].tolerance).values()] == ["", ""]


@functools.cache
def ours(name):
    return trained("xpgrad", Problem(name, "small"))


def called(name, problem):
    caller = CONTENDERS[name].prepare(problem, "cpu")
    outputs = measure.sampled(caller, caller.step())
    return Result(losses=outputs[0], outputs=outputs, loops_ms=[1])


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_the_same_without_jit_and_in_jax(name, monkeypatch):
    problem = Problem(name, "small")
    race = {"xpgrad": called("xpgrad", problem)}
    monkeypatch.setattr(with_xpgrad, "LIBRARY", with_xpgrad.LIBRARY._replace(jit=lambda f: f))
    race["eager"] = called("xpgrad", problem)
    if find_spec("jax"):
        race["jax"] = called("jax", problem)
    assert {r.status for r in judged(race, PROGRAMS[name].tolerance).values()} == {"ok"}
    assert (len(race["xpgrad"].outputs) > 1) == PROGRAMS[name].gradient


def test_cg_solves_its_equation():
    problem = Problem("cg", "small")
    waves = 2 * np.cos(2 * np.pi * np.fft.fftfreq(problem.size["side"]))
    solution = np.fft.ifft2(np.fft.fft2(*problem.batch) / (4.001 - waves - waves[:, None])).real
    value = programs.cg(with_xpgrad.LIBRARY, problem.size, *problem.batch)
    assert float(value) == pytest.approx(np.mean(solution**2), rel=1e-3)


@pytest.mark.parametrize(
    "outputs",
    [[[800.0], [1e-3, 2e-3]], [[900.0], [1e-3, 2.1e-3]], [[900.0], [1e-3, math.nan]]],
    ids=["value", "gradient", "nan"],
)
def test_a_program_with_another_result_gets_no_time(outputs):
    def result(milliseconds, outputs):
        return Result(losses=outputs[0], outputs=outputs, loops_ms=[milliseconds])

    right = [[900.0], [1e-3, 2e-3]]
    race = {"xpgrad": result(1, right), "jax": result(4, right), "jax-while": result(3, right)}
    assert speed_up(judged(race, TOLERANCE)) == 3
    assert speed_up(judged(race | {"jax-while": result(3, outputs)}, TOLERANCE)) == 4
    assert speed_up(judged(race | {"xpgrad": result(1, outputs)}, TOLERANCE)) is None


@pytest.mark.parametrize(
    ("options", "workloads", "contenders"),
    [
        ([], WORKLOADS, ["xpgrad", "torch-eager", "torch-graph", "torch-compile", "jax"]),
        (["--workloads", "loops"], PROGRAMS, ["xpgrad", "jax", "jax-while"]),
    ],
)
def test_who_runs_what_on_a_gpu(options, workloads, contenders, monkeypatch):
    entered = []
    monkeypatch.setattr(sys, "argv", ["run.py", "--device", "gpu", *options])
    monkeypatch.setattr("harness.launch.launch", lambda entries, _: entered.extend(entries) or [])
    runpy.run_path(str(BENCHMARKS / "run.py"))["main"]()
    assert [entry[:2] for entry in entered] == [(c, w) for w in workloads for c in contenders]


def test_a_program_is_measured_in_a_process_of_its_own():
    entry = Entry("xpgrad", "hmm", size_of("hmm", "small"))
    ((_, result),) = launch([entry], Rules("cpu", warm=()))
    assert [len(sample) for sample in result.outputs] == [1, 9, 12]
    assert min(result.step_ms, result.first_step_s) > 0


def test_sizes_can_be_varied():
    model, loss, batch = models.build("wave", "small", side=5)
    unrolled, _, _ = models.build("wave", "small", side=5, unrolled=True)
    assert batch[0].shape == (5, 5)
    assert float(loss(unrolled, *batch)) == pytest.approx(float(loss(model, *batch)))
    with pytest.raises(ValueError, match="depth"):
        models.build("wave", depth=3)


def test_missing_and_failing_contenders_are_reported_beside_the_rest(monkeypatch):
    monkeypatch.setitem(CONTENDERS, "absent", Contender("no_such_library", "eager"))
    workloads = {"absent": "tiny", "xpgrad": "no such workload", "torch-compile": "lstm"}
    entries = [Entry(name, workload, {}) for name, workload in workloads.items()]
    results = {entry.contender: r for entry, r in launch(entries, Rules("cpu", jobs=2, warm=()))}
    ((_, late),) = launch([Entry("xpgrad", "tiny", {})], Rules("cpu", timeout=0.01))
    assert "no such workload" in results["xpgrad"].detail
    assert "not finished" in late.detail

    race = {"broken": results.pop("xpgrad"), "late": late, **results}
    assert row([{"xpgrad": timed(1), "jax": timed(2), **race}]) == [
        *("1", "not run", "2", "not installed", "failed", "failed"),
        "2.00x",
    ]


def test_files_are_published_as_the_median_of_their_runs(tmp_path):
    paths = [tmp_path / f"{i}.json" for i in range(3)]
    for path, peer in zip(paths, [1, 8, 9]):
        tiny, mlp = {"xpgrad": timed(1), "jax": timed(peer)}, {"xpgrad": timed(2), "jax": timed(1)}
        recorded("A <b> & c", tiny=[tiny], mlp=[mlp]).write(path)
    record = Record.read(*paths)
    assert "| geometric mean |  |  | 2.00x |" in report.markdown(record)
    words = set(ElementTree.fromstring(chart.svg(record)).itertext())
    assert {"8.00x", "0.50x", "2.00x", "A <b> & c"} <= words

    recorded("Another machine", tiny=[tiny]).write(paths[0])
    with pytest.raises(ValueError, match="Another machine"):
        Record.read(*paths)


def test_no_mean_is_given_over_the_workloads_that_went_well():
    good, bad = ({"xpgrad": result, "jax": timed(2)} for result in (timed(1), Result("failed")))
    record = recorded(tiny=[good], mlp=[bad])
    assert "| geometric mean |  |  | - |" in report.markdown(record)
    assert chart.svg(record).count("no figure") == 2


def test_the_eager_chain_has_the_gradient_worked_out_by_hand():
    assert eager.with_xpgrad()() == pytest.approx(eager.by_hand(), rel=1e-9, abs=0)


def test_scaling_marks_what_grows_faster_than_the_work():
    def result(step, first, mebibytes):
        return Result(
            loops_ms=[step], first_step_s=first, peak_bytes=mebibytes << 20, idle_bytes=100 << 20
        )

    assert scaling.growth(result(1, 1, 101), result(10, 30, 120), "cpu") == [
        *("1 to 30, **30.0x**", "-", "1 to 10, 10.0x", "1 to 20, **20.0x**")
    ]


@pytest.mark.parametrize("crowded", [False, True])
def test_a_process_is_charged_its_own_memory_on_a_shared_card(crowded, monkeypatch):
    context, model = 500, 70
    card = {"others": 9000, "context": context, "model": model if crowded else 0}
    monkeypatch.setattr(memory, "used_gpu_bytes", lambda: sum(card.values()))
    process = SimpleNamespace(
        crowded=crowded,
        failure="",
        rules=Rules("gpu"),
        take_turn=lambda: card.update(model=model) or timed(1),
        close=lambda: card.update(context=0, model=0),
    )
    assert _turn(process, context).peak_bytes == model
