"""The ResNet example: timm's ResNet-18 against PyTorch, and a tiny model on each device."""

import runpy
import sys

import numpy as np
import pretrained
import pytest
import resnet
from helpers import random, state
from published import assert_all_relative, assert_relative, publish, require_hub
from safetensors.numpy import load_file

import xpgrad as xg
from xpgrad import nn


def reference(weights, images, labels, training):
    """Logits, gradients and running statistics by PyTorch, going by the names in `weights`."""
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    w = {name: torch.tensor(x) for name, x in weights.items()}
    params = {name: w[name].requires_grad_() for name in w if name.endswith(("weight", "bias"))}

    def unit(x, conv, norm, stride=1):
        kernel = w[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = (w[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(x, *parts, training)

    x = functional.max_pool2d(unit(torch.tensor(images), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({name[: len("layer1.0")] for name in w if name.startswith("layer")}):
        stride = 2 if f"{block}.downsample.0.weight" in w else 1
        y = unit(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        if stride == 2:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + unit(y, f"{block}.conv2", f"{block}.bn2")).relu()
    logits = functional.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"])
    functional.cross_entropy(logits, torch.tensor(labels)).backward()
    statistics = {name: x for name, x in w.items() if "running" in name}
    return logits, {name: x.grad for name, x in params.items()}, statistics


def assert_matches_pytorch(model, weights, images, labels, jit, tolerance=1e-3):
    def loss(model, images, labels):
        logits = model(images)
        return nn.cross_entropy(logits, labels), logits

    expected, gradients, statistics = reference(weights, images, labels, model.training)
    batch = xg.to_device((images, labels), xg.device_of(model))
    grads, logits = jit(xg.grad(loss, has_aux=True))(model, *batch)
    assert_relative(logits, expected, "logits", tolerance)
    assert_all_relative(nn.parameters(grads), gradients, tolerance)
    running = {name: x for name, x in state(model).items() if "running" in name}
    assert_all_relative(running, statistics, tolerance)


@pytest.fixture(scope="module")
def weights():
    require_hub(resnet.NAME)
    return load_file(pretrained.fetch(resnet.NAME, "model.safetensors"))


def test_resnet18_has_the_logits_of_pytorch_at_full_size(weights):
    image = random(1, 3, 224, 224, dtype=np.float32)
    assert_relative(resnet.load()(image), reference(weights, image, [0], training=False)[0])


def test_resnet18_has_the_gradients_of_pytorch(weights, maybe_jit):
    # Gradients jump when rounding takes a ReLU's input across zero. This image keeps all clear.
    image = random(1, 3, 64, 64, seed=11, dtype=np.float32)
    assert_matches_pytorch(resnet.load(), weights, image, np.array([207]), maybe_jit)


def test_resnet18_matches_pytorch_in_training_mode(weights):
    model, weights = xg.astype((resnet.load().train(), weights), np.float64)
    images, labels = random(4, 3, 40, 40), np.array([207, 0, 999, 31])
    assert_matches_pytorch(model, weights, images, labels, lambda f: f, tolerance=1e-9)


def test_resnet18_learns_digits_as_a_script(weights, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["resnet", "--samples", "300", "--epochs", "2"])
    runpy.run_module("resnet", run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 80


def tiny():
    return resnet.resnet((1, 1), classes=5, width=8)


def test_a_tiny_one_matches_pytorch(compiled_device, maybe_jit):
    model, images = tiny(), random(4, 3, 20, 20, dtype=np.float32)
    moved = xg.to_device(model, compiled_device)
    assert_matches_pytorch(moved, state(model), images, np.arange(4), maybe_jit)


def test_a_tiny_one_learns_digits(compiled_device):
    model = xg.to_device(tiny(), compiled_device)
    history = resnet.fine_tune(model, *resnet.digits(1000, size=16), epochs=8)
    assert history["val_accuracy"][-1] > 0.8


def test_a_folder_that_does_not_hold_this_model(tmp_path):
    with pytest.raises(ValueError, match="architecture='resnet50'"):
        resnet.load(publish(tmp_path, {"architecture": "resnet50"}, state(tiny())))
