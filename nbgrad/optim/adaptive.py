"""Steps scaled by past squared gradients. `ElementwiseOptimizer` describes the shared settings."""

from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.ops.conversion import widened
from nbgrad.optim.elementwise import (
    ElementwiseOptimizer,
    average_squares_,
    check_not_negative,
    count_step,
    move_towards_,
)
from nbgrad.optim.optimizer import Params
from nbgrad.optim.state import Entries, Group, buffer, missing_state, scalar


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

    def _entries(self, group: Group) -> Entries:
        optional = {"momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return {"step": scalar(0), "square_avg": buffer()} | {
            name: buffer() for name, is_used in optional.items() if is_used
        }

    @staticmethod
    def _rule(param: Tensor, grad: Tensor, given: Any) -> None:
        count_step(given)
        squares = average_squares_(given.square_avg, grad, given.alpha)
        if given.centered:
            squares = squares - move_towards_(given.grad_avg, grad, 1 - given.alpha) ** 2
        change = grad / (squares.sqrt() + given.eps)
        if given.momentum is not None:
            change = widened(given.momentum_buffer.mul_(given.momentum).add_(change))
        param.sub_(change * given.lr)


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
                state = self.state[param]
                state.update(missing_state(state, self._entries(group), param, group))

    def _entries(self, group: Group) -> Entries:
        return {"step": scalar(0), "sum": buffer(group["initial_accumulator_value"])}

    @staticmethod
    def _rule(param: Tensor, grad: Tensor, given: Any) -> None:
        rate = given.lr / (1 + (count_step(given) - 1) * given.lr_decay)
        param.sub_(rate * grad / (widened(given.sum.add_(grad * grad)).sqrt() + given.eps))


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

    def _entries(self, group: Group) -> Entries:
        return {"step": scalar(0), "square_avg": buffer(), "acc_delta": buffer()}

    @staticmethod
    def _rule(param: Tensor, grad: Tensor, given: Any) -> None:
        count_step(given)
        squares = average_squares_(given.square_avg, grad, given.rho)
        delta = (widened(given.acc_delta) + given.eps).sqrt() / (squares + given.eps).sqrt() * grad
        average_squares_(given.acc_delta, delta, given.rho)
        param.sub_(delta * given.lr)
