"""Derivatives of functions of tensors, in the older spelling. It is written on `nbgrad.func`.

``inputs`` is a tensor or a tuple of them, and results have the matching structure. With
``create_graph`` the results can be differentiated; with ``strict``, an output that is independent
of an input raises, where it would get zeros. Jacobians are batched, except that without
``vectorize`` a backward pass with hooks or custom Functions runs once per row.
"""

from collections.abc import Callable
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.autograd import reverse
from nbgrad.func import derivatives, jacobians, trees
from nbgrad.graph.modes import differentiating, mode
from nbgrad.ops.creation import ones_like

type Function = Callable[..., Any]


def _flat(value: Any, what: str) -> tuple[Tensor, ...]:
    items = value if isinstance(value, tuple) else (value,)
    for index, item in enumerate(items):
        if not isinstance(item, Tensor):
            raise TypeError(
                f"The {what} must be a Tensor or a tuple of Tensors, but element {index} "
                f"is {type(item).__name__}"
            )
    return items


def _unary(func: Function) -> Function:
    """The function as one of all its inputs together."""

    def call(inputs: Any) -> Any:
        outputs = func(*_flat(inputs, "inputs"))
        _flat(outputs, "outputs")
        return outputs

    return call


def _check_dependence(func: Function, inputs: Any, every_pair: bool) -> None:
    tape = differentiating(
        False, mode.forward_enabled, derivatives.Tape, func, (inputs,), False, "strict mode"
    )
    for group in [[each] for each in tape.outputs] if every_pair else [tape.outputs]:
        if not all(each.requires_grad for each in group):
            raise RuntimeError(
                "An output is independent of the inputs. This is not allowed in strict mode."
            )
        found = reverse.grad(
            group, tape.inputs, [ones_like(each) for each in group], True, allow_unused=True
        )
        for index, gradient in enumerate(found):
            if gradient is None:
                raise RuntimeError(
                    f"An output is independent of input {index}. This is not allowed in "
                    "strict mode."
                )


def _vector(v: Any, like: Any) -> Any:
    """The given vector in the structure of ``like``. A single number may be left out."""
    wanted = _flat(like, "inputs")
    if v is None:
        if len(wanted) != 1 or wanted[0].numel() != 1:
            raise RuntimeError(
                "The vector v can only be None for a single Tensor with a single element."
            )
        return trees.mapped(ones_like, like)
    shapes, given = ([list(each.shape) for each in group] for group in (wanted, _flat(v, "v")))
    if shapes != given:
        raise RuntimeError(f"v has invalid size: should be {shapes} but got {given}.")
    return trees.refilled(like, _flat(v, "v"))


def _run(
    compute: Function,
    func: Function,
    inputs: Any,
    create_graph: bool,
    strict: bool,
    every_pair: bool = False,
) -> Any:
    _flat(inputs, "inputs")
    if strict:
        _check_dependence(func, inputs, every_pair)

    def run(inputs: Any) -> Any:
        if create_graph:  # the results then have a graph even if the inputs had none
            inputs = trees.mapped(lambda x: x[...].requires_grad_(), inputs)
        return trees.mapped(Tensor.contiguous, compute(func, inputs))

    return differentiating(bool(create_graph), mode.forward_enabled, run, inputs)


def vjp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> Any:
    """The function's outputs, and ``v`` times its Jacobian."""

    def compute(function: Function, point: Any) -> Any:
        outputs, pull = derivatives.vjp(function, point)
        return outputs, pull(_vector(v, outputs))[0]

    return _run(compute, _unary(func), inputs, create_graph, strict)


def jvp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> Any:
    """The function's outputs, and its Jacobian times ``v``."""

    def compute(function: Function, point: Any) -> Any:
        outputs, pull = derivatives.vjp(function, point)
        # The pull is linear, so its own transpose is the Jacobian. This needs no forward rules.
        _, push = derivatives.vjp(lambda u: pull(u)[0], trees.mapped(ones_like, outputs))
        return outputs, push(_vector(v, point))[0]

    return _run(compute, _unary(func), inputs, create_graph, strict)


def jacobian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """The Jacobian: ``result[i][j]`` is that of output ``i`` for input ``j``."""
    if strategy not in ("reverse-mode", "forward-mode"):
        raise ValueError(f"strategy must be 'reverse-mode' or 'forward-mode', but got {strategy!r}")

    def compute(function: Function, point: Any) -> Any:
        if strategy == "forward-mode":
            return jacobians.jacfwd(function)(point)
        tape = derivatives.Tape(function, (point,), False, "jacobian")
        must_loop = not vectorize and tape.runs_users_code()
        return jacobians.reverse_jacobian(tape, 1 if must_loop else None)

    return _run(compute, _unary(func), inputs, create_graph, strict, every_pair=True)


def _gradient(func: Function) -> Function:
    """A function from the inputs to the gradient, with the scalar value as its aux."""

    def scalar(inputs: Any) -> tuple[Tensor, Tensor]:
        output = _unary(func)(inputs)
        if not isinstance(output, Tensor) or output.numel() != 1:
            raise RuntimeError("The function should return a single Tensor with a single element")
        return output.reshape(()), output

    return derivatives.grad(scalar, has_aux=True)


def hessian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The Hessian of a scalar function: ``result[i][j]`` is that for inputs ``i`` and ``j``."""

    def gradient(*point: Tensor) -> Any:
        return _gradient(func)(trees.refilled(inputs, point))[0]

    return jacobian(gradient, inputs, create_graph, strict, vectorize, outer_jacobian_strategy)


def vhp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> Any:
    """A scalar function's value, and ``v`` times its Hessian."""

    def compute(gradient: Function, point: Any) -> Any:
        _, pull, value = derivatives.vjp(_gradient(func), point, has_aux=True)
        return value, pull(_vector(v, point))[0]

    return _run(compute, lambda point: _gradient(func)(point)[0], inputs, create_graph, strict)


def hvp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> Any:
    """A scalar function's value, and its Hessian times ``v``: `vhp`, as Hessians are symmetric."""
    return vhp(func, inputs, v, create_graph, strict)
