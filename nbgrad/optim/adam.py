"""Adam and its variants. `ElementwiseOptimizer` describes the shared settings."""

from __future__ import annotations

from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.optim.elementwise import ElementwiseOptimizer, average_squares_
from nbgrad.optim.optimizer import Params
from nbgrad.optim.state import Group, State


def _check_betas(betas: tuple[float, float]) -> None:
    if len(betas) != 2:
        raise ValueError(f"betas must be two numbers, but got {betas}")
    for index, beta in enumerate(betas):
        if not 0 <= beta < 1:
            raise ValueError(f"Invalid beta parameter at index {index}: {beta} is not in [0, 1)")


def _moments(grad: Tensor, state: State, step: float, group: Group) -> tuple[Tensor, Tensor]:
    """Update both averages. Return that of the gradient, and the unbiased size to divide it by."""
    beta1, beta2 = map(float, group["betas"])
    mean = state.buffer("exp_avg").lerp_(grad, 1 - beta1)
    squares = average_squares_(state.buffer("exp_avg_sq"), grad, beta2)
    if group.get("amsgrad"):
        squares = state.buffer("max_exp_avg_sq").clamp_min_(squares)
    return mean, squares.sqrt().div_((1 - beta2**step) ** 0.5).add_(group["eps"])


class Adam(ElementwiseOptimizer):
    """Steps by the gradient's running mean over its running size (Kingma and Ba, 2015).

    With ``amsgrad``, the size is the largest so far.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        _check_betas(betas)
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def _update(self, param: Tensor, grad: Tensor, state: State, lr: float, group: Group) -> None:
        step = state.count_step()
        mean, size = _moments(grad, state, step, group)
        param.addcdiv_(mean, size, value=-lr / (1 - float(group["betas"][0]) ** step))


class AdamW(Adam):
    """`Adam` with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:  # even if the state was saved by Adam
            group["decoupled_weight_decay"] = True


class NAdam(ElementwiseOptimizer):
    """`Adam` with Nesterov momentum, warmed up at the rate ``momentum_decay`` (Dozat, 2016)."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        _check_betas(betas)
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
        )

    def _update(self, param: Tensor, grad: Tensor, state: State, lr: float, group: Group) -> None:
        step = state.count_step()
        momentum, next_momentum = (
            float(group["betas"][0]) * (1 - 0.5 * 0.96 ** (t * group["momentum_decay"]))
            for t in (step, step + 1)
        )
        product = state.scalar("mu_product", 1.0).mul_(momentum).item()
        mean, size = _moments(grad, state, step, group)
        param.addcdiv_(grad, size, value=-lr * (1 - momentum) / (1 - product))
        param.addcdiv_(mean, size, value=-lr * next_momentum / (1 - product * next_momentum))
