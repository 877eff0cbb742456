"""`fit`'s checkpoint, and how it tells its own run from another."""

from xpgrad.training.fit.checkpoint.data import data_facts, require_same_data
from xpgrad.training.fit.checkpoint.file import Checkpoint, History

__all__ = ["Checkpoint", "History", "data_facts", "require_same_data"]
