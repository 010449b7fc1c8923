import numpy as np
import pytest
from helpers import assert_close, assert_equal, cases, make, values
from twins import assert_like_torch, assert_transforms, flat

import nbgrad
from nbgrad import nn
from nbgrad.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence, pad_sequence


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def with_state(lib, module, x, *state):
    return module(x, state[0] if len(state) == 1 else state or None)


LAYERS = {
    "lstm": (lambda nn: nn.LSTM(5, 6), [(19, 5, 5)]),
    "lstm_with_everything": (
        lambda nn: nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True, proj_size=5),
        [(5, 2, 5), (4, 5, 5), (4, 5, 6)],
    ),
    "gru": (lambda nn: nn.GRU(5, 6), [(2, 5, 5), (1, 5, 6)]),
    "rnn_reversed_in_stretches": (lambda nn: nn.RNN(5, 6, bidirectional=True), [(18, 5, 5)]),
    "rnn_unbatched": (lambda nn: nn.RNN(5, 6, 1, "relu", False, True), [(2, 5), (1, 6)]),
    "rnn_all_dropped": (lambda nn: nn.RNN(6, 6, 2, dropout=1.0), [(2, 5, 6)]),
    "lstm_cell": (lambda nn: nn.LSTMCell(5, 6), [(5, 5), (5, 6), (5, 6)]),
    "gru_cell": (lambda nn: nn.GRUCell(5, 6), [(5, 5), (5, 6)]),
    "rnn_cell_unbatched": (lambda nn: nn.RNNCell(5, 6, False, "relu"), [(5,)]),
}


@cases("case", LAYERS)
def test_layer_matches_torch(case, torch):
    build, shapes = case
    assert_like_torch(torch, build, normal(*shapes), with_state)


@cases("case", LAYERS)
def test_meta(case):
    build, shapes = case
    inputs = [nbgrad.empty(shape, device="meta") for shape in shapes]
    module = build(nn).to("meta")
    results = flat(with_state(nbgrad, module, *inputs))
    assert all(each.is_meta for each in results) and results[0].shape[:-1] == shapes[0][:-1]


def test_packed_sequences_match_torch(torch):
    def call(lib, module, x, h):
        rnn = lib.nn.utils.rnn
        packed = rnn.pack_padded_sequence(x, [1, 3, 2, 3], batch_first=True, enforce_sorted=False)
        output, last = module(packed, h)
        return *output, last, *rnn.pad_packed_sequence(output, True, -1.0, total_length=4)

    arrays = normal((4, 3, 5), (2, 4, 6))
    assert_like_torch(torch, lambda nn: nn.RNN(5, 6, bidirectional=True), arrays, call)


def test_layer_is_its_cell_at_each_step():
    layer, cell = nn.LSTM(5, 6).double(), nn.LSTMCell(5, 6).double()
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in layer.state_dict().items()})
    x, state = make(*normal((19, 5, 5))), None
    outputs, last = layer(x)
    for step, output in zip(x, outputs, strict=True):
        state = cell(step, state)
        assert_close(output, state[0])
    assert_close(nbgrad.cat(last), nbgrad.stack(state))


def test_transforms():
    assert_transforms(nn.GRU(2, 2).double(), normal((2, 2, 2), (1, 2, 2)))


def test_initialisation():
    layer = nn.GRU(30, 100)
    assert all(0.09 < abs(values(each)).max() <= 0.1 for each in layer.all_weights[0])


def test_padding_and_packing():
    sequences = [nbgrad.tensor(each) for each in ([1], [2, 3, 4], [5, 6])]
    assert pad_sequence(sequences).tolist() == [[1, 2, 5], [0, 3, 6], [0, 4, 0]]
    assert pad_sequence(sequences, True, 9, "left").tolist() == [[9, 9, 1], [2, 3, 4], [9, 5, 6]]
    packed = pack_sequence(sequences, enforce_sorted=False)
    assert [each.tolist() for each in packed[:3]] == [[2, 5, 1, 3, 6, 4], [3, 2, 1], [1, 2, 0]]
    assert_equal(PackedSequence(*packed[:3]).unsorted_indices, packed.unsorted_indices)
    assert packed.to(nbgrad.float32).data.dtype is nbgrad.float32
    for got, original in zip(nn.utils.rnn.unpack_sequence(packed), sequences, strict=True):
        assert_equal(got, original)


def rows(*sizes):
    return PackedSequence(nbgrad.ones(3, 2), nbgrad.tensor(sizes))


REFUSED = {
    "rank": (lambda x: nn.GRU(2, 3)(x[None]), ValueError, "2D or 3D"),
    "features": (lambda x: nn.GRU(3, 3)(x), RuntimeError, "Expected 3, got 2"),
    "dtype": (lambda x: nn.GRU(2, 3)(x.double()), ValueError, "weight dtype"),
    "no_steps": (lambda x: nn.GRU(2, 3)(x[:0]), RuntimeError, "larger than 0"),
    "state": (lambda x: nn.GRU(2, 2)(x, x), RuntimeError, r"hidden size \[1, 3, 2\]"),
    "half_a_state": (lambda x: nn.LSTM(2, 2)(x, x[:1]), TypeError, "pair"),
    "projection": (lambda x: nn.GRU(2, 3, proj_size=2), ValueError, "only supported for LSTM"),
    "dropout": (lambda x: nn.LSTM(2, 3, 2, dropout=2), ValueError, "dropout"),
    "nonlinearity": (lambda x: nn.RNN(2, 3, nonlinearity="elu"), ValueError, "'elu'"),
    "batch_sizes": (lambda x: nn.RNN(2, 3)(rows(1, 2)), RuntimeError, "never grow"),
    "unsorted": (lambda x: pack_padded_sequence(x, [1, 2, 1]), RuntimeError, "sorted"),
    "too_long": (lambda x: pack_padded_sequence(x, [5, 2, 1]), RuntimeError, "from 1 to 4"),
}


@cases("case", REFUSED)
def test_bad_arguments(case):
    call, error, message = case
    with pytest.raises(error, match=message):
        call(nbgrad.ones(4, 3, 2))
