"""Rules, schedules and the average against PyTorch's, in float64 over 20 steps."""

import numpy as np
import pytest
from helpers import assert_close, on, random

import xpgrad as xg
from xpgrad import nn, optim

torch = pytest.importorskip("torch")

STEPS = 20
DECAYED_ASCENT = {"weight_decay": 0.1, "maximize": True}
RULES = [
    *((name, {}) for name in ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta"]),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, **DECAYED_ASCENT}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.1, "betas": (0.8, 0.5), "eps": 0.1, "amsgrad": True, **DECAYED_ASCENT}),
    ("Adam", {"betas": (0.0, 0.0), "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {"lr": 0.1, "betas": (0.8, 0.5), "eps": 0.1, "amsgrad": True, **DECAYED_ASCENT}),
    ("RMSprop", {"alpha": 0.8, "centered": True, "momentum": 0.5, **DECAYED_ASCENT}),
    ("RMSprop", {"lr": 0.1, "eps": 0.1, "momentum": 0.9}),
    ("RMSprop", {"centered": True, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.2, "initial_accumulator_value": 0.5, "eps": 0.1, **DECAYED_ASCENT}),
    ("Adadelta", {"lr": 0.5, "rho": 0.6, "eps": 0.1, **DECAYED_ASCENT}),
]


def label(x):
    return x if isinstance(x, str) else ",".join(x) or "defaults"


def complex_random(*shape, seed=0):
    return random(*shape, seed=seed) + 1j * random(*shape, seed=seed + 100)


def assert_trains_alike(rule, make_theirs, starts, device, wrap, before_step=None):
    """The last parameter misses every third step."""
    theirs = [torch.tensor(x, requires_grad=True) for x in starts]
    ours = xg.to_device([nn.Param(x) for x in starts], device)
    their_opt, opt = make_theirs(theirs), optim.Optimizer(ours, rule)
    step = wrap(lambda grads: opt.update(ours, grads))
    for number in range(STEPS):
        grads = [
            (complex_random if np.iscomplexobj(x) else random)(*x.shape, seed=number + 1)
            for x in starts
        ]
        if number % 3 == 0:
            grads[-1] = None
        step(xg.to_device(grads, device))
        for param, grad in zip(theirs, grads):
            param.grad = None if grad is None else torch.tensor(grad)
        if before_step:
            before_step(theirs)
        their_opt.step()
    for mine, param in zip(ours, theirs):
        assert_close(mine, param.detach().numpy(), 1e-11)


@pytest.mark.parametrize(("name", "options"), RULES, ids=label)
def test_rules(compiled_device, maybe_jit, name, options):
    assert_trains_alike(
        getattr(optim, name.lower())(**options),
        lambda params: getattr(torch.optim, name)(params, **options),
        [complex_random(2), random(2, 3)],
        compiled_device,
        maybe_jit,
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.1, "nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw"},
        {"weight_decay": 0, "ns_coefficients": (1.5, -0.5, 0), "ns_steps": 2, "eps": 10},
    ],
    ids=label,
)
def test_muon_but_for_bfloat16(compiled_device, monkeypatch, options):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    assert_trains_alike(
        optim.muon(**options),
        lambda params: torch.optim.Muon(params, **options),
        [random(5, 2), random(3, 4)],
        compiled_device,
        lambda f: f,
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "args"),
    [
        *(("clip_by_global_norm", "clip_grad_norm_", (2.5, p)) for p in [2, 1, 3, np.inf]),
        ("clip_by_value", "clip_grad_value_", (0.5,)),
    ],
)
def test_clipping(compiled_device, maybe_jit, ours, theirs, args):
    assert_trains_alike(
        optim.chain(getattr(optim, ours)(*args), optim.sgd(0.1, 0.9)),
        lambda params: torch.optim.SGD(params, 0.1, 0.9),
        [random(4), random(2, 3)],
        compiled_device,
        maybe_jit,
        lambda params: getattr(torch.nn.utils, theirs)(params, *args),
    )


def cycle(**options):
    return (
        optim.one_cycle_lr(0.5, STEPS, **options),
        lambda s, o: s.OneCycleLR(o, 0.5, STEPS, cycle_momentum=False, **options),
    )


