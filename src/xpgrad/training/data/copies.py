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
class _Tracker:
    #: The original's own progress, and what its cells were last set to.
    own: Progress
    shown: Progress
    reached: dict[Device, Progress] = field(default_factory=dict)


# Not attributes of the loader, since any other copy of it would inherit those.
_trackers: weakref.WeakKeyDictionary[Loader, _Tracker] = weakref.WeakKeyDictionary()
_originals: weakref.WeakKeyDictionary[Loader, weakref.WeakSet[Loader]] = weakref.WeakKeyDictionary()


def _tracker(loader: Loader) -> _Tracker:
    """The loader's tracker. It is reset if something else, such as a load, has set the cells."""
    now, tracker = loader._progress, _trackers.get(loader)
    if tracker is None or tracker.shown != now:
        tracker = _trackers[loader] = _Tracker(now, now)
    return tracker


def link(copy: Loader, original: Loader, device: Device) -> None:
    """Makes `copy` continue from the last copy of `original` on `device`."""
    # Also link past an intermediate copy, as in `astype(to_device(loader, device), dtype)`.
    _originals[copy] = weakref.WeakSet([original, *_originals.get(original, ())])
    tracker = _tracker(original)
    copy._move(tracker.shown, max(tracker.own, tracker.reached.get(device, tracker.own)))


def own_progress(loader: Loader) -> Progress:
    """Where `loader` has got to, whatever its copies have done."""
    return _tracker(loader).own


def advance(loader: Loader, progress: Progress, device: Device) -> None:
    """Records the progress of `loader`, whose batches go to `device`, and of its originals."""
    tracker = _tracker(loader)
    loader._move(tracker.shown, progress)
    tracker.own = tracker.shown = progress
    for original in _originals.get(loader, ()):
        tracker = _tracker(original)
        original._move(tracker.shown, progress)
        tracker.reached[device] = tracker.shown = progress
