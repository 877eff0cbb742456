"""Loops that are traced, differentiated and compiled once for all their steps."""
