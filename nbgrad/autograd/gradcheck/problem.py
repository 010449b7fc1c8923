"""A function at a point, and the three ways to differentiate it there."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.autograd.forward_ad import dual_level, make_dual, unpack_dual
from nbgrad.autograd.gradcheck.coordinates import DenseInput, Input, Space, SparseInput
from nbgrad.autograd.reverse import grad
from nbgrad.core.dtypes import FLOATING, complex128, float64
from nbgrad.core.formats import strided
from nbgrad.ops.host import NDArray


class GradcheckError(RuntimeError):
    """A derivative failed one of the checks of `gradcheck` or `gradgradcheck`."""


class Settings(NamedTuple):
    eps: float
    atol: float
    rtol: float
    nondet_tol: float
    check_grad_dtypes: bool
    masked: bool


def as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, (tuple, list)) else (values,)


def is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def private_generator() -> np.random.Generator:
    """On the host and always in the same state, so that a check repeats and disturbs nothing."""
    return np.random.default_rng(0)


def _inputs_among(arguments: Sequence[Any], masked: bool) -> list[Input]:
    """The arguments to differentiate by. A tensor that is passed twice is one input."""
    inputs: list[Input] = []
    for position, argument in enumerate(arguments):
        if not is_tracked(argument) or any(each.tensor is argument for each in inputs):
            continue
        if argument.dtype not in (float64, complex128):
            warnings.warn(
                f"Input #{position} requires gradient and is {argument.dtype}: finite differences "
                "need double precision, so the check is likely to fail.",
                stacklevel=4,
            )
        is_dense = argument.layout is strided
        inputs.append(
            DenseInput(argument, position) if is_dense else SparseInput(argument, position, masked)
        )
    if not inputs:
        raise ValueError(
            "gradcheck expects at least one input tensor to require gradient, but none of the "
            f"{len(arguments)} does"
        )
    return inputs


def _outputs_among(results: Sequence[Any]) -> list[Space]:
    """The results that require grad. If none does, all that could: they must then be constant."""
    tensors = [(at, each) for at, each in enumerate(results) if isinstance(each, Tensor)]
    for position, tensor in tensors:
        if tensor.layout is not strided:
            raise ValueError(
                f"Sparse output is not supported by gradcheck, and output {position} is "
                f"{tensor.layout}: end the function with to_dense(masked_grad=...)"
            )
    tracked = [Space(each, at) for at, each in tensors if each.requires_grad]
    return tracked or [Space(each, at) for at, each in tensors if each.dtype.kind >= FLOATING]


class Problem:
    def __init__(self, function: Callable[..., Any], arguments: Any, settings: Settings) -> None:
        self.function, self.arguments, self.settings = function, as_tuple(arguments), settings
        self.inputs = _inputs_among(self.arguments, settings.masked)
        self.outputs = _outputs_among(as_tuple(function(*self.arguments)))
        self.is_recorded = any(output.tensor.requires_grad for output in self.outputs)
        self.generator = private_generator()

    def _call(self, replacements: dict[Input, Tensor]) -> list[Tensor]:
        by_identity = {id(input.tensor): new for input, new in replacements.items()}
        arguments = [by_identity.get(id(each), each) for each in self.arguments]
        results = as_tuple(self.function(*arguments))
        return [results[output.position] for output in self.outputs]

    def _vectors(self, tensors: Sequence[Tensor | None]) -> list[NDArray]:
        return [output.vector(tensor) for output, tensor in zip(self.outputs, tensors)]

    def differences(self, input: Input, direction: NDArray) -> list[NDArray]:
        """Each output's derivative along a direction, by central differences."""
        eps, sides = self.settings.eps, []
        for step in (eps, -eps):
            with input.moved(step * direction) as moved:
                sides.append(self._vectors(self._call({input: moved})))
        with np.errstate(all="ignore"):
            return [(ahead - behind) / (2 * eps) for ahead, behind in zip(*sides)]

    def tangents(self, given: dict[Input, Tensor]) -> list[Tensor | None]:
        """Each output's tangent. An input that is not in ``given`` has none."""
        with dual_level():
            duals = {input: input.tensor.detach() for input in self.inputs}
            duals |= {input: make_dual(duals[input], tangent) for input, tangent in given.items()}
            return [unpack_dual(result).tangent for result in self._call(duals)]

    def tangents_along(self, input: Input, tangent: Tensor) -> list[Tensor | None]:
        """The others get explicit zeros, since absent tangents have a check of their own."""
        return self.tangents(
            {each: tangent if each is input else each.zeros() for each in self.inputs}
        )

    def push(self, input: Input, direction: NDArray) -> list[NDArray]:
        """Each output's derivative along a direction, by forward mode."""
        tangents = self.tangents_along(input, input.tensor_at(direction))
        self._check_dtypes("tangent of output", self.outputs, tangents)
        return self._vectors(tangents)

    def gradients(self, output: Space, seed: Tensor) -> tuple[Tensor | None, ...]:
        if not self.is_recorded:
            return (None,) * len(self.inputs)
        targets = [input.tensor for input in self.inputs]
        return grad(output.tensor, targets, seed, retain_graph=True, allow_unused=True)

    def pull(self, output: Space, weights: NDArray) -> list[NDArray]:
        """The gradient of a weighted output for each input, which must come out the same twice."""
        runs = []
        for _ in range(2):
            gradients = self.gradients(output, output.tensor_at(weights))
            self._check_dtypes("gradient of input", self.inputs, gradients)
            runs.append([input.vector(each) for input, each in zip(self.inputs, gradients)])
        tolerance = self.settings.nondet_tol
        for input, first, second in zip(self.inputs, *runs):
            at = worst_mismatch(first, second, tolerance, 0.0, equal_nan=True)
            if at is not None:
                raise GradcheckError(
                    f"Backward is not reentrant: two passes from output {output.position} gave "
                    f"{first[at]} and {second[at]} for {input.describe(at)} of input "
                    f"{input.position}. If that is expected, raise nondet_tol from {tolerance}."
                )
        return runs[0]

    def _check_dtypes(self, what: str, spaces: Sequence[Space], found: Sequence[Any]) -> None:
        for space, tensor in zip(spaces, found) if self.settings.check_grad_dtypes else ():
            if tensor is not None and tensor.dtype is not space.tensor.dtype:
                raise GradcheckError(
                    f"Gradient has dtype mismatch: the {what} {space.position} is {tensor.dtype}, "
                    f"not {space.tensor.dtype}"
                )


def worst_mismatch(
    found: NDArray, expected: NDArray, atol: float, rtol: float, equal_nan: bool = False
) -> int | None:
    """The flat index of the largest difference among those out of tolerance, if there are any."""
    with np.errstate(all="ignore"):
        wrong = ~np.isclose(found, expected, rtol, atol, equal_nan)
        return int(np.where(wrong, abs(found - expected), -1).argmax()) if wrong.any() else None
