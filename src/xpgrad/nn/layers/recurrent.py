"""Recurrent layers, and the cells that take one step of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from xpgrad import xp
from xpgrad._validation import count, one_of, probability
from xpgrad.core.array import Array
from xpgrad.core.dtypes import Shape
from xpgrad.core.errors import located
from xpgrad.nn import functional as F
from xpgrad.nn.functional.operands import on_device_of
from xpgrad.nn.layers.dense import uniform_param
from xpgrad.nn.module import Module
from xpgrad.transforms.control_flow.scan import scan

#: The hidden state, and for an LSTM the cell state after it.
Hidden: TypeAlias = Sequence[Array]

_NONLINEARITIES = {"tanh": F.tanh, "relu": F.relu}


def _split_gates(x: Array, gates: int) -> list[Array]:
    size = x.shape[-1] // gates
    return [x[..., n * size : (n + 1) * size] for n in range(gates)]


class _RNNBase(Module):
    """The base of recurrent layers and cells. A `suffix` names one layer's weights."""

    _gates = 1
    input_size: int
    hidden_size: int
    bias: bool

    def _step(self, projected: Array, state: Hidden, suffix: str) -> Hidden:
        """The next state, given the input as `_project` gives it."""
        raise NotImplementedError

    def _widths(self) -> tuple[int, ...]:
        """The width of each part of the state."""
        return (self.hidden_size,)

    def _project(self, x: Array, suffix: str) -> Any:
        """The input projection. It does not depend on the state, so one matmul serves all steps."""
        bias_ih, bias_hh = self._param("bias_ih", suffix), self._param("bias_hh", suffix)
        bias = bias_ih + bias_hh if self.bias else None
        return F.linear(x, self._param("weight_ih", suffix), bias)

    def _param(self, name: str, suffix: str) -> Any:
        return getattr(self, name + suffix, None)

    def _set_sizes(self, input_size: int, hidden_size: int, bias: bool) -> None:
        self.input_size = count("input_size", input_size, 1)
        self.hidden_size, self.bias = count("hidden_size", hidden_size, 1), bias

    def _add_weights(self, suffix: str, inputs: int, dtype: Any) -> None:
        rows, width = self._gates * self.hidden_size, self._widths()[0]
        shapes: dict[str, Shape] = {"weight_ih": (rows, inputs), "weight_hh": (rows, width)}
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if width != self.hidden_size:
            shapes["weight_hr"] = (width, self.hidden_size)
        bound = self.hidden_size**-0.5
        for name, shape in shapes.items():
            setattr(self, name + suffix, uniform_param(shape, bound, dtype))

    def _input(self, input: Any, suffix: str, axes: Sequence[str]) -> Array:
        """`input` in the weights' dtype. `axes` come before its features."""
        x = xp.astype(input, self._param("weight_ih", suffix).dtype)
        if x.ndim - len(axes) not in (0, 1) or x.shape[-1] != self.input_size:
            wanted = f"({', '.join(axes)}, {self.input_size}), with or without the batch"
            problem = f"{type(self).__name__} needs an input of shape {wanted}, got {x.shape}"
            raise ValueError(located(problem))
        return x

    def _initial(self, hx: Any, leading: Shape, x: Array) -> Hidden:
        """The state that was given, or zeros."""
        name, shapes = type(self).__name__, [(*leading, width) for width in self._widths()]
        if hx is None:
            return [xp.zeros(shape, dtype=x.dtype, device=x.device) for shape in shapes]
        given = hx if isinstance(hx, (tuple, list)) and len(shapes) > 1 else [hx]
        if len(given) != len(shapes) or not all(hasattr(part, "shape") for part in given):
            wanted = "one array" if len(shapes) == 1 else "a pair of arrays (h, c)"
            raise TypeError(located(f"{name} takes its state as {wanted}, got {type(hx).__name__}"))
        state = [xp.astype(on_device_of(name, x, "a state", part), x.dtype) for part in given]
        for part, shape in zip(state, shapes):
            if part.shape != shape:
                problem = f"For this input {name} needs a state of shape {shape}, got {part.shape}"
                raise ValueError(located(problem))
        return state


class _ElmanStep(_RNNBase):
    nonlinearity: str

    def _step(self, projected: Array, state: Hidden, suffix: str) -> Hidden:
        total = projected + F.linear(state[0], self._param("weight_hh", suffix))
        return [_NONLINEARITIES[self.nonlinearity](total)]


class _GRUStep(_RNNBase):
    _gates = 3

    def _project(self, x: Array, suffix: str) -> Any:
        # The other bias stays in the step, because the reset gate scales it.
        return F.linear(x, self._param("weight_ih", suffix), self._param("bias_ih", suffix))

    def _step(self, projected: Array, state: Hidden, suffix: str) -> Hidden:
        (h,) = state
        recurrent = F.linear(h, self._param("weight_hh", suffix), self._param("bias_hh", suffix))
        x_reset, x_update, x_new = _split_gates(projected, 3)
        h_reset, h_update, h_new = _split_gates(recurrent, 3)
        new = F.tanh(x_new + F.sigmoid(x_reset + h_reset) * h_new)
        return [new + F.sigmoid(x_update + h_update) * (h - new)]


