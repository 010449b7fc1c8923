"""Every operator, layer, optimizer and transform, in forms that are drawn from a seed."""

import math
import re
from functools import partial
from typing import NamedTuple

import numpy as np

from . import Case, convolution, layers, operators, transforms

ELEMENTS = {"small": (8, 200), "medium": (20_000, 200_000), "large": (2_000_000, 6_000_000)}
LAYOUTS = {
    "contiguous": lambda make, rows, columns: make(rows, columns),
    "transposed": lambda make, rows, columns: make(columns, rows).T,
    "strided": lambda make, rows, columns: make(rows, 2 * columns)[:, ::2],
    "broadcast": lambda make, rows, columns: make(1, columns).expand(rows, columns),
}


def _each(template, names):
    return [template.format(name) for name in names.split()]


def _listed(text):
    return [each.strip() for each in text.split(";")]


# `a` and `b` are matrices of one shape with values from 0.1 to 0.9. `a` has the drawn layout.
SMOOTH = [
    *_each("xp.{}(a)", """positive neg abs sign sgn reciprocal square sqrt rsqrt floor ceil trunc
        relu nan_to_num round exp expm1 sin cos atan sinh cosh tanh log log2 log10 log1p tan asin
        acos sigmoid erf exp2 asinh atanh erfc erfinv lgamma digamma logit special.entr
        special.erfcx special.ndtr special.log_ndtr special.ndtri frac deg2rad rad2deg sinc angle
        conj_physical sum mean var std norm max min median nanmedian nansum nanmean trace t adjoint
        conj real flatten ravel clone resolve_conj resolve_neg tril triu diag diagonal fliplr flipud
        rot90 msort diff trapezoid cumulative_trapezoid gradient squeeze unbind atleast_1d
        atleast_2d atleast_3d"""),
    *_each("xp.{}(a, b)", """add sub mul true_divide div remainder fmod pow maximum minimum atan2
        logaddexp logaddexp2 hypot copysign xlogy special.xlog1py fmax fmin float_power rsub dist
        complex polar clamp_min clamp_max block_diag"""),
    *_each("xp.{}(a, dim)", """sum mean prod amax amin max min var std logsumexp cumsum softmax
        log_softmax sort median nansum nanmean var_mean std_mean cummax cummin logcumsumexp
        unsqueeze"""),
    *_each("xp.{}([a, b])", "hstack vstack dstack column_stack"),
    *_each("a.{}()", "contiguous double float half"),
    *_each("a.{}(b)", "view_as expand_as reshape_as type_as"),
    *_each("a.{}", "T H mT mH"),
    *_listed("""a + row; a * column; a * 2.5; 1 / a; a**2; a**2.5; (a + 1).acosh(); a.polygamma(1);
        (a + 1).mvlgamma(2); (a + 0.5).cumprod(dim); b.addcmul(a, b); b.addcdiv(a, b);
        a.lerp(b, 0.3); a.clamp(0.3, 0.6); xp.where(mask, a, b); a.masked_fill(mask, 0);
        a.norm(2, dim); a.renorm(2, 0, 1); a.view(a.shape); a.as_strided((2, 2), (1, 1));
        a.unflatten(0, (1, -1)); a.transpose(0, 1); a.swapaxes(0, 1); a.permute(1, 0);
        a.movedim(0, 1); a.expand(2, -1, -1); a.broadcast_to(2, *a.shape); a.narrow(dim, 1, 1);
        a.select(dim, 1); a.unfold(dim, 2, 2); a.split(3, dim)[0]; a.chunk(2, dim);
        xp.broadcast_tensors(a, row)[0]; a.reshape(-1); a.to(xp.float64); a.type(xp.float32);
        b.clone().copy_(a); xp.cat([a, b], dim); xp.stack([a, b], dim); a.repeat(2, 1);
        a.tile(1, 2); a.repeat_interleave(2, dim); a.flip(dim); a.roll(1, dim); a[1:, ::2];
        a[picks]; a.__getitem__((slice(None), across)); a.index_select(0, picks);
        a.gather(1, places); b.scatter(1, places, a); b.scatter_add(1, places, a);
        b.scatter_reduce(1, places, a, 'amax'); b.index_add(0, picks, a); b.index_put((picks,), a);
        b.index_copy(0, picks, a); a.index_fill(0, picks[:1], 1); a.take(places);
        a.take_along_dim(places, 1); a.select_scatter(row, 0, 1); b.slice_scatter(a[1:], 0, 1);
        a.diagonal_scatter(b.diagonal()); a.topk(2, dim); a.kthvalue(2, dim); a.quantile(0.3, dim);
        a.nanquantile(0.3, dim); a.hsplit([1]); a.vsplit([1]); a[None].dsplit([1]);
        a.tensor_split(2, dim); a.sum_to_size(1, a.size(1)); a.split_with_sizes([1, len(a) - 1]);
        a[:, :3].diag_embed(); a[0, :99].diagflat(); xp.cartesian_prod(a[0], b[:, 0]);
        xp.meshgrid(a[0], b[:, 0], indexing='ij')[0]; xp.view_as_real(xp.complex(a, b));
        xp.complex(a, b).imag; xp.view_as_complex(xp.stack([a, b], -1)); a.matmul(thin); a.mm(thin);
        a.mv(row); a[None].bmm(thin[None]); a[0].dot(row); a[0].vdot(row); a[:, 0].outer(row);
        thin[0].addmm(a, thin); thin[0].baddbmm(a[None], thin[None]);
        thin[0].addbmm(a[None], thin[None]); column[:, 0].addmv(a, row); a.addr(column[:, 0], row);
        xp.einsum('ij,jk->ik', a, thin); xp.tensordot(a, thin, 1); a.inner(row);
        xp.kron(b[:2, :1].clone(), a.reshape(-1, 1)); xp.linalg.cross(a[:, :3], b[:, :3]);
        xp.cdist(a, b[:8]); a[:32].cov(); b[:32].mul(a[:32]).corrcoef(); xp.fft.rfft(a);
        xp.fft.fft2(a); xp.fft.irfft(a); xp.fft.fftshift(a); xp.linalg.vector_norm(a, dim=dim);
        xp.linalg.matrix_norm(a)"""),
    *_each("xp.linalg.{}(square)", "cholesky inv eigvalsh svdvals pinv matrix_exp"),
    *_listed("""xp.linalg.solve(square, square.diagonal()); xp.linalg.qr(square)[1].abs();
        xp.linalg.eigh(square)[0];
        xp.linalg.slogdet(square)[1];
        xp.linalg.matrix_power(square, 3); xp.linalg.det(square[:9, :9]);
        xp.linalg.solve_triangular(square, square, upper=True)"""),
]  # fmt: skip
# The shapes of these results depend on values, so they are not compiled.
MEASURING = _listed("""a.masked_select(mask); a[mask]; a.masked_scatter(mask, b); mask.nonzero();
    mask.argwhere(); places.unique(); places.unique_consecutive(); places.flatten().bincount();
    a.histc(); a.mode(dim)[0]; xp.unravel_index(places, b.shape)""")  # fmt: skip
