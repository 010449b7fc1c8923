"""Seeded random calls to the public functions and methods, with plausible, odd and bad arguments.

A call is a line of Python that depends only on its number, so ``attempt(call(n, device), device)``
repeats it. Numba's bounds checks do not reach the kernels, so `install_bounds_checks` adds two: on
the CPU all storage touches a page that cannot be accessed, and on ``meta``, which compiles nothing
and so can afford every dtype and layout, each loop is held against the size of its operands.
"""

import ast
import ctypes
import dis
import faulthandler
import inspect
import mmap
import random
import re
import resource
import signal
import traceback
import warnings
from pathlib import Path

import numpy as np

import nbgrad
from nbgrad.backends.cpu import memory
from nbgrad.backends.meta import MetaBackend
from nbgrad.kernels.loop import RESULT, TENSOR

NAMESPACES = {
    "lib": nbgrad,
    "Tensor": nbgrad.Tensor,
    "F": nbgrad.nn.functional,
    "linalg": nbgrad.linalg,
    "fft": nbgrad.fft,
    "special": nbgrad.special,
}
# These touch files, or change settings that later calls would inherit.
LEFT_OUT = re.compile(r"save|load|seed|set_.*")
OPERATORS = """getitem setitem add radd iadd sub rsub mul truediv floordiv mod pow rpow ipow matmul
rmatmul and or xor lshift eq lt neg invert contains int float index bool len reversed repr format
""".split()  # noqa: SIM905
# The ValueErrors of Python and NumPy that name what is wrong with an argument.
PYTHONS_WORDS = "NaN to int|could not convert|invalid literal|truth value|slice step|inhomogeneous"

PATIENCE = 4  # seconds of processor time for a call, which may have to compile
MOST_BYTES = 1 << 24  # in one block