class _LSTMStep(_RNNBase):
    _gates = 4
    proj_size = 0

    def _widths(self) -> tuple[int, ...]:
        return self.proj_size or self.hidden_size, self.hidden_size

    def _step(self, projected: Array, state: Hidden, suffix: str) -> Hidden:
        h, c = state
        i, f, g, o = _split_gates(projected + F.linear(h, self._param("weight_hh", suffix)), 4)
        c = F.sigmoid(f) * c + F.sigmoid(i) * F.tanh(g)
        h = F.sigmoid(o) * F.tanh(c)
        return [F.linear(h, self._param("weight_hr", suffix)) if self.proj_size else h, c]


def _as_given(state: Hidden) -> Any:
    return state[0] if len(state) == 1 else tuple(state)


class _Cell(_RNNBase):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: Any = xp.float32
    ) -> None:
        self._set_sizes(input_size, hidden_size, bias)
        self._add_weights("", input_size, dtype)

    def forward(self, input: Array, hx: Any = None) -> Any:
        x = self._input(input, "", ["batch"])
        state = self._initial(hx, x.shape[:-1], x)
        return _as_given(self._step(self._project(x, ""), state, ""))


class _Stacked(_RNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: Any = xp.float32,
    ) -> None:
        self._set_sizes(input_size, hidden_size, bias)
        self.num_layers, self.batch_first = count("num_layers", num_layers, 1), batch_first
        self.dropout, self.bidirectional = probability("dropout", dropout), bidirectional
        for layer in range(num_layers):
            suffixes = self._suffixes(layer)
            inputs = len(suffixes) * self._widths()[0] if layer else input_size
            for suffix in suffixes:
                self._add_weights(suffix, inputs, dtype)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def _scan_layer(self, x: Array, state: Hidden, suffix: str) -> tuple[Hidden, Array]:
        """One layer in one direction, with time along the first axis."""

        def step(before: Hidden, projected: Array) -> tuple[Hidden, Array]:
            after = self._step(projected, before, suffix)
            return after, after[0]

        return scan(step, state, self._project(x, suffix), reverse=suffix.endswith("_reverse"))

    def forward(self, input: Array, hx: Any = None) -> tuple[Array, Any]:
        x = self._input(input, "_l0", ["batch", "time"] if self.batch_first else ["time", "batch"])
        swaps = self.batch_first and x.ndim == 3
        x = xp.moveaxis(x, 0, 1) if swaps else x
        first = self._initial(hx, (self.num_layers * len(self._suffixes(0)), *x.shape[1:-1]), x)
        finals: list[Hidden] = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                x = F.dropout(x, self.dropout, self.training)
            outputs = []
            for suffix in self._suffixes(layer):
                final, output = self._scan_layer(x, [part[len(finals)] for part in first], suffix)
                finals.append(final)
                outputs.append(output)
            x = xp.concat(outputs, axis=-1)
        last = _as_given([xp.stack(parts) for parts in zip(*finals)])
        return xp.moveaxis(x, 0, 1) if swaps else x, last


class RNNCell(_ElmanStep, _Cell):
    """One step of an `RNN`: `h = cell(x, h)`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        *,
        dtype: Any = xp.float32,
    ) -> None:
        self.nonlinearity = one_of("nonlinearity", nonlinearity, _NONLINEARITIES)
        super().__init__(input_size, hidden_size, bias, dtype=dtype)


class GRUCell(_GRUStep, _Cell):
    """One step of a `GRU`: `h = cell(x, h)`."""


class LSTMCell(_LSTMStep, _Cell):
    """One step of an `LSTM`: `h, c = cell(x, (h, c))`."""


class RNN(_ElmanStep, _Stacked):
    """An Elman RNN: `outputs, h = rnn(x, h)`, where `h` defaults to zeros.

    `x` is (batch, time, input_size), and `h` is (layers * directions, batch, hidden_size).
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: Any = xp.float32,
    ) -> None:
        self.nonlinearity = one_of("nonlinearity", nonlinearity, _NONLINEARITIES)
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *options, dtype=dtype)


class GRU(_GRUStep, _Stacked):
    """Gated recurrent units: `outputs, h = gru(x, h)`, shaped as for `RNN`."""


class LSTM(_LSTMStep, _Stacked):
    """Long short-term memory: `outputs, (h, c) = lstm(x, (h, c))`, shaped as for `RNN`.

    With `proj_size`, `h` and the outputs are projected down to that width.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: Any = xp.float32,
    ) -> None:
        if proj_size and not 0 < proj_size < hidden_size:
            problem = f"proj_size must be 0, or less than hidden_size ({hidden_size})"
            raise ValueError(located(f"{problem}, got {proj_size}"))
        self.proj_size = proj_size
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *options, dtype=dtype)
