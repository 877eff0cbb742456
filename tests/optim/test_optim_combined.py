"""Rules in combination, and with the rest of xpgrad: casting, copying, `vmap` and `scan`."""

import copy
import math
import pickle

import numpy as np
import pytest
from helpers import assert_close, assert_equal, assert_state, on, random, state

import xpgrad as xg
from xpgrad import nn, optim, xp

ELEMENTWISE = ["sgd", "adam", "adamw", "rmsprop", "adagrad", "adadelta", "lion"]


def update(opt, tree, grads):
    return opt.update(tree, grads)


def everything():
    schedule = optim.warmup_lr(optim.cosine_annealing_lr(0.1, 9), 2, 0.5)
    rules = {True: optim.muon(schedule, ns_steps=1), False: optim.adamw(0.1)}
    both = optim.partition(lambda path, x: x.ndim == 2, rules)
    clipped = optim.chain(optim.clip_by_global_norm(1.0), both)
    return optim.grad_scaler(optim.accumulate(clipped, 2), 4.0, growth_interval=2)


def weights(device="cpu", dtype=np.float64):
    tree = {"w": nn.Param(random(2, 3, dtype=dtype)), "b": nn.Param(random(3, dtype=dtype))}
    return xg.to_device(tree, device)


def test_the_paths_of_state_never_change():
    def paths(rule):
        return " ".join(state(optim.Optimizer({"w": np.ones((1, 1))}, rule).state))

    rate = "lr.value lr.step lr.scheduled"
    for rule, slots in [
        (optim.sgd(momentum=0.9), "step velocity"),
        (optim.adamw(amsgrad=True), "step mean square peak"),
        (optim.rmsprop(momentum=0.9, centered=True), "square mean velocity"),
        (optim.adagrad(), "step square"),
        (optim.adadelta(), "square delta_square"),
        (optim.lion(), "mean"),
        (optim.muon(), "mean"),
    ]:
        assert paths(rule) == " ".join([rate, *(f"slots.w.{slot}" for slot in slots.split())])
    clip = optim.clip_by_value(1.0)
    assert paths(optim.accumulate(clip, 2)) == "count sums.w"
    assert paths(optim.grad_scaler(clip)) == "scale.value scale.streak skipped"
    nested = optim.partition(lambda *_: "all", {"all": optim.chain(clip, optim.sgd())})
    assert paths(optim.apply_if_finite(nested)) == "skipped " + rate.replace("lr", "inner.all.1.lr")
    assert list(state(optim.EMA({"w": np.ones(1)}))) == ["average.w"]


def reloaded(pair):
    fresh = xg.tree.map(lambda x: x * 0, pair[0])
    fresh = fresh, optim.Optimizer(fresh, everything())
    xg.load_state_dict(fresh, state(pair))
    fresh[1].scale(1.0)
    return fresh


def test_copies_carry_on_alike_eagerly_and_compiled(device):
    tree = weights(device)
    opt = optim.Optimizer(tree, everything())
    opt.scale(1.0)
    for _ in range(3):
        opt.update(tree, tree)
    copiers = [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), reloaded]
    copies, before, step = [f((tree, opt)) for f in copiers], state(tree), xg.jit(update)
    for _ in range(3):
        opt.update(tree, tree)
    assert all((before[name] != now).all() for name, now in state(tree).items())
    for other, its_opt in copies:
        for _ in range(3):
            step(its_opt, other, other)
        assert_state((other, its_opt), state((tree, opt)), 1e-12)


def test_gradients_of_none_and_frozen_parameters_are_left_alone(device):
    tree = weights(device)
    opt = optim.Optimizer(tree, everything())
    opt.scale(1.0)
    for _ in range(3):
        opt.update(tree, tree)
    before = {name: x for name, x in state((tree, opt)).items() if "b" in name.split(".")}
    opt.update(tree, {"w": tree["w"], "b": None})
    opt.update(tree, None)
    nn.freeze(tree["b"])
    opt.update(tree, tree)
    assert len(before) == 5
    assert_state({name: state((tree, opt))[name] for name in before}, before)


