"""The graph IR: a traced function, and how to replay, rewrite, print and verify it."""

from xpgrad.graph.graph import Graph, Node, replay
from xpgrad.graph.trace import GraphTrace

__all__ = ["Graph", "GraphTrace", "Node", "replay"]
