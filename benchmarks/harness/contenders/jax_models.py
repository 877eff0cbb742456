"""The workloads' losses in JAX, with weights and images laid out as JAX's libraries hold them."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from harness.workloads import VISCOSITY, Problem, residual_blocks

ACTIVATIONS = {
    "Tanh": jnp.tanh,
    "ReLU": jax.nn.relu,
    "Sigmoid": jax.nn.sigmoid,
    "SiLU": jax.nn.silu,
    "GELU": partial(jax.nn.gelu, approximate=False),
}
EPSILON, MOMENTUM = 1e-5, 0.1


def parameters(problem: Problem) -> dict[str, Array]:
    """Matrices as inputs by outputs and filters as HWIO, so that no step transposes them."""

    def laid_out(name: str, array: Any) -> Any:
        if array.ndim == 4:
            return array.transpose(2, 3, 1, 0)
        return array.T if ".weight" in name and name != "embedding.weight" else array

    return {name: jnp.array(laid_out(name, w).copy()) for name, w in problem.weights.items()}


def statistics(problem: Problem) -> dict[str, tuple[Array, Array]]:
    """The running mean and variance of each batch norm."""
    biases = {name: w for name, w in problem.weights.items() if name.endswith(".1.bias")}
    return {
        name.removesuffix(".bias"): (jnp.zeros(bias.shape), jnp.ones(bias.shape))
        for name, bias in (biases.items() if problem.name == "resnet" else ())
    }


def batch(problem: Problem) -> list[Array]:
    """With images as NHWC."""
    return [jnp.array(x.transpose(0, 2, 3, 1).copy() if x.ndim == 4 else x) for x in problem.batch]


def cross_entropy(logits: Array, labels: Array) -> Array:
    logits = logits.astype(jnp.float32)
    # A mask fuses both ways, where a gather's gradient would scatter into a full array of zeros.
    chosen = jnp.where(labels[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(-1)
    return jnp.mean(jax.nn.logsumexp(logits, axis=-1) - chosen)


class Pass:
    """One forward pass, which leaves new running statistics. Each workload's loss is a method."""

    def __init__(self, problem: Problem, params: dict[str, Array], running: dict[str, Any]) -> None:
        self.size, self.params, self.running = problem.size, params, dict(running)
        self.dtype = jnp.bfloat16 if problem.mixed else jnp.float32
        self.on_gpu = jax.default_backend() == "gpu"

    def cast(self, name: str) -> Array:
        return self.params[name].astype(self.dtype)

    def linear(self, name: str, x: Array) -> Array:
        return x.astype(self.dtype) @ self.cast(f"{name}.weight") + self.cast(f"{name}.bias")

    def perceptron(self, x: Array) -> Array:
        *hidden, last = (str(2 * i) for i in range(len(self.size["widths"]) - 1))
        for name in hidden:
            x = ACTIVATIONS[self.size["activation"]](self.linear(name, x))
        return self.linear(last, x).astype(jnp.float32)

    def convolution(self, name: str, x: Array, stride: int = 1) -> Array:
        filters = self.cast(f"{name}.weight")
        padding = [(side // 2, side // 2) for side in filters.shape[:2]]
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            x.astype(self.dtype), filters, (stride, stride), padding, dimension_numbers=layout
        )

    def norm(self, name: str, x: Array, axes: tuple[int, ...] = (-1,)) -> Array:
        x = x.astype(jnp.float32)
        # Both moments in one pass, as Flax takes them.
        mean = x.mean(axes, keepdims=True)
        variance = jnp.maximum((x * x).mean(axes, keepdims=True) - mean * mean, 0)
        if name in self.running:
            self.running[name] = tuple(
                old + MOMENTUM * (new.ravel() - old)
                for old, new in zip(self.running[name], (mean, variance))
            )
        scale = lax.rsqrt(variance + EPSILON) * self.params[f"{name}.weight"]
        return ((x - mean) * scale + self.params[f"{name}.bias"]).astype(self.dtype)

    def normed_convolution(self, name: str, x: Array, stride: int = 1) -> Array:
        return self.norm(f"{name}.1", self.convolution(f"{name}.0", x, stride), (0, 1, 2))

    def tiny(self, x: Array, y: Array) -> Array:
        return jnp.mean((self.perceptron(x) - y) ** 2)

    def conv(self, x: Array, y: Array) -> Array:
        activation = ACTIVATIONS[self.size["activation"]]
        return jnp.mean(jnp.abs(activation(self.convolution("0", x) + self.cast("0.bias")) - y))

    def mlp(self, x: Array, labels: Array) -> Array:
        return cross_entropy(self.perceptron(x), labels)

    def lstm(self, x: Array, labels: Array) -> Array:
        recurrent = self.cast("lstm.weight_hh_l0")
        bias = self.cast("lstm.bias_ih_l0") + self.cast("lstm.bias_hh_l0")
        inputs = x.swapaxes(0, 1).astype(self.dtype) @ self.cast("lstm.weight_ih_l0") + bias

        def advance(state: tuple[Array, Array], gates: Array) -> tuple[tuple[Array, Array], None]:
            hidden, cell = state
            i, f, g, o = jnp.split(gates + hidden @ recurrent, 4, axis=-1)
            cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (jax.nn.sigmoid(o) * jnp.tanh(cell), cell), None

        zeros = jnp.zeros((len(x), len(recurrent)), self.dtype)
        (hidden, _), _ = lax.scan(advance, (zeros, zeros), inputs, unroll=self.on_gpu)
        return cross_entropy(self.linear("head", hidden), labels)

    def pinn(self, x: Array, t: Array) -> Array:
        def u(x: Array, t: Array) -> Array:
            return self.perceptron(jnp.stack([x, t]))[0]

        def residual(x: Array, t: Array) -> Array:
            value, (u_x, u_t) = jax.value_and_grad(u, argnums=(0, 1))(x, t)
            return u_t + value * u_x - VISCOSITY * jax.grad(jax.grad(u))(x, t)

        return jnp.mean(jax.vmap(residual)(x, t) ** 2)

    def wave(self, field: Array) -> Array:
        def advance(fields: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            a, b = fields
            vertical = jnp.roll(b, 1, 0) + jnp.roll(b, -1, 0)
            laplacian = vertical + jnp.roll(b, 1, 1) + jnp.roll(b, -1, 1) - 4 * b
            return (b, 2 * b - a + self.params["c"] * laplacian), None

        (_, last), _ = lax.scan(
            advance, (field, field), length=self.size["length"], unroll=self.size["unrolled"]
        )
        return jnp.mean(last**2)

    def resnet(self, x: Array, labels: Array) -> Array:
        x = jax.nn.relu(self.normed_convolution("stem", x))
        for i, (_, _, stride) in enumerate(residual_blocks(self.size)):
            y = jax.nn.relu(self.normed_convolution(f"blocks.{i}.first", x, stride))
            if stride > 1:
                x = self.normed_convolution(f"blocks.{i}.shortcut", x, stride)
            x = jax.nn.relu(self.normed_convolution(f"blocks.{i}.second", y) + x)
        return cross_entropy(self.linear("head", x.mean((1, 2))), labels)

    def gpt(self, tokens: Array, labels: Array) -> Array:
        # cuDNN's attention takes half precision alone.
        fused = "cudnn" if self.on_gpu and self.dtype == jnp.bfloat16 else "xla"
        x = self.params["embedding.weight"][tokens] + self.params["positions"]
        for block in (f"blocks.{i}" for i in range(self.size["layers"])):
            parts = jnp.split(self.linear(f"{block}.qkv", self.norm(f"{block}.norm", x)), 3, -1)
            q, k, v = (part.reshape(*tokens.shape, self.size["heads"], -1) for part in parts)
            attended = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=fused)
            x += self.linear(f"{block}.out", attended.reshape(x.shape))
            wide = self.linear(f"{block}.mlp.1", self.norm(f"{block}.mlp.0", x))
            x += self.linear(f"{block}.mlp.3", jax.nn.gelu(wide, approximate=True))
        return cross_entropy(self.norm("norm", x) @ self.cast("embedding.weight").T, labels)