def test_an_optimiser_over_the_trained_parameters_alone_keeps_no_other_state():
    model = nn.Linear(2, 1)
    nn.freeze(model.weight)
    opt, before = optim.Optimizer(nn.parameters(model), optim.adam(0.5)), model.bias.value
    grads = xg.grad(lambda model: model(np.ones(2)).sum())(model)
    opt.update(nn.parameters(model), nn.parameters(grads))
    assert list(opt.state["slots"]) == ["bias"]
    assert_close(model.bias, before - 0.5, 1e-6)


def test_accumulating_equals_one_large_batch(device, maybe_jit):
    schedule, grads = optim.exponential_lr(0.1, 0.5), random(2, 3, 4)
    small, large = nn.Param(on(device, np.ones(4))), nn.Param(np.ones(4))
    opt = optim.Optimizer(small, optim.accumulate(optim.adamw(schedule, eps=1), 3))
    reference, step = optim.Optimizer(large, optim.adamw(schedule, eps=1)), maybe_jit(update)
    for batch in grads:
        for grad in batch:
            assert_close(small, large)
            step(opt, small, on(device, grad))
        reference.update(large, batch.mean(0))
        assert opt.lr == pytest.approx(reference.lr, abs=1e-15)
    assert_close(small, large)


def test_a_non_finite_step_changes_nothing_but_the_count(device, maybe_jit):
    tree = weights(device)
    opt = optim.Optimizer(tree, optim.apply_if_finite(optim.adamw(optim.linear_lr(0.1))))
    before = state((tree, opt))
    maybe_jit(update)(opt, tree, {"w": tree["w"], "b": on(device, [0, np.nan, 0])})
    assert_state((tree, opt), before | {"1.state.skipped": np.array(1)})


def test_a_finite_gradient_whose_square_overflows_is_skipped_too(device, maybe_jit):
    w = nn.Param(on(device, [1, 2], np.float32))
    opt = optim.Optimizer(w, optim.apply_if_finite(optim.adam()))
    before = state((w, opt))
    maybe_jit(update)(opt, w, on(device, [1e30, 1], np.float32))
    assert_state((w, opt), before | {"1.state.skipped": np.array(1)})


def test_loss_scaling_saves_gradients_too_small_for_float16(compiled_device, maybe_jit):
    def trained(rule):
        w = nn.Param(on(compiled_device, 1, np.float16))
        opt = optim.Optimizer(w, rule)
        step = maybe_jit(
            lambda: opt.update(w, xg.grad(lambda w: opt.scale(w * 2**-14 * 2**-14))(w))
        )
        for _ in range(2):
            step()
        return float(w)

    assert trained(optim.sgd(2.0**26)) == 1
    assert trained(optim.grad_scaler(optim.sgd(2.0**26))) == 0.5
    # At this scale the first gradient is too large for float16, so that step is skipped.
    assert trained(optim.grad_scaler(optim.sgd(2.0**26), init_scale=2.0**44)) == 0.75


@pytest.mark.parametrize(("start", "grad"), [(2.0**125, 1.0), (2.0**-125, np.nan)])
def test_a_loss_scale_stays_finite_and_above_zero(device, start, grad):
    w = on(device, 1.0)
    opt = optim.Optimizer(w, optim.grad_scaler(optim.sgd(), start, 1e9, 1e-9, 1))
    opt.update(w, opt.scale(grad))
    assert abs(math.log2(float(opt.scale(1.0)))) == 126


@pytest.mark.parametrize("name", ELEMENTWISE)
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_precision_is_rounded_once_a_step(compiled_device, name, half):
    w, g = xg.astype((on(compiled_device, [1.0, -2.0]), on(compiled_device, [1e-4, 300])), half)
    rule, (wide, wide_g) = getattr(optim, name)(0.1, weight_decay=0.1), xg.astype((w, g), "float32")
    opt, reference = optim.Optimizer(w, rule), optim.Optimizer(wide, rule)
    assert_state(opt.update(w, g), state(xg.astype(reference.update(wide, wide_g), half)))
    assert_state(opt, state(reference))


