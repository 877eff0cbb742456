"""Trees: what they are made of, and mapping, flattening and ravelling them."""

import dataclasses
import pickle
from collections import OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_close, assert_equal, is_native, on

import xpgrad as xg
from xpgrad import nn, optim, xp

Point = namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Positive:
    x: object
    name: str = "a"

    def __post_init__(self):
        assert float(self.x) > 0


class Wrapper:
    def __init__(self, content, label):
        self.content, self.label = content, label


xg.tree.register(Wrapper, lambda w: ([w.content], w.label), lambda label, xs: Wrapper(*xs, label))


class Bag(nn.Module):
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


class Record(dict):
    pass


def mixed(device):
    return Bag(
        weight=nn.Param(on(device, [1.0, 2.0])),
        frozen=nn.freeze(nn.Param(on(device, 3.0))),
        count=nn.State(on(device, 4)),
        table=on(device, [5.0]),
        rate=0.5,
    )


CONTAINERS = {
    "tuple": lambda x: (None, x),
    "list": lambda x: [[], x],
    "dict": lambda x: {"name": "text", 3: x},
    "OrderedDict": lambda x: OrderedDict(a=x),
    "defaultdict": lambda x: defaultdict(list, a=x),
    "namedtuple": lambda x: Point(x, None),
    "dataclass": Positive,
    "registered": lambda x: Wrapper(x, "label"),
    "module": lambda x: Bag(layers=[{"w": nn.Param(x)}], size=3),
}


@pytest.mark.parametrize("wrap", CONTAINERS.values(), ids=CONTAINERS)
def test_a_gradient_has_the_structure_of_its_argument(device, maybe_jit, wrap):
    tree = xg.to_device(wrap(np.array(2.0)), device)
    gradient = maybe_jit(xg.grad(lambda tree: -(xg.tree.leaves(tree)[0] ** 2)))(tree)
    (leaf,), structure = xg.tree.flatten(gradient)
    assert type(gradient) is type(tree)
    assert structure == xg.tree.flatten(tree)[1]
    assert is_native(leaf, device)
    assert_equal(leaf, -4)


def test_leaves_come_in_insertion_order_with_each_cell_once():
    cell, array = nn.Param(np.array(1.0)), np.array(2.0)
    tree = {"z": [cell, array], "a": (3, None, "text", 4.5), "m": Bag(size=7, w=cell, a=array)}
    assert xg.tree.leaves(tree) == [1, 2, 3, 4.5, 2]


def test_unflatten_makes_new_cells_tied_as_before(device):
    cell = nn.Param(on(device, 1.0))
    _, structure = xg.tree.flatten([cell, cell, nn.State(cell)])
    first, second, third = xg.tree.unflatten(structure, [on(device, 5.0), on(device, 6.0)])
    assert first is second
    assert (type(first), type(third)) == (nn.Param, nn.State)
    assert [float(x) for x in (cell, first, third)] == [1, 5, 6]
    with pytest.raises(ValueError, match="2 leaves, got 1"):
        xg.tree.unflatten(structure, [1.0])


def test_a_structure_passes_through_a_transform(maybe_jit):
    leaves, structure = xg.tree.flatten([nn.Linear(1, 1)] * 2)
    first, second = maybe_jit(xg.tree.unflatten)(structure, leaves)
    assert first is second
    assert xg.tree.leaves(structure) == []


def test_structures_that_differ_are_unequal():
    cell = nn.Param(1.0)
    trees = [[1.0, 2.0], (1.0, 2.0), [cell, cell], [cell, nn.Param(1.0)], [cell, nn.State(1.0)]]
    assert len({xg.tree.flatten(tree)[1] for tree in trees + trees}) == len(trees)


