"""From the kernel IR to LLVM IR."""
