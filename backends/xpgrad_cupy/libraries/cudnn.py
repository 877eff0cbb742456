"""Convolutions and attention through cuDNN.

This uses the frontend's compiled graph, which knows cuDNN's own engines and no others. The Python
graph that wraps it would also import and rank engines that need other packages and compilers.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import cudnn
import cupy

from xpgrad.compiler.kernel.tensors import Tensor
from xpgrad.compiler.program.ir import Routine
from xpgrad_cupy.device.availability import is_out_of_memory
from xpgrad_cupy.libraries.faults import Attempt, KnownFaults
from xpgrad_cupy.libraries.layouts import ATTENTIONS, BY_POSITION, channels_last
from xpgrad_cupy.libraries.plans import Declined, Plan, dense, extent_bytes, offset_bytes

#: A convolution's workspace may be this much more than the size of its arrays.
_SPARE_WORKSPACE = 32 * 2**20

_compiled = cudnn._pybind_module
_NOTE = cudnn.numerical_note
_TYPES = {
    "float16": cudnn.data_type.HALF,
    "bfloat16": cudnn.data_type.BFLOAT16,
    "float32": cudnn.data_type.FLOAT,
    "float64": cudnn.data_type.DOUBLE,
}
#: These lose digits, and the transforms spread a NaN or an infinity beyond its window.
_INEXACT = [
    _NOTE.DOWN_CONVERT_INPUTS,
    _NOTE.REDUCED_PRECISION_REDUCTION,
    _NOTE.FFT,
    _NOTE.WINOGRAD,
    _NOTE.WINOGRAD_TILE_4x4,
    _NOTE.WINOGRAD_TILE_6x6,
    _NOTE.WINOGRAD_TILE_13x13,
]
_HEURISTICS = [cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK]
_REFUSALS = (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError)


@contextlib.contextmanager
def _declining(routine: Routine) -> Iterator[None]:
    try:
        yield
    except _REFUSALS as error:
        raise Declined(f"cuDNN has no plan for {routine}: {error}") from error


def _as_image(tensor: Tensor) -> Tensor:
    """cuDNN has no convolution along one axis, and reads the layout even from axes of size one."""
    shape = tensor.shape
    shape = (*shape[:2], 1, shape[2]) if len(shape) == 3 else shape
    return dense(shape, tensor.dtype, channels_last(len(shape)))


def _as_heads(tensor: Tensor) -> Tensor:
    if len(tensor.shape) == 3:
        return dense((*tensor.shape, 1), tensor.dtype, (0, 1, 2, 3))
    span = max(n * step for n, step in zip(tensor.shape, tensor.strides) if n > 1)
    usual = (span, *dense(tensor.shape, tensor.dtype, BY_POSITION).strides[1:])
    steps = zip(tensor.shape, tensor.strides, usual)
    return tensor._replace(strides=tuple(step if n > 1 else other for n, step, other in steps))


def _convolve(graph: Any, routine: Routine, first: Any, second: Any) -> list[Any]:
    params = dict(routine.params)
    more = int(len(params["stride"]) == 1)
    below, above = zip(*[(0, 0)] * more, *params["padding"])
    geometry = {  # The groups follow from the shapes.
        "pre_padding": below,
        "post_padding": above,
        "stride": [1] * more + list(params["stride"]),
        "dilation": [1] * more + list(params["dilation"]),
    }
    method = {"conv": "conv_fprop", "conv_input": "conv_dgrad", "conv_weight": "conv_wgrad"}
    return [getattr(graph, method[routine.name])(first, second, **geometry)]


def _attend(graph: Any, routine: Routine, *operands: Any) -> list[Any]:
    params = dict(routine.params)
    options: dict[str, Any] = {
        "attn_scale": float(params["scale"]),
        "use_causal_mask": bool(params["causal"]),
    }
    if routine.name == "attention":
        return list(graph.sdpa(*operands, generate_stats=True, **options))
    q, k, v, out, logsumexp, d_out, *lengths = operands
    if lengths:
        options |= {"use_padding_mask": True, "seq_len_q": lengths[0], "seq_len_kv": lengths[1]}
    return list(graph.sdpa_backward(q, k, v, out, d_out, logsumexp, **options))


def _lengths(routine: Routine) -> list[Any]:
    """The lengths of the queries and of the keys of each sample, ready for any stream."""
    lengths = [cupy.full(x.shape[0], x.shape[2], "int32") for x in routine.operands[:2]]
    cupy.cuda.get_current_stream().synchronize()
    return lengths


def _describe(graph: Any, routine: Routine, has_padding_mask: bool) -> None:
    """Arrays are numbered from one: the operands, the results, and a padding mask's lengths."""
    seen, add = (_as_heads, _attend) if routine.name in ATTENTIONS else (_as_image, _convolve)
    numbers = itertools.count(1)
    operands = [
        graph.tensor(x.shape, x.strides, _TYPES[x.dtype.name], name=f"x{number}", uid=number)
        for x, number in zip(map(seen, routine.operands), numbers)
    ]
    if has_padding_mask:
        shape = routine.operands[0].shape[0], 1, 1, 1
        first = len(operands) + len(routine.results) + 1
        operands += [
            graph.tensor(shape, (1, 1, 1, 1), cudnn.data_type.INT32, name=f"x{number}", uid=number)
            for number in (first, first + 1)
        ]
    for result, x in zip(add(graph, routine, *operands), map(seen, routine.results), strict=True):
        result.set_output(True).set_dim(x.shape).set_stride(x.strides).set_uid(next(numbers))
        result.set_data_type(_TYPES[x.dtype.name])


