"""Slips that would train nothing, or next to nothing, raise."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_state, state
from jitting import listed, on

import xpgrad as xg
from xpgrad import nn, optim, xp

SWAPPED = r"gradients first.*test_optim_misuse\.py"


class Weight(nn.Module):
    def __init__(self):
        self.w = nn.Param(np.array([1.0, 2.0], np.float32))


def loss(model):
    return xp.sum(model.w * model.w)


def setup(device, rule=None):
    """They are moved after the optimiser is built, so it has never seen these cells."""
    model = Weight()
    return xg.to_device((model, optim.Optimizer(model, rule or optim.sgd(0.25))), device)


GRADIENTS = {
    "plain": xg.grad(loss),
    "jitted": lambda model: xg.jit(xg.grad(loss))(model),
    "vjp": lambda model: xg.vjp(loss, model)[1](1.0)[0],
    "clipped": lambda model: xg.tree.map(lambda g: xp.clip(g, -9, 9), xg.grad(loss)(model)),
    "decayed": lambda model: xg.tree.map(lambda p, g: g + 0 * p, model, xg.grad(loss)(model)),
    "mean": lambda model: xg.distributed.all_mean(xg.grad(loss)(model)),
    "copied": lambda model: copy.deepcopy(xg.grad(loss)(model)),
}


@pytest.mark.parametrize("gradient", GRADIENTS.values(), ids=GRADIENTS)
def test_swapped_arguments_raise(device, maybe_jit, gradient):
    model, opt = setup(device)
    with pytest.raises(TypeError, match=SWAPPED):
        maybe_jit(lambda model: opt.update(gradient(model), model))(model)
    maybe_jit(lambda model: opt.update(model, gradient(model)))(model)
    assert listed(model.w.value) == [0.5, 1]


def test_swapped_arguments_raise_with_warm_caches(device, maybe_jit):
    gradient, update = xg.jit(xg.grad(loss)), maybe_jit(lambda opt, a, b: opt.update(a, b))
    model, opt = setup(device)
    update(opt, model, gradient(model))
    model, opt = setup(device)
    with pytest.raises(TypeError, match=SWAPPED):
        update(opt, gradient(model), model)


def test_swapped_arguments_raise_with_frozen_parameters():
    model = nn.Sequential(nn.freeze(Weight()), Weight())
    opt = optim.Optimizer(model, optim.sgd())
    with pytest.raises(TypeError, match=SWAPPED):
        opt.update(xg.grad(lambda model: loss(model[1]))(model), model)


def test_swapped_plain_arrays_raise(device, maybe_jit):
    params = {"w": on(device, [1.0, 2.0])}
    opt, gradient = optim.Optimizer(params, optim.sgd(0.25)), xg.grad(lambda p: p["w"] @ p["w"])
    with pytest.raises(TypeError, match=SWAPPED):
        maybe_jit(lambda p: opt.update(gradient(p), p))(params)
    for _ in range(2):
        grads = xg.jit(gradient)(params)
        with pytest.raises(TypeError, match=SWAPPED):
            opt.update(grads, params)
        params = opt.update(params, grads)
    assert listed(params["w"]) == [0.25, 0.5]


@pytest.mark.parametrize(
    "copied",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: xg.to_device(model, xg.device_of(model)),
        lambda model: xg.tree.map(lambda p: p, model),
        lambda model: xg.tree.map(lambda g, p: p - 0 * g, xg.grad(loss)(model), model),
    ],
)
def test_a_copy_of_the_model_is_updated(device, maybe_jit, copied):
    model, opt = setup(device)
    twin, ema = copied(model), optim.EMA(model, 0.0)
    maybe_jit(opt.update)(twin, xg.grad(loss)(model))
    maybe_jit(opt.update)(twin, xg.tree.map(xp.ones_like, model))
    ema.update(twin)
    assert listed(twin.w.value) == listed(ema.model.w.value) == [0.25, 0.75]


def test_a_gradient_has_the_structure_of_its_model():
    model = Weight()
    assert xg.tree.flatten(xg.grad(loss)(model))[1] == xg.tree.flatten(model)[1]


def test_a_rule_and_an_average_tell_gradients_from_weights(device, maybe_jit):
    (model, _), rule = setup(device), optim.sgd()
    grads = xg.grad(loss)(model)
    with pytest.raises(TypeError, match="parameters first"):
        maybe_jit(rule.update)(model, rule.init(model), grads)
    with pytest.raises(TypeError, match="was given a gradient"):
        maybe_jit(optim.EMA(model).update)(grads)
    ema = optim.EMA(xg.tree.map(xp.zeros_like, grads), 0.5)
    maybe_jit(ema.update)(grads)
    assert listed(ema.model.w.value) == [1, 2]


def scaled(model, opt):
    return xg.grad(lambda model: opt.scale(loss(model)))(model)


def with_scaler(device):
    return setup(device, optim.grad_scaler(optim.sgd(0.25)))


def test_a_scaler_needs_a_scaled_loss_in_each_step(device, maybe_jit):
    model, opt = with_scaler(device)
    forgetful = maybe_jit(lambda: opt.update(model, xg.grad(loss)(model)))
    for weights in ([1, 2], [0.5, 1]):
        with pytest.raises(ValueError, match=r"opt\.scale.*test_optim_misuse\.py"):
            forgetful()
        assert listed(model.w.value) == weights
        maybe_jit(lambda: opt.update(model, scaled(model, opt)))()


def test_a_scaler_of_plain_arrays_needs_a_scaled_loss(device, maybe_jit):
    w = on(device, [1.0, 2.0])
    opt = optim.Optimizer(w, optim.grad_scaler(optim.sgd(0.25)))
    update = maybe_jit(opt.update)
    with pytest.raises(ValueError, match=r"opt\.scale"):
        update(w, xg.grad(lambda w: w @ w)(w))
    assert listed(update(w, xg.jit(xg.grad(lambda w: opt.scale(w @ w)))(w))) == [0.5, 1]


@pytest.mark.parametrize(
    "gradient",
    [
        scaled,
        lambda model, opt: xg.tree.map(opt.scale, xg.grad(loss)(model)),
        lambda model, opt: xg.grad(xg.checkpoint(lambda model: opt.scale(loss(model))))(model),
    ],
)
def test_gradient_and_update_may_be_compiled_apart(device, gradient):
    gradient, update = xg.jit(gradient), xg.jit(optim.Optimizer.update)
    for _ in range(2):
        model, opt = with_scaler(device)
        for _ in range(2):
            update(opt, model, gradient(model, opt))
        assert listed(model.w.value) == [0.25, 0.5]


def test_to_scale_the_loss_after_its_gradient_is_too_late(device, maybe_jit):
    def late(model, opt):
        value, grads = xg.value_and_grad(lambda model: loss(model) + 0.5)(model)
        opt.scale(value)
        opt.update(model, grads)

    def by_cotangent(model, opt):
        value, pullback = xg.vjp(loss, model)
        opt.update(model, *pullback(opt.scale(xp.ones_like(value))))

    (model, opt), (expected, other) = with_scaler(device), with_scaler(device)
    with pytest.raises(ValueError, match=r"opt\.scale"):
        maybe_jit(late)(model, opt)
    maybe_jit(by_cotangent)(model, opt)
    other.update(expected, scaled(expected, other))
    assert_state(model, state(expected))


@pytest.mark.parametrize("is_worker", [False, True])
def test_threads_may_scale_losses_side_by_side(device, is_worker):
    def interleaved(model):
        value = opt.scale(loss(model))
        has_scaled.set()
        gradient.result()
        return value

    (model, opt), (expected, other) = with_scaler(device), with_scaler(device)
    has_scaled = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        if is_worker:
            grads = xg.grad(lambda m: pool.submit(opt.scale, loss(m)).result())(model)
        else:
            gradient = pool.submit(lambda: has_scaled.wait(60) and scaled(model, opt))
            grads = xg.grad(interleaved)(model)
    opt.update(model, grads)
    other.update(expected, scaled(expected, other))
    assert_state(model, state(expected))


def test_check_passes_a_scaled_loss():
    model, opt = with_scaler("cpu")
    assert xg.check(lambda model: opt.scale(loss(model)), model, devices=["cpu"])


def test_a_scaled_gradient_serves_twice(device, maybe_jit):
    model, opt = with_scaler(device)
    grads = scaled(model, opt)
    for _ in range(2):
        maybe_jit(opt.update)(model, grads)
    assert listed(model.w.value) == [0, 0]


def test_a_scaled_step_has_no_check(compiled_device):
    step = xg.jit(lambda model, opt: opt.update(model, scaled(model, opt)))
    assert "0 checks" in step.explain(*with_scaler(compiled_device))


def test_no_rule_gets_gradients_that_are_still_scaled():
    scaler = optim.accumulate(optim.grad_scaler(optim.sgd()), 2)
    with pytest.raises(ValueError, match="round the whole rule"):
        optim.chain(optim.clip_by_global_norm(1.0), scaler)
    with pytest.raises(ValueError, match="round the whole rule"):
        optim.partition(lambda path, array: path, {"w": scaler, "b": optim.sgd()})
