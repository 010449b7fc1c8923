"""Gradient descent, plain and averaged. `ElementwiseOptimizer` describes the shared settings."""

from __future__ import annotations

from nbgrad._tensor import Tensor
from nbgrad.optim.elementwise import ElementwiseOptimizer
from nbgrad.optim.optimizer import Params
from nbgrad.optim.state import Group, State


class SGD(ElementwiseOptimizer):
    """Gradient descent, with heavy-ball or Nesterov momentum."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(
                "Nesterov momentum requires a momentum and zero dampening, but got "
                f"momentum={momentum} and dampening={dampening}"
            )
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )

    def _update(self, param: Tensor, grad: Tensor, state: State, lr: float, group: Group) -> None:
        if momentum := group["momentum"]:
            is_first = state.entries.get("momentum_buffer") is None
            velocity = state.buffer("momentum_buffer")
            if is_first:  # the first gradient is not dampened
                velocity.copy_(grad)
            else:
                velocity.mul_(momentum).add_(grad, alpha=1 - group["dampening"])
            grad = grad.add(velocity, alpha=momentum) if group["nesterov"] else velocity
        param.add_(grad, alpha=-lr)


class ASGD(ElementwiseOptimizer):
    """Gradient descent at a decaying rate (Polyak and Juditsky, 1992).

    The state's ``ax`` is the average of the parameter's values since step ``t0``.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lambd=lambd,
            alpha=alpha,
            t0=t0,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            capturable=capturable,
        )

    def _update(self, param: Tensor, grad: Tensor, state: State, lr: float, group: Group) -> None:
        step = state.count_step()
        eta, mu, average = state.scalar("eta", lr), state.scalar("mu", 1.0), state.buffer("ax")
        rate, share = eta.item(), mu.item()
        param.mul_(1 - group["lambd"] * rate).add_(grad, alpha=-rate)
        if share == 1:
            average.copy_(param)
        else:
            average.lerp_(param, share)
        eta.fill_(lr / (1 + group["lambd"] * lr * step) ** group["alpha"])
        mu.fill_(1 / max(1, step - group["t0"]))
