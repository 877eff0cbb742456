"""`fit`."""

import copy
import inspect

import numpy as np
import pytest
from helpers import assert_close, assert_state, random, state

import xpgrad as xg
from xpgrad import nn, optim, xp

X = random(10, 3, dtype=np.float32)
Y = X @ random(3, 1, seed=1, dtype=np.float32)


class Noisy(nn.Module):
    """It draws and counts while it trains."""

    def __init__(self):
        self.layer, self.calls = nn.Linear(3, 1), nn.State(0)

    def forward(self, x):
        if self.training:
            self.calls += 1
            x = x + 0.1 * xg.random.uniform(xg.random.next_key(), x.shape)
        return self.layer(x)


def loss(model, x, y):
    return nn.mse_loss(model(x), y)


def errors(model, x, y):
    return xp.abs(model(x) - y)


def setup(device="cpu", x=X, size=4, shuffle=True, rule=None, seed=0):
    xg.seed(seed)
    model = Noisy()
    opt = optim.Optimizer(model, rule or optim.sgd(0.05, momentum=0.5))
    return xg.to_device((model, opt, xg.DataLoader((x, Y), size, shuffle)), device)


def fit(model, opt, loader, loss=loss, **options):
    return xg.fit(model, opt, loss, loader, **{"progress": False} | options)


def by_hand(model, opt, batches):
    total = 0
    for x, y in batches:
        value, grads = xg.value_and_grad(loss)(model, x, y)
        opt.update(model, grads)
        total += float(value) * x.shape[0]
    return total / len(X)


def test_it_equals_a_loop_written_by_hand_and_validates_in_eval_mode(device):
    model, opt, loader = setup(device)
    held_out = xg.to_device(xg.DataLoader((X[:7], Y[:7]), 4), device)
    history = fit(model, opt, loader, epochs=2, validation=held_out, metrics={"mae": errors})
    assert list(history) == ["loss", "val_loss", "val_mae"]
    assert model.training and model.layer.training

    twin = setup()
    assert_close(history["loss"], [by_hand(*twin), by_hand(*twin)], 1e-5)
    assert_state((model, opt, loader), state(twin), 1e-5)
    residual = twin[0].eval()(X[:7]) - Y[:7]
    assert_close(history["val_loss"][1], np.mean(residual**2), 1e-5)
    assert_close(history["val_mae"][1], np.mean(abs(residual)), 1e-5)


def test_without_validation_metrics_are_of_the_training_data_and_disturb_nothing(capsys):
    measured = setup("strict")
    history = fit(*measured, epochs=2, metrics=[errors], progress=True)
    shown = capsys.readouterr().err
    assert all(words in shown for words in ["Epoch 2/2", "3/3", "loss=", "errors="])
    plain = setup("strict")
    assert fit(*plain, epochs=2) == {"loss": history["loss"]}
    assert capsys.readouterr() == ("", "")
    assert_state(measured, state(plain))
    model = xg.to_device(plain[0], "cpu").eval()
    assert_close(history["errors"][1], np.mean(abs(model(X) - Y)), 1e-5)


def test_a_model_in_eval_mode_trains_but_a_part_alone_stays_so():
    model, opt, loader = setup("strict")
    fit(model.eval(), opt, loader)
    assert (int(model.calls), model.training) == (3, False)
    model.layer.train()
    fit(model, opt, loader)
    assert (int(model.calls), model.training, model.layer.training) == (3, False, True)


def test_a_batch_may_be_one_array_or_a_dict_from_any_iterable():
    weight = {"w": nn.Param(0.0)}
    opt = optim.Optimizer(weight, optim.sgd(0.5))
    batches = ({"x": np.array([x])} for x in [1.0, 3.0])
    history = fit(weight, opt, batches, lambda m, batch: xp.sum((m["w"] - batch["x"]) ** 2))
    assert (history, float(weight["w"])) == ({"loss": [2.5]}, 3)


def test_a_checkpoint_resumes_to_the_same_bits(device, tmp_path):
    path, unbroken = tmp_path / "run", setup(device, size=5)
    expected = fit(*unbroken, epochs=3)
    fit(*setup(device, size=5), checkpoint=path)
    resumed = setup(device, size=5, seed=1)
    history = fit(*resumed, epochs=3, checkpoint=path, metrics=[errors])
    assert history["loss"] == expected["loss"]
    assert np.isnan(history["errors"]).tolist() == [True, False, False]
    assert_state(resumed, state(unbroken))
    finished = setup(device, size=5, seed=2)
    assert fit(*finished, epochs=3, checkpoint=path)["loss"] == expected["loss"]
    assert_state(finished, state(unbroken))


