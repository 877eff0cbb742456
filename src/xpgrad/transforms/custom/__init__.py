"""Functions whose derivatives or values the user supplies."""
