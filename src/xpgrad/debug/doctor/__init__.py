"""`xpgrad doctor`: which part of an installation is at fault, and what mends it."""
