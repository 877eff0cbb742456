"""What a fault is, and the ways to plant one."""

import inspect
import textwrap
from collections.abc import Callable
from operator import attrgetter
from pkgutil import resolve_name
from typing import NamedTuple

from xpgrad.compiler.kernel.scalars import Math
from xpgrad.core.devices import resolve
from xpgrad.core.values import PRIMITIVES


class Fault(NamedTuple):
    name: str
    #: Takes a `pytest.MonkeyPatch`.
    plant: Callable
    #: Cases with this in their names are tried first. It saves time, and decides nothing.
    near: str
    #: The model that runs into it, and the public function in which it lies.
    model: str = ""
    op: str = ""
    #: The order of derivative at which it shows.
    order: int = 1


def rule(primitive, **attributes):
    """Other derivatives, or another batching rule, on every device."""

    def plant(patch):
        for name, value in attributes.items():
            patch.setattr(PRIMITIVES[primitive], name, value)

    return plant


def kernel(primitive, function, device="cpu"):
    """An override in one device's backend. `function` works on NumPy arrays."""

    def plant(patch):
        backend = resolve(device).backend

        def run(*operands, **params):
            hosts = [x if device == "cpu" else backend.download(x) for x in operands]
            return backend.upload(function(*hosts, **params))

        patch.setattr(backend, "overrides", {**backend.overrides, primitive: run})

    return plant


def edit(place, old, new):
    """A change to the source of a function, such as "nn.functional.losses:huber_loss".

    A module is within xpgrad, unless its name starts with that of a backend.
    """

    def plant(patch):
        module, _, name = place.partition(":")
        module = module if module.startswith("xpgrad_") else f"xpgrad.{module}"
        function = inspect.unwrap(attrgetter(name)(resolve_name(f"{module}:")))
        source = textwrap.dedent(inspect.getsource(function))
        assert source.count(old) == 1, f"{place} no longer has {old!r} once"
        padding = "\n" * (function.__code__.co_firstlineno - 1)
        compiled = compile(padding + source.replace(old, new), inspect.getfile(function), "exec")
        (code,) = (x for x in compiled.co_consts if getattr(x, "co_name", "") == function.__name__)
        patch.setattr(function, "__code__", code)

    return plant


def edited(name, near, place, old, new):
    return Fault(name, edit(place, old, new), near)


def compiled(name, wrong):
    """`wrong(apply, *operands)` in place of one operation on floats, in generated code alone."""

    def plant(patch):
        apply = Math.apply

        def faulty(m, op, *operands):
            kinds = {x.dtype.kind for x in operands if hasattr(x, "dtype")}
            if op == name and kinds == {"f"}:
                return wrong(lambda *args: apply(m, *args), *operands)
            return apply(m, op, *operands)

        patch.setattr(Math, "apply", faulty)

    return plant


def entry(table, key, value):
    return lambda patch: patch.setitem(table, key, value)
