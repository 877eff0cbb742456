"""ResNet-18, with timm's published weights, fine-tuned to read handwritten digits."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pretrained
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import xpgrad as xg
from xpgrad import nn, optim, xp

NAME = "timm/resnet18.a1_in1k"

#: The number of blocks in each stage.
DEPTHS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}

#: Of ImageNet's red, green and blue, by which the weights expect images to be standardised.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        self.conv1 = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = nn.Conv2d(after, after, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        self.downsample = nn.Sequential()
        if stride != 1 or before != after:
            self.downsample += [
                nn.Conv2d(before, after, 1, stride, bias=False),
                nn.BatchNorm2d(after),
            ]

    def forward(self, x: xg.Array) -> xg.Array:
        change = self.bn2(self.conv2(nn.relu(self.bn1(self.conv1(x)))))
        return nn.relu(self.downsample(x) + change)


def resnet(depths: Sequence[int], classes: int, width: int = 64) -> nn.Sequential:
    """A network from (batch, 3, height, width) images to logits, with timm's names."""
    layers: dict[str, nn.Module] = {
        "conv1": nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False),
        "bn1": nn.BatchNorm2d(width),
        "act1": nn.ReLU(),
        "maxpool": nn.MaxPool2d(3, stride=2, padding=1),
    }
    for stage, depth in enumerate(depths):
        stride = 2 if stage else 1
        first = Block(width, width * stride, stride)
        width *= stride
        rest = [Block(width, width, 1) for _ in range(depth - 1)]
        layers[f"layer{stage + 1}"] = nn.Sequential(first, *rest)
    head = {"pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(width, classes)}
    return nn.Sequential(layers | head)


def load(source: str | Path = NAME) -> nn.Sequential:
    """A published model, on the CPU and in evaluation mode."""
    settings = pretrained.config(source)
    if (kind := settings.get("architecture")) not in DEPTHS:
        raise ValueError(f"{source} has architecture={kind!r}, and this needs one of {[*DEPTHS]}")
    model = resnet(DEPTHS[kind], settings["num_classes"])
    xg.load_state_dict(model, pretrained.weights(source))
    return model.eval()


def digits(count: int, size: int = 32) -> tuple[Any, Any]:
    """Digits as standardised colour images, with labels: `count` to train on, 200 held out."""
    pixels, labels = load_digits(return_X_y=True)
    grey = nn.interpolate(pixels.reshape(-1, 1, 8, 8) / 16, size=size, mode="bilinear")
    images = ((grey - [[[m]] for m in MEAN]) / [[[s]] for s in STD]).astype("float32")
    x, x_held, y, y_held = train_test_split(
        images, labels, train_size=count, test_size=200, stratify=labels, random_state=0
    )
    return (x, y), (x_held, y_held)


def loss(model: nn.Module, images: xg.Array, labels: xg.Array) -> xg.Array:
    return nn.cross_entropy(model(images), labels)


def accuracy(model: nn.Module, images: xg.Array, labels: xg.Array) -> xg.Array:
    return xp.argmax(model(images), axis=1) == labels


def fine_tune(model: nn.Sequential, samples: Any, held: Any, epochs: int) -> dict[str, list[float]]:
    """Gives `model` a new head of 10 classes, and trains that ten times as fast as the rest."""
    device = xg.device_of(model)
    model.fc = xg.to_device(nn.Linear(model.fc.in_features, 10), device)
    loader = xg.DataLoader(samples, batch_size=20, shuffle=True, drop_last=True)
    loader, validation = xg.to_device((loader, xg.DataLoader(held, batch_size=100)), device)
    steps = epochs * len(loader)
    rules = {
        part: optim.adamw(optim.cosine_annealing_lr(rate, steps))
        for part, rate in {"head": 5e-3, "body": 5e-4}.items()
    }
    rule = optim.partition(lambda path, _: "head" if path.startswith("fc.") else "body", rules)
    opt = optim.Optimizer(model, rule)
    return xg.fit(
        model, opt, loss, loader, epochs=epochs, validation=validation, metrics=[accuracy]
    )


def main(args: argparse.Namespace) -> None:
    model = xg.to_device(load(args.model), args.device)
    history = fine_tune(model, *digits(args.samples), args.epochs)
    print("Held-out accuracy after each epoch:", *(f"{x:.1%}" for x in history["val_accuracy"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=NAME, help="a name on Hugging Face, or a folder")
    parser.add_argument("--samples", type=int, default=400, help="to train on: 20 to 1597")
    parser.add_argument("--epochs", type=int, default=3)
    pretrained.run(main, parser)