SCHEDULES = {
    "step": (optim.step_lr(0.5, 6), lambda s, o: s.StepLR(o, 6)),
    "multi-step": (
        optim.multi_step_lr(0.5, [0, 9, 4, 9], 0.7),
        lambda s, o: s.MultiStepLR(o, [0, 9, 4, 9], 0.7),
    ),
    "exponential": (optim.exponential_lr(0.5, 0.9), lambda s, o: s.ExponentialLR(o, 0.9)),
    "linear": (optim.linear_lr(0.5), lambda s, o: s.LinearLR(o)),
    "falling": (optim.linear_lr(0.5, 1, 0.1, 12), lambda s, o: s.LinearLR(o, 1, 0.1, 12)),
    "cosine": (
        optim.cosine_annealing_lr(0.5, 13, 0.01),
        lambda s, o: s.CosineAnnealingLR(o, 13, 0.01),
    ),
    "cycle": cycle(),
    "linear-cycle": cycle(anneal_strategy="linear", pct_start=0.42, div_factor=5),
    "three-phases": cycle(three_phase=True, final_div_factor=10),
    "no-rise": cycle(pct_start=0.0),
    "warm-up": (
        optim.warmup_lr(optim.cosine_annealing_lr(0.5, 15), 5, 0.1),
        lambda s, o: s.SequentialLR(o, [s.LinearLR(o, 0.1), s.CosineAnnealingLR(o, 15)], [5]),
    ),
    "joined": (
        optim.sequential_lr([optim.linear_lr(0.5), optim.exponential_lr(0.5, 0.8)], [8]),
        lambda s, o: s.SequentialLR(o, [s.LinearLR(o), s.ExponentialLR(o, 0.8)], [8]),
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules(compiled_device, maybe_jit, name):
    schedule, make_theirs = SCHEDULES[name]
    their_opt = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.5)
    scheduler = make_theirs(torch.optim.lr_scheduler, their_opt)
    w, total = nn.Param(on(compiled_device, 0.0)), 0
    opt = optim.Optimizer(w, optim.sgd(schedule))
    step = maybe_jit(lambda: opt.update(w, -1.0))
    for number in range(STEPS):
        (rate,) = scheduler.get_last_lr()
        assert_close(np.array([opt.lr, schedule(number)]), [rate, rate])
        total += rate
        step()
        their_opt.step()
        scheduler.step()
    assert_close(w, total)


def test_loss_scaling(compiled_device, maybe_jit):
    options = {"init_scale": 8.0, "growth_factor": 4.0, "backoff_factor": 0.25}
    scaler = torch.amp.GradScaler("cpu", growth_interval=3, **options)
    theirs, w = (
        torch.tensor(random(3), requires_grad=True),
        nn.Param(on(compiled_device, random(3))),
    )
    their_opt = torch.optim.Adam([theirs], 0.1, eps=0.1)
    rule = optim.grad_scaler(optim.adam(0.1, eps=0.1), growth_interval=3, **options)
    opt = optim.Optimizer(w, rule)
    step = maybe_jit(lambda x: opt.update(w, xg.grad(lambda w: opt.scale((w * x).sum()))(w)))
    for number, x in enumerate(random(STEPS, 3, seed=1)):
        x[0] = {2: np.inf, 3: np.nan, 11: -np.inf}.get(number, x[0])
        step(on(compiled_device, x))
        their_opt.zero_grad()
        scaler.scale((theirs * torch.tensor(x)).sum()).backward()
        scaler.step(their_opt)
        scaler.update()
        assert float(opt.scale(1.0)) == scaler.get_scale()
    assert_close(w, theirs.detach().numpy())


def test_the_moving_average(compiled_device, maybe_jit):
    swa, layer = torch.optim.swa_utils, torch.nn.Linear(3, 1, bias=False).double()
    theirs = swa.AveragedModel(layer, multi_avg_fn=swa.get_ema_multi_avg_fn(0.8))
    theirs.update_parameters(layer)  # Its first update is a copy.
    ema = optim.EMA(nn.Param(on(compiled_device, layer.weight.detach().numpy())), 0.8)
    update = maybe_jit(ema.update)
    for weight in random(STEPS, 1, 3):
        layer.weight.data = torch.tensor(weight)
        theirs.update_parameters(layer)
        update(on(compiled_device, weight))
    assert_close(ema.model, theirs.module.weight.detach().numpy())