def test_map_calls_once_for_a_tie_and_keeps_it(device):
    layer = xg.to_device(nn.Linear(1, 1, bias=False), device)
    paths = []
    first, second, weight = xg.tree.map_with_path(
        lambda path, x: paths.append(path) or x * 2, [layer, layer, layer.weight]
    )
    assert paths == ["0.weight"]
    assert first is second
    assert first.weight is weight is not layer.weight
    assert_equal(weight, layer.weight * 2)


def test_map_keeps_what_has_no_gradient(device, maybe_jit):
    @maybe_jit
    def step(model):
        grads = xg.grad(lambda m: xp.sum(m.weight * m.frozen * m.count * m.table))(model)
        return xg.tree.map(lambda p, g: p - 0.5 * g, model, grads)

    model = mixed(device)
    new = step(model)
    for actual, expected in zip(xg.tree.leaves(new), [[-29, -28], 3, 4, [5]], strict=True):
        assert_equal(actual, expected)
    assert (list(nn.parameters(new)), new.rate) == (["weight"], 0.5)
    new.count += 1
    assert int(model.count) == 4
    assert_equal(model.weight, [1, 2])


def test_map_takes_the_gradient_as_its_first_tree_too(device):
    model = mixed(device)
    grads = xg.grad(lambda m: xp.sum(m.weight))(model)
    decayed = xg.tree.map(lambda g, p: g + p, grads, model)
    assert_equal(decayed.weight, [2, 3])
    assert decayed.count is decayed.frozen is decayed.table is None


def test_map_finds_a_tied_leaf_under_any_of_its_paths():
    cell = nn.Param(1.0)
    first, second = xg.tree.map(lambda p, g: p - g, [cell, cell], [None, 0.25])
    assert first is second
    assert float(first) == 0.75


def test_map_drops_no_value_of_a_tree_that_lacks_a_tie(device):
    cell, one, two = nn.Param(on(device, 5.0)), on(device, 1.0), on(device, 2.0)
    assert_equal(xg.tree.map(xp.subtract, [cell, cell], [one, on(device, 1.0)])[1], 4)
    with pytest.raises(ValueError, match="'0' is tied, but has 2 values"):
        xg.tree.map(xp.subtract, [cell, cell], [one, two])


def test_a_mapped_step_is_differentiable(device, maybe_jit):
    def loss(model):
        return model.w**2

    def after_a_step(model, rate):
        return loss(xg.tree.map(lambda p, g: p - rate * g, model, xg.grad(loss)(model)))

    model = Bag(w=nn.Param(on(device, 3.0)))
    by_model, by_rate = maybe_jit(xg.grad(after_a_step, argnums=(0, 1)))(model, 0.1)
    assert_close(by_model.w, 2 * 3 * 0.8**2)
    assert_close(by_rate, -4 * 9 * 0.8)


def test_map_matches_by_path_and_names_differences():
    assert xg.tree.map(lambda a, b: a - b, {"a": 1, "b": 2}, {"b": 2, "a": 1}) == {"a": 0, "b": 0}
    with pytest.raises(ValueError, match=r"lacks 'b\.0' and also has 'c'"):
        xg.tree.map(lambda a, b: a, {"a": 1, "b": [2]}, {"a": 1, "c": 2})


def test_ravel_covers_the_trainable_leaves(device):
    model = mixed(device)
    vector, unravel = xg.tree.ravel((model, model.weight, on(device, [[7.0]], np.float32)))
    assert_equal(vector, [1, 2, 7])
    new, tied, plain = unravel(vector * 2)
    assert tied is new.weight
    assert_equal(tied, [2, 4])
    assert (float(new.frozen), int(new.count)) == (3, 4)
    assert is_native(plain, device)
    assert xg.to_numpy(plain).dtype == np.float32
    assert_equal(xg.grad(lambda v: xp.sum(unravel(v)[0].weight ** 2))(vector), [2, 4, 0])
    with pytest.raises(ValueError, match="length 3"):
        unravel(vector[:2])


