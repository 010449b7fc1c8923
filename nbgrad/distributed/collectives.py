"""Operations that every rank calls together. They write in place, and are not differentiated."""

import enum
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core import dtypes
from nbgrad.core.layout import as_int
from nbgrad.core.spec import BATCHED, DUAL, SPARSE
from nbgrad.distributed import vectors
from nbgrad.distributed.membership import world_of
from nbgrad.distributed.world import Intent, World
from nbgrad.graph.base import check_tensor
from nbgrad.graph.capture import interrupt
from nbgrad.graph.forward import levels_of
from nbgrad.ops.joining import stack


class ReduceOp(enum.Enum):
    """How `all_reduce` joins the ranks' values."""

    SUM = enum.auto()
    AVG = enum.auto()
    PRODUCT = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()
    BAND = enum.auto()
    BOR = enum.auto()
    BXOR = enum.auto()


_IN_MPI = {ReduceOp.AVG: "SUM", ReduceOp.PRODUCT: "PROD"}
_FOR_BOOLS = {ReduceOp.SUM: ReduceOp.MAX}  # a count of the true ones could wrap to zero
_EXTREMES = (ReduceOp.MIN, ReduceOp.MAX)
_BITWISE = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)


class Work:
    """What ``async_op=True`` returns. The operation has already finished."""

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


_FINISHED = Work()


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)}"


def check_dense(tensor: Any, function: str, argument: str = "tensor") -> None:
    check_tensor(tensor, function, argument)
    levels_of([tensor])  # forgets the tangents of levels that have closed
    for is_refused, why in (
        (tensor._spec.flags & SPARSE, "is sparse: use to_dense()"),
        (tensor._spec.flags & BATCHED, "is inside vmap"),
        (tensor._spec.flags & DUAL, "has a tangent, which would be lost"),
        (tensor.is_meta, "is on the meta device, so it has no values"),
    ):
        if is_refused:
            raise RuntimeError(f"{function}(): {argument} {why}")


def _fill(tensor: Tensor, vector: Tensor) -> None:
    tensor.detach().copy_(vector.view(tensor.shape))


def _reduced(world: World, tensor: Tensor, op: ReduceOp) -> Tensor:
    intent = Intent(f"in all_reduce ({op.name}) of {describe(tensor)}")
    if tensor.dtype is dtypes.bool_:
        tensor, op = tensor.to(dtypes.uint8), _FOR_BOOLS.get(op, op)
    name = _IN_MPI.get(op, op.name)
    if op in _EXTREMES and tensor.is_floating_point():  # MPI may keep or drop a NaN
        marks = tensor.isnan().to(tensor.dtype)
        both = stack([tensor, marks if op is ReduceOp.MAX else -marks])
        extremes, marks = vectors.reduced(world, intent, both, name).view(2, tensor.numel())
        return extremes.masked_fill(marks != 0, float("nan"))
    total = vectors.reduced(world, intent, tensor, name)
    return total.div_(world.size) if op is ReduceOp.AVG else total


def all_reduce(
    tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Work | None:
    """Replace each element by its sum, or another reduction, over the ranks."""
    world = world_of(group)
    check_dense(tensor, "all_reduce")
    if not isinstance(op, ReduceOp):
        raise TypeError(f"all_reduce(): op must be a ReduceOp, but got {op!r}")
    is_inexact = tensor.dtype.kind >= dtypes.FLOATING
    if (
        (op is ReduceOp.AVG and not is_inexact)
        or (op in _BITWISE and is_inexact)
        or (op in _EXTREMES and tensor.is_complex())
    ):
        raise RuntimeError(f"all_reduce(): cannot use {op} with {tensor.dtype}")
    _fill(tensor, _reduced(world, tensor.detach(), op))
    return _FINISHED if async_op else None


def broadcast(tensor: Tensor, src: int, group: Any = None, async_op: bool = False) -> Work | None:
    """Give the tensor the values that it has on the rank ``src``."""
    world = world_of(group)
    check_dense(tensor, "broadcast")
    src = as_int(src, "src")
    if not 0 <= src < world.size:
        raise ValueError(f"broadcast(): src must be a rank, 0 to {world.size - 1}, but got {src}")
    intent = Intent(f"in broadcast from rank {src} of {describe(tensor)}")
    received = vectors.from_rank(world, intent, tensor, src)
    if world.rank != src:
        _fill(tensor, received)
    return _FINISHED if async_op else None


def all_gather(
    tensor_list: list[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False
) -> Work | None:
    """Copy each rank's tensor into that rank's place in the list. All have one shape and dtype."""
    world = world_of(group)
    check_dense(tensor, "all_gather")
    if not isinstance(tensor_list, (list, tuple)):
        raise TypeError(
            f"all_gather(): tensor_list must be a list, not {type(tensor_list).__name__}"
        )
    if len(tensor_list) != world.size:
        raise ValueError(
            f"all_gather(): tensor_list needs a tensor for each of the {world.size} ranks, "
            f"but has {len(tensor_list)}"
        )
    for rank, each in enumerate(tensor_list):
        check_dense(each, "all_gather", f"tensor_list[{rank}]")
        if (each.dtype, each.shape) != (tensor.dtype, tensor.shape):
            raise ValueError(
                f"all_gather(): tensor is {describe(tensor)}, "
                f"but tensor_list[{rank}] is {describe(each)}"
            )
    received = vectors.gathered(world, Intent(f"in all_gather of {describe(tensor)}"), tensor)
    for each, vector in zip(tensor_list, received.view(world.size, tensor.numel())):
        _fill(each, vector)
    return _FINISHED if async_op else None


def barrier(group: Any = None, async_op: bool = False) -> Work | None:
    """Wait until every rank has come here."""
    world = world_of(group)
    interrupt("it waits at a barrier")
    world.agree(Intent("in barrier"))
    return _FINISHED if async_op else None
