"""What lies in a tree where the walk does not go is refused by all, or is a constant to all."""

import argparse
import collections
import copy
import functools
import gc
import logging
import queue
import types
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from helpers import assert_close, assert_equal, assert_state, on, state

import xpgrad as xg
from xpgrad import nn, optim, xp
from xpgrad.core.tree import hidden


class Net(nn.Module):
    def __init__(self, extra=None):
        self.layer = nn.Linear(2, 2)
        self.extra = extra

    def forward(self, x):
        return self.layer(x)

    def twice(self, x):
        return self.layer(self.layer(x))


class Caller:
    def __init__(self, f):
        self.f = f

    def __call__(self, x):
        return self.f(x)


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


class Record(dict):
    __getattr__ = dict.__getitem__


class Registered(Slotted):
    __slots__ = ()


xg.tree.register(Registered, lambda node: ((), node.x), lambda extra, _: Registered(extra))


def nested(x, depth=1200):
    for _ in range(depth):
        x = SimpleNamespace(x=x)
    return x


def in_objects(x):
    array = np.empty(1, object)
    array[0] = x
    return array


def in_queue(x):
    waiting = queue.Queue()
    waiting.put(x)
    return waiting


def in_a_script(layer):
    return eval("lambda x: layer(x)", {"layer": layer})


def in_a_cycle(layer):
    ring = SimpleNamespace(layer=layer)
    ring.ring = ring
    return ring


def on_an_ordered_dict(layer):
    holder = collections.OrderedDict()
    holder.extra = layer
    return holder


HIDING = {
    "jit": xg.jit,
    "grad of vmap": lambda layer: xg.grad(xg.vmap(layer)),
    "checkpoint": lambda layer: xg.checkpoint(layer.forward),
    "custom_vjp": xg.custom_vjp,
    "cache": functools.cache,
    "partial": functools.partial,
    "partial's keyword": lambda layer: functools.partial(nn.linear, weight=layer.weight),
    "closure": lambda layer: lambda x: layer(x),
    "closure's attribute": lambda layer: lambda x: x @ layer.weight.T,
    "inner closure": lambda layer: lambda xs: [layer(x) for x in xs],
    "default": lambda layer: lambda x, f=layer: f(x),
    "global": in_a_script,
    "method": lambda layer: Net(layer).twice,
    "built-in method": lambda layer: [layer].pop,
    "callable": Caller,
    "class attribute": lambda layer: type("Holder", (), {"layer": layer})(),
    "namespace": lambda layer: SimpleNamespace(layer=layer),
    "deep": nested,
    "wide": lambda layer: Slotted([*range(5000), layer]),
    "cycle": in_a_cycle,
    "set": lambda layer: {layer},
    "key": lambda layer: Slotted({layer: 1}),
    "key of a dict": lambda layer: {layer: 1},
    "factory": lambda layer: collections.defaultdict(lambda: layer),
    "extra of a registered type": lambda layer: Registered(("layer", layer)),
    "dict subclass": lambda layer: collections.Counter(layer=layer),
    "proxy of a dict": lambda layer: types.MappingProxyType({"layer": layer}),
    "generator": lambda layer: (x for x in [layer]),
    "iterator": lambda layer: iter([layer]),
    "queue": in_queue,
    "object array": in_objects,
}


def total(model, x):
    return xp.sum(model(x))


def operations(path, x):
    """All that goes through a whole model."""
    xg.save(path, Net())
    opt = optim.Optimizer(Net(), optim.sgd(0.1))
    return [
        lambda model: xg.save(path, {"model": model, "epoch": 3}),
        lambda model: xg.load(path, like=model),
        lambda model: xg.load_state_dict(model, xg.load(path)),
        xg.state_dict,
        lambda model: xg.to_device(model, "strict"),
        lambda model: xg.astype(model, xp.float64),
        xg.to_numpy,
        xg.device_of,
        xg.stop_gradient,
        xg.tree.leaves,
        xg.tree.ravel,
        lambda model: xg.tree.map(abs, model),
        nn.parameters,
        nn.freeze,
        nn.unfreeze,
        nn.Module.modules,
        nn.Module.children,
        lambda model: model.apply(repr),
        lambda model: optim.Optimizer(model, optim.sgd(0.1)),
        optim.EMA,
        lambda model: xg.grad(total)(model, x),
        lambda model: xg.fit(model, opt, total, [x], progress=False),
    ]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("hide", HIDING.values(), ids=HIDING)