DTYPES = [
    "float32",
    "float64",
    "float16",
    "bfloat16",
    "complex64",
    "int64",
    "int8",
    "uint8",
    "bool",
]
LAYOUTS = ["transposed", "stepped", "expanded", "zero", "conjugate"]
SIZES = [0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 17]
INTEGERS = ["-7", "-2", "-1", "0", "1", "2", "3", "7", "2**62", "2**63-1", "-2**63", "2**64"]
FLOATS = ["0.0", "-1.0", "0.5", "1.0", "2.5", "1e300", "inf", "-inf", "nan"]
# fmt: off
JUNK = [
    "None", "True", "1j", "''", "'text'", "()", "[]", "[[]]", "[None]", "[1.5, 2]", "['a']", "{}",
    "[[0, 1], [2]]", "...", "slice(1)", "range(2)", "object()", "lib.float32", "np.int64(1)",
    "np.float32(2)", "np.ones(2, 'f4')",
]
# Plausible values, by a parameter's name. Those in braces are drawn by a method of `Arguments`.
PLAUSIBLE = {
    "dim dim0 dim1 dim2 axis0 axis1 start_dim end_dim dimension destination": ["{dim}"],
    "dims order which": ["{dims}"],
    "size sizes shape shapes counts normalized_shape s": ["{shape}", "{ints}"],
    "kernel_size stride padding dilation output_padding output_size shifts repeats blocksize "
    "indices_or_sections split_size split_size_or_sections": ["{int}", "{ints}"],
    "split_sizes pad": ["{ints}"],
    "index": ["{index}"],
    "indices": ["{index}", "({index},)"],
    "mask condition attn_mask": ["{mask}"],
    "target": ["{tensor}", "{index}"],
    "tensors": ["{tensors}"],
    "out": ["{tensor}", "tensor((0,))", "(tensor((0,)), tensor((0,), 'int64'))"],
    "dtype type1 type2 from_": ["lib.{dtype}"],
    "device": ["None", "'meta'"],
    "memory_format": ["lib.contiguous_format", "lib.channels_last", "lib.preserve_format"],
    "layout": ["lib.strided", "lib.sparse_coo", "lib.sparse_csr"],
    "generator": ["lib.Generator()"],
    "row col m n k bins": ["{int}"],
    "data": ["[1.0, 2.0]", "[[1], [2]]", "{tensor}"],
    "reduction": ["'none'", "'mean'", "'sum'"],
    "reduce": ["None", "'sum'", "'prod'", "'mean'", "'amax'"],
    "mode": ["'constant'", "'reflect'", "'circular'", "'nearest'", "'bilinear'", "'area'", "'r'"],
    "norm": ["'ortho'", "'forward'"],
    "rounding_mode": ["'floor'", "'trunc'"],
    "interpolation": ["'nearest'", "'midpoint'"],
    "p ord": ["1", "2", "0.5", "inf", "'fro'", "'nuc'"],
    "q scale_factor alpha beta value fill_value correction rtol atol rcond": ["{number}"],
    "other exponent min max": ["{tensor}", "{tensor}", "{number}"],
}
# fmt: on
# Calls that work, for what seldom does by chance. One argument or size is then replaced.
# T(...) is a tensor of that shape, and N(...) one of int64.
VALID = """
lib.addbmm(T(2, 4), T(3, 2, 5), T(3, 5, 4), beta=2, alpha=3)
lib.baddbmm(T(2, 4), T(3, 2, 5), T(3, 5, 4), beta=2, alpha=3)
T(2, 4).addmm_(T(2, 3), T(3, 4), beta=0)
T(2).addmv_(T(2, 3), T(3), alpha=2)
T(2, 3).addr_(T(2), T(3), beta=2)
lib.bmm(T(3, 2, 5), T(3, 5, 4))
lib.einsum('bij,bjk->bik', T(3, 2, 5), T(3, 5, 4))
lib.einsum('...ii,j', [T(2, 3, 3), T(4)])
lib.einsum(T(2, 3), [0, 1], T(3), [1], [0])
lib.tensordot(T(2, 3, 4), T(4, 3), ([1, 2], [1, 0]))
lib.cross(T(2, 3), T(2, 3), 1)
lib.block_diag(T(2, 3), T(1, 2))
lib.cartesian_prod(T(2), T(3))
lib.meshgrid(T(2), T(3), indexing='xy')
T(4, 5).as_strided((2, 3), (5, 1), 1).clone()
T(4, 5).as_strided_((2, 3), (5, 1), 1).sum()
T(4, 5).narrow(1, 1, 3).clone()
T(4, 1).expand(2, 4, 3).clone()
T(4, 6).view(2, -1, 3).clone()
T(4, 6).view(lib.int64).clone()
T(4, 6).unflatten(1, (2, 3))
T(4, 6).unfold(1, 3, 2).clone()
T(4, 6).resize_(5, 6).zero_()
T(4, 6).split_with_sizes([2, 4], 1)
T(4, 6).tensor_split([1, 3], 1)
T(4, 6).tensor_split(4, 1)
T(4, 6).diagonal_scatter(T(4), 1, 0, 1)
T(4, 6).select_scatter(T(4), 1, 2)
T(4, 6).slice_scatter(T(4, 2), 1, 1, 5, 2)
T(4, 6).scatter_reduce_(1, N(4, 2), T(4, 2), 'amax', include_self=False)
T(4, 6).index_add_(1, N(2), T(4, 2), alpha=2)
T(4, 6).index_copy_(1, N(2), T(4, 2))
T(4, 6).index_put_((N(2), N(2)), T(2), True)
T(4, 6).masked_scatter_(T(4, 6) > 0.5, T(24))
T(4, 6).repeat_interleave(N(6) + 1, 1)
T(4, 6).renorm_(2, 0, 0.5)
T(4, 6).roll((1, 2), (0, 1))
T(4, 6).quantile(T(2), 1, True, interpolation='lower')
T(4, 6).histc(5, 0, 1)
T(4, 6).multinomial(3, False)
lib.bincount(N(5), T(5), 3)
lib.searchsorted(T(2, 5), T(2, 3), right=True, sorter=N(2, 5))
lib.unravel_index(N(3), (2, 3))
lib.gradient(T(4, 5), spacing=[T(4), T(5)], dim=(0, 1), edge_order=2)
lib.cov(T(2, 5), correction=0, fweights=N(5) + 1, aweights=T(5))
lib.cdist(T(2, 3), T(4, 3), 1.5)
lib.randint(1, 5, (2, 3))
lib.arange(1, 7, 2)
lib.tril_indices(3, 4, 1)
lib.full((2, 3), 1.5, dtype=lib.int64)
lib.sparse_coo_tensor(N(2, 3), T(3), (2, 2)).coalesce().to_dense()
lib.sparse_csr_tensor([0, 1, 2], N(2), T(2), (2, 2)).to_dense()
T(4, 6).to_sparse_bsr((2, 3)).to_dense()
F.conv1d(T(2, 4, 7), T(6, 2, 3), T(6), 2, 1, 1, 2)
F.conv2d(T(2, 4, 7, 5), T(6, 2, 3, 2), T(6), (2, 1), (1, 0), (1, 2), 2)
F.conv3d(T(2, 3, 4, 5), T(3, 2, 2, 2, 2), None, 1, 'same', 1, 1)
F.conv_transpose1d(T(2, 4, 7), T(4, 2, 3), T(4), 2, 1, 1, 2, 1)
F.conv_transpose2d(T(2, 4, 3, 3), T(4, 2, 3, 2), T(2), (2, 1), (1, 0), (1, 0), 1, (1, 2))
F.max_pool2d(T(2, 3, 7, 5), (3, 2), (2, 1), (1, 0), (1, 2), True, True)
F.avg_pool2d(T(2, 3, 7, 5), (3, 2), (2, 1), (1, 0), True, False, 2)
F.adaptive_avg_pool2d(T(2, 3, 7, 5), (3, 2))
F.adaptive_max_pool1d(T(2, 3, 7), 3, True)
F.interpolate(T(2, 3, 4, 5), (3, 7), None, 'bilinear', True)
F.interpolate(T(2, 3, 4, 5), None, (1.5, 2), 'bicubic', False)
F.interpolate(T(2, 3, 4), None, 2, 'nearest')
F.pad(T(2, 3, 4, 5), (1, 2, 2, -1), 'reflect')
F.pad(T(2, 3, 4), (1, 2), 'circular')
F.pad(T(2, 3, 4), (1, 2), 'replicate')
F.pad(T(2, 3), (1, -1, 0, 2), 'constant', 1.5)
F.pixel_shuffle(T(2, 8, 2, 3), 2)
F.pixel_unshuffle(T(2, 1, 4, 6), 2)
F.batch_norm(T(2, 3, 4), T(3), T(3), T(3), T(3), True, 0.1, 1e-5)
F.instance_norm(T(2, 3, 4), T(3), T(3), T(3), T(3), True, 0.1, 1e-5)
F.group_norm(T(2, 4, 3), 2, T(4), T(4), 1e-5)
F.layer_norm(T(2, 4, 3), (4, 3), T(4, 3), T(4, 3), 1e-5)
F.rms_norm(T(2, 3), (3,), T(3), 1e-5)
F.linear(T(2, 3), T(4, 3), T(4))
F.embedding(N(2, 3), T(4, 3), 0, 0.5, 2.0, True)
F.one_hot(N(2, 3), 3)
F.scaled_dot_product_attention(T(2, 3, 4), T(2, 5, 4), T(2, 5, 3), T(3, 5), 0.5, False, scale=2)
F.cross_entropy(T(4, 3), N(4), T(3), ignore_index=0, label_smoothing=0.1)
F.nll_loss(T(4, 3, 2), N(4, 2), T(3), ignore_index=1, reduction='sum')
linalg.multi_dot([T(2, 3), T(3, 4), T(4)])
linalg.svd(T(2, 3, 4), False)
linalg.qr(T(4, 3), 'complete')
linalg.solve(T(2, 3, 3), T(2, 3, 1), left=True)
linalg.lstsq(T(4, 3), T(4, 2), 0.1)
linalg.matrix_norm(T(2, 3, 4), 2, (0, 2), True)
lib.cholesky_solve(T(3, 2), T(3, 3), True)
fft.irfftn(T(4, 5), (3, 6), (0, 1), 'ortho')
""".strip().splitlines()
BY_NAME = {name: values for names, values in PLAUSIBLE.items() for name in names.split()}


