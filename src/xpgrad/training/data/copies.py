"""Keeps a loader in step with the copies that `to_device` and `astype` make of it.

`for batch in to_device(loader, device)` drops its copy after each epoch. So a copy reports its
progress to its original, which shows it when it is saved, and starts the next copy from there.
The original and each device keep their own count, so that they all go through the same orders.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from xpgrad.core.devices import Device


class Progress(NamedTuple):
    """The cells of a loader that iterating changes. Later progress compares as greater."""

    epoch: int
    position: int
    length: int
    shuffled: int
    resume: int


class Loader(Protocol):
    @property
    def _progress(self) -> Progress: ...

    def _move(self, old: Progress, new: Progress) -> None: ...


@dataclass
class _Ledger:
    #: The original's own progress, and what its cells were last set to.
    own: Progress
    shown: Progress
    reached: dict[Device, Progress] = field(default_factory=dict)


# Not attributes of the loader, since any other copy of it would inherit those.
_ledgers: weakref.WeakKeyDictionary[Loader, _Ledger] = weakref.WeakKeyDictionary()
_originals: weakref.WeakKeyDictionary[Loader, weakref.WeakSet[Loader]] = weakref.WeakKeyDictionary()


def _ledger(loader: Loader) -> _Ledger:
    """The loader's tracker. It is reset if something else, such as a load, has set the cells."""
    now, ledger = loader._progress, _ledgers.get(loader)
    if ledger is None or ledger.shown != now:
        ledger = _ledgers[loader] = _Ledger(now, now)
    return ledger


def link(copy: Loader, original: Loader, device: Device) -> None:
    """Makes `copy` continue from the last copy of `original` on `device`."""
    # Also link past an intermediate copy, as in `astype(to_device(loader, device), dtype)`.
    _originals[copy] = weakref.WeakSet([original, *_originals.get(original, ())])
    ledger = _ledger(original)
    copy._move(ledger.shown, max(ledger.own, ledger.reached.get(device, ledger.own)))


def own_progress(loader: Loader) -> Progress:
    """Where `loader` has got to, whatever its copies have done."""
    return _ledger(loader).own


def advance(loader: Loader, progress: Progress, device: Device) -> None:
    """Records the progress of `loader`, whose batches go to `device`, and of its originals."""
    ledger = _ledger(loader)
    loader._move(ledger.shown, progress)
    ledger.own = ledger.shown = progress
    for original in _originals.get(loader, ()):
        ledger = _ledger(original)
        original._move(ledger.shown, progress)
        ledger.reached[device] = ledger.shown = progress
