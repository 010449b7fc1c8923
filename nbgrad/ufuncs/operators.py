"""A routine over arrays as an operator. Its derivatives are closed under differentiation:

- the tangent of a routine is another routine, which a `Run` takes like any other;
- its gradient is a `Pull`, whose own derivatives are runs and pulls of that tangent routine.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from nbgrad.backends.base import Launch
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.spec import BATCHED, DUAL, NEG, ZERO, Key
from nbgrad.graph.base import alias, allocate, zero_tensor
from nbgrad.graph.batching import aligned
from nbgrad.graph.engine import Slots
from nbgrad.graph.joint import Joint
from nbgrad.graph.modes import mode
from nbgrad.graph.plans import Plans, flags_of, key_of
from nbgrad.graph.validation import sum_to_shape
from nbgrad.kernels.routines.cleaning import without_needless_clears
from nbgrad.kernels.routines.statements import Buffer, Routine
from nbgrad.ufuncs.derivatives.slopes import without_rules
from nbgrad.ufuncs.derivatives.tangents import array_tangent
from nbgrad.ufuncs.launches import Output, Setting, Site, as_tuple
from nbgrad.ufuncs.sweeps import Sweeps


def _stored(operands: Sequence[Any]) -> list[Any]:
    """Each with its values in memory, just as they are to be read."""
    return [
        x.detach().clone() if hasattr(x, "_spec") and x._spec.flags & (ZERO | NEG) else x
        for x in operands
    ]


def _is_watched(operands: Sequence[Any]) -> bool:
    """Whether a derivative of what is done with these may be wanted, or vmap is looking."""
    return mode.grad_enabled or bool(flags_of([*map(key_of, operands)]) & (DUAL | BATCHED))


def _batches(buffers: Sequence[Buffer], operands: list[Any], batched: list[bool]) -> list[Any]:
    """With the samples' dimension in front of all the others of the batch."""
    ranks = [
        getattr(x, "ndim", 0) - b - len(each.shape)
        for each, x, b in zip(buffers, operands, batched)
    ]
    return [
        aligned(x, max(ranks) + len(each.shape)) if is_batch else x
        for each, x, is_batch in zip(buffers, operands, batched)
    ]


@functools.lru_cache(maxsize=1024)
def _runnable(routine: Routine) -> Routine:
    return without_needless_clears(without_rules(routine))


class Run(Joint):
    def __init__(self, setting: Setting, routine: Routine, dtypes: Sequence[DType]) -> None:
        self.name = "".join(word.capitalize() for word in setting.name.split("_"))
        self.setting, self.routine, self.dtypes = setting, routine, dtypes
        self.floats = [i for i, each in enumerate(dtypes) if each.is_floating_point]
        self._plans = Plans(setting.name, self._plan)
        self.tangent = functools.cache(self._tangent)

    def _plan(self, keys: Sequence[Key], tracked: tuple[int, ...]) -> Launch:
        routine = _runnable(self.routine)
        site = Site.of(self.setting, routine, keys)
        if not (tracked and self.floats) or site.is_meta:
            launch = site.launch(routine, keys, [Output(each, site.batch) for each in self.dtypes])
            return lambda *operands: (as_tuple(launch(*operands)), ())
        sweeps = Sweeps(site, self.routine, self.dtypes, keys, tracked)

        def taping(*operands: Any) -> Any:
            results, kept = sweeps.forward(operands)
            return results, (sweeps, *kept)

        return taping

    def run(self, operands: Sequence[Any], tracked: tuple[int, ...]) -> Any:
        return self._plans.call(_stored(operands), tracked)

    def batch(self, size: int, operands: list[Any], batched: list[bool]) -> Any:
        return self(_batches(self.routine.inputs, operands, batched))

    def _tangent(self, slots: tuple[int, ...]) -> Run:
        """From the inputs and the tangents of some, to those of the floating outputs."""
        return Run(
            self.setting, array_tangent(self.routine, slots), [self.dtypes[i] for i in self.floats]
        )

    def push(self, operands: Sequence[Any], tangents: dict[int, Any]) -> Sequence[Any]:
        found = (
            self.tangent(tuple(tangents))([*operands, *tangents.values()]) if self.floats else ()
        )
        return [*map(dict(zip(self.floats, found)).get, range(len(self.dtypes)))]

    def pull(self, operands: Any, kept: Any, gradients: Slots, wanted: tuple[int, ...]) -> Any:
        seeds = [gradients.get(index) for index in self.floats]
        if not kept or _is_watched([*operands, *seeds]):
            return Pull(self, wanted)([*operands, *seeds])
        sweeps = kept[0]
        found = dict(
            zip(sweeps.tracked, sweeps.reverse(_stored(operands), kept[1:], _stored(seeds)))
        )
        return [found[slot] for slot in wanted]


