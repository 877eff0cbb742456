"""Looking at values from inside transforms and compiled code."""

from __future__ import annotations

import builtins
import string
from collections.abc import Callable, Sequence
from typing import Any

from xpgrad.core.array import Scalar
from xpgrad.core.backend import Native
from xpgrad.core.boundary import Call
from xpgrad.core.devices import NOWHERE
from xpgrad.core.errors import located
from xpgrad.core.tree.structure import NUMBERS
from xpgrad.ops.effects import on_host
from xpgrad.ops.movement import transfer
from xpgrad.reads.calls import defers_first_argument
from xpgrad.transforms.arguments import require_function
from xpgrad.transforms.staging import Packed


@defers_first_argument
def callback(f: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """Calls `f(*args, **kwargs)` on the host, with NumPy arrays, each time that it is reached.

    That holds under `jit`, in loops and in custom backward rules too, and calls keep the order of
    the program. Under `vmap` there is one for each batch element, if an argument is batched. A step
    that reverse mode recomputes makes no second call. What `f` returns is ignored.

    >>> seen = []
    >>> _ = xg.jit(lambda x: xg.debug.callback(seen.append, 2 * x))(np.ones(2))
    >>> seen
    [array([2., 2.])]
    """
    require_function(f, "debug.callback")
    with Call(args, kwargs) as call:
        arguments = Packed((args, kwargs), "debug.callback", lambda x: isinstance(x, NUMBERS))
        numbers = {n for n, x in enumerate(arguments.flat.leaves) if isinstance(x, Scalar)}

        def action(arrays: Sequence[Native]) -> None:
            leaves = arguments.leaves(arrays, lambda leaf, array: array)
            leaves = [x.item() if n in numbers else x for n, x in enumerate(leaves)]
            positional, keywords = arguments.flat.rebuild(leaves)
            f(*positional, **keywords)

        values = [x.detach() for x in arguments.values]
        device = next((x.device for x in values if x.device is not NOWHERE), call.device)
        on_host(action, [transfer(x, device) for x in values], device)


def print(fmt: str, /, *args: Any, **kwargs: Any) -> None:
    """Prints `fmt.format(*args, **kwargs)` each time that it is reached, as `callback` would.

    >>> _ = xg.fori_loop(0, 2, lambda i, x: xg.debug.print("step {}: {:.1f}", i, x) or x / 2, 1.0)
    step 0: 1.0
    step 1: 0.5
    """
    if not isinstance(fmt, str):
        problem = f"debug.print takes a format string first, got {type(fmt).__name__}"
        raise TypeError(located(problem, 'Write xg.debug.print("x = {}", x).'))
    if (args or kwargs) and all(field is None for _, field, _, _ in string.Formatter().parse(fmt)):
        problem = f"debug.print got values, but {fmt!r} has no field for them"
        raise ValueError(located(problem, 'Write xg.debug.print("x = {}", x).'))

    def show(*positional: Any, **keywords: Any) -> None:
        builtins.print(fmt.format(*positional, **keywords))

    callback(show, *args, **kwargs)
