"""Every loss against PyTorch's, over its options, and where the two must differ."""

import numpy as np
import pytest
from helpers import assert_close, assert_equal, on, random
from numpy import inf
from torch_parity import assert_function_matches, assert_layer_matches, torch, twins

import xpgrad as xg
from xpgrad import nn
from xpgrad.core.values import PRIMITIVES

F = torch.nn.functional
A, B, C = (random(5, 3, seed=seed) for seed in range(3))
P, Q = (np.exp(x) / np.exp(x).sum(1, keepdims=True) for x in (A, B))
SIGNS, LABELS, SOME = (
    np.sign(C).astype(int),
    np.array([0, 2, 1, 1, 2]),
    np.array([0, -100, 2, 1, 1]),
)
WEIGHTS = np.array([0.5, 1.0, 3.0])
KINKS = np.array([-2, -1, -0.5, 0, 0.5, 1, 2.0])
ONES = np.ones(7, int)


def fixed(name, **constants):
    """Both functions, with arrays among their options that PyTorch would not differentiate by."""

    def ours(x, *args, **options):
        return getattr(nn, name)(x, *args, **options, **xg.to_device(constants, xg.device_of(x)))

    def theirs(*args, **options):
        tensors = {key: torch.tensor(x) for key, x in constants.items()}
        return getattr(F, name)(*args, **options, **tensors)

    return ours, theirs


CALLS = [
    ("mse_loss", (A, B), {}),
    ("l1_loss", (KINKS, 0 * KINKS), {}),
    ("huber_loss", (A, B), {}),
    ("huber_loss", (KINKS, 0 * KINKS), {"delta": 0.5}),
    ("smooth_l1_loss", (A, B), {"beta": 2.0}),
    ("smooth_l1_loss", (KINKS, 0 * KINKS), {"beta": 0.0}),
    ("cross_entropy", (A, LABELS), {"ignore_index": 1}),
    ("cross_entropy", (A[0], np.array(2)), {"label_smoothing": 1.0}),
    ("cross_entropy", (A, Q), {}),
    (fixed("cross_entropy", weight=WEIGHTS), (A, SOME), {}),
    (fixed("cross_entropy", weight=WEIGHTS), (A, SOME), {"label_smoothing": 0.2}),
    (fixed("cross_entropy", weight=WEIGHTS), (A, Q), {"label_smoothing": 0.2}),
    ("nll_loss", (A, SOME), {}),
    (fixed("nll_loss", weight=WEIGHTS), (random(1, 3, 5), SOME[None]), {}),
    ("binary_cross_entropy", (P, Q), {}),
    ("binary_cross_entropy", (np.array([0, 1, 0, 1, 1e-20]), np.array([0, 1, 1, 0, 1.0])), {}),
    (fixed("binary_cross_entropy", weight=WEIGHTS), (P, Q), {}),
    ("binary_cross_entropy_with_logits", (400 * KINKS, KINKS % 1), {}),
    (fixed("binary_cross_entropy_with_logits", weight=P, pos_weight=WEIGHTS), (A, Q), {}),
    ("kl_div", (A, Q), {}),
    ("kl_div", (A, B), {"log_target": True}),
    ("hinge_embedding_loss", (A, SIGNS), {"margin": 0.5}),
    ("hinge_embedding_loss", (KINKS, -ONES), {}),
    ("margin_ranking_loss", (A, B, SIGNS), {"margin": 0.5}),
    ("margin_ranking_loss", (KINKS, 0 * KINKS, ONES), {}),
    ("multi_margin_loss", (KINKS[None], np.array([5])), {}),
    (fixed("multi_margin_loss", weight=WEIGHTS), (A, LABELS), {"p": 2, "margin": 0.5}),
    (fixed("soft_margin_loss", target=1.0 * SIGNS), (A,), {}),
    ("cosine_embedding_loss", (A, B, SIGNS[:, 0]), {"margin": -0.5}),
    ("cosine_embedding_loss", (A, B, np.array([1])), {}),
    ("cosine_embedding_loss", (A[0], B[0], np.array(1)), {}),
    ("triplet_margin_loss", (A, B, C), {}),
    ("triplet_margin_loss", (A, B, C[:1]), {"margin": 0.5, "p": 3, "eps": 0.1, "swap": True}),
]


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize(("function", "args", "options"), CALLS)
def test_losses_match_pytorch(function, args, options, device):
    # PyTorch holds the floor under this one's denominator in float32.
    tolerance = 1e-8 if function == "binary_cross_entropy" else 1e-10
    if function == "binary_cross_entropy" and not args[0].all():
        function, args = fixed(function, target=args[1]), args[:1]
    for reduction in ["mean", "sum", "none"]:
        given = {"reduction": reduction, "device": device, "tolerance": tolerance}
        assert_function_matches(function, *args, **options, **given)