def test_a_hidden_layer_is_refused_by_all_with_its_path(hide, path):
    model, every = Net(hide(nn.Linear(2, 2))), operations(path, np.ones(2, np.float32))
    before = path.read_bytes()
    for operation in every:
        with pytest.raises(TypeError, match=r"cannot see .*extra(.<\w+>)?' \(test|no dtype object"):
            operation(model)
    assert path.read_bytes() == before


@pytest.mark.parametrize("hide", HIDING.values(), ids=HIDING)
def test_a_hidden_model_is_not_saved_as_nothing(hide, path):
    with pytest.raises(TypeError, match=r"save cannot see .* 'model(.<\w+>)?'"):
        xg.save(path, {"model": hide(nn.Linear(2, 2)), "epoch": 3})
    assert not path.exists()


@pytest.mark.parametrize("name", ["jit", "closure", "callable", "namespace"])
def test_a_hidden_layer_is_refused_with_or_without_jit(device, maybe_jit, name):
    layer = xg.to_device(nn.Linear(2, 2), device)
    model = xg.to_device(Net(), device)
    model.extra = HIDING[name](layer)
    with pytest.raises(TypeError, match=r"cannot see the Linear inside .*extra'"):
        maybe_jit(xg.grad(total))(model, on(device, [1.0, 2.0], np.float32))


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.PReLU()], ids=repr)
def test_eval_leaves_no_hidden_layer_training(layer):
    model = Net(functools.partial(layer))
    with pytest.raises(TypeError, match=r"eval cannot see the \w+ inside the partial 'extra'"):
        model.eval()
    assert model.training


def test_a_layer_set_as_an_attribute_of_a_container_is_refused():
    with pytest.raises(TypeError, match=r"'extra\.extra'"):
        xg.state_dict(Net(on_an_ordered_dict(nn.Linear(2, 2))))


def test_layers_kept_by_the_class_are_refused():
    class Shared(Net):
        layers = [nn.Linear(2, 2)]  # noqa: RUF012

    with pytest.raises(TypeError, match="inside the list 'layers'"):
        optim.Optimizer(Shared(), optim.sgd(0.1))


def test_a_deep_copy_whose_function_uses_the_original_is_not_trained():
    model = Net()
    model.extra = lambda x: model.layer(x)
    with pytest.raises(TypeError, match="function 'extra'"):
        optim.Optimizer(copy.deepcopy(model), optim.sgd(0.1))


def foreign(name):
    if name == "sparse":
        return scipy.sparse.eye_array(2, format="csr")
    if name == "torch":
        return pytest.importorskip("torch").nn.Linear(2, 2)
    return getattr(pytest.importorskip("pandas"), name)([1.0, 2.0])


@pytest.mark.parametrize("name", ["sparse", "torch", "Series", "DataFrame"])
def test_the_data_of_other_libraries_is_refused(name, path):
    x = foreign(name)
    for tree in [{"extra": x, "w": nn.Param(1.0)}, Net(x)]:
        for operation in operations(path, None)[:11]:
            with pytest.raises(TypeError, match=r"cannot see .*the \w+ '.*extra'"):
                operation(tree)


@pytest.mark.parametrize("hide", [Caller, lambda w: functools.partial(np.dot, w), nested])
def test_arrays_in_an_object_outside_every_module_are_refused(hide, path):
    with pytest.raises(TypeError, match=r"cannot see the arrays inside the \w+ 'model'"):
        xg.save(path, {"model": hide(np.ones(2)), "epoch": 3})


