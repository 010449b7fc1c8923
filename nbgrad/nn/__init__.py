"""Neural networks: parameters, modules, layers and losses."""

# ruff: noqa: F401 - every import here is a public name

from nbgrad.nn import functional, init, utils
from nbgrad.nn.activations import (
    ELU,
    GELU,
    SELU,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from nbgrad.nn.containers import ModuleDict, ModuleList, ParameterDict, ParameterList, Sequential
from nbgrad.nn.layers import Dropout, Embedding, Flatten, Identity, LayerNorm, Linear
from nbgrad.nn.losses import CrossEntropyLoss, MSELoss, NLLLoss
from nbgrad.nn.module import Module
from nbgrad.nn.parameter import Buffer, Parameter
