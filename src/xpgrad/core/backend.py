"""The backend protocol. It is provisional: outside the compatibility promise."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.context import revision
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.errors import located
from xpgrad.core.forks import ForkSafeLock
from xpgrad.core.plain_arrays import require_plain

if TYPE_CHECKING:
    from xpgrad.core.primitive import Primitive
    from xpgrad.core.values import Value

#: An array of some library: NumPy's, CuPy's, or any other that follows the standard.
Native: TypeAlias = Any
Implementation: TypeAlias = Callable[..., Native]


class MissingDType(TypeError):
    """A device cannot hold a dtype."""

    dtype: DType


class Link(Protocol):
    """Collectives between the devices of several ranks that bypass the host, as NCCL's do."""

    def connect(self, rank: int, gather: Callable[[Any], list[Any]]) -> bool:
        """Whether it can join the ranks, which all ask at once. `gather` lists an item of each."""

    def sum(self, x: Native) -> Native:
        """The sum over the ranks of a vector, real or complex, of single or double precision."""

    def broadcast(self, x: Native) -> Native:
        """A copy of rank 0's vector, of any dtype."""


class Backend:
    """One device of one array library.

    As it stands this class is the generic path, which calls nothing but the standard's
    functions. A subclass replaces what its library does faster or differently. One that generates
    code also has the method of `graph.task.Compiler`.
    """

    #: Above this many scores, causal attention that a library `replaces` is not guarded against
    #: NaN in later positions.
    most_guarded_scores = math.inf

    def __init__(self, xp: Any, native_device: Any) -> None:
        self.xp = xp
        self.native_device = native_device
        held = xp.__array_namespace_info__().dtypes(device=native_device)
        self._native_dtypes = {d: held[d.name] for d in dtypes.ALL if d.name in held}
        #: How each primitive runs eagerly, by name. Compiled code is free to do otherwise.
        self.implementations: dict[str, Implementation] = {}
        #: Replacements that hold in compiled code too.
        self.overrides: dict[str, Implementation] = {}
        #: The implementations that take half precision as it is. The others are given float32.
        self.unwidened: set[str] = set()

    def dtype(self, dtype: DType) -> Any:
        """The library's own object for `dtype`."""
        if dtype not in self._native_dtypes:
            problem = f"{self.xp.__name__} has no {dtype} on {self.native_device}"
            error = MissingDType(located(problem, "Cast to another dtype with xg.astype."))
            error.dtype = dtype
            raise error
        return self._native_dtypes[dtype]

    def holds(self, dtype: DType) -> bool:
        """Whether the device has `dtype`."""
        try:
            self.dtype(dtype)
        except MissingDType:
            return False
        return True

    def describe(self, array: Native) -> tuple[Shape, DType]:
        """The shape and dtype of one of the library's arrays."""
        require_plain(array)
        for dtype, native in self._native_dtypes.items():
            if array.dtype == native:
                return tuple(array.shape), dtype
        raise TypeError(located(f"xpgrad has no dtype {array.dtype}"))

    def upload(self, host: Native) -> Native:
        """A copy on this device of a NumPy array or scalar."""
        host = np.array(host, order="C")
        dtype = self.dtype(dtypes.canonical(host.dtype))
        return self.xp.asarray(host, dtype=dtype, device=self.native_device, copy=True)

    def start_upload(self, host: Native) -> Callable[[], Native]:
        """Starts an `upload`, and returns a function that finishes it. `host` will not change."""
        return partial(self.upload, host)

    def download(self, array: Native) -> Native:
        """A copy as a NumPy array."""
        return np.array(np.from_dlpack(self.copy(array)))

    def copy(self, array: Native) -> Native:
        """A writable copy that shares no memory."""
        return self.xp.asarray(array, copy=True)

    def detach(self, array: Native) -> Native:
        """The same array, with no history in its library's own autodiff."""
        return array

    def assign(self, target: Native, source: Native) -> None:
        """Overwrites `target`. Only backends that compile are asked to."""
        target[...] = source

    def same_bits(self, first: Native, second: Native) -> bool:
        """Whether two arrays of one shape and dtype surely hold the same values."""
        xp = self.xp
        if xp.isdtype(first.dtype, "complex floating"):
            return all(self.same_bits(part(first), part(second)) for part in (xp.real, xp.imag))
        same = first == second
        if xp.isdtype(first.dtype, "real floating"):
            same = same & (xp.signbit(first) == xp.signbit(second))
        return bool(xp.all(same))

    def adopt(self, op: Primitive, host: Native) -> Native:
        """Converts a host operand that belongs to no device into one that `op` takes here."""
        return self.upload(host)

    def run(self, op: Primitive, operands: Sequence[Native], params: dict[str, Any]) -> Native:
        """Runs one primitive. The result may share memory with an operand."""
        function = self.overrides.get(op.name) or self.implementations.get(op.name)
        if function is None:
            function = self.implementations[op.name] = partial(op.impl, self)
        return function(*operands, **params)

    def takes_half(self, op: Primitive) -> bool:
        """Whether `run` is to get operands of half precision for `op`, and accumulates wider."""
        return op.name in self.unwidened and op.name not in self.overrides

    def replaces(self, op: Primitive, args: Sequence[Value], params: dict[str, Any]) -> bool:
        """Whether a library call takes the composite `op` here, so that `jit` keeps it whole."""
        return op.name in self.overrides

    @contextmanager
    def override(self, name: str, function: Implementation) -> Iterator[None]:
        """Runs the primitive `name` through `function` for a while, under `jit` as well."""
        before = self.overrides
        self.overrides = {**before, name: function}
        revision.advance()
        try:
            yield
        finally:
            self.overrides = before
            revision.advance()

    def synchronize(self) -> None:
        """Waits for queued work."""

    def order_streams(self, finish: bool = False) -> None:
        """Called round each use of a cell: later work must follow that of the previous caller.

        With `finish`, it also waits for the work that this thread has queued.
        """

    def execution_lock(self) -> ForkSafeLock:
        """The reentrant lock to hold while calling an executable that updates cells in place."""
        return ForkSafeLock(threading.RLock)

    def link(self) -> Link | None:
        """This device's one link, or None to have `xg.distributed` go through the host."""
        return None


class Plugin(Protocol):
    """What an entry point in the group ``xpgrad.backends`` refers to.

    The entry point's name is the name of its devices. Loading it should import no array library.
    It may also have a method ``checkup()``, which gives `xpgrad doctor` a `core.checkup.Checkup`.
    """

    #: Whether the devices are numbered, as in ``gpu:0``.
    numbered: bool

    def count(self) -> int:
        """How many devices are usable."""

    def open(self, index: int) -> Backend:
        """The backend of one device. Raises `DeviceError` with the cause if it is unusable."""

    def locator(self, kind: type) -> Callable[[Any], int | None] | None:
        """If `kind` is this library's array type, a function from array to device index.

        It gives None for an array on a device that is left to the generic path.
        """

    def index_of(self, native_device: object) -> int | None:
        """The index that one of this library's device objects stands for."""
