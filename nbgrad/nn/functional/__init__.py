"""Layers, activations and losses as functions, usually imported as ``F``."""

# ruff: noqa: F401 - every import here is a public name

from nbgrad.nn.functional.activations import (
    elu,
    gelu,
    glu,
    gumbel_softmax,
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
    relu_,
    selu,
    sigmoid,
    silu,
    softmax,
    softmin,
    softplus,
    softsign,
    tanh,
)
from nbgrad.nn.functional.attention import scaled_dot_product_attention
from nbgrad.nn.functional.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    unfold,
)
from nbgrad.nn.functional.distances import cosine_similarity, pairwise_distance
from nbgrad.nn.functional.dropouts import dropout, dropout1d, dropout2d, dropout3d
from nbgrad.nn.functional.layers import embedding, linear, one_hot
from nbgrad.nn.functional.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    gaussian_nll_loss,
    huber_loss,
    kl_div,
    l1_loss,
    margin_ranking_loss,
    mse_loss,
    nll_loss,
    smooth_l1_loss,
    triplet_margin_loss,
)
from nbgrad.nn.functional.normalisation import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    normalize,
    rms_norm,
)
from nbgrad.nn.functional.padding import pad
from nbgrad.nn.functional.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from nbgrad.nn.functional.resampling import interpolate, pixel_shuffle, pixel_unshuffle
