"""`DataLoader`: batches, in an order that a seed decides, on their way to a device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from xpgrad import random, settings
from xpgrad.core import dtypes
from xpgrad.core.array import Array, Key, uploaded
from xpgrad.core.backend import Native
from xpgrad.core.boundary import home_of, wants_arrays
from xpgrad.core.box import default_device
from xpgrad.core.cells import State
from xpgrad.core.context import context
from xpgrad.core.devices import CPU, Device
from xpgrad.core.dtypes import DType
from xpgrad.core.errors import TraceError, located
from xpgrad.core.nodes import node_kind
from xpgrad.core.objects import TreeObject
from xpgrad.core.structure import Flat
from xpgrad.core.values import Concrete, Value, literal
from xpgrad.data.sources import Collate, Columns, Samples, emptied, is_dataset
from xpgrad.distributed.group import Group
from xpgrad.distributed.launch import peers
from xpgrad.distributed.requests import Request
from xpgrad.random.keys import own_stream
from xpgrad.xp._operands import read


def _counter() -> State:
    return State._holding(literal(0, dtypes.int64))


def _marker(dtype: DType, device: Device) -> State:
    """An empty cell. What `to_device` and `astype` do to it, the loader does to its batches."""
    return State._holding(uploaded(np.empty(0, dtype), device))


def _sent(host: Native, dtype: DType, device: Device) -> Callable[[], Any]:
    """Starts a new host array on its way to `device`. The function gives it when it is wanted."""
    if host.dtype != dtype:
        with np.errstate(all="ignore"):  # No other cast warns of overflow.
            host = host.astype(dtype)
    arrive: Callable[[], Native]
    arrive = (lambda: host) if device is CPU else device.backend.start_upload(host)
    if wants_arrays(()):
        return lambda: Array(Concrete(arrive(), host.shape, dtype, device))
    return arrive


def _share(batch: range, group: Group | None) -> range:
    """This rank's part of a batch. If it does not divide evenly, the first ranks get one more."""
    if group is None:
        return batch
    each, extra = divmod(len(batch), group.size)
    start, stop = (rank * each + min(rank, extra) for rank in (group.rank, group.rank + 1))
    return batch[start:stop]


