"""Training copies of one model in several processes, each on its own part of every batch."""

import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.backends.base import resolve_device
from nbgrad.core import dtypes
from nbgrad.core.devices import HOST, device
from nbgrad.core.spec import SPARSE
from nbgrad.distributed import buckets, vectors
from nbgrad.distributed.collectives import check_dense
from nbgrad.distributed.membership import world_of
from nbgrad.distributed.world import Intent, World
from nbgrad.func.trees import leaves, mapped
from nbgrad.graph.base import aliases_of, tick
from nbgrad.graph.modes import mode
from nbgrad.graph.mutation import refreshed
from nbgrad.graph.validation import strided
from nbgrad.nn.module import Module
from nbgrad.nn.parameter import Parameter
from nbgrad.ops.creation import tensor, zeros, zeros_like
from nbgrad.ops.gradients import leaf_node

__all__ = ["DistributedDataParallel"]

type Named = Sequence[tuple[str, Tensor]]

_SAME_MODEL = "Every rank must have the same model."
_SAME_GRADIENTS = (
    "If the ranks use different parameters, pass find_unused_parameters=True to "
    "DistributedDataParallel."
)


def _items(named: Iterable[tuple[str, Tensor]]) -> list[str]:
    return [f"{name} ({each.dtype}, {list(each.shape)})" for name, each in named]


def _moved(tree: Any, where: device) -> Any:
    return mapped(lambda leaf: leaf.to(where) if isinstance(leaf, Tensor) else leaf, tree)


def _overwrite(held: Tensor, values: Tensor) -> None:
    """A constant, such as a mask, must not count as written: a graph may still need it."""
    if mode.recorder is None:
        if not held.equal(values):
            held.detach().copy_(values)
    elif aliases_of(held).written_at > mode.recorder.start:
        held.detach().copy_(values)
    else:
        held.data.copy_(values)