class Pull(Joint):
    """From a run's inputs and a gradient or None for each floating output, to some gradients."""

    def __init__(self, run: Run, wanted: tuple[int, ...]) -> None:
        self.name, self.of, self.wanted = f"{run.name}Backward", run, wanted
        self.count = len(run.routine.inputs)

    def run(self, operands: Sequence[Any], tracked: tuple[int, ...]) -> Any:
        inputs, seeds = _stored(operands[: self.count]), _stored(operands[self.count :])
        results, kept = self.of.run(inputs, self.wanted)
        if not kept:
            return [
                allocate(inputs[i]._spec.form.fresh(device=results[0].device)) for i in self.wanted
            ], ()
        found = kept[0].reverse(inputs, kept[1:], seeds)
        return [alias(each, each._spec) if each._base is not None else each for each in found], ()

    def batch(self, size: int, operands: list[Any], batched: list[bool]) -> Any:
        shapes = [operands[slot].shape[batched[slot] :] for slot in self.wanted]
        for slot in self.wanted:  # each sample has a gradient of its own
            if not batched[slot]:
                operands[slot] = operands[slot].expand(size, *operands[slot].shape)
                batched[slot] = True
        outputs = [self.of.routine.outputs[index] for index in self.of.floats]
        present = [(b, x) for b, x in zip([*self.of.routine.inputs, *outputs], operands)]
        found = self(
            _batches(
                [b if x is not None else Buffer(b.dtype, ()) for b, x in present], operands, batched
            )
        )
        return [each.reshape(size, *shape) for each, shape in zip(found, shapes)]

    def _curvature(
        self, operands: Sequence[Any], directions: dict[int, Any], wanted: tuple[int, ...]
    ) -> Any:
        """The Hessian of the outputs, weighted by their gradients, times some directions."""
        inputs, seeds = operands[: self.count], operands[self.count :]
        return Pull(self.of.tangent(tuple(directions)), wanted)(
            [*inputs, *directions.values(), *seeds]
        )

    def push(self, operands: Sequence[Any], tangents: dict[int, Any]) -> Sequence[Any]:
        directions = {slot: each for slot, each in tangents.items() if slot < self.count}
        terms = [self._curvature(operands, directions, self.wanted)] if directions else []
        if len(directions) < len(tangents):
            terms.append(
                self(
                    [*operands[: self.count], *map(tangents.get, range(self.count, len(operands)))]
                )
            )
        return [functools.reduce(operator.add, each) for each in zip(*terms)]

    def pull(self, operands: Any, kept: Any, gradients: Slots, wanted: tuple[int, ...]) -> Any:
        directions = {self.wanted[index]: gradients[index] for index in sorted(gradients)}
        slots = tuple(slot for slot in wanted if slot < self.count)
        found: dict[int, Any] = {}
        if slots:
            found.update(zip(slots, self._curvature(operands, directions, slots)))
        if len(slots) < len(wanted):
            pushed = self.of.tangent(tuple(directions))(
                [*operands[: self.count], *directions.values()]
            )
            found.update(enumerate(pushed, self.count))
        return [found[slot] for slot in wanted]


class RuledRun(Run):
    """One whose gradients come from the user's own kernel.

    ``adjoint`` takes the inputs, the outputs and their gradients, and gives one for each input.
    """

    def __init__(
        self, setting: Setting, routine: Routine, dtypes: Sequence[DType], adjoint: Any
    ) -> None:
        super().__init__(setting, routine, dtypes)
        self.adjoint = adjoint

    def run(self, operands: Sequence[Any], tracked: tuple[int, ...]) -> Any:
        results, _ = super().run(operands, ())
        return results, [alias(each, each._spec) for each in results] if tracked else ()

    def pull(self, operands: Any, kept: Any, gradients: Slots, wanted: tuple[int, ...]) -> Any:
        results = self(operands) if not kept or _is_watched(operands) else kept
        seeds = [gradients.get(i, zero_tensor(each._spec.form)) for i, each in enumerate(results)]
        found = as_tuple(self.adjoint(*operands, *results, *seeds))
        return [sum_to_shape(found[slot], operands[slot].shape) for slot in wanted]

    def push(self, operands: Sequence[Any], tangents: dict[int, Any]) -> Sequence[Any]:
        """The adjoint is linear in the gradients that it takes, and this is its transpose."""
        results = self(operands)
        seeds = [zero_tensor(each._spec.form) for each in results]
        run, arguments = self.adjoint.prepared([*operands, *results, *seeds])
        first = len(arguments) - len(seeds)
        pull = Pull(run, tuple(first + index for index in self.floats))
        found = pull([*arguments, *map(tangents.get, run.floats)])
        return [*map(dict(zip(self.floats, found)).get, range(len(results)))]
