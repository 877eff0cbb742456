"""The accuracy sweep is complete, its oracle is right, and it can fail."""

import math

import numpy as np
import pytest

from xpgrad import nn, xp
from xpgrad.core.values import PRIMITIVES
from xpgrad.nn.functional import activations, classification, losses
from xpgrad.ops.elementwise import cos, select
from xpgrad.xp import _elementwise
from xpgrad_conformance import runner
from xpgrad_conformance.accuracy.families import SWEEPS
from xpgrad_conformance.accuracy.judging import errors
from xpgrad_conformance.accuracy.oracle import Oracle
from xpgrad_conformance.command import main
from xpgrad_conformance.records import RECORDS

BY_NAME = {sweep.name: sweep for sweep in SWEEPS}

#: They give bools or integers, or a real operand back bit for bit, or they work on bits.
NO_ROUNDING = """equal not_equal less less_equal greater greater_equal isnan isinf isfinite signbit
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_invert
    bitwise_left_shift bitwise_right_shift conj real imag where nextafter"""
NOT_POINTWISE = """nll_loss multi_margin_loss cosine_similarity cosine_embedding_loss
    normalize pairwise_distance triplet_margin_loss"""
#: Other names of functions that are swept.
ALIASES = "psi softmax log_softmax"


def test_every_elementwise_function_activation_and_pointwise_loss_is_swept():
    layers = {*nn.__all__} & {*vars(activations), *vars(losses), *vars(classification)}
    standard = {x for x in xp.__all__ if getattr(xp, x) is getattr(_elementwise, x, 0)}
    assert {"gelu", "mse_loss", "kl_div"} < layers and {"sin", "clip"} < standard
    wanted = {
        *(
            f"xp.{name}"
            for name in standard - {*NO_ROUNDING.split()}
            if callable(getattr(xp, name))
        ),
        *(f"nn.{name}" for name in layers - {*NOT_POINTWISE.split()}),
        *(f"xp.special.{name}" for name in {*xp.special.__all__} - {*ALIASES.split()}),
    }
    assert wanted - {*BY_NAME, "xp.finfo", "xp.result_type"} == set()


# The rest run with the records of their names.
@pytest.mark.parametrize("name", sorted({*BY_NAME} - {record.name for record in RECORDS}))
def test_a_sweep_with_options(name, device):
    results = list(runner.run(runner.select(f"accuracy/{name}["), [device]))
    assert not [x.problems for x in results if x.status == "failed"]


def test_the_oracle_has_the_derivatives_of_the_textbook_to_the_ends_of_the_range():
    oracle = Oracle(BY_NAME["xp.tanh"], "float64")
    (x,) = oracle.operands
    assert x.min() < -1e300 and x.max() > 1e300 and np.abs(x).min() < 1e-300
    with np.errstate(over="ignore"):
        slope = (1 / np.cosh(x)) ** 2
    assert np.count_nonzero((slope > 1e-300) & (slope < 1e-30)) > 5
    assert errors(oracle, (0,), slope).max() < 8
    assert errors(oracle, (0, 0), -2 * np.tanh(x) * slope).max() < 8


def test_the_condition_number_of_an_exponential_is_its_argument():
    oracle = Oracle(BY_NAME["xp.exp"], "float32")
    (x,) = oracle.operands
    for index in np.flatnonzero((np.abs(x) > 1) & (np.abs(x) < 80)):
        assert oracle.condition(index, (0,)) == pytest.approx(abs(x[index]), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "partial", "case", "caught_by"),
    [
        ("expm1", lambda x, y: y + 1, "xp.expm1[float64]", "reverse"),
        ("sin", lambda x, y: cos(x) * (1 + 2.0**-18), "xp.sin[float32]", "jit forward"),
        ("sin", lambda x, y: select(x > 1e9, 0, cos(x)), "xp.sin[bfloat16]", "reverse"),
        ("exp", lambda x, y: select(y < math.inf, y, 0), "xp.exp[float32]", "forward"),
        ("exp", lambda x, y: y.detach(), "xp.exp[float16]", "reverse over reverse"),
    ],
)
def test_a_faulty_derivative_is_caught(name, partial, case, caught_by, monkeypatch):
    monkeypatch.setattr(PRIMITIVES[name], "partials", (partial,))
    (result,) = runner.run(runner.select(f"accuracy/{case}"), ["cpu"])
    checks = {problem.check for problem in result.problems}
    assert caught_by in checks and "value" not in checks


def test_without_mpmath_the_sweep_is_skipped_and_never_passed(monkeypatch, capsys):
    monkeypatch.setattr(runner, "find_spec", lambda name: None)
    assert main(["-k", "accuracy/", "--devices", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert "pip install mpmath" in printed and ": 1 skipped in" in printed
