"""The driver, its cards and its compiler."""
