"""The digits example learns, learns alike on every device, and works as a script."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xpgrad as xg

SCRIPT = Path(__file__).parents[2] / "examples" / "digits.py"


@pytest.fixture(scope="module")
def digits():
    spec = importlib.util.spec_from_file_location("digits", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_script(*arguments):
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=600)


@pytest.mark.parametrize("seed", range(3))
def test_held_out_accuracy(digits, compiled_device, seed):
    xg.seed(seed)
    training, held_out = xg.to_device(digits.load(seed), compiled_device)
    model, _ = digits.train(training)
    assert xg.device_of(model) == xg.device_of(training)

    images, labels = held_out
    right = xg.to_numpy(model(images)).argmax(axis=1) == xg.to_numpy(labels)
    assert right.mean() >= 0.96
    assert float(digits.accuracy(model, images, labels)) == pytest.approx(right.mean())


def test_the_first_100_losses_agree_with_the_cpu(digits, other_device):
    def losses_on(device):
        xg.seed(0)
        training, _ = xg.to_device(digits.load(0), device)
        _, losses = digits.train(training, epochs=5)
        return losses[:100]

    expected = losses_on("cpu")
    assert len(expected) == 100
    assert expected[-1] < expected[0] / 5
    np.testing.assert_allclose(losses_on(other_device), expected, rtol=0, atol=1e-3)


def test_the_script_trains_on_the_best_device_and_reports():
    done = run_script()
    assert done.returncode == 0, done.stdout + done.stderr
    best = "gpu:0" if "gpu:0" in xg.devices() else "cpu"
    assert f"Training on {best}: 100%" in done.stderr

    accuracy, report = done.stdout.split("\n", 1)
    assert float(re.fullmatch(r"Held-out accuracy: (.*)% of 450", accuracy)[1]) >= 96
    assert best in report


@pytest.mark.parametrize(("name", "message"), [("gpu:99", "(?i)no gpu"), ("abacus", "abacus")])
def test_a_missing_device_is_a_short_message_and_a_failure(name, message):
    done = run_script("--device", name)
    assert done.returncode == 1
    assert re.search(message, done.stderr)
    assert "Traceback" not in done.stderr
    assert not done.stdout


def test_a_failed_check_is_a_failure(digits, monkeypatch, capsys):
    check = xg.check
    # No rounding is allowed, so finite differences cannot agree.
    monkeypatch.setattr(xg, "check", lambda *args: check(*args, rtol=0, atol=0))
    monkeypatch.setattr(sys, "argv", ["digits.py", "--device", "cpu"])
    with pytest.raises(SystemExit) as stop:
        digits.main()
    assert stop.value.code == 1
    assert "Held-out accuracy" in capsys.readouterr().out
