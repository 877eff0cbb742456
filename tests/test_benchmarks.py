"""The benchmark harness runs, and gives no time to a contender that computes something else."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
sys.path.append(str(BENCHMARKS))

from harness import launch, report  # noqa: E402
from harness.contenders import CONTENDERS, Contender, with_xpgrad  # noqa: E402
from harness.results import Result, judged, speed_up  # noqa: E402
from harness.workloads import LEARNING_RATE, WORKLOADS, Problem  # noqa: E402

FALLING = [2.3, 2.299, 2.298]
TOLERANCE = 1e-3


def timed(milliseconds, losses=FALLING):
    return Result(losses=losses, loops_ms=[milliseconds] * 7, first_step_s=1.0)


def row(races):
    """The cells of the one row in the table of times."""
    lines = report.markdown({"tiny": races}, "cpu", "A machine").splitlines()
    return next(line for line in lines if line.startswith("| tiny")).strip("| ").split(" | ")[1:]


def test_a_run_with_xpgrad_alone(compiled_device, tmp_path):
    record = tmp_path / "results.json"
    options = ["--device", compiled_device, "--workloads", "tiny", "--contenders", "xpgrad"]
    command = [sys.executable, BENCHMARKS / "run.py", *options, "--json", record]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr

    (race,) = json.loads(record.read_text())["workloads"]["tiny"]
    result = Result(**race["xpgrad"])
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
    def trained(learning_rate):
        monkeypatch.setattr(with_xpgrad.models, "LEARNING_RATE", learning_rate)
        trainer = with_xpgrad.jitted(Problem(name), "cpu")
        return timed(1, [float(trainer.step()) for _ in range(5)])

    right, wrong = trained(LEARNING_RATE), trained(1.02 * LEARNING_RATE)
    race = judged({"xpgrad": wrong, "a": right, "b": right}, WORKLOADS[name].tolerance)
    assert [result.status for result in race.values()] == ["losses disagree", "ok", "ok"]


def test_missing_and_failing_contenders_are_reported_beside_the_rest(monkeypatch):
    monkeypatch.setitem(CONTENDERS, "absent", Contender("no_such_library", "eager"))
    results = {
        "xpgrad": timed(1),
        "peer": timed(2),
        "absent": launch.launch("absent", "tiny", "cpu", timeout=600),
        "broken": launch.launch("xpgrad", "no such workload", "cpu", timeout=600),
        "late": launch.launch("xpgrad", "tiny", "cpu", timeout=0.01),
    }
    assert "no such workload" in results["broken"].detail
    assert row([judged(results, TOLERANCE)]) == [
        *("1", "2", "not installed", "failed", "failed"),
        "2.00x",
    ]
