"""Automatic differentiation."""

from nbgrad.autograd import forward_ad, functional
from nbgrad.autograd.anomaly_mode import detect_anomaly, set_detect_anomaly
from nbgrad.autograd.function import Function, once_differentiable
from nbgrad.autograd.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from nbgrad.autograd.gradcheck import GradcheckError, gradcheck, gradgradcheck
from nbgrad.autograd.reverse import backward, grad

__all__ = [
    "Function",
    "GradcheckError",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "forward_ad",
    "functional",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "inference_mode",
    "no_grad",
    "once_differentiable",
    "set_detect_anomaly",
    "set_grad_enabled",
]
