"""Which numbers among a call's arguments are traced, and as what."""

from __future__ import annotations

from typing import Any

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.devices import NOWHERE
from xpgrad.core.numbers import Number, is_traceable, number_class
from xpgrad.core.values import Value


def is_traced_number(leaf: Any) -> bool:
    # A traced integer is an int64, so one that does not fit has to be static.
    too_large = isinstance(leaf, np.unsignedinteger) and int(leaf) >= 2**63
    return isinstance(leaf, (float, np.generic)) and is_traceable(type(leaf)) and not too_large


def number_key(number: Any) -> tuple[Any, ...]:
    """What a trace assumes about a traced number. It ends in a shape, a dtype and a device."""
    return type(number), (), dtypes.scalar_dtype(number), NOWHERE


def number_tracer(number: Any, node: Value) -> Number:
    """What the function gets in place of `number`, whose input is `node`."""
    cls: type = type(number)
    return number_class(cls)(node)
