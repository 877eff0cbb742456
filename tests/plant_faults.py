"""Plants each fault of faults/ in turn, and shows that the suite and `xg.check` find it.

python tests/plant_faults.py [TEXT]     the faults whose names contain TEXT, or all
"""

import sys

import numpy as np
import pytest
from faults import FAULTS

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad_conformance import runner

DEVICES = ["cpu", "strict"]


def _numbers(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def _formula():
    def f(p):
        x = xp.cumulative_sum(xp.flip(xp.cos(p["x"]) * p["scale"], axis=0), axis=1)
        return xp.sum(xp.sqrt(xp.exp(x[:, ::2]) + 1) - xp.sin(x[:, 1::2]) ** 2)

    return f, {"x": _numbers(3, 4), "scale": _numbers(4)}


def _dense():
    model = nn.Sequential(nn.Linear(24, 33), nn.Tanh(), nn.Linear(33, 5), nn.Sigmoid())
    return lambda m, x, y: nn.mse_loss(m(x), y), model, _numbers(9, 24), _numbers(9, 5)


def _text():
    layers = nn.Embedding(5, 6), nn.LayerNorm(6), nn.GELU(), nn.Softmax(-1), nn.Linear(6, 3)
    words, labels = np.array([0, 2, 2, 4]), np.array([0, 1, 2, 1])
    return lambda m, x, y: nn.cross_entropy(m(x), y), nn.Sequential(*layers), words, labels


def _image():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 1))
    return lambda m, x: xp.mean(m(x) ** 2), model, _numbers(2, 1, 6, 6)


MODELS = {"formula": _formula, "dense": _dense, "text": _text, "image": _image}


def first_failure(entries):
    return next((r for r in runner.run(entries, DEVICES) if r.status == "failed"), None)


def catch(fault, entries):
    """The suite's first failure with the fault planted, or None. Without, that case must pass."""
    with pytest.MonkeyPatch.context() as patch:
        fault.plant(patch)
        failure = first_failure(sorted(entries, key=lambda entry: fault.near not in entry.name))
    if failure and first_failure(entry for entry in entries if entry.name == failure.name):
        raise AssertionError(f"{failure.name} fails without any fault")
    return failure


def blame(fault):
    """The public function that `xg.check` names in the fault's model, or None."""
    xg.seed(0)
    f, *args = MODELS[fault.model]()
    with pytest.MonkeyPatch.context() as patch:
        fault.plant(patch)
        culprit = xg.check(f, *args, devices=DEVICES, order=fault.order).culprit
    return culprit and culprit.op


def main(text=""):
    entries, chosen = runner.select(), [fault for fault in FAULTS if text in fault.name]
    in_models, caught, named = sum(bool(fault.model) for fault in chosen), 0, 0
    for fault in chosen:
        print(fault.name, flush=True)
        if failure := catch(fault, entries):
            caught += 1
            check, message = failure.problems[0]
            print(f"    caught by {failure.name} on {failure.device}: {check}: {message[:70]}")
        else:
            print("    MISSED by the suite")
        if fault.model:
            op = blame(fault)
            named += (is_right := op == fault.op)
            print(f"    xg.check names {op}" + ("" if is_right else f", WRONGLY for {fault.op}"))
    print(f"The suite caught {caught} of {len(chosen)}. xg.check named {named} of {in_models}.")
    return 0 if chosen and (caught, named) == (len(chosen), in_models) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
