"""The GPT-2 and LoRA examples: distilgpt2 against Transformers, and a tiny model on each device."""

import copy
import dataclasses
import math
import runpy
import sys

import gpt2
import lora
import numpy as np
import pretrained
import pytest
from helpers import assert_close, assert_state, on, random, state
from published import assert_all_relative, assert_relative, publish, require_hub

import xpgrad as xg
from xpgrad import nn
from xpgrad.compiler.program.ir import HostCall, Repeat, leaves

TINY = gpt2.Config(vocab_size=20, n_positions=24, n_embd=16, n_head=2, n_layer=2)
TOKENS = np.array([[3, 1, 4, 1, 5, 9, 2, 6, 5, 3], [2, 7, 18, 2, 8, 1, 8, 2, 8, 4]])
PROMPT = "The best way to learn mathematics is"


@pytest.fixture(scope="module")
def distilgpt2():
    require_hub(gpt2.NAME, "tokenizer.json")
    return gpt2.load(), gpt2.load_tokenizer()


@pytest.fixture(scope="module")
def reference(distilgpt2):
    transformers = pytest.importorskip("transformers")
    folder = pretrained.fetch(gpt2.NAME, "config.json").parent
    return transformers.GPT2LMHeadModel.from_pretrained(folder).eval()


@pytest.fixture
def traces(monkeypatch):
    """Grows each time the loop of `generate` is traced, counting from an empty cache."""
    seen, write = [], gpt2.write.__wrapped__
    monkeypatch.setattr(gpt2, "write", xg.jit(lambda *args: seen.append(0) or write(*args)))
    return seen


def logits_and_gradients(model, tokens):
    return model(tokens), *xg.value_and_grad(gpt2.loss)(model, tokens)


def test_distilgpt2_has_the_logits_and_gradients_of_transformers(distilgpt2, reference, maybe_jit):
    import torch

    model, tokenizer = distilgpt2
    tokens = np.array(tokenizer.encode(lora.TEXT).ids[:24]).reshape(2, 12)
    labels = torch.tensor(tokens)
    theirs = reference(labels).logits
    # In float32, PyTorch's loss over 50,257 classes puts a gradient 1.4e-3 off on some processors.
    loss = torch.nn.functional.cross_entropy(theirs[:, :-1].mT.double(), labels[:, 1:]).float()
    names, params = zip(*reference.named_parameters())
    expected = [grad.numpy() for grad in torch.autograd.grad(loss, params)]

    logits, value, grads = maybe_jit(logits_and_gradients)(model, tokens)
    np.testing.assert_allclose(logits, theirs.detach(), rtol=1e-3)
    assert_relative(value, loss)
    assert_all_relative(nn.parameters(grads), gpt2.renamed(dict(zip(names, expected))))


def test_distilgpt2_writes_what_transformers_does_with_one_compilation(
    distilgpt2, reference, traces
):
    import torch

    model, tokenizer = distilgpt2
    for text, count in [(PROMPT, 12), ("Paris is", 6)]:
        prompt = tokenizer.encode(text).ids
        theirs = reference.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
        assert prompt + gpt2.generate(model, prompt, count) == theirs[0].tolist()
    assert len(traces) == 2


def assert_only_adapters_trained(model, opt, before):
    adapters = nn.parameters(model)
    assert len(adapters) == 4 * len(model.h)
    base = {name: x for name, x in state(model).items() if name not in adapters}
    assert [name.replace(".base", "") for name in base] == list(before)
    assert all(np.array_equal(x, old) for x, old in zip(base.values(), before.values()))
    moments = sum(x.size for x in state(opt).values() if x.ndim)
    assert moments == 2 * sum(param.size for param in adapters.values())


def test_distilgpt2_learns_a_text_with_its_weights_frozen(distilgpt2):
    original, tokenizer = distilgpt2
    model, tokens = lora.adapt(copy.deepcopy(original)), tokenizer.encode(lora.TEXT).ids[:12]
    opt, losses = lora.fine_tune(model, tokens, epochs=16)
    assert losses[-1] < losses[0] / 5
    assert model(np.array([tokens])).argmax(-1)[0, 2:-1].tolist() == tokens[3:]
    assert_only_adapters_trained(model, opt, state(original))


