"""Layers, activations and losses as functions, usually imported as ``F``."""

# ruff: noqa: F401 - every import here is a public name

from nbgrad.nn.functional.activations import (
    elu,
    gelu,
    hardtanh,
    leaky_relu,
    log_softmax,
    logsigmoid,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from nbgrad.nn.functional.layers import dropout, embedding, layer_norm, linear
from nbgrad.nn.functional.losses import cross_entropy, mse_loss, nll_loss
