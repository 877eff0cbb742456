"""Every kind of layer and rule pickles and deep-copies, and the copy goes on as the original."""

import copy
import pickle

import numpy as np
import pytest
from helpers import assert_state, random, state

import xpgrad as xg
from xpgrad import nn, optim, xp

ROWS, SIGNAL, IMAGE, VOLUME = (random(2, *[4] * n, dtype=np.float32) for n in range(1, 5))
OTHER, SIGNS, LABELS = ROWS[::-1].copy(), np.array([1.0, -1.0]), np.array([3, 0])
SHARES = np.full((2, 4), 0.25, np.float32)


def encoder_layer():
    return nn.TransformerEncoderLayer(4, 2, 8, activation="gelu")


def decoder_layer():
    return nn.TransformerDecoderLayer(4, 2, 8)


#: The arguments that build a layer and those that it is called with, where not () and (ROWS,).
LAYERS = {
    "Linear": ((4, 3), (ROWS,)),
    "Bilinear": ((4, 4, 3), (ROWS, OTHER)),
    "Embedding": ((5, 3, 0), (LABELS,)),
    "Unflatten": ((1, (2, 2)), (ROWS,)),
    "Threshold": ((0.1, 2.0), (ROWS,)),
    "Sequential": (lambda: (nn.Linear(4, 4), nn.relu, nn.Dropout()), (ROWS,)),
    "ModuleList": (lambda: ([nn.Linear(4, 4)] * 2,), None),
    "ModuleDict": (lambda: ({"a": nn.Linear(4, 4)},), None),
    "Upsample": ((8,), (IMAGE,)),
    "GroupNorm": ((2, 4), (IMAGE,)),
    "MultiheadAttention": ((4, 2, 0.5), (SIGNAL,) * 3),
    "RotaryEmbedding": ((), (SIGNAL,)),
    "TransformerEncoderLayer": ((4, 2, 8), (SIGNAL,)),
    "TransformerDecoderLayer": ((4, 2, 8), (SIGNAL,) * 2),
    "TransformerEncoder": (lambda: (encoder_layer(), 2), (SIGNAL,)),
    "TransformerDecoder": (lambda: (decoder_layer(), 1), (SIGNAL,) * 2),
    "Transformer": ((4, 2, 1, 1, 8), (SIGNAL,) * 2),
    "BCELoss": ((), (SHARES, SHARES)),
    "TripletMarginLoss": ((), (ROWS, OTHER, SHARES)),
    "CosineEmbeddingLoss": ((), (ROWS, OTHER, SIGNS)),
    "MarginRankingLoss": ((), (ROWS[:, 0], ROWS[:, 1], SIGNS)),
}
for name in ("LayerNorm", "RMSNorm"):
    LAYERS[name] = ((4,), (ROWS,))
for name in ("RNN", "GRU", "LSTM"):
    LAYERS |= {name: ((4, 3, 2), (SIGNAL,)), f"{name}Cell": ((4, 3), (ROWS,))}
for name in ("MSE", "L1", "SmoothL1", "Huber", "KLDiv", "BCEWithLogits"):
    LAYERS[f"{name}Loss"] = ((), (ROWS, SHARES))
for name in ("HingeEmbedding", "SoftMargin"):
    LAYERS[f"{name}Loss"] = ((), (ROWS, np.sign(OTHER)))
for name in ("CrossEntropy", "NLL", "MultiMargin"):
    LAYERS[f"{name}Loss"] = ((), (ROWS, LABELS))
for name in ("CosineSimilarity", "PairwiseDistance"):
    LAYERS[name] = ((), (ROWS, OTHER))
for rank, x in enumerate([SIGNAL, IMAGE, VOLUME], 1):
    sizes = {"Conv": (4, 2, 3), "ConvTranspose": (4, 2, 3), "Dropout": ()}
    sizes |= dict.fromkeys(["BatchNorm", "InstanceNorm"], (4,))
    sizes |= dict.fromkeys(["MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool"], (2,))
    LAYERS |= {f"{name}{rank}d": (arguments, (x,)) for name, arguments in sizes.items()}

