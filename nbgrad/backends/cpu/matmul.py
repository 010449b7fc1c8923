"""Send a matrix product to our own kernel or to BLAS, and cut it into tiles for the pool."""

import math
from typing import Any

from nbgrad.backends.base import Product
from nbgrad.backends.cpu import blas
from nbgrad.backends.gemm import blas_form
from nbgrad.core.dtypes import FLOATING
from nbgrad.kernels.cpu import jit, target
from nbgrad.kernels.cpu.grid import Axis, Stage, even_tile, make_grid, wanted_tiles

# In multiplications per matrix. docs/performance.md has the measurements.
BLAS_FROM = 1 << (34 if target.VECTOR_BYTES == 64 else 27)
COMPLEX_BLAS_FROM = 1 << 12
BLAS_TILE = 512  # each tile packs its operands again, so they are kept large
TALLEST_TILE = 384
VECTOR_PRODUCTS_PER_NS = 6


def stage_of(product: Product) -> Stage | None:
    dtype, work = product.result.dtype, math.prod(product.shape[-3:])
    if dtype.kind >= FLOATING and work >= (COMPLEX_BLAS_FROM if dtype.is_complex else BLAS_FROM):  # noqa: SIM102
        if found := _with_blas(product):
            return found
    return None if dtype.is_complex else _with_own_kernel(product)


def _nanoseconds(product: Product, padded_columns: int) -> float:
    *batch, rows, _, depth = product.shape
    vectors = padded_columns * product.result.dtype.itemsize / target.VECTOR_BYTES
    return math.prod(batch) * (20 + rows * vectors * (depth + 4) / VECTOR_PRODUCTS_PER_NS)


def _tiled(
    product: Product, kernel: int, tile: tuple[int, int], nanoseconds: float,
    parameters: list[int], independent: bool = True,
) -> Stage:  # fmt: skip
    operands, size = product[1:], product.result.dtype.itemsize
    strides = list(zip(*([stride * size for stride in each.strides] for each in operands)))
    *batch, rows, columns, _ = (Axis(n, step) for n, step in zip(product.shape, strides))
    axes = [columns._replace(tile=tile[1]), rows._replace(tile=tile[0]), *reversed(batch)]
    grid = make_grid(
        kernel, axes, 0, 1, nanoseconds, independent=independent, parameters=parameters
    )
    return Stage(grid, operands, range(3), [2])


def _with_own_kernel(product: Product) -> Stage:
    *batch, rows, columns, depth = product.shape
    dtype, right = product.result.dtype, product.right
    lanes = target.VECTOR_BYTES // max(dtype.itemsize, 4)
    most = target.VECTOR_REGISTERS // 8
    # The widest panel that wastes at most an eighth on padding.
    needed = -(-columns // lanes)
    vectors = next(n for n in (most, 2, 1) if -needed % n * 8 <= needed)
    height = 6 if vectors == most else 8
    packing = "strided"
    if right.strides[-2] == 1:
        packing = "contiguous"
    elif right.strides[-1] == 1 and dtype.itemsize >= 4:
        packing = "transposed"
    variant = dtype, lanes, vectors, height, packing

    def define() -> Any:
        from nbgrad.kernels.cpu import product

        return product.define(*variant)

    width = lanes * vectors
    panels = -(-columns // width)
    nanoseconds = _nanoseconds(product, panels * width)
    wanted = wanted_tiles(nanoseconds) / math.prod(batch)
    tile_columns = even_tile(columns, wanted, width)
    across = -(-columns // tile_columns)
    # Each further cut of the rows packs the panels again, so it is made only where it is needed.
    down = max(rows / TALLEST_TILE, min(wanted / across, max(rows // 96, 2 if across % 2 else 1)))
    size = dtype.itemsize
    parameters = [depth, product.left.strides[-1] * size, right.strides[-1] * size]
    kernel = jit.address(f"product {variant}", define)
    tile = even_tile(rows, down, height), tile_columns
    return _tiled(product, kernel, tile, nanoseconds, parameters)


def _with_blas(product: Product) -> Stage | None:
    *_, rows, columns, depth = product.shape
    form = blas_form(product)
    if form is None:
        return None

    def define() -> Any:
        from nbgrad.kernels.cpu import gemm

        return gemm.gemm

    shared = bool(blas.controllers())  # if not, BLAS gets whole products and uses its own threads
    tile = rows, columns
    if shared:
        tile = (
            even_tile(rows, max(rows / BLAS_TILE, 2), 16),
            even_tile(columns, columns / BLAS_TILE, 16),
        )
    dtype = product.result.dtype
    parameters = blas.parameters(dtype, depth, form)
    nanoseconds = _nanoseconds(product, columns * (1 + dtype.is_complex))
    kernel = jit.address("gemm", define)
    return _tiled(product, kernel, tile, nanoseconds, parameters, shared)._replace(
        context=blas.single_threaded
    )