def _surface():
    for prefix, namespace in NAMESPACES.items():
        for name, function in sorted(vars(namespace).items()):
            is_public = name in getattr(namespace, "__all__", [name]) and not name.startswith("_")
            is_operator = prefix == "Tensor" and name.strip("_") in OPERATORS and "__" in name
            is_wanted = (is_public or is_operator) and not LEFT_OUT.fullmatch(name)
            if is_wanted and inspect.isfunction(function):
                parameters = inspect.signature(function).parameters
                if "kwargs" in parameters and hasattr(nbgrad.Tensor, name):  # it passes them on
                    parameters = inspect.signature(getattr(nbgrad.Tensor, name)).parameters
                yield f"{prefix}.{name}", list(parameters.values())


SURFACE = list(_surface())


class Arguments:
    """Source text for the arguments of one call. They mostly agree on a shape and a dtype."""

    def __init__(self, rng, function, device):
        self.rng, self.pick, self.is_varied = rng, rng.choice, device == "meta"
        spatial = re.search(r"([123])d", function)
        self.rank = int(spatial[1]) if spatial else self.pick([1, 2, 2])
        self.ndim = self.pick([0, 1, 1, 2, 2, 2, 3, 4])
        if spatial and rng.random() < 0.8:
            self.ndim = self.rank + 2
        self.usual_shape = (self.pick(SIZES[:-1]),) * self.ndim
        if rng.random() < 0.4:
            self.usual_shape = self.any_shape(self.ndim)
        self.usual_dtype = "int64" if re.search("bitwise|bincount", function) else "float32"
        if self.is_varied and rng.random() < 0.3:
            self.usual_dtype = self.pick(DTYPES)

    def __getitem__(self, kind):
        return getattr(self, kind)()

    def any_shape(self, ndim):
        return tuple(self.pick(SIZES[: None if ndim < 4 else -1]) for _ in range(ndim))

    def shape(self):
        usual = self.usual_shape
        other = self.any_shape(self.rng.randrange(4))
        return self.pick([*[usual] * 7, usual[-1:], usual[:1], usual[1:], other])

    def dtype(self):
        return self.pick(DTYPES) if self.is_varied else self.usual_dtype

    def tensor(self, dtype=None, shape=None):
        options = ""
        if self.rng.random() < (0.3 if self.is_varied else 0.04):
            options += f", layout={self.pick(LAYOUTS)!r}"
        if self.rng.random() < (0.25 if self.is_varied else 0.06):
            options += ", grad=True"
        if self.rng.random() < 0.15:
            options += ", extreme=True"
        shape = self.shape() if shape is None else shape
        return f"tensor({shape}, {dtype or self.usual_dtype!r}{options})"

    def tensors(self):
        return f"[{', '.join(self.maybe_odd(self.tensor) for _ in range(self.pick([1, 2, 3])))}]"

    def index(self):
        return self.tensor("int64", self.pick([None, self.usual_shape[:1]]))

    def mask(self):
        return self.tensor("bool")

    def dim(self):
        return str(self.rng.randint(-self.ndim, max(self.ndim - 1, 0)))

    def dims(self):
        return str(tuple(self.rng.sample(range(self.ndim), self.rng.randint(0, self.ndim))))

    def int(self):
        return self.pick("0111223")

    def ints(self):
        count = self.pick([self.rank, self.ndim, 2])
        return f"({''.join(self.maybe_odd(self.int) + ',' for _ in range(count))})"

    def number(self):
        return self.pick(["0.5", "0.25", "1.0", "2"])

    def subscript(self):
        def part():
            ends = ", ".join(self.maybe_odd(self.int) for _ in range(3))
            parts = [self.int(), "None", "...", f"slice({ends})", self.index(), self.mask(), "[0]"]
            return self.pick(parts)

        return f"({''.join(self.maybe_odd(part) + ',' for _ in range(self.pick([1, 1, 2, 3])))})"

    def odd(self):
        dtype = self.pick(DTYPES) if self.is_varied else None
        tensor = self.tensor(dtype, self.any_shape(self.rng.randrange(5)))
        others = [tensor, tensor, "same()", "sparse()", f"({self.pick(INTEGERS)},) * 2"]
        return self.pick(self.pick([INTEGERS, INTEGERS, FLOATS, JUNK, JUNK, others]))

    def maybe_odd(self, usual):
        return self.odd() if self.rng.random() < 0.15 else usual()

    def plausible(self, parameter):
        annotation = str(parameter.annotation)
        if re.search(r"\bbool\b", annotation):
            return self.pick(["True", "False"])
        kinds = {"Tensor": "{tensor}", "int": "{int}", "float": "{number}"}
        options = [kind for word, kind in kinds.items() if re.search(rf"\b{word}\b", annotation)]
        named = BY_NAME.get(parameter.name, [])
        if options and parameter.name in ("index", "size", "indices") and "{int}" in options:
            named = []
        options = named or options or ["{tensor}", "{tensor}", "{int}", "{number}"]
        if parameter.name == "dim" and "Any" in annotation:
            options = ["{dim}", "{dims}"]
        return self.pick(options).format_map(self)


