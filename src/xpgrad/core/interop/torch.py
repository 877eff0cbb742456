"""PyTorch's tensors on the generic path. Importing this imports PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from array_api_compat import torch as xp

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.errors import DeviceError, TraceError, located
from xpgrad.core.interop import integers
from xpgrad.core.primitive import Primitive
from xpgrad.core.tuples import ShapeDtype


def locate(tensor: Native) -> Any:
    return tensor.device


def name_of(device: Any) -> str:
    return "torch" if device.type == "cpu" else f"torch:{device.type}:{device.index or 0}"


def open_device(place: str) -> Backend:
    """The backend for what follows "torch:" in a name."""
    try:
        device = torch.device(place or "cpu")
        torch.zeros(1, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise DeviceError(located(f"PyTorch cannot use the device {place!r}", cause)) from error
    return TorchBackend(device)


def _matmul(a: Native, b: Native, **_: bool) -> Native:
    with torch.autocast(a.device.type, enabled=False):
        return a @ b


def _floor_divide(a: Native, b: Native) -> Native:
    return xp.floor_divide(a, b) if a.is_floating_point() else integers.floor_divide(xp, a, b)


def _remainder(a: Native, b: Native) -> Native:
    if not a.is_floating_point():
        return integers.remainder(xp, a, b)
    # PyTorch gives NaN where the quotient overflows, so multiples of `b` are taken off first.
    # That is exact, and one that is infinite takes nothing off.
    factor = 2.0**70 if a.dtype is torch.float32 else 2.0**525
    for multiple in (b * factor * factor * factor, b * factor * factor, b * factor):
        a = torch.fmod(a, multiple)
    return torch.remainder(a, b)


def _searchsorted(table: Native, values: Native, *, side: str) -> Native:
    # PyTorch sorts NaN last, but goes astray when it searches past one.
    numbers = table[~table.isnan()]
    found = torch.searchsorted(numbers, values.contiguous(), side=side)
    return torch.where(values.isnan(), len(numbers if side == "left" else table), found)


def _refusal(what: str) -> TraceError:
    repair = (
        "Differentiate with xg.grad or xg.vjp. If the tensor should be a constant, pass "
        "x.detach(), or make the call under torch.no_grad()."
    )
    return TraceError(located(f"{what} cannot differentiate through xpgrad", repair))


class _Barrier(torch.autograd.Function):  # type: ignore[misc]
    """A copy of a result that depends on `sources` in PyTorch's graph, and raises in backward."""

    @staticmethod
    def forward(ctx: Any, result: Native, *sources: Native) -> Native:
        return result.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *cotangents: Native) -> None:
        raise _refusal("PyTorch's backward pass")


def _is_recorded(tensor: Native) -> bool:
    return bool(tensor.requires_grad) and torch.is_grad_enabled()


def _refuse_transformed(tensor: Native) -> None:
    """Raises for a tensor whose derivative is sure to be asked for."""
    while (inner := torch.func.debug_unwrap(tensor, recurse=False)) is not tensor:
        is_mapped = inner.ndim > tensor.ndim  # Such a tensor cannot be asked for its tangent.
        if _is_recorded(tensor) or _is_recorded(inner) or (not is_mapped and _has_tangent(tensor)):
            raise _refusal("torch.func")
        tensor = inner
    if _has_tangent(tensor):
        raise _refusal("PyTorch's forward mode")


def _has_tangent(tensor: Native) -> bool:
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


class TorchBackend(Backend):
    """Results stay connected in PyTorch's autograd, so that a backward pass through them raises."""

    def __init__(self, device: Any) -> None:
        # The namespace leaves out the wide unsigned dtypes, which PyTorch can only store.
        super().__init__(xp, device)
        self._native_dtypes |= {dtypes.float16: torch.float16, dtypes.bfloat16(): torch.bfloat16}
        self.implementations.update(
            complex=torch.complex,
            floor_divide=_floor_divide,
            matmul=_matmul,
            remainder=_remainder,
            searchsorted=_searchsorted,
        )

    def describe(self, array: Native) -> tuple[Shape, DType]:
        if array.layout is not torch.strided or array.is_nested:
            raise TypeError(located("xpgrad takes only dense tensors", "Use x.to_dense()."))
        return super().describe(array)

    def upload(self, host: Native) -> Native:
        host = np.array(host, dtype=dtypes.canonical(host.dtype), order="C")
        dtype = self.dtype(dtypes.canonical(host.dtype))
        if dtype is torch.bfloat16:  # The two libraries exchange it only as bits.
            host = host.view(np.int16)
        return torch.from_numpy(host).view(dtype).to(self.native_device)

    def download(self, array: Native) -> Native:
        host = self.copy(array.detach()).cpu()
        if host.dtype is torch.bfloat16:
            return host.view(torch.int16).numpy().view(dtypes.bfloat16())
        return host.numpy()

    def copy(self, array: Native) -> Native:
        _refuse_transformed(array)
        if _is_recorded(array):
            return _Barrier.apply(array.detach(), array)
        return array.detach().clone(memory_format=torch.contiguous_format)

    def detach(self, array: Native) -> Native:
        return array.detach()

    def assign(self, target: Native, source: Native) -> None:
        target.detach().copy_(source.detach())

    def run(self, op: Primitive, operands: Sequence[Native], params: dict[str, Any]) -> Native:
        # The operand of a transfer is on the host.
        if op.name == "transfer" or not any(x.requires_grad for x in operands):
            return self._run(op, operands, params)
        out = self._run(op, [x.detach() for x in operands], params)
        if op.name == "stop_gradient":
            return out
        if op.multiple_results:
            return [_Barrier.apply(x, *operands) for x in out]
        return _Barrier.apply(out, *operands)

    def _run(self, op: Primitive, operands: Sequence[Native], params: dict[str, Any]) -> Native:
        if op.name in ("fft", "rfft", "irfft") and not operands[0].numel():  # MKL refuses these.
            shape, dtype = op.abstract_eval(ShapeDtype(*self.describe(operands[0])), **params)
            return operands[0].new_empty(shape, dtype=self.dtype(dtype))
        return super().run(op, operands, params)

    def synchronize(self) -> None:
        if self.native_device.type != "cpu":
            torch.accelerator.synchronize(self.native_device)
