"""The processor, its threads, and machine code for it."""
