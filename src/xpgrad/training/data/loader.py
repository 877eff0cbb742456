"""`DataLoader`: shuffles, batches and sends data to a device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import numpy as np

from xpgrad import random
from xpgrad._validation import count
from xpgrad.core import dtypes
from xpgrad.core.array import Array, Key, uploaded
from xpgrad.core.backend import Native
from xpgrad.core.boundary import home_of, wants_arrays
from xpgrad.core.box import default_device
from xpgrad.core.context import context
from xpgrad.core.devices import CPU, Device
from xpgrad.core.dtypes import DType
from xpgrad.core.errors import LoadError, TraceError, located
from xpgrad.core.tree.cells import State
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.structure import Flat
from xpgrad.core.values import Concrete, Value, literal
from xpgrad.distributed.group import World
from xpgrad.distributed.launch import peers
from xpgrad.distributed.requests import Request
from xpgrad.random.keys import own_stream
from xpgrad.training.data import copies
from xpgrad.training.data.copies import Progress
from xpgrad.training.data.layouts import source_of
from xpgrad.training.data.sources import Collate, Columns, Samples, without_rows
from xpgrad.xp.operands import read

_UNKNOWN = -1


def _counter() -> State:
    return State._holding(literal(0, dtypes.int64))


def _marker(dtype: DType, device: Device) -> State:
    """An empty cell. Batches get the device and dtype that `to_device` and `astype` give it."""
    return State._holding(uploaded(np.empty(0, dtype), device))


def _start_send(host: Native, dtype: DType, device: Device) -> Callable[[], Any]:
    """Starts sending a host array to `device`, and returns a function that waits for it."""
    if host.dtype != dtype:
        with np.errstate(all="ignore"):  # No other cast warns of overflow.
            host = host.astype(dtype)
    arrive: Callable[[], Native]
    arrive = (lambda: host) if device is CPU else device.backend.start_upload(host)
    if wants_arrays(()):
        return lambda: Array(Concrete(arrive(), host.shape, dtype, device))
    return arrive


def _shard(batch: range, group: World | None) -> range:
    """This rank's part of a batch. If it does not divide evenly, the first ranks get one more."""
    if group is None:
        return batch
    each, extra = divmod(len(batch), group.size)
    start, stop = (rank * each + min(rank, extra) for rank in (group.rank, group.rank + 1))
    return batch[start:stop]


