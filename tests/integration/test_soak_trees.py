"""Whatever takes a tree refuses one that is cyclic or absurdly deep, quickly and clearly."""

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, optim, xp


class Holder(nn.Module):
    def __init__(self, inner=None):
        self.inner = inner

    def forward(self, x):
        return x


def nested(wrap, depth):
    tree = nn.Param(np.ones(1))
    for _ in range(depth):
        tree = wrap(tree)
    return tree


def cyclic_dict():
    tree = {"w": np.ones(1)}
    tree["left"] = tree["right"] = tree
    return tree


def cyclic_module():
    model = Holder([])
    model.inner += [model, model]
    return model


def total(tree):
    return xp.sum(xg.tree.leaves(tree)[0])


USES = {
    "grad": xg.grad(total),
    "jvp": lambda tree: xg.jvp(total, (tree,), (tree,)),
    "vmap": xg.vmap(total),
    "scan": lambda tree: xg.scan(lambda carry, x: (carry, total(x)), 0.0, tree),
    "checkpoint": xg.checkpoint(total),
    "jit": lambda tree: xg.jit(total)(tree),
    "jit's result": lambda tree: xg.jit(lambda: tree)(),
    "aux": lambda tree: xg.grad(lambda x: (x, tree), has_aux=True)(1.0),
    "check": lambda tree: xg.check(total, tree, devices=["cpu"]),
    "map": lambda tree: xg.tree.map(abs, tree),
    "to_device": lambda tree: xg.to_device(tree, "strict"),
    "astype": lambda tree: xg.astype(tree, xp.float32),
    "state_dict": xg.state_dict,
    "save": lambda tree: xg.save("model.safetensors", tree),
    "freeze": lambda tree: nn.unfreeze(nn.freeze(tree)),
    "Optimizer": lambda tree: optim.Optimizer(tree, optim.sgd(0.1)),
}
BAD = {
    "cyclic dict": (cyclic_dict, "contains itself"),
    "cyclic module": (cyclic_module, "contains itself"),
    "deep list": (lambda: nested(lambda x: [x], 20_000), "levels deep"),
    "deep and wide": (lambda: nested(lambda x: (x, x), 250), "levels deep"),
    "deep module": (lambda: nested(Holder, 1000), "levels deep"),
}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("use", USES)
def test_a_bad_tree_is_refused(use):
    for make, words in BAD.values():
        with pytest.raises(ValueError, match=words) as caught:
            USES[use](make())
        assert len(str(caught.value)) < 300
        assert caught.value.__context__ is None or caught.value.__suppress_context__


@pytest.mark.parametrize("use", USES)
def test_a_tree_just_within_the_limit_works(use):
    for wrap in (Holder, lambda x: {"inner": x}):
        USES[use](nested(wrap, 190))


@pytest.mark.parametrize("use", [repr, str, nn.Module.eval])
@pytest.mark.parametrize("kind", ["cyclic module", "deep module"])
def test_a_bad_module_is_refused_by_its_own_methods(use, kind):
    make, words = BAD[kind]
    with pytest.raises(ValueError, match=words):
        use(make())
