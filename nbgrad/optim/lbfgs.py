"""Limited-memory BFGS."""

import functools
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.autograd import no_grad
from nbgrad.core.critical import uninterrupted
from nbgrad.graph.modes import differentiating, mode
from nbgrad.ops.joining import cat
from nbgrad.optim.elementwise import check_not_negative
from nbgrad.optim.line_search import StrongWolfe, Trial
from nbgrad.optim.optimizer import Closure, Optimizer, Params
from nbgrad.optim.state import Group, as_reals

_LINE_RESOLUTION = 1e-9  # a line search stops when no parameter is in more doubt than this


def _dot(a: Tensor, b: Tensor) -> float:
    # With parameters of several dtypes, a loaded history has that of the first.
    return a.dot(b.to(a.dtype)).item()


def _largest(vector: Tensor) -> float:
    return vector.abs().max().item() if len(vector) else 0.0


class _Objective:
    """The closure as a function of one real vector, which holds all the parameters."""

    def __init__(self, params: list[Tensor], closure: Closure, state: dict[str, Any]) -> None:
        self.params, self.closure, self.state = params, closure, state
        self.parts = [as_reals(param.detach()) for param in params]
        self.evaluations = 0

    def evaluate(self) -> tuple[Any, Tensor]:
        """The loss as the closure returned it, and the gradient."""
        loss = differentiating(True, mode.forward_enabled, self.closure)
        self.evaluations += 1
        self.state["func_evals"] += 1
        gradients = [
            part.new_zeros(part.shape) if p.grad is None else as_reals(p.grad.resolve_conj())
            for p, part in zip(self.params, self.parts)
        ]
        return loss, cat([gradient.reshape(-1) for gradient in gradients])

    def move(self, direction: Tensor, distance: float) -> None:
        for part, piece in zip(self.parts, direction.split([p.numel() for p in self.parts])):
            part.add_(piece.view(part.shape), alpha=distance)

    def trial(self, direction: Tensor, distance: float) -> Trial:
        """Evaluate some way along a line, and come back."""
        origin = [part.clone() for part in self.parts]
        try:
            self.move(direction, distance)
            loss, gradient = self.evaluate()
            trial = Trial(distance, float(loss), _dot(gradient, direction), gradient)
            self._return_to(origin)
        except BaseException:
            self._return_to(origin)
            raise
        return trial

    @uninterrupted
    def _return_to(self, origin: list[Tensor]) -> None:
        for part, values in zip(self.parts, origin):
            part.copy_(values)


def _remember_curvature(state: dict[str, Any], gradient: Tensor, history_size: int) -> None:
    """Add the last step and the change of gradient over it, if the loss was convex there."""
    change, step = gradient - state["prev_flat_grad"], state["d"] * state["t"]
    curvature = _dot(change, step)
    if curvature > 1e-10:
        for name, value in (("old_dirs", change), ("old_stps", step), ("ro", 1 / curvature)):
            history = [*state[name], value]  # a new list, as a state dict may hold the old one
            state[name] = history[max(len(history) - history_size, 0) :]
        state["H_diag"] = curvature / _dot(change, change)


def _direction(state: dict[str, Any], gradient: Tensor) -> Tensor:
    """Minus the gradient times the estimated inverse Hessian, by the two-loop recursion."""
    history = list(zip(state["old_dirs"], state["old_stps"], map(float, state["ro"])))
    direction, shares = -gradient, []
    for change, step, scale in reversed(history):
        shares.append(_dot(step, direction) * scale)
        direction.add_(change, alpha=-shares[-1])
    direction.mul_(state["H_diag"])
    state["al"] = shares[::-1]
    for (change, step, scale), share in zip(history, state["al"]):
        direction.add_(step, alpha=share - _dot(change, direction) * scale)
    return direction


class LBFGS(Optimizer):
    """A quasi-Newton method, for one group of parameters on one device.

    Each `step` makes up to ``max_iter`` iterations, and stops once it has called the closure
    ``max_eval`` times (by default a quarter more), or the gradient or the progress is within its
    tolerance. An iteration moves by ``lr``, or with ``line_search_fn="strong_wolfe"`` searches
    from there. The history takes ``2 * history_size`` copies of the parameters.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        check_not_negative("learning rate", lr)
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        if self.param_groups:
            raise ValueError("LBFGS doesn't support more than one parameter group")
        super().add_param_group(param_group)

    @no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        """Iterate, and return the loss from before. ``closure`` must clear the gradients itself."""
        if closure is None:
            raise TypeError("LBFGS.step() needs a closure that computes the loss and its gradient")
        (group,) = self.param_groups
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise RuntimeError(
                f"only 'strong_wolfe' is supported, but got {group['line_search_fn']!r}"
            )
        state = self.state[group["params"][0]]
        state.setdefault("func_evals", 0)
        state.setdefault("n_iter", 0)
        objective = _Objective(group["params"], closure, state)
        loss, gradient = objective.evaluate()
        self._descend(objective, float(loss), gradient, state, group)
        return loss

    def _descend(
        self,
        objective: _Objective,
        loss: float,
        gradient: Tensor,
        state: dict[str, Any],
        group: Group,
    ) -> None:
        tolerance = group["tolerance_change"]
        for remaining in reversed(range(group["max_iter"])):
            if _largest(gradient) <= group["tolerance_grad"]:
                return
            distance = float(group["lr"])
            if state["n_iter"]:
                _remember_curvature(state, gradient, group["history_size"])
            else:  # nothing is known of the scale yet, so start with a short step
                state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1.0)
                distance /= max(1.0, gradient.abs().sum().item())
            direction = _direction(state, gradient)
            state["n_iter"] += 1
            state.update(d=direction, t=distance, prev_flat_grad=gradient, prev_loss=loss)
            slope, reach = _dot(gradient, direction), _largest(direction)
            if slope > -tolerance:
                return
            if group["line_search_fn"] is None:
                objective.move(direction, distance)
                if not remaining:  # the next call of step() evaluates here anyway
                    return
                value, gradient = objective.evaluate()
                loss = float(value)
            else:
                state["t"], loss, _, gradient = StrongWolfe(
                    functools.partial(objective.trial, direction),
                    Trial(0.0, loss, slope, gradient),
                    budget=group["max_eval"] - objective.evaluations,
                    resolution=_LINE_RESOLUTION / reach if reach else 0.0,
                ).search(distance)
                objective.move(direction, state["t"])
            if (
                objective.evaluations >= group["max_eval"]
                or reach * abs(state["t"]) <= tolerance
                or abs(loss - state["prev_loss"]) < tolerance
            ):
                return