@pytest.mark.parametrize("target", [np.array([SOME, LABELS]), np.abs(random(2, 3, 5))])
def test_cross_entropy_along_pytorchs_axis(target, device, maybe_jit):
    ours, theirs = fixed("cross_entropy", weight=WEIGHTS)
    both = (lambda *args, **options: ours(*args, dim=1, **options), theirs)
    options = {"label_smoothing": 0.1, "device": device, "wrap": maybe_jit}
    assert_function_matches(both, random(2, 3, 5, seed=4), target, **options)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "inputs"),
    [
        ("MSELoss", [], {"reduction": "sum"}, (A, B)),
        ("HuberLoss", ["none", 0.5], {}, (A, B)),
        ("CrossEntropyLoss", [], {"label_smoothing": 0.1, "ignore_index": 0}, (A, LABELS)),
        ("KLDivLoss", [], {"reduction": "batchmean"}, (A, Q)),
        ("MultiMarginLoss", [2, 0.5], {}, (A, LABELS)),
        ("TripletMarginLoss", [2.0, 1], {}, (A, B, C)),
        ("CosineSimilarity", [], {}, (A, B)),
        ("CosineSimilarity", [0], {}, (A, B[:1])),
        ("PairwiseDistance", [1, 0.1, True], {}, (A, B[0])),
    ],
)
def test_the_layers_take_pytorchs_arguments(name, arguments, options, inputs):
    assert_layer_matches(*twins(name, *arguments, **options), *inputs)


def test_a_loss_layer_moves_and_saves_its_weight(other_device, maybe_jit):
    loss, *args = xg.to_device((nn.CrossEntropyLoss(WEIGHTS), A, LABELS), other_device)
    assert list(xg.state_dict(loss)) == ["weight"]
    assert_close(maybe_jit(loss)(*args), nn.cross_entropy(A, LABELS, WEIGHTS))
    with pytest.raises(TypeError, match="size_average"):
        nn.MSELoss(size_average=False)


def test_certainty_costs_nothing_when_it_is_right(device, maybe_jit):
    logits, target = on(device, [inf, -inf]), on(device, [1, 0])
    found = maybe_jit(xg.value_and_grad(nn.binary_cross_entropy_with_logits))(logits, target)
    assert_equal(found[0], 0)
    assert_equal(found[1], [0, 0])
    found = maybe_jit(xg.value_and_grad(nn.kl_div))(on(device, [0, -inf]), target)
    assert_equal(found[0], 0)
    assert_equal(found[1], [-0.5, 0])


def test_a_traced_smoothing_of_zero_ignores_an_impossible_class(device):
    loss = xg.jit(xg.value_and_grad(nn.cross_entropy))
    value, gradient = loss(on(device, [0, 0, -inf]), on(device, 0), label_smoothing=0.0)
    assert_close(value, np.log(2))
    assert_close(gradient, [-0.5, 0.5, 0])


def test_the_gradient_of_cross_entropy_has_no_scatter_and_no_sum_over_classes(monkeypatch):
    logits, labels = random(40, 50), np.arange(40)
    _, pullback = xg.vjp(lambda x: nn.cross_entropy(x, labels), logits)
    for name in ["scatter_add", "sum"]:
        evaluate = PRIMITIVES[name].evaluate

        def spy(args, params, evaluate=evaluate):
            assert args[0].size < logits.size
            return evaluate(args, params)

        monkeypatch.setattr(PRIMITIVES[name], "evaluate", spy)
    (gradient,) = pullback(np.array(40.0))
    monkeypatch.undo()
    assert_close(gradient, nn.softmax(logits) - np.eye(40, 50))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.binary_cross_entropy(x, 1.0), ValueError, "with_logits"),
        (lambda x: nn.binary_cross_entropy(nn.sigmoid(x), -1.0), ValueError, "targets from 0"),
        (lambda x: nn.binary_cross_entropy_with_logits(x[:, :1], x[:, 0]), ValueError, "Broadc"),
        (lambda x: nn.binary_cross_entropy_with_logits(x[0], x[1], x), ValueError, "broadcast"),
        (lambda x: nn.margin_ranking_loss(x[:, :1], x[:, :1], x[:, 0]), ValueError, "Broadc"),
        (lambda x: nn.cosine_embedding_loss(x, x, x[:, :1]), ValueError, "Broadc"),
        (lambda x: nn.triplet_margin_loss(x, x, x[:, 0]), ValueError, "cannot compare"),
        (lambda x: nn.huber_loss(x, x, delta=0.0), ValueError, "delta"),
        (lambda x: nn.nll_loss(x, LABELS + 1), IndexError, "3 .* size 3"),
        (lambda x: nn.multi_margin_loss(x, SOME), IndexError, "-100"),
        (lambda x: nn.multi_margin_loss(x, LABELS, p=3), ValueError, "p of 1 or 2"),
        (lambda x: nn.mse_loss(x, x * 1j), TypeError, "imaginary"),
    ],
)
def test_bad_arguments_are_explained(call, error, message, maybe_jit):
    with pytest.raises(error, match=message):
        maybe_jit(call)(A)
