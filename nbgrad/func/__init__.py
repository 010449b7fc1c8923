"""Transforms of functions: derivatives and batching. They nest in any order."""

from nbgrad.func.derivatives import grad, grad_and_value, jvp, vjp
from nbgrad.func.jacobians import hessian, jacfwd, jacrev
from nbgrad.func.modules import functional_call, stack_module_state
from nbgrad.func.vectorise import vmap

__all__ = [
    "functional_call",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "stack_module_state",
    "vjp",
    "vmap",
]
