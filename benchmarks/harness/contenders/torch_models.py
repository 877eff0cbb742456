"""The workloads' models and losses in PyTorch."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.workloads import VISCOSITY, Size, residual_blocks


def perceptron(size: Size) -> nn.Module:
    layers = []
    for inputs, outputs in pairwise(size["widths"]):
        layers += [nn.Linear(inputs, outputs), getattr(nn, size["activation"])()]
    return nn.Sequential(*layers[:-1])


def convolution(size: Size) -> nn.Module:
    layer = nn.Conv2d(*size["widths"], size["kernel"], padding=size["kernel"] // 2)
    return nn.Sequential(layer, getattr(nn, size["activation"])())


class Recurrent(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.lstm = nn.LSTM(*size["widths"][:2], batch_first=True)
        self.head = nn.Linear(*size["widths"][1:])

    def forward(self, x: Tensor) -> Tensor:
        _, (hidden, _) = self.lstm(x)
        return self.head(hidden[-1])


class Wave(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.c = nn.Parameter(torch.zeros(size["side"], size["side"]))
        self.length = size["length"]

    def forward(self, field: Tensor) -> Tensor:
        a = b = field
        for _ in range(self.length):
            laplacian = b.roll(1, 0) + b.roll(-1, 0) + b.roll(1, 1) + b.roll(-1, 1) - 4 * b
            a, b = b, 2 * b - a + self.c * laplacian
        return b


def normed_convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = normed_convolution(inputs, outputs, 3, stride)
        self.second = normed_convolution(outputs, outputs, 3)
        shrinks = stride > 1
        self.shortcut = normed_convolution(inputs, outputs, 1, stride) if shrinks else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.stem = normed_convolution(3, size["widths"][0], 3)
        self.blocks = nn.Sequential(*(Residual(*block) for block in residual_blocks(size)))
        self.head = nn.Linear(size["widths"][-1], size["classes"])

    def forward(self, x: Tensor) -> Tensor:
        features = functional.adaptive_avg_pool2d(self.blocks(self.stem(x).relu_()), 1)
        return self.head(features.flatten(1))


class Decoder(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(approximate="tanh"), down)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width = size["width"]
        self.embedding = nn.Embedding(size["vocabulary"], width)
        self.positions = nn.Parameter(torch.zeros(size["length"], width))
        self.blocks = nn.Sequential(*(Decoder(width, size["heads"]) for _ in range(size["layers"])))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(self.embedding(tokens) + self.positions)
        return functional.linear(self.norm(x), self.embedding.weight)


def cross_entropy(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(model(x).flatten(0, -2), labels.flatten())


def burgers(model: nn.Module, x: Tensor, t: Tensor) -> Tensor:
    x, t = x.detach().requires_grad_(), t.detach().requires_grad_()
    u = model(torch.stack([x, t], dim=1)).squeeze(1)
    ones = torch.ones_like(u)
    u_x, u_t = torch.autograd.grad(u, (x, t), ones, create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x, x, ones, create_graph=True)
    return (u_t + u * u_x - VISCOSITY * u_xx).square().mean()


MODELS = {
    "tiny": (perceptron, lambda model, x, y: functional.mse_loss(model(x), y)),
    "conv": (convolution, lambda model, x, y: functional.l1_loss(model(x), y)),
    "mlp": (perceptron, cross_entropy),
    "lstm": (Recurrent, cross_entropy),
    "pinn": (perceptron, burgers),
    "wave": (Wave, lambda model, field: model(field).square().mean()),
    "resnet": (ResNet, cross_entropy),
    "gpt": (GPT, cross_entropy),
}
