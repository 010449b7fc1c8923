"""Adam and its variants. `ElementwiseOptimizer` describes the shared settings."""

from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.ops.conversion import widened
from nbgrad.optim.elementwise import (
    ElementwiseOptimizer,
    average_squares_,
    count_step,
    move_towards_,
)
from nbgrad.optim.optimizer import Params
from nbgrad.optim.state import Entries, Group, buffer, scalar


def _check_betas(betas: tuple[float, float]) -> None:
    if len(betas) != 2:
        raise ValueError(f"betas must be two numbers, but got {betas}")
    for index, beta in enumerate(betas):
        if not 0 <= beta < 1:
            raise ValueError(f"Invalid beta parameter at index {index}: {beta} is not in [0, 1)")


def _moments(grad: Tensor, given: Any, step: Tensor) -> tuple[Tensor, Tensor]:
    """Update both averages. Return that of the gradient, and the unbiased size to divide it by."""
    mean = move_towards_(given.exp_avg, grad, 1 - given.beta1)
    squares = average_squares_(given.exp_avg_sq, grad, given.beta2)
    if hasattr(given, "max_exp_avg_sq"):
        squares = widened(given.max_exp_avg_sq.clamp_min_(squares))
    return mean, squares.sqrt() * (1 - given.beta2**step).rsqrt() + given.eps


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

    def _entries(self, group: Group) -> Entries:
        entries = {"step": scalar(0), "exp_avg": buffer(), "exp_avg_sq": buffer()}
        return entries | {"max_exp_avg_sq": buffer()} if group["amsgrad"] else entries

    @staticmethod
    def _rule(param: Tensor, grad: Tensor, given: Any) -> None:
        step = count_step(given)
        mean, size = _moments(grad, given, step)
        param.sub_(given.lr / (1 - given.beta1**step) * mean / size)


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

    def _entries(self, group: Group) -> Entries:
        return {
            "step": scalar(0),
            "mu_product": scalar(1),
            "exp_avg": buffer(),
            "exp_avg_sq": buffer(),
        }

    @staticmethod
    def _rule(param: Tensor, grad: Tensor, given: Any) -> None:
        step, lr = count_step(given), given.lr
        momentum, next_momentum = (
            given.beta1 * (1 - 0.5 * 0.96 ** (t * given.momentum_decay)) for t in (step, step + 1)
        )
        product = given.mu_product.mul_(momentum.to(given.mu_product.dtype)).double()
        mean, size = _moments(grad, given, step)
        of_grad = lr * (1 - momentum) / (1 - product)
        of_mean = lr * next_momentum / (1 - product * next_momentum)
        param.sub_((of_grad * grad + of_mean * mean) / size)
