"""The structured kernel IR, for kernels that loop and branch on their data."""
