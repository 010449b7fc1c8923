"""Optimizers, and schedules for their learning rates."""

from nbgrad.optim import lr_scheduler
from nbgrad.optim.adam import Adam, AdamW, NAdam
from nbgrad.optim.adaptive import Adadelta, Adagrad, RMSprop
from nbgrad.optim.lbfgs import LBFGS
from nbgrad.optim.optimizer import Optimizer
from nbgrad.optim.sgd import ASGD, SGD

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "NAdam",
    "Optimizer",
    "RMSprop",
    "lr_scheduler",
]
