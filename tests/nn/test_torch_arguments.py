"""Layers, functions and rules take PyTorch's arguments, the rare ones too."""

import inspect

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, optim, xp

torch = pytest.importorskip("torch")

#: What PyTorch has deprecated, or needs for its own machinery.
LEFT_OUT = {
    *("self", "params", "device", "dtype", "out", "size_average", "reduce"),
    *("min_value", "max_value", "foreach", "fused", "capturable", "differentiable"),
}
#: Those whose default is another, or is spelt another way.
OTHER_DEFAULTS = {"batch_first", "activation", "is_causal", "src_is_causal", "tgt_is_causal"}


def namesakes():
    for name in nn.__all__:
        ours, home = getattr(nn, name), torch.nn if name[0].isupper() else torch.nn.functional
        if inspect.isfunction(theirs := getattr(home, name, None)):
            yield name, ours, theirs
        elif inspect.isclass(theirs):
            yield name, ours.__init__, theirs.__init__
            yield f"{name}.forward", ours.forward, theirs.forward
    for name in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Muon"):
        yield name, getattr(optim, name.lower()), getattr(torch.optim, name)


def arguments(f):
    """Names and defaults in order, or None if `f` takes anything."""
    found = inspect.signature(f).parameters.values()
    if any(p.kind is p.VAR_POSITIONAL for p in found):
        return None
    return [
        (p.name, None if p.name in OTHER_DEFAULTS else p.default)
        for p in found
        if p.name not in LEFT_OUT and not p.name.startswith("_")
    ]


def test_names_order_and_defaults():
    pairs = {name: (arguments(a), arguments(b)) for name, a, b in namesakes()}
    pairs = {name: pair for name, pair in pairs.items() if None not in pair}
    differing = {name for name, (ours, theirs) in pairs.items() if ours[: len(theirs)] != theirs}
    assert len(pairs) > 150
    assert differing == {"Softmax", "Softmin", "LogSoftmax", "softmax", "softmin", "log_softmax"}


@pytest.mark.parametrize(
    "options",
    [
        {"max_norm": 1.5},
        {"max_norm": 2, "norm_type": 1, "padding_idx": 1},
        {"scale_grad_by_freq": True},
    ],
)
def test_an_embedding_that_is_read_twice_trains_as_in_torch(options, device, maybe_jit):
    table = np.random.default_rng(0).normal(size=(6, 4))
    heads, tails = np.array([0, 2, 2, 1]), np.array([3, 0, 4, 4])

    def loss(layer, heads, tails):
        return ((layer(heads) - 2 * layer(tails)) ** 2).sum()

    @maybe_jit
    def step(layer, opt, *indices):
        opt.update(layer, xg.grad(loss)(layer, *indices))

    ours = nn.Embedding.from_pretrained(table, False, **options)
    run = xg.to_device((ours, optim.Optimizer(ours, optim.sgd(0.1)), heads, tails), device)
    theirs = torch.nn.Embedding.from_pretrained(torch.tensor(table), False, **options)
    sgd = torch.optim.SGD(theirs.parameters(), 0.1)
    for _ in range(3):
        step(*run)
        sgd.zero_grad()
        loss(theirs, torch.tensor(heads), torch.tensor(tails)).backward()
        sgd.step()
    np.testing.assert_allclose(xg.to_numpy(run[0].weight), theirs.weight.detach(), rtol=1e-12)


def test_max_norm_raises_where_its_write_cannot_be_kept(maybe_jit):
    layer, indices = nn.Embedding(3, 2, max_norm=0.1), np.array([0, 1])
    before = layer.weight.value
    for f in (
        lambda layer, i: xg.vmap(layer)(i),
        xg.grad(lambda layer, i: xp.sum(xg.checkpoint(layer)(i) * layer(i))),
    ):
        with pytest.raises(xg.TraceError):
            maybe_jit(f)(layer, indices)
    np.testing.assert_array_equal(layer.weight.value, before)


@pytest.mark.parametrize("name", ["mse_loss", "l1_loss", "huber_loss"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_weights_of_losses_on_values(name, reduction, device):
    arrays = list(np.random.default_rng(0).uniform(0, 3, (3, 4, 2)))
    x, y, w = xg.to_device(arrays, device)
    got = getattr(nn, name)(x, y, reduction=reduction, weight=w)
    x, y, w = map(torch.tensor, arrays)
    wanted = getattr(torch.nn.functional, name)(x, y, reduction=reduction, weight=w)
    np.testing.assert_allclose(xg.to_numpy(got), wanted, rtol=1e-12)


def test_habits_from_torch():
    x = np.array([[-1.0, 2.0]])
    assert nn.relu(x.copy(), inplace=True).tolist() == [[0, 2]]
    assert nn.linear(x, np.array([3.0, 4.0])).tolist() == [5]
    for layer in (nn.Linear(2, 2, dtype=None), nn.LayerNorm(2, dtype=None), nn.PReLU(dtype=None)):
        assert layer(input=x).dtype == np.float32
    assert len(xg.DataLoader((np.ones(5), np.ones(5)), 2).dataset) == 5
    with pytest.raises(TypeError, match="takes a shape"):
        nn.init.xavier_uniform(nn.Linear(2, 2).weight)
    with pytest.raises(TypeError, match=r"MSELoss takes \(reduction='mean'"):
        nn.MSELoss(x, x)
    with pytest.raises(TypeError, match="groups must be an integer, got True"):
        nn.Conv2d(3, 4, 3, 1, 1, 1, True)
    for layer in (nn.LayerNorm(2, eps=-1), nn.BatchNorm1d(2, eps=-1).eval()):
        with pytest.raises(ValueError, match="eps must not be negative"):
            layer(x)
    for loss in (nn.mse_loss, nn.MSELoss()):
        with pytest.raises(TypeError, match=r"fit calls loss\(model"):
            xg.fit(layer, optim.Optimizer(layer, optim.sgd()), loss, [(x, x)])
