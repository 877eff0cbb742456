"""`fit` resumes its own run, and no other.

As a script, this is the new process: it trains for some epochs with a checkpoint.
"""

import json
import os
import random as python_random
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_close, assert_state, random, state
from safetensors.numpy import save_file

import xpgrad as xg
from xpgrad import nn, optim, xp
from xpgrad.training.fit.checkpoint.signature import GRAPH_VERSION
from xpgrad.training.saving import load_with_metadata

X, Y = random(8, 3, dtype=np.float32), np.arange(8) % 2
OTHER_ROW = np.where(np.arange(8)[:, None] == 5, X + np.float32(1e-3), X)


def loss(model, x, y):
    return nn.cross_entropy(model(x), y)


def network(activation=nn.Tanh, p=0.25):
    return nn.Sequential(nn.Linear(3, 4), activation(), nn.Dropout(p), nn.Linear(4, 2))


def start(device="strict", model=network, rule=None, data=(X, Y), batches=None, **options):
    """The first four arguments of `fit`. The weights are new each time."""
    net, f = model(), options.pop("loss", loss)
    loader = batches or xg.DataLoader(data, **{"batch_size": 4, "shuffle": True} | options)
    net, opt = xg.to_device((net, optim.Optimizer(net, rule or optim.adam(0.05))), device)
    return net, opt, f, xg.to_device(loader, device)


def fit(run, path=None, epochs=1, **options):
    return xg.fit(*run, epochs=epochs, checkpoint=path, progress=False, **options)


def numbers(run):
    return state((run[0], run[1], run[3]))


