"""The optimiser, and its rules against their algorithms written out in NumPy."""

import copy
import pickle

import numpy as np
import pytest
from helpers import assert_close, assert_equal, assert_state, is_native, on, random, state

import xpgrad as xg
from xpgrad import nn, optim, xp


def sgd(p, grads, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False, maximize=False):
    velocity = None
    for g in grads:
        g = (-g if maximize else g) + weight_decay * p
        if momentum:
            velocity = g if velocity is None else momentum * velocity + (1 - dampening) * g
            g = g + momentum * velocity if nesterov else velocity
        p = p - lr * g
    return p


def adam(p, grads, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False, maximize=False):
    m = v = peak = 0
    for t, g in enumerate(grads, 1):
        g = (-g if maximize else g) + weight_decay * p
        m = betas[0] * m + (1 - betas[0]) * g
        v = betas[1] * v + (1 - betas[1]) * g**2
        peak = np.maximum(peak, v) if amsgrad else v
        p = p - lr * m / (1 - betas[0] ** t) / (np.sqrt(peak / (1 - betas[1] ** t)) + eps)
    return p


def update(opt, tree, grads):
    return opt.update(tree, grads)


@pytest.mark.parametrize(
    ("reference", "options"),
    [
        (sgd, {}),
        (sgd, {"momentum": 0.9}),
        (sgd, {"momentum": 0.9, "dampening": 0.3}),
        (sgd, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (sgd, {"weight_decay": 0.1, "maximize": True}),
        (adam, {}),
        (adam, {"betas": (0.0, 0.5), "eps": 0.1}),
        (adam, {"betas": (0.8, 0.5), "amsgrad": True}),
        (adam, {"weight_decay": 0.1, "maximize": True}),
    ],
    ids=lambda x: getattr(x, "__name__", None) or ",".join(x) or "defaults",
)
def test_rules_give_their_algorithms_results(device, maybe_jit, reference, options):
    start, grads = random(2, 3), random(6, 2, 3, seed=1)
    params = xg.to_device([nn.Param(start), nn.Param(start)], device)
    opt, step = (
        optim.Optimizer(params, getattr(optim, reference.__name__)(0.1, **options)),
        maybe_jit(update),
    )
    for number, g in enumerate(grads):
        step(opt, params, [on(device, g), on(device, g) if number % 2 else None])
    assert_close(params[0], reference(start, grads, 0.1, **options))
    # For the other one, the steps without a gradient never happened.
    assert_close(params[1], reference(start, grads[1::2], 0.1, **options))


def test_a_rule_is_pure(device):
    rule, params = optim.adam(0.1), {"w": on(device, [1.0, 2.0])}
    first = rule.init(params)
    before = state((first, params))
    updates, second = rule.update({"w": on(device, [3.0, -4.0])}, first, params)
    assert is_native(updates["w"], device)
    assert_close(updates["w"], [-0.1, 0.1], 1e-8)
    assert_state((first, params), before)
    assert xg.tree.flatten(first)[1] == xg.tree.flatten(second)[1]


def test_a_step_of_a_rule_is_differentiable_by_its_rate(device, maybe_jit):
    def after_a_step(lr, w):
        rule = optim.sgd(lr)
        return (w + rule.update(2 * w, rule.init(w), w)[0]) ** 2

    assert_close(maybe_jit(xg.grad(after_a_step))(0.1, on(device, 3.0)), -4 * 9 * 0.8)


def test_a_rule_can_be_ones_own(device, maybe_jit):
    class GrowingSign:
        def init(self, params):
            return 0

        def update(self, grads, state, params):
            return xg.tree.map(lambda g: -(state + 1) * xp.sign(g), grads), state + 1

    w = nn.Param(on(device, [0.0, 0.0], np.float32))
    opt, step = optim.Optimizer(w, GrowingSign()), maybe_jit(update)
    for _ in range(2):
        step(opt, w, on(device, [5.0, -5.0], np.float32))
    assert_equal(w, [-3, 3])


def test_cells_are_written_and_plain_arrays_returned(device, maybe_jit):
    tree = {"cell": nn.Param(on(device, 1.0)), "plain": on(device, 1.0), "count": on(device, 7)}
    grads = xg.grad(lambda t: t["cell"] + 2 * t["plain"])(tree)
    new = maybe_jit(update)(optim.Optimizer(tree, optim.sgd(0.25)), tree, grads)
    assert new["cell"] is tree["cell"]
    assert is_native(new["plain"], device)
    assert [float(x) for x in (*new.values(), tree["plain"])] == [0.75, 0.5, 7, 1]


def test_update_returns_the_model_itself(maybe_jit):
    model = nn.Linear(1, 1)
    assert maybe_jit(update)(optim.Optimizer(model, optim.sgd()), model, model) is model


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (optim.sgd(0.1), 0.5),
        (optim.sgd(0.1, weight_decay=1.0), 0.4),
        (optim.adam(0.1, eps=0.0), 0.9),
    ],
)
def test_a_tie_is_updated_once(device, maybe_jit, rule, expected):
    tree = xg.to_device([nn.Param(1.0)] * 2, device)
    grads = xg.grad(lambda t: 2 * t[0] + 3 * t[1])(tree)
    maybe_jit(update)(optim.Optimizer(tree, rule), tree, grads)
    assert_close(tree[1], expected)


