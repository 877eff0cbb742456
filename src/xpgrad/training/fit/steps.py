"""The compiled steps of `fit`. They keep their totals on the device, so the host need not wait."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from xpgrad import nn, random, xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array, Key
from xpgrad.core.boundary import first_device
from xpgrad.core.context import context
from xpgrad.core.devices import NOWHERE
from xpgrad.core.errors import NonFiniteError, located
from xpgrad.core.tree.cells import State
from xpgrad.core.tree.structure import Flat
from xpgrad.distributed import all_mean
from xpgrad.jit import jit
from xpgrad.ops.elementwise import where
from xpgrad.optim import Optimizer
from xpgrad.training.data import DataLoader
from xpgrad.training.fit.diagnosis import BAD_UPDATE, causes
from xpgrad.training.fit.ranks import Ranks
from xpgrad.transforms.ad.reverse import grad

#: Called as `measure(model, *batch)`: a loss or a metric.
Metric: TypeAlias = Callable[..., Any]

#: The host reads the totals after this many queued steps, this many elements of retained batches,
#: or this many seconds.
_MOST_STEPS, _MOST_NUMBERS, _LONGEST = 64, 2**26, 0.25
_NO_SAMPLES = object()


def _arguments(batch: Any) -> tuple[Any, ...]:
    return tuple(batch) if isinstance(batch, (tuple, list)) else (batch,)


def _shapes(batch: Any) -> list[tuple[int, ...]]:
    return [x.shape for x in Flat(batch).leaves if getattr(x, "shape", ())]


def _size(batch: Any, loader: Any) -> int:
    """The number of samples in the batch that `loader` has just given."""
    if type(loader).__iter__ is DataLoader.__iter__:
        return int(loader._given)
    return next((shape[0] for shape in _shapes(batch)), 1)


class _Totals(nn.Module):
    """Means over the samples of many batches."""

    def __init__(self, names: Iterable[str], model: Any) -> None:
        zero = xp.zeros((), device=first_device(Flat(model).leaves))
        self.sums = {name: State(zero) for name in names}
        self.samples, self.steps = State(zero), State(zero)

    def add(self, values: Mapping[str, Any], size: float) -> None:
        for name, value in values.items():
            self.sums[name] += size * xp.mean(xp.astype(xp.asarray(value), dtypes.float64))
        self.samples += size
        self.steps += 1

    def means(self, source: str) -> dict[str, float]:
        if not (samples := float(self.samples)):
            repair = "With drop_last=True, it needs at least batch_size of them."
            raise ValueError(located(f"{source} gave no samples", repair))
        return {name: float(total) / samples for name, total in self.sums.items()}

    def all_reduce(self, ranks: Ranks) -> None:
        """Averages the totals and the counts over the ranks, which keeps their ratios right."""
        if ranks.is_parallel:
            cells = [*self.sums.values(), self.samples]
            for cell, mean in zip(cells, all_mean(cells)):
                cell.value = mean

    def clear(self) -> None:
        for cell in (*self.sums.values(), self.samples, self.steps):
            cell.value = 0.0


class Evaluator:
    """The means of some measures over batches."""

    def __init__(self, model: Any, measures: Mapping[str, Metric], ranks: Ranks) -> None:
        def step(model: Any, totals: _Totals, batch: Any, size: float) -> None:
            values = {name: f(model, *_arguments(batch)) for name, f in measures.items()}
            for name, value in values.items():
                if value is None or isinstance(value, (tuple, list, dict)):
                    problem = f"{name!r} must be a number or an array, got {type(value).__name__}"
                    raise TypeError(located(problem, "Write one function for each metric."))
            totals.add(values, size)

        self._model, self._step, self._totals = model, jit(step), _Totals(measures, model)
        self._ranks = ranks

    def run(self, batches: Iterable[Any]) -> dict[str, float]:
        self._totals.clear()
        for batch in batches:
            if size := _size(batch, batches):
                self._step(self._model, self._totals, batch, float(size))
        self._totals.all_reduce(self._ranks)
        return self._totals.means("The validation data")


def _commit_if(condition: Array) -> None:
    """Makes this call's writes to cells on the device conditional on `condition`."""
    transaction = context.transaction
    assert transaction is not None
    for cell in transaction.written:
        if (new := transaction.values[cell]).device is not NOWHERE:
            transaction.values[cell] = where(condition._read(), new, transaction.fetch(cell))


class _Queued(NamedTuple):
    """A step that may not have run yet, with what is needed to rewind to it."""

    batch: Any
    stream: Key
    position: int


