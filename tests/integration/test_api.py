"""The public API is what api.txt says, and nothing else shows."""

import importlib
import inspect
import pickle
import pickletools
from importlib.metadata import version

import api
import numpy as np
import pytest
from helpers import assert_state, state

import xpgrad as xg
from xpgrad import nn, xp


def test_nothing_that_was_released_has_broken():
    assert api.broken(api.recorded(), api.current()) == []


def test_additions_have_been_recorded():
    assert api.current() == api.recorded(), "If they are meant, run: python tests/api.py"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("f(a)", "f(a, b=1, *, c=2)"),
        ("f(a)", "f(a=1)"),
        ("f(a, /)", "f(b)"),
        ("f(a, *, b=1, c=2)", "f(a, c=2, *, b=1)"),
        ("f(*xs, **more)", "f(*ys, a=1, **rest)"),
        ("jit(f).explain(*args)", "jit(f).explain(*args, wide=False)"),
    ],
)
def test_a_compatible_change_is_no_break(old, new):
    assert api.broken([old], [new, "g()"]) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("f(a)", "g(a)"),
        ("f(a)", "f(b)"),
        ("f(a)", "f(a, b)"),
        ("f(a)", "f(a, *, b)"),
        ("f(a)", "f(a, /)"),
        ("f(a)", "f(*, a)"),
        ("f(a=1)", "f(a)"),
        ("f(a=1)", "f(a=2)"),
        ("f(a, b=1)", "f(a)"),
        ("f(a, b=1)", "f(a, c=0, b=1)"),
        ("f(*xs)", "f(a=1, *xs)"),
        ("f(**more)", "f()"),
        ("x.size", "x.size()"),
        ("x.size()", "x.size"),
        ("E is a ValueError", "E is a RuntimeError"),
        ("$ xpgrad doctor --json [VALUE]", "$ xpgrad doctor --json VALUE"),
    ],
)
def test_a_break_is_seen(old, new):
    assert api.broken([old], [new]) == [old]


def test_a_break_cannot_be_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(api, "SNAPSHOT", tmp_path / "api.txt")
    api.SNAPSHOT.write_text(before := f"{api.HEADER}\nxpgrad.gone(x)\n")
    with pytest.raises(SystemExit, match=r"xpgrad\.gone"):
        api.main()
    assert api.SNAPSHOT.read_text() == before


@pytest.mark.parametrize("path", api.MODULES)
def test_a_module_shows_its_public_names_alone(path):
    module, starred = importlib.import_module(path), {}
    exec(f"from {path} import *", starred)
    assert starred.keys() - {"__builtins__"} == set(module.__all__)
    assert {name for name in dir(module) if name[:2] != "__"} <= set(module.__all__)
    assert set(module.__all__) <= set(dir(module))
    for name in module.__all__:
        if inspect.ismodule(member := starred[name]):
            assert member.__name__ in api.MODULES
        elif getattr(member, "__name__", None) == name:
            assert member.__module__ in api.MODULES
            assert pickle.loads(pickle.dumps(member)) is member


@pytest.mark.parametrize("cell", [nn.Param, nn.State])
def test_a_cell_has_every_member_of_an_array(cell):
    assert api.members(xg.Array).items() <= api.members(cell).items()


@pytest.mark.parametrize("protocol", [0, 2, pickle.HIGHEST_PROTOCOL])
def test_the_pickle_of_a_model_names_public_modules_alone(device, protocol):
    encoder = nn.TransformerEncoderLayer(4, 2, 8, activation=nn.gelu)
    model = nn.Sequential(nn.freeze(nn.Linear(2, 4)), nn.BatchNorm1d(4), encoder)
    tree = xg.to_device((model, xp.arange(3.0)), device)
    pickled = pickle.dumps(tree, protocol)
    words = {str(word).split(" ")[0] for _, word, _ in pickletools.genops(pickled)}
    assert {word for word in words if word.startswith("xpgrad")} == {"xpgrad", "xpgrad.nn"}
    copy = pickle.loads(pickled)
    assert_state(copy, state(tree))
    assert xg.device_of(copy) == device
    assert nn.parameters(copy).keys() == nn.parameters(tree).keys()


def test_a_device_is_made_from_its_name(device):
    found = xg.device_of(xg.to_device(np.ones(1), device))
    assert xg.Device(device.upper()) is eval(repr(found), vars(xg)) is found
    with pytest.raises(xg.DeviceError, match="There is no device 'abacus:x'"):
        xg.Device("abacus:x")


def test_the_dtypes_of_a_device_are_those_that_it_holds():
    pytest.importorskip("torch")
    info = xp.__array_namespace_info__()
    assert list(info.dtypes(device="torch", kind="unsigned integer")) == ["uint8"]
    assert len(info.dtypes(kind="unsigned integer")) == 4


def test_the_version():
    assert xg.__version__ == version("xpgrad")


def test_nn_functional_has_the_functions_of_nn():
    from xpgrad.nn import functional

    others = {"freeze", "unfreeze", "parameters", "init"}
    assert set(functional.__all__) == {name for name in nn.__all__ if name.islower()} - others
    assert all(getattr(functional, name) is getattr(nn, name) for name in functional.__all__)
