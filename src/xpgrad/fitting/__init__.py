"""`fit`: the usual training loop."""

from xpgrad.fitting.epochs import fit

__all__ = ["fit"]