@pytest.mark.parametrize(
    "x",
    [np.random.default_rng(0), iter(range(3)), {1, 2}, collections.deque([[0.5]])],
    ids=lambda x: type(x).__name__,
)
def test_other_state_is_not_saved_as_nothing(x, path):
    with pytest.raises(TypeError, match="'x' cannot be saved"):
        xg.save(path, {"x": x, "epoch": 3})
    assert xg.to_device({"x": x}, "cpu")["x"] is x


def ordinary():
    table, options, relu = np.arange(3.0), Record(scale=2), nn.ReLU()
    loader, other = xg.DataLoader(np.ones((4, 2))), Net()
    return [
        SimpleNamespace(sizes=np.array([1, 2]), rate=0.1, folder=Path("runs")),
        SimpleNamespace(vocabulary={str(n): n for n in range(100)}),
        logging.getLogger("model"),
        Registered((table, "name")),
        Record(scale=2),
        np.random.default_rng(0),
        *(nn.gelu, np.tanh, nn.Linear, xp.float32, xg.jit(nn.relu), {"a", "b"}),
        functools.partial(nn.leaky_relu, negative_slope=0.1),
        lambda step: table[step] / len(loader),
        lambda x: options.scale * relu(x),
        lambda x: x * other.layer.in_features,
    ]


def test_a_model_may_keep_what_has_no_cells(path):
    model = Net(ordinary())
    logging.getLogger("model").addHandler(handler := logging.Handler())
    handler.records = [nn.Linear(1, 1)]
    for operation in operations(path, np.ones(2, np.float32))[1:]:
        operation(model)
    model.extra[2].removeHandler(handler)
    xg.save(path, model.eval())
    assert list(xg.load(path)) == ["layer.weight", "layer.bias"]
    assert_state(xg.load(path, like=Net(ordinary())), state(model))


BORROWING = ["jit", "partial", "closure", "global", "callable", "namespace", "closure's attribute"]


@pytest.mark.parametrize("name", BORROWING)
def test_what_refers_to_the_tree_is_trained_and_saved_in_place(device, maybe_jit, name, path):
    model, x = xg.to_device(Net(), device), on(device, [1.0, 2.0], np.float32)
    model.extra = HIDING[name](model.layer)
    opt, before = optim.Optimizer(model.eval(), optim.sgd(1.0)), state(model)
    xg.save(path, {"model": model, "fast": xg.jit(model)})
    grads = maybe_jit(xg.grad(total))(model, x)
    opt.update(model, xg.tree.map(lambda g: 2 * g, grads))
    assert_close(model.layer.bias, before["layer.bias"] - 2)
    xg.load_state_dict({"model": model}, xg.load(path))
    assert_state(model, before)
    with pytest.raises(TypeError, match="left behind"):
        grads.extra(x)
    with pytest.raises(TypeError, match="'extra' would use the original"):
        xg.to_device(model, "cpu")


@pytest.mark.parametrize("refer", [weakref.ref, weakref.proxy])
def test_a_weak_reference_to_the_parent_is_not_copied(refer):
    model = Net(Net())
    model.extra.extra = refer(model)
    assert list(nn.parameters(model.extra.eval())) == ["layer.weight", "layer.bias"]
    with pytest.raises(TypeError, match=r"'extra\.extra' would use the original"):
        xg.to_device(model, "cpu")


def test_a_part_may_use_the_rest_of_its_model():
    class Tied(nn.Module):
        def __init__(self):
            self.width = 2
            self.body = nn.Sequential(nn.Linear(2, 2), lambda x: x.reshape(-1, self.width))
            self.head = nn.Sequential(lambda x: self.last(x))
            self.last = nn.Linear(2, 1)

        def forward(self, x):
            return self.head(self.body(x))

    model, batches = Tied(), [np.ones((3, 2), np.float32)]
    nn.freeze(model.body)
    opt, before = optim.Optimizer(model, optim.sgd(1.0)), state(model)
    xg.fit(model, opt, total, batches, validation=batches, progress=False)
    assert_close(model.last.bias, before["last.bias"] - 3)