def test_a_shared_layer_trains_with_the_gradient_of_either_model():
    shared = nn.Linear(1, 1)
    models = nn.Sequential(shared), nn.Sequential(shared)
    opt, before = optim.Optimizer(models, optim.sgd(1.0)), shared.bias.value
    grads = [xg.grad(lambda m: m(np.ones(1))[0])(model) for model in models]
    opt.update(models, (None, grads[1]))
    assert_equal(shared.bias, before - 1)
    with pytest.raises(ValueError, match="tied"):
        opt.update(models, grads)


def test_a_parameter_can_be_frozen_and_unfrozen_midway(device, maybe_jit):
    w, g = nn.freeze(nn.Param(on(device, 1.0))), on(device, 2.0)
    opt, step = optim.Optimizer(w, optim.adam(0.1, weight_decay=0.5)), maybe_jit(update)
    step(opt, w, g)
    assert float(w) == 1
    step(opt, nn.unfreeze(w), g)
    assert_close(w, adam(1.0, [2.0], 0.1, weight_decay=0.5))


def test_built_over_the_trained_parameters_it_still_updates_the_whole(device, maybe_jit):
    tree = xg.to_device({"base": nn.freeze(nn.Param(1.0)), "head": [nn.Param(1.0)]}, device)
    grads = {"base": on(device, 2.0), "head": [on(device, 2.0)]}
    opt, step = optim.Optimizer(nn.parameters(tree), optim.adam(0.1)), maybe_jit(update)
    step(opt, tree, grads)
    assert float(tree["base"]) == 1 and not any("base" in name for name in state(opt))
    assert_close(tree["head"][0], adam(1.0, [2.0], 0.1))
    with pytest.raises(ValueError, match="'base': absent then"):
        step(opt, nn.unfreeze(tree), grads)


def test_an_update_that_raises_changes_nothing(other_device, maybe_jit):
    tree = xg.to_device({"a": nn.Param(np.ones(2)), "b": nn.Param(np.ones(2))}, other_device)
    opt, good = optim.Optimizer(tree, optim.adam()), on(other_device, [1.0, 1.0])
    before = state((tree, opt))
    for grads, error in [
        ({"a": good}, ValueError),
        ({"a": good, "b": good, "c": good}, ValueError),
        ({"a": good, "b": good[:1]}, ValueError),
        ({"a": good, "b": xg.astype(good, xp.float32)}, TypeError),
        ({"a": good, "b": np.ones(2)}, xg.DeviceMismatchError),
    ]:
        with pytest.raises(error, match=r"'[bc]'"):
            maybe_jit(update)(opt, tree, grads)
    assert_state((tree, opt), before)


