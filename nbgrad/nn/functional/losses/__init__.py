"""Loss functions.

``reduction`` is "mean", "sum" or "none". ``size_average`` and ``reduce`` are its deprecated
spelling, and override it. The 16-bit floats are widened inside, so that long sums do not overflow.
"""

# ruff: noqa: F401 - every import here is a public name

from nbgrad.nn.functional.losses.classes import cross_entropy, nll_loss
from nbgrad.nn.functional.losses.margins import margin_ranking_loss, triplet_margin_loss
from nbgrad.nn.functional.losses.probabilities import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    kl_div,
)
from nbgrad.nn.functional.losses.regression import (
    gaussian_nll_loss,
    huber_loss,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
