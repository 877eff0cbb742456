"""`check`: does a function give the same gradient everywhere, and is that gradient right?"""

from xpgrad.checking.checker import check
from xpgrad.checking.report import Comparison, Culprit, Report

__all__ = ["Comparison", "Culprit", "Report", "check"]
