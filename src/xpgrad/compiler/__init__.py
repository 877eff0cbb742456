"""The compiler behind `jit`, which knows no device.

A backend describes itself in a `target.Target`, and calls `lower.lower` for a program to render.
`pipeline` lists the passes over the graph. docs/architecture.md follows a step through all stages.
"""