def test_casting_keeps_moments_rates_and_averages_wide(compiled_device):
    tree = weights(compiled_device, np.float32)
    opt, ema = optim.Optimizer(tree, everything()), optim.EMA(tree)
    opt.scale(1.0)
    for _ in range(3):
        opt.update(tree, tree)
    half, half_opt, half_ema = xg.astype((tree, opt, ema), xp.float16)
    assert half["w"].dtype == xg.astype(ema.model, xp.float16)["w"].dtype == xp.float16
    assert_state((half_opt, half_ema), state((opt, ema)))
    half_opt.update(half, half)
    opt.update(tree, tree)
    assert_close(half["w"], tree["w"], 1e-2)
    assert xg.astype(opt, xp.float64).state["inner"]["sums"]["w"].dtype == xp.float64


def test_an_ensemble_has_an_optimiser_in_each_lane(device, maybe_jit):
    def start(w):
        return optim.Optimizer(w, optim.apply_if_finite(optim.sgd(0.5, 0.5)))

    w = nn.Param(on(device, [1.0, 2.0]))
    opt, step = xg.vmap(start)(w), maybe_jit(xg.vmap(update))
    step(opt, w, on(device, [2, np.inf]))
    assert_equal(opt.lr, [0.5, 0.5])
    opt.lr = 1
    step(opt, w, on(device, [2.0, 2.0]))
    assert_equal(w, [-3, 0])


def test_settings_can_be_mapped_and_differentiated(device, maybe_jit):
    def two_steps(lr, momentum, decay):
        rule, w = optim.sgd(optim.exponential_lr(lr, 0.5), momentum, 0, decay), xp.ones(())
        rule_state = rule.init(w)
        for _ in range(2):
            step, rule_state = rule.update(1.0, rule_state, w)
            w = w + step
        return w

    slopes = maybe_jit(xg.vmap(xg.grad(two_steps, (0, 1, 2)), (0, None, None)))
    zero = on(device, 0.0)
    by_lr, by_momentum, by_decay = slopes(on(device, [1.0, 2.0]), zero, zero)
    assert_close(by_lr, [-1.5, -1.5])
    assert_close(by_momentum, [-0.5, -1])
    assert_close(by_decay, [-1, -1])
    with pytest.raises(ValueError, match="lr must be"):
        slopes(on(device, [1.0, -2.0]), zero, zero)


def test_scan_carries_an_optimiser(device, maybe_jit):
    w = nn.Param(on(device, 0.0))
    opt = optim.Optimizer(w, optim.accumulate(optim.sgd(optim.exponential_lr(1, 0.5)), 2))

    def body(carry, grad):
        opt.update(w, grad)
        return carry, opt.lr

    _, rates = maybe_jit(lambda grads: xg.scan(body, None, grads))(on(device, [1.0, 3, 5, 7]))
    assert_close(rates, [1, 0.5, 0.5, 0.25])
    assert_close(w, -5)


def in_python(step):
    return math.exp(-step) if step < 2 else [3.0, 4.0, 5.0][step - 2]


@pytest.mark.parametrize("schedule", [in_python, optim.sequential_lr([in_python, 9.0], [5])])
def test_a_schedule_may_be_plain_python_and_never_retraces(device, maybe_jit, schedule):
    w, traces = nn.Param(on(device, 0.0)), []
    opt = optim.Optimizer(w, optim.sgd(schedule))
    step = maybe_jit(lambda: (traces.append(None), opt.update(w, -1.0)))
    for _ in range(4):
        step()
    assert_close(w, 1 + math.exp(-1) + 3 + 4)
    assert len(traces) == (2 if maybe_jit is xg.jit else 4)


def test_a_schedule_may_need_a_python_int(device, maybe_jit):
    w = nn.Param(on(device, 0.0))
    rule = optim.sgd(lambda step: {0: 7}.get(step, np.interp(step, [0, 4], [0, 1])))
    opt, step = optim.Optimizer(w, rule), maybe_jit(update)
    for _ in range(3):
        step(opt, w, -1.0)
    assert_close(w, 7.75)


def test_a_plain_python_schedule_drops_no_derivative():
    def rate(lr):
        return optim.sgd(lambda step: math.sqrt(lr)).init(1.0)["lr"].value

    with pytest.raises(xg.TraceError):
        xg.grad(rate)(4.0)