def call(number, device):
    """The source of a call. Consecutive numbers go through the whole surface."""
    rng, (turn, phase) = random.Random(number), divmod(number, 3)
    if phase == 2:
        return spoiled(VALID[turn % len(VALID)], rng, device)
    return invented(*SURFACE[(2 * turn + phase) % len(SURFACE)], rng, device)


def spoiled(valid, rng, device):
    draw = Arguments(rng, "", device)

    def spelled(match):
        return draw.tensor("int64" if match[1] == "N" else None, eval(f"({match[2]},)"))

    tree = ast.parse(valid)
    arguments = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            is_shape = getattr(node.func, "id", "") in ("T", "N")
            given = [*node.args, *(keyword.value for keyword in node.keywords)]
            arguments += [(each, is_shape) for each in given] * (1 if is_shape else 3)
        elif isinstance(node, (ast.Tuple, ast.List)):
            arguments += [(each, False) for each in node.elts] * 3
    node, is_size = rng.choice(arguments)
    new = str(rng.choice(SIZES)) if is_size else rng.choice([draw.odd(), rng.choice(INTEGERS)])
    source = f"{valid[: node.col_offset]}{new}{valid[node.end_col_offset :]}"
    return re.sub(r"\b([TN])\((.*?)\)", spelled, source)


