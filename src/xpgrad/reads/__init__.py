"""Finding out what Python state a function reads, so that a trace of it is never used stale.

1. `observer` notes each frame that runs while the function is traced.
2. `bytecode` turns the frame's code into a graph of `steps`, and `frames` evaluates as much of that
   as the frame's globals and arguments decide, with `lookups` and `calls`. This tells which
   variables, attributes and items it reads. `liveness` tells which of those can reach a result.
3. `snapshot` keeps each as a `read.Read`. An object that goes where it cannot be followed
   `escapes`, and all that could be read from it is kept. `analysis` puts the frames together.
4. `matching` tells whether the reads would still give the same.
"""

from xpgrad.reads.dependencies import Dependencies, Drift
from xpgrad.reads.observer import Observer, asks, unobserved

__all__ = ["Dependencies", "Drift", "Observer", "asks", "unobserved"]
