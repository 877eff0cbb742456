"""Losses, against their formulas in NumPy."""

import numpy as np
import pytest
from helpers import assert_close, assert_equal, on, random

import xpgrad as xg
from xpgrad import nn, xp

REDUCTIONS = {"mean": np.mean, "sum": np.sum, "none": lambda x: x}


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


@pytest.mark.parametrize(("loss", "formula"), [(nn.mse_loss, np.square), (nn.l1_loss, np.abs)])
def test_regression_losses(device, loss, formula):
    x, y = random(4, 3), random(4, 3, seed=1)
    for name, reduce in REDUCTIONS.items():
        assert_close(loss(*xg.to_device((x, y), device), reduction=name), reduce(formula(x - y)))


def test_regression_gradients_reach_prediction_and_target(device, maybe_jit):
    x, y = on(device, [1.0, 2.0]), on(device, [1.0, 5.0])
    for loss, expected in [(nn.mse_loss, np.array([0, -3])), (nn.l1_loss, np.array([0, -0.5]))]:
        by_x, by_y = maybe_jit(xg.grad(loss, argnums=(0, 1)))(x, y)
        assert_equal(by_x, expected)
        assert_equal(by_y, -expected)


@pytest.mark.parametrize("dtype", [np.float64, np.uint8])
def test_a_target_is_cast_to_the_dtype_of_the_prediction(device, dtype):
    loss = xg.to_numpy(nn.mse_loss(on(device, [0.5], np.float32), on(device, [2], dtype)))
    assert (loss.dtype, loss) == (np.float32, 2.25)


@pytest.mark.parametrize("loss", [nn.mse_loss, nn.l1_loss])
def test_a_column_is_not_broadcast_against_a_vector(loss):
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\)"):
        loss(np.ones((3, 1)), np.ones(3))
    assert loss(np.ones((3, 1)), 0.0) == 1


@pytest.mark.parametrize("loss", [nn.mse_loss, nn.l1_loss, nn.cross_entropy])
def test_a_target_on_the_host_or_an_unknown_reduction_raises(other_device, loss):
    x = on(other_device, [0.5, 0.5])
    with pytest.raises(xg.DeviceMismatchError, match=rf"{loss.__name__} .* target on cpu"):
        loss(x, np.ones(2))
    with pytest.raises(ValueError, match="'average'"):
        loss(x, x, reduction="average")


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weight", [None, np.array([0.5, 1.0, 3.0])], ids=["even", "weighted"])
def test_cross_entropy_of_labels(device, maybe_jit, weight, smoothing):
    logits, labels = random(5, 3), np.array([2, 0, -100, 1, 2])
    weights = np.ones(3) if weight is None else weight
    hot = labels[:, None] == np.arange(3)
    shares = (hot * (1 - smoothing) + smoothing / 3) * weights * (labels >= 0)[:, None]
    each, count = -(shares * log_softmax(logits)).sum(1), (hot * weights).sum()
    slope = np.exp(log_softmax(logits)) * shares.sum(1, keepdims=True) - shares

    @maybe_jit
    def run(*args, **options):
        losses = [nn.cross_entropy(*args, reduction=name, **options) for name in REDUCTIONS]
        return *losses, xg.grad(nn.cross_entropy)(*args, **options)

    results = run(*xg.to_device((logits, labels, weight), device), label_smoothing=smoothing)
    for actual, expected in zip(results, [each.sum() / count, each.sum(), each, slope / count]):
        assert_close(actual, expected)


def test_cross_entropy_of_probabilities(device):
    logits, shares = random(4, 3), np.exp(log_softmax(random(4, 3, seed=1)))
    loss = nn.cross_entropy(*xg.to_device((logits, shares), device))
    assert_close(loss, -(shares * log_softmax(logits)).sum() / 4)


def test_cross_entropy_needs_dim_beyond_two_dimensions(device):
    logits, labels = random(2, 3, 3), np.array([[0, 1, 2], [2, 2, 0]], np.uint8)
    there = xg.to_device((logits, labels), device)
    with pytest.raises(ValueError, match="dim="):
        nn.cross_entropy(*there)
    for dim in [1, -1]:
        picked = np.take_along_axis(log_softmax(np.moveaxis(logits, dim, -1)), labels[..., None], 2)
        assert_close(nn.cross_entropy(*there, dim=dim, reduction="none"), -picked[..., 0])


@pytest.mark.parametrize("target", [0, [1.0, 0.0, 0.0]], ids=["label", "probabilities"])
def test_an_impossible_class_costs_nothing(device, maybe_jit, target):
    logits = on(device, [1e4, 1e4, -np.inf])
    loss, gradient = maybe_jit(xg.value_and_grad(nn.cross_entropy))(logits, on(device, target))
    assert_close(loss, np.log(2))
    assert_close(gradient, [-0.5, 0.5, 0])


def test_with_every_label_ignored_the_loss_is_zero(device, maybe_jit):
    logits, labels = on(device, [[1.0, 2.0], [np.nan, 0.0]]), on(device, [1, 1])
    loss, gradient = maybe_jit(xg.value_and_grad(nn.cross_entropy))(logits, labels, ignore_index=1)
    assert_equal(loss, 0)
    assert_equal(gradient, np.zeros((2, 2)))


def test_cross_entropy_refuses_targets_that_do_not_fit():
    logits = np.zeros((4, 3))
    for target, error in [
        (np.zeros(4), TypeError),
        (np.zeros((4, 3), int), TypeError),
        (np.zeros((4, 1), int), ValueError),
        (np.zeros(3, int), ValueError),
    ]:
        with pytest.raises(error, match=r"integer labels of shape \(4,\)"):
            nn.cross_entropy(logits, target)


def test_label_smoothing_is_checked_even_when_traced(device, maybe_jit):
    loss, args = maybe_jit(nn.cross_entropy), (on(device, [0.0, 0.0]), on(device, 0))
    assert_close(loss(*args, label_smoothing=1.0), np.log(2))
    with pytest.raises(ValueError, match="label_smoothing"):
        loss(*args, label_smoothing=1.5)


def test_softmax_does_not_overflow(device, maybe_jit):
    x = random(2, 3)
    far = on(device, x.T + 1000)
    assert_close(maybe_jit(nn.log_softmax)(far, dim=0), log_softmax(x).T)
    assert_close(xp.sum(maybe_jit(nn.softmax)(far, dim=0), axis=0), [1, 1])
