"""The arrays of PyTorch and JAX, on the generic backend."""