WALKS = {
    "to_device": lambda tree: xg.to_device(tree, "cpu"),
    "to_numpy": xg.to_numpy,
    "astype": lambda tree: xg.astype(tree, xp.float32),
    "stop_gradient": xg.stop_gradient,
    "leaves": xg.tree.leaves,
    "map": lambda tree: xg.tree.map(abs, tree),
    "state_dict": xg.state_dict,
    "grad": xg.grad(lambda tree: 0.0),
    "result of jvp": lambda tree: xg.jvp(lambda x: tree, (1.0,), (1.0,)),
    "result of vjp": lambda tree: xg.vjp(lambda x: tree, 1.0),
    "Optimizer": lambda tree: optim.Optimizer(tree, optim.sgd()),
}


@pytest.mark.parametrize("walk", WALKS.values(), ids=WALKS)
def test_arrays_that_the_walk_would_miss_are_refused(walk):
    for tree in [
        [SimpleNamespace(w=np.ones(2))],
        [Record(w=np.ones(2))],
        Bag(layers=deque([nn.Linear(1, 1)])),
        Bag(extra=SimpleNamespace(w=nn.Param(1.0))),
    ]:
        with pytest.raises(TypeError, match=r"xg\.tree\.register"):
            walk(tree)


@pytest.mark.parametrize("transform", [xg.jit, lambda f: xg.vmap(xg.jit(f))])
def test_a_layer_hidden_in_a_transform_is_not_left_untrained(transform):
    layer = nn.Linear(1, 1)
    with pytest.raises(TypeError, match="Linear inside the function 'f'"):
        optim.Optimizer(Bag(f=transform(layer), w=nn.Param(1.0)), optim.sgd())
    assert len(xg.tree.leaves(Bag(f=transform(layer), layer=layer))) == 2


def test_ravel_gives_real_leaves_back_beside_complex_ones():
    vector, unravel = xg.tree.ravel([np.array([1.0]), np.array([2j])])
    real, imaginary = unravel(2 * vector)
    assert (real.dtype, real[0], imaginary[0]) == (np.float64, 2, 4j)


def test_a_structure_can_be_pickled():
    layer = nn.Linear(1, 1)
    leaves, treedef = xg.tree.flatten({"a": layer, "b": [layer]})
    tree = xg.tree.unflatten(pickle.loads(pickle.dumps(treedef)), leaves)
    assert tree["a"] is tree["b"][0]
    assert_equal(tree["a"].weight, layer.weight)


def test_map_takes_its_function_first():
    with pytest.raises(TypeError, match="a function, then trees"):
        xg.tree.map([1.0], abs)


@pytest.mark.parametrize("use", [xp.asarray, nn.Param, xg.jit(len), xg.vmap(len)])
def test_a_list_that_contains_itself_raises(use):
    rows = []
    rows += [rows, rows]
    with pytest.raises(ValueError, match="contains itself"):
        use(rows)


def test_a_module_may_keep_any_other_object():
    config = SimpleNamespace(sizes=np.array([1, 2]))
    assert xg.to_device(Bag(config=config), "strict").config is config


def test_a_tree_that_contains_itself_raises():
    model = Bag(child=Bag())
    model.child.parent = model
    with pytest.raises(ValueError, match=r"itself at 'child\.parent'"):
        xg.tree.leaves(model)


def test_a_very_deep_tree_raises_no_recursion_error():
    tree = 1.0
    for depth in range(1, 2000):
        tree = [tree]
        if depth == 150:
            assert xg.tree.leaves(xg.grad(lambda t: xg.tree.leaves(t)[0])(tree)) == [1]
    with pytest.raises(ValueError, match="levels deep"):
        xg.tree.leaves(tree)


@pytest.mark.parametrize("use", [nn.parameters, xg.state_dict, WALKS["Optimizer"]])
def test_two_leaves_cannot_share_a_name(use):
    with pytest.raises(ValueError, match=r"'a\.b'"):
        use({"a.b": nn.Param(1.0), "a": {"b": nn.Param(2.0)}})
