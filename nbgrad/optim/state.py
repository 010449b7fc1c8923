"""Where an optimizer's state lives, when it is created and when it is loaded.

A *buffer* has an element for each of its parameter's, and follows the parameter's device and
dtype. A *scalar*, such as a step count, stays on the CPU where reading it is cheap, and keeps its
precision. Only in a group with ``capturable`` or ``fused`` set does it join the parameter.
"""

import copy
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core import dtypes
from nbgrad.core.devices import HOST
from nbgrad.core.promotion import promote_types
from nbgrad.graph.modes import mode
from nbgrad.ops.creation import full, full_like
from nbgrad.ops.views import view_as_real

type Group = dict[str, Any]
type Entries = dict[str, tuple[bool, float]]  # whether each is a scalar, and its first value

# The buffers of a 0-dim parameter are 0-dim too, so there only the name tells a scalar.
_SCALAR_NAMES = ("step", "mu_product", "eta", "mu")


def as_reals(tensor: Tensor) -> Tensor:
    """The tensor, with each complex element as two real ones."""
    return view_as_real(tensor) if tensor._spec.dtype.is_complex else tensor


def _scalars_join_parameter(group: Group) -> bool:
    return bool(group.get("capturable") or group.get("fused"))


def _new_scalar(value: float, param: Tensor, group: Group) -> Tensor:
    if _scalars_join_parameter(group):
        return full((), float(value), dtype=dtypes.float32, device=param.device)
    dtype = promote_types(dtypes.get_default_dtype(), dtypes.float32)
    return full((), float(value), dtype=dtype, device=HOST)


def scalar(initial: float) -> tuple[bool, float]:
    """An entry of a parameter's state, for `missing_state`."""
    return True, initial


def buffer(initial: float = 0.0) -> tuple[bool, float]:
    return False, initial


def missing_state(
    state: dict[str, Any], entries: Entries, param: Tensor, group: Group
) -> dict[str, Tensor]:
    """New entries for those that a parameter's state lacks."""
    if mode.recorder is not None:
        mode.recorder.settle(state)
    made = {}
    for name, (is_scalar, initial) in entries.items():
        if state.get(name) is None and is_scalar:
            made[name] = _new_scalar(initial, param, group)
        elif state.get(name) is None:
            value = complex(initial, initial) if param.is_complex() else float(initial)
            made[name] = full_like(param, value)
    return made


def _placed(value: Tensor, name: Any, param: Tensor, group: Group) -> Tensor:
    device, dtype = param.device, value.dtype
    if value.ndim or not (param.ndim or name in _SCALAR_NAMES):
        if dtype.kind == param.dtype.kind >= dtypes.FLOATING:
            dtype = param.dtype
    elif _scalars_join_parameter(group):
        dtype = dtypes.float32 if name == "step" else dtype
    elif value.device is HOST:
        device = HOST
    return value.detach().to(device, dtype, copy=True)


def _loaded(value: Any, name: Any, param: Tensor, group: Group) -> Any:
    if isinstance(value, Tensor):
        return _placed(value, name, param, group)
    if isinstance(value, dict):
        twin = copy.copy(value)  # keeps the type, and such settings as a default factory
        for key, item in value.items():
            twin[key] = _loaded(item, key, param, group)
        return twin
    if isinstance(value, (list, tuple)):
        items = [_loaded(item, name, param, group) for item in value]
        return getattr(value, "_make", type(value))(items)  # named tuples have _make
    return copy.deepcopy(value)


def loaded_state(saved: Any, param: Tensor, group: Group) -> Any:
    """A copy of one parameter's saved state, with each tensor where it belongs."""
    state = _loaded(saved, None, param, group)
    if isinstance(state, dict) and isinstance(state.get("step"), (int, float)):
        state["step"] = _new_scalar(state["step"], param, group)
    return state
