"""The two launches of reverse mode: forward with a tape, and back along it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from nbgrad.backends.base import Launch
from nbgrad.backends.pool import size_class
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.dtypes import int64
from nbgrad.core.spec import Key, Spec, spec_of
from nbgrad.graph.base import allocate
from nbgrad.graph.dispatch import untracked
from nbgrad.graph.modes import mode
from nbgrad.graph.plans import key_of
from nbgrad.graph.validation import sum_to_shape
from nbgrad.kernels.routines.cleaning import (
    pruned,
    with_cells_in_variables,
    without_needless_clears,
)
from nbgrad.kernels.routines.statements import Clear, Routine
from nbgrad.kernels.routines.terms import TRUE, evaluate
from nbgrad.ufuncs.derivatives.tapes import TapeFull, taping
from nbgrad.ufuncs.launches import Output, Site, Tape, as_tuple, batch_of

# An input of so few numbers gets a gradient for each element of a batch that shares it.
_SMALL_INPUT = 16


def largest(counts: Any) -> Any:
    """The most of each count over a batch. In a trace there is room to spare, for later calls."""
    if mode.recorder is None:
        return counts.amax(0).tolist()
    most = mode.recorder.peek(counts.amax(0))
    found = mode.recorder.directly(most.tolist) if mode.recorder else most.tolist()
    return [each + each // 2 for each in found]


def rounded_up(count: int) -> int:
    """So that counts which differ a little share a launch."""
    return size_class(max(count, 16))


@functools.lru_cache(maxsize=1024)
def _finished(reverse: Routine, shared: tuple[bool, ...]) -> Routine:
    """A gradient that is one element's own starts at zero."""
    own = [each for each, is_shared in zip(reverse.outputs, shared) if not is_shared]
    routine = reverse.but(body=[*(Clear(TRUE, each, ()) for each in own), *reverse.body])
    spared = [each for each in reverse.outputs if each not in own]
    return without_needless_clears(pruned(with_cells_in_variables(routine, spared)))


class Sweeps:
    """For inputs of known layouts, of which some are ``tracked``."""

    def __init__(
        self,
        site: Site,
        routine: Routine,
        dtypes: Sequence[DType],
        keys: Sequence[Key],
        tracked: tuple[int, ...],
    ) -> None:
        self.site, self.routine, self.keys, self.tracked = site, routine, untracked(keys), tracked
        self.taping = taping(routine, tracked, site.backend.has_lanes and site.lanes == 1)
        self.outputs = [Output(each, site.batch) for each in dtypes]
        self.word = self.taping.forward.outputs[-1].dtype
        self.most_words = site.setting.memory_limit // self.word.itemsize
        self._forward = functools.lru_cache(maxsize=32)(self._bind_forward)
        self._reverse = functools.lru_cache(maxsize=32)(self._bind_reverse)
        self._count: Launch | None = None
        if (counting := self.taping.counting) is None:
            assert self.taping.words is not None
            self.words = evaluate(self.taping.words, site.setting.sizes)
            self.tape = self._even_tape(self.words)
        else:
            narrow = site.narrowed_for(counting, [*keys, int, int])
            self._count = narrow.launch(counting, [*keys, int, int], [Output(int64, narrow.batch)])
            self.site = site if narrow.elements == 1 else site._replace(lanes=1)

    def _check_room(self, words: int) -> None:
        if not 0 <= words <= self.most_words:
            raise self.site.setting.over_limit("the tape for its gradient needs")

    def _even_tape(self, words: int) -> Tape:
        site = self.site
        self._check_room(words * site.elements)
        return Tape(words * (site.elements + -site.elements % site.lanes), words)

    def _bind_forward(self, tape: Tape, start: Key) -> Launch:
        return self.site.launch(self.taping.forward, [*self.keys, start, int], self.outputs, tape)

    def forward(self, operands: Sequence[Any]) -> tuple[Sequence[Any], tuple[Any, ...]]:
        """The results, and what `reverse` needs."""
        if self._count is None:
            tape, start, stop, room = self.tape, 0, self.words, self.words
        else:
            tape, start, stop = self._measured(operands)
            room = tape.length if tape.each is None else tape.each
        *results, words = self._forward(tape, key_of(start))(*operands, start, room)
        return results, (tape, stop, words)

    def _measured(self, operands: Sequence[Any]) -> tuple[Tape, Any, Any]:
        """Count the steps first. This gives the tape, and where each element's starts and stops."""
        assert self._count is not None
        try:
            counts = self._count(*operands, 0, self.most_words)
        except TapeFull:
            self._check_room(-1)
        if counts.numel() == 1:
            (words,) = largest(counts.view(1, 1))
            self._check_room(words * self.site.elements)
            most = self.most_words // max(self.site.elements, 1)
            return self._even_tape(min(rounded_up(words), most)), 0, counts.view(())
        counts = counts.expand(self.site.batch)
        stops = counts.reshape(-1).cumsum(0).view(self.site.batch)
        (words,) = largest(stops.view(-1, 1)) if counts.numel() else (0,)
        self._check_room(words)
        return Tape(rounded_up(words), None), stops - counts, stops

    def _bind_reverse(self, tape: Tape, *keys: Key) -> Launch:
        if untracked(keys[: len(self.keys)]) != self.keys:
            raise RuntimeError(
                f"{self.site.setting.name}(): an input's layout changed after the forward pass"
            )
        outputs = []
        for slot in self.tracked:
            buffer, key = self.routine.inputs[slot], self.keys[slot]
            batch, length = batch_of(buffer, key), math.prod(self.site.setting.shape_of(buffer))
            shared = length > _SMALL_INPUT and 0 < math.prod(batch) < self.site.elements
            outputs.append(Output(buffer.dtype, batch if shared else self.site.batch, shared))
        routine = _finished(self.taping.reverse, tuple(each.shared for each in outputs))
        return self.site.launch(routine, keys, outputs, tape)

    def reverse(
        self, operands: Sequence[Any], kept: Sequence[Any], gradients: Sequence[Any]
    ) -> list[Any]:
        """From a gradient or None for each floating output, to one for each tracked input."""
        tape, stop, words = kept
        seeds, absent = list(gradients), 0
        for index, each in enumerate(gradients):
            if each is None:
                seeds[index], absent = self._stand_in(index), absent | 1 << index % 63
        arguments = [*operands, *seeds, absent, stop, words]
        found = as_tuple(self._reverse(tape, *map(key_of, arguments))(*arguments))
        return [sum_to_shape(g, operands[slot]._spec.shape) for g, slot in zip(found, self.tracked)]

    def _stand_in(self, index: int) -> Any:
        buffer = [each for each in self.routine.outputs if each.dtype.is_floating_point][index]
        spec: Spec = spec_of((), (), buffer.dtype, self.site.where)
        return allocate(spec).zero_().expand(self.site.setting.shape_of(buffer))
