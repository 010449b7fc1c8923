"""Tensor functions, as the callbacks that SciPy's optimisers take."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.autograd.grad_mode import no_grad
from nbgrad.backends import resolve_device
from nbgrad.core import dtypes
from nbgrad.core.promotion import promote_types
from nbgrad.func import grad, jacfwd, jacrev, jvp, vjp, vmap
from nbgrad.graph.modes import mode
from nbgrad.graph.plans import is_array
from nbgrad.jit import compile
from nbgrad.ops import host
from nbgrad.ops.creation import as_tensor, eye, ones_like, tensor

__all__ = ["Objective"]

type Function = Callable[[Tensor], Tensor]


class Objective:
    """A function of a tensor and its derivatives, each compiled, from and to float64 arrays.

    The function takes a tensor of ``dtype`` on ``device``, then SciPy's ``args``, of which arrays
    become tensors. It returns a loss, or residuals of any shape. With ``forward_mode=False`` every
    derivative is by reverse mode, for a function with an `autograd.Function` that has no ``jvp``.
    ``fullgraph`` is `compile`'s.

    >>> from scipy.optimize import minimize
    >>> f = nbgrad.optimize.Objective(lambda x: ((x - 3) ** 2).sum())
    >>> minimize(f.fun, [0.0], jac=f.jac, hess=f.hess, method="trust-exact").x
    array([3.])
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        *,
        dtype: dtypes.dtype = dtypes.float64,
        device: Any = None,
        forward_mode: bool = True,
        fullgraph: bool = False,
    ) -> None:
        if not callable(function):
            raise TypeError(f"Objective() needs a function, not {type(function).__name__}")
        self._dtype, self._device = dtypes.as_dtype(dtype), resolve_device(device)
        if not self._dtype.is_floating_point:
            raise TypeError(f"Objective() needs a floating point dtype, not {self._dtype}")
        self._function, self._forward_mode = function, forward_mode
        rules = _value, _value_and_jacobian, _jacobian, _hessian, _hessian_product
        self._compiled = {rule: compile(_apply, fullgraph=fullgraph) for rule in rules}

    def fun(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The loss as a float, or the residuals as a vector."""
        return self._run(_value, [x], args, kwargs)[0]

    def jac(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The gradient of the loss, or the Jacobian with a row for each residual."""
        return self._run(_jacobian, [x], args, kwargs)[0]

    def fun_and_jac(self, x: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Both from one pass, for ``jac=True``."""
        return self._run(_value_and_jacobian, [x], args, kwargs)

    def hess(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The Hessian of the loss."""
        return self._run(_hessian, [x], args, kwargs)[0]

    def hessp(self, x: Any, p: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The Hessian of the loss times ``p``, without making the Hessian."""
        return self._run(_hessian_product, [x, p], args, kwargs)[0]

    def _run(self, rule: Any, points: list[Any], args: Any, kwargs: Any) -> tuple[Any, ...]:
        vectors = [
            tensor(self._real(each), dtype=self._dtype, device=self._device) for each in points
        ]
        args = tuple(map(self._argument, args))
        kwargs = {name: self._argument(value) for name, value in kwargs.items()}
        before, mode.in_objective = mode.in_objective, True
        try:
            with no_grad():
                results = self._compiled[rule](
                    rule, self._function, self._forward_mode, vectors, args, kwargs
                )
        finally:
            mode.in_objective = before
        # Copies, as SciPy writes to them.
        arrays = (np.array(host.host_values(each), np.float64, order="C") for each in results)
        return tuple(each if each.ndim else float(each) for each in arrays)

    @staticmethod
    def _real(point: Any) -> Any:
        if np.iscomplexobj(point):
            raise TypeError("an Objective takes real points. Its jac replaces complex steps.")
        return point

    def _argument(self, value: Any) -> Any:
        if not is_array(value) or hasattr(type(value), "columns"):  # a table is read by its labels
            return value
        if (array := host.plain_array(value)).dtype.kind not in "biufc":
            return value
        data = as_tensor(array, device=self._device)
        # Or `x[0] * data` would be rounded to the data's precision, which stalls an optimiser.
        return data.to(promote_types(data.dtype, self._dtype)) if array.dtype.kind in "fc" else data


def _apply(
    rule: Any, function: Any, forward_mode: bool, vectors: list[Tensor], args: Any, kwargs: Any
) -> tuple[Tensor, ...]:
    """The function is an argument, not a closure's variable, so that `compile` guards its state."""

    def flattened(x: Tensor) -> Tensor:
        value = function(x, *args, **kwargs)
        if not isinstance(value, Tensor) or not value.is_floating_point():
            found = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(
                f"an Objective's function must return a real floating point tensor, not {found}. "
                "Join several with stack() or cat()."
            )
        return value.reshape(() if value.numel() == 1 else -1)

    return rule(flattened, forward_mode, *vectors)


def _value(function: Function, forward_mode: bool, x: Tensor) -> tuple[Tensor, ...]:
    return (function(x),)


def _value_and_jacobian(function: Function, forward_mode: bool, x: Tensor) -> tuple[Tensor, ...]:
    value, pull = vjp(function, x)
    if not value.ndim:
        return value, *pull(ones_like(value))
    if forward_mode and len(value) > x.numel():
        return value, jacfwd(function)(x)
    return value, *vmap(pull)(eye(len(value), dtype=value.dtype, device=value.device))


def _jacobian(function: Function, forward_mode: bool, x: Tensor) -> tuple[Tensor, ...]:
    return _value_and_jacobian(function, forward_mode, x)[1:]


def _gradient_of(function: Function) -> Function:
    def loss(x: Tensor) -> Tensor:
        value = function(x)
        if value.ndim:
            raise ValueError(f"a Hessian needs one loss, but the function gave {len(value)} values")
        return value

    return grad(loss)


def _hessian(function: Function, forward_mode: bool, x: Tensor) -> tuple[Tensor, ...]:
    return ((jacfwd if forward_mode else jacrev)(_gradient_of(function))(x),)


def _hessian_product(
    function: Function, forward_mode: bool, x: Tensor, p: Tensor
) -> tuple[Tensor, ...]:
    if p.shape != x.shape:
        raise ValueError(f"p has shape {tuple(p.shape)}, but x has {tuple(x.shape)}")
    if forward_mode:
        return jvp(_gradient_of(function), (x,), (p,))[1:]
    return vjp(_gradient_of(function), x)[1](p)
