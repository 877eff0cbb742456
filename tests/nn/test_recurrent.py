"""Recurrent layers and their cells."""

import numpy as np
import pytest
from helpers import assert_close, assert_equal, on, random
from torch_parity import assert_layer_matches, torch, twins

import xpgrad as xg
from xpgrad import nn, optim, xp


def state_for(kind, leading, proj_size=0):
    h = random(*leading, proj_size or 4, seed=1)
    return (h, random(*leading, 4, seed=2)) if kind.startswith("LSTM") else h


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize(
    ("settings", "shape", "leading"),
    [
        ({}, (2, 5, 3), None),
        ({"num_layers": 2, "bidirectional": True}, (2, 3, 3), (4, 2)),
        ({"num_layers": 3, "bias": False, "batch_first": False}, (1, 2, 3), (3, 2)),
        ({"bidirectional": True}, (3, 3), (2,)),
    ],
)
def test_layers_match_torch(kind, settings, shape, leading, device):
    pair = twins(kind, 3, 4, **{"batch_first": True, **settings})
    assert_layer_matches(*pair, random(*shape), leading and state_for(kind, leading), device=device)


@pytest.mark.parametrize(
    ("kind", "settings"), [("RNN", {"nonlinearity": "relu"}), ("LSTM", {"proj_size": 2})]
)
def test_options_of_one_kind_match_torch(kind, settings, compiled_device, maybe_jit):
    pair = twins(kind, 3, 4, 2, batch_first=True, bidirectional=True, **settings)
    state = state_for(kind, (4, 2), settings.get("proj_size", 0))
    assert_layer_matches(*pair, random(2, 3, 3), state, device=compiled_device, wrap=maybe_jit)


@pytest.mark.parametrize("kind", ["RNNCell", "GRUCell", "LSTMCell"])
@pytest.mark.parametrize(("batch", "bias"), [((2,), True), ((), False)])
def test_cells_match_torch(kind, batch, bias, device):
    pair, x = twins(kind, 3, 4, bias), random(*batch, 3)
    assert_layer_matches(*pair, x, state_for(kind, batch), device=device)
    assert_layer_matches(*pair, x, device=device)


def test_a_long_sequence_matches_torch(compiled_device):
    pair = twins("GRU", 3, 4, batch_first=True)
    assert_layer_matches(*pair, random(2, 300, 3), device=compiled_device)


def test_parameters_are_named_and_drawn_as_in_torch():
    options = {"num_layers": 2, "bidirectional": True, "proj_size": 30}
    ours = xg.state_dict(nn.LSTM(20, 100, **options))
    assert list(ours) == list(torch.nn.LSTM(20, 100, **options).state_dict())
    assert all(0.09 < abs(x).max() <= 0.1 and x.dtype == np.float32 for x in ours.values())


def test_dropout_acts_between_layers_and_in_training_alone(device):
    layer = xg.to_device(nn.GRU(3, 4, num_layers=2, dropout=0.5), device)
    x = on(device, random(2, 5, 3))
    (out, h), (again, _), (_, calm) = xg.to_numpy([layer(x), layer(x), layer.eval()(x)])
    assert_equal(h[0], calm[0])
    assert out.all()
    assert not np.allclose(h[1], calm[1])
    assert not np.allclose(out, again)


def test_a_sequence_can_be_fed_in_pieces_even_empty_ones(device):
    layer, x = xg.to_device(nn.LSTM(3, 4, 2, dtype=xp.float64), device), random(2, 5, 3)
    state, pieces = None, []
    for piece in np.split(x, [2, 2], axis=1):
        out, state = layer(on(device, piece), state)
        pieces.append(xg.to_numpy(out))
    assert_close(np.concatenate(pieces, axis=1), layer(on(device, x))[0])


def test_jitted_training_equals_eager_training(compiled_device):
    def step(model, opt, x):
        value, grads = xg.value_and_grad(lambda model: nn.mse_loss(model(x)[0][:, -1], 0.5))(model)
        opt.update(model, grads)
        return value

    def losses(step):
        xg.seed(0)
        model = nn.LSTM(3, 4, 2, dropout=0.2, dtype=xp.float64)
        args = model, optim.Optimizer(model, optim.adam(0.05)), random(2, 4, 3)
        args = xg.to_device(args, compiled_device)
        return np.array([float(step(*args)) for _ in range(8)])

    expected = losses(step)
    assert expected[-1] < expected[0] / 2
    assert_close(losses(xg.jit(step)), expected, 1e-9)


@pytest.mark.parametrize(
    ("kind", "shape", "state", "error", "message"),
    [
        ("GRU", (2, 5, 4), None, ValueError, r"\(batch, time, 3\)"),
        ("RNN", (3,), None, ValueError, r"got \(3,\)"),
        ("GRUCell", (2, 5, 3), None, ValueError, r"\(batch, 3\)"),
        ("GRU", (2, 5, 3), random(1, 1, 4), ValueError, r"state of shape \(1, 2, 4\)"),
        ("LSTM", (2, 5, 3), random(2, 1, 2, 4), TypeError, "pair"),
        ("RNNCell", (3,), (random(4), random(4)), TypeError, "one array"),
    ],
)
def test_bad_input_is_refused(kind, shape, state, error, message, maybe_jit):
    with pytest.raises(error, match=message):
        maybe_jit(getattr(nn, kind)(3, 4))(random(*shape), state)


def test_a_state_on_another_device_is_refused(other_device):
    layer, x = xg.to_device((nn.GRU(3, 4), random(5, 3)), other_device)
    with pytest.raises(xg.DeviceMismatchError, match="a state on cpu"):
        layer(x, random(1, 4))


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        (nn.RNN, {"nonlinearity": "gelu"}),
        (nn.GRU, {"num_layers": 0}),
        (nn.GRU, {"dropout": 2}),
        (nn.LSTM, {"proj_size": 4}),
        (nn.LSTMCell, {"hidden_size": 0}),
    ],
)
def test_bad_settings_are_refused(kind, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        kind(**{"input_size": 3, "hidden_size": 4, **setting})
