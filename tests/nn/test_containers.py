"""Modules that hold modules: their names, their changes, walking them and printing them."""

import copy
import pickle

import numpy as np
import pytest
from helpers import assert_close, assert_equal

import xpgrad as xg
from xpgrad import nn, xp


def named():
    return nn.Sequential({"first": nn.Linear(2, 3), "act": nn.Tanh(), "last": nn.Linear(3, 1)})


def weights(model):
    return [name.removesuffix(".weight") for name in xg.state_dict(model) if "weight" in name]


def test_named_layers_keep_their_names_and_order():
    model, x = named().append(nn.Linear(1, 1)), np.ones(2)
    model.add_module("extra", nn.PReLU())
    model[0] = nn.Linear(2, 3)
    assert weights(model) == ["first", "last", "3", "extra"]
    assert (model[0], model[-3]) == (model.first, model.last)
    assert weights(model[1:]) == ["last", "2", "extra"]
    for twin in [pickle.loads(pickle.dumps(model)), copy.deepcopy(model), model[:2] + model[2:]]:
        assert_equal(twin(x), model(x))
    assert xg.grad(lambda model: xp.sum(model(x)))(model)[0].weight.shape == (3, 2)


def test_changes_to_a_sequential_reach_compiled_code():
    model = nn.Sequential(xp.exp, xp.square)
    call, x = xg.jit(lambda x: model(x)), np.array(1.0)
    assert_close(call(x), np.e**2)
    model.insert(1, xp.log)
    assert_close(call(x), 1)
    assert model.pop(0) is xp.exp
    assert_close(call(x), 0)
    del model[:]
    assert_close(call(x), 1)


def test_a_module_list_is_numbered_as_a_list_is():
    a, b, c = (nn.Linear(1, 1) for _ in range(3))
    layers = nn.ModuleList(layer for layer in [a, b])
    layers += [c]
    del layers[0]
    layers.insert(-1, a)
    assert (list(layers), list(reversed(layers)), list(layers[1:])) == (
        [b, a, c],
        [c, a, b],
        [a, c],
    )
    assert weights(layers) == ["0", "1", "2"]
    with pytest.raises(TypeError, match="instances"):
        layers.extend([nn.ReLU(), nn.ReLU])
    assert len(layers) == 3
    assert not layers.eval()[0].training


def test_a_module_dict_has_keys_and_attributes():
    a, b = nn.Linear(1, 1), nn.Linear(1, 1)
    layers = nn.ModuleDict({"z": a})
    layers["a"] = b
    assert (dict(layers), list(layers.values()), layers.z) == ({"z": a, "a": b}, [a, b], a)
    assert weights(layers) == ["z", "a"]
    del layers["z"]
    assert ("z" in layers, "training" in layers, len(layers)) == (False, False, 1)
    with pytest.raises(KeyError):
        layers["z"]


@pytest.mark.parametrize("name", ["", "a.b", "training", "forward", "eval"])
@pytest.mark.parametrize("container", [nn.Sequential, nn.ModuleDict])
def test_a_name_that_would_be_misread_is_refused(container, name):
    with pytest.raises(ValueError, match="cannot name a layer"):
        container({name: nn.ReLU()})


class Tied(nn.Module):
    def __init__(self):
        self.table = nn.Embedding(500, 2)
        self.blocks = [nn.Sequential(nn.Dropout(0.1), nn.PReLU())] * 2
        self.heads = {"words": nn.Linear(2, 500, bias=False)}
        self.heads["words"].weight = self.table.weight
        self.mask = np.ones(3, bool)


def test_walking_a_model_meets_each_module_once():
    model, visited = Tied(), []
    paths = ["", "table", "blocks.0", "blocks.0.0", "blocks.0.1", "heads.words"]
    assert [path for path, _ in model.named_modules()] == paths
    assert [path for path, _ in model.named_children()] == ["table", "blocks.0", "heads.words"]
    assert model.apply(visited.append) is model
    assert (visited[3], visited[-1]) == (list(model.children())[1], model)
    assert sorted(map(id, visited)) == sorted(map(id, model.modules()))


def test_print_shows_layers_shapes_counts_ties_and_device(device):
    model = xg.to_device(Tied(), device).eval()
    nn.freeze(model.blocks)
    assert str(model).splitlines() == [
        "Tied(",
        "  table=Embedding(num_embeddings=500, embedding_dim=2, padding_idx=None, "
        "weight=Param(float32[500, 2])),  # 1,000 parameters",
        "  blocks=[",
        "    Sequential(",
        "      0=Dropout(p=0.1),",
        "      1=PReLU(num_parameters=1, weight=Param(float32[1], frozen)),  # 1 parameter",
        "    ),  # 1 parameter",
        "    Sequential(tied to blocks.0),  # 1 parameter",
        "  ],  # 1 parameter",
        "  heads={",
        "    'words': Linear(in_features=2, out_features=500, "
        "weight=Param(float32[500, 2], tied to table.weight), bias=None),  # 1,000 parameters",
        "  },  # 1,000 parameters",
        "  mask=Array(bool[3]),",
        ")",
        f"1,001 parameters, 1,000 of them trained, on {xg.device_of(model)}, in evaluation mode",
    ]


def test_print_says_which_parts_are_on_which_device(other_device):
    model = nn.Sequential(nn.PReLU(), xg.to_device(nn.PReLU(), other_device))
    there = xg.device_of(model[1])
    assert f"float32[1], on {there})" in str(model)
    assert str(model).endswith(f"2 parameters, on cpu and {there}")


def test_print_works_inside_jit_and_respects_a_layers_own_repr():
    class Gain(nn.PReLU):
        def __repr__(self):
            return f"Gain<{super().__repr__()}>"

    model, seen = nn.Sequential(Gain()), []
    xg.jit(lambda model: seen.append(str(model)))(model)
    assert seen == [str(model)]
    assert "0=Gain<Gain(num_parameters=1" in seen[0]