def invented(function, parameters, rng, device):
    draw, given, by_keyword = Arguments(rng, function, device), [], False
    for place, parameter in enumerate(parameters):

        def value(parameter=parameter):
            return draw.maybe_odd(lambda: draw.plausible(parameter))

        if place == 0 and function.startswith("Tensor"):
            given.append("sparse()" if rng.random() < 0.02 else draw.tensor())
        elif place == 1 and function.endswith("etitem__"):
            given.append(draw.subscript())
        elif parameter.kind is parameter.VAR_POSITIONAL:
            given += [value() for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 3]))]
        elif parameter.kind is parameter.VAR_KEYWORD:
            name = rng.choice(["dtype", "device", "out", "layout", "requires_grad", *[None] * 8])
            if name and name not in [each.name for each in parameters]:
                given.append(f"{name}={value(parameter.replace(name=name))}")
        elif parameter.default is parameter.empty or rng.random() < 0.3 + 0.2 * (place < 4):
            if parameter.name == "out" and rng.random() < 0.7:
                continue
            by_keyword |= parameter.kind is parameter.KEYWORD_ONLY
            given.append(f"{parameter.name}={value()}" if by_keyword else value())
        else:
            by_keyword = True
    return f"{function}({', '.join(given)})"


class Operands:
    """Makes the tensors that a call names, and remembers what they were."""

    def __init__(self, device):
        self.device, self.made, self.rng = device, [], np.random.default_rng(0)

    def tensor(self, shape, dtype="float32", layout=None, grad=False, extreme=False):
        dtype = getattr(nbgrad, dtype)
        made = laid_out(layout, shape, dtype=dtype, device=self.device)
        if made.is_cpu and layout != "zero":
            flat = made._storage  # filled by NumPy, as that compiles nothing
            if dtype.is_floating_point:
                odd, usual = [np.nan, np.inf, -np.inf, 1e38], self.rng.random(flat.size)
            else:
                odd, usual = [2**62, -(2**63)], self.rng.integers(2, size=flat.size)
            flat[...] = self.rng.choice([-1, 7, *odd], flat.size) if extreme else usual
        made.requires_grad_(grad and (dtype.is_floating_point or dtype.is_complex))
        self.made.append((made, state_of(made)))
        return made

    def same(self):
        return self.made[0][0] if self.made else self.tensor(())

    def sparse(self):
        return nbgrad.eye(2, device="cpu").to_sparse().to(self.device)


def laid_out(name, shape, **options):
    if name == "zero":
        return nbgrad.efficient_zeros(shape, **options)
    if name == "transposed":
        return nbgrad.empty(shape[::-1], **options).permute(tuple(range(len(shape)))[::-1])
    if name == "stepped":
        return nbgrad.empty((*shape, 2), **options)[..., 1]
    if name == "expanded":
        return nbgrad.empty(shape[1:], **options).expand(shape)
    plain = nbgrad.empty(shape, **options)
    return plain.conj() if name == "conjugate" else plain


def state_of(tensor):
    content = tensor._storage.tobytes() if isinstance(tensor._storage, np.ndarray) else None
    return tensor.shape, tensor.stride(), tensor.dtype, content


def check_inside(tensor, strides, shape, start=0, reach=0):
    """That the elements at these strides from a tensor's first are all in its storage."""
    if 0 not in shape:
        steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        first = tensor._offset + start + sum(step for step in steps if step < 0)
        last = tensor._offset + start + sum(step for step in steps if step > 0) + reach
        assert first >= 0, "an access before the start of the storage"
        assert (last + 1) * tensor._spec.dtype.itemsize <= tensor._storage.nbytes, "an overrun"


