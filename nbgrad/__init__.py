"""nbgrad: Numba-compiled tensors with autograd and PyTorch's API.

Use it as ``import nbgrad as torch``.
"""

# ruff: noqa: F401 - every import here is a public name

from math import e, inf, nan, pi
from types import SimpleNamespace as _Namespace

from nbgrad import (
    accelerator,
    autograd,
    backends,
    cuda,
    distributed,
    fft,
    func,
    linalg,
    nn,
    optim,
    optimize,
    special,
    testing,
    utils,
)
from nbgrad._tensor import Tensor
from nbgrad.autograd.anomaly_mode import is_anomaly_enabled
from nbgrad.autograd.grad_mode import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    is_inference_mode_enabled,
    no_grad,
    set_grad_enabled,
)
from nbgrad.backends.base import get_default_device, set_default_device
from nbgrad.backends.cuda.memory import OutOfMemoryError
from nbgrad.core.coverage import explain_absences as _explain_absences
from nbgrad.core.devices import device
from nbgrad.core.dtypes import (
    bfloat16,
    complex64,
    complex128,
    dtype,
    finfo,
    float16,
    float32,
    float64,
    get_default_dtype,
    iinfo,
    int8,
    int16,
    int32,
    int64,
    uint8,
)
from nbgrad.core.dtypes import bool_ as bool
from nbgrad.core.formats import (
    channels_last,
    channels_last_3d,
    contiguous_format,
    layout,
    memory_format,
    preserve_format,
    sparse_bsc,
    sparse_bsr,
    sparse_coo,
    sparse_csc,
    sparse_csr,
    strided,
)
from nbgrad.core.layout import Size
from nbgrad.core.promotion import can_cast, promote_types
from nbgrad.func import vmap
from nbgrad.graph import overrides as _overrides
from nbgrad.interop.dlpack import from_dlpack, to_dlpack
from nbgrad.interop.keywords import accept_numpy_keywords as _accept_numpy_keywords
from nbgrad.jit import CaptureError, compile, explain
from nbgrad.kernels.cpu.pool import get_num_threads, set_num_threads
from nbgrad.linalg.decompositions import pinverse
from nbgrad.linalg.exponential import matrix_exp
from nbgrad.linalg.products import cross_along_first as cross
from nbgrad.linalg.products import matrix_power
from nbgrad.linalg.solving import cholesky_inverse, cholesky_solve, det, logdet, slogdet
from nbgrad.linalg.solving import inv as inverse
from nbgrad.nn.functional import (
    adaptive_avg_pool1d,
    avg_pool1d,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    cosine_similarity,
    group_norm,
    layer_norm,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    pairwise_distance,
    pixel_shuffle,
    pixel_unshuffle,
    prelu,
    rms_norm,
    selu,
)
from nbgrad.ops.arranging import (
    atleast_1d,
    atleast_2d,
    atleast_3d,
    block_diag,
    cartesian_prod,
    column_stack,
    diag_embed,
    diagflat,
    diagonal_scatter,
    dsplit,
    dstack,
    fliplr,
    flipud,
    hsplit,
    hstack,
    rot90,
    select_scatter,
    slice_scatter,
    split_with_sizes,
    tensor_split,
    tile,
    vsplit,
    vstack,
)
from nbgrad.ops.complex_numbers import angle, complex, conj_physical, polar, view_as_complex
from nbgrad.ops.conversion import clone, detach, resolve_conj, resolve_neg
from nbgrad.ops.counting import bincount, histc, unique, unique_consecutive
from nbgrad.ops.creation import (
    arange,
    as_tensor,
    efficient_zeros,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    hamming_window,
    hann_window,
    linspace,
    logspace,
    ones,
    ones_like,
    scalar_tensor,
    tensor,
    zeros,
    zeros_like,
)
from nbgrad.ops.distances import cdist, dist, renorm
from nbgrad.ops.einsum import einsum, inner, tensordot
from nbgrad.ops.elementwise import (
    add,
    addcdiv,
    addcmul,
    allclose,
    clamp,
    clamp_max,
    clamp_min,
    div,
    equal,
    float_power,
    isclose,
    lerp,
    masked_fill,
    nan_to_num,
    positive,
    pow,
    result_type,
    round,
    rsub,
    sgn,
    square,
    sub,
    where,
)
from nbgrad.ops.generator import (
    Generator,
    default_generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
)
from nbgrad.ops.host import from_numpy, is_nonzero
from nbgrad.ops.indexing import index_put
from nbgrad.ops.joining import (
    cat,
    chunk,
    diag,
    flip,
    meshgrid,
    repeat_interleave,
    roll,
    split,
    stack,
    tril,
    tril_indices,
    triu,
    triu_indices,
    unbind,
)
from nbgrad.ops.mutating import as_function as _as_function
from nbgrad.ops.mutating import foreach_add_ as _foreach_add_
from nbgrad.ops.printing import set_printoptions
from nbgrad.ops.products import (
    addbmm,
    addmm,
    addmv,
    addr,
    baddbmm,
    bmm,
    dot,
    kron,
    matmul,
    mm,
    mv,
    outer,
    trace,
    vdot,
)
from nbgrad.ops.properties import (
    is_complex,
    is_conj,
    is_floating_point,
    is_neg,
    is_signed,
    is_tensor,
    is_zerotensor,
    numel,
    set_default_dtype,
)
from nbgrad.ops.quantiles import median, nanmedian, nanquantile, quantile
from nbgrad.ops.random import (
    bernoulli,
    multinomial,
    normal,
    rand,
    rand_like,
    randint,
    randint_like,
    randn,
    randn_like,
    randperm,
)
from nbgrad.ops.reductions import (
    all,
    amax,
    amin,
    aminmax,
    any,
    argmax,
    argmin,
    count_nonzero,
    cumprod,
    cumsum,
    max,
    mean,
    min,
    prod,
    sum,
)
from nbgrad.ops.scattering import (
    argwhere,
    gather,
    index_add,
    index_copy,
    index_fill,
    index_select,
    masked_scatter,
    masked_select,
    nonzero,
    scatter,
    scatter_add,
    take,
    take_along_dim,
    unravel_index,
)
from nbgrad.ops.segments import scatter_reduce
from nbgrad.ops.sequences import (
    cummax,
    cummin,
    cumulative_trapezoid,
    diff,
    gradient,
    logcumsumexp,
    trapezoid,
)
from nbgrad.ops.softmax import log_softmax, softmax
from nbgrad.ops.sorting import (
    argsort,
    bucketize,
    isin,
    kthvalue,
    mode,
    msort,
    searchsorted,
    sort,
    topk,
)
from nbgrad.ops.special import logit, mvlgamma, polygamma
from nbgrad.ops.statistics import (
    corrcoef,
    cov,
    logsumexp,
    nanmean,
    nansum,
    norm,
    std,
    std_mean,
    var,
    var_mean,
)
from nbgrad.ops.typed import TensorType as _TensorType
from nbgrad.ops.views import (
    adjoint,
    as_strided,
    broadcast_shapes,
    broadcast_tensors,
    broadcast_to,
    conj,
    diagonal,
    flatten,
    imag,
    movedim,
    narrow,
    permute,
    ravel,
    real,
    reshape,
    select,
    squeeze,
    swapaxes,
    t,
    transpose,
    unflatten,
    unsqueeze,
    view_as_real,
)
from nbgrad.primitives.arithmetic import (
    absolute,
    floor_divide,
    fmod,
    log,
    mul,
    neg,
    reciprocal,
    remainder,
    rsqrt,
    sign,
    sqrt,
    true_divide,
)
from nbgrad.primitives.logic import (
    bitwise_and,
    bitwise_left_shift,
    bitwise_not,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    eq,
    ge,
    gt,
    isfinite,
    isinf,
    isnan,
    isneginf,
    isposinf,
    isreal,
    le,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    lt,
    ne,
    signbit,
)
from nbgrad.primitives.piecewise import (
    ceil,
    copysign,
    floor,
    fmax,
    fmin,
    frac,
    heaviside,
    maximum,
    minimum,
    relu,
    trunc,
)
from nbgrad.primitives.special import digamma, erfc, erfinv, lgamma, xlogy
from nbgrad.primitives.transcendental import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cos,
    cosh,
    deg2rad,
    erf,
    exp,
    exp2,
    expm1,
    hypot,
    log1p,
    log2,
    log10,
    logaddexp,
    logaddexp2,
    rad2deg,
    sigmoid,
    sin,
    sinc,
    sinh,
    tan,
    tanh,
)
from nbgrad.serialization import load, save
from nbgrad.sparse.construction import (
    sparse_bsc_tensor,
    sparse_bsr_tensor,
    sparse_compressed_tensor,
    sparse_coo_tensor,
    sparse_csc_tensor,
    sparse_csr_tensor,
)
from nbgrad.ufuncs import KernelError, guvectorize, vectorize

