"""The base class of optimizers."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.nn.module import clear_gradients
from nbgrad.optim.state import Group, loaded_state

Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]
type Closure = Callable[[], Any]


def _in_order(params: Any) -> list[Any]:
    if isinstance(params, (set, frozenset)):
        raise TypeError(
            "optimizer parameters need to be in an ordered collection, as a saved state refers to "
            "them by position: use a list, not a set"
        )
    return list(params)


def _settings(group: Group) -> Group:
    return {name: value for name, value in group.items() if name != "params"}


class Optimizer:
    """Holds groups of parameters, each with its settings, and a state for each parameter.

    ``params`` lists tensors, or (name, tensor) pairs, or groups: dicts with such a list under
    "params", and with the settings in which they differ from ``defaults``.
    """

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError(
                "params argument given to the optimizer should be an iterable of Tensors or "
                "dicts, but got one Tensor: put it in a list"
            )
        self.defaults = defaults
        self.state: defaultdict[Any, Any] = defaultdict(dict)
        self.param_groups: list[Group] = []
        given = _in_order(params)
        if not given:
            raise ValueError("optimizer got an empty parameter list")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Optimize more parameters. The dict is kept, with the missing settings filled in."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group).__name__}")
        given = param_group["params"]
        given = [given] if isinstance(given, Tensor) else _in_order(given)
        names = [each[0] for each in given if isinstance(each, tuple)]
        params = [each[1] if isinstance(each, tuple) else each for each in given]
        self._check_new_params(params)
        is_named = bool(names or param_group.get("param_names"))
        if len(names) not in (0, len(params)) or any(
            ("param_names" in group) != is_named for group in self.param_groups
        ):
            raise ValueError("either all of an optimizer's parameters have names, or none has")
        param_group["params"] = params
        if names:
            param_group["param_names"] = names
        for name, default in self.defaults.items():
            param_group.setdefault(name, default)
        self.param_groups.append(param_group)

    def _check_new_params(self, params: list[Any]) -> None:
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(
                    f"optimizer can only optimize Tensors, but got {type(param).__name__}"
                )
            if not (param.is_leaf or param.retains_grad):
                raise ValueError(
                    f"can't optimize a non-leaf Tensor (of shape {list(param.shape)}): "
                    "use detach().requires_grad_()"
                )
        if not set(params).isdisjoint(self._all_params()):
            raise ValueError("some parameters appear in more than one parameter group")
        if len(set(params)) != len(params):
            warnings.warn(
                "optimizer contains a parameter group with duplicate parameters, which will be "
                "stepped more than once",
                stacklevel=4,
            )

    def _all_params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the parameters' gradients, or fill them with zeros."""
        clear_gradients(self._all_params(), set_to_none)

    def step(self, closure: Closure | None = None) -> Any:
        """Update the parameters. ``closure`` computes the gradients and returns the loss."""
        raise NotImplementedError(f"{type(self).__name__} does not define step()")

    def state_dict(self) -> dict[str, Any]:
        """The settings and the state, with parameters as numbers. It shares the state's tensors."""
        numbers: dict[Tensor, int] = {}
        for number, param in enumerate(self._all_params()):
            numbers.setdefault(param, number)
        return {
            "state": {
                numbers[key] if isinstance(key, Tensor) else key: copy.copy(state)
                for key, state in self.state.items()
            },
            "param_groups": [
                {**_settings(group), "params": [numbers[param] for param in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a copy of saved settings and state. An error changes nothing.

        Buffers follow their parameter's device and dtype. Scalars such as ``step`` are not cast,
        and stay on the CPU if they were saved there.
        """
        saved_groups = state_dict["param_groups"]
        saved_sizes, sizes = (
            [len(group["params"]) for group in groups]
            for groups in (saved_groups, self.param_groups)
        )
        if saved_sizes != sizes:
            problem = (
                "has a different number of parameter groups"
                if len(saved_sizes) != len(sizes)
                else "contains a parameter group that doesn't match the size of the optimizer's"
            )
            raise ValueError(
                f"loaded state dict {problem}: its groups have sizes {saved_sizes}, not {sizes}"
            )
        groups, owners = [], {}
        for own, saved in zip(self.param_groups, saved_groups):
            groups.append(own | copy.deepcopy(_settings(saved)))
            for number, param in zip(saved["params"], own["params"]):
                owners[number] = param, groups[-1]
        state: defaultdict[Any, Any] = defaultdict(dict)
        for key, value in state_dict["state"].items():
            if key in owners:
                state[owners[key][0]] = loaded_state(value, *owners[key])
            else:
                state[key] = copy.deepcopy(value)
        self.state, self.param_groups = state, groups

    def __repr__(self) -> str:
        groups = [
            f"\nParameter Group {number}\n"
            + "".join(f"    {name}: {group[name]}\n" for name in sorted(_settings(group)))
            for number, group in enumerate(self.param_groups)
        ]
        return f"{type(self).__name__} ({''.join(groups)})"
