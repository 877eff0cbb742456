"""The compiled steps of `fit`. They keep their totals on the device, so the host need not wait."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from xpgrad import nn, random, xp
from xpgrad.compiler.jit import jit
from xpgrad.core import dtypes
from xpgrad.core.array import Array, Key
from xpgrad.core.boundary import first_device
from xpgrad.core.cells import State
from xpgrad.core.context import context
from xpgrad.core.devices import NOWHERE
from xpgrad.core.errors import NonFiniteError, located
from xpgrad.core.structure import Flat
from xpgrad.data import DataLoader
from xpgrad.fitting.diagnosis import causes
from xpgrad.ops.elementwise import where
from xpgrad.optim import Optimizer
from xpgrad.transforms.reverse import grad

#: Called as `measure(model, *batch)`: a loss or a metric.
Measure: TypeAlias = Callable[..., Any]

#: The host looks at the totals when it has queued this many steps, has kept this many numbers of
#: their batches, or has let this many seconds pass.
_MOST_STEPS, _MOST_NUMBERS, _LONGEST = 64, 2**26, 0.25


def _arguments(batch: Any) -> tuple[Any, ...]:
    return tuple(batch) if isinstance(batch, (tuple, list)) else (batch,)


def _shapes(batch: Any) -> list[tuple[int, ...]]:
    return [x.shape for x in Flat(batch).leaves if getattr(x, "shape", ())]


class _Tally(nn.Module):
    """Means over the samples of many batches."""

    def __init__(self, names: Iterable[str], model: Any) -> None:
        zero = xp.zeros((), device=first_device(Flat(model).leaves))
        self.totals = {name: State(zero) for name in names}
        self.samples, self.steps = State(zero), State(zero)

    def add(self, values: Mapping[str, Any], batch: Any) -> None:
        size = next((shape[0] for shape in _shapes(batch)), 1)
        for name, value in values.items():
            self.totals[name] += size * xp.mean(xp.astype(xp.asarray(value), dtypes.float64))
        self.samples += size
        self.steps += 1

    def means(self, source: str) -> dict[str, float]:
        if not (samples := float(self.samples)):
            repair = "With drop_last=True, it needs at least batch_size of them."
            raise ValueError(located(f"{source} gave no samples", repair))
        return {name: float(total) / samples for name, total in self.totals.items()}

    def clear(self) -> None:
        for cell in (*self.totals.values(), self.samples, self.steps):
            cell.value = 0.0


class Evaluator:
    """The means of some measures over batches."""

    def __init__(self, model: Any, measures: Mapping[str, Measure]) -> None:
        def step(model: Any, tally: _Tally, batch: Any) -> None:
            values = {name: f(model, *_arguments(batch)) for name, f in measures.items()}
            for name, value in values.items():
                if value is None or isinstance(value, (tuple, list, dict)):
                    problem = f"{name!r} must be a number or an array, got {type(value).__name__}"
                    raise TypeError(located(problem, "Write one function for each metric."))
            tally.add(values, batch)

        self._model, self._step, self._tally = model, jit(step), _Tally(measures, model)

    def run(self, batches: Iterable[Any], source: str) -> dict[str, float]:
        self._tally.clear()
        for batch in batches:
            self._step(self._model, self._tally, batch)
        return self._tally.means(source)


def _commit_if(condition: Array) -> None:
    """Has each cell on the device that this call has written keep its old value otherwise."""
    transaction = context.transaction
    assert transaction is not None
    for cell in transaction.written:
        if (new := transaction.values[cell]).device is not NOWHERE:
            transaction.values[cell] = where(condition._read(), new, transaction.fetch(cell))


class _Queued(NamedTuple):
    """A step that may not have run yet, with what it would take to go back to it."""

    batch: Any
    stream: Key
    position: int


class Trainer:
    """Takes steps until one has a non-finite loss, or would make a parameter non-finite.

    That step, and those queued behind it, change nothing: the device decides so by itself. The
    host finds out when it next looks, and still has the batch then.
    """

    def __init__(self, model: Any, opt: Optimizer, loss: Measure) -> None:
        def step(model: Any, opt: Optimizer, tally: _Tally, going: State, batch: Any) -> None:
            def scaled(model: Any) -> tuple[Any, Any]:
                value = loss(model, *_arguments(batch))
                # Anything else is passed on for `grad` to refuse.
                return (opt.scale(value) if hasattr(value, "dtype") else value), value

            params = nn.parameters(model).values()
            grads, value = grad(scaled, has_aux=True)(model)
            before = [param.value for param in params]
            opt.update(model, grads)
            tally.add({"loss": value}, batch)
            # Not the gradients, whose overflow a rule may be there to skip.
            sound = going & xp.isfinite(value)
            for old, param in zip(before, params):
                sound = sound & xp.all(xp.isfinite(param) | ~xp.isfinite(old))
            _commit_if(sound)
            going.value = sound

        self._model, self._opt, self._loss, self._step = model, opt, loss, jit(step)
        self._tally = _Tally(["loss"], model)
        self._going = State(xp.asarray(True, device=self._tally.steps.device))

    def run(self, loader: Iterable[Any], epoch: int, show: Callable[[int, float], None]) -> float:
        """One epoch, and its mean loss. Now and then, `show` gets the steps and the loss so far."""
        self._tally.clear()
        queued: list[_Queued] = []
        taken, numbers, looked = 0, 0, -math.inf
        try:
            for batch in loader:
                position = int(loader.position) if isinstance(loader, DataLoader) else 0
                queued.append(_Queued(batch, random.get_state(), position))
                self._step(self._model, self._opt, self._tally, self._going, batch)
                numbers += sum(map(math.prod, _shapes(batch)))
                is_due = numbers >= _MOST_NUMBERS or time.monotonic() - looked >= _LONGEST
                if is_due or len(queued) >= _MOST_STEPS:
                    if not self._going:
                        break
                    taken += len(queued)
                    show(taken, self._tally.means("The loader")["loss"])
                    queued, numbers, looked = [], 0, time.monotonic()
        except Exception:
            if self._going:  # Or else it comes from a batch that should never have been reached.
                raise
        if not self._going:
            steps = int(self._tally.steps)
            raise self._stopped(queued[steps - taken], loader, f"step {steps + 1} of epoch {epoch}")
        loss = self._tally.means("The loader")["loss"]
        show(taken + len(queued), loss)
        return loss

    def _stopped(self, step: _Queued, loader: Any, when: str) -> NonFiniteError:
        random.set_state(step.stream)
        if isinstance(loader, DataLoader):
            loader.position.value = step.position
        symptom, found = causes(self._model, self._opt, self._loss, _arguments(step.batch))
        lines = [f"  {cause}" for cause in found]
        lines.append("The model and the optimiser are as they were before that step.")
        return NonFiniteError(located(f"{symptom} in {when}", "\n".join(lines)))
