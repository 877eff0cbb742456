"""`fit`: the usual training loop."""

from xpgrad.training.fit.epochs import fit

__all__ = ["fit"]