class Trainer:
    """Takes steps until one has a non-finite loss, or would make a parameter non-finite.

    That step, and those queued behind it, change nothing: the device skips them by itself. The host
    finds out when it next reads the totals, and keeps the batches until then. All ranks have the
    same mean loss and gradient, and so stop together.
    """

    def __init__(self, model: Any, opt: Optimizer, loss: Metric, ranks: Ranks) -> None:
        def step(
            model: Any, opt: Optimizer, totals: _Totals, healthy: State, batch: Any, size: float
        ) -> None:
            def scaled(model: Any) -> tuple[Any, Any]:
                # A rank without samples skips the loss: many models fail on an empty batch.
                value = xp.zeros(()) if batch is _NO_SAMPLES else loss(model, *_arguments(batch))
                # Anything else is passed on for `grad` to refuse.
                return (opt.scale(value) if hasattr(value, "dtype") else value), value

            params = nn.parameters(model).values()
            grads, value = grad(scaled, has_aux=True)(model)
            if ranks.is_parallel:
                ranks.refuse_diverging(model, batch)
                grads, value = all_mean((grads, xp.astype(xp.asarray(value), dtypes.float64)), size)
            before = [param.value for param in params]
            opt.update(model, grads)
            totals.add({"loss": value}, size)
            # Gradients are not checked: a `grad_scaler` expects them to overflow.
            is_finite = healthy & xp.isfinite(value)
            for old, param in zip(before, params):
                is_finite = is_finite & xp.all(xp.isfinite(param) | ~xp.isfinite(old))
            _commit_if(is_finite)
            healthy.value = is_finite

        self._model, self._opt, self._loss, self._step = model, opt, loss, jit(step)
        self._totals, self._ranks = _Totals(["loss"], model), ranks
        self._healthy = State(xp.asarray(True, device=self._totals.steps.device))
        #: The loss's last arguments after the model.
        self.example: tuple[Any, ...] = ()

    def run(self, loader: Iterable[Any], epoch: int, show: Callable[[int, float], None]) -> float:
        """One epoch, and its mean loss. Now and then, `show` gets the steps and the loss so far."""
        self._totals.clear()
        queued: list[_Queued] = []
        taken, numbers, last_read, missed = 0, 0, -math.inf, 0
        try:
            for batch in loader:
                position = int(loader.position) if isinstance(loader, DataLoader) else 0
                size = _size(batch, loader)
                if self._ranks.is_parallel and not size:
                    batch, missed = _NO_SAMPLES, missed + 1
                else:
                    self.example = _arguments(batch)
                queued.append(_Queued(batch, random.get_state(), position))
                self._step(self._model, self._opt, self._totals, self._healthy, batch, float(size))
                numbers += sum(map(math.prod, _shapes(batch)))
                is_due = numbers >= _MOST_NUMBERS or time.monotonic() - last_read >= _LONGEST
                # Ranks have to stop at the same step, and their clocks would not agree on one.
                if is_due or len(queued) >= _MOST_STEPS or self._ranks.is_parallel:
                    if not self._healthy:
                        break
                    taken += len(queued)
                    if self._totals.samples:
                        show(taken, self._totals.means("The loader")["loss"])
                    queued, numbers, last_read = [], 0, time.monotonic()
        except Exception:
            if self._healthy:  # Otherwise the error is from a batch after the failed step.
                raise
        if not self._healthy:
            steps = int(self._totals.steps)
            raise self._stopped(queued[steps - taken], loader, f"step {steps + 1} of epoch {epoch}")
        is_behind = missed > min(self._ranks.gather("has no more batches", missed))
        samples = float(self._totals.samples)
        self._totals.all_reduce(self._ranks)
        loss = self._totals.means("The loader")["loss"]
        self._ranks.merge(self._model, samples, is_behind)
        show(taken + len(queued), loss)
        return loss

    def _stopped(self, step: _Queued, loader: Any, when: str) -> NonFiniteError:
        random.set_state(step.stream)
        if isinstance(loader, DataLoader):
            loader._go_to(int(loader.epoch), step.position, len(loader.dataset))
        own = None
        if step.batch is not _NO_SAMPLES:
            own = causes(self._model, self._opt, self._loss, _arguments(step.batch))
        told = self._ranks.gather("has found a step that is not finite", own)
        # Prefer a rank that found a cause in its own batch: the others only see a bad update.
        _, rank, (symptom, found) = min((x[0] == BAD_UPDATE, n, x) for n, x in enumerate(told) if x)
        if self._ranks.is_parallel and symptom != BAD_UPDATE:
            when += f", on rank {rank}"
        lines = [f"  {cause}" for cause in found]
        lines.append("The model and the optimiser are as they were before that step.")
        return NonFiniteError(located(f"{symptom} in {when}", "\n".join(lines)))
