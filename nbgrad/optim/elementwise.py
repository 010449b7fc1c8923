"""What the optimizers that update each element on its own have in common."""

import functools
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.core.critical import uninterrupted
from nbgrad.fusion.fused import fused
from nbgrad.graph.modes import differentiating, mode
from nbgrad.graph.validation import strided
from nbgrad.ops.conversion import widened
from nbgrad.optim.optimizer import Closure, Optimizer, Params
from nbgrad.optim.state import Entries, Group, as_reals, missing_state

_NOT_NEGATIVE = {
    "lr": "learning rate",
    "eps": "epsilon value",
    "weight_decay": "weight_decay value",
    "momentum": "momentum value",
    "momentum_decay": "momentum_decay value",
    "lr_decay": "lr_decay value",
    "initial_accumulator_value": "initial_accumulator_value",
}
_SWITCHES = ("weight_decay", "momentum")  # which at zero leave out part of the rule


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
    """A subclass states its `_entries` and its `_rule`. These settings are handled here:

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
            loss = differentiating(True, mode.forward_enabled, closure)
        for group in self.param_groups:
            differentiating(False, mode.forward_enabled, self._step_group, group)
        return loss

    def _step_group(self, group: Group) -> None:
        numbers, choices = self._settings(group)
        entries = self._entries(group)
        update = functools.partial(
            _update, rule=type(self)._rule, names=(*numbers, *entries), choices=choices
        )
        for param in group["params"]:
            if (grad := param.grad) is None:
                continue
            state = self.state[param] if entries else {}
            held = [state.get(name) for name in entries]
            if any(each is None for each in held):
                first = functools.partial(update, param, strided(grad), *numbers.values())
                _first_step(first, state, entries, param, group)
            else:
                update(param, strided(grad), *numbers.values(), *held, is_first=False)

    def _settings(self, group: Group) -> tuple[dict[str, Any], tuple[tuple[str, Any], ...]]:
        """Those that are numbers for the kernel, and those that choose which kernel."""
        numbers: dict[str, Any] = {}
        choices: list[tuple[str, Any]] = []
        for name in self.defaults:
            value = group[name]
            if isinstance(value, (bool, np.bool_)) or value is None:
                choices.append((name, bool(value)))
            elif name in _SWITCHES and not value:
                choices.append((name, None))
            elif name == "betas" or isinstance(value, (Real, Tensor)):
                if mode.recorder is not None:
                    value = mode.recorder.setting(group, name, name in _SWITCHES)
                named = zip(("beta1", "beta2"), value) if name == "betas" else [(name, value)]
                numbers.update((key, _as_number(each)) for key, each in named)
        return numbers, tuple(choices)

    def _entries(self, group: Group) -> Entries:
        """What the state of each of a group's parameters holds."""
        raise NotImplementedError

    @staticmethod
    def _rule(param: Tensor, grad: Tensor, given: Any) -> None:
        """Step one real tensor in place, leaving ``grad`` as it is.

        ``given`` has the settings and the state as attributes. Its numbers may be 0-dim tensors.
        """
        raise NotImplementedError


@uninterrupted
def _first_step(
    update: Any, state: dict[str, Any], entries: Entries, param: Tensor, group: Group
) -> None:
    """State is kept only with the step, as its presence says that the step has been made."""
    made = missing_state(state, entries, param, group)
    update(*[made[name] if name in made else state[name] for name in entries], is_first=True)
    state.update(made)


def _as_number(value: Any) -> Any:
    return value.detach().reshape(()) if isinstance(value, Tensor) else float(value)


@fused()
def _update(
    param: Tensor, grad: Tensor, *values: Any, rule: Any, names: Any, choices: Any, is_first: bool
) -> None:
    given = SimpleNamespace(decoupled_weight_decay=False, is_first=is_first)
    vars(given).update(choices)
    for name, value in zip(names, values):
        setattr(given, name, as_reals(value) if isinstance(value, Tensor) else value)
    param, grad = as_reals(param), widened(as_reals(grad.resolve_conj()))
    if given.maximize:
        grad = -grad
    if given.weight_decay is not None and given.decoupled_weight_decay:
        param.mul_(1 - given.lr * given.weight_decay)
    elif given.weight_decay is not None:
        grad = grad + given.weight_decay * widened(param)
    rule(param, grad, given)


def count_step(given: Any) -> Tensor:
    """The number of steps, this one included."""
    return given.step.add_(1.0).double()


def move_towards_(average: Tensor, value: Tensor, share: Any) -> Tensor:
    return widened(average.add_((value - average) * share))


def average_squares_(average: Tensor, value: Tensor, decay: Any) -> Tensor:
    """Take ``value ** 2`` into an exponential moving average."""
    return widened(average.copy_(widened(average) * decay + (1 - decay) * value * value))