__version__ = "0.1.0"

newaxis = None
half, float, double = float16, float32, float64
short, int, long = int16, int32, int64
cfloat, cdouble = complex64, complex128

BoolTensor, ByteTensor, CharTensor, ShortTensor = map(_TensorType, (bool, uint8, int8, int16))
IntTensor, LongTensor, HalfTensor = map(_TensorType, (int32, int64, float16))
FloatTensor, DoubleTensor, BFloat16Tensor = map(_TensorType, (float32, float64, bfloat16))

# Other names that PyTorch has for the same operators.
abs, arccos, arcsin, arctan, arctan2, clip = absolute, acos, asin, atan, atan2, clamp
divide, multiply, negative, subtract, moveaxis = div, mul, neg, sub, movedim
swapdims, not_equal, less, less_equal, greater, greater_equal = transpose, ne, lt, le, gt, ge
concat, concatenate, _efficientzerotensor = cat, cat, efficient_zeros
arccosh, arcsinh, arctanh = acosh, asinh, atanh
fix, ger, row_stack, trapz = trunc, outer, vstack, trapezoid
_is_zerotensor = is_zerotensor

# The in-place methods that PyTorch also has as functions.
fill_ = _as_function(Tensor.fill_)
zero_ = _as_function(Tensor.zero_)
clamp_ = _as_function(Tensor.clamp_)
neg_ = _as_function(Tensor.neg_)
abs_ = _as_function(Tensor.abs_)
reciprocal_ = _as_function(Tensor.reciprocal_)
square_ = _as_function(Tensor.square_)
sqrt_ = _as_function(Tensor.sqrt_)
rsqrt_ = _as_function(Tensor.rsqrt_)
nan_to_num_ = _as_function(Tensor.nan_to_num_)
floor_ = _as_function(Tensor.floor_)
ceil_ = _as_function(Tensor.ceil_)
round_ = _as_function(Tensor.round_)
trunc_ = _as_function(Tensor.trunc_)
exp_ = _as_function(Tensor.exp_)
expm1_ = _as_function(Tensor.expm1_)
log_ = _as_function(Tensor.log_)
log2_ = _as_function(Tensor.log2_)
log10_ = _as_function(Tensor.log10_)
log1p_ = _as_function(Tensor.log1p_)
sigmoid_ = _as_function(Tensor.sigmoid_)
erf_ = _as_function(Tensor.erf_)
sin_ = _as_function(Tensor.sin_)
cos_ = _as_function(Tensor.cos_)
tan_ = _as_function(Tensor.tan_)
asin_ = _as_function(Tensor.asin_)
acos_ = _as_function(Tensor.acos_)
atan_ = _as_function(Tensor.atan_)
sinh_ = _as_function(Tensor.sinh_)
cosh_ = _as_function(Tensor.cosh_)
tanh_ = _as_function(Tensor.tanh_)
asinh_ = _as_function(Tensor.asinh_)
acosh_ = _as_function(Tensor.acosh_)
atanh_ = _as_function(Tensor.atanh_)
exp2_ = _as_function(Tensor.exp2_)
erfc_ = _as_function(Tensor.erfc_)
logit_ = _as_function(Tensor.logit_)
xlogy_ = _as_function(Tensor.xlogy_)
frac_ = _as_function(Tensor.frac_)
deg2rad_ = _as_function(Tensor.deg2rad_)
rad2deg_ = _as_function(Tensor.rad2deg_)
sinc_ = _as_function(Tensor.sinc_)
clip_ = _as_function(Tensor.clip_)
relu_ = _as_function(Tensor.relu_)
as_strided_ = _as_function(Tensor.as_strided_)
index_put_ = _as_function(Tensor.index_put_)
detach_ = _as_function(Tensor.detach_)

# Where PyTorch's manual tells the authors of subclasses to find this.
_C = _Namespace(DisableTorchFunctionSubclass=_overrides.without_interception)

_accept_numpy_keywords(globals(), *map(vars, (Tensor, fft, linalg, special)))
_overrides.overridable(
    function
    for namespace in (globals(), vars(nn.functional))
    for function in list(namespace.values())
    if getattr(function, "__module__", "").startswith(("nbgrad.ops", "nbgrad.nn"))
    and function is not is_tensor
)
_explain_absences(Tensor)