OTHERS = [
    *_each("xp.{}(a)", """isnan isinf isfinite isreal isposinf isneginf signbit logical_not all any
        count_nonzero argmax zeros_like ones_like detach"""),
    *_each("xp.{}(a, b)", """floor_divide eq ne lt le gt ge isclose logical_and logical_or
        logical_xor heaviside"""),
    *_each("xp.{}(a, dim)", "argmax argmin all any count_nonzero"),
    *_each("xp.bitwise_{}(places, picks[:, None] & 7)", "and or xor left_shift right_shift"),
    *_each("a.{}()", "long int short char byte bool"),
    *_listed("""places.bitwise_not(); a.aminmax(dim=dim); xp.full_like(a, 2); a.new_zeros(b.shape);
        a.new_ones(b.shape); a.new_full(b.shape, 2); b.fill_(2); b.zero_(); b.fill_diagonal_(1);
        b.copy_(a); b.clamp_(0.2, 0.8); (b.__setitem__(picks, a), b)[1];
        a.argsort(dim=dim, stable=True); xp.searchsorted(edges, b); xp.bucketize(b, edges);
        xp.isin(places, picks[:9]); xp.zeros(b.shape); xp.arange(b.numel());
        xp.linspace(0, 1, b.numel()); xp.eye(*b.shape)"""),
]  # fmt: skip
# Their results are random or Python's, so they are not compared.
UNCOMPARED = _listed("""xp.rand_like(b); xp.randn_like(b); xp.randint(9, b.shape); b.bernoulli();
    xp.randperm(b.numel()); b.multinomial(1); xp.empty(b.shape); a.allclose(b); b.equal(b);
    a[0, 0].item(); a[0, 0].is_nonzero()""")  # fmt: skip
OPTIMIZERS = "SGD Adam AdamW NAdam ASGD RMSprop Adagrad Adadelta"


class Form(NamedTuple):
    backward: bool
    compiled: bool
    dtype: str
    layout: str
    shape: tuple[int, int]
    dim: int

    def __str__(self):
        passes = ["backward"] * self.backward + ["compiled"] * self.compiled
        return " ".join([*passes, self.dtype, self.layout, "{}x{}".format(*self.shape)])


def _compiled(call, xp):
    """PyTorch stays eager, as its compiler takes seconds for each case."""
    return xp.compile(call) if xp.__name__ == "nbgrad" else call


