"""`detect_nonfinite` judges each function of `xp` by its results, and calls it by its name."""

import re
from functools import partial

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import xp
from xpgrad_conformance import probes
from xpgrad_conformance.records import RECORDS
from xpgrad_conformance.trial import Trial

#: Their records make a NaN on purpose, or run arithmetic of their own.
APART = (
    *("xp.full_like", "xp.custom_jvp", "xp.custom_vjp", "xp.stop_gradient", "xp.associative_scan"),
    *("xp.scan", "xp.cond", "xp.switch", "xp.while_loop", "xp.fori_loop"),
    *("xp.custom_root", "xp.custom_linear_solve"),
)
FUNCTIONS = [x for x in RECORDS if x.name.startswith("xp.") and x.name not in APART]
CHANGES = {
    "as drawn": lambda x: x,
    "zeros": np.zeros_like,
    "tiny": lambda x: x * 1e-200,
    "huge": lambda x: x * 1e200,
    "masked": lambda x: np.where(np.arange(x.size).reshape(x.shape) % 3, x, -np.inf),
    "all masked": lambda x: np.full_like(x, -np.inf),
}


def is_small_and_double(x):
    return isinstance(x, np.ndarray) and x.size < 100 and x.dtype in (np.float64, np.complex128)


def runs(record):
    """The value and both derivatives, at inputs that have no NaN and give no error."""
    for trial in (Trial(record, x) for x in record.cases if x.error is None and x.is_traceable):
        if not trial.inputs or not all(map(is_small_and_double, trial.inputs)):
            continue
        ways = [probes.value] + [probes.reverse, probes.forward] * trial.is_differentiated
        for label, change in CHANGES.items():
            with np.errstate(all="ignore"):
                inputs = [np.asarray(change(x)) for x in trial.inputs]
            if any(np.isnan(x).any() for x in inputs):
                continue
            given = xg.tree.map(xp.asarray, probes.on_host(trial)._replace(inputs=inputs))
            for way in ways:
                run = partial(way, trial, given)
                try:
                    results = xg.tree.leaves(xg.to_numpy([probes.value(trial, given), run()]))
                except np.linalg.LinAlgError:
                    break
                yield f"{way.__name__} of {trial.name}, {label}", run, results


def complaint(run):
    try:
        with xg.detect_nonfinite():
            run()
    except xg.NonFiniteError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("space", ["xp", "xp.linalg", "xp.fft", "xp.special"])
def test_only_a_result_raises_an_alarm_and_its_function_is_named(space):
    alarms = 0
    for record in (x for x in FUNCTIONS if x.name.rpartition(".")[0] == space):
        name = record.name.rpartition(".")[2].replace("psi", "digamma")
        for label, run, results in runs(record):
            message = complaint(run)
            alarms += bool(message)
            if any(np.isnan(x).any() for x in results):
                assert message, label
            elif all(np.isfinite(x).all() for x in results):
                assert not message, label
            else:
                assert "NaN" not in message, label
            assert not message or re.search(rf"\b({name}|cast)\b", message), (label, message)
    assert alarms > 50