def _buildable(graph: Any, indices: Sequence[int]) -> Iterator[int]:
    """Builds those plans that are neither deselected nor broken, one by one."""
    for index in indices:
        try:
            graph.build_plan_at_index(index)
        except _REFUSALS as error:
            if is_out_of_memory(error):
                raise
        else:
            yield index


def _restrict(graph: Any, routine: Routine) -> None:
    """Leaves the convolution engines that are exact, compiled already and modest with memory."""
    is_exact = routine.results[0].dtype.name == "float32" and not dict(routine.params).get("tf32")
    graph.deselect_numeric_notes([*_INEXACT, _NOTE.TENSOR_CORE] if is_exact else _INEXACT)
    graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
    arrays = sum(map(extent_bytes, routine.operands + routine.results))
    graph.deselect_workspace_greater_than(arrays + _SPARE_WORKSPACE)


def _saved(graph: Any, routine: Routine, index: int) -> bytes:
    """Serialises a plan: attention with its machine code, a convolution by its engine."""
    engine = None
    with contextlib.suppress(*_REFUSALS):
        if routine.name in ATTENTIONS:
            return bytes(graph.serialize(as_bytes=True))
        number, knobs = graph.get_engine_and_knobs_at_index(index)
        engine = number, {knob.name: value for knob, value in knobs.items()}
    return b"" if routine.name in ATTENTIONS else json.dumps([index, engine]).encode()


class Cudnn:
    """Plans on the device that is current. The frontend holds the GIL, so threads gain nothing."""

    def __init__(self, card: int) -> None:
        self._handle = _compiled.create_handle()
        self._lock = threading.Lock()
        self._faults = KnownFaults("cuDNN", cudnn.backend_version(), card)
        self.version = f"{self._faults.key}, frontend {cudnn.__version__}"

    def _attempt(self, routine: Routine) -> Attempt:
        """The simplest configuration that is not known to give wrong results."""
        for attempt in (Attempt(routine), Attempt(routine, has_padding_mask=True)):
            if (reason := self._faults.of(attempt)) is None:
                return attempt
        raise Declined(f"In this cuDNN {reason}: {routine}")

    def _graph(self, routine: Routine) -> Any:
        dtype = routine.operands[0].dtype.name
        wide = _TYPES["float64" if dtype == "float64" else "float32"]
        graph = _compiled.backend_graph(routine.name, _TYPES[dtype], wide, wide, self._handle)
        _describe(graph, routine, self._attempt(routine).has_padding_mask)
        graph.validate()
        graph.build_operation_graph()
        return graph

    def _use(self, stream: int) -> None:
        """Sets the handle's stream. A stream's address may be reused, so this is never skipped."""
        _compiled._raw_set_stream(self._handle, stream)

    def _plan(self, graph: Any, routine: Routine, index: int, is_deterministic: bool) -> Plan:
        offsets = [offset_bytes(x) for x in routine.operands + routine.results]
        lengths = _lengths(routine) if self._attempt(routine).has_padding_mask else []
        held = [graph]

        def launch(addresses: Sequence[int], stream: int) -> None:
            arrays = {n + 1: addresses[n] + offset for n, offset in enumerate(offsets)}
            arrays |= {n: x.data.ptr for n, x in enumerate(lengths, len(offsets) + 1)}
            with self._lock:
                self._use(stream)
                held[0]._execute_plan_at_index(arrays, addresses[-1], index, self._handle)

        def save() -> bytes:
            return _saved(held[0], routine, index)

        name = f"cuDNN {routine.name}"
        with contextlib.suppress(*_REFUSALS):
            name += f" {graph.get_plan_name_at_index(index)}"
        workspace_bytes = graph.get_workspace_size_plan_at_index(index)
        # At exit too, or the frontend would print a list of all that is still alive.
        weakref.finalize(launch, held.clear)
        return Plan(name, workspace_bytes, launch, save, is_deterministic)

    def candidates(self, routine: Routine, count: int) -> list[Plan]:
        with self._lock, _declining(routine):
            self._use(0)
            graph = self._graph(routine)
            graph.create_execution_plans(_HEURISTICS)
            indices = range(graph.get_execution_plan_count())
            if routine.name not in ATTENTIONS:
                _restrict(graph, routine)
            best = list(itertools.islice(_buildable(graph, indices), count))
            if not best:
                raise Declined(f"None of cuDNN's {len(indices)} engines suits {routine}")
            if routine.name in ATTENTIONS:
                return [self._plan(graph, routine, best[0], routine.name == "attention")]
            # Deselecting is the only way to learn an engine's notes. What is built stays usable.
            graph.deselect_numeric_notes([_NOTE.NONDETERMINISTIC])
            steady = list(_buildable(graph, best))
            steady = steady or list(itertools.islice(_buildable(graph, indices), 1))
            ranked = dict.fromkeys(steady + best)
            return [self._plan(graph, routine, index, index in steady) for index in ranked]

    def restore(self, routine: Routine, saved: bytes) -> Plan:
        with self._lock, _declining(routine):
            self._use(0)
            if routine.name in ATTENTIONS:
                graph = _compiled.backend_graph(handle=self._handle)
                graph.deserialize(self._handle, saved)
                return self._plan(graph, routine, 0, is_deterministic=False)
            index, engine = json.loads(saved)
            if engine is not None:  # This spares the heuristics, but some knobs cannot be set.
                with contextlib.suppress(*_REFUSALS):
                    graph = self._graph(routine)
                    knobs = {getattr(cudnn.knob_type, name): x for name, x in engine[1].items()}
                    graph.create_execution_plan(engine[0], knobs)
                    graph.build_plan_at_index(0)
                    return self._plan(graph, routine, 0, is_deterministic=False)
            graph = self._graph(routine)
            graph.create_execution_plans(_HEURISTICS)
            graph.build_plan_at_index(index)
            return self._plan(graph, routine, index, is_deterministic=False)
