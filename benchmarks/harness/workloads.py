"""The sizes, weights and data that every contender starts from.

A step of a core workload is the loss, its gradient and an Adam update. To add one, declare it
here, and give each library in `contenders/` a model under the same name. A step of a numerical
program is one call of its function in `programs.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

LEARNING_RATE = 1e-4
VISCOSITY = 0.01

#: Plain data, as in {"widths": [784, 1024, 10], "batch": 256}.
Size: TypeAlias = dict[str, Any]
#: Arrays, or tuples of them.
Batch: TypeAlias = tuple[Any, ...]


class Draw:
    """Draws data, and collects weights under PyTorch's names and in its shapes."""

    def __init__(self, seed: int = 0) -> None:
        self.rng = np.random.default_rng(seed)
        self.weights: dict[str, NDArray[Any]] = {}

    def data(self, *shape: int) -> NDArray[Any]:
        return self.rng.random(shape, dtype=np.float32)

    def normal(self, *shape: int) -> NDArray[Any]:
        return self.rng.standard_normal(shape, dtype=np.float32)

    def labels(self, classes: int, *shape: int) -> NDArray[Any]:
        return self.rng.integers(0, classes, shape)

    def weight(self, name: str, fan_in: int, *shape: int) -> None:
        self.weights[name] = (2 * self.data(*shape) - 1) * fan_in**-0.5

    def linear(self, name: str, inputs: int, outputs: int) -> None:
        self.weight(f"{name}.weight", inputs, outputs, inputs)
        self.weight(f"{name}.bias", inputs, outputs)

    def filters(self, name: str, inputs: int, outputs: int, kernel: int) -> None:
        self.weight(f"{name}.weight", inputs * kernel**2, outputs, inputs, kernel, kernel)

    def norm(self, name: str, width: int) -> None:
        self.weights[f"{name}.weight"] = np.ones(width, np.float32)
        self.weights[f"{name}.bias"] = np.zeros(width, np.float32)

    def perceptron(self, widths: list[int]) -> None:
        """A `Sequential` in which linear layers and activations alternate."""
        for layer, pair in enumerate(pairwise(widths)):
            self.linear(str(2 * layer), *pair)


def residual_blocks(size: Size) -> list[tuple[int, int, int]]:
    """The inputs, outputs and stride of each block. All stages but the first halve the image."""
    widths = [width for width in size["widths"] for _ in range(size["blocks"])]
    strides = [2 if i and i % size["blocks"] == 0 else 1 for i in range(len(widths))]
    return list(zip([widths[0], *widths], widths, strides))


def _tiny(draw: Draw, size: Size) -> Batch:
    """A regression so small that overhead is all there is to measure."""
    draw.perceptron(widths := size["widths"])
    return draw.data(size["batch"], widths[0]), draw.data(size["batch"], widths[-1])


def _conv(draw: Draw, size: Size) -> Batch:
    """One convolution with few inputs and many outputs, which is bound by memory."""
    (inputs, outputs), side = size["widths"], size["side"]
    draw.filters("0", inputs, outputs, size["kernel"])
    draw.weight("0.bias", inputs * size["kernel"] ** 2, outputs)
    return tuple(draw.data(size["batch"], width, side, side) for width in (inputs, outputs))


def _mlp(draw: Draw, size: Size) -> Batch:
    """A classifier whose time goes to matrix products and the update."""
    draw.perceptron(widths := size["widths"])
    return draw.data(size["batch"], widths[0]), draw.labels(widths[-1], size["batch"])


def _lstm(draw: Draw, size: Size) -> Batch:
    """A long chain of small products."""
    inputs, hidden, classes = size["widths"]
    for source, width in (("ih", inputs), ("hh", hidden)):
        draw.weight(f"lstm.weight_{source}_l0", hidden, 4 * hidden, width)
        draw.weight(f"lstm.bias_{source}_l0", hidden, 4 * hidden)
    draw.linear("head", hidden, classes)
    return draw.data(size["batch"], size["length"], inputs), draw.labels(classes, size["batch"])


def _pinn(draw: Draw, size: Size) -> Batch:
    """The residual of Burgers' equation at points (x, t), whose gradient is a third derivative."""
    draw.perceptron(size["widths"])
    return draw.data(size["batch"]), draw.data(size["batch"])


def _wave(draw: Draw, size: Size) -> Batch:
    """A simulation that starts from a field at rest, and learns the medium."""
    draw.weights["c"] = 0.1 + 0.1 * draw.data(size["side"], size["side"])
    return (draw.data(size["side"], size["side"]),)


