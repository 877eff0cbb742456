"""Tracing a function to its graph, and comparing that with a text."""

import textwrap

import numpy as np
import pytest

import xpgrad as xg
from xpgrad.graph.printer import format_graph
from xpgrad_numpy.backend import NumPyBackend


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def task_of(f, *args):
    """What `jit` would ask the CPU to compile."""
    tasks = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NumPyBackend, "compile", lambda self, task: tasks.append(task))
        xg.jit(f).explain(*args)
    return tasks[-1]


def graph_of(f, *args):
    return task_of(f, *args).graph


def assert_prints(graph, text):
    assert format_graph(graph) == textwrap.dedent(text).strip()
