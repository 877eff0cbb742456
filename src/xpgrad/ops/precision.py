"""`precision`: trading the accuracy of products, convolutions and attention for speed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from xpgrad.core import dtypes
from xpgrad.core.context import context, scoped
from xpgrad.core.errors import located
from xpgrad.core.values import Value
from xpgrad.ops.movement import cast

_MODES = ("float32", "tf32", "bfloat16", "float16")


def precision(mode: str) -> AbstractContextManager[None]:
    """Sets how this thread computes products, convolutions and attention of float32 arrays.

    "float32", the default, is exact float32. "tf32" lets a GPU round the operands to 10 bits.
    "bfloat16" and "float16" are mixed precision: the operands and the result are rounded to that
    type. The result is still a float32 array, so weights, statistics and losses stay float32.
    A backward pass has the precision of its forward pass, wherever it runs. Factorisations,
    solvers, FFTs and update rules keep their full precision.
    """
    if not isinstance(mode, str) or mode not in _MODES:
        listed = ", ".join(f'"{known}"' for known in _MODES)
        raise ValueError(located(f"precision must be one of {listed}, got {mode!r}"))
    return _in_mode(mode)


@contextmanager  # Which makes it a decorator too.
def _in_mode(mode: str) -> Iterator[None]:
    with scoped(precision=mode):
        yield


def at_precision(product: Callable[..., Value], *operands: Value, **params: object) -> Value:
    """`product(*operands, **params)` at the current precision."""
    mode = context.precision
    if mode == "float32" or operands[0].dtype is not dtypes.float32:
        return product(*operands, **params)
    if mode == "tf32":
        return product(*operands, **params, tf32=True)
    half = dtypes.canonical(mode)
    return cast(product(*(cast(x, half) for x in operands), **params), dtypes.float32)


def from_rounded(product: Callable[..., Value], *operands: Value, **params: object) -> Value:
    """As `at_precision`, for a `product` that widens its operands and whose result stays wide."""
    if context.precision == "float32" or operands[0].dtype is not dtypes.float32:
        return product(*operands, **params)
    # TF32 has all the digits of either half precision, and the range of float32.
    narrow = dtypes.float32 if context.precision == "tf32" else dtypes.canonical(context.precision)
    return product(*(cast(x, narrow) for x in operands), **params, tf32=True)
