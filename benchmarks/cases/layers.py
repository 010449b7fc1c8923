"""Layers and losses, forward and backward, each at a small and a large size."""

from functools import partial

import numpy as np

from . import Case

# The batch, the length of a sequence and the number of features.
SIZES = {"small": (8, 16, 32), "large": (32, 128, 256)}

# How to make a layer, and its arguments. `Operands` has the names that they can use.
ACTIVATIONS = """ReLU ReLU6 LeakyReLU PReLU ELU SELU GELU SiLU Mish GLU Softplus LogSigmoid Hardtanh
Hardsigmoid Hardswish"""
REGRESSIONS = "MSELoss L1Loss SmoothL1Loss HuberLoss"
LAYERS = {
    **{name: (f"nn.{name}()", "x") for name in ACTIVATIONS.split()},
    "Softmax": ("nn.Softmax(1)", "x"),
    "LogSoftmax": ("nn.LogSoftmax(1)", "x"),
    "Linear": ("nn.Linear(width, width)", "x"),
    "Embedding": ("nn.Embedding(width, width)", "classes"),
    "LayerNorm": ("nn.LayerNorm(width)", "x"),
    "Dropout": ("nn.Dropout(0.1)", "x"),
    "Dropout2d": ("nn.Dropout2d(0.1)", "heads"),
    "one_hot": ("partial(F.one_hot, num_classes=width)", "classes"),
    **{name: (f"nn.{name}()", "x probabilities") for name in REGRESSIONS.split()},
    "CrossEntropyLoss": ("nn.CrossEntropyLoss()", "x classes"),
    "NLLLoss": ("nn.NLLLoss()", "x classes"),
    "KLDivLoss": ("nn.KLDivLoss(reduction='batchmean')", "x probabilities"),
    "BCELoss": ("nn.BCELoss()", "guesses probabilities"),
    "BCEWithLogitsLoss": ("nn.BCEWithLogitsLoss()", "x probabilities"),
    "MarginRankingLoss": ("nn.MarginRankingLoss()", "x x signs"),
    "TripletMarginLoss": ("nn.TripletMarginLoss()", "x x x"),
    "CosineSimilarity": ("nn.CosineSimilarity()", "x x"),
    "PairwiseDistance": ("nn.PairwiseDistance()", "x x"),
    **{name: (f"nn.{name}(width, width)", "sequences") for name in ("RNN", "LSTM", "GRU")},
    **{f"{name}Cell": (f"nn.{name}Cell(width, width)", "step") for name in ("RNN", "LSTM", "GRU")},
    "attention": ("F.scaled_dot_product_attention", "heads heads heads"),
    "causal_attention": (
        "partial(F.scaled_dot_product_attention, is_causal=True)",
        "heads heads heads",
    ),
    "MultiheadAttention": ("nn.MultiheadAttention(width, 4)", "sequences sequences sequences"),
    "EncoderLayer": ("nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0)", "sequences"),
    "DecoderLayer": ("nn.TransformerDecoderLayer(width, 4, 4 * width, 0.0)", "sequences sequences"),
}
RANDOM = ("Dropout", "Dropout2d")  # whose results differ between libraries


class Operands:
    def __init__(self, size, xp, device):
        self.batch, self.length, self.width = size
        self.rows, self.rng = self.batch * self.length, np.random.default_rng(0)
        self.tensor = lambda array, dtype="float32": xp.from_numpy(array.astype(dtype)).to(device)
        self.device = device

    def normal(self, *shape):
        return self.tensor(self.rng.standard_normal(shape))

    def x(self):
        return self.normal(self.rows, self.width).requires_grad_()

    def step(self):
        return self.normal(self.batch, self.width).requires_grad_()

    def sequences(self):
        return self.normal(self.length, self.batch, self.width).requires_grad_()

    def heads(self):
        return self.normal(self.batch, 4, self.length, self.width // 4).requires_grad_()

    def probabilities(self):
        return self.tensor(self.rng.uniform(0.05, 0.95, (self.rows, self.width)))

    def guesses(self):
        return self.probabilities().requires_grad_()

    def signs(self):
        return self.normal(self.rows, self.width).sign()

    def classes(self):
        return self.tensor(self.rng.integers(self.width, size=self.rows), "int64")

    def parameters_of(self, module):
        """They are drawn again, so that each library has the same."""
        parameters = list(module.to(self.device).parameters())
        for each in parameters:
            each.detach().copy_(self.normal(*each.shape) * 0.5 * self.width**-0.5)
        return parameters


def first(result):
    return result[0] if isinstance(result, tuple) else result


def forward_and_backward(name, size, xp, device="cpu"):
    make, names = LAYERS[name]
    operands = Operands(size, xp, device)
    layer = eval(make, {"nn": xp.nn, "F": xp.nn.functional, "partial": partial, "width": size[2]})
    inputs = [getattr(operands, each)() for each in names.split()]
    leaves = [each for each in inputs if each.requires_grad]
    leaves += operands.parameters_of(layer) if isinstance(layer, xp.nn.Module) else []
    if not leaves:
        return lambda: layer(*inputs)
    seed = operands.normal(*first(layer(*inputs)).shape) if "Loss" not in name else None

    def call():
        result = first(layer(*inputs))
        gradients = xp.autograd.grad(result, leaves, seed)
        return seed if name in RANDOM else [result, *gradients]

    return call


CASES: dict[str, Case] = {
    f"{name}/{label}": partial(forward_and_backward, name, size)
    for name in LAYERS
    for label, size in SIZES.items()
}