@pytest.fixture
def folder(tmp_path):
    """A tiny model of random weights, laid out as the published ones are."""
    weights = {"transformer.h.0.attn.bias": np.ones((1, 1, 24, 24), np.float32)}
    for seed, (name, x) in enumerate(state(gpt2.GPT2(TINY)).items()):
        # Positions weigh most, or the likeliest token would be the same at each.
        spread = 2.0 if name == "wpe.weight" else 0.3
        x = spread * random(*x.shape, seed=seed, dtype=np.float32) + (x if "ln_" in name else 0)
        weights[f"transformer.{name}"] = x.T if ".c_" in name else x
    return publish(tmp_path, dataclasses.asdict(TINY), weights)


def test_logits_and_gradients_with_dropout_are_those_of_the_cpu(folder, compiled_device):
    model = gpt2.load(folder).train()
    xg.seed(1)
    expected = state(logits_and_gradients(model, TOKENS))
    xg.seed(1)
    found = xg.jit(logits_and_gradients)(*xg.to_device((model, TOKENS), compiled_device))
    assert_state(found, expected, 1e-4)


def test_the_cache_gives_the_logits_of_a_whole_pass(folder, device, maybe_jit):
    model = gpt2.load(folder)
    expected, model = model(TOKENS), xg.to_device(model, device)
    cache, read = gpt2.Cache(model, batch=2), maybe_jit(lambda model, *args: model(*args))
    for part in (slice(0, 5), slice(5, 10)):
        assert_close(read(model, on(device, TOKENS[:, part]), cache), expected[:, part], 1e-4)

    cache.length.value = TINY.n_positions - 4
    before = state(cache)
    with pytest.raises(IndexError, match="24"):
        read(model, on(device, TOKENS[:, :5]), cache)
    assert_state(cache, before)


def test_generating_is_greedy_decoding_and_compiles_once(folder, compiled_device, traces):
    model, tokens = gpt2.load(folder), [3, 1, 4]
    while len(tokens) < TINY.n_positions:
        tokens.append(int(model(np.array([tokens]))[0, -1].argmax()))
    assert len(set(tokens[3:])) > 2
    model = xg.to_device(model, compiled_device)
    for known in (3, 10, 24):
        assert gpt2.generate(model, tokens[:known], 24 - known) == tokens[known:]
    assert len(traces) == 2

    drawn = []
    for seed, temperature in [(0, 2.0), (0, 2), (1, 2.0), (0, 1e-6)]:
        xg.seed(seed)
        drawn.append(gpt2.generate(model, tokens[:3], 21, temperature))
    assert drawn[0] == drawn[1] != drawn[2] and drawn[3] == tokens[3:]
    assert len(traces) == 4


def test_generating_draws_among_the_likeliest_until_the_end_token(folder, compiled_device):
    model, prompt = gpt2.load(folder), [3, 1, 4]
    placed = xg.to_device(copy.deepcopy(model), compiled_device)
    xg.seed(0)
    written = gpt2.generate(placed, prompt, 21, temperature=50.0, top_k=3)
    logits = model(np.array([prompt + written]))[0, 2:-1]
    assert {int((row > row[token]).sum()) for row, token in zip(logits, written)} == {0, 1, 2}

    end = next(token for token in written if token != written[0])
    placed.config = dataclasses.replace(TINY, eos_token_id=end)
    xg.seed(0)
    assert gpt2.generate(placed, prompt, 21, 50.0, 3) == written[: written.index(end) + 1]
    assert gpt2.generate(placed, [end, end], 1, 50.0, 3), "The prompt cannot end the text"


