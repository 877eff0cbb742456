"""Attention, rotary embeddings and Transformers."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
from helpers import assert_close, assert_equal, on, random
from torch_parity import assert_function_matches, assert_layer_matches, loaded, torch, twins

import xpgrad as xg
from xpgrad import nn, xp

attend = nn.scaled_dot_product_attention


def arrays(*shapes):
    return [random(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def hidden(*shape):
    """A mask that is False for the first key, so that it hides no whole row."""
    return (random(*shape, seed=9) > 0.3) & (np.arange(shape[-1]) > 0)


def future(queries, keys):
    return ~np.tri(queries, keys, dtype=bool)


HEADS = (2, 3, 4, 5), (2, 3, 6, 5), (2, 3, 6, 2)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (HEADS, {}),
        (HEADS, {"is_causal": True, "scale": 0.3}),
        (((6, 5), (4, 5), (4, 2)), {"is_causal": True}),
        (HEADS, {"attn_mask": ~hidden(4, 6)}),
        (HEADS, {"attn_mask": ~hidden(2, 1, 1, 6)}),
        (HEADS, {"attn_mask": random(3, 4, 6), "scale": -1.0}),
        (((3, 4, 5), (3, 6, 5), (3, 6, 2)), {"attn_mask": random(3, 1, 6)}),
        (((2, 1, 3, 4, 5), (2, 1, 6, 5), (6, 2)), {"attn_mask": random(2, 1, 1, 4, 6)}),
        (((2, 6, 4, 5), (2, 2, 6, 5), (2, 3, 6, 2)), {"enable_gqa": True, "is_causal": True}),
    ],
)
def test_attention_matches_torch(shapes, options, device):
    name = "scaled_dot_product_attention"
    assert_function_matches(name, *arrays(*shapes), device=device, **options)


@pytest.mark.parametrize("mask", [[[True, True], [False, False]], [[0, 0], [-np.inf, -np.inf]]])
@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_a_fully_masked_row_gives_zeros_and_finite_gradients(mask, dropout_p, device):
    q, k, v = xg.to_device(arrays((2, 3), (2, 3), (2, 3)), device)
    out, pullback = xg.vjp(lambda *qkv: attend(*qkv, on(device, mask), dropout_p), q, k, v)
    gradients = xg.to_numpy(pullback(v))
    assert_equal(out[1, :], np.zeros(3))
    assert_equal(gradients[0][1], np.zeros(3))
    assert np.isfinite(gradients).all()


def test_a_row_under_a_huge_finite_mask_has_the_gradient_of_its_mean(device):
    x = on(device, random(4, 2), np.float32)
    mask = on(device, np.full((4, 4), np.finfo(np.float32).min))
    assert_close(xg.grad(lambda v: xp.sum(attend(x, x, v, mask)))(x), np.ones((4, 2)), 1e-6)


def with_garbage(x, index, garbage=np.nan):
    x = x.copy()
    x[index] = garbage
    return x


def assert_trees_close(found, wanted, *tolerance):
    for a, b in zip(xg.tree.leaves(found), xg.tree.leaves(wanted), strict=True):
        assert np.isfinite(xg.to_numpy(b)).all()
        assert_close(a, b, *tolerance)


@pytest.mark.parametrize("garbage", [np.nan, -np.inf, 1.7e308])
@pytest.mark.parametrize(
    "options",
    [
        {"attn_mask": np.arange(4) < 3},
        {"attn_mask": np.where(future(4, 4), -np.inf, 0), "dropout_p": 0.3},
        {"attn_mask": np.arange(4) > 0, "is_causal": True},
    ],
)
def test_hidden_garbage_reaches_no_derivative_of_any_order(options, garbage):
    q, k, v = arrays((4, 4, 2), (2, 4, 2), (2, 4, 2))

    def loss(*qkv):
        return xp.sum(attend(*qkv, enable_gqa=True, **options)[:, :3] ** 2)

    def derivatives(*qkv):
        xg.seed(0)
        return xg.jvp(xg.value_and_grad(loss, argnums=(0, 1, 2)), qkv, qkv)

    last = np.s_[:, 3]
    # A finite key that the last query sees may overflow there, which is another matter.
    dirty_k = k if np.isfinite(garbage) else with_garbage(k, last, garbage)
    found = derivatives(q / 4, dirty_k, with_garbage(v, last, garbage))
    assert_trees_close(found, derivatives(q / 4, k, v))


def test_a_nan_shows_in_just_the_queries_that_see_it():
    q, k, v = arrays((3, 2), (3, 2), (3, 2))
    for options in ({"is_causal": True}, {"attn_mask": ~future(3, 3)}):
        f = partial(attend, **options)
        assert np.isnan(f(q, k, with_garbage(v, (1, 0)))).tolist() == [[0, 0], [1, 0], [1, 0]]
        assert_equal(np.isnan(f(with_garbage(q, (1, 0)), k, v)).all(1), [False, True, False])
        gradient = xg.grad(lambda *qkv, f=f: xp.sum(f(*qkv)))(q, with_garbage(k, (1, 0)), v)
        assert_equal(np.isnan(gradient).all(1), [False, True, True])


def test_a_query_that_sees_no_key_may_be_nan():
    q, k, v = arrays((2, 2), (2, 2), (2, 2))
    out = attend(with_garbage(q, 0), k, v, np.array([False, True]), is_causal=True)
    assert_close(out, [[0, 0], v[1]])


def test_only_a_large_library_call_goes_without_the_guard(monkeypatch):
    x, backend = random(4, 2), xg.Device("cpu").backend

    def leaks():
        return np.isnan(attend(x, x, with_garbage(x, 3), is_causal=True)[0]).any()

    monkeypatch.setattr(backend, "most_guarded_scores", 15)
    assert not leaks()
    monkeypatch.setattr(backend, "replaces", lambda *call: True)
    assert leaks()
    monkeypatch.setattr(backend, "most_guarded_scores", 16)
    assert not leaks()


def test_half_precision_keeps_its_scores_in_float32(compiled_device, maybe_jit):
    q, k, v = (on(compiled_device, x, np.float16) for x in ([[300]], [[300], [299]], [[1], [2]]))
    out = maybe_jit(attend)(q, k, v)
    assert out.dtype == np.float16
    assert_equal(out, [[1.0]])


def test_a_mask_and_is_causal_both_hold(device):
    q, k, v = xg.to_device(arrays(*HEADS), device)
    both = attend(q, k, v, on(device, ~hidden(4, 6)), is_causal=True)
    assert_close(both, attend(q, k, v, on(device, ~hidden(4, 6) & ~future(4, 6))))


def test_the_scale_may_be_traced_and_learned(maybe_jit):
    q, k, v = arrays(*HEADS)
    slope = maybe_jit(xg.grad(lambda scale: xp.sum(attend(q, k, v, scale=scale))))(0.3)
    high, low = (attend(q, k, v, scale=0.3 + step).sum() for step in (1e-6, -1e-6))
    assert_close(slope, (high - low) / 2e-6, 1e-7)


def test_dropout_thins_the_weights(device):
    x, v = on(device, np.zeros((40, 2))), on(device, np.eye(40))
    weights = xg.to_numpy(attend(x, x, v, dropout_p=0.25))
    assert_close(np.unique(weights), [0, 1 / 40 / 0.75])
    assert abs(np.mean(weights == 0) - 0.25) < 0.05


def test_a_traced_dropout_rate_draws_as_a_plain_one_does(compiled_device):
    x = on(compiled_device, random(5, 2))

    def calls(f):
        xg.seed(1)
        return np.stack([xg.to_numpy(f(x, x, x, dropout_p=p)) for p in (0.5, 0.0, 0.5)])

    assert_close(calls(xg.jit(attend)), calls(attend))


def test_a_mask_on_another_device_is_refused(other_device):
    x, mask = on(other_device, random(3, 4)), np.ones((3, 3), bool)
    layer = xg.to_device(nn.MultiheadAttention(4, 2), other_device)
    for f in (attend, layer):
        with pytest.raises(xg.DeviceMismatchError):
            f(x, x, x, attn_mask=mask)


# MultiheadAttention

CROSS = (2, 3, 6), (2, 4, 6), (2, 4, 6)


@pytest.mark.parametrize(
    ("settings", "shapes", "options"),
    [
        ({}, CROSS, {}),
        ({"bias": False}, CROSS, {"need_weights": False, "key_padding_mask": hidden(2, 4)}),
        ({}, CROSS, {"attn_mask": hidden(4, 3, 4), "key_padding_mask": hidden(2, 4)}),
        ({}, CROSS, {"attn_mask": future(3, 4), "is_causal": True, "need_weights": False}),
        (
            {"kdim": 5, "vdim": 2, "batch_first": False, "add_zero_attn": True},
            ((3, 2, 6), (4, 2, 5), (4, 2, 2)),
            {"attn_mask": random(3, 4), "average_attn_weights": False},
        ),
        (
            {"add_bias_kv": True, "add_zero_attn": True},
            CROSS,
            {"attn_mask": random(4, 3, 4), "key_padding_mask": random(2, 4), "need_weights": False},
        ),
        (
            {"add_bias_kv": True, "vdim": 3, "batch_first": False},
            ((3, 6), (4, 6), (4, 3)),
            {"attn_mask": hidden(2, 3, 4), "key_padding_mask": hidden(4)},
        ),
    ],
)
def test_multihead_attention_matches_torch(settings, shapes, options, device):
    pair = twins("MultiheadAttention", 6, 2, **{"batch_first": True, **settings})
    assert_layer_matches(*pair, *arrays(*shapes), device=device, **options)


@pytest.mark.parametrize("add_bias_kv", [False, True])
def test_is_causal_needs_no_mask(add_bias_kv):
    layer, x = nn.MultiheadAttention(6, 2, add_bias_kv=add_bias_kv, dtype=xp.float64), random(4, 6)
    for found, wanted in zip(
        layer(x, x, x, is_causal=True), layer(x, x, x, attn_mask=future(4, 4))
    ):
        assert_close(found, wanted)


def test_a_sequence_of_padding_alone_has_no_weights():
    x, padding = random(2, 3, 4), np.array([[False] * 3, [True] * 3])
    out, weights = nn.MultiheadAttention(4, 2)(x, x, x, padding)
    assert_equal(weights[1], np.zeros((3, 3)))
    assert_equal(out[1], np.zeros((3, 4)))


def test_multihead_attention_drops_weights_in_training_alone():
    layer, x = nn.MultiheadAttention(4, 1, dropout=0.5), random(9, 4)
    thinned, whole = layer(x, x, x)[1], layer.eval()(x, x, x)[1]
    assert 20 < np.sum(thinned == 0) < 60
    assert_close(thinned, np.where(thinned == 0, 0, 2 * whole), 1e-6)


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        (((2, 3, 5), *CROSS[1:]), {}, ValueError, r"\(batch, L, 6\)"),
        (((1, 3, 6), *CROSS[1:]), {}, ValueError, r"got \(1, 3, 6\)"),
        (((3, 6), *CROSS[1:]), {}, ValueError, r"got \(3, 6\)"),
        (CROSS, {"attn_mask": hidden(2, 3, 4)}, ValueError, r"\(3, 4\) or \(4, 3, 4\)"),
        (CROSS, {"key_padding_mask": hidden(2, 3)}, ValueError, r"key_padding_mask .* \(2, 4\)"),
        (CROSS, {"key_padding_mask": np.ones((2, 4), int)}, TypeError, "bool or floating"),
    ],
)
def test_multihead_attention_refuses(shapes, options, error, message, maybe_jit):
    with pytest.raises(error, match=message):
        maybe_jit(nn.MultiheadAttention(6, 2))(*arrays(*shapes), **options)


# Rotary embeddings


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotated_products_depend_on_the_distance_alone(interleaved, device):
    q, k = xg.to_device(arrays((5, 8), (5, 8)), device)
    rotary = nn.RotaryEmbedding(interleaved=interleaved)
    near, far = (rotary(q, offset=n) @ rotary(k, offset=n).T for n in (0, 1000))
    assert_close(near, far, 1e-10)
    assert not np.allclose(xg.to_numpy(near), xg.to_numpy(q @ k.T))


def test_decoding_step_by_step_with_a_traced_offset(compiled_device):
    x, traces = on(compiled_device, random(2, 3, 4, 6)), []
    position = xg.to_device(nn.State(0), compiled_device)

    @xg.jit
    def step(x, position):
        traces.append(1)
        out = nn.rotary_embedding(x, offset=position)
        position += 1
        return out

    steps = [xg.to_numpy(step(x[:, :, n : n + 1], position)) for n in range(4)]
    assert_close(np.concatenate(steps, axis=2), nn.rotary_embedding(x))
    assert len(traces) == 2


def test_positions_and_offsets_go_by_the_batch_and_not_by_the_heads():
    x = random(2, 2, 3, 4)
    expected = np.stack([nn.rotary_embedding(x[0], offset=5), nn.rotary_embedding(x[1], offset=1)])
    assert_close(nn.rotary_embedding(x, [[5, 6, 7], [1, 2, 3]]), expected)
    assert_close(nn.rotary_embedding(x, offset=np.array([5, 1])), expected)


# Transformers

SMALL = {"dim_feedforward": 5, "dropout": 0.0, "batch_first": True}
LAYER_SETTINGS = [
    {},
    {"norm_first": True, "activation": "gelu", "layer_norm_eps": 0.1},
    {"bias": False, "batch_first": False},
]
SOURCE, TARGET = arrays((3, 3, 4), (3, 3, 4))
DECODER_MASKS = {
    "tgt_mask": future(3, 3),
    "tgt_is_causal": True,
    "memory_mask": hidden(6, 3, 3),
    "tgt_key_padding_mask": hidden(3, 3),
    "memory_key_padding_mask": hidden(3, 3)[::-1].copy(),
}


@pytest.mark.parametrize("settings", LAYER_SETTINGS)
def test_transformer_layers_match_torch(settings, device):
    pair = twins("TransformerEncoderLayer", 4, 2, **SMALL | settings)
    assert_layer_matches(*pair, SOURCE, hidden(6, 3, 3), hidden(3, 3), device=device)
    pair = twins("TransformerDecoderLayer", 4, 2, **SMALL | settings)
    assert_layer_matches(*pair, TARGET, SOURCE, device=device, **DECODER_MASKS)


def test_an_activation_with_parameters_is_copied_into_each_layer():
    def stack(library):
        activation = library.Linear(5, 5)
        layer = library.TransformerEncoderLayer(4, 2, activation=activation, **SMALL)
        return library.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    theirs = stack(torch.nn).double()
    assert_layer_matches(loaded(stack(nn), theirs), theirs, SOURCE[0])


def test_transformer_matches_torch(compiled_device, maybe_jit):
    pair = twins("Transformer", 4, 2, 2, 1, **SMALL)
    masks = {"src_mask": hidden(6, 3, 3), "src_key_padding_mask": hidden(3, 3), **DECODER_MASKS}
    assert_layer_matches(*pair, SOURCE, TARGET, device=compiled_device, wrap=maybe_jit, **masks)


@pytest.mark.parametrize("batch_first", [True, False])
def test_nan_in_padding_reaches_no_gradient_of_a_transformer(batch_first):
    model = nn.Transformer(4, 2, 1, 1, **SMALL | {"batch_first": batch_first}, dtype=xp.float64)
    padding = np.arange(3) >= np.array([[3], [1], [2]])
    masks = {f"{name}_key_padding_mask": padding for name in ("src", "tgt", "memory")}
    padded = padding if batch_first else padding.T

    @xg.value_and_grad
    def loss(model, x):
        return xp.sum(xp.where(padded[..., None], 0, model(x, x, **masks)) ** 3)

    assert_trees_close(loss(model, with_garbage(SOURCE, padded)), loss(model, SOURCE), 1e-9)


def test_a_transformer_starts_as_that_of_torch_does():
    ours = xg.state_dict(nn.Transformer(64, 2, 2, 1, 128))
    theirs = torch.nn.Transformer(64, 2, 2, 1, 128, batch_first=True).state_dict()
    assert list(ours) == list(theirs)
    for name, x in ours.items():
        assert x.std() == pytest.approx(theirs[name].numpy().std(), rel=0.3), name
    assert (
        ours["encoder.layers.0.linear1.weight"] != ours["encoder.layers.1.linear1.weight"]
    ).any()


def test_a_transformer_drops_in_training_alone_and_can_be_copied():
    model = nn.Transformer(4, 2, 1, 1, 5, dropout=0.5)
    assert not np.allclose(model(SOURCE, TARGET), model(SOURCE, TARGET))
    expected = model.eval()(SOURCE, TARGET)
    assert expected.dtype == np.float32
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_equal(twin(SOURCE, TARGET), expected)


def test_the_square_subsequent_mask(device):
    mask = nn.Transformer.generate_square_subsequent_mask(3, device)
    assert xg.device_of(mask) == device
    assert_equal(mask, torch.nn.Transformer.generate_square_subsequent_mask(3).numpy())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.MultiheadAttention(6, 4), "multiple of num_heads"),
        (lambda: nn.MultiheadAttention(6, 2, dropout=1.5), "between 0 and 1"),
        (lambda: nn.TransformerEncoderLayer(4, 2, activation="swish"), "swish"),
        (lambda: attend(*arrays(*HEADS), dropout_p=-0.1), "between 0 and 1"),
        (lambda: attend(*arrays(*HEADS), scale=np.ones(5)), "one number"),
        (lambda: attend(*arrays((3, 2, 2), (2, 2, 2), (2, 2, 2)), enable_gqa=True), "divide"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
