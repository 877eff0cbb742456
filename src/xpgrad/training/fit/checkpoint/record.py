"""What a checkpoint says about its run. It is metadata, so that `load(like=)` still works."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from xpgrad.training.fit.checkpoint.changes import Rates
from xpgrad.training.fit.checkpoint.facts import Facts
from xpgrad.training.fit.checkpoint.signature import StepSignature

_KEY = "xpgrad.fit"


class TracedStep(NamedTuple):
    #: Where it was traced. Elsewhere the same step may have another graph.
    platform: str
    #: The spec of the batch that it was traced for.
    batch: Any
    signature: StepSignature


class RunRecord(NamedTuple):
    facts: Facts
    #: Facts that may change in mid-run, but not when `fit` would only return the old results.
    conditions: Facts
    #: The optimiser's step counts and rates when the run began.
    start: Rates
    step: TracedStep | None = None
    #: Of an opaque loader, the parts of the first batch that were the same in every epoch.
    first_batch: Facts | None = None

    def as_metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(self)}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> RunRecord | None:
        """None for a file that has none, as those of 0.1.0."""
        if _KEY not in metadata:
            return None
        facts, conditions, start, step, first_batch = json.loads(metadata[_KEY])
        step = step and TracedStep(step[0], step[1], StepSignature(*step[2]))
        return cls(dict(facts), dict(conditions), Rates(*start), step, first_batch)
