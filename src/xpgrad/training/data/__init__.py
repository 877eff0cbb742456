"""Batches of samples, kept on the host and streamed to a device."""

from xpgrad.training.data.loader import DataLoader

__all__ = ["DataLoader"]
