"""The base class of learning-rate schedulers, and those that combine others."""

import bisect
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.optim.optimizer import Optimizer
from nbgrad.optim.state import Group

Rate = Any  # a float, or a tensor of one element


def _copied(rate: Rate) -> Rate:
    return rate.clone() if isinstance(rate, Tensor) else rate


def set_rate(group: Group, rate: Rate) -> None:
    """Keep a tensor the same tensor, and a number a float, so that a compiled step still fits."""
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(float(rate))
    else:
        group["lr"] = float(rate)


def _groups_of(optimizer: Optimizer) -> list[Group]:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{type(optimizer).__name__} is not an Optimizer")
    return optimizer.param_groups


def per_group(name: str, value: Any, optimizer: Optimizer) -> list[Any]:
    count = len(_groups_of(optimizer))
    if not isinstance(value, (list, tuple)):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"Expected {count} values for {name}, one per group, but got {len(value)}")
    return list(value)


class LRScheduler:
    """Sets each group's ``lr`` at every `step`. Subclass it, and write `get_lr`.

    That can read ``last_epoch``, the number of steps so far, and ``base_lrs``, the first rates.
    The constructor makes step 0, or step ``last_epoch + 1`` for an optimizer that was resumed.
    """

    _is_initial = _get_lr_called_within_step = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        for number, group in enumerate(_groups_of(optimizer)):
            if last_epoch == -1:
                group.setdefault("initial_lr", _copied(group["lr"]))
            elif "initial_lr" not in group:
                raise KeyError(
                    f"param 'initial_lr' is not specified in param_groups[{number}]: to resume "
                    f"from last_epoch={last_epoch}, load the optimizer's state first"
                )
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self.base_lrs = self._rates("initial_lr")
        self._start()

    def _start(self) -> None:
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def _rewind(self) -> None:
        """Take back the constructor's step."""
        self.last_epoch -= 1

    def _rates(self, key: str = "lr") -> list[Rate]:
        return [_copied(group[key]) for group in self.optimizer.param_groups]

    def _set_rates(self, compute: Any) -> None:
        self._get_lr_called_within_step = True
        try:
            rates = list(compute())
        finally:
            self._get_lr_called_within_step = False
        groups = self.optimizer.param_groups
        for group, rate in zip(groups, per_group("the rate", rates, self.optimizer)):
            set_rate(group, rate)
        self._last_lr = self._rates()

    def _go_to(self, epoch: int) -> None:
        self.last_epoch = epoch
        self._set_rates(getattr(self, "_get_closed_form_lr", self.get_lr))

    def get_lr(self) -> list[Rate]:
        """Work out the rates for ``last_epoch``. To read the current ones, use `get_last_lr`."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr()")

    def get_last_lr(self) -> list[Rate]:
        """The rate that the last step gave each group."""
        return self._last_lr

    def step(self, epoch: int | None = None) -> None:
        """Move on by one. Call it after the optimizer's ``step``."""
        self._step_count += 1
        if epoch is None:
            self.last_epoch += 1
            self._set_rates(self.get_lr)
        else:
            warn_of_epoch()
            self._go_to(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Every attribute but the optimizer, whose own state holds the current rates."""
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)


def warn_of_epoch() -> None:
    warnings.warn(
        "The epoch parameter in `scheduler.step()` is deprecated: call step() once for each",
        stacklevel=3,
    )


class _Combination(LRScheduler):
    def __init__(self, schedulers: Iterable[LRScheduler], optimizer: Optimizer | None) -> None:
        self._schedulers, name = list(schedulers), type(self).__name__
        if not self._schedulers:
            raise ValueError(f"{name} expects at least one scheduler")
        for each in self._schedulers:
            if not isinstance(each, LRScheduler):
                raise TypeError(f"{name} expects schedulers, but got a {type(each).__name__}")
            if not hasattr(each, "base_lrs") and not isinstance(each, _Combination):
                raise ValueError(
                    f"{name} does not support {type(each).__name__}: it needs a metric"
                )
            if each.optimizer is not (optimizer := optimizer or each.optimizer):
                raise ValueError(f"{name} expects all schedulers to belong to the same optimizer")
        self.optimizer = self._schedulers[0].optimizer
        self._last_lr = self._rates()

    def _rewind(self) -> None:
        for each in self._schedulers:
            each._rewind()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [s.state_dict() for s in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["_schedulers"]
        if len(saved) != len(self._schedulers):
            raise ValueError(
                f"the state is of {len(saved)} schedulers, not {len(self._schedulers)}"
            )
        for each, state in zip(self._schedulers, saved):
            each.load_state_dict(state)
        super().load_state_dict({**state_dict, "_schedulers": self._schedulers})


class SequentialLR(_Combination):
    """One scheduler after another. At each milestone the next starts from its own step 0."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        super().__init__(schedulers, optimizer)
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(
                f"SequentialLR needs one milestone fewer than its {len(schedulers)} schedulers, "
                f"but got {len(milestones)}"
            )
        self._milestones, self.last_epoch = list(milestones), last_epoch + 1
        for group in optimizer.param_groups:
            set_rate(group, group["initial_lr"])
        self._rewind()
        self._start()

    def _in_charge(self, epoch: int) -> LRScheduler:
        return self._schedulers[bisect.bisect(self._milestones, epoch)]

    def _start(self) -> None:
        self._in_charge(0)._start()
        self._last_lr = self._rates()

    def _go_to(self, epoch: int) -> None:
        self.last_epoch = epoch
        since = max((each for each in self._milestones if each <= epoch), default=0)
        self._in_charge(epoch)._go_to(epoch - since)
        self._last_lr = self._rates()

    def step(self) -> None:  # type: ignore[override]
        self.last_epoch += 1
        if self.last_epoch in self._milestones:
            self._go_to(self.last_epoch)
        else:
            self._in_charge(self.last_epoch).step()
            self._last_lr = self._rates()


class ChainedScheduler(_Combination):
    """Several schedulers that all step each time."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        super().__init__(schedulers, optimizer)

    def _start(self) -> None:
        for each in self._schedulers:
            each._start()
        self._last_lr = self._rates()

    def _go_to(self, epoch: int) -> None:
        """Only a `SequentialLR` calls this, with 0, when the chain's turn comes."""
        for group in self.optimizer.param_groups:
            set_rate(group, group["initial_lr"])
        self._start()

    def step(self) -> None:  # type: ignore[override]
        for each in self._schedulers:
            each.step()
        self._last_lr = self._rates()
