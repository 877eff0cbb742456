"""The function that is checked, and how to run it so that nothing is left changed."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from xpgrad import xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.backend import Native
from xpgrad.core.boundary import boxed, reboxed
from xpgrad.core.context import context, scoped
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.interrupts import block
from xpgrad.core.transactions.transaction import Transaction
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.roles import ScalingRecord
from xpgrad.core.tree.structure import Flat, Path, dotted
from xpgrad.core.values import Trace, Value, from_host
from xpgrad.jit import jit
from xpgrad.ops.complex_parts import imag, real
from xpgrad.ops.movement import transfer
from xpgrad.transforms.ad.base import split_aux
from xpgrad.transforms.ad.reverse import grad
from xpgrad.transforms.arguments import leaf_value

#: Host arrays by name: "value", "gradient of 0.weight" and so on.
Results: TypeAlias = dict[str, Native]
#: The most characters that are quoted of an error.
_LONGEST = 400


class _Sandbox(Transaction):
    """Shows every cell and closed-over array as on one device. It is never committed."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device

    def place(self, device: Device) -> Device:
        return device if device is NOWHERE else self._device

    def admit(self, value: Value) -> Value:
        return transfer(value, self.place(value.device))


@block
def sandboxed(device: Device) -> Iterator[Transaction]:
    """Puts cells, closed-over arrays and new arrays on `device`, and discards all writes."""
    sandbox = _Sandbox(device)
    # A hook would keep jit from compiling.
    with scoped(device=device, hook=None), sandbox.active():
        yield sandbox


@block
def host_randomness_kept() -> Iterator[None]:
    """Restores the global generators of NumPy and Python."""
    numpys, pythons = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpys)
        random.setstate(pythons)


def generator(*key: int) -> np.random.Generator:
    """A generator with a fixed, unusual seed: a common one could repeat the user's own data."""
    return np.random.default_rng([0x9E3779B9, 0x7F4A7C15, *key])


def _projected(tree: Any, skips_infinities: bool) -> Array:
    """One scalar that depends on every floating leaf, by fixed random weights.

    A plain sum would not do: that of a softmax has no gradient, whatever the rules.
    """
    rng = generator()
    values = [x for x in map(leaf_value, Flat(tree).leaves) if dtypes.is_inexact(x.dtype)]
    values = [part for x in values for part in ([real(x), imag(x)] if x.dtype.kind == "c" else [x])]
    if skips_infinities:
        values = [xp.where(xp.isinf(Array(x)), 0, Array(x))._read() for x in values]
    if len(values) == 1 and not values[0].shape:
        return Array(values[0])
    terms = (Array(x * from_host(rng.normal(size=x.shape), x.dtype)) for x in values)
    return sum(map(xp.sum, terms), xp.zeros((), dtype=values[0].dtype if values else None))


def _labels(paths: Sequence[Path]) -> list[str]:
    """A name for each leaf. Where dotted paths collide, their keys are quoted."""
    counts = Counter(map(dotted, paths))
    names = [dotted(p if counts[dotted(p)] == 1 else tuple(map(repr, p))) for p in paths]
    return [f"{x} #{n}" if names.index(x) < n else x for n, x in enumerate(names)]


def _named(tree: Any, name: str) -> dict[str, Array]:
    flat = Flat(tree)
    names = (f"{name} {label}" if label else name for label in _labels(flat.paths))
    return {name: Array(leaf_value(x)) for name, x in zip(names, flat.leaves)}


def one_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:_LONGEST]}{'...' * (len(line) > _LONGEST)}"


def are_alike(first: Results, second: Results) -> bool:
    """Whether two runs of the same code gave the same numbers, to rounding."""
    return first.keys() == second.keys() and all(
        x.shape == y.shape and np.allclose(x.astype(complex), y.astype(complex), 1e-4, 0, True)
        for x, y in zip(first.values(), second.values())
    )


@dataclass(frozen=True)
class CheckedFunction:
    f: Callable[..., Any]
    args: Sequence[Any]
    #: The positions of the arguments to differentiate by.
    chosen: tuple[int, ...]
    has_aux: bool = False
    #: Whether infinite elements of the result, as a mask leaves them, get no cotangent.
    skips_infinities: bool = False
    #: What each cell that has been written is called.
    _cells: dict[Cell, str] = field(default_factory=dict)
    #: Cells of this level or deeper were made by the function itself.
    _level: int = field(default_factory=lambda: Trace().level)

    def scalar(self, *args: Any) -> tuple[Array, dict[str, Array]]:
        """The scalar to differentiate, and all that the function returned, by name."""
        out, aux = split_aux(self.f(*args), self.has_aux)
        return _projected(out, self.skips_infinities), _named(out, "value") | _named(aux, "aux")

    def written(self) -> dict[str, Array]:
        """The cells that any run has written, since `jit` drops a write that changes nothing."""
        sandbox = context.transaction
        assert sandbox is not None
        cells = [x for x in sandbox.written if x._level < self._level and x._place() is not NOWHERE]
        cells = [x for x in cells if not isinstance(x, ScalingRecord)]
        if any(x not in self._cells for x in cells):
            flat = Flat(tuple(self.args))
            paths = [(f"argument {n}", *rest)[not n and bool(rest) :] for n, *rest in flat.paths]
            labels = {id(x): label for x, label in zip(flat.leaves, _labels(paths))}
            for x in cells:
                self._cells.setdefault(x, labels.get(id(x), f"closed over #{len(self._cells) + 1}"))
        return {f"state {name}": Array(sandbox.read(x).detach()) for x, name in self._cells.items()}

    def gradient_names(self, paths: Sequence[tuple[Any, ...]]) -> list[str]:
        """What to call the gradients of leaves, by their paths among the chosen arguments."""
        spelled = [
            (f"argument {self.chosen[first]}", *rest)[len(self.chosen) == 1 and bool(rest) :]
            for first, *rest in paths
        ]
        return [f"gradient of {label}" for label in _labels(spelled)]

    def derivative(self) -> CheckedFunction:
        """The function whose value is this one's gradient."""
        gradient = grad(self.scalar, self.chosen, has_aux=True)
        return CheckedFunction(gradient, self.args, self.chosen, has_aux=True)

    @block
    def on(self, device: Device) -> Iterator[Sequence[Any]]:
        """Yields the arguments on `device`. Afterwards cells and randomness are as they were."""
        flat = Flat(tuple(self.args))
        with host_randomness_kept(), sandboxed(device) as sandbox:

            def moved(x: Any) -> Any:
                return reboxed(x, sandbox.admit(x._read())) if isinstance(x, Array) else boxed(x)

            yield flat.update([moved(x) for x in flat.leaves])

    def _outcome(self, gradients: Any, results: dict[str, Any]) -> Results:
        flat = Flat(gradients)
        results = results | self.written() | dict(zip(self.gradient_names(flat.paths), flat.leaves))
        return {name: leaf_value(x).host("Checking") for name, x in results.items()}

    def calls(self, device: Device, compiled: bool) -> list[Results]:
        """One eager call, or two compiled ones: from the second on, a GPU replays a graph."""
        function, outcomes = self.derivative().f, []
        with self.on(device) as args:
            sandbox = context.transaction
            assert sandbox is not None
            for call in [jit(function)] * 2 if compiled else [function]:
                outer = sandbox.begin_call()
                outcomes.append(self._outcome(*call(*args)))
                sandbox.end_call(outer, failed=True)  # Each starts from the same cells.
        return outcomes

    def run(self, device: Device, compiled: bool) -> Results:
        return self.calls(device, compiled)[0]
