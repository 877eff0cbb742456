"""Loops and branches that are traced, differentiated and compiled as a whole."""