def test_a_function_that_holds_a_model_passes_through_transforms(device, maybe_jit):
    layer = xg.to_device(nn.Linear(1, 1, bias=False), device)
    layer.weight[...] = 3.0
    xs = on(device, [[1.0], [2.0]], np.float32)
    for f in [lambda x: layer(x), xg.jit(layer), Caller(layer)]:
        assert_equal(maybe_jit(xg.grad(lambda x, f: xp.sum(f(x))))(xs, f), [[3], [3]])
        assert_equal(maybe_jit(xg.vmap(lambda x, f: f(x), (0, None)))(xs, f), [[3], [6]])
        scanned = maybe_jit(lambda f, xs: xg.scan(lambda f, x: (f, f(x)), f, xs)[1])
        assert_equal(scanned(f, xs), [[3], [6]])


def test_jit_refuses_arrays_at_any_depth():
    with pytest.raises(xg.TraceError, match=r"tree\.register"):
        xg.jit(lambda x: 0)(nested(np.ones(2), 20))


def test_grad_does_not_read_through_a_vocabulary(monkeypatch):
    def counted(x, parts=()):
        sizes.append(len(found := contents(x, parts)))
        return found

    sizes, contents = [], hidden.contents
    monkeypatch.setattr(hidden, "contents", counted)
    model = Net(SimpleNamespace(vocabulary={str(n): n for n in range(50_000)}))
    xg.grad(total)(model, np.ones(2, np.float32))
    assert 0 < sum(sizes) < 100 or gc.is_tracked(model.extra.vocabulary)  # As from Python 3.14.


@pytest.mark.parametrize("keep", [Slotted, Caller, lambda table: lambda x: x @ table])
def test_a_file_does_not_pretend_to_restore_constants(device, keep, path):
    table = np.random.default_rng(0).normal(size=(2, 2))
    model = Net(keep(on(device, table)))
    xg.save(path, model)
    assert_state(xg.load(path, like=Net(keep(table * (1 + 1e-7)))), state(model))
    with pytest.raises(xg.LoadError, match=r"float64\[2, 2\] in 'extra' had other values"):
        xg.load(path, like=(other := Net(keep(table.T))))
    xg.load_state_dict(other, xg.load(path))
    assert_state(other, state(model))


def test_a_file_does_not_pretend_to_restore_the_numbers_of_a_plain_object(path):
    def run(best, losses=(1.0,)):
        return {"stopper": SimpleNamespace(best=best, losses=losses, out=Path("a")), "epoch": 3}

    hash((saved := run(0.25))["stopper"].out)  # The path remembers it.
    xg.save(path, saved)
    assert xg.load(path, like=run(0.25)) == saved
    with pytest.raises(xg.LoadError, match=r"'stopper\.losses' was 1 numbers"):
        xg.load(path, like=run(0.25, []))
    with pytest.raises(xg.LoadError, match=r"'stopper\.best' was 0\.25, and is no number"):
        xg.load(path, like=run(None))


class Stopper:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@pytest.mark.parametrize("kind", [Stopper, Record])
def test_numbers_that_a_new_object_lacks_are_missed(kind, path):
    xg.save(path, {"stopper": kind(_best=0.25, wait=1, resume=None), "epoch": 3})
    like = {"stopper": kind(_best=0.25, wait=1, resume="run", more=2), "epoch": 0}
    assert xg.load(path, like=like)["epoch"] == xg.load(path, like={"epoch": 0})["epoch"] == 3
    with pytest.raises(
        xg.LoadError, match=r"(?s)_best' was 0.25, and is 1.*wait' was 1, and is no"
    ):
        xg.load(path, like={"stopper": kind(_best=1), "epoch": 0})


def test_a_run_is_resumed_with_another_command_line(path):
    xg.save(path, {"args": argparse.Namespace(epochs=3, resume=False), "epoch": 3})
    args = argparse.Namespace(epochs=5, resume=True)
    assert xg.load(path, like={"args": args, "epoch": 0}) == {"args": args, "epoch": 3}


def test_a_model_that_keeps_its_own_methods_can_be_printed():
    model = Net()
    model.extra = [model.twice, functools.partial(model.twice)]
    model.step = model.twice
    assert "step=<method Net.twice>" in str(model)
