"""Schedules for the learning rate. An "epoch" here is one call of a scheduler's ``step``."""

import math
import types
from collections import Counter
from collections.abc import Iterable
from typing import Any

from nbgrad.optim.optimizer import Optimizer
from nbgrad.optim.scheduler import (
    ChainedScheduler,
    LRScheduler,
    Rate,
    SequentialLR,
    per_group,
    set_rate,
    warn_of_epoch,
)

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]

_LRScheduler = LRScheduler  # PyTorch has both names, and many programs subclass this one


def _require(holds: bool, name: str, wanted: str, value: Any) -> None:
    if not holds:
        raise ValueError(f"Expected {name} to be {wanted}, but got {value!r}")


def _require_count(name: str, value: Any) -> None:
    _require(isinstance(value, int) and value > 0, name, "a positive integer", value)


def _half_cosine(progress: float) -> float:
    """From 1 at 0 down to 0 at 1."""
    return (1 + math.cos(math.pi * progress)) / 2


class _Curve(LRScheduler):
    """The rate is the first one times `_factor`, both measured from ``eta_min``.

    A step scales the current rate, so that it keeps what others have done to that meanwhile.
    """

    eta_min = 0.0
    _steps_on_resuming = False  # whether the constructor changes the rate of a resumed optimizer

    def _factor(self, epoch: int) -> float:
        raise NotImplementedError

    def _change(self, epoch: int) -> tuple[float, float]:
        """The factors before and after a step, or any two numbers in their ratio."""
        return self._factor(epoch - 1) if epoch else 1.0, self._factor(epoch)

    def get_lr(self) -> list[Rate]:
        (before, now), floor = self._change(self.last_epoch), self.eta_min
        is_resuming = self._is_initial and self.last_epoch > 0
        if before == now or (is_resuming and not self._steps_on_resuming):
            return self._rates()
        if before == 0:
            return [lr + (base - floor) * now for lr, base in zip(self._rates(), self.base_lrs)]
        return [floor + (lr - floor) * (now / before) for lr in self._rates()]

    def _get_closed_form_lr(self) -> list[Rate]:
        factor = self._factor(self.last_epoch)
        return [self.eta_min + (base - self.eta_min) * factor for base in self.base_lrs]


class _Decay(_Curve):
    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _decays(self, epoch: int) -> int:
        raise NotImplementedError

    def _factor(self, epoch: int) -> float:
        return self.gamma ** self._decays(epoch)

    def _change(self, epoch: int) -> tuple[float, float]:  # the factors themselves may underflow
        return 1.0, self.gamma ** (self._decays(epoch) - (self._decays(epoch - 1) if epoch else 0))


class ExponentialLR(_Decay):
    """Multiply by ``gamma`` at every epoch."""

    def _decays(self, epoch: int) -> int:
        return epoch


class StepLR(_Decay):
    """Multiply by ``gamma`` once in every ``step_size`` epochs."""

    _steps_on_resuming = True

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        _require(step_size > 0, "step_size", "positive", step_size)
        self.step_size = step_size
        super().__init__(optimizer, gamma, last_epoch)

    def _decays(self, epoch: int) -> int:
        return epoch // self.step_size


class MultiStepLR(_Decay):
    """Multiply by ``gamma`` at each of the listed epochs."""

    _steps_on_resuming = True

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones = Counter(milestones)
        super().__init__(optimizer, gamma, last_epoch)

    def _decays(self, epoch: int) -> int:
        return sum(count for milestone, count in self.milestones.items() if milestone <= epoch)

    def _change(self, epoch: int) -> tuple[float, float]:
        return 1.0, self.gamma ** self.milestones.get(epoch, 0)


class ConstantLR(_Curve):
    """Scale by ``factor`` for the first ``total_iters`` epochs."""

    _steps_on_resuming = True

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        _require(0 <= factor <= 1, "factor", "between 0 and 1", factor)
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.factor if epoch < self.total_iters else 1.0


def _progress(epoch: float, total: float) -> float:
    return epoch / total if epoch < total else 1.0


class LinearLR(_Curve):
    """Scale by a factor that moves in a straight line for ``total_iters`` epochs, then stays."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        _require(0 < start_factor <= 1, "start_factor", "above 0 and at most 1", start_factor)
        _require(0 <= end_factor <= 1, "end_factor", "between 0 and 1", end_factor)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        done = _progress(epoch, self.total_iters)
        return self.start_factor * (1 - done) + self.end_factor * done


class PolynomialLR(_Curve):
    """Scale by ``(1 - epoch / total_iters) ** power``, down to zero."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return (1 - _progress(epoch, self.total_iters)) ** self.power


