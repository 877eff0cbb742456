"""Which steps of a frame can reach a result. The others feed a counter or a log, or never run."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from xpgrad.reads.results import Result
from xpgrad.reads.steps import Dataflow, Path, Step

#: A step of these kinds whose result is not used is there to see whether it raises.
_PROBES = {"attribute", "call", "free", "global", "item", "operator"}


def unreachable(
    flow: Dataflow, results: Mapping[Step, Result], is_steady: Callable[[Step], bool]
) -> set[Step]:
    """The steps behind branches that are known to go the other way, for all of the frame's run."""
    closed: set[Path] = set()
    for path in flow.paths:
        jumps = path.branch and results[path.branch].value
        goes_elsewhere = path.branch and jumps is (not path.jumps) and is_steady(path.branch)
        if goes_elsewhere or closed.issuperset(path.parents):
            closed.add(path)
    return {step for step in results if step.path in closed}


def propagate(flow: Dataflow, results: Mapping[Step, Result], skipped: set[Step]) -> None:
    """Sets the `sinks` of each result. A `skipped` step passes its own only to its branches."""
    for step, result in results.items():
        is_probe = step in flow.unused and step.kind in _PROBES and not result.is_output
        is_live = result.effect is None or result.is_kept or is_probe
        result.sinks = None if is_live else set(result.effect or ())
    for step, result in reversed(list(results.items())):
        for source in step.controls if step in skipped else (*step.operands, *step.controls):
            if (before := results.get(source)) and before.sinks is not None:
                before.sinks = None if result.sinks is None else before.sinks | result.sinks
