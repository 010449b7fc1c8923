"""Assert that results are close, and say where they are not."""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.core import dtypes
from nbgrad.core.formats import strided
from nbgrad.ops.host import NDArray, from_data, host_values

# (rtol, atol). Integers and booleans must be equal.
_TOLERANCES = {
    dtypes.float16: (1e-3, 1e-5),
    dtypes.bfloat16: (1.6e-2, 1e-5),
    dtypes.float32: (1.3e-6, 1e-5),
    dtypes.float64: (1e-7, 1e-7),
    dtypes.complex64: (1.3e-6, 1e-5),
    dtypes.complex128: (1e-7, 1e-7),
}
_NUMBERS = (numbers.Number, np.bool_)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _as_tensors(actual: Any, expected: Any, allow_subclasses: bool) -> list[Tensor]:
    pair, kinds = (actual, expected), (type(actual), type(expected))
    if all(isinstance(each, _NUMBERS) for each in pair):
        return [from_data(np.asarray(each), None) for each in pair]
    related = isinstance(actual, kinds[1]) or isinstance(expected, kinds[0])
    if related and (allow_subclasses or kinds[0] is kinds[1]):
        if isinstance(actual, Tensor):
            return [each.detach() for each in pair]
        if isinstance(actual, np.ndarray):
            return [from_data(each, None) for each in pair]
    raise TypeError(
        f"No comparison pair was able to handle inputs of type {kinds[0]} and {kinds[1]}"
    )


def _leaves(actual: Any, expected: Any, path: str) -> Iterator[tuple[Any, Any, str]]:
    if _is_sequence(actual) and _is_sequence(expected):
        if len(actual) != len(expected):
            raise AssertionError(
                f"The length of the sequences{path and ' at '}{path} mismatch: "
                f"{len(actual)} != {len(expected)}"
            )
        keys: Any = range(len(actual))
    elif isinstance(actual, Mapping) and isinstance(expected, Mapping):
        if actual.keys() != expected.keys():
            raise AssertionError(
                f"The keys of the mappings{path and ' at '}{path} do not match: "
                f"{list(actual)} != {list(expected)}"
            )
        keys = actual.keys()
    else:
        keys = ()
        if actual is not None or expected is not None:
            yield actual, expected, path
    for key in keys:
        yield from _leaves(actual[key], expected[key], f"{path}[{key!r}]")


def _attribute_mismatch(actual: Tensor, expected: Tensor, names: list[str]) -> str | None:
    for name in names:
        if name == "stride()" and not actual.layout is expected.layout is strided:
            continue
        ours, theirs = (
            each.stride() if name == "stride()" else getattr(each, name)
            for each in (actual, expected)
        )
        if ours != theirs:
            return f"The values for attribute '{name}' do not match: {ours} != {theirs}."
    return None


def _value_mismatch(
    actual: NDArray, expected: NDArray, rtol: float, atol: float, equal_nan: bool
) -> str | None:
    exact = not (rtol or atol)
    wrong = (actual != expected) & ~(equal_nan & (actual != actual) & (expected != expected))
    wide = np.result_type(actual, expected, np.float64)
    with np.errstate(all="ignore"):
        absolute = np.abs(actual.astype(wide) - expected.astype(wide))
        scale = np.abs(expected.astype(wide))
        if not exact:
            wrong &= ~(np.isfinite(absolute) & (absolute <= atol + rtol * scale))
        relative = absolute / scale
    if not wrong.any():
        return None
    subject = "Tensor-likes" if actual.ndim else "Scalars"
    lines = [
        f"{subject} are not {'equal' if exact else 'close'}!\n",
        f"Mismatched elements: {wrong.sum()} / {wrong.size} ({wrong.mean():.1%})",
    ]
    for kind, errors, limit in (("absolute", absolute, atol), ("relative", relative, rtol)):
        at = tuple(map(int, np.unravel_index(np.where(wrong, errors, -1).argmax(), wrong.shape)))
        lines.append(
            f"Greatest {kind} difference: {errors[at]} at index {at} (up to {limit} allowed), "
            f"where {actual[at]} should be {expected[at]}"
        )
    return "\n".join(lines)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise AssertionError unless ``|actual - expected| <= atol + rtol * |expected|`` throughout.

    They are tensors, NumPy arrays or numbers, or sequences and mappings of those. The default
    tolerances are PyTorch's for the less precise dtype. Sparse tensors are compared by the values
    that they stand for. ``msg`` replaces the message, or is a function that rewrites it.

    >>> nbgrad.testing.assert_close(nbgrad.tensor([0.1]) * 3, nbgrad.tensor([0.3]))
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    if (rtol is None) != (atol is None):
        raise ValueError(
            f"Both 'rtol' and 'atol' must be either specified or omitted, but got {rtol=}, {atol=}"
        )
    checked = {"shape": True, "layout": check_layout, "stride()": check_stride}
    checked |= {"device": check_device, "dtype": check_dtype}
    for left, right, path in _leaves(actual, expected, ""):
        ours, theirs = pair = _as_tensors(left, right, allow_subclasses)
        problem = _attribute_mismatch(ours, theirs, [name for name in checked if checked[name]])
        if problem is None and not (ours.is_meta or theirs.is_meta):
            usual = max(_TOLERANCES.get(each.dtype, (0.0, 0.0)) for each in pair)
            limits = usual if rtol is None or atol is None else (rtol, atol)
            found, wanted = (
                host_values(each if each.layout is strided else each.to_dense()) for each in pair
            )
            problem = _value_mismatch(found, wanted, *limits, bool(equal_nan))
        if problem is not None:
            problem += f"\n\nThe failure occurred for item {path}" if path else ""
            raise AssertionError(msg(problem) if callable(msg) else msg or problem)
