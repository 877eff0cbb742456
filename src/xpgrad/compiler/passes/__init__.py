"""Passes over the graph. Each is a function `(graph, context) -> graph`, listed in `pipeline`."""
