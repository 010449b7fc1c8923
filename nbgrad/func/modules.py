"""Calling a module as a pure function of its parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nbgrad._tensor import Tensor
from nbgrad.ops.joining import stack

if TYPE_CHECKING:
    from nbgrad.nn import Module


def _merged(given: Any) -> dict[str, Any]:
    mappings = [given] if isinstance(given, Mapping) else given
    if not isinstance(mappings, Sequence) or not all(
        isinstance(each, Mapping) for each in mappings
    ):
        raise ValueError(
            f"expected a dict of tensors or a sequence of such, but got {type(given).__name__}"
        )
    merged: dict[str, Any] = {}
    for mapping in mappings:
        if repeated := sorted(merged.keys() & mapping.keys()):
            raise ValueError(f"{repeated} appeared in multiple dictionaries")
        merged.update(mapping)
    for name, value in merged.items():
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(
                f"the value for {name!r} must be a Tensor or None, not {type(value).__name__}"
            )
    return merged


def _with_ties(values: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """The values under every name of the tensors that they replace."""
    by_tensor: dict[int, str] = {}
    for name in values.keys() & current.keys():
        first = by_tensor.setdefault(id(current[name]), name)
        if values[first] is not values[name]:
            raise ValueError(
                "functional_call got multiple values for the tied tensors "
                f"{sorted([first, name])}. Pass tie_weights=False to untie them."
            )
    tied = {
        name: values[by_tensor[id(old)]] for name, old in current.items() if id(old) in by_tensor
    }
    return values | tied


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Any,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call a module with some parameters and buffers replaced, by name, for that call only.

    With ``strict``, the names must be exactly those of the module's parameters and buffers.
    """
    values = _merged(parameter_and_buffer_dicts)
    current: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    current.update(module.named_buffers(remove_duplicate=False))
    if tie_weights:
        values = _with_ties(values, current)
    if strict and values.keys() != current.keys():
        raise RuntimeError(
            f"functional_call: unexpected keys {sorted(values.keys() - current.keys())}, "
            f"missing keys {sorted(current.keys() - values.keys())}"
        )
    absent = object()
    owners: dict[str, Module] = {}
    replaced: list[tuple[dict[str, Any], str, Any]] = []
    try:
        for name, value in values.items():
            path, _, attribute = name.rpartition(".")
            owner = owners[name] = module.get_submodule(path)
            registries = [each for each in (owner._parameters, owner._buffers) if attribute in each]
            for table in (vars(owner), *registries):
                replaced.append((table, attribute, table.get(attribute, absent)))
                table[attribute] = value
        return module(
            *(() if args is None else args if isinstance(args, tuple) else (args,)),
            **(kwargs or {}),
        )
    finally:
        if isinstance(parameter_and_buffer_dicts, dict):  # hand back what `forward` reassigned
            for name in parameter_and_buffer_dicts.keys() & owners.keys():
                parameter_and_buffer_dicts[name] = vars(owners[name]).get(name.rpartition(".")[2])
        for table, attribute, old in reversed(replaced):
            if old is absent:
                del table[attribute]
            else:
                table[attribute] = old


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of like modules, stacked by name, to `vmap` over."""
    if len({(type(model), model.training) for model in models}) != 1:
        raise RuntimeError(
            "stack_module_state: Expected one or more models of one class and training mode"
        )

    def stacked(tables: list[dict[str, Any]]) -> dict[str, Tensor]:
        return {
            name: stack([table[name].detach() for table in tables]).requires_grad_(
                first.requires_grad
            )
            for name, first in tables[0].items()
        }

    parameters = stacked([dict(model.named_parameters()) for model in models])
    return parameters, stacked([dict(model.named_buffers()) for model in models])
