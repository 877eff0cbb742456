"""The traced graph and its replay."""

from xpgrad.graph.graph import Graph, Node, replay
from xpgrad.graph.trace import GraphTrace

__all__ = ["Graph", "GraphTrace", "Node", "replay"]
