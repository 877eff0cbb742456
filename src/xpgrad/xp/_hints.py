"""What to write in place of the array methods of PyTorch, CuPy and JAX."""

from __future__ import annotations

from typing import NoReturn

from xpgrad.core.errors import located

_GRADIENT = "grads = xg.grad(loss)(model, x, y)"
_HINTS = {
    "at": "x[i] = v, or xp.scatter_add(x, i, v)",
    "backward": _GRADIENT,
    "grad": _GRADIENT,
    "requires_grad_": "xg.grad(f)(x), or nn.freeze(model)",
    "detach": "xg.stop_gradient(x)",
    "clone": "x.copy()",
    "numpy": "xg.to_numpy(x)",
    "get": "xg.to_numpy(x)",
    "cpu": 'xg.to_device(x, "cpu")',
    "cuda": 'xg.to_device(x, "gpu")',
    "to": "xg.to_device(x, device), or x.astype(dtype)",
    "float": "x.astype(xp.float32)",
    "double": "x.astype(xp.float64)",
    "long": "x.astype(xp.int64)",
    "view": "x.reshape(shape)",
    "permute": "x.transpose(axes)",
    "unsqueeze": "xp.expand_dims(x, axis=axis)",
    "expand": "xp.broadcast_to(x, shape)",
    "masked_fill": "xp.where(mask, value, x)",
    "numel": "x.size",
    "dim": "x.ndim",
}


class _Absent:
    """An attribute that is missing, and says why. A `__getattr__` would slow all the others."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, array: object, owner: type) -> NoReturn:
        repair = f"Write {_HINTS[self._name]}"
        raise AttributeError(located(f"An array has no .{self._name}", repair))


def _without_absent(array: object) -> list[str]:
    return [name for name in object.__dir__(array) if name not in _HINTS]


MEMBERS = {"__dir__": _without_absent} | {name: _Absent(name) for name in _HINTS}
