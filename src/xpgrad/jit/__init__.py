"""The front end of `jit`: tracing a function, and finding the trace that serves a call.

A call goes from `function` to `cache`, which looks for a trace by the `keys` of its arguments and
then checks that trace's `guards`, or on a repeat call its `fast_guards`. Failing that, `tracing`
runs the function in a `recorder`, while `xpgrad.reads` finds what else it depends on. `dispatch`
hands the graph to a backend.

Guards on Python state are checked before a call. A guard on a traced value would be one more check
in the graph: a key already has any number of traces, and a call that fails a check commits nothing.
"""

from xpgrad.jit.function import jit

__all__ = ["jit"]