def test_a_rule_can_be_an_argument_of_jit(device):
    rule = optim.chain(optim.clip_by_global_norm(1.0), optim.sgd(optim.step_lr(0.5, 2)))
    w = on(device, [3.0, 4.0])
    updates, _ = xg.jit(lambda rule, state, w: rule.update(w, state, w))(rule, rule.init(w), w)
    assert_close(updates, [-0.3, -0.4], 1e-6)


def test_the_rate_is_found_inside_wrappers_unless_there_are_several():
    opt = optim.Optimizer(1.0, optim.grad_scaler(optim.chain(optim.clip_by_value(1), optim.sgd())))
    opt.lr = np.float32(0.25)
    assert opt.lr == 0.25
    for rule, count in [(everything(), 2), (optim.clip_by_value(1), 0)]:
        opt = optim.Optimizer(weights(), rule)
        with pytest.raises(ValueError, match=f"has {count}"):
            _ = opt.lr
        with pytest.raises(ValueError, match=f"has {count}"):
            opt.lr = 0.1


def test_a_setting_given_as_an_array_belongs_to_no_device(other_device):
    w = nn.Param(on(other_device, 1.0))
    xg.jit(update)(optim.Optimizer(w, optim.sgd(np.array(0.25), np.array(0.5))), w, 1.0)
    assert float(w) == 0.75


def test_ones_own_rule_combines_and_cannot_move_what_has_no_gradient(device, maybe_jit):
    class Decay:
        def init(self, params):
            return ()

        def update(self, grads, state, params):
            params["a"] *= 2
            return xg.tree.map(lambda p, g: g + p, params, grads), state

    tree = xg.to_device({"a": nn.Param(1.0), "b": nn.Param(1.0)}, device)
    opt = optim.Optimizer(tree, optim.apply_if_finite(optim.chain(Decay(), optim.sgd(0.25))))
    maybe_jit(update)(opt, tree, {"a": 1.0, "b": None})
    assert [float(x) for x in tree.values()] == [0.25, 1]


@pytest.mark.parametrize(
    "rule",
    [
        *(getattr(optim, name)(weight_decay=0.1) for name in ELEMENTWISE),
        optim.rmsprop(momentum=0.9, centered=True),
        optim.grad_scaler(optim.accumulate(optim.adamw(amsgrad=True), 2)),
    ],
    ids=[*ELEMENTWISE, "centered", "wrapped"],
)
def test_a_compiled_update_writes_a_parameter_and_its_state_in_one_loop(rule):
    w = nn.Param(np.ones(1000, np.float32))
    text = xg.jit(update).explain(optim.Optimizer(w, rule), w, w.value)
    assert text.count("loop [1000]") == 1


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: optim.adam(nn.Linear(1, 1)), TypeError, "Only the optimiser gets the model"),
        (lambda: optim.adam("1e-3"), TypeError, "lr must be a real number, got str"),
        (lambda: optim.adam(np.ones(2)), ValueError, "one number"),
        (lambda: optim.lion(betas=0.9), TypeError, "betas must be a sequence"),
        (lambda: optim.muon(adjust_lr_fn="rms"), ValueError, "match_rms_adamw"),
        (lambda: optim.Optimizer(1.0, optim.sgd()).step(), AttributeError, "opt.update"),
        (lambda: optim.chain(), ValueError, "at least one"),
        (lambda: optim.chain(optim.sgd), TypeError, "Call the rule"),
        (lambda: optim.partition({"a": optim.sgd()}, len), TypeError, "a function"),
        (lambda: optim.accumulate(optim.sgd(), 0), ValueError, "steps must be at least 1"),
        (lambda: optim.grad_scaler(optim.sgd(), growth_factor=1), ValueError, "above 1"),
        (lambda: optim.sequential_lr([1, 2], []), ValueError, "one milestone between"),
        (lambda: optim.sgd(lambda step: None).init(1.0), TypeError, "must return a rate"),
        (lambda: optim.sgd(lambda step: [1, 2]).init(1.0), ValueError, "one rate"),
        (lambda: optim.sgd(lambda step: 1 / step).init(1.0), ValueError, "step 0"),
        (lambda: optim.sgd().update([1.0], optim.sgd().init(1.0), [1.0]), ValueError, "nothing"),
    ],
)
def test_mistakes_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
