"""Layers, activations and losses as functions, usually imported as ``F``."""

# ruff: noqa: F401 - every import here is a public name

from nbgrad.nn.functional.activations import (
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_softmax,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from nbgrad.nn.functional.attention import scaled_dot_product_attention
from nbgrad.nn.functional.distances import cosine_similarity, pairwise_distance
from nbgrad.nn.functional.layers import dropout, dropout2d, embedding, layer_norm, linear, one_hot
from nbgrad.nn.functional.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    kl_div,
    l1_loss,
    margin_ranking_loss,
    mse_loss,
    nll_loss,
    smooth_l1_loss,
    triplet_margin_loss,
)
