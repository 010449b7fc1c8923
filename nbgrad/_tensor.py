"""The `Tensor` class: its properties, its protocols, and the functions that are its methods."""

import builtins
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbgrad import pickling
from nbgrad.core import dtypes, formats
from nbgrad.core.devices import device as Device
from nbgrad.core.layout import Size
from nbgrad.core.spec import BATCHED, SPARSE
from nbgrad.graph import batching, capture, mutation, overrides
from nbgrad.graph.base import TensorBase, as_class, set_tensor_class, version_of
from nbgrad.graph.families.maps import convert, copy_beside
from nbgrad.interop import callers, dlpack, numpy_protocols
from nbgrad.linalg import decompositions, exponential, solving
from nbgrad.linalg import products as matrix_products
from nbgrad.ops import (
    arranging,
    complex_numbers,
    conversion,
    counting,
    creation,
    cuda_arrays,
    distances,
    einsum,
    elementwise,
    gradients,
    host,
    indexing,
    joining,
    mutating,
    printing,
    products,
    properties,
    quantiles,
    random,
    reductions,
    scattering,
    segments,
    sequences,
    sorting,
    statistics,
    subclasses,
    typed,
    views,
)
from nbgrad.ops import softmax as _softmax
from nbgrad.ops import special as _special
from nbgrad.primitives import arithmetic, logic, piecewise, special, transcendental
from nbgrad.primitives.define import Operator, python_operator
from nbgrad.primitives.views import restride
from nbgrad.sparse import accessors, entries, protocols
from nbgrad.sparse import conversion as layouts

type Method = Callable[..., Tensor]


def _with_in_place(function: Operator) -> tuple[Method, Method]:
    return function, function.in_place


def _operators(function: Operator, name: str) -> tuple[Method, Method, Method]:
    """The methods for ``a + b``, ``1 + a`` and ``a += b``, or the like."""
    return (
        python_operator(function, name),
        python_operator(function, name, reflected=True),
        function.in_place,
    )


