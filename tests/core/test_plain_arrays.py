"""Arrays with a unit, a mask or their own arithmetic are refused wherever they enter."""

import array_api_strict
import numpy as np
import pytest
from jitting import listed

import xpgrad as xg
from xpgrad import nn, xp

PLAIN = np.array([[1.0, 2.0], [3.0, 4.0]])
pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")


class WithUnit(np.ndarray):
    """As the quantities of astropy and unyt."""

    unit = "deg"


class Modular(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs):
        return ufunc(*map(np.asarray, inputs)) % 5


class Quantity:
    """As pint's, which wraps an array."""

    def __init__(self, magnitude):
        self.magnitude = magnitude

    @property
    def units(self):
        return "deg"

    def __array__(self, dtype=None, copy=None):
        return self.magnitude


class Masked:
    """As marray's, which follows the standard."""

    def __init__(self, data):
        self.data, self.shape, self.dtype = data, data.shape, array_api_strict.float64
        self.device = array_api_strict.Device()

    @property
    def mask(self):
        return self.data > 3

    def __array_namespace__(self, api_version=None):
        return array_api_strict


MEANINGFUL = {
    "matrix": lambda: np.matrix(PLAIN),
    "masked": lambda: np.ma.array(PLAIN, mask=PLAIN > 3),
    "unit": lambda: PLAIN.view(WithUnit),
    "ufunc": lambda: PLAIN.view(Modular),
    "wrapper": lambda: Quantity(PLAIN),
    "standard": lambda: Masked(PLAIN),
}


def warm(x):
    f = xg.jit(xp.sin)
    f(PLAIN)
    return f(x)


def assigned(x):
    nn.Param(PLAIN).value = x


ENTRIES = {
    "jit": warm,
    "closure": lambda x: xg.jit(lambda y: xp.add(y, x))(PLAIN),
    "grad": xg.grad(xp.sum),
    "vmap": xg.vmap(xp.sin),
    "xp": xp.mean,
    "list": lambda x: xp.asarray([x, x]),
    "layer": lambda x: nn.Linear(2, 2)(x),
    "loss": lambda x: nn.mse_loss(PLAIN, x),
    "Param": nn.Param,
    "assignment": assigned,
    "callback": lambda x: xg.callback(lambda _: x, PLAIN, PLAIN),
    "loader": lambda x: list(xg.DataLoader({"x": x}, 2)),
    "to_device": lambda x: xg.to_device(x, "strict"),
    "state_dict": lambda x: xg.state_dict({"x": x}),
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("kind", MEANINGFUL)
def test_meaning_is_not_stripped(entry, kind):
    # To a tree, a wrapper is an object that hides an array.
    errors = (TypeError, ValueError, xg.TraceError) if kind == "wrapper" else TypeError
    with pytest.raises(errors, match=r"test_plain_arrays\.py"):
        ENTRIES[entry](MEANINGFUL[kind]())


def test_a_duration_is_not_taken_for_an_integer():
    with pytest.raises(TypeError, match="timedelta"):
        xp.asarray(np.timedelta64(3, "ns"))


@pytest.mark.filterwarnings("ignore:.*prototype stage")
def test_a_masked_tensor_is_refused(torch):
    with pytest.raises(TypeError, match="MaskedTensor"):
        xp.mean(torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])))


class Labelled(np.ndarray):
    label, unit = "samples", None


class Table:
    """As a data frame, with a method `mask` and a column called "units"."""

    def __init__(self):
        self.units = PLAIN[0]

    def mask(self):
        return self

    def __array__(self, dtype=None, copy=None):
        return PLAIN


def test_harmless_subclasses_and_wrappers_are_taken(tmp_path, maybe_jit):
    mapped = np.memmap(tmp_path / "x", np.float64, "w+", shape=PLAIN.shape)
    mapped[:] = PLAIN
    for x in (mapped, PLAIN.view(Labelled)):
        assert listed(maybe_jit(xp.sum)(x)) == 10
    assert float(xp.sum(Table())) == 10


def test_a_torch_parameter_is_taken(torch, maybe_jit):
    parameter = torch.nn.Parameter(torch.tensor(PLAIN), requires_grad=False)
    assert listed(maybe_jit(xp.sum)(parameter)) == 10
