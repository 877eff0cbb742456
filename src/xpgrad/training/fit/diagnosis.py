"""Why a training step is not finite."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.errors import NonFiniteError
from xpgrad.core.transactions.transaction import Transaction
from xpgrad.core.tree.cells import Param
from xpgrad.core.tree.structure import Flat, dotted
from xpgrad.debug.nonfinite import detect_nonfinite
from xpgrad.optim import Optimizer
from xpgrad.transforms.ad.reverse import value_and_grad
from xpgrad.transforms.arguments import leaf_value
from xpgrad.tree import map as tree_map

_MOST_NAMED = 5
BAD_UPDATE = "The update would make a parameter non-finite"


def _nonfinite_leaves(tree: Any, subject: str, allows_masks: bool = False) -> list[str]:
    """A sentence for each leaf that is not finite. `subject` has `{}` where its path goes."""
    flat, found = Flat(tree), []
    for leaf, path in zip(flat.leaves, flat.paths):
        if not dtypes.is_inexact((value := leaf_value(leaf)).dtype):
            continue
        host = value.host("Examining")
        counts = {"NaN": np.isnan(host).sum()}
        if isinstance(leaf, Param) or not allows_masks:
            counts["infinity"] = np.isinf(host).sum()
        if told := " and ".join(f"{what} in {n}" for what, n in counts.items() if n):
            found.append(f"{subject.format(dotted(path))} has {told} of its {host.size} values.")
    rest = len(found) - _MOST_NAMED
    return found if rest <= 1 else [*found[:_MOST_NAMED], f"So it is with {rest} more."]


def causes(
    model: Any, opt: Optimizer, loss: Callable[..., Any], batch: Sequence[Any]
) -> tuple[str, list[str]]:
    """Reruns a step without committing it, and returns its symptom and the causes found."""
    found = _nonfinite_leaves(batch, "The input batch, in item {!r},")
    found += _nonfinite_leaves(model, "The model's parameter or state {!r}", allows_masks=True)
    found += _nonfinite_leaves(opt, "The optimiser's {!r}", allows_masks=True)
    with Transaction().active():
        value, grads = value_and_grad(loss)(model, *batch)
        if not np.isfinite(number := float(value)):
            symptom = f"The loss is {number}"
        elif gradients := _nonfinite_leaves(grads, "The gradient of {!r}"):
            symptom = "The gradient is not finite"
            found += gradients
        else:
            symptom = BAD_UPDATE
            opt.update(model, tree_map(opt.scale, grads))
            found += _nonfinite_leaves(model, "After the update, {!r}", allows_masks=True)
            hint = "The loss and gradient are finite." if found else "Without jit, all is finite."
            return symptom, [*found, f"{hint} The rate may be too high."]
    try:
        with Transaction().active(), detect_nonfinite():
            value_and_grad(loss)(model, *batch)
    except NonFiniteError as error:
        found.append(" ".join([str(error), *getattr(error, "__notes__", ())]))
    return symptom, found
