"""`guvectorize`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from nbgrad.backends.base import Launch
from nbgrad.core import layout
from nbgrad.core.dtypes import bool_, int64
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.spec import Key, Spec, dtype_of
from nbgrad.graph.base import check_tensor
from nbgrad.graph.batching import fully_unwrapped
from nbgrad.graph.plans import key_of
from nbgrad.kernels.routines.cleaning import cleaned
from nbgrad.kernels.routines.statements import Buffer, Clear, Routine, read
from nbgrad.kernels.routines.terms import TRUE, literal, size
from nbgrad.ufuncs.derivatives.slopes import keeping_rules
from nbgrad.ufuncs.kernel import Kernel, check_options, checked_function
from nbgrad.ufuncs.language.arrays import one_element, stored_as, whole
from nbgrad.ufuncs.language.builder import Builder, DeadEnd, KernelError
from nbgrad.ufuncs.language.frames import inline
from nbgrad.ufuncs.language.scalars import converted
from nbgrad.ufuncs.language.values import Memory
from nbgrad.ufuncs.launches import Setting, batch_of
from nbgrad.ufuncs.operators import RuledRun, Run
from nbgrad.ufuncs.signatures import Layout, Signature, Typing, parse_signatures, typing_of
from nbgrad.ufuncs.surveys import measuring
from nbgrad.ufuncs.sweeps import largest, rounded_up

MEMORY_LIMIT = 4 << 30
TINY = 4  # a core size up to this is built into the kernel, whose loops over it are spelled out


class _Widened(Exception):
    """An output has turned out to need a higher kind of dtype."""


class Generalized(Kernel):
    def __init__(
        self, function: Any, cores: Layout, signatures: Sequence[Signature], memory_limit: int
    ):
        super().__init__(function, len(cores.inputs), signatures)
        self._cores, self._memory_limit = cores, memory_limit
        self._is_adjoint = False
        if function.__code__.co_argcount != len(cores.inputs) + len(cores.outputs):
            raise TypeError(
                f"{function.__name__} must take the layout's {len(cores.inputs)} inputs "
                f"and then its {len(cores.outputs)} outputs"
            )

    def adjoint(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate a function that writes the inputs' gradients, in the language of kernels.

        It takes the inputs, the outputs, a gradient for each output, and an array to write for
        each input.
        """
        inputs, outputs = self._cores
        rule = Generalized(
            checked_function(function),
            Layout((*inputs, *outputs, *outputs), inputs),
            (),
            self._memory_limit,
        )
        rule._is_adjoint, self._rule = True, rule
        return function

    def _inline(self, builder: Builder, *args: Any, **kwargs: Any) -> Any:
        """A call from another kernel, which passes the outputs too."""
        if builder.constants.read(getattr, self, "_rule") is not None:
            builder.refuse(f"{self.__name__} has an adjoint of its own: call it outside the kernel")
        return inline(builder, self.py_func, *args, **kwargs)

    # Shapes.

    def _shapes_that_matter(self, outs: Sequence[Any]) -> tuple[Any, ...]:
        known = {dim for core in self._cores.inputs for dim in core}
        if all(
            isinstance(dim, int) or dim in known for core in self._cores.outputs for dim in core
        ):
            return ()
        for each in outs:
            check_tensor(each, self.__name__, "out")
        return tuple(each.shape for each in outs)

    def _core_rank(self, output: int) -> int:
        return len(self._cores.outputs[output])

    def _sizes(self, shapes: Sequence[Sequence[int]]) -> dict[Any, int]:
        sizes: dict[Any, int] = {}
        cores = (*self._cores.inputs, *self._cores.outputs)
        names = self.py_func.__code__.co_varnames
        for name, core, shape in zip(names, cores, shapes):
            wanted = f"({', '.join(map(str, core))})"
            if len(shape) < len(core):
                raise ValueError(
                    f"{self.__name__}(): {name} has shape {list(shape)}, which must end in {wanted}"
                )
            for dim, extent in zip(core, shape[len(shape) - len(core) :]):
                expected = sizes.setdefault(dim, dim if isinstance(dim, int) else extent)
                if extent != expected:
                    raise ValueError(
                        f"{self.__name__}(): {name} has shape {list(shape)}, which must end in "
                        f"{wanted} with {dim} = {expected}"
                    )
        for dim in (dim for core in self._cores.outputs for dim in core if dim not in sizes):
            if not isinstance(dim, int):
                raise ValueError(
                    f"{self.__name__}(): no input has the size {dim}: pass the outputs too"
                )
            sizes[dim] = dim
        return sizes

    # Lowering.

    def _lower(
        self, typing: Typing, numbers: tuple[Any, ...], fixed: tuple[Any, ...]
    ) -> tuple[Routine, list[DType]]:
        """An output has the lowest of bool, int64 and the floats that holds all that is stored."""
        kinds: list[Any] = [None] * len(self._cores.outputs)
        if typing.signature or self._is_adjoint:
            kinds = (
                list(typing.signature.arguments[self._input_count :])
                if typing.signature
                else [typing.floats] * len(kinds)
            )

        def lowered(sizes: dict[Any, int], least: int) -> Routine:
            while True:
                with contextlib.suppress(_Widened):
                    return keeping_rules(self._attempt, typing, numbers, sizes, least, kinds)

        routine, first = lowered(dict(fixed), TINY + 1), kinds[:]
        if not typing.signature and any(each is not typing.floats for each in kinds):
            # Stores that these sizes never reach count too, so that the dtype is the same for all.
            with contextlib.suppress(KernelError):  # it may be written for tiny sizes alone
                lowered({dim: n for dim, n in fixed if isinstance(dim, int)}, 0)
            kinds[:] = [each or typing.floats for each in kinds]
        return cleaned(routine if kinds == first else lowered(dict(fixed), TINY + 1)), kinds

    def _attempt(
        self, typing: Typing, numbers: Any, fixed: dict[Any, int], least: int, kinds: list[Any]
    ) -> Routine:
        builder = Builder(typing.floats.computed_as, self._constants, has_arrays=True)
        cores = (*self._cores.inputs, *self._cores.outputs)
        names = self.py_func.__code__.co_varnames
        builder.prover.least = {size(dim): least for core in cores for dim in core}
        memories, arguments = [], []
        for slot, dtype in enumerate(
            [*typing.inputs, *((each or bool_).computed_as for each in kinds)]
        ):
            is_input = slot < self._input_count
            number = numbers[slot] if is_input else None
            shape = tuple(literal(fixed[dim]) if dim in fixed else size(dim) for dim in cores[slot])
            buffer = Buffer(stored_as(number or dtype), shape, is_number=number is not None)
            memories.append(Memory(buffer, dtype, names[slot], next(builder.serials), is_input))
            if shape or not is_input:
                arguments.append((whole if shape else one_element)(memories[-1]))
            else:
                arguments.append(converted(builder, read(buffer), dtype))
                builder.scalar_inputs.add(arguments[-1])
        outputs = memories[self._input_count :]

        def on_store(memory: Memory, stored: DType) -> None:
            if memory in outputs and not typing.signature:
                index = outputs.index(memory)
                if kinds[index] is None or stored.kind > kinds[index].kind:
                    kinds[index] = typing.floats if stored.is_floating_point else stored
                    if stored is not bool_:
                        raise _Widened

        def on_return(value: Any) -> None:
            if value is not None:
                builder.refuse(
                    "guvectorize ignores what is returned: assign it, as in out[0] = ..."
                )

        builder.on_store, builder.on_return = on_store, on_return
        builder.block += [Clear(TRUE, each.buffer, ()) for each in outputs]
        with contextlib.suppress(DeadEnd):
            inline(builder, self.py_func, *arguments)
        buffers = tuple(each.buffer for each in memories)
        return Routine(builder.block, buffers[: self._input_count], buffers[self._input_count :])

    # Calls.

    def _preparer(
        self, keys: Sequence[Key], outputs: Sequence[Any] = ()
    ) -> tuple[Callable[..., Any], list[DType]]:
        """A function from operands to an operator and what to give it; and the results' dtypes."""
        sizes = self._sizes([*(getattr(key, "shape", ()) for key in keys), *outputs])
        typing = typing_of(self.__name__, keys, self._signatures)
        numbers = tuple(None if isinstance(key, Spec) else dtype_of(key) for key in keys)
        fixed = tuple((dim, n) for dim, n in sizes.items() if n <= TINY or isinstance(dim, int))
        if (typing, numbers, fixed) not in self._lowered:
            self._lowered[typing, numbers, fixed] = self._lower(typing, numbers, fixed)
        routine, kinds = self._lowered[typing, numbers, fixed]
        layout.broadcast_shapes(map(batch_of, routine.inputs, keys))
        setting, rule = Setting(self.__name__, sizes, self._memory_limit), self._rule
        casts = [
            (i, to)
            for i, (key, to) in enumerate(zip(keys, typing.inputs))
            if getattr(key, "dtype", to) is not to
        ]
        survey, names = measuring(routine) or (None, [])
        measure = None if survey is None else Run(setting, survey, [int64])

        @functools.lru_cache(maxsize=32)
        def run_with(*extents: int) -> Run:
            sized = setting._replace(sizes=sizes | dict(zip(names, extents)))
            dtypes = [each.computed_as for each in kinds]
            if rule is None:
                return Run(sized, routine, dtypes)
            return RuledRun(sized, routine, dtypes, rule)

        def prepare(*given: Any) -> tuple[Run, list[Any]]:
            operands = list(given)
            for slot, dtype in casts:
                operands[slot] = operands[slot].to(dtype)
            if measure is None:
                return run_with(), operands
            counts = fully_unwrapped(measure(operands)[0]).reshape(-1, len(names))
            is_known = counts.numel() and not counts.is_meta
            return run_with(
                *map(rounded_up, largest(counts) if is_known else [0] * len(names))
            ), operands

        return prepare, kinds

    def prepared(self, operands: Sequence[Any]) -> tuple[Run, list[Any]]:
        return self._preparer([*map(key_of, operands)])[0](*operands)

    def _plan(self, keys: Sequence[Key], *outputs: Any) -> Launch:
        prepare, kinds = self._preparer(keys, outputs)
        is_narrow = any(each is not each.computed_as for each in kinds)

        def plan(*given: Any) -> Any:
            run, operands = prepare(*given)
            results = run(operands)
            if is_narrow:
                results = [each.to(dtype) for each, dtype in zip(results, kinds)]
            return results[0] if len(results) == 1 else tuple(results)

        return plan