CLASSES = [name for name in nn.__all__ if name[0].isupper() and name not in ("Param", "State")]


def copies(tree):
    return [copy.deepcopy(tree), pickle.loads(pickle.dumps(tree))]


def shares_no_cell(tree, twin):
    return len(xg.tree.leaves((tree, twin))) == 2 * len(xg.tree.leaves(tree))


@pytest.mark.parametrize("name", sorted(set(CLASSES) - {"Module"}))
def test_a_layer(name, device):
    arguments, inputs = LAYERS.get(name, ((), (ROWS,)))
    layer = getattr(nn, name)(*(arguments() if callable(arguments) else arguments))
    layer, inputs = xg.to_device((layer, inputs), device)

    def used(layer):
        xg.seed(1)
        return state((inputs and layer(*inputs), layer))

    twins, printed = copies(layer), str(layer)
    expected = used(layer)
    for twin in twins:
        assert type(twin) is type(layer) and str(twin) == printed and shares_no_cell(layer, twin)
        xg.seed(1)
        assert_state((inputs and twin(*inputs), twin), expected)


def by_rank(path, array):
    return array.ndim


RULES = {
    "sgd": optim.sgd(optim.step_lr(0.1, 2), momentum=0.9),
    "adam": optim.adam(optim.one_cycle_lr(0.1, 9), amsgrad=True),
    "adamw": optim.adamw(optim.warmup_lr(optim.cosine_annealing_lr(0.1, 9), 2)),
    "rmsprop": optim.rmsprop(optim.exponential_lr(0.1, 0.9), centered=True),
    "adagrad": optim.adagrad(optim.multi_step_lr(0.1, [2])),
    "adadelta": optim.adadelta(optim.linear_lr(1.0)),
    "lion": optim.lion(optim.sequential_lr([0.1, optim.step_lr(0.1, 1)], [1])),
    "partition": optim.partition(by_rank, {2: optim.muon(), 1: optim.sgd()}),
    "chain": optim.chain(optim.clip_by_value(0.1), optim.clip_by_global_norm(0.1), optim.sgd()),
    "accumulate": optim.apply_if_finite(optim.accumulate(optim.adam(), 2)),
    "grad_scaler": optim.grad_scaler(optim.adam(), growth_interval=2),
}


def training(rule, device):
    """A model with a tie, a frozen part, running statistics and dropout, and what trains it."""
    layers = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 4)]
    layers[3].weight = layers[0].weight
    nn.freeze(layers[0].bias)
    model = nn.Sequential(*layers)
    run = (model, optim.Optimizer(model, rule), optim.EMA(model, 0.5), SIGNAL.reshape(8, 4))
    return xg.to_device(run, device)


def step(model, opt, ema, x):
    opt.update(model, xg.grad(lambda model: opt.scale(xp.mean((model(x) - x) ** 2)))(model))
    ema.update(model)


def assert_copies_go_on_alike(run, step):
    step(*run)
    twins, stream = copies(run), xg.random.get_state()
    for each in (run, *twins):
        xg.random.set_state(stream)
        step(*each)
        step(*each)
    for twin in twins:
        assert twin[0][3].weight is twin[0][0].weight and shares_no_cell(run, twin)
        assert_state(twin, state(run))


@pytest.mark.parametrize("name", RULES)
def test_an_optimiser_in_the_middle_of_training(name, compiled_device):
    assert_copies_go_on_alike(training(RULES[name], compiled_device), step)


def test_copies_of_what_compiled_code_has_trained_need_no_new_trace(device):
    traces = []

    @xg.jit
    def compiled(*run):
        traces.append(None)
        step(*run)

    assert_copies_go_on_alike(training(RULES["adamw"], device), compiled)
    assert len(traces) == 2
