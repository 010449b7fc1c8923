"""Check derivatives against finite differences."""

from collections.abc import Callable
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.autograd.gradcheck import contracts, jacobians
from nbgrad.autograd.gradcheck.coordinates import Space
from nbgrad.autograd.gradcheck.problem import (
    GradcheckError,
    Problem,
    Settings,
    as_tuple,
    is_tracked,
    private_generator,
)
from nbgrad.autograd.reverse import grad
from nbgrad.core.formats import strided
from nbgrad.ops.joining import stack

__all__ = ["GradcheckError", "gradcheck", "gradgradcheck"]


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)  # PyTorch's type for options that conflict


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Whether the derivatives of ``func(*inputs)`` agree with central differences of step ``eps``.

    They are taken by each input that requires grad, which should be in double precision. A failure
    raises `GradcheckError`, naming the input, the output and the element, or gives False without
    ``raise_exception``. Values, ``.grad`` and the global random state are left as they were.

    - ``fast_mode`` compares random projections of the Jacobian instead of all its entries.
    - ``check_backward_ad`` and ``check_forward_ad`` choose the modes to check.
    - ``check_undefined_grad``: an absent gradient or tangent must act as zeros.
    - ``check_grad_dtypes``: a gradient or tangent must have its tensor's dtype.
    - ``check_batched_grad``, ``check_batched_forward_grad``: ``vmap`` must agree with a loop.
    - ``nondet_tol`` is how far two identical backward passes may differ.
    - ``masked`` leaves out the unspecified elements of sparse inputs.

    >>> x = nbgrad.tensor([1.0, 2.0], dtype=nbgrad.float64, requires_grad=True)
    >>> nbgrad.autograd.gradcheck(nbgrad.sin, x, check_forward_ad=True)
    True
    """
    _require(
        check_forward_ad or check_backward_ad,
        "Expected at least one of check_forward_ad or check_backward_ad to be True",
    )
    _require(
        check_backward_ad or not check_batched_grad,
        "Setting check_batched_grad=True requires check_backward_ad to be True",
    )
    _require(
        check_forward_ad or not check_batched_forward_grad,
        "Setting check_batched_forward_grad=True requires check_forward_ad to be True",
    )
    if not eps > 0 or not all(tolerance >= 0 for tolerance in (atol, rtol, nondet_tol)):
        raise ValueError(
            "eps must be positive and no tolerance negative, but got "
            f"{eps=}, {atol=}, {rtol=} and {nondet_tol=}"
        )
    settings = Settings(eps, atol, rtol, nondet_tol, check_grad_dtypes, bool(masked))
    problem = Problem(func, inputs, settings)
    modes = [False] * bool(check_backward_ad) + [True] * bool(check_forward_ad)
    has_graph = check_backward_ad and problem.is_recorded
    try:
        (jacobians.check_projections if fast_mode else jacobians.check_entries)(problem, modes)
        for wanted, check in (
            (has_graph, contracts.check_zero_gradients),
            (has_graph and check_undefined_grad, contracts.check_absent_gradients),
            (has_graph and check_batched_grad, contracts.check_batched_gradients),
            (check_forward_ad and check_undefined_grad, contracts.check_absent_tangents),
            (check_batched_forward_grad, contracts.check_batched_tangents),
        ):
            if wanted:
                check(problem)
    except GradcheckError:
        if raise_exception:
            raise
        return False
    return True


def _made_up_gradients(outputs: list[Tensor], non_contiguous: bool) -> tuple[Tensor, ...]:
    generator = private_generator()
    seeds = [Space(output, at).random(generator) for at, output in enumerate(outputs)]
    if non_contiguous:
        seeds = [stack([seed, seed], -1)[..., 0].detach() for seed in seeds]
    return tuple(seed.requires_grad_() for seed in seeds)


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    gen_non_contig_grad_outputs: bool = False,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    fast_mode: bool = False,
    masked: bool = False,
) -> bool:
    """`gradcheck` of ``func``'s backward pass, as a function of the inputs and ``grad_outputs``.

    A failure numbers the ``grad_outputs`` after the inputs, and output *n* is the gradient of input
    *n*. By default they are random, and with ``gen_non_contig_grad_outputs`` not contiguous.
    ``check_rev_over_rev`` and ``check_fwd_over_rev`` choose the modes of the second derivative.
    """
    _require(
        check_fwd_over_rev or check_rev_over_rev,
        "Expected at least one of check_fwd_over_rev or check_rev_over_rev to be True",
    )
    _require(
        check_rev_over_rev or not check_batched_grad,
        "Setting check_batched_grad=True requires check_rev_over_rev to be True",
    )
    inputs = as_tuple(inputs)

    def tracked_outputs(arguments: tuple[Any, ...]) -> list[Tensor]:
        return [each for each in as_tuple(func(*arguments)) if is_tracked(each)]

    if grad_outputs is None:
        grad_outputs = _made_up_gradients(tracked_outputs(inputs), gen_non_contig_grad_outputs)
    elif gen_non_contig_grad_outputs:
        raise ValueError("gen_non_contig_grad_outputs=True cannot apply to given grad_outputs")
    count = len(inputs)
    tracked = [position for position, each in enumerate(inputs) if is_tracked(each)]

    def backward(*arguments: Any) -> list[Tensor | None]:
        targets = [arguments[at].requires_grad_() for at in tracked]  # forward mode detaches them
        outputs, seeds = tracked_outputs(arguments[:count]), arguments[count:]
        gradients: list[Tensor | None] = [None] * count
        if outputs:
            found = grad(outputs, targets, seeds, create_graph=True, allow_unused=True)
            for at, each in zip(tracked, found):
                is_sparse = each is not None and each.layout is not strided
                gradients[at] = each.to_dense(masked_grad=masked) if is_sparse else each
        return gradients

    return gradcheck(
        backward,
        inputs + as_tuple(grad_outputs),
        eps=eps,
        atol=atol,
        rtol=rtol,
        raise_exception=raise_exception,
        nondet_tol=nondet_tol,
        check_undefined_grad=check_undefined_grad,
        check_grad_dtypes=check_grad_dtypes,
        check_batched_grad=check_batched_grad,
        check_forward_ad=check_fwd_over_rev,
        check_backward_ad=check_rev_over_rev,
        fast_mode=fast_mode,
        masked=masked,
    )
