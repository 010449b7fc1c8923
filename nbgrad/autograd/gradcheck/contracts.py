"""What derivatives owe besides the right Jacobian: to cope with zeros, absences and batches."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.autograd.context import CallNode
from nbgrad.autograd.gradcheck.coordinates import Space
from nbgrad.autograd.gradcheck.problem import GradcheckError, Problem, worst_mismatch
from nbgrad.func import vmap
from nbgrad.graph.engine import BackwardPass, Slots
from nbgrad.graph.node import Node
from nbgrad.ops.joining import stack

type Derivatives = Sequence[Tensor | None]

_ATOL, _RTOL = 1e-8, 1e-5  # between two analytical results, which differ only by rounding


@contextlib.contextmanager
def _blaming(what: str, option: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise GradcheckError(f"{what}: {error}\nPass {option}=False to skip this.") from error


def _require_close(
    what: str, role: str, spaces: Sequence[Space], found: Derivatives, expected: Derivatives
) -> None:
    for space, *pair in zip(spaces, found, expected):
        ours, theirs = map(space.vector, pair)
        at = worst_mismatch(ours, theirs, _ATOL, _RTOL, equal_nan=True)
        if at is not None:
            raise GradcheckError(
                f"{what}: {space.describe(at)} of {role} {space.position} gets {ours[at]}, "
                f"not {theirs[at]}"
            )


def _require_zeros(what: str, problem: Problem, gradients: Derivatives) -> None:
    _require_close(what, "input", problem.inputs, gradients, [None] * len(gradients))


def check_zero_gradients(problem: Problem) -> None:
    for output in problem.outputs:
        what = f"backward not multiplied by grad_output, which is zero for output {output.position}"
        _require_zeros(what, problem, problem.gradients(output, output.zeros()))


def _function_calls(outputs: Sequence[Space]) -> list[Node]:
    nodes = list(dict.fromkeys(each.tensor._node for each in outputs if each.tensor._node))
    seen = set(nodes)
    for node in nodes:
        nodes += [parent for parent in dict.fromkeys(node.parents) if parent not in seen]
        seen.update(node.parents)
    return [node for node in nodes if isinstance(node, CallNode)]


def check_absent_gradients(problem: Problem) -> None:
    """Run backward with no gradient at all, then with zeros for all outputs but one."""
    outputs = problem.outputs
    targets: list[Any] = [input.tensor._node for input in problem.inputs]
    cases: list[tuple[str, list[Space]]] = [("any output", [])]
    for absent in outputs if len(outputs) > 1 else ():
        cases.append((f"output {absent.position}", [o for o in outputs if o is not absent]))
    for name, present in cases:
        run = BackwardPass(set(targets), False, retain=True, create_graph=False)
        # The engine would skip a Function that no gradient reaches, and so hide its fault.
        run.pending.update({call: Slots() for call in _function_calls(outputs)})
        what = f"Expected backward function to handle undefined output grads (none for {name})"
        with _blaming(what, "check_undefined_grad"):
            run.run([each.tensor for each in present], [each.zeros() for each in present])
        _require_zeros(what, problem, [run.found.get(node) for node in targets])


def check_absent_tangents(problem: Problem) -> None:
    tangents = {input: input.random(problem.generator) for input in problem.inputs}
    for input in problem.inputs:
        others = {each: tangent for each, tangent in tangents.items() if each is not input}
        explicit = problem.tangents(others | {input: input.zeros()})
        absent = problem.tangents(others)
        _require_close(
            f"Mismatch in tangent values when input {input.position} has no tangent, not zeros",
            "output",
            problem.outputs,
            [None if zero is None else none for none, zero in zip(absent, explicit)],
            [None if none is None else zero for none, zero in zip(absent, explicit)],
        )


def _check_batch(
    derive: Callable[[Tensor], Derivatives],
    seeds: list[Tensor],
    spaces: Sequence[Space],
    role: str,
    what: str,
    option: str,
) -> None:
    """``derive`` under vmap must give what it gives in a loop."""

    def derive_densely(seed: Tensor) -> tuple[Any, ...]:
        found = zip(spaces, derive(seed))
        return tuple(space.zeros() if each is None else each for space, each in found)

    with _blaming(f"{what}, vmap raised", option):
        batches = vmap(derive_densely)(stack(seeds))
    for sample, seed in enumerate(seeds):
        found = [batch[sample] for batch in batches]
        _require_close(f"{what}, vmap disagrees with a loop", role, spaces, found, derive(seed))


def check_batched_gradients(problem: Problem) -> None:
    for output in problem.outputs:
        seeds = [output.random(problem.generator) for _ in range(2)]
        what = f"While computing batched gradients of output {output.position}"
        derive = functools.partial(problem.gradients, output)
        _check_batch(derive, seeds, problem.inputs, "input", what, "check_batched_grad")


def check_batched_tangents(problem: Problem) -> None:
    for input in problem.inputs:
        seeds = [input.random(problem.generator) for _ in range(2)]
        what = f"While computing batched tangents of input {input.position}"
        derive = functools.partial(problem.tangents_along, input)
        _check_batch(derive, seeds, problem.outputs, "output", what, "check_batched_forward_grad")