def test_a_file_that_is_no_checkpoint_is_neither_used_nor_overwritten(tmp_path):
    run, path = setup(), tmp_path / "model"
    xg.save(path, run[0])
    before, contents = state(run), path.read_bytes()
    with pytest.raises(xg.LoadError, match=r"'history\.loss' is missing"):
        fit(*run, checkpoint=path)
    with pytest.raises(FileNotFoundError):
        fit(*run, checkpoint=tmp_path / "absent" / "run")
    assert_state(run, before)
    assert path.read_bytes() == contents


def test_a_bad_batch_stops_the_run_as_it_was_before_that_step(device):
    x = X.copy()
    x[5, 1] = np.nan
    model, opt, loader = setup(device, x, size=2, shuffle=False)
    with pytest.raises(xg.NonFiniteError, match="loss is nan in step 3 of epoch 1") as caught:
        fit(model, opt, loader)
    assert "input batch, in item '0', has NaN in 1 of its 6 values" in str(caught.value)
    stream = repr(xg.random.get_state())
    twin = setup(size=2, shuffle=False)
    by_hand(*twin[:2], list(twin[2])[:2])
    assert_state((model, opt), state(twin[:2]), 1e-6)
    assert (stream, int(loader.position)) == (repr(xg.random.get_state()), 6)


def logarithm(model, x, y):
    return xp.sum(xp.log(-xp.abs(model(x))))


def root(model, x, y):
    zero = xp.sqrt(model.layer.bias - xg.stop_gradient(model.layer.bias.value))
    return loss(model, x, y) + xp.sum(zero)


def line(f):
    return f"(test_fit.py:{inspect.getsourcelines(f)[1] + 1})"


@pytest.mark.parametrize(
    ("f", "rate", "bias", "words"),
    [
        (logarithm, 0.1, 0, ["The loss is nan", f"log made a NaN {line(logarithm)}"]),
        (root, 0.1, 0, ["gradient of 'layer.bias'", "gradient of sqrt", line(root)]),
        (loss, 0.1, np.inf, ["The loss is inf", "'layer.bias' has infinity"]),
        (loss, 1e38, 99, ["The update would", "After the update, 'layer.bias'"]),
    ],
)
def test_the_cause_is_named(other_device, f, rate, bias, words):
    model, opt, loader = setup(other_device, size=5, rule=optim.sgd(rate, momentum=0.5))
    model.layer.bias.value = [bias]
    before = state((model, opt))
    with pytest.raises(xg.NonFiniteError, match="step 1 of epoch 1") as caught:
        fit(model, opt, loader, f)
    assert all(part in str(caught.value) for part in words), caught.value
    assert_state((model, opt), before)


def test_an_error_in_a_later_batch_does_not_hide_the_first():
    def batches():
        yield from [(X, Y), (X * np.nan, Y)]
        raise OSError("unreadable")

    with pytest.raises(xg.NonFiniteError, match="step 2"):
        fit(*setup()[:2], batches())


def test_rules_that_scale_the_loss_or_skip_steps_do_their_work():
    rule = optim.sgd(0.05)
    plain = fit(*setup("strict", rule=rule), epochs=2)
    assert fit(*setup("strict", rule=optim.grad_scaler(rule)), epochs=2) == plain
    model, opt, loader = setup("strict", rule=optim.apply_if_finite(rule))
    before = copy.deepcopy(model.layer)
    assert np.isfinite(fit(model, opt, loader, root)["loss"][0])
    assert_state(model.layer, state(before))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"opt": optim.sgd(0.1)}, TypeError, "takes an Optimizer"),
        ({"model": {"w": np.ones(2)}}, TypeError, "nn.Param"),
        ({"loader": (X, Y)}, TypeError, "xg.DataLoader"),
        ({"validation": (X, Y)}, TypeError, "xg.DataLoader"),
        ({"loader": iter([(X, Y)]), "epochs": 2}, TypeError, "iterator"),
        ({"loader": []}, ValueError, "no samples"),
        ({"loss": errors}, TypeError, "scalar"),
        ({"loss": lambda *args: (loss(*args), 1)}, TypeError, "scalar"),
        ({"epochs": 1.5}, TypeError, "integer"),
        ({"epochs": -1}, ValueError, "at least 0"),
        ({"metrics": ["accuracy"]}, TypeError, "functions"),
        ({"metrics": [errors, errors]}, ValueError, "name of its own"),
    ],
)
def test_misuse_raises_before_anything_is_trained(options, error, words):
    model, opt, loader = setup()
    before = state(model)
    with pytest.raises(error, match=words):
        fit(**{"model": model, "opt": opt, "loader": loader} | options)
    assert_state(model, before)
