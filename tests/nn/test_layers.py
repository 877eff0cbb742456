"""Dropout, embeddings, the small layers and the initialisers."""

import numpy as np
import pytest
from helpers import assert_close, assert_equal, on, random
from scipy import stats
from torch_parity import assert_layer_matches, torch, twins

import xpgrad as xg
from xpgrad import nn, optim, xp


@pytest.mark.parametrize(
    ("name", "args", "inputs"),
    [
        ("Embedding", [5, 3], [np.array([[0, 4], [2, 2]])]),
        ("Embedding", [5, 3, -1], [np.array([0, 4, 4], "int32")]),
        ("Embedding", [5, 3, 0], [np.array(3)]),
        ("Linear", [3, 2], [random(2, 4, 3)]),
        ("Bilinear", [3, 4, 2], [random(2, 5, 3), random(2, 5, 4)]),
        ("Bilinear", [3, 4, 2, False], [random(3), random(4)]),
        ("Flatten", [], [random(2, 3, 4)]),
        ("Flatten", [], [random(0, 3, 4)]),
        ("Flatten", [0, -2], [random(2, 3, 4)]),
        ("Unflatten", [1, (2, -1)], [random(2, 6, 4)]),
        ("Unflatten", [-1, (-1, 3)], [random(0, 6)]),
        ("Identity", [7, "unused"], [random(2)]),
    ],
)
def test_layers_match_pytorch(name, args, inputs, device):
    assert_layer_matches(*twins(name, *args), *inputs, device=device)


def test_a_shape_that_does_not_split_or_join_raises():
    with pytest.raises(ValueError, match=r"does not split into \(4, -1\)"):
        nn.Unflatten(1, (4, -1))(random(2, 6))
    with pytest.raises(ValueError, match="comes after"):
        nn.Flatten(1, 0)(random(2, 6))


# Embeddings


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range_raises_and_the_next_call_works(index, device, maybe_jit):
    layer = xg.to_device(nn.Embedding(5, 2), device)
    look_up = maybe_jit(layer)
    with pytest.raises(IndexError, match=rf"index {index} .* size 5"):
        look_up(on(device, [0, index]))
    assert_equal(look_up(on(device, [4, 0])), xg.to_numpy(layer.weight)[[4, 0]])


def test_indices_must_be_integers_on_the_device_of_the_table(other_device):
    layer = xg.to_device(nn.Embedding(5, 2), other_device)
    for wrong in [[1.0], [True]]:
        with pytest.raises(TypeError, match="needs integers"):
            layer(on(other_device, wrong))
    with pytest.raises(xg.DeviceMismatchError, match="'weight'"):
        layer(np.array([1]))
    assert layer([1, 2]).shape == (2, 2)


def test_the_padding_row_starts_at_zero_and_stays_there():
    layer = nn.Embedding(3, 2, padding_idx=1)
    before, opt = layer.weight.value, optim.Optimizer(layer, optim.sgd(1.0))
    opt.update(layer, xg.grad(lambda layer: xp.sum(layer(np.arange(3))))(layer))
    assert_equal(layer.weight.value, [before[0] - 1, [0, 0], before[2] - 1])
    with pytest.raises(IndexError, match="padding_idx 3"):
        nn.Embedding(3, 2, padding_idx=3)


def test_a_pretrained_table_is_copied_and_frozen(device):
    table = random(3, 2)
    layer = nn.Embedding.from_pretrained(on(device, table), padding_idx=0)
    assert_equal(layer(on(device, [0, 2])), table[[0, 2]])
    assert nn.parameters(layer) == {}
    assert list(nn.parameters(nn.Embedding.from_pretrained(table, freeze=False))) == ["weight"]


def test_one_hot_finds_the_number_of_classes_except_under_jit(device):
    assert_equal(nn.one_hot(on(device, [2, 0])), [[0, 0, 1], [1, 0, 0]])
    with pytest.raises(xg.TraceError):
        xg.jit(nn.one_hot)(on(device, [2, 0]))


# Dropout


def test_dropout_keeps_the_mean_and_is_fresh_each_call(device, maybe_jit):
    layer, x = nn.Dropout(0.25), on(device, np.ones(4000, "float32"))
    call = maybe_jit(layer)
    first, second = xg.to_numpy((call(x), call(x)))
    assert set(first) == {0, np.float32(4 / 3)}
    assert abs(first.mean() - 1) < 0.04
    assert abs((first != second).mean() - 2 * 0.25 * 0.75) < 0.04
    xg.seed(0)
    assert_equal(layer(np.ones(4000, "float32")), first)
    layer.eval()
    assert_equal(call(x), x)


@pytest.mark.parametrize("wrap", [lambda f: f, xg.checkpoint], ids=["plain", "checkpoint"])
def test_the_backward_pass_uses_the_mask_of_the_forward_pass(wrap, device, maybe_jit):
    def total(x):
        y = wrap(nn.Dropout())(x)
        return xp.sum(y), y

    step, x = maybe_jit(xg.grad(total, has_aux=True)), on(device, np.ones(64))
    (first, y), (second, z) = xg.to_numpy((step(x), step(x)))
    assert_equal(first, y)
    assert_equal(second, z)
    assert (first != second).any()


