"""JAX's arrays on the generic path. Importing this imports JAX."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Implementation, Native
from xpgrad.core.errors import DeviceError, TraceError, located
from xpgrad.core.interop import integers
from xpgrad.core.primitive import Primitive


def locate(array: Native) -> Any:
    if isinstance(array, jax.core.Tracer):
        problem = "xpgrad cannot run inside a transform of JAX's"
        raise TraceError(located(problem, "Use xg.jit, xg.grad and xg.vmap instead."))
    if len(array.devices()) != 1:
        problem = "This JAX array is spread over several devices"
        raise DeviceError(located(problem, "Gather it with jax.device_put."))
    return next(iter(array.devices()))


def name_of(device: Any) -> str:
    return "jax" if device == jax.devices()[0] else f"jax:{device.platform}:{device.id}"


def open_device(place: str) -> Backend:
    """The backend for what follows "jax:" in a name."""
    platform, _, number = place.partition(":")
    try:
        found = [d for d in jax.devices(platform or None) if number in ("", str(d.id))]
        return JaxBackend(found[0])
    except (IndexError, RuntimeError) as error:
        raise DeviceError(located(f"JAX has no device {place!r}")) from error


def _require_x64() -> None:
    # Even float32 programs need it: indices and random bits are int64, and sums run in float64.
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        problem = "JAX would silently narrow float64 and int64, so xpgrad needs its x64 mode"
        repair = 'Call jax.config.update("jax_enable_x64", True), or set JAX_ENABLE_X64=1.'
        raise TypeError(located(problem, repair))


def _update_slice(x: Native, part: Native, *, window: Sequence[range]) -> Native:
    return x.at[tuple(slice(r.start, r.stop, r.step) for r in window)].set(part)


def _by_kind(of_integers: Implementation, of_others: Implementation) -> Implementation:
    return lambda a, b: of_integers(jnp, a, b) if a.dtype.kind in "iu" else of_others(a, b)


def _extreme(reduce: Implementation, x: Native, *, axes: tuple[int, ...]) -> Native:
    result = reduce(x, axis=axes)
    if x.dtype.kind != "f":
        return result
    return jnp.where(jnp.isnan(x).any(axis=axes), jnp.nan, result)  # Long rows lose their NaN.


class JaxBackend(Backend):
    """JAX clamps a bad index and accepts host arrays, but xpgrad lets neither reach it."""

    def __init__(self, device: Any) -> None:
        super().__init__(jnp, device)
        self._native_dtypes = {d: d for d in (*dtypes.ALL, dtypes.float16, dtypes.bfloat16())}
        self.implementations.update(
            complex=jax.lax.complex,
            floor_divide=_by_kind(integers.floor_divide, jnp.floor_divide),
            # The default is TF32 or worse.
            matmul=lambda a, b, **_: jnp.matmul(a, b, precision="highest"),
            max=partial(_extreme, jnp.max),
            min=partial(_extreme, jnp.min),
            pow=_by_kind(integers.power, jnp.pow),  # JAX reads six bits of an integer exponent.
            remainder=_by_kind(integers.remainder, jnp.remainder),
            scatter_add=lambda x, positions, rows: x.at[positions].add(rows),
            update_slice=_update_slice,
        )

    def upload(self, host: Native) -> Native:
        _require_x64()
        # JAX may keep the memory that it is given, so it gets a copy.
        return jax.device_put(np.array(host, dtypes.canonical(host.dtype)), self.native_device)

    def download(self, array: Native) -> Native:
        return np.array(array, order="C")

    def copy(self, array: Native) -> Native:
        _require_x64()
        # Nothing can write to an array, but its owner can donate or delete it.
        return jax.device_put(array, self.native_device, may_alias=False)

    def assign(self, target: Native, source: Native) -> None:
        raise TypeError(located("A JAX array cannot be overwritten", "Keep it in an nn.State."))

    def run(self, op: Primitive, operands: Sequence[Native], params: dict[str, Any]) -> Native:
        _require_x64()
        return super().run(op, operands, params)