def operator(expression, form, xp, device="cpu"):
    rng, (rows, columns) = np.random.default_rng(0), form.shape

    def tensor(array, dtype=form.dtype):
        return xp.from_numpy(array.astype(dtype)).to(device)

    def fraction(*shape):
        return tensor(rng.uniform(0.1, 0.9, shape))

    def well_conditioned():
        side = max(2, round(math.sqrt(rows * columns) / 4))
        noise = rng.uniform(-1, 1, (side, side)) / side
        return tensor(np.diag(np.linspace(1, 2, side)) + (noise + noise.T) / 4)

    operands = {
        "xp": lambda: xp,
        "dim": lambda: form.dim,
        "a": lambda: LAYOUTS[form.layout](fraction, rows, columns),
        "b": lambda: fraction(rows, columns),
        "row": lambda: fraction(columns),
        "column": lambda: fraction(rows, 1),
        "thin": lambda: fraction(columns, 16),
        "square": well_conditioned,
        "edges": lambda: tensor(np.linspace(0, 1, 100)),
        "mask": lambda: tensor(rng.random(form.shape) < 0.5, "bool"),
        "picks": lambda: tensor(rng.permutation(rows), "int64"),
        "across": lambda: tensor(rng.permutation(columns), "int64"),
        "places": lambda: tensor(rng.random(form.shape).argsort(), "int64"),
    }
    call, scope = operators.bound(expression, operands)
    if form.backward:
        name = "a" if "a" in scope else "square"
        scope[name] = leaf = scope[name].detach().requires_grad_()
        forward, seed = call, layers.first(call()).detach().clone()
        seed.copy_(fraction(*seed.shape))

        def call():
            return xp.autograd.grad(layers.first(forward()), leaf, seed)

    return _compiled(call, xp) if form.compiled else call


def uncompared(expression, form, xp, device="cpu"):
    return operator(f"({expression}, edges)[1]", form, xp, device)


def optimizer(name, form, xp, device="cpu"):
    """A step of four parameters, which share the drawn number of elements."""
    rng, (rows, columns) = np.random.default_rng(0), form.shape
    shapes = (rows // 2, columns), (columns,), (rows - rows // 2, columns), (rows,)
    parameters = []
    for shape in shapes:
        value, gradient = (xp.from_numpy(rng.normal(size=shape).astype(form.dtype)) for _ in "ab")
        parameters.append(value.to(device).requires_grad_())
        parameters[-1].grad = gradient.to(device)
    step = getattr(xp.optim, name)(parameters, lr=1e-12).step

    def call():
        step()
        return parameters

    return _compiled(call, xp) if form.compiled else call


def _form(rng, size, may_differentiate=False, may_compile=True):
    elements = math.exp(rng.uniform(*np.log(ELEMENTS[size])))
    columns = max(3, round(elements ** rng.uniform(0.3, 0.7)))
    layout = str(rng.choice(list(LAYOUTS)))
    return Form(
        may_differentiate and rng.random() < 0.5,
        may_compile and rng.random() < 0.25,
        str(rng.choice(["float32", "float64"])),
        layout,
        (max(2, round(elements / columns)), columns),
        1 if layout == "broadcast" else int(rng.integers(2)),  # or a spread would be all rounding
    )


def _near(rng, sizes):
    """Each within a quarter, and still a multiple of 8 if it was one."""
    units = [8 if each % 8 == 0 and each > 8 else 1 for each in sizes]
    return tuple(max(1, round(n * rng.uniform(0.8, 1.25) / u)) * u for n, u in zip(sizes, units))


def drawn(seed: int) -> dict[str, Case]:
    """By name: a size, the work, and its form."""
    rng, cases = np.random.default_rng(seed), {}
    for size in ELEMENTS:
        for table in (SMOOTH, OTHERS, MEASURING, UNCOMPARED):
            build = uncompared if table is UNCOMPARED else operator
            for expression in table:
                form = _form(rng, size, table is SMOOTH, table is SMOOTH or table is OTHERS)
                shown = re.sub(r"\bdim(?=[,)])", str(form.dim), expression.replace("xp.", ""))
                cases[f"{size} {shown} {form}"] = partial(build, expression, form)
        for name in OPTIMIZERS.split():
            form = _form(rng, size)._replace(layout="contiguous")
            cases[f"{size} optim.{name} {form}"] = partial(optimizer, name, form)
    for size, usual in layers.SIZES.items():
        for name in layers.LAYERS:
            sizes = _near(rng, usual)
            cases[f"{size} nn.{name} backward {sizes}"] = partial(
                layers.forward_and_backward, name, sizes
            )
    for name, (expression, *shapes) in convolution.LAYERS.items():
        for size, (batch, channels, *plane) in zip(("small", "large"), shapes):
            shape = _near(rng, [batch])[0], channels, *_near(rng, plane)
            cases[f"{size} nn.{name} backward {shape}"] = partial(
                convolution.layer, expression, shape, True
            )
    for name, case in transforms.CASES.items():
        cases["{1} func.{0}".format(*name.split("/"))] = case
    return cases
