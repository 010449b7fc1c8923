"""Saving a module's state to a dict, and checking and loading one."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from nbgrad._tensor import Tensor
from nbgrad.autograd import no_grad
from nbgrad.graph.mutation import check_writable
from nbgrad.nn.hooks import ModuleHooks
from nbgrad.nn.parameter import Parameter

if TYPE_CHECKING:
    from nbgrad.nn.module import Module

_EXTRA = "_extra_state"
_NO_HOOKS = ModuleHooks()


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return "_IncompatibleKeys(missing_keys={}, unexpected_keys={})".format(*self)


def _own_tensors(module: Module) -> dict[str, Tensor]:
    return {
        name: tensor
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


def overrides(module: Module, method: str) -> bool:
    return sum(method in vars(cls) for cls in type(module).__mro__) > 1


def save_own(module: Module, destination: Any, prefix: str, keep_vars: bool) -> None:
    for name, tensor in _own_tensors(module).items():
        destination[prefix + name] = tensor if keep_vars else tensor.detach()
    if overrides(module, "get_extra_state"):
        destination[prefix + _EXTRA] = module.get_extra_state()


def save(module: Module, destination: Any, prefix: str, keep_vars: bool) -> None:
    hooks = module._hooks or _NO_HOOKS
    for hook in hooks.before_saving.current():
        hook(module, prefix, keep_vars)
    module._save_to_state_dict(destination, prefix, keep_vars)
    for name, child in module._modules.items():
        if child is not None:
            child.state_dict(
                destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars
            )
    for hook in hooks.after_saving.current():
        if hook(module, destination, prefix, {}) is not None:
            raise RuntimeError("state_dict post-hook must return None: change the dict in place")


def _writer(
    owner: Module, name: str, old: Tensor, key: str, given: Any, assign: bool
) -> Callable[[], object]:
    """A function that loads one tensor, and can no longer fail."""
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
            return functools.partial(old.copy_, given.to(old))
        is_ready = isinstance(given, Parameter) and given.requires_grad == old.requires_grad
        if isinstance(old, Parameter) and not is_ready:
            given = Parameter(given, old.requires_grad)
        return functools.partial(setattr, owner, name, given)
    except RuntimeError as error:
        raise RuntimeError(f'cannot load "{key}": {error}') from None


def load_own(
    module: Module,
    state_dict: dict[str, Any],
    prefix: str,
    local_metadata: dict[str, Any],
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    error_msgs: list[str],
) -> None:
    """The arguments have PyTorch's names, as subclasses pass them on."""
    for hook in (module._hooks or _NO_HOOKS).before_loading.current():
        hook(
            module, state_dict, prefix, local_metadata, strict,
            missing_keys, unexpected_keys, error_msgs,
        )  # fmt: skip
    tensors, assign = _own_tensors(module), local_metadata.get("assign_to_params_buffers", False)
    names = dict.fromkeys([*tensors, *[_EXTRA] * overrides(module, "set_extra_state")])
    writers: list[Callable[[], object]] = []
    for name, key in ((name, prefix + name) for name in names):
        if key not in state_dict:
            missing_keys += [key] if strict else []
        elif name not in tensors:
            writers.append(functools.partial(module.set_extra_state, state_dict[key]))
        else:
            try:
                writers.append(_writer(module, name, tensors[name], key, state_dict[key], assign))
            except RuntimeError as error:
                error_msgs.append(str(error))
    for key in (key for key in state_dict if strict and key.startswith(prefix)):
        head, dot, _ = key[len(prefix) :].partition(".")
        if module._modules.get(head) is None if dot else head not in names:
            unexpected_keys.append(key)
    if "postponed" in local_metadata:
        local_metadata["postponed"] += writers
    else:
        _write(writers)


def _write(writers: list[Callable[[], object]]) -> None:
    with no_grad():
        for writer in writers:
            writer()


def _load_tree(
    module: Module,
    given: dict[str, Any],
    prefix: str,
    options: dict[str, Any],
    keys: IncompatibleKeys,
    problems: list[str],
) -> None:
    module._load_from_state_dict(given, prefix, dict(options), True, *keys, problems)
    by_child: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in given.items():
        by_child[key[len(prefix) :].partition(".")[0]][key] = value
    for name, child in module._modules.items():
        if child is not None:
            _load_tree(child, by_child[name], f"{prefix}{name}.", options, keys, problems)
    for hook in (module._hooks or _NO_HOOKS).after_loading.current():
        hook(module, keys)


def _reads_while_loading(module: Module) -> bool:
    """Whether it has code of its own that may expect the values to be in place."""
    hooks = module._hooks or _NO_HOOKS
    return bool(hooks.after_loading.functions) or overrides(module, "_load_from_state_dict")


def load(root: Module, given: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    if not isinstance(given, Mapping):
        raise TypeError(f"Expected state_dict to be dict-like, got {type(given).__name__}")
    keys = IncompatibleKeys([], [key for key in given if not isinstance(key, str)])
    named = {key: value for key, value in given.items() if isinstance(key, str)}
    options: dict[str, Any] = {"assign_to_params_buffers": assign}
    if not any(map(_reads_while_loading, root.modules())):
        options["postponed"] = []
    problems: list[str] = []
    with no_grad():
        _load_tree(root, named, "", options, keys, problems)
    problems[:0] = [
        f"{kind} key(s) in state_dict: " + ", ".join(f'"{key}"' for key in listed) + "."
        for kind, listed in zip(("Missing", "Unexpected"), keys)
        if strict and listed
    ]
    if problems:
        heading = f"Error(s) in loading state_dict for {type(root).__name__}:"
        raise RuntimeError("\n\t".join([heading, *problems]))
    _write(options.get("postponed", []))
    return keys
