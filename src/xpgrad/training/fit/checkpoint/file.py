"""Saving a run after each epoch, and resuming it only if it is the same run."""

from __future__ import annotations

import importlib.metadata
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xpgrad import random
from xpgrad.core.backend import Native
from xpgrad.core.boundary import first_device
from xpgrad.core.context import context
from xpgrad.core.errors import LoadError, located, printable
from xpgrad.core.tree.structure import Flat
from xpgrad.distributed import world_size
from xpgrad.training.data import DataLoader
from xpgrad.training.fit.checkpoint.changes import Rates, assign_rates, last_calls, rates_of
from xpgrad.training.fit.checkpoint.data import first_batch_facts, is_opaque, peeked
from xpgrad.training.fit.checkpoint.facts import Facts, agree, differences, in_common
from xpgrad.training.fit.checkpoint.model import model_facts, rule_facts
from xpgrad.training.fit.checkpoint.signature import (
    GRAPH_VERSION,
    StepSignature,
    batch_spec,
    step_signature,
)
from xpgrad.training.saving import File, load_with_metadata, require_writable, save_with
from xpgrad.training.state import load_state_dict

History: TypeAlias = dict[str, list[float]]

_RECORD, _HISTORY = "xpgrad.fit", "history."
_MOST_NAMED = 8
_ADVICE = (
    "Nothing has been changed. To train the model as it is now, give fit another checkpoint or "
    "delete this one.\nTo start from its weights, first call "
    'xg.load_state_dict({"model": model}, xg.load(checkpoint), strict=False).'
)
_AHEAD = "is {} epochs in, past the call after which these were assigned"
_NEW_RATE = "To go on at a new rate, resume with epochs=0, assign opt.lr, and call fit again."


class _TracedStep(NamedTuple):
    #: Where it was traced. Elsewhere the same step may have another graph.
    platform: str
    #: The spec of the batch that it was traced for.
    batch: Any
    signature: StepSignature


class _RunRecord(NamedTuple):
    """What a checkpoint says about its run. It is metadata, so that `load(like=)` still works."""

    facts: Facts
    #: Facts that may change in mid-run, but not when `fit` would only return the old results.
    conditions: Facts
    #: The optimiser's step counts and rates when the run began.
    start: Rates
    step: _TracedStep | None = None
    #: Of an opaque loader, the parts of the first batch that were the same in every epoch.
    first_batch: Facts | None = None