class CosineAnnealingLR(_Curve):
    """Follow a cosine down to ``eta_min`` over ``T_max`` epochs, and then up again."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        _require(T_max > 0, "T_max", "positive", T_max)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return _half_cosine(epoch / self.T_max)


class CosineAnnealingWarmRestarts(LRScheduler):
    """Follow a cosine down over ``T_0`` epochs, then start over, each time ``T_mult`` as slowly."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        _require_count("T_0", T_0)
        _require_count("T_mult", T_mult)
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Rate]:
        factor = _half_cosine(self.T_cur / self.T_i)
        return [self.eta_min + (base - self.eta_min) * factor for base in self.base_lrs]

    def _go_to(self, epoch: float) -> None:
        _require(0 <= epoch < math.inf, "epoch", "finite and not negative", epoch)
        since, period = epoch % self.T_0 if self.T_mult == 1 else epoch, self.T_0
        while since >= period:
            since, period = since - period, period * self.T_mult
        self.T_cur: float = since
        self.T_i: int = period
        super()._go_to(math.floor(epoch))

    def step(self, epoch: float | None = None) -> None:
        """Move on by one, or to an epoch, which may be fractional."""
        self._go_to(self.last_epoch + 1 if epoch is None else epoch)


class _ByFunctions(LRScheduler):
    def __init__(self, optimizer: Optimizer, lr_lambda: Any, last_epoch: int = -1) -> None:
        self.lr_lambdas = per_group("lr_lambda", lr_lambda, optimizer)
        for each in self.lr_lambdas:
            if not callable(each):
                raise TypeError(f"lr_lambda should be a function, but got {type(each).__name__}")
        super().__init__(optimizer, last_epoch)

    def _scaled(self, rates: list[Rate]) -> list[Rate]:
        return [rate * scale(self.last_epoch) for rate, scale in zip(rates, self.lr_lambdas)]

    def state_dict(self) -> dict[str, Any]:
        """Functions are left out. Of other callable objects, it holds the attributes."""
        held = [
            None if isinstance(each, types.FunctionType) else dict(getattr(each, "__dict__", ()))
            for each in self.lr_lambdas
        ]
        return super().state_dict() | {"lr_lambdas": held}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for each, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"]):
            if attributes:
                vars(each).update(attributes)
        super().load_state_dict({**state_dict, "lr_lambdas": self.lr_lambdas})


class LambdaLR(_ByFunctions):
    """The first rate times ``lr_lambda(epoch)``. A list gives each group a function."""

    def get_lr(self) -> list[Rate]:
        return self._scaled(self.base_lrs)


class MultiplicativeLR(_ByFunctions):
    """Multiply by ``lr_lambda(epoch)`` at every epoch. A list gives each group a function."""

    def get_lr(self) -> list[Rate]:
        return self._rates() if self._is_initial else self._scaled(self._rates())


