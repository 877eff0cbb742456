"""Exchanging arrays from card to card, when each rank has one of its own."""

from __future__ import annotations

import socket
import warnings
from collections.abc import Callable
from typing import Any

import cupy

from xpgrad.core.backend import Native


def _library() -> Any:
    """CuPy's binding, or None if NCCL itself is not installed."""
    try:
        from cupy.cuda import nccl
    except ImportError:
        return None
    return nccl if nccl.available else None


class Nccl:
    """The link of one card, which must be the current one. Its work joins the current stream."""

    def connect(self, rank: int, gather: Callable[[Any], list[Any]]) -> bool:
        self._nccl = nccl = _library()
        cards = gather((socket.gethostname(), cupy.cuda.Device().pci_bus_id))
        if len(set(cards)) < len(cards):  # NCCL refuses two ranks on one card.
            return False
        if not all(gather(nccl is not None)):
            major = cupy.cuda.runtime.runtimeGetVersion() // 1000
            repair = f"Install it for every rank: pip install nvidia-nccl-cu{major}"
            warnings.warn(f"Without NCCL, arrays go through the host. {repair}", stacklevel=2)
            return False
        unique_id = gather(nccl.get_unique_id() if rank == 0 else None)[0]
        self._comm = nccl.NcclCommunicator(len(cards), unique_id, rank)
        return True

    def sum(self, x: Native) -> Native:
        nccl, width = self._nccl, x.dtype.itemsize // (2 if x.dtype.kind == "c" else 1)
        kind = nccl.NCCL_FLOAT32 if width == 4 else nccl.NCCL_FLOAT64
        return _run(self._comm.allReduce, x, x.nbytes // width, kind, nccl.NCCL_SUM)

    def broadcast(self, x: Native) -> Native:
        return _run(self._comm.broadcast, x, x.nbytes, self._nccl.NCCL_UINT8, 0)


def _run(collective: Callable[..., None], x: Native, count: int, *options: int) -> Native:
    source, out = x if x.flags.c_contiguous else x.copy(), cupy.empty(x.shape, x.dtype)
    if count:
        stream = cupy.cuda.get_current_stream().ptr
        collective(source.data.ptr, out.data.ptr, count, *options, stream)
    return out
