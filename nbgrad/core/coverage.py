"""Errors that send whoever asks for a PyTorch name that nbgrad lacks to the manual."""

import functools
import sys
from types import ModuleType
from typing import Any, NoReturn

from nbgrad.core.absent import TENSOR_ATTRIBUTES

_NAMESPACES = """
    accelerator backends.cudnn backends.mps nn.utils.rnn
    autograd autograd.forward_ad autograd.functional cuda distributed fft func linalg nn
    nn.functional nn.init nn.parallel nn.utils optim optim.lr_scheduler sparse special testing utils
    utils.checkpoint utils.data utils.dlpack"""
_TABLE = "The manual's coverage table, docs/coverage.md, lists what nbgrad has"


def namespaces() -> list[ModuleType]:
    """The public modules."""
    names = ["nbgrad", *(f"nbgrad.{name}" for name in sorted(_NAMESPACES.split()))]
    return [sys.modules[name] for name in names if name in sys.modules]


def _not_in_module(module: str, name: str) -> NoReturn:
    hint = "" if name.startswith("__") else f". {_TABLE} of PyTorch's API."
    raise AttributeError(f"module {module!r} has no attribute {name!r}{hint}")


class _Absent:
    """Raises when it is read, unless an instance or a subclass has that attribute itself.

    One `__getattr__` would be simpler, but CPython then stops specialising reads of properties.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> NoReturn:
        raise AttributeError(
            f"{owner.__name__!r} object has no attribute {self.name!r}, which PyTorch has. "
            f"{_TABLE}."
        )


def _present_attributes(tensor: Any) -> list[str]:
    cls, own = type(tensor), vars(tensor)
    return [name for name in object.__dir__(tensor) if name in own or hasattr(cls, name)]


def explain_absences(tensor_class: type) -> None:
    """Call this once, when every public name is in place."""
    for module in namespaces():
        if "__getattr__" not in vars(module):
            vars(module)["__getattr__"] = functools.partial(_not_in_module, module.__name__)
    base: Any = tensor_class.__base__  # whose attributes `compile` does not guard
    for name in TENSOR_ATTRIBUTES.split():
        if not hasattr(tensor_class, name):
            setattr(base, name, _Absent(name))
    base.__dir__ = _present_attributes
