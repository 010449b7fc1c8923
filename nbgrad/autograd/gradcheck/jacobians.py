"""Compare a mode's Jacobian with finite differences: every entry, or random projections."""

import functools
from collections.abc import Callable

import numpy as np

from nbgrad.autograd.gradcheck.coordinates import Input, Space
from nbgrad.autograd.gradcheck.problem import GradcheckError, Problem, worst_mismatch
from nbgrad.ops.host import NDArray

type Jacobian = dict[
    tuple[Space, Space], NDArray
]  # by output and input; a row per output coordinate


def _blank(problem: Problem) -> Jacobian:
    return {(o, i): np.zeros((o.size, i.size)) for o in problem.outputs for i in problem.inputs}


def _by_columns(problem: Problem, along: Callable[[Input, NDArray], list[NDArray]]) -> Jacobian:
    jacobian = _blank(problem)
    for input in problem.inputs:
        for at in range(input.size):
            for output, column in zip(problem.outputs, along(input, input.axis(at))):
                jacobian[output, input][:, at] = column
    return jacobian


def _by_rows(problem: Problem) -> Jacobian:
    jacobian = _blank(problem)
    for output in problem.outputs:
        for at in range(output.size):
            for input, row in zip(problem.inputs, problem.pull(output, output.axis(at))):
                jacobian[output, input][at] = row
    return jacobian


def _mismatch(problem: Problem, forward: bool, output: Space, input: Space, detail: str) -> str:
    opening = "Jacobian computed with forward mode mismatch" if forward else "Jacobian mismatch"
    if not (forward or problem.is_recorded):
        opening = "Numerical gradient for function expected to be zero, as no output requires grad,"
    return (
        f"{opening} for output {output.position} with respect to input {input.position}: {detail} "
        f"(atol={problem.settings.atol}, rtol={problem.settings.rtol})"
    )


def _values(analytical: float, numerical: float) -> str:
    return (
        f"analytical {analytical:.9g}, numerical {numerical:.9g}, "
        f"difference {abs(float(analytical) - float(numerical)):.3g}"
    )


def _entry(output: Space, row: int, input: Space, column: int) -> str:
    return f"output {output.describe(row)} by input {input.describe(column)}"


def check_entries(problem: Problem, modes: list[bool]) -> None:
    """Slow mode. ``modes`` says of each comparison whether it is of forward mode."""
    numerical, settings = _by_columns(problem, problem.differences), problem.settings
    for forward in modes:
        analytical = _by_columns(problem, problem.push) if forward else _by_rows(problem)
        for (output, input), found in analytical.items():
            expected = numerical[output, input]
            at = worst_mismatch(found, expected, settings.atol, settings.rtol)
            if at is not None:
                row, column = divmod(at, input.size)
                values = _values(found.flat[at], expected.flat[at])
                detail = f"the worst entry is {_entry(output, row, input, column)}, with {values}"
                raise GradcheckError(
                    f"{_mismatch(problem, forward, output, input, detail)}\n"
                    f"numerical, a row per output element:\n{expected}\nanalytical:\n{found}"
                )


def _narrowed(probe: NDArray, error: Callable[[NDArray], float]) -> int:
    """A coordinate to blame for a probe's error, found by bisection."""

    def error_within(kept: NDArray) -> float:
        part = np.zeros_like(probe)
        part[kept] = probe[kept]
        return float(np.nan_to_num(error(part), nan=np.inf))

    suspects = np.flatnonzero(probe)
    while len(suspects) > 1:
        suspects = max(np.array_split(suspects, 2), key=error_within)
    return int(suspects[0])


def _dot(weights: NDArray, derivatives: NDArray) -> float:
    used = weights != 0  # a NaN elsewhere is not this projection's
    with np.errstate(all="ignore"):
        return float(weights[used] @ derivatives[used])


def _culprit(
    problem: Problem, forward: bool, output: Space, v: NDArray, input: Input, u: NDArray
) -> str:
    """Describe an entry behind a failed projection, without the cost of the whole Jacobian."""
    o, i = problem.outputs.index(output), problem.inputs.index(input)

    def both(v: NDArray, u: NDArray) -> tuple[float, float]:
        left, right = (v, problem.push(input, u)[o]) if forward else (u, problem.pull(output, v)[i])
        return _dot(left, right), _dot(v, problem.differences(input, u)[o])

    def error(v: NDArray, u: NDArray) -> float:
        analytical, numerical = both(v, u)
        return abs(analytical - numerical)

    column = _narrowed(u, functools.partial(error, v))
    row = _narrowed(v, lambda part: error(part, input.axis(column)))
    values = _values(*both(output.axis(row), input.axis(column)))
    return f"{_entry(output, row, input, column)}, with {values}"


def check_projections(problem: Problem, modes: list[bool]) -> None:
    """Fast mode: compare ``v @ J @ u`` for random ``u`` and ``v``, per input and output."""
    settings, generator = problem.settings, problem.generator
    weights = [(o, v) for o, out in enumerate(problem.outputs) for v in out.probes(generator)]
    probes = [(i, u) for i, input in enumerate(problem.inputs) for u in input.probes(generator)]
    numerical = [problem.differences(problem.inputs[i], u) for i, u in probes]
    for forward in modes:
        pushed = [problem.push(problem.inputs[i], u) for i, u in probes if forward]
        for o, v in weights:
            output = problem.outputs[o]
            pulled = [] if forward else problem.pull(output, v)
            for probe, (i, u) in enumerate(probes):
                found = _dot(v, pushed[probe][o]) if forward else _dot(u, pulled[i])
                expected = _dot(v, numerical[probe][o])
                # What an error of atol in every entry would add up to.
                atol = settings.atol * u.sum() * v.sum()
                if not np.isclose(found, expected, settings.rtol, atol):
                    input = problem.inputs[i]
                    detail = (
                        f"a random projection has {_values(found, expected)}, which leads to "
                        + _culprit(problem, forward, output, v, input, u)
                    )
                    raise GradcheckError(_mismatch(problem, forward, output, input, detail))
