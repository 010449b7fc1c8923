"""Run a scalar function over NumPy arrays on the default device, with no tensors involved."""

import numpy as np

from nbgrad.backends import backend_of, resolve_device
from nbgrad.backends.base import Array, Call
from nbgrad.core.dtypes import FROM_NUMPY
from nbgrad.core.spec import spec_of
from nbgrad.kernels.loop import RESULT, TENSOR, Body, Loop, Operand, read, write


def _wrap(values, where):
    array = Array()
    array._storage, array._offset = backend_of(where).upload(np.array(values), where), 0
    array._spec = spec_of(values.shape, None, FROM_NUMPY[values.dtype], where)
    return array


def run_kernel(function, *columns):
    """``function`` of the elements of one-dimensional arrays that share a length and a dtype."""
    where = resolve_device(None)
    arrays, count = [_wrap(column, where) for column in columns], len(columns)
    dtype = arrays[0]._spec.dtype
    value = function(*(read(index, dtype) for index in range(count)))
    operands = [Operand(TENSOR, argument, dtype, (1,)) for argument in [*range(count), RESULT]]
    loop = Loop(Body(write(count, value, dtype)), columns[0].shape, operands)
    backend = backend_of(where)
    return backend.download(
        backend.compile(loop, Call(count, arrays[0], device=where))(*arrays)._storage
    )
