"""Steps scaled by past squared gradients. `ElementwiseOptimizer` describes the shared settings."""

from __future__ import annotations

from nbgrad._tensor import Tensor
from nbgrad.optim.elementwise import ElementwiseOptimizer, average_squares_, check_not_negative
from nbgrad.optim.optimizer import Params
from nbgrad.optim.state import Group, State


class RMSprop(ElementwiseOptimizer):
    """Divides the gradient by its running root mean square, or if ``centered`` its deviation."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        check_not_negative("alpha value", alpha)
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
        )

    def _update(self, param: Tensor, grad: Tensor, state: State, lr: float, group: Group) -> None:
        state.count_step()
        squares = average_squares_(state.buffer("square_avg"), grad, group["alpha"])
        if group["centered"]:
            mean = state.buffer("grad_avg").lerp_(grad, 1 - group["alpha"])
            squares = squares.addcmul(mean, mean, value=-1.0)
        size = squares.sqrt().add_(group["eps"])
        if group["momentum"]:
            velocity = state.buffer("momentum_buffer").mul_(group["momentum"]).addcdiv_(grad, size)
            param.add_(velocity, alpha=-lr)
        else:
            param.addcdiv_(grad, size, value=-lr)


class Adagrad(ElementwiseOptimizer):
    """Divides the gradient by the root of the sum of its squares so far (Duchi et al., 2011)."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
        )
        for group in self.param_groups:  # as in PyTorch, the state exists before the first step
            for param in group["params"]:
                state = State(self.state, param, group)
                state.scalar("step")
                state.buffer("sum", group["initial_accumulator_value"])

    def _update(self, param: Tensor, grad: Tensor, state: State, lr: float, group: Group) -> None:
        step = state.count_step()
        squares = state.buffer("sum", group["initial_accumulator_value"]).addcmul_(grad, grad)
        rate = lr / (1 + (step - 1) * group["lr_decay"])
        param.addcdiv_(grad, squares.sqrt().add_(group["eps"]), value=-rate)


class Adadelta(ElementwiseOptimizer):
    """Scales the gradient by the running size of the steps over its own (Zeiler, 2012)."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        if not 0 <= rho <= 1:
            raise ValueError(f"Invalid rho value: {rho} is not in [0, 1]")
        super().__init__(
            params,
            lr=lr,
            rho=rho,
            eps=eps,
            weight_decay=weight_decay,
            foreach=foreach,
            capturable=capturable,
            maximize=maximize,
            differentiable=differentiable,
        )

    def _update(self, param: Tensor, grad: Tensor, state: State, lr: float, group: Group) -> None:
        state.count_step()
        rho, eps = group["rho"], group["eps"]
        squares = average_squares_(state.buffer("square_avg"), grad, rho)
        squared_steps = state.buffer("acc_delta")
        delta = (squared_steps + eps).sqrt_().div_((squares + eps).sqrt_()).mul_(grad)
        average_squares_(squared_steps, delta, rho)
        param.add_(delta, alpha=-lr)
