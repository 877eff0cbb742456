"""Running the checks on Python numbers on the host, so that no call waits for its device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from xpgrad.core.devices import NOWHERE
from xpgrad.core.values import QUIET
from xpgrad.graph import Node
from xpgrad.graph.graph import ancestry
from xpgrad.ops.python_check import python_check_p


class NumberChecks:
    """The checks that depend on scalar arguments alone, and the nodes that feed them.

    They run in every call, so they go straight to the backend: a replay would cost more than the
    rest of a small call.
    """

    def __init__(self, checks: Sequence[Node], numbers: Mapping[Node, int]) -> None:
        """`numbers` has each argument's position among a call's inputs."""
        own = dict.fromkeys(x for x in checks if x.op is python_check_p)
        #: The checks that are left to the device.
        self.others = [node for node in checks if node not in own]
        nodes = ancestry(own)
        #: The number of each argument that is read.
        self.inputs = {node: numbers[node] for node in nodes if node in numbers}
        self._constants = {node: node.known.data for node in nodes if node.known and not node.op}
        self._steps = [
            (node, partial(NOWHERE.backend.run, node.op)) for node in nodes if node.op is not None
        ]

    def before(self, call: Callable[[Mapping[int, Any]], Any]) -> Callable[..., Any]:
        """`call`, preceded by the checks."""
        if not self.inputs:
            return call

        pick, passed = itemgetter(*self.inputs.values()), None

        def checked(given: Mapping[int, Any]) -> Any:
            nonlocal passed
            # Most settings are the same in each call.
            if (arguments := pick(given)) != passed:
                QUIET.copy().run(self._run, given)
                passed = arguments
            return call(given)

        return checked

    def _run(self, given: Mapping[int, Any]) -> None:
        values = self._constants.copy()
        for node, number in self.inputs.items():
            values[node] = node.dtype.type(given[number])
        for node, step in self._steps:
            values[node] = step([values[arg] for arg in node.args], node.params)