def install_bounds_checks():
    """For the rest of this process."""
    libc, side = ctypes.CDLL(None), random.Random(0)

    def guarded(length, dtype, nbytes):
        if nbytes > MOST_BYTES:
            raise RuntimeError(f"can't allocate memory: you tried to allocate {nbytes} bytes")
        page = mmap.PAGESIZE
        inner = nbytes + -nbytes % page
        block = mmap.mmap(-1, inner + 2 * page)
        address = ctypes.addressof(ctypes.c_char.from_buffer(block))
        for edge in (address, address + page + inner):
            assert libc.mprotect(ctypes.c_void_p(edge), ctypes.c_size_t(page), 0) == 0
        start = page if side.random() < 0.25 else page + inner - nbytes
        return np.ndarray(length, dtype, block, start)

    def compile_checked(self, loop, call, compile=MetaBackend.compile):
        launch = compile(self, loop, call)

        def checked(*arguments):
            result = launch(*arguments)
            for index, each in enumerate(loop.operands):
                is_indexed = index in loop.body.displaced and loop.body.can_fail
                if each.kind == TENSOR and index in loop.body.used and not is_indexed:
                    tensor = result if each.argument == RESULT else arguments[each.argument]
                    if each.dtype.itemsize == tensor._spec.dtype.itemsize:
                        check_inside(tensor, each.strides, loop.shape, each.offset, each.reach)
            return result

        return checked

    memory.POOLED_FROM, memory.size_class, memory._lend = 0, int, guarded
    MetaBackend.compile = compile_checked


def is_clear(error):
    """Whether the library meant it, or it is Python's own word on a value's type or range."""
    if str(error).startswith("Padding_idx must"):  # PyTorch's type for this is AssertionError
        return True
    if isinstance(error, (AssertionError, AttributeError, KeyError, NameError, RecursionError)):
        return False
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    if dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS":
        return not isinstance(error, TimeoutError)
    if isinstance(error, ValueError):
        return bool(re.search(PYTHONS_WORDS, str(error)))
    return isinstance(error, (TypeError, OverflowError))


def check_results(results):
    for result in results if isinstance(results, (tuple, list)) else [results]:
        if isinstance(result, nbgrad.Tensor) and result.layout is nbgrad.strided:
            assert {*map(type, (*result.shape, *result.stride(), result._offset))} == {int}
            check_inside(result, result.stride(), result.shape)
            if result.grad_fn is not None and result.numel() * 16 < MOST_BYTES:
                result.backward(nbgrad.ones_like(result), retain_graph=True)


def attempt(source, device):
    """Whether the call returned, and what was wrong with how it ended, if anything."""
    operands = Operands(device)
    names = {"np": np, "inf": np.inf, "nan": np.nan, **NAMESPACES}
    names |= {name: getattr(operands, name) for name in ("tensor", "same", "sparse")}
    nbgrad.manual_seed(0)
    has_returned = False
    try:
        with nbgrad.device(device):
            results = eval(source, names)
            has_returned = True
            check_results(results)
    except Exception as error:
        if not is_clear(error):
            frames = traceback.extract_tb(error.__traceback__)
            ours = [each for each in frames if "nbgrad" in Path(each.filename).parts] or frames
            place = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}"
            return has_returned, f"{place} {type(error).__name__}: {error}"
        if not has_returned and any(state_of(each) != state for each, state in operands.made):
            return False, f"changed an operand, then raised {error!r}"
    return has_returned, None


def survey(numbers, device, log):
    """How many of the calls return, and the faults. After a crash, ``log`` ends with its cause."""

    def give_up(*_):
        raise TimeoutError("it takes too long")

    install_bounds_checks()
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    signal.signal(signal.SIGVTALRM, give_up)
    warnings.simplefilter("ignore")
    returned, faults = 0, []
    with open(log, "w", buffering=1) as file:
        for number in numbers:
            source = call(number, device)
            print(number, source, file=file)
            faulthandler.dump_traceback_later(60, exit=True)  # native code takes no signal
            signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE)
            has_returned, fault = attempt(source, device)
            returned += has_returned
            if fault:
                faults.append(f"{fault} <- {source}")
                print("FAULT", faults[-1], file=file)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    faulthandler.cancel_dump_traceback_later()
    return returned, faults


def check(numbers, device, log):
    returned, faults = survey(numbers, device, log)
    assert not faults, "\n".join(faults[:20])
    assert 0.25 < returned / len(numbers) < 0.75, "the calls are nearly all good, or all bad"
    print(f"{returned} of {len(numbers)} calls returned")
