"""What the optimizers that update each element on its own have in common."""

from __future__ import annotations

from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.autograd import enable_grad, no_grad
from nbgrad.graph.validation import strided
from nbgrad.optim.optimizer import Closure, Optimizer, Params
from nbgrad.optim.state import Group, State, as_reals

_NOT_NEGATIVE = {
    "lr": "learning rate",
    "eps": "epsilon value",
    "weight_decay": "weight_decay value",
    "momentum": "momentum value",
    "momentum_decay": "momentum_decay value",
    "lr_decay": "lr_decay value",
    "initial_accumulator_value": "initial_accumulator_value",
}


def check_not_negative(what: str, value: Any) -> None:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"a Tensor {what} must be 1-element, but has shape {list(value.shape)}")
    if not value >= 0:
        raise ValueError(f"Invalid {what}: {value} (it must not be negative)")


def _refuse_differentiable(group: Group) -> None:
    if group.get("differentiable"):
        raise NotImplementedError(
            "differentiable=True is not supported: write the update with out-of-place operators "
            "on the gradients from autograd.grad(..., create_graph=True)"
        )


class ElementwiseOptimizer(Optimizer):
    """A subclass states its rule in `_update`. These settings are handled here:

    - ``maximize`` negates the gradient.
    - ``weight_decay`` adds that multiple of the parameter to the gradient, or with
      ``decoupled_weight_decay`` shrinks the parameter by ``lr * weight_decay``.
    - ``foreach``, ``fused`` and ``capturable`` change no result, as there is one implementation.
      The last two put scalar state, such as ``step``, on the parameter's device.
    - ``differentiable=True`` raises.

    The real and imaginary parts of a complex parameter are updated as separate elements.
    """

    def __init__(self, params: Params, **defaults: Any) -> None:
        for name, what in _NOT_NEGATIVE.items():
            check_not_negative(what, defaults.get(name, 0))
        _refuse_differentiable(defaults)
        if defaults.get("fused") and defaults.get("foreach"):
            raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
        super().__init__(params, defaults)

    def step(self, closure: Closure | None = None) -> Any:
        """Update each parameter that has a gradient, after calling ``closure`` if there is one."""
        for group in self.param_groups:
            _refuse_differentiable(group)
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        with no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: Group) -> None:
        lr, decay = float(group["lr"]), float(group["weight_decay"])
        for param in group["params"]:
            grad = param.grad
            if grad is None:
                continue
            grad = strided(grad)
            if group["maximize"]:
                grad = -grad
            if decay and group.get("decoupled_weight_decay"):
                param.mul_(1 - lr * decay)
            elif decay:
                grad = grad.add(param, alpha=decay)
            state = State(self.state, param, group)
            self._update(as_reals(param), as_reals(grad.resolve_conj()), state, lr, group)

    def _update(self, param: Tensor, grad: Tensor, state: State, lr: float, group: Group) -> None:
        """Step one real tensor in place, leaving ``grad`` as it is."""
        raise NotImplementedError


def average_squares_(average: Tensor, value: Tensor, decay: float) -> Tensor:
    """Take ``value ** 2`` into an exponential moving average."""
    return average.mul_(decay).addcmul_(value, value, value=1 - decay)
