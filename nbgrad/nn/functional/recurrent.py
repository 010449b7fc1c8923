"""The arithmetic of recurrent layers. Their modules check the arguments.

Sequences are rows, step after step, as in a packed sequence. A state is ``(h,)``, or an LSTM's
``(h, c)``.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbgrad._tensor import Tensor
from nbgrad.fusion.fused import fused
from nbgrad.nn.functional.layers import linear
from nbgrad.ops.conversion import cast, widened
from nbgrad.ops.joining import cat

type State = Sequence[Tensor]

# So many steps are traced as one call. Sequences of any length then share a few traces.
_STRETCH = 16


class Weights(NamedTuple):
    """Those of one layer and direction. Layers without biases or a projection have None."""

    weight_ih: Any
    weight_hh: Any
    bias_ih: Any
    bias_hh: Any
    weight_hr: Any


def _lstm(from_input: Tensor, from_state: Tensor, h: Tensor, c: Tensor) -> State:
    admit, retain, news, emit = (from_input + from_state).chunk(4, -1)
    c = retain.sigmoid() * c + admit.sigmoid() * news.tanh()
    return emit.sigmoid() * c.tanh(), c


def _gru(from_input: Tensor, from_state: Tensor, h: Tensor) -> State:
    given, recalled = from_input.chunk(3, -1), from_state.chunk(3, -1)
    reset, retain = ((given[i] + recalled[i]).sigmoid() for i in (0, 1))
    news = (given[2] + reset * recalled[2]).tanh()
    return [news + retain * (h - news)]


# By mode: the number of gates, and the next state from the gates' two parts and the last state.
CELLS: dict[str, tuple[int, Callable[..., State]]] = {
    "LSTM": (4, _lstm),
    "GRU": (3, _gru),
    "RNN_TANH": (1, lambda from_input, from_state, h: [(from_input + from_state).tanh()]),
    "RNN_RELU": (1, lambda from_input, from_state, h: [(from_input + from_state).relu()]),
}


def _steps(
    products: Tensor, weights: Weights, state: State, mode: str, steps: int, reverse: bool
) -> tuple[list[Tensor], State]:
    """Each step's output and the last state, from the inputs times ``weight_ih``."""
    dtype, bias, inner_bias = products.dtype, weights.bias_ih, weights.bias_hh
    if bias is not None and mode != "GRU":  # whose reset gate scales the second bias
        bias, inner_bias = bias + inner_bias, None
    products = widened(products) if bias is None else widened(products) + bias
    inputs = products.chunk(steps) if steps > 1 else [products]
    outputs = []
    for from_input in inputs[::-1] if reverse else inputs:
        from_state = widened(linear(state[0], weights.weight_hh, inner_bias))
        h, *rest = (cast(each, dtype) for each in CELLS[mode][1](from_input, from_state, *state))
        state = h if weights.weight_hr is None else linear(h, weights.weight_hr), *rest
        outputs.append(state[0])
    # A fused call's result that another follows from would get a backward pass of its own.
    return outputs[::-1] if reverse else outputs, tuple(each.clone() for each in state)


@fused("RnnCell")
def cell(input: Tensor, *tensors: Any, mode: str) -> State:
    """The next state, from `Weights` and then the last state."""
    weights, state = Weights(*tensors[:5]), tensors[5:]
    return _steps(linear(input, weights.weight_ih), weights, state, mode, 1, False)[1]


@fused("Rnn")
def _stretch(products: Tensor, *tensors: Any, **options: Any) -> tuple[Tensor, State]:
    outputs, state = _steps(products, Weights(None, *tensors[:4]), tensors[4:], **options)
    return cat(outputs), state


def sweep(
    rows: Tensor,
    runs: Sequence[tuple[int, int]],
    weights: Weights,
    state: State,
    mode: str,
    reverse: bool,
) -> tuple[Tensor, State]:
    """One layer's outputs and last state in one direction.

    ``runs`` has each batch size with its number of steps. A smaller batch is the first sequences.
    """
    stretches = [
        (batch, min(_STRETCH, steps - start))
        for batch, steps in runs
        for start in range(0, steps, _STRETCH)
    ]
    products = linear(rows, weights.weight_ih)
    sizes = [batch * steps for batch, steps in stretches]
    work = list(zip(products.split(sizes) if len(sizes) > 1 else [products], stretches))
    outputs, whole = [], len(state[0])
    for piece, (batch, steps) in work[::-1] if reverse else work:
        active = state if batch == whole else [each[:batch] for each in state]
        output, new = _stretch(
            piece, *weights[1:], *active, mode=mode, steps=steps, reverse=reverse
        )
        state = new if batch == whole else [cat([a, b[batch:]]) for a, b in zip(new, state)]
        outputs.append(output)
    return cat(outputs[::-1] if reverse else outputs) if len(outputs) > 1 else outputs[0], state
