import numpy as np
import pytest
from helpers import assert_close, assert_equal, cases, make, values
from twins import assert_like_torch, assert_transforms

import nbgrad
from nbgrad import nn
from nbgrad.nn import functional as F
from nbgrad.nn.functional import attention

FUTURE = np.triu(np.ones((5, 5), bool), 1)
PADDING = np.arange(5) >= np.array([[5], [3]])


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def by_definition(q, k, v, visible, scale):
    powers = np.exp(q @ k.mT * scale) * visible
    return powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300) @ v


def test_blocks_of_queries_with_shared_heads():
    length = attention._CAUSAL_BLOCK + 20
    q, k, v = normal((4, length, 5), (2, length - 10, 5), (2, length - 10, 6))
    got = F.scaled_dot_product_attention(*map(make, (q, k, v)), is_causal=True, enable_gqa=True)
    visible = np.tri(length, length - 10)
    assert_close(got, by_definition(q, k.repeat(2, 0), v.repeat(2, 0), visible, 5**-0.5))


def test_gradients_through_blocks_match_torch(torch):
    def call(lib, _, *tensors):
        return lib.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True)

    arrays = normal(*[(attention._CAUSAL_BLOCK + 20, 5)] * 3)
    assert_like_torch(torch, lambda nn: nn.Identity(), arrays, call)


def test_query_that_sees_nothing_gives_zeros():
    arrays = normal((5, 6), (5, 6), (5, 6))
    inputs = [make(array).requires_grad_() for array in arrays]
    got = F.scaled_dot_product_attention(*inputs, make(FUTURE), scale=0.3)
    assert_close(got, by_definition(*arrays, FUTURE, 0.3))
    got.sum().backward()
    assert all(x.grad.isfinite().all() for x in inputs) and not inputs[0].grad[-1].any()


def test_dropout_acts_on_the_weights_and_follows_the_seed():
    zeros, results = nbgrad.zeros(64, 64), []
    for _ in range(2):
        nbgrad.manual_seed(0)
        results.append(F.scaled_dot_product_attention(zeros, zeros, nbgrad.eye(64), dropout_p=0.75))
    assert_equal(*results)
    weights = values(results[0]) * 64
    assert set(weights.flat) == {0, 4} and abs(weights.mean() - 1) < 0.1


def test_transforms():
    assert_transforms(F.scaled_dot_product_attention, normal((2, 2), (2, 2), (2, 2), (2, 2)))


def calling(*order, **options):
    """Pass the inputs at these positions, and the options with their arrays as tensors."""

    def call(lib, module, *inputs):
        given = {k: make(v, lib=lib) if type(v) is np.ndarray else v for k, v in options.items()}
        return module(*(inputs[i] for i in order), **given)

    return call


def small(layer, **options):
    return layer(12, 2, dim_feedforward=7, dropout=0.0, batch_first=True, **options)


MODULES = {
    "self_attention": (
        lambda nn: nn.MultiheadAttention(12, 2, batch_first=True),
        [(2, 5, 12)],
        calling(0, 0, 0, attn_mask=FUTURE, key_padding_mask=PADDING),
    ),
    "other_widths_and_extra_keys": (
        lambda nn: nn.MultiheadAttention(12, 2, 0, False, True, True, kdim=7, vdim=8),
        [(6, 2, 12), (5, 2, 7), (5, 2, 8)],
        calling(0, 1, 2, attn_mask=normal((4, 6, 5))[0], average_attn_weights=False),
    ),
    "unbatched": (
        lambda nn: nn.MultiheadAttention(12, 2, dropout=0.5).eval(),
        [(6, 12), (5, 12)],
        calling(0, 1, 1, key_padding_mask=PADDING[1], need_weights=False),
    ),
    "encoder_layer": (
        lambda nn: small(nn.TransformerEncoderLayer, norm_first=True, activation="gelu"),
        [(2, 5, 12)],
        calling(0, src_mask=FUTURE, is_causal=True),
    ),
    "transformer": (
        lambda nn: small(nn.Transformer, num_encoder_layers=2, num_decoder_layers=1),
        [(2, 5, 12), (2, 5, 12)],
        calling(0, 1, tgt_mask=FUTURE, src_key_padding_mask=PADDING, memory_mask=FUTURE.T),
    ),
}


@cases("case", MODULES)
def test_module_matches_torch(case, torch):
    build, shapes, call = case
    assert_like_torch(torch, build, normal(*shapes), call)


def test_transformer_on_meta():
    model, x = small(nn.Transformer, device="meta"), nbgrad.empty(2, 5, 12, device="meta")
    result = model(x, x[:, :3], tgt_mask=model.generate_square_subsequent_mask(3, "meta"))
    assert result.is_meta and result.shape == (2, 3, 12)


def test_initialisation():
    layer = nn.MultiheadAttention(60, 2)
    bound = (6 / (60 + 180)) ** 0.5
    assert 0.99 * bound < abs(values(layer.in_proj_weight)).max() <= bound
    assert not values(layer.in_proj_bias).any() and not values(layer.out_proj.bias).any()


def heads(x, **options):
    return nn.MultiheadAttention(4, 2)(x, x, x, **options)


REFUSED = {
    "widths": (lambda x: F.scaled_dot_product_attention(x, x.mT, x), RuntimeError, "shapes"),
    "dtypes": (lambda x: F.scaled_dot_product_attention(x, x, x.double()), RuntimeError, "dtype"),
    "mask": (lambda x: F.scaled_dot_product_attention(x, x, x, x), RuntimeError, "attn_mask"),
    "dropout": (lambda x: F.scaled_dot_product_attention(x, x, x, None, 2), ValueError, "and 1"),
    "heads": (lambda x: nn.MultiheadAttention(4, 3), AssertionError, "divisible"),
    "features": (lambda x: heads(x[..., :3]), AssertionError, r"\(L, N, 4\)"),
    "hint": (lambda x: heads(x, is_causal=True), RuntimeError, "Need attn_mask"),
    "attn_mask": (lambda x: heads(x, attn_mask=x[0]), RuntimeError, r"should be \[3, 3\]"),
    "padding": (lambda x: heads(x, key_padding_mask=x[0]), AssertionError, r"shape \[2, 3\]"),
    "activation": (lambda x: small(nn.Transformer, activation="elu"), RuntimeError, "'elu'"),
}


@cases("case", REFUSED)
def test_bad_arguments(case):
    call, error, message = case
    with pytest.raises(error, match=message):
        call(nbgrad.ones(3, 2, 4))
