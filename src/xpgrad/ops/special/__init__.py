"""Special functions by family, each with its derivative and its algorithm for any library."""