def _can_have_gradient(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and not value._spec.flags & SPARSE
    return is_dense and value.dtype.kind >= dtypes.FLOATING


def _reaches(outputs: Sequence[Tensor], finisher: Any) -> bool:
    """Breadth first, as the last layer's parameters are a few nodes away."""
    nodes = [refreshed(each)._node for each in outputs]
    seen = set(nodes)
    for node in nodes:
        if getattr(node, "finisher", None) is finisher:
            return True
        for parent in () if node is None else node.parents:
            if parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return False


class DistributedDataParallel(Module):
    """Keeps ``module`` the same on every rank.

    It starts each rank from rank 0's parameters and buffers. After that, every backward pass that
    reaches a parameter ends by averaging each ``.grad`` over the ranks, in buckets of
    ``bucket_cap_mb`` MiB, and with ``broadcast_buffers`` by copying rank 0's buffers to the rest.
    The forward pass does not communicate.

    With ``find_unused_parameters``, ranks may have gradients for different parameters, and one
    that is missing counts as zero. With ``gradient_as_bucket_view``, ``.grad`` becomes a view of
    its bucket, which saves a copy. ``static_graph`` promises that each rank's graph stays the
    same, which still allows unused parameters.

    ``device_ids`` may name one device that the inputs are moved to, and ``output_device`` one for
    the results.
    """

    module: Module
    device_ids: list[device] | None
    output_device: device | None
    broadcast_buffers: bool
    bucket_bytes_cap: int
    find_unused_parameters: bool
    gradient_as_bucket_view: bool
    require_backward_grad_sync: bool
    _named: Named  # the parameters

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        *,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__()
        world = world_of(process_group)
        if not isinstance(module, Module):
            raise TypeError(f"DistributedDataParallel needs a Module, not {type(module).__name__}")
        if device_ids is not None and len(device_ids) > 1:
            raise ValueError(
                f"device_ids can only be None or contain a single element, but got {device_ids}"
            )
        megabytes = 25 if bucket_cap_mb is None else bucket_cap_mb
        if not isinstance(megabytes, Real) or not 0 <= float(megabytes) < math.inf:
            raise ValueError(f"bucket_cap_mb must be a size in MiB, but got {bucket_cap_mb!r}")
        state = [*module.named_parameters(), *module.named_buffers()]
        for name, each in state:
            check_dense(each, "DistributedDataParallel", name)
        if not any(each.requires_grad for each in module.parameters()):
            raise RuntimeError(
                "DistributedDataParallel is not needed when a module doesn't have any parameter "
                "that requires a gradient"
            )
        self.module, self.training = module, module.training
        self.device_ids = [resolve_device(each) for each in device_ids or ()] or None
        self.output_device = None if output_device is None else resolve_device(output_device)
        self.broadcast_buffers = bool(broadcast_buffers)
        self.bucket_bytes_cap = int(float(megabytes) * 2**20)
        self.find_unused_parameters = bool(find_unused_parameters or static_graph)
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.require_backward_grad_sync = True
        self._named = list(module.named_parameters())
        settings = ("broadcast_buffers", "bucket_bytes_cap", "find_unused_parameters")
        items = [*_items(state), *(f"{name}={getattr(self, name)}" for name in settings)]
        intent = Intent("making a DistributedDataParallel", items, _SAME_MODEL)
        world.agree(intent)
        if init_sync:
            self._copy_first_rank(world, intent, state)
        self._claim_parameters()

    def _claim_parameters(self) -> None:
        """Frozen ones too, as they may be thawed."""
        self._sequence, reference = tick(), weakref.ref(self)
        self._anchor = zeros((), dtype=dtypes.float32, device=HOST, requires_grad=True)
        for _, parameter in [*self._named, ("", self._anchor)]:
            leaf_node(parameter).finisher = reference

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._claim_parameters()

    def __copy__(self) -> DistributedDataParallel:
        raise TypeError("two DistributedDataParallels cannot share parameters: use copy.deepcopy")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if mode.grad_enabled:
            self._check_parameters()
        if self.device_ids:
            args, kwargs = _moved((args, kwargs), self.device_ids[0])
        result = self.module(*args, **kwargs)
        if mode.grad_enabled:
            result = self._anchored(result)
        return result if self.output_device is None else _moved(result, self.output_device)

    def _anchored(self, result: Any) -> Any:
        """A result whose backward pass averages gradients, even if it used no parameter.

        Otherwise this rank would go on to its next batch, while the others wait in this one.
        """
        outputs = [each for each in leaves(result) if _can_have_gradient(each)]
        if not outputs or _reaches(outputs, leaf_node(self._anchor).finisher):
            return result
        trained = [each for each in self.module.parameters() if each.requires_grad]
        if not trained or not all(isinstance(each, Parameter) for each in trained):
            return result
        return mapped(lambda x: x - self._anchor if _can_have_gradient(x) else x, result)

    def _check_parameters(self) -> None:
        for name, parameter in self.module.named_parameters():
            if isinstance(parameter, Parameter):  # and not a stand-in, as of `functional_call`
                finisher = leaf_node(parameter).finisher
                if finisher is None or finisher() is None:
                    raise RuntimeError(
                        f"the gradient of {name} would not be averaged: since this "
                        "DistributedDataParallel was made, that parameter has been added, replaced "
                        "or taken by another. Wrap the module again."
                    )

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only add to ``.grad``. The next one averages the total."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def _finish_backward(self) -> None:
        self._anchor.grad = None
        if not self.require_backward_grad_sync:
            return
        if mode.grad_enabled:
            raise RuntimeError(
                "DistributedDataParallel cannot average the gradients of "
                "backward(create_graph=True): use autograd.grad(..., create_graph=True)"
            )
        world = world_of(None)
        if world.size == 1:
            return
        self._average_gradients(world)
        if self.broadcast_buffers and (buffers := list(self.module.named_buffers())):
            intent = Intent("broadcasting a module's buffers", _items(buffers), _SAME_MODEL)
            self._copy_first_rank(world, intent, buffers)

    def _copy_first_rank(self, world: World, intent: Intent, named: Named) -> None:
        held = [each for _, each in named]
        for at, values in buckets.from_first_rank(world, intent, held, self.bucket_bytes_cap):
            _overwrite(held[at], values)

    def _fill_in_gradients(self, world: World, named: Named) -> None:
        """Start at zero those that only other ranks have. What no rank has stays None."""
        has_gradient = [each.grad is not None for _, each in named]
        names = [name for name, _ in named]
        intent = Intent("finding unused parameters", names, "Every rank must freeze the same ones.")
        flags = tensor(has_gradient, dtype=dtypes.uint8, device=HOST)
        anywhere = vectors.reduced(world, intent, flags, "MAX")
        if not all(has_gradient):  # or there is nothing to learn, and reading would end a trace
            for (_, parameter), is_used in zip(named, anywhere.tolist()):
                if is_used and parameter.grad is None:
                    parameter.grad = zeros_like(parameter)

    def _average_gradients(self, world: World) -> None:
        named = [(name, each) for name, each in self._named if each.requires_grad]
        if self.find_unused_parameters:
            self._fill_in_gradients(world, named)
        owners = [(name, each) for name, each in named if each.grad is not None]
        intent = Intent("averaging gradients", _items(owners), _SAME_GRADIENTS)
        gradients = [strided(each.grad) for _, each in owners]
        for at, mean in buckets.averages(world, intent, gradients, self.bucket_bytes_cap):
            parameter = owners[at][1]
            if self.gradient_as_bucket_view or gradients[at] is not parameter.grad:
                parameter.grad = mean.detach()
            else:
                gradients[at].copy_(mean)
