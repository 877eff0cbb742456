"""A signature of what a training step computes, taken from its graph.

It does not depend on how the loss, the model and the rule are written, or on addresses in memory.
The graph is traced for the shapes of a batch, which the checkpoint keeps.
"""

from __future__ import annotations

import hashlib
from collections import Counter, namedtuple
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from xpgrad import xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array, Key, value_of
from xpgrad.core.boundary import Call
from xpgrad.core.devices import NOWHERE, Device, resolve
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import Primitive
from xpgrad.core.tree.cells import Cell, Param
from xpgrad.core.tree.nodes import node_kind
from xpgrad.core.tree.structure import NUMBERS, Flat
from xpgrad.core.values import Value
from xpgrad.graph.graph import Graph, Node
from xpgrad.optim import Optimizer
from xpgrad.training.fit.checkpoint.facts import Fingerprint, agree
from xpgrad.transforms.ad.reverse import value_and_grad
from xpgrad.transforms.staging import Packed, StagingTrace

#: Signatures are compared only within one release. Raise this if graphs change between releases.
GRAPH_VERSION = 2
_MOST_NAMED = 5


class StepSignature(NamedTuple):
    digest: int
    #: How often each operation and each number occurs in it.
    terms: dict[str, int]
    #: The fingerprints of the arrays that it closes over.
    arrays: list[list[float]]
    #: The fingerprints of the parameters that it reads but does not train, such as a teacher's.
    weights: list[list[float]]

    def differences(self, now: StepSignature) -> Iterator[str]:
        subject = "what the loss, the model and the rule compute"
        if self.digest != now.digest:
            ours, theirs = Counter(self.terms), Counter(now.terms)
            told = [
                f"more of {', '.join([*more][:_MOST_NAMED])} {when}"
                for more, when in [(ours - theirs, "then"), (theirs - ours, "now")]
                if more
            ]
            yield f"{subject}: {'; '.join(told) or 'the same operations, put together otherwise'}"
        elif not all(map(agree, self.arrays, now.arrays)):
            yield f"{subject}: other values in an array that one of them closes over"


def batch_spec(batch: Any) -> Any:
    """A batch as JSON data, with each array replaced by its shape, dtype and device."""
    if isinstance(batch, np.generic):
        batch = batch.item()
    if isinstance(batch, (str, int, float)):
        return batch
    if (value := value_of(batch)) is not None:
        device = None if value.device is NOWHERE else str(value.device)
        kind = "key" if isinstance(batch, Key) else "array"
        return {kind: [list(value.shape), value.dtype.name, device]}
    if isinstance(batch, Mapping):
        return {"dict": [[batch_spec(key), batch_spec(x)] for key, x in batch.items()]}
    if type(batch) in (tuple, list):
        return {type(batch).__name__: list(map(batch_spec, batch))}
    if (node := node_kind(type(batch))) is not None:
        return {"fields": [[str(key), batch_spec(x)] for key, x in zip(*node.split(batch)[:2])]}
    return None


def _from_spec(part: Any, new_input: Callable[..., Node]) -> Any:
    """A batch of graph inputs that matches the spec `part`."""
    if not isinstance(part, dict):
        return part
    ((kind, items),) = part.items()
    if kind in ("array", "key"):
        shape, dtype, device = items
        place = NOWHERE if device is None else resolve(device)
        box = Key if kind == "key" else Array
        return box(new_input(tuple(shape), dtypes.canonical(dtype), place))
    if kind == "dict":
        return {_from_spec(key, new_input): _from_spec(x, new_input) for key, x in items}
    if kind == "fields":
        record: Any = namedtuple("record", [name for name, _ in items], rename=True)  # type: ignore[misc]
        return record(*(_from_spec(x, new_input) for _, x in items))
    return (tuple if kind == "tuple" else list)(_from_spec(x, new_input) for x in items)


def step_signature(
    model: Any, opt: Optimizer, loss: Callable[..., Any], batch: Any
) -> StepSignature:
    """Traces the step for the spec `batch`. Nothing is computed, and no cell changes."""
    flat, labels = Flat({"model": model, "opt": opt}), dict[Value, str]()
    names = {id(leaf): name for name, leaf in zip(flat.names, flat.leaves)}

    def new_input(shape: Shape, dtype: DType, device: Device, label: str = "") -> Node:
        node = staging.argument(Node(staging, shape, dtype, device), known=False)
        labels[node] = label or f"input {len(labels)}"
        return node

    with Call((model,)):
        # A model's plain arrays are loaded with it, so their values must not count.
        plain = Packed(model, "fit", stay=lambda leaf: isinstance(leaf, (Cell, int)))
        staging = StagingTrace("fit", repeats=True)
        with staging.run():
            arguments = _from_spec(batch, new_input)
            inputs = [new_input(x.shape, x.dtype, x.device, "array") for x in plain.values]
            copy = plain.unpack(inputs)
            value, grads = value_and_grad(lambda m: opt.scale(loss(m, *arguments)))(copy)
            opt.update(copy, grads)
            writes = {names[id(c)]: x for c, x in staging.cells.changes().items() if id(c) in names}
            outputs = [xp.asarray(value)._read(), *(writes[name] for name in sorted(writes))]
            graph, operands = staging.close([], outputs)
            labels |= {x: names.get(id(cell), "cell") for cell, x in staging.cells.before.items()}
            foreign = [
                c for c in staging.cells.before if isinstance(c, Param) and id(c) not in names
            ]
    weights = sorted(Fingerprint(cell._read().host("Fingerprinting")).value for cell in foreign)
    hasher = _Hasher({node: x for node, x in zip(graph.inputs, operands) if node not in labels})
    digest = hasher.graph(graph, labels)
    return StepSignature(digest, dict(hasher.terms), sorted(hasher.arrays), weights)


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


class _Hasher:
    """Hashes each node with its operands, so that the order of tracing does not count."""

    def __init__(self, closed_over: Mapping[Node, Value]) -> None:
        self._closed_over = closed_over
        self.terms: Counter[str] = Counter()
        self.arrays: list[list[float]] = []

    def graph(self, graph: Graph, labels: Mapping[Value, object]) -> int:
        hashes: dict[Node, int] = {}
        for node in graph.nodes:
            operands = [hashes[arg] for arg in node.args]
            self.terms.update([node.name] if node.op else [])
            if node.name == "add":  # Commutative: a sum may follow the order of a set.
                hashes[node] = sum(operands) % 2**64
            elif node.op is not None:
                params = {k: self._param(x) for k, x in sorted(node.params.items()) if k != "line"}
                hashes[node] = _hash(node.name, params, operands)
            else:
                constant = self._closed_over.get(node, node.known)
                label = labels.get(node) if constant is None else self._constant(constant)
                hashes[node] = _hash(label, node.shape, node.dtype.name)
        return _hash([hashes[output] for output in graph.outputs])

    def _constant(self, value: Value) -> str:
        host = value.host("Fingerprinting")
        if host.ndim:
            self.arrays.append(Fingerprint(host).value)
            return "constant"
        number = f"{host.item():.6g}"
        self.terms[number] += 1
        return number

    def _param(self, x: Any) -> object:
        if isinstance(x, Graph):
            return self.graph(x, {node: n for n, node in enumerate(x.inputs)})
        if isinstance(x, (tuple, list)):
            return [self._param(item) for item in x]
        if isinstance(x, (*NUMBERS, str, slice, np.dtype, Primitive)):
            return str(x)
        return type(x).__name__
