"""Checking a state dict against a module, and loading it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from nbgrad._tensor import Tensor
from nbgrad.autograd import no_grad
from nbgrad.graph.mutation import check_writable
from nbgrad.nn.parameter import Parameter

if TYPE_CHECKING:
    from nbgrad.nn.module import Module


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return "_IncompatibleKeys(missing_keys={}, unexpected_keys={})".format(*self)


class Entry(NamedTuple):
    owner: Module
    name: str
    tensor: Tensor


def entries(root: Module) -> Iterator[tuple[str, Entry]]:
    """What a state dict holds, by key. A tied tensor comes under each of its names."""
    for path, owner in root.named_modules(remove_duplicate=False):
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None and name not in owner._non_persistent_buffers_set:
                yield f"{path}.{name}" if path else name, Entry(owner, name, tensor)


def _staged(key: str, old: Tensor, given: Any, assign: bool) -> Tensor:
    """``given`` in a form that can no longer fail to load."""
    if not isinstance(given, Tensor):
        raise RuntimeError(f'expected a Tensor for "{key}", but got {type(given).__name__}.')
    if given.shape != old.shape:
        raise RuntimeError(
            f"size mismatch for {key}: the checkpoint has shape {list(given.shape)}, "
            f"and the model has {list(old.shape)}."
        )
    try:
        if not assign:
            check_writable(old._spec)
            return given.to(old)
        if not isinstance(old, Parameter):
            return given
        if isinstance(given, Parameter) and given.requires_grad == old.requires_grad:
            return given
        return Parameter(given, old.requires_grad)
    except RuntimeError as error:
        raise RuntimeError(f'cannot load "{key}": {error}') from None


def load(root: Module, given: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    if not isinstance(given, Mapping):
        raise TypeError(f"Expected state_dict to be dict-like, got {type(given).__name__}")
    own = dict(entries(root))
    keys = IncompatibleKeys(
        [key for key in own if key not in given], [key for key in given if key not in own]
    )
    problems = [
        f"{kind} key(s) in state_dict: " + ", ".join(f'"{key}"' for key in listed) + "."
        for kind, listed in zip(("Missing", "Unexpected"), keys)
        if strict and listed
    ]
    with no_grad():
        staged = {}
        for key in (key for key in own if key in given):
            try:
                staged[key] = _staged(key, own[key].tensor, given[key], assign)
            except RuntimeError as error:
                problems.append(str(error))
        if problems:
            heading = f"Error(s) in loading state_dict for {type(root).__name__}:"
            raise RuntimeError("\n\t".join([heading, *problems]))
        for key, value in staged.items():
            if assign:
                setattr(own[key].owner, own[key].name, value)
            else:
                own[key].tensor.copy_(value)
    return keys
