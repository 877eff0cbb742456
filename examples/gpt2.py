"""GPT-2, with its published weights, writing text in one compiled loop with a key-value cache."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pretrained

import xpgrad as xg
from xpgrad import nn, xp

NAME = "distilbert/distilgpt2"

#: Settings of config.json for which only the usual value is implemented.
USUAL = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Config:
    """Sizes, rates and the end token, named as in config.json."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_head: int = 12
    n_layer: int = 6
    layer_norm_epsilon: float = 1e-5
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    resid_pdrop: float = 0.1
    eos_token_id: int = 50256


class LayerCache(nn.Module):
    """The keys and values of one layer. Its shape is fixed, so one compilation serves all steps."""

    def __init__(self, empty: xg.Array) -> None:
        self.keys, self.values = nn.State(empty), nn.State(empty)

    def forward(self, k: xg.Array, v: xg.Array, positions: xg.Array) -> tuple[Any, Any, xg.Array]:
        """Stores `k` and `v`. Gives all keys and values, and which of them each query may see."""
        self.keys[:, :, positions] = k
        self.values[:, :, positions] = v
        return self.keys, self.values, xp.arange(self.keys.shape[2]) <= positions[:, None]


class Cache(nn.Module):
    """What a model has read so far."""

    def __init__(self, model: GPT2, batch: int = 1) -> None:
        config, weight = model.config, model.wte.weight
        shape = (batch, config.n_head, config.n_positions, config.n_embd // config.n_head)
        empty = xp.zeros(shape, dtype=weight.dtype, device=weight.device)
        self.layers = [LayerCache(empty) for _ in model.h]
        self.length = nn.State(xp.asarray(0, device=weight.device))


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        self.heads, self.dropout = config.n_head, config.attn_pdrop
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)

    def forward(self, x: xg.Array, positions: xg.Array, cache: LayerCache | None) -> xg.Array:
        batch, length, _ = x.shape
        packed = self.c_attn(x).reshape(batch, length, 3, self.heads, -1)
        q, k, v = xp.permute_dims(packed, (2, 0, 3, 1, 4))
        k, v, mask = (k, v, None) if cache is None else cache(k, v, positions)
        dropout = self.dropout if self.training else 0.0
        heads = nn.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=cache is None)
        return self.c_proj(xp.moveaxis(heads, 1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config.n_embd
        self.ln_1 = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.mlp = nn.Sequential(
            {
                "c_fc": nn.Linear(width, 4 * width),
                "act": nn.GELU(approximate="tanh"),
                "c_proj": nn.Linear(4 * width, width),
            }
        )
        self.drop = nn.Dropout(config.resid_pdrop)

    def forward(self, x: xg.Array, positions: xg.Array, cache: LayerCache | None) -> xg.Array:
        x = x + self.drop(self.attn(self.ln_1(x), positions, cache))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT2(nn.Module):
    """Gives the logits of the token after each of (batch, length) tokens."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = [Block(config) for _ in range(config.n_layer)]
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, tokens: xg.Array, cache: Cache | None = None) -> xg.Array:
        """With a `cache`, the tokens follow those that it has seen, and are added to it."""
        positions = xp.arange(tokens.shape[1])
        if cache is not None:
            positions = positions + cache.length
            cache.length += tokens.shape[1]
        x = self.drop(self.wte(tokens) + self.wpe(positions))
        for n, block in enumerate(self.h):
            x = block(x, positions, None if cache is None else cache.layers[n])
        return nn.linear(self.ln_f(x), self.wte.weight)


def renamed(published: dict[str, Any]) -> dict[str, Any]:
    """Published weights under our names, and with the axes of `nn.Linear`."""
    return {
        name.removeprefix("transformer."): array.T if ".c_" in name else array
        for name, array in published.items()
        if not name.endswith((".attn.bias", ".attn.masked_bias"))  # Causal masks, not weights.
    }


def load(source: str | Path = NAME) -> GPT2:
    """A published model, on the CPU and in evaluation mode."""
    settings = pretrained.config(source)
    for name, usual in USUAL.items():
        if settings.get(name, usual) != usual:
            raise ValueError(f"{source} has {name}={settings[name]!r}, and this needs {usual!r}")
    model = GPT2(Config(**{f.name: settings.get(f.name, f.default) for f in fields(Config)}))
    xg.load_state_dict(model, renamed(pretrained.weights(source)))
    return model.eval()


def load_tokenizer(source: str | Path = NAME) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(pretrained.fetch(source, "tokenizer.json")))


def loss(model: GPT2, tokens: xg.Array) -> xg.Array:
    """How badly the model predicts each token from those before it."""
    return nn.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], dim=-1)


@xg.jit
def write(
    model: GPT2, text: xg.Array, known: xg.Array, limit: xg.Array, temperature: float, top_k: int
) -> tuple[xg.Array, xg.Array]:
    """Goes on from the first `known` tokens of `text`, and gives the new text and its length."""
    cache = Cache(model)

    def goes_on(state: Any) -> xg.Array:
        text, length = state
        has_ended = (length > known) & (text[length - 1] == model.config.eos_token_id)
        return (length < limit) & ~has_ended

    def step(state: Any) -> Any:
        text, length = state
        best = xp.top_k(model(text[length - 1].reshape(1, 1), cache)[0, 0], top_k)
        drawn = best.indices[xg.random.categorical(xg.random.next_key(), best.values / temperature)]
        # The prompt goes through the same step, so that no length of it needs another compilation.
        text[length] = xp.where(length < known, text[length], drawn)
        return text, length + 1

    return xg.while_loop(goes_on, step, (text, 1))


def generate(
    model: GPT2, prompt: Sequence[int], count: int, temperature: float = 0.0, top_k: int = 40
) -> list[int]:
    """The tokens after `prompt`, up to the end token or `count` of them, by one compiled call.

    Each is the likeliest, or with a `temperature` is drawn from the `top_k` likeliest.
    """
    room = model.config.n_positions - len(prompt)
    if not len(prompt) or not 0 <= count <= room:
        wanted = f"a prompt, and at most {model.config.n_positions} tokens in all"
        raise ValueError(f"The model needs {wanted}: got {len(prompt)} and {count} more to write")
    if not (temperature >= 0 and top_k >= 1):
        raise ValueError(f"Expected temperature >= 0 and top_k >= 1, got {temperature} and {top_k}")

    arrays = [np.array(x) for x in ([*prompt, *[0] * room], len(prompt), len(prompt) + count)]
    choice = (float(temperature), min(top_k, model.config.vocab_size)) if temperature else (1.0, 1)
    text, length = xg.to_numpy(write(model, *xg.to_device(arrays, xg.device_of(model)), *choice))
    return list(map(int, text[len(prompt) : length]))


def main(args: argparse.Namespace) -> None:
    tokenizer, model = load_tokenizer(args.model), xg.to_device(load(args.model), args.device)
    prompt = tokenizer.encode(args.prompt).ids
    written = generate(model, prompt, args.tokens, args.temperature, args.top_k)
    print(tokenizer.decode(prompt + written))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn mathematics is")
    parser.add_argument("--model", default=NAME, help="a name on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=30, help="how many to write at most")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 takes the likeliest")
    parser.add_argument("--top-k", type=int, default=40, help="how many tokens to draw among")
    pretrained.run(main, parser)
