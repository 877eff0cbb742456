"""The front end of `jit`: tracing a function, and finding the trace that serves a call."""

from xpgrad.jit.function import jit

__all__ = ["jit"]
