"""`check`: does a function give the same gradient everywhere, and is that gradient right?"""

from xpgrad.debug.check.checker import check
from xpgrad.debug.check.report import Comparison, Culprit, Report

__all__ = ["Comparison", "Culprit", "Report", "check"]
