"""Reading and dropping the producer of a value."""

from __future__ import annotations

from xpgrad.core.values import Trace, Value
from xpgrad.transforms.ad.base import ADValue, Producer


def producer_of(x: Value, trace: Trace, kind: str | None = None) -> Producer | None:
    producer = x.producer if isinstance(x, ADValue) and x.trace is trace else None
    return producer if producer and kind in (None, producer.kind) else None


def without_producer(x: Value, trace: Trace) -> Value:
    """`x` without its producer, which would keep that operation's operands alive."""
    producer = producer_of(x, trace)
    return x.over(x.primal) if isinstance(x, ADValue) and producer and producer.args else x