def _resnet(draw: Draw, size: Size) -> Batch:
    """ResNet for small images: a 3 by 3 stem, and no pool after it."""

    def normed(name: str, inputs: int, outputs: int, kernel: int) -> None:
        draw.filters(f"{name}.0", inputs, outputs, kernel)
        draw.norm(f"{name}.1", outputs)

    normed("stem", 3, size["widths"][0], 3)
    for i, (inputs, outputs, stride) in enumerate(residual_blocks(size)):
        normed(f"blocks.{i}.first", inputs, outputs, 3)
        normed(f"blocks.{i}.second", outputs, outputs, 3)
        if stride > 1:
            normed(f"blocks.{i}.shortcut", inputs, outputs, 1)
    draw.linear("head", size["widths"][-1], size["classes"])
    images = draw.data(size["batch"], 3, size["side"], size["side"])
    return images, draw.labels(size["classes"], size["batch"])


def _gpt(draw: Draw, size: Size) -> Batch:
    """A pre-norm decoder whose embedding is also its last layer."""
    width = size["width"]
    draw.weight("embedding.weight", width, size["vocabulary"], width)
    draw.weight("positions", width, size["length"], width)
    for block in (f"blocks.{i}" for i in range(size["layers"])):
        draw.norm(f"{block}.norm", width)
        draw.linear(f"{block}.qkv", width, 3 * width)
        draw.linear(f"{block}.out", width, width)
        draw.norm(f"{block}.mlp.0", width)
        draw.linear(f"{block}.mlp.1", width, 4 * width)
        draw.linear(f"{block}.mlp.3", 4 * width, width)
    draw.norm("norm", width)
    text = draw.labels(size["vocabulary"], size["batch"], size["length"] + 1)
    return text[:, :-1].copy(), text[:, 1:].copy()


def _lorenz(draw: Draw, size: Size) -> Batch:
    """From a chaotic system to a calm one, so that the solves take unequal numbers of steps."""
    return (np.linspace(28, 1, size["batch"], dtype=np.float32),)


def _cg(draw: Draw, size: Size) -> Batch:
    return (draw.normal(size["side"], size["side"]),)


def _kalman(draw: Draw, size: Size) -> Batch:
    states = size["states"]
    transition = 0.9 * np.eye(states, dtype=np.float32) + 0.05 * draw.normal(states, states)
    return transition, draw.normal(size["batch"], size["length"], size["observed"])


def _hmm(draw: Draw, size: Size) -> Batch:
    states, symbols = size["states"], size["symbols"]
    logits = draw.normal(states, states), draw.normal(states, symbols)
    return logits, draw.labels(symbols, size["length"], size["batch"])