def guvectorize(
    *declaration: Any, memory_limit: int = MEMORY_LIMIT, **options: Any
) -> Callable[[Callable[..., Any]], Generalized]:
    """Make an operator of a function that reads some arrays and writes others, in plain loops.

    It takes a layout such as ``"(n),()->(n)"``, after an optional list of Numba's type signatures.
    Dimensions in front of those in the layout are a batch, and broadcast. The result is
    differentiable to any order. A call whose tape or local arrays need more than ``memory_limit``
    bytes raises. Numba's options are as for `vectorize`.

    >>> @nbgrad.guvectorize("(n),()->(n)")
    ... def smooth(x, rate, out):
    ...     level = x[0]
    ...     for t in range(len(x)):
    ...         level += rate * (x[t] - level)
    ...         out[t] = level
    >>> smooth(nbgrad.tensor([0.0, 4.0, 4.0]), 0.5)
    tensor([0., 2., 3.])
    """
    check_options("guvectorize", options)
    if len(declaration) not in (1, 2) or not isinstance(declaration[-1], str):
        raise TypeError('guvectorize() needs a layout, as in @guvectorize("(n),()->(n)")')
    if not 0 < layout.as_int(memory_limit, "memory_limit") < 2**56:
        raise ValueError(f"memory_limit must be a positive number of bytes, not {memory_limit}")
    cores = Layout.parse(declaration[-1])
    signatures = parse_signatures(
        declaration[0] if len(declaration) > 1 else (), sum(map(len, cores))
    )
    return lambda function: Generalized(checked_function(function), cores, signatures, memory_limit)
