"""The workloads in xpgrad, as a user would write them: the public API, and one `xg.jit`.

model, loss, batch = build("gpt", "gpu", layers=12)
step, arguments = training(model, loss, batch, "gpu")
step(*arguments)
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import xpgrad as xg
from harness.workloads import LEARNING_RATE, VISCOSITY, Batch, Problem, Size, residual_blocks
from xpgrad import Array, nn, optim, xp

Loss = Callable[..., Array]


def perceptron(size: Size) -> nn.Module:
    activation = getattr(nn, size["activation"])
    pairs = pairwise(size["widths"])
    return nn.Sequential(
        *[part for pair in pairs for part in (nn.Linear(*pair), activation())][:-1]
    )


def convolution(size: Size) -> nn.Module:
    layer = nn.Conv2d(*size["widths"], size["kernel"], padding="same")
    return nn.Sequential(layer, getattr(nn, size["activation"])())


class Recurrent(nn.Module):
    def __init__(self, size: Size) -> None:
        inputs, hidden, classes = size["widths"]
        self.lstm = nn.LSTM(inputs, hidden)
        self.head = nn.Linear(hidden, classes)

    def forward(self, x: Array) -> Array:
        _, (hidden, _) = self.lstm(x)
        return self.head(hidden[-1])


class Wave(nn.Module):
    def __init__(self, size: Size) -> None:
        self.c = nn.Param(xp.zeros((size["side"], size["side"]), dtype=xp.float32))
        self.length, self.unrolled = size["length"], size["unrolled"]

    def forward(self, field: Array) -> Array:
        def advance(fields: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            a, b = fields
            vertical = xp.roll(b, 1, axis=0) + xp.roll(b, -1, axis=0)
            laplacian = vertical + xp.roll(b, 1, axis=1) + xp.roll(b, -1, axis=1) - 4 * b
            return (b, 2 * b - a + self.c * laplacian), None

        fields = field, field
        if self.unrolled:
            for _ in range(self.length):
                fields, _ = advance(fields, None)
        else:
            fields, _ = xg.scan(advance, fields, length=self.length)
        return fields[1]


def normed_convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride=stride, padding=kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        self.first = normed_convolution(inputs, outputs, 3, stride)
        self.second = normed_convolution(outputs, outputs, 3)
        self.shortcut = normed_convolution(inputs, outputs, 1, stride) if stride > 1 else None

    def forward(self, x: Array) -> Array:
        y = self.second(nn.relu(self.first(x)))
        return nn.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(nn.Module):
    def __init__(self, size: Size) -> None:
        self.stem = normed_convolution(3, size["widths"][0], 3)
        self.blocks = nn.Sequential(*(Residual(*block) for block in residual_blocks(size)))
        self.head = nn.Linear(size["widths"][-1], size["classes"])

    def forward(self, x: Array) -> Array:
        return self.head(xp.mean(self.blocks(nn.relu(self.stem(x))), axis=(2, 3)))


class Decoder(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(approximate="tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Array) -> Array:
        qkv = xp.reshape(self.qkv(self.norm(x)), (*x.shape[:2], 3, self.heads, -1))
        q, k, v = xp.unstack(xp.permute_dims(qkv, (2, 0, 3, 1, 4)))
        attended = nn.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(xp.reshape(xp.permute_dims(attended, (0, 2, 1, 3)), x.shape))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, size: Size) -> None:
        width = size["width"]
        self.embedding = nn.Embedding(size["vocabulary"], width)
        self.positions = nn.Param(xp.zeros((size["length"], width), dtype=xp.float32))
        self.blocks = nn.Sequential(*(Decoder(width, size["heads"]) for _ in range(size["layers"])))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Array) -> Array:
        x = self.blocks(self.embedding(tokens) + self.positions)
        return nn.linear(self.norm(x), self.embedding.weight)


def squared_error(model: nn.Module, x: Array, y: Array) -> Array:
    return nn.mse_loss(model(x), y)


def absolute_error(model: nn.Module, x: Array, y: Array) -> Array:
    return nn.l1_loss(model(x), y)


def cross_entropy(model: nn.Module, x: Array, labels: Array) -> Array:
    return nn.cross_entropy(model(x), labels, dim=-1)


def burgers(model: nn.Module, x: Array, t: Array) -> Array:
    def u(x: Array, t: Array) -> Array:
        return model(xp.stack([x, t]))[0]

    def residual(x: Array, t: Array) -> Array:
        value, (u_x, u_t) = xg.value_and_grad(u, argnums=(0, 1))(x, t)
        return u_t + value * u_x - VISCOSITY * xg.grad(xg.grad(u))(x, t)

    return xp.mean(xg.vmap(residual)(x, t) ** 2)


def energy(model: nn.Module, field: Array) -> Array:
    return xp.mean(model(field) ** 2)


MODELS = {
    "tiny": (perceptron, squared_error),
    "conv": (convolution, absolute_error),
    "mlp": (perceptron, cross_entropy),
    "lstm": (Recurrent, cross_entropy),
    "pinn": (perceptron, burgers),
    "wave": (Wave, energy),
    "resnet": (ResNet, cross_entropy),
    "gpt": (GPT, cross_entropy),
}


def for_problem(problem: Problem) -> tuple[nn.Module, Loss, Batch]:
    make, loss = MODELS[problem.name]
    model = make(problem.size)
    # Running statistics keep their defaults.
    xg.load_state_dict(model, xg.state_dict(model) | problem.weights)

    def mixed_loss(*arguments: Any) -> Array:
        with xg.precision(problem.size["precision"]):
            return loss(*arguments)

    return model, mixed_loss if problem.mixed else loss, problem.batch


def build(name: str, size: str | Size = "cpu", **changes: Any) -> tuple[nn.Module, Loss, Batch]:
    """A model, its loss and a batch for `loss(model, *batch)`, on the CPU. See `size_of`."""
    return for_problem(Problem(name, size, **changes))


def training(
    model: nn.Module, loss: Loss, batch: Batch, device: str
) -> tuple[Any, tuple[Any, ...]]:
    """A jitted training step, and its arguments on `device`."""

    @xg.jit
    def step(model: nn.Module, opt: optim.Optimizer, *batch: Array) -> Array:
        value, grads = xg.value_and_grad(loss)(model, *batch)
        opt.update(model, grads)
        return value

    opt = optim.Optimizer(model, optim.adam(LEARNING_RATE))
    return step, xg.to_device((model, opt, *batch), device)