def test_state_is_matched_by_path():
    a, b = nn.Param(1.0), nn.Param(1.0)
    opt = optim.Optimizer({"a": a, "b": b}, optim.sgd(1.0, momentum=0.5))
    opt.update({"a": a, "b": b}, {"a": 1.0, "b": 0.0})
    opt.update({"b": b, "a": a}, {"a": 0.0, "b": 0.0})
    assert (float(a), float(b)) == (-0.5, 1)
    for other in [{"a": a}, {"a": a, "b": a}, {"a": a, "b": nn.Param(np.ones(2))}]:
        with pytest.raises(ValueError, match="'b'"):
            opt.update(other, other)


def test_an_optimiser_left_behind_says_so(other_device):
    model = nn.Linear(1, 1)
    opt, moved = optim.Optimizer(model, optim.sgd()), xg.to_device(model, other_device)
    with pytest.raises(xg.DeviceMismatchError, match="optimiser is on cpu"):
        opt.update(moved, moved)


@pytest.mark.parametrize(("built", "cast"), [("float32", "float64"), ("float64", "float32")])
def test_an_optimiser_is_cast_together_with_its_model(built, cast):
    w = nn.Param(np.ones((), built))
    opt = optim.Optimizer(w, optim.adam(lambda step: 0.5 / (step + 1)))
    new, new_opt = xg.astype((w, opt), cast)
    new_opt.update(new, 1.0)
    assert_close(new, 0.5, 1e-6)
    assert new_opt.lr == 0.25


def test_state_is_never_narrowed_silently():
    w = nn.Param(np.ones((), np.float32))
    opt = optim.Optimizer(w, optim.adam())
    with pytest.raises(TypeError, match=r"xg\.astype\(\(model, opt\)"):
        opt.update(xg.astype(w, xp.float64), 1.0)


def test_a_tie_lost_by_moving_separately_is_warned_of(other_device):
    shared = nn.Linear(1, 1)
    models = nn.Sequential(shared), nn.Sequential(nn.ReLU(), shared)
    with pytest.warns(UserWarning, match=r"'0\.0\.weight' and '1\.1\.weight'") as caught:
        optim.Optimizer([xg.to_device(model, other_device) for model in models], optim.sgd())
    assert caught[0].filename == __file__
    optim.Optimizer(xg.to_device(models, other_device), optim.sgd())


def test_a_schedule_runs_until_a_rate_is_assigned(device, maybe_jit):
    w = nn.Param(on(device, 0.0))
    opt, step = optim.Optimizer(w, optim.sgd(lambda step: 0.5**step)), maybe_jit(update)
    for expected in [1, 0.5, 0.25]:
        assert_close(opt.lr, expected)
        step(opt, w, -1.0)
    opt.lr = 8
    opt.lr *= 2
    step(opt, w, -1.0)
    assert type(opt.lr) is float
    assert opt.lr == 16
    assert_close(w, 17.75)


def test_a_rate_is_checked_even_when_traced(device, maybe_jit):
    opt = optim.Optimizer(on(device, 0.0), optim.sgd())
    assign = maybe_jit(lambda opt, lr: setattr(opt, "lr", lr))
    assign(opt, 0.5)
    with pytest.raises(ValueError, match="lr must be"):
        assign(opt, -1.0)
    assert opt.lr == 0.5


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_optimiser_carries_on_alike(device, copier):
    w = nn.Param(on(device, 1.0))
    opt = optim.Optimizer(w, optim.adam(0.1))
    opt.update(w, 1.0)
    for each, its_opt in [copier((w, opt)), (w, opt)]:
        its_opt.update(each, -3.0)
        assert_close(each, adam(1.0, [1.0, -3.0], 0.1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.sgd(-1),
        lambda: optim.sgd(np.nan),
        lambda: optim.sgd(momentum=-0.1),
        lambda: optim.sgd(nesterov=True),
        lambda: optim.adam(betas=(0.9, 1.0)),
        lambda: optim.adam(eps=-1),
        lambda: optim.Optimizer(nn.ReLU(), optim.sgd()),
    ],
)
def test_settings_that_make_no_sense_raise(make):
    with pytest.raises(ValueError, match=r"test_optim\.py"):
        make()


def test_a_rule_that_was_not_called_raises():
    with pytest.raises(TypeError, match="Call the rule"):
        optim.Optimizer(nn.Linear(1, 1), optim.adam)
