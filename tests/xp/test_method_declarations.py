"""`core/methods.py` declares for editors the very methods that `xp` installs."""

import inspect

import xpgrad as xg
from xpgrad.core import methods
from xpgrad.xp._methods import Methods


def declarations():
    """The class as it is written, before `xp` replaces its members."""
    namespace = {}
    exec(inspect.getsource(methods), namespace)
    return members(namespace["ArrayMethods"])


def members(cls):
    return {name: x for name, x in vars(cls).items() if callable(x) or isinstance(x, property)}


def test_every_method_is_declared_and_every_declaration_is_implemented():
    def is_stub(x):
        """Whether its body, like that of `lambda: None`, only returns a constant."""
        code = (x.fget if isinstance(x, property) else x).__code__
        return len(code.co_code) == len((lambda: None).__code__.co_code)

    stubs = {name for name, x in declarations().items() if is_stub(x)}
    only_numpy_calls = {"__array_function__", "__array_ufunc__"}
    assert stubs == members(Methods).keys() - only_numpy_calls


def test_the_declared_parameters_are_the_real_ones():
    def parameters(function):
        found = list(inspect.signature(function).parameters.values())[1:]
        # `var` and `std` pass this one on to the standard's function, and do not show it.
        return [(x.name, x.default) for x in found if x.name != "correction"]

    for name, declared in declarations().items():
        if callable(declared) and not name.startswith("__"):
            assert parameters(declared) == parameters(getattr(xg.Array, name)), name


def test_help_shows_the_declared_docstrings():
    assert xg.Array.ravel.__doc__ == "A 1-d view."
    assert xg.Array.T.__doc__ == "The array with its axes reversed."