class Tensor(TensorBase):
    """An array of numbers of one dtype on one device, which can record how it was computed.

    Make one with `nbgrad.tensor`, `nbgrad.from_numpy` or a factory such as `nbgrad.zeros`.
    """

    __slots__ = ()
    # So that pandas' data on the left of an operator or in a ufunc defers to us.
    __array_priority__, __pandas_priority__ = 1000, 5000

    def __new__(cls, *args: Any, device: Any = None) -> Tensor:
        return as_class(typed.construct(dtypes.get_default_dtype(), args, device), cls)

    @property
    def shape(self) -> Size:
        return self._spec.size

    @property
    def dtype(self) -> dtypes.dtype:
        return self._spec.dtype

    @property
    def device(self) -> Device:
        return self._spec.device

    @property
    def ndim(self) -> builtins.int:
        return self._spec.ndim

    def dim(self) -> builtins.int:
        return self._spec.ndim

    def element_size(self) -> builtins.int:
        return self._spec.dtype.itemsize

    def get_device(self) -> builtins.int:
        """The index of the tensor's device, or -1 if that has none."""
        return -1 if self.device.index is None else self.device.index

    def storage_offset(self) -> builtins.int:
        capture.pin_offsets()
        return self._offset

    @property
    def _version(self) -> builtins.int:
        """The number of in-place writes to this tensor's memory, through it or any view."""
        capture.interrupt("it reads a tensor's version")
        return version_of(self)

    layout = property(entries.layout_of)
    is_sparse = property(lambda self: self.layout is formats.sparse_coo)
    is_sparse_csr = property(lambda self: self.layout is formats.sparse_csr)
    is_cpu = property(lambda self: self.device.type == "cpu")
    is_cuda = property(lambda self: self.device.type == "cuda")
    __cuda_array_interface__ = property(cuda_arrays.interface_of)
    is_meta = property(lambda self: self.device.type == "meta")
    itemsize = property(element_size)
    nbytes = property(lambda self: self.numel() * self.element_size())
    ndimension, nelement = dim, properties.numel

    requires_grad = property(gradients.requires_grad, gradients.requires_grad_)  # type: ignore[arg-type]
    grad = property(gradients.get_grad, gradients.set_grad, gradients.clear_grad)
    grad_fn = property(gradients.grad_fn)
    is_leaf = property(gradients.is_leaf)
    retains_grad = property(gradients.retains_grad)
    data = property(mutating.get_data, mutating.set_data)

    T = property(views.reversed_dims)
    mT = property(views.matrix_transpose)
    H = property(lambda self: views.conj(views.t(self)))
    mH = property(views.adjoint)
    real = property(views.real, lambda self, value: self.real.copy_(value))
    imag = property(views.imag, lambda self, value: self.imag.copy_(value))

    def __len__(self) -> builtins.int:
        if not self._spec.ndim:
            raise TypeError("len() of a 0-d tensor")
        return self._spec.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if not self._spec.ndim:
            raise TypeError("iteration over a 0-d tensor")
        return map(self.__getitem__, range(len(self)))

    def __reversed__(self) -> Tensor:
        return self.flip(0) if self._spec.ndim else self

    def __contains__(self, element: Any) -> builtins.bool:
        return self.eq(element).any().item()

    def _only_element(self) -> Any:
        if self._spec.numel != 1:
            raise ValueError(
                "only one element tensors can be converted to Python scalars, got shape "
                f"{list(self.shape)}"
            )
        return self.item()

    def __int__(self) -> builtins.int:
        return int(self._only_element())

    def __float__(self) -> builtins.float:
        callers.check_conversion(self, sys._getframe().f_back)
        return float(self._only_element())

    def __complex__(self) -> complex:
        callers.check_conversion(self, sys._getframe().f_back)
        return complex(self._only_element())

    def __index__(self) -> builtins.int:
        if self._spec.numel != 1 or self._spec.dtype.kind > dtypes.INTEGER:
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return int(self.item())

    def __format__(self, specification: str) -> str:
        if self._spec.ndim == 0 and not self.is_meta:
            return format(self.item(), specification)
        return object.__format__(self, specification)

    def __array__(self, dtype: Any = None, copy: builtins.bool | None = None) -> Any:
        return np.asarray(self.numpy(), dtype, copy=copy)

    @property
    def _numba_type_(self) -> Any:
        from nbgrad.interop import numba_arrays  # only Numba asks, so it is loaded by now

        return numba_arrays.type_of(self._spec)

    def __repr__(self) -> str:
        with overrides.without_interception():
            if self._spec.flags & BATCHED:
                return f"BatchedTensor({batching.unwrap(self)!r})"
            if self._spec.flags & SPARSE:
                return protocols.sparse_repr(self)
            return printing.tensor_repr(self)

    __torch_function__: Any = classmethod(subclasses.torch_function)
    __array_ufunc__: Any = numpy_protocols.array_ufunc
    __array_function__: Any = numpy_protocols.array_function
    __dlpack__, __dlpack_device__ = dlpack.export, dlpack.device_of
    __bool__ = host.is_nonzero
    __getitem__ = indexing.getitem
    __setitem__ = indexing.setitem
    __reduce_ex__ = protocols.reduce
    __copy__ = pickling.shallow_copy
    __deepcopy__ = protocols.deep_copy

    __add__, __radd__, __iadd__ = _operators(arithmetic.add, "add")
    __sub__, __rsub__, __isub__ = _operators(arithmetic.sub, "sub")
    __mul__, __rmul__, __imul__ = _operators(arithmetic.mul, "mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators(arithmetic.true_divide, "truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(arithmetic.floor_divide, "floordiv")
    __mod__, __rmod__, __imod__ = _operators(arithmetic.remainder, "mod")
    __and__, __rand__, __iand__ = _operators(logic.bitwise_and, "and")
    __or__, __ror__, __ior__ = _operators(logic.bitwise_or, "or")
    __xor__, __rxor__, __ixor__ = _operators(logic.bitwise_xor, "xor")
    __lshift__, __rlshift__, __ilshift__ = _operators(logic.bitwise_left_shift, "lshift")
    __rshift__, __rrshift__, __irshift__ = _operators(logic.bitwise_right_shift, "rshift")
    __pow__ = elementwise.power_operator
    __rpow__ = python_operator(arithmetic.power, "pow", reflected=True)
    __ipow__ = elementwise.pow_
    __matmul__, __rmatmul__ = products.matmul_operator, products.reflected_matmul_operator
    __neg__, __abs__, __invert__ = arithmetic.neg, arithmetic.absolute, logic.bitwise_not
    __pos__ = elementwise.positive
    __eq__: Any = python_operator(logic.eq, "eq")
    __ne__: Any = python_operator(logic.ne, "ne")
    __lt__, __le__ = python_operator(logic.lt, "lt"), python_operator(logic.le, "le")
    __gt__, __ge__ = python_operator(logic.gt, "gt"), python_operator(logic.ge, "ge")
    __hash__ = object.__hash__

    # What the graph layer needs of operators that are defined above it.
    _copy_as, _copy_beside = convert, copy_beside
    _array_beside = staticmethod(host.array_operand)
    _refresh = mutation.refresh
    _restride = restride
    _add_sparse = layouts.add_gradients

    bool, byte = conversion.caster(dtypes.bool_), conversion.caster(dtypes.uint8)
    char, short = conversion.caster(dtypes.int8), conversion.caster(dtypes.int16)
    int, long = conversion.caster(dtypes.int32), conversion.caster(dtypes.int64)
    half, bfloat16 = conversion.caster(dtypes.float16), conversion.caster(dtypes.bfloat16)
    float, double = conversion.caster(dtypes.float32), conversion.caster(dtypes.float64)
    cfloat, cdouble = conversion.caster(dtypes.complex64), conversion.caster(dtypes.complex128)
    type = typed.type_
    new = typed.new
    as_subclass = subclasses.as_subclass
    where = elementwise.where_method
    split = joining.split_method
    _is_zerotensor = properties.is_zerotensor

    t_ = mutating.in_place_view(views.t)
    transpose_ = mutating.in_place_view(views.transpose)
    swapaxes_ = mutating.in_place_view(views.swapaxes)
    as_strided_ = mutating.in_place_view(views.as_strided)
    squeeze_ = mutating.in_place_view(views.squeeze)
    unsqueeze_ = mutating.in_place_view(views.unsqueeze)

    exp, exp_ = _with_in_place(transcendental.exp)
    expm1, expm1_ = _with_in_place(transcendental.expm1)
    log2, log2_ = _with_in_place(transcendental.log2)
    log10, log10_ = _with_in_place(transcendental.log10)
    log1p, log1p_ = _with_in_place(transcendental.log1p)
    sigmoid, sigmoid_ = _with_in_place(transcendental.sigmoid)
    erf, erf_ = _with_in_place(transcendental.erf)
    sin, sin_ = _with_in_place(transcendental.sin)
    cos, cos_ = _with_in_place(transcendental.cos)
    tan, tan_ = _with_in_place(transcendental.tan)
    asin, asin_ = _with_in_place(transcendental.asin)
    acos, acos_ = _with_in_place(transcendental.acos)
    atan, atan_ = _with_in_place(transcendental.atan)
    sinh, sinh_ = _with_in_place(transcendental.sinh)
    cosh, cosh_ = _with_in_place(transcendental.cosh)
    tanh, tanh_ = _with_in_place(transcendental.tanh)
    atan2, atan2_ = _with_in_place(transcendental.atan2)
    asinh, asinh_ = _with_in_place(transcendental.asinh)
    acosh, acosh_ = _with_in_place(transcendental.acosh)
    atanh, atanh_ = _with_in_place(transcendental.atanh)
    exp2, exp2_ = _with_in_place(transcendental.exp2)
    hypot, hypot_ = _with_in_place(transcendental.hypot)
    erfc, erfc_ = _with_in_place(special.erfc)
    erfinv, erfinv_ = _with_in_place(special.erfinv)
    lgamma, lgamma_ = _with_in_place(special.lgamma)
    digamma, digamma_ = _with_in_place(special.digamma)
    xlogy, xlogy_ = _with_in_place(special.xlogy)
    copysign, copysign_ = _with_in_place(piecewise.copysign)
    deg2rad, deg2rad_ = _with_in_place(transcendental.deg2rad)
    rad2deg, rad2deg_ = _with_in_place(transcendental.rad2deg)
    sinc, sinc_ = _with_in_place(transcendental.sinc)
    frac, frac_ = _with_in_place(piecewise.frac)
    heaviside, heaviside_ = _with_in_place(piecewise.heaviside)
    mul, mul_ = _with_in_place(arithmetic.mul)
    true_divide, true_divide_ = _with_in_place(arithmetic.true_divide)
    floor_divide, floor_divide_ = _with_in_place(arithmetic.floor_divide)
    fmod, fmod_ = _with_in_place(arithmetic.fmod)
    remainder, remainder_ = _with_in_place(arithmetic.remainder)
    neg, neg_ = _with_in_place(arithmetic.neg)
    sign, sign_ = _with_in_place(arithmetic.sign)
    reciprocal, reciprocal_ = _with_in_place(arithmetic.reciprocal)
    sqrt, sqrt_ = _with_in_place(arithmetic.sqrt)
    rsqrt, rsqrt_ = _with_in_place(arithmetic.rsqrt)
    log, log_ = _with_in_place(arithmetic.log)
    floor, floor_ = _with_in_place(piecewise.floor)
    ceil, ceil_ = _with_in_place(piecewise.ceil)
    trunc, trunc_ = _with_in_place(piecewise.trunc)
    relu, relu_ = _with_in_place(piecewise.relu)
    eq, eq_ = _with_in_place(logic.eq)
    ne, ne_ = _with_in_place(logic.ne)
    lt, lt_ = _with_in_place(logic.lt)
    le, le_ = _with_in_place(logic.le)
    gt, gt_ = _with_in_place(logic.gt)
    ge, ge_ = _with_in_place(logic.ge)
    logical_not, logical_not_ = _with_in_place(logic.logical_not)
    logical_and, logical_and_ = _with_in_place(logic.logical_and)
    logical_or, logical_or_ = _with_in_place(logic.logical_or)
    logical_xor, logical_xor_ = _with_in_place(logic.logical_xor)
    bitwise_not, bitwise_not_ = _with_in_place(logic.bitwise_not)
    bitwise_and, bitwise_and_ = _with_in_place(logic.bitwise_and)
    bitwise_or, bitwise_or_ = _with_in_place(logic.bitwise_or)
    bitwise_xor, bitwise_xor_ = _with_in_place(logic.bitwise_xor)
    bitwise_left_shift, bitwise_left_shift_ = _with_in_place(logic.bitwise_left_shift)
    bitwise_right_shift, bitwise_right_shift_ = _with_in_place(logic.bitwise_right_shift)
    abs, abs_ = _with_in_place(arithmetic.absolute)

    logaddexp = transcendental.logaddexp
    logaddexp2 = transcendental.logaddexp2

    logit, logit_ = _special.logit, _special.logit_
    mvlgamma, mvlgamma_ = _special.mvlgamma, _special.mvlgamma_
    polygamma, polygamma_ = _special.polygamma_method, _special.polygamma_

    maximum = piecewise.maximum
    minimum = piecewise.minimum
    fmax = piecewise.fmax
    fmin = piecewise.fmin

    isnan = logic.isnan
    isinf = logic.isinf
    isfinite = logic.isfinite
    isposinf = logic.isposinf
    isneginf = logic.isneginf
    isreal = logic.isreal
    signbit = logic.signbit

    add = elementwise.add
    sub = elementwise.sub
    div = elementwise.div
    pow = elementwise.pow
    square = elementwise.square
    positive = elementwise.positive
    sgn = elementwise.sgn
    addcmul = elementwise.addcmul
    addcdiv = elementwise.addcdiv
    lerp = elementwise.lerp
    clamp = elementwise.clamp
    clamp_min = elementwise.clamp_min
    clamp_max = elementwise.clamp_max
    round = elementwise.round
    nan_to_num = elementwise.nan_to_num
    masked_fill = elementwise.masked_fill
    isclose = elementwise.isclose
    allclose = elementwise.allclose
    equal = elementwise.equal
    add_ = elementwise.add_
    sub_ = elementwise.sub_
    div_ = elementwise.div_
    pow_ = elementwise.pow_
    square_ = elementwise.square_
    sgn_ = elementwise.sgn_
    addcmul_ = elementwise.addcmul_
    addcdiv_ = elementwise.addcdiv_
    lerp_ = elementwise.lerp_
    clamp_ = elementwise.clamp_
    clamp_min_ = elementwise.clamp_min_
    clamp_max_ = elementwise.clamp_max_
    round_ = elementwise.round_
    nan_to_num_ = elementwise.nan_to_num_
    masked_fill_ = elementwise.masked_fill_
    float_power = elementwise.float_power

    clone = conversion.clone
    detach = conversion.detach
    resolve_conj = conversion.resolve_conj
    resolve_neg = conversion.resolve_neg
    to = conversion.to
    contiguous = conversion.contiguous
    is_contiguous = conversion.is_contiguous
    cpu = conversion.cpu
    cuda = conversion.cuda
    type_as = conversion.type_as

    to_dense = layouts.to_dense
    to_sparse, to_sparse_coo = layouts.to_sparse, layouts.to_sparse_coo
    to_sparse_csr, to_sparse_csc = layouts.to_sparse_csr, layouts.to_sparse_csc
    to_sparse_bsr, to_sparse_bsc = layouts.to_sparse_bsr, layouts.to_sparse_bsc
    sparse_mask = layouts.sparse_mask
    indices, _indices = accessors.indices, accessors.raw_indices
    values, _values = accessors.values, accessors.raw_values
    crow_indices, col_indices = accessors.crow_indices, accessors.col_indices
    ccol_indices, row_indices = accessors.ccol_indices, accessors.row_indices
    coalesce, is_coalesced = accessors.coalesce, accessors.is_coalesced
    sparse_dim, dense_dim, _nnz = accessors.sparse_dim, accessors.dense_dim, accessors.nnz

    is_nonzero = host.is_nonzero
    item = host.item
    tolist = host.tolist
    numpy = host.numpy
    data_ptr = host.data_ptr

    reshape = views.reshape
    flatten = views.flatten
    ravel = views.ravel
    unflatten = views.unflatten
    squeeze = views.squeeze
    unsqueeze = views.unsqueeze
    transpose = views.transpose
    swapaxes = views.swapaxes
    t = views.t
    adjoint = views.adjoint
    permute = views.permute
    movedim = views.movedim
    broadcast_to = views.broadcast_to
    narrow = views.narrow
    select = views.select
    diagonal = views.diagonal
    as_strided = views.as_strided
    conj = views.conj
    view = views.view
    view_as = views.view_as
    reshape_as = views.reshape_as
    expand = views.expand
    expand_as = views.expand_as
    unfold = views.unfold

    chunk = joining.chunk
    unbind = joining.unbind
    repeat_interleave = joining.repeat_interleave
    flip = joining.flip
    roll = joining.roll
    tril = joining.tril
    triu = joining.triu
    diag = joining.diag
    repeat = joining.repeat
    tril_ = joining.tril_
    triu_ = joining.triu_

    index_put = indexing.index_put
    index_put_ = indexing.index_put_

    index_select = scattering.index_select
    gather = scattering.gather
    index_add = scattering.index_add
    scatter = scattering.scatter
    scatter_add = scattering.scatter_add
    nonzero = scattering.nonzero
    masked_select = scattering.masked_select
    index_add_ = scattering.index_add_
    scatter_ = scattering.scatter_
    scatter_add_ = scattering.scatter_add_
    take = scattering.take
    take_along_dim = scattering.take_along_dim
    index_copy = scattering.index_copy
    index_fill = scattering.index_fill
    masked_scatter = scattering.masked_scatter
    argwhere = scattering.argwhere
    index_copy_ = scattering.index_copy_
    index_fill_ = scattering.index_fill_
    masked_scatter_ = scattering.masked_scatter_

    sum = reductions.sum
    mean = reductions.mean
    prod = reductions.prod
    amax = reductions.amax
    amin = reductions.amin
    all = reductions.all
    any = reductions.any
    count_nonzero = reductions.count_nonzero
    argmax = reductions.argmax
    argmin = reductions.argmin
    max = reductions.max
    min = reductions.min
    cumsum = reductions.cumsum
    cumprod = reductions.cumprod
    cumsum_ = reductions.cumsum_
    cumprod_ = reductions.cumprod_
    aminmax = reductions.aminmax

    var = statistics.var
    std = statistics.std
    norm = statistics.norm
    logsumexp = statistics.logsumexp
    nansum = statistics.nansum
    nanmean = statistics.nanmean
    cov = statistics.cov
    corrcoef = statistics.corrcoef
    softmax = _softmax.softmax
    log_softmax = _softmax.log_softmax

    matmul = products.matmul
    mm = products.mm
    bmm = products.bmm
    mv = products.mv
    dot = products.dot
    vdot = products.vdot
    outer = products.outer
    addmm = products.addmm
    baddbmm = products.baddbmm
    addmm_ = products.addmm_
    baddbmm_ = products.baddbmm_
    addbmm = products.addbmm
    addmv = products.addmv
    addr = products.addr
    kron = products.kron
    trace = products.trace
    addbmm_ = products.addbmm_
    addmv_ = products.addmv_
    addr_ = products.addr_

    sort = sorting.sort
    argsort = sorting.argsort
    msort = sorting.msort
    topk = sorting.topk
    kthvalue = sorting.kthvalue
    mode = sorting.mode

    median = quantiles.median
    nanmedian = quantiles.nanmedian
    quantile = quantiles.quantile
    nanquantile = quantiles.nanquantile

    unique = counting.unique
    unique_consecutive = counting.unique_consecutive
    bincount = counting.bincount
    histc = counting.histc

    cummax = sequences.cummax
    cummin = sequences.cummin
    logcumsumexp = sequences.logcumsumexp
    diff = sequences.diff

    dist = distances.dist
    renorm = distances.renorm
    renorm_ = distances.renorm_

    inner = einsum.inner

    scatter_reduce = segments.scatter_reduce
    scatter_reduce_ = segments.scatter_reduce_

    tile = arranging.tile
    tensor_split = arranging.tensor_split
    hsplit = arranging.hsplit
    vsplit = arranging.vsplit
    dsplit = arranging.dsplit
    split_with_sizes = arranging.split_with_sizes
    flipud = arranging.flipud
    fliplr = arranging.fliplr
    rot90 = arranging.rot90
    diag_embed = arranging.diag_embed
    diagflat = arranging.diagflat
    fill_diagonal_ = arranging.fill_diagonal_
    select_scatter = arranging.select_scatter
    slice_scatter = arranging.slice_scatter
    diagonal_scatter = arranging.diagonal_scatter
    sum_to_size = arranging.sum_to_size

    angle = complex_numbers.angle
    conj_physical = complex_numbers.conj_physical

    inverse, pinverse = solving.inv, decompositions.pinverse
    det, logdet, slogdet = solving.det, solving.logdet, solving.slogdet
    cholesky_solve, cholesky_inverse = solving.cholesky_solve, solving.cholesky_inverse
    cross, matrix_power = matrix_products.cross_along_first, matrix_products.matrix_power
    matrix_exp = exponential.matrix_exp

    bernoulli = random.bernoulli
    multinomial = random.multinomial
    uniform_ = random.uniform_
    normal_ = random.normal_
    random_ = random.random_
    bernoulli_ = random.bernoulli_
    exponential_ = random.exponential_
    cauchy_ = random.cauchy_
    log_normal_ = random.log_normal_

    numel = properties.numel
    is_floating_point = properties.is_floating_point
    is_complex = properties.is_complex
    is_conj = properties.is_conj
    is_neg = properties.is_neg
    is_zerotensor = properties.is_zerotensor
    size = properties.size
    stride = properties.stride
    is_signed = properties.is_signed

    new_empty = creation.new_empty
    new_zeros = creation.new_zeros
    new_ones = creation.new_ones
    new_full = creation.new_full
    new_tensor = creation.new_tensor

    copy_ = mutating.copy_
    fill_ = mutating.fill_
    zero_ = mutating.zero_
    resize_ = mutating.resize_
    detach_ = mutating.detach_

    backward = gradients.backward
    requires_grad_ = gradients.requires_grad_
    register_hook = gradients.register_hook
    register_post_accumulate_grad_hook = gradients.register_post_accumulate_grad_hook
    retain_grad = gradients.retain_grad

    # Other names that PyTorch has for the same operators.
    absolute, arccos, arcsin, arctan, arctan2, clip = abs, acos, asin, atan, atan2, clamp
    arccosh, arcsinh, arctanh = acosh, asinh, atanh
    fix, ger, clip_ = trunc, outer, clamp_
    divide, multiply, negative, subtract, moveaxis = div, mul, neg, sub, movedim
    swapdims, not_equal, less, less_equal, greater, greater_equal = transpose, ne, lt, le, gt, ge


# A subclass is consulted about every operator, but not about what merely describes an object.
_NOT_OPERATORS = {"as_subclass", "dim", "element_size", "storage_offset", "size", "stride"}
_SPECIAL_OPERATORS = {"__getitem__", "__setitem__", "__pow__", "__ipow__", "__matmul__", "__pos__"}

set_tensor_class(Tensor)
overrides.overridable(
    [
        *(vars(Tensor)[name].fget for name in ("T", "mT", "H", "mH", "real", "imag", "data")),
        *(
            member
            for name, member in vars(Tensor).items()
            if name in _SPECIAL_OPERATORS
            or not (name.startswith("_") or member in map(vars(Tensor).get, _NOT_OPERATORS))
        ),
    ]
)
