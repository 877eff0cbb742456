"""Describes a run's data, without disturbing its order or its random draws."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from xpgrad.core.backend import Native
from xpgrad.core.errors import located
from xpgrad.core.tree.structure import NUMBERS, Flat, dotted
from xpgrad.training.data import DataLoader
from xpgrad.training.data.sources import Columns, Samples, as_array, default_collate, on_host
from xpgrad.training.fit.checkpoint.facts import Facts, Fingerprint, agree, in_common
from xpgrad.training.fit.checkpoint.generators import generators_of, seeded
from xpgrad.training.fit.ranks import Ranks

#: The most that is read of a dataset that is not in memory, spread evenly over its samples.
_MOST_SAMPLES, _MOST_BYTES = 256, 2**25
#: So many samples are read again, to learn which of their parts come out the same each time.
_REREAD = 64
#: Samples may have keys of their own, as bags of words do.
_MOST_PARTS = 1024
_PEEKS, _STACKED = 8, 64
_ON_HOST = (np.ndarray, *NUMBERS)


def data_facts(batches: Any, subject: str, ranks: Ranks) -> Facts:
    """The facts of the data of all ranks. Each has to call it."""
    facts = {}
    if ranks.is_parallel and not (isinstance(batches, DataLoader) and batches.shard):
        # The names include the world size, since another would divide the data differently.
        facts = _facts(batches, f"on rank {ranks.rank} of {ranks.size}, {subject}")
    elif ranks.rank == 0:
        facts = _facts(batches, subject)
    gathered = ranks.gather("is describing its data", facts)
    return {name: fact for part in gathered for name, fact in part.items()}


def require_same_data(batches: Any, subject: str, ranks: Ranks) -> None:
    """Raises if the ranks would shard different data. Each has to call it."""
    facts: Facts = {}
    if ranks.is_parallel and isinstance(batches, DataLoader) and batches.shard:
        source = batches._source
        facts = _of_columns(source) if isinstance(source, Columns) else _in_memory(source)
    first, *others = ranks.gather("is comparing its data", facts)
    for rank, other in enumerate(others, 1):
        for name in first:
            if name in other and not agree(first[name], other[name]):
                problem = f"Ranks 0 and {rank} share out {subject}, but differ in its {name}"
                repair = (
                    "Give every rank the same data, and seed any random split. "
                    "For data of each rank's own, pass shard=False."
                )
                raise ValueError(located(problem, repair))


def _facts(batches: Any, subject: str) -> Facts:
    """What can be told of a loader or another iterable without iterating over it."""
    if isinstance(batches, DataLoader):
        source = batches._source
        facts = _of_columns(source) if isinstance(source, Columns) else _of_samples(source, batches)
        facts = _options(batches, "shuffle", "drop_last") | facts
    elif isinstance(batches, (list, tuple)):
        facts = {"batches": len(batches)} | _contents(batches, "batches")
    else:
        facts = {}
        with suppress(Exception):  # PyTorch's loaders have a `dataset`, but others may not.
            facts = _options(batches, "drop_last") | _of_samples(Samples(batches.dataset, None))
    return {f"{subject}'s {name}": fact for name, fact in facts.items()}


def _options(loader: Any, *flags: str) -> Facts:
    size = int(getattr(loader, "batch_size", None) or 0)
    return {"batch_size": size} | {name: bool(getattr(loader, name, False)) for name in flags}


def _of_columns(columns: Columns) -> Facts:
    names = [_part("array", path) for path in columns.paths]
    facts: Facts = {"data": ", ".join(sorted(names)), "number of samples": len(columns)}
    for name, x in zip(names, columns.arrays):
        step = 1 + x.nbytes // (8 * _MOST_BYTES) if isinstance(x, np.memmap) else 1
        facts[name] = Fingerprint(x[::step]).value
    return facts


def _in_memory(source: Samples) -> Facts:
    facts: Facts = {"data": "samples", "number of samples": len(source)}
    if isinstance(source.dataset, Columns):
        facts |= _of_columns(source.dataset)
    elif isinstance(source.dataset, list):
        facts |= _contents(_in_bulk(source.dataset), "samples")
    return facts


def _in_bulk(samples: list[Any]) -> Iterator[Any]:
    """The samples, stacked where they can be, which is many times quicker to go through."""
    for start in range(0, len(samples), _STACKED):
        some = samples[start : start + _STACKED]
        with suppress(TypeError, ValueError):  # They may be ragged, for a collate_fn to pad.
            some = [default_collate(some)]
        yield from some


def _of_samples(source: Samples, loader: DataLoader | None = None) -> Facts:
    facts, generators, readings = _in_memory(source), generators_of(source), []
    for _ in range(2 + _REREAD // max(len(source), 1)):
        with seeded(generators, 0):
            readings.append(_contents(_some_batches(source, loader), "batches", _MOST_BYTES))
    # Keep what repeats. The rest comes from a generator that was not found, or from a clock.
    return facts | functools.reduce(in_common, readings)


def is_opaque(batches: Any) -> bool:
    """Whether only iterating over `batches` tells what is in them."""
    return not (isinstance(batches, (list, tuple)) or hasattr(batches, "dataset"))


def first_batch_facts(batch: Any) -> Facts:
    return _contents([batch], "the loader's first batch")


def peeked(batches: Iterable[Any]) -> Facts:
    """The facts of the first batch that no seed changes. An iterator loses that batch."""
    generators, facts = generators_of(batches), None
    for seed in range(1 if isinstance(batches, Iterator) else _PEEKS):
        with seeded(generators, seed):
            seen = first_batch_facts(next(iter(batches), None))
        if not (facts := seen if facts is None else in_common(facts, seen)):
            break
    return facts or {}


def _some_batches(source: Samples, loader: DataLoader | None) -> Iterator[Any]:
    """Batches from all over `source`, or without a loader single samples."""
    if loader is None:
        return map(source, _spread(range(len(source)), _MOST_SAMPLES))
    size = loader.batch_size
    starts = _spread(loader._batch_starts(0), max(_MOST_SAMPLES // size, 1))
    numbers = (range(start, min(start + size, len(source))) for start in starts)
    return (source.batch(list(map(source, batch))) for batch in numbers)


def _spread(numbers: range, count: int) -> list[int]:
    """Some of `numbers`, in an order such that the first few are far apart too."""
    places = np.linspace(0, len(numbers) - 1, min(count, len(numbers))).round().astype(int)
    return [numbers[places[n]] for n in np.argsort(np.arange(len(places)) * 0.618 % 1)]


def _contents(items: Iterable[Any], kind: str, most_bytes: float = np.inf) -> Facts:
    """A fingerprint for each field of the items. Strings may be paths, and are skipped."""
    parts: dict[str, Fingerprint] = defaultdict(Fingerprint)
    for item in items:
        for name, array in _arrays(item, kind):
            parts[name].add(array)
            most_bytes -= array.nbytes
        if most_bytes < 0:
            break
    return {name: parts[name].value for name in sorted(parts)[:_MOST_PARTS]}


def _arrays(item: Any, kind: str) -> Iterator[tuple[str, Native]]:
    flat = Flat(item, stop=lambda x: type(x) is list and as_array(x) is not None)
    for path, leaf in zip(flat.paths, flat.leaves):
        with suppress(TypeError):  # Only a collate_fn need be able to read a sample.
            leaf = as_array(leaf) if type(leaf) is list else leaf
            array = np.asarray(leaf) if isinstance(leaf, _ON_HOST) else on_host(leaf)
            if array.dtype.kind not in "OSU":
                yield _part(kind, path), array


def _part(kind: str, path: tuple[Any, ...]) -> str:
    return f"{kind} at {dotted(path)!r}" if path else kind
