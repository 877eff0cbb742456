"""The kernel IR, which a backend renders as machine code, and how it is built."""