def test_each_lane_of_vmap_has_its_own_mask():
    first, second = xg.vmap(nn.Dropout())(np.ones((2, 64)))
    assert (first != second).any()


@pytest.mark.parametrize(
    ("layer", "shape", "whole"),
    [
        (nn.Dropout1d, (40, 5), 1),
        (nn.Dropout1d, (6, 8, 5), 1),
        (nn.Dropout2d, (6, 8, 5), 1),
        (nn.Dropout2d, (6, 8, 2, 3), 2),
        (nn.Dropout3d, (40, 2, 2, 3), 3),
        (nn.Dropout3d, (6, 8, 2, 2, 3), 3),
    ],
)
def test_channels_are_dropped_whole(layer, shape, whole):
    y = layer()(np.ones(shape)).reshape(*shape[:-whole], -1)
    assert_equal(y.min(-1), y.max(-1))
    for axis in range(y.ndim - 1):
        assert np.ptp(y, axis=axis).any()
    with pytest.raises(ValueError, match="axes"):
        layer()(np.ones(3))


def test_the_probability_may_be_traced(device, maybe_jit):
    x, drop = on(device, [1.0, np.inf]), maybe_jit(nn.dropout)
    assert_equal(drop(x, 0.0), x)
    assert_equal(drop(x, 1.0), [0, 0])
    with pytest.raises(ValueError, match="between 0 and 1"):
        drop(x, 1.5)
    after = nn.dropout(np.ones(64))
    xg.seed(0)
    xg.random.next_key(), xg.random.next_key()
    assert_equal(nn.dropout(np.ones(64)), after)


# Initialisers


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("uniform", [-1, 3]),
        ("normal", [1, 0.5]),
        ("trunc_normal", [0.5, 2.0, -1, 3]),
        ("xavier_uniform", [2.0]),
        ("xavier_normal", []),
        ("kaiming_uniform", [5**0.5]),
        ("kaiming_normal", [0, "fan_out", "tanh"]),
        ("orthogonal", [3.0]),
    ],
)
def test_initialisers_draw_from_pytorchs_distributions(name, args):
    torch.manual_seed(0)
    ours = getattr(nn.init, name)((80, 20, 3, 3), *args)
    theirs = getattr(torch.nn.init, f"{name}_")(torch.empty(ours.shape), *args).numpy()
    assert (ours.shape, ours.dtype) == ((80, 20, 3, 3), np.float32)
    assert abs(ours.std() / theirs.std() - 1) < 0.03
    assert stats.ks_2samp(ours.ravel(), theirs.ravel()).pvalue > 1e-3


@pytest.mark.parametrize(("name", "args"), [("Embedding", [90, 70]), ("Bilinear", [9, 20, 30])])
def test_layers_start_as_pytorchs_do(name, args):
    torch.manual_seed(0)
    ours, theirs = getattr(nn, name)(*args).weight.value, getattr(torch.nn, name)(*args).weight
    assert stats.ks_2samp(ours.ravel(), theirs.detach().numpy().ravel()).pvalue > 1e-3


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (4, 2, 2), (0, 3)])
def test_orthogonal(shape):
    w = nn.init.orthogonal(shape, dtype=xp.float64).reshape(shape[0], np.prod(shape[1:]))
    assert_close(w @ w.T if len(w) < w.shape[1] else w.T @ w, np.eye(min(w.shape)))


def test_a_truncated_normal_reaches_far_into_either_tail():
    for a, b in [(10, 11), (-11, -10)]:
        drawn = nn.init.trunc_normal(2000, a=a, b=b)
        assert stats.kstest(drawn, stats.truncnorm(a, b).cdf).pvalue > 1e-3


def test_constants_gains_and_bad_shapes():
    assert_equal(nn.init.constant(2, 0.5), [0.5, 0.5])
    assert_equal(nn.init.eye((2, 3)), np.eye(2, 3))
    for args in [["conv2d"], ["tanh"], ["relu"], ["selu"], ["leaky_relu"], ["leaky_relu", 0.2]]:
        assert nn.init.calculate_gain(*args) == torch.nn.init.calculate_gain(*args)
    with pytest.raises(ValueError, match="two axes"):
        nn.init.xavier_normal(3)
    with pytest.raises(ValueError, match="fan_in"):
        nn.init.kaiming_normal((2, 2), mode="in")


def test_check_accepts_a_model_of_these_layers():
    layers = [nn.Embedding(9, 4, 0), nn.LayerNorm(4), nn.GELU(), nn.Flatten(), nn.BatchNorm1d(8)]
    model = nn.Sequential(*layers, nn.Dropout(0.2), nn.Softmax(), nn.RMSNorm(8))
    x, labels = np.arange(8).reshape(4, 2), np.array([0, 7, 3, 3])
    xg.check(lambda model: nn.cross_entropy(model(x), labels), model, order=2).raise_if_failed()


def test_a_large_initial_value_goes_on_as_a_small_one_begins():
    for draw in (nn.init.uniform, nn.init.normal):
        xg.seed(0)
        small = draw(1000)
        xg.seed(0)
        large = draw((1024, 1024))
        np.testing.assert_allclose(large[0, :1000], small, rtol=0, atol=2e-6)
