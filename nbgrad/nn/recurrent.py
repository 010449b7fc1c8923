"""Recurrent layers and their cells."""

import itertools
import numbers
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

from nbgrad._tensor import Tensor
from nbgrad.core.layout import Shape, as_int
from nbgrad.graph.base import check_tensor
from nbgrad.nn import functional as F
from nbgrad.nn import init
from nbgrad.nn.functional.recurrent import CELLS, State, Weights, cell, sweep
from nbgrad.nn.module import Module
from nbgrad.nn.parameter import Parameter
from nbgrad.nn.utils.rnn import PackedSequence
from nbgrad.ops.creation import empty
from nbgrad.ops.joining import cat, stack


def _mode_of(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"Unknown nonlinearity {nonlinearity!r}: use 'tanh' or 'relu'")
    return f"RNN_{nonlinearity.upper()}"


class _Recurrent(Module):
    _usual: ClassVar[dict[str, Any]]  # the settings that are printed unless they have these values
    proj_size = 0

    def __init__(self, mode: str, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        if mode not in CELLS:
            raise ValueError(f"Unrecognized RNN mode {mode!r}: use one of {', '.join(CELLS)}")
        self.mode, self.bias = mode, bias
        self.input_size, self.hidden_size = input_size, hidden_size

    def _add_weights(self, suffix: str, inputs: int, device: Any, dtype: Any) -> None:
        gates = CELLS[self.mode][0] * self.hidden_size
        bias = (gates,) if self.bias else None
        projection = (self.proj_size, self.hidden_size) if self.proj_size else None
        shapes = (gates, inputs), (gates, self._widths()[0]), bias, bias, projection
        for name, shape in zip(Weights._fields, shapes):
            if shape is not None:
                setattr(self, name + suffix, Parameter(empty(shape, device=device, dtype=dtype)))

    def _weights(self, suffix: str) -> Weights:
        return Weights._make([getattr(self, name + suffix, None) for name in Weights._fields])

    def _widths(self) -> Shape:
        """Of each part of the state."""
        hidden = self.hidden_size
        return (self.proj_size or hidden, hidden) if self.mode == "LSTM" else (hidden,)

    def _check_input(self, input: Tensor, ranks: tuple[int, ...]) -> None:
        check_tensor(input, type(self).__name__)
        shape = input._spec.shape
        if len(shape) not in ranks:
            wanted = " or ".join(f"{rank}D" for rank in ranks)
            raise ValueError(
                f"{type(self).__name__}: Expected input to be {wanted}, got {len(shape)}D instead"
            )
        if shape[-1] != self.input_size:
            raise RuntimeError(
                f"input.size(-1) must be equal to input_size. Expected {self.input_size}, got "
                f"{shape[-1]}"
            )

    def _first_state(self, hx: Any, input: Tensor, lead: Shape) -> State:
        """``hx`` or zeros, as a state whose shapes start with ``lead``."""
        shapes = [(*lead, width) for width in self._widths()]
        if hx is None:
            return [input.new_zeros(shape) for shape in shapes]
        state = hx if self.mode == "LSTM" else [hx]
        if not isinstance(state, (tuple, list)) or len(state) != len(shapes):
            raise TypeError(f"{type(self).__name__}: hx must be a pair of tensors, (h, c)")
        for each, shape in zip(state, shapes):
            check_tensor(each, type(self).__name__, "hx")
            if each._spec.shape != shape or each._spec.dtype is not input._spec.dtype:
                raise RuntimeError(
                    f"Expected hidden size {list(shape)} and dtype {input.dtype}, got "
                    f"{list(each.shape)} and {each.dtype}"
                )
        return state

    def reset_parameters(self) -> None:
        """Draw everything uniformly from ``±1 / sqrt(hidden_size)``."""
        bound = self.hidden_size**-0.5 if self.hidden_size else 0.0
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        settings = ((name, getattr(self, name, usual)) for name, usual in self._usual.items())
        unusual = [f"{name}={value}" for name, value in settings if value != self._usual[name]]
        return ", ".join([str(self.input_size), str(self.hidden_size), *unusual])


class RNNCellBase(_Recurrent):
    """One step: from an input, ``(N, input_size)`` or without ``N``, and a state to the next."""

    _usual: ClassVar = {"bias": True, "nonlinearity": "tanh"}

    def __init__(
        self, mode: str, input_size: int, hidden_size: int, bias: bool, device: Any, dtype: Any
    ) -> None:
        super().__init__(mode, input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)
        for name in () if bias else ("bias_ih", "bias_hh"):
            self.register_parameter(name, None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        self._check_input(input, (1, 2))
        state = self._first_state(hx, input, input._spec.shape[:-1])
        state = cell(input, *self._weights(""), *state, mode=self.mode)
        return state if self.mode == "LSTM" else state[0]


class RNNCell(RNNCellBase):
    """One step of `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(_mode_of(nonlinearity), input_size, hidden_size, bias, device, dtype)
        self.nonlinearity = nonlinearity


class LSTMCell(RNNCellBase):
    """One step of `LSTM`, whose state is the pair ``(h, c)``."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__("LSTM", input_size, hidden_size, bias, device, dtype)


class GRUCell(RNNCellBase):
    """One step of `GRU`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__("GRU", input_size, hidden_size, bias, device, dtype)


class RNNBase(_Recurrent):
    """Layers of cells over a sequence. A call gives the last layer's outputs, and the last state.

    The input is ``(L, N, input_size)``, or ``(N, L, input_size)`` with ``batch_first``, or without
    ``N``, or a `PackedSequence`. A state is ``(layers * directions, N, size)``, and starts as zeros
    by default. ``dropout`` acts between layers.
    """

    _usual: ClassVar = {"proj_size": 0, "num_layers": 1, "bias": True, "batch_first": False}
    _usual |= {"dropout": 0, "bidirectional": False}
    weight_ih_l0: Parameter

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(mode, input_size, hidden_size, bias)
        sizes = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
        for name, size in sizes.items():
            if as_int(size, name) <= 0:
                raise ValueError(f"{name} must be greater than zero, but got {size}")
        for name, flag in (("bias", bias), ("batch_first", batch_first)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} should be of type bool, got: {type(flag).__name__}")
        if proj_size and mode != "LSTM":
            raise ValueError("proj_size argument is only supported for LSTM, not RNN or GRU")
        if not 0 <= proj_size < hidden_size:
            raise ValueError(
                f"proj_size must be from 0 to under hidden_size, {hidden_size}, not {proj_size}"
            )
        is_number = isinstance(dropout, (int, float, numbers.Real)) and type(dropout) is not bool
        if not (is_number and 0 <= dropout <= 1):
            raise ValueError(f"dropout should be a number in range [0, 1], but got {dropout!r}")
        if dropout and num_layers == 1:
            warnings.warn(
                f"dropout={dropout} does nothing with num_layers=1, as it acts between layers",
                stacklevel=3,
            )
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        directions = ["", "_reverse"] if bidirectional else [""]
        self._suffixes = tuple(
            tuple(f"_l{i}{way}" for way in directions) for i in range(num_layers)
        )
        for layer in self._suffixes:
            for suffix in layer:
                self._add_weights(suffix, input_size, device, dtype)
            input_size = self._widths()[0] * len(layer)
        self.reset_parameters()

    @property
    def all_weights(self) -> list[list[Parameter]]:
        """The parameters of each layer and direction."""
        groups = map(self._weights, itertools.chain(*self._suffixes))
        return [[each for each in group if each is not None] for group in groups]

    def flatten_parameters(self) -> None:
        """Does nothing, as no kernel needs the weights in one block."""

    def _layers(
        self, rows: Tensor, runs: Sequence[tuple[int, int]], first: State
    ) -> tuple[Tensor, State]:
        if rows._spec.dtype is not self.weight_ih_l0._spec.dtype:
            raise ValueError(
                f"RNN input dtype ({rows.dtype}) does not match weight dtype "
                f"({self.weight_ih_l0.dtype}): convert one of them with to()"
            )
        lasts: list[State] = []
        for layer in self._suffixes:
            if lasts:
                rows = F.dropout(rows, self.dropout, self.training)
            outputs = []
            for reverse, suffix in zip((False, True), layer):
                start = [each[len(lasts)] for each in first]
                output, state = sweep(rows, runs, self._weights(suffix), start, self.mode, reverse)
                outputs.append(output)
                lasts.append(state)
            rows = cat(outputs, 1) if self.bidirectional else outputs[0]
        return rows, [stack(parts) for parts in zip(*lasts)]

    def _over_packed(self, input: PackedSequence, hx: Any, count: int) -> tuple[Any, State]:
        self._check_input(input.data, (2,))
        runs = [(size, len(list(run))) for size, run in itertools.groupby(input.checked_sizes())]
        state = self._first_state(hx, input.data, (count, runs[0][0]))
        if input.sorted_indices is not None:
            state = [each.index_select(1, input.sorted_indices) for each in state]
        rows, state = self._layers(input.data, runs, state)
        if input.unsorted_indices is not None:
            state = [each.index_select(1, input.unsorted_indices) for each in state]
        return input._replace(data=rows), state

    def _over_tensor(self, input: Tensor, hx: Any, count: int) -> tuple[Any, State]:
        self._check_input(input, (2, 3))
        is_flipped = self.batch_first and input._spec.ndim == 3
        input = input.transpose(0, 1) if is_flipped else input
        steps, *batch, _ = input._spec.shape
        if not steps:
            raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
        state = self._first_state(hx, input, (count, *batch))
        if not batch:
            rows, state = self._layers(input, [(1, steps)], [each[:, None] for each in state])
            return rows, [each.squeeze(1) for each in state]
        rows, state = self._layers(input.flatten(0, 1), [(batch[0], steps)], state)
        output = rows.unflatten(0, (steps, *batch))
        return output.transpose(0, 1) if is_flipped else output, state

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        count = self.num_layers * len(self._suffixes[0])
        if isinstance(input, PackedSequence):
            output, state = self._over_packed(input, hx, count)
        else:
            output, state = self._over_tensor(input, hx, count)
        return output, tuple(state) if self.mode == "LSTM" else state[0]


class RNN(RNNBase):
    """``h = tanh(W_ih x + b_ih + W_hh h + b_hh)``, or with "relu" that. See `RNNBase`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **options: Any,
    ) -> None:
        mode = _mode_of(nonlinearity)
        super().__init__(mode, input_size, hidden_size, num_layers, *args, **options)
        self.nonlinearity = nonlinearity


class LSTM(RNNBase):
    """Long short-term memory, whose state is the pair ``(h, c)``. See `RNNBase`.

    The weights' rows are the input, forget, cell and output gates. With ``proj_size``, ``h`` is
    projected to that size at each step.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__("LSTM", *args, **options)


class GRU(RNNBase):
    """Gated recurrent units. See `RNNBase`.

    The weights' rows are the reset, update and new gates.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__("GRU", *args, **options)
