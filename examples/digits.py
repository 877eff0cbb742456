"""Trains a classifier of handwritten digits, then checks its gradients on every device."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import xpgrad as xg
from xpgrad import nn, optim, xp

EPOCHS = 40


def load(seed: int) -> tuple[Any, Any]:
    """Images of 8 by 8 pixels from 0 to 1, with their labels: some to train on, some held out."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype("float32")
    x, x_held, y, y_held = train_test_split(images, labels, stratify=labels, random_state=seed)
    return (x, y), (x_held, y_held)


def loss(model: nn.Module, images: xg.Array, labels: xg.Array) -> xg.Array:
    return nn.cross_entropy(model(images), labels)


@xg.jit
def step(model: nn.Module, opt: optim.Optimizer, images: xg.Array, labels: xg.Array) -> xg.Array:
    value, grads = xg.value_and_grad(loss)(model, images, labels)
    opt.update(model, grads)
    return value


@xg.jit
def accuracy(model: nn.Module, images: xg.Array, labels: xg.Array) -> xg.Array:
    correct = xp.argmax(model(images), axis=1) == labels
    return xp.mean(xp.astype(correct, xp.float32))


def train(samples: Any, epochs: int = EPOCHS) -> tuple[nn.Module, list[float]]:
    """A model trained on the device that `samples` are on, and its loss at each step."""
    device = xg.device_of(samples)
    model = xg.to_device(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)), device)
    opt = optim.Optimizer(model, optim.adam(5e-3))
    loader = xg.DataLoader(samples, batch_size=64, shuffle=True, drop_last=True)

    history: list[float] = []
    with trange(epochs, desc=f"Training on {device}", unit="epoch") as progress:
        for _ in progress:
            losses = [step(model, opt, images, labels) for images, labels in loader]
            # Reading a value waits for the device, so the losses are read after the epoch.
            history += map(float, losses)
            progress.set_postfix(loss=f"{history[-1]:.4f}", refresh=False)
    return model, history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, gpu or strict")
    parser.add_argument("--seed", type=int, default=0, help="for the split, weights and batches")
    args = parser.parse_args()

    xg.seed(args.seed)
    try:
        training, (images, labels) = xg.to_device(load(args.seed), args.device)
    except xg.DeviceError as error:
        sys.exit(str(error))

    model, _ = train(training)
    print(f"Held-out accuracy: {float(accuracy(model, images, labels)):.1%} of {labels.shape[0]}\n")

    report = xg.check(loss, model, images, labels)
    print(report)
    if not report.ok:
        sys.exit(1)


if __name__ == "__main__":
    main()
