"""The program: buffers, and the kernels and library calls that fill them."""