class OneCycleLR(LRScheduler):
    """Rise from ``max_lr / div_factor`` to ``max_lr``, then fall far below the start.

    Step it after every batch. The momentum, or Adam's first beta, moves the opposite way. With
    ``three_phase``, the rate falls to where it began as quickly as it rose, and slowly from there.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | list[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | list[float] = 0.85,
        max_momentum: float | list[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs total_steps, or epochs and steps_per_epoch")
            _require_count("epochs", epochs)
            total_steps = epochs * steps_per_epoch
        _require_count("total_steps", total_steps)
        _require(0 <= pct_start <= 1, "pct_start", "between 0 and 1", pct_start)
        _require(
            anneal_strategy in ("cos", "linear"),
            "anneal_strategy",
            "cos or linear",
            anneal_strategy,
        )
        peaks = per_group("max_lr", max_lr, optimizer)
        levels = {"max_lr": peaks, "initial_lr": [peak / div_factor for peak in peaks]}
        levels["min_lr"] = [first / final_div_factor for first in levels["initial_lr"]]
        if cycle_momentum:
            if optimizer.defaults.keys().isdisjoint(("momentum", "betas")):
                raise ValueError("optimizer must support momentum or beta1 for cycle_momentum")
            levels["max_momentum"] = per_group("max_momentum", max_momentum, optimizer)
            levels["base_momentum"] = per_group("base_momentum", base_momentum, optimizer)
        for number, group in enumerate(optimizer.param_groups if last_epoch == -1 else ()):
            group.update((name, values[number]) for name, values in levels.items())
        rise = pct_start * total_steps - 1
        # Each is a step, and the names of the rate and the momentum there.
        self._turns = [
            (0.0, "initial_lr", "max_momentum"),
            (rise, "max_lr", "base_momentum"),
            *[(2 * rise, "initial_lr", "max_momentum")] * bool(three_phase),
            (total_steps - 1, "min_lr", "max_momentum"),
        ]
        self.total_steps, self.cycle_momentum = total_steps, cycle_momentum
        self._is_cosine = anneal_strategy == "cos"
        super().__init__(optimizer, last_epoch)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = dict(state_dict)
        if "_schedule_phases" in state:  # as PyTorch saves it
            phases = state.pop("_schedule_phases")
            state["_is_cosine"] = state.pop("_anneal_func_type") == "cos"
            state["_turns"] = [
                (0.0, phases[0]["start_lr"], phases[0]["start_momentum"]),
                *((each["end_step"], each["end_lr"], each["end_momentum"]) for each in phases),
            ]
        super().load_state_dict(state)

    def get_lr(self) -> list[Rate]:
        epoch, turns = self.last_epoch, self._turns
        if epoch > self.total_steps:
            raise ValueError(f"Tried to step {epoch} times, but total_steps is {self.total_steps}")
        at = next((i for i in range(1, len(turns)) if epoch <= turns[i][0]), len(turns) - 1)
        (start, *source), (stop, *target) = turns[at - 1 : at + 1]
        done = (epoch - start) / (stop - start) if stop != start else 1.0
        left = _half_cosine(done) if self._is_cosine else 1 - done

        def level(group: dict[str, Any], which: int) -> Any:
            return group[target[which]] + (group[source[which]] - group[target[which]]) * left

        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            if "betas" in self.optimizer.defaults:
                group["betas"] = (level(group, 1), *group["betas"][1:])
            else:
                group["momentum"] = level(group, 1)
        return [level(group, 0) for group in self.optimizer.param_groups]


class ReduceLROnPlateau(LRScheduler):
    """Multiply by ``factor`` once a metric has not improved for more than ``patience`` epochs.

    An improvement must exceed ``threshold``, as a share of the best value or absolutely. The count
    then rests for ``cooldown`` epochs. A change of at most ``eps`` is not made.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | list[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        _require(factor < 1, "factor", "below 1", factor)
        _require(mode in ("min", "max"), "mode", "min or max", mode)
        _require(threshold_mode in ("rel", "abs"), "threshold_mode", "rel or abs", threshold_mode)
        self.min_lrs = per_group("min_lr", min_lr, optimizer)
        self.default_min_lr = None if isinstance(min_lr, (list, tuple)) else min_lr
        self.optimizer, self.mode, self.factor, self.patience = optimizer, mode, factor, patience
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.cooldown, self.eps = cooldown, eps
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._set_rates(self._rates)

    @property
    def in_cooldown(self) -> bool:
        return self.cooldown_counter > 0

    def _is_better(self, value: float, best: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        return value < bar if self.mode == "min" else value > bar

    def _reduce_lr(self, epoch: int) -> None:
        groups = self.optimizer.param_groups
        if len(groups) != len(self.min_lrs):
            if self.default_min_lr is None:
                raise RuntimeError(
                    f"The number of param groups is now {len(groups)}, but min_lrs has "
                    f"{len(self.min_lrs)} values: give it one for each"
                )
            self.min_lrs = [self.default_min_lr] * len(groups)
        for group, least in zip(groups, self.min_lrs):
            rate = float(group["lr"])
            if rate - (lower := max(rate * self.factor, least)) > self.eps:
                set_rate(group, lower)

    def step(self, metrics: Any, epoch: int | None = None) -> None:  # type: ignore[override]
        """Take note of this epoch's metric, such as a validation loss."""
        value = float(metrics)
        if epoch is not None:
            warn_of_epoch()
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self.num_bad_epochs += 1
        if self._is_better(value, self.best):
            self.best, self.num_bad_epochs = value, 0
        if self.in_cooldown:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self._reduce_lr(self.last_epoch)
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
        self._last_lr = self._rates()