def test_generating_stays_on_the_device_and_updates_the_cache_in_place(gpu_program):
    model = gpt2.GPT2(dataclasses.replace(TINY, vocab_size=701, n_positions=37)).eval()
    arguments = model, np.zeros(37, np.int64), np.array(3), np.array(9), 0.8, 40
    steps = gpu_program(gpt2.write.__wrapped__, *arguments).steps
    assert not any(isinstance(step, HostCall) for step in leaves(steps))
    (loop,) = (step for step in steps if isinstance(step, Repeat))
    launches = [x for step in leaves(loop.steps) for x in getattr(step, "launches", ())]
    assert all(math.prod(x.loop.shape) != 37 * TINY.n_embd for x in launches)


@pytest.mark.parametrize(
    "arguments", [([], 1), ([1], 24), ([1], -1), ([1], 1, -1.0), ([1], 1, 1.0, 0)]
)
def test_what_cannot_be_generated(arguments):
    with pytest.raises(ValueError, match="got"):
        gpt2.generate(gpt2.GPT2(TINY), *arguments)


def test_adapters_start_as_nothing_learn_and_save_alone(folder, compiled_device):
    base, tokens = xg.to_device((gpt2.load(folder), TOKENS[:1]), compiled_device)
    model = lora.adapt(copy.deepcopy(base), rank=4)
    assert_close(model(tokens), base(tokens), 0)
    opt, _ = lora.fine_tune(model, TOKENS[0].tolist(), epochs=60, lr=0.01)
    assert gpt2.loss(model, tokens) < gpt2.loss(base, tokens) / 3
    assert_only_adapters_trained(model, opt, state(base))

    xg.save(folder / "adapters", nn.parameters(model))
    xg.load_state_dict(nn.parameters(lora.adapt(base, rank=4)), xg.load(folder / "adapters"))
    assert_close(base(tokens), model(tokens), 0)


def test_windows_cover_the_text():
    assert lora.windows(range(7), 4).tolist() == [[0, 1, 2, 3], [2, 3, 4, 5], [3, 4, 5, 6]]
    assert lora.windows(range(3), 4).tolist() == [[0, 1, 2]]
    with pytest.raises(ValueError, match="at least 2"):
        lora.windows([1], 4)


def test_a_folder_that_does_not_hold_this_model(folder):
    weights, config = pretrained.weights(folder), pretrained.config(folder)
    with pytest.raises(ValueError, match="activation_function='relu'"):
        gpt2.load(publish(folder, config | {"activation_function": "relu"}, weights))
    with pytest.raises(xg.LoadError, match=r"'h\.2\.ln_1\.weight' is missing"):
        gpt2.load(publish(folder, config | {"n_layer": 3}, weights))
    with pytest.raises(FileNotFoundError, match=r"has no tokenizer\.json"):
        pretrained.fetch(folder, "tokenizer.json")


def test_a_name_that_the_hub_cannot_give(monkeypatch):
    def refuse(name, file):
        raise RuntimeError("no such model")

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", refuse)
    with pytest.raises(OSError, match=r"some/name is not a folder.*config\.json: no such model"):
        gpt2.load("some/name")


def test_as_scripts(folder, monkeypatch, capsys):
    tokenizers = pytest.importorskip("tokenizers")
    letters = {letter: n for n, letter in enumerate("abcdefghijklmnopqrst")}
    tokenizers.Tokenizer(tokenizers.models.BPE(letters, [])).save(str(folder / "tokenizer.json"))
    (folder / "text").write_text("abcdefgh")

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, "--model", *map(str, (folder, *arguments))])
        runpy.run_module(script, run_name="__main__")
        return capsys.readouterr().out

    written = run("gpt2", "abc", "--tokens", 5).split()
    assert written[:3] == ["a", "b", "c"] and len(written) == 8
    assert "After: 'a b c" in run("lora", folder / "text", "--epochs", 2, "--save", folder / "new")
    assert len(xg.load(folder / "new")) == 8
    with pytest.raises(SystemExit, match="at most 24 tokens"):
        run("gpt2", "abc", "--tokens", 50)
