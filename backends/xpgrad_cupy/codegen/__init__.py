"""From the kernel IR to CUDA C."""
