"""Function transforms. Each is a small interpreter of primitives, and they nest in any order."""