class Checkpoint:
    """The file of one call of `fit`. `run` has its model, its optimiser and any `DataLoader`."""

    def __init__(
        self, path: File, run: dict[str, Any], loss: Callable[..., Any], data: Facts, held: Facts
    ) -> None:
        """`data` has the facts of the training data, and `held` those of the validation data."""
        require_writable(path)
        self._file, self._run, self._loss = os.fsdecode(path), run, loss
        self._model, self._opt = run["model"], run["opt"]
        self._last_call = last_calls[os.path.realpath(self._file)]
        version, device = importlib.metadata.version("xpgrad"), first_device(Flat(run).leaves)
        self._platform = (
            f"{version}+{GRAPH_VERSION}, {world_size()} of {device}, {context.precision}"
        )
        facts = model_facts(self._model) | rule_facts(self._opt) | data
        conditions = held | {"the precision": context.precision}
        self._record = _RunRecord(facts, conditions, rates_of(self._opt))

    def resume(self, batches: Iterable[Any], epochs: int) -> History:
        """Fills the run and sets the random stream from the file, and gives the history so far."""
        if not os.path.exists(self._file):
            self._last_call.was_behind = False
            return {"loss": []}
        saved, metadata = load_with_metadata(self._file)
        then = self._saved_record(metadata)
        if (losses := saved.get(f"{_HISTORY}loss")) is None:
            return self._load(saved)  # It raises, and lists what the file lacks.
        done, now, last = losses.size, rates_of(self._opt), rates_of(self._opt, saved)
        has_moved = now.steps != then.start.steps if then else now.steps == last.steps
        # Whether this process has been training the run, so that the state in memory is the user's.
        is_trained = has_moved and any(now.steps)

        found = list(self._differences(then, saved))
        if then is not None and epochs <= done:
            found += self._ignored_differences(then, batches, is_trained)
        rates = [] if is_trained else _other_rates(now, last, then.start if then else last)
        is_rerun = epochs == done and not is_trained
        found = found + rates or list(self._step_differences(then, is_rerun))
        self._refuse("is the checkpoint of another run", found, _NEW_RATE if rates else "")
        weights, settings = self._last_call.changes(self._model, saved, is_trained)
        self._refuse("would undo changes to the model's weights", _changed(weights))

        # A script that is run again repeats the assignments of its earlier stages. The file already
        # has their effect, and `opt.lr *= 0.1` must not count twice.
        is_replay = is_trained and self._last_call.was_behind and epochs > 0
        if is_replay and epochs > done:
            found = _other_rates(now, last, last) + _changed(settings)
            self._refuse(_AHEAD.format(done), found, _NEW_RATE)
        history = self._load(saved if is_replay else saved | settings)
        if is_trained and not is_replay:
            assign_rates(self._opt, now.rates)
        self._last_call.was_behind = 0 < epochs < done
        start = then.start if then else Rates([0] * len(last.steps), last.rates)
        first_batch = then.first_batch if then else None
        self._record = self._record._replace(start=start, first_batch=first_batch)
        return history

    def _saved_record(self, metadata: Mapping[str, str]) -> _RunRecord | None:
        """None for a file that has none, as those of 0.1.0."""
        if _RECORD not in metadata:
            return None
        try:
            facts, conditions, start, step, first_batch = json.loads(metadata[_RECORD])
            step = step and _TracedStep(step[0], step[1], StepSignature(*step[2]))
            return _RunRecord(dict(facts), dict(conditions), Rates(*start), step, first_batch)
        except (ValueError, TypeError, LookupError):
            problem = f"What {self._file!r} says about its run is damaged"
            raise LoadError(located(problem, _ADVICE)) from None

    def _ignored_differences(
        self, then: _RunRecord, batches: Iterable[Any], is_trained: bool
    ) -> Iterator[str]:
        """Differences that would be silently ignored, since no epoch is left to run."""
        yield from differences(then.conditions, self._record.conditions)
        # An iterator may be shuffled, so in a new process its first batch is not compared.
        can_peek = is_opaque(batches) and (is_trained or not isinstance(batches, Iterator))
        if can_peek and then.first_batch and world_size() == 1:
            yield from differences(then.first_batch, peeked(batches))

    def _differences(self, then: _RunRecord | None, saved: Mapping[str, Native]) -> Iterator[str]:
        loader = self._run["loader"]
        if then is not None:
            yield from differences(then.facts, self._record.facts)
        elif type(loader) is DataLoader and loader.shard and "loader.position" in saved:
            # A file of 0.1.0 records nothing about its data but where an epoch ended.
            count = min(len(loader) * loader.batch_size, len(loader.dataset))
            if (position := int(saved["loader.position"])) != count:
                yield f"the samples in an epoch: {position} then, {count} now"

    def _step_differences(self, then: _RunRecord | None, is_rerun: bool) -> Iterator[str]:
        """Differences in the step. If `is_rerun`, `fit` would only return the saved results."""
        if then is None or then.step is None or then.step.platform != self._platform:
            return
        try:
            now = step_signature(self._model, self._opt, self._loss, then.step.batch)
        except Exception as error:
            error.add_note(f"fit was trying the loss on a batch like those of {self._file!r}.")
            raise
        self._record = self._record._replace(step=then.step._replace(signature=now))
        yield from then.step.signature.differences(now)
        # Otherwise they may well change, as when two networks are trained in turns.
        if is_rerun and not all(map(agree, then.step.signature.weights, now.weights)):
            yield "the parameters outside the model that the loss reads: other values"

    def _refuse(self, problem: str, found: list[str], advice: str = "") -> None:
        if found:
            rest = [f"and {len(found) - _MOST_NAMED} more"] * (len(found) > _MOST_NAMED)
            lines = [f"  {printable(line)}" for line in (*found[:_MOST_NAMED], *rest)]
            raise LoadError(
                located(f"{self._file!r} {problem}", "\n".join([*lines, _ADVICE, advice]))
            )

    def _load(self, saved: Mapping[str, Native]) -> History:
        epochs, stream = saved.get(f"{_HISTORY}loss", np.empty(0)).size, random.get_state()
        names = ["loss", *(x.removeprefix(_HISTORY) for x in saved if x.startswith(_HISTORY))]
        history = {name: np.empty(epochs) for name in names}
        try:
            load_state_dict(self._run | {"random": stream, "history": history}, saved)
        except ValueError as error:
            error.add_note(f"fit was resuming from {self._file!r}. {_ADVICE}")
            raise
        random.set_state(stream)
        if (loader := self._run["loader"]) is not None:
            loader._resume.value = False  # Its epoch is over, even if it was cut short.
        return {name: values.tolist() for name, values in history.items()}

    def watching(self, batches: Iterable[Any]) -> Iterable[Any]:
        """Passes `batches` on. If they are opaque, it records the facts of the first."""

        def watched() -> Iterator[Any]:
            for number, batch in enumerate(batches):
                if not number:
                    facts, before = first_batch_facts(batch), self._record.first_batch
                    facts = facts if before is None else in_common(before, facts)
                    self._record = self._record._replace(first_batch=facts)
                yield batch

        return watched() if is_opaque(batches) else batches

    def note_step(self, arguments: tuple[Any, ...]) -> None:
        """Records the step's signature for arguments like these, the first time only."""
        if self._record.step is None:
            with suppress(Exception):  # The loss may need more of a batch than its spec has.
                batch = batch_spec(arguments)
                signature = step_signature(self._model, self._opt, self._loss, batch)
                step = _TracedStep(self._platform, batch, signature)
                self._record = self._record._replace(step=step)

    def save(self, history: History) -> None:
        arrays = {name: np.array(values) for name, values in history.items()}
        tree = self._run | {"random": random.get_state(), "history": arrays}
        save_with(self._file, tree, {_RECORD: json.dumps(self._record)})

    def __enter__(self) -> None:
        """Wraps the training. Any change to the weights after it ends is the user's."""

    def __exit__(self, *error: object) -> None:
        self._last_call.note(self._model)


def _changed(names: Iterable[str]) -> list[str]:
    return [f"{name.removeprefix('model.')!r} has been loaded or changed" for name in names]


def _other_rates(now: Rates, last: Rates, start: Rates) -> list[str]:
    """The rates of a new optimiser that are neither the run's first nor its latest."""
    return [
        f"the learning rate: {first} then, {rate} now".replace("None", "scheduled")
        for rate, latest, first in zip(now.rates, last.rates, start.rates)
        if not (agree(rate, first) or agree(rate, latest))
    ]