def _spectral(draw: Draw, size: Size) -> Batch:
    side = size["side"]
    squares = np.fft.fftfreq(side, 1 / side).astype(np.float32) ** 2
    return 0.3 * draw.normal(side, side), squares[:, None] + squares[: side // 2 + 1]


@dataclass(frozen=True)
class Workload:
    draw: Callable[[Draw, Size], Batch]
    #: The size on the CPU, and what differs from it on the GPU and in a quick check.
    cpu: Size
    gpu: Size
    small: Size
    #: Fixed, so that all contenders meet the same subnormal numbers as training goes on.
    cpu_steps_a_loop: int
    #: How far two contenders' losses may differ in float32, as a share of how far the loss moves.
    #: Rounding can put a unit on the other side of ReLU's kink: on mlp, float64 differs by 6e-4.
    tolerance: float = 5e-3


@dataclass(frozen=True)
class Program:
    draw: Callable[[Draw, Size], Batch]
    cpu: Size
    gpu: Size
    small: Size
    #: Whether the gradient by the first argument is timed with the value. JAX has none through a
    #: `while_loop`.
    gradient: bool = True
    #: How far two contenders' values or gradients may differ, as a share of the largest element.
    tolerance: float = 1e-3


#: Each library rounds to bfloat16 at other places, and one such rounding is up to 0.4%.
MIXED_PRECISION_TOLERANCE = 5e-2

WORKLOADS = {
    "tiny": Workload(
        _tiny,
        cpu={"widths": [1, 10, 10, 1], "activation": "Tanh", "batch": 1000},
        gpu={},
        small={"batch": 9},
        cpu_steps_a_loop=200,
        tolerance=2e-4,
    ),
    "conv": Workload(
        _conv,
        cpu={"widths": [3, 128], "kernel": 3, "activation": "ReLU", "side": 128, "batch": 1},
        gpu={},
        small={"widths": [3, 5], "side": 6},
        cpu_steps_a_loop=10,
    ),
    "mlp": Workload(
        _mlp,
        cpu={"widths": [784, 1024, 1024, 10], "activation": "ReLU", "batch": 256},
        gpu={},
        small={"widths": [20, 32, 32, 3], "batch": 6},
        cpu_steps_a_loop=10,
    ),
    "lstm": Workload(
        _lstm,
        cpu={"widths": [64, 256, 10], "length": 64, "batch": 64},
        gpu={},
        small={"widths": [5, 16, 3], "length": 4, "batch": 2},
        cpu_steps_a_loop=3,
    ),
    "pinn": Workload(
        _pinn,
        cpu={"widths": [2, 64, 64, 64, 1], "activation": "Tanh", "batch": 4096},
        gpu={},
        small={"widths": [2, 6, 6, 1], "batch": 7},
        cpu_steps_a_loop=5,
    ),
    "wave": Workload(
        _wave,
        cpu={"side": 256, "length": 50, "unrolled": False},
        gpu={"side": 1024, "length": 100},
        small={"side": 7, "length": 5},
        cpu_steps_a_loop=10,
    ),
    "resnet": Workload(
        _resnet,
        cpu={"widths": [64, 128, 256, 512], "blocks": 2, "classes": 10, "side": 32, "batch": 16},
        gpu={"batch": 256, "precision": "bfloat16"},
        small={"widths": [4, 6], "blocks": 1, "side": 6, "batch": 3},
        cpu_steps_a_loop=1,
    ),
    "gpt": Workload(
        _gpt,
        cpu={"layers": 2, "heads": 4, "width": 128, "length": 64, "vocabulary": 512, "batch": 16},
        gpu={"layers": 6, "heads": 6, "width": 384, "length": 256, "vocabulary": 8192, "batch": 64}
        | {"precision": "bfloat16"},
        small={"layers": 1, "heads": 2, "width": 16, "length": 5, "vocabulary": 11, "batch": 3},
        cpu_steps_a_loop=5,
    ),
}

PROGRAMS = {
    "lorenz": Program(
        _lorenz,
        cpu={"batch": 4096, "tolerance": 1e-4},
        gpu={"batch": 262144},
        small={"batch": 5, "tolerance": 1e-2},
        gradient=False,
    ),
    "cg": Program(
        _cg,
        cpu={"side": 128, "tolerance": 1e-4},
        gpu={"side": 256},
        small={"side": 6},
        gradient=False,
    ),
    "kalman": Program(
        _kalman,
        cpu={"states": 4, "observed": 2, "length": 200, "batch": 16},
        gpu={"batch": 256},
        small={"length": 6, "batch": 3},
    ),
    "hmm": Program(
        _hmm,
        cpu={"states": 16, "symbols": 50, "length": 500, "batch": 16},
        gpu={"batch": 256},
        small={"states": 3, "symbols": 4, "length": 6, "batch": 2},
    ),
    "spectral": Program(
        _spectral,
        cpu={"side": 64, "length": 50},
        gpu={"side": 256},
        small={"side": 8, "length": 5},
    ),
}

EVERYTHING: dict[str, Workload | Program] = {**WORKLOADS, **PROGRAMS}
SUITES = {"core": list(WORKLOADS), "loops": ["lorenz", "cg", "kalman", "hmm", "spectral"]}


def size_of(name: str, size: str | Size = "cpu", **changes: Any) -> Size:
    """A workload's size for "cpu", "gpu" or "small", or the size given, with some changes."""
    workload = EVERYTHING[name]
    named = {"cpu": {}, "gpu": workload.gpu, "small": workload.small}
    usual = {"precision": "float32", **workload.cpu}
    chosen = usual | (named[size] if isinstance(size, str) else size) | changes
    if unknown := chosen.keys() - usual.keys():
        raise ValueError(f"The size of {name} has {sorted(usual)}, and not {sorted(unknown)}")
    if chosen["precision"] not in ("float32", "bfloat16"):
        raise ValueError(f"The precision is float32 or bfloat16, not {chosen['precision']!r}")
    if name in PROGRAMS and chosen["precision"] != "float32":
        raise ValueError(f"{name} runs in float32 alone")
    return chosen


def tolerance_of(name: str, size: Size) -> float:
    mixed = size["precision"] != "float32"
    return MIXED_PRECISION_TOLERANCE if mixed else EVERYTHING[name].tolerance


class Problem:
    """A workload at one size, with its weights and its batch."""

    def __init__(self, name: str, size: str | Size = "cpu", seed: int = 0, **changes: Any) -> None:
        draw = Draw(seed)
        self.name, self.size = name, size_of(name, size, **changes)
        self.batch = EVERYTHING[name].draw(draw, self.size)
        self.weights = draw.weights
        self.mixed = self.size["precision"] != "float32"