class DataLoader(TreeObject):
    """Iterates over `data` in batches.

    `data` is an array, a tree of arrays with one row for each sample, or any object with `__len__`
    and `__getitem__`. `collate_fn` makes a batch of a list of samples; by default they are stacked.

    The data stays on the host. `xg.to_device(loader, device)` gives a loader whose batches are on
    `device`, each sent while the one before is in use. Each `iter(loader)` starts a new epoch,
    except that the first after a load resumes. The order depends on `seed`, or else on the implicit
    random stream, and never on the device.

    After `xg.distributed.init()`, each rank gets its share of every batch, which may be empty.
    With `shard=False` it gets whole batches, and needs nothing of the other ranks.
    """

    _unsaved = ("_like", "_resume", "_given")
    _sealed = ("_like",)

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
        self.batch_size = settings.count("batch_size", batch_size, 1)
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(located(f"collate_fn must be a function, got {collate_fn!r}"))
        self.shuffle, self.drop_last, self.shard = shuffle, drop_last, shard
        self._source, self._like = _opened(data, collate_fn)
        draws = shuffle or isinstance(self._source, Samples)
        key = random.next_key() if draws and seed is None else random.key(seed or 0)
        self.key = State._holding(key._read())
        #: How many epochs have started, and how many samples the last one has given.
        self.epoch, self.position = _counter(), _counter()
        self._resume = _counter()
        #: How many samples the last batch had for this rank.
        self._given = _counter()

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return len(self._spans(0))

    @property
    def dataset(self) -> Any:
        """The samples, as an object with `__len__` and `__getitem__`."""
        return self._source.dataset if isinstance(self._source, Samples) else self._source

    def _spans(self, start: int) -> range:
        """Where in the epoch's order each batch begins."""
        last = len(self._source) - (self.batch_size - 1 if self.drop_last else 0)
        return range(start, last, self.batch_size)

    def _after_load(self) -> None:
        self._resume.value = True

    def _refuse_tracing(self) -> None:
        if context.staging is not None and not context.staging.once:
            problem = "A loader cannot be iterated under jit, which would keep its first batches"
            raise TraceError(located(problem, "Loop outside, and pass each batch in."))

    def __iter__(self) -> Iterator[Any]:
        self._refuse_tracing()
        if not (self._resume and int(self.epoch) > 0 and self._spans(int(self.position))):
            self.epoch.value, self.position.value = int(self.epoch) + 1, 0
        self._resume.value = False
        key, count = random.fold_in(Key(self.key._read()), int(self.epoch)), len(self._source)
        if self.shuffle:
            key = self._agreed(key)
            order = read(random.permutation(key, count, device="cpu")).host("Shuffling")
        else:
            order = np.arange(count)
        return self._batches(order, self._spans(int(self.position)), key)

    def _sharers(self) -> Group | None:
        return peers() if self.shard else None

    def _agreed(self, key: Key) -> Key:
        """The key of rank 0. With orders of their own, the ranks would lose and repeat samples."""
        if (group := self._sharers()) is None:
            return key
        terms = f"{len(self._source)} samples", f"batch_size={self.batch_size}"
        request = Request("is shuffling a loader", (*terms, f"the position {int(self.position)}"))
        return random.key(group.gather(request, int(key._read().host("Shuffling")))[0])

    def _batches(self, order: Native, spans: range, key: Key) -> Iterator[Any]:
        def share(first: int) -> range:
            return _share(range(first, min(first + spans.step, len(order))), self._sharers())

        def fetch(first: int) -> Callable[[], Any] | Exception:
            try:
                if own := share(first):
                    return self._send(self._read(order[own.start : own.stop], key, own.start))
                return self._send(emptied(self._read(order[first : first + 1], key, first)))
            except Exception as error:  # It belongs to the turn of this batch, not an earlier one.
                return error

        coming = None
        for first in spans:
            self._refuse_tracing()
            arrive = coming or fetch(first)
            if isinstance(arrive, Exception):
                raise arrive
            coming = fetch(first + spans.step) if first + spans.step in spans else None
            self.position.value = min(first + spans.step, len(order))
            self._given.value = len(share(first))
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
        # Read, since `check` moves and widens cells as they are read.
        flat, like = Flat(batch), [cell._read() for cell in self._like]
        if isinstance(self._source, Columns):
            parts = [_sent(x, to.dtype, to.device) for x, to in zip(flat.leaves, like)]
        else:
            parts = [_sent_like(x, *like) for x in flat.leaves]
        return lambda: flat.rebuild([arrive() for arrive in parts])

    def __repr__(self) -> str:
        options = f"batch_size={self.batch_size}, shuffle={self.shuffle}"
        return f"DataLoader({len(self._source)} samples, {options})"


def _opened(data: Any, collate: Collate | None) -> tuple[Columns | Samples, list[State]]:
    """The source for `data`, and markers for the dtypes and devices of its batches."""
    device = default_device()
    if not is_dataset(data, collate is not None):
        flat = Flat(dict(data) if isinstance(data, Mapping) and not node_kind(type(data)) else data)
        data, homes = Columns(flat), [home_of(x) or device for x in flat.leaves]
        if collate is None:
            kinds = [dtypes.canonical(x.dtype) for x in data.arrays]
            return data, list(map(_marker, kinds, homes))
        device = homes[0]
    # The dtypes of these batches are not known yet. Only `astype` can make two markers agree.
    widths = [_marker(dtypes.float32, device), _marker(dtypes.float64, device)]
    return Samples(data, collate), widths


def _sent_like(x: Any, narrow: Value, wide: Value) -> Callable[[], Any]:
    if not isinstance(x, np.ndarray):
        return lambda: x
    dtype = dtypes.canonical(x.dtype)
    is_cast = narrow.dtype is wide.dtype and dtypes.kind(dtype) == "f"
    return _sent(x, wide.dtype if is_cast else dtype, wide.device)
