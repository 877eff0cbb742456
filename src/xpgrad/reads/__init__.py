"""Finding out what Python state a function reads, so that a trace of it is never used stale.

1. `observer` notes each frame that runs while the function is traced.
2. `bytecode` turns the frame's code into a dataflow graph, and `frames` evaluates as much of that
   as the frame's globals and arguments decide. This tells which variables, attributes and items
   it reads, and which of those feed only a counter or a log.
3. `snapshot` keeps each of those as a `read.Read`. An object that goes where it cannot be followed
   `escapes`, and all that could be read from it is kept.
4. `matching` tells whether the reads would still give the same.
"""

from xpgrad.reads.dependencies import Dependencies, Drift
from xpgrad.reads.observer import Observer, unobserved

__all__ = ["Dependencies", "Drift", "Observer", "unobserved"]