def assert_refused(run, path, words, epochs=2, **options):
    before, contents, stream = numbers(run), path.read_bytes(), repr(xg.random.get_state())
    with pytest.raises(xg.LoadError, match=words) as caught:
        fit(run, path, epochs, **options)
    assert "another checkpoint" in str(caught.value)
    assert_state(numbers(run), before)
    assert (path.read_bytes(), repr(xg.random.get_state())) == (contents, stream)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The checkpoint of `start()` after one epoch."""
    path = tmp_path_factory.mktemp("saved") / "run.safetensors"
    xg.seed(1)
    fit(start(), path)
    return path


def with_frozen_bias():
    model = network()
    nn.freeze(model[0].bias)
    return model


def with_part_in_eval_mode():
    model = network()
    model[2].eval()
    return model


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": lambda: network(nn.ReLU)}, "layer '1': Tanh then, ReLU now"),
        ({"model": lambda: network(p=0.5)}, "p of the layer '2': 0.25 then, 0.5 now"),
        ({"model": lambda: nn.Sequential(*network(), nn.ReLU())}, "compute"),
        ({"model": lambda: xg.astype(network(), xp.float64)}, "float32.* then, float64"),
        ({"model": with_frozen_bias}, "'0.bias': .* frozen"),
        ({"model": with_part_in_eval_mode}, "Dropout in eval mode now"),
        ({"rule": optim.adam(0.01)}, r"(?s)learning rate: 0.05 then, 0.01 now.*assign opt.lr"),
        ({"rule": optim.sgd(0.05)}, "Adam then, SGD now"),
        ({"rule": optim.adamw(0.05)}, "decoupled: False then, True now"),
        ({"rule": optim.adam(0.05, (0.8, 0.999))}, "betas.0: 0.9 then, 0.8 now"),
        ({"rule": optim.adam(0.05, weight_decay=0.1)}, "weight_decay"),
        ({"rule": optim.adam(optim.step_lr(0.05, 9))}, "a constant then, StepLR now"),
        ({"batch_size": 2}, "batch_size: 4 then, 2 now"),
        ({"shuffle": False}, "shuffle: True then, False now"),
        ({"drop_last": True}, "drop_last"),
        ({"data": (X[:4], Y[:4])}, "number of samples: 8 then, 4 now"),
        ({"data": (X, Y[::-1])}, "array at '1': other values"),
        ({"data": (OTHER_ROW, Y)}, "array at '0': other values"),
        ({"data": (X[::-1], Y)}, "array at '0': other values"),
        ({"data": list(zip(-X, Y))}, "samples now"),
        ({"loss": lambda *args: 0.5 * loss(*args)}, "more of .*0.5.* now"),
        ({"loss": lambda m, x, y: loss(m, xp.sin(x), y)}, "more of sin now"),
    ],
)
def test_another_run_is_refused(saved, options, words):
    run = start(**options)
    for epochs in (1, 2):
        assert_refused(run, saved, words, epochs)


class Own(nn.Module):
    def __init__(self, combine):
        self.layer, self.combine = nn.Linear(3, 2), combine
        self.made_by, self.projection = os.urandom(4).hex(), np.random.default_rng().random(2, "f")

    def forward(self, x):
        return self.combine(self.layer(x), self.projection)


def weighted(weights):
    weights = xg.to_device(np.float32(weights), "strict")
    return lambda model, x, y: nn.cross_entropy(model(x), y, weight=weights)


def own_rule(rate):
    def update(grads, state, params):
        return xg.tree.map(lambda grad: -rate * grad, grads), state

    return SimpleNamespace(init=lambda params: (), update=update)


class Lazy:
    def __init__(self, x=X, y=Y, noise=lambda: 0):
        self.x, self.y, self.noise = x, y, noise

    def __len__(self):
        return len(self.y)

    def __getitem__(self, n):
        return self.x[n] + np.float32(self.noise()), self.y[n]


def scaling(factor):
    return lambda samples: (factor * np.stack([x for x, _ in samples]), Y[: len(samples)])


@dataclass
class Pair:
    x: object
    y: object


PAIRS = {
    "forward": lambda n: {"model": lambda: Own([lambda a, b: a - b, lambda a, b: b - a][n])},
    "closed-over array": lambda n: {"loss": weighted([1, 2 + n])},
    "stop_gradient": lambda n: {
        "loss": lambda m, x, y: xp.sum(m(x) * [xp.asarray, xg.stop_gradient][n](m(x)))
    },
    "schedule": lambda n: {"rule": optim.sgd(optim.cosine_annealing_lr(0.1, 10 + n))},
    "Python schedule": lambda n: {"rule": optim.sgd(lambda s: 0.1 if s < 50 else 0.01 / (1 + n))},
    "clipping": lambda n: {"rule": optim.chain(optim.clip_by_value(1 + n), optim.sgd(0.1))},
    "rate of a group": lambda n: {
        "rule": optim.partition(
            lambda path, _: path[0], {"0": optim.sgd(0.1), "3": optim.sgd(0.1 + n)}
        )
    },
    "own rule": lambda n: {"rule": own_rule(0.1 + n)},
    "batches": lambda n: {"batches": [(X, Y), ([X, OTHER_ROW][n], Y)]},
    "samples": lambda n: {"data": list(zip([X, OTHER_ROW][n], Y))},
    "data set": lambda n: {"data": Lazy([X, OTHER_ROW][n])},
    "augmented inputs": lambda n: {"data": Lazy([X, OTHER_ROW][n], noise=np.random.rand)},
    "augmented labels": lambda n: {
        "data": Lazy(y=np.roll(Y, n), noise=python_random.SystemRandom().random)
    },
    "fields": lambda n: {
        "data": Pair(X, Y),
        "loss": lambda model, batch: (1 + n) * loss(model, batch.x, batch.y),
    },
    "collate_fn": lambda n: {"collate_fn": scaling(1 + n)},
}


@pytest.mark.parametrize("options", PAIRS.values(), ids=PAIRS)
def test_a_run_made_anew_resumes_and_its_sibling_does_not(path, options):
    run = start(**options(0))
    history, again = fit(run, path), start(**options(0))
    assert_refused(start(**options(1)), path, "another run")
    assert fit(again, path) == history
    assert_state(numbers(again), numbers(run))


class Batches:
    def __init__(self, x, shuffles=False):
        self.x, self.shuffles = x, shuffles

    def __iter__(self):
        order = np.random.default_rng().permutation(8) if self.shuffles else np.arange(8)
        yield xg.to_device((self.x[order], Y[order]), "strict")


def test_any_iterable_is_known_by_its_first_batch_unless_that_is_random(path, tmp_path):
    def run(*options):
        return *start()[:3], Batches(*options)

    history = fit(run(X), path)
    assert fit(run(X), path) == history
    with pytest.raises(xg.LoadError, match="first batch at '0': other values"):
        fit(run(OTHER_ROW), path)
    history = fit(run(X, True), tmp_path / "shuffled")
    assert fit(run(X, True), tmp_path / "shuffled") == history


def test_the_next_iterator_is_not_passed_over(path):
    run = start()[:3]
    history = fit((*run, iter(Batches(X))), path)
    with pytest.raises(xg.LoadError, match="first batch"):
        fit((*run, iter(Batches(-X))), path)
    assert fit((*start()[:3], iter(Batches(X, True))), path) == history


def test_each_device_tells_the_loss_and_resumes_on_another(device, path):
    xg.seed(3)
    expected = fit(start(), epochs=3)
    xg.seed(3)
    fit(start(device), path)
    other = start(device, loss=lambda *args: xp.sqrt(loss(*args)))
    assert_refused(other, path, "more of .*sqrt.* now")
    fit(start(device), path, 2)
    assert_close(fit(start("strict"), path, 3)["loss"], expected["loss"], 1e-4)


def test_data_that_differs_by_rounding_is_the_same(saved):
    rounded = start(data=(np.asfortranarray(np.nextafter(X, np.float32(9))), Y))
    assert fit(rounded, saved)["loss"] == xg.load(saved)["history.loss"].tolist()


def test_one_changed_number_among_many_is_seen(path):
    def run():
        return start(data=(x, np.zeros(len(x), int)), batch_size=len(x), shuffle=False)

    x = random(50_000, 3, dtype=np.float32)
    x[0] = 1e9  # Its rounding is larger than the change.
    fit(run(), path)
    x[31_234, 1] += 0.01
    assert_refused(run(), path, "other values")


GLOBAL = np.random.default_rng()


@pytest.mark.parametrize("kind", ["numpy", "python", "own", "global", "torch", "xpgrad"])
def test_a_checkpoint_changes_nothing_that_a_data_set_draws(kind, path):
    def run():
        xg.seed(0), np.random.seed(0), python_random.seed(0)
        GLOBAL.bit_generator.state = np.random.PCG64(1).state
        noise = {
            "numpy": np.random.rand,
            "python": python_random.random,
            "own": np.random.default_rng(1).random,
            "global": lambda: GLOBAL.random(),
            "xpgrad": lambda: xg.random.uniform(xg.random.next_key()),
        }
        if kind == "torch":
            torch = pytest.importorskip("torch")
            noise["torch"] = lambda: torch.rand(()).item()
            torch.manual_seed(0)
        return start(data=Lazy(noise=noise[kind]))

    expected, broken = fit(run(), epochs=2), run()
    fit(broken, path)
    assert fit(broken, path, 2) == expected


def test_little_is_read_of_a_large_data_set(path):
    class Large(Lazy):
        def __len__(self):
            return 10**9

        def __getitem__(self, n):
            read.append(n)
            return X[0], 0

    read = []
    fit(start(data=Large()), path, 0)
    assert len(read) <= 512 and max(read) == 10**9 - 1


@pytest.mark.parametrize("rate", [0.05, optim.step_lr(0.05, 1)])
def test_a_rate_assigned_between_two_calls_is_kept(other_device, rate, path):
    def script(path, *epochs):
        xg.seed(0)
        run = start(other_device, rule=optim.adam(rate))
        fit(run, path, epochs[0])
        run[1].lr = 1e-5
        fit(run, path, epochs[1])
        return numbers(run)

    expected = script(None, 1, 1)
    assert_state(script(path, 1, 2), expected, 1e-6)
    assert_state(script(path, 1, 2), expected, 1e-6)
    assert xg.load(path)["opt.state.lr.value"] == 1e-5


def test_a_new_optimiser_takes_another_rate_once_it_has_resumed(saved, path):
    shutil.copy(saved, path)
    run = start()
    run[1].lr = 1e-5
    assert_refused(run, path, "0.05 then, 1e-05 now")
    run = start()
    fit(run, path, 0)
    run[1].lr = 1e-5
    assert len(fit(run, path, 2)["loss"]) == 2
    assert run[1].lr == 1e-5


def tuned():
    model = network()
    model[0].gain, model[0].mask = nn.State(np.float32(1)), np.ones(2, np.float32)
    model[3].gain = model[0].gain
    return model


def tuned_loss(model, x, y):
    return nn.cross_entropy(model[0].gain * model[0].mask * model(x), y)


def staged(device, path, *stages):
    """Halves the rate, a State and a bare array after each of `stages`, which count in all."""
    xg.seed(0)
    run = model, opt, _, _ = start(device, tuned, loss=tuned_loss)
    for before, epochs in zip((0, *stages), stages):
        fit(run, path, epochs if path else epochs - before)
        opt.lr *= 0.5
        model[0].gain *= 0.5
        model[0].mask = model[0].mask * 0.5
    return numbers(run)


def test_what_is_assigned_between_calls_counts_once_even_if_the_script_is_run_again(device, path):
    assert_state(staged(device, path, 1, 2), staged(device, None, 1, 2), 1e-6)
    assert_state(staged(device, path, 1, 2, 3), staged(device, None, 1, 2, 3), 1e-6)


def test_an_assignment_that_the_checkpoint_is_past_is_not_made_twice(path):
    staged("strict", path, 1, 2)
    with pytest.raises(xg.LoadError, match=r"(?s)2 epochs in.*0.025 then, 0.0125 now.*'0\.gain'"):
        staged("strict", path, 1, 3)


def test_the_student_of_another_teacher_is_not_handed_back(path):
    def run(teacher):
        return start(loss=lambda model, x, y: nn.mse_loss(model(x), teacher(x)))

    first, second = xg.to_device((nn.Linear(3, 2), nn.Linear(3, 2)), "strict")
    history = fit(run(first), path)
    assert fit(run(xg.to_device(first, "strict")), path) == history
    assert_refused(run(second), path, "parameters outside the model", 1)
    assert len(fit(run(second), path, 2)["loss"]) == 2


def test_ragged_samples_are_compared_too(path):
    def run(last):
        samples = [X[0], X[1, :2], last]
        return start(data=samples, collate_fn=lambda some: (X[: len(some)], Y[: len(some)]))

    history = fit(run(X[2]), path)
    assert fit(run(X[2].copy()), path) == history
    assert_refused(run(X[3]), path, "samples: other values")


def test_weights_changed_between_two_calls_are_not_overwritten(other_device, path):
    model, opt, *rest = start(other_device)
    fit((model, opt, *rest), path)
    xg.load_state_dict(model[3], xg.state_dict(nn.Linear(4, 2)))
    words = r"(?s)would undo.*'3\.weight'"
    assert_refused((model, opt, *rest), path, words)
    assert_refused((model, optim.Optimizer(model, optim.adam(0.05)), *rest), path, words)
    assert_refused((*xg.to_device((model, opt), other_device), *rest), path, words)


def test_the_way_on_that_the_error_gives_works(saved, path):
    run = start(rule=optim.sgd(0.0))
    xg.load_state_dict({"model": run[0]}, xg.load(saved), strict=False)
    fit(run, path)
    assert_close(xg.load(path)["model.0.weight"], xg.load(saved)["model.0.weight"])


def test_the_same_objects_resume_after_an_interruption(path):
    class Interrupted(xg.DataLoader):
        def __iter__(self):
            for batch in super().__iter__():
                yield batch
                if int(self.epoch) == 2 and interruptions:
                    raise interruptions.pop()

    def run():
        xg.seed(0)
        return start(batches=Interrupted((X, Y), 4, shuffle=True))

    interruptions = []
    expected, broken = fit(run(), epochs=2), run()
    interruptions.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(broken, path, 2)
    assert fit(broken, path, 2) == expected


def test_a_model_in_eval_mode_is_the_same_model(saved):
    run = start()
    run[0].eval()
    assert len(fit(run, saved)["loss"]) == 1
    assert not run[0].training


def test_validation_and_precision_may_change_while_there_are_epochs_to_do(path):
    first, second = xg.to_device([[(X, Y)], [(-X, Y)]], "strict")
    fit(start(), path, validation=first)
    assert_refused(start(), path, "validation data's batches", 1, validation=second)
    with xg.precision("tf32"):
        assert_refused(start(), path, "precision: float32 then, tf32 now", 1)
        assert len(fit(start(), path, 2, validation=second)["val_loss"]) == 2


def test_a_validation_loader_that_was_loaded_gives_all_its_samples():
    held = xg.to_device(xg.DataLoader((X, Y), 4), "strict")
    next(iter(held))
    xg.load_state_dict(held, xg.state_dict(held))
    run = start()
    measured = fit(run, validation=held)["val_loss"]
    assert_close(measured, [loss(xg.to_device(run[0], "cpu").eval(), X, Y)], 1e-6)


def test_it_loads_into_a_tree_like_any_other_file(saved):
    model, opt, _, loader = start()
    like = {"model": model, "opt": opt, "loader": loader, "random": xg.random.get_state()}
    loaded = xg.load(saved, like=like | {"history": {"loss": np.zeros(1)}})
    assert_state(loaded, {name: xg.load(saved)[name] for name in state(loaded)})


def test_a_damaged_record_is_refused(saved, path):
    save_file(xg.load(saved), path, load_with_metadata(saved)[1] | {"xpgrad.fit": "[{"})
    assert_refused(start(), path, "damaged")


def test_a_step_is_compared_only_with_one_from_the_same_graph_version(saved, path):
    metadata = load_with_metadata(saved)[1]
    record = json.loads(metadata["xpgrad.fit"])
    step = record[3]

    def rewrite():
        save_file(xg.load(saved), path, metadata | {"xpgrad.fit": json.dumps(record)})

    step[2][0] += 1  # The digest, which changes when a primitive is renamed.
    rewrite()
    assert_refused(start(), path, "what the loss, the model and the rule compute")
    step[0] = step[0].replace(f"+{GRAPH_VERSION},", ",")
    rewrite()
    assert len(fit(start(), path, 2)["loss"]) == 2


def start_of_0_1_0(device, seed, count=10, rate=0.05):
    xg.seed(seed)
    points, labels = np.sin(np.arange(42.0) ** 2).reshape(14, 3), np.arange(14) % 2
    model = xg.astype(network(), xp.float64)
    loader = xg.DataLoader((points[:count], labels[:count]), 5, shuffle=True)
    held = xg.DataLoader((points[10:], labels[10:]), 4)
    opt = optim.Optimizer(model, optim.adam(rate))
    model, opt, loader, held = xg.to_device((model, opt, loader, held), device)
    return (model, opt, loss, loader), held


def test_a_checkpoint_of_0_1_0_resumes_as_if_it_had_never_stopped(device, path):
    """The file is never to be written anew. That release saved it after two epochs from seed 0."""
    shutil.copy(Path(__file__).parents[1] / "fit_0.1.0.safetensors", path)
    assert_refused(start_of_0_1_0(device, 1, count=14)[0], path, "10 then, 14 now")
    assert_refused(start_of_0_1_0(device, 1, rate=0.1)[0], path, "0.05 then, 0.1 now")
    unbroken, held = start_of_0_1_0(device, 0)
    expected = fit(unbroken, epochs=4, validation=held)
    for epochs in (3, 4):  # The second call finds a file of this release.
        resumed, held = start_of_0_1_0(device, epochs)
        history = fit(resumed, path, epochs, validation=held)
    assert_close([*history.values()], [*expected.values()], 1e-6)
    assert_state(numbers(resumed), numbers(unbroken), 1e-6)
    assert_close(history["loss"], [0.63435289, 0.55050891, 0.56023061, 0.51039532], 1e-6)


def script(path, epochs):
    def penalised(model, x, y):
        terms = {name: xp.sum(x**2) for name, x in nn.parameters(model).items()}
        return loss(model, x, y) + 1e-3 * sum(terms[name] for name in set(terms))

    return fit(start(loss=penalised, rule=optim.adam(lambda step: 0.05 / (1 + step))), path, epochs)


def test_a_new_process_resumes_with_no_seed_and_another_order_of_sets(path):
    expected = script(None, 2)
    xg.seed(0)
    script(path, 1)
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    subprocess.run([sys.executable, __file__, path], check=True, timeout=300, env=environment)
    assert_close(xg.load(path)["history.loss"], expected["loss"], 1e-6)


if __name__ == "__main__":
    script(sys.argv[1], 2)
