"""Gradient descent, plain and averaged. `ElementwiseOptimizer` describes the shared settings."""

from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.ops.conversion import widened
from nbgrad.optim.elementwise import ElementwiseOptimizer, count_step
from nbgrad.optim.optimizer import Params
from nbgrad.optim.state import Entries, Group, buffer, scalar
from nbgrad.primitives.logic import where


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

    def _entries(self, group: Group) -> Entries:
        return {"momentum_buffer": buffer()} if group["momentum"] else {}

    @staticmethod
    def _rule(param: Tensor, grad: Tensor, given: Any) -> None:
        if given.momentum is not None:
            velocity = given.momentum_buffer
            if given.is_first:  # the first gradient is not dampened
                velocity.copy_(grad)
            else:
                velocity.mul_(given.momentum).add_(grad * (1 - given.dampening))
            grad = (
                grad + widened(velocity) * given.momentum if given.nesterov else widened(velocity)
            )
        param.sub_(grad * given.lr)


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

    def _entries(self, group: Group) -> Entries:
        return {"step": scalar(0), "eta": scalar(group["lr"]), "mu": scalar(1), "ax": buffer()}

    @staticmethod
    def _rule(param: Tensor, grad: Tensor, given: Any) -> None:
        step, rate, share = count_step(given), given.eta.double(), given.mu.double()
        param.mul_(1 - given.lambd * rate).sub_(grad * rate)
        given.ax.copy_(where(share == 1, param, given.ax + (param - given.ax) * share))
        given.eta.copy_(given.lr / (1 + given.lambd * given.lr * step) ** given.alpha)
        given.mu.copy_(1 / (step - given.t0).clamp_min(1))