class DataLoader(TreeObject):
    """Iterates over `data` in batches.

    `data` is an array or a data frame, a tree of those with one row for each sample, or any object
    with `__len__` and `__getitem__`. `collate_fn` makes a batch of a list of samples. By default
    they are stacked, and a list of numbers in a sample counts as an array.

    The data stays on the host. `xg.to_device(loader, device)` gives a loader whose batches are on
    `device`, each sent while the one before is in use. Each `iter(loader)` starts a new epoch,
    except that the first after a load resumes. The order depends on `seed`, or else on the implicit
    random stream, and never on the device.

    After `xg.distributed.init()`, each rank gets its share of every batch, which may be empty.
    With `shard=False` it gets whole batches, and needs nothing of the other ranks.
    """

    _unsaved = ("_like", "_resume", "_given")
    _sealed = ("_like",)
    _aliases = ("dataset",)
    _defaults: ClassVar = {"_length": _UNKNOWN, "_shuffled": _UNKNOWN}

    def __init__(
        self,
        data: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        seed: int | None = None,
        shard: bool = True,
    ) -> None:
        if getattr(batch_size, "shape", ()):
            repair = "Give the arrays as one tree: xg.DataLoader((x, y), batch_size)"
            raise TypeError(located("batch_size must be an integer, got an array", repair))
        self.batch_size = count("batch_size", batch_size, 1)
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(located(f"collate_fn must be a function, got {collate_fn!r}"))
        self.shuffle, self.drop_last, self.shard = shuffle, drop_last, shard
        self._source, self._like = _open_source(data, collate_fn)
        draws = shuffle or isinstance(self._source, Samples)
        key = random.next_key() if draws and seed is None else random.key(seed or 0)
        self.key = State._holding(key._read())
        #: How many epochs have started, and how many samples the last one has given.
        self.epoch, self.position = _counter(), _counter()
        #: The samples of the epoch that is under way, or else 0, and whether it is shuffled.
        self._length, self._shuffled = _counter(), _counter()
        self._resume = _counter()
        #: How many samples the last batch had for this rank.
        self._given = _counter()

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return len(self._batch_starts(0))

    @property
    def dataset(self) -> Any:
        """The samples, as an object with `__len__` and `__getitem__`."""
        return self._source.dataset if isinstance(self._source, Samples) else self._source

    def _batch_starts(self, start: int) -> range:
        """Where in the epoch's order each batch begins."""
        last = len(self._source) - (self.batch_size - 1 if self.drop_last else 0)
        return range(start, last, self.batch_size)

    def _counters(self) -> tuple[State, ...]:
        return self.epoch, self.position, self._length, self._shuffled, self._resume

    @property
    def _progress(self) -> Progress:
        return Progress(*[int(cell._read().concrete("A loader").data) for cell in self._counters()])

    def _move(self, old: Progress, new: Progress) -> None:
        for cell, before, after in zip(self._counters(), old, new):
            if after != before:
                cell._write(literal(after, dtypes.int64))

    def _go_to(self, epoch: int, position: int, length: int) -> None:
        """Records that `position` of the `length` samples of `epoch` have been yielded."""
        is_over = length - position < (self.batch_size if self.drop_last else 1)
        progress = Progress(epoch, position, 0 if is_over else length, bool(self.shuffle), False)
        copies.advance(self, progress, self._like[0]._place())

    def _stand_in_for(self, original: Self) -> None:
        if context.staging is None or context.staging.once:
            copies.link(self, original, self._like[0]._place())

    def _after_load(self) -> None:
        _, position, length, shuffled, _ = self._progress
        then, now = (length, bool(shuffled)), (len(self._source), bool(self.shuffle))
        if position and length > 0 and then != now:
            first, second = (
                f"{count} samples with shuffle={is_on}" for count, is_on in (then, now)
            )
            problem = f"The loader was saved part way through {first}, and this one has {second}"
            repair = "To start a new epoch, load the rest without the loader, with strict=False."
            raise LoadError(located(problem, repair))
        self._resume.value = bool(length)

    def _refuse_tracing(self) -> None:
        if context.staging is not None and not context.staging.once:
            problem = "A loader cannot be iterated under jit, which would keep its first batches"
            raise TraceError(located(problem, "Loop outside, and pass each batch in."))

    def __iter__(self) -> Iterator[Any]:
        self._refuse_tracing()
        epoch, position, _, _, resume = copies.own_progress(self)
        if not (resume and epoch > 0 and self._batch_starts(position)):
            epoch, position = epoch + 1, 0
        key, count = random.fold_in(Key(self.key._read()), epoch), len(self._source)
        self._go_to(epoch, position, count)
        if self.shuffle:
            key = self._rank0_key(key)
            order = read(random.permutation(key, count, device="cpu")).host("Shuffling")
        else:
            order = np.arange(count)
        return self._batches(epoch, order, self._batch_starts(position), key)

    def _shard_group(self) -> World | None:
        return peers() if self.shard else None

    def _rank0_key(self, key: Key) -> Key:
        """The key of rank 0. With different orders, the ranks would lose and repeat samples."""
        if (group := self._shard_group()) is None:
            return key
        terms = f"{len(self._source)} samples", f"batch_size={self.batch_size}"
        request = Request("is shuffling a loader", (*terms, f"the position {int(self.position)}"))
        return random.key(group.gather(request, int(key._read().host("Shuffling")))[0])

    def _batches(self, epoch: int, order: Native, spans: range, key: Key) -> Iterator[Any]:
        def own_part(first: int) -> range:
            return _shard(range(first, min(first + spans.step, len(order))), self._shard_group())

        def fetch(first: int) -> Callable[[], Any] | Exception:
            try:
                if own := own_part(first):
                    return self._send(self._read(order[own.start : own.stop], key, own.start))
                return self._send(without_rows(self._read(order[first : first + 1], key, first)))
            except Exception as error:  # Raised when this batch is due, not when prefetched.
                return error

        prefetched = None
        for first in spans:
            self._refuse_tracing()
            arrive = prefetched or fetch(first)
            if isinstance(arrive, Exception):
                raise arrive
            prefetched = fetch(first + spans.step) if first + spans.step in spans else None
            self._go_to(epoch, min(first + spans.step, len(order)), len(order))
            self._given._write(literal(len(own_part(first)), dtypes.int64))
            yield arrive()

    def _read(self, numbers: Native, key: Key, first: int) -> Any:
        if isinstance(self._source, Columns):
            return self._source(numbers)
        # What a sample draws then depends only on its place in the epoch: not on reading ahead,
        # on other threads, on the number of ranks or on where a run resumed.
        with own_stream(random.fold_in(key, 0)) as go_to:
            samples = []
            for place, number in enumerate(numbers.tolist(), first):
                go_to(2 * place)
                samples.append(self._source(number))
            go_to(2 * first + 1)
            return self._source.batch(samples)

    def _send(self, batch: Any) -> Callable[[], Any]:
        # `check` moves and widens cells as they are read, so read the markers each time.
        flat, like = Flat(batch), [cell._read() for cell in self._like]
        if isinstance(self._source, Columns):
            parts = [_start_send(x, to.dtype, to.device) for x, to in zip(flat.leaves, like)]
        else:
            parts = [_start_send_like(x, *like) for x in flat.leaves]
        return lambda: flat.rebuild([arrive() for arrive in parts])

    def __repr__(self) -> str:
        options = f"batch_size={self.batch_size}, shuffle={self.shuffle}"
        return f"DataLoader({len(self._source)} samples, {options})"


def _open_source(data: Any, collate: Collate | None) -> tuple[Columns | Samples, list[State]]:
    """The source for `data`, and markers for the dtypes and devices of its batches."""
    source, arrays = source_of(data, collate)
    homes = [home_of(x) or default_device() for x in arrays] or [default_device()]
    if isinstance(source, Columns):
        kinds = [dtypes.canonical(x.dtype) for x in source.arrays]
        return source, list(map(_marker, kinds, homes))
    # The batches' dtypes are not known yet. If the two markers agree, `astype` has set both.
    return source, [_marker(dtypes.float32, homes[0]), _marker(dtypes.float64, homes[0])]


def _start_send_like(x: Any, narrow: Value, wide: Value) -> Callable[[], Any]:
    if not isinstance(x, np.ndarray):
        return lambda: x
    dtype = dtypes.canonical(x.dtype)
    is_cast = narrow.dtype is wide.dtype and dtypes.kind(dtype) == "f"
    return _start_send(x, wide.dtype if is_cast else dtype, wide.device)
