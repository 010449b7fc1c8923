"""Send a matrix product to cuBLAS or to our tiled kernel."""

import math

from nbgrad.backends.base import Product
from nbgrad.backends.cuda import cublas
from nbgrad.backends.cuda.gpu import Gpu
from nbgrad.backends.cuda.launches import LAUNCH_NS, call_header, host_kernel, stage_of
from nbgrad.backends.gemm import LARGEST_INT, blas_form, factor_form
from nbgrad.core import layout
from nbgrad.core.dtypes import FLOATING
from nbgrad.kernels.cpu.grid import Axis, Stage, make_grid
from nbgrad.kernels.cuda import product as kernels
from nbgrad.kernels.cuda.schedule import schedule
from nbgrad.kernels.loop import RESULT, TENSOR, Loop, Operand, copying

# Our kernel is launched sooner than cuBLAS, but is much slower. In multiplications per call:
CUBLAS_FROM = 1 << 21
CUBLAS_FROM_DEPTH = 256


def stages(gpu: Gpu, product: Product, argument_count: int) -> list[Stage]:
    *batch, rows, columns, depth = product.shape
    is_heavy = max(batch, default=1) * rows * columns * depth >= CUBLAS_FROM or (
        depth >= CUBLAS_FROM_DEPTH and sum(size > 1 for size in batch) <= 1
    )
    if gpu.has_cublas and product.result.dtype.kind >= FLOATING and is_heavy:  # noqa: SIM102
        if found := _with_cublas(gpu, product, argument_count):
            return found
    return [stage_of(gpu, kernels.tiled(product.shape, list(product[1:]), gpu.geometry))]


def _packed(gpu: Gpu, product: Product, side: int, argument: int) -> tuple[Stage, Operand]:
    """A stage that copies a factor to plain matrices, and that copy as a later one's argument."""
    factor = (product.left, product.right)[side]
    shape = [size if stride else 1 for size, stride in zip(product.shape[:-3], factor.strides)]
    shape += layout.replaced(product.shape[-3:], 1 - side, 1)
    dense = layout.contiguous_strides(tuple(shape))
    copy = Operand(TENSOR, RESULT, factor.dtype, tuple(s * (n > 1) for n, s in zip(shape, dense)))
    (step,) = schedule(Loop(copying(factor.dtype), tuple(shape), [factor, copy]), 0, gpu.geometry)
    stage = stage_of(gpu, step._replace(scratch=(math.prod(shape), factor.dtype)))
    return stage, copy._replace(argument=argument)


def _with_cublas(gpu: Gpu, product: Product, argument_count: int) -> list[Stage] | None:
    stages: list[Stage] = []
    for side, name in enumerate(("left", "right")):
        if factor_form(product, side) is None:
            stage, copy = _packed(gpu, product, side, argument_count + len(stages))
            stages, product = [*stages, stage], product._replace(**{name: copy})  # type: ignore[arg-type]
    form, operands, dtype = blas_form(product), product[1:], product.result.dtype
    dims = list(zip(product.shape, zip(*(each.strides for each in operands))))
    # A call takes the longest batch dimension, and the host loops over any others.
    *looped, batch = sorted([(1, (0, 0, 0)), *dims[:-3]], key=lambda dim: dim[0])
    if form is None or batch[0] > LARGEST_INT:
        return None
    *_, rows, columns, depth = product.shape
    axes = [Axis(size, (0, 0, 0), tile=size) for size in (columns, rows)]
    axes += [Axis(size, tuple(s * dtype.itemsize for s in strides)) for size, strides in looped]
    table = call_header(gpu, cublas.gemm_address()) + cublas.arguments(
        gpu, dtype, depth, form, *batch
    )
    grid = make_grid(
        host_kernel("gemm"), axes, 0, 1, LAUNCH_NS, independent=False, parameters=table
    )
    return [*stages, Stage(grid, operands, range(3), [2], context=cublas.in_use)]
