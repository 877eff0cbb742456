"""Teaches GPT-2 a text with LoRA: small adapters are trained, and the model's weights are not."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import gpt2
import numpy as np
import pretrained

import xpgrad as xg
from xpgrad import nn, optim

TEXT = (
    "The lighthouse at Quillmere is kept by a heron named Ottoline. She lights the lamp at dusk, "
    "counts the ships until dawn, and writes their names in a green book."
)


class LoRA(nn.Module):
    """A linear layer plus a correction of low rank, which starts at zero."""

    def __init__(self, base: nn.Linear, rank: int, alpha: float) -> None:
        down = nn.Linear(base.in_features, rank, bias=False, dtype=base.weight.dtype)
        up = nn.Linear(rank, base.out_features, bias=False, dtype=base.weight.dtype)
        up.weight[...] = 0
        self.base, self.scale = base, alpha / rank
        self.down, self.up = xg.to_device((down, up), xg.device_of(base))

    def forward(self, x: xg.Array) -> xg.Array:
        return self.base(x) + self.scale * self.up(self.down(x))


def adapt(model: gpt2.GPT2, rank: int = 8, alpha: float = 16.0) -> gpt2.GPT2:
    """Freezes `model` and gives each attention layer adapters, in place."""
    for block in nn.freeze(model).h:
        block.attn.c_attn = LoRA(block.attn.c_attn, rank, alpha)
        block.attn.c_proj = LoRA(block.attn.c_proj, rank, alpha)
    return model.train(model.training)


def windows(tokens: Sequence[int], length: int) -> np.ndarray:
    """Stretches of `length` tokens that overlap by half, and cover the text to its end."""
    if len(tokens) < 2:
        raise ValueError(f"The text needs at least 2 tokens, got {len(tokens)}")
    length = min(length, len(tokens))
    last = len(tokens) - length
    return np.array([tokens[at : at + length] for at in [*range(0, last, length // 2), last]])


def fine_tune(
    model: gpt2.GPT2, tokens: Sequence[int], epochs: int, lr: float = 3e-3
) -> tuple[optim.Optimizer, list[float]]:
    """Trains the adapters. Gives the optimiser, and the loss in each epoch."""
    # Built over the trained parameters alone, it keeps no moments for the frozen ones.
    rule = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(lr))
    opt = optim.Optimizer(nn.parameters(model), rule)
    samples = windows(tokens, min(64, model.config.n_positions))
    loader = xg.to_device(xg.DataLoader(samples, batch_size=4, shuffle=True), xg.device_of(model))
    return opt, xg.fit(model, opt, gpt2.loss, loader, epochs=epochs, progress=False)["loss"]


def main(args: argparse.Namespace) -> None:
    tokenizer = gpt2.load_tokenizer(args.model)
    tokens = tokenizer.encode(args.text.read_text(encoding="utf-8") if args.text else TEXT).ids
    model = adapt(xg.to_device(gpt2.load(args.model), args.device))

    start, count = tokens[:3], min(30, model.config.n_positions - 3)

    def continued() -> str:
        return tokenizer.decode(start + gpt2.generate(model, start, count))

    print(f"Before: {continued()!r}")
    _, losses = fine_tune(model, tokens, args.epochs)
    print("Loss in each epoch:", *(f"{loss:.2f}" for loss in losses))
    print(f"After: {continued()!r}")
    if args.save:
        xg.save(args.save, nn.parameters(model))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a file to learn")
    parser.add_argument("--model", default=gpt2.NAME, help="a name on Hugging Face, or a folder")
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--save", type=Path, help="a file for the adapters")
    pretrained.run(main, parser)
